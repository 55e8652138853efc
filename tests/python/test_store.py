"""`save` and `load` of weights and dicts, checked against the `safetensors` package."""

import json
import os
import resource
import signal
import struct

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import scipy.sparse
import torch

import sievelet as sv
from sievelet._files import tensors_of, weight_from
from stored import FIXTURES, rewrite, tensors_and_metadata
from support import host, on, random_bytes, strip_mask


def random_matrix(rng, device, shape, dtype, vector):
    mask = strip_mask(rng, shape, vector, 0.3) if vector else np.ones(shape, bool)
    if "int8" not in dtype:
        return on(device, rng.standard_normal(shape) * mask, dtype)
    zero_point = random_bytes(rng, shape[:1], dtype)
    values = np.where(mask, random_bytes(rng, shape, dtype), zero_point[:, None])
    scale = rng.uniform(0.002, 0.01, shape[0]).astype(np.float32)
    return sv.Quantized(on(device, values), scale, zero_point, axis=0)


def assert_same(got, expected):
    quantized = isinstance(expected, sv.Quantized)
    for part in ("values", "scale", "zero_point") if quantized else ():
        assert np.array_equal(host(getattr(got, part)), host(getattr(expected, part)))
    assert quantized or np.array_equal(host(got), host(expected), equal_nan=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def sparse(rng):
    return sv.pack(random_matrix(rng, "cpu", (20, 40), "int8", 8), vector=8)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("vector", [None, 1, 4, 32, 128])
@pytest.mark.parametrize("gated", [False, True])
def test_a_weight_comes_back_on_any_device(rng, device, path, dtype, vector, gated):
    matrix, gate = (random_matrix(rng, device, (139, 150), dtype, vector) for _ in range(2))
    w = sv.pack(matrix, vector=vector, gate=gate if gated else None)
    sv.save(path, w)
    for place in {device, "cpu"}:
        loaded = sv.load(path, torch.device(place))
        assert (loaded.shape, loaded.dtype, loaded.vector) == (w.shape, dtype, vector)
        assert loaded.density == w.density
        assert_same(loaded.to_dense(), matrix)
        if gated:
            assert_same(loaded.to_dense(gate=True), gate)

    x = sv.quantize(on(device, rng.standard_normal((5, 150)), "float32"), 0.02, 3)
    x = x if "int8" in dtype else x.values.to(getattr(torch, dtype))
    epilogue = sv.Epilogue().gate("silu") if gated else None
    loaded = sv.load(path, device)
    assert torch.equal(sv.linear(x, loaded, None, epilogue), sv.linear(x, w, None, epilogue))

    first = path.read_bytes()
    sv.save(path, sv.load(path))
    assert path.read_bytes() == first, "the file depends on the device"


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0), (1, 1), (2, 70_000)])
@pytest.mark.parametrize("vector", [None, 1, 8])
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_awkward_shapes(rng, path, shape, vector, dtype):
    matrix = random_matrix(rng, "cpu", shape, dtype, vector)
    sv.save(path, sv.pack(matrix, vector=vector))
    assert_same(sv.load(path).to_dense(), matrix)


def test_a_sparse_matrix_is_never_spelled_out(path):
    size = 300_000
    entries = (np.float32([2, 3]), ([0, size - 1], [size - 1, 1]))
    sv.save(path, sv.pack(scipy.sparse.coo_array(entries, shape=(size, size)), vector=1))
    y = sv.linear(np.arange(size, dtype=np.float32), sv.load(path))
    assert (y[0], y[-1], np.count_nonzero(y)) == (2 * (size - 1), 3, 2)


def test_a_wide_sparse_int8_weight_takes_no_memory_for_its_zeros(path, sparse):
    sv.save(path, sparse)
    rewrite(path, tensors={"weight.header": np.int64([1, 20, 10**9, 8, 0])})
    wide = sv.load(path)
    assert wide.shape == (20, 10**9)
    assert wide.nbytes < 2 * sparse.nbytes


def test_a_sparse_file_is_compact(rng, path):
    weight = rng.standard_normal((256, 512), np.float32)
    sv.save(path, sv.pack(sv.quantize(weight * sv.prune(weight, 0.75, vector=32), axis=0)))
    assert path.stat().st_size < 0.3 * weight.size


