"""The fused products."""

from typing import Any

from . import _native, _plugins
from ._arguments import Array, DTypeLike, dtype_name
from ._epilogue import Epilogue
from ._frameworks import framework_of, is_traced
from ._quantize import Quantized, unwrap
from ._weights import Weight

_QUANTIZE = _native.Step.quantize


def native_arguments(x: Any, w: object, epilogue: object) -> tuple[Array, Any, tuple[Any, ...]]:
    """The array in `x`, then `x` and the epilogue as native code takes them."""
    if not isinstance(w, Weight):
        raise TypeError(f"w is a {type(w).__name__}; expected a Weight, from sievelet.pack")
    if epilogue is not None and not isinstance(epilogue, Epilogue):
        raise TypeError(f"epilogue is a {type(epilogue).__name__}; expected an Epilogue")
    values, native = unwrap("x", x)
    return values, native, () if epilogue is None else epilogue._steps


def _as_quantized(values: Array, scale: Any, zero_point: Any) -> Quantized:
    """The result of a last `quantize` step, whose arrays broadcast against it."""
    rank = len(values.shape)
    shapes = [getattr(part, "shape", ()) for part in (scale, zero_point)]
    axes = tuple(sorted({rank + i for s in shapes for i in range(-len(s), 0) if s[i] != 1}))
    axis = None if not axes else axes[0] if len(axes) == 1 else axes
    return Quantized._trusting((values, scale, zero_point, axes), axis)


def as_returned(result: Array, steps: tuple[Any, ...]) -> Any:
    if steps and steps[-1][0] is _QUANTIZE:
        return _as_quantized(result, steps[-1][1], steps[-1][2])
    return result


def _multiply(
    feature_major: bool,
    x: Any,
    w: Weight,
    bias: Array | None,
    epilogue: Epilogue | None,
    out: Any,
    out_dtype: DTypeLike | None,
    transposes: bool,
) -> Any:
    values, x, steps = native_arguments(x, w, epilogue)
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    out = None if out is None else unwrap("out", out)[0]
    if is_traced(values):
        result = _plugins.torch_tracing.multiply(
            feature_major, x, w, bias, steps, transposes, out, dtype
        )
    else:
        framework = framework_of(values)
        result = _native.multiply(
            framework, feature_major, x, w._packed, bias, steps, transposes, out, dtype, w._streams
        )
        if out is None:
            result = framework.finish(result)
        else:
            framework_of(out).mark_written(out)
    return as_returned(result, steps)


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
    return _multiply(False, x, w, bias, epilogue, out, out_dtype, bool(transpose_out))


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
    return _multiply(True, x, w, bias, epilogue, out, out_dtype, bool(transpose_out))
