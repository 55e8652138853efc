"""The steps of `convert` that only convolutions have."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, nn

from ._convolution_cost import ConvolutionCost
from ._edits import Edits
from ._folding import Affine, affine_of, folded
from ._image_flow import Surroundings, inferred, observed
from ._image_scales import (
    ChannelStatistics,
    Reader,
    Scales,
    best_scales,
    collect,
    plain_scales,
    sample_shape,
    symmetric_scale,
)
from ._options import Options
from ._walk import Layer, matches, named_modules

#: A layer keeps its own scales if its family's would give it this many times the error, and more
#: than the least error that matters.
_MOST_SHARING_LOSS, _LEAST_ERROR = 2.0, 0.03


class Convolutions:
    """`layers` are the model's convolutions that may be converted."""

    def __init__(
        self, edits: Edits, options: Options, batches: list[Any], layers: Sequence[Layer]
    ) -> None:
        self.edits, self.options, self.batches = edits, options, batches
        modules = [module for layer in layers for module in layer.modules]
        found: dict[nn.Module, Surroundings] = {}
        if modules:
            model = edits.model
            found = observed(model, modules, batches[0]) if batches else inferred(model, modules)
        self.around = {layer: found[layer.modules[0]] for layer in layers}
        skipped = {
            module
            for name, module in named_modules(edits.model, every_name=True)
            if any(matches(name, glob) for glob in options.skip)
        }
        #: Of the results of shortcuts.
        self._results: dict[Layer, ChannelStatistics] = {}
        #: Of the batch norm that each layer takes over, if it is converted.
        self.affines: dict[Layer, Affine] = {}
        for layer, around in self.around.items():
            first, *tied = layer.modules
            norm = around.norm
            # A hook must go on seeing what lies between the two.
            is_free = norm and not (first._forward_hooks or norm._forward_pre_hooks or tied)
            affine = (
                norm and is_free and norm not in skipped and affine_of(norm, first.weight.dim())
            )
            if affine:
                self.affines[layer] = Affine(*(each.to(first.weight.device) for each in affine))
            elif norm:
                around.norm, around.has_other_work = None, True

    def fold(self, layer: Layer) -> Affine | None:
        """Takes the layer's batch norm out of the model."""
        if (norm := self.around[layer].norm if layer in self.around else None) is None:
            return None
        self.edits.replace(norm, folded(norm))
        return self.affines[layer]

    def leave_the_slow(self, layers: Sequence[Layer]) -> dict[Layer, float]:
        """Returns their predicted speed-ups. Those that read one input are judged together, since
        it is written either in floats or in int8."""
        options, speedups = self.options, {}
        for group in self._grouped(layers, "input" if options.static else None):
            costs = [
                ConvolutionCost(
                    layer.modules[0],
                    self.around[layer],
                    options.static,
                    options.compiled,
                    options.tokens,
                )
                for layer in group
            ]
            speedup = geometric_mean(map(_speedup, (costs, [c.in_detector() for c in costs])))
            if not group[0].modules[0].weight.is_cuda:  # where few models are ever compiled
                speedup = min(speedup, _speedup([replace(cost, compiled=False) for cost in costs]))
            for layer, cost in zip(group, costs, strict=True):
                speedups[layer] = speedup
                if speedup < options.min_speedup:
                    verdict = "slower" if speedup < 1 else "below min_speedup"
                    layer.reason = f"predicted {verdict} at {cost.pixels()} tokens"
        return speedups

    def _grouped(self, layers: Sequence[Layer], attribute: str | None) -> list[list[Layer]]:
        groups: dict[object, list[Layer]] = defaultdict(list)
        for layer in layers:
            is_alone = attribute is None or len(layer.modules) > 1
            groups[layer if is_alone else getattr(self.around[layer], attribute or "")].append(
                layer
            )
        return list(groups.values())

    def calibrate(self, layers: Sequence[Layer]) -> dict[Layer, ChannelStatistics]:
        """Of the layers that calibration calls."""
        if not self.batches or not layers:
            return {}
        statistics: dict[Layer, ChannelStatistics] = {}
        inputs: dict[nn.Module, ChannelStatistics] = {}
        results: dict[nn.Module, ChannelStatistics] = {}
        for group in self._grouped(layers, "input"):
            shapes = (sample_shape(layer.modules[0]) for layer in group)
            seen = ChannelStatistics([max(extents) for extents in zip(*shapes, strict=True)])
            statistics |= dict.fromkeys(group, seen)
            inputs |= dict.fromkeys(group[0].modules, seen)
        for layer in layers if self.options.static else ():
            (module, *tied), around = layer.modules, self.around[layer]
            if around.is_shortcut and not tied:
                self._results[layer] = ChannelStatistics([0, module.out_channels, 0, 0])
                results[around.norm or module] = self._results[layer]
        collect(self.edits.model, self.batches, inputs, results, self.options.progress)
        for layer, seen in statistics.items():
            if not seen.power.isfinite().all():
                raise ValueError(
                    f"calibration gives {layer.name} a NaN or an infinity; "
                    "expected inputs on which the model is finite"
                )
        return {layer: seen for layer, seen in statistics.items() if seen.pixels}

    def _reader(self, layer: Layer, statistics: ChannelStatistics) -> Reader:
        weight: Tensor = layer.modules[0].weight.detach().float()
        if layer in self.affines:
            weight = weight * self.affines[layer].factor[:, None, None, None]
        return Reader(weight, statistics, self.options.static and self.around[layer].is_residual)

    def scales(self, statistics: dict[Layer, ChannelStatistics]) -> Iterator[tuple[Layer, Scales]]:
        """A family has one static scale where it can bear that, so that the backend can pool, split
        and concatenate its inputs as int8."""
        options = self.options
        for family in self._grouped(list(statistics), "family" if options.static else "input"):
            readers = {layer: self._reader(layer, statistics[layer]) for layer in family}
            own: dict[Layer, Scales] = {}
            groups = self._grouped(family, "input")
            for group in groups:
                members = [readers[layer] for layer in group]
                if options.smooths:
                    best = best_scales(members, options.strength, options.static)
                else:
                    best = plain_scales(members, options.static)
                own |= dict.fromkeys(group, best)
            while len(groups) > 1 and options.strength is None:
                sharing = [layer for group in groups for layer in group]
                shared = plain_scales([readers[layer] for layer in sharing], options.static)
                losses = {
                    layer: error / max(own[layer].error, _LEAST_ERROR / _MOST_SHARING_LOSS)
                    for layer, error in zip(sharing, shared.errors, strict=True)
                }
                worst = max(sharing, key=losses.__getitem__)
                if losses[worst] <= _MOST_SHARING_LOSS:
                    own |= dict.fromkeys(sharing, shared)
                    break
                groups = [group for group in groups if worst not in group]
            for layer, scales in own.items():
                seen = self._results.get(layer)
                if scales.grid and seen and seen.power.isfinite().all():
                    grid = replace(scales.grid, result_scale=symmetric_scale(seen))
                    scales = replace(scales, grid=grid)
                yield layer, scales


def _speedup(costs: Sequence[ConvolutionCost]) -> float:
    floats, int8 = zip(*(cost.times() for cost in costs), strict=True)
    return float(sum(floats) / max(sum(int8), torch.finfo().tiny))
