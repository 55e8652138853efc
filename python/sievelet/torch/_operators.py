"""`torch.ops.sievelet`: each operator's schema, its kernel, and its shapes for a tracer.

A weight is two arguments, its bytes and its layout. An operator's result thus depends on its
arguments alone, and layers with one layout can run the same compiled code.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._frameworks import framework_of
from .._native import BoxFormat, Decay, Step
from .._nms import run_padded
from .._quantize import quantized_parts
from ._calls import decode

_LIBRARY = torch.library.Library("sievelet", "DEF")

#: A weight's facts, with no bytes behind them.
read_layout = functools.lru_cache(maxsize=4096)(_native.read_layout)


class Product(NamedTuple):
    """What `product` encodes. A `Quantized`, as `x` or in a step, is the tuple of its parts."""

    feature_major: bool
    x: Any
    bias: Any
    steps: tuple[tuple[Any, ...], ...]
    transpose_out: bool
    dtype: str | None


def values_of(operand: Any) -> Any:
    return operand[0] if isinstance(operand, tuple) else operand


def _torch_type(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise TypeError(f"dtype is {name!r}; expected a name such as 'float16'")
    return dtype


def _define(schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    # As in eager calls, results take no part in autograd.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"sievelet::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.sievelet, name).default


def _product(weight: Tensor, layout: str, arrays: list[Tensor], call: str) -> Any:
    feature_major, x, bias, steps, transpose_out, dtype = decode(arrays, call)
    framework = framework_of(weight)
    packed = _native.weight_over(read_layout(layout), framework, weight)
    return _native.multiply(
        framework, feature_major, x, packed, bias, steps, transpose_out, None, dtype
    )


def _product_shape(weight: Tensor, layout: str, arrays: list[Tensor], call: str) -> Any:
    feature_major, x, _, steps, transpose_out, dtype = decode(arrays, call)
    x = values_of(x)
    rows = read_layout(layout).shape[0]
    if x.ndim < 2:
        shape = [rows]
    else:
        tokens = x.shape[-1 if feature_major else -2]
        matrix = (tokens, rows) if feature_major == transpose_out else (rows, tokens)
        shape = [*x.shape[:-2], *matrix]
    operands = [values_of(part) for step in steps if step[0] is not Step.gate for part in step]
    shapes = [operand.shape for operand in operands if isinstance(operand, Tensor)]
    if dtype is None and steps and steps[-1][0] is Step.quantize:
        dtype = steps[-1][-1]
    default = x.dtype if x.is_floating_point() else torch.float32
    return x.new_empty(
        torch.broadcast_shapes(shape, *shapes), dtype=_torch_type(dtype) if dtype else default
    )


def _quantize(arrays: list[Tensor], call: str) -> Any:
    x, scale, zero_point, axes, dtype = decode(arrays, call)
    return quantized_parts(x, scale, zero_point, axes, dtype, True)[0]


def _converted_shape(arrays: list[Tensor], call: str) -> Tensor:
    values, *_, dtype = decode(arrays, call)
    return arrays[0].new_empty(values.shape, dtype=_torch_type(dtype))


def _quantize_dynamic(x: Tensor, axes: list[int], dtype: str, symmetric: bool) -> list[Any]:
    return list(quantized_parts(x, None, None, axes, dtype, symmetric)[: 2 if symmetric else 3])


def _quantize_dynamic_shapes(
    x: Tensor, axes: list[int], dtype: str, symmetric: bool
) -> list[Tensor]:
    values = x.new_empty(x.shape, dtype=_torch_type(dtype))
    scale = x.new_empty([x.shape[axis] for axis in axes], dtype=torch.float32)
    return [values, scale] if symmetric else [values, scale, values.new_empty(scale.shape)]


def _dequantize(arrays: list[Tensor], call: str) -> Any:
    *parts, dtype = decode(arrays, call)
    return _native.dequantize(framework_of(parts[0]), tuple(parts), dtype)


def _nms_padded(*arguments: Any) -> list[Tensor]:
    *given, box_format, score_threshold, top_k, max_out, decay, sigma = arguments
    decay = None if decay is None else Decay[decay]
    return run_padded(*given, BoxFormat[box_format], score_threshold, top_k, max_out, decay, sigma)


def _nms_padded_shapes(boxes: Tensor, scores: Tensor, *options: Any) -> list[Tensor]:
    *_, top_k, max_out, decay, _ = options
    *images, count = scores.shape
    if max_out is None:
        max_out = count if top_k is None else torch.sym_min(count, top_k)
    keep = scores.new_empty([*images, max_out], dtype=torch.int64)
    decayed = [] if decay is None else [keep.new_empty(keep.shape, dtype=torch.float32)]
    return [keep, keep.new_empty(images), *decayed]


product = _define(
    "product(Tensor weight, str layout, Tensor[] arrays, str call) -> Tensor",
    _product,
    _product_shape,
)
#: Its call is `x`, the scale, the zero point, their axes, and the result's type.
quantize = _define("quantize(Tensor[] arrays, str call) -> Tensor", _quantize, _converted_shape)
#: Gives values and scales, and zero points unless it is symmetric.
quantize_dynamic = _define(
    "quantize_dynamic(Tensor x, int[] axes, str dtype, bool symmetric) -> Tensor[]",
    _quantize_dynamic,
    _quantize_dynamic_shapes,
)
#: Its call is the parts of a `Quantized`, and the result's type.
dequantize = _define(
    "dequantize(Tensor[] arrays, str call) -> Tensor", _dequantize, _converted_shape
)
#: With a `decay` it is Soft-NMS, and the new scores come last.
nms_padded = _define(
    "nms_padded(Tensor boxes, Tensor scores, float iou_threshold, Tensor? classes, Tensor? counts, "
    "str box_format, float? score_threshold, SymInt? top_k, SymInt? max_out, str? decay, "
    "float sigma) -> Tensor[]",
    _nms_padded,
    _nms_padded_shapes,
)
