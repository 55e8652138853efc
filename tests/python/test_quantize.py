import numpy as np
import pytest
import torch

import reference
import sievelet as sv
from support import host, misaligned, on, random_quantized

AXES = [None, 0, 1, -1, (0, 1), (0, 2)]


def test_quotients_round_as_a_true_division_does(device, rng):
    halves = np.arange(-129, 129, dtype=np.float32) + 0.5
    awkward = np.float32([1 - 2**-24, 1 + 2**-23, 1 / 3, 0.1, 1e-25, 1e25])
    for scale in [*awkward, *np.exp(rng.uniform(-12, 6, 60)).astype(np.float32)]:
        near_ties = (
            (halves * scale).view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)
        ).view(np.float32)
        q = sv.quantize(on(device, near_ties), float(scale))
        assert np.array_equal(host(q.values), reference.quantize(near_ties, scale, 0, "int8"))


@pytest.mark.sanitize
@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize(
    ("dtype", "symmetric"), [("int8", True), ("uint8", True), ("uint8", False), ("int8", False)]
)
def test_dynamic_grids(device, rng, axis, dtype, symmetric):
    x = on(device, rng.normal(0.5, 2, (3, 37, 200)), "float16")
    kept = [] if axis is None else [one % 3 for one in np.atleast_1d(axis)]
    reduced = tuple(one for one in range(3) if one not in kept)
    low = host(x).min(reduced, keepdims=True, initial=0).astype(np.float32)
    high = host(x).max(reduced, keepdims=True, initial=0).astype(np.float32)
    scale = np.maximum(-low, high) / 127 if symmetric else (high - low) / 255
    zero_point = np.iinfo(dtype).min + (128 if symmetric else np.rint(-low / scale))
    for view in (x, misaligned(x)):
        q = sv.quantize(view, axis=axis, dtype=dtype, symmetric=symmetric)
        assert np.array_equal(host(q.scale), scale.squeeze(reduced))
        assert np.array_equal(host(q.zero_point).ravel(), np.ravel(zero_point))
        assert np.array_equal(host(q.values), reference.quantize(host(x), scale, zero_point, dtype))


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dequantize(device, rng, axis, dtype):
    q = random_quantized(rng, device, (3, 5, 19), "uint8", axis, zero_points=True)
    expected = on(device, reference.real(q), "float32").to(getattr(torch, dtype))
    assert torch.equal(sv.dequantize(q, dtype), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_is_read_and_rounded_exactly(device, dtype):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(getattr(torch, dtype))
    w = sv.pack(torch.zeros(1, 1, device=device))
    x = torch.zeros(1, device=device)
    widened = sv.linear(x, w, None, sv.Epilogue().add(every))
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)
    midway = widened[:-1] + (widened[1:] - widened[:-1]) / 2
    near = (midway.view(torch.int32)[:, None] + torch.arange(-1, 2, device=device).int()).view(
        torch.float32
    )
    rounded = sv.linear(x, w, None, sv.Epilogue().add(near), out_dtype=dtype)
    torch.testing.assert_close(rounded, near.to(every.dtype), rtol=0, atol=0, equal_nan=True)


def test_zeros_empties_and_scalars(device):
    zeros = sv.quantize(torch.zeros(2, 3, device=device), axis=0, dtype="uint8", symmetric=False)
    assert zeros.scale.tolist() == [1, 1]
    assert not zeros.values.any()
    assert sv.quantize(torch.zeros(0, 3, device=device), axis=0).scale.shape == (0,)
    assert sv.quantize(torch.zeros(2, 0, device=device), axis=0).scale.tolist() == [1, 1]
    assert sv.dequantize(sv.quantize(torch.tensor(-2.5, device=device), 0.5)).item() == -2.5


def test_the_widest_and_narrowest_ranges(device):
    x = on(device, [[-3e38, 3e38], [1e-44, 0]], "float32")
    q = sv.quantize(x, axis=0, dtype="uint8", symmetric=False)
    assert q.scale.isfinite().all()
    assert (q.scale > 0).all()
    assert q.values[0, 1] - q.values[0, 0] >= 254
