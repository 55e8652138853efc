"""NMS that keeps thousands of boxes, which the CPU puts in a tree and the GPU in bins."""

import numpy as np
import pytest
import torch
from torchvision import ops

import sievelet as sv
from support import crowded_boxes, host, on


@pytest.fixture(autouse=True)
def _one_thread():
    """More threads put off the tree."""
    usual = torch.get_num_threads()
    sv.set_num_threads(1)
    yield
    sv.set_num_threads(usual)


def scattered_boxes(rng, count, reach=1500):
    """Small whole coordinates put many an IoU exactly on a threshold."""
    corners = rng.integers(-reach, reach, (count * 2 // 3, 2))
    corners = corners[rng.integers(len(corners), size=count)] + rng.integers(2, size=(count, 2))
    sides = rng.integers(3, 7, (count, 2)) << rng.integers(3, size=(count, 1))
    return np.concatenate([corners, corners + sides], axis=1).astype(np.float32)


def greedy(boxes, scores, threshold):
    return ops.nms(torch.as_tensor(boxes), torch.as_tensor(scores), threshold).numpy()


@pytest.mark.parametrize("threshold", [0, 1e-9, 0.25, 0.5, 0.75, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_ties_and_odd_boxes(device, rng, threshold, dtype):
    count = 9000
    boxes = scattered_boxes(rng, count).astype(dtype)
    boxes[:2000] *= rng.choice([1e-22, 1e-18, 1e-15, 1e13, 1e18, 1e30], (2000, 1))
    boxes[2000:2100] = boxes[2000:2100, ::-1]
    boxes.flat[rng.integers(boxes.size, size=90)] = rng.choice([np.nan, np.inf, -np.inf], 90)
    scores = rng.integers(500, size=count).astype(dtype)
    keep = sv.nms(on(device, boxes), on(device, scores), threshold)
    assert np.array_equal(host(keep), greedy(boxes, scores, threshold))
    assert len(keep) > 4000


@pytest.mark.sanitize
def test_classes_do_not_meet(device, rng):
    boxes, scores = scattered_boxes(rng, 12_000), rng.permutation(12_000).astype(np.float32)
    # The last two have the same tag in the tree, so only the exact test tells them apart.
    classes = rng.choice([5, 0, 75025], len(boxes), p=[0.05, 0.85, 0.1])
    expected = np.concatenate(
        [
            np.flatnonzero(among)[greedy(boxes[among], scores[among], 0.3)]
            for among in (classes == label for label in np.unique(classes))
        ]
    )
    keep = sv.batched_nms(on(device, boxes), on(device, scores), on(device, classes), 0.3)
    assert np.array_equal(host(keep), expected[np.argsort(-scores[expected])])


def test_max_out_is_reached_in_a_later_stretch(device, rng):
    """The best 20,000 are sorted first, and they repeat 4,000 boxes."""
    boxes = scattered_boxes(rng, 7000)
    boxes = np.concatenate([*[boxes[:4000]] * 5, boxes])
    scores = -np.arange(len(boxes), dtype=np.float32)
    keep, count = sv.nms_padded(on(device, boxes), on(device, scores), 0.7, max_out=5000)
    assert np.array_equal(host(keep), greedy(boxes, scores, 0.7)[:5000])
    assert count == 5000
    assert keep[-1] > 20_000


def test_boxes_below_min_size_suppress_nothing(device, rng):
    boxes, scores = scattered_boxes(rng, 12_000), rng.random(12_000).astype(np.float32)
    among = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= 4
    expected = np.flatnonzero(among)[greedy(boxes[among], scores[among], 0.5)]
    found = sv.detect(
        on(device, boxes), on(device, scores[:, None]), min_size=4, max_out=len(boxes)
    )
    assert np.array_equal(host(found.indices[: found.count]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("threshold", [0.1, 0.2, 0.5, 0.75, 0.95])
@pytest.mark.parametrize("kind", ["ties", "crowds", "classes", "float64", "odd", "batch"])
def test_binned_boxes_on_a_gpu_give_the_cpus_result(rng, threshold, kind):
    count = 150_000
    boxes = (
        crowded_boxes(rng, count, 100_000)[0] if kind == "crowds" else scattered_boxes(rng, count)
    )
    boxes = boxes.astype("float64" if kind == "float64" else "float32")
    scores = rng.random((5, count) if kind == "batch" else count).astype(np.float32)
    classes = rng.integers(3, size=count) * (kind == "classes")
    if kind == "odd":
        late = np.argsort(scores)[: count // 3 : 100]
        boxes[late] *= rng.choice([1e-22, 1e-9, 1e18, np.nan, -1], (len(late), 1))
    expected, kept = sv.nms_padded(boxes, scores, threshold, classes=classes)
    boxes, scores, classes = (on("cuda", array) for array in (boxes, scores, classes))
    assert np.array_equal(
        host(sv.nms_padded(boxes, scores, threshold, classes=classes)[0]), expected
    )
    assert kept.min() > 40_000 or (kind == "crowds" and threshold < 0.75)
