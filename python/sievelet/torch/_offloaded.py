"""A packed weight that waits on the host or on disk, and is brought to its device for each call."""

import tempfile
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._files import tensors_of, weight_from
from .._frameworks import framework_of
from .._weights import Weight
from ._stored import Absent, Display, Stored


@dataclass(frozen=True)
class Offload:
    """Where the bytes wait."""

    is_on_disk: bool = False
    #: None is the folder for temporary files.
    folder: str | None = None

    def keep(self, data: Tensor) -> Tensor:
        if not self.is_on_disk:
            return data.cpu()
        # The file has no name, so it goes when the mapping does.
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.write(data.cpu().numpy().data)
            file.flush()
            return torch.from_numpy(np.memmap(file, np.uint8, "c"))


class Offloaded(Stored):
    """The bytes are in their device's layout already, so a call only copies them."""

    is_absent = False
    is_offloaded = True
    _place = Offload()

    @property
    def packed(self) -> Weight:
        data = self._bytes.to(self._facts.device)
        framework = framework_of(data)
        return Weight(_native.weight_over(self._facts, framework, data), data, framework)

    @packed.setter
    def packed(self, weight: Weight) -> None:
        if weight._tensor.numel() != weight.nbytes:  # it lies in one buffer with its siblings
            weight = weight_from(tensors_of(weight, weight._tensor.new_empty(0)), weight.device)
        self._facts = _native.read_layout(weight._layout)
        self._bytes = self._place.keep(weight._tensor.detach())

    def show_in(self, display: Display) -> None:
        display.show(None)

    def hold(self, packed: Weight | Absent) -> None:
        if isinstance(packed, Absent):
            self.__class__ = Stored  # type: ignore[assignment]
        self.packed = packed  # type: ignore[assignment]


def offload(stored: Stored, place: Offload) -> None:
    """In place, since tied layers share `stored`."""
    if stored.is_offloaded or stored.is_absent:
        return
    for display in stored._displays:
        display.show(None)
    weight = vars(stored).pop("packed")
    stored.__class__ = Offloaded
    vars(stored).update(_place=place, _displays=[])
    stored.hold(weight)
