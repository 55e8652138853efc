"""Attention under the backend: the forms that it finds, and the kernels that it then runs."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import sievelet as sv
from compiling import Fused, assert_near
from sievelet.torch import _operators
from sievelet.torch._fusion.attention_masks import packed_mask, padded_bias

MASKS = {
    "causal": lambda b, q, k: torch.arange(k) <= torch.arange(q)[:, None] + k - q,
    "window": lambda b, q, k: (torch.arange(k) - torch.arange(q)[:, None] - k + q).abs() < 70,
    "padded": lambda b, q, k: torch.arange(k) < torch.randint(1, k + 1, (b, 1, 1, 1)),
    "padded on the left": lambda b, q, k: torch.arange(k) >= torch.randint(k + 1, (b, 1, 1, 1)),
    "holes and empty rows": lambda b, q, k: torch.rand(b, 1, q, k) > 2 * torch.rand(q, 1),
}


def heads(batch, count, tokens, depth, device, dtype=torch.float16):
    return torch.randn(batch, tokens, count, depth, device=device).to(dtype).transpose(1, 2)


def reference(q, k, v, mask, scale):
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT * scale
    if mask is not None:
        scores = scores + (mask if mask.is_floating_point() else mask.double().log())
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2).flatten(2)


def attend(q, k, v, mask, scale, feature_major=False, static=(None, 0)):
    laid_out = None, None, None
    if mask is not None and mask.is_floating_point():
        laid_out = None, None, padded_bias(mask, k.shape[2])
    elif mask is not None:
        laid_out = *packed_mask(mask, k.shape[2]), None
    return _operators.attention(q, k, v, *laid_out, scale, feature_major, *static)


def masks_and_biases(batch, query_heads, queries, keys, dtype):
    yield None
    yield from (make(batch, queries, keys) for make in MASKS.values())
    yield torch.randn(query_heads, keys, queries).mT.to(dtype)
    yield MASKS["holes and empty rows"](batch, queries, keys).log() + torch.randn(keys)
    # As transformers hides keys. A row that has only such keys takes their mean.
    seen = MASKS["padded on the left"](batch, queries, keys)
    yield torch.where(seen, 0, torch.finfo(torch.bfloat16).min).bfloat16()


#: Batch, query heads, key heads, queries, keys and depth: decoding, short, and in large tiles.
SIZES = [(2, 8, 2, 1, 700, 128), (3, 4, 4, 1, 1, 64), (3, 6, 2, 37, 133, 32), (2, 2, 1, 9, 9, 256)]
SIZES += [pytest.param((3, 32, 8, 300, 333, 128), marks=pytest.mark.gpu)]
SIZES += [pytest.param((20, 12, 12, 300, 300, 64), marks=pytest.mark.gpu)]


@pytest.mark.memcheck
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_every_kind_of_mask_and_bias_gives_the_reference(device, size):
    batch, query_heads, key_heads, queries, keys, depth = size
    dtype = torch.bfloat16 if depth == 32 else torch.float16
    q = heads(batch, query_heads, queries, depth, device, dtype)
    k, v = (heads(batch, key_heads, keys, depth, device, dtype) for _ in range(2))
    for mask in masks_and_biases(batch, query_heads, queries, keys, dtype):
        mask = mask if mask is None else mask.to(device)
        got = attend(q, k, v, mask, 0.1)
        tolerance = 4 * torch.finfo(dtype).eps
        expected = reference(q, k, v, mask, 0.1)
        torch.testing.assert_close(got.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.memcheck
@pytest.mark.parametrize("feature_major", [False, True])
@pytest.mark.parametrize("size", [SIZES[0], SIZES[2], (3, 2, 2, 80, 80, 64)], ids=str)
def test_a_quantized_result_is_exact(device, size, feature_major):
    """Each query sees one key, so that attention gives that key's values unchanged."""
    batch, query_heads, key_heads, queries, keys, depth = size
    q = heads(batch, query_heads, queries, depth, device)
    k = heads(batch, key_heads, keys, depth, device) * 0
    v = (heads(batch, key_heads, keys, depth, device) * 200).round() * 0.1875  # half of them ties
    mask = torch.eye(keys, dtype=torch.bool, device=device)[-queries:]
    got = attend(q, k, v, mask, 0.1, feature_major, (0.375, -7))
    expected = ((reference(q, k, v, mask, 0.1) / 0.375).round() - 7).clamp(-128, 127)
    assert torch.equal(got, expected.to(torch.int8))
    assert (got.stride(2) > 1) == feature_major


@pytest.mark.usefixtures("fresh_compiler")
def test_static_quantizing_joins_the_attention_before_it(device):
    w = sv.pack(sv.quantize(torch.randn(24, 6 * 32, device=device), axis=0))

    mask = MASKS["causal"](2, 11, 71).to(device)

    def run(q, k, v):
        k, v = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in (k, v))
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        return sv.linear(sv.quantize(attended.transpose(1, 2).flatten(2), 0.01, 3), w)

    fused = Fused(run, as_on_gpu=True).check_near(*given(device))
    assert fused.operators[-2:] == ["attention", "product"]


