"""Whose stream a call takes, when a weight's memory is freed, and green contexts."""

import contextlib
import gc
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import sievelet as sv
from sievelet import _native
from support import crowded_boxes, on

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def keep_busy(stream=None):
    """For about a tenth of a second: the current stream, or a CuPy one."""
    external = None if stream is None else torch.cuda.ExternalStream(stream.ptr)
    with torch.cuda.stream(external):
        torch.cuda._sleep(200_000_000)


@pytest.fixture
def floats(rng):
    return rng.normal(size=(512, 512)).astype(np.float32)


def packed(array, **options):
    return sv.pack(sv.quantize(array, axis=0), **options)


def as_graph(w):
    graph = sv.Graph("cuda")
    graph.set_outputs({"y": graph.linear(graph.input("x", (512, 512), "float32"), w)})
    return lambda x: graph.run({"x": x})["y"]


def test_the_stream_is_that_of_x_whatever_the_other_arguments_are(cupy, floats):
    w, bias = packed(floats, device="cuda"), on("cuda", floats[0])
    expected = sv.linear(on("cuda", floats), w, bias).cpu().numpy()
    source, x = cupy.asarray(floats), cupy.zeros_like(cupy.asarray(floats))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        sv.linear(x, w, bias)  # so that nothing below waits for an allocation
        torch.cuda.synchronize()
        keep_busy(stream)
        x.data.copy_from_device_async(source.data, x.nbytes, stream)
        y = sv.linear(x, w, bias)
    torch.cuda.synchronize()
    assert np.array_equal(y.get(), expected)


@pytest.mark.parametrize("kind", ["numpy", "torch", "cupy", "graph"])
def test_dropping_a_weight_leaves_a_capture_running(floats, kind):
    wrap = {"torch": lambda a: on("cuda", a), "cupy": None}.get(kind, np.asarray)
    wrap = wrap or pytest.importorskip("cupy").asarray
    w, x = packed(floats, device="cuda"), on("cuda", floats)
    dropped = packed(wrap(floats), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        sv.linear(x, dropped)
    dropped = as_graph(dropped) if kind == "graph" else dropped
    graph = torch.cuda.CUDAGraph()
    gc.collect()  # other tests' garbage, such as a CUDA graph, must not be freed in the capture
    with torch.cuda.graph(graph):
        y = sv.linear(x, w)
        del dropped
        gc.collect()
        z = sv.linear(y, w)
    graph.replay()
    assert torch.equal(z, sv.linear(sv.linear(x, w), w))


@pytest.mark.parametrize("kind", ["numpy", "torch", "cupy"])
@pytest.mark.parametrize("use", ["linear", "graph", "external stream"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_dropped_weight_outlasts_the_work_of_a_side_stream(floats, kind, use, mode):
    library = torch if kind != "cupy" else pytest.importorskip("cupy")
    options = {} if kind == "cupy" else {"device": "cuda"}
    x, side = on("cuda", floats), torch.cuda.Stream()
    if use == "external stream":
        side = torch.cuda.ExternalStream(side.cuda_stream)
    with mode():
        w = packed(floats if kind == "numpy" else library.asarray(floats, **options), device="cuda")
    call = as_graph(w) if use == "graph" else lambda x, w=w: sv.linear(x, w)
    expected, size = call(x), w.nbytes
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        call(x)  # so that nothing below waits for an allocation
        keep_busy()
        y = call(x)
    if use == "external stream":
        w.record_stream(side)
    del w, call
    gc.collect()
    reused = [library.zeros(size, dtype=library.uint8, **options) for _ in range(8)]
    torch.cuda.synchronize()
    assert torch.equal(y, expected)
    assert not any(block.any() for block in reused)


def test_record_stream_takes_either_frameworks_streams(cupy, floats):
    for array in (floats, on("cuda", floats), cupy.asarray(floats)):
        w = packed(array, device="cuda")
        w.record_stream(torch.cuda.Stream())
        w.record_stream(cupy.cuda.Stream())
        with pytest.raises(TypeError, match="stream is a str; expected a PyTorch or CuPy stream"):
            w.record_stream("side")


def test_the_first_call_of_a_process_may_be_captured():
    script = """
import torch, sievelet as sv
boxes = torch.rand(300, 4, device="cuda").sort().values
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    keep, _ = sv.nms_padded(boxes, boxes[:, 0], 0.5)
graph.replay()
assert torch.equal(keep, sv.nms_padded(boxes, boxes[:, 0], 0.5)[0])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture(scope="module")
def green_contexts():
    module = pytest.importorskip("torch.cuda.green_contexts")
    if not module.SUPPORTED:
        pytest.skip("PyTorch was built without green contexts")
    most = torch.cuda.get_device_properties(0).multi_processor_count
    torch.zeros(1, device="cuda")
    return {sms: module.GreenContext.create(sms, 0) for sms in (8, 16, 64) if sms < most}


@pytest.fixture(params=[(8, False), (16, False), (16, True), (64, False), (64, True)], ids=str)
def partition(request, green_contexts):
    """A number of SMs, and a way in to them: by the current context, or by a stream alone."""
    sms, by_stream = request.param
    if (context := green_contexts.get(sms)) is None:
        pytest.skip("the GPU has too few SMs")

    @contextlib.contextmanager
    def inside():
        torch.cuda.synchronize()
        with contextlib.ExitStack() as stack:
            if by_stream:
                stack.enter_context(torch.cuda.stream(context.Stream()))
            else:
                context.set_context()
                stack.callback(context.pop_context)
            yield
            torch.cuda.current_stream().synchronize()

    return sms, inside


@pytest.mark.parametrize("count", [20, 250, 300, 384, 5000])
def test_nms_in_a_green_context(rng, partition, count):
    sms, inside = partition
    boxes, scores = crowded_boxes(rng, count)
    batch = np.stack([rng.permutation(scores) for _ in range(3)])
    on_gpu = [on("cuda", array) for array in (boxes, scores, batch)]

    def results(boxes, scores, batch):
        found = sv.detect(boxes, batch[..., None], top_k=200)
        return sv.nms(boxes, scores, 0.5), sv.nms_padded(boxes, batch, 0.5)[0], found.indices

    with inside():
        got = results(*on_gpu)
        plan = sv.explain("nms", *on_gpu[:2], 0.5)
    blocks, most = int(re.search(r"1 x (\d+) blocks", plan)[1]), min(sms, -(-count // 32))
    assert min(most, 8) <= blocks <= most if "in shared memory" in plan else blocks == most
    for result, expected in zip(got, results(boxes, scores, batch), strict=True):
        assert np.array_equal(result.cpu().numpy(), expected)


@pytest.mark.parametrize("vector", [None, 1, 32, 64])
def test_every_product_plan_in_a_green_context(rng, partition, vector):
    weight = on("cuda", rng.integers(-2, 3, size=(256, 2048)), "float16")
    if vector:
        weight *= sv.prune(weight, 0.75, vector=vector)
    w = sv.pack(weight if vector else sv.Quantized(weight.to(torch.int8)), vector=vector)
    for tokens in (1, 70, 1500):
        x = on("cuda", rng.integers(-2, 3, size=(tokens, 2048)), "float16")
        given = x if vector else sv.Quantized(x.to(torch.int8))
        with partition[1]():
            results = []
            try:
                for index in (-1, *range(32)):
                    _native.force_candidate(index)
                    results.append(sv.linear(given, w, out_dtype="float32"))
            finally:
                _native.force_candidate(-1)
        expected = (x.double() @ weight.double().T).float()
        assert all(torch.equal(result, expected) for result in results)
