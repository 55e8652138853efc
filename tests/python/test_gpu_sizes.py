"""Sizes that only a GPU has room for: past 2³¹ elements, and past 65,535 tiles along an axis.

Inputs repeat with a prime period, so that a small reference checks every element, and an index that
wraps at a power of two lands on another value.
"""

import pytest
import torch

import sievelet as sv
from support import crowded_boxes, every_plan, on, strip_mask

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("room")]

PERIOD = 1009
#: No tile is longer than 256, so this many periods are more than 65,535 tiles of any kernel.
REPEATS = 2**24 // PERIOD + 1

FORMS = {
    "dense": ("int8", None),
    "sparse int8": ("int8", 32),
    "bands": ("float16", 16),
    "gather": ("float16", 64),
    "csr": ("float16", 1),
}


@pytest.fixture
def room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("the GPU has less than 16 GB free")
    yield
    torch.cuda.empty_cache()


def whole_numbers(rng, shape):
    """Small enough that their products' sums are exact in float16, in any order."""
    return on("cuda", rng.integers(-7, 8, shape), "float32")


def sparse_whole_numbers(rng, shape, vector):
    return whole_numbers(rng, shape) * on("cuda", strip_mask(rng, shape, vector or 1, 0.25))


def repeated(period, repeats, dtype):
    values = period.to(getattr(torch, dtype)).repeat(*repeats)
    return sv.Quantized(values) if dtype == "int8" else values


def repeats(whole, period, axis=0):
    pieces = whole.movedim(axis, 0).unflatten(0, (-1, period.shape[axis]))
    return bool((pieces == period.movedim(axis, 0).to(whole.dtype)).all())


def check_every_plan(op, x, w, shape, period, axis):
    operands = (x, w) if op is sv.linear else (w, x)
    out = torch.empty(shape, dtype=torch.float16, device="cuda")
    for plan in every_plan(op, *operands):
        op(*operands, out=out.fill_(torch.nan))
        assert repeats(out, period, axis), f"{op.__name__} {plan}"


@pytest.mark.parametrize(("dtype", "vector"), FORMS.values(), ids=FORMS)
def test_many_tokens_and_a_result_past_2_to_the_31(rng, dtype, vector):
    weight, x = sparse_whole_numbers(rng, (128, 16), vector), whole_numbers(rng, (PERIOD, 16))
    w = sv.pack(repeated(weight, (1, 1), dtype), vector=vector)
    tokens = PERIOD * REPEATS
    assert tokens * 128 > 2**31
    y = x @ weight.T
    check_every_plan(sv.linear, repeated(x, (REPEATS, 1), dtype), w, (tokens, 128), y, 0)
    check_every_plan(sv.spmm, repeated(x.T, (1, REPEATS), dtype), w, (128, tokens), y.T, 1)


@pytest.mark.parametrize(("dtype", "vector"), FORMS.values(), ids=FORMS)
def test_many_matrices(rng, dtype, vector):
    weight, x = sparse_whole_numbers(rng, (70, 16), vector), whole_numbers(rng, (PERIOD, 16, 9))
    w = sv.pack(repeated(weight, (1, 1), dtype), vector=vector)
    check_every_plan(
        sv.spmm, repeated(x, (66, 1, 1), dtype), w, (66 * PERIOD, 70, 9), weight @ x, 0
    )


@pytest.mark.parametrize(
    ("form", "tile"), [("dense", 128), ("bands", 256), ("gather", 64), ("csr", 4)]
)
def test_many_features(rng, form, tile):
    dtype, vector = FORMS[form]
    weight = sparse_whole_numbers(rng, (PERIOD * tile, 4), vector)
    x = whole_numbers(rng, (3, 4))
    w = sv.pack(repeated(weight, (65, 1), dtype), vector=vector)
    assert w.shape[0] > 65_535 * tile
    check_every_plan(sv.linear, repeated(x, (1, 1), dtype), w, (3, w.shape[0]), x @ weight.T, 1)


