"""`from_onnx` on small models, against ONNX's reference evaluator."""

import math
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType

import sievelet as sv
from onnx_support import FORMS, Builder, kernels, last_step, quantize, reference, run
from support import crowded_boxes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_agrees(graph, model, feeds, opset=None, tolerance=2e-5):
    expected = reference(model, feeds, list(graph.outputs), opset)
    for fuse in (True, False):
        for name, got in run(graph, feeds, fuse=fuse).items():
            assert graph.outputs[name][1] == expected[name].dtype.name
            assert got.shape == expected[name].shape
            np.testing.assert_allclose(got, expected[name], rtol=tolerance, atol=tolerance)


def tanh_curve(b, x, cube):
    return b.Add(b.Tanh(b.Mul(b.Add(x, b.Mul(cube, 0.044715)), math.sqrt(2 / math.pi))), 1.0)


ACTIVATIONS = {
    "gelu, as PyTorch": lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0)), 0.5),
    "gelu, half first": lambda b, x: b.Mul(b.Mul(x, 0.5), b.Add(1.0, b.Erf(b.Mul(0.5**0.5, x)))),
    "gelu, x last": lambda b, x: b.Mul(b.Div(b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0), 2.0), x),
    "gelu_tanh, as GPT-2": lambda b, x: b.Mul(b.Mul(x, 0.5), tanh_curve(b, x, b.Pow(x, 3.0))),
    "gelu_tanh, as PyTorch": lambda b, x: b.Mul(
        0.5, b.Mul(x, tanh_curve(b, x, b.Mul(x, b.Mul(x, x))))
    ),
    "silu": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "relu": lambda b, x: b.Relu(x),
    "leaky_relu": lambda b, x: b.LeakyRelu(x, alpha=0.2),
    "clamp": lambda b, x: b.Clip(x, 0.0, 1.5),
}


def block(rng, path, activation, gemm=False):
    b = Builder()

    def layer(x, depth, features):
        weight, bias = floats(rng, depth, features) / depth**0.5, floats(rng, features)
        return b.Gemm(x, weight.T, bias, transB=1) if gemm else b.Add(bias, b.MatMul(x, weight))

    y = b.Add(layer(ACTIVATIONS[activation](b, layer("x", 24, 70)), 70, 24), "x")
    return b.save(path, {"x": ["tokens", 24] if gemm else ["batch", "tokens", 24]}, [y])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_float_block_is_two_kernels(rng, device, path, activation):
    graph = sv.from_onnx(block(rng, path, activation), device=device)
    assert graph.inputs == {"x": (("batch", "tokens", 24), "float32")}
    first, _ = kernels(graph)
    assert re.search(rf'%\d+ {activation.partition(",")[0]} "', first)
    assert_agrees(graph, path, {"x": floats(rng, 2, 5, 24)})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("activation", "gemm", "per_channel", "activation_type", "weight_type"),
    [
        ("gelu, as PyTorch", False, False, QuantType.QInt8, QuantType.QInt8),
        ("gelu, half first", True, True, QuantType.QUInt8, QuantType.QInt8),
        ("gelu_tanh, as GPT-2", False, True, QuantType.QUInt8, QuantType.QUInt8),
        ("silu", True, False, QuantType.QUInt8, QuantType.QUInt8),
        ("relu", True, True, QuantType.QInt8, QuantType.QInt8),
        ("leaky_relu", False, True, QuantType.QUInt8, QuantType.QInt8),
    ],
)
def test_each_form_agrees_and_fuses(
    rng, device, path, form, activation, gemm, per_channel, activation_type, weight_type
):
    feeds = {"x": floats(rng, 40, 24) if gemm else floats(rng, 4, 10, 24)}
    options = {"activation_type": activation_type, "weight_type": weight_type}
    quantize(
        block(rng, path, activation, gemm), path, form, [feeds], per_channel=per_channel, **options
    )
    graph = sv.from_onnx(path, device=device)
    # Each product, and a quantizing before the first, or if it is dynamic before both.
    assert len(kernels(graph)) == (4 if form == "dynamic" else 3), graph.explain()

    ((name, expected),) = reference(path, feeds, opset=21).items()
    # A value that lies on a tie to within float32's rounding may go to either side.
    step = 0.02 if form == "dynamic" else last_step(onnx.load(path), name)
    for fuse in (False, True):
        got = run(graph, feeds, fuse=fuse)[name]
        assert np.abs(got - expected).max() <= 1.001 * step
        assert np.mean(np.abs(got - expected) > 1e-5) < 0.03

    sv.save(path, graph)
    assert np.array_equal(run(sv.load(path, device), feeds)[name], got)


