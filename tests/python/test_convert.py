"""What `convert` chooses, reports and refuses."""

import copy
import re
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import sievelet as sv
from sievelet import _native, _progress
from sievelet.torch import _conversion, _convert
from test_distilbert import MODEL, SENTENCES
from tiny_models import convert, error, language_model, mlp, token_batches, with_outliers


def test_a_layer_is_exactly_the_library_call(device):
    model = mlp().to(device)
    x = torch.randn(3, 5, 128, device=device)
    packed = sv.pack(sv.quantize(model[0].weight, axis=0, rotation=64))
    expected = sv.linear(x, packed, model[0].bias)
    before = model(x)
    result, report = convert(model)
    assert result is model
    assert torch.equal(model[0](x), expected)
    assert error(model(x), before) < 0.02

    first = report["0"]
    assert [row.name for row in report] == ["0", "2"]
    assert (first.shape, first.format, first.converted) == ((256, 128), "int8, dynamic", True)
    assert first.original_bytes == 4 * 256 * 129
    assert 256 * 128 < first.bytes < 0.3 * first.original_bytes
    assert 0.003 < first.error < 0.015
    assert first.speedup > 0
    assert "2 of 2 layers converted" in str(report)


@pytest.mark.parametrize("options", [{}, {"weights": "float16", "sparsity": 0.5}])
def test_parameters_mapped_at_odd_addresses(options):
    model, x = mlp(), torch.randn(64, 128)
    expected = convert(mlp(), calibration=[x], method="magnitude", **options)[0](x)
    for parameter in model.parameters():
        memory = bytearray(b"x" + parameter.detach().numpy().tobytes())
        parameter.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view_as(parameter)
    assert (
        error(convert(model, calibration=[x], method="magnitude", **options)[0](x), expected) < 0.01
    )


def test_a_lone_layer_comes_back_converted():
    layer, report = convert(nn.Linear(8, 4))
    assert report[0].converted
    assert layer(torch.zeros(8)).shape == (4,)


def test_reasons_for_leaving():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        {
            "fine": nn.Linear(8, 8),
            "head": nn.Sequential(nn.Linear(8, 8)),
            "custom": Scaled(8, 8),
            "wide": nn.Conv3d(8, 8, 3),
            "grouped": nn.Conv2d(8, 8, 1, groups=2),
            "padded": nn.Conv1d(8, 8, 1, padding=1),
            "precise": nn.Linear(8, 8).double(),
            "lazy": nn.LazyLinear(8),
            "meta": nn.Linear(8, 8, device="meta"),
            "broken": nn.Linear(8, 8),
            "words": nn.Embedding(8, 8),
            "tied": nn.Linear(8, 8),
        }
    )
    model.tied.weight = model.words.weight
    model.broken.weight.data[0, 0] = torch.nan
    before = dict(model.items())
    _, report = convert(model, skip="head")
    assert {row.name: row.reason for row in report} == {
        "fine": None,
        "head.0": "skipped",
        "custom": "Scaled has its own forward",
        "wide": "it is a Conv3d with padding or a kernel above 1",
        "grouped": "it has 2 groups",
        "padded": "it is a Conv1d with padding or a kernel above 1",
        "precise": "its weight is torch.float64",
        "lazy": "its weight is not initialized yet",
        "meta": "its weight is on meta",
        "broken": "its weight holds a NaN or an infinity",
        "tied": "tied to words, which stays as it is",
    }
    assert [name for name in model if model[name] is not before[name]] == ["fine"]


def test_dense_float_layers_are_left():
    with pytest.warns(UserWarning, match="changed no layer"):
        model, report = convert(mlp(), weights="float16")
    assert type(model[0]) is nn.Linear
    assert "dense float" in report[0].reason


def test_layers_predicted_slower_are_left(device):
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 2)).to(device, torch.float16)
    _, report = sv.torch.convert(model, tokens=1024, compiled=False)
    assert report[0].converted
    assert report[1].speedup < 1 < report[0].speedup
    assert report[1].reason == "predicted slower at 1024 tokens"


