"""Whole PyTorch models."""

from . import _operators  # noqa: F401 (registers torch.ops.sievelet)
from ._checkpoint import load, save
from ._convert import convert
from ._explain import explain
from ._gradual import prune
from ._torchvision import patch_torchvision

__all__ = ["convert", "explain", "load", "patch_torchvision", "prune", "save"]
