"""The one-shot pruner: its pattern, its update, its order of rows, and its sparsity per layer."""

import pytest
import torch
from torch import nn

import sievelet as sv
from sievelet.torch._pruning import (
    METHODS,
    Pattern,
    allocate,
    order_rows,
    pattern_for,
    prune_weight,
    sensitivities,
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def correlated(tokens, depth):
    """Inputs as a trained model has them: of few strong directions, uneven, and off centre."""
    x = torch.randn(tokens, 24) @ torch.randn(24, depth) / 5 + 0.3 * torch.randn(tokens, depth)
    return x * torch.rand(depth).add(0.2) + torch.randn(depth)


def moments(x):
    return {"hessian": x.T @ x / len(x), "mean": x.mean(0)}


def error(x, weight, pruned, shift):
    return (x @ (weight - pruned).T - (0 if shift is None else shift)).norm()


@pytest.mark.parametrize(("rows", "depth", "vector"), [(64, 256, 32), (70, 200, 8), (5, 40, 1)])
def test_each_method_beats_the_one_before_on_unseen_inputs(device, rows, depth, vector):
    weight = torch.randn(rows, depth).to(device)
    seen, unseen = correlated(4000, depth).to(device).chunk(2)
    errors = []
    for method in METHODS:
        pruned, shift = prune_weight(
            weight, 0.6, Pattern(vector, False), method=method, **moments(seen)
        )
        packed = sv.pack(pruned.cpu(), vector=vector)
        assert packed.density == round(0.4 * depth) / depth
        errors.append(error(unseen, weight, pruned, shift))
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < errors[0] / 2


def test_the_update_reaches_least_squares():
    weight, x = torch.randn(32, 128), correlated(2000, 128)
    pruned, shift = prune_weight(weight, 0.5, Pattern(32), method="second-order", **moments(x))
    inputs = torch.cat([x[:, pruned[0] != 0], torch.ones(len(x), 1)], dim=1).double()
    outputs = (x @ weight.T).double()
    least = (inputs @ torch.linalg.lstsq(inputs, outputs).solution - outputs).norm()
    assert least <= error(x, weight, pruned, shift) < 1.01 * least


def test_the_pattern_is_the_aligned_one():
    weight, x = torch.randn(64, 256), correlated(500, 256)
    pruned, _ = prune_weight(weight, 0.75, Pattern(32), method="second-order", **moments(x))
    assert ((pruned != 0).view(64, 2, 16, 8).sum(2) == 4).all()


def test_a_layer_without_a_bias_makes_up_for_the_mean_with_its_weights():
    weight, x = torch.randn(32, 128), correlated(2000, 128)
    hessian = moments(x)["hessian"]
    before = hessian.clone()
    refitted, shift = prune_weight(weight, 0.5, Pattern(32), method="second-order", hessian=hessian)
    masked, _ = prune_weight(weight, 0.5, Pattern(32), method="activation", hessian=hessian.diag())
    assert shift is None
    assert torch.equal(hessian, before)
    assert error(x, weight, refitted, None) < error(x, weight, masked, None) / 2


@pytest.mark.parametrize("sparsity", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("inputs", ["zero", "constant", "one token", "three tokens", "huge"])
def test_poor_calibration_does_no_harm(inputs, sparsity):
    x = {
        "zero": torch.zeros(9, 128),
        "constant": torch.randn(128).mul(1000).expand(9, -1),
        "one token": torch.randn(1, 128),
        "three tokens": torch.randn(3, 128),
        "huge": torch.randn(300, 128) * 1e12,
    }[inputs]
    weight = torch.randn(32, 128)
    weight[3] = 0
    pruned, shift = prune_weight(weight, sparsity, Pattern(32), method="second-order", **moments(x))
    assert shift.isfinite().all()
    assert pruned.norm() <= 1.1 * weight.norm()
    assert not pruned[3].any()


def test_only_tall_float_strips_are_free():
    assert pattern_for("auto", "int8") == pattern_for(32, "float16") == Pattern(32, True)
    assert pattern_for("auto", "float16") == Pattern(64, False)
    assert pattern_for(64, "bfloat16") == Pattern(64, False)
    assert pattern_for(64, "int8") == Pattern(64, True)


def kept_share(weight, pattern):
    return (weight.square() * pattern.mask(weight.square(), 0.75)).sum() / weight.square().sum()


def test_rows_that_were_shuffled_find_their_strips_again(device):
    pattern = Pattern(16)
    shuffle = torch.randperm(192)
    weights = [torch.randn(192, 256) for _ in range(2)]
    weights = [(w * pattern.mask(w.square(), 0.75))[shuffle].to(device) for w in weights]
    order = order_rows(weights, [None, torch.ones(256, device=device)], 0.75, pattern)
    for weight in weights:
        assert kept_share(weight, pattern) < 0.6
        assert kept_share(weight[order], pattern) > 0.999


@pytest.mark.parametrize("rows", [1, 16, 17, 50, 96])
@pytest.mark.parametrize("scale", [0, 1])
def test_an_order_is_a_permutation_that_loses_nothing(rows, scale):
    weight, pattern = scale * torch.randn(rows, 128), Pattern(16)
    order = order_rows([weight], [None], 0.75, pattern)
    assert sorted(order.tolist()) == list(range(rows))
    assert not kept_share(weight[order], pattern) < kept_share(weight, pattern) - 1e-6


def test_sensitivity_is_the_gain_to_the_output():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16, bias=False)).requires_grad_(False)
    model[1].weight.copy_(3 * torch.eye(16))
    with torch.no_grad():
        found = sensitivities(
            {"first": model[0], "last": model[1], "idle": nn.Linear(1, 1)},
            lambda: ({"logits": model(x)} for x in torch.randn(2, 5, 8)),
        )
    assert found["first"] == pytest.approx(9 * found["last"])
    assert found["idle"] == found["first"]
    assert not model[0]._forward_hooks


def test_frail_layers_are_spared():
    layers = {name: (torch.randn(64, 256), None, s) for name, s in {"a": 1.0, "b": 30.0}.items()}
    found = allocate(layers, 0.5, Pattern(32), lambda _, sparsity: 1 - sparsity)
    assert found == {"a": 0.875, "b": 0.125}


def test_layers_are_pruned_where_it_saves_time():
    layers = {name: (torch.randn(64, 256), None, 1.0) for name in ("flat", "steep", "frail")}
    layers["frail"] = (layers["frail"][0], None, 3.0)

    def microseconds(name, sparsity):
        return 1 if name == "flat" else 10 if sparsity == 0 else 16 * (1 - sparsity)

    found = allocate(layers, 0.375, Pattern(32), microseconds)
    assert sum(found.values()) >= 3 * 0.375
    assert sum(map(microseconds, found, found.values())) <= 21
    assert found["frail"] == 0
