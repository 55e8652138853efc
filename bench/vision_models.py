"""The convolutional networks that the benchmark runs, with random weights.

All but the U-Net and YOLOv8 are torchvision's or timm's own. YOLOv8-m has the published layers and
sizes, up to the maps that its head predicts.
"""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional


def _unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(nn.Module):
    """YOLOv8's C2f: half of the channels go through some blocks, and every result is kept."""

    def __init__(self, inputs: int, outputs: int, blocks: int, has_residuals: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.has_residuals = has_residuals
        self.first, self.last = _unit(inputs, outputs), _unit((2 + blocks) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(blocks)
        )

    def forward(self, x: Tensor) -> Any:
        kept, x = self.first(x).chunk(2, 1)
        parts = [kept, x]
        for block in self.blocks:
            x = x + block(x) if self.has_residuals else block(x)
            parts.append(x)
        return self.last(torch.cat(parts, 1))


class _Pyramid(nn.Module):
    """YOLOv8's SPPF: an image beside three ever wider poolings of it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _unit(width, width // 2), _unit(2 * width, width)

    def forward(self, x: Tensor) -> Any:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (48, 96, 192, 384, 576), depth: int = 2) -> None:
        super().__init__()
        self.stem = _unit(3, widths[0], 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(before, width, 3, 2), _CrossStage(width, width, n * depth, True))
            for before, width, n in zip(widths, widths[1:], (1, 2, 2, 1), strict=False)
        )
        fine, middle, coarse = levels = widths[2:]
        self.pyramid = _Pyramid(coarse)
        self.upward = nn.ModuleList(
            _CrossStage(a + b, b, depth, False) for a, b in ((coarse, middle), (middle, fine))
        )
        self.halving = nn.ModuleList(_unit(width, width, 3, 2) for width in (fine, middle))
        self.downward = nn.ModuleList(
            _CrossStage(a + b, b, depth, False) for a, b in ((fine, middle), (middle, coarse))
        )
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(
                    _unit(width, inner, 3), _unit(inner, inner, 3), nn.Conv2d(inner, n, 1)
                )
                for width in levels
            )
            for inner, n in ((64, 64), (fine, 80))
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        levels = [*maps[2:4], self.pyramid(maps[4])]
        for i, block in zip((1, 0), self.upward, strict=True):
            doubled = functional.interpolate(levels[i + 1], scale_factor=2.0, mode="nearest")
            levels[i] = block(torch.cat([doubled, levels[i]], 1))
        for i, halve, block in zip((1, 2), self.halving, self.downward, strict=True):
            levels[i] = block(torch.cat([halve(levels[i - 1]), levels[i]], 1))
        heads = zip(levels, self.boxes, self.classes, strict=True)
        return torch.cat([torch.cat([b(x), c(x)], 1).flatten(2) for x, b, c in heads], 2)


def _double(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        convolution = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.merge = nn.ModuleList(_double(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Any:
        skipped: list[Tensor] = []
        for block in self.down:
            skipped.append(block(functional.max_pool2d(skipped[-1], 2) if skipped else x))
        x = skipped.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skipped.pop(), up(x)], 1))
        return self.head(x)


def _model(name: str) -> Any:
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/"), zero_init_last=False)
    own = {"yolov8_m": Yolo, "unet": UNet}
    return own[name]() if name in own else torchvision.models.get_model(name)


class Network(nn.Module):
    """Channels-last, and with batch norms that have seen data, so that values stay in range."""

    def __init__(self, name: str, _: int) -> None:
        super().__init__()
        torch.backends.cudnn.benchmark = False
        self.model = _model(name).eval()
        for norm in self.model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                # A deep random network of sharp activations would multiply any small error.
                nn.init.uniform_(norm.weight, 0.3, 0.6)
                nn.init.uniform_(norm.bias, 0.3, 0.8)
                norm.train().momentum = 1.0
        self.model(torch.randn(4, 3, 128, 128))
        self.model.to(memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = True

    def inputs(self, batch: int, side: int) -> tuple[Tensor, ...]:
        return (torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last),)

    def forward(self, x: Tensor) -> Any:
        return self.model(x)