@pytest.mark.parametrize(("dtype", "vector"), FORMS.values(), ids=FORMS)
def test_a_deep_weight(rng, dtype, vector):
    depth = 128 * 65_536 + 5
    kept = [0, 77, 128 * 32_768, 128 * 65_535 + 1, depth - 1]
    weight = torch.zeros(2, depth, device="cuda")
    weight[:, kept] = whole_numbers(rng, (2, len(kept)))
    x = whole_numbers(rng, (3, PERIOD)).repeat(1, depth // PERIOD + 1)[:, :depth]
    w = sv.pack(repeated(weight, (1, 1), dtype), vector=vector)
    y = x[:, kept] @ weight[:, kept].T
    check_every_plan(sv.linear, repeated(x, (1, 1), dtype), w, (3, 2), y, 0)


@pytest.mark.parametrize("vector", [None, 32])
def test_float_tokens_past_2_to_the_31_are_quantized(rng, vector):
    weight = sv.quantize(
        sparse_whole_numbers(rng, (8, 128), vector), axis=0, symmetric=bool(vector)
    )
    w = sv.pack(weight, vector=vector)
    x = on("cuda", rng.normal(size=(PERIOD, 128)), "float16")
    assert repeats(sv.linear(x.repeat(REPEATS, 1), w), sv.linear(x, w))


def test_an_operand_enlarges_a_product_past_2_to_the_31(rng):
    weight, x, skip = (whole_numbers(rng, s) for s in [(128, 16), (PERIOD, 16), (PERIOD, 128)])
    w = sv.pack(repeated(weight, (1, 1), "int8"))
    epilogue = sv.Epilogue().add(skip.half().repeat(REPEATS, 1, 1))
    y = sv.linear(repeated(x, (1, 1), "int8"), w, None, epilogue, out_dtype="float16")
    assert repeats(y, (x @ weight.T + skip)[None])


@pytest.mark.parametrize(
    "options",
    [{"scale": 0.02}, {}, {"axis": 0}, {"axis": 1, "dtype": "uint8", "symmetric": False}],
    ids=["static", "whole", "by row", "by column"],
)
def test_quantizing_past_2_to_the_31(rng, options):
    x = on("cuda", rng.normal(size=(PERIOD, 128)), "float16")
    small, large = sv.quantize(x, **options), sv.quantize(x.repeat(REPEATS, 1), **options)
    assert repeats(large.values, small.values)
    assert repeats(sv.dequantize(large, "float16"), sv.dequantize(small, "float16"))


def test_the_range_of_a_whole_array_includes_its_last_element():
    x = torch.ones(2**16, 2**15 + 1, dtype=torch.float16, device="cuda")
    x[-1, -1] = 254
    assert sv.quantize(x).scale == 2


@pytest.mark.parametrize(("node", "width"), [("gelu", 128), ("softmax", 128), ("softmax", 1024)])
def test_a_graphs_passes_past_2_to_the_31(rng, node, width):
    graph = sv.Graph("cuda")
    graph.set_outputs({"y": getattr(graph, node)(graph.input("x", [None, width], "float16"))})
    x = on("cuda", rng.normal(size=(PERIOD, width)), "float16")
    y = graph.run({"x": x.repeat(2**31 // x.numel() + 1, 1)})["y"]
    assert repeats(y, graph.run({"x": x})["y"])


def test_nms_of_many_images(rng):
    boxes, scores = crowded_boxes(rng, PERIOD * 12, objects=3)
    boxes, scores = boxes.reshape(PERIOD, 12, 4), scores.reshape(PERIOD, 12)
    many = on("cuda", boxes).repeat(66, 1, 1), on("cuda", scores).repeat(66, 1)
    expected = sv.nms_padded(boxes, scores, 0.5)
    for got, on_cpu in zip(sv.nms_padded(*many, 0.5), expected, strict=True):
        assert repeats(got, on("cuda", on_cpu))

    rows = sv.onnx_nms(many[0], many[1][:, None], 12, 0.5)
    assert repeats(rows[:, 2], on("cuda", sv.onnx_nms(boxes, scores[:, None], 12, 0.5)[:, 2]))
    assert rows[-1, 0] == 66 * PERIOD - 1


def test_nms_of_many_boxes():
    count = PERIOD * REPEATS
    corners = torch.arange(PERIOD, device="cuda")[:, None] * 2.0
    boxes = torch.cat([corners, corners, corners + 1, corners + 1], 1).repeat(REPEATS, 1)
    keep, _ = sv.nms_padded(boxes, torch.arange(count, device="cuda").double(), 0.5, top_k=5000)
    assert keep[: PERIOD + 1].tolist() == [*range(count - 1, count - 1 - PERIOD, -1), -1]
