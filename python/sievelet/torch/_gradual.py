"""Pruning a model while it trains. Its modules and parameters stay what they are."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._arguments import choice, integer
from .._weights import Vector
from ._calibration import Statistics, batches_of, collect
from ._dataflow import reorder, trace
from ._options import sparsities_of, sparsity_of, weights_of
from ._pruning import Pattern, order_columns, order_rows, pattern_for
from ._pruning.masks import Mask
from ._walk import (
    Layer,
    check_model,
    globs_of,
    has_plain_weight,
    is_transposed,
    matches,
    named_modules,
    survey,
    warn_of_unmatched,
)

#: How often the masks shrink, in a schedule of at least as many steps.
_UPDATES = 16


class Pruning:
    """The masks on a model and their schedule, from `prune`."""

    def __init__(
        self, masks: dict[str, Mask], steps: int, by_gradient: bool, optimizer: Optimizer | None
    ) -> None:
        self._masks = masks
        self._steps = steps
        self._by_gradient = by_gradient
        self._done = 0
        self._hooks = [mask.hold() for mask in masks.values() if mask.weight.requires_grad]
        if optimizer is not None:
            self._hooks.append(optimizer.register_step_post_hook(lambda *_: self.step()))
        if steps == 0:
            self._shrink()

    @property
    def masks(self) -> dict[str, Tensor]:
        """By parameter name, and in its shape: which entries are kept."""
        return {name: mask.kept for name, mask in self._masks.items()}

    @property
    def sparsity(self) -> float:
        """The share of the masked weights that is removed by now."""
        masks = self.masks.values()
        return 1 - sum(int(kept.count_nonzero()) for kept in masks) / sum(map(torch.numel, masks))

    def step(self) -> None:
        """Call it after each step of the optimizer, before the gradients are cleared."""
        if self._done < self._steps:
            if self._by_gradient:
                self._observe()
            before = self._updates_due()
            self._done += 1
            if self._updates_due() > before:
                self._shrink()
        for mask in self._masks.values():
            mask.apply()

    def finish(self) -> None:
        """Prunes whatever the schedule had still to, and lets go of the model and the optimizer."""
        if self._done < self._steps:
            self._done = self._steps
            self._shrink()
        self.step()
        while self._hooks:
            self._hooks.pop().remove()

    def state_dict(self) -> dict[str, Any]:
        """The masks and the position in the schedule, for resuming training."""
        masks = {name: mask.state_dict() for name, mask in self._masks.items()}
        return {"done": self._done, "masks": masks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from the `state_dict` of a pruning of the same layers."""
        if not isinstance(state, Mapping) or not {"done", "masks"} <= state.keys():
            raise ValueError("state has no masks; expected the result of a pruning's state_dict()")
        saved = state["masks"]
        if odd := sorted(saved.keys() ^ self._masks.keys()):
            raise ValueError(
                f"state differs in whether it masks {odd[0]}; expected the same layers"
            )
        for name, mask in self._masks.items():
            mask.check_state(name, saved[name])
        for name, mask in self._masks.items():
            mask.load_state_dict(saved[name])
        self._done = state["done"]

    def _updates_due(self) -> int:
        return self._done * _UPDATES // self._steps if self._steps else _UPDATES

    def _observe(self) -> None:
        observed = [mask.observe() for mask in self._masks.values()]
        if not any(observed):
            warnings.warn(
                "no pruned weight has a gradient, so magnitudes decide; "
                "call step() before zero_grad(), or pass scores='magnitude'",
                stacklevel=3,
            )

    def _shrink(self) -> None:
        # Zhu and Gupta's cubic: fast while much is redundant, and slow towards the end.
        share = 1 - (1 - self._updates_due() / _UPDATES) ** 3
        for name, mask in self._masks.items():
            mask.shrink(share)
            if share == 1 and mask.has_missed():
                message = f"{name} reached sparsity {mask.reached():.4g}, not {mask.sparsity:.4g}"
                warnings.warn(message, stacklevel=1)


