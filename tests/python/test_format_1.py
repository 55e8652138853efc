"""Stored files of format 1 stand for those that users have, and are never written again.

These hold each form that the fixtures of test_store.py, test_store_graphs.py and
test_torch_checkpoints.py leave out. Each was saved from the function above its test.
"""

import hashlib
import itertools
import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import sievelet as sv
from stored import FIXTURES, scattered, tensors_and_metadata
from support import host, on
from tiny_models import convert, error

DIGESTS = {
    "boxes-1.safetensors": "4f9b8524bba5bfc8",
    "checkpoint-1.safetensors": "08534f446d0b6678",
    "graph-1.safetensors": "541e7f2b6dae4478",
    "torch/format_1/expected.json": "07c762b2c590dfb0",
    "torch/format_1/sievelet.safetensors": "9b7bbc24eb8a9569",
    "torch/format_1_dynamic/sievelet.safetensors": "cd594d12e65a30f5",
    "weight-1.safetensors": "a837561074d4f7e5",
    "weights-1.safetensors": "a576941723878da3",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_no_fixture_was_written_again(name):
    assert hashlib.sha256((FIXTURES / name).read_bytes()).hexdigest()[:16] == DIGESTS[name]


FORMS = {
    f"{dtype} {vector}{' gated' * gated}": (dtype, vector, gated)
    for dtype, vector, gated in [
        *itertools.product(
            ["int8", "uint8", "float16", "bfloat16", "float32"], [None, 1, 32], [False]
        ),
        *itertools.product(["int8", "float16"], [None, 32], [True]),
        *itertools.product(["float16"], [2, 4, 8, 16, 64, 128], [False]),
    ]
}


def matrix(vector, gate=False):
    """A whole strip and part of another, which keep different columns."""
    height = vector or 3
    rows, columns = np.indices((height + 1, 6))
    kept = (rows // height + columns + gate) % 3 == 0 if vector else True
    return scattered(height + 1, 6) * kept * (-1 if gate else 1)


def every_form():
    def typed(values, dtype):
        if "int8" not in dtype:
            return on("cpu", values, dtype)
        zero_point = (np.arange(len(values)) + (100 if dtype == "uint8" else -9)).astype(dtype)
        scale = np.float32(2.0 ** -(np.arange(len(values)) % 3))
        return sv.quantize(values, scale, zero_point, axis=0, dtype=dtype)

    return {
        name: sv.pack(
            typed(matrix(vector), dtype),
            vector=vector,
            gate=typed(matrix(vector, gate=True), dtype) if gated else None,
        )
        for name, (dtype, vector, gated) in FORMS.items()
    }


def test_each_form_of_weight_opens_and_multiplies(device):
    loaded = sv.load(FIXTURES / "weights-1.safetensors", torch.device(device))
    assert list(loaded) == list(FORMS)
    x = scattered(5, 6) // 4
    for name, (dtype, vector, gated) in FORMS.items():
        w = loaded[name]
        assert (w.dtype, w.vector) == (dtype, vector)
        expected = x @ matrix(vector).T
        if gated:
            expected *= np.maximum(x @ matrix(vector, gate=True).T, 0)
        tokens = sv.Quantized(on(device, x, "int8")) if "int8" in dtype else on(device, x, dtype)
        epilogue = sv.Epilogue().gate("relu") if gated else None
        y = sv.linear(tokens, w, None, epilogue, out_dtype="float32")
        assert np.array_equal(host(y), expected), name


def every_optional_input():
    g = sv.Graph()
    boxes, scores = (
        g.input("boxes", ["images", "boxes", 4]),
        g.input("scores", ["images", "boxes", 2]),
    )
    counts = g.input("counts", ["images"], "int32")
    first = g.reshape(g.slice(scores, 2, 0, 1), ["images", "boxes"])
    classes = g.input("classes", ["images", "boxes"], "int64")
    keep, _ = g.nms_padded(boxes, first, 0.3, classes=classes, counts=counts, box_format="xywh")
    sizes = g.input("sizes", ["images", 2])
    found = g.detect(boxes, scores, objectness=first, counts=counts, image_sizes=sizes, **DETECT)
    g.set_outputs({"keep": keep, **found._asdict()})
    return g


DETECT = {
    "box_format": "xywh",
    "activation": "sigmoid",
    "top_k": 3,
    "top_k_per_class": True,
    "max_out": 12,
}


def test_a_graph_with_each_optional_input_opens(device):
    inputs = {
        "boxes": scattered(2, 9, 4) + np.float32([11, 11, 40, 40]),
        "scores": scattered(2, 9, 2) / 4,
        "counts": np.int32([9, 6]),
        "classes": np.arange(18).reshape(2, 9) % 2,
        "sizes": np.float32([[50, 45], [40, 60]]),
    }
    inputs = {name: on(device, array) for name, array in inputs.items()}
    got = sv.load(FIXTURES / "boxes-1.safetensors", device).run(inputs)

    boxes, scores, counts, classes, sizes = inputs.values()
    first = scores[..., 0]
    keep, _ = sv.nms_padded(boxes, first, 0.3, classes=classes, counts=counts, box_format="xywh")
    found = sv.detect(boxes, scores, objectness=first, counts=counts, image_sizes=sizes, **DETECT)
    assert found.count.min() > 1
    for name, expected in {"keep": keep, **found._asdict()}.items():
        assert torch.equal(got[name], expected), name


def test_the_stored_graphs_hold_every_operator_and_activation():
    source = FIXTURES.parents[1] / "src"
    operators = re.search(
        r"enum class Operator.*?\};", (source / "graph/node.hpp").read_text(), re.S
    )
    nodes = [
        node
        for name in ("graph-1", "boxes-1", "images-2", "norms-2")
        for node in json.loads(
            tensors_and_metadata(FIXTURES / f"{name}.safetensors")[1]["sievelet.graph"]
        )["nodes"]
    ]
    assert {node["op"] for node in nodes} == set(re.findall(r"^  (\w+),", operators[0], re.M))
    activations = {node["activation"] for node in nodes if node["op"] == "activate"}
    assert activations == set(sv._native.Activation.__members__)


def float_model():
    model = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 8)).eval()
    for parameter in model.parameters():
        parameter.data = torch.tensor(scattered(*parameter.shape) / 32)
    model[0].weight.data[:8, :16] = model[0].weight.data[8:, 16:] = 0
    return model


def dynamic_and_float16_layers():
    model, _ = convert(float_model(), "float16", skip="2")
    return convert(model, "int8")[0]


def test_a_model_with_dynamic_and_float16_layers_opens(device):
    with torch.device("meta"):
        empty = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 8))
    model = sv.torch.load(empty, FIXTURES / "torch" / "format_1_dynamic", device)
    weights = [layer.stored.packed for layer in model[::2]]
    assert [(w.dtype, w.vector) for w in weights] == [("float16", 8), ("int8", None)]
    x = torch.tensor(scattered(5, 32) / 16)
    assert error(model(x.to(device)), float_model()(x)) < 0.01
