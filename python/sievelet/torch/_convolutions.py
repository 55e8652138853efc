"""The modules that stand in for convolutions."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._conv import conv2d, geometry_of
from .._quantize import Quantized, dequantize
from .._weights import pack
from . import _traced
from ._calls import NAMES, Product
from ._conv_operators import Quantizing, convolve
from ._layers import PackedLayer, without_gradient
from ._stored import shared_multiplier
from ._walk import strided
from ._weight_view import refuse_write


class PackedConv(PackedLayer):
    """Stands for a 1×1 convolution. The result is channels-last if the input is."""

    def __init__(self, original: Any, *arguments: Any) -> None:
        super().__init__(original, *arguments)
        self.in_channels, self.out_channels = self.in_features, self.out_features
        self.kernel_size, self.stride = original.kernel_size, original.stride
        self.padding, self.dilation, self.groups = original.padding, original.dilation, 1

    def _check(self, x: Tensor) -> None:
        channels = -len(self.stride) - 1
        if x.dim() + channels not in (0, 1) or x.shape[channels] != self.in_channels:
            raise ValueError(
                f"input has shape {list(x.shape)}; expected an optional batch axis, "
                f"{self.in_channels} channels and {len(self.stride)} more axes"
            )

    def _multiply_rows(self, x: Tensor) -> Any:
        if torch.compiler.is_compiling():
            return self.multiply(x, self.bias)
        return self._multiply_eagerly(x)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        x, channels = strided(input, self.stride), -len(self.stride) - 1
        if x.stride(channels) == 1:
            return torch.movedim(self._multiply_rows(x.movedim(channels, -1)), -1, channels)
        y = self.multiply(x.flatten(channels + 1), self.bias, feature_major=True)
        return torch.unflatten(y, -1, x.shape[channels + 1 :])

    def assign_weight(self, weight: Any) -> None:
        """Takes the weight times a factor for each output channel, as code that folds a batch norm
        gives it. The factors go into the scales, so nothing is rounded again."""
        is_tensor = isinstance(weight, Tensor) and weight.shape == self.weight_shape
        if not is_tensor or self._float_dtype is not None or self.stored.is_absent:
            refuse_write()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a converted layer's weight is read")
            new = weight.detach().to(self.device, torch.float64).flatten(1)
        old = self.float_weight().double().flatten(1)
        factors = (new * old).sum(1) / old.square().sum(1).clamp(min=1e-300)
        slack = max(torch.finfo(self.dtype).eps, 1e-6) * new.norm(dim=1)
        if not ((new - factors[:, None] * old).norm(dim=1) <= slack).all():
            refuse_write()
        packed = self.stored.packed
        q = packed.to_dense()
        values, scale, zero_point = map(torch.as_tensor, (q.values, q.scale, q.zero_point))
        if values.dtype != torch.int8 or zero_point.any() or values.min() == -128:
            refuse_write()  # the values cannot be negated
        factors = factors.to(scale)
        signs = factors.sign().to(torch.int8).view(-1, *[1] * (values.dim() - 1))
        scale = torch.where(factors == 0, scale, scale * factors.abs())
        rescaled = Quantized(values * signs, scale, axis=0, rotation=packed.rotation)
        self.stored.hold(
            pack(rescaled, vector=packed.vector, pattern=packed.pattern, device=packed.device)
        )


class PackedConv1d(PackedConv, nn.Conv1d):
    pass


class PackedConv3d(PackedConv, nn.Conv3d):
    pass


class PackedConv2d(PackedConv, nn.Conv2d):
    """Stands for a convolution with any kernel. Its result is laid out as PyTorch's would be."""

    #: Whether the float weight was channels-last, which makes any result so.
    is_channels_last = False
    #: The static scale over the input multiplier.
    channel_scales: Tensor | None = None

    def __init__(self, original: Any, *arguments: Any) -> None:
        super().__init__(original, *arguments)
        if isinstance(original, PackedConv2d):
            self.is_channels_last = original.is_channels_last
        else:
            self.is_channels_last = _is_channels_last(original.weight)
        self.prepare()

    def prepare(self) -> None:
        self.channel_scales = None
        multiplier = self.input_multiplier
        if self.input_scale is not None and multiplier is not None and not multiplier.is_meta:
            scales = self.input_scale / multiplier.float()
            self.channel_scales = shared_multiplier(scales.view(1, -1, 1, 1))

    def _describe_weight(self) -> None:
        super()._describe_weight()
        packed = self.stored.packed
        self._is_spatial = len(packed.shape) == 4
        is_special = packed.vector or packed.pattern or packed.rotation or self.is_asymmetric
        self._is_dense_int8 = self._float_dtype is None and not is_special
        self.has_siblings = not self._is_dense_int8

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedLayer":
        like = torch.empty(2, 2, 2, 2, dtype=self.dtype, device=self.device)
        like = like.to(memory_format=torch.channels_last) if self.is_channels_last else like
        super()._apply(fn, recurse)
        self.is_channels_last = _is_channels_last(fn(like))
        return self

    def float_weight(self) -> Tensor:
        if not self._is_spatial or self.stored.is_absent:
            return super().float_weight()
        packed = self.stored.packed
        if torch.compiler.is_compiling():  # the response to an impulse in each channel
            impulses = torch.eye(self.in_channels, dtype=torch.float32, device=self.device)
            padding = tuple([extent - 1 for extent in self.kernel_size])
            responses = conv2d(impulses[:, :, None, None], packed, padding=padding)
            weight: Tensor = responses.transpose(0, 1).flip(2, 3)
        else:
            weight = torch.as_tensor(dequantize(packed.to_dense())).to(self.device)
        if self.input_multiplier is not None:
            weight = weight * self.input_multiplier[:, None, None]
        return weight.to(self.dtype).contiguous()

    def forward(self, input: Tensor) -> Tensor:
        if not (self._is_spatial or (torch.compiler.is_compiling() and self._is_dense_int8)):
            return super().forward(input)
        self._check(input)
        x = self.padded(input)
        if x.dim() == 3:
            return self.convolve(x[None], self.bias)[0].contiguous()
        y = self.convolve(x, self.bias)
        if self._is_spatial:
            return y if self.is_channels_last or _is_channels_last(x) else y.contiguous()
        return y if x.stride(1) == 1 else y.contiguous()

    def padded(self, x: Tensor) -> Tensor:
        """With any padding that is not zeros."""
        if self.padding_mode == "zeros" or not self._is_spatial:
            return x
        return functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)

    def convolve(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """From a `padded` `[B, C, H, W]` to a channels-last result."""
        given, dtype = x, self.result_dtype(x)
        padding: Any = self.padding if self.padding_mode == "zeros" else (0, 0)
        if self._is_absent():
            self._check_meta(x.device)
            weight = x.new_empty(self.weight_shape)
            return functional.conv2d(x, weight, None, self.stride, padding, self.dilation).to(dtype)
        if self.input_scale is None and self.input_multiplier is not None:
            x = x * self.input_multiplier[:, None, None]
        per_pixel = self.input_scale is None and not self._is_spatial
        static = self.input_scale, self.input_zero_point, self.channel_scales, self.result_scale
        quantizing = per_pixel, *static
        if isinstance(padding, str):
            geometry = geometry_of(self.kernel_size, self.stride, padding, self.dilation)
        else:
            geometry = (*self.stride, *padding, *padding, *self.dilation)
        if torch.compiler.is_compiling() or type(x) is torch._subclasses.FakeTensor:
            shown = self._traced_weight()
            return _traced.convolution_layer(x, shown, bias, dtype, geometry, *quantizing)
        w = self.stored.packed
        call = Product(False, x, bias, (), False, NAMES.get(dtype))
        y = convolve(w._packed, geometry, Quantizing(*quantizing), call, None, w._streams)
        return without_gradient(given, y)


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()
