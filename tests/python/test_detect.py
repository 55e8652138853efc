"""`detect`, against a plain YOLO post-processor."""

import numpy as np
import pytest
import torch

import reference
import sievelet as sv
from support import crowded_boxes, host, on


def yolo_head(rng, boxes, classes):
    corners, _ = crowded_boxes(rng, 2 * boxes, objects=12)
    low, high = np.split(corners, 2, axis=1)
    scores = rng.random((2 * boxes, classes)) ** 30
    head = np.concatenate([(low + high) / 2, high - low, scores], axis=1)
    return head.astype(np.float32).reshape(2, boxes, -1).mT.copy()


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize(
    ("boxes", "top_k"), [(2100, 30_000), pytest.param(200, 90, marks=pytest.mark.sanitize)]
)
def test_yolo(device, rng, multi_label, agnostic, boxes, top_k):
    head = yolo_head(rng, boxes, 21)
    found = sv.detect(
        on(device, head),
        multi_label=multi_label,
        agnostic=agnostic,
        score_threshold=0.25,
        iou_threshold=0.45,
        top_k=top_k,
    )
    for image, rows in enumerate(head.mT):
        corners = np.concatenate(
            [rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1
        )
        passes = rows[:, 4:] > 0.25
        if not multi_label:
            passes &= np.arange(21) == rows[:, 4:].argmax(1, keepdims=True)
        sources, classes = np.nonzero(passes)
        scores = rows[sources, 4 + classes]
        among = np.isin(np.arange(len(scores)), reference.ranking(scores)[:top_k])
        keep = reference.nms(corners[sources], scores, 0.45, None if agnostic else classes, among)[
            :300
        ]
        expected = (corners[sources][keep], scores[keep], classes[keep], sources[keep])
        assert found.count[image] == len(keep)
        for field, values, padding in zip(found, expected, (0, 0, -1, -1), strict=False):
            assert np.array_equal(host(field[image, : len(keep)]), values)
            assert (field[image, len(keep) :] == padding).all()


@pytest.mark.parametrize("activation", [None, "sigmoid", "softmax"])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("has_objectness", [False, True])
def test_a_threshold_drops_only_the_scores_up_to_it(
    device, rng, activation, multi_label, has_objectness
):
    scores = rng.normal(0, 2, (40, 300)).astype(np.float32)
    scores[:3, 5] = -np.inf, 50, -200
    options = {"activation": activation, "multi_label": multi_label, "max_out": scores.size}
    if has_objectness:
        options["objectness"] = on(device, rng.normal(0, 2, 40), "float32")
    # Empty boxes suppress nothing.
    arguments = on(device, np.zeros((40, 4)), "float32"), on(device, scores)
    every = sv.detect(*arguments, score_threshold=None, **options)
    ranked = host(every.scores)[: int(every.count)].astype(np.float32)
    for score in ranked[[1, 20, len(ranked) // 2]]:
        for threshold in (score, np.nextafter(score, np.float32(-np.inf))):
            found = sv.detect(*arguments, score_threshold=float(threshold), **options)
            assert np.array_equal(
                host(found.scores)[: int(found.count)], ranked[ranked > threshold]
            )


def test_objectness_background_and_counts(device):
    boxes = on(device, [[[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]] * 2, "float32")
    scores = on(device, [[[0.9, 0.5], [0.1, 0.75], [0.2, 1]]] * 2, "float16")
    found = sv.detect(
        boxes,
        scores,
        objectness=on(device, [1, 0.5, 0.25], "float32"),
        background=0,
        multi_label=False,
        counts=on(device, [3, 1]),
        image_sizes=[(5, 45), (7, 7)],
        max_out=3,
    )
    assert found.scores.tolist() == [[0.5, 0.375, 0.25], [0.5, 0, 0]]
    assert found.classes.tolist() == [[1, 1, 1], [1, -1, -1]]
    assert found.boxes[0, 2].tolist() == [40, 0, 45, 5]
    assert found.boxes[1, 0].tolist() == [0, 0, 7, 7]


def test_small_arguments_may_be_arrays(rng):
    boxes, scores = torch.tensor(rng.random((2, 2, 5, 4), np.float32))
    plain = {"levels": [2, 3], "box_weights": (1, 1, 2, 2), "image_sizes": [(1, 2), (2, 1)]}
    arrays = {name: np.array(value) for name, value in plain.items()}
    arrays["image_sizes"] = list(torch.tensor(plain["image_sizes"]))
    expected = sv.detect(boxes, scores, anchors=boxes, top_k=2, **plain)
    torch.testing.assert_close(sv.detect(boxes, scores, anchors=boxes, top_k=2, **arrays), expected)

    g = sv.Graph()
    b, s = g.input("b", [2, 5, 4]), g.input("s", [2, 5, 4])
    g.set_outputs(g.detect(b, s, anchors=b, box_format=None, top_k=2, **arrays)._asdict())
    torch.testing.assert_close(g.run({"b": boxes, "s": scores}), expected._asdict())


@pytest.mark.parametrize("order", ["random", "rising", "equal"])
@pytest.mark.parametrize("lists", ["one", "levels", "classes"])
def test_lists_that_overflow_still_give_the_best(device, rng, order, lists):
    shape, top_k = (40_001, 7), 50
    scores = {"random": rng.random(shape), "rising": np.arange(np.prod(shape)), "equal": 1}[order]
    scores = np.resize(scores, shape).astype(np.float32)
    index = np.arange(scores.size)
    options, owners = {
        "one": ({}, 0 * index),
        "levels": ({"levels": [30_000, 3, 9_998]}, np.digitize(index // 7, [30_000, 30_003])),
        "classes": ({"top_k_per_class": True}, index % 7),
    }[lists]
    ranked = np.argsort(-scores.ravel(), kind="stable")
    best = np.concatenate([ranked[owners[ranked] == owner][:top_k] for owner in np.unique(owners)])
    boxes, batch = on(device, np.zeros((shape[0], 4)), "float32"), on(device, [scores] * 2)
    for threshold in (None, 0.01):
        found = sv.detect(
            boxes, batch, top_k=top_k, max_out=None, score_threshold=threshold, **options
        )
        for image in range(2):
            got = host(found.indices[image] * 7 + found.classes[image])[: int(found.count[image])]
            assert np.array_equal(got, ranked[np.isin(ranked, best)])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("activation", [None, "sigmoid"])
@pytest.mark.parametrize("class_major", [False, True])
def test_screening_many_raw_scores_drops_none_that_pass(
    device, rng, dtype, activation, class_major
):
    raw = rng.normal(-7, 2, (3, 7, 20_001) if class_major else (3, 20_001, 7))
    raw[:, 0, :3] = raw[:, -1, -3:] = 1  # in the partial vectors at each image's two ends
    scores = on(device, raw, dtype).mT if class_major else on(device, raw, dtype)
    boxes = torch.zeros(20_001, 4, device=device)
    found = sv.detect(boxes, scores, activation=activation, score_threshold=0.3, max_out=999)
    passes = (scores.float().sigmoid() if activation else scores.float()) > 0.3
    for image, count in enumerate(found.count.tolist()):
        got = (found.indices[image] * 7 + found.classes[image])[:count]
        assert got.sort().values.tolist() == passes[image].flatten().nonzero()[:, 0].tolist()


def test_memory_follows_top_k(device):
    """RetinaNet's scores for eight images of 800 × 1344."""
    levels = [151_200, 37_800, 9450, 2457, 693]
    g = sv.Graph(device)
    shapes = {"b": [8, sum(levels), 4], "s": [8, sum(levels), 91]}
    boxes, scores = (g.input(name, shape) for name, shape in shapes.items())
    found = g.detect(boxes, scores, levels=levels, top_k=1000, score_threshold=0.05)
    g.set_outputs(found._asdict())
    inputs = {name: torch.zeros((), device=device).expand(shape) for name, shape in shapes.items()}
    assert g.workspace(inputs) < 64 << 20
