"""A detection head's raw outputs to its detections."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _native, _plugins
from ._arguments import Array, choice, integer, listed, optional_integer, optional_real, real
from ._frameworks import framework_of, is_traced
from ._native import ScoreActivation
from ._nms import BOX_FORMATS, OVERLAPS

_ACTIVATIONS = {None: ScoreActivation.none} | dict(ScoreActivation.__members__)


class Detections(NamedTuple):
    """Each image's results, the best first. Padding is 0, or -1 in `classes` and `indices`."""

    #: float32 corners `[..., max_out, 4]`, or `[..., max_out, 5]` for rotated boxes.
    boxes: Array
    #: float32 `[..., max_out]`.
    scores: Array
    #: int64 `[..., max_out]`.
    classes: Array
    #: int64 `[..., max_out]`: which of the input boxes each result came from.
    indices: Array
    #: int64 `[...]`: the number of results before the padding.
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


def _beside(boxes: Array, numbers: Any) -> Array:
    framework = framework_of(boxes)
    return framework.convert(numbers, _native.inspect(framework, "boxes", boxes)[0], "float32")


def _image_sizes(sizes: Any, boxes: Array, options: _native.DetectOptions) -> Array | None:
    if not isinstance(sizes, Sequence):
        return sizes
    return _beside(boxes, pairs) if (pairs := image_size_pairs(sizes, options)) else None


def is_for_each_class(threshold: Any) -> bool:
    if threshold is None or type(threshold) is float:
        return False
    return isinstance(threshold, list | tuple) or math.prod(getattr(threshold, "shape", ())) != 1


def _class_thresholds(threshold: Any, boxes: Array) -> Array | None:
    if not is_for_each_class(threshold):
        return None
    if not isinstance(threshold, list | tuple | np.ndarray):
        return threshold
    if isinstance(threshold, list | tuple):
        threshold = [real("score_threshold", item) for item in threshold]
    if np.isnan(threshold).any():
        raise ValueError("score_threshold holds nan; expected a number for each class")
    return _beside(boxes, threshold)


def _class_list(classes: Any) -> list[int] | None:
    if classes is None:
        return None
    return [integer("classes", item) for item in listed("classes", classes, "a list of classes")]


def _warn_if_swapped(head: Array, num_classes: int | None) -> None:
    """A head has far more boxes than channels, unless it is a toy or has a vast vocabulary."""
    *_, channels, count = head.shape
    if channels > max(count, 128) and count > 4 and channels - 4 != num_classes:
        warnings.warn(
            f"boxes has shape {list(head.shape)}, which detect reads as {count} boxes of "
            f"{channels} channels. If its axes are the other way round, pass boxes.mT",
            stacklevel=4,
        )


def detect_options(given: Mapping[str, Any]) -> _native.DetectOptions:
    """From all of `detect`'s arguments by name, those that are not arrays."""
    box_format = given["box_format"]
    if box_format is None:
        box_format = "xyxy" if given["scores"] is not None and given["angles"] is None else "cxcywh"
    options = _native.DetectOptions()
    options.box_weights = _reals("box_weights", given["box_weights"], 4)
    options.box_format = choice("box_format", box_format, BOX_FORMATS)
    options.activation = choice("activation", given["activation"], _ACTIVATIONS)
    options.background = optional_integer("background", given["background"], bits=32)
    options.across_levels = bool(given["across_levels"])
    options.min_size = optional_real("min_size", given["min_size"])
    options.multi_label = bool(given["multi_label"])
    options.agnostic = bool(given["agnostic"])
    if not is_for_each_class(given["score_threshold"]):
        options.score_threshold = optional_real("score_threshold", given["score_threshold"])
    options.iou_threshold = real("iou_threshold", given["iou_threshold"])
    options.top_k = optional_integer("top_k", given["top_k"])
    options.top_k_per_class = bool(given["top_k_per_class"])
    options.set_rotated(choice("overlap", given["overlap"], OVERLAPS), bool(given["greedy"]))
    return options


def check_graph_arguments(given: Mapping[str, Any]) -> None:
    """For the arguments of `detect` that a `Graph` cannot hold."""
    names = [name for name in ("num_classes", "classes", "angles") if given[name] is not None]
    if is_for_each_class(given["score_threshold"]):
        names.append("a score_threshold for each class")
    if names:
        raise ValueError(f"{names[0]} is given; expected it only in sievelet.detect, not a Graph")


def run_detect(given: Mapping[str, Any]) -> list[Array]:
    """From all of `detect`'s arguments by name."""
    options = detect_options(given)
    boxes = given["boxes"]
    framework = framework_of(boxes)
    results = _native.detect(
        framework,
        boxes,
        given["scores"],
        given["anchors"],
        given["objectness"],
        given["counts"],
        _image_sizes(given["image_sizes"], boxes, options),
        _class_thresholds(given["score_threshold"], boxes),
        given["angles"],
        level_sizes(given["levels"]),
        _class_list(given["classes"]),
        optional_integer("num_classes", given["num_classes"]),
        options,
        optional_integer("max_out", given["max_out"]),
    )
    if given["scores"] is None and hasattr(boxes, "shape"):
        _warn_if_swapped(boxes, given["num_classes"])
    return [framework.finish(result) for result in results]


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
    score_threshold: float | Sequence[float] | Array | None = None,
    iou_threshold: float = 0.5,
    top_k: int | None = None,
    top_k_per_class: bool = False,
    max_out: int | None = 300,
    num_classes: int | None = None,
    classes: Sequence[int] | None = None,
    angles: Array | None = None,
    overlap: str = "polygon",
    greedy: bool = True,
) -> Detections:
    """Activation, threshold, top-k, decoding, clipping and NMS for a whole batch, in one launch.

    `scores` is `[..., n, classes]`. `boxes` is `[..., n, 4]`, or has a box for each class as
    `[..., n, classes, 4]` or `[..., n, 4 * classes]`; with `anchors` it holds deltas. Without
    `scores`, `boxes` is YOLO's `[..., 4 + classes, n]`, and channels after `4 + num_classes` are
    ignored. docs/detect.md has each keyword.
    """
    given = {  # PyTorch cannot trace locals()
        "boxes": boxes,
        "scores": scores,
        "anchors": anchors,
        "box_weights": box_weights,
        "box_format": box_format,
        "activation": activation,
        "objectness": objectness,
        "background": background,
        "counts": counts,
        "levels": levels,
        "across_levels": across_levels,
        "image_sizes": image_sizes,
        "min_size": min_size,
        "multi_label": multi_label,
        "agnostic": agnostic,
        "score_threshold": score_threshold,
        "iou_threshold": iou_threshold,
        "top_k": top_k,
        "top_k_per_class": top_k_per_class,
        "max_out": max_out,
        "num_classes": num_classes,
        "classes": classes,
        "angles": angles,
        "overlap": overlap,
        "greedy": greedy,
    }
    return Detections(*(_plugins.torch_boxes.detect if is_traced(boxes) else run_detect)(given))
