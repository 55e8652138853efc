"""Putting rows that want the same columns into the same strip."""

from collections.abc import Sequence

import torch

from .pattern import Pattern, scores_of

_POWER_STEPS = 6
#: Times that the strips choose their columns anew, and pairings of the rows between those.
_ROUNDS = 3
_PAIRINGS = 100


@torch.no_grad()
def order_rows(
    weights: Sequence[torch.Tensor],
    powers: Sequence[torch.Tensor | None],
    sparsity: float,
    pattern: Pattern,
) -> torch.Tensor:
    """One order for the rows of all `weights`, with which pruning keeps no less of their scores.

    Row i is to be the present row `order[i]`. `powers` are the mean squares of each one's inputs.
    """
    scores = [scores_of(weight, power) for weight, power in zip(weights, powers, strict=True)]
    scores = [each / each.sum().clamp(min=1e-30) for each in scores]
    joined = torch.cat(scores, dim=1)
    best = torch.arange(len(joined), device=joined.device)
    if not (1 < pattern.vector < len(joined) and 0 < sparsity < 1):
        return best

    def worth(order: torch.Tensor) -> tuple[torch.Tensor, float]:
        """What each row would keep in each strip, and what all of them keep where they are."""
        masks = [pattern.mask(each[order], sparsity)[:: pattern.vector] for each in scores]
        table = joined @ torch.cat(masks, dim=1).float().T
        return table, float(table[order, torch.arange(len(order)) // pattern.vector].sum())

    generator = torch.Generator().manual_seed(0)
    most = worth(best)[1]
    order = _bisect(_profiles(joined), best, pattern.vector)
    for _ in range(_ROUNDS + 1):
        table, kept = worth(order)
        if kept > most:
            best, most = order, kept
        order = _swap(table.cpu(), order.cpu(), pattern.vector, generator).to(best.device)
    return _scatter_strips(best, pattern.vector, generator)


def _profiles(scores: torch.Tensor) -> torch.Tensor:
    """What each row cares for, whatever its size, with columns that all rows want toned down."""
    shares = scores / scores.sum(1, keepdim=True).clamp(min=1e-30)
    return shares / shares.mean(0).sqrt().clamp(min=1e-15)


def _bisect(profiles: torch.Tensor, rows: torch.Tensor, vector: int) -> torch.Tensor:
    """Halves `rows` along the direction in which they differ most, down to single strips."""
    if len(rows) <= vector:
        return rows
    points = profiles[rows]
    points -= points.mean(0)
    direction = points[points.norm(dim=1).argmax()]
    for _ in range(_POWER_STEPS):
        direction = torch.nn.functional.normalize(points @ direction @ points, dim=0)
    rows = rows[(points @ direction).argsort(stable=True)]
    half = max(1, len(rows) // vector // 2) * vector
    return torch.cat([_bisect(profiles, part, vector) for part in (rows[:half], rows[half:])])


def _swap(
    table: torch.Tensor, order: torch.Tensor, vector: int, generator: torch.Generator
) -> torch.Tensor:
    """Pairs the rows at random, and lets each pair trade strips if it then keeps more."""
    order = order.clone()
    pairs = len(order) // 2
    for _ in range(_PAIRINGS):
        places = torch.randperm(len(order), generator=generator)[: 2 * pairs].view(2, pairs)
        rows, strips = order[places], places // vector
        gains = table[rows.flip(0), strips].sum(0) > table[rows, strips].sum(0)
        order[places] = torch.where(gains, rows.flip(0), rows)
    return order


def _scatter_strips(order: torch.Tensor, vector: int, generator: torch.Generator) -> torch.Tensor:
    """These rows are the next layer's columns, of which it keeps equally many in each tile. Strips
    that are alike matter alike, so side by side they would compete for one tile's places."""
    whole = len(order) // vector
    strips = order[: whole * vector].view(whole, vector)
    shuffled = strips[torch.randperm(whole, generator=generator)]
    return torch.cat([shuffled.flatten(), order[whole * vector :]])
