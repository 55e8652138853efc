"""What the ranks of a sharded model decide together as they convert it.

Their shards must make one layer that a checkpoint can hold, and they must run the model equally
often. For a model that is not sharded, each method gives back what it was given.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._quantize import Quantized, quantize
from ._dataflow import Chain, Source
from ._parallel import Ranks, shard_of
from ._smoothing import Smoothing
from ._stored import Grid
from ._walk import Layer


def _axes(layers: Sequence[Layer]) -> set[int]:
    """Those along which the layers are sharded."""
    return {shard.axis for layer in layers if (shard := shard_of(layer.modules[0]))}


class Agreement:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self._ranks = Ranks(module for layer in layers for module in layer.modules)

    def leave_the_same(self) -> None:
        """A layer that one rank leaves, all do."""
        reasons = self._ranks.gathered([layer.reason for layer in self._layers])
        for layer, *given in zip(self._layers, *reasons, strict=True):
            layer.reason = next(filter(None, given), None)

    @staticmethod
    def can_reorder(chain: Chain) -> bool:
        """Each rank finds an order of its own, so the channels must be on that rank alone."""
        ends = [[_axes([layer]) for layer in end] for end in (chain.writers, chain.readers)]
        is_local = all(axes == {axis} for axis, end in enumerate(ends) for axes in end)
        return is_local or not _axes(chain.writers + chain.readers)

    def least(self, number: float) -> float:
        return min(self._ranks.gathered(number))

    def rotation(self, block: int | None) -> int | None:
        return block if len(set(self._ranks.gathered(block))) == 1 else None

    def prepare(self, source: Source) -> None:
        if 1 in _axes(source.layers):
            source.norm = None  # all ranks have the same norm, but each smooths its own channels

    def smoothing(self, source: Source, found: Smoothing | None) -> Smoothing | None:
        """Ranks that read the same input take the first's, since any multiplier is exact."""
        if 0 not in _axes(source.layers):
            return found
        return self._ranks.gathered(found, source.layers[0].matrix.device)[0]

    def grid(self, own: Grid) -> Grid:
        """One that holds the range of every rank's."""
        grids: set[Any] = set(self._ranks.gathered(own))
        if len(grids) == 1:
            return own
        ends = [(end - grid.zero_point) * grid.scale for grid in grids for end in (-128, 127)]
        fitted = quantize(torch.tensor(ends, dtype=torch.float32, device="cpu"), symmetric=False)
        return Grid(float(fitted.scale), int(fitted.zero_point))

    def quantized(self, layer: Layer, weight: Tensor, rotation: int | None) -> Quantized:
        """A row that lies on several ranks still has one scale."""
        own = quantize(weight, axis=0, rotation=rotation)
        if 1 not in _axes([layer]):
            return own
        # A part that is all zeros has a scale that says nothing.
        telling = torch.where(own.values.any(1), own.scale, 0)
        largest = torch.stack(self._ranks.gathered(telling, weight.device)).amax(0)
        scale = torch.where(largest == 0, own.scale, largest)
        return quantize(weight, scale, axis=0, rotation=rotation)
