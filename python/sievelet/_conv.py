"""Convolution, and quantizing the images that it reads."""

from collections.abc import Sequence
from typing import Any

from . import _native, _plugins
from ._arguments import Array, DTypeLike, dtype_name, integer, listed, real
from ._epilogue import Epilogue
from ._frameworks import framework_of, is_traced
from ._products import as_returned, native_arguments
from ._quantize import Quantized, check_byte_type, scale_on, unwrap, zero_point_on
from ._weights import Weight

Pair = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
#: As native code takes it: the strides, the padding above, left, below and right, the dilations.
Geometry = tuple[int, ...]


def _two(name: str, value: Any) -> Sequence[Any]:
    if type(value) is not tuple and getattr(value, "ndim", isinstance(value, Sequence)):
        value = tuple(listed(name, value, "a whole number, or two"))
    if type(value) is not tuple:
        return value, value
    if len(value) not in (1, 2):
        raise ValueError(f"{name} is {value!r}; expected a whole number, or two")
    return value[0], value[-1]


def pair_of(name: str, value: Any) -> tuple[int, int]:
    if type(value) is int and abs(value) < 1 << 32:
        return value, value
    first, second = _two(name, value)
    return integer(name, first), integer(name, second)


def geometry_of(kernel: Sequence[int], stride: Pair, padding: Padding, dilation: Pair) -> Geometry:
    strides, dilations = pair_of("stride", stride), pair_of("dilation", dilation)
    if not isinstance(padding, str):
        (top, bottom), (left, right) = (pair_of("padding", one) for one in _two("padding", padding))
    elif padding == "valid":
        top = bottom = left = right = 0
    elif padding != "same":
        raise ValueError(f"padding is {padding!r}; expected 'same', 'valid' or numbers")
    elif strides != (1, 1):
        raise ValueError(f"padding is 'same' with stride {strides}; expected a stride of 1")
    else:
        down, across = ((size - 1) * step for size, step in zip(kernel, dilations, strict=True))
        top, bottom, left, right = down // 2, down - down // 2, across // 2, across - across // 2
    return (*strides, top, left, bottom, right, *dilations)


def output_size(size: Sequence[Any], kernel: Sequence[int], geometry: Geometry) -> tuple[Any, ...]:
    """The height and width of the result, from those of x, which may be symbolic."""
    return tuple(
        (size[i] + geometry[2 + i] + geometry[4 + i] - (kernel[i] - 1) * geometry[6 + i] - 1)
        // geometry[i]
        + 1
        for i in range(2)
    )


def kernel_of(w: Weight) -> tuple[int, ...]:
    return w.shape[2:] or (1, 1)


def convolve(
    x: Array | Quantized,
    w: Weight,
    bias: Array | None = None,
    epilogue: Epilogue | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
    x_scale: float | None = None,
    x_zero_point: int = 0,
    x_dtype: DTypeLike = "int8",
) -> Any:
    """`conv2d`. With `x_scale`, a float x is quantized by that in the pass that lays it out."""
    values, native, steps = native_arguments(x, w, epilogue)
    geometry = geometry_of(kernel_of(w), stride, padding, dilation)
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    out = None if out is None else unwrap("out", out)[0]
    if is_traced(values):
        result = _plugins.torch_tracing.conv2d(native, w, bias, steps, geometry, out, dtype)
        return as_returned(result, steps)
    grid = None
    if x_scale is not None:
        grid = real("x_scale", x_scale), real("x_zero_point", x_zero_point), dtype_name(x_dtype)
    framework = framework_of(values)
    result = _native.conv2d(
        framework, native, w._packed, bias, steps, geometry, grid, out, dtype, w._streams
    )
    if out is None:
        result = framework.finish(result)
    else:
        framework_of(out).mark_written(out)
    return as_returned(result, steps)


def conv2d(
    x: Array | Quantized,
    w: Weight,
    bias: Array | None = None,
    epilogue: Epilogue | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`epilogue(conv2d(x, w) + bias)`, from `[B, C, H, W]` to a channels-last `[B, N, OH, OW]`.

    `w` is `pack` of an `[N, C, R, S]` `Quantized`. A float `x` is quantized with a scale for each
    image. `padding` is a number, `(height, width)`, `((top, bottom), (left, right))`, "valid" or
    "same", and stands for real zeros. The result's type, `out` and `out_dtype` are as in `linear`.
    """
    return convolve(
        x,
        w,
        bias,
        epilogue,
        stride=stride,
        padding=padding,
        dilation=dilation,
        out=out,
        out_dtype=out_dtype,
    )


def conv2d_microseconds(
    device: int,
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    geometry: Geometry,
    x_dtype: str = "int8",
    result_bytes: int = 1,
    dynamic: bool = False,
) -> float:
    """The predicted time of a layer that has not been packed, with the passes over its x."""
    return _native.conv2d_microseconds(
        device, tuple(x_shape), tuple(w_shape), geometry, x_dtype, result_bytes, dynamic
    )


def quantize_image(
    x: Array,
    scale: Any = None,
    zero_point: Any = 0,
    dtype: DTypeLike = "int8",
    out: Array | None = None,
) -> Quantized:
    """`quantize`, from `[B, C, H, W]` of any strides to channels-last.

    Without `scale`, each image gets a symmetric one of its own. An array is along the channels.
    """
    framework = framework_of(x)
    device, shape, _ = _native.inspect(framework, "x", x)
    if len(shape) != 4:
        raise ValueError(f"x has shape {list(shape)}; expected [B, C, H, W]")
    dtype = dtype_name(dtype)
    check_byte_type("dtype", dtype)
    values = framework.empty_channels_last(device, shape, dtype) if out is None else out
    dynamic = scale is None
    scale = (
        framework.empty(device, shape[:1], "float32")
        if dynamic
        else scale_on(device, framework, scale)
    )
    zero_point = zero_point_on(device, framework, zero_point, dtype)
    has_arrays = not all(isinstance(part, int | float) for part in (scale, zero_point))
    axes = (0,) if dynamic else (1,) if has_arrays else ()
    _native.quantize_image(framework, x, (values, scale, zero_point, axes), dynamic)
    if out is None:
        values = framework.finish(values)
    else:
        framework_of(out).mark_written(out)
    scale = framework.finish(scale) if dynamic else scale
    return Quantized._trusting((values, scale, zero_point, axes), axes[0] if axes else None)
