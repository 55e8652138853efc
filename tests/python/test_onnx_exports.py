"""`from_onnx` on what exporters and optimizers write."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

import sievelet as sv
from onnx_support import Builder, kernels, quantize, run
from test_onnx import assert_agrees, block, bytes_, floats

CONTRIB = {"domain": "com.microsoft"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def assert_agrees_with_runtime(graph, path, feeds, tolerance=2e-5):
    expected = onnxruntime.InferenceSession(path).run(None, feeds)
    for got, wanted in zip(run(graph, feeds).values(), expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def size(b, x, axis):
    return b.Unsqueeze(b.Gather(b.Shape(x), axis), [0])


def joined(b, *parts):
    return b.Concat(*parts, axis=0)


#: Each makes a Reshape's target for x, which is [batch, tokens, 6].
TARGETS = {
    "view(size(0), -1)": lambda b: joined(b, size(b, "x", 0), [-1]),
    "heads": lambda b: joined(b, b.Shape("x", end=-1), [2], b.Div(size(b, "x", -1), 2)),
    "rows": lambda b: joined(b, b.Mul(size(b, "x", 0), size(b, "x", 1)), [-1]),
    "a slice": lambda b: joined(b, [-1], b.Slice(b.Shape("x"), [1], [2**62])),
    "a product": lambda b: joined(b, b.ReduceProd(b.Shape("x", start=1)), size(b, "x", 0)),
    "casts": lambda b: b.Cast(b.Cast(b.Shape("x"), to=TensorProto.INT32), to=TensorProto.INT64),
    "one twice": lambda b: joined(b, *[b.Sub(size(b, "x", 2), 5)] * 2, [-1]),
}


@pytest.mark.parametrize("target", TARGETS)
def test_a_reshape_to_a_computed_shape(rng, device, path, target):
    b = Builder(21)
    b.save(path, {"x": ["batch", "tokens", 6]}, [b.Relu(b.Reshape("x", TARGETS[target](b)))])
    graph = sv.from_onnx(path, device=device)
    for shape in ((3, 4, 6), (1, 5, 6)):
        assert_agrees(graph, path, {"x": floats(rng, *shape)})


def test_rows_are_restored_from_the_shape_of_an_earlier_tensor(rng, path):
    b = Builder()
    y = b.Gemm(b.Reshape("x", [-1, 6]), floats(rng, 6, 5))
    y = b.Reshape(y, joined(b, size(b, "x", 0), size(b, "x", 1), [-1]))
    graph = sv.from_onnx(b.save(path, {"x": [None, None, 6]}, [y]))
    assert_agrees(graph, path, {"x": floats(rng, 3, 4, 6)})


def test_an_open_extent_is_no_number(path):
    b = Builder()
    b.save(path, {"x": ["n"]}, [b.Div("x", b.Cast(b.Shape("x"), to=TensorProto.FLOAT))])
    with pytest.raises(ValueError, match="'shape0:0' holds an open extent"):
        sv.from_onnx(path)


def integer_to_float(b, rng, swapped):
    q, scale, zero_point = b.DynamicQuantizeLinear("x", outputs=3)
    scales = [scale, abs(floats(rng, 5)) / 99][:: -1 if swapped else 1]
    weight, bias = bytes_(rng, 32, 5) // 2, floats(rng, 5)
    return b.MatMulIntegerToFloat(q, weight, *scales, zero_point, "", bias, **CONTRIB)


def few_bits(b, rng, bits, has_zero_points):
    packed = rng.integers(256, size=(5, 2, 2 * bits), dtype=np.uint8)
    zero_points = rng.integers(256, size=5 * bits // 4, dtype=np.uint8) if has_zero_points else ""
    sizes = {"K": 32, "N": 5, "bits": bits, "block_size": 16}
    return b.MatMulNBits("x", packed, floats(rng, 10) / 99, zero_points, **sizes, **CONTRIB)


#: Each makes an output of x, which is [7, 32]. Weights have 7 bits, or the runtime's sums saturate.
FUSED = {
    "DynamicQuantizeMatMul": lambda b, rng: b.DynamicQuantizeMatMul(
        "x",
        bytes_(rng, 32, 5) // 2,
        abs(floats(rng, 5)) / 99,
        bytes_(rng, 5) // 9,
        floats(rng, 5),
        **CONTRIB,
    ),
    "MatMulIntegerToFloat": lambda b, rng: integer_to_float(b, rng, False),
    "MatMulIntegerToFloat, swapped": lambda b, rng: integer_to_float(b, rng, True),
    "QuickGelu": lambda b, rng: b.QuickGelu(b.QuickGelu("x", **CONTRIB), alpha=-3.0, **CONTRIB),
    "BiasGelu": lambda b, rng: b.BiasGelu("x", floats(rng, 32), **CONTRIB),
    "FastGelu": lambda b, rng: b.FastGelu(b.FastGelu("x", floats(rng, 32), **CONTRIB), **CONTRIB),
    "FusedMatMul": lambda b, rng: b.FusedMatMul(
        "x", floats(rng, 5, 32), alpha=0.25, transA=0, transB=1, transBatchA=0, **CONTRIB
    ),
    "FusedGemm": lambda b, rng: b.FusedGemm(
        "x",
        floats(rng, 5, 32),
        floats(rng, 5),
        transB=1,
        beta=2.0,
        activation="LeakyRelu",
        activation_alpha=0.3,
        **CONTRIB,
    ),
    "4 bits": lambda b, rng: few_bits(b, rng, 4, True),
    "4 bits, centred": lambda b, rng: few_bits(b, rng, 4, False),
    "8 bits": lambda b, rng: few_bits(b, rng, 8, True),
}


@pytest.mark.parametrize("case", FUSED)
def test_fused_nodes(rng, device, path, case):
    b = Builder()
    b.save(path, {"x": [None, 32]}, [FUSED[case](b, rng)])
    assert_agrees_with_runtime(sv.from_onnx(path, device=device), path, {"x": floats(rng, 7, 32)})


def test_fused_nodes_that_the_runtime_has_only_for_gpus(rng, path):
    b, x, weight, bias = Builder(), floats(rng, 7, 6), floats(rng, 6, 6), floats(rng, 6)
    y = b.BiasAdd(b.GemmFastGelu("x", weight, bias, **CONTRIB), bias, "x", **CONTRIB)
    (got,) = sv.from_onnx(b.save(path, {"x": [None, 6]}, [y])).run({"x": x}).values()
    h = x @ weight + bias
    gelu = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
    np.testing.assert_allclose(got, gelu + bias + x, atol=1e-5)


@pytest.mark.parametrize("activation", ["gelu, as PyTorch", "silu", "relu"])
@pytest.mark.parametrize("form", ["float", "dynamic"])
def test_what_the_optimizer_saves_fuses_as_the_plain_model_does(rng, path, form, activation):
    block(rng, path, activation, gemm=form == "float")
    if form == "dynamic":
        quantize(path, path, form, None, reduce_range=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimized := path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    assert any(node.domain == "com.microsoft" for node in onnx.load(optimized).graph.node)
    graph = sv.from_onnx(optimized)
    assert len(kernels(graph)) == len(kernels(sv.from_onnx(path)))
    x = floats(rng, 9, 24) if form == "float" else floats(rng, 1, 9, 24)
    assert_agrees_with_runtime(graph, optimized, {"x": x}, 2e-5 if form == "float" else 0.02)


def test_quick_gelu_joins_its_product_and_its_table(rng, path):
    b = Builder()
    y = b.QuickGelu(b.MatMul("x", floats(rng, 6, 5)), **CONTRIB)
    y = b.DequantizeLinear(b.QuantizeLinear(y, 0.05, np.int8(0)), 0.05, np.int8(0))
    graph = sv.from_onnx(b.save(path, {"x": [None, 6]}, [b.QuickGelu(y, **CONTRIB)]))
    assert len(kernels(graph)) == 1
    assert_agrees_with_runtime(graph, path, {"x": floats(rng, 7, 6)})


@pytest.mark.parametrize(
    ("scale", "output_dtype"), [("float16", TensorProto.FLOAT), ("float32", TensorProto.FLOAT16)]
)
def test_output_dtype(device, path, scale, output_dtype):
    b = Builder(23)
    scale = np.array(1001 if scale == "float16" else 0.1, scale)  # the first overflows float16
    y = b.DequantizeLinear("q", scale, output_dtype=output_dtype)
    b.save(path, {"q": [None, 3]}, [y, b.Softmax(y), b.Neg(y)], "int8")
    feeds = {"q": np.array([[3, -7, 127], [70, -2, 70]], np.int8)}
    assert_agrees(sv.from_onnx(path, device=device), path, feeds, tolerance=1e-3)


def test_float16_gemm_with_alpha_and_beta(rng, device, path):
    b = Builder()
    y = b.Gemm(
        "x", floats(rng, 6, 5).astype("f2"), floats(rng, 5).astype("f2"), alpha=0.5, beta=2.0
    )
    graph = sv.from_onnx(b.save(path, {"x": [None, 6]}, [y], "float16"), device=device)
    assert_agrees(graph, path, {"x": floats(rng, 3, 6).astype("f2")}, tolerance=2**-8)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b: b.QuantizeLinear("x", 0.1, precision=10), "precision is float16"),
        (lambda b: b.QuantizeLinear("x", 0.1, np.int8(0), output_dtype=2), "output_dtype is uint8"),
        (lambda b: b.Softmax("x", opset=11), "'softmax0': .*opset"),
        (lambda b: b.Relu("x", __slope=0.5), "the attribute '__slope' is not supported"),
        (lambda b: b.Gelu("x", approximate="tanh", **CONTRIB), "the attribute 'approximate'"),
        (lambda b: b.FusedMatMul("x", np.eye(4, dtype="f"), transA=1, **CONTRIB), "'transA'"),
        (
            lambda b: b.FusedGemm("x", np.eye(4, dtype="f"), activation="Elu", **CONTRIB),
            "FusedGemm",
        ),
        (lambda b: b.Add("x", b.Add(np.ones((9000, 1), "f"), np.ones(9000, "f"))), "the limit"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(path, build, reason):
    b = Builder(23)
    with pytest.raises(ValueError, match=reason):
        sv.from_onnx(b.save(path, {"x": [4, 4]}, [build(b)]))


def test_each_constant_is_worked_out_once_and_without_recursion(rng, path):
    b, start = Builder(), floats(rng, 100)
    t = b.constant(start)
    for _ in range(60):
        t = b.Add(t, t)
    for _ in range(1100):
        t = b.Identity(t)
    (got,) = sv.from_onnx(b.save(path, {"x": [100]}, [b.Mul("x", t)])).run({"x": start}).values()
    assert np.array_equal(got, start * start * np.float32(2**60))


@pytest.fixture
def external(rng, path):
    """A model whose Constant node has its data in the file `data`."""
    b = Builder()
    weight = b.Constant(value=numpy_helper.from_array(floats(rng, 32, 32), "weight"))
    options = {"save_as_external_data": True, "location": "data", "convert_attribute": True}
    return b.save(path, {"x": [None, 32]}, [b.MatMul("x", weight)], **options)


def test_external_data_of_a_constant_node(rng, external):
    assert_agrees(sv.from_onnx(external), external, {"x": floats(rng, 3, 32)})


def test_links_are_followed_only_to_the_real_models_folder(rng, external):
    (snapshot := external.with_name("snapshot")).mkdir()
    (snapshot / "data").symlink_to("../data")
    (snapshot / "linked.onnx").symlink_to(f"../{external.name}")
    (snapshot / "copied.onnx").write_bytes(external.read_bytes())
    assert_agrees(sv.from_onnx(snapshot / "linked.onnx"), external, {"x": floats(rng, 3, 32)})
    with pytest.raises(ValueError, match="expected real files in one folder"):
        sv.from_onnx(snapshot / "copied.onnx")