def test_eager_layers_each_pay_for_their_input(device):
    x = torch.randn(512, 128, device=device)
    compiled, eager = (
        convert(Branches().to(device), calibration=[x], compiled=flag)[1] for flag in (True, False)
    )
    assert eager["a"].speedup < compiled["a"].speedup


@pytest.mark.parametrize(
    ("dtype", "vector"),
    [("int8", 0), ("int8", 8), ("int8", 32), ("float16", 16), ("float16", 32), ("float16", 64)],
)
def test_predictions_are_the_planners_for_the_packed_weight(device, dtype, vector):
    weight = torch.randn(512, 1024, device=device).half()
    weight = weight * sv.prune(weight, 0.75, vector=vector) if vector else weight
    w = sv.pack(sv.quantize(weight, axis=0) if dtype == "int8" else weight)
    text = sv.explain(sv.linear, torch.zeros(2048, 1024, device=device).half(), w)
    index = 0 if device == "cuda" else -1
    layer = (dtype, 512, 1024, 2048, vector, w.density)
    predicted = _native.product_microseconds(index, *layer, dtype != "int8")
    assert predicted == pytest.approx(float(re.search(r"predicted ([\d.]+)", text)[1]), rel=0.05)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma"])
def test_smoothing_goes_into_the_norms_and_cuts_the_error(device, kind):
    model = with_outliers(language_model(kind)).to(device)
    *calibration, batch = token_batches(model, 3)
    plain, plain_report = convert(copy.deepcopy(model), calibration=calibration, smoothing=None)
    smooth, report = convert(copy.deepcopy(model), calibration=iter(calibration))
    readers = [row for row in report if re.search("c_attn|c_fc|[qkv]_proj|gate_|up_", row.name)]
    for row in readers:
        assert row.notes[0].startswith("smoothed in the norm")
        assert row.error < 0.6 * plain_report[row.name].error
    expected = model(**batch).logits
    assert error(smooth(**batch).logits, expected) < error(plain(**batch).logits, expected)


class Block(nn.Module):
    """A norm whose output goes to the layer and, if `is_residual`, around it as well."""

    def __init__(self, is_residual):
        super().__init__()
        self.norm, self.layer, self.is_residual = nn.LayerNorm(64), nn.Linear(64, 64), is_residual

    def forward(self, x):
        x = self.norm(x)
        return self.layer(x) + x if self.is_residual else self.layer(x)


@pytest.mark.parametrize("activations", ["dynamic", "static"])
@pytest.mark.parametrize(("is_residual", "place"), [(True, "at run time"), (False, "in the norm")])
def test_a_norm_with_other_readers_is_not_rescaled(device, activations, is_residual, place):
    torch.manual_seed(0)
    model, x = with_outliers(Block(is_residual)).to(device), torch.randn(200, 64, device=device)
    expected, norm = model(x), model.norm.weight.clone()
    _, report = convert(model, activations=activations, calibration=[x.cpu()], smoothing=0.5)
    assert report[0].notes == (f"smoothed {place}, strength 0.5",)
    assert torch.equal(model.norm.weight, norm) == is_residual
    assert error(model(x), expected) < 0.02


def test_a_batch_norm_in_training_learns_nothing_from_smoothing():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 64)), torch.randn(64, 64) + 3
    expected = copy.deepcopy(model).eval()(x)
    _, report = convert(model, calibration=[x], smoothing=0.5)
    assert report[0].notes == ("smoothed in the norm, strength 0.5",)
    assert (model[0].training, model[0].num_batches_tracked) == (True, 0)
    assert error(model.eval()(x), expected) < 0.02


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(64), nn.GroupNorm(4, 64)])
def test_a_norm_along_another_axis_takes_no_smoothing(norm):
    model, x = nn.Sequential(norm, nn.Linear(64, 64)).eval(), torch.randn(3, 64, 64)
    expected = model(x)
    _, report = convert(model, calibration=[x], smoothing=0.5)
    assert report[0].notes == ("smoothed at run time, strength 0.5",)
    assert error(model(x), expected) < 0.02