def test_a_dict_keeps_its_names_order_and_sharing(device, path, sparse):
    other = sv.pack(np.eye(3, dtype=np.float32), vector=None)
    bias = on(device, [1, 2.5], "bfloat16")
    names = ["z", "w.values", "w", "z.header", "", "__metadata__", 'naïve "\n\0', "again", "t"]
    strided = np.arange(6).reshape(2, 3).T[::-1]
    items = [sparse, bias, other, np.zeros((0, 2), bool), sparse, bias, other, strided, bias[1]]
    sv.save(path, dict(zip(names, items, strict=True)))
    loaded = sv.load(path, torch.device(device))
    assert list(loaded) == names
    assert loaded["z"] is loaded[""]
    assert loaded["w.values"] is loaded["__metadata__"]
    for got, item in zip(loaded.values(), items, strict=True):
        if isinstance(item, sv.Weight):
            assert_same(got.to_dense(), item.to_dense())
        else:
            assert got.device.type == device
            assert_same(got, item)
    assert len(safetensors.torch.load_file(path)) == 6 + 2 + 4
    assert sv.load(path, device)["t"].dtype == np.float32  # numpy has no bfloat16

    sv.save(path, {})
    assert sv.load(path) == {}


def test_the_safetensors_package_reads_the_documented_tensors(path):
    values = np.int8([[0, 1, 0], [0, 2, 0], [3, 0, 4]])
    sv.save(path, {"fc": sv.pack(sv.Quantized(values, 0.5), vector=2)})
    tensors, metadata = tensors_and_metadata(path)
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {
        "fc.header": [1, 3, 3, 2, 0],
        "fc.offsets": [0, 1, 3],
        "fc.columns": [1, 0, 2],
        "fc.values": [[1, 2], [3, 0], [4, 0]],
        "fc.scale": [0.5, 0.5, 0.5],
        "fc.zero_point": [0, 0, 0],
    }
    assert metadata["sievelet.format"] == "1"
    safetensors.numpy.save_file(tensors, path, {**metadata, "note": "by another writer"})
    assert np.array_equal(sv.load(path)["fc"].to_dense().values, values)


def test_the_parts_for_a_state_dict_are_those_of_a_file(rng, device, path):
    w = sv.pack(random_matrix(rng, device, (40, 50), "bfloat16", 8), vector=8)
    sv.save(path, w)
    parts = tensors_of(w, torch.empty(0))
    stored = safetensors.torch.load_file(path)
    assert {f"weight.{part}" for part in parts} == set(stored)
    assert all(torch.equal(tensor, stored[f"weight.{part}"]) for part, tensor in parts.items())
    assert_same(weight_from(parts, device).to_dense(), w.to_dense())
    with pytest.raises(ValueError, match="format version 3, which is newer"):
        weight_from({**parts, "header": torch.tensor([3])})


def test_files_of_format_1_open():
    """These files stand for those that users have. They are never written again."""
    w = sv.load(FIXTURES / "weight-1.safetensors")
    assert (w.dtype, w.vector) == ("uint8", 2)
    assert sv.dequantize(w.to_dense()).tolist() == [[0, 1, 0], [0, -4, 0], [6, 0, 8]]
    assert sv.dequantize(w.to_dense(gate=True)).tolist() == [[2, 0, 0], [4, 0, 0], [0, 0, 0]]

    loaded = sv.load(FIXTURES / "checkpoint-1.safetensors")
    assert list(loaded) == ["int8", "float16", "bfloat16", "float32", "tied", "bias"]
    assert [loaded[name].dtype for name in list(loaded)[:4]] == list(loaded)[:4]
    assert [loaded[name].vector for name in list(loaded)[:4]] == [None, None, 8, 1]
    for name in list(loaded)[:4]:
        values = loaded[name].to_dense()
        values = sv.dequantize(values) if name == "int8" else values
        assert values.tolist() == [[1, 0, -2], [0.5, 0, 0]]
    assert loaded["tied"] is loaded["int8"]
    assert loaded["bias"].tolist() == [0.25, -1]


def test_every_truncation_is_refused(path, sparse):
    sv.save(path, sparse)
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(ValueError, match=r"model\.safetensors: is truncated"):
            sv.load(path)


def test_a_changed_byte_is_refused_or_harmless(rng, path, sparse):
    sv.save(path, {"w": sparse, "bias": np.ones(3)})
    whole = path.read_bytes()
    refused = 0
    for position in range(len(whole)):
        changed = bytearray(whole)
        changed[position] = rng.choice([*b'019-"[{', 0x00, 0x40, 0xFF])
        with path.open("r+b") as file:
            file.write(changed)
        try:
            weights = [w for w in sv.load(path).values() if isinstance(w, sv.Weight)]
        except ValueError:
            refused += 1
            continue
        if weights[0].shape[1] < 100_000:
            assert sv.linear(np.ones(weights[0].shape[1], np.float32), weights[0]).shape[0] <= 24
    assert refused > len(whole) / 2


