"""Which of `sv.prune`'s patterns a layer gets."""

from typing import Any, NamedTuple

import torch

from ..._weights import Vector, is_two_four, prune, pruned

#: The lowest strips that keep tensor cores busy, and the tallest that int8 kernels use.
_ALIGNED_VECTOR = 32
#: From here up, 16-bit weights go to a kernel that gathers any columns at the same speed.
_FREE_VECTOR = 64


class Pattern(NamedTuple):
    #: The rows that share their columns.
    vector: int
    aligned: bool = True
    two_four: bool = False

    def mask(self, scores: torch.Tensor, sparsity: float) -> torch.Tensor:
        """Which of the `[N, K]` entries to keep: as near to `sparsity` as the shape allows."""
        if self.two_four:
            return _towards_two_four(scores, sparsity)
        mask: torch.Tensor = pruned(scores, sparsity, self.vector, scores, self.aligned)[0]
        return mask


def _towards_two_four(scores: torch.Tensor, sparsity: float) -> torch.Tensor:
    """Below a sparsity of 0.5, the best of the entries that 2:4 removes are spared."""
    mask: torch.Tensor = prune(scores, pattern="2:4", scores=scores)
    if sparsity < 0.5:
        doomed = scores[~mask]
        spared = torch.zeros_like(doomed, dtype=torch.bool)
        spared[doomed.topk(round(len(doomed) * (1 - 2 * sparsity)), sorted=False).indices] = True
        mask = mask.masked_scatter(~mask, spared)
    return mask


def pattern_for(vector: Vector, dtype: str, pattern: Any = None) -> Pattern:
    """2:4, or the loosest pattern of this height that weights of `dtype` run at full speed."""
    prune(torch.empty(0, 0), 0.0, vector=vector)  # checks the height
    if is_two_four(pattern):
        if vector != "auto":
            raise ValueError(f"vector is {vector}; expected none with the pattern 2:4")
        return Pattern(1, two_four=True)
    # Free strips of 64 are as accurate as aligned ones of 32, and faster (docs/accuracy.md).
    best = _ALIGNED_VECTOR if dtype == "int8" else _FREE_VECTOR
    height = best if vector == "auto" else int(vector)
    return Pattern(height, aligned=dtype == "int8" or height < _FREE_VECTOR)


def scores_of(weight: torch.Tensor, power: torch.Tensor | None) -> torch.Tensor:
    """The squared error that removing each entry adds, if its input's mean square is `power`."""
    squares = weight.detach().float().square()
    return squares if power is None else squares * power
