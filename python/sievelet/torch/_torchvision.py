"""Post-processing for torchvision's detectors, as one `detect` for each stage."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._detect import Detections, detect

Model = TypeVar("Model", bound=torch.nn.Module)
Sizes = Sequence[tuple[int, int]]


def _unpadded(found: Detections, *fields: Tensor) -> list[list[Tensor]]:
    """Each field as a list over the images. This is a stage's one wait for the device."""
    counts = found.count.tolist()
    return [[field[image, :count] for image, count in enumerate(counts)] for field in fields]


def _as_dicts(found: Detections) -> list[dict[str, Tensor]]:
    fields = _unpadded(found, found.boxes, found.scores, found.classes)
    return [{"boxes": b, "scores": s, "labels": c} for b, s, c in zip(*fields, strict=True)]


def _filter_proposals(
    rpn: Any, proposals: Tensor, objectness: Tensor, sizes: Sizes, levels: list[int]
) -> list[list[Tensor]]:
    # torchvision keeps a score that equals the threshold.
    threshold = np.nextafter(np.float32(rpn.score_thresh), np.float32(-1))
    found = detect(
        proposals,
        objectness.reshape(len(proposals), -1, 1),
        activation="sigmoid",
        levels=levels,
        top_k=rpn.pre_nms_top_n(),
        image_sizes=sizes,
        min_size=rpn.min_size,
        score_threshold=threshold,
        iou_threshold=rpn.nms_thresh,
        max_out=rpn.post_nms_top_n(),
    )
    return _unpadded(found, found.boxes.to(proposals.dtype), found.scores)


def _box_head_detections(
    heads: Any, logits: Tensor, deltas: Tensor, proposals: list[Tensor], sizes: Sizes
) -> list[list[Tensor]]:
    counts = [len(boxes) for boxes in proposals]
    is_ragged = len(set(counts)) > 1

    def by_image(rows: Tensor) -> Any:
        if is_ragged:
            return pad_sequence(list(rows.split(counts)), batch_first=True)
        return rows.unflatten(0, (len(counts), counts[0]))

    found = detect(
        by_image(deltas),
        by_image(logits),
        anchors=pad_sequence(proposals, batch_first=True),
        counts=torch.tensor(counts, device=logits.device) if is_ragged else None,
        box_weights=heads.box_coder.weights,
        activation="softmax",
        background=0,
        image_sizes=sizes,
        min_size=1e-2,
        score_threshold=heads.score_thresh,
        iou_threshold=heads.nms_thresh,
        max_out=heads.detections_per_img,
    )
    boxes = found.boxes
    if heads.has_mask() or heads.has_keypoint():
        boxes = boxes.to(proposals[0].dtype)  # roi_align takes boxes of its features' type
    return _unpadded(found, boxes, found.scores, found.classes)


def _one_stage_options(model: Any, sizes: Sizes) -> dict[str, Any]:
    return {
        "box_weights": model.box_coder.weights,
        "image_sizes": sizes,
        "score_threshold": model.score_thresh,
        "top_k": model.topk_candidates,
        "iou_threshold": model.nms_thresh,
        "max_out": model.detections_per_img,
    }


def _retinanet_detections(
    model: Any, outputs: dict[str, list[Tensor]], anchors: list[list[Tensor]], sizes: Sizes
) -> list[dict[str, Tensor]]:
    found = detect(
        torch.cat(outputs["bbox_regression"], dim=1),
        torch.cat(outputs["cls_logits"], dim=1),
        anchors=torch.cat(anchors[0]),  # a batch's images are padded to one size
        activation="sigmoid",
        levels=[len(level) for level in anchors[0]],
        across_levels=True,
        **_one_stage_options(model, sizes),
    )
    return _as_dicts(found)


def _ssd_detections(
    model: Any, outputs: dict[str, Tensor], anchors: list[Tensor], sizes: Sizes
) -> list[dict[str, Tensor]]:
    found = detect(
        outputs["bbox_regression"],
        outputs["cls_logits"],
        anchors=torch.stack(anchors),
        activation="softmax",
        background=0,
        top_k_per_class=True,
        **_one_stage_options(model, sizes),
    )
    return _as_dicts(found)


def patch_torchvision(model: Model) -> Model:
    """Puts `detect` into the Faster R-CNN, RetinaNet or SSD within `model`, in place.

    Thresholds are still read from the model on each call, and its `state_dict` is unchanged.
    """
    from torchvision.models import detection

    replacements: list[tuple[type, str, Any]] = [
        (detection.rpn.RegionProposalNetwork, "filter_proposals", _filter_proposals),
        (detection.roi_heads.RoIHeads, "postprocess_detections", _box_head_detections),
        (detection.RetinaNet, "postprocess_detections", _retinanet_detections),
        (detection.ssd.SSD, "postprocess_detections", _ssd_detections),
    ]
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    patches = [
        (module, method, replacement)
        for module in modules
        for kind, method, replacement in replacements
        if isinstance(module, kind)
    ]
    if not patches:
        raise TypeError(
            f"model is a {type(model).__name__}; expected one that holds torchvision's "
            "Faster R-CNN, RetinaNet or SSD"
        )
    for module, method, replacement in patches:
        # Unlike a bound method, a partial survives both deepcopy and pickle.
        setattr(module, method, functools.partial(replacement, module))
    return model
