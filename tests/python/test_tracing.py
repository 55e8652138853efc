"""The public functions under PyTorch's tracer, and the operators that they become."""

import functools
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter, EagerAndRecordGraphs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import sievelet as sv
from support import crowded_boxes, on

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def dense(device, rows=24, depth=40, **options):
    return sv.pack(sv.quantize(torch.randn(rows, depth, device=device), axis=0), **options)


def assert_identical(got, expected):
    def parts(results):
        return tree_map_only(sv.Quantized, lambda q: (q._parts, q.axis or ()), results)

    torch.testing.assert_close(parts(got), parts(expected), rtol=0, atol=0, equal_nan=True)


def products(device, rng):
    w = dense(device)
    gated = dense(device, gate=sv.quantize(torch.randn(24, 40, device=device), axis=0))
    floats = torch.randn(24, 40, device=device)
    sparse = sv.pack(floats * sv.prune(floats, 0.5, vector=8, aligned=False))

    def run(x, bias, skip):
        chain = sv.Epilogue().gelu("tanh").sub(skip, reverse=True).clamp(max=2.5).mul(-3)
        rounded = sv.Epilogue().leaky_relu(0.2).add(sv.quantize(skip, 0.1)).quantize(0.05, 3)
        return [
            sv.linear(x, w),
            sv.linear(x[0, 0], w, bias, sv.Epilogue().add(skip)),
            sv.linear(x.half(), w, bias, chain, out_dtype=torch.bfloat16),
            sv.linear(sv.quantize(x, axis=(0, 1)), w, None, rounded),
            sv.linear(x, w, None, sv.Epilogue().quantize(bias.abs() + 0.1, dtype="uint8")),
            sv.linear(sv.quantize(x, 0.1), w, out_dtype="int32"),
            sv.linear(x, gated, bias, sv.Epilogue().gate("silu", bias), transpose_out=True),
            sv.linear(x, w, out=torch.empty_like(skip, dtype=torch.float16)),
            sv.spmm(sparse, x.mT, bias, sv.Epilogue().maximum(skip.mT)),
            sv.spmm(sparse, x.mT, transpose_out=True),
        ]

    return run, [torch.randn(shape, device=device) for shape in [(3, 7, 40), (24,), (3, 7, 24)]]


def quantizing(device, rng):
    def run(x, scale, zero_point):
        given = sv.quantize(x, scale, zero_point, axis=-1, dtype=torch.uint8)
        return [
            given,
            sv.quantize(x),
            sv.quantize(x, axis=0, dtype="uint8"),
            sv.quantize(x, axis=1, dtype="uint8", symmetric=False),
            sv.dequantize(sv.Quantized(given.values, scale * 2, 7, axis=1), "float16"),
        ]

    x, scale = torch.randn(5, 9, device=device), torch.rand(9, device=device) + 0.01
    return run, [x, scale, torch.arange(9, device=device)]


def suppression(device, rng):
    def run(boxes, scores, classes, counts):
        return [
            sv.nms_padded(boxes[0], scores[0], 0.5),
            sv.nms_padded(boxes, scores, 0.5, classes=classes, counts=counts, top_k=20),
            sv.nms_padded(boxes, scores, 0.3, box_format="xywh", max_out=scores.shape[1] // 2),
            sv.soft_nms(boxes, scores, method="gaussian", score_threshold=0.1, max_out=70),
        ]

    boxes, scores = crowded_boxes(rng, 100)
    arrays = boxes.reshape(2, 50, 4), scores.reshape(2, 50), rng.integers(3, size=(2, 50)), [50, 31]
    return run, [on(device, array) for array in arrays]


def detection(device, rng):
    def run(boxes, scores, maps, sizes):
        head = torch.cat([boxes, scores], dim=-1).mT
        bytes_ = sv.Quantized(maps.to(torch.int8), maps[0, :, 0, 0].abs(), 3, axis=1)
        pooled = sv.roi_align(bytes_, boxes, 2, 0.01, out_scale=0.5, channels_last=True)
        return [
            sv.nms(boxes[0], scores[0, :, 0], 0.5) + 1,
            sv.batched_nms(boxes[0], scores[0, :, 0], scores[0, :, 1] * 3, 0.5),
            sv.nms_rotated(head[0, :5].T, scores[0, :, 1], 0.5, overlap="probiou"),
            tuple(
                sv.detect(boxes, scores, image_sizes=sizes, levels=[20, 30], top_k=9, max_out=None)
            ),
            tuple(
                sv.detect(boxes, scores, image_sizes=maps.shape[2:], score_threshold=[0, 1, 0.5])
            ),
            tuple(sv.detect(head, num_classes=2, classes=[1], angles=head[:, -1], max_out=7)),
            sv.roi_align([maps, maps[..., ::2, ::2]], boxes, (2, 3), [1 / 64, 1 / 128], 2),
            pooled.values,
        ]

    boxes = crowded_boxes(rng, 100)[0].reshape(2, 50, 4)
    arrays = boxes, rng.random((2, 50, 3)), rng.normal(0, 9, (2, 8, 13, 21)), [[700, 900]] * 2
    return run, [on(device, array, "float32") for array in arrays]


CASES = pytest.mark.parametrize("case", [products, quantizing, suppression, detection])


@CASES
@pytest.mark.parametrize("dynamic", [False, True])
def test_functions_trace_into_one_graph_with_the_same_results(device, rng, case, dynamic):
    run, inputs = case(device, rng)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_identical(compiled(*inputs), run(*inputs))


@CASES
def test_operators_pass_opcheck(device, rng, case):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "sievelet":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    def recording(graph, _):
        def replay(*inputs):
            with Recorder():
                return graph(*inputs)

        return replay

    run, inputs = case(device, rng)
    torch.compile(run, backend=recording, fullgraph=True)(*inputs)
    assert calls
    for operator, args in calls:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_weights_of_one_layout_share_code_and_keep_their_own_values(device):
    counter = CompileCounter()
    layer = torch.compile(lambda x, w: sv.linear(x, w), backend=counter, fullgraph=True)
    x = torch.randn(3, 40, device=device)
    for _ in range(20):  # each is freed before the next, which may get its address
        w = dense(device)
        assert torch.equal(layer(x, w), sv.linear(x, w))
        del w
    assert counter.frame_count == 1

    # As many bytes, but zero points to take off.
    w = sv.pack(sv.quantize(torch.rand(24, 40, device=device), axis=0, symmetric=False))
    assert w.nbytes == dense(device).nbytes
    assert torch.equal(layer(x, w), sv.linear(x, w))


def test_a_weight_from_numpy_is_traced_without_a_copy(rng):
    w = sv.pack(sv.quantize(rng.normal(size=(24, 40)).astype("float32"), axis=0))
    bias, x = rng.normal(size=24).astype("float32"), torch.randn(3, 40)
    compiled = torch.compile(lambda x: sv.linear(x, w, bias), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), sv.linear(x, w, bias))
    assert w._tensor.data_ptr() == torch.from_dlpack(sv._native.bytes_of(w._packed)).data_ptr()


