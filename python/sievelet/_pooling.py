"""Pooling of `[B, C, H, W]` arrays, for the PyTorch backend. Channels-last is fastest."""

from . import _native
from ._arguments import Array, DTypeLike, dtype_name
from ._conv import Padding, Pair, geometry_of, pair_of
from ._frameworks import framework_of
from ._quantize import Quantized, unwrap


def max_pool2d(
    x: Array,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    out: Array | None = None,
) -> Array:
    """PyTorch's, for floats and bytes. The result is channels-last."""
    size = pair_of("kernel", kernel)
    geometry = geometry_of(size, size if stride is None else stride, padding, dilation)
    framework = framework_of(x)
    result = _native.max_pool2d(framework, x, size, geometry, bool(ceil_mode), out)
    if out is None:
        return framework.finish(result)
    framework_of(out).mark_written(out)
    return out


def global_average_pool(x: Array | Quantized, out_dtype: DTypeLike | None = None) -> Array:
    """The mean of each channel, as `[B, C, 1, 1]` floats."""
    values, native = unwrap("x", x)
    framework = framework_of(values)
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    return framework.finish(_native.global_average_pool(framework, native, dtype))
