"""Whole PyTorch models."""

from .. import _plugins
from . import _box_nms, _box_operators, _packages, _pretrained, _traced
from ._checkpoint import load, save
from ._convert import convert
from ._explain import explain
from ._gradual import prune
from ._padded_detector import padded_detector
from ._torchvision import patch_torchvision

__all__ = ["convert", "explain", "load", "padded_detector", "patch_torchvision", "prune", "save"]

_plugins.register("torch", tracing=_traced, boxes=_box_operators, gradients=_box_nms)
_pretrained.register_with_transformers()
_packages.register_with_inductor()
