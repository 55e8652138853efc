"""The ranges and the smoothing of convolutions' inputs.

Each choice is judged by the error that it is predicted to give the layer's result, with the
channels taken as independent: from rounding the input, from clipping it, and from rounding the
weight. The statistics are thus a few numbers for each channel.
"""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._progress import progress
from ._calibration import evaluating, first_argument, run
from ._smoothing import STRENGTHS, is_worthwhile, multiplier_for
from ._stored import Grid

#: The values kept at each end of each channel. No more than these are ever clipped.
_TAIL = 32
#: The shares of the whole range that are tried.
_SHARES = [2 ** (-step / 4) for step in range(17)]
#: Clipping counts more than rounding, whose errors later sums average out.
_CLIPPING_WEIGHT = 8.0
#: Widened at a time, so that calibration takes little more memory than the model does.
_MOST_VALUES = 1 << 24
#: The images of the sample on which a layer's error is measured, and its side beyond the kernel's.
_SAMPLE_IMAGES, _SAMPLE_SIDE = 2, 12


def sample_shape(module: Any) -> tuple[int, ...]:
    """Of an input that is large enough to measure a layer's error on."""
    reaches = (d * k for d, k in zip(module.dilation, module.kernel_size, strict=True))
    pads = max(module._reversed_padding_repeated_twice)
    return (_SAMPLE_IMAGES, module.in_channels, *(max(r, pads) + _SAMPLE_SIDE for r in reaches))


