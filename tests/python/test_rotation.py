"""Rotated arrays and weights, through quantizing, products and files."""

import copy
import hashlib

import numpy as np
import pytest
import torch

import reference
import sievelet as sv
from stored import FIXTURES, rewrite, tensors_and_metadata
from support import assert_rounded, host, misaligned, on


def rotated_weight(rng, device, shape, rotation=64):
    return sv.quantize(on(device, rng.normal(size=shape), "float32"), axis=0, rotation=rotation)


@pytest.mark.parametrize(
    "options",
    [
        {"axis": (0, 1)},
        {"axis": 1},
        {},
        {"axis": (0, 1), "dtype": "uint8", "symmetric": False},
        {"scale": 0.05, "zero_point": 3},
        {"scale": np.float32([0.04, 0.05, 0.06]), "axis": 0},
    ],
)
def test_quantize_rotates_and_dequantize_undoes_it(device, rng, options):
    x = on(device, rng.normal(size=(3, 5, 96)), "float16")
    rotated = reference.rotate(host(x), 32)
    plain = sv.quantize(on(device, rotated, "float32"), **options)
    for view in (x, misaligned(x)):
        q = sv.quantize(view, rotation=32, **options)
        assert (q.rotation, plain.rotation) == (32, None)
        np.testing.assert_allclose(host(q.scale), host(plain.scale), rtol=1e-6)
        assert np.abs(reference.real(q) - rotated).max() <= 0.501 * host(q.scale).max()
        undone = reference.rotate(reference.real(q), 32)
        assert_rounded(host(sv.dequantize(q, "bfloat16")), undone, "bfloat16", 2e-6)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("tokens", [(), (1,), (2, 9), (300,)])
def test_a_product_rotates_x_as_its_weight_was(device, rng, dtype, tokens):
    weight = rotated_weight(rng, device, (70, 192))
    w = sv.pack(weight)
    x = on(device, rng.normal(size=(*tokens, 192)), dtype)
    q = sv.quantize(x, axis=tuple(range(len(tokens))), rotation=64)
    expected = reference.real(q) @ reference.real(weight).T
    results = [sv.linear(q, w), sv.linear(x, w, out_dtype="float32")]
    for result in results:
        assert_rounded(host(result), expected, "float32", 1e-4)
    # Other layouts may sum the rotation in another order, and so round a value the other way.
    step = 2 * host(q.scale).max() * np.abs(reference.real(weight)).max()
    results = [sv.linear(misaligned(x), w, out_dtype="float32")]
    if tokens:
        results.append(sv.spmm(w, x.mT.contiguous(), out_dtype="float32").mT)
    for result in results:
        assert_rounded(host(result), expected, "float32", step)


def test_rotation_takes_the_sting_out_of_outlier_channels(device, rng):
    x, weight = rng.normal(size=(64, 512)), rng.normal(size=(128, 512))
    x[:, 77] = 100
    weight[:, 77] /= 100

    def error(rotation):
        w = sv.pack(sv.quantize(on(device, weight, "float32"), axis=0, rotation=rotation))
        return np.linalg.norm(host(sv.linear(on(device, x, "float32"), w)) - x @ weight.T)

    assert error(64) < error(None) / 3


def test_a_weight_keeps_its_rotation(device, rng, tmp_path):
    up, gate = (rotated_weight(rng, device, (40, 128), 128) for _ in range(2))
    w = sv.pack(up, gate=gate)
    sv.save(tmp_path / "w", w)
    x = on(device, rng.normal(size=(3, 128)), "float32")
    epilogue = sv.Epilogue().gate()
    repacked = sv.pack(w.to_dense(), gate=w.to_dense(gate=True))
    for same in (copy.deepcopy(w), sv.load(tmp_path / "w", device), repacked):
        assert same.rotation == 128
        assert "rotation=128" in repr(same)
        assert torch.equal(sv.linear(x, same, None, epilogue), sv.linear(x, w, None, epilogue))
    assert "rotated in blocks of 128" in sv.explain(sv.linear, x, w, None, epilogue)
    assert sv.pack(sv.quantize(x * 0, rotation=64)).vector is None


