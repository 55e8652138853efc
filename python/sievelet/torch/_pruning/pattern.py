"""Which of `sv.prune`'s patterns a layer gets."""

from typing import NamedTuple

import torch

from ..._weights import Vector, prune, pruned

#: The lowest strips that keep tensor cores busy, and the tallest that int8 kernels use.
_ALIGNED_VECTOR = 32
#: From here up, 16-bit weights go to a kernel that gathers any columns at the same speed.
_FREE_VECTOR = 64


class Pattern(NamedTuple):
    vector: int
    aligned: bool = True

    def mask(self, scores: torch.Tensor, sparsity: float) -> torch.Tensor:
        """Which of the `[N, K]` entries to keep: as near to `sparsity` as the shape allows."""
        mask: torch.Tensor = pruned(scores, sparsity, self.vector, scores, self.aligned)[0]
        return mask


def pattern_for(vector: Vector, dtype: str) -> Pattern:
    """The loosest pattern of this height that weights of `dtype` run at full speed."""
    prune(torch.empty(0, 0), 0.0, vector=vector)  # checks the height
    # Free strips of 64 are as accurate as aligned ones of 32, and faster (docs/accuracy.md).
    best = _ALIGNED_VECTOR if dtype == "int8" else _FREE_VECTOR
    height = best if vector == "auto" else int(vector)
    return Pattern(height, aligned=dtype == "int8" or height < _FREE_VECTOR)


def scores_of(weight: torch.Tensor, power: torch.Tensor | None) -> torch.Tensor:
    """The squared error that removing each entry adds, if its input's mean square is `power`."""
    squares = weight.detach().float().square()
    return squares if power is None else squares * power
