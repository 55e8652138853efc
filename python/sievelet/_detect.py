"""A detection head's raw outputs to its detections."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._arguments import Array, choice, integer, listed, optional_integer, optional_real, real
from ._frameworks import framework_of
from ._native import ScoreActivation
from ._nms import BOX_FORMATS

_ACTIVATIONS = {None: ScoreActivation.none} | dict(ScoreActivation.__members__)


class Detections(NamedTuple):
    """Each image's results, the best first. Padding is 0, or -1 in `classes` and `indices`."""

    boxes: Array
    scores: Array
    classes: Array
    indices: Array
    count: Array


def _reals(name: str, values: Any, count: int) -> list[float]:
    if len(items := listed(name, values, f"{count} numbers")) != count:
        raise ValueError(f"{name} is {values!r}; expected {count} numbers")
    return [real(name, item) for item in items]


def level_sizes(levels: Any) -> list[int]:
    sizes = () if levels is None else listed("levels", levels, "each level's number of boxes")
    return [integer("levels", size) for size in sizes]


def image_size_pairs(sizes: Sequence[Any], options: _native.DetectOptions) -> list[list[float]]:
    """One size goes into `options`; different ones are returned."""
    is_one = len(sizes) > 0 and not isinstance(sizes[0], Sequence) and np.ndim(sizes[0]) == 0
    pairs = [_reals("image_sizes", pair, 2) for pair in ([sizes] if is_one else sizes)]
    if pairs and all(pair == pairs[0] for pair in pairs):
        options.image_size = pairs[0]
        return []
    return pairs


def _image_sizes(sizes: Any, boxes: Array, options: _native.DetectOptions) -> Array | None:
    if not isinstance(sizes, Sequence):
        return sizes
    if not (pairs := image_size_pairs(sizes, options)):
        return None
    framework = framework_of(boxes)
    device = _native.inspect(framework, "boxes", boxes)[0]
    return framework.convert(pairs, device, "float32")


def detect_options(given: Mapping[str, Any]) -> _native.DetectOptions:
    """From all of `detect`'s arguments by name, those that are not arrays."""
    box_format = given["box_format"]
    if box_format is None:
        box_format = "cxcywh" if given["scores"] is None else "xyxy"
    options = _native.DetectOptions()
    options.box_weights = _reals("box_weights", given["box_weights"], 4)
    options.box_format = choice("box_format", box_format, BOX_FORMATS)
    options.activation = choice("activation", given["activation"], _ACTIVATIONS)
    options.background = optional_integer("background", given["background"], bits=32)
    options.across_levels = bool(given["across_levels"])
    options.min_size = optional_real("min_size", given["min_size"])
    options.multi_label = bool(given["multi_label"])
    options.agnostic = bool(given["agnostic"])
    options.score_threshold = optional_real("score_threshold", given["score_threshold"])
    options.iou_threshold = real("iou_threshold", given["iou_threshold"])
    options.top_k = optional_integer("top_k", given["top_k"])
    options.top_k_per_class = bool(given["top_k_per_class"])
    return options


def detect(
    boxes: Array,
    scores: Array | None = None,
    *,
    anchors: Array | None = None,
    box_weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    box_format: str | None = None,
    activation: str | None = None,
    objectness: Array | None = None,
    background: int | None = None,
    counts: Array | None = None,
    levels: Sequence[int] | None = None,
    across_levels: bool = False,
    image_sizes: Any = None,
    min_size: float | None = None,
    multi_label: bool = True,
    agnostic: bool = False,
    score_threshold: float | None = None,
    iou_threshold: float = 0.5,
    top_k: int | None = None,
    top_k_per_class: bool = False,
    max_out: int | None = 300,
) -> Detections:
    """Activation, threshold, top-k, decoding, clipping and NMS for a whole batch, in one launch.

    `scores` is `[..., n, classes]`. `boxes` is `[..., n, 4]`, or has a box for each class as
    `[..., n, classes, 4]` or `[..., n, 4 * classes]`; with `anchors` it holds deltas. Without
    `scores`, `boxes` is YOLO's `[..., 4 + classes, n]`. docs/detect.md has each keyword.
    """
    options = detect_options(locals())
    framework = framework_of(boxes)
    results = _native.detect(
        framework,
        boxes,
        scores,
        anchors,
        objectness,
        counts,
        _image_sizes(image_sizes, boxes, options),
        level_sizes(levels),
        options,
        optional_integer("max_out", max_out),
    )
    return Detections(*map(framework.finish, results))
