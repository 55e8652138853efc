"""int8 convolutions with scale, bias and an activation, from int8 to int8, against cuDNN."""

import argparse
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import sievelet as sv
from sievelet import _conv

from . import conv_peers
from .report import Table
from .timing import check, device_us, rotation_count


class Layer(NamedTuple):
    batch: int
    channels: int
    features: int
    size: tuple[int, int]
    kernel: int = 3
    stride: int = 1
    activation: str = "relu"

    @property
    def name(self) -> str:
        stride = f", stride {self.stride}" if self.stride > 1 else ""
        images = f"{self.batch} × {self.size[0]} × {self.size[1]}"
        return (
            f"{images}, {self.channels} to {self.features}, {self.kernel} × {self.kernel}{stride}"
        )

    @property
    def geometry(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.kernel // 2}

    @property
    def nbytes(self) -> int:
        """Of the input and the weight, as int8."""
        pixels = self.batch * self.size[0] * self.size[1]
        return self.channels * (pixels + self.features * self.kernel**2)


SQUARE = [
    *(Layer(64, 64 << i, 64 << i, (56 >> i, 56 >> i)) for i in range(4)),
    Layer(1, 256, 256, (200, 336)),
]


def resnet50(batch: int = 64) -> list[Layer]:
    layers = [Layer(batch, 3, 64, (224, 224), 7, 2)]
    channels, side = 64, 56
    for stage, width in enumerate([64, 128, 256, 512]):
        stride = 2 if stage else 1
        before, after = (side, side), (side // stride, side // stride)
        layers += [
            Layer(batch, channels, width, before, 1),
            Layer(batch, width, width, before, 3, stride),
            Layer(batch, width, 4 * width, after, 1),
            Layer(batch, channels, 4 * width, before, 1, stride),
            Layer(batch, 4 * width, width, after, 1),
            Layer(batch, width, width, after),
        ]
        channels, side = 4 * width, after[0]
    return list(dict.fromkeys(layers))


def yolov8m(batch: int = 16) -> list[Layer]:
    """As channels in and out, the input's side, the kernel and the stride."""
    # fmt: off
    backbone = [
        (3, 48, 640, 3, 2), (48, 96, 320, 3, 2), (96, 96, 160, 1, 1), (48, 48, 160, 3, 1),
        (192, 96, 160, 1, 1), (96, 192, 160, 3, 2), (192, 192, 80, 1, 1), (96, 96, 80, 3, 1),
        (576, 192, 80, 1, 1), (192, 384, 80, 3, 2), (384, 384, 40, 1, 1), (192, 192, 40, 3, 1),
        (1152, 384, 40, 1, 1), (384, 576, 40, 3, 2), (576, 576, 20, 1, 1), (288, 288, 20, 3, 1),
        (1152, 576, 20, 1, 1), (576, 288, 20, 1, 1),
    ]
    neck = [
        (960, 384, 40, 1, 1), (768, 384, 40, 1, 1), (384, 192, 80, 1, 1), (192, 192, 80, 3, 2),
        (576, 384, 40, 1, 1), (384, 384, 40, 3, 2), (960, 576, 20, 1, 1),
    ]
    # fmt: on
    head = [
        layer
        for channels, side in [(192, 80), (384, 40), (576, 20)]
        for width, outputs in [(64, 64), (192, 80)]
        for layer in [
            (channels, width, side, 3, 1),
            (width, width, side, 3, 1),
            (width, outputs, side, 1, 1),
        ]
    ]
    return [
        Layer(batch, channels, features, (side, side), kernel, stride, "silu")
        for channels, features, side, kernel, stride in dict.fromkeys(backbone + neck + head)
    ]


def random_bytes(*shape: int) -> Tensor:
    values = torch.randint(-127, 128, shape, dtype=torch.int8)
    return values.contiguous(memory_format=torch.channels_last)


class Case:
    """One layer's operands. Activations have the zero point that calibration gives after a ReLU,
    and a stem starts from float16 images, which it quantizes."""

    X_SCALE = 1 / 64
    OUT_SCALE = 1 / 32

    def __init__(self, layer: Layer, zero_point: int = -128) -> None:
        self.layer = layer
        self.zero_point = zero_point
        count = rotation_count(layer.nbytes)
        self.xs = [random_bytes(layer.batch, layer.channels, *layer.size) for _ in range(count)]
        self.weight = random_bytes(layer.features, layer.channels, layer.kernel, layer.kernel)
        depth = layer.channels * layer.kernel**2
        self.scales = (1 + torch.rand(layer.features)) / (170 * depth**0.5)
        self.bias = torch.randn(layer.features)
        self.epilogue = getattr(sv.Epilogue(), layer.activation)().quantize(
            self.OUT_SCALE, zero_point
        )
        w = sv.pack(sv.Quantized(self.weight, self.scales, axis=0))
        self.sets = [(self.operand(x), copy.deepcopy(w)) for x in self.xs]

    def real(self, x: Tensor) -> Tensor:
        return (x.half() - self.zero_point) * self.X_SCALE

    def operand(self, x: Tensor) -> Any:
        is_stem = self.layer.channels < 16
        return self.real(x) if is_stem else sv.Quantized(x, self.X_SCALE, self.zero_point)

    def ours(self, x: Any, w: sv.Weight) -> Any:
        grid: dict[str, Any] = {}
        if isinstance(x, Tensor):
            grid = {"x_scale": self.X_SCALE, "x_zero_point": self.zero_point}
        return _conv.convolve(x, w, self.bias, self.epilogue, **self.layer.geometry, **grid).values

    @functools.cached_property
    def expected(self) -> Tensor:
        """The first set's result before it is rounded. TF32 holds these operands exactly."""
        sums = torch.conv2d(
            self.real(self.xs[0]).float(), self.weight.float(), **self.layer.geometry
        )
        value = sums * self.scales[:, None, None] + self.bias[:, None, None]
        activated: Tensor = getattr(torch.nn.functional, self.layer.activation)(value)
        steps = activated / self.OUT_SCALE
        return (steps + self.zero_point).clamp(-128, 127).half()

    def checked_us(self, call: Callable[..., Tensor], sets: list[Any]) -> float:
        check(call(*sets[0]), self.expected, 0.6 / 127)
        return device_us(call, sets)

    def float16_us(self) -> float:
        """The bare convolution, with neither bias nor activation."""
        sets = [(self.real(x), self.weight.half() / 128) for x in self.xs]
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return device_us(functools.partial(torch.conv2d, **self.layer.geometry), sets)

    def cudnn_int8_us(self) -> float | None:
        """The best of cuDNN's plans, bare or with scale, bias and ReLU, if any can run."""
        sets = [(x, self.weight.clone()) for x in self.xs]
        scales, bias = self.scales * self.X_SCALE / self.OUT_SCALE, self.bias / self.OUT_SCALE
        fused = conv_peers.int8_plans(*sets[0], self.layer.geometry, (scales, bias))
        bare = conv_peers.int8_plans(*sets[0], self.layer.geometry)
        times = [self.checked_us(plan, sets) for plan in fused]
        return min(times + [device_us(plan, sets) for plan in bare], default=None)


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table("3 × 3 convolutions in int8, with scale, bias and ReLU", has_mean=True)
    for layer in SQUARE:
        case = Case(layer, zero_point=0)  # cuDNN has no other
        peers = {"cuDNN float16": case.float16_us()}
        if not options.quick and (best := case.cudnn_int8_us()):
            peers["cuDNN int8"] = best
        table.add(layer.name, case.checked_us(case.ours, case.sets), peers)
    yield table
    table = Table("The distinct convolutions of ResNet-50 and YOLOv8-m", has_mean=True)
    for layer in resnet50() + yolov8m():
        case = Case(layer)
        ours = case.checked_us(case.ours, case.sets)
        table.add(layer.name, ours, {"cuDNN float16": case.float16_us()})
    yield table