def test_tensors_that_exist_only_as_bytes_have_both_names(rng, path):
    feeds = {"x": floats(rng, 1, 9, 24)}
    quantize(block(rng, path, "silu"), path, "QOperator", [feeds])
    hidden, last = "mul3:0", "matmul4:0"
    q, expected = reference(path, feeds, [f"{hidden}_quantized", f"{last}_quantized"], 21).values()
    graph = sv.from_onnx(path, [f"{hidden}_quantized"], [f"{last}_quantized"])
    assert len(kernels(graph)) == 1
    assert np.array_equal(graph.run({f"{hidden}_quantized": q})[f"{last}_quantized"], expected)

    middle = sv.from_onnx(path, outputs=[hidden]).run(feeds)
    assert middle[hidden].dtype == np.float32
    (got,) = sv.from_onnx(path, [hidden], [f"{last}_quantized"]).run(middle).values()
    assert np.array_equal(got, expected)


def test_a_quantized_softmax(rng, device, path):
    b, feeds = Builder(), {"x": floats(rng, 20, 6)}
    y = b.Softmax(b.MatMul("x", floats(rng, 6, 5)))
    quantize(b.save(path, {"x": [None, 6]}, [y]), path, "QOperator", [feeds])
    assert "QLinearSoftmax" in [node.op_type for node in onnx.load(path).graph.node]
    assert_agrees(sv.from_onnx(path, device=device), path, feeds, opset=21)


def pair(b, x, scale, zero_point):
    return b.DequantizeLinear(b.QuantizeLinear(x, scale, zero_point), scale, zero_point)


@pytest.mark.parametrize("zero_point", [np.int8(-128), np.int8(9), np.uint8(0), np.uint8(255)])
def test_any_function_of_one_byte_is_exact(device, path, zero_point):
    b = Builder(21)
    x = pair(b, "x", 0.03, zero_point)
    inner = pair(b, b.Erf(x), 0.01, np.int8(3))
    outputs = [b.Mul(b.Softplus(inner), x), b.QuantizeLinear(b.HardSwish(x), 0.02, np.uint8(20))]
    graph = sv.from_onnx(b.save(path, {"x": [None]}, outputs), device=device)
    assert_agrees(graph, path, {"x": np.linspace(-9, 9, 4001, dtype=np.float32)}, tolerance=0)


def rows(rng, count):
    return abs(floats(rng, count)) / 50 + 0.01, rng.integers(-9, 9, count, np.int8)


def bytes_(rng, *shape):
    return rng.integers(-128, 128, shape, np.int8)


def bare_integer_product(b, rng):
    q, scale, zero_point = b.DynamicQuantizeLinear("x", outputs=3)
    sums = b.MatMulInteger(q, bytes_(rng, 6, 5), zero_point, np.int8(2))
    return b.Mul(b.Mul(b.Cast(sums, to=1), scale), 0.01)


#: Each makes an output of x, which is [3, 4, 6].
CASES = {
    "variadic": lambda b, rng: b.Max(b.Sum("x", "x", floats(rng, 6)), b.Min(b.Neg("x")), 0.1),
    "reversed": lambda b, rng: b.Div(2.0, b.Sub(9.0, b.Tanh("x"))),
    "enlarging": lambda b, rng: b.Mul(b.MatMul("x", floats(rng, 6, 2)), floats(rng, 5, 1, 1, 1)),
    "open clip": lambda b, rng: b.Clip(b.Clip("x", "", 0.5), -0.25),
    "crossed clip": lambda b, rng: b.Clip("x", 1.0, -1.0),
    "softmax": lambda b, rng: b.Softmax(b.Softmax("x"), axis=1),
    "reshape": lambda b, rng: b.Reshape("x", [0, -1, 2]),
    "flatten": lambda b, rng: b.Flatten("x", axis=-1),
    "squeeze": lambda b, rng: b.Squeeze(b.Unsqueeze("x", [0, -1]), [4]),
    "cast": lambda b, rng: b.Cast(b.QuantizeLinear("x", 0.1), to=onnx.TensorProto.FLOAT16),
    "identity": lambda b, rng: b.Identity("x"),
    "folded": lambda b, rng: b.Add(
        "x", b.Sqrt(b.Reshape(b.Constant(value_floats=[4.0] * 4), [4, 1]))
    ),
    "gelu node": lambda b, rng: b.Gelu(b.Gelu("x"), approximate="tanh"),
    "gemm": lambda b, rng: b.Gemm(
        b.Flatten("x"), floats(rng, 24, 2), floats(rng, 1, 2), alpha=0.5, beta=-2.0
    ),
    "bytes reshaped": lambda b, rng: pair(
        b, b.Flatten(pair(b, "x", 0.1, np.int8(1))), 0.1, np.int8(1)
    ),
    "weights only": lambda b, rng: b.MatMul(
        "x", b.DequantizeLinear(bytes_(rng, 6, 5), *rows(rng, 5))
    ),
    "scales along K": lambda b, rng: b.MatMul(
        pair(b, "x", 0.1, np.int8(0)), b.DequantizeLinear(bytes_(rng, 6, 6), *rows(rng, 6), axis=0)
    ),
    "transposed bytes": lambda b, rng: b.MatMul(
        pair(b, "x", *rows(rng, 4)),
        b.Transpose(b.DequantizeLinear(bytes_(rng, 6, 6), *rows(rng, 6), axis=0)),
    ),
    "bare integer product": bare_integer_product,
}


