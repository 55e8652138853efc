"""`save` and `load` of graphs."""

import json

import numpy as np
import pytest

import sievelet as sv
from stored import FIXTURES, rewrite, tensors_and_metadata
from support import host, on


def every_operator(device):
    """With every attribute away from its default. The fixture graph-1 is this graph, saved."""
    numbers = np.sin(np.arange(96, dtype=np.float32) ** 2)
    w = sv.pack(sv.quantize(numbers[:64].reshape(8, 8), axis=0), device=device)
    sparse = np.where([1, 0, 0, 1, 0, 0, 0, 0], numbers[64:].reshape(4, 8), np.float32(0))
    g = sv.Graph(device)
    x = g.input("x", ["boxes", 8])
    h = g.label(
        g.linear(g.quantize(x, axis=0, dtype="uint8", symmetric=False), w, numbers[:8]), "fc"
    )
    h = g.label(g.linear(g.quantize(g.gelu(h, "tanh"), 0.02, -3), w, out_dtype="float16"), "fc")
    h = g.clamp(g.leaky_relu(g.convert(h, "float32"), 0.2), max=1.5)
    h = g.minimum(g.maximum((1 - h) / 3 * numbers[8:16] + x, -2.0), g.silu(x))
    h = h + g.quantized(np.arange(8, dtype=np.uint8), 0.125, 4)
    h = h + g._lookup(h * 9, np.linspace(0, 1, 256, dtype=np.float32), -20)
    scores = g.softmax(g.sigmoid(g.tanh(g.relu(g.gelu(g.slice(h, 1, 2, 5))))) * 9, axis=0)
    boxes = g.linear(h, sv.pack(sparse, vector=4, device=device)) + np.float32([0, 0, 9, 9])
    first = g.reshape(g.slice(scores, 1, 0, 1), ["boxes"])
    keep, count = g.nms_padded(
        boxes, first, 0.8, box_format="cxcywh", score_threshold=0.01, top_k=5, max_out=4
    )
    as_batch = g.reshape(boxes, [1, -1, 4]), g.reshape(first, [1, 1, -1])
    selected, _ = g.onnx_nms(*as_batch, 3, 0.75, -np.inf, 1)
    found = g.detect(
        boxes / 9,
        scores,
        anchors=g.input("anchors", [None, 4]),
        box_weights=(10, 10, 5, 5),
        activation="softmax",
        background=0,
        levels=[2, 4],
        image_sizes=(30, 40),
        min_size=0.5,
        multi_label=False,
        agnostic=True,
        score_threshold=0.05,
        iou_threshold=0.6,
        top_k=3,
        max_out=5,
    )
    g.set_outputs({"h": h, "keep": keep, "kept": count, "selected": selected, **found._asdict()})
    return g


def results(graph):
    x = np.cos(np.arange(48, dtype=np.float32) ** 2).reshape(6, 8)
    anchors = np.float32([[4 * n, 2 * n, 4 * n + 15, 2 * n + 25] for n in range(6)])
    outputs = graph.run({"x": on(graph.device, x), "anchors": on(graph.device, anchors)})
    return {name: host(array) for name, array in outputs.items()}


@pytest.fixture
def path(tmp_path):
    sv.save(tmp_path / "graph.safetensors", every_operator("cpu"))
    return tmp_path / "graph.safetensors"


def test_a_graph_comes_back_the_same(device, path):
    built, loaded = every_operator(device), sv.load(path, device)
    assert (loaded.inputs, loaded.outputs) == (built.inputs, built.outputs)
    assert loaded.explain() == built.explain()
    np.testing.assert_equal(results(loaded), results(built))
    before = path.read_bytes()
    sv.save(path, loaded)
    assert path.read_bytes() == before
    assert sum(name.endswith(".header") for name in tensors_and_metadata(path)[0]) == 2


def test_a_fused_gate_is_saved_as_its_two_weights(rng, device, path):
    up, gate = (sv.quantize(rng.standard_normal((9, 7), np.float32), axis=0) for _ in range(2))
    g = sv.Graph(device)
    x = g.input("x", [None, 7])
    gated = g.silu(g.linear(x, sv.pack(gate, device=device)))
    g.set_outputs({"y": gated * g.linear(x, sv.pack(up, device=device))})
    sv.save(path, g)
    loaded, feeds = sv.load(path, device), {"x": on(device, rng.random((3, 7)), "float32")}
    assert loaded.explain() == g.explain()
    assert np.array_equal(host(loaded.run(feeds)["y"]), host(g.run(feeds)["y"]))


def test_a_graph_of_format_1_opens(device):
    """The file stands for those that users have. It is never written again."""
    got = results(sv.load(FIXTURES / "graph-1.safetensors", device))
    expected = results(every_operator(device))
    assert list(got) == list(expected)
    assert min(got["kept"], got["count"], len(got["selected"])) > 1
    for name in got:
        np.testing.assert_allclose(got[name], expected[name], atol=1e-5)


def description(path):
    return json.loads(tensors_and_metadata(path)[1]["sievelet.graph"])


@pytest.mark.parametrize(
    ("op", "key", "value", "reason"),
    [
        ("add", "op", "convolve", '"convolve"'),
        ("add", "inputs", [0], "there are 1 inputs; expected 2"),
        ("add", "inputs", [0, 900], "900"),
        ("add", "inputs", None, 'has no "inputs"'),
        ("input", "shape", ["boxes", 9], r"expected \[\.\.\., 8\]"),
        ("input", "dtype", "float8", '"float8"'),
        ("linear", "weight", 99, "is 99; expected the index of a weight"),
        ("linear", "weight", 0, "is 0; expected the index of a weight"),
        ("activate", "activation", "swish", 'is "swish"; expected relu or'),
        ("softmax", "axis", 2**40, "expected a whole number from"),
        ("detect", "box_weights", [1, 2], "is a list of 2; expected a list of 4"),
        ("clamp", "low", "inf", "expected min <= max"),
    ],
)
def test_an_inconsistent_graph_is_refused(path, op, key, value, reason):
    graph = description(path)
    next(node for node in graph["nodes"] if node["op"] == op)[key] = value
    rewrite(path, metadata={"sievelet.graph": json.dumps(graph)})
    with pytest.raises(ValueError, match=rf"graph\.safetensors: sievelet\.graph.*{reason}"):
        sv.load(path)


def test_any_changed_field_is_refused_or_runs(rng, path):
    graph = description(path)
    values = [None, -1, 0, 3, 2**31 - 1, "nan", "int8", True, [], [1], [0, 0], [2, 1, 0], [-1] * 9]
    items = [*graph["nodes"], *graph["outputs"]]
    refused = tried = 0
    for item, key in [(one, key) for one in items for key in one if key != "label"]:
        original = item[key]
        for index in rng.choice(len(values), 2):
            item[key] = values[index]
            rewrite(path, metadata={"sievelet.graph": json.dumps(graph)})
            tried += 1
            try:
                loaded = sv.load(path)
                if key != "max_out":  # which may ask for any amount of padding
                    results(loaded)
            except (TypeError, ValueError):
                refused += 1
        item[key] = original
    assert tried / 2 < refused < tried


def test_an_unfinished_graph_is_not_saved(path):
    with pytest.raises(ValueError, match="expected set_outputs before save"):
        sv.save(path, sv.Graph())
