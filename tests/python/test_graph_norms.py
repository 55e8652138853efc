"""Norms in a `Graph`, and the row kernels that they and activations fuse into."""

import hashlib

import numpy as np
import pytest
import torch
from torch.nn import functional

import sievelet as sv
from stored import FIXTURES, tensors_and_metadata
from support import assert_rounded, host, misaligned, on
from test_graph import floats, kernels


def layer(rng, device, features, depth, rotation=None):
    weight = floats(rng, device, features, depth) / depth**0.5
    return sv.pack(sv.quantize(weight, axis=0, rotation=rotation))


def assert_fusing_changes_nothing(g, inputs):
    fused, apart = (g.run(inputs, fuse=fuse) for fuse in (True, False))
    for name in fused:
        assert torch.equal(fused[name], apart[name]), name


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_is_pytorchs(device, rng, name, dtype):
    weight, bias = floats(rng, device, 2, 72)
    g = sv.Graph(device)
    x, scale = g.input("x", ["batch", None, 72], dtype), g.input("scale", ["batch", 1, 72], dtype)
    norm = getattr(g, name)
    g.set_outputs({"bare": norm(x), "y": norm(x, weight, bias, eps=0.1, scale=scale, shift=-scale)})
    for batch, tokens in [(3, 5), (1, 1), (2, 0)]:
        x, scale = (floats(rng, device, batch, n, 72, dtype=dtype) for n in (tokens, 1))
        got = g.run({"x": misaligned(x) if batch == 1 else x, "scale": scale})
        bare, y = (getattr(functional, name)(x.double(), [72], eps=eps) for eps in (1e-5, 0.1))
        y = (y * weight + bias) * (1 + scale.double()) - scale
        assert_rounded(host(got["bare"]), host(bare), dtype, 2e-6)
        assert_rounded(host(got["y"]), host(y), dtype, 1e-5)


@pytest.mark.sanitize
@pytest.mark.parametrize("rotation", [None, 64])
def test_a_norm_quantizes_once_for_the_layers_after_it(device, rng, rotation):
    g = sv.Graph(device)
    x, residual = (g.input(name, ["batch", "tokens", 128], "float16") for name in "xr")
    total = x + residual
    normed = g.rms_norm(total, floats(rng, device, 128))
    q, k = (g.linear(normed, layer(rng, device, 40, 128, rotation)) for _ in range(2))
    g.set_outputs({"total": total, "q": q, "k": k})
    assert kernels(g) == ["add rms_norm", "linear", "linear"]
    largest = {name: floats(rng, device, 3, 9, 128, dtype="float16") for name in "xr"}
    assert g.explain(largest).count("quantizes each token for") == 2
    assert "pass:" not in g.explain(largest)
    workspace = torch.empty(g.workspace(largest), dtype=torch.uint8, device=device)
    for tokens in (9, 1, 0):
        inputs = {name: array[:, :tokens] for name, array in largest.items()}
        assert_fusing_changes_nothing(g, inputs)
        assert torch.equal(g.run(inputs, workspace=workspace)["k"], g.run(inputs)["k"])


def with_parts(q):
    return {"q": q, "scale": q.scale}


def read_twice(g, w, y):
    return {"y": g.linear(y, w) + y}


def sum_read_before(g, total):
    return {"a": g.relu(total), "b": g.layer_norm(total)}


