"""`from_onnx` on norms, in each way that exporters and optimizers write them."""

import numpy as np
import onnxruntime
import pytest

import sievelet as sv
from onnx_support import FORMS, Builder, kernels, quantize, run
from test_onnx import floats


def runtime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return dict(
        zip([one.name for one in session.get_outputs()], session.run(None, feeds), strict=True)
    )


def mean(b, x, axis=-1):
    return b.ReduceMean(x, axes=[axis]) if b.opset < 18 else b.ReduceMean(x, [axis])


def spelled_layer_norm(b, x, weight, bias, axis=-1):
    centred = b.Sub(x, mean(b, x, axis))
    deviation = b.Sqrt(b.Add(mean(b, b.Pow(centred, 2.0), axis), 0.01))
    return b.Add(b.Mul(b.Div(centred, deviation), weight), bias)


def spelled_rms_norm(b, x, weight, bias):
    return b.Mul(weight, b.Mul(x, b.Div(1.0, b.Sqrt(b.Add(0.01, mean(b, b.Mul(x, x), 2))))))


@pytest.mark.parametrize(
    ("opset", "norm"),
    [
        (11, spelled_layer_norm),
        (18, spelled_layer_norm),
        (14, spelled_rms_norm),
        (17, lambda b, x, weight, bias: b.LayerNormalization(x, weight, bias, epsilon=0.01)),
        (17, lambda b, x, weight, bias: b.LayerNormalization(x, weight, axis=2)),
        (17, lambda b, x, weight, bias: b.SimplifiedLayerNormalization(x, weight, epsilon=0.01)),
        (23, lambda b, x, weight, bias: b.RMSNormalization(x, weight, epsilon=0.01)),
    ],
)
def test_a_residual_and_its_norm_are_one_kernel(rng, device, tmp_path, opset, norm):
    b = Builder(opset)
    y = norm(b, b.Add("x", "r"), *floats(rng, 2, 24))
    path = b.save(tmp_path / "model.onnx", dict.fromkeys("xr", ("batch", "tokens", 24)), [y])
    graph = sv.from_onnx(path, device=device)
    assert len(kernels(graph)) == 1
    feeds = {name: floats(rng, 2, 5, 24) for name in "xr"}
    np.testing.assert_allclose(run(graph, feeds)[y], runtime(path, feeds)[y], atol=1e-5)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_optimizers_norms_give_their_sum_too(rng, device, tmp_path, op):
    b = Builder()
    parameters = floats(rng, 2 if "Simplified" in op else 3, 24)
    y, _, _, total = getattr(b, op)("x", "r", *parameters, outputs=4, domain="com.microsoft")
    b.nodes[-1].output[1:3] = "", ""
    path = b.save(tmp_path / "model.onnx", dict.fromkeys("xr", (2, 5, 24)), [y, total])
    feeds = {name: floats(rng, 2, 5, 24) for name in "xr"}
    got, expected = run(sv.from_onnx(path, device=device), feeds), runtime(path, feeds)
    for name in (y, total):
        np.testing.assert_allclose(got[name], expected[name], atol=1e-5)


def test_a_norm_over_several_axes(rng, device, tmp_path):
    b = Builder()
    y = b.LayerNormalization("x", *floats(rng, 2, 5, 6), axis=1)
    path = b.save(tmp_path / "model.onnx", {"x": ["batch", 5, 6]}, [y])
    feeds = {"x": floats(rng, 3, 5, 6)}
    got = run(sv.from_onnx(path, device=device), feeds)
    np.testing.assert_allclose(got[y], runtime(path, feeds)[y], atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_a_quantized_block_with_its_norm(rng, device, tmp_path, form):
    b = Builder()
    hidden = b.MatMul(b.LayerNormalization("x", *floats(rng, 2, 32)), floats(rng, 32, 32) / 8)
    y = b.LayerNormalization(b.Add(hidden, "x"), *floats(rng, 2, 32))
    feeds = {"x": floats(rng, 9, 32)}
    source = b.save(tmp_path / "float.onnx", {"x": ["tokens", 32]}, [y])
    path = quantize(source, tmp_path / "model.onnx", form, [feeds])
    got, expected = run(sv.from_onnx(path, device=device), feeds)[y], runtime(path, feeds)[y]
    assert np.mean(np.abs(got - expected) < 1e-5) > 0.85  # a tie may spoil one token


def test_what_is_no_such_norm_is_refused(rng, tmp_path):
    b = Builder()
    across = spelled_layer_norm(b, "x", *floats(rng, 2, 6), axis=0)
    _, means = b.LayerNormalization("x", floats(rng, 6), outputs=2)
    path = b.save(tmp_path / "model.onnx", {"x": [5, 6]}, [across, means])
    with pytest.raises(ValueError, match="a norm over axis 0; expected the last axis"):
        sv.from_onnx(path, outputs=[across])
    with pytest.raises(ValueError, match=r"'LayerNormalization' node .* is not supported"):
        sv.from_onnx(path, outputs=[means])
