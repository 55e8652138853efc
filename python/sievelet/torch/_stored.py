"""What a converted layer holds, and shares with other layers."""

import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._files import tensors_of, weight_from
from .._weights import Weight
from ._sharing import share_buffer

_ON_HOST = torch.empty(0, device="cpu")
ASYMMETRIC = "input_asymmetric"
_RESULT_SCALE = "result_scale"
#: What a checkpoint may hold of a `Grid`.
GRID_KEYS = ("input_scale", "input_zero_point", ASYMMETRIC, _RESULT_SCALE)


@dataclass(frozen=True)
class Grid:
    """The quantization parameters of static activations. With no scale, each token gets its own
    scale and zero point. A layer with no `Grid` gives each token only a scale."""

    scale: float | None
    zero_point: int = 0
    #: Of a convolution whose result is only another's residual, so that it too can be int8.
    result_scale: float | None = None

    @classmethod
    def from_tensors(cls, prefix: str, tensors: Mapping[str, Any]) -> "Grid | None":
        if prefix + ASYMMETRIC in tensors:
            return cls(None)
        scale = tensors.get(f"{prefix}input_scale")
        if scale is None:
            return None
        zero_point = tensors.get(f"{prefix}input_zero_point", torch.zeros((), device="cpu"))
        result_scale = tensors.get(prefix + _RESULT_SCALE)
        for name, each in (("input_scale", scale), (_RESULT_SCALE, result_scale)):
            if each is not None and (each.numel() != 1 or not 0 < each.item() < torch.inf):
                raise ValueError(f"{prefix}{name} is {each}; expected one positive number")
        if zero_point.numel() != 1 or zero_point.item() not in range(-128, 128):
            raise ValueError(f"{prefix}input_zero_point is {zero_point}; expected one int8")
        result_scale = None if result_scale is None else float(result_scale.item())
        return cls(float(scale.item()), int(zero_point.item()), result_scale)

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        if self.scale is None:
            return {prefix + ASYMMETRIC: _ON_HOST.new_ones((), dtype=torch.int8)}
        scales = {"input_scale": self.scale, _RESULT_SCALE: self.result_scale}
        return {
            prefix + name: _ON_HOST.new_tensor(scale, dtype=torch.float32)
            for name, scale in scales.items()
            if scale is not None
        } | {f"{prefix}input_zero_point": _ON_HOST.new_tensor(self.zero_point, dtype=torch.int8)}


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


#: The buffer under which a layer shows its packed bytes, so that a model's size counts them.
BYTES = "packed_bytes"


class Display(NamedTuple):
    """Where a layer shows its packed weight, in tables that do not refer back to the layer."""

    buffers: dict[str, Any]
    #: Has the weight's layout under `BYTES`.
    layouts: dict[str, str | None]

    def show(self, packed: Any) -> None:
        parameter = None if packed is None else packed._tensor
        # `torch.export` refuses a parameter as a buffer. Siblings get one alias, which counts once.
        self.buffers[BYTES] = None if parameter is None else parameter.plain
        self.layouts[BYTES] = None if parameter is None else packed._layout


@dataclass(frozen=True)
class Absent:
    """What is left of a weight that went to the meta device."""

    shape: tuple[int, ...]
    dtype: str
    vector: int | None
    density: float
    nbytes: int
    rotation: int | None
    pattern: str | None = None
    #: Another one after `to_empty`, until a weight is loaded.
    device: str = "meta"
    _tensor = None


class Stored:
    """Holds a packed weight. Tied layers share one, so that they stay tied when they move."""

    is_offloaded = False

    def __init__(self, packed: Weight | Absent) -> None:
        self.packed: Any = packed
        self._displays: list[Display] = []

    @property
    def is_absent(self) -> bool:
        return isinstance(self.packed, Absent)

    def show_in(self, display: Display) -> None:
        """Keeps it up to date from now on."""
        if not any(each.buffers is display.buffers for each in self._displays):
            self._displays.append(display)
        display.show(self.packed)

    def hold(self, packed: Weight | Absent) -> None:
        self.packed = packed
        for display in self._displays:
            display.show(packed)

    def tensors(self) -> dict[str, Tensor]:
        return {} if self.is_absent else tensors_of(self.packed, _ON_HOST)

    def move(self, device: torch.device) -> None:
        old = self.packed
        if self.is_absent:
            self.hold(replace(old, device=str(device)))
        elif device.type == "meta":
            facts = old.shape, old.dtype, old.vector, old.density, old.nbytes, old.rotation
            self.hold(Absent(*facts, old.pattern))
        elif torch.device(old.device) != device:
            self.hold(weight_from(self.tensors(), device))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        return Stored(self.packed if self.is_absent else self.packed.__deepcopy__(memo))

    def __getstate__(self) -> tuple[dict[str, Tensor] | Absent, Tensor]:
        # The device goes as a tensor, so that `torch.load` can map it to another.
        return self.tensors() or self.packed, torch.empty(0, device=self.packed.device)

    def __setstate__(self, state: tuple[dict[str, Tensor] | Absent, Tensor]) -> None:
        parts, like = state
        self.packed = parts if isinstance(parts, Absent) else weight_from(parts, like.device)
        self._displays = []


def join(siblings: Sequence[Stored]) -> None:
    """Moves the weights into one buffer, where the compiler can take them as one matrix."""
    for stored, packed in zip(siblings, share_buffer([s.packed for s in siblings]), strict=True):
        stored.hold(packed)


def prevailing_type(entries: Iterable[Any]) -> torch.dtype | None:
    """The float type of most of a checkpoint's values, which its layers have unless they say so."""
    counts: Counter[torch.dtype] = Counter()
    for entry in entries:
        is_array = isinstance(entry, Tensor) and not is_lazy(entry) and entry.dim() > 0
        if is_array and entry.is_floating_point():
            counts[entry.dtype] += entry.numel()
    return counts.most_common(1)[0][0] if counts else None
