"""The library's quantizing as arithmetic that Inductor can put in its own kernels, bit for bit.

Inductor's division is approximate on a GPU, and its rounding and conversions run on slow units.
This follows src/core/arithmetic.hpp and src/core/grid.hpp, which need neither.
"""

import numpy as np
import torch
from torch import Tensor
from torch._inductor.inductor_prims import fma

#: Adding this to a small float rounds it to an integer, ties to even, held in the low bits.
_ROUNDER = 1.5 * 2**23
#: Beyond this and its reciprocal, a scale's quotients could underflow or overflow.
_SAFE_SCALE = 2.0**60


def _rounded_quotient(x: Tensor, scale: Tensor, reciprocal: Tensor) -> Tensor:
    """`round_half_even(x / scale)` in the low byte of an int32."""
    estimate = x * reciprocal
    quotient: Tensor = fma(fma(estimate, -scale, x), reciprocal, estimate)
    return (quotient + _ROUNDER).view(torch.int32)


def is_safe(scale: float) -> bool:
    return 1 / _SAFE_SCALE < scale < _SAFE_SCALE


def on_grid(x: Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> Tensor:
    """`quantize` with a scale that `is_safe`."""
    x, step, limits = x.float(), np.float32(scale), torch.iinfo(dtype)
    low, high = (float(step * (end - zero_point)) for end in (limits.min, limits.max))
    within = torch.where(x >= low, torch.where(x > high, high, x), torch.where(x < low, low, 0.0))
    grid = (x.new_full((), float(number)) for number in (step, np.float32(1) / step))
    return (_rounded_quotient(within, *grid) + zero_point).to(dtype).contiguous()
