"""Moving the range of outlier channels from activations into weights, as SmoothQuant does."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from .._quantize import dequantize, quantize
from ._calibration import Statistics, evaluating
from ._dataflow import Source
from ._stored import Grid

STRENGTHS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
#: Each strength is tried on about this many rows of each weight.
_TRIAL_ROWS = 256
#: A multiplier that no norm absorbs takes time at every call, so it must cut the error to this
#: share, and the error must be worth cutting.
_WORTHWHILE_SHARE = 0.7
_NEGLIGIBLE_ERROR = 0.01
_FEW_TOKENS = 256
#: Keeps multipliers, and the norms' weights after them, well within float16.
_MOST_FACTOR = 256.0


class Smoothing(NamedTuple):
    strength: float
    #: `[K]`, for the input. The weights' columns are divided by it.
    multiplier: Tensor
    #: New values for the parameters of the norm, if it can apply the multiplier.
    norm_parameters: dict[str, Tensor] | None


def static_grid(statistics: Statistics, multiplier: Tensor | float = 1.0) -> Grid:
    """The finest grid that holds every calibration token."""
    ends = torch.cat([statistics.low * multiplier, statistics.high * multiplier])
    fitted = quantize(ends, symmetric=False)
    return Grid(float(fitted.scale), int(fitted.zero_point))


def multiplier_for(input_range: Tensor, weight_range: Tensor, strength: float) -> Tensor:
    # A channel that calibration saw idle may not stay so, and is not amplified without bound.
    input_range = input_range.clamp(min=max(float(input_range.mean()) / 8, 1e-20))
    weight_range = weight_range.clamp(min=max(float(weight_range.mean()) / 8, 1e-20))
    logarithm = (1 - strength) * weight_range.log() - strength * input_range.log()
    multiplier = (logarithm - logarithm.median()).exp().clamp(1 / _MOST_FACTOR, _MOST_FACTOR)
    # Values that every float type holds, so that `model.half()` and the like leave them exact.
    return multiplier.bfloat16().float()


def is_worthwhile(plain_error: float, smoothed_error: float) -> bool:
    """Of a multiplier that takes time at every call."""
    return smoothed_error <= _WORTHWHILE_SHARE * plain_error and plain_error >= _NEGLIGIBLE_ERROR


def _error(
    weights: Sequence[Tensor],
    statistics: Statistics,
    multiplier: Tensor | float,
    static: bool,
    rotation: int | None,
) -> float:
    """The relative error that quantizing both sides gives, as a root mean square over layers."""
    x = statistics.sample * multiplier
    if static:
        grid = static_grid(statistics, multiplier)
        rounded = dequantize(quantize(x, grid.scale, grid.zero_point))
    else:
        rounded = dequantize(quantize(x, axis=0, rotation=rotation))
    total = 0.0
    for weight in weights:
        rows = weight[:: max(1, len(weight) // _TRIAL_ROWS)].float() / multiplier
        exact = x @ rows.T
        error = rounded @ dequantize(quantize(rows, axis=0, rotation=rotation)).T - exact
        total += float(error.square().sum() / exact.square().sum().clamp(min=1e-30))
    return float((total / len(weights)) ** 0.5)


def _is_overfitted(weights: Sequence[Tensor], statistics: Statistics, strength: float) -> bool:
    """Whether a static smoothing from half of a few tokens does harm on the other half. A
    classifier gets one token from each image, and so its channels' ranges are barely known."""
    if not 2 <= statistics.tokens < _FEW_TOKENS:
        return False
    half, seen = copy.copy(statistics), statistics.sample[::2]
    half.low, half.high = seen.amin(0).clamp(max=0), seen.amax(0).clamp(min=0)
    half.sample = statistics.sample[1::2]
    multiplier = multiplier_for(*_ranges(weights, half), strength)
    return _error(weights, half, multiplier, True, None) > _error(weights, half, 1.0, True, None)


def _ranges(weights: Sequence[Tensor], statistics: Statistics) -> tuple[Tensor, Tensor]:
    """Of each channel, in the input and in the weights."""
    weight_range = torch.stack([weight.abs().amax(0).float() for weight in weights]).amax(0)
    return torch.maximum(statistics.high, -statistics.low), weight_range


def _absorbed(source: Source, multiplier: Tensor) -> dict[str, Tensor] | None:
    """Parameters with which the source's norm gives its output times `multiplier`.

    Norms come in many classes, so each way is tried and not assumed: the weight as it is, or as an
    offset from one.
    """
    norm: Any = source.norm
    if norm is None or source.norm_input is None or norm.weight.shape != multiplier.shape:
        return None
    if norm.weight.device != multiplier.device or source.layers[0].is_convolution:
        return None
    # No two factors are alike, and none is near 1, so a norm that ignores them cannot pass.
    probe = torch.linspace(2, 4, len(multiplier), device=multiplier.device)
    x = source.norm_input

    def scaled(factor: Tensor, offset: int) -> dict[str, Tensor]:
        values = {"weight": (norm.weight.float() + offset) * factor - offset}
        if norm._parameters.get("bias") is not None:
            values["bias"] = norm.bias.float() * factor
        return {name: value.to(getattr(norm, name).dtype) for name, value in values.items()}

    with evaluating(norm):  # in training, a batch norm would learn from these calls
        try:
            expected = norm(x).float() * probe
        except (RuntimeError, ValueError):  # its channels lie along an axis that x has cut short
            return None
        for offset in (0, 1):
            found = functional_call(norm, scaled(probe, offset), (x,)).float()
            if (found - expected).norm() < 0.02 * expected.norm():
                # An offset in 16 bits is too coarse for the small factors of outliers.
                is_coarse = offset == 1 and norm.weight.dtype != torch.float32
                return None if is_coarse else scaled(multiplier, offset)
    return None


def choose_smoothing(
    source: Source,
    weights: Sequence[Tensor],
    statistics: Statistics,
    strength: float | None,
    static: bool,
    rotation: int | None,
) -> Smoothing | None:
    """Smoothing of the given strength, or without one the best, if any is worth its cost."""
    input_range, weight_range = _ranges(weights, statistics)
    if strength is not None:
        multiplier = multiplier_for(input_range, weight_range, strength)
        return Smoothing(strength, multiplier, _absorbed(source, multiplier))

    plain = _error(weights, statistics, 1.0, static, rotation)
    multipliers = {one: multiplier_for(input_range, weight_range, one) for one in STRENGTHS}
    error, best = min(
        (_error(weights, statistics, m, static, rotation), s) for s, m in multipliers.items()
    )
    if not error < plain or (static and _is_overfitted(weights, statistics, best)):
        return None
    parameters = _absorbed(source, multipliers[best])
    if parameters is None and not is_worthwhile(plain, error):
        return None
    return Smoothing(best, multipliers[best], parameters)
