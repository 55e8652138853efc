"""What PyTorch and its libraries expect of a layer, and get from a converted one."""

import copy
import gc
import operator
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import sievelet as sv
from sievelet.torch._filling import VERSION_KEY
from tiny_models import convert, error, language_model, mlp, token_batches

pytestmark = pytest.mark.filterwarnings("ignore:a converted layer's weight is read as")

WRITES = {
    "iadd": lambda layer: operator.iadd(layer.weight, 1),
    "imul on data": lambda layer: operator.imul(layer.weight.data, 2),
    "set data": lambda layer: setattr(layer.weight, "data", torch.zeros(6, 8)),
    "set": lambda layer: setattr(layer, "weight", torch.zeros(6, 8)),
    "setitem": lambda layer: operator.setitem(layer.weight.data, (0, slice(2)), 0),
    "set by mask": lambda layer: operator.setitem(layer.weight, layer.weight > 0, 0),
    "slice": lambda layer: layer.weight[1:3].zero_(),
    "iadd on a slice": lambda layer: operator.iadd(layer.weight[1:3], 1),
    "view of a view": lambda layer: layer.weight.T[2].detach().fill_(1),
    "reshape": lambda layer: layer.weight.reshape(-1).clamp_(0),
    "chunk": lambda layer: layer.weight.chunk(2)[1].mul_(2),
    "same type": lambda layer: layer.weight.float().contiguous().neg_(),
    "out": lambda layer: torch.add(torch.ones(6, 8), 1, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2),
    "numpy": lambda layer: layer.weight.numpy().fill(0),
    "numpy of a slice": lambda layer: np.asarray(layer.weight[0]).fill(0),
    "init": lambda layer: layer.reset_parameters(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_no_write_to_a_weight_is_lost(write, mode):
    layer, _ = convert(nn.Linear(8, 6))
    with mode(), pytest.raises((TypeError, ValueError), match="read-only"):
        WRITES[write](layer)


def test_views_of_a_weight_are_read_and_copies_are_written():
    layer, _ = convert(nn.Linear(8, 6))
    weight, x = layer.weight, torch.randn(3, 8)
    matrix = weight.clone().add_(0)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(weight.T[1:, ::2] * 1, matrix.T[1:, ::2])
            assert torch.equal(functional.linear(x, weight[:2]), functional.linear(x, matrix[:2]))
            assert weight[1, 2].item() == matrix[1, 2].item()
            assert not weight.double().zero_().any()
            assert not weight.T.contiguous().zero_().any()


@pytest.mark.parametrize(("kind", "target"), [("llama", "q_proj"), ("gpt2", "c_attn")])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_run_on_converted_layers_and_do_not_merge(kind, target):
    peft = pytest.importorskip("peft")
    model = language_model(kind)
    batch = token_batches(model)[0]
    plain = model(**batch).logits

    def adapted(base):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=[target], init_lora_weights=False, lora_alpha=64)
        return peft.get_peft_model(base, config)

    expected = adapted(copy.deepcopy(model))(**batch).logits
    found = adapted(convert(model)[0])
    assert error(found(**batch).logits, expected) < min(0.03, error(plain, expected))
    for is_safe in (False, True):
        with pytest.raises(TypeError, match="merge adapters"):
            found.merge_and_unload(safe_merge=is_safe)


@pytest.mark.parametrize("mean_resizing", [False, True])
def test_a_converted_head_is_resized(mean_resizing):
    model = language_model("llama")
    batch = token_batches(model)[0]
    expected = model(**batch).logits
    convert(model)[0].resize_token_embeddings(99, mean_resizing=mean_resizing)
    assert error(model(**batch).logits[..., :-3], expected) < 0.03


@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_a_converted_layer_is_of_its_class_and_is_converted_once(kind):
    original = kind(8, 6) if kind is nn.Linear else kind(8, 6, 1)
    original.scales_residual = True
    layer = pickle.loads(pickle.dumps(convert(original)[0]))
    assert isinstance(layer, kind)
    assert layer.scales_residual
    with pytest.warns(UserWarning, match="changed no layer"):
        assert convert(layer)[0] is layer


def subclass(forward):
    return type("Own", (nn.Linear,), {"forward": forward})


SAME = {
    "matmul": lambda m, x: x @ m.weight.T + m.bias,
    "einsum": lambda m, x: torch.einsum("...k,nk->...n", x, m.weight) + m.bias,
    "casts the weight": lambda m, x: functional.linear(x, m.weight.to(x), m.bias.to(x)),
    "casts the input": lambda m, x: nn.Linear.forward(m, x.to(m.weight.dtype)),
    "widens": lambda m, x: functional.linear(x.float(), m.weight.float(), m.bias.float()),
}
DIFFERENT = {
    "no transpose": lambda m, x: x @ m.weight + m.bias,
    "no bias": lambda m, x: x @ m.weight.T,
    "residual": lambda m, x: nn.Linear.forward(m, x) + x,
    "wide clamp": lambda m, x: nn.Linear.forward(m, x).clamp(-1e4, 1e4),
    "factor of one": lambda m, x: nn.Linear.forward(m, x) * 1.0,
    "reads values": lambda m, x: nn.Linear.forward(m, x) if x.max() < 1e4 else x,
    "tuple": lambda m, x: (nn.Linear.forward(m, x),),
    "second argument": lambda m, x, more=0: nn.Linear.forward(m, x) + more,
    "float64": lambda m, x: nn.Linear.forward(m, x).double(),
}


@pytest.mark.parametrize("name", SAME)
def test_subclasses_that_compute_the_same_are_converted(tmp_path, name):
    original = subclass(SAME[name])(16, 16).bfloat16()
    x = torch.randn(5, 16).to(torch.float16 if "casts" in name else torch.bfloat16)
    expected = original(x)
    layer, report = convert(original)
    assert report[0].converted
    sv.torch.save(layer, tmp_path)
    loaded = sv.torch.load(type(original)(16, 16, device="meta"), tmp_path)
    for one in (layer, loaded, sv.torch.load(copy.deepcopy(layer), tmp_path)):
        assert one(x).dtype == expected.dtype
        assert error(one(x), expected) < 0.03


@pytest.mark.parametrize("name", DIFFERENT)
def test_other_subclasses_are_left(name):
    model = nn.Sequential(subclass(DIFFERENT[name])(16, 16), nn.Linear(16, 16))
    nn.init.zeros_(model[0].bias)
    assert convert(model)[1][0].reason == "Own has its own forward"


def test_falcon_is_converted():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.FalconModel(transformers.FalconConfig(vocab_size=96, **sizes)).eval()
    batch = token_batches(model)[0]
    expected = model(**batch).last_hidden_state
    assert all(row.converted for row in convert(model)[1])
    assert error(model(**batch).last_hidden_state, expected) < 0.03


def test_the_meta_device_and_back(device, tmp_path):
    x = torch.randn(3, 128, device=device)
    model, _ = convert(mlp().to(device), calibration=[x], smoothing=0.5)
    expected, state = model(x), copy.deepcopy(model.state_dict())
    sv.torch.save(model, tmp_path)
    memory = weakref.ref(model[0].stored.packed._tensor)
    model.to("meta")
    gc.collect()
    assert memory() is None
    assert model[0].weight.is_meta
    assert model(x.to("meta")).shape == expected.shape
    assert "int8" in repr(pickle.loads(pickle.dumps(model)))
    with pytest.raises(ValueError, match="meta device"):
        sv.torch.save(model, tmp_path)

    emptied, assigned = copy.deepcopy(model).to_empty(device=device), copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="lost its weight"):
        emptied(x)
    emptied.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    for filled in (emptied, assigned.to(device), sv.torch.load(model, tmp_path, device)):
        assert torch.equal(filled(x), expected)


