"""`convert` on convolutions: their geometry, scales and stored forms."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import sievelet as sv
from stored import FIXTURES, tensors_and_metadata
from tiny_models import convert, error
from tiny_networks import Unit, detector, images, resnet, settled

pytestmark = pytest.mark.filterwarnings("ignore:a converted layer's weight is read")
LAST = torch.channels_last


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_a_layer_is_exactly_the_library_call(device):
    original = nn.Conv2d(5, 7, (3, 2), (2, 1), (1, 2), (1, 2)).to(device)
    x = torch.randn(3, 5, 9, 8, device=device) * torch.tensor([1, 50, 0], device=device).view(
        3, 1, 1, 1
    )
    w = sv.pack(sv.quantize(original.weight, axis=0))
    expected = sv.conv2d(x, w, original.bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    layer, (row,) = convert(original)
    assert isinstance(layer, nn.Conv2d)
    assert torch.equal(layer(x), expected)
    assert error(layer.weight.clone(), original.weight) < 0.01
    assert (row.shape, row.format) == ((7, 30), "int8, dynamic")
    assert 0.002 < row.error < 0.02


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activations": "static"},
        {"activations": "static", "smoothing": 0.5},
        {"smoothing": 0.5},
    ],
)
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 3, "padding": 1, "bias": False},
        {"kernel_size": (4, 2), "padding": "same", "dilation": (1, 3)},
        {"kernel_size": 1, "padding": 2, "stride": 3},
        {"kernel_size": 3, "padding": (2, 1), "padding_mode": "reflect"},
        {"kernel_size": 2, "padding": "same", "padding_mode": "circular"},
        {"kernel_size": 5, "padding": "valid", "stride": 5},
    ],
)
def test_geometries_and_layouts(device, geometry, options):
    original, x = nn.Conv2d(6, 10, **geometry).to(device), torch.rand(2, 6, 11, 13, device=device)
    layer, _ = convert(copy.deepcopy(original), calibration=[x], **options)
    for weights_last in (False, True):
        for given in (x, x.to(memory_format=LAST), x[0], x[:0]):
            found, expected = layer(given), original(given)
            assert found.shape == expected.shape
            assert not given.numel() or error(found, expected) < 0.015
            assert given.dim() == 3 or found.is_contiguous() == expected.is_contiguous()
        if not weights_last and max(original.kernel_size) > 1:
            layer.to(memory_format=LAST), original.to(memory_format=LAST)


def test_types_gradients_and_bad_inputs(device):
    layer, _ = convert(nn.Conv2d(4, 4, 3).to(device))
    x = torch.randn(1, 4, 5, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradient"):
        layer(x.clone().requires_grad_()).sum().backward()
    with pytest.raises(ValueError, match="4 channels"):
        layer(x[:, :3])
    with pytest.raises(ValueError, match="output"):
        layer(x[..., :2])
    with pytest.raises(TypeError, match="float64"):
        layer(x.double())
    assert error(copy.deepcopy(layer).half()(x.half()), layer(x)) < 0.01
    assert layer.to("meta")(x.to("meta")).shape == (1, 4, 3, 3)


def test_what_is_left_and_what_stays_dense():
    class Same(nn.Conv2d):
        def forward(self, x):
            return super().forward(functional.pad(x, (0, x.shape[-1] % 2)))

    def model():
        kinds = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv1d(8, 8, 3), Same(8, 8, 3)
        return nn.ModuleList([*kinds, nn.Linear(64, 64)])

    report = convert(model(), sparsity=0.5)[1]
    assert report[0].notes == ("dense, since only 1×1 convolutions are pruned",)
    assert [row.reason for row in report[1:4]] == [
        "it has 8 groups, so it is depthwise",
        "it is a Conv1d with padding or a kernel above 1",
        "Same has its own forward",
    ]
    assert "only int8" in convert(model(), "float16", sparsity=0.5)[1][0].reason


def test_wide_layers_are_taken_and_narrow_ones_left(device):
    model = nn.Sequential(Unit(256, 256, 3), Unit(256, 256, 3), nn.Conv2d(256, 1, 1))
    dtype = torch.float16 if device == "cuda" else torch.float32
    _, report = convert(model.to(device, dtype), min_speedup=1, tokens=20_000)
    assert [row.converted for row in report][:2] == [True, True]
    assert all(row.converted == (row.speedup >= 1) for row in report)


def test_smoothing_evens_out_channels(device):
    original, x = nn.Conv2d(32, 16, 3).to(device), torch.randn(4, 32, 12, 12, device=device).relu()
    x[:, :2] *= 60
    original.weight[:, :2] /= 60
    options = {"activations": "static", "calibration": [x]}
    smoothed, (row,) = convert(copy.deepcopy(original), **options)
    with pytest.warns(UserWarning, match="output is off"):
        plain, _ = convert(copy.deepcopy(original), smoothing=None, **options)
    assert "smoothed" in row.notes[0]
    assert error(smoothed(x), original(x)) < 0.02 < 0.1 < error(plain(x), original(x))
    assert error(smoothed.weight.clone(), original.weight) < 0.02


def test_a_stray_value_is_clipped_if_that_lowers_the_error():
    original, x = nn.Conv2d(16, 16, 3), torch.rand(64, 16, 48, 48)
    x[0, 0, 9, 9] = 6
    layer, _ = convert(original, activations="static", calibration=[x], smoothing=None)
    assert 1 < 255 * layer.input_scale < 5
    assert layer.input_zero_point == -128


def test_a_family_shares_its_scale_unless_that_costs_too_much():
    def scales(model):
        convert(model, activations="static", calibration=[images()], smoothing=None)
        return [unit.conv.input_scale for unit in model.units]

    _, first, inner, down, _, head = scales(detector())
    assert first == head != inner == down
    loud = detector()
    loud.units[4].bn.weight *= 100
    _, first, *_, head = scales(loud)
    assert head > 10 * first


def test_calibration_must_be_finite_and_a_failure_changes_nothing():
    model = resnet()
    before = repr(model), model(images())
    with pytest.raises(ValueError, match="NaN or an infinity"):
        convert(model, activations="static", calibration=[images(), images() * torch.inf])
    assert repr(model) == before[0]
    assert torch.equal(model(images()), before[1])


@pytest.mark.parametrize("options", [{}, {"activations": "static", "smoothing": 0.5}])
def test_round_trips(device, tmp_path, options):
    x = images()
    model, _ = convert(resnet(), calibration=[x], **options)
    assert resnet().state_dict().keys() - model.state_dict().keys() == {
        f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Conv2d)
    }
    sv.torch.save(model, tmp_path)
    assert tensors_and_metadata(tmp_path / "sievelet.safetensors")[1]["sievelet.format"] == "2"
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies.append(sv.torch.load(resnet().to("meta"), tmp_path))
    for skip in ((), "2", "*.bn"):
        copies.append(convert(resnet(), skip=skip)[0])
        copies[-1].load_state_dict(model.state_dict())
    for each in copies:
        assert repr(each) == repr(model)
        assert torch.equal(each(x), model(x))
        assert error(each.to(device)(x.to(device)), model(x)) < 0.02


@pytest.mark.filterwarnings("ignore:state_dict holds float")
def test_a_state_dict_with_float_filters_and_unfolded_norms_is_adopted(tmp_path):
    """As format 1 has them."""
    skip = ["*.bn", "0", "*.body.1"]
    saved, _ = convert(resnet(), skip=skip)
    sv.torch.save(saved, tmp_path)
    assert tensors_and_metadata(tmp_path / "sievelet.safetensors")[1]["sievelet.format"] == "1"
    model, _ = convert(resnet())
    with pytest.raises(RuntimeError, match="folded in this model"):
        copy.deepcopy(model)[4].load_state_dict(saved[4].state_dict(), strict=False)
    model.load_state_dict(saved.state_dict())
    assert repr(model) == repr(saved)
    assert torch.equal(model(images()), saved(images()))


@pytest.mark.filterwarnings("ignore:state_dict holds float")
def test_the_state_dict_of_a_release_that_left_every_layer_is_adopted():
    saved = settled(Unit(3, 8, 3))
    model, _ = convert(Unit(3, 8, 3).eval())
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model(images()), saved(images()))


def patterned():
    """The model that the fixture was saved from, with static scales and a smoothing of 0.5."""
    model = nn.Sequential(Unit(3, 8, 3), nn.Conv2d(8, 4, (1, 2))).eval()
    for tensor in (*model.parameters(), model[0].bn.running_mean):
        tensor.data = torch.arange(1, 1 + tensor.numel()).square().sin().view_as(tensor) / 2
    return model, torch.arange(3 * 36).cos().view(1, 3, 6, 6)


def test_format_2_stays_readable(device):
    original, x = patterned()
    model = sv.torch.load(patterned()[0].to("meta"), FIXTURES / "torch" / "convolutions", device)
    assert not isinstance(model[0].bn, nn.BatchNorm2d)
    assert error(model(x.to(device)), original(x)) < 0.02


@pytest.mark.filterwarnings("ignore:the converted model's output")
def test_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    model, _ = convert(
        settled(transformers.ResNetModel(config)),
        "int8",
        "static",
        calibration=[images()],
        smoothing=0.5,
    )
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert repr(loaded) == repr(model)
    assert torch.equal(loaded(images())[0], model(images())[0])
