"""`save_pretrained` and `from_pretrained` of converted models, and converting while loading."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch

import sievelet as sv
from sievelet.torch._layers import PackedLayer
from tiny_models import convert, language_model, token_batches, with_outliers

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")
Causal = transformers.AutoModelForCausalLM
SIEVELET = {"quant_method": "sievelet", "min_speedup": 0}


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedLayer)]


@torch.no_grad()
def assert_same_bits(found, expected, batch=None):
    batch = batch or token_batches(expected)[0]
    assert packed_names(found) == packed_names(expected) != []
    assert torch.equal(found(**batch)[0], expected(**batch)[0])


def edit_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.fixture
def saved(tmp_path):
    model, _ = convert(language_model("llama"))
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"sparsity": 0.5, "vector": 8, "smoothing": 0.5}),
        ("llama", {"pattern": "2:4"}),
        ("gpt2", {"activations": "static"}),
        ("gpt_neox", {"weights": "float16", "sparsity": 0.75}),
        ("t5", {"smoothing": 0.5}),
    ],
)
def test_round_trip(device, tmp_path, kind, options):
    model = with_outliers(language_model(kind)).to(device)
    convert(model, calibration=token_batches(model, 1), **options)
    model.save_pretrained(tmp_path / "first", max_shard_size="40KB")
    assert len(list(tmp_path.glob("first/model-*"))) > 1
    loaded, facts = type(model).from_pretrained(
        tmp_path / "first", device_map=device, output_loading_info=True
    )
    assert not any(facts.values())
    assert_same_bits(loaded, model)
    copy.deepcopy(loaded).save_pretrained(tmp_path / "second")
    assert_same_bits(type(model).from_pretrained(tmp_path / "second").to(device), model)


def test_a_model_with_convolutions_and_batch_norms(device, tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128], depths=[2])
    model = transformers.ResNetForImageClassification(config).to(device)
    batch = {"pixel_values": torch.randn(2, 3, 32, 32, device=device)}
    model(**batch)  # so that the norms have statistics
    convert(model.eval(), calibration=[batch])
    model.save_pretrained(tmp_path)
    assert_same_bits(type(model).from_pretrained(tmp_path, device_map=device), model, batch)


def test_a_base_model_takes_its_part(saved, tmp_path):
    assert_same_bits(transformers.AutoModel.from_pretrained(tmp_path), saved.model)


def test_without_the_import_loading_fails(saved, tmp_path):
    script = f"""
import transformers
def load():
    return transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
try:
    load()
except ValueError as error:
    print(error)
import sievelet.torch
print(load())
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "needs `import sievelet.torch`" in output
    assert "PackedLinear" in output


def test_a_float_models_configuration_gives_no_random_weights(saved, tmp_path):
    language_model("llama").config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        Causal.from_pretrained(tmp_path)


def without(key):
    def damage(path):
        tensors = safetensors.load_file(path)
        safetensors.save_file({k: t.clone() for k, t in tensors.items() if k != key}, path)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:-5]),
        without("lm_head.weight.values"),
    ],
)
def test_a_damaged_shard_is_named(saved, tmp_path, damage):
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    damage(tmp_path / (name := places["lm_head.weight.values"]))
    with pytest.raises((OSError, ValueError), match=name):
        Causal.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=name):
        sv.torch.load(language_model("llama"), tmp_path)


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"intermediate_size": 64}]
)
def test_a_configuration_that_does_not_fit_is_named(saved, tmp_path, change):
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ValueError, match=r"config\.json"):
        Causal.from_pretrained(tmp_path)


def test_saving_again_leaves_no_old_shard(saved, tmp_path):
    other, _ = convert(language_model("llama"), sparsity=0.5)
    other.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert_same_bits(Causal.from_pretrained(tmp_path), other)


def test_an_interrupted_save_leaves_the_old_model(saved, tmp_path, monkeypatch):
    write, calls = transformers.modeling_utils.safe_save_file, []

    def interrupted(*args, **kwargs):
        calls.append(write(*args, **kwargs))
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", interrupted)
    other, _ = convert(language_model("llama"), sparsity=0.5)
    with pytest.raises(KeyboardInterrupt):
        other.save_pretrained(tmp_path, max_shard_size="40KB")
    assert_same_bits(Causal.from_pretrained(tmp_path), saved)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"sparsity": {"*.mlp": 0.5}, "skip": ["*.1.*.o_proj"]}), ("gpt2", {}), ("t5", {})],
)
def test_converting_while_loading(device, tmp_path, kind, options):
    model = language_model(kind).to(device)
    model.save_pretrained(tmp_path / "float", max_shard_size="60KB")
    _, report = convert(model, **options)
    loaded = type(model).from_pretrained(
        tmp_path / "float", quantization_config=SIEVELET | options, device_map=device
    )
    assert_same_bits(loaded, model)
    assert [(row.name, row.format) for row in loaded.hf_quantizer.report] == [
        (row.name, row.format) for row in report
    ]
    loaded.save_pretrained(tmp_path / "converted")
    assert_same_bits(type(model).from_pretrained(tmp_path / "converted", device_map=device), model)


def test_only_one_block_is_float_at_a_time(tmp_path, monkeypatch):
    config = language_model("llama").config
    config.num_hidden_layers = 11
    Causal.from_config(config).save_pretrained(tmp_path)
    put, most = transformers.core_model_loading.set_param_for_module, [0]

    def counting(model, *args):
        put(model, *args)
        layers = [m for m in model.model.modules() if type(m) is torch.nn.Linear]
        most.append(sum(not layer.weight.is_meta for layer in layers))

    monkeypatch.setattr(transformers.core_model_loading, "set_param_for_module", counting)
    Causal.from_pretrained(tmp_path, quantization_config=SIEVELET)
    assert max(most) == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsty": 0.5}, "sparsty"),
        ({"sparsity": 2}, "sparsity is 2"),
        ({"calibration": []}, "To calibrate"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    language_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        Causal.from_pretrained(tmp_path, quantization_config=SIEVELET | options)


def test_a_trained_model_goes_through_a_pipeline(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        before = transformers.pipeline("feature-extraction", name, device="cpu")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    convert(before.model)
    before.save_pretrained(tmp_path)
    after = transformers.pipeline("feature-extraction", str(tmp_path), device="cpu")
    assert packed_names(after.model)
    assert after("A sieve holds no water.") == before("A sieve holds no water.")