def prune(
    model: nn.Module,
    sparsity: float | Mapping[str, float] | None = None,
    *,
    pattern: Literal["2:4"] | None = None,
    steps: int = 0,
    optimizer: Optimizer | None = None,
    vector: Vector = "auto",
    weights: Literal["int8", "float16", "bfloat16"] = "int8",
    scores: Literal["gradient", "magnitude"] = "gradient",
    calibration: Iterable[Any] | Callable[..., Any] | None = None,
    skip: str | Iterable[str] = (),
) -> Pruning:
    """Removes column vectors from the model's linear layers over `steps` steps of training, and
    holds them at zero from then on. `pattern="2:4"` removes two of every four entries of a row
    instead, and needs no `sparsity`.

    With `optimizer`, each of its steps is one of the schedule; otherwise call the result's `step`.
    `weights` is the type that `convert` will be given. With `calibration`, a few model inputs,
    hidden channels are first put in an order that suits the pattern.
    """
    check_model(model)
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; expected a torch Optimizer")
    if (steps := integer("steps", steps)) < 0:
        raise ValueError(f"steps is {steps}; expected 0 or more")
    chosen = pattern_for(vector, weights_of(weights), pattern)
    if sparsity is None and chosen.two_four:
        sparsity = 0.5
    by_gradient = choice("scores", scores, {"gradient": True, "magnitude": False})
    sparsities, skip = sparsities_of(sparsity, chosen), globs_of("skip", skip)
    warn_of_unmatched(model, stacklevel=2, skip=skip, sparsity=sparsities)

    layers = [layer for layer in survey(model, skip) if not (layer.reason or layer.is_spatial)]
    masks = _masks(model, layers, sparsities, skip, chosen)
    if calibration is not None:
        if optimizer is not None and optimizer.state:
            raise ValueError(
                "optimizer has taken steps; expected a new one, since calibration reorders rows"
            )
        _regroup(model, layers, masks, batches_of(calibration), chosen)
    return Pruning(masks, steps, by_gradient, optimizer)


def _masks(
    model: nn.Module,
    layers: Sequence[Layer],
    sparsities: dict[str, float],
    skip: Sequence[str],
    pattern: Pattern,
) -> dict[str, Mask]:
    """A mask for each weight that is to be pruned, by the parameter's name."""
    found = [(layer.names, layer.modules[0], "weight") for layer in layers]
    for name, module in named_modules(model):
        if isinstance(module, nn.MultiheadAttention):
            found += [
                ([name], module, key) for key in module._parameters if key.endswith("_weight")
            ]
            found.append(([f"{name}.out_proj".lstrip(".")], module.out_proj, "weight"))

    masks = {}
    for names, module, key in found:
        sparsity, weight = sparsity_of(sparsities, names), getattr(module, key)
        if not sparsity or weight is None or any(matches(names[0], glob) for glob in skip):
            continue
        if key == "weight" and not has_plain_weight(module):
            raise ValueError(
                f"{names[0]} computes its weight; expected a plain parameter, or its name in skip"
            )
        if not weight.isfinite().all():
            raise ValueError(f"{names[0]} has a NaN or an infinity; expected finite weights")
        mask = Mask(weight, is_transposed(module), sparsity, pattern)
        if mask.has_a_strip():
            masks[f"{names[0]}.{key}".lstrip(".")] = mask
    if not masks:
        rows = "" if pattern.two_four else f" of {pattern.vector} rows or more"
        raise ValueError(
            f"model has no layer to prune; expected a linear one{rows}, "
            "not skipped, with a sparsity above 0"
        )
    return masks


def _regroup(
    model: nn.Module,
    layers: Sequence[Layer],
    masks: Mapping[str, Mask],
    batches: Sequence[Any],
    pattern: Pattern,
) -> None:
    targets = {mask.weight: mask.sparsity for mask in masks.values()}
    # Strips care for the order of a layer's rows, and 2:4 for that of its columns.
    sides = [
        (chain, side)
        for chain in trace(model, layers, batches[0]).chains
        for side in [chain.readers if pattern.two_four else chain.writers]
        if all(layer.modules[0].weight in targets for layer in side)
    ]
    inputs = {
        layer.modules[0]: Statistics(layer.matrix.shape[1], layer.matrix.device, False)
        for _, side in sides
        for layer in side
    }
    collect(model, batches, inputs)

    def order_of(side: Sequence[Layer]) -> Tensor:
        matrices = [layer.matrix for layer in side]
        powers = [inputs[layer.modules[0]].power for layer in side]
        if pattern.two_four:
            return order_columns(matrices, powers)
        sparsity = max(targets[layer.modules[0].weight] for layer in side)
        return order_rows(matrices, powers, sparsity, pattern)

    # All orders are found before any is applied, since one chain's readers may write the next.
    for chain, order in [(chain, order_of(side)) for chain, side in sides]:
        reorder(chain, order)
