"""What a converted layer holds, and shares with other layers."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._files import tensors_of, weight_from
from .._weights import Weight
from ._sharing import share_buffer

_ON_HOST = torch.empty(0, device="cpu")


@dataclass(frozen=True)
class Grid:
    """The int8 grid of static activations."""

    scale: float
    zero_point: int = 0

    @classmethod
    def from_tensors(cls, prefix: str, tensors: Mapping[str, Any]) -> "Grid | None":
        scale = tensors.get(f"{prefix}input_scale")
        if scale is None:
            return None
        zero_point = tensors.get(f"{prefix}input_zero_point", torch.zeros((), device="cpu"))
        if scale.numel() != 1 or not 0 < scale.item() < torch.inf:
            raise ValueError(f"{prefix}input_scale is {scale}; expected one positive number")
        if zero_point.numel() != 1 or zero_point.item() not in range(-128, 128):
            raise ValueError(f"{prefix}input_zero_point is {zero_point}; expected one int8")
        return cls(float(scale.item()), int(zero_point.item()))

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return {
            f"{prefix}input_scale": _ON_HOST.new_tensor(self.scale, dtype=torch.float32),
            f"{prefix}input_zero_point": _ON_HOST.new_tensor(self.zero_point, dtype=torch.int8),
        }


_MULTIPLIERS: "weakref.WeakValueDictionary[Any, Tensor]" = weakref.WeakValueDictionary()


def shared_multiplier(multiplier: Tensor | None) -> Tensor | None:
    """One tensor for equal multipliers, by which the compiler sees that layers read one input."""
    if multiplier is None or multiplier.is_meta:
        return multiplier
    key = (multiplier.device, multiplier.dtype, multiplier.float().cpu().numpy().tobytes())
    known = _MULTIPLIERS.get(key)
    if known is None or not torch.equal(known, multiplier):
        known = _MULTIPLIERS[key] = multiplier
    return known


def aligned(tensor: Tensor) -> Tensor:
    """A mapped checkpoint may start its floats at any byte, where native code cannot read them."""
    return tensor.detach().clone() if tensor.data_ptr() % tensor.element_size() else tensor


class Stored:
    """Holds a packed weight. Tied layers share one, so that they stay tied when they move."""

    def __init__(self, packed: Weight) -> None:
        self.packed = packed

    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.packed, _ON_HOST)

    def move(self, device: torch.device) -> None:
        if torch.device(self.packed.device) != device:
            self.packed = weight_from(self.tensors(), device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        return Stored(self.packed.__deepcopy__(memo))

    def __getstate__(self) -> tuple[dict[str, Tensor], Tensor]:
        # The device goes as a tensor, so that `torch.load` can map it to another.
        return self.tensors(), torch.empty(0, device=self.packed.device)

    def __setstate__(self, state: tuple[dict[str, Tensor], Tensor]) -> None:
        self.packed = weight_from(state[0], state[1].device)


def join(siblings: Sequence[Stored]) -> None:
    """Moves the weights into one buffer, where the compiler can take them as one matrix."""
    for stored, packed in zip(siblings, share_buffer([s.packed for s in siblings]), strict=True):
        stored.packed = packed