class Branches(nn.Module):
    """Two layers behind one norm, two behind one layer, and a second norm that may be tied."""

    def __init__(self):
        super().__init__()
        self.norm, self.last = nn.LayerNorm(128), nn.LayerNorm(128)
        self.a, self.b, self.c, self.d = (nn.Linear(128, 128) for _ in range(4))

    def forward(self, x):
        x = self.norm(x)
        hidden = self.a(x).relu()
        return self.last(self.b(x) + self.c(hidden) + self.d(hidden))


@pytest.mark.parametrize(
    "hazard", ["none", "tied", "skipped", "converted", "compiled", "inference"]
)
def test_smoothing_and_reordering_keep_the_function(hazard):
    torch.manual_seed(0)
    with torch.inference_mode(hazard == "inference"):
        model, x = with_outliers(Branches()), torch.randn(64, 128)
    if hazard == "tied":
        model.last.weight, model.b.bias = model.norm.weight, model.a.bias
    expected = torch.no_grad()(model)(x)
    if hazard == "converted":
        convert(model, skip=["a", "c"])
    if hazard == "compiled":
        model.compile(backend="eager")
    # So slight a sparsity removes nothing, but has the rows reordered.
    options = {"sparsity": {"a": 0.001}, "skip": ["b", "d"] if hazard == "skipped" else []}
    with torch.inference_mode(hazard == "inference"):
        _, report = convert(model, calibration=[x], smoothing=0.5, **options)
    is_free = hazard in ("none", "compiled", "inference")
    assert ("rows reordered" in report["a"].notes) == is_free
    assert ("smoothed in the norm, strength 0.5" in report["a"].notes) == is_free
    assert error(torch.no_grad()(model.forward)(x), expected) < 0.03


def test_static_grids_hold_every_batch_but_not_padding(device):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, attention_mask):
            return self.a(x) + self.b(x)

    mask = torch.tensor([[1, 0]])
    batches = [
        {"x": torch.tensor([[[end] * 4, [1e3] * 4]]), "attention_mask": mask} for end in (-1.0, 4.1)
    ]
    model = Masked().to(device)
    _, report = convert(model, activations="static", calibration=batches, smoothing=None)
    for layer in (model.a, model.b):
        assert (layer.input_scale, layer.input_zero_point) == (pytest.approx(0.02), -78)
    assert report["unused"].format == "int8, dynamic"
    assert report["unused"].notes == ("calibration did not call it",)


def correlated(tokens, device):
    mixing = torch.randn(24, 128, generator=torch.Generator().manual_seed(3))
    return (torch.randn(tokens, 24) @ mixing / 5 + torch.randn(tokens, 128) / 10).to(device)


@pytest.mark.parametrize("weights", ["int8", "float16", "bfloat16"])
def test_calibrated_pruning_beats_magnitude(device, weights):
    model, x = mlp().to(device), correlated(256, device)
    options = {"weights": weights, "sparsity": 0.5, "vector": 32}
    plain, _ = convert(copy.deepcopy(model), **options)
    tuned, report = convert(copy.deepcopy(model), calibration=[correlated(1024, device)], **options)
    assert all(row.format.endswith("50% sparse, V=32") for row in report)
    assert "rows reordered" in report[0].notes
    assert tuned(x).dtype == torch.float32
    assert error(tuned(x), model(x)) < 0.6 * error(plain(x), model(x))


def test_autocast_does_not_coarsen_the_refit():
    x, plain, cast = correlated(512, "cpu"), mlp()[:1], mlp()[:1]
    convert(plain, sparsity=0.5, calibration=[x], smoothing=None)
    with torch.autocast("cpu"):
        convert(cast, sparsity=0.5, calibration=[x], smoothing=None)
    assert torch.equal(cast(x), plain(x))