def test_a_models_size_counts_each_packed_weight_once(device):
    model = language_model("llama")
    before = model.get_memory_footprint()
    _, report = convert(model)
    saved = sum(row.original_bytes - row.bytes for row in report)
    assert (report.original_bytes, report.bytes) == (before, model.get_memory_footprint())
    assert report.bytes == pytest.approx(before - saved, rel=0.02)
    assert not [key for key in model.state_dict() if "packed_bytes" in key]
    for one in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.to(device)):
        for layer in (one.lm_head, *one.model.layers[0].self_attn.children()):
            assert layer.packed_bytes.is_set_to(layer.stored.packed._tensor)


@torch.no_grad()
def test_a_converted_model_exports():
    model, x = convert(mlp())[0], torch.randn(3, 128)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("bias", [False, True])
def test_each_layer_keeps_its_float_type(tmp_path, bias):
    def make():
        return nn.Sequential(nn.Embedding(64, 8), nn.Linear(8, 8, bias), nn.Linear(8, 8, bias))

    model = make().half()
    sv.torch.save(convert(copy.deepcopy(model))[0], tmp_path)
    assert sv.load(tmp_path / "sievelet.safetensors")[VERSION_KEY] == 1
    model[2].float()
    sv.torch.save(convert(model)[0], tmp_path)
    assert sv.load(tmp_path / "sievelet.safetensors")[VERSION_KEY] == 2
    loaded = sv.torch.load(make(), tmp_path)
    assert [layer.weight.dtype for layer in loaded] == [torch.float16] * 2 + [torch.float32]
    loaded.load_state_dict(model.state_dict())


@pytest.mark.parametrize("writer", [sv.torch.save, lambda m, folder: m.save_pretrained(folder)])
def test_a_half_t5_keeps_its_float32_layers(tmp_path, writer):
    model = language_model("t5").half()
    wide = model.encoder.block[0].layer[1].DenseReluDense.wo.float()
    wide.weight.data *= 3e5
    batch = token_batches(model)[0]
    expected = convert(model)[0](**batch).logits
    writer(model, tmp_path)
    assert expected.isfinite().all()
    assert torch.equal(sv.torch.load(language_model("t5"), tmp_path)(**batch).logits, expected)
