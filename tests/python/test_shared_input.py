"""Sibling layers quantize an input once in eager mode, and never use a stale copy."""

import copy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from sievelet import _native
from tiny_models import convert


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(128, 128) for _ in range(4))

    def forward(self, x, between=lambda x: None):
        q = self.q(x)
        between(x)
        return self.o(q + self.k(x) * self.v(x))


def unshared(model):
    model = copy.deepcopy(model)
    for layer in model.children():
        layer.shared_input = None
    return model


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model(device):
    """It has been called, so its layers know who follows whom."""
    model, _ = convert(Siblings().to(device))
    model(torch.randn(2, 128, device=device))
    return model


@pytest.fixture
def operands(monkeypatch):
    """The x of each product."""
    seen, multiply = [], _native.multiply

    def recording(*arguments):
        seen.append(arguments[2])
        return multiply(*arguments)

    class Rows(_native.QuantizedRows):
        def multiply(self, *arguments):
            seen.append(self)
            return super().multiply(*arguments)

    monkeypatch.setattr(_native, "multiply", recording)
    monkeypatch.setattr(_native, "QuantizedRows", Rows)
    return seen


@pytest.mark.parametrize("options", [{}, {"activations": "static"}, {"smoothing": 0.5}])
@pytest.mark.parametrize("shape", [(128,), (0, 128), (3, 11, 128)])
def test_siblings_quantize_once(device, operands, options, shape):
    x = torch.randn(shape, device=device)
    model, _ = convert(Siblings().to(device), calibration=[torch.randn(99, 128)], **options)
    expected = unshared(model)(x)
    model(x)
    operands.clear()
    assert torch.equal(model(x), expected)
    q, k, v, o = operands
    assert q is k is v is not o
    assert isinstance(q, _native.QuantizedRows)


CHANGES = {
    "in place": lambda x: x.mul_(2),
    "through a view": lambda x: x[1].zero_(),
    "new data": lambda x: setattr(x, "data", x + 1),
    "through numpy": lambda x: x.cpu().numpy().fill(3),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_siblings_is_seen(device, model, mode, change):
    with mode():
        x = torch.randn(4, 128, device=device)
        expected = unshared(model)(x.clone(), CHANGES[change])
        model(x)
        assert torch.equal(model(x, CHANGES[change]), expected)


def test_each_call_of_the_parent_quantizes_anew(device, model):
    x = torch.randn(4, 128, device=device)
    model(x)
    x.data.normal_()  # which changes no version
    assert torch.equal(model(x), unshared(model)(x))


def test_no_copy_outlives_its_use(device, model, operands):
    x = torch.randn(4, 128, device=device)
    model(x)
    after_followers = weakref.ref(operands[0])
    operands.clear()
    assert after_followers() is None
    model.q(x)
    without_followers = weakref.ref(operands.pop())
    del x
    assert without_followers() is None


def test_threads(device, model):
    inputs = list(torch.randn(4, 8, 128, device=device)) * 2
    barrier = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: model(x, lambda _: barrier.wait(20)), inputs))
    assert torch.equal(torch.stack(found), unshared(model)(torch.stack(inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_streams_and_graphs_share_only_within_themselves(device, model, operands):
    x, side = torch.randn(4, 128, device=device), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    model.q(x)
    with torch.cuda.stream(side):
        model.k(x)
    assert operands[-1] is x

    whole, first, second = (torch.cuda.CUDAGraph() for _ in range(3))
    model(x)
    with torch.cuda.graph(whole):
        y = model(x)
    assert operands[-4] is operands[-2] is not x
    with torch.cuda.graph(first):
        model.q(x)
    with torch.cuda.graph(second):
        k = model.k(x)
    x.normal_()
    second.replay()
    whole.replay()
    assert torch.equal(k, unshared(model).k(x))
    assert torch.equal(y, unshared(model)(x))
