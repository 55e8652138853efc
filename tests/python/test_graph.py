"""`Graph`: what fuses, and what each node computes. Random graphs are in test_graph_random.py."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import torch

import reference
import sievelet as sv
from support import assert_rounded, crowded_boxes, host, misaligned, on, random_quantized


def kernels(graph):
    """The operators in each kernel."""
    lines = [line for line in graph.explain().splitlines() if line.startswith("kernel ")]
    return [
        " ".join(part.split()[1] for part in line.split(": ", 1)[1].split(" + ")) for line in lines
    ]


def floats(rng, device, *shape, dtype="float32"):
    return on(device, rng.normal(size=shape), dtype)


def layer(rng, device, features=32, depth=32):
    return sv.pack(random_quantized(rng, device, (features, depth), axis=0))


def assert_same(got, expected):
    np.testing.assert_array_equal(host(got), host(expected), strict=True)


def feed_forward(rng, device):
    """A block as an exporter writes it, and the same with its epilogues written by hand."""
    up, down, bias = layer(rng, device, 64), layer(rng, device, 32, 64), floats(rng, device, 64)
    g = sv.Graph(device)
    x = g.input("x", ["batch", "tokens", 32], "float16")
    hidden = g.quantize(g.gelu(g.linear(x, up) + bias), 0.05)
    g.set_outputs({"y": g.convert(g.linear(hidden, down) + x, "float16")})

    def by_hand(x):
        hidden = sv.linear(x, up, bias, sv.Epilogue().gelu().quantize(0.05))
        return sv.linear(hidden, down, None, sv.Epilogue().add(x), out_dtype="float16")

    return g, by_hand


def test_a_block_becomes_its_two_layers(device, rng):
    g, by_hand = feed_forward(rng, device)
    assert kernels(g) == ["linear add gelu quantize", "linear add convert"]
    assert g.explain(fuse=False).startswith("graph: 7 nodes in 7 kernels")
    assert g.outputs == {"y": (("batch", "tokens", 32), "float16")}
    for shape in [(2, 9), (1, 1), (0, 4), (3, 130)]:
        x = floats(rng, device, *shape, 32, dtype="float16")
        assert_same(g.run({"x": x})["y"], by_hand(x))


def test_quantize_pairs_and_a_quantized_residual_fuse(device, rng):
    w, scales = layer(rng, device), rng.uniform(0.02, 0.04, 32).astype(np.float32)
    g = sv.Graph(device)
    q = g.quantized(g.input("x", ["n", 32], "uint8"), 0.03, 120)
    y = g.dequantize(g.quantize(g.linear(q, w), scales, axis=1)) + g.dequantize(q)
    g.set_outputs({"y": g.dequantize(g.quantize(y, 0.1, 7, dtype="uint8"))})
    assert kernels(g) == ["linear quantize add quantize convert"]
    x = sv.Quantized(random_quantized(rng, device, (9, 32), "uint8").values, 0.03, 120)
    chain = sv.Epilogue().quantize(on(device, scales)).add(x).quantize(0.1, 7, "uint8")
    for fuse in (True, False):
        assert_same(
            g.run({"x": x.values}, fuse=fuse)["y"], sv.dequantize(sv.linear(x, w, None, chain))
        )


@pytest.mark.parametrize(
    ("outputs_of", "reason"),
    [
        (lambda g, y: {"a": g.relu(y), "b": y}, "%1 is an output"),
        (lambda g, y: {"a": g.relu(y), "b": g.tanh(y)}, "%1 has another reader"),
        (lambda g, y: {"a": y * y}, "it reads %1 twice"),
        (lambda g, y: {"a": g.quantize(y)}, "it must see all of its input first"),
    ],
)
def test_a_value_that_is_needed_is_left_alone(rng, outputs_of, reason):
    g = sv.Graph()
    y = g.label(g.linear(g.input("x", ["n", 32]), layer(rng, "cpu")), "first\n\x1b")
    g.set_outputs(outputs_of(g, y))
    assert kernels(g)[0] == "linear"
    assert f'  does not join %1 linear "first\\n\\u001b": {reason}\n' in g.explain()


def test_a_long_chain_goes_on_in_a_second_kernel(device, rng):
    g, w, x = sv.Graph(device), layer(rng, device), floats(rng, device, 5, 32)
    y = g.linear(g.input("x", ["n", 32]), w)
    for _ in range(15):
        y = y * -2
    g.set_outputs({"y": y})
    assert kernels(g) == ["linear" + " mul" * 12, "mul mul mul"]
    assert "more than 12 steps" in g.explain()
    assert_same(g.run({"x": x})["y"], sv.linear(x, w) * -(2**15))


def test_a_gate_shares_its_layers_kernel_and_buffer(device, rng):
    parts = [random_quantized(rng, device, (136, 48), axis=0, zero_points=True) for _ in range(2)]
    up, gate = map(sv.pack, parts)
    bias = floats(rng, device, 136)
    g = sv.Graph(device)
    x = g.input("x", ["n", 48])
    g.set_outputs({name: g.silu(g.linear(x, gate, bias)) * g.linear(x, up) for name in "ab"})
    assert kernels(g) == ["linear linear silu mul"] * 2
    buffers = [weakref.ref(w._buffer) for w in (up, gate) if w._buffer is not None]
    del up, gate
    gc.collect()
    assert not any(buffer() is not None for buffer in buffers)
    x = floats(rng, device, 21, 48)
    expected = sv.linear(
        x, sv.pack(parts[0], gate=parts[1]), None, sv.Epilogue().gate("silu", bias)
    )
    for fuse in (True, False):
        assert_same(g.run({"x": x}, fuse=fuse)["b"], expected)


def test_buffers_are_reused(rng):
    def workspace(layers):
        g, w = sv.Graph(), layer(rng, "cpu")
        y = g.input("x", ["n", 32])
        for _ in range(layers):
            y = g.relu(g.linear(y, w))
        g.set_outputs({"y": y})
        return g.workspace({"x": np.empty((1000, 32), np.float32)})

    assert workspace(2) < workspace(3) == workspace(40)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(3, 1), (9, 33), (2, 513, 3), (2, 5000), (0, 4)])
def test_softmax(device, rng, dtype, shape):
    x = floats(rng, device, *shape, dtype=dtype) * 8
    g = sv.Graph(device)
    g.set_outputs({"y": g.softmax(g.input("x", [None] * len(shape), dtype), 1)})
    expected = scipy.special.softmax(host(x), 1)
    for given in (x, misaligned(x)):
        assert_rounded(host(g.run({"x": given})["y"]), expected, dtype, 1e-5 * expected)


def test_softmax_treats_infinities_as_pytorch_does(device):
    inf = np.inf
    x = on(
        device, [[0, -inf, 0], [-inf] * 3, [1, inf, 0], [0, np.nan, 0], [3e38, -3e38, 0]], "float32"
    )
    g = sv.Graph(device)
    g.set_outputs({"y": g.softmax(g.input("x", [5, 3]))})
    assert_same(g.run({"x": x})["y"], x.softmax(-1))


@pytest.mark.parametrize(
    "keywords", [{}, {"axis": 0}, {"axis": (0, 2), "dtype": "uint8", "symmetric": False}]
)
def test_dynamic_quantizing_gives_its_grid(device, rng, keywords):
    g = sv.Graph(device)
    q = g.quantize(g.input("x", ["a", "b", 7]), **keywords)
    g.set_outputs({"values": q, "scale": q.scale, "back": g.dequantize(q)})
    x = floats(rng, device, 3, 5, 7)
    got, expected = g.run({"x": x}), sv.quantize(x, **keywords)
    assert_same(got["values"], expected.values)
    assert_same(got["scale"].squeeze(), expected.scale)
    assert_same(got["back"], sv.dequantize(expected))


def test_constants_are_copies(device, rng):
    q = random_quantized(rng, device, (3, 8), axis=0, zero_points=True)
    offset = np.ones(8, np.float32)
    g = sv.Graph(device)
    g.set_outputs({"y": offset - g.input("x", [3, 8]) / 2 + q})
    offset[:] = 100
    x = floats(rng, device, 3, 8)
    np.testing.assert_allclose(
        host(g.run({"x": x})["y"]), 1 - host(x) / 2 + reference.real(q), atol=1e-6
    )


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "bfloat16", "float64"])
def test_any_type_passes_through_views(device, rng, dtype):
    g = sv.Graph(device)
    x = g.input("x", ["n", 6], dtype)
    g.set_outputs({"x": x, "flat": g.reshape(g.slice(x, 1, 2, 5), [-1])})
    x = on(device, rng.integers(0, 2**40, (4, 6)) * (rng.random((4, 6)) < 0.6), dtype)
    got = g.run({"x": x})
    assert torch.equal(got["x"], x)
    assert torch.equal(got["flat"], x[:, 2:5].flatten())


@pytest.mark.parametrize("options", [{}, {"top_k": 50, "score_threshold": 0.2}, {"max_out": 9}])
def test_nms(device, rng, options):
    g = sv.Graph(device)
    boxes, scores = g.input("boxes", ["n", 4]), g.input("scores", ["n"])
    keep, count = g.nms_padded(
        boxes, scores, 0.5, classes=g.input("classes", ["n"], "int64"), **options
    )
    g.set_outputs({"keep": keep, "count": count})
    for n in (300, 0, 17):
        boxes, scores = (on(device, part) for part in crowded_boxes(rng, n))
        classes = on(device, rng.integers(3, size=n))
        got = g.run({"scores": scores, "boxes": boxes, "classes": classes})
        expected = sv.nms_padded(boxes, scores, 0.5, classes=classes, **options)
        for mine, theirs in zip(got.values(), expected, strict=True):
            assert_same(mine, theirs)


@pytest.mark.parametrize("gives_count", [False, True])
def test_onnx_nms_is_cut_to_size_unless_its_count_is_an_output(device, rng, gives_count):
    g = sv.Graph(device)
    rows, count = g.onnx_nms(g.input("b", [1, "n", 4]), g.input("s", [1, "c", "n"]), 40, 0.5, 0.3)
    g.set_outputs({"rows": rows} | ({"count": count} if gives_count else {}))
    boxes, scores = on(device, crowded_boxes(rng, 60)[0][None]), floats(rng, device, 1, 3, 60)
    got, expected = g.run({"b": boxes, "s": scores}), sv.onnx_nms(boxes, scores, 40, 0.5, 0.3)
    assert list(got) == list(g.outputs)
    assert len(got["rows"]) == (120 if gives_count else len(expected))
    assert_same(got["rows"][: got.get("count")], expected)


def box_head(rng, device):
    w = layer(rng, device, 5 * 7, 48)
    options = {"activation": "softmax", "background": 0, "image_sizes": (800, 1333), "max_out": 20}
    g = sv.Graph(device)
    raw = g.linear(g.reshape(g.input("pooled", ["n", 3, 4, 4]), ["n", -1]), w)
    anchors = g.input("proposals", ["n", 4])
    found = g.detect(g.slice(raw, 1, 7, 35) / 10, g.slice(raw, 1, 0, 7), anchors=anchors, **options)
    g.set_outputs(found._asdict())

    def feed(n):
        return {
            "pooled": floats(rng, device, n, 3, 4, 4),
            "proposals": on(device, crowded_boxes(rng, n)[0]),
        }

    def by_hand(pooled, proposals):
        raw = sv.linear(pooled.flatten(1), w)
        deltas = on(device, raw[:, 7:].cpu().numpy() / np.float32(10))
        return sv.detect(deltas, raw[:, :7], anchors=proposals, **options)._asdict()

    return g, feed, by_hand


def test_a_box_head(device, rng):
    g, feed, by_hand = box_head(rng, device)
    workspace = on(device, np.full(g.workspace(feed(200)), 255, np.uint8))
    for n in (200, 1, 0, 77):
        inputs = feed(n)
        got = g.run(inputs, workspace=workspace)
        assert (got["count"] > 0) == (n > 0)
        for name, expected in by_hand(**inputs).items():
            assert_same(got[name], expected)


def test_numpy_in_gives_numpy_out(rng):
    g, by_hand = feed_forward(rng, "cpu")
    x = rng.normal(size=(2, 3, 32)).astype(np.float16)
    assert type(g.run({"x": x})["y"]) is np.ndarray
    out = np.empty_like(x)
    assert g.run({"x": x}, out={"y": out})["y"] is out
    assert_same(out, by_hand(x))


def test_threads_share_a_graph(device, rng):
    g, by_hand = feed_forward(rng, device)
    xs = [floats(rng, device, 2, 1 + 7 * n, 32, dtype="float16") for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(xs, pool.map(lambda x: g.run({"x": x}), xs), strict=True):
            assert_same(got["y"], by_hand(x))


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("fuse", [True, False])
def test_a_cuda_graph_replays_on_new_data(rng, fuse):
    g, feed, by_hand = box_head(rng, "cuda")
    inputs, captured = feed(90), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        got = g.run(inputs, fuse=fuse)
    for name, fresh in feed(90).items():
        inputs[name].copy_(fresh)
    captured.replay()
    for name, expected in by_hand(**inputs).items():
        assert_same(got[name], expected)


@pytest.mark.gpu
def test_a_call_with_its_own_memory_allocates_nothing(rng):
    g, feed, _ = box_head(rng, "cuda")
    largest, smaller = feed(200), feed(31)
    out = g.run(largest)
    workspace = torch.empty(g.workspace(largest), dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    g.run(smaller, out=out, workspace=workspace)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
