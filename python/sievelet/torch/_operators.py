"""`torch.ops.sievelet`: each operator's schema, its kernel, and its shapes for a tracer.

A weight is two arguments, its bytes and its layout. An operator's result thus depends on its
arguments alone, and layers with one layout can run the same compiled code. The dispatcher leaves
out last arguments that have their defaults, so the functions here repeat those.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .. import _native
from .._frameworks import NO_ONNX
from .._native import BoxFormat, Decay, Step
from .._nms import run_padded
from .._quantize import quantized_parts
from ._allocation import IN_OPERATOR, new_empty
from ._calls import ACTIVATIONS, NAMES, either, product_of, torch_type, values_of

_LIBRARY = torch.library.Library("sievelet", "DEF")
_ALIGNMENT = 64
#: What differs in the schema of the overload `coded`.
_CODED = {"ScalarType": "int", "Tensor?[] ": "Tensor?[]? ", "int[] ": "int[]? ", "=[]": "=None"}
#: As PyTorch's stable ABI numbers them.
TYPE_CODES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}

#: Every operator. Each has its `python_kernel`, which Inductor's code calls past the dispatcher.
DEFINED: list[Any] = []

#: A weight's facts, with no bytes behind them.
read_layout = functools.lru_cache(maxsize=4096)(_native.read_layout)


def _unless_onnx(shapes: Callable[..., Any]) -> Callable[..., Any]:
    """The exporter would trace and decompose the whole model before it met an unknown operator."""

    def checked(*arguments: Any, **keywords: Any) -> Any:
        if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
            raise TypeError(NO_ONNX)
        return shapes(*arguments, **keywords)

    return checked


def weight_over(weight: Tensor, layout: str) -> _native.Weight:
    if weight.data_ptr() % _ALIGNMENT:
        # `torch.export.load` leaves a constant wherever it read the bytes to. It moves, once.
        weight.data = weight.data.clone()
    return _native.weight_over(read_layout(layout), IN_OPERATOR, weight)


def _define_coded(name: str, signature: str, kernel: Any, shapes: Any, tags: Any) -> None:
    """Packages call the overload `coded`, since the runtime of PyTorch 2.11 hands an operator
    another `ScalarType` than it was compiled with, and None for an empty list of tensors or ints.
    It takes each type as its number in `TYPE_CODES`, and those lists as optional."""
    arguments = signature.split(",")
    types = {code: dtype for dtype, code in TYPE_CODES.items()}

    def decoded(argument: str, value: Any) -> Any:
        if "ScalarType" in argument:
            return types.get(value)
        return [] if value is None and "[] " in argument else value

    def decoding(function: Any) -> Callable[..., Any]:
        return lambda *given, **keywords: function(*map(decoded, arguments, given), **keywords)

    for plain, coded in _CODED.items():
        signature = signature.replace(plain, coded)
    _LIBRARY.define(f"{name}.coded{signature}", tags=tags)
    _LIBRARY.impl(f"{name}.coded", decoding(kernel), "CompositeExplicitAutograd")
    _LIBRARY.impl(f"{name}.coded", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"sievelet::{name}.coded", decoding(shapes), lib=_LIBRARY)


def _define(
    schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any], *tags: torch.Tag
) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    # As in eager calls, results take no part in autograd.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"sievelet::{name}", _unless_onnx(shapes), lib=_LIBRARY)
    operator = getattr(torch.ops.sievelet, name).default
    operator.python_kernel = kernel
    DEFINED.append(operator)
    if "ScalarType" in schema:
        _define_coded(name, schema.removeprefix(name), kernel, shapes, tags)
    return operator


def _product(weight: Tensor, layout: str, *arguments: Any, **keywords: Any) -> Any:
    feature_major, x, bias, steps, transpose_out, dtype = product_of(*arguments, **keywords)
    packed = weight_over(weight, layout)
    return _native.multiply(
        IN_OPERATOR, feature_major, x, packed, bias, steps, transpose_out, None, dtype
    )


def _product_shape(weight: Tensor, layout: str, *arguments: Any) -> Any:
    feature_major, x, _, steps, transpose_out, dtype = product_of(*arguments)
    x = values_of(x)
    rows = read_layout(layout).shape[0]
    if x.ndim < 2:
        shape = [rows]
    else:
        tokens = x.shape[-1 if feature_major else -2]
        matrix = (tokens, rows) if feature_major == transpose_out else (rows, tokens)
        shape = [*x.shape[:-2], *matrix]
    operands = [values_of(part) for step in steps if step[0] is not Step.gate for part in step]
    if shapes := [operand.shape for operand in operands if isinstance(operand, Tensor)]:
        shape = torch.broadcast_shapes(shape, *shapes)
    if dtype is None and steps and steps[-1][0] is Step.quantize:
        dtype = steps[-1][-1]
    default = x.dtype if x.is_floating_point() else torch.float32
    return x.new_empty(shape, dtype=torch_type(dtype) if dtype else default)


def _converted_shape(x: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _quantize(x: Tensor, dtype: torch.dtype, *parameters: Any) -> Any:
    scales, scale, zero_points, zero_point, axes, rotation = parameters
    given = either(scales, scale), either(zero_points, zero_point)
    return quantized_parts(x, *given, axes, NAMES[dtype], True, rotation)[0]


def _dequantize(values: Tensor, dtype: torch.dtype, *parameters: Any) -> Any:
    scales, scale, zero_points, zero_point, axes, rotation = parameters
    parts = values, either(scales, scale), either(zero_points, zero_point), tuple(axes), rotation
    return _native.dequantize(IN_OPERATOR, parts, NAMES[dtype])


def _quantize_dynamic(
    x: Tensor, dtype: torch.dtype, axes: list[int], symmetric: bool, rotation: int
) -> list[Tensor]:
    results = _quantize_dynamic_results(x, dtype, axes, symmetric)
    zero_point = (0 if dtype is torch.int8 else 128) if symmetric else results[2]
    parts = results[0], results[1], zero_point, tuple(axes), rotation
    _native.quantize(IN_OPERATOR, x, parts, True)
    return results


def _quantize_dynamic_results(
    x: Tensor, dtype: torch.dtype, axes: list[int], symmetric: bool, *_: Any
) -> list[Tensor]:
    shape = x.shape
    groups = [shape[axis] for axis in axes]
    results = [new_empty(x, shape, dtype), new_empty(x, groups, torch.float32)]
    return results if symmetric else [*results, new_empty(x, groups, dtype)]


def _empty_feature_major(like: Tensor, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Each feature's tokens start a cache line, as sparse kernels read them best."""
    leading = shape[:-1]
    tokens = math.prod(leading)
    strides = [math.prod(leading[axis + 1 :]) for axis in range(len(leading))]
    return like.new_empty_strided(shape, [*strides, (tokens + 127) // 128 * 128], dtype=dtype)


def _row_results(
    x: Tensor,
    dtype: torch.dtype,
    scale: float | None,
    floats: torch.dtype | None,
    sums: bool,
    feature_major: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """What a row kernel writes: the quantized values, their scales, the floats and the sums."""
    shape = tuple(x.shape)
    return (
        (_empty_feature_major if feature_major else new_empty)(x, shape, dtype),
        new_empty(x, shape[:-1], torch.float32) if scale is None else None,
        None if floats is None else new_empty(x, shape, floats),
        new_empty(x, shape, x.dtype) if sums else None,
    )


def _present(results: Sequence[Tensor | None]) -> list[Tensor]:
    return [result for result in results if result is not None]


def _norm_quantize(
    x: Tensor,
    dtype: torch.dtype,
    scale: float | None,
    zero_point: int,
    rotation: int,
    floats: torch.dtype | None,
    sums: bool,
    residual: Tensor | None,
    rms: bool,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    *,
    feature_major: bool = False,
) -> list[Tensor]:
    results = _row_results(x, dtype, scale, floats, sums, feature_major)
    values, scales, out, sum_out = results
    inputs = x, residual, rms, eps, weight, bias, gain, shift
    static = None if scale is None else (scale, zero_point)
    _native.norm_rows(IN_OPERATOR, *inputs, sum_out, out, rotation, values, scales, static)
    return _present(results)


def _norm_quantize_shapes(x: Tensor, *arguments: Any, feature_major: bool = False) -> list[Tensor]:
    dtype, scale, _, _, floats, sums = arguments[:6]
    return _present(_row_results(x, dtype, scale, floats, sums, feature_major))


def _activate_quantize(
    x: Tensor,
    dtype: torch.dtype,
    scale: float | None,
    zero_point: int,
    rotation: int,
    activation: str | None,
    up: Tensor | None,
) -> list[Tensor]:
    values, scales, _, _ = _row_results(x, dtype, scale, None, False, False)
    function = None if activation is None else ACTIVATIONS[activation]
    static = None if scale is None else (scale, zero_point)
    _native.activate_rows(IN_OPERATOR, x, function, up, None, rotation, values, scales, static)
    return _present((values, scales))


def _activate_quantize_shapes(
    x: Tensor, dtype: torch.dtype, scale: float | None, *_: Any
) -> list[Tensor]:
    return _present(_row_results(x, dtype, scale, None, False, False))


def _attention_by_pytorch(
    q: Tensor, k: Tensor, v: Tensor, words: Tensor | None, bias: Tensor | None, scale: float
) -> Tensor:
    mask = None if bias is None else bias[..., : k.shape[2]].float()
    if words is not None:
        bits = (words[..., None] >> torch.arange(64, device=q.device)) & 1
        mask = bits.flatten(2)[:, None, :, : k.shape[2]] != 0
    operands = q.float(), k.float(), v.float()
    result = scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).flatten(2).to(q.dtype)


def _attention(*arguments: Any) -> Tensor:
    q, k, v, words, _, bias, scale, _, out_scale, zero_point = arguments
    out = _attention_shape(*arguments)
    if not q.is_cuda or q.numel() == 0 or k.shape[2] == 0:
        result = _attention_by_pytorch(q, k, v, words, bias, scale)
        if out_scale is not None:
            result = quantized_parts(result, out_scale, zero_point, None, "int8", True)[0]
        return out.copy_(result)
    from ._attention_kernels import attention  # PyTorch brings Triton only where there is a GPU

    arrays = [t if t is None or t.stride(-1) == 1 else t.contiguous() for t in arguments[:6]]
    with torch.cuda._DeviceGuard(q.get_device()):
        attention(arrays, scale, out, (out_scale, zero_point))
    return out


def _attention_shape(q: Tensor, *arguments: Any) -> Tensor:
    *_, feature_major, out_scale, _ = arguments
    batch, heads, queries, depth = q.shape
    shape, dtype = (batch, queries, heads * depth), q.dtype if out_scale is None else torch.int8
    out: Tensor = (_empty_feature_major if feature_major else new_empty)(q, shape, dtype)
    return out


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


_PARAMETERS = "Tensor? scales, float scale, Tensor? zero_points, float zero_point, int[] axes"
_ROWS = "Tensor x, ScalarType dtype, float? scale, int zero_point, int rotation"

#: `linear` and `spmm`. `epilogue` names the ops, such as "gelu", "rsub", "gate_silu" and
#: "quantize_int8". Each has three places in `operands` and `constants`: for its operand's values,
#: scale and zero point, or else for its arguments. `scales` to `rotation` describe an 8-bit `x`.
product = _define(
    "product(Tensor weight, str layout, Tensor x, Tensor? bias, ScalarType? dtype, "
    "str[] epilogue, Tensor?[] operands, float[] constants, Tensor? scales=None, "
    "float scale=1.0, Tensor? zero_points=None, float zero_point=0.0, int[] axes=[], "
    "int rotation=0, bool feature_major=False, bool transpose_out=False) -> Tensor",
    _product,
    _product_shape,
)
quantize = _define(
    f"quantize(Tensor x, ScalarType dtype, {_PARAMETERS}, int rotation) -> Tensor",
    _quantize,
    _converted_shape,
)
dequantize = _define(
    f"dequantize(Tensor values, ScalarType dtype, {_PARAMETERS}, int rotation) -> Tensor",
    _dequantize,
    _converted_shape,
)
#: Gives values and scales, and zero points unless it is symmetric.
quantize_dynamic = _define(
    "quantize_dynamic(Tensor x, ScalarType dtype, int[] axes, bool symmetric, int rotation) "
    "-> Tensor[]",
    _quantize_dynamic,
    _quantize_dynamic_results,
)
#: `(norm(x + residual) * weight + bias) * (1 + gain) + shift`. Gives the quantized values; each
#: token's scale, unless `scale` is given; the result as `floats`, and the `sums`, if asked.
#: Values that are `feature_major` have contiguous tokens. They may also be of x's own type.
norm_quantize = _define(
    f"norm_quantize({_ROWS}, ScalarType? floats, bool sums, Tensor? residual, bool rms, "
    "float eps, Tensor? weight, Tensor? bias, Tensor? gain, Tensor? shift, *, "
    "bool feature_major=False) -> Tensor[]",
    _norm_quantize,
    _norm_quantize_shapes,
)
#: `activation(x) * up`. Gives the quantized values, and each token's scale unless `scale` is given.
activate_quantize = _define(
    f"activate_quantize({_ROWS}, str? activation, Tensor? up) -> Tensor[]",
    _activate_quantize,
    _activate_quantize_shapes,
)
#: Takes `[batch, heads, tokens, depth]`, with fewer heads for `k` and `v` if queries share them,
#: and gives `[batch, queries, heads * depth]`. It may have a packed mask or a padded bias, which
#: `_attention_kernels` describes. With `out_scale` the result is quantized to int8.
attention = _define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? words, Tensor? extents, Tensor? bias, "
    "float scale, bool feature_major, float? out_scale, int zero_point) -> Tensor",
    _attention,
    _attention_shape,
    torch.Tag.flexible_layout,
)
#: With a `decay` it is Soft-NMS, and the new scores come last.
nms_padded = _define(
    "nms_padded(Tensor boxes, Tensor scores, float iou_threshold, Tensor? classes, Tensor? counts, "
    "str box_format, float? score_threshold, SymInt? top_k, SymInt? max_out, str? decay, "
    "float sigma) -> Tensor[]",
    _nms_padded,
    _nms_padded_shapes,
)
