"""Converting a model's layers, in the order in which it runs them."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._arguments import dtype_name
from .._progress import progress as with_progress
from .._quantize import quantize
from .._weights import Vector, pack
from ._attention import leave_fused_paths, split_attention
from ._calibration import SAMPLE_TOKENS, Statistics, batches_of, collect, evaluating
from ._dataflow import Flow, Source, reorder, trace
from ._edits import Edits
from ._layers import Grid, PackedLayer, Stored, describe, packed_layer, resident_bytes
from ._options import Options, checked_options
from ._planning import Planner
from ._pruning import order_rows, prune_weight
from ._report import Report, Row
from ._smoothing import choose_smoothing, static_grid
from ._walk import Layer, check_model, matches, matrix_of, survey, warn_of_unmatched

#: The statistics that are held at once may take this, or this share of the layers' weights.
_STATISTICS_BYTES = 256 << 20
_STATISTICS_SHARE = 1 / 8
#: Enough to tell strong channels from weak ones.
_POWER_BATCHES = 4


def convert(
    model: nn.Module,
    weights: Literal["int8", "float16", "bfloat16"] = "int8",
    activations: Literal["dynamic", "static"] = "dynamic",
    sparsity: float | Mapping[str, float] = 0,
    vector: Vector = "auto",
    calibration: Iterable[Any] | None = None,
    skip: str | Iterable[str] = (),
    *,
    smoothing: float | Literal["auto"] | None = "auto",
    method: Literal["auto", "magnitude", "activation", "second-order"] = "auto",
    permute: bool = True,
    allocation: Literal["uniform", "sensitivity"] = "uniform",
    min_speedup: float = 1.0,
    tokens: int | None = None,
    progress: bool = True,
) -> tuple[Any, Report]:
    """Replaces the model's linear layers and 1×1 convolutions by packed ones, in place.

    Returns the model, and a report with a row for each layer. `calibration` holds model inputs, and
    `skip` name globs. A layer is left to PyTorch if, on its device and for calls of `tokens` rows,
    its predicted speed-up is below `min_speedup`. If anything fails, the model is as it was.
    """
    check_model(model)
    options = checked_options(
        calibrated=calibration is not None,
        weights=weights,
        activations=activations,
        sparsity=sparsity,
        vector=vector,
        skip=skip,
        method=method,
        permute=permute,
        allocation=allocation,
        smoothing=smoothing,
        min_speedup=min_speedup,
        tokens=tokens,
        progress=progress,
    )
    batches = [] if calibration is None else batches_of(calibration)
    with Edits(model) as edits, torch.no_grad():
        report = _convert(edits, options, batches)
    if not any(row.converted for row in report):
        warnings.warn("convert changed no layer; the report says why", stacklevel=2)
    return edits.model, report


def _convert(edits: Edits, options: Options, batches: list[Any]) -> Report:
    originals = split_attention(edits, lambda name: not any(matches(name, g) for g in options.skip))
    warn_of_unmatched("skip", options.skip, edits.model)
    warn_of_unmatched("sparsity", options.sparsities, edits.model)
    order = {name: index for index, (name, _) in enumerate(edits.model.named_modules())}
    layers = survey(edits.model, options.skip)
    rows = {row.name: row for layer in layers for row in _float_rows(layer)}
    conversion = _Conversion(edits, options, batches, layers)
    for layer, changes in conversion.run():
        for name in layer.names:
            rows[name] = dataclasses.replace(rows[name], **changes)
            changes |= (
                {"bytes": 0, "notes": (f"tied to {layer.name}",)} if "bytes" in changes else {}
            )
    for split, original in originals.items():
        if not any(isinstance(child, PackedLayer) for child in split.children()):
            edits.replace(split, original)
    leave_fused_paths(edits)
    return Report(sorted(rows.values(), key=lambda row: order[row.name]), bool(batches))


def _float_rows(layer: Layer) -> Iterator[Row]:
    for name, module in zip(layer.names, layer.modules, strict=True):
        weight = module.weight
        if not isinstance(weight, Tensor) or isinstance(weight, nn.UninitializedParameter):
            yield Row(name, (), "", 0, 0)
            continue
        held = [weight, module.bias] if name == layer.name else []
        size = sum(t.numel() * t.element_size() for t in held if isinstance(t, Tensor))
        yield Row(name, tuple(matrix_of(module).shape), dtype_name(weight.dtype), size, size)


class _Conversion:
    def __init__(
        self, edits: Edits, options: Options, batches: list[Any], layers: list[Layer]
    ) -> None:
        self.edits = edits
        self.options = options
        self.batches = batches
        self.layers = layers
        candidates = [layer for layer in layers if layer.reason is None]
        self.flow = Flow([Source([layer]) for layer in candidates])
        if batches and candidates:
            self.flow = trace(edits.model, candidates, batches[0])
        self.planner = Planner(self.flow, options)
        self.plans = self.planner.plans
        self.statistics: dict[Source, Statistics] = {}

    def run(self) -> Iterator[tuple[Layer, dict[str, Any]]]:
        """Yields each layer, with what changes in its row of the report."""
        self._plan()
        for layer in self.layers:
            if layer.reason is not None:
                speedup = self.plans[layer].speedup if layer in self.plans else None
                yield layer, {"reason": layer.reason, "speedup": speedup}
        pending = [source for source in self.flow.sources if _converted(source)]
        for source in with_progress(list(pending), "converting", self.options.progress):
            if self.batches and source not in self.statistics:
                self._calibrate(pending)
            pending.pop(0)
            with evaluating(source.norm or nn.Identity()):
                yield from self._convert_source(source, self.statistics.pop(source, None))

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
        self.planner.leave_the_slow()
        if reorders:
            self._reorder(powers)

    def _reorder(self, powers: Mapping[Source, Tensor]) -> None:
        pruned = set(self.planner.pruned())
        chains = [
            chain
            for chain in self.flow.chains
            if pruned >= set(chain.writers)
            and all(layer in pruned or not self.plans[layer].vector for layer in chain.readers)
        ]
        powers = dict(powers)
        for chain in with_progress(chains, "ordering rows", self.options.progress):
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

    def _collect(
        self,
        needs_hessian: Mapping[Source, bool],
        batches: Sequence[Any],
        stop_at: Iterable[nn.Module] = (),
    ) -> dict[Source, Statistics]:
        found, watched = {}, {}
        for source, with_hessian in needs_hessian.items():
            layer = (_converted(source) or source.layers)[0]
            found[source] = Statistics(layer.matrix.shape[1], layer.matrix.device, with_hessian)
            watched |= dict.fromkeys(layer.modules, found[source])
        label = "calibrating" if self.options.progress else None
        collect(self.edits.model, batches, watched, stop_at, label)
        for source, statistics in found.items():
            if not statistics.is_finite():
                raise ValueError(
                    f"calibration gives {source.layers[0].name} a NaN or an infinity; "
                    "expected inputs on which the model is finite"
                )
        return found

    def _calibrate(self, pending: Sequence[Source]) -> None:
        """Gathers statistics for as many of the next sources as the memory allows. Each group so
        sees the errors of the converted layers before it."""
        weights = sum(layer.matrix.nbytes for source in pending for layer in source.layers)
        room = max(_STATISTICS_BYTES, _STATISTICS_SHARE * weights)
        group: dict[Source, bool] = {}
        for source in pending:
            prunes = any(self.plans[layer].prunes for layer in _converted(source))
            with_hessian = prunes and self.options.method == "second-order"
            room -= Statistics.nbytes(source.layers[0].matrix.shape[1], with_hessian)
            if group and room < 0:
                break
            group[source] = with_hessian
        stop_at = []
        if len(group) < len(pending) and all(source.called_once for source in group):
            following = pending[len(group)]
            stop_at = _converted(following)[0].modules if following.called_once else []
            # Only a source's first reader is known to run before the next source's.
            if any(_converted(source)[0] is not source.layers[0] for source in group):
                stop_at = []
        self.statistics = self._collect(group, self.batches, stop_at)

    def _pruned(self, layer: Layer, statistics: Statistics | None) -> tuple[Tensor, Tensor | None]:
        """The weight in float32, and what to add to the bias."""
        plan = self.plans[layer]
        if not plan.prunes:
            return layer.matrix.float(), None
        prune = partial(prune_weight, layer.matrix, plan.sparsity, self.options.pattern)
        if statistics is None:
            return prune(method="magnitude")
        has_bias = all(module.bias is not None for module in layer.modules)
        return prune(
            method=self.options.method,
            hessian=statistics.power if statistics.hessian is None else statistics.hessian,
            mean=statistics.mean if has_bias else None,
        )

    def _convert_source(
        self, source: Source, statistics: Statistics | None
    ) -> Iterator[tuple[Layer, dict[str, Any]]]:
        layers, notes = _converted(source), []
        if statistics is not None and not statistics.tokens:
            statistics = None
            notes.append("calibration did not call it")
        weights, shifts = zip(*(self._pruned(layer, statistics) for layer in layers), strict=True)

        smoothing = grid = multiplier = None
        if statistics is not None and self.options.smooths:
            if layers != source.layers:
                source.norm = None
            strength, static = self.options.strength, self.options.static
            smoothing = choose_smoothing(source, weights, statistics, strength, static)
        factor = 1.0 if smoothing is None else smoothing.multiplier
        if statistics is not None and self.options.static:
            grid = static_grid(statistics, factor)
        if smoothing is not None:
            place = "at run time" if smoothing.norm_parameters is None else "in the norm"
            notes.append(f"smoothed {place}, strength {smoothing.strength:g}")
            if smoothing.norm_parameters is None:
                multiplier = smoothing.multiplier.to(layers[0].matrix.dtype)
            for name, values in (smoothing.norm_parameters or {}).items():
                self.edits.overwrite(getattr(source.norm, name), values)

        x = _random_tokens(layers[0].matrix) if statistics is None else statistics.sample
        for layer, weight, shift in zip(layers, weights, shifts, strict=True):
            exact = x @ layer.matrix.float().T
            packed = self._replace(layer, weight / factor, shift, grid, multiplier)
            found = packed.multiply(x * factor if multiplier is None else x, shift)
            plan = self.plans[layer]
            yield (
                layer,
                {
                    "format": describe(packed),
                    "bytes": resident_bytes(packed),
                    "error": float((found - exact).norm() / exact.norm().clamp(min=1e-30)),
                    "speedup": plan.speedup,
                    "notes": (*plan.notes, *notes),
                },
            )

    def _replace(
        self,
        layer: Layer,
        weight: Tensor,
        shift: Tensor | None,
        grid: Grid | None,
        multiplier: Tensor | None,
    ) -> PackedLayer:
        vector, dtype = self.plans[layer].vector, self.options.weights
        try:
            if dtype == "int8":
                stored = Stored(pack(quantize(weight, axis=0), vector=vector))
            else:
                stored = Stored(pack(weight, vector=vector, dtype=dtype))
        except ValueError as error:
            raise ValueError(f"{layer.name}: {error}") from None
        replacements = []
        for module in layer.modules:
            bias = module.bias if shift is None else (module.bias + shift).to(module.bias.dtype)
            replacements.append(packed_layer(module, stored, bias, grid, multiplier))
            self.edits.replace(module, replacements[-1])
        self.edits.park(layer.modules[0])
        return replacements[0]


def _converted(source: Source) -> list[Layer]:
    return [layer for layer in source.layers if layer.reason is None]


def _random_tokens(matrix: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    shape = (SAMPLE_TOKENS // 8, matrix.shape[1])
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(matrix.device)
