"""Which layers are converted, and how sparse each becomes. No weight is changed here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._quantize import quantize
from .._weights import pack
from . import _cost
from ._calibration import run
from ._dataflow import Flow, Source
from ._options import Options, sparsity_of
from ._pruning import allocate, sensitivities
from ._walk import Layer

#: The rows of a call that times are predicted for, where nothing tells.
DEFAULT_TOKENS = 2048
#: `pack` finds no pattern in a weight with fewer zeros.
_LEAST_ZEROS = 0.1
_HEIGHTS = (128, 64, 32, 16, 8)
#: Strips with so few zeros among what they keep are the weight's own pattern.
_MOST_FILL = 1.01
_SENSITIVITY_BATCHES = 4


@dataclass
class Plan:
    """What is to become of one layer."""

    source: Source
    sparsity: float = 0.0
    vector: int | None = None
    #: False for a dense layer, and for one that has its zeros already.
    prunes: bool = False
    speedup: float | None = None
    notes: list[str] = field(default_factory=list)

    def make_dense(self) -> None:
        self.sparsity, self.vector, self.prunes = 0.0, None, False


class Planner:
    """Gives each layer of `flow` a plan. One that is to be left gets a `reason` too."""

    def __init__(self, flow: Flow, options: Options) -> None:
        self.options = options
        self.plans = {layer: Plan(source) for source in flow.sources for layer in source.layers}
        for layer, plan in self.plans.items():
            if (function := flow.weight_readers.get(layer, "linear")) != "linear":
                layer.reason = f"the model reads its weight directly, with {function}"
            elif not torch.stack(layer.matrix.aminmax()).isfinite().all():
                layer.reason = "its weight holds a NaN or an infinity"
            elif sparsity := sparsity_of(options.sparsities, layer.names):
                plan.sparsity, plan.vector, plan.prunes = sparsity, options.pattern.vector, True
            else:
                self._detect_pattern(layer.matrix, plan)

    def pruned(self) -> Iterator[Layer]:
        return (layer for layer, plan in self.plans.items() if plan.prunes and not layer.reason)

    def _detect_pattern(self, matrix: Tensor, plan: Plan) -> None:
        # count_nonzero would take eight bytes of a GPU's memory for each entry.
        nonzeros = int(torch.linalg.vector_norm(matrix, 0, 1, dtype=torch.float32).double().sum())
        if not 0 < nonzeros <= (1 - _LEAST_ZEROS) * matrix.numel():
            return
        kept = (matrix != 0).to(device="cpu", dtype=torch.float16)
        # A pruner's own height comes first: `pack` may choose a taller one that keeps more.
        for vector in _HEIGHTS:
            filled = sum(len(strip) * int(strip.any(0).sum()) for strip in kept.split(vector))
            if filled <= _MOST_FILL * nonzeros:
                plan.sparsity, plan.vector = 1 - filled / kept.numel(), vector
                return
        found = pack(quantize(kept, 1.0) if self.options.weights == "int8" else kept)
        if found.vector:
            plan.sparsity, plan.vector = 1 - found.density, found.vector

    def _tokens(self, layer: Layer) -> int:
        return self.options.tokens or self.plans[layer].source.tokens or DEFAULT_TOKENS

    def _float_microseconds(self, layer: Layer) -> float:
        matrix = layer.matrix
        features, depth = matrix.shape
        tokens = self._tokens(layer)
        return _cost.torch_microseconds(matrix.device, features, depth, tokens, matrix.dtype)

    def _microseconds(self, layer: Layer, sparsity: float) -> float:
        if sparsity == 0 and self.options.weights != "int8":
            return self._float_microseconds(layer)
        matrix, plan = layer.matrix, self.plans[layer]
        features, depth = matrix.shape
        return _cost.microseconds(
            matrix.device,
            features,
            depth,
            self._tokens(layer),
            self.options.weights,
            plan.vector,
            sparsity,
            feature_major=layer.is_convolution,
            readers=len(plan.source.layers) if self.options.compiled else 1,
            compiled=self.options.compiled,
        )

    def allocate(
        self, model: nn.Module, batches: Sequence[Any], powers: Mapping[Source, Tensor]
    ) -> None:
        """Spreads each requested sparsity over its layers, by what they can bear."""
        layers = {layer.name: layer for layer in self.pruned()}
        frailty: Mapping[str, float] = {}
        if batches and layers:
            if any(parameter.is_inference() for parameter in model.parameters()):
                raise ValueError(
                    "model was made in inference mode; expected one that allows a backward pass, "
                    "which allocation='sensitivity' needs"
                )
            few = batches[:_SENSITIVITY_BATCHES]
            modules = {name: layer.modules[0] for name, layer in layers.items()}
            frailty = sensitivities(modules, lambda: map(partial(run, model), few))
        requested = {name: self.plans[layer].sparsity for name, layer in layers.items()}
        for sparsity in set(requested.values()):
            described = {
                name: (layer.matrix, powers.get(self.plans[layer].source), frailty.get(name))
                for name, layer in layers.items()
                if requested[name] == sparsity
            }
            chosen = allocate(
                described,
                sparsity,
                self.options.pattern,
                lambda name, level: self._microseconds(layers[name], level),
            )
            for name, level in chosen.items():
                self.plans[layers[name]].sparsity = level
                if level == 0:
                    self.plans[layers[name]].make_dense()

    def leave_the_slow(self) -> None:
        for layer, plan in self.plans.items():
            if layer.reason is None:
                self._weigh(layer, plan)

    def _weigh(self, layer: Layer, plan: Plan) -> None:
        is_int8 = self.options.weights == "int8"
        if not is_int8 and plan.vector is None:
            layer.reason = "dense float layers run best in PyTorch"
            return
        before = self._float_microseconds(layer)
        plan.speedup = before / self._microseconds(layer, plan.sparsity)
        dense_speedup = before / self._microseconds(layer, 0.0)
        if is_int8 and plan.speedup < self.options.min_speedup <= dense_speedup:
            plan.notes.append(f"dense, since sparse is predicted at {plan.speedup:.2f}×")
            plan.make_dense()
            plan.speedup = dense_speedup
        elif is_int8 and plan.speedup < dense_speedup:
            plan.notes.append(f"dense would be faster, at {dense_speedup:.2f}×")
        if plan.speedup < self.options.min_speedup:
            verdict = "slower" if plan.speedup < 1 else "below min_speedup"
            layer.reason = f"predicted {verdict} at {self._tokens(layer)} tokens"
