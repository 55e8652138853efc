"""A torchvision detector's anchors, in float32 and without a copy from the host.

Its own generators round anchors to the features' type, and keep their tables on the CPU.
"""

from typing import Any

import torch
from torch import Tensor


class Float32Table(torch.nn.Module):
    """Numbers that follow a module to its device, and stay float32 whatever it is cast to."""

    bits: Tensor

    def __init__(self, numbers: Any, device: torch.device) -> None:
        super().__init__()
        table = torch.as_tensor(numbers, dtype=torch.float32, device=device)
        self.register_buffer("bits", table.contiguous().view(torch.int32), persistent=False)

    def forward(self, device: torch.device) -> Tensor:
        return self.bits.to(device).view(torch.float32)


def _centres(xs: Tensor, ys: Tensor) -> Tensor:
    """`[rows, columns, 1, 2]`."""
    return torch.stack(torch.broadcast_tensors(xs, ys[:, None]), dim=-1)[:, :, None]


class _GridAnchors(torch.nn.Module):
    """For an `AnchorGenerator`."""

    def __init__(self, generator: Any, device: torch.device) -> None:
        super().__init__()
        self.cells = torch.nn.ModuleList(Float32Table(a, device) for a in generator.cell_anchors)

    def forward(self, images: Tensor, maps: list[Tensor]) -> Tensor:
        levels = []
        for each, cell in zip(maps, self.cells, strict=True):
            ys, xs = (
                torch.arange(count, device=images.device) * (size // count)
                for count, size in zip(each.shape[-2:], images.shape[-2:], strict=True)
            )
            corners = _centres(xs, ys)[..., None, :] + cell(images.device).view(-1, 2, 2)
            levels.append(corners.reshape(-1, 4))
        return torch.cat(levels)


class _DefaultBoxes(torch.nn.Module):
    """For SSD's `DefaultBoxGenerator`, whose sizes are shares of the image's."""

    def __init__(self, generator: Any, device: torch.device) -> None:
        super().__init__()
        self.steps = generator.steps
        self.sizes = torch.nn.ModuleList(
            Float32Table(pairs.clamp(0, 1) if generator.clip else pairs, device)
            for pairs in generator._wh_pairs
        )

    def forward(self, images: Tensor, maps: list[Tensor]) -> Tensor:
        levels = []
        for index, (each, sizes) in enumerate(zip(maps, self.sizes, strict=True)):
            ys, xs = (
                (torch.arange(count, dtype=torch.float32, device=images.device) + 0.5)
                / (count if self.steps is None else size / self.steps[index])
                for count, size in zip(each.shape[-2:], images.shape[-2:], strict=True)
            )
            centres, half = _centres(xs, ys), sizes(images.device) / 2
            levels.append(torch.stack([centres - half, centres + half], dim=-2).reshape(-1, 2))
        xs, ys = torch.cat(levels).unbind(-1)
        return torch.stack([xs * images.shape[-1], ys * images.shape[-2]], dim=-1).view(-1, 4)


class _OwnAnchors(torch.nn.Module):
    """For any other generator, which is asked on each call."""

    def __init__(self, generator: Any) -> None:
        from torchvision.models.detection.image_list import ImageList

        super().__init__()
        self.generate = generator.__call__  # not a child, since the model already holds it
        self.image_list = ImageList

    def forward(self, images: Tensor, maps: list[Tensor]) -> Any:
        one_image = self.image_list(images[:1], [tuple(images.shape[-2:])])
        return self.generate(one_image, [each[:1, :0].float() for each in maps])[0]


def anchors_of(generator: Any, device: torch.device) -> torch.nn.Module:
    """A module from a padded batch and its feature maps to the corners `[n, 4]` of all anchors."""
    from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

    if type(generator) is AnchorGenerator:
        return _GridAnchors(generator, device)
    if type(generator) is DefaultBoxGenerator:
        return _DefaultBoxes(generator, device)
    return _OwnAnchors(generator)