def grouped(q, k, v, mask):
    k, v = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in (k, v))
    first = F.scaled_dot_product_attention(q, k, v, mask)
    return F.scaled_dot_product_attention(first, k, v, mask, scale=0.3)


def given(device, batch=2, tokens=11):
    sizes = [(6, tokens), (2, tokens + 60), (2, tokens + 60)]
    arrays = [heads(batch, *size, 32, device) for size in sizes]
    for each in arrays:
        torch._dynamo.mark_static(each, 3)  # as a model's depth of heads is
    return arrays


@pytest.mark.usefixtures("fresh_compiler")
def test_keys_are_not_repeated_and_layers_share_the_packed_mask(device):
    fused = Fused(grouped, dynamic=True, as_on_gpu=True)
    for batch, tokens in [(4, 11), (5, 75)]:
        mask = MASKS["padded"](batch, tokens, tokens + 60).repeat(1, 1, tokens, 1).to(device)
        fused.check(*given(device, batch, tokens), mask, tolerance=5e-3)
    assert fused.operators.count("attention") == 2
    assert fused.operators.count("amax") == 1
    assert "clone" not in fused.operators


@pytest.mark.usefixtures("fresh_compiler")
def test_a_mask_of_one_word_and_a_longer_one_take_one_compilation():
    fused = Fused(lambda *each: F.scaled_dot_product_attention(*each), True, as_on_gpu=True)
    for keys in (64, 128):
        q, k, v = (heads(3, 2, tokens, 32, "cpu") for tokens in (5, keys, keys))
        for each in (q, k, v):
            torch._dynamo.mark_static(each, 3)
        fused.check(q, k, v, MASKS["causal"](3, 5, keys), tolerance=5e-3)
    assert (fused.operators.count("attention"), fused.graphs) == (1, 1)


def by_token(attended):
    return attended.transpose(1, 2).flatten(2)


def spelled(q, k, v, scores=lambda x: x / 4):
    return by_token(F.dropout(scores(q @ k.mT).softmax(-1), training=False) @ v)


def by_math(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        attended = F.scaled_dot_product_attention(q, k, v, mask)
    return attended.transpose(1, 2).contiguous().flatten(2)


def in_windows(scores, bias):
    """As Swin masks its shifted windows."""
    grouped_scores = scores.view(2, 2, *scores.shape[1:]) + bias[:2, None][None]
    return grouped_scores.view(scores.shape)


def from_positions(q):
    return (torch.arange(q.shape[2], device=q.device)[:, None] >= 0).expand(-1, q.shape[2])


#: Each takes q, k, v, and a bias of `[heads, queries, keys]`.
FOUND = {
    "plain": lambda q, k, v, b: spelled(q, k, v),
    "scaled queries": lambda q, k, v, b: spelled(q * 0.2, k, v, lambda x: x),
    "a bias and a mask": lambda q, k, v, b: spelled(q, k, v, lambda x: x / 4 + b + b[0, 0]),
    "the bias first, then scaled": lambda q, k, v, b: spelled(q, k, v, lambda x: (b + x) * 0.3),
    "windows": lambda q, k, v, b: spelled(q, k, v, lambda x: in_windows(x / 4 + b, b)),
    "a float32 softmax": lambda q, k, v, b: by_token(
        (q @ k.mT / 4).softmax(-1, torch.float32).to(q.dtype) @ v
    ),
    "PyTorch's, with a transposed bias": lambda q, k, v, b: by_math(q, k, v, b.mT),
    "PyTorch's, with empty rows": lambda q, k, v, b: by_math(q, k, v, b[0] > b[1, :, :1] * 9),
    "PyTorch's, hiding nothing": lambda q, k, v, b: by_math(q, k, v, from_positions(q)),
    "fused, with a bias": lambda q, k, v, b: by_token(
        F.scaled_dot_product_attention(q, k, v, b[None])
    ),
    "fused, from copies": lambda q, k, v, b: by_token(
        F.scaled_dot_product_attention((q * 0.2).contiguous(), k.contiguous(), v, scale=1.0)
    ),
}
LEFT = {
    "float32": lambda q, k, v, b: spelled(q.float(), k.float(), v.float()),
    "capped scores": lambda q, k, v, b: spelled(q, k, v, lambda x: (x / 4).tanh()),
    "filled scores": lambda q, k, v, b: spelled(q, k, v, lambda x: (x / 4).masked_fill(b > 1, -9)),
    "a negative scale": lambda q, k, v, b: spelled(q, k, v, lambda x: x * -0.25),
    "a softmax over the queries": lambda q, k, v, b: (q @ k.mT / 4).softmax(-2) @ v,
    "weights that are returned": lambda q, k, v, b: ((w := (q @ k.mT / 4).softmax(-1)) @ v, w),
    "transposed scores": lambda q, k, v, b: spelled(q, k, v, lambda x: x.mT / 4),
}


def operands(device, tokens=21, depth=32):
    arrays = [heads(4, 3, tokens, depth, device) for _ in range(3)]
    for each in arrays:
        torch._dynamo.mark_static(each, 3)
    return *arrays, torch.randn(3, tokens, tokens, device=device).half()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", FOUND)
def test_attention_in_any_of_its_forms_is_one_kernel(device, name):
    fused = Fused(FOUND[name], as_on_gpu=True).check(*operands(device), tolerance=1e-2)
    assert fused.operators[-1] == "attention"
    assert not {"bmm", "exp", "any"} & set(fused.operators)
    if name in ("plain", "PyTorch's, hiding nothing", "fused, from copies"):
        assert fused.operators == ["attention"]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["a bias and a mask", "windows"])
