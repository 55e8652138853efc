"""`from_onnx` on convolutional networks, against ONNX Runtime and ONNX's reference evaluator."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.quantization import QuantType

import sievelet as sv
from onnx_support import Builder, kernels, quantize, reference, run
from support import random_bytes
from test_onnx import floats
from test_onnx_norms import runtime


def resnet(rng, path):
    """A stem, a block, a block with a strided shortcut, and a head, as PyTorch exports them."""
    b = Builder()

    def conv(x, channels, features, size, stride=1):
        weight = floats(rng, features, channels, size, size) / (channels * size**2 / 2) ** 0.5
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return b.Conv(x, weight, floats(rng, features) / 4, group=1, dilations=[1, 1], **window)

    x = b.Relu(conv("x", 3, 16, 7, 2))
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=0)
    x = b.Relu(b.Add(conv(b.Relu(conv(x, 16, 16, 3)), 16, 16, 3), x))
    x = b.Relu(b.Add(conv(b.Relu(conv(x, 16, 24, 3, 2)), 24, 24, 3), conv(x, 16, 24, 1, 2)))
    means = b.Flatten(b.GlobalAveragePool(x))
    y = b.Gemm(means, floats(rng, 10, 24), floats(rng, 10), transB=1)
    return b.save(path, {"x": ["batch", 3, "height", "width"]}, [y]), y


def quantized_resnet(rng, folder, form, **options):
    source, y = resnet(rng, folder / "float.onnx")
    feeds = {"x": floats(rng, 4, 3, 32, 32)}
    # Without VNNI, ONNX Runtime's sums of full-range bytes saturate.
    return quantize(source, folder / "model.onnx", form, [feeds], reduce_range=True, **options), y


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("QDQ", {}),
        ("QDQ", {"per_channel": True, "activation_type": QuantType.QUInt8}),
        ("QDQ", {"extra_options": {"ActivationSymmetric": True}}),
        ("QOperator", {"per_channel": True, "activation_type": QuantType.QUInt8}),
        ("dynamic", {"weight_type": QuantType.QUInt8}),
    ],
)
def test_a_resnet_imports_whole(rng, device, tmp_path, form, options):
    path, y = quantized_resnet(rng, tmp_path, form, **options)
    graph = sv.from_onnx(path, device=device)
    heads = [line.split()[3] for line in kernels(graph)]
    expected = ["conv2d", "max_pool2d", *["conv2d"] * 5, "global_average_pool", "linear"]
    assert [head for head in heads if head != "quantize_dynamic"] == expected
    for shape in ((4, 3, 32, 32), (1, 3, 45, 23)):
        feeds = {"x": floats(rng, *shape)}
        wanted = runtime(path, feeds)[y]
        # A byte that falls on the other side of a tie may move a logit by one of its 255 steps.
        np.testing.assert_allclose(run(graph, feeds)[y], wanted, atol=np.ptp(wanted) / 150)


def test_the_command_runs_a_saved_resnet(rng, tmp_path):
    path, y = quantized_resnet(rng, tmp_path, "QDQ")
    graph, x = sv.from_onnx(path), floats(rng, 2, 3, 20, 31)
    sv.save(tmp_path / "resnet.safetensors", graph)
    np.save(tmp_path / "x.npy", x)
    command = [Path(sv.__file__).parent / "bin" / "sievelet", "run", "resnet.safetensors", "x.npy"]
    subprocess.run([*command, "-o", "y.npy", "--device", "cpu"], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "y.npy"), graph.run({"x": x})[y])


WINDOWS = [
    {},
    {"pads": [2, 0, 1, 1], "strides": [2, 3], "dilations": [2, 1]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 1]},
    {"auto_pad": "SAME_LOWER", "strides": [3, 2]},
    {"auto_pad": "VALID", "strides": [2, 2]},
]


@pytest.mark.parametrize("window", WINDOWS)
def test_integer_convolutions_and_pools_are_exact(rng, device, tmp_path, window):
    b = Builder()
    weight = random_bytes(rng, (5, 3, 3, 2), "uint8")
    sums = b.ConvInteger("x", weight, np.uint8(9), np.uint8(131), **window)
    pooled = b.MaxPool("x", kernel_shape=[3, 2], ceil_mode=int("pads" in window), **window)
    path = b.save(tmp_path / "model.onnx", {"x": ["batch", 3, 10, 9]}, [sums, pooled], "uint8")
    feeds = {"x": random_bytes(rng, (2, 3, 10, 9), "uint8")}
    np.testing.assert_equal(run(sv.from_onnx(path, device=device), feeds), runtime(path, feeds))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_qlinear_conv_is_the_evaluators(rng, device, tmp_path, dtype):
    b = Builder()
    zero, scales = np.array(5, dtype), np.float32([1, 2, 4, 8]) / 512
    weight = (random_bytes(rng, (4, 3, 2, 2), "int8"), scales, np.int8([0, 0, 0, 0]))
    y = b.QLinearConv("x", 0.25, zero, *weight, 1.0, zero, np.int32([9, -900, 0, 77]), pads=[1] * 4)
    path = b.save(tmp_path / "model.onnx", {"x": [2, 3, 5, 6]}, [y], dtype)
    feeds = {"x": random_bytes(rng, (2, 3, 5, 6), dtype)}
    got, expected = run(sv.from_onnx(path, device=device), feeds)[y], reference(path, feeds)[y]
    assert np.abs(got.astype(int) - expected).max() <= 1
    assert np.mean(got == expected) > 0.99


@pytest.mark.parametrize(
    "pool",
    [
        lambda b, x: b.ReduceMean(x, [-1, -2]),
        lambda b, x: b.ReduceMean(x, [2, 3], keepdims=0),
        lambda b, x: b.AveragePool(x, kernel_shape=[4, 5]),
    ],
)
def test_other_ways_to_write_a_head(rng, device, tmp_path, pool):
    b = Builder(18)
    y = pool(b, b.BatchNormalization("x", *floats(rng, 3, 6), rng.random(6, np.float32)))
    path = b.save(tmp_path / "model.onnx", {"x": ["batch", 6, 4, 5]}, [y])
    feeds = {"x": floats(rng, 2, 6, 4, 5)}
    got = run(sv.from_onnx(path, device=device), feeds)
    np.testing.assert_allclose(got[y], runtime(path, feeds)[y], atol=1e-5)
    assert got[y].shape == runtime(path, feeds)[y].shape


def bytes_of(b, x):
    return b.DequantizeLinear(b.QuantizeLinear(x, 0.1), 0.1)


def weight_of(b, *shape, **attributes):
    return b.DequantizeLinear(np.ones(shape, np.int8), 0.1, **attributes)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda b: b.Conv("x", np.ones((2, 4, 1, 1), np.float32)), "weight 'c0' is not quantized"),
        (lambda b: b.Conv("x", weight_of(b, 2, 4, 1, 1)), "input 'x' is not quantized"),
        (lambda b: b.Conv(bytes_of(b, "x"), weight_of(b, 4, 1, 3, 3), group=4), "group is 4"),
        (
            lambda b: b.Conv(bytes_of(b, "x"), weight_of(b, 2, 4, 3, 3), kernel_shape=[1, 1]),
            r"kernel_shape is \[1, 1\]",
        ),
        (
            lambda b: b.MaxPool("x", kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_UPPER"),
            "expected a fixed height and width",
        ),
        (lambda b: b.MaxPool("x", kernel_shape=[2, 2], outputs=2)[0], "gives its indices too"),
        (lambda b: b.AveragePool("x", kernel_shape=[2, 2]), "covers each image once"),
        (lambda b: b.ReduceMean("x", axes=[1]), r"a mean over the axes \[1\]"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, node, message):
    b = Builder()
    path = b.save(tmp_path / "model.onnx", {"x": [1, 4, "height", 6]}, [node(b)])
    with pytest.raises(ValueError, match=f"node .*{message}"):
        sv.from_onnx(path)
