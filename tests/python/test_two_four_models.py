"""The 2:4 pattern in whole models: pruning them, converting, storing and compiling them."""

import copy
from itertools import combinations

import pytest
import torch
from torch import nn

import sievelet as sv
from compiling import Fused, assert_near
from sievelet.torch import _machine
from sievelet.torch._pruning import METHODS, is_two_four, order_columns, pattern_for, prune_weight
from sievelet.torch._pruning.two_four import sweep
from test_pruning import correlated, moments
from test_pruning import error as layer_error
from tiny_models import convert, error, language_model, mlp, token_batches, with_outliers

TWO_FOUR = pattern_for("auto", "int8", "2:4")
pytestmark = pytest.mark.filterwarnings("ignore:the converted model's")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def with_zeros(model):
    sv.torch.prune(model, pattern="2:4").finish()
    return model


@pytest.mark.parametrize(("rows", "depth"), [(64, 256), (70, 131), (5, 42)])
def test_each_method_beats_the_one_before_on_unseen_inputs(device, rows, depth):
    weight = torch.randn(rows, depth).to(device)
    seen, unseen = correlated(4000, depth).to(device).chunk(2)
    errors = []
    for method in METHODS:
        pruned, shift = prune_weight(weight, 0.5, TWO_FOUR, method=method, **moments(seen))
        assert is_two_four(pruned)
        assert pruned.count_nonzero() == rows * (depth // 4 * 2 + min(depth % 4, 2))
        errors.append(layer_error(unseen, weight, pruned, shift))
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < errors[0] / 2


def test_the_sweep_takes_each_groups_best_pair_given_those_before():
    weight, covariance = torch.randn(3, 140).double(), correlated(900, 140).double().T.cov()
    for row, found in zip(weight, sweep(weight, covariance)[0], strict=True):
        for first in range(0, 140, 4):
            free, options = covariance[first:, first:].inverse(), []
            for pair in map(list, combinations(range(4), 2)):
                forces = torch.linalg.solve(free[pair][:, pair], row[first:][pair])
                options.append((forces @ row[first:][pair], free[:, pair] @ forces))
            row[first:] -= min(options, key=lambda option: option[0])[1]
        torch.testing.assert_close(found, row)


@pytest.mark.parametrize("depth", [1, 3, 64])
def test_inputs_that_never_vary_leave_finite_weights(depth):
    weight = torch.randn(8, depth)
    for x in (torch.zeros(9, depth), torch.ones(9, depth), 1e4 * torch.randn(2, depth)):
        pruned, shift = prune_weight(weight, 0.5, TWO_FOUR, method="second-order", **moments(x))
        assert is_two_four(pruned)
        assert layer_error(x, weight, pruned, shift) <= 0.1 * (x @ weight.T).norm()


@pytest.mark.parametrize("depth", [3, 64, 70])
def test_strong_columns_are_spread_over_the_groups(device, depth):
    weight, power = torch.randn(32, depth, device=device), torch.ones(depth, device=device)
    strong = depth // 4 * 2
    power[:strong] = 1e6
    order = order_columns([weight], [power])
    assert sorted(order.tolist()) == list(range(depth))
    assert ((order < strong)[: 2 * strong].view(-1, 4).sum(1) == 2).all()


@pytest.mark.parametrize("weights", ["int8", "float16", "bfloat16"])
def test_convert_prunes_with_less_error_than_strips(device, weights):
    x = correlated(1500, 128).to(device)
    expected = mlp().to(device)(x)
    model, report = convert(mlp().to(device), weights, pattern="2:4", calibration=[x])
    assert [model[index].stored.packed.pattern for index in (0, 2)] == ["2:4"] * 2
    assert report["0"].format == weights + ", dynamic" * (weights == "int8") + ", 2:4"
    assert "columns reordered" in report["2"].notes
    assert report["0"].rotation is None
    strips, _ = convert(mlp().to(device), weights, sparsity=0.5, calibration=[x])
    assert error(model(x), expected) < 0.8 * error(strips(x), expected)


@pytest.mark.parametrize("activations", ["dynamic", "static"])
@torch.no_grad()
def test_only_1x1_convolutions_are_pruned(device, activations):
    layers = nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 48, 1), nn.BatchNorm2d(48)
    floats = nn.Sequential(*layers).to(device).eval()
    floats[3].running_var.uniform_(0.5, 2)
    x = torch.randn(4, 8, 9, 9, device=device)
    options = {"activations": activations, "calibration": [x]}
    _, report = convert(copy.deepcopy(floats), pattern="2:4", **options)
    assert [row.format.endswith("2:4") for row in report] == [False, True]
    model, report = convert(copy.deepcopy(with_zeros(floats)), **options)
    assert report["2"].format.endswith("2:4")
    assert error(model(x), floats(x)) < 0.03


