"""Predicted times of a convolution with the passes around it, in floats and in int8."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .._arguments import dtype_name
from .._conv import conv2d_microseconds, geometry_of, output_size
from . import _machine
from ._image_flow import Surroundings
from ._walk import is_spatial

#: Where nothing shows an input: networks keep its channels times its side near this, as they
#: halve the one and double the other.
_CHANNELS_BY_SIDE = 3584
_SIDES = (7, 224)
_IMAGES = {"cuda": 32, "cpu": 1}
#: A detector's images have about this many times a classifier's side.
_DETECTOR_ZOOM = 4
#: A float convolution's rate, as a share of a large product's.
_FLOAT_EFFICIENCY = 0.75
#: On a GPU, cuDNN takes as long as for at least so many features and channels, and launches.
_LEAST_FEATURES, _LEAST_CHANNELS, _LEAST_LAUNCHES = 96, 16, 2
#: With few pixels, it takes as long as one SM needs to go along K.
_DEPTH_PER_MICROSECOND = 600
#: Layers in a network take this much longer than the planner says of one alone.
_IN_A_NETWORK = 1.3
#: What a layer on pooled images takes beyond that: no epilogue quantizes its input, and nothing
#: hides its start.
_POOLED_LAUNCHES = 2
#: However narrow a layer is, each of its tiles takes as long as a float product of this K would.
_TILE, _LEAST_DEPTH = 128, 448
#: The time that a long K takes at best, against a float product's.
_BEST_SHARE = 0.7


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class ConvolutionCost:
    module: Any
    around: Surroundings
    static: bool
    compiled: bool
    #: The pixels of a call's result, if the user gave them.
    tokens: int | None

    @property
    def _geometry(self) -> tuple[int, ...]:
        module = self.module
        return geometry_of(module.kernel_size, module.stride, module.padding, module.dilation)

    def _result(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        size = output_size(shape[2:], self.module.kernel_size, self._geometry)
        return (shape[0], self.module.out_channels, *size)

    def _shapes(self) -> list[tuple[int, ...]]:
        module = self.module
        shapes = [(1, *shape)[-4:] for shape in self.around.shapes if math.prod(shape)]
        if not shapes:
            narrowest = min(module.in_channels, module.out_channels)
            side = min(max(_CHANNELS_BY_SIDE // narrowest, _SIDES[0]), _SIDES[1])
            side = 1 if self.around.is_pooled else side
            sides = (
                max(side, k * d) for k, d in zip(module.kernel_size, module.dilation, strict=True)
            )
            shapes = [(_IMAGES[module.weight.device.type], module.in_channels, *sides)]
        if self.tokens is not None:
            pixels = math.prod(self._result(shapes[0])[2:])
            shapes = [(-(-self.tokens // pixels), *shapes[0][1:])]
        return shapes

    def in_detector(self) -> "ConvolutionCost":
        """For larger images, if nothing tells their size and that may decide. A filter's gain grows
        with the pixels on a GPU, where the passes that quantize them are two more launches."""
        is_known = self.around.shapes or self.tokens is not None or self.around.is_pooled
        if is_known or not (self.module.weight.is_cuda and is_spatial(self.module)):
            return self
        return replace(self, tokens=self.pixels() * _DETECTOR_ZOOM**2)

    def pixels(self) -> int:
        batch, _, height, width = self._result(self._shapes()[0])
        return batch * height * width

    def _pass(self, elements: int, floats: float, quantized: int = 0) -> float:
        weight = self.module.weight
        moved = elements * (floats * weight.dtype.itemsize + quantized)
        return _machine.pass_microseconds(weight.device, moved)

    def _arithmetic(self, pixels: int, features: int, depth: int) -> float:
        """At the rate of a large float product."""
        weight, large = self.module.weight, 1 << 12
        time = _machine.float_microseconds(weight.device, weight.dtype, large, large, large)
        return time * pixels * features * depth / large**3

    def _float(self, shape: tuple[int, ...]) -> float:
        weight, results = self.module.weight, math.prod(self._result(shape))
        features, depth, taps = len(weight), weight[0].numel(), weight[0, 0].numel()
        size = features, depth
        if weight.is_cuda:
            size = max(features, _LEAST_FEATURES), max(depth, taps * _LEAST_CHANNELS)
        arithmetic = self._arithmetic(results // features, *size) / _FLOAT_EFFICIENCY
        if weight.is_cuda and is_spatial(self.module):
            arithmetic = max(arithmetic, depth / _DEPTH_PER_MICROSECOND)
        arithmetic += _LEAST_LAUNCHES * self._pass(0, 0)
        read = math.prod(shape) if is_spatial(self.module) else results // features * depth
        time = max(arithmetic, self._pass(read + results + weight.numel(), 1))
        has_terms = self.around.norm is not None or self.module.bias is not None
        if not self.compiled:  # each side has the activation and the addition
            return time + has_terms * self._pass(results, 2)
        if has_terms or self.around.has_epilogue or self.around.has_other_work:
            time += self._pass(results, 2 + self.around.adds_residual)
        if self.static and self.around.shares_input:
            time += self._pass(math.prod(shape), 1, 1)
        return time

    def _on_gpu(self, shape: tuple[int, ...], is_quantized: bool, result_bytes: int) -> float:
        weight, is_per_image = self.module.weight, not self.static and is_spatial(self.module)
        given = weight.device.index, shape, weight.shape, self._geometry
        alone = whole = conv2d_microseconds(*given, "int8", result_bytes)
        if not is_quantized:
            whole = conv2d_microseconds(
                *given, dtype_name(weight.dtype), result_bytes, is_per_image
            )
        features, channels, taps = len(weight), weight.shape[1], weight[0, 0].numel()
        is_long = taps > 1 and channels >= _LEAST_CHANNELS
        depth = int(_BEST_SHARE * taps * _round_up(channels, 64)) if is_long else 0
        # Rows that the TMA cannot address are stored a few bytes at a time.
        depth = max(depth, _LEAST_DEPTH * (1 if features % 16 == 0 else 2))
        pixels = math.prod(self._result(shape)) // features
        least = self._arithmetic(pixels, _round_up(features, _TILE), depth)
        return max(_IN_A_NETWORK * alone, least) + _IN_A_NETWORK * (whole - alone)

    def _on_cpu(self, shape: tuple[int, ...], is_quantized: bool, result_bytes: int) -> float:
        """Only products are priced by the processor's abilities."""
        weight = self.module.weight
        size = len(weight), weight[0].numel(), math.prod(self._result(shape)) // len(weight)
        time = _machine.product_microseconds(
            weight.device, "int8", size, 0, 1.0, False, (0, result_bytes)
        )
        time += self._pass(size[1] * size[2] * is_spatial(self.module), 0, 1)
        return time + (not is_quantized) * self._pass(math.prod(shape), 1, 1)

    def _int8(self, shape: tuple[int, ...]) -> float:
        around, weight = self.around, self.module.weight
        stays_int8 = self.static and self.compiled
        image_bytes = 1 if stays_int8 else weight.dtype.itemsize
        is_inner = around.feeds_convolutions or around.is_shortcut
        result_bytes = image_bytes if is_inner else weight.dtype.itemsize
        result_bytes += (self.compiled and around.adds_residual) * image_bytes
        kernels = self._on_gpu if weight.is_cuda else self._on_cpu
        time = kernels(shape, stays_int8 and not around.is_first, result_bytes)
        if around.is_pooled and weight.is_cuda:
            time += _POOLED_LAUNCHES * self._pass(0, 0)
        if self.compiled and around.has_other_work:
            time += self._pass(math.prod(self._result(shape)), 1, image_bytes)
        return time

    def times(self) -> tuple[float, float]:
        """Of one run of the model, in floats and in int8."""
        shapes = self._shapes()
        return sum(map(self._float, shapes)), sum(map(self._int8, shapes))