@pytest.mark.filterwarnings("error", "ignore:the converted model's output is off")
def test_the_report_says_where_pruning_falls_short():
    _, (row,) = convert(nn.Linear(5, 32), sparsity=0.5)
    assert row.format.endswith("40% sparse, V=32")
    assert "asked for 50% sparse" in row.notes
    _, report = convert(mlp(), sparsity=0.5, calibration=[torch.randn(200, 128)])
    assert ["refitted on only 200 tokens" in str(row.notes) for row in report] == [False, True]


def test_sensitivity_and_inference_mode():
    with torch.inference_mode():
        frozen, x = mlp(), torch.randn(256, 128)
    options = {"sparsity": 0.5, "allocation": "sensitivity", "calibration": [x]}
    assert "sparse" in repr(convert(mlp(), **options)[0])
    with pytest.raises(ValueError, match="model was made in inference mode"):
        convert(frozen, **options)


def test_sparsity_by_glob_and_by_sensitivity():
    _, report = convert(mlp(), sparsity={"2": 0.75})
    assert [row.format for row in report] == ["int8, dynamic", "int8, dynamic, 75% sparse, V=32"]
    model = nn.ModuleList([nn.Linear(128, 128), nn.Linear(128, 128)])
    model.forward = lambda x: model[0](x) + model[1](x) / 100
    convert(model, sparsity=0.5, allocation="sensitivity", calibration=[torch.randn(64, 128)])
    frail, sturdy = (layer.stored.packed.density for layer in model)
    assert sturdy < 0.5 < frail
    assert sturdy + frail <= 1


@pytest.mark.parametrize("holder", ["zeros", "hook", "parametrization"])
@pytest.mark.parametrize("weights", ["int8", "float16"])
def test_masked_layers_keep_their_pattern(holder, weights):
    model, x = mlp(), torch.randn(9, 128)
    for layer in model[::2]:
        mask = sv.prune(layer.weight, 0.75, vector=16)
        if holder == "zeros":
            layer.weight.data *= mask
        elif holder == "hook":
            prune.custom_from_mask(layer, "weight", mask)
            layer.weight_orig.data *= 2
        else:
            masking = nn.Identity()
            masking.forward = mask.mul
            parametrize.register_parametrization(layer, "weight", masking)
    _, report = convert(result := nn.Sequential(*model), weights)
    assert all(row.format.endswith("75% sparse, V=16") for row in report)
    assert error(result(x), model(x)) < 0.02


