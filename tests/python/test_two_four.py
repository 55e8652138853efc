"""The 2:4 pattern: pruning, packing, storing and multiplying."""

import hashlib
import pickle

import numpy as np
import pytest
import torch

import reference
import sievelet as sv
from images import LAYOUTS, laid_out
from stored import FIXTURES, rewrite, tensors_and_metadata
from support import (
    Guarded,
    assert_rounded,
    every_plan,
    host,
    misaligned,
    on,
    random_quantized,
    two_four_matrix,
)

DTYPES = ["int8", "uint8", "float16", "bfloat16", "float32"]

#: Tokens, N and K.
SHAPES = [
    pytest.param(1, 1, 1),
    pytest.param(3, 72, 130, marks=pytest.mark.sanitize),
    pytest.param(67, 131, 5),
    pytest.param(16, 256, 2_051),
    pytest.param(261, 328, 384, marks=pytest.mark.sanitize),
]


def values_of(matrix):
    return matrix.values if isinstance(matrix, sv.Quantized) else matrix


def real(matrix):
    return reference.real(matrix) if isinstance(matrix, sv.Quantized) else host(matrix)


def random_input(rng, device, shape, dtype):
    if "int8" in dtype:
        return random_quantized(rng, device, shape, dtype, 0, zero_points=dtype == "uint8")
    return on(device, rng.normal(size=shape), dtype)


@pytest.mark.parametrize(("tokens", "features", "depth"), SHAPES)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_sums_are_exact(rng, device, tokens, features, depth, dtype):
    x = random_input(rng, device, (tokens, depth), dtype)
    weight = two_four_matrix(rng, device, (features, depth), dtype)
    centred = [host(q.values).astype(int) - host(q.zero_point).reshape(-1, 1) for q in (x, weight)]
    w = sv.pack(weight, pattern="2:4")
    for plan in every_plan(sv.linear, x, w):
        y = Guarded(device, (tokens, features), "int32")
        sv.linear(x, w, out=y.out)
        assert np.array_equal(y.result(), centred[0] @ centred[1].T), plan


@pytest.mark.parametrize(("tokens", "features", "depth"), SHAPES)
@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16"])
@pytest.mark.parametrize("gated", [False, True])
def test_a_layer_with_its_epilogue(rng, device, tokens, features, depth, dtype, gated):
    x = random_input(rng, device, (tokens, depth), dtype)
    up, gate = (two_four_matrix(rng, device, (features, depth), dtype) for _ in range(2))
    bias, gate_bias = on(device, rng.normal(size=(2, features)), "float32")
    residual = on(device, rng.normal(size=(tokens, features)), "float16")
    expected = real(x) @ real(up).T + host(bias)
    error = 1e-6 * (np.abs(real(x)) @ np.abs(real(up)).T + 4)
    if gated:
        gates = real(x) @ real(gate).T + host(gate_bias)
        error = error * (np.abs(gates) + 4) + error.max() * np.abs(expected)
        epilogue, expected = sv.Epilogue().gate("relu", gate_bias), expected * gates.clip(0)
    else:
        epilogue, expected = sv.Epilogue().relu(), expected.clip(0)
    w = sv.pack(up, pattern="2:4", gate=gate if gated else None)
    arguments = (x, w, bias, epilogue.add(residual))
    for plan in every_plan(sv.linear, *arguments):
        y = Guarded(device, (tokens, features), "bfloat16")
        sv.linear(*arguments, out=y.out)
        assert_rounded(y.result(), expected + host(residual), "bfloat16", error, plan)


def test_a_feature_major_x_and_one_beside_nan(rng, device):
    weight = two_four_matrix(rng, device, (40, 75), "float16")
    w = sv.pack(weight, pattern="2:4")
    x = on(device, rng.normal(size=(2, 75, 33)), "float16")
    expected = host(weight) @ host(x)
    assert_rounded(host(sv.spmm(w, misaligned(x))), expected, "float16", 1e-4)
    wider = torch.full((33, 128), torch.nan, dtype=torch.half, device=device)
    wider[:, :72] = x[0, :72].T
    narrow = sv.pack(weight[:, :72], pattern="2:4")
    expected = host(x[0, :72]).T @ host(weight[:, :72]).T
    for plan in every_plan(sv.linear, wider[:, :72], narrow):
        assert_rounded(host(sv.linear(wider[:, :72], narrow)), expected, "float16", 1e-4, plan)


