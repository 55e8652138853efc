"""`sv.torch.prune`: masks on a model in training, and the example that distils."""

import copy
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import sievelet as sv

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "distil.py"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64), nn.Linear(64, 3))


def train(model, optimizer, steps, x=None):
    device = next(model.parameters()).device
    for _ in range(steps):
        inputs = (torch.randn(16, 128) if x is None else x).to(device)
        (model(inputs) - inputs[:, :3]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def is_aligned(matrix, sparsity, vector=32):
    kept = (matrix != 0).reshape(len(matrix) // vector, vector, -1, 16, 8)
    return bool((kept == kept[:, :1]).all() and (kept.sum(3) == 16 * (1 - sparsity)).all())


@pytest.mark.parametrize("scores", ["gradient", "magnitude"])
def test_the_schedule_is_cubic_and_its_zeros_hold(device, scores):
    model = mlp()
    names, parameters = list(model.state_dict()), list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-2)
    pruning = sv.torch.prune(model, 0.75, steps=16, optimizer=optimizer, scores=scores)
    model.to(device)
    assert pruning.sparsity == 0
    for step in range(1, 21):
        train(model, optimizer, 1)
        expected = 0.75 * (1 - (1 - min(1, step / 16)) ** 3)
        assert pruning.sparsity == pytest.approx(expected, abs=1 / 16)
        for name, kept in pruning.masks.items():
            assert torch.equal(model.get_parameter(name) != 0, kept)
    assert list(pruning.masks) == ["0.weight", "2.weight"]  # the last layer is lower than a strip
    assert is_aligned(model[0].weight, 0.75)
    assert is_aligned(model[2].weight, 0.75)
    assert list(model.state_dict()) == names
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_gradients_find_the_columns_that_matter():
    model = nn.Linear(128, 32)
    x = torch.randn(64, 128) * 1e-3
    x[:, 40:72] = torch.randn(64, 32)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    pruning = sv.torch.prune(model, 0.75, steps=4, optimizer=optimizer)
    for _ in range(4):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert pruning.masks["weight"][:, 40:72].all()


def test_without_a_schedule_it_prunes_at_once_and_holds_until_finished():
    model = mlp()
    expected = model[0].weight * sv.prune(model[0].weight.detach(), 0.5)
    pruning = sv.torch.prune(model, 0.5)
    assert torch.equal(model[0].weight, expected)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, 3)
    assert torch.equal(model[0].weight != 0, expected != 0)
    pruning.finish()
    train(model, optimizer, 1)
    assert model[2].weight.all()


def test_finishing_early_reaches_the_sparsity_and_convert_keeps_it():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    pruning = sv.torch.prune(model, {"0": 0.5, "*": 0.75}, steps=100, optimizer=optimizer)
    train(model, optimizer, 8)
    pruning.finish()
    assert is_aligned(model[0].weight, 0.5)
    assert is_aligned(model[2].weight, 0.75)
    x = torch.randn(5, 128)
    expected = model(x)
    model, report = sv.torch.convert(model, "float16", min_speedup=0)
    assert [row.converted for row in report] == [True, True, False]
    torch.testing.assert_close(model(x), expected, atol=2e-3, rtol=0)


def test_training_resumes_where_it_stopped():
    def start():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, sv.torch.prune(model, 0.75, steps=48, optimizer=optimizer)

    x, first, second, file = torch.randn(16, 128), start(), start(), io.BytesIO()
    train(*first[:2], 5, x)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file), strict=True):
        part.load_state_dict(state)
    for model, optimizer, _ in (first, second):
        train(model, optimizer, 5, x)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), atol=0, rtol=0)

    with pytest.raises(ValueError, match=r"masks 2\.weight"):
        sv.torch.prune(mlp(), 0.5, skip="2").load_state_dict(first[2].state_dict())
    with pytest.raises(ValueError, match="same model and vector"):
        sv.torch.prune(mlp(), 0.5, vector=16).load_state_dict(first[2].state_dict())


def test_regrouping_rows_changes_no_output():
    model, x = mlp(), torch.randn(9, 128)
    before = copy.deepcopy(model)
    sv.torch.prune(model, 0.75, steps=10, calibration=[x])
    assert not torch.equal(model[0].weight, before[0].weight)
    torch.testing.assert_close(model(x), before(x))


