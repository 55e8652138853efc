"""Pooling the features within boxes, from one map or a pyramid."""

from collections.abc import Sequence
from typing import Any

from . import _native, _plugins
from ._arguments import Array, DTypeLike, dtype_name, integer, listed, number_or_array, real
from ._frameworks import framework_of, is_traced
from ._quantize import Quantized, unwrap


def _output_size(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, Sequence) else (size, size)
    whole = [integer("output_size", side, bits=32) for side in sides]
    if len(whole) != 2 or min(whole) < 0:
        raise ValueError(f"output_size is {size!r}; expected a side, or a height and a width")
    return whole[0], whole[1]


def _spatial_scales(scale: Any, maps: int) -> list[float]:
    is_many = isinstance(scale, Sequence) or getattr(scale, "ndim", 0) > 0
    scales = listed("spatial_scale", scale, "numbers") if is_many else [scale]
    if len(scales) != maps:
        raise ValueError(f"spatial_scale is {scale!r}; expected one for each of {maps} maps")
    return [real("spatial_scale", one) for one in scales]


def result_shape(features: Sequence[int], boxes: Sequence[int], size: Sequence[int]) -> list[int]:
    if len(features) != 4:
        raise ValueError(f"features has shape {list(features)}; expected [B, C, H, W]")
    if len(boxes) not in (2, 3):
        raise ValueError(f"boxes has shape {list(boxes)}; expected [B, n, 4] or [n, 5]")
    return [boxes[0] * boxes[1] if len(boxes) == 3 else boxes[0], features[1], *size]


def run_roi_align(
    maps: list[Any],
    boxes: Array,
    size: Sequence[int],
    spatial_scales: list[float],
    options: tuple[int, bool, float, int],
    channels_last: bool,
    dtype: str | None,
    out_parameters: tuple[Any, Any] | None,
) -> Array:
    """Each map is an array, or the parts of a `Quantized`."""
    finest = maps[0][0] if isinstance(maps[0], tuple) else maps[0]
    framework = framework_of(finest)
    device, shape, own = _native.inspect(framework, "features", finest)
    count, channels, *_ = result_shape(shape, _native.inspect(framework, "boxes", boxes)[1], size)
    dtype = dtype or ("float32" if "int" in own else own)
    if channels_last:
        stored = framework.empty(device, (count, *size, channels), dtype)
    else:
        stored = framework.empty(device, (count, channels, *size), dtype)
    out = stored if out_parameters is None else (stored, *out_parameters, ())
    _native.roi_align(framework, maps, spatial_scales, boxes, out, channels_last, *options)
    result = framework.finish(stored)
    if not channels_last:
        return result
    return (result.permute if hasattr(result, "permute") else result.transpose)((0, 3, 1, 2))


def roi_align(
    features: Array | Quantized | Sequence[Array | Quantized],
    boxes: Array,
    output_size: int | Sequence[int],
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
    channels_last: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: Any = None,
    out_zero_point: Any = 0,
) -> Array | Quantized:
    """torchvision's RoIAlign for inference, as one launch: `[B * n, C, height, width]`.

    `features` is `[B, C, H, W]`, or a list of such maps with a `spatial_scale` for each, the finest
    first. Each box then goes to the map that `MultiScaleRoIAlign` would choose. `boxes` is corners
    `[B, n, 4]`, or `[n, 5]` with each box's image first. With `out_scale` the result is a
    `Quantized`, of int8 unless `out_dtype` is uint8.
    """
    levels = list(features) if isinstance(features, list | tuple) else [features]
    if not levels:
        raise ValueError("features is empty; expected a map, or a list of maps")
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    parameters = None
    if out_scale is not None:
        dtype = dtype or "int8"
        parameters = number_or_array(out_scale), number_or_array(out_zero_point)
    if (dtype in ("int8", "uint8")) != (parameters is not None):
        raise TypeError(
            f"out_dtype is {dtype} {'without' if parameters is None else 'with'} out_scale; "
            "expected int8 or uint8 with it, and floats without"
        )
    options = (
        integer("sampling_ratio", sampling_ratio, bits=32),
        bool(aligned),
        real("canonical_scale", canonical_scale),
        integer("canonical_level", canonical_level, bits=32),
    )
    run = _plugins.torch_boxes.roi_align if is_traced(boxes) else run_roi_align
    result = run(
        [unwrap("features", level)[1] for level in levels],
        boxes,
        _output_size(output_size),
        _spatial_scales(spatial_scale, len(levels)),
        options,
        bool(channels_last),
        dtype,
        parameters,
    )
    return result if parameters is None else Quantized(result, *parameters)