def test_a_bias_of_any_length_takes_one_compilation(device, name):
    fused = Fused(FOUND[name], dynamic=True, as_on_gpu=True)
    for tokens in (21, 64, 70):
        fused.check(*operands(device, tokens), tolerance=1e-2)
    assert (fused.operators[-1], fused.graphs) == ("attention", 1)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", [n for n in FOUND if n != "the bias first, then scaled"])
def test_heads_that_our_kernel_lacks_go_to_one_of_pytorchs(device, name):
    fused = Fused(FOUND[name], as_on_gpu=True).check(*operands(device, depth=24), tolerance=1e-2)
    assert fused.operators[-1].startswith("_scaled_dot_product")
    assert "bmm" not in fused.operators


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", LEFT)
def test_what_only_resembles_attention_is_left(name):
    fused = Fused(LEFT[name], as_on_gpu=True).check(*operands("cpu"), tolerance=1e-2)
    assert fused.operators.count("bmm") == 2


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["windows", "PyTorch's, with a transposed bias"])
@pytest.mark.parametrize("depth", [24, 32])
def test_inductor_compiles_the_rewritten_attention(name, depth):
    given = operands("cuda", 49, depth)
    with torch.no_grad():
        assert_near(torch.compile(FOUND[name], backend="sievelet")(*given), FOUND[name](*given))


class Scaled(torch.nn.Module):
    """Scales its queries and copies its heads, as Whisper does."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (torch.nn.Linear(128, 128) for _ in range(4))

    def forward(self, x):
        parts = self.q(x) * 0.125, self.k(x), self.v(x)
        parts = (each.unflatten(2, (2, 64)).transpose(1, 2).contiguous() for each in parts)
        return self.out(by_token(F.scaled_dot_product_attention(*parts, scale=1.0)))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("tokens", [40, 700])
def test_scaled_queries_join_the_keys_and_values(device, tokens):
    model, _ = sv.torch.convert(Scaled().to(device).half().eval(), min_speedup=0)
    fused = Fused(model, as_on_gpu=True)
    fused.check_near(torch.randn(2, tokens, 128, device=device).half())
    assert "one product for 3 layers" in fused.notes
    assert not {"clone", "mul"} & set(fused.operators)


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("weights", ["float16", "int8"])
def test_attention_writes_feature_major_for_a_sparse_layer(weights):
    x = torch.randn(3, 50, 128, device="cuda").half()
    options = {"sparsity": {"out": 0.75}, "vector": 64, "min_speedup": 0, "calibration": [x]}
    options |= {"activations": "static"} if weights == "int8" else {}
    model, _ = sv.torch.convert(Scaled().cuda().half().eval(), weights, **options)
    assert "in the kernel of its attention" in Fused(model).check_near(x).notes
    with torch.no_grad():
        assert_near(torch.compile(model, backend="sievelet")(x), model(x))


@pytest.mark.usefixtures("fresh_compiler")
def test_rotary_tables_are_stored_once():
    def run(q, k, angles):
        cos, sin = ((each * 1.1).half() for each in (angles.cos(), angles.sin()))
        return [x * cos[:, None] + x.flip(-1) * sin[:, None] for x in (q, k)]

    q, k, *_ = operands("cpu")
    fused = Fused(run, as_on_gpu=True).check(q, k, torch.randn(4, 21, 32))
    assert fused.operators.count("as_strided") == 2


@pytest.mark.usefixtures("fresh_compiler")
def test_heads_that_are_tiled_are_not_taken_for_grouped_ones():
    def run(q, k, v):
        k, v = (each[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2) for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v, MASKS["causal"](2, 11, 71))

    assert "attention" in Fused(run, as_on_gpu=True).check(*given("cpu"), tolerance=5e-3).operators
