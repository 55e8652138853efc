"""Checkpoints that other tools wrote, or are to read."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import sievelet as sv
from tiny_models import convert, error, language_model, token_batches

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
INT8 = {"num_bits": 8, "type": "int"}
PLAIN = {"smoothing": None, "rotation": None}


def empty(model):
    with torch.device("meta"):
        return type(model)(model.config)


def quantize_folder(folder, suffix, symmetric=True, extra=None):
    """Makes a W8A8 checkpoint of the matrices whose layers' names have `suffix`."""
    tensors = safetensors.load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith(f"{suffix}.weight")]:
        quantized = sv.quantize(tensors[key], axis=0)
        tensors |= {key: quantized.values, f"{key}_scale": quantized.scale[:, None]}
    safetensors.save_file(tensors | (extra or {}), folder / "model.safetensors")
    inputs = INT8 | {"strategy": "token", "dynamic": True, "symmetric": symmetric}
    group = {"weights": INT8 | {"strategy": "channel"}, "input_activations": inputs}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group | {"targets": [f"re:.*{suffix}$"]}},
    }
    (folder / "config.json").write_text(json.dumps(config))


def vit():
    config = transformers.ViTConfig(**SIZES, num_attention_heads=2, image_size=16, patch_size=8)
    model = transformers.ViTForImageClassification(config)
    return model, "dense", {"pixel_values": torch.randn(1, 3, 16, 16)}


