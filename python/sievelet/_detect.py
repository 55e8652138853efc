"""A detection head's raw outputs to its detections."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _native
from ._arguments import Array, choice, integer, optional_integer, optional_real, real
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
    if not isinstance(values, Sequence) or len(values) != count:
        raise ValueError(f"{name} is {values!r}; expected {count} numbers")
    return [real(name, value) for value in values]


def image_size_pairs(sizes: Sequence[Any], options: _native.DetectOptions) -> list[list[float]]:
    """One size goes into `options`; different ones are returned."""
    is_one = len(sizes) > 0 and not isinstance(sizes[0], Sequence)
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


def detect_options(
    *,
    box_weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    box_format: str = "xyxy",
    activation: str | None = None,
    background: int | None = None,
    across_levels: bool = False,
    min_size: float | None = None,
    multi_label: bool = True,
    agnostic: bool = False,
    score_threshold: float | None = None,
    iou_threshold: float = 0.5,
    top_k: int | None = None,
    top_k_per_class: bool = False,
) -> _native.DetectOptions:
    options = _native.DetectOptions()
    options.box_weights = _reals("box_weights", box_weights, 4)
    options.box_format = choice("box_format", box_format, BOX_FORMATS)
    options.activation = choice("activation", activation, _ACTIVATIONS)
    options.background = optional_integer("background", background, bits=32)
    options.across_levels = bool(across_levels)
    options.min_size = optional_real("min_size", min_size)
    options.multi_label = bool(multi_label)
    options.agnostic = bool(agnostic)
    options.score_threshold = optional_real("score_threshold", score_threshold)
    options.iou_threshold = real("iou_threshold", iou_threshold)
    options.top_k = optional_integer("top_k", top_k)
    options.top_k_per_class = bool(top_k_per_class)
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
    options = detect_options(
        box_weights=box_weights,
        box_format=box_format or ("cxcywh" if scores is None else "xyxy"),
        activation=activation,
        background=background,
        across_levels=across_levels,
        min_size=min_size,
        multi_label=multi_label,
        agnostic=agnostic,
        score_threshold=score_threshold,
        iou_threshold=iou_threshold,
        top_k=top_k,
        top_k_per_class=top_k_per_class,
    )
    framework = framework_of(boxes)
    results = _native.detect(
        framework,
        boxes,
        scores,
        anchors,
        objectness,
        counts,
        _image_sizes(image_sizes, boxes, options),
        [] if levels is None else [integer("levels", level) for level in levels],
        options,
        optional_integer("max_out", max_out),
    )
    return Detections(*map(framework.finish, results))
