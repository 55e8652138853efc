"""Which layers are converted, and how sparse each becomes. No weight is changed here."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, nn

from .._quantize import quantize
from .._weights import pack
from ._blocks import Chain, block_of, chains_of, is_causal, sequence_length
from ._calibration import run
from ._cost import Cost, Format, Formats
from ._dataflow import Flow, Source
from ._options import Options, sparsity_of
from ._pruning import allocate, is_two_four, looks_two_four, sensitivities
from ._walk import Layer

#: The rows of a call that times are predicted for, where nothing tells.
DEFAULT_TOKENS = 2048
#: From one short input to a large batch.
_POSSIBLE_TOKENS = (16, 256, DEFAULT_TOKENS, 16384)
#: A block's speed-up may fall this low at one of those, or in eager mode, whatever it gains.
_BEARABLE = 0.95
#: The rows that a convolution gets are unknown, so it may hold only this share of the weights.
_MOST_CONVOLVED = 0.1
#: `pack` finds no pattern in a weight with fewer zeros.
_LEAST_ZEROS = 0.1
_HEIGHTS = (128, 64, 32, 16, 8)
#: Strips with so few zeros among what they keep are the weight's own pattern.
_MOST_FILL = 1.01
#: Strips of two rows that keep more of a 2:4 weight than this show that it has no column vectors.
_SCATTERED = 0.65
_SENSITIVITY_BATCHES = 4
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Plan:
    """What is to become of one layer."""

    source: Source
    sparsity: float = 0.0
    vector: int | None = None
    two_four: bool = False
    #: False for a dense layer, and for one that has its zeros already.
    prunes: bool = False
    speedup: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_sparse(self) -> bool:
        return bool(self.vector) or self.two_four

    def make_dense(self) -> None:
        self.sparsity, self.vector, self.two_four, self.prunes = 0.0, None, False, False

    def make_two_four(self, prunes: bool = False) -> None:
        self.sparsity, self.vector, self.two_four, self.prunes = 0.5, None, True, prunes


def _has_matrix(layer: Layer) -> bool:
    """Whether its time can be predicted."""
    weight = layer.modules[0].weight if layer.reason else None
    if weight is None:
        return layer.reason is None
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.ndim >= 2 and weight.numel() > 0
    return is_plain and weight.dtype in _FLOATS and weight.device.type in ("cpu", "cuda")


def _kept_in_pairs(matrix: Tensor) -> float:
    """The share that strips of two rows would keep."""
    kept = (matrix[:-1:2] != 0) | (matrix[1::2] != 0)
    return 2 * int(kept.sum(1, dtype=torch.int32).sum()) / matrix.numel()


class Planner:
    """Gives each layer of `flow` a plan. One that is to be left gets a `reason` too.

    `layers` are all of the model's, in its order.
    """

    def __init__(
        self, flow: Flow, options: Options, model: nn.Module, layers: Sequence[Layer]
    ) -> None:
        self.options = options
        self.layers = [layer for layer in layers if _has_matrix(layer)]
        self.chains = chains_of(model, self.layers, [source.layers for source in flow.sources])
        seen = [source.tokens for source in flow.sources if source.tokens]
        self.is_calibrated = bool(seen)
        self.tokens = max(seen, default=DEFAULT_TOKENS)
        self.length, self.is_causal = sequence_length(model), is_causal(model)
        self.plans = {layer: Plan(source) for source in flow.sources for layer in source.layers}
        for layer, plan in self.plans.items():
            if (function := flow.weight_readers.get(layer, "linear")) != "linear":
                layer.reason = f"the model reads its weight directly, with {function}"
            elif not torch.stack(layer.matrix.aminmax()).isfinite().all():
                layer.reason = "its weight holds a NaN or an infinity"
            elif layer.is_spatial:
                if options.weights != "int8":
                    layer.reason = "only int8 convolutions can have padding or a kernel above 1"
                elif sparsity_of(options.sparsities, layer.names):
                    plan.notes.append("dense, since only 1×1 convolutions are pruned")
            elif sparsity := sparsity_of(options.sparsities, layer.names):
                plan.sparsity, plan.vector, plan.prunes = sparsity, options.pattern.vector, True
                if options.pattern.two_four:
                    plan.make_two_four(prunes=not is_two_four(layer.matrix))
            else:
                self._detect_pattern(layer.matrix, plan)

    def pruned(self) -> Iterator[Layer]:
        return (layer for layer, plan in self.plans.items() if plan.prunes and not layer.reason)

    def _detect_pattern(self, matrix: Tensor, plan: Plan) -> None:
        # count_nonzero would take eight bytes of a GPU's memory for each entry.
        nonzeros = int(torch.linalg.vector_norm(matrix, 0, 1, dtype=torch.float32).double().sum())
        if not 0 < nonzeros <= (1 - _LEAST_ZEROS) * matrix.numel():
            return
        fits = looks_two_four(matrix)
        if fits and _kept_in_pairs(matrix) > _SCATTERED:
            plan.make_two_four()
            return
        kept = (matrix != 0).to(device="cpu", dtype=torch.float16)
        # A pruner's own height comes first: `pack` may choose a taller one that keeps more.
        for vector in _HEIGHTS:
            filled = sum(len(strip) * int(strip.any(0).sum()) for strip in kept.split(vector))
            if filled <= _MOST_FILL * nonzeros:
                plan.sparsity, plan.vector = 1 - filled / kept.numel(), vector
                return
        found = pack(quantize(kept, 1.0) if self.options.weights == "int8" else kept)
        if fits and found.vector in (None, 1):
            plan.make_two_four()
        elif found.vector:
            plan.sparsity, plan.vector = 1 - found.density, found.vector

    def _cost(self, layer: Layer) -> Cost:
        """For the calls that the model is expected to get."""
        seen = self.plans[layer].source.tokens if layer in self.plans else None
        tokens = self.options.tokens or seen or self.tokens
        matrix, options = layer.matrix, self.options
        mode = options.compiled, options.static
        return Cost(matrix.device, matrix.dtype, tokens, self.length, *mode, self.is_causal)

    def _format(self, layer: Layer, sparsity: float) -> Format | None:
        vector, dtype = self.plans[layer].vector, self.options.weights
        if self.plans[layer].two_four and sparsity > 0:
            return Format(dtype, two_four=True)
        if vector and sparsity > 0:
            return Format(dtype, vector, 1 - sparsity)
        return Format(dtype) if dtype == "int8" else None

    def _formats(self, layers: Iterable[Layer], dense: bool = False) -> Formats:
        """Of those that are to be converted."""
        formats = {
            layer: self._format(layer, 0.0 if dense else self.plans[layer].sparsity)
            for layer in layers
            if layer.reason is None
        }
        return {layer: format for layer, format in formats.items() if format is not None}

    def _microseconds(self, layer: Layer, sparsity: float) -> float:
        return self._cost(layer).layer(layer, self._format(layer, sparsity))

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

    def leave_the_slow(self, judged: Collection[Layer] = ()) -> None:
        """`judged` are convolutions that have been weighed elsewhere."""
        self.chains = [chain for chain in self.chains if chain.layers[0] not in judged]
        for layer, plan in self.plans.items():
            if layer.reason is None and self._format(layer, plan.sparsity) is None:
                layer.reason = "dense float layers run best in PyTorch"
        for chain in self.chains:
            if self._formats(chain.layers):
                self._weigh(chain)
        if self.options.tokens is None and not self.is_calibrated:
            for block, chains in groupby(self.chains, lambda chain: block_of(chain.layers[0].name)):
                for together in [list(chains)] if block else ([chain] for chain in chains):
                    self._avoid_losses(together)

    def _chain_cost(self, chain: Chain) -> Cost:
        cost = self._cost(chain.layers[0])
        is_guessed = chain.is_per_sequence and not self.is_calibrated
        return replace(cost, tokens=-(-cost.tokens // cost.length)) if is_guessed else cost

    def _speedup(self, chain: Chain, formats: Formats) -> float:
        cost = self._chain_cost(chain)
        return cost.chain(chain, {}) / cost.chain(chain, formats)

    def _weigh(self, chain: Chain) -> None:
        """Converts all of a chain if that is fast enough, or else the half that is."""
        least = self.options.min_speedup
        formats = self._formats(chain.layers)
        speedup = self._speedup(chain, formats)
        self._offer_two_four(chain, formats, speedup)
        if self.options.weights == "int8":
            dense_speedup = self._speedup(chain, self._formats(chain.layers, dense=True))
            sparse = [self.plans[layer] for layer in formats if self.plans[layer].is_sparse]
            if speedup < least <= dense_speedup:
                for plan in sparse:
                    plan.notes.append(f"dense, since sparse is predicted at {speedup:.2f}×")
                    plan.make_dense()
                speedup = dense_speedup
            elif speedup < dense_speedup:
                for plan in sparse:
                    plan.notes.append(f"dense would be faster, at {dense_speedup:.2f}×")
        for layer in formats:
            self.plans[layer].speedup = speedup
        if speedup >= least:
            return
        readers = self._formats(chain.readers)
        halves = readers, {layer: formats[layer] for layer in formats if layer not in readers}
        kept = max(halves, key=lambda half: self._speedup(chain, half) if half else 0)
        best = self._speedup(chain, kept)
        for layer in formats:
            if layer in kept and best >= least:
                self.plans[layer].speedup = best
            else:
                verdict = "slower" if speedup < 1 else "below min_speedup"
                layer.reason = f"predicted {verdict} at {self._chain_cost(chain).tokens} tokens"

    def _offer_two_four(self, chain: Chain, formats: Formats, speedup: float) -> None:
        """2:4 loses less than column vectors that remove as much or more, so it may win twice."""
        rivals = {
            layer: Format(format.dtype, two_four=True)
            for layer, format in formats.items()
            if format.vector > 1 and format.density <= 0.5 and self.plans[layer].prunes
        }
        if rivals and (other := self._speedup(chain, {**formats, **rivals})) > speedup:
            for layer in rivals:
                self.plans[layer].notes.append(
                    f"2:4 would lose less and be faster, at {other:.2f}×"
                )

    def _times(self, chains: Sequence[Chain], **changes: Any) -> tuple[float, float]:
        """Before converting and after, for the expected calls with these `changes`."""
        before = after = 0.0
        for chain in chains:
            cost = self._chain_cost(chain)
            cost = cost if chain.is_per_sequence else replace(cost, **changes)
            before += (attention := cost.attention(chain)) + cost.chain(chain, {})
            after += attention + cost.chain(chain, self._formats(chain.layers))
        return before, after

    def _avoid_losses(self, block: Sequence[Chain]) -> None:
        """Where nothing tells how a model will be called, a block must gain more in the expected
        calls than it loses in any others."""
        layers = self._formats(layer for chain in block for layer in chain.layers)
        if not layers or self.options.min_speedup == 0:
            return
        # At one size, how the tiles happen to fill the GPU would decide.
        times = (self._times(block, tokens=tokens) for tokens in _POSSIBLE_TOKENS)
        gain = geometric_mean(before / after for before, after in times)
        least = min(self.options.min_speedup, 1.0) * min(_BEARABLE, 1 / gain)
        calls = [(tokens, self.options.compiled) for tokens in _POSSIBLE_TOKENS]
        # On a GPU, a shorter eager call waits for the host whatever its kernels take.
        shortest = DEFAULT_TOKENS if self._chain_cost(block[0]).device.type == "cuda" else 0
        calls += [(tokens, False) for tokens in _POSSIBLE_TOKENS if tokens >= shortest]
        for tokens, compiled in calls:
            before, after = self._times(block, tokens=tokens, compiled=compiled)
            if before < least * after:
                mode = "compiled" if compiled else "eager"
                for layer in layers:
                    self.plans[layer].speedup = before / after
                    layer.reason = (
                        f"predicted slower at {tokens} tokens, {mode}; "
                        "give `tokens` to convert for one size"
                    )
                return

    def prediction(self) -> tuple[float, int] | None:
        """The whole model's speed-up and its tokens, unless convolutions do much of the work."""
        sizes = {layer: layer.matrix.numel() for layer in self.layers}
        convolved = sum(size for layer, size in sizes.items() if layer.is_convolution)
        if convolved >= _MOST_CONVOLVED * sum(sizes.values()):
            return None
        chains = [chain for chain in self.chains if not chain.layers[0].is_convolution]
        before, after = self._times(chains)
        for chain in chains:
            cost = self._chain_cost(chain)
            before += cost.attention(chain, by_inductor=True) - cost.attention(chain)
        return before / after, self.options.tokens or self.tokens
