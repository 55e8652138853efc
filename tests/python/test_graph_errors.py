"""What a `Graph` refuses, and how it says so."""

import re

import numpy as np
import pytest

import sievelet as sv

ONES = np.ones((4, 8), np.float32)
W = sv.pack(sv.quantize(ONES, axis=0))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda g, x: g.input("x", [1]), ValueError, 'two inputs are named "x"'),
        (lambda g, x: g.input("y", "n"), TypeError, "shape is 'n'; expected a list"),
        (lambda g, x: g.input("y", [-2]), ValueError, "shape holds -2"),
        (lambda g, x: g.input("y", [1] * 9), ValueError, "more than 8 axes"),
        (lambda g, x: g.input(3, [1]), TypeError, "name is 3; expected a str"),
        (lambda g, x: x + sv.Graph().input("x", [1]), ValueError, "b belongs to another graph"),
        (lambda g, x: x + "1", TypeError, "b is a str; expected a value"),
        (lambda g, x: g.relu(None), TypeError, "x is a NoneType"),
        (lambda g, x: g.add(1, 2), TypeError, "a and b are both numbers"),
        (lambda g, x: x + ONES[:, :3], ValueError, "a has shape [n, 8] and b [4, 3]"),
        (lambda g, x: x + np.ones(8), TypeError, "b is float64; expected float32"),
        (lambda g, x: g.linear(x, ONES), TypeError, "expected a Weight"),
        (lambda g, x: g.linear(g.linear(x, W), W), ValueError, "[n, 4]; expected [..., 8]"),
        (lambda g, x: g.linear(x, W, ONES[0]), ValueError, "bias has shape [8]; expected [4]"),
        (lambda g, x: g.linear(x, W, out_dtype="int8"), TypeError, "dtype is int8"),
        (lambda g, x: g.linear(x, sv.pack(ONES, gate=ONES)), ValueError, "packed with a gate"),
        (lambda g, x: g.linear(x, sv.pack(ONES, dtype="float16")), TypeError, "expected float16"),
        (lambda g, x: g.linear(g.quantize(x, axis=1), W), ValueError, "varies along K"),
        (lambda g, x: g.clamp(x, 2, 1), ValueError, "expected min <= max"),
        (lambda g, x: g.quantize(x, 0.0), ValueError, "expected a positive"),
        (lambda g, x: g.quantize(x, 1.0, 200), ValueError, "-128 to 127"),
        (lambda g, x: g.quantize(x, ONES[0, :3], axis=1), ValueError, "scale has shape [3]"),
        (
            lambda g, x: g.quantize(x, ONES[0]),
            ValueError,
            "scale has shape [8]; expected one number",
        ),
        (lambda g, x: g.dequantize(x), TypeError, "q is float32; expected int8 or uint8"),
        (lambda g, x: g.softmax(x, 2), ValueError, "axis is 2; expected an axis of shape [n, 8]"),
        (lambda g, x: g.reshape(x, ["n", 7]), ValueError, "as many elements as [n, 8]"),
        (lambda g, x: g.reshape(x, ["m", 8]), ValueError, '"m"; expected a symbol of an input'),
        (lambda g, x: g.reshape(x, [-1, -1]), ValueError, "at most one axis left open"),
        (lambda g, x: g.reshape(g.quantize(x, axis=0), [-1]), ValueError, "one for the whole"),
        (lambda g, x: g.slice(x, 1, 4, 9), ValueError, "begin is 4 and end 9"),
        (lambda g, x: g.nms_padded(x, x, 0.5, top_k=-1), ValueError, "top_k is -1"),
        (lambda g, x: g.onnx_nms(x, x), ValueError, "boxes has shape [n, 8]; expected 3 axes"),
        (lambda g, x: g.detect(x, x, background=8), ValueError, "background is 8"),
        (lambda g, x: g.detect(x, x, threshold=1), TypeError, "'threshold'"),
        (lambda g, x: g.set_outputs({}), ValueError, "outputs is empty"),
        (lambda g, x: g.set_outputs([x]), TypeError, "outputs is a list"),
        (lambda g, x: g.set_outputs({"y": 1}), TypeError, 'output "y" is a number'),
        (lambda g, x: g.run({"x": ONES}), ValueError, "expected a call of set_outputs first"),
        (lambda g, x: g.explain(), ValueError, "expected a call of set_outputs first"),
    ],
)
def test_a_bad_node_leaves_the_graph_usable(attempt, error, message):
    g = sv.Graph()
    x = g.input("x", ["n", 8])
    with pytest.raises(error, match=re.escape(message)):
        attempt(g, x)
    g.set_outputs({"y": -x})
    assert (g.run({"x": ONES})["y"] == -1).all()
    with pytest.raises(ValueError, match="every change before set_outputs"):
        g.relu(x)


GOOD = {"x": ONES, "y": ONES[:, :4], "z": ONES[:1, :1]}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("inputs", "keywords", "error", "message"),
    [
        (ONES, {}, TypeError, "inputs is a ndarray; expected a dict of ['x', 'y', 'z']"),
        ({"x": ONES}, {}, ValueError, "inputs has ['x']; expected ['x', 'y', 'z']"),
        (GOOD | {"w": ONES}, {}, ValueError, "expected ['x', 'y', 'z']"),
        (GOOD | {"y": None}, {}, TypeError, 'input "y": the array is a NoneType'),
        (
            GOOD | {"x": np.ones((4, 8))},
            {},
            TypeError,
            '"x": the array is float64; expected float32',
        ),
        (GOOD | {"x": ONES[0]}, {}, ValueError, "shape [8]; expected [n, 8]"),
        (GOOD | {"y": ONES[:3, :4]}, {}, ValueError, 'expected [n, 4] with n = 4, as in "x"'),
        (
            GOOD | {"z": ONES[:3, :1]},
            {},
            ValueError,
            'mul "scale": a has shape [4, 4] and b [3, 1]',
        ),
        (GOOD | {"x": ONES[:1], "y": ONES[:1, :4]}, {}, ValueError, "can be reshaped to [?, 8]"),
        (GOOD, {"out": {"other": ONES}}, ValueError, "out has ['other']; expected some of ['y']"),
        (
            GOOD,
            {"out": {"y": ONES.copy()}},
            ValueError,
            '"y": out has shape [4, 8]; expected [2, 8]',
        ),
        (GOOD, {"out": {"y": ONES[:2]}}, ValueError, "out overlaps an input"),
        (GOOD, {"workspace": np.empty(9, np.uint8)}, ValueError, "workspace has 9 bytes"),
        (GOOD, {"workspace": ONES}, TypeError, "workspace is float32; expected uint8"),
    ],
)
def test_a_bad_call_leaves_the_graph_usable(fuse, inputs, keywords, error, message):
    g = sv.Graph()
    y = g.linear(g.input("x", ["n", 8]), W) + g.input("y", ["n", 4])
    g.set_outputs({"y": g.reshape(g.label(y * g.input("z", [None, 1]), "scale"), [-1, 8])})
    with pytest.raises(error, match=re.escape(message)):
        g.run(inputs, fuse=fuse, **keywords)
    np.testing.assert_allclose(g.run(GOOD, fuse=fuse)["y"], np.full((2, 8), 9), 1e-6)
