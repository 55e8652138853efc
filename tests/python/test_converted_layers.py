"""Converted models go on working as the float ones did."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import sievelet as sv
from sievelet.torch._attention import MultiheadAttention
from tiny_models import convert, error, language_model, mlp, token_batches


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_language_models_generate(device, kind):
    model = language_model(kind).to(device)
    batch = token_batches(model)[0]
    expected = model(**batch).logits
    _, report = convert(model)
    assert [row.name for row in report if not row.converted] == ["lm_head"] * (kind != "llama")
    assert error(model(**batch).logits, expected) < 0.03
    options = {"inputs": batch["input_ids"], "min_new_tokens": 4, "max_new_tokens": 4}
    assert torch.equal(model.generate(**options), model.generate(**options, use_cache=False))


@pytest.mark.parametrize("activations", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "stride", "shape"),
    [
        (nn.Conv1d, 1, (2, 24, 7)),
        (nn.Conv2d, 1, (2, 24, 5, 7)),
        (nn.Conv2d, (2, 3), (2, 24, 5, 7)),
        (nn.Conv2d, 1, (24, 5, 7)),
        (nn.Conv2d, 1, (3, 24, 1, 1)),
        (nn.Conv3d, 2, (1, 24, 3, 4, 5)),
    ],
)
def test_convolutions(device, activations, kind, stride, shape):
    original, x = kind(24, 40, 1, stride).to(device), torch.randn(shape, device=device)
    layer, _ = convert(original, activations=activations, calibration=[x], smoothing=0.5)
    assert error(layer(x), original(x)) < 0.02
    assert layer(x).is_contiguous()
    if x.dim() == 4:
        y = layer(x.contiguous(memory_format=torch.channels_last))
        assert y.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(y, layer(x))
        assert layer(x[:0]).shape == original(x[:0]).shape


def test_tied_layers_share_one_weight(device):
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = first.weight
    model, x = nn.Sequential(first, second, first), torch.randn(50, 32)
    expected = model(x)
    _, report = convert(model, activations="static", calibration=[x])
    assert (report[1].bytes, report[1].notes) == (0, ("tied to 0",))
    model = copy.deepcopy(model).to(device)
    assert model[0] is model[2]
    assert model[0].stored.packed is model[1].stored.packed
    assert error(model(x.to(device)), expected) < 0.03


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 8, "vdim": 12, "add_bias_kv": True},
        {"add_zero_attn": True},
    ],
)
def test_split_attention_is_pytorchs(options, batch, need_weights):
    original = nn.MultiheadAttention(16, 4, **options).eval()
    split = MultiheadAttention(original).eval()
    inputs = [torch.randn(*batch, n, k) for n, k in [(5, 16), (6, split.kdim), (6, split.vdim)]]
    inputs = [x if split.batch_first else x.movedim(-2, 0) for x in inputs]
    causal = torch.ones(5, 6, dtype=torch.bool).triu(1)
    padding = (torch.arange(6) > 3).expand(*batch, 6)
    for masks in (
        {},
        {"attn_mask": causal, "is_causal": True},
        {"attn_mask": causal, "key_padding_mask": padding},
        {"attn_mask": torch.randn(4 * max(batch, default=1), 5, 6), "average_attn_weights": False},
    ):
        expected = original(*inputs, need_weights=need_weights, **masks)
        torch.testing.assert_close(split(*inputs, need_weights=need_weights, **masks), expected)


@pytest.mark.filterwarnings("error:a converted layer's weight")
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("skip", [(), "*.self_attn", "encoder.layers.0", "*_proj"])
def test_pytorchs_transformer_leaves_its_fused_path(device, skip):
    torch.manual_seed(0)
    model = nn.Transformer(32, 4, 2, 1, 64, batch_first=True).to(device).eval()
    source, target = torch.randn(2, 2, 6, 32, device=device)
    padding = (torch.arange(6, device=device) > 3).expand(2, 6)
    batch = {"src": source, "tgt": target}
    batch |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.no_grad():
        expected = model(**batch)
        convert(model, calibration=[batch], skip=skip)
        assert 1e-4 < error(model(**batch), expected) < 0.02
    is_original = isinstance(model.encoder.layers[1].self_attn, nn.MultiheadAttention)
    assert is_original == (skip in ("*.self_attn", "*_proj"))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.functional, self.raw = nn.Linear(16, 24), nn.Linear(24, 8)

    def forward(self, x):
        x = functional.linear(x, self.functional.weight, self.functional.bias)
        return x.to(self.raw.weight.dtype) @ self.raw.weight.T


def test_reading_the_weight_directly(device):
    model, x = Reader().to(device), torch.randn(5, 16, device=device)
    expected = model(x)
    seen, report = convert(copy.deepcopy(model), calibration=[x])
    assert [row.converted for row in report] == [True, False]
    assert error(seen(x), expected) < 0.02

    convert(model)
    weight = model.raw.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((8, 24), torch.float32, device)
    with pytest.warns(UserWarning, match="rebuilt at each use"):
        assert error(model(x), expected) < 0.02
    with pytest.raises(TypeError, match="read-only"):
        weight.data.zero_()
    with pytest.raises(TypeError, match="read-only"):
        model.raw.weight = nn.Parameter(torch.zeros(8, 24))


@pytest.mark.parametrize("options", [{}, {"activations": "static", "sparsity": 0.5}])
def test_copying_moving_and_state_dicts(device, options):
    x = torch.randn(64, 128)
    model, _ = convert(mlp(), calibration=[x], smoothing=0.5, **options)
    expected = model(x)
    assert torch.equal(copy.deepcopy(model)(x), expected)
    moved = copy.deepcopy(model).to(device)
    assert error(moved(x.to(device)), expected) < 1e-3
    assert torch.equal(copy.deepcopy(moved).cpu()(x), expected)

    torch.save(moved, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    assert torch.equal(unpickled(x), expected)

    torch.save(moved.state_dict(), file := io.BytesIO())
    other, _ = convert(nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu"))
    assert torch.equal(other(x), expected)

    moved.half()
    assert moved[0].weight.dtype == moved(x.to(device).half()).dtype == torch.float16
    assert error(moved(x.to(device).half()), expected) < 0.03


def test_sibling_weights_stay_in_one_buffer(device, tmp_path):
    model, _ = convert(nn.MultiheadAttention(128, 4).eval())
    x = torch.randn(3, 128)
    expected = model(x, x, x)[0]
    loaded, _ = convert(nn.MultiheadAttention(128, 4).to(device))
    loaded.load_state_dict(model.state_dict())
    sv.torch.save(model, tmp_path)
    filled = sv.torch.load(nn.MultiheadAttention(128, 4, device="meta"), tmp_path, device)
    model.to(device)
    for one in (model, loaded, filled, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert one.q_proj.stored.packed._tensor is one.v_proj.stored.packed._tensor
        assert error(one(*[x.to(device)] * 3)[0], expected) < 0.005


def test_state_dicts_that_do_not_fit():
    model, _ = convert(mlp())
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight\.header"):
        model.load_state_dict(mlp().state_dict())
    with pytest.raises(RuntimeError, match=r"has shape \[64, 128\]; expected \[256, 128\]"):
        model.load_state_dict(convert(mlp(hidden=64))[0].state_dict())
    state = model.state_dict()
    state["0.weight.header"][0] = 99
    with pytest.raises(RuntimeError, match="99"):
        model.load_state_dict(state)


def test_hooks_autocast_and_gradients():
    model, calls = mlp(), []
    handle = model[0].register_forward_hook(lambda module, *_: calls.append(module))
    convert(model)
    x = torch.randn(2, 128, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
    handle.remove()
    y = model(x).add_(x)
    assert calls == [model[0]]
    with pytest.raises(RuntimeError, match="has no gradient"):
        y.sum().backward()


@pytest.mark.parametrize("kind", ["gpt2", "t5", "encoder", "convolution", "reader"])
def test_models_trace_without_a_break(kind):
    if kind in ("gpt2", "t5"):
        model = language_model(kind)
        batch = token_batches(model)[0] | {"use_cache": False, "return_dict": False}
    elif kind == "encoder":
        model, batch = nn.TransformerEncoderLayer(32, 4, 64).eval(), {"src": torch.randn(5, 2, 32)}
    elif kind == "convolution":
        model, batch = nn.Conv2d(8, 8, 1, 2), {"input": torch.randn(2, 8, 5, 5)}
    else:
        model, batch = Reader(), {"x": torch.randn(5, 16)}
    model, _ = convert(model, activations="static", calibration=[batch], smoothing=0.5)
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert error(compiled(**batch)[0], model(**batch)[0]) < (0.02 if kind == "reader" else 1e-6)


@pytest.mark.gpu
def test_a_converted_model_runs_in_a_cuda_graph():
    x = torch.randn(16, 128, device="cuda")
    model, _ = convert(mlp().cuda(), activations="static", calibration=[x], smoothing=0.5)
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))
