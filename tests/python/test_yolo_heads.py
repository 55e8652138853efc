"""`detect` on YOLO's heads, with the recipes of docs/detect.md. ultralytics is an optional peer."""

import warnings

import numpy as np
import pytest
import torch

import sievelet as sv
from support import crowded_boxes, host, on

CLASSES = 5
RECIPE = {"multi_label": False, "score_threshold": 0.25, "iou_threshold": 0.45, "top_k": 30_000}


def head_with(rng, extra):
    """`[2, 4 + CLASSES + extra, 600]`. The extra channels would beat any score."""
    low, high = np.split(crowded_boxes(rng, 1200, objects=12)[0], 2, axis=1)
    scores, others = rng.random((1200, CLASSES)) ** 9, 1 + rng.random((1200, extra))
    rows = np.concatenate([(low + high) / 2, high - low, scores, others], axis=1)
    return torch.tensor(rows, dtype=torch.float32).view(2, 600, -1).mT.contiguous()


@pytest.fixture
def peer(monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    suppress = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    return lambda head, **options: suppress(head.clone(), 0.25, 0.45, max_time_img=60, **options)


@pytest.mark.parametrize("extra", [0, 32, 51], ids=["boxes", "segmentation", "pose"])
@pytest.mark.parametrize("classes", [None, [1, 4]])
@pytest.mark.parametrize("multi_label", [False, True])
def test_the_recipes_give_what_ultralytics_gives(device, rng, peer, extra, classes, multi_label):
    head = head_with(rng, extra)
    options = RECIPE | {"multi_label": multi_label}
    found = sv.detect(head.to(device), num_classes=CLASSES, classes=classes, **options)
    results = peer(head, nc=CLASSES, classes=classes, multi_label=multi_label)
    for image, expected in enumerate(results):
        boxes, scores, labels, indices = (f[image, : found.count[image]].cpu() for f in found[:4])
        others = head[image, 4 + CLASSES :, indices].T
        assert torch.equal(
            torch.cat([boxes, scores[:, None], labels[:, None], others], 1), expected
        )


def test_the_oriented_recipe_gives_what_ultralytics_gives(device, rng, peer):
    head = head_with(rng, 1)
    given, rule = head.to(device), {"overlap": "probiou", "greedy": False}
    found = sv.detect(given, num_classes=CLASSES, angles=given[:, -1], **rule, **RECIPE)
    for image, expected in enumerate(peer(head, nc=CLASSES, rotated=True)):
        boxes, scores, labels = (field[image, : found.count[image]].cpu() for field in found[:3])
        rows = torch.cat([boxes[:, :4], scores[:, None], labels[:, None], boxes[:, 4:]], 1)
        assert torch.equal(rows, expected)


def test_channels_after_the_classes_are_no_scores(device, rng):
    head = head_with(rng, 7).to(device)
    expected = sv.detect(head[:, : 4 + CLASSES], **RECIPE)
    torch.testing.assert_close(sv.detect(head, num_classes=CLASSES, **RECIPE), expected)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("kind", ["classes", "list", "array"])
def test_classes_are_filtered_after_the_best_is_chosen(device, rng, multi_label, kind):
    scores = rng.random((200, 20)).astype(np.float32)
    limits = rng.uniform(0.9, 1, 20).astype(np.float32)
    options = {"score_threshold": limits.tolist() if kind == "list" else on(device, limits)}
    if kind == "classes":
        options, limits = {"classes": [3, 19]}, np.where(np.isin(np.arange(20), [3, 19]), -1, 2)
    passes = (scores > limits) & (multi_label | (scores == scores.max(1, keepdims=True)))
    arrays = torch.zeros(200, 4, device=device), on(device, scores)
    found = sv.detect(*arrays, multi_label=multi_label, max_out=4000, **options)
    got = host(found.indices * 20 + found.classes)[: int(found.count)]
    assert sorted(got) == np.flatnonzero(passes).tolist()


def test_a_head_with_swapped_axes_gets_a_warning():
    with pytest.warns(UserWarning, match=r"85 boxes of 2520 channels.*boxes\.mT") as caught:
        sv.detect(np.zeros((1, 2520, 85), np.float32), **RECIPE)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sv.detect(np.zeros((1, 84, 2100), np.float32), **RECIPE)
        sv.detect(np.zeros((1, 1207, 189), np.float32), num_classes=1203, **RECIPE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 6}, r"boxes has shape \[1, 9, 30\]; expected \[..., 4 \+ 6 or more, n\]"),
        ({"num_classes": 0}, "num_classes is 0; expected 1 or more"),
        ({"classes": [5]}, "classes holds 5; expected 0 to 4"),
        ({"score_threshold": [0.1, 0.2]}, r"score_threshold has shape \[2\]; expected \[1, 5\]"),
        ({"greedy": False}, "overlap or greedy is given without angles"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sv.detect(np.zeros((1, 9, 30), np.float32), **options)


def test_the_recipe_for_an_objectness_multiplies_it_in(device, rng):
    rows = head_with(rng, 0).mT.to(device)
    boxes, objectness, scores = rows[..., :4], 1 - rows[..., 4], rows[..., 5:]
    expected = sv.detect(torch.cat([boxes, scores * objectness[..., None]], -1).mT, **RECIPE)
    found = sv.detect(boxes, scores, objectness=objectness, box_format="cxcywh", **RECIPE)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
