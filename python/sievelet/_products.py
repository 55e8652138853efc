"""The fused products."""

from typing import Any

from . import _native
from ._arguments import Array, DTypeLike, dtype_name
from ._epilogue import Epilogue
from ._frameworks import framework_of
from ._quantize import Quantized, unwrap
from ._weights import Weight

_QUANTIZE = _native.Step.quantize


def native_arguments(
    feature_major: bool, x: Any, w: object, bias: Array | None, epilogue: object
) -> tuple[Any, bool, Any, _native.Weight, Any, tuple[Any, ...]]:
    if not isinstance(w, Weight):
        raise TypeError(f"w is a {type(w).__name__}; expected a Weight, from sievelet.pack")
    if epilogue is not None and not isinstance(epilogue, Epilogue):
        raise TypeError(f"epilogue is a {type(epilogue).__name__}; expected an Epilogue")
    values, native = unwrap("x", x)
    steps = () if epilogue is None else epilogue._steps
    return framework_of(values), feature_major, native, w._packed, bias, steps


def _as_quantized(values: Array, scale: Any, zero_point: Any) -> Quantized:
    """The result of a last `quantize` step, whose arrays broadcast against it."""
    rank = len(values.shape)
    shapes = [getattr(part, "shape", ()) for part in (scale, zero_point)]
    axes = tuple(sorted({rank + i for s in shapes for i in range(-len(s), 0) if s[i] != 1}))
    axis = None if not axes else axes[0] if len(axes) == 1 else axes
    return Quantized._trusting((values, scale, zero_point, axes), axis)


def _multiply(arguments: Any, out: Any, out_dtype: DTypeLike | None, transpose_out: bool) -> Any:
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    if out is None:
        result = arguments[0].finish(_native.multiply(*arguments, bool(transpose_out), None, dtype))
    else:
        result = _native.multiply(*arguments, bool(transpose_out), unwrap("out", out)[0], dtype)
    steps = arguments[-1]
    if steps and steps[-1][0] is _QUANTIZE:
        return _as_quantized(result, steps[-1][1], steps[-1][2])
    return result


def linear(
    x: Array | Quantized,
    w: Weight,
    bias: Array | None = None,
    epilogue: Epilogue | None = None,
    *,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
    transpose_out: bool = False,
) -> Any:
    """`epilogue(x @ w.T + bias)`, from `[..., K]` to `[..., N]`.

    A float `x` with int8 weights is quantized per token. The result has `x`'s float type, is
    float32 for a `Quantized` x, and is a `Quantized` after a last `quantize` step.
    `out_dtype="int32"` gives the exact sums. `out` may be an operand of the epilogue.
    """
    return _multiply(native_arguments(False, x, w, bias, epilogue), out, out_dtype, transpose_out)


def spmm(
    w: Weight,
    x: Array | Quantized,
    bias: Array | None = None,
    epilogue: Epilogue | None = None,
    *,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
    transpose_out: bool = False,
) -> Any:
    """The product of `linear` feature-major, from `[..., K, T]` to `[..., N, T]`.

    `bias` is `[N]`; the epilogue's operands broadcast against the result as it is returned.
    """
    return _multiply(native_arguments(True, x, w, bias, epilogue), out, out_dtype, transpose_out)
