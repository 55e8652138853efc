"""The 2:4 pattern: finding it, choosing it from a layer's inputs, and ordering columns for it."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .pattern import scores_of

#: A weight that keeps less is not taken for 2:4 unasked, since CSR may suit it better.
_LEAST_KEPT = 0.25
#: The sweep changes the columns beyond a block once, with one product.
_BLOCK = 128
_PAIRS = tuple(combinations(range(4), 2))
#: Times that the groups are paired at random to trade columns.
_PAIRINGS = 32


def is_two_four(matrix: Tensor) -> bool:
    kept = pad(matrix != 0, (0, -matrix.shape[1] % 4))
    return bool((kept.unflatten(1, (-1, 4)).sum(2, dtype=torch.uint8) <= 2).all())


def looks_two_four(matrix: Tensor) -> bool:
    """Whether it fits the pattern and keeps so much that it was presumably pruned to it."""
    # The first row rules out a dense weight, at no cost.
    if not (matrix.numel() and is_two_four(matrix[:1]) and is_two_four(matrix)):
        return False
    return int((matrix != 0).sum(1, dtype=torch.int32).sum()) >= _LEAST_KEPT * matrix.numel()


def _inverse_factor(covariance: Tensor) -> Tensor:
    """The upper triangular U with Uᵀ·U = C⁻¹. Its corner from any column on is the same for the
    covariance of those columns alone."""
    reversed_ = covariance.flip(0, 1)
    lower, failed = torch.linalg.cholesky_ex(reversed_)
    extra = 0.01
    while failed:  # rounding has outweighed the damping
        reversed_.diagonal().mul_(1 + extra)
        lower, failed = torch.linalg.cholesky_ex(reversed_)
        extra *= 10
    del reversed_
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse.flip(0, 1)


def _removals(factor: Tensor) -> Tensor:
    """`[K / 4, 4, 6, 4]`: for each group and each pair that it may lose, the matrix that takes its
    weights w to e. The least error that the loss can add is |e|², and the row changes by -e·U."""
    corners = factor.unflatten(0, (-1, 4)).unflatten(2, (-1, 4)).diagonal(dim1=0, dim2=2)
    corners = corners.movedim(-1, 0).to("cpu", torch.float64)
    removals: Tensor = corners.new_zeros(len(corners), 4, len(_PAIRS), 4)
    for index, pair in enumerate(_PAIRS):
        removals[:, :, index][:, pair] = torch.linalg.pinv(corners[:, :, pair])
    return removals.to(factor)


def sweep(weight: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in the 2:4 pattern, and its mask.

    As in SparseGPT, the groups of four are taken in order, and later columns make up for what each
    loses. All six pairs of a group are priced exactly, where SparseGPT ranks single entries.
    """
    rows, depth = weight.shape
    padding = -depth % 4
    factor = pad(_inverse_factor(covariance), (0, padding, 0, padding))
    factor.diagonal()[depth:] = factor.diagonal()[:depth].mean()
    removals = _removals(factor).flatten(2)
    columns = pad(weight, (0, padding)).T.clone(memory_format=torch.contiguous_format)
    choices = []
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        errors = []
        for first in range(start, stop, 4):
            options = (columns[first : first + 4].T @ removals[first // 4]).view(rows, -1, 4)
            choice = options.square().sum(2).argmin(1)
            error = options.take_along_dim(choice[:, None, None], 1)[:, 0].T
            columns[first:stop].addmm_(factor[first : first + 4, first:stop].T, error, alpha=-1)
            choices.append(choice.byte())
            errors.append(error)
        columns[stop:].addmm_(factor[start:stop, stop:].T, torch.cat(errors), alpha=-1)
    kept = [[column not in pair for column in range(4)] for pair in _PAIRS]
    mask = torch.tensor(kept, device=weight.device)[torch.stack(choices, 1).int()]
    mask = mask.flatten(1)[:, :depth]
    return torch.where(mask, columns[:depth].T, 0).contiguous(), mask


def _kept(groups: Tensor) -> float:
    """`groups` is `[4, K / 4, N]`."""
    low, high = _two_best(groups[1:])
    return float((high + torch.maximum(low, groups[0])).sum(dtype=torch.float64))


def _two_best(three: Tensor) -> tuple[Tensor, Tensor]:
    """The second best, and the best."""
    low, high = torch.minimum(three[0], three[1]), torch.maximum(three[0], three[1])
    return three[2].clamp(low, high), torch.maximum(high, three[2])


@torch.no_grad()
def order_columns(weights: Sequence[Tensor], powers: Sequence[Tensor | None]) -> Tensor:
    """One order for the columns of all `weights`, with which 2:4 keeps no less of their scores.

    Column i is to be the present column `order[i]`. `powers` are the mean squares of the inputs.
    """
    scores = [scores_of(weight, power) for weight, power in zip(weights, powers, strict=True)]
    columns = torch.cat([each.T / each.sum().clamp(min=1e-30) for each in scores], dim=1)
    present = torch.arange(len(columns), device=columns.device)
    groups = len(columns) // 4
    if groups < 2:
        return present
    whole, rest = present[: 4 * groups], present[4 * groups :]
    # Each group is dealt one column from each quarter of the ranking, the best with the worst.
    order = columns[whole].sum(1).argsort(stable=True).view(4, groups)
    order[1::2] = order[1::2].flip(1)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_PAIRINGS):
        order = order.roll(1, 0)
        places = torch.randperm(groups, generator=generator, device="cpu")[: groups // 2 * 2]
        places = places.view(2, -1).to(order.device)
        bar = _two_best(columns[order[1:, places]])[0]
        own = order[0, places]
        now, traded = (torch.maximum(bar, columns[c]).sum((0, 2)) for c in (own, own.flip(0)))
        order[0, places] = torch.where(traded > now, own.flip(0), own)
    if _kept(columns[order]) <= _kept(columns[whole.view(groups, 4).T]):
        return present
    return torch.cat([order.T.flatten(), rest])
