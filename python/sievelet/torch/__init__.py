"""Whole PyTorch models."""

from ._checkpoint import load, save
from ._convert import convert
from ._gradual import prune
from ._torchvision import patch_torchvision

__all__ = ["convert", "load", "patch_torchvision", "prune", "save"]
