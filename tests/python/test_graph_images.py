"""Convolutions and pools in a `Graph`."""

import hashlib
import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import sievelet as sv
from stored import FIXTURES, rewrite, tensors_and_metadata
from support import assert_rounded, host, misaligned, on, random_quantized
from test_graph import floats, kernels


def conv_weight(rng, device, *shape):
    return sv.pack(random_quantized(rng, device, shape, axis=0))


@pytest.mark.sanitize
def test_a_residual_block_is_one_kernel_for_each_convolution(device, rng):
    stem, inner = conv_weight(rng, device, 16, 3, 5, 5), conv_weight(rng, device, 16, 16, 3, 3)
    bias = floats(rng, device, 16)
    g = sv.Graph(device)
    q = g.quantize(g.input("x", ["batch", 3, None, None]), 0.03, 128, dtype="uint8")
    q = g.quantize(g.relu(g.conv2d(q, stem, bias, stride=2, padding=((2, 1), (0, 3)))), 0.2)
    q = g.max_pool2d(q, 3, 2, 1)
    y = g.quantize(g.relu(g.conv2d(q, inner, padding="same") + bias.view(16, 1, 1) + q), 0.9)
    means = g.reshape(g.quantize(g.global_average_pool(y), 0.5), ["batch", 16])
    g.set_outputs({"y": y, "means": means})
    assert kernels(g) == [
        "conv2d relu quantize",
        "max_pool2d",
        "conv2d add add relu quantize",
        "global_average_pool quantize",
    ]
    assert g.outputs["y"] == (("batch", 16, None, None), "int8")

    largest = floats(rng, device, 3, 3, 21, 26)
    workspace = torch.empty(g.workspace({"x": largest}), dtype=torch.uint8, device=device)
    for x in (largest, largest[:1, :, :2, :2], misaligned(largest[1:, :, 4:]), largest[:0]):
        q = sv.quantize(x, 0.03, 128, dtype="uint8")
        epilogue = sv.Epilogue().relu().quantize(0.2)
        q = sv.conv2d(q, stem, bias, epilogue, stride=2, padding=((2, 1), (0, 3)))
        q = sv.Quantized(functional.max_pool2d(q.values.float(), 3, 2, 1).to(torch.int8), 0.2)
        y = sv.conv2d(q, inner, bias, sv.Epilogue().add(q).relu().quantize(0.9), padding=1)
        got = g.run({"x": x}, workspace=workspace)
        assert torch.equal(got["y"], y.values)
        exact = host(y.values.double().mean((2, 3))) * 0.9 / 0.5
        assert (np.abs(host(got["means"]) - exact.clip(-128, 127)) <= 0.501).all()
        apart = g.run({"x": x}, fuse=False)["y"]  # which rounds the bias on its own
        assert (np.abs(host(apart).astype(int) - host(y.values)) <= 1).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_other_nodes_read_and_write_channels_last(device, rng, dtype):
    w, scales = conv_weight(rng, device, 6, 6, 2, 3), floats(rng, device, 6, 1, 1, dtype=dtype)
    g = sv.Graph(device)
    y = g.conv2d(g.input("x", [2, 6, 9, 8], dtype), w, dilation=(2, 1))
    pooled = g.max_pool2d(y, (2, 3), (2, 2), (1, 0), ceil_mode=True)
    q = g.quantize(g.tanh(y * scales), axis=0, dtype="uint8", symmetric=False)
    outputs = {"flat": g.reshape(pooled, [2, -1]), "soft": g.softmax(g.slice(y, 1, 1, 4), 1)}
    g.set_outputs(
        outputs | {"means": g.global_average_pool(y), "sums": g.conv2d(q, w, out_dtype="int32")}
    )
    assert y.shape == (2, 6, 7, 6)
    assert pooled.shape == (2, 6, 4, 3)

    x = floats(rng, device, 2, 6, 9, 8, dtype=dtype)
    y = sv.conv2d(x, w, dilation=(2, 1))
    got = g.run({"x": x})
    pooled = functional.max_pool2d(y, (2, 3), (2, 2), (1, 0), ceil_mode=True)
    assert torch.equal(got["flat"], pooled.flatten(1))
    assert_rounded(host(got["soft"]), host(y[:, 1:4].double().softmax(1)), dtype, 1e-6)
    assert_rounded(host(got["means"]), host(y.double().mean((2, 3), keepdim=True)), dtype, 1e-5)
    plain = sv.Graph(device)
    steps = plain.tanh(plain.input("y", y.shape, dtype) * scales)
    q = plain.quantize(steps, axis=0, dtype="uint8", symmetric=False)
    plain.set_outputs({"sums": plain.conv2d(q, w, out_dtype="int32")})
    assert torch.equal(got["sums"], plain.run({"y": y.contiguous()})["sums"])


