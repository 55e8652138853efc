"""Pruning one matrix in one shot, so that its outputs change as little as they can."""

import torch

from .pattern import Pattern, scores_of
from .two_four import sweep

METHODS = ("magnitude", "activation", "second-order")

#: Added to the covariance's diagonal, as a share of its mean, so that weights hardly move in
#: directions that the calibration did not reach.
_DAMPING = 0.01
#: Further steps fit the calibration more closely, and other inputs no better.
_STEPS = 10


@torch.no_grad()
def prune_weight(
    weight: torch.Tensor,
    sparsity: float,
    pattern: Pattern,
    *,
    method: str,
    hessian: torch.Tensor | None = None,
    mean: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The `[N, K]` weight with zeros, in float32, and what to add to the bias, if anything.

    `hessian` is the mean of x·xᵀ over the layer's inputs; for "activation" its diagonal will do,
    and without it magnitudes decide. `mean` is the mean of x, for a layer whose bias can take the
    constant part of the error.
    """
    weight = weight.float()
    if method == "magnitude" or hessian is None:
        return weight * pattern.mask(scores_of(weight, None), sparsity), None

    power = hessian if hessian.ndim == 1 else hessian.diagonal()
    variance = power if mean is None else (power - mean.square()).clamp(min=0)
    # The second term outweighs the rounding of the subtraction above, where inputs hardly vary.
    damping = _DAMPING * variance.mean() + 1e-5 * power + torch.finfo(torch.float32).eps ** 2
    sweeps = pattern.two_four and method == "second-order"
    if not sweeps:
        mask = pattern.mask(scores_of(weight, variance + damping), sparsity)
        pruned = weight * mask
    if method == "second-order":
        covariance = hessian.clone() if mean is None else hessian.addr(mean, mean, alpha=-1)
        covariance.diagonal().copy_(variance + damping)
        if sweeps:
            pruned, mask = sweep(weight, covariance)
        _refit(pruned, weight, mask, covariance)
    return pruned, None if mean is None else (weight - pruned) @ mean


def _refit(
    fitted: torch.Tensor, weight: torch.Tensor, mask: torch.Tensor, covariance: torch.Tensor
) -> None:
    """Moves `fitted` to the values v under `mask` that minimise each row's (w - v)·C·(w - v)ᵀ.

    SparseGPT approximates this by letting only later columns make up for a removed one. Conjugate
    gradients let all survivors do so, at one product a step whatever the height of the strips.
    """

    def dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a * b).sum(1, keepdim=True)

    def ratio(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Zero for a row that has nothing left to gain."""
        return torch.where(b > torch.finfo(b.dtype).tiny, a / b, 0)

    preconditioner = covariance.diagonal().reciprocal()
    residual = ((weight - fitted) @ covariance).mul_(mask)
    direction = residual * preconditioner
    remaining = dot(residual, direction)
    for _ in range(_STEPS):
        curvature = (direction @ covariance).mul_(mask)
        length = ratio(remaining, dot(direction, curvature))
        fitted.addcmul_(direction, length)
        residual.addcmul_(curvature, length, value=-1)
        descent = residual * preconditioner
        before, remaining = remaining, dot(residual, descent)
        direction = descent.addcmul_(direction, ratio(remaining, before))
