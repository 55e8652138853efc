"""Rotated boxes, against polygon clipping and the Bhattacharyya distance in float64."""

import numpy as np
import pytest

import sievelet as sv
from support import crowded_boxes, host, on

OVERLAPS = pytest.mark.parametrize("overlap", ["polygon", "probiou"])


def rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def polygon_iou(a, b):
    """Clips b's corners by each side of a, in a's own frame."""
    square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
    points = list(((square * b[2:4]) @ rotation(b[4]).T + b[:2] - a[:2]) @ rotation(a[4]))
    for axis, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        inside = []
        for p, q in zip(points, points[1:] + points[:1], strict=True):
            from_p, from_q = (a[2 + axis] / 2 - sign * each[axis] for each in (p, q))
            if from_p >= 0:
                inside.append(p)
            if from_p * from_q < 0:
                inside.append(p + (q - p) * from_p / (from_p - from_q))
        points = inside
    edges = zip(points, points[1:] + points[:1], strict=True)
    shared = abs(sum(p[0] * q[1] - p[1] * q[0] for p, q in edges)) / 2
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def probiou(a, b):
    p, q = (rotation(box[4]) @ np.diag(box[2:4] ** 2 / 12) @ rotation(box[4]).T for box in (a, b))
    mean, apart, det = (p + q) / 2, a[:2] - b[:2], np.linalg.det
    distance = apart @ np.linalg.solve(mean, apart) / 8
    distance += np.log(det(mean) / np.sqrt(det(p) * det(q))) / 2
    return 1 - np.sqrt(1 - np.exp(-max(distance, 0)))


MEASURES = {"polygon": polygon_iou, "probiou": probiou}


def rotated_boxes(rng, count, objects=None):
    corners, scores = crowded_boxes(rng, count, objects)
    low, high = np.split(corners, 2, axis=1)
    angles = rng.normal(0.6, 0.2, (count, 1)) + np.pi / 2 * rng.integers(-9, 9, (count, 1))
    return np.concatenate([(low + high) / 2, high - low, angles], 1).astype(np.float32), scores


@OVERLAPS
@pytest.mark.parametrize("greedy", [True, False])
@pytest.mark.parametrize("threshold", [0.1, 0.6])
def test_the_kept_boxes_are_those_of_a_plain_loop(device, rng, overlap, greedy, threshold):
    boxes, scores = rotated_boxes(rng, 170, objects=15)
    classes, wide = rng.integers(2, size=170), boxes.astype(float)
    order, expected = np.argsort(-scores, kind="stable").tolist(), []
    for place, i in enumerate(order):
        rivals = [j for j in (expected if greedy else order[:place]) if classes[i] == classes[j]]
        near = [
            j for j in rivals if np.hypot(*(wide[i, :2] - wide[j, :2])) < wide[[i, j], 2:4].sum()
        ]
        if not any(MEASURES[overlap](wide[i], wide[j]) > threshold for j in near):
            expected.append(i)
    given = on(device, boxes), on(device, scores), threshold
    keep = sv.nms_rotated(*given, classes=on(device, classes), overlap=overlap, greedy=greedy)
    assert keep.tolist() == expected
    assert 15 < len(expected) < 160


@OVERLAPS
@pytest.mark.parametrize("kind", ["any", "thin", "parallel", "nested", "far out"])
def test_a_pairs_overlap_is_right_to_a_thousandth(device, rng, overlap, kind):
    for _ in range(25):
        pair = rng.uniform([0, 0, 5, 5, -20], [6, 6, 20, 20, 20], (2, 5))
        if kind == "thin":
            pair[1] = pair[0] + rng.normal(0, [0.02, 0.02, 0, 0, 1e-4])
            pair[:, 2:4] *= 50, 0.01
        elif kind == "parallel":
            pair[1, 4] = pair[0, 4] + np.pi / 2 * rng.integers(4)
        elif kind == "nested":
            pair[1] = pair[0] * [1, 1, 1, rng.uniform(0.1, 0.9), 1]
        elif kind == "far out":
            pair[:, :2] += 1e5
        pair = pair.astype(np.float32)
        value = MEASURES[overlap](*pair.astype(float))
        given = on(device, pair), on(device, [1, 0], "float32")
        for threshold, count in ((value - 1e-3, 1), (value + 1e-3, 2)):
            assert len(sv.nms_rotated(*given, threshold, overlap=overlap)) == count, pair