def llava():
    vision = transformers.CLIPVisionConfig(
        **SIZES, num_attention_heads=2, image_size=8, patch_size=8
    )
    text = transformers.LlamaConfig(**SIZES, num_attention_heads=2, vocab_size=70)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=69, vision_feature_layer=-1
    )
    batch = {"input_ids": torch.tensor([[1, 69, 7]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    return transformers.LlavaForConditionalGeneration(config), "_proj", batch


@pytest.mark.parametrize("make", [vit, llava])
def test_the_names_that_transformers_writes(tmp_path, make):
    torch.manual_seed(0)
    model, suffix, batch = make()
    model.eval().save_pretrained(tmp_path)
    assert safetensors.load_file(tmp_path / "model.safetensors").keys() != model.state_dict().keys()
    quantize_folder(tmp_path, suffix)
    loaded = sv.torch.load(empty(model), tmp_path)
    assert 0 < error(loaded(**batch).logits, model(**batch).logits) < 0.03


def test_only_what_the_class_ignores_is_passed_over(tmp_path):
    model = language_model("llama")
    model.save_pretrained(tmp_path)
    quantize_folder(tmp_path, "_proj", extra={"draft.weight": torch.ones(4)})
    target, batch = empty(model), token_batches(model)[0]
    with pytest.raises(ValueError, match=r"draft\.weight, which the model lacks"):
        sv.torch.load(target, tmp_path)
    target._keys_to_ignore_on_load_unexpected = [r"^draft\."]
    assert error(sv.torch.load(target, tmp_path)(**batch).logits, model(**batch).logits) < 0.03


def test_asymmetric_dynamic_activations(device, tmp_path):
    model = language_model("llama")
    model.save_pretrained(tmp_path)
    quantize_folder(tmp_path, "_proj", symmetric=False)
    loaded = sv.torch.load(empty(model), tmp_path, device)
    layer, batch = loaded.model.layers[0].mlp.up_proj, token_batches(loaded)[0]
    # Only a zero point lets 256 levels hold all of these.
    x = torch.arange(0, 256, 5.0, device=device)[:52].repeat(3, 2)[:, :64]
    exact = x @ sv.dequantize(layer.stored.packed.to_dense()).T
    assert error(layer(x), exact) < 1e-5
    assert error(torch.compile(layer, backend="eager", fullgraph=True)(x), exact) < 1e-5

    expected = loaded(**batch).logits
    sv.torch.save(loaded, tmp_path / "own")
    sv.torch.save(loaded, tmp_path / "theirs", format="compressed-tensors")
    loaded.save_pretrained(tmp_path / "pretrained")
    copies = [sv.torch.load(empty(model), tmp_path / name, device) for name in ("own", "theirs")]
    copies.append(type(model).from_pretrained(tmp_path / "pretrained", device_map=device))
    convert(model.to(device), skip="lm_head")[0].load_state_dict(loaded.state_dict())
    assert all(torch.equal(one(**batch).logits, expected) for one in (*copies, model))


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_hub_id(tmp_path, monkeypatch, is_ours):
    hub = pytest.importorskip("huggingface_hub")
    model, _ = convert(language_model("llama"))
    remote, cache = tmp_path / "remote", tmp_path / "commit"
    sv.torch.save(model, remote) if is_ours else model.save_pretrained(remote, max_shard_size=50000)
    cache.mkdir()

    def download(repository, name, revision):
        assert revision in (None, "commit")
        if repository != "owner/name" or not (remote / name).exists():
            raise hub.errors.EntryNotFoundError(name)
        return shutil.copy(remote / name, cache)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    batch = token_batches(model)[0]
    loaded = sv.torch.load(empty(model), "owner/name")
    assert torch.equal(loaded(**batch).logits, model(**batch).logits)
    with pytest.raises(ValueError, match="owner/other does not exist, and cannot be fetched"):
        sv.torch.load(empty(model), "owner/other")


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_compressed_tensors_reads_what_is_written_for_it(tmp_path, activations):
    model = language_model("llama")
    batch = token_batches(model)[0]
    convert(model, "int8", activations, calibration=[batch], skip="lm_head", **PLAIN)
    sv.torch.save(model, tmp_path, format="compressed-tensors")
    expected = model(**batch).logits
    assert torch.equal(sv.torch.load(empty(model), tmp_path)(**batch).logits, expected)
    pytest.importorskip("compressed_tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    # Its dynamic scale is the largest magnitude over 127.5, and ours over 127.
    assert error(theirs(**batch).logits, expected) < (0.02 if activations == "dynamic" else 2e-3)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", PLAIN | {"sparsity": 0.5}, "sparse; convert a dense model"),
        ("llama", PLAIN | {"sparsity": 0.5, "weights": "float16"}, "weights='int8'"),
        ("llama", PLAIN | {"smoothing": 0.5}, "smoothing=None"),
        ("llama", {"smoothing": None}, "rotated; convert with rotation=None"),
        ("gpt2", PLAIN, "in skip"),
    ],
)
def test_what_compressed_tensors_cannot_hold(tmp_path, kind, options, message):
    model = language_model(kind)
    convert(model, calibration=token_batches(model, 1), **options)
    with pytest.raises(ValueError, match=message):
        sv.torch.save(model, tmp_path, format="compressed-tensors")
    with pytest.raises(ValueError, match="format is 'gguf'"):
        sv.torch.save(model, tmp_path, format="gguf")
    assert not any(tmp_path.iterdir())


def pack(*arguments):
    program = Path(sv.__file__).parent / "bin" / "sievelet"
    return subprocess.run([program, "pack", *arguments], capture_output=True, text=True)


def test_the_command_packs_a_sharded_folder(tmp_path):
    model, folder, packed = language_model("gpt_neox"), tmp_path / "float", tmp_path / "packed"
    model.save_pretrained(folder, max_shard_size="60KB")
    assert pack(folder, "-o", packed, "--dtype", "int8").returncode == 0
    assert (packed / "config.json").read_text() == (folder / "config.json").read_text()
    loaded, batch = sv.torch.load(empty(model), packed), token_batches(model)[0]
    assert 0 < error(loaded(**batch).logits, model(**batch).logits) < 0.03

    first, *_, last = sorted(folder.glob("model-*"))
    shutil.copy(first, last)
    assert f"{last.name}: lacks" in pack(folder, "-o", tmp_path / "other").stderr
    last.unlink()
    assert last.name in pack(folder, "-o", tmp_path / "other").stderr
    assert "holds neither" in pack(packed, "-o", tmp_path / "other").stderr
    assert not (tmp_path / "other").exists()
