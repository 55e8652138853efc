"""Calls the row kernels alone, for their benchmark and tests. The package has them as operators.

`norm` and `activate` allocate nothing, and write the outputs that they are given. Each computes y
in float32 and rounds it to the type of `out`, or else of x. `out` gets y. `values` gets y after the
rotation, quantized: to int8 with a scale for each row, which goes to `scales`, or with
`static=(scale, zero_point)`. An output may be the very elements of x, `residual` or `up`.
"""

from typing import Any

from sievelet import _native
from sievelet._arguments import Array, DTypeLike, choice, dtype_name
from sievelet._frameworks import framework_of
from sievelet._quantize import block_of

_ACTIVATIONS: dict[str | None, Any] = {None: None} | dict(_native.Activation.__members__)


def norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    rms: bool = False,
    eps: float = 1e-5,
    residual: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    sum_out: Array | None = None,
    out: Array | None = None,
    rotation: int | None = None,
    values: Array | None = None,
    scales: Array | None = None,
    static: tuple[Any, Any] | None = None,
) -> None:
    """`y = (norm(x + residual) * weight + bias) * (1 + scale) + shift`; `sum_out` gets the sum.

    The norm is LayerNorm, or RMSNorm. The other inputs broadcast to `x`.
    """
    inputs = (x, residual, rms, eps, weight, bias, scale, shift)
    outputs = (sum_out, out, block_of(rotation), values, scales, static)
    _native.norm_rows(framework_of(x), *inputs, *outputs)


def activate(
    x: Array,
    activation: str | None = None,
    *,
    up: Array | None = None,
    out: Array | None = None,
    rotation: int | None = None,
    values: Array | None = None,
    scales: Array | None = None,
    static: tuple[Any, Any] | None = None,
) -> None:
    """`y = activation(x) * up`."""
    function = choice("activation", activation, _ACTIVATIONS)
    block = block_of(rotation)
    _native.activate_rows(framework_of(x), x, function, up, out, block, values, scales, static)


def rotate(x: Array, block: int, dtype: DTypeLike | None = None) -> Array:
    """`x` times a normalized Hadamard matrix, in blocks along the last axis: its own inverse."""
    framework = framework_of(x)
    device, shape, own = _native.inspect(framework, "x", x)
    rotated = framework.empty(device, shape, own if dtype is None else dtype_name(dtype))
    activate(x, rotation=block, values=rotated)
    return framework.finish(rotated)
