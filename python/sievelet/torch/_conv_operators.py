"""The operators of `torch.ops.sievelet` that work on `[B, C, H, W]` images.

Their results are channels-last. Those that end in `_into` write to some channels of a wider array,
and only the backend's passes make them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import _native
from .._conv import output_size, quantize_image
from .._frameworks import framework_of
from .._native import Step
from .._pooling import max_pool2d
from . import _calls
from ._calls import Product, product_of, torch_type, values_of
from ._operators import _define, read_layout, weight_over


class Quantizing(NamedTuple):
    """How a convolution quantizes a float x: by default, with a dynamic scale for each image."""

    #: A dynamic scale for each pixel, which only a 1×1 kernel can have.
    per_pixel: bool = False
    #: A static one.
    scale: float | None = None
    zero_point: int = 0
    #: `[1, C, 1, 1]`, which x is divided by in place of `scale`. The weight has the difference.
    channel_scales: Any = None
    #: Only for the backend, which may round a result that is a residual to int8 by this.
    result_scale: float | None = None

    @property
    def encoding(self) -> tuple[int, str]:
        """The zero point and the type. Where no value is negative, uint8 has the same levels with
        no zero point, which saves the kernels some work."""
        return (0, "uint8") if self.zero_point == -128 else (self.zero_point, "int8")


def empty_image(like: Tensor, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    batch, channels, height, width = shape
    return like.new_empty((batch, height, width, channels), dtype=dtype).permute(0, 3, 1, 2)


def arguments_of(call: Product) -> tuple[Any, ...]:
    """Those of `sievelet::conv2d`, from x on."""
    *arguments, rotation, _, _ = _calls.arguments_of(call)
    if rotation:
        raise ValueError("x is rotated; expected one that is not")
    return tuple(arguments)


def _by_pixel(part: Any) -> Any:
    """An argument of an epilogue op, for a result whose last axis is the channels."""
    if isinstance(part, tuple):
        return (*map(_by_pixel, part[:3]), tuple(sorted((0, 3, 1, 2)[axis] for axis in part[3])))
    if isinstance(part, Tensor):
        return part[(None,) * (4 - part.ndim)].permute(0, 2, 3, 1)
    return part


def convolve(
    packed: _native.Weight,
    geometry: Sequence[int],
    quantizing: Quantizing,
    call: Product,
    out: Tensor | None = None,
    streams: Any = None,
) -> Any:
    _, x, bias, steps, _, dtype = call
    per_pixel, scale, _, channel_scales, _ = quantizing
    framework = framework_of(values_of(x))
    if per_pixel:
        x = x[:, :, :: geometry[0], :: geometry[1]].permute(0, 2, 3, 1)
        steps = tuple(tuple(map(_by_pixel, step)) for step in steps)
        y = _native.multiply(
            framework, False, x, packed, bias, steps, False, _by_pixel(out), dtype, streams
        )
        return y.permute(0, 3, 1, 2)
    grid = None if scale is None else (scale, *quantizing.encoding)
    if grid is not None and channel_scales is not None:
        x, grid = (quantize_image(x, channel_scales, *grid[1:]).values, *grid[:2], ()), None
    y = _native.conv2d(
        framework, x, packed, bias, steps, tuple(geometry), grid, out, dtype, streams
    )
    return y


def _conv2d(
    weight: Tensor,
    layout: str,
    geometry: list[int],
    *arguments: Any,
    out: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    packed = weight_over(weight, layout)
    call = product_of(*arguments[5:], **keywords)
    y: Tensor = convolve(packed, geometry, Quantizing(*arguments[:5]), call, out)
    return y


def _conv2d_shape(weight: Tensor, layout: str, geometry: list[int], *arguments: Any) -> Tensor:
    _, x, _, steps, _, dtype = product_of(*arguments[5:])
    x = values_of(x)
    features, channels, *kernel = read_layout(layout).shape
    if x.ndim != 4 or x.shape[1] != channels:
        raise ValueError(f"x has shape {list(x.shape)}; expected [B, {channels}, H, W]")
    size = output_size(x.shape[2:], kernel or (1, 1), tuple(geometry))
    if any(extent < 1 for extent in size):
        raise ValueError(
            f"x has shape {list(x.shape)}, which gives no output with a kernel of {kernel}, stride "
            f"{geometry[:2]}, padding {geometry[2:6]} and dilation {geometry[6:]}"
        )
    if dtype is None and steps and steps[-1][0] is Step.quantize:
        dtype = steps[-1][-1]
    default = x.dtype if x.is_floating_point() else torch.float32
    return empty_image(x, (x.shape[0], features, *size), torch_type(dtype) if dtype else default)


def _conv2d_into(wide: Tensor, first: int, *arguments: Any, **keywords: Any) -> None:
    features = read_layout(arguments[1]).shape[0]
    _conv2d(*arguments, out=wide.narrow(1, first, features), **keywords)


def _max_pool_shape(x: Tensor, *options: Any) -> Tensor:
    return empty_image(x, functional.max_pool2d(x.float(), *options).shape, x.dtype)


def _max_pool_into(wide: Tensor, first: int, x: Tensor, *options: Any) -> None:
    max_pool2d(x, *options, out=wide.narrow(1, first, x.shape[1]))  # type: ignore[misc]


def _nothing(*_: Any) -> None:
    pass


#: `geometry` is the two strides, the padding above, left, below and right, and the two dilations.
#: The next five are those of `Quantizing`, and the rest those of `product`.
_CONVOLUTION = (
    "Tensor weight, str layout, int[] geometry, bool per_pixel, float? x_scale, int x_zero_point, "
    "Tensor? channel_scales, float? result_scale, Tensor x, Tensor? bias, ScalarType? dtype, "
    "str[] epilogue, Tensor?[] operands, float[] constants, Tensor? scales=None, float scale=1.0, "
    "Tensor? zero_points=None, float zero_point=0.0, int[] axes=[]"
)
_POOL = "Tensor x, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
_INTO = "Tensor(a!) wide, int first"

conv2d = _define(f"conv2d({_CONVOLUTION}) -> Tensor", _conv2d, _conv2d_shape)
conv2d_into = _define(f"conv2d_into({_INTO}, {_CONVOLUTION}) -> ()", _conv2d_into, _nothing)
max_pool = _define(f"max_pool({_POOL}) -> Tensor", max_pool2d, _max_pool_shape)
max_pool_into = _define(f"max_pool_into({_INTO}, {_POOL}) -> ()", _max_pool_into, _nothing)