def with_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("header", lambda h: np.int64([3, *h, 7]), "format version 3, which is newer"),
        ("header", lambda h: h[:4], r"header has shape \[4\]; expected \[5\]"),
        ("header", lambda h: with_entry(h, 1, 2**29), r"scale has shape \[20\]"),
        ("header", lambda h: with_entry(h, 2, 2**40), "K is 1099511627776"),
        ("header", lambda h: with_entry(h, 2, 2), "columns of strip . do not rise within 0 to 1"),
        ("header", lambda h: with_entry(h, 3, 6), "vector is 6"),
        ("header", lambda h: with_entry(h, 4, 1), '"gate_scale" is missing'),
        ("offsets", lambda o: with_entry(o, 1, 2**50), "offsets .* rising from 0"),
        ("offsets", lambda o: with_entry(o, -1, -1), "offsets .* rising from 0"),
        ("columns", lambda c: with_entry(c, 0, -1), "do not rise"),
        ("columns", lambda c: with_entry(c, 1, c[0]), "do not rise"),
        ("columns", lambda c: c.astype(np.int64), "columns is int64; expected int32"),
        ("values", lambda v: v[1:], "values has shape"),
        ("values", lambda v: v.astype(np.int16), "values is I16"),
        ("values", lambda v: v.view(np.uint8), "zero_point is int8; expected uint8"),
        ("values", lambda v: v.astype(np.float32), '"weight.scale" belongs to nothing'),
        ("scale", lambda s: with_entry(s, 3, np.nan), "scale holds nan"),
        ("scale", lambda s: None, '"scale" is missing'),
    ],
)
def test_inconsistent_weights_are_refused(path, sparse, part, change, reason):
    sv.save(path, sparse)
    name = f"weight.{part}"
    rewrite(path, tensors={name: change(tensors_and_metadata(path)[0][name])})
    with pytest.raises(ValueError, match=f"model.safetensors: .*{reason}"):
        sv.load(path)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("format", "3", "format version 3, which is newer than version 2 .* upgrade"),
        ("format", "one", 'format version "one"'),
        ("format", None, "sievelet pack"),
        ("kind", "tree", 'holds a "tree"'),
        ("entries", None, 'has no "sievelet.entries"'),
        ("entries", "[]", "is a list of 0; expected one weight"),
        ("entries", '[{"name": 1}]', r'entries\[0\]\["name"\] is 1; expected a string'),
        ("entries", "[" * 100_000, "nests more than"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_inconsistent_metadata_is_refused(path, sparse, key, value, reason):
    sv.save(path, sparse)
    rewrite(path, metadata={f"sievelet.{key}": value})
    with pytest.raises(ValueError, match=reason):
        sv.load(path)


def raw_file(body, **tensors):
    entries = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        for name, (dtype, shape, offsets) in tensors.items()
    }
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + bytes(body)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (raw_file(4, a=("U8", [2**50], [0, 2**50])), "is truncated"),
        (raw_file(4, a=("U8", [2**40, 2**40], [0, 4])), "more elements than a file can hold"),
        (raw_file(4, a=("F32", [2], [0, 4])), "has 4 bytes, but its type and shape take 8"),
        (raw_file(4, a=("U8", [2**60 - 1], [0, 4])), f"shape take {2**60 - 1}"),
        (raw_file(4, a=("U8", [-4], [0, 4])), "is -4; expected a whole number"),
        (raw_file(4, a=("Q4", [4], [0, 4])), 'is "Q4"; expected a type'),
        (raw_file(4, a=("U8", [4], [0, 4]), b=("U8", [4], [0, 4])), "inside another"),
        (raw_file(6, a=("U8", [4], [2, 6])), "after a gap"),
        (raw_file(6, a=("U8", [4], [0, 4])), "2 bytes after its last tensor"),
        (struct.pack("<Q", 2**63) + b"{}", "claims a header of"),
        (struct.pack("<Q", 2) + b"{]", "not valid JSON"),
        (b"PK\x03\x04 as torch.save writes", "is not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_safetensors_refuses_is_refused(path, content, reason):
    path.write_bytes(content)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load_file(path)
    with pytest.raises(ValueError, match=reason):
        sv.load(path)


def test_a_failed_save_leaves_the_old_file(path, sparse):
    sv.save(path, sparse)
    before = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(ValueError, match="cannot be written: File too large"):
            sv.save(path, {"large": np.zeros(1 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_bad_arguments(path, sparse):
    with pytest.raises(TypeError, match="obj is a list"):
        sv.save(path, [sparse])
    with pytest.raises(TypeError, match="obj has the key 1"):
        sv.save(path, {1: sparse})
    with pytest.raises(TypeError, match=r"obj\['a'\] is a str"):
        sv.save(path, {"a": "text"})
    with pytest.raises(TypeError, match="path is a Weight"):
        sv.save(sparse, path)
    with pytest.raises(ValueError, match="cannot be written: No such file"):
        sv.save(path / "below", sparse)
    with pytest.raises(ValueError, match="cannot be read: No such file"):
        sv.load(path)
    with pytest.raises(ValueError, match="cannot be read: Is a directory"):
        sv.load(path.parent)
    sv.save(path, sparse)
    with pytest.raises(ValueError, match=r"^device is"):
        sv.load(path, "tpu")
