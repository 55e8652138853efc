"""`nms`, `detect` and `roi_align` as PyTorch operators, and their use by a traced call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from .._arguments import dtype_name
from .._detect import Detections, run_detect
from .._nms import run_sized
from .._roi_align import result_shape, run_roi_align
from ._operators import _define

#: The arguments of `detect`. `whole_sizes` is `image_sizes` as flat, possibly symbolic, integers.
_DETECT = {
    "boxes": "Tensor",
    "scores": "Tensor?",
    "anchors": "Tensor?",
    "objectness": "Tensor?",
    "counts": "Tensor?",
    "image_sizes": "Tensor?",
    "class_thresholds": "Tensor?",
    "angles": "Tensor?",
    "whole_sizes": "SymInt[]?",
    "levels": "SymInt[]?",
    "top_k": "SymInt?",
    "max_out": "SymInt?",
    "num_classes": "int?",
    "classes": "int[]?",
    "background": "int?",
    "box_weights": "float[]",
    "min_size": "float?",
    "score_threshold": "float?",
    "iou_threshold": "float",
    "box_format": "str?",
    "activation": "str?",
    "overlap": "str",
    "across_levels": "bool",
    "multi_label": "bool",
    "agnostic": "bool",
    "top_k_per_class": "bool",
    "greedy": "bool",
}


def _kept_shape(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _detect(*arguments: Any) -> list[Tensor]:
    given = dict(zip(_DETECT, arguments, strict=True))
    if (sizes := given["whole_sizes"]) is not None:
        given["image_sizes"] = list(zip(sizes[::2], sizes[1::2], strict=True))
    if given["class_thresholds"] is not None:
        given["score_threshold"] = given["class_thresholds"]
    return run_detect(given)


def _most_kept(given: dict[str, Any], count: Any, classes: Any) -> Any:
    candidates = count * classes if given["multi_label"] else count * torch.sym_min(classes, 1)
    if given["top_k"] is None:
        return candidates
    lists = classes if given["top_k_per_class"] else len(given["levels"] or [count])
    return torch.sym_min(candidates, given["top_k"] * lists)


def _detect_shapes(*arguments: Any) -> list[Tensor]:
    given = dict(zip(_DETECT, arguments, strict=True))
    boxes = given["boxes"]
    if given["scores"] is None:
        *images, channels, count = boxes.shape
        classes = given["num_classes"] or channels - 4
    else:
        *images, count, classes = given["scores"].shape
    max_out = given["max_out"]
    each = [*images, _most_kept(given, count, classes) if max_out is None else max_out]
    return [
        boxes.new_empty([*each, 4 if given["angles"] is None else 5], dtype=torch.float32),
        boxes.new_empty(each, dtype=torch.float32),
        *(boxes.new_empty(shape, dtype=torch.int64) for shape in (each, each, images)),
    ]


def _roi_align(features: list[Tensor], boxes: Tensor, *arguments: Any) -> Any:
    size, channels_last, dtype, spatial_scales, *options, arrays, numbers, axes = arguments
    values = [number if a is None else a for a, number in zip(arrays, numbers, strict=True)]
    *pairs, out_pair = zip(values[::2], values[1::2], strict=True)
    maps = [(each, *pair, tuple(axes)) for each, pair in zip(features, pairs, strict=True)]
    layout = channels_last, dtype_name(dtype), None if dtype.is_floating_point else out_pair
    return run_roi_align(maps, boxes, size, spatial_scales, tuple(options), *layout)


def _roi_align_shape(features: list[Tensor], boxes: Tensor, *arguments: Any) -> Tensor:
    size, channels_last, dtype, *_ = arguments
    count, channels, *_ = result_shape(features[0].shape, boxes.shape, size)
    if channels_last:
        return boxes.new_empty([count, *size, channels], dtype=dtype).permute(0, 3, 1, 2)
    return boxes.new_empty([count, channels, *size], dtype=dtype)


#: With an `overlap` the boxes are rotated. It waits for the GPU, so no CUDA graph can hold it.
nms = _define(
    "nms(Tensor boxes, Tensor scores, Tensor? classes, float iou_threshold, str? overlap, "
    "bool greedy) -> Tensor",
    run_sized,
    _kept_shape,
    torch.Tag.dynamic_output_shape,
    torch.Tag.cudagraph_unsafe,
)
_detect_operator = _define(
    f"detect({', '.join(f'{kind} {name}' for name, kind in _DETECT.items())}) -> Tensor[]",
    _detect,
    _detect_shapes,
)
#: `parameters` has a scale and a zero point for each map, and then for the result. Where one is
#: None, the number in `constants` counts. `axes` are those along which the maps' scales differ.
roi_align_operator = _define(
    "roi_align(Tensor[] features, Tensor boxes, int[] output_size, bool channels_last, "
    "ScalarType dtype, float[] spatial_scales, int sampling_ratio, bool aligned, "
    "float canonical_scale, int canonical_level, Tensor?[] parameters, float[] constants, "
    "int[] axes) -> Tensor",
    _roi_align,
    _roi_align_shape,
)

# An exported program that returns one can then be saved.
_register_namedtuple(Detections, serialized_type_name="sievelet.Detections")


def roi_align(maps: list[Any], boxes: Tensor, size: Sequence[int], *arguments: Any) -> Any:
    """From the arguments of `run_roi_align`."""
    spatial_scales, options, channels_last, dtype, out_pair = arguments
    parts = [each if isinstance(each, tuple) else (each, 1.0, 0, ()) for each in maps]
    axes = [each[3] for each in parts if each[3]] or [()]
    if any(len(each) > 4 for each in parts) or any(each != axes[0] for each in axes):
        raise ValueError("features has a rotation, or maps with different axes; expected neither")
    features = [each[0] for each in parts]
    default = features[0].dtype if features[0].is_floating_point() else torch.float32
    values = [value for each in parts for value in each[1:3]] + list(out_pair or (1.0, 0))
    return roi_align_operator(
        features,
        boxes,
        list(size),
        channels_last,
        getattr(torch, dtype) if dtype else default,
        spatial_scales,
        *options,
        [value if isinstance(value, Tensor) else None for value in values],
        [0.0 if isinstance(value, Tensor) else float(value) for value in values],
        list(axes[0]),
    )


def _sizes_for_operator(sizes: Any, boxes: Tensor) -> tuple[Any, list[Any] | None]:
    if not isinstance(sizes, Sequence):
        return sizes, None
    pairs: Any = sizes if len(sizes) == 0 or isinstance(sizes[0], Sequence | Tensor) else [sizes]
    if len(pairs) > 0 and isinstance(pairs[0], Tensor):
        return torch.stack(list(pairs)).to(boxes.device), None
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("image_sizes holds a size that is no pair; expected 2 numbers")
    flat = [size for pair in pairs for size in pair]
    if all(isinstance(size, int | torch.SymInt) for size in flat):
        return None, flat
    return torch.tensor(sizes, dtype=torch.float32, device=boxes.device), None


def detect(given: dict[str, Any]) -> Any:
    """From all of `sievelet.detect`'s arguments by name."""
    boxes, threshold = given["boxes"], given["score_threshold"]
    given["image_sizes"], given["whole_sizes"] = _sizes_for_operator(given["image_sizes"], boxes)
    given["class_thresholds"] = None
    if not (threshold is None or isinstance(threshold, int | float)):
        thresholds = torch.as_tensor(threshold, dtype=torch.float32, device=boxes.device)
        given["score_threshold"], given["class_thresholds"] = None, thresholds
    for name in ("levels", "classes", "box_weights"):
        given[name] = None if given[name] is None else list(given[name])
    return _detect_operator(*[given[name] for name in _DETECT])
