"""CUDA graphs, and the order of kernels on a stream."""

import numpy as np
import pytest
import torch

import sievelet as sv
from support import crowded_boxes, on

pytestmark = pytest.mark.gpu


def layer(op, vector, dtype, tokens):
    def make(rng):
        weight = on("cuda", rng.normal(size=(256, 1024)), "float16")
        if vector:
            weight *= sv.prune(weight, 0.75, vector=vector)
        w = sv.pack(sv.quantize(weight, axis=0) if dtype == "int8" else weight, vector=vector)
        shape = (tokens, 1024) if op == "linear" else (1024, tokens)
        epilogue = sv.Epilogue().gelu()

        def call(x):
            return [getattr(sv, op)(x=x, w=w, epilogue=epilogue)]

        return call, lambda: [on("cuda", rng.normal(size=shape), "float16")]

    return make


def on_boxes(call):
    return lambda rng: (call, lambda: [on("cuda", part) for part in crowded_boxes(rng, 400)])


OPERATORS = {
    "dense": layer("linear", None, "int8", 200),
    "dense with one token": layer("linear", None, "int8", 1),
    "sparse int8": layer("linear", 32, "int8", 200),
    "bands": layer("spmm", 16, "float16", 200),
    "gather": layer("linear", 64, "float16", 200),
    "csr": layer("spmm", 1, "float16", 40),
    "quantize": on_boxes(
        lambda b, s: [sv.dequantize(sv.quantize(b, dtype="uint8", symmetric=False))]
    ),
    "nms_padded": on_boxes(lambda b, s: sv.nms_padded(b, s, 0.5, top_k=300, max_out=100)),
    "soft_nms": on_boxes(lambda b, s: sv.soft_nms(b, s, max_out=20)),
    "box_nms": on_boxes(
        lambda b, s: [sv.box_nms(torch.cat([s[:, None], b], 1), coord_start=1, score_index=0)]
    ),
    "detect": on_boxes(
        lambda b, s: sv.detect(b, s[:, None], activation="sigmoid", image_sizes=(800, 900))
    ),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", OPERATORS)
def test_a_graph_replays_on_new_data(rng, name):
    call, new_inputs = OPERATORS[name](rng)
    inputs = new_inputs()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call(*inputs)
    for _ in range(2):
        for old, new in zip(inputs, new_inputs(), strict=True):
            old.copy_(new)
        graph.replay()
        for got, expected in zip(outputs, call(*inputs), strict=True):
            assert torch.equal(got, expected)


@pytest.mark.parametrize("vector", [None, 32, 64])
@pytest.mark.parametrize("tokens", [3, 700])
def test_each_kernel_waits_for_the_one_before(rng, vector, tokens):
    weight = on("cuda", rng.normal(size=(1024, 1024)) / 24, "float16")
    weight *= sv.prune(weight, 0.5, vector=vector or 32)
    w = sv.pack(weight if vector else sv.quantize(weight, axis=0), vector=vector)
    start = on("cuda", rng.normal(size=(tokens, 1024)), "float16")

    def chain(between):
        x = start
        for _ in range(20):
            x = sv.linear(x, w, None, sv.Epilogue().add(x).tanh())
            between()
        return x

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        back_to_back = chain(lambda: None)
    graph.replay()
    assert torch.equal(back_to_back, chain(torch.cuda.synchronize))


def test_nothing_falls_back_to_the_cpu():
    weight = np.ones((4, 4), np.float32)
    with pytest.raises(ValueError, match="x is on cuda:0 and w on cpu"):
        sv.linear(on("cuda", weight), sv.pack(weight))
    with pytest.raises(ValueError, match="scores is on cpu; expected it on cuda:0"):
        sv.nms(on("cuda", weight), weight[0], 0.5)
