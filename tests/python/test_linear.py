"""The dense int8 layer."""

import numpy as np
import pytest
import torch

import reference
import sievelet as sv
from support import Guarded, assert_rounded, every_plan, host, misaligned, on, random_quantized

sanitize = pytest.mark.sanitize

# Tiles are 8, 32, 64 or 128 tokens, 32, 64 or 128 features, and 128 deep.
SHAPES = [
    (0, 5, 7),
    (5, 0, 7),
    (5, 7, 0),
    pytest.param(1, 1, 1, marks=sanitize),
    (7, 31, 127),
    (8, 32, 128),
    (9, 33, 129),
    (31, 63, 16),
    pytest.param(33, 65, 1031, marks=sanitize),
    (63, 127, 257),
    (64, 128, 1024),
    (65, 129, 383),
    (127, 264, 640),
    pytest.param(129, 136, 1152, marks=sanitize),
    (257, 257, 2053),
    (2200, 2312, 896),
]


@pytest.mark.parametrize(("tokens", "features", "depth"), SHAPES)
def test_sums_are_exact_with_every_plan(device, rng, tokens, features, depth):
    for x_type, zero_points in (("int8", False), ("uint8", True)):
        x = random_quantized(rng, device, (tokens, depth), x_type, 0, zero_points)
        weight = random_quantized(rng, device, (features, depth), "int8", 0, zero_points)
        w = sv.pack(weight, vector=None)
        expected = reference.exact_sums(x, weight)
        for plan in every_plan(sv.linear, x, w):
            y = Guarded(device, (tokens, features), "int32")
            sv.linear(x, w, out=y.out)
            assert np.array_equal(y.result(), expected), plan


@pytest.mark.parametrize(("tokens", "features", "depth"), SHAPES)
def test_the_fused_layer_with_every_plan(device, rng, tokens, features, depth):
    x = random_quantized(rng, device, (tokens, depth), "int8", 0)
    weight = random_quantized(rng, device, (features, depth), "int8", 0)
    bias = on(device, rng.normal(size=features), "float32")
    residual = on(device, rng.normal(size=(tokens, features)), "float16")
    arguments = (x, sv.pack(weight), bias, sv.Epilogue().relu().add(residual))
    product = reference.real(x) @ reference.real(weight).T
    expected = np.maximum(product + host(bias), 0) + host(residual)
    for plan in every_plan(sv.linear, *arguments):
        y = Guarded(device, (tokens, features), "float16")
        sv.linear(*arguments, out=y.out)
        assert_rounded(y.result(), expected, "float16", 1e-6 * (abs(product) + 4), plan)


@pytest.mark.parametrize("x_type", ["int8", "uint8"])
@pytest.mark.parametrize("w_type", ["int8", "uint8"])
@pytest.mark.parametrize("x_axis", [None, 0, 1, (0, 1)])
@pytest.mark.parametrize("w_axis", [None, 0])
def test_every_sign_pair_and_granularity(device, rng, x_type, w_type, x_axis, w_axis):
    x = random_quantized(rng, device, (3, 11, 70), x_type, x_axis, zero_points=True)
    weight = random_quantized(rng, device, (40, 70), w_type, w_axis, zero_points=True)
    w = sv.pack(weight)
    assert np.array_equal(host(sv.linear(x, w, out_dtype="int32")), reference.exact_sums(x, weight))
    expected = reference.real(x) @ reference.real(weight).T
    assert_rounded(host(sv.linear(x, w)), expected, "float32", 3e-7 * abs(expected))


