"""Sparse products whose tokens fill no whole vectors, and tall int8 strips."""

import numpy as np
import pytest
import torch

import reference
import sievelet as sv
from support import Guarded, assert_rounded, every_plan, host, on, random_quantized, strip_mask

sanitize = pytest.mark.sanitize


def shifted(tensor, before, gap=0):
    """The same values `before` elements into an allocation that ends with them, in wider rows."""
    *rows, columns = tensor.shape
    strides = torch.empty(*rows, columns + gap, device="meta").stride()
    memory = tensor.new_empty(before + np.prod(rows) * (columns + gap) - gap)
    return memory.as_strided(tensor.shape, strides, before).copy_(tensor)


@pytest.mark.parametrize(
    ("vector", "dtype"), [(16, "bfloat16"), (32, "int8"), (64, "int8"), (128, "float16")]
)
@pytest.mark.parametrize(
    ("tokens", "before", "gap"),
    [(7, 0, 0), pytest.param(323, 0, 0, marks=sanitize), (268, 3, 4), (97, 0, 31), (272, 16, 0)],
)
def test_rows_that_start_anywhere(device, rng, vector, dtype, tokens, before, gap):
    """Sums of small integers are exact in any order."""
    features, depth = 277, 264
    mask = strip_mask(rng, (features, depth), vector, 0.3)
    weight, x = rng.integers(-9, 10, mask.shape) * mask, rng.integers(-9, 10, (2, depth, tokens))
    bias = rng.integers(-9, 10, features)
    sums = weight @ x + bias[:, None]
    residual = rng.integers(-99, 100, sums.shape)
    weight, x = on(device, weight, dtype), shifted(on(device, x, dtype), before, gap)
    if dtype == "int8":
        weight, x = sv.Quantized(weight), sv.Quantized(x)
    w, bias = sv.pack(weight, vector=vector), on(device, bias, "float32")
    added = sv.Epilogue().relu().add(shifted(on(device, residual, "float16"), before, gap))
    total = np.maximum(sums, 0) + residual
    for epilogue, result_type, expected in (
        (None, "float16", sums.astype(np.float16)),
        (added, "float16", total.astype(np.float16)),
        (added.quantize(6, -3), "int8", reference.quantize(total, 6, -3, "int8")),
    ):
        for plan in every_plan(sv.spmm, w, x, bias, epilogue):
            y = Guarded(device, (2, features, tokens + gap), result_type)
            sv.spmm(w, x, bias, epilogue, out=y.out[..., :tokens])
            assert np.array_equal(y.result()[..., :tokens], expected), plan
            assert (y.out[..., tokens:].contiguous().view(torch.uint8) == 0xFF).all(), plan


@pytest.mark.parametrize("vector", [64, 128])
@pytest.mark.parametrize(
    ("features", "depth", "tokens"),
    [(8, 40, 16), pytest.param(336, 1400, 272, marks=sanitize), (416, 130, 608), (512, 2048, 80)],
)
@pytest.mark.parametrize("transpose_out", [False, True])
def test_tall_int8_strips(device, rng, vector, features, depth, tokens, transpose_out):
    """A last strip may lack some of its bands, and be the longest."""
    mask = strip_mask(rng, (features, depth), vector, 0.25)
    mask[(features - 1) // vector * vector :] = features % vector != 0
    weight = random_quantized(rng, device, mask.shape, "uint8", 0, zero_points=True)
    weight.values.copy_(torch.where(on(device, mask), weight.values, weight.zero_point[:, None]))
    w = sv.pack(weight, vector=vector)
    assert torch.equal(w.to_dense().values, weight.values)
    x = random_quantized(rng, device, (2, depth, tokens), "uint8", (0, 2), zero_points=True)
    bias = on(device, rng.normal(size=features), "float16")
    sums = reference.centred(weight) @ reference.centred(x)
    values = reference.real(weight) @ reference.real(x) + host(bias)[:, None]
    sums, values = (each.mT if transpose_out else each for each in (sums, values))
    for plan in every_plan(sv.spmm, w, x, transpose_out=transpose_out):
        exact = sv.spmm(w, x, out_dtype="int32", transpose_out=transpose_out)
        assert np.array_equal(host(exact), sums), plan
        for epilogue, expected in (
            (None, values),
            (sv.Epilogue().silu(), reference.ACTIVATIONS["silu"](values)),
        ):
            y = Guarded(device, values.shape, "float16")
            sv.spmm(w, x, bias, epilogue, out=y.out, transpose_out=transpose_out)
            assert_rounded(y.result(), expected, "float16", 1e-6 * (abs(values) + 4), plan)