@pytest.mark.parametrize("case", CASES)
def test_operators(rng, device, path, case):
    b = Builder(21)
    b.save(path, {"x": ["batch", 4, 6]}, [CASES[case](b, rng)])
    assert_agrees(sv.from_onnx(path, device=device), path, {"x": floats(rng, 3, 4, 6)})


def test_softmax_before_opset_13_flattens(rng, path):
    b = Builder(11)
    graph = sv.from_onnx(b.save(path, {"x": [None, 4, 6]}, [b.Softmax("x")]))
    x = floats(rng, 3, 4, 6)
    (got,) = graph.run({"x": x}).values()
    np.testing.assert_allclose(got, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), rtol=1e-5)


def test_a_float16_model(rng, device, path):
    b = Builder()
    y = b.Relu(b.Add(b.MatMul("x", floats(rng, 6, 5).astype("f2")), np.float16(0.5)))
    graph = sv.from_onnx(b.save(path, {"x": [None, 6]}, [y], "float16"), device=device)
    assert_agrees(graph, path, {"x": floats(rng, 3, 6).astype("f2")}, tolerance=2**-9)


@pytest.mark.parametrize(
    "limits", [(), ([5],), ([5], np.float32([0.4])), (2**62, 0.4, 0.5), (5, "", 0.5)]
)
@pytest.mark.parametrize("centres", [0, 1])
def test_non_max_suppression(rng, device, path, limits, centres):
    b = Builder()
    kept = b.NonMaxSuppression("boxes", b.Sigmoid("logits"), *limits, center_point_box=centres)
    b.save(path, {"boxes": ["b", "n", 4], "logits": ["b", 3, "n"]}, [b.Identity(kept)])
    feeds = {"boxes": crowded_boxes(rng, 60)[0].reshape(2, 30, 4), "logits": floats(rng, 2, 3, 30)}
    session = onnxruntime.InferenceSession(path)  # the reference needs all five inputs
    (got,) = run(sv.from_onnx(path, device=device), feeds).values()
    assert np.array_equal(got, session.run(None, feeds)[0])
    assert (len(got) > 0) == bool(limits)


def test_a_shared_sparse_weight_is_packed_once(rng, path):
    weight = floats(rng, 128, 128)
    b = Builder()
    shared = b.constant((weight * sv.prune(weight, 0.75, vector=32)).T / 8)
    graph = sv.from_onnx(
        b.save(path, {"x": [None, 128]}, [b.MatMul(b.MatMul("x", shared), shared)])
    )
    assert_agrees(graph, path, {"x": floats(rng, 3, 128)})
    sv.save(path, graph)
    assert path.stat().st_size < 0.3 * weight.nbytes


@pytest.fixture
def mixed(rng):
    """A layer between nodes that are not supported."""
    b = Builder()
    x = b.Gather(floats(rng, 9, 6), b.Cast("ids", to=onnx.TensorProto.INT64))
    b.ReduceMax(b.Relu(b.Add(b.MatMul(x, floats(rng, 6, 60)), "skip")))
    return lambda path, **options: b.save(
        path, {"ids": ["n"], "skip": ["n", 60]}, ["reducemax5:0"], **options
    )


