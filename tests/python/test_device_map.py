"""Models that a `device_map` has spread or offloaded."""

import copy

import pytest
import torch

import sievelet as sv
from sievelet.torch._layers import PackedLayer
from tiny_models import convert, error, language_model, token_batches, with_outliers

accelerate = pytest.importorskip("accelerate")
Causal = pytest.importorskip("transformers", minversion="5").AutoModelForCausalLM


@pytest.fixture
def places(device):
    """With a GPU, "cpu" offloads too."""
    main = 0 if device == "cuda" else "cpu"
    layers = {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "disk"}
    return layers | {"model.embed_tokens": main, "model.norm": main, "model.rotary_emb": main}


@pytest.fixture
def load(places, tmp_path):
    def load(name, **options):
        folders = {"device_map": dict(places), "offload_folder": tmp_path / "offloaded"}
        return Causal.from_pretrained(tmp_path / name, **folders, **options)

    return load


@pytest.fixture
def resident(device, tmp_path):
    model = with_outliers(language_model("llama")).to(device)
    model.save_pretrained(tmp_path / "float")
    return model


@torch.no_grad()
def logits(model, device):
    return model(torch.arange(2, 34, device=device).view(2, 16)).logits


def assert_offloaded(model, device):
    for name, module in model.named_modules():
        if isinstance(module, PackedLayer):
            is_offloaded = device == "cuda" or not name.startswith("model.layers.0")
            assert (module.stored.is_offloaded, module.device.type) == (is_offloaded, device)
            assert is_offloaded == (module.packed_bytes is None)
    assert isinstance(model.lm_head, PackedLayer)
    assert model.model.layers[1].input_layernorm.weight.is_meta


@pytest.mark.parametrize("options", [{}, {"sparsity": 0.5}])
def test_every_way_in(device, resident, load, places, tmp_path, options):
    model, report = convert(load("float"), **options)
    assert all(row.converted for row in report)
    model.save_pretrained(tmp_path / "pretrained")
    sv.torch.save(model, tmp_path / "own")
    whole = Causal.from_pretrained(tmp_path / "pretrained", device_map=device)
    expected = logits(whole, device)
    # The host rotates offloaded weights, and does not round as a GPU does.
    limit = 0 if device == "cpu" else 0.01
    assert error(logits(convert(resident, **options)[0], device), expected) <= limit
    for each in (
        model,
        load(
            "float", quantization_config={"quant_method": "sievelet", "min_speedup": 0, **options}
        ),
        load("pretrained"),
        sv.torch.load(load("float"), tmp_path / "own"),
        sv.torch.load(load("pretrained"), tmp_path / "own"),
        accelerate.dispatch_model(whole, places, offload_dir=tmp_path / "later"),
    ):
        assert torch.equal(logits(each, device), expected)
        assert_offloaded(each, device)


def test_smoothing_reaches_offloaded_norms(device, resident, load, tmp_path):
    exact, batches = logits(resident, device), token_batches(resident)
    model, report = convert(load("float"), calibration=batches, smoothing=0.5)
    place = "in the norm" if device == "cpu" else "at run time"
    assert f"smoothed {place}" in report["model.layers.1.mlp.up_proj"].notes[0]
    convert(resident, calibration=batches, smoothing=0.5)
    assert error(logits(model, device), exact) < 1.5 * error(logits(resident, device), exact)
    sv.torch.save(model, tmp_path / "own")
    loaded = sv.torch.load(load("float"), tmp_path / "own")
    assert torch.equal(logits(loaded, device), logits(model, device))


def test_a_failure_leaves_the_model_offloaded(device, resident, load, tmp_path):
    model = load("float")
    with pytest.raises(IndexError):
        convert(model, calibration=lambda *_: [][0])
    sv.torch.save(convert(language_model("gpt2"))[0], tmp_path / "other")
    with pytest.raises(ValueError, match="does not fit"):
        sv.torch.load(model, tmp_path / "other")
    with pytest.raises(ValueError, match="expected None for a model with a device_map"):
        sv.torch.load(model, tmp_path / "other", device)
    assert model.lm_head.weight.is_meta
    assert torch.equal(logits(model, device), logits(resident, device))


def test_a_tied_head_stays_tied(device):
    model = language_model("gpt2")
    expected = logits(convert(copy.deepcopy(model).to(device))[0], device)
    _, report = convert(accelerate.cpu_offload(model, torch.device(device)))
    assert "tied to" in report["lm_head"].reason
    assert torch.equal(logits(model, device), expected)