def test_an_operand_may_enlarge_a_convolution(device, rng):
    w = conv_weight(rng, device, 4, 2, 3, 3)
    g = sv.Graph(device)
    x, other = g.input("x", [None, 2, 5, 5]), g.input("other", [None, 4, 3, 3])
    g.set_outputs({"y": g.relu(g.conv2d(x, w) + other)})
    assert kernels(g) == ["conv2d add relu"]
    x, other = floats(rng, device, 3, 2, 5, 5), floats(rng, device, 3, 4, 3, 3)
    size = g.workspace({"x": x, "other": other})
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    for images in (x, x[:1]):
        got = g.run({"x": images, "other": other}, workspace=workspace)["y"]
        assert torch.equal(got, (sv.conv2d(images, w) + other).relu())


def test_bad_images_are_refused(rng):
    w, matrix = conv_weight(rng, "cpu", 4, 2, 3, 3), conv_weight(rng, "cpu", 4, 2)
    g = sv.Graph()
    x, small = g.input("x", [1, 2, None, 4]), g.input("small", [1, 2, 2, 4])
    for message, call in {
        r"expected \[N, C, R, S\]": lambda: g.conv2d(x, matrix),
        r"expected \[N, K\]": lambda: g.linear(x, w),
        r"expected \[B, 2, H, W\]": lambda: g.conv2d(g.slice(x, 1, 0, 1), w),
        r"expected \[B, C, H, W\]": lambda: g.global_average_pool(g.reshape(small, [4, 4])),
        r"no output with kernel \(3, 3\)": lambda: g.conv2d(small, w),
        r"stride is \(0, 0\)": lambda: g.max_pool2d(x, 2, 0),
        r"bias has shape \[3\]": lambda: g.conv2d(x, w, np.ones(3, np.float32)),
        "one for each image$": lambda: g.conv2d(g.quantize(x, axis=1), w),
        "one for each image or channel": lambda: g.max_pool2d(g.quantize(x, axis=3), 2),
        "dtype is int32": lambda: g.conv2d(x, w, out_dtype="int32"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    g.set_outputs({"y": g.conv2d(x, w)})
    with pytest.raises(
        ValueError, match=r"conv2d: x has shape \[1, 2, 2, 4\], which gives no output"
    ):
        g.run(dict.fromkeys(["x", "small"], np.ones((1, 2, 2, 4), np.float32)))


def every_image_operator(device):
    """With every attribute away from its default. The fixture images-2 is this graph, saved."""
    values = (np.arange(4 * 3 * 2 * 3) ** 2 % 251 - 125).astype(np.int8).reshape(4, 3, 2, 3)
    w = sv.pack(sv.Quantized(values, np.float32([1, 2, 3, 4]) / 64, axis=0), device=device)
    g = sv.Graph(device)
    x = g.quantize(g.input("x", ["batch", 3, 11, None]), 1 / 32)
    geometry = {"stride": (1, 2), "padding": ((1, 0), (2, 3)), "dilation": (2, 1)}
    y = g.conv2d(x, w, np.float32([1, -1, 2, 0]), **geometry, out_dtype="float16")
    y = g.max_pool2d(y, (3, 2), (2, 1), ((0, 1), (1, 0)), (1, 2), ceil_mode=True)
    g.set_outputs({"y": y, "means": g.global_average_pool(y)})
    return g


def test_images_are_stored_in_format_2(device, rng, tmp_path):
    built, fixture = every_image_operator(device), FIXTURES / "images-2.safetensors"
    assert hashlib.sha256(fixture.read_bytes()).hexdigest()[:16] == "4283b273598ea4fd"
    sv.save(tmp_path / "graph", built)
    inputs = {"x": on(device, rng.normal(size=(2, 3, 11, 9)), "float32")}
    for path in (fixture, tmp_path / "graph"):
        assert tensors_and_metadata(path)[1]["sievelet.format"] == "2"
        torch.testing.assert_close(
            sv.load(path, device).run(inputs), built.run(inputs), rtol=0, atol=0
        )


def test_any_damaged_geometry_is_refused(tmp_path):
    path = tmp_path / "graph"
    sv.save(path, every_image_operator("cpu"))
    graph = json.loads(tensors_and_metadata(path)[1]["sievelet.graph"])
    for node in graph["nodes"]:
        for key in node.keys() & {"kernel_size", "stride", "padding", "dilation"}:
            original = node[key]
            for damaged in ([-1, *original[1:]], [2**62, *original[1:]], original[1:], None):
                node[key] = damaged
                rewrite(path, metadata={"sievelet.graph": json.dumps(graph)})
                with pytest.raises(ValueError, match=r"sievelet\.graph.*(expected|has no)"):
                    sv.load(path)
            node[key] = original
