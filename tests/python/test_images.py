"""Packing filters, quantizing images, and pooling."""

import copy
import hashlib
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import sievelet as sv
from images import LAYOUTS, geometries, is_channels_last, laid_out, pairs, quantized_in
from sievelet import _conv, _pooling
from support import assert_rounded, host, on, random_bytes, random_quantized

FLOATS = ["float32", "float16", "bfloat16"]
CHANNELS = st.sampled_from([16, 64, 272]) | st.integers(1, 40)


@pytest.mark.parametrize(
    "shape", [(5, 3, 7, 7), (70, 160, 3, 2), (9, 20, 1, 1), (3, 1, 1, 4), (4, 0, 3, 3)]
)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_filter_comes_back_as_it_went_in(device, rng, tmp_path, shape, dtype):
    weight = quantized_in(random_quantized(rng, device, shape, dtype, 0, True), "channels_last")
    w = sv.pack(weight)
    sv.save(tmp_path / "w.safetensors", w)
    loaded = sv.load(tmp_path / "w.safetensors", device="cpu")
    for each in (w, loaded, copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert (each.shape, each.dtype, each.vector) == (shape, dtype, None)
        back = each.to_dense()
        for part in ("values", "scale", "zero_point"):
            np.testing.assert_array_equal(host(getattr(back, part)), host(getattr(weight, part)))


def fixture_values():
    """What tests/fixtures/filter-2.safetensors was packed from, with scale 0.25, zero point 3."""
    return (np.arange(5 * 42).reshape(5, 7, 2, 3) ** 2 % 107).astype(np.uint8)


def test_the_stored_filter_gives_what_it_gave(device, rng):
    path = Path(__file__).parents[1] / "fixtures" / "filter-2.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "7c5cd3ef2137e65b"
    x = random_bytes(rng, (1, 7, 4, 5), "int8")
    got = sv.conv2d(sv.Quantized(on(device, x)), sv.load(path, device))
    np.testing.assert_array_equal(host(got), reference.conv2d(x, (fixture_values() - 3.0) / 4))


@pytest.mark.parametrize(
    "header", [[2, 5, 41, 0, 0, 0], [2, 5, 42, 0, 0, 2], [2, 5, 42, 1, 0, 0], [1, 5, 42, 0, 0]]
)
def test_a_stored_filter_must_agree_with_its_header(tmp_path, header):
    sv.save(path := tmp_path / "w.safetensors", sv.pack(sv.Quantized(fixture_values())))
    with safetensors.safe_open(path, "numpy") as stored:
        metadata = stored.metadata()
    assert metadata["sievelet.format"] == "2"
    tensors = safetensors.numpy.load(path.read_bytes()) | {"weight.header": np.array(header)}
    safetensors.numpy.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=r"values has shape \[5, 7, 2, 3\]"):
        sv.load(path)


def test_what_a_filter_cannot_be(rng):
    weight = random_quantized(rng, "cpu", (8, 4, 4, 4), "int8", 0)
    with pytest.raises(TypeError, match=r"weight.* is float32; expected int8 or uint8"):
        sv.pack(torch.ones(8, 4, 3, 3))
    for keywords in ({"vector": 8}, {"gate": weight}):
        with pytest.raises(ValueError, match="a convolution's weight is dense"):
            sv.pack(weight, **keywords)
    with pytest.raises(ValueError, match="a convolution's weight is dense"):
        sv.pack(sv.Quantized(weight.values, rotation=4))
    with pytest.raises(ValueError, match="one for each row"):
        sv.pack(random_quantized(rng, "cpu", (8, 8, 1, 1), "int8", 1))
    with pytest.raises(ValueError, match="R and S at least 1"):
        sv.pack(random_quantized(rng, "cpu", (8, 4, 0, 3)))


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(0, 3), CHANNELS, st.integers(1, 40), st.integers(1, 9)),
    dtype=st.sampled_from(FLOATS),
    layout=st.sampled_from(LAYOUTS),
    out_layout=st.sampled_from(LAYOUTS),
)
def test_quantizing_an_image_is_quantize(device, shape, dtype, layout, out_layout):
    rng = np.random.default_rng(shape)
    x = laid_out(on(device, rng.normal(size=shape) * 20, dtype), layout)
    got, expected = _conv.quantize_image(x), sv.quantize(x, axis=0)
    assert is_channels_last(got.values)
    assert got.axis == 0
    assert torch.equal(got.values, expected.values)
    assert torch.equal(got.scale, expected.scale)
    out = laid_out(torch.zeros(shape, dtype=torch.uint8, device=device), out_layout)
    _conv.quantize_image(x, 0.25, 100, "uint8", out)
    np.testing.assert_array_equal(host(out), reference.quantize(host(x), 0.25, 100, "uint8"))
    scales = rng.uniform(0.1, 1, shape[1]).astype(np.float32)
    expected = reference.quantize(host(x), scales[:, None, None], -3, "int8")
    np.testing.assert_array_equal(host(_conv.quantize_image(x, scales, -3).values), expected)


