"""Non-maximum suppression in the dialects of torchvision, MXNet and ONNX; rotated and Soft-NMS."""

from typing import Any

from . import _native, _plugins
from ._arguments import Array, choice, integer, optional_integer, optional_real, real
from ._frameworks import framework_of, is_traced
from ._native import BoxFormat, Decay, Overlap

BOX_FORMATS = dict(BoxFormat.__members__)
OVERLAPS = dict(Overlap.__members__)
_MXNET_FORMATS = {"corner": BoxFormat.xyxy, "center": BoxFormat.cxcywh}
_DECAYS = dict(Decay.__members__)


def run_sized(
    boxes: Array,
    scores: Array,
    classes: Array | None,
    iou_threshold: float,
    overlap: str | None,
    greedy: bool,
) -> Array:
    framework = framework_of(boxes)
    measure = None if overlap is None else OVERLAPS[overlap]
    keep, count = _native.nms(framework, boxes, scores, classes, iou_threshold, measure, greedy)
    return framework.finish(keep)[:count]


def _sized(
    boxes: Array,
    scores: Array,
    classes: Array | None,
    iou_threshold: float,
    overlap: str | None = None,
    greedy: bool = True,
) -> Array:
    threshold = real("iou_threshold", iou_threshold)
    if is_traced(boxes):
        return _plugins.torch_boxes.nms(boxes, scores, classes, threshold, overlap, greedy)
    if getattr(boxes, "is_quantized", False):
        boxes = boxes.dequantize()
    if getattr(scores, "is_quantized", False):
        scores = scores.dequantize()
    return run_sized(boxes, scores, classes, threshold, overlap, greedy)


def nms(boxes: Array, scores: Array, iou_threshold: float) -> Array:
    """The int64 indices of the `[n, 4]` corner boxes that greedy NMS keeps, the best first.

    They are those of `torchvision.ops.nms` on the CPU. It waits once, to size the result.
    """
    return _sized(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Array, scores: Array, idxs: Array, iou_threshold: float) -> Array:
    """As `nms`, but only boxes with equal `idxs` suppress each other."""
    if getattr(boxes, "ndim", 2) == 1 and boxes.shape[0] == 0:
        # No boxes, as from an empty list. torchvision then reads no other argument.
        return _sized(boxes.reshape(0, 4) * 1.0, boxes * 1.0, None, 0.0)
    if idxs is None:
        raise TypeError("idxs is None; expected an array with each box's class")
    return _sized(boxes, scores, idxs, iou_threshold)


def nms_rotated(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    *,
    classes: Array | None = None,
    overlap: str = "polygon",
    greedy: bool = True,
) -> Array:
    """As `nms`, for `[n, 5]` boxes: a centre, a size, and an angle in radians from x towards y.

    `overlap` is the exact IoU of the rectangles, or "probiou". With `greedy=False` a box goes if
    any better one overlaps it, kept or not, as in ultralytics.
    """
    choice("overlap", overlap, OVERLAPS)
    return _sized(boxes, scores, classes, iou_threshold, overlap, bool(greedy))


def run_padded(boxes: Array, *arguments: Any) -> list[Array]:
    framework = framework_of(boxes)
    results = _native.nms_padded(framework, boxes, *arguments)
    return [framework.finish(result) for result in results if result is not None]


def _padded(boxes: Array, scores: Array, iou_threshold: float, *options: Any) -> list[Array]:
    classes, counts, box_format, score_threshold, top_k, max_out, decay, sigma = options
    arguments = (
        boxes,
        scores,
        real("iou_threshold", iou_threshold),
        classes,
        counts,
        choice("box_format", box_format, BOX_FORMATS),
        optional_real("score_threshold", score_threshold),
    )
    if is_traced(boxes):
        return list(_plugins.torch_tracing.nms_padded(*arguments, top_k, max_out, decay, sigma))
    limits = optional_integer("top_k", top_k), optional_integer("max_out", max_out)
    return run_padded(*arguments, *limits, decay, sigma)


def nms_padded(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    *,
    classes: Array | None = None,
    counts: Array | None = None,
    box_format: str = "xyxy",
    score_threshold: float | None = None,
    top_k: int | None = None,
    max_out: int | None = None,
) -> tuple[Array, Array]:
    """NMS of `boxes [..., n, 4]` without a wait: indices padded with -1, and their count.

    Only the first `counts` boxes of an image take part, and of those the `top_k` best with a score
    above `score_threshold`. `max_out` is the length of the result.
    """
    options = (classes, counts, box_format, score_threshold, top_k, max_out)
    keep, count = _padded(boxes, scores, iou_threshold, *options, None, 0.0)
    return keep, count


def soft_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float = 0.3,
    *,
    method: str = "linear",
    sigma: float = 0.5,
    classes: Array | None = None,
    counts: Array | None = None,
    box_format: str = "xyxy",
    score_threshold: float | None = 0.001,
    top_k: int | None = None,
    max_out: int | None = None,
) -> tuple[Array, Array, Array]:
    """As `nms_padded`, but overlaps lower scores: indices, their count, and their new scores.

    "linear" multiplies by `1 - iou` above `iou_threshold`, "gaussian" by `exp(-iou**2 / sigma)`.
    A box goes once its score is no longer above `score_threshold`.
    """
    options = (classes, counts, box_format, score_threshold, top_k, max_out)
    decay = choice("method", method, _DECAYS)
    keep, count, decayed = _padded(
        boxes, scores, iou_threshold, *options, decay, real("sigma", sigma)
    )
    return keep, count, decayed


def box_nms(
    data: Array,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0.0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: str = "corner",
    out_format: str = "corner",
) -> Array:
    """MXNet's operator: the surviving rows of `data [..., n, k]` first, then rows of -1.

    In PyTorch each result row passes its gradient to the row that it came from.
    """
    options = _native.BoxNmsOptions(
        real("overlap_thresh", overlap_thresh),
        real("valid_thresh", valid_thresh),
        integer("topk", topk),
        integer("coord_start", coord_start, bits=32),
        integer("score_index", score_index, bits=32),
        integer("id_index", id_index, bits=32),
        integer("background_id", background_id, bits=32),
        bool(force_suppress),
        choice("in_format", in_format, _MXNET_FORMATS),
        choice("out_format", out_format, _MXNET_FORMATS),
    )
    if getattr(data, "requires_grad", False):
        return _plugins.torch_gradients.differentiable_box_nms(data, options)
    framework = framework_of(data)
    return framework.finish(_native.box_nms(framework, data, options, False)[0])


def onnx_nms_options(
    per_class: int, iou_threshold: float, score_threshold: float | None, center_point_box: int
) -> tuple[int, float, float | None, bool]:
    return (
        integer("max_output_boxes_per_class", per_class),
        real("iou_threshold", iou_threshold),
        optional_real("score_threshold", score_threshold),
        choice("center_point_box", center_point_box, {0: False, 1: True}),
    )


def onnx_nms(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    center_point_box: int = 0,
) -> Array:
    """ONNX's NonMaxSuppression: int64 rows of (batch, class, box). It waits once, to size them."""
    framework = framework_of(boxes)
    options = onnx_nms_options(
        max_output_boxes_per_class, iou_threshold, score_threshold, center_point_box
    )
    selected, count = _native.onnx_nms(framework, boxes, scores, *options)
    return framework.finish(selected)[:count]