def test_later_groups_are_calibrated_on_the_converted_layers(monkeypatch):
    monkeypatch.setattr(_conversion, "_STATISTICS_BYTES", 0)
    model, x = nn.Sequential(*mlp(), nn.Linear(128, 8)), torch.randn(32, 128)
    convert(model, activations="static", calibration=[x], smoothing=None, sparsity={"0": 0.5})
    assert model[3].input_scale == float(sv.quantize(model[:3](x), symmetric=False).scale)


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
def test_a_failure_midway_undoes_everything(device, monkeypatch, failure):
    model = with_outliers(language_model("llama")).to(device).train()
    state, modules = copy.deepcopy(model.state_dict()), list(model.modules())
    packed = []

    def pack(*args, **kwargs):
        if len(packed) == 12:
            raise failure
        packed.append(sv.pack(*args, **kwargs))
        return packed[-1]

    monkeypatch.setattr(_conversion, "pack", pack)
    with pytest.raises(failure):
        convert(model, sparsity=0.5, calibration=token_batches(model), smoothing=0.5)
    assert list(model.modules()) == modules
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in modules)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_failure_undoes_the_order_of_an_attentions_columns(device, monkeypatch):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.attention = nn.Linear(128, 128), nn.MultiheadAttention(128, 2)

        def forward(self, x):
            x = self.first(x)
            return self.attention(x, x, x)[0]

    model, options = Attending().to(device), {"calibration": [torch.randn(9, 128)], "sparsity": 0.5}
    assert "rows reordered" in convert(copy.deepcopy(model), **options)[1]["first"].notes
    state = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(_convert, "join_siblings", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        convert(model, **options)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int4"}, "weights is 'int4'; expected 'int8' or"),
        ({"activations": "fixed"}, "activations is 'fixed'"),
        ({"activations": "static"}, "calibration is None"),
        ({"activations": "static", "weights": "float16"}, "expected 'int8'"),
        ({"sparsity": 75}, "sparsity is 75"),
        ({"sparsity": {"0": -1}}, r"sparsity\['0'\] is -1"),
        ({"sparsity": 0.5, "vector": 3}, "vector is 3"),
        ({"method": "second-order"}, "calibration is None"),
        ({"smoothing": "yes"}, "smoothing is 'yes'"),
        ({"smoothing": 0.5}, "calibration is None"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": "text"}, "calibration is a str"),
        ({"calibration": [torch.full((2, 128), torch.nan)]}, "gives 0 a NaN"),
        ({"calibration": ["text"]}, "holds a str, .* 0 gets a str; expected a tensor"),
        ({"calibration": [(torch.ones(128), 7)]}, "holds a tuple, and with that as 2 arguments"),
        ({"calibration": [{"x": torch.ones(128)}]}, r"as the keywords \['x'\]"),
        ({"skip": [1]}, "skip is"),
        ({"tokens": 0}, "tokens is 0"),
        ({"min_speedup": float("nan")}, "min_speedup is nan"),
    ],
)
def test_bad_arguments(options, message):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=message):
        convert(model, **options)
    assert type(model[0]) is nn.Linear


def test_a_glob_that_matches_nothing_is_pointed_out():
    with pytest.warns(UserWarning, match="skip has 'lm_haed', which matches no module") as caught:
        convert(mlp(), skip=["lm_haed", "0"])
    assert [warning.filename.endswith("tiny_models.py") for warning in caught] == [True]


def test_only_long_steps_show_progress(monkeypatch, capsys):
    convert(mlp(), progress=False)
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 1e9)
    convert(mlp())
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0)
    convert(mlp(), progress=False)
    assert capsys.readouterr().err == ""
    convert(mlp())
    assert "converting: 2/2" in capsys.readouterr().err


def test_a_slow_first_step_does_not_swell_the_time_left(monkeypatch, capsys):
    clock = Mock(monotonic=Mock(side_effect=[0, 100, 120, 140, 160]))
    monkeypatch.setattr(_progress, "time", clock)
    assert list(_progress.progress("abcd", "step")) == list("abcd")
    assert capsys.readouterr().err.splitlines() == [
        "step: 1/4 in 1:40",
        "step: 2/4 in 2:00, 0:40 left",
        "step: 3/4 in 2:20, 0:20 left",
        "step: 4/4 in 2:40",
    ]


@pytest.mark.gpu
def test_gpu_memory_is_about_half_and_never_both():
    start = torch.cuda.memory_allocated()
    shapes = [(768, 768)] * 4 + [(768, 3072), (3072, 768)]
    layers = (nn.Linear(*shape, device="cuda", dtype=torch.float16) for shape in shapes * 12)
    model = nn.Sequential(*layers)
    before = torch.cuda.memory_allocated() - start
    convert(nn.Linear(8, 8, device="cuda"))  # so that cuBLAS has its workspace
    start = torch.cuda.memory_allocated() - before
    torch.cuda.reset_peak_memory_stats()
    convert(model)
    assert torch.cuda.memory_allocated() - start <= 0.52 * before
    assert torch.cuda.max_memory_allocated() - start <= 1.25 * before


def test_a_trained_classifier_keeps_its_answers():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    except OSError as failure:
        pytest.skip(f"{MODEL} cannot be downloaded: {failure}")
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    expected = model(**batch).logits
    _, report = sv.torch.convert(model)
    assert [row.name for row in report if not row.converted] == ["classifier"]
    assert error(model(**batch).logits, expected) < 0.03