@sanitize
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(1, 4100), (37, 264), (2, 5, 75), (1200, 1032)])
def test_float_activations_are_quantized_per_token(device, rng, dtype, shape):
    x = on(device, rng.normal(size=shape) * rng.uniform(0.01, 9, (*shape[:-1], 1)), dtype)
    w = sv.pack(random_quantized(rng, device, (24, shape[-1]), "uint8", 0, zero_points=True))
    scale = (abs(host(x)).max(axis=-1).astype(np.float32) / np.float32(127))[..., None]
    values = on(device, reference.quantize(host(x), scale, 0, "int8"))
    by_hand = sv.Quantized(values, scale, axis=tuple(range(len(shape) - 1)))
    y = sv.linear(x, w)
    assert y.dtype == x.dtype
    assert torch.equal(y, sv.linear(by_hand, w, out_dtype=dtype))
    assert torch.equal(y, sv.linear(misaligned(x), w))


@pytest.mark.parametrize("arrange", [lambda x: x, misaligned])
def test_odd_rows_leave_the_others_alone(device, rng, arrange):
    x = on(device, rng.normal(size=(6, 64)), "float32")
    w = sv.pack(random_quantized(rng, device, (16, 64), "int8", 0))
    bias = on(device, rng.normal(size=16), "float32")
    clean = sv.linear(x, w, bias)
    x[0], x[1, 3], x[2, 60], x[3, 0] = 0, torch.inf, torch.nan, -torch.inf
    y = sv.linear(arrange(x), w, bias)
    assert torch.equal(y[0], bias)
    assert y[1:4].isnan().all()
    assert torch.equal(y[4:], clean[4:])


@sanitize
def test_layouts_and_strides(device, rng):
    x = random_quantized(rng, device, (2, 3, 19, 48), "uint8", (0, 1, 2), zero_points=True)
    weight = random_quantized(rng, device, (21, 48), "int8", 0, zero_points=True)
    w = sv.pack(weight)
    expected = reference.exact_sums(x, weight)

    def like_x(values, axis=(0, 1, 2)):
        return sv.Quantized(values, x.scale, x.zero_point, axis)

    def sums(op, *args, **kwargs):
        return host(op(*args, out_dtype="int32", **kwargs))

    feature_major = like_x(x.values.mT.contiguous(), (0, 1, 3))
    assert np.array_equal(sums(sv.linear, like_x(misaligned(x.values)), w), expected)
    assert np.array_equal(sums(sv.linear, like_x(feature_major.values.mT), w), expected)
    assert np.array_equal(sums(sv.linear, x, w, transpose_out=True), expected.mT)
    assert np.array_equal(sums(sv.spmm, w, feature_major), expected.mT)
    assert np.array_equal(sums(sv.spmm, w, feature_major, transpose_out=True), expected)
    out = misaligned(torch.zeros(expected.shape, dtype=torch.int32, device=device))
    assert np.array_equal(host(sv.linear(x, w, out=out)), expected)


def test_a_vector_and_repeated_rows(device, rng):
    x = random_quantized(rng, device, (64,))
    weight = random_quantized(rng, device, (9, 64))
    w = sv.pack(weight)
    expected = reference.exact_sums(x, weight)
    assert np.array_equal(host(sv.linear(x, w, out_dtype="int32")), expected)
    assert np.array_equal(host(sv.spmm(w, x, out_dtype="int32")), expected)
    repeated = sv.Quantized(x.values.expand(5, 64))
    assert np.array_equal(
        host(sv.linear(repeated, w, out_dtype="int32")), np.tile(expected, (5, 1))
    )


def test_the_largest_sums_that_fit(device):
    depth = (2**31 - 1) // (255 * 255)
    x = sv.Quantized(torch.zeros(2, depth, dtype=torch.uint8, device=device), zero_point=255)
    weight = torch.full((3, depth + 1), -128, dtype=torch.int8, device=device)
    w = sv.pack(sv.Quantized(weight[:, 1:], zero_point=127))
    assert (sv.linear(x, w, out_dtype="int32") == depth * 255 * 255).all()
    with pytest.raises(ValueError, match=r"row 0 of weight .* could overflow int32"):
        sv.pack(sv.Quantized(weight, zero_point=127))
