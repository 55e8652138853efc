"""A sparsity for each layer, from the harm that pruning it does and the time that it saves."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .pattern import Pattern, scores_of

#: These give every tile the same number of columns.
_EIGHTHS = [eighths / 8 for eighths in range(8)]
#: A layer's error is estimated on about this many of its rows.
_SAMPLED_ROWS = 256


def sensitivities(
    modules: Mapping[str, nn.Module], run: Callable[[], Iterable[Any]]
) -> dict[str, float]:
    """By how much squared error in each module's outputs grows on its way to the model's.

    `run` yields the model's outputs. The gradient of a random projection of each gives, squared,
    an unbiased estimate for all the modules at once. No parameter's `grad` changes.
    """
    totals = dict.fromkeys(modules, 0.0)
    taps: list[tuple[str, torch.Tensor]] = []
    widths: dict[str, int] = {}

    def tap(name: str, module: nn.Module, _: Any, output: torch.Tensor) -> torch.Tensor:
        zero = output.new_zeros((), requires_grad=True).expand_as(output)
        taps.append((name, zero))
        widths[name] = getattr(module, "out_channels", output.shape[-1])
        return output + zero

    hooks = [m.register_forward_hook(functools.partial(tap, name)) for name, m in modules.items()]
    generator = torch.Generator().manual_seed(0)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for output in run():
                result = _main_result(output)
                probe = torch.randn(result.shape, generator=generator).to(result)
                zeros = [zero for _, zero in taps]
                found = torch.autograd.grad(result, zeros, probe, allow_unused=True) if taps else ()
                for (name, _), gradient in zip(taps, found, strict=True):
                    if gradient is not None:
                        totals[name] += float(gradient.float().square().sum()) / widths[name]
                taps.clear()
    finally:
        for hook in hooks:
            hook.remove()
    # A module that was not called, such as one whose weight is read directly, is taken to be frail.
    frailest = max(totals.values(), default=0.0) or 1.0
    return {name: total or frailest for name, total in totals.items()}


def _main_result(output: Any) -> torch.Tensor:
    """The logits or hidden states: what comes first, unless that is only a loss beside them."""
    leaves = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not leaves:
        raise ValueError(
            "allocation is 'sensitivity', but the model returns no tensor with a gradient;"
            " expected logits or the like, or allocation='uniform'"
        )
    return next((leaf for leaf in leaves if leaf.ndim > 0), leaves[0])


class _Choice(NamedTuple):
    sparsity: float
    error: float
    microseconds: float
    entries: float


@torch.no_grad()
def allocate(
    layers: Mapping[str, tuple[torch.Tensor, torch.Tensor | None, float | None]],
    sparsity: float,
    pattern: Pattern,
    microseconds: Callable[[str, float], float],
) -> dict[str, float]:
    """Sparsities that take no more time and keep no more weights than `sparsity` everywhere would,
    and are expected to do less harm. A layer that gets 0 stays dense.

    A layer is its weight, the mean squares of its inputs, and its sensitivity. Without the last,
    the same relative error is taken to matter equally everywhere.
    """
    levels = sorted({*_EIGHTHS, sparsity})
    choices = {
        name: [
            _Choice(level, error, microseconds(name, level), (1 - level) * layer[0].numel())
            for level, error in zip(levels, _errors(*layer, levels, pattern), strict=True)
        ]
        for name, layer in layers.items()
    }
    uniform = {name: each[levels.index(sparsity)] for name, each in choices.items()}
    chosen = {name: each[0] for name, each in choices.items()}

    def exceeds(cost: str) -> bool:
        return bool(sum(getattr(chosen[n], cost) - getattr(uniform[n], cost) for n in chosen) > 0)

    while cost := next(filter(exceeds, ("microseconds", "entries")), None):
        # A step may pass over levels, since a little sparsity is slower than none.
        steps = [
            ((step.error - now.error) / saved, name, step)
            for name, now in chosen.items()
            for step in choices[name]
            if step.sparsity > now.sparsity
            and (saved := getattr(now, cost) - getattr(step, cost)) > 0
        ]
        if not steps:
            break
        _, name, chosen[name] = min(steps)
    if cost or exceeds("error"):
        chosen = uniform
    return {name: choice.sparsity for name, choice in chosen.items()}


def _errors(
    weight: torch.Tensor,
    power: torch.Tensor | None,
    sensitivity: float | None,
    levels: list[float],
    pattern: Pattern,
) -> list[float]:
    """The squared error that each level is expected to add to the model's output."""
    stride = max(1, len(weight) // _SAMPLED_ROWS)
    sample = torch.cat(weight.split(pattern.vector)[::stride])
    scores = scores_of(sample, power)
    if sensitivity is None:
        scale = 1 / max(float(scores.sum()), 1e-30)
    else:
        scale = sensitivity * len(weight) / len(sample)
    return [scale * float((scores * ~pattern.mask(scores, level)).sum()) for level in levels]