def test_a_weight_with_zero_points_has_its_zeros_there(rng, device):
    zero_point = rng.integers(1, 255, 24).astype(np.uint8)
    centred = two_four_matrix(rng, "cpu", (24, 50), "int8")
    values = np.where(host(centred.values) == 0, zero_point[:, None], host(centred.values))
    weight = sv.Quantized(on(device, values.astype(np.uint8)), centred.scale, zero_point, axis=0)
    x = random_input(rng, device, (9, 50), "int8")
    w = sv.pack(weight, pattern="2:4")
    assert w.pattern == "2:4"
    assert "2:4 runs as dense" in sv.explain(sv.linear, x, w)
    assert_rounded(host(sv.linear(x, w)), real(x) @ real(weight).T, "float32", 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0, 8), (5, 0), (3, 1), (70, 7), (139, 302)])
def test_a_weight_comes_back(rng, device, tmp_path, dtype, shape):
    matrices = [two_four_matrix(rng, device, shape, dtype) for _ in range(2)]
    w = sv.pack(matrices[0], pattern="2:4", gate=matrices[1])
    sv.save(tmp_path / "w", w)
    for copy in (w, sv.load(tmp_path / "w", device), pickle.loads(pickle.dumps(w))):
        assert (copy.pattern, copy.vector, copy.density) == ("2:4", None, 0.5)
        for matrix, gate in zip(matrices, (False, True), strict=True):
            assert np.array_equal(real(copy.to_dense(gate=gate)), real(matrix))


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_file_takes_at_most_0_65_of_the_dense_bytes(rng, tmp_path, dtype):
    matrix = two_four_matrix(rng, "cpu", (768, 768), dtype)
    sv.save(tmp_path / "sparse", sv.pack(matrix, pattern="2:4"))
    assert (tmp_path / "sparse").stat().st_size <= 0.65 * values_of(matrix).nbytes