def test_results_take_no_part_in_autograd():
    w, x = dense("cpu"), torch.randn(3, 40, requires_grad=True)
    assert not torch.compile(lambda x: sv.linear(x, w), backend="aot_eager")(x).requires_grad


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_functions_that_cannot_be_traced_break_the_graph_and_still_run(rng):
    def run(boxes, scores):
        return sv.onnx_nms(boxes[None] * 2, scores[None, None], 5, 0.5) + 1

    inputs = [on("cpu", array) for array in crowded_boxes(rng, 50)]
    assert_identical(torch.compile(run, backend="eager")(*inputs), run(*inputs))


def test_bad_arguments_raise_as_in_eager_calls():
    w = dense("cpu")
    compiled = torch.compile(lambda x: sv.linear(x, w), backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match=r"x has shape \[3, 41\]; expected \[..., 40\]"):
        compiled(torch.randn(3, 41))


def test_the_operator_refuses_bytes_that_do_not_fit_the_layout():
    w, recorder, x = dense("cpu"), EagerAndRecordGraphs(), torch.randn(3, 40)
    torch.compile(lambda x: sv.linear(x, w), backend=recorder)(x)
    product = torch.ops.sievelet.product.default
    (node,) = recorder.graphs[0].graph.find_nodes(op="call_function", target=product)
    layout = node.args[1]
    with pytest.raises(ValueError, match="weight has shape"):
        product(w._tensor[:-256], layout, x, None, None, [], [], [])
    with pytest.raises(ValueError, match="expected one that sievelet"):
        product(w._tensor, "9" + layout, x, None, None, [], [], [])


def test_the_product_can_be_called_by_its_schema():
    w, x, skip = dense("cpu"), torch.randn(3, 40), torch.randn(3, 24)
    product = functools.partial(torch.ops.sievelet.product, w._tensor, w._layout, x, None, None)
    places = {"operands": [None] * 3 + [skip, None, None], "constants": [0.0] * 6}
    expected = sv.linear(x, w, epilogue=sv.Epilogue().gelu().sub(skip, reverse=True))
    assert torch.equal(product(epilogue=["gelu", "rsub"], **places), expected)
    with pytest.raises(ValueError, match="epilogue has 'pow'; expected an op"):
        product(epilogue=["gelu", "pow"], **places)
    with pytest.raises(ValueError, match="expected 3 for each of the 1 ops"):
        product(epilogue=["gelu"], **places)


def test_tracing_needs_no_import_beside_sievelet():
    program = """
import sievelet as sv, torch
w, x = sv.pack(sv.quantize(torch.randn(8, 8), axis=0)), torch.randn(2, 8)
layer = torch.compile(lambda x: sv.linear(x, w), backend="eager", fullgraph=True)
assert torch.equal(layer(x), sv.linear(x, w))
import wave
with torch.compiler.set_stance("fail_on_recompile"):
    layer(x)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
