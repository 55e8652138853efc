"""The stages of torchvision's detectors, each as one call with results of a fixed size.

Every setting is read from the model's own module. `sizes` is `detect`'s `image_sizes`.
"""

from typing import Any

from torch import Tensor

from .._detect import Detections, detect
from .._roi_align import roi_align


def proposals(
    rpn: Any, boxes: Tensor, logits: Tensor, levels: list[int], sizes: Any, **decoding: Any
) -> Detections:
    # torchvision keeps a score that equals the threshold, so ours is a float32 step lower.
    threshold = rpn.score_thresh * (1 - 2.0**-23) if rpn.score_thresh > 0 else -1.0
    return detect(
        boxes,
        logits,
        activation="sigmoid",
        levels=levels,
        top_k=rpn.pre_nms_top_n(),
        image_sizes=sizes,
        min_size=rpn.min_size,
        score_threshold=threshold,
        iou_threshold=rpn.nms_thresh,
        max_out=rpn.post_nms_top_n(),
        **decoding,
    )


def _nearest_power_of_two(map_height: int, image_height: int) -> float:
    """Of their ratio. Comparisons alone find it, since a compiler's sizes may be symbolic."""
    scale = 1.0
    tall, short = image_height, max(map_height, 1)
    while 2 * short * short < tall * tall:
        scale, short = scale / 2, 2 * short
    while 2 * tall * tall < short * short:
        scale, tall = scale * 2, 2 * tall
    return scale


def maps_of(pool: Any, features: dict[str, Tensor]) -> list[Tensor]:
    return [each for name, each in features.items() if name in pool.featmap_names]


def pooled(
    pool: Any, maps: list[Tensor], boxes: Tensor, image_height: int, channels_last: bool = False
) -> Any:
    """What the `MultiScaleRoIAlign` gives."""
    scales = pool.scales or [_nearest_power_of_two(each.shape[-2], image_height) for each in maps]
    return roi_align(
        maps,
        boxes,
        pool.output_size,
        scales,
        pool.sampling_ratio,
        canonical_scale=pool.canonical_scale,
        canonical_level=pool.canonical_level,
        channels_last=channels_last,
    )


def box_head(
    heads: Any, deltas: Tensor, logits: Tensor, regions: Tensor, counts: Tensor | None, sizes: Any
) -> Detections:
    return detect(
        deltas,
        logits,
        anchors=regions,
        counts=counts,
        box_weights=heads.box_coder.weights,
        activation="softmax",
        background=0,
        image_sizes=sizes,
        min_size=1e-2,
        score_threshold=heads.score_thresh,
        iou_threshold=heads.nms_thresh,
        max_out=heads.detections_per_img,
    )


def _one_stage(model: Any, boxes: Tensor, logits: Tensor, sizes: Any, **rest: Any) -> Detections:
    return detect(
        boxes,
        logits,
        image_sizes=sizes,
        top_k=model.topk_candidates,
        iou_threshold=model.nms_thresh,
        max_out=model.detections_per_img,
        **rest,
    )


def retinanet(
    model: Any, outputs: dict[str, Tensor], anchors: Tensor, levels: list[int], sizes: Any
) -> Detections:
    return _one_stage(
        model,
        outputs["bbox_regression"],
        outputs["cls_logits"],
        sizes,
        anchors=anchors,
        box_weights=model.box_coder.weights,
        activation="sigmoid",
        score_threshold=model.score_thresh,
        levels=levels,
        across_levels=True,
    )


def fcos(
    model: Any, outputs: dict[str, Tensor], anchors: Tensor, levels: list[int], sizes: Any
) -> Detections:
    # FCOS's score is the square root of a product, which ranks as the product does.
    found = _one_stage(
        model,
        model.box_coder.decode(outputs["bbox_regression"].float(), anchors),
        outputs["cls_logits"],
        sizes,
        objectness=outputs["bbox_ctrness"][..., 0],
        activation="sigmoid",
        score_threshold=model.score_thresh * abs(model.score_thresh),
        levels=levels,
        across_levels=True,
    )
    return Detections(found.boxes, found.scores.sqrt(), found.classes, found.indices, found.count)


def ssd(
    model: Any, outputs: dict[str, Tensor], anchors: Tensor, levels: list[int], sizes: Any
) -> Detections:
    return _one_stage(
        model,
        outputs["bbox_regression"],
        outputs["cls_logits"],
        sizes,
        anchors=anchors,
        box_weights=model.box_coder.weights,
        activation="softmax",
        background=0,
        score_threshold=model.score_thresh,
        top_k_per_class=True,
    )
