"""What the public functions do in place of calling native code while PyTorch traces them."""

import enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._arguments import dtype_name, number_or_array
from .._native import BoxFormat, Decay
from .._quantize import Parts
from .._weights import Weight
from . import _calls, _conv_operators, _operators


def _traceable(value: Any) -> Any:
    """The same nested arguments, with tensors for arrays, and numbers that are constants."""
    if isinstance(value, tuple):
        return tuple([_traceable(item) for item in value])
    if isinstance(value, int | float):
        return guard_scalar(value)
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    if value is not None and not isinstance(value, Tensor | str | enum.Enum):
        raise TypeError(f"an argument is a {type(value).__name__}; expected a tensor")
    return value


def _spread(part: Any, values: Tensor, axes: tuple[int, ...]) -> Any:
    """A scale or a zero point, with an axis for each of those of `values`."""
    if not isinstance(part, Tensor) or not axes or part.ndim == 0:
        return part
    sizes = [-1] if part.numel() == 1 else [values.shape[axis] for axis in axes]
    part = part.reshape(sizes + [1] * (values.ndim - len(sizes)))
    return part.movedim(tuple(range(len(axes))), axes)


def _with_spread_operand(step: tuple[Any, ...]) -> tuple[Any, ...]:
    if not isinstance(step[1], tuple):
        return step
    values, scale, zero_point, axes, *rotation = step[1]
    if any(rotation):
        raise ValueError("an operand of the epilogue is rotated; expected one that is not")
    spread = _spread(scale, values, axes), _spread(zero_point, values, axes)
    return (step[0], (values, *spread, ()), *step[2:])


def _parameters(scale: Any, zero_point: Any, axes: tuple[int, ...]) -> tuple[Any, ...]:
    return (*_calls.split(_traceable(scale)), *_calls.split(_traceable(zero_point)), axes)


def bytes_of(w: Weight) -> Any:
    """A strict export refuses a parameter that no module has registered."""
    return w._tensor.plain if torch.compiler.is_exporting() else w._tensor


def layer(
    x: Tensor,
    weight: tuple[Tensor, str],
    bias: Tensor | None,
    dtype: torch.dtype,
    scale: float | None,
    zero_point: int,
) -> Tensor:
    """A converted layer, from its bytes and their layout, with a static scale or none. Tracing
    takes most of the compile time, so this has as few lines as it can."""
    static: tuple[Any, ...] = ()
    if scale is not None:
        static = None, guard_scalar(scale), None, float(guard_scalar(zero_point))
        x = _operators.quantize(x, torch.int8, *static, [], 0)
    y: Tensor = _operators.product(*weight, x, bias, dtype, [], [], [], *static)
    return y


def multiply(
    feature_major: bool,
    x: Tensor | Parts,
    w: Weight,
    bias: Tensor | None,
    steps: tuple[Any, ...],
    transpose_out: bool,
    out: Tensor | None,
    dtype: str | None,
) -> Any:
    call = _call(feature_major, x, w, bias, steps, transpose_out, out, dtype)
    return _written(_operators.product(bytes_of(w), w._layout, *_calls.arguments_of(call)), out)


def conv2d(
    x: Tensor | Parts,
    w: Weight,
    bias: Tensor | None,
    steps: tuple[Any, ...],
    geometry: tuple[int, ...],
    out: Tensor | None,
    dtype: str | None,
) -> Any:
    arguments = _conv_operators.arguments_of(_call(False, x, w, bias, steps, False, out, dtype))
    given = bytes_of(w), w._layout, _traceable(geometry), False, None, 0, None, None
    return _written(_conv_operators.conv2d(*given, *arguments), out)


def convolution_layer(
    x: Tensor,
    weight: tuple[Tensor, str],
    bias: Tensor | None,
    dtype: torch.dtype,
    geometry: tuple[int, ...],
    per_pixel: bool,
    scale: float | None,
    zero_point: int,
    channel_scales: Tensor | None,
    result_scale: float | None,
) -> Tensor:
    static = None if scale is None else guard_scalar(scale), guard_scalar(zero_point)
    result_scale = None if result_scale is None else guard_scalar(result_scale)
    given = *weight, geometry, per_pixel, *static, channel_scales, result_scale
    y: Tensor = _conv_operators.conv2d(*given, x, bias, dtype, [], [], [])
    return y


def _call(
    feature_major: bool,
    x: Tensor | Parts,
    w: Weight,
    bias: Tensor | None,
    steps: tuple[Any, ...],
    transpose_out: bool,
    out: Tensor | None,
    dtype: str | None,
) -> _calls.Product:
    if w._tensor is None:
        raise TypeError(
            "w was packed from CuPy or before torch was imported; expected one packed with torch"
        )
    if out is not None:
        if dtype not in (None, dtype_name(out.dtype)):
            raise TypeError(f"out is {dtype_name(out.dtype)}; expected {dtype}")
        dtype = dtype_name(out.dtype)
    steps = tuple([_with_spread_operand(_traceable(step)) for step in steps])
    return _calls.Product(
        feature_major, _traceable(x), _traceable(bias), steps, transpose_out, dtype
    )


def _written(result: Tensor, out: Tensor | None) -> Tensor:
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has shape {list(out.shape)}; expected {list(result.shape)}")
    return result if out is None else out.copy_(result)


def grid_on(device: torch.device, scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """A scale and a zero point as numbers, or as tensors of the types that native code takes."""
    scale, zero_point = number_or_array(scale), number_or_array(zero_point)
    if not isinstance(scale, int | float):
        scale = torch.as_tensor(scale, dtype=torch.float32, device=device)
    if not isinstance(zero_point, int | float):
        zero_point = torch.as_tensor(zero_point, device=device)
        if zero_point.dtype == torch.int64:
            zero_point = zero_point.int()
    return scale, zero_point


def quantize(
    x: Tensor,
    scale: Any,
    zero_point: Any,
    axes: tuple[int, ...],
    dtype: str,
    symmetric: bool,
    rotation: int = 0,
) -> Any:
    kind, rotation = _calls.torch_type(dtype), int(guard_scalar(rotation))
    if scale is None:
        values, scale, *found = _operators.quantize_dynamic(x, kind, axes, symmetric, rotation)
        middle = 0 if dtype == "int8" else 128
        zero_point = middle if symmetric else found[0]
    else:
        scale, zero_point = grid_on(x.device, scale, zero_point)
        values = _operators.quantize(x, kind, *_parameters(scale, zero_point, axes), rotation)
    parts = values, scale, zero_point, axes
    return (*parts, rotation) if rotation else parts


def dequantize(parts: Parts, dtype: str) -> Any:
    values, scale, zero_point, axes, *rotation = parts
    parameters = _parameters(scale, zero_point, axes)
    block = guard_scalar(rotation[0]) if rotation else 0
    return _operators.dequantize(values, _calls.torch_type(dtype), *parameters, block)


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    classes: Tensor | None,
    counts: Tensor | None,
    box_format: BoxFormat,
    score_threshold: float | None,
    top_k: int | None,
    max_out: int | None,
    decay: Decay | None,
    sigma: float,
) -> list[Tensor]:
    given = (boxes, scores, iou_threshold, classes, counts, box_format.name, score_threshold)
    method = None if decay is None else decay.name
    return list(_operators.nms_padded(*given, top_k, max_out, method, sigma))
