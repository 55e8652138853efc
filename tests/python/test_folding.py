"""Batch norms are folded only where nothing can tell, and can be folded again."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights

from tiny_models import convert, error
from tiny_networks import Unit, images, resnet, settled

pytestmark = pytest.mark.filterwarnings("ignore:a converted layer's weight is read")
calibrated_or_not = pytest.mark.parametrize(
    "calibration", [None, [images()]], ids=["traced", "run"]
)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def count_folded(report):
    return sum("batch norm folded" in row.notes for row in report)


class Frozen(nn.Module):
    def __init__(self, width):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(width))

    def forward(self, x):
        factor = self.weight * (self.running_var + 1e-5).rsqrt()
        return x * factor[:, None, None] + (self.bias - self.running_mean * factor)[:, None, None]


class WithActivation(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.drop, self.act = nn.Dropout(), nn.Hardswish(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class WithFunction(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


@calibrated_or_not
@pytest.mark.parametrize(
    ("norm", "count"), [(nn.BatchNorm2d, 1), (Frozen, 1), (WithActivation, 1), (WithFunction, 0)]
)
def test_kinds_of_norms(device, calibration, norm, count):
    original, x = settled(Unit(3, 8, 3, norm=norm)).to(device), images(device)
    model, report = convert(copy.deepcopy(original), calibration=calibration)
    assert count_folded(report) == count == (not isinstance(model.bn, norm))
    assert error(model(x), original(x)) < 0.02
    assert original.bn.state_dict().keys() <= model.bn.state_dict().keys()


@calibrated_or_not
def test_every_norm_of_a_resnet_is_folded(device, calibration):
    model, report = convert(resnet().to(device).train(), calibration=calibration)
    assert count_folded(report) == len(report) == 9
    assert error(model(images(device)), resnet()(images())) < 0.05


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.unit = Unit(3, 3, 3)

    def forward(self, x):
        return self.function(self, self.unit.conv, self.unit.bn, x)


OTHER_USES = {
    "a second reader": lambda _, conv, bn, x: bn(y := conv(x)) + y,
    "a second result": lambda _, conv, bn, x: torch.cat([y := conv(x), bn(y)]),
    "a function between": lambda _, conv, bn, x: bn(conv(x).relu_()),
    "the norm first": lambda _, conv, bn, x: conv(bn(x)),
    "the norm again": lambda _, conv, bn, x: bn(conv(x)) + bn(x),
    "the convolution again": lambda _, conv, bn, x: bn(conv(x)) + conv(x),
    "the norm's weight": lambda _, conv, bn, x: bn(conv(x)) * bn.weight[:, None, None],
}


@calibrated_or_not
@pytest.mark.parametrize("use", OTHER_USES)
def test_other_uses_prevent_it(calibration, use):
    original = settled(Pair(OTHER_USES[use]))
    model, report = convert(copy.deepcopy(original), calibration=calibration)
    assert not count_folded(report)
    assert error(model(images()), original(images())) < 0.03


def test_a_stored_result_a_hook_or_skip_prevents_it():
    def storing(self, conv, bn, x):
        self.kept = conv(x)
        return bn(self.kept)

    assert not count_folded(convert(Pair(storing), calibration=[images()])[1])
    assert not count_folded(convert(model := Pair(storing))[1])
    assert not hasattr(model, "kept")
    hooked = Unit(3, 3, 3)
    hooked.conv.register_forward_hook(lambda *_: None)
    assert not count_folded(convert(hooked)[1])
    assert not count_folded(convert(Unit(3, 3, 3), skip="bn")[1])


def test_the_parts_of_an_untraceable_model_are_folded():
    model = Pair(lambda self, _, __, x: self.unit(x) if x.sum() > 0 else x)
    assert count_folded(convert(model)[1]) == 1


@pytest.mark.parametrize("skip", [(), "bn"])
@pytest.mark.parametrize("kernel", [1, 3])
def test_code_that_folds_later_still_runs(device, skip, kernel):
    model, _ = convert(settled(Unit(3, 8, kernel)).to(device), skip=skip)
    conv, bn, x = model.conv, model.bn, images(device)
    expected = bn(conv(x))
    assert error(fuse_conv_bn_eval(conv, bn)(x), expected) < 1e-3
    weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
    )
    with pytest.raises(TypeError, match="read-only"):
        conv.weight.data = weight + 1e-4
    conv.weight.data = weight.data
    assert error(conv(x), expected) < 1e-3
