"""`convert(rotation=...)`, and the stored forms that a converted model adopts."""

import copy
import pickle

import pytest
import scipy.linalg
import torch
from torch import nn

import sievelet as sv
from stored import FIXTURES, tensors_and_metadata
from tiny_models import convert, error, language_model, mlp, token_batches, with_outliers


def rotations(report):
    return [row.rotation for row in report]


@pytest.mark.parametrize(("rotation", "block"), [("auto", 64), (16, 16), (128, 128)])
def test_a_rotated_layer_is_int8_of_rotated_operands(device, rotation, block):
    original, x = mlp()[0], torch.randn(7, 128)
    hadamard = torch.tensor(scipy.linalg.hadamard(block)).double() / block**0.5

    def rounded(matrix):
        rotated = (matrix.detach().double().unflatten(1, (-1, block)) @ hadamard).flatten(1)
        scale = rotated.abs().amax(1, keepdim=True) / 127
        return (rotated / scale).round() * scale

    expected = rounded(x) @ rounded(original.weight).T + original.bias
    layer, report = convert(copy.deepcopy(original).to(device), rotation=rotation)
    assert rotations(report) == [block]
    assert f"rotation={block}" in str(report)
    assert error(layer(x.to(device)), expected) < 5e-4 < error(original(x), expected)
    with pytest.warns(UserWarning, match="rebuilt"):
        assert error(layer.weight.clone(), original.weight) < 0.01


def test_rotation_tames_outliers_without_calibration(device):
    model = with_outliers(nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 64))).to(device)
    model[1].weight.data[:, :3] /= 40
    x = torch.randn(50, 512, device=device)
    plain, _ = convert(copy.deepcopy(model), rotation=None)
    rotated, _ = convert(copy.deepcopy(model))
    assert error(rotated(x), model(x)) < 0.5 * error(plain(x), model(x))


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(128, 96), nn.Linear(128, 96)
        self.odd, self.convolution = nn.Linear(96, 64), nn.Conv1d(64, 8, 1)

    def forward(self, x):
        return self.convolution(self.odd(self.a(x) + self.b(x)).T)


@pytest.mark.filterwarnings("ignore:the converted model's output")
def test_which_layers_are_rotated():
    calibration = [torch.randn(200, 128)]
    for options, expected in [
        ({}, [64, 64, None, None]),
        ({"rotation": None}, [None] * 4),
        ({"rotation": 32}, [32, 32, 32, None]),
        ({"calibration": calibration, "smoothing": 0.5}, [64, 64, None, None]),
        ({"calibration": calibration, "activations": "static"}, [None] * 4),
        ({"calibration": calibration, "sparsity": {"b": 0.5}}, [None] * 4),
        ({"sparsity": 0.5, "weights": "float16"}, [None] * 4),
    ]:
        assert rotations(convert(Two(), **options)[1]) == expected
    assert convert(Two(), rotation=64)[1]["odd"].notes == (
        "not rotated, since 64 does not divide K",
    )


@pytest.mark.parametrize("rotation", [0, 1, 48, 1024, True, "yes", 64.5])
def test_bad_rotations(rotation):
    with pytest.raises((TypeError, ValueError), match="rotation is"):
        convert(mlp(), rotation=rotation)


def test_a_rotation_is_stored_and_only_then_is_the_file_of_format_2(device, tmp_path):
    x = torch.randn(5, 128)
    for rotation, version in [("auto", 2), (None, 1)]:
        model, _ = convert(mlp(), rotation=rotation)
        sv.torch.save(model, tmp_path)
        _, metadata = tensors_and_metadata(tmp_path / "sievelet.safetensors")
        assert metadata["sievelet.format"] == str(version)
        assert model.state_dict()["0.weight.header"][0] == version
        other, _ = convert(mlp(), rotation=32)
        other.load_state_dict(model.state_dict())
        loaded = sv.torch.load(mlp(), tmp_path)
        for one in (other, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(one(x), model(x))
            assert error(one.to(device)(x.to(device)), model(x)) < 1e-3


def patterned():
    """The model that the fixture was saved from, converted with default arguments."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8, bias=False))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).square().sin().view_as(parameter) / 8
    model[2].half()
    return model


def test_format_2_stays_readable(device):
    model = sv.torch.load(patterned().float().to("meta"), FIXTURES / "torch" / "format_2", device)
    assert [layer.stored.packed.rotation for layer in model[::2]] == [64, 64]
    assert [layer.weight.dtype for layer in model[::2]] == [torch.float32, torch.float16]
    x = torch.arange(5 * 64).cos().view(5, 64)
    assert error(model(x.to(device)), patterned().float()(x)) < 0.02


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()


@pytest.mark.filterwarnings("ignore:convert changed no layer", "ignore:state_dict holds float")
@pytest.mark.parametrize("stored", [(), "*", "*.self_attn", "layers.0", "*.linear1", "*.k_proj"])
@pytest.mark.parametrize("min_speedup", [1e-9, 1e9])
@torch.no_grad()
def test_each_layer_adopts_the_stored_form(device, stored, min_speedup):
    """As when another device or release judged other layers worth converting."""
    x = torch.randn(2, 5, 64, device=device)
    saved, _ = convert(
        encoder().to(device), skip=stored, rotation=None, calibration=[x], smoothing=0.5
    )
    model, _ = convert(encoder().to(device), min_speedup=min_speedup)
    wrapper = copy.deepcopy(nn.Sequential(model))
    wrapper.load_state_dict(nn.Sequential(saved).state_dict())
    torch.testing.assert_close(wrapper(x), saved(x))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_float_layers_in_a_state_dict_are_pointed_out(kind):
    saved, _ = convert(with_outliers(language_model(kind)), skip="*.mlp")
    model, _ = convert(language_model(kind))
    with pytest.warns(UserWarning, match="float weights for [46] converted layers"):
        model.load_state_dict(saved.state_dict())
    batch = token_batches(model)[0]
    assert torch.equal(model(**batch).logits, saved(**batch).logits)
    assert repr(model) == repr(saved)
