"""How far a converted model's output is from the float model's, on calibration inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ._calibration import Driver, evaluating, real_tokens, run

_BATCHES = 2
#: Of each output, evenly spaced rows with about this many values are kept.
_VALUES = 1 << 22


class _Output(NamedTuple):
    rows: Tensor
    is_logits: bool


def _main_output(output: Any, mask: Any = None) -> _Output | None:
    """Rows of the logits, or else of the first float array that is more than a loss."""
    if isinstance(output, tuple) and hasattr(output, "boxes") and hasattr(output, "scores"):
        # A detector's boxes swap places at the least change, so its ranked scores stand for it.
        # Padding repeats the last of them, since a score that crosses the threshold changes little.
        scores = output.scores.where(output.scores != 0, torch.inf)
        output = scores.cummin(-1).values.nan_to_num(posinf=0)
    named = output.get("logits") if isinstance(output, Mapping) else None
    leaves = [named] if isinstance(named, Tensor) else tree_leaves(output)
    arrays = (
        torch.tensor(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" else leaf
        for leaf in leaves
    )
    for x in arrays:
        if isinstance(x, Tensor) and x.is_floating_point() and x.dim() and x.numel():
            rows = real_tokens(x, mask)
            rows = rows[:: 1 + rows.numel() // _VALUES].to("cpu", torch.float32, copy=True)
            if is_logits := x is named and rows.shape[1] > 1:
                # A shift common to all logits changes no probability, and can dwarf the rest.
                rows -= rows.where(rows.isfinite(), torch.nan).nanmean(1, keepdim=True)
            return _Output(rows, is_logits)
    return None


def _output_of(model: nn.Module, batch: Any) -> _Output | None:
    if not isinstance(batch, Driver):
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        return _main_output(run(model, batch), mask)
    # `generate` returns tokens, and only its first step is sure to see the same inputs again.
    first: list[_Output | None] = []

    def keep(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not first:
            first.append(_main_output(output, kwargs.get("attention_mask")))

    with model.register_forward_hook(keep, with_kwargs=True):
        returned = _main_output(run(model, batch))
    return next(iter(first), None) if returned is None else returned


def sample_outputs(model: nn.Module, batches: Sequence[Any]) -> list[_Output | None]:
    """A model that draws noise draws the same at each call. The random state is left as it was."""
    gpus = {p.device.index for p in (*model.parameters(), *model.buffers()) if p.is_cuda}
    with torch.random.fork_rng(sorted(gpus)), torch.no_grad(), evaluating(model):
        torch.default_generator.manual_seed(0)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(0)
        return [_output_of(model, batch) for batch in batches[:_BATCHES]]


def output_errors(
    expected: Sequence[_Output | None], found: Sequence[_Output | None]
) -> tuple[float | None, float | None]:
    """The norm of the change over the norm of the output, and for logits the mean Kullback-Leibler
    divergence. Both are None if the outputs cannot be compared."""
    change = size = 0.0
    divergences = []
    for old, new in zip(expected, found, strict=True):
        if old is None or new is None or old.rows.shape != new.rows.shape:
            return None, None
        before, after = old.rows, new.rows
        finite = before.isfinite()  # masked logits are infinite
        change += float((after[finite] - before[finite]).double().square().sum())
        size += float(before[finite].double().square().sum())
        if old.is_logits:
            exact, rounded = before.log_softmax(1), after.log_softmax(1)
            divergences.append((exact.exp() * (exact - rounded)).where(finite, 0).sum(1))
    divergence = max(float(torch.cat(divergences).mean()), 0.0) if divergences else None
    return float((change / size) ** 0.5) if size else None, divergence