@OVERLAPS
def test_identical_and_empty_boxes(device, overlap):
    same = [
        [5, 5, 8, 2, 0.3],
        [5, 5, 8, 2, 0.3],
        [5, 5, 2, 8, 0.3 + np.pi / 2],
        [5, 5, 8, 2, 0.3 - np.pi],
    ]
    empty = [[5, 5, 0, 2, 0], [5, 5, -8, -2, 0.3], [np.nan, 5, 8, 2, 0.3], [5, 5, 8, 2, np.inf]]
    given = on(device, same + empty * 2, "float32"), on(device, -np.arange(12), "float32")
    for threshold in (0, 0.5, 0.99):
        assert sv.nms_rotated(*given, threshold, overlap=overlap).tolist() == [0, *range(4, 12)]
    assert len(sv.nms_rotated(*given, 1, overlap=overlap)) == 12
    assert len(sv.nms_rotated(given[0][:0], given[1][:0], 0.5, overlap=overlap)) == 0


def test_upright_boxes_give_the_result_of_nms(device, rng):
    low, sides = rng.integers(300, size=(9000, 2)), rng.integers(2, 9, (9000, 2)) * 2
    boxes = np.concatenate([low + sides / 2, sides, np.zeros((9000, 1))], 1)
    scores, corners = on(device, rng.random(9000)), np.concatenate([low, low + sides], 1)
    keep = sv.nms_rotated(on(device, boxes, "float32"), scores, 0.3137)
    assert keep.tolist() == sv.nms(on(device, corners, "float32"), scores, 0.3137).tolist()


def test_all_pairs_across_many_waves(device, rng):
    """Each box of a chain overlaps only its neighbours, so it stays if it beats both."""
    boxes, scores = np.tile(np.float32([0, 0, 10, 1, 0]), (9000, 1)), rng.permutation(9000)
    boxes[:, 0] = 3 * np.arange(9000)
    padded = np.pad(scores, 1, constant_values=-1)
    peaks = np.flatnonzero((scores > padded[:-2]) & (scores > padded[2:]))
    keep = sv.nms_rotated(on(device, boxes), on(device, scores, "float32"), 0.4, greedy=False)
    assert np.array_equal(host(keep), peaks[np.argsort(-scores[peaks])])


@pytest.mark.gpu
@OVERLAPS
@pytest.mark.parametrize("greedy", [True, False])
@pytest.mark.parametrize("count", [300, 3000, 20_000])
def test_the_gpu_keeps_the_cpus_boxes(rng, overlap, greedy, count):
    arrays, rule = rotated_boxes(rng, count), {"overlap": overlap, "greedy": greedy}
    keep = sv.nms_rotated(*(on("cuda", array) for array in arrays), 0.6, **rule)
    assert np.array_equal(host(keep), sv.nms_rotated(*arrays, 0.6, **rule))


def test_detect_returns_rotated_boxes(device, rng):
    boxes, scores = (on(device, array) for array in rotated_boxes(rng, 300))
    keep = sv.nms_rotated(boxes, scores, 0.5)
    found = sv.detect(boxes[:, :4], scores[:, None], angles=boxes[:, 4])
    assert found.boxes[: len(keep)].tolist() == boxes[keep].tolist()
    assert not found.boxes[len(keep) :].any()


def test_bad_arguments_are_named():
    boxes = np.ones((3, 5), np.float32)
    with pytest.raises(ValueError, match=r"boxes has shape \[3, 4\]; expected \[..., n, 5\]"):
        sv.nms_rotated(boxes[:, :4], boxes[:, 0], 0.5)
    with pytest.raises(ValueError, match="overlap is 'iou'; expected 'polygon' or 'probiou'"):
        sv.nms_rotated(boxes, boxes[:, 0], 0.5, overlap="iou")