@pytest.mark.parametrize(("rotation", "version"), [(None, 1), (64, 2)])
def test_a_file_is_in_the_lowest_format_that_holds_it(rng, tmp_path, rotation, version):
    weights = {"a": rotated_weight(rng, "cpu", (2, 64), rotation)}
    weights["b"] = rotated_weight(rng, "cpu", (2, 64), None)
    sv.save(tmp_path / "w", {name: sv.pack(q) for name, q in weights.items()})
    tensors, metadata = tensors_and_metadata(tmp_path / "w")
    assert metadata["sievelet.format"] == str(version)
    assert tensors["a.header"].tolist() == [version, 2, 64, 0, 0, *([64] if rotation else [])]
    assert tensors["b.header"].tolist() == [1, 2, 64, 0, 0]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ([2, 2, 64, 0, 0], r"header has shape \[5\]; expected \[6\]"),
        ([1, 2, 64, 0, 0, 64], r"header has shape \[6\]; expected \[5\]"),
        ([2, 2, 64, 0, 0, 48], "rotation is 48"),
        ([2, 2, 64, 0, 0, 128], "a multiple of the rotation, 128"),
        ([2, 2, 64, 0, 0, -64], "rotation is -64"),
        ([2, 2, 64, 8, 0, 64], "expected 0, but for dense"),
    ],
)
def test_a_damaged_header_is_refused(rng, tmp_path, header, message):
    sv.save(tmp_path / "w", sv.pack(rotated_weight(rng, "cpu", (2, 64))))
    rewrite(tmp_path / "w", {"weight.header": np.int64(header)})
    with pytest.raises(ValueError, match=message):
        sv.load(tmp_path / "w")


def fixture_values():
    """What tests/fixtures/weight-2.safetensors was packed from, with scale 0.25 and rotation 16."""
    return (np.arange(5 * 48).reshape(5, 48) ** 2 % 107 - 53).astype(np.int8)


def test_the_stored_file_of_format_2_gives_what_it_gave(device):
    path = FIXTURES / "weight-2.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "019fe32e9df88ff3"
    w = sv.load(path, device)
    assert w.rotation == 16
    # Each of these rows is quantized exactly.
    y = sv.linear(torch.eye(48, device=device), w)
    np.testing.assert_allclose(host(y).T, reference.rotate(fixture_values() / 4, 16), atol=1e-5)


def test_mismatches_are_refused(rng):
    q, other, plain = (rotated_weight(rng, "cpu", (64, 64), block) for block in (64, 32, None))
    w = sv.pack(q)
    for message, call in {
        "with no rotation and w with rotation 64": lambda: sv.linear(plain, w),
        "x was quantized with no rotation": lambda: sv.linear(plain.values, w),
        "with rotation 32 and w with rotation 64": lambda: sv.linear(other, w),
        "with rotation 64 and w with no rotation": lambda: sv.linear(q, sv.pack(plain)),
        "whose last axis is K": lambda: sv.spmm(w, sv.Quantized(q.values, rotation=64)),
        "epilogue has rotation 64": lambda: sv.linear(q, w, None, sv.Epilogue().add(q)),
        "gate has rotation 32 and weight rotation 64": lambda: sv.pack(q, gate=other),
        "vector is 8; expected a dense weight": lambda: sv.pack(q, vector=8),
        "varies along the last axis": lambda: sv.quantize(torch.ones(2, 64), axis=1, rotation=64),
        "a multiple of the rotation, 128": lambda: sv.Quantized(q.values, rotation=128),
        "rotation is 0; expected None": lambda: sv.quantize(torch.ones(64), rotation=0),
        "rotation is 1024; expected a power": lambda: sv.quantize(torch.ones(1024), rotation=1024),
        "array has rotation 64": lambda: sv.Graph().constant(q),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