def test_globs_choose_the_layers():
    _, report = convert(mlp(), sparsity={"2": 0.5}, pattern="2:4")
    assert [row.format for row in report] == ["int8, dynamic", "int8, dynamic, 2:4"]
    assert [row.rotation for row in report] == [64, None]


@pytest.mark.parametrize(
    "options", [{}, {"weights": "float16"}, {"smoothing": 0.5}, {"pattern": "2:4"}]
)
def test_zeros_that_a_model_has_are_found_and_kept(device, options):
    x, floats = correlated(300, 128).to(device), with_zeros(mlp().to(device))
    model, report = convert(copy.deepcopy(floats), calibration=[x], **options)
    assert all(row.format.endswith("2:4") for row in report)
    for index in (0, 2):
        assert not model[index].float_weight()[floats[index].weight == 0].any()
    assert error(model(x), floats(x)) < 0.03


@pytest.mark.parametrize(("weights", "vector"), [("int8", 32), ("int8", 8), ("float16", 4)])
def test_column_vectors_that_are_also_2_4_stay_column_vectors(weights, vector):
    layer = nn.Linear(128, 256)
    mask = sv.prune(torch.randn(256 // vector, 128), pattern="2:4")
    layer.weight.detach().mul_(mask.repeat_interleave(vector, 0))
    assert convert(layer, weights)[0].stored.packed.vector == vector


def test_2_4_is_priced_below_dense_on_a_gpu_and_alike_on_the_cpu(device):
    model = mlp(1024, 4096).to(device).half()
    dense, sparse = (
        convert(copy.deepcopy(model), pattern=pattern, tokens=4096)[1].speedup
        for pattern in (None, "2:4")
    )
    assert sparse > dense if device == "cuda" else sparse == dense


@pytest.mark.parametrize("vector_bytes", [32, 64])
@pytest.mark.parametrize("has_vnni", [False, True])
def test_the_report_says_where_2_4_beats_column_vectors_on_both_counts(
    monkeypatch, vector_bytes, has_vnni
):
    # A CPU runs 2:4 as dense int8, which beats column vectors at 50% only with dot products.
    monkeypatch.setattr(_machine, "_cpu_abilities", lambda: (vector_bytes, has_vnni))
    for sparsity, is_beaten in ((0.25, False), (0.5, has_vnni), (0.875, False)):
        notes = convert(mlp(), sparsity=sparsity)[1]["0"].notes
        assert any(note.startswith("2:4 would") for note in notes) == is_beaten


@pytest.mark.parametrize("weights", ["int8", "float16"])
@torch.no_grad()
def test_round_trips(device, tmp_path, weights):
    model = with_outliers(language_model("llama")).to(device)
    (batch,) = token_batches(model, 1)
    convert(model, weights, pattern="2:4", calibration=[batch])
    model.save_pretrained(tmp_path / "pretrained")
    sv.torch.save(model, tmp_path / "saved")
    dense, _ = convert(language_model("llama").to(device))
    dense.load_state_dict(model.state_dict())
    for loaded in (
        dense,
        copy.deepcopy(model).cpu().to(device),
        type(model).from_pretrained(tmp_path / "pretrained", device_map=device),
        sv.torch.load(language_model("llama").to(device), tmp_path / "saved"),
    ):
        assert loaded.model.layers[1].mlp.up_proj.stored.packed.pattern == "2:4"
        assert torch.equal(loaded(**batch).logits, model(**batch).logits)
    assert "2:4" in repr(model.to("meta"))


@pytest.mark.parametrize("options", [{}, {"pattern": "2:4"}])
def test_from_pretrained_finds_or_makes_the_pattern(tmp_path, options):
    model = language_model("gpt2")
    (model if options else with_zeros(model)).save_pretrained(tmp_path)
    config = {"quant_method": "sievelet", "min_speedup": 0, **options}
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config)
    assert loaded.transformer.h[1].mlp.c_fc.stored.packed.pattern == "2:4"


@torch.no_grad()
def test_compressed_tensors_holds_the_zeros(tmp_path):
    model, _ = convert(language_model("llama"), pattern="2:4", skip="lm_head")
    sv.torch.save(model, tmp_path, format="compressed-tensors")
    loaded, (batch,) = sv.torch.load(language_model("llama"), tmp_path), token_batches(model, 1)
    assert loaded.model.layers[0].mlp.down_proj.stored.packed.pattern == "2:4"
    assert torch.equal(loaded(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(
    ("device", "weights"),
    [
        ("cpu", "int8"),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("int8", "float16")),
    ],
)
@torch.no_grad()
def test_the_backend_joins_siblings_and_folds_gates(device, weights):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    dtype = torch.half if device == "cuda" else torch.float32
    model, _ = convert(transformers.LlamaModel(config).to(device, dtype), weights, pattern="2:4")

    def run(ids):
        return model(ids).last_hidden_state

    ids, fused = torch.randint(50, (3, 21), device=device), Fused(run, as_on_gpu=True)
    assert_near(fused.compiled(ids), run(ids))
    for note in (f"{weights} 2:4", "one product for 3 layers", "one gated product with"):
        assert note in fused.notes, fused.notes
    if device == "cuda":
        assert_near(torch.compile(run, backend="sievelet", fullgraph=True)(ids), run(ids))


@pytest.mark.parametrize("scores", ["gradient", "magnitude"])
def test_masks_shrink_to_2_4_while_training(device, scores):
    model, x = mlp(64, 128).to(device), correlated(64, 64).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    pruning = sv.torch.prune(model, pattern="2:4", steps=8, optimizer=optimizer, scores=scores)
    for step in range(1, 11):
        before = pruning.masks
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert pruning.sparsity == pytest.approx(0.5 - 0.5 * (1 - min(step / 8, 1)) ** 3, abs=1e-3)
        assert not any((kept & ~before[name]).any() for name, kept in pruning.masks.items())
    pruning.finish()
    assert all(row.format.endswith("2:4") for row in convert(model)[1])


def test_ordering_columns_before_training_changes_no_output_and_loses_less():
    x, errors = correlated(200, 30), []
    for calibration in (None, [x]):
        model = mlp(30, 128)
        model[0].weight.detach()[:64] *= 10
        expected = model(x)
        pruning = sv.torch.prune(model, {"2": 0.5}, pattern="2:4", steps=1, calibration=calibration)
        assert error(model(x), expected) < 1e-5
        pruning.finish()
        errors.append(error(model(x), expected))
    assert errors[1] < errors[0]


@pytest.mark.parametrize("function", [convert, sv.torch.prune])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "4:8"}, "pattern is '4:8'; expected '2:4'"),
        ({"sparsity": 0.75}, "sparsity is 0.75; expected 0.5"),
        ({"sparsity": {"0": 0.25}}, r"sparsity\['0'\] is 0.25; expected 0.5"),
        ({"vector": 32}, "vector is 32; expected none"),
    ],
)
def test_arguments_that_contradict_the_pattern_are_refused(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(mlp(), **{"pattern": "2:4", **options})


def test_2_4_has_no_sparsity_to_allocate():
    with pytest.raises(ValueError, match="expected 'uniform' with the pattern 2:4"):
        convert(mlp(), pattern="2:4", allocation="sensitivity")
