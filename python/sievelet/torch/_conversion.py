"""Calibrating, pruning, smoothing and packing a model's layers, in the order in which they run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._progress import progress
from .._quantize import dequantize, quantize
from .._weights import Weight, is_missed, pack
from . import _rotation
from ._agreement import Agreement
from ._calibration import Driver, Statistics, collect, evaluating
from ._convolution_conversion import Convolutions
from ._convolutions import PackedConv2d
from ._dataflow import Flow, Source, reorder, trace
from ._edits import Edits
from ._image_scales import ChannelStatistics, Scales, sample_shape
from ._layers import PackedLayer, describe, packed_layer, resident_bytes
from ._options import Options
from ._planning import Planner
from ._pruning import order_columns, order_rows, prune_weight
from ._report import Row, float_rows
from ._smoothing import choose_smoothing, static_grid
from ._stored import Grid, Stored, aligned
from ._walk import Layer, survey

#: The statistics that are held at once may take this, or this share of the layers' weights.
_STATISTICS_BYTES = 256 << 20
_STATISTICS_SHARE = 1 / 8
#: Enough to tell strong channels from weak ones.
_POWER_BATCHES = 4
_RANDOM_TOKENS = 32
#: Widened at a time, so that measuring an error takes little memory.
_FLOAT32_ROWS = 1024


@dataclass
class _Input:
    """How the layers of one source take their input."""

    #: `[T, K]`, as the float layers got them.
    sample: Tensor
    grid: Grid | None = None
    #: What smoothing multiplies the input by, and the same if the layers must do so themselves.
    factor: Tensor | float = 1.0
    multiplier: Tensor | None = None
    rotation: int | None = None
    notes: tuple[str, ...] = ()


def _converted(source: Source) -> list[Layer]:
    return [layer for layer in source.layers if layer.reason is None]


class Conversion:
    def __init__(self, edits: Edits, options: Options, batches: list[Any]) -> None:
        self.edits = edits
        self.options = options
        self.batches = batches
        self.layers = survey(edits.model, options.skip)
        self.agreement = Agreement(self.layers)
        candidates = [layer for layer in self.layers if layer.reason is None]
        self.flow = Flow([Source([layer]) for layer in candidates])
        if batches and candidates:
            self.flow = trace(edits.model, candidates, batches[0])
            if isinstance(batches[0], Driver) and all(s.tokens is None for s in self.flow.sources):
                raise ValueError("calibration called no layer; expected a function that runs model")
        self.flow.chains = list(filter(self.agreement.can_reorder, self.flow.chains))
        self.planner = Planner(self.flow, options, edits.model, self.layers)
        self.plans = self.planner.plans
        convolutions = [one for one in candidates if one.is_convolution and one.reason is None]
        self.convolutions = Convolutions(edits, options, batches, convolutions)
        self.speedup: float | None = None
        self.tokens: int | None = None

    def run(self) -> list[Row]:
        self._plan()
        rows = []
        for layer in self.layers:
            if layer.reason is not None:
                speedup = self.plans[layer].speedup if layer in self.plans else None
                rows += [replace(row, speedup=speedup) for row in float_rows(layer)]
        # A 1×1 convolution with a scale for each pixel is a linear layer in all but its layout.
        of_images = [
            one for one in self._dense_convolutions() if one.is_spatial or self.options.static
        ]
        rows += self._convert_convolutions(of_images)
        sources = [s for s in self.flow.sources if _converted(s) and s.layers[0] not in of_images]
        statistics: dict[Source, Statistics] = {}
        for index, source in enumerate(progress(sources, "converting", self.options.progress)):
            if self.batches and source not in statistics:
                statistics = self._calibrate(sources[index:])
            rows += self._convert_source(source, statistics.pop(source, None))
        return rows

    def _dense_convolutions(self) -> list[Layer]:
        return [
            layer
            for layer, plan in self.plans.items()
            if isinstance(layer.modules[0], nn.Conv2d) and not (layer.reason or plan.is_sparse)
            if self.options.weights == "int8"
        ]

    def _plan(self) -> None:
        powers: dict[Source, Tensor] = {}
        reorders = self.options.permute and bool(self.flow.chains)
        if self.batches and any(self.planner.pruned()) and (reorders or self.options.allocates):
            sources = dict.fromkeys(self.plans[layer].source for layer in self.planner.pruned())
            found = self._collect(dict.fromkeys(sources, False), self.batches[:_POWER_BATCHES])
            powers = {source: each.power for source, each in found.items() if each.tokens}
        if self.options.allocates:
            with evaluating(self.edits.model):
                self.planner.allocate(self.edits.model, self.batches, powers)
        speedups = self.convolutions.leave_the_slow(self._dense_convolutions())
        for layer, speedup in speedups.items():
            self.plans[layer].speedup = speedup
        self.planner.leave_the_slow(speedups)
        self.agreement.leave_the_same()
        self.speedup, self.tokens = self.planner.prediction() or (None, None)
        if reorders and self.options.pattern.two_four:
            self._reorder_columns(powers)
        elif reorders:
            self._reorder(powers)

    def _reorder(self, powers: Mapping[Source, Tensor]) -> None:
        pruned = set(self.planner.pruned())
        chains = [
            chain
            for chain in self.flow.chains
            if pruned >= set(chain.writers)
            and all(layer in pruned or not self.plans[layer].is_sparse for layer in chain.readers)
        ]
        powers = dict(powers)
        for chain in progress(chains, "ordering rows", self.options.progress):
            order = order_rows(
                [layer.matrix for layer in chain.writers],
                [powers.get(self.plans[layer].source) for layer in chain.writers],
                max(self.plans[layer].sparsity for layer in chain.writers),
                self.options.pattern,
            )
            reorder(chain, order)
            self.edits.on_failure(partial(reorder, chain, order.argsort()))
            for source in {self.plans[layer].source for layer in chain.readers} & powers.keys():
                powers[source] = powers[source][order.to(powers[source].device)]
            for layer in chain.writers:
                self.plans[layer].notes.append("rows reordered")

    def _reorder_columns(self, powers: Mapping[Source, Tensor]) -> None:
        pruned = set(self.planner.pruned())
        chains = [
            chain
            for chain in self.flow.chains
            if pruned >= set(chain.readers)
            and not any(self.plans[layer].vector for layer in chain.writers)
        ]
        for chain in progress(chains, "ordering columns", self.options.progress):
            order = order_columns(
                [layer.matrix for layer in chain.readers],
                [powers.get(self.plans[layer].source) for layer in chain.readers],
            )
            reorder(chain, order)
            self.edits.on_failure(partial(reorder, chain, order.argsort()))
            for layer in chain.readers:
                self.plans[layer].notes.append("columns reordered")

    def _collect(
        self,
        needs_hessian: Mapping[Source, bool],
        batches: Sequence[Any],
        stop_at: Iterable[nn.Module] = (),
    ) -> dict[Source, Statistics]:
        found: dict[Source, Statistics] = {}
        watched: dict[nn.Module, Statistics] = {}
        for source, with_hessian in needs_hessian.items():
            first = source.layers[0]
            found[source] = Statistics(first.matrix.shape[1], first.matrix.device, with_hessian)
            watched |= dict.fromkeys(first.modules, found[source])
        collect(self.edits.model, batches, watched, stop_at, self.options.progress)
        for source, statistics in found.items():
            if not statistics.is_finite():
                raise ValueError(
                    f"calibration gives {source.layers[0].name} a NaN or an infinity; "
                    "expected inputs on which the model is finite"
                )
        return found

    def _calibrate(self, pending: Sequence[Source]) -> dict[Source, Statistics]:
        """Statistics for as many of the next sources as the memory allows. They come from the
        model as it now is, with the errors of the layers converted so far."""
        weights = sum(layer.matrix.nbytes for layer in self.plans)
        room = max(_STATISTICS_BYTES, _STATISTICS_SHARE * weights)
        group: dict[Source, bool] = {}
        stop_at = []
        for source in pending:
            prunes = any(self.plans[layer].prunes for layer in _converted(source))
            with_hessian = prunes and self.options.method == "second-order"
            room -= Statistics.nbytes(source.layers[0].matrix.shape[1], with_hessian)
            if group and self.agreement.least(room) < 0:
                if source.tokens is not None and all(member.called_once for member in group):
                    stop_at = source.layers[0].modules
                break
            group[source] = with_hessian
        return self._collect(group, self.batches, stop_at)

    def _convert_source(self, source: Source, statistics: Statistics | None) -> list[Row]:
        layers = _converted(source)
        if statistics is not None and not statistics.tokens:
            statistics = None
        pruned = [self._pruned(layer, statistics) for layer in layers]
        is_sparse = any(self.plans[layer].is_sparse for layer in layers)
        form = (self.options, layers[0], is_sparse, self.options.static and statistics is not None)
        rotation = self.agreement.rotation(_rotation.block_for(*form))
        if statistics is None:
            taken = self._uncalibrated_input(layers[0].matrix)
        else:
            weights = [weight for weight, _ in pruned]
            taken = self._calibrated_input(source, weights, statistics, rotation)
        taken.rotation = rotation
        if rotation is None and isinstance(self.options.rotation, int):
            obstacle = _rotation.obstacle(*form) or "another rank's shard is not"
            taken.notes += (f"not rotated, since {obstacle}",)
        return [
            row
            for layer, (weight, shift) in zip(layers, pruned, strict=True)
            for row in self._replace(layer, weight, shift, taken)
        ]

    def _pruned(self, layer: Layer, statistics: Statistics | None) -> tuple[Tensor, Tensor | None]:
        """The weight, and what to add to the bias."""
        plan = self.plans[layer]
        if not plan.prunes:
            return layer.matrix, None
        prune = partial(
            prune_weight,
            layer.matrix,
            plan.sparsity,
            self.options.pattern,
            method=self.options.method,
        )
        if statistics is None:
            return prune()
        if statistics.hessian is not None and statistics.tokens < layer.matrix.shape[1]:
            plan.notes.append(f"refitted on only {statistics.tokens} tokens, so error is too low")
        with torch.autocast(layer.matrix.device.type, enabled=False):
            return prune(
                hessian=statistics.power if statistics.hessian is None else statistics.hessian,
                mean=statistics.mean if layer.has_bias else None,
            )

    def _uncalibrated_input(self, matrix: Tensor, shape: tuple[int, ...] = ()) -> _Input:
        shape = shape or (_RANDOM_TOKENS, matrix.shape[1])
        generator = torch.Generator().manual_seed(0)
        sample = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        notes = ("calibration did not call it",) if self.batches else ()
        return _Input(sample.to(matrix.device), notes=notes)

    def _calibrated_input(
        self,
        source: Source,
        weights: Sequence[Tensor],
        statistics: Statistics,
        rotation: int | None,
    ) -> _Input:
        """Settles the smoothing and the grid, and rescales the norm if that takes the smoothing."""
        taken = _Input(statistics.sample)
        if _converted(source) != source.layers:
            source.norm = None  # a layer that stays float needs its output as it is
        self.agreement.prepare(source)
        options, found = self.options, None
        if options.smooths:
            found = choose_smoothing(
                source, weights, statistics, options.strength, options.static, rotation
            )
        if found := self.agreement.smoothing(source, found):
            taken.factor = found.multiplier
            if found.norm_parameters is None:
                taken.multiplier = found.multiplier.to(source.layers[0].matrix.dtype)
            for name, values in (found.norm_parameters or {}).items():
                self.edits.overwrite(getattr(source.norm, name), values)
            place = "in the norm" if taken.multiplier is None else "at run time"
            taken.notes = (f"smoothed {place}, strength {found.strength:g}",)
        if options.static:
            taken.grid = self.agreement.grid(static_grid(statistics, taken.factor))
        return taken

    def _packed(self, layer: Layer, weight: Tensor, rotation: int | None) -> Weight:
        vector, dtype = self.plans[layer].vector, self.options.weights
        packed = partial(pack, vector=vector, pattern="2:4" if self.plans[layer].two_four else None)
        weight = aligned(weight)
        try:
            if dtype == "int8":
                return packed(self.agreement.quantized(layer, weight, rotation))
            return packed(weight, dtype=dtype)
        except ValueError as error:
            raise ValueError(f"{layer.name}: {error}") from None

    def _convert_convolutions(self, layers: Sequence[Layer]) -> list[Row]:
        statistics = self.convolutions.calibrate(layers)
        scales = dict(self.convolutions.scales(statistics))
        return [
            row
            for layer in progress(layers, "converting convolutions", self.options.progress)
            for row in self._replace_convolution(layer, statistics.get(layer), scales.get(layer))
        ]

    def _replace_convolution(
        self, layer: Layer, statistics: ChannelStatistics | None, scales: Scales | None
    ) -> list[Row]:
        original = layer.modules[0]
        rows, weight, shift = list(float_rows(layer)), original.weight.detach().float(), None
        if statistics is None or scales is None:
            taken = self._uncalibrated_input(weight, sample_shape(original))
        else:
            taken = _Input(statistics.sample.to(weight.device), scales.grid)
            if scales.multiplier is not None:
                taken.multiplier = scales.multiplier.to(original.weight)
                taken.notes = (f"smoothed at run time, strength {scales.strength:g}",)
        if isinstance(self.options.rotation, int):
            taken.notes += ("not rotated, since it is a convolution",)
        multiplier = 1.0 if taken.multiplier is None else taken.multiplier.float()[:, None, None]
        if statistics is not None and (layer.has_bias or layer in self.convolutions.affines):
            # The rounding of the weight would shift each result's mean.
            rounded = dequantize(quantize(weight / multiplier, axis=0)) * multiplier
            shift = (weight - rounded).sum((2, 3)) @ statistics.mean.to(weight.device)
        with torch.autocast(weight.device.type, enabled=False):
            exact = nn.Conv2d._conv_forward(original, taken.sample, weight, None)
            smoothed = weight / multiplier
            packed, factor = self._install(
                layer, smoothed if layer.is_spatial else smoothed.flatten(1), shift, taken
            )
            assert isinstance(packed, PackedConv2d)
            found = packed.convolve(
                packed.padded(taken.sample), None if shift is None else shift * factor
            ).float()
        return self._rows(
            layer, rows, packed, taken, found.movedim(1, -1), exact.movedim(1, -1) * factor
        )

    def _replace(
        self, layer: Layer, weight: Tensor, shift: Tensor | None, taken: _Input
    ) -> list[Row]:
        is_smoothed = isinstance(taken.factor, Tensor)
        weight = weight / taken.factor if is_smoothed else weight
        rows = list(float_rows(layer))
        x = taken.sample
        exact = torch.cat([x @ part.float().T for part in layer.matrix.split(_FLOAT32_ROWS)], 1)
        packed, factor = self._install(layer, weight, shift, taken)
        x = x * taken.factor if taken.multiplier is None else x
        found = packed.multiply(x, None if shift is None else shift * factor)
        return self._rows(layer, rows, packed, taken, found, exact * factor)

    def _install(
        self, layer: Layer, weight: Tensor, shift: Tensor | None, taken: _Input
    ) -> tuple[PackedLayer, Tensor | float]:
        """Returns the first of the new modules, and each result's factor from a folded norm."""
        affine = self.convolutions.fold(layer)
        if affine is not None:
            weight = weight * affine.factor.view(-1, *[1] * (weight.dim() - 1))
            self.plans[layer].notes.append("batch norm folded")
        stored = Stored(self._packed(layer, weight, taken.rotation))
        for module in reversed(layer.modules):
            bias = module.bias
            if shift is not None or affine is not None:
                total: Any = sum(term.float() for term in (bias, shift) if term is not None)
                total = total if affine is None else total * affine.factor + affine.shift
                bias = total.to((module.weight if bias is None else bias).dtype)
            packed = packed_layer(module, stored, bias, taken.grid, taken.multiplier)
            self.edits.replace(module, packed)
        self.edits.park(layer.modules[0])
        return packed, 1.0 if affine is None else affine.factor

    def _rows(
        self,
        layer: Layer,
        rows: list[Row],
        packed: PackedLayer,
        taken: _Input,
        found: Tensor,
        exact: Tensor,
    ) -> list[Row]:
        """From the layer's `rows` as they were, and its products on the sample."""
        error = float((found - exact).norm() / exact.norm().clamp(min=1e-30))
        plan = self.plans[layer]
        if plan.prunes and is_missed(plan.sparsity, 1 - packed.stored.packed.density):
            plan.notes.append(f"asked for {100 * plan.sparsity:.3g}% sparse")
        first, *tied = (
            replace(
                row,
                format=describe(packed),
                error=error,
                speedup=plan.speedup,
                rotation=taken.rotation,
            )
            for row in rows
        )
        first = replace(first, bytes=resident_bytes(packed), notes=(*plan.notes, *taken.notes))
        return [first, *(replace(row, notes=(f"tied to {layer.name}",)) for row in tied)]
