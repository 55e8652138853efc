"""What `convert` takes as calibration, and what the report says of the whole model."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tiny_models import convert, error, language_model, mlp, token_batches, with_outliers

STATIC = {"activations": "static", "smoothing": None}


@dataclass
class Batch:
    x: torch.Tensor


class Unwrapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x.x if isinstance(x, Batch) else torch.as_tensor(x))


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"x": x}, lambda x: [x], Batch, torch.Tensor.numpy]
)
def test_a_loader_may_refill_one_buffer(wrap):
    buffer = torch.empty(4, 8)
    batches = (wrap(buffer.fill_(value)) for value in (25.5, 0.1))
    model, _ = convert(Unwrapping(), calibration=batches, **STATIC)
    assert model.layer.input_scale == pytest.approx(0.1)


@pytest.mark.parametrize("options", [{"activations": "static"}, {"sparsity": 0.25}])
@pytest.mark.filterwarnings("ignore:the converted model's output")
def test_a_function_calibrates_as_its_inputs_would(options):
    model = with_outliers(language_model("llama"))
    batches = token_batches(model)
    for batch in batches:
        batch["attention_mask"] = (torch.arange(16) < 11).long().expand(4, 16)

    @torch.inference_mode()
    def drive(model):
        for batch in batches:
            model(**batch)

    fed, fed_report = convert(copy.deepcopy(model), calibration=batches, **options)
    driven, report = convert(model, calibration=drive, **options)
    assert [row.notes for row in report] == [row.notes for row in fed_report]
    assert torch.equal(driven(**batches[0]).logits, fed(**batches[0]).logits)


def test_generate_calibrates_an_encoder_and_its_decoder():
    model = language_model("t5")
    batch = token_batches(model)[0]
    expected = model(**batch).logits
    _, report = convert(
        model,
        activations="static",
        calibration=lambda: model.generate(batch["input_ids"], max_new_tokens=8, do_sample=True),
    )
    assert {row.format for row in report if row.converted} == {"int8, static"}
    assert 0 < report.error < 0.05
    assert error(model(**batch).logits, expected) < 0.1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: None, "called no layer"),
        (lambda a, b: None, "expected a function of the model"),
        (mlp(), "expected a function of the model"),
    ],
)
def test_functions_that_do_not_run_the_model(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(mlp(), calibration=function)


@pytest.mark.filterwarnings("error")
def test_the_report_has_the_whole_models_error(device):
    model, x = mlp().to(device), torch.randn(300, 128, device=device)
    expected = model(x)
    for calibration in ([x], lambda model: model(x).cpu().numpy()):
        converted, report = convert(copy.deepcopy(model), calibration=calibration)
        assert report.error == pytest.approx(error(converted(x), expected), rel=1e-3)
        assert f"the whole model's is {report.error:.2%}" in str(report)
    with pytest.warns(UserWarning, match="output is off by .* the worst layer is '[02]'"):
        _, report = convert(copy.deepcopy(model), calibration=[x], sparsity=0.75)
    assert "which is large" in str(report)
    _, report = convert(model)
    assert report.error is None
    assert "errors are on random inputs" in str(report)


def test_noise_and_a_shift_of_all_logits_hide_no_error():
    class Noisy(nn.Sequential):
        shift = 0

        def forward(self, x):
            return {
                "loss": x.sum(),
                "logits": super().forward(x + torch.randn_like(x)) + self.shift,
            }

    x, errors = torch.randn(64, 128), []
    for Noisy.shift in (0, 100):
        errors.append(convert(Noisy(*mlp()), calibration=[x], smoothing=None)[1].error)
    assert 0.002 < errors[0] < 0.02
    assert errors[1] == pytest.approx(errors[0], rel=0.01)


def test_the_report_lists_every_large_matrix():
    model = nn.ModuleDict(
        {"words": nn.Embedding(512, 128), "lstm": nn.LSTM(128, 128), "head": nn.Linear(128, 8)}
    )
    model.experts, model.token = (
        nn.Parameter(torch.ones(4, 128, 128)),
        nn.Parameter(torch.ones(1, 8)),
    )
    _, report = convert(model)
    assert [row.name for row in report] == [
        "experts",
        "lstm.weight_ih_l0",
        "lstm.weight_hh_l0",
        "head",
    ]
    assert (report["experts"].shape, report["experts"].bytes) == ((4, 128, 128), 4 * 4 * 128 * 128)
    assert "bare parameter" in report["experts"].reason
    assert "words.weight" in str(report)


def test_a_small_error_of_sharp_logits_is_warned_of():
    class Sharp(nn.Sequential):
        def forward(self, x):
            return {"logits": 20_000 * super().forward(x)}

    model, x = Sharp(*mlp()), torch.randn(300, 128)
    exact = model(x)["logits"].log_softmax(1)
    with pytest.warns(UserWarning, match="off by .*KL divergence"):
        _, report = convert(model, calibration=[x])
    found = model(x)["logits"].log_softmax(1)
    expected = nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True)
    assert report.error < 0.02
    assert report.divergence == pytest.approx(expected.item(), rel=0.01)
