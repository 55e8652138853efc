"""Attention under a boolean mask: what the backend replaces, and the kernels that it then runs."""

import pytest
import torch
import torch.nn.functional as F

import sievelet as sv
from compiling import Fused
from sievelet.torch import _operators
from sievelet.torch._fusion.attention import packed_mask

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
    scores = (q.double() @ k.mT * scale).masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2)


#: Batch, query heads, key heads, queries, keys and depth: decoding, short, and in large tiles.
SIZES = [(2, 8, 2, 1, 700, 128), (3, 4, 4, 1, 1, 64), (3, 6, 2, 37, 133, 32), (2, 2, 1, 9, 9, 256)]
SIZES += [pytest.param((3, 32, 8, 300, 333, 128), marks=pytest.mark.gpu)]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_every_kind_of_mask_gives_the_reference(device, size):
    batch, query_heads, key_heads, queries, keys, depth = size
    dtype = torch.bfloat16 if depth == 32 else torch.float16
    q = heads(batch, query_heads, queries, depth, device, dtype)
    k, v = (heads(batch, key_heads, keys, depth, device, dtype) for _ in range(2))
    for make in MASKS.values():
        mask = make(batch, queries, keys).to(device)
        got = _operators.masked_attention(q, k, v, *packed_mask(mask, keys), 0.1, None, 0)
        tolerance = 4 * torch.finfo(dtype).eps
        expected = reference(q, k, v, mask, 0.1)
        torch.testing.assert_close(got.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("size", [SIZES[0], SIZES[2]], ids=str)
def test_a_quantized_result_is_exact(device, size):
    """Each query sees one key, so that attention gives that key's values unchanged."""
    batch, query_heads, key_heads, queries, keys, depth = size
    q = heads(batch, query_heads, queries, depth, device)
    k = heads(batch, key_heads, keys, depth, device) * 0
    v = (heads(batch, key_heads, keys, depth, device) * 200).round() * 0.1875  # half of them ties
    mask = torch.eye(keys, dtype=torch.bool, device=device)[-queries:]
    got = _operators.masked_attention(q, k, v, *packed_mask(mask, keys), 0.1, 0.375, -7)
    expected = ((reference(q, k, v, mask, 0.1) / 0.375).round() - 7).clamp(-128, 127)
    assert torch.equal(got, expected.to(torch.int8))


@pytest.mark.usefixtures("fresh_compiler")
def test_static_quantizing_joins_the_attention_before_it(device):
    w = sv.pack(sv.quantize(torch.randn(24, 6 * 32, device=device), axis=0))

    mask = MASKS["causal"](2, 11, 71).to(device)

    def run(q, k, v):
        k, v = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in (k, v))
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        return sv.linear(sv.quantize(attended.transpose(1, 2).flatten(2), 0.01, 3), w)

    fused = Fused(run, as_on_gpu=True).check_near(*given(device))
    assert fused.operators[-2:] == ["masked_attention", "product"]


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
    assert fused.operators.count("masked_attention") == 2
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
    assert (fused.operators.count("masked_attention"), fused.graphs) == (1, 1)


LEFT = {
    "a mask for each head": lambda q, k, v: grouped(q, k, v, torch.arange(71) % 7 > q[..., :1] % 1),
    "an additive mask": lambda q, k, v: grouped(
        q, k, v, torch.where(k[0, 0, :, :11].T > 0, 0, -1.0).half()
    ),
    "float32": lambda q, k, v: grouped(q.float(), k.float(), v.float(), k[0, 0, :, :11].T > -1),
}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", LEFT)
def test_other_attention_is_left_to_pytorch(name):
    fused = Fused(LEFT[name], as_on_gpu=True).check(*given("cpu"), tolerance=5e-3)
    assert "masked_attention" not in fused.operators


@pytest.mark.usefixtures("fresh_compiler")
def test_heads_that_are_tiled_are_not_taken_for_grouped_ones():
    def run(q, k, v):
        k, v = (each[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2) for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v, MASKS["causal"](2, 11, 71))

    assert (
        "masked_attention"
        in Fused(run, as_on_gpu=True).check(*given("cpu"), tolerance=5e-3).operators
    )
