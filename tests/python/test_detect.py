"""`detect`, against torchvision's own stages and a plain YOLO post-processor."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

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


class Pyramid(torch.nn.Module):
    out_channels = (8, 8)

    def __init__(self):
        super().__init__()
        self.fine = torch.nn.Conv2d(3, 8, 8, stride=8)
        self.coarse = torch.nn.Conv2d(8, 8, 2, stride=2)

    def forward(self, images):
        fine = self.fine(images)
        return {"0": fine, "1": self.coarse(fine)}


def small_detector(name):
    torch.manual_seed(3)
    backbone = Pyramid()
    if name == "ssd":
        anchors = DefaultBoxGenerator([[2], [2]])
        return detection.ssd.SSD(backbone, anchors, (128, 128), 6, topk_candidates=60)
    backbone.out_channels = 8
    anchors = AnchorGenerator(((24,), (48,)), ((0.5, 1, 2),) * 2)
    sizes = {"min_size": 128, "max_size": 200}
    if name == "faster_rcnn":
        return detection.FasterRCNN(
            backbone,
            6,
            rpn_anchor_generator=anchors,
            rpn_pre_nms_top_n_test=200,
            rpn_pre_nms_top_n_train=300,
            **sizes,
        )
    model = detection.RetinaNet(backbone, 6, anchor_generator=anchors, topk_candidates=150, **sizes)
    torch.nn.init.normal_(model.head.classification_head.cls_logits.weight, std=2e4)
    return model


@pytest.fixture
def images(device, rng):
    return [on(device, rng.random((3, *size)), "float32") for size in ((128, 170), (150, 128))]


@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet", "ssd"])
def test_a_patched_model_detects_the_same(device, images, name):
    model = small_detector(name).to(device).eval()
    patched = pickle.loads(pickle.dumps(sv.torch.patch_torchvision(copy.deepcopy(model))))
    with torch.no_grad():
        for got, expected in zip(patched(images), model(images), strict=True):
            assert len(expected["labels"]) > 20
            assert torch.equal(got["labels"], expected["labels"])
            torch.testing.assert_close(got["scores"], expected["scores"], rtol=1e-5, atol=0)
            torch.testing.assert_close(got["boxes"], expected["boxes"], rtol=0, atol=1e-3)


def test_a_patched_faster_rcnn_has_the_same_losses(device, rng):
    # Images of one size need no padding, whose tied logits torch.topk leaves in no stated order.
    images = list(on(device, rng.random((2, 3, 128, 160)), "float32"))
    model = small_detector("faster_rcnn").to(device).train()
    target = {
        "boxes": on(device, [[10, 12, 60, 70], [70, 30, 110, 90]], "float32"),
        "labels": on(device, [1, 4]),
    }
    losses = []
    for each in (model, sv.torch.patch_torchvision(copy.deepcopy(model))):
        torch.manual_seed(5)
        losses.append(each(images, [target, target]))
    torch.testing.assert_close(*losses, rtol=1e-6, atol=0)


def test_other_models_are_refused():
    with pytest.raises(TypeError, match=r"model is a Linear; expected .* Faster R-CNN"):
        sv.torch.patch_torchvision(torch.nn.Linear(1, 1))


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


@pytest.mark.parametrize(("name", "field"), [("MaskRCNN", "masks"), ("KeypointRCNN", "keypoints")])
def test_later_heads_get_boxes_of_their_features_type(device, name, field):
    detection = pytest.importorskip("torchvision").models.detection
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    model = getattr(detection, name)(
        backbone,
        num_classes=2,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,),), ((1.0,),)),
        min_size=32,
        max_size=32,
        box_score_thresh=0.0,
        box_detections_per_img=1,
    )
    sv.torch.patch_torchvision(model.to(device).half().eval())
    with torch.no_grad():
        (found,) = model([torch.rand(3, 32, 32, device=device).half()])
    assert len(found[field]) == 1
    assert found["boxes"].dtype == torch.float16