def test_every_kind_of_layer_is_masked():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D(32, 128)
    model = nn.ModuleDict(
        {
            "conv1d": conv1d,
            "pointwise": nn.Conv2d(128, 32, 1),
            "spatial": nn.Conv2d(128, 32, 3),
            "attention": nn.MultiheadAttention(128, 2),
            "cross": nn.MultiheadAttention(128, 2, kdim=256),
            "skipped": nn.MultiheadAttention(128, 2),
            "embedding": nn.Embedding(64, 128),
            "head": nn.Linear(128, 64),
            "frozen": nn.Linear(128, 40, dtype=torch.bfloat16).requires_grad_(False),
        }
    )
    model.head.weight = model.embedding.weight
    masks = sv.torch.prune(model, 0.5, skip="skipped").masks
    assert {name.split(".")[0] for name in masks} == {
        *("conv1d", "pointwise", "attention", "cross", "frozen")
    }
    for matrix in (
        conv1d.weight.T,
        model.pointwise.weight.flatten(1),
        model.attention.in_proj_weight,
        model.attention.out_proj.weight,
        model.cross.k_proj_weight,
        masks["frozen.weight"][:32],
    ):
        assert is_aligned(matrix, 0.5)


def test_overflowed_gradients_are_ignored():
    model = nn.Linear(128, 40)
    expected = sv.prune(model.weight.detach(), 0.5)
    pruning = sv.torch.prune(model, 0.5, steps=1)
    model.weight.grad = torch.full_like(model.weight, torch.inf)
    pruning.step()
    assert torch.equal(pruning.masks["weight"], expected)


def test_warnings_name_the_glob_or_the_layer():
    with pytest.warns(UserWarning, match="skip has 'nope'") as caught:
        sv.torch.prune(mlp(), 0.5, skip="nope")
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"0\.weight reached sparsity 0\.4, not 0\.5"):
        pruning = sv.torch.prune(nn.Sequential(nn.Linear(5, 32)), 0.5, skip=None)
    with pytest.raises(ValueError, match="state has no masks"):
        pruning.load_state_dict(mlp().state_dict())


def test_a_step_without_gradients_warns():
    with pytest.warns(UserWarning, match="before zero_grad"):
        sv.torch.prune(mlp(), 0.5, steps=3).step()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sparsity": 75}, "sparsity is 75"),
        ({"sparsity": 0}, "no layer to prune"),
        ({"steps": -1}, "steps is -1"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"vector": 24}, "vector is 24"),
        ({"weights": "int4"}, "weights is 'int4'"),
        ({"scores": "movement"}, "scores is 'movement'"),
        ({"optimizer": "adam"}, "optimizer is a str"),
        ({"calibration": []}, "calibration is empty"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        sv.torch.prune(model, **{"sparsity": 0.5} | arguments)
    assert model[0].weight.all()


def test_models_that_cannot_be_masked_are_refused_whole():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, 1)
    with pytest.raises(ValueError, match="optimizer has taken steps"):
        sv.torch.prune(model, 0.5, optimizer=optimizer, calibration=[torch.randn(2, 128)])
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="2 has a NaN"):
        sv.torch.prune(model, 0.5)
    nn.utils.parametrizations.weight_norm(model[2])
    with pytest.raises(ValueError, match="2 computes its weight"):
        sv.torch.prune(model, 0.5)
    assert model[0].weight.all()


def test_the_example_distils_and_saves(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dull", "fine", "film"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / "train.tsv").write_text("sentence\tlabel\na dull film\t0\n\na fine film\t1\n")
    config = transformers.DistilBertConfig(
        vocab_size=9, n_layers=1, n_heads=2, dim=128, hidden_dim=128
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    paths = [str(tmp_path / name) for name in ("train.tsv", "out")]
    monkeypatch.setattr(sys, "argv", ["distil.py", *paths, f"--model={tmp_path}", "--steps=3"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "sparsity 0.750" in capsys.readouterr().out

    with torch.device("meta"):
        model = transformers.DistilBertForSequenceClassification(config)
    sv.torch.load(model, tmp_path / "out")
    assert "75% sparse, V=32" in repr(model.distilbert.transformer.layer[0].ffn.lin1)