class ChannelStatistics:
    """Of one image of a model over all calibration pixels, in float32 on the host."""

    def __init__(self, shape_of_sample: Sequence[int]) -> None:
        self._sample_shape = shape_of_sample
        self.pixels = 0
        zeros = torch.zeros(shape_of_sample[1], dtype=torch.float32, device="cpu")
        #: The means of x and of its square, and the share of its values that are not 0.
        self.mean, self.power, self.nonzero = zeros.clone(), zeros.clone(), zeros.clone()
        #: `[C, _TAIL]`: the highest values, and the negated lowest, falling, and none below 0.
        self.highest = self.lowest = zeros.new_zeros(len(zeros), _TAIL)
        self.sample = zeros[:0]

    def add(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = x if x.dim() == 4 else x[None]
        if not self.pixels:
            self.sample = x[tuple(map(slice, self._sample_shape))].to(torch.float32, copy=True)
        for part in x.split(max(1, _MOST_VALUES // x[0].numel())):
            self._add_pixels(part.transpose(0, 1).flatten(1).float())

    def _add_pixels(self, x: Tensor) -> None:
        self.pixels += x.shape[1]
        share = x.shape[1] / self.pixels
        self.mean.lerp_(x.mean(1).cpu(), share)
        self.power.lerp_(torch.linalg.vector_norm(x, dim=1).square().cpu() / x.shape[1], share)
        self.nonzero.lerp_(torch.linalg.vector_norm(x, 0, dim=1).cpu() / x.shape[1], share)
        self.highest = _highest(self.highest, x)
        if x.min() < 0:
            self.lowest = _highest(self.lowest, -x)

    @property
    def range(self) -> Tensor:
        return torch.maximum(self.highest[:, 0], self.lowest[:, 0])

    def extrapolated(self) -> "ChannelStatistics":
        """With each tail longer by as much as it fell over the values that were kept. Smoothing
        brings every channel near the limit, and other images will reach further in some."""
        longer = copy.copy(self)
        longer.highest, longer.lowest = (
            tail * (2 - tail[:, -1:] / tail[:, :1].clamp(min=1e-30))
            for tail in (self.highest, self.lowest)
        )
        return longer


def _highest(so_far: Tensor, x: Tensor) -> Tensor:
    new = x.topk(min(_TAIL, x.shape[1]), sorted=False).values.cpu()
    return torch.cat([so_far, new], 1).topk(_TAIL).values


def collect(
    model: nn.Module,
    batches: Sequence[Any],
    inputs: Mapping[nn.Module, ChannelStatistics],
    results: Mapping[nn.Module, ChannelStatistics],
    shows_progress: bool,
) -> None:
    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[module].add(first_argument(args, kwargs))

    def after(module: nn.Module, args: Any, result: Tensor) -> None:
        results[module].add(result)

    with contextlib.ExitStack() as stack, torch.no_grad(), evaluating(model):
        for module in inputs:
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        for module in results:
            stack.enter_context(module.register_forward_hook(after))
        for batch in progress(batches, "calibrating convolutions", shows_progress):
            run(model, batch)


class Reader:
    """A convolution with its input's statistics. `weight` has any batch norm folded in."""

    def __init__(self, weight: Tensor, statistics: ChannelStatistics, is_residual: bool) -> None:
        taps = weight.float().flatten(2)
        self.statistics = statistics
        self.taps = taps.shape[2]
        #: `[N, C]`, the largest magnitude among the taps.
        self.peaks = taps.abs().amax(2).cpu()
        #: How much an error in each input channel counts.
        self.gains = taps.square().sum((0, 2)).cpu()
        self.range = self.peaks.amax(0)
        variance = (statistics.power - statistics.mean.square()).clamp(min=0)
        self.signal = max(float(self.gains @ (variance + statistics.power) / 2), 1e-30)
        if is_residual:  # later layers get these int8 values too, and may need any channel
            self.gains = self.gains + self.gains.mean()
            self.range = self.range.clamp(min=float(self.range.mean()))

    def weight_error(self, multiplier: Tensor) -> float:
        steps = (self.peaks / multiplier).amax(1) / 127
        power = self.statistics.power @ multiplier.square()
        return float(steps.square().sum() / 12 * self.taps * power) / self.signal

    def input_error(self, multiplier: Tensor, low: float, high: float) -> float:
        """With 256 levels from `-low` to `high`, after the multiplier."""
        seen = self.statistics
        steps = (low + high) / 255 / multiplier
        errors = torch.minimum(seen.nonzero * steps.square() / 12, seen.power)
        for tail, end in ((seen.highest, high), (seen.lowest, low)):
            excess = (tail - (end / multiplier)[:, None]).clamp(min=0)
            if excess[:, -1].any():
                return math.inf
            errors += _CLIPPING_WEIGHT * excess.square().sum(1) / seen.pixels
        return float(self.gains @ errors) / self.signal


@dataclass
class Scales:
    """How some readers take their inputs."""

    #: The predicted relative error of each reader's result.
    errors: list[float]
    grid: Grid | None = None
    multiplier: Tensor | None = None
    strength: float | None = None

    @property
    def error(self) -> float:
        return math.sqrt(sum(error**2 for error in self.errors) / len(self.errors))


def _grid(low: float, high: float) -> Grid:
    scale = float(np.float32((low + high) / 255))
    return Grid(scale, round(low / scale) - 128) if scale > 1e-30 else Grid(1.0)


def _fitted(readers: Sequence[Reader], multiplier: Tensor | None, static: bool) -> Scales:
    """The best range for all of `readers`."""
    factors = [torch.ones_like(r.gains) if multiplier is None else multiplier for r in readers]
    pairs = list(zip(readers, factors, strict=True))
    low = max(float((r.statistics.lowest[:, 0] * m).max()) for r, m in pairs)
    high = max(float((r.statistics.highest[:, 0] * m).max()) for r, m in pairs)
    widest = max(low, high)
    ends = [(min(low, s * widest), min(high, s * widest)) for s in _SHARES]
    best = None
    for low, high in ends if static else [(widest, widest)]:
        # A little more, so that rounding does not make the highest value count as clipped.
        errors = [r.input_error(m, 1.0001 * low, 1.0001 * high) for r, m in pairs]
        if best is not None and not sum(errors) < sum(best[0]):
            break
        best = errors, low, high
    assert best is not None
    errors = [math.sqrt(e + r.weight_error(m)) for e, (r, m) in zip(best[0], pairs, strict=True)]
    return Scales(errors, _grid(*best[1:]) if static else None, multiplier)


def plain_scales(readers: Sequence[Reader], static: bool) -> Scales:
    """One range for readers of any inputs."""
    return _fitted(readers, None, static)


def symmetric_scale(statistics: ChannelStatistics) -> float:
    """For an image whose channels all count alike."""
    reader = Reader(torch.ones_like(statistics.mean).view(1, -1, 1), statistics, False)
    grid: Any = plain_scales([reader], True).grid
    levels = max(127 - grid.zero_point, grid.zero_point + 128)
    return float(np.float32(grid.scale * levels / 127))


def best_scales(readers: Sequence[Reader], strength: float | None, static: bool) -> Scales:
    """For readers of one input. Without a `strength`, it is smoothed only if that pays."""
    weight_range = torch.stack([reader.range for reader in readers]).amax(0)
    trials, wary = [], [copy.copy(reader) for reader in readers]
    for reader in wary if static else ():
        reader.statistics = reader.statistics.extrapolated()
    for each in STRENGTHS if strength is None else [strength]:
        multiplier = multiplier_for(wary[0].statistics.range, weight_range, each)
        trials.append(_fitted(wary, multiplier, static))
        trials[-1].strength = each
    best = min(trials, key=lambda trial: trial.error)
    if strength is not None:
        return best
    plain = plain_scales(readers, static)
    return best if is_worthwhile(plain.error, best.error) else plain
