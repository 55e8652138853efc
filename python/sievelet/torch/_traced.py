"""What the public functions do in place of calling native code while PyTorch traces them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import dtype_name, number_or_array
from .._native import BoxFormat, Decay
from .._quantize import Parts
from .._weights import Weight
from . import _calls, _operators


def _encode(*arguments: Any) -> tuple[list[Tensor], str]:
    arrays, call = _calls.encode(arguments)
    for array in arrays:
        if not isinstance(array, Tensor | np.ndarray):
            raise TypeError(f"an argument is a {type(array).__name__}; expected a tensor")
    return [torch.as_tensor(a) if isinstance(a, np.ndarray) else a for a in arrays], call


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
    if w._tensor is None:
        raise TypeError(
            "w was packed from CuPy or before torch was imported; expected one packed with torch"
        )
    if out is not None:
        if dtype not in (None, dtype_name(out.dtype)):
            raise TypeError(f"out is {dtype_name(out.dtype)}; expected {dtype}")
        dtype = dtype_name(out.dtype)
    arrays, call = _encode(feature_major, x, bias, steps, transpose_out, dtype)
    result = _operators.product(w._tensor, w._layout, arrays, call)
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
    x: Tensor, scale: Any, zero_point: Any, axes: tuple[int, ...], dtype: str, symmetric: bool
) -> Parts:
    if scale is None:
        values, scale, *found = _operators.quantize_dynamic(x, axes, dtype, symmetric)
        middle = 0 if dtype == "int8" else 128
        return values, scale, middle if symmetric else found[0], axes
    scale, zero_point = grid_on(x.device, scale, zero_point)
    return _operators.quantize(*_encode(x, scale, zero_point, axes, dtype)), scale, zero_point, axes


def dequantize(parts: Parts, dtype: str) -> Any:
    return _operators.dequantize(*_encode(*parts, dtype))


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
