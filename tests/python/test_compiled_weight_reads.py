"""A compiled model that multiplies by a converted layer's `weight` itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sievelet as sv
from compiling import Fused, assert_near

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Reading(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(128, 128), use

    def forward(self, x):
        return self.use(x, self.layer.weight, self.layer.bias)


def converted(use, device, weights="int8", **options):
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = Reading(use).to(device, dtype).eval()
    sv.torch.convert(model, weights, min_speedup=0, progress=False, **options)
    return model, torch.randn(3, 5, 128, device=device, dtype=dtype)


USES = {
    "with its bias": F.linear,
    "with another bias": lambda x, w, b: F.linear(x, w, 2 * b).relu(),
    "without a bias": lambda x, w, b: F.linear(x, w),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("options", [{}, {"weights": "float16", "sparsity": 0.5}], ids=str)
def test_linear_runs_packed_as_in_eager_mode(device, name, options):
    model, x = converted(USES[name], device, **options)
    fused = Fused(model, dynamic=True).check_near(x)
    assert fused.operators.count("product") == 1
    assert not {"mm", "addmm", "iota"} & set(fused.operators)


def test_a_smoothed_input_keeps_its_multiplier(device):
    model, x = converted(F.linear, device)
    model.layer.input_multiplier = 0.5 + torch.rand_like(x[0, 0])
    assert "addmm" not in Fused(model).check_near(x).operators


def test_inductor_compiles_it(device):
    model, x = converted(F.linear, device)
    with torch.no_grad():
        assert_near(torch.compile(model, backend="sievelet")(x), model(x), 0.002)


@pytest.mark.filterwarnings("ignore:a converted layer's weight is read")
@pytest.mark.parametrize(
    "use", [lambda x, w, b: x @ w, lambda x, w, b: F.linear(x, w * b), lambda x, w, b: x @ w[:64].T]
)
def test_another_use_gets_the_float_matrix(device, use):
    model, x = converted(use, device)
    assert "mm" in Fused(model).check_near(x).operators