def test_a_part_between_named_tensors(rng, path, mixed):
    model = onnx.load(mixed(path))
    del model.graph.value_info[:]
    onnx.save(model, path)
    graph = sv.from_onnx(path, ["gather1:0", "skip"], ["relu4:0", "matmul2:0"])
    assert graph.inputs["gather1:0"] == (("n", 6), "float32")
    assert_agrees(graph, path, {"gather1:0": floats(rng, 3, 6), "skip": floats(rng, 3, 60)})

    model.graph.node[1].domain = "elsewhere"
    onnx.save(model, path)
    with pytest.raises(ValueError, match="does not tell how many axes 'gather1:0' has"):
        sv.from_onnx(path, "gather1:0", "matmul2:0")
    graph = sv.from_onnx(path, {"gather1:0": [2, None, 6]}, "matmul2:0")
    assert graph.outputs == {"matmul2:0": ((2, None, 60), "float32")}


def test_external_data(rng, path, mixed):
    mixed(path, save_as_external_data=True, location="weights")
    part = (["gather1:0"], ["matmul2:0"])
    assert_agrees(sv.from_onnx(path, *part), path, {"gather1:0": floats(rng, 3, 6)})
    path.with_name("weights").unlink()
    with pytest.raises(ValueError, match="the initializer 'c1' cannot be read"):
        sv.from_onnx(path, *part)


@pytest.mark.parametrize(
    ("inputs", "outputs", "reason"),
    [
        (None, None, r"the 'Gather' node 'gather1' is not supported, nor .*\['ReduceMax'\]"),
        (["gather1"], None, "inputs holds 'gather1'; .* such as 'gather1:0'"),
        (None, ["y"], "outputs holds 'y'; expected a tensor of the model"),
        (["gather1:0"], ["relu4:0"], "also depend on 'skip'"),
        (["gather1:0", "c1"], ["matmul2:0"], "'matmul2': 'c1' is only known at run time"),
        ({"gather1:0": [1, 7]}, ["matmul2:0"], r"'matmul2': .*x has shape \[1, 7\]"),
    ],
)
def test_errors_name_their_cause(path, mixed, inputs, outputs, reason):
    with pytest.raises(ValueError, match=rf"model\.onnx: .*{reason}"):
        sv.from_onnx(mixed(path), inputs, outputs)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b: b.Erf("x"), "'Erf' node 'erf0' is not supported"),
        (lambda b: b.Mul(b.Mul("x", b.Add(b.Erf(b.Div("x", 1.5)), 1.0)), 0.5), "'Erf' node"),
        (lambda b: b.Gemm("x", np.eye(4, dtype="f"), transA=1), "transA is set"),
        (lambda b: b.MatMul("x", np.ones((2, 4, 4), "f")), "expected a matrix"),
        (lambda b: b.QuantizeLinear("x", 0.1, np.int16(0)), "'quantizelinear0': .*int16"),
        (lambda b: b.Add(*[b.QuantizeLinear("x", 0.1)] * 2), "is uint8; expected float32"),
        (lambda b: b.Flatten(b.NonMaxSuppression("x", "x")), "expected that as an output"),
        (lambda b: b.NonMaxSuppression("x", "x", 3, "x"), "'x' is only known at run time"),
    ],
)
def test_what_cannot_be_computed_is_refused(path, build, reason):
    b = Builder(21)
    with pytest.raises(ValueError, match=reason):
        sv.from_onnx(b.save(path, {"x": [4, 4, 4]}, [build(b)]))


def test_damaged_files_raise_value_errors(rng, path):
    b = Builder(21)
    weight = b.DequantizeLinear(bytes_(rng, 2, 2), 0.1, np.int8(0))
    y = ACTIVATIONS["gelu, as PyTorch"](b, b.Gemm(pair(b, "x", 0.1, np.int8(0)), weight))
    whole = b.save(path, {"x": [None, 2]}, [b.Flatten(y)]).read_bytes()
    damaged = [whole[:length] for length in range(0, len(whole), 16)]
    for position in rng.integers(len(whole), size=300):
        damaged.append(whole[:position] + bytes([rng.integers(128)]) + whole[position + 1 :])
    refused = 0
    for index, content in enumerate(damaged):
        (copy := path.with_name(f"{index}.onnx")).write_bytes(content)
        try:
            sv.from_onnx(copy)
        except ValueError:
            refused += 1
    assert refused > len(damaged) / 2
    with pytest.raises(ValueError, match="cannot be read: No such file"):
        sv.from_onnx(path.with_name("absent"))