@pytest.mark.parametrize(
    ("outputs_of", "expected"),
    [
        (lambda g, w, x, r: {"y": g.layer_norm(r + x)}, ["add layer_norm"]),
        (lambda g, w, x, r: {"y": g.layer_norm(x + 1.0)}, ["add", "layer_norm"]),
        (lambda g, w, x, r: sum_read_before(g, x + r), ["add", "relu", "layer_norm"]),
        (lambda g, w, x, r: {"y": g.layer_norm(g.linear(x, w) + r)}, ["linear add", "layer_norm"]),
        (lambda g, w, x, r: read_twice(g, w, g.layer_norm(x)), ["layer_norm", "linear add"]),
        (
            lambda g, w, x, r: {"y": g.quantize(g.rms_norm(x + r), 0.02, 130, dtype="uint8")},
            ["add rms_norm quantize"],
        ),
        (
            lambda g, w, x, r: with_parts(g.quantize(g.layer_norm(x), axis=0)),
            ["layer_norm quantize_dynamic"],
        ),
        (
            lambda g, w, x, r: with_parts(g.quantize(g.layer_norm(x), axis=1)),
            ["layer_norm", "quantize_dynamic"],
        ),
        (
            lambda g, w, x, r: with_parts(g.quantize(g.gelu(x), axis=0)),
            ["gelu quantize_dynamic"],
        ),
        (
            lambda g, w, x, r: with_parts(g.quantize(x * g.silu(r), axis=0)),
            ["silu mul quantize_dynamic"],
        ),
        (lambda g, w, x, r: read_twice(g, w, g.silu(x) * r), ["silu mul", "linear add"]),
    ],
)
def test_what_joins_a_row_kernel(device, rng, outputs_of, expected):
    g = sv.Graph(device)
    x, r = g.input("x", ["tokens", 64]), g.input("r", [None, 64])
    g.set_outputs(outputs_of(g, layer(rng, device, 64, 64), x, r))
    assert kernels(g) == expected
    for rows in (7, 1):
        inputs = {"x": floats(rng, device, 7, 64), "r": floats(rng, device, rows, 64)}
        assert_fusing_changes_nothing(g, inputs)


def test_layers_with_other_rotations_quantize_for_themselves(device, rng):
    g = sv.Graph(device)
    normed = g.layer_norm(g.input("x", [64]))
    weights = [layer(rng, device, 8, 64, rotation) for rotation in (32, None, 32)]
    g.set_outputs({str(index): g.linear(normed, w) for index, w in enumerate(weights)})
    assert g.explain().count("quantizes each token for") == 2
    assert_fusing_changes_nothing(g, {"x": floats(rng, device, 64)})


def test_a_norm_writes_feature_major_for_a_sparse_layer(device, rng):
    weight = floats(rng, device, 32, 128)
    w = sv.pack(sv.quantize(weight * sv.prune(weight, 0.5, vector=8), axis=0), vector=8)
    g = sv.Graph(device)
    g.set_outputs({"y": g.linear(g.layer_norm(g.input("x", [2, None, 128], "float16")), w)})
    inputs = {"x": floats(rng, device, 2, 24, 128, dtype="float16")}
    assert "pass:" not in g.explain(inputs)
    for tokens in (24, 5, 0):
        assert_fusing_changes_nothing(g, {"x": inputs["x"][:, :tokens]})


def test_bad_norms_are_refused():
    g = sv.Graph()
    x, open_x = g.input("x", [2, 8]), g.input("open", [None, None])
    ones = np.ones(7, np.float32)
    for message, call in {
        r"weight has shape \[7\]; expected one that broadcasts": lambda: g.layer_norm(x, ones),
        "bias is a number; expected an array": lambda: g.layer_norm(x, None, 1.0),
        "eps is -1": lambda: g.rms_norm(x, eps=-1),
        "x is int8": lambda: g.rms_norm(g.quantize(x, 0.1)),
        r"x has shape \[\]": lambda: g.layer_norm(g.input("number", [])),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    g.set_outputs({"y": g.layer_norm(open_x, shift=ones)})
    inputs = dict.fromkeys(["x", "open"], np.ones((2, 8), np.float32))
    with pytest.raises(ValueError, match=r"layer_norm: shift has shape \[7\]"):
        g.run(inputs | {"number": np.ones((), np.float32)})


def both_norms(device):
    """The fixture norms-2 is this graph, saved."""
    numbers = np.sin(np.arange(32, dtype=np.float32) ** 2).reshape(4, 8)
    g = sv.Graph(device)
    y = g.layer_norm(g.input("x", ["tokens", 8]), *numbers[:2], eps=0.25, shift=numbers[2])
    g.set_outputs({"y": g.rms_norm(y, eps=0.5, scale=numbers[3])})
    return g


def test_norms_are_stored_in_format_2(device, rng, tmp_path):
    built, fixture = both_norms(device), FIXTURES / "norms-2.safetensors"
    assert hashlib.sha256(fixture.read_bytes()).hexdigest()[:16] == "3c4f1d44dd7a7b80"
    sv.save(tmp_path / "graph", built)
    assert tensors_and_metadata(tmp_path / "graph")[1]["sievelet.format"] == "2"
    inputs = {"x": on(device, rng.normal(size=(3, 8)), "float32")}
    for path in (fixture, tmp_path / "graph"):
        torch.testing.assert_close(sv.load(path, device).run(inputs), built.run(inputs))