def random_images(rng, device, shape, dtype):
    if dtype in FLOATS:
        special = rng.choice([0, np.nan, -np.inf], shape, p=[0.96, 0.01, 0.03])
        return on(device, rng.normal(size=shape) + special, dtype)
    return on(device, random_bytes(rng, shape, dtype))


@settings(max_examples=100)
@given(
    geometry=geometries(),
    batch=st.integers(0, 3),
    channels=CHANNELS,
    dtype=st.sampled_from([*FLOATS, "int8", "uint8"]),
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
)
def test_max_pooling(device, geometry, batch, channels, dtype, layouts):
    kernel, size, keywords = geometry
    rng = np.random.default_rng([channels, *size])
    x = laid_out(random_images(rng, device, (batch, channels, *size), dtype), layouts[0])
    lowest = -np.inf if dtype in FLOATS else np.iinfo(dtype).min
    expected = reference.windows(host(x), kernel, **keywords, fill=lowest).max(axis=(4, 5))
    got = _pooling.max_pool2d(x, kernel, **keywords)
    assert got.dtype == x.dtype
    assert is_channels_last(got)
    np.testing.assert_array_equal(host(got), expected)
    out = laid_out(torch.zeros_like(got), layouts[1])
    _pooling.max_pool2d(x, kernel, **keywords, out=out)
    np.testing.assert_array_equal(host(out), expected)


@settings(max_examples=60)
@given(size=pairs(1, 9), kernel=pairs(1, 4), stride=pairs(1, 4), pads=st.booleans())
def test_ceil_mode_is_that_of_torch(device, size, kernel, stride, pads):
    x = torch.randn(2, 4, *size, device=device)
    arguments = (x, kernel, stride, tuple(taps // 2 * pads for taps in kernel), 1, True)
    try:
        expected = torch.max_pool2d(*arguments)
    except RuntimeError:
        with pytest.raises(ValueError, match="gives no output"):
            _pooling.max_pool2d(*arguments)
    else:
        assert torch.equal(_pooling.max_pool2d(*arguments), expected)


@pytest.mark.parametrize("shape", [(3, 520, 7, 7), (2, 13, 50, 41), (1, 32, 1, 1), (0, 8, 2, 2)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_global_average_pooling(device, rng, shape, layout):
    for dtype in FLOATS:
        x = laid_out(on(device, rng.normal(1, 1, shape), dtype), layout)
        expected = host(x).mean(axis=(2, 3), keepdims=True)
        assert_rounded(host(_pooling.global_average_pool(x)), expected, dtype, 1e-5)
    for dtype, axis in [("int8", None), ("uint8", 0), ("int8", 1)]:
        q = quantized_in(random_quantized(rng, device, shape, dtype, axis, True), layout)
        expected = reference.real(q).mean(axis=(2, 3), keepdims=True)
        assert_rounded(host(_pooling.global_average_pool(q, "float16")), expected, "float16", 1e-6)