def fixture_values():
    """What tests/fixtures/two-four-2.safetensors was packed from, with scale 0.5."""
    row, column = np.indices((5, 14))
    keeps = (column % 4 == row % 4) | (column % 4 == column // 4)
    return np.where(keeps, row * 14 + column - 30, 0).astype(np.int8)


def test_the_stored_file_gives_what_it_gave(device):
    path = FIXTURES / "two-four-2.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "ea55a17565587626"
    w = sv.load(path, device)
    assert w.pattern == "2:4"
    assert np.array_equal(real(w.to_dense()), fixture_values() / 2)


def test_positions_that_do_not_ascend_are_refused(rng, tmp_path):
    sv.save(tmp_path / "w", sv.pack(two_four_matrix(rng, "cpu", (3, 16), "int8"), pattern="2:4"))
    positions = tensors_and_metadata(tmp_path / "w")[0]["weight.positions"].copy()
    positions[2, 1] = 0b0100_0111
    rewrite(tmp_path / "w", {"weight.positions": positions})
    with pytest.raises(ValueError, match="row 2 of positions names column 11 and then column 9"):
        sv.load(tmp_path / "w")


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_a_weight_that_breaks_the_pattern_is_refused_with_the_place(rng, device, dtype):
    good, bad = (two_four_matrix(rng, device, (70, 43), dtype) for _ in range(2))
    values_of(bad)[66, 40:] = 3
    with pytest.raises(ValueError, match="row 66 of weight has 3 nonzeros in columns 40 to 42"):
        sv.pack(bad, pattern="2:4")
    with pytest.raises(ValueError, match="row 66 of gate"):
        sv.pack(good, pattern="2:4", gate=bad)


def test_the_pattern_is_never_chosen_unasked_and_takes_any_source(rng, device):
    matrix = two_four_matrix(rng, device, (64, 64), "float32")
    assert sv.pack(matrix).pattern is None
    for source in (matrix, matrix.to_sparse()):
        w = sv.pack(source, pattern="2:4", dtype="bfloat16")
        assert np.array_equal(host(w.to_dense()), host(matrix.bfloat16()))


@pytest.mark.parametrize("depth", [1, 3, 64, 70])
def test_pruning_keeps_the_best_two_of_four(rng, depth):
    weight, scores = rng.normal(size=(2, 9, depth))
    for given, worth in ((None, weight**2), (scores, scores)):
        padded = np.pad(worth, ((0, 0), (0, -depth % 4)), constant_values=-np.inf).reshape(9, -1, 4)
        expected = (np.argsort(np.argsort(-padded)) < 2).reshape(9, -1)[:, :depth]
        assert np.array_equal(sv.prune(weight, pattern="2:4", scores=given), expected)
    assert sv.prune(np.ones((1, 4)), 0.5, pattern="2:4").tolist() == [[True, True, False, False]]


def test_arguments_that_contradict_the_pattern_are_refused():
    weight = np.zeros((8, 64), np.float32)
    rotated = sv.quantize(weight, axis=0, rotation=64)
    for message, call in {
        "pattern is '1:4'; expected '2:4'": lambda: sv.pack(weight, pattern="1:4"),
        "vector is 8; expected none": lambda: sv.pack(weight, vector=8, pattern="2:4"),
        "since it has a rotation": lambda: sv.pack(rotated, pattern="2:4"),
        "sparsity is 0.75; expected 0.5": lambda: sv.prune(weight, 0.75, pattern="2:4"),
        "vector is 32; expected none": lambda: sv.prune(weight, vector=32, pattern="2:4"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def two_four_filter(rng, device, features, channels, kernel, dtype="int8"):
    """Every tap of a filter has the scale and the zero point of its first."""
    taps = kernel[0] * kernel[1]
    grid = random_quantized(rng, "cpu", (features, 1), dtype, 0, zero_points=dtype == "uint8")
    zero = np.broadcast_to(host(grid.zero_point), [features]).reshape(-1, 1, 1, 1)
    kept = sv.prune(rng.random((features * taps, channels), np.float32), pattern="2:4")
    kept = kept.reshape(features, *kernel, channels).transpose(0, 3, 1, 2)
    values = np.where(kept, rng.integers(0, 128, kept.shape), zero)
    scale, zero_point = on(device, host(grid.scale), "float32"), on(device, zero.ravel(), dtype)
    return sv.Quantized(on(device, values, dtype), scale, zero_point, axis=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("channels", "kernel"), [(3, (7, 7)), (70, (3, 2)), (64, (1, 1))])
def test_a_filter_convolves_exactly_and_comes_back(rng, device, tmp_path, channels, kernel, dtype):
    weight = two_four_filter(rng, device, 24, channels, kernel, dtype)
    x = random_quantized(rng, device, (2, channels, 9, 11), "uint8", None, True)
    geometry = {"stride": (2, 1), "padding": ((1, 1), (1, 1))}
    expected = reference.conv2d(reference.centred(x), reference.centred(weight), **geometry)
    sv.save(tmp_path / "w", w := sv.pack(weight, pattern="2:4"))
    for copy in (w, sv.load(tmp_path / "w", device)):
        assert (copy.pattern, copy.shape) == ("2:4", (24, channels, *kernel))
        assert np.array_equal(host(sv.conv2d(x, copy, out_dtype="int32", **geometry)), expected)


def test_a_filter_is_stored_small_and_refused_with_the_place(rng, tmp_path):
    weight = two_four_filter(rng, "cpu", 128, 128, (3, 3))
    sv.save(tmp_path / "w", sv.pack(weight, pattern="2:4"))
    assert (tmp_path / "w").stat().st_size <= 0.65 * weight.values.nbytes
    weight.values[2, 4:7, 1, 0] = 1
    with pytest.raises(ValueError, match=r"row 21 of weight, .* nonzeros in columns 4 to 7"):
        sv.pack(weight, pattern="2:4")


def test_the_stored_filter_gives_what_it_gave(device):
    """Its two taps are the fixture's matrix and the negative of that."""
    path = FIXTURES / "two-four-filter-2.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "ce09bf1fe8393b0c"
    w = sv.load(path, device)
    expected = np.stack([fixture_values(), -fixture_values()], -1)[:, :, None]
    assert w.pattern == "2:4"
    assert np.array_equal(real(w.to_dense()), expected / 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape", [pytest.param((2, 72, 5, 7), marks=pytest.mark.memcheck), (3, 256, 14, 14)], ids=str
)
def test_a_matrix_is_a_1x1_filter_for_the_sparse_kernels(rng, device, shape, layout):
    weight = two_four_matrix(rng, device, (136, shape[1]), "int8")
    w = sv.pack(weight, pattern="2:4")
    x = random_quantized(rng, device, shape, "uint8", None, True)
    x = sv.Quantized(laid_out(x.values, layout), x.scale, x.zero_point)
    sums = np.einsum("bchw,nc->bnhw", reference.centred(x), reference.centred(weight))
    value = np.maximum(sums * host(x.scale) * host(weight.scale).reshape(-1, 1, 1), 0)
    for plan in every_plan(sv.conv2d, x, w):
        np.testing.assert_array_equal(host(sv.conv2d(x, w, out_dtype="int32")), sums, plan)
        got = sv.conv2d(x, w, epilogue=sv.Epilogue().relu(), out_dtype="float16")
        assert_rounded(host(got), value, "float16", 1e-6 * value, plan)
    assert ("two_four" in sv.explain("conv2d", x, w)) == (device != "cpu")
    with pytest.raises(ValueError, match=r"2:4 matrix.*stride.*\[N, C, 1, 1\]"):
        sv.conv2d(x, w, stride=2)


def test_int8_spmm_has_exact_sums(rng, device):
    weight = two_four_matrix(rng, device, (72, 130), "int8")
    w, x = sv.pack(weight, pattern="2:4"), random_quantized(rng, device, (130, 37), "int8", None)
    for plan in every_plan(sv.spmm, w, x):
        expected = reference.centred(weight) @ reference.centred(x)
        np.testing.assert_array_equal(host(sv.spmm(w, x, out_dtype="int32")), expected, plan)
