"""Whole PyTorch models."""

from ._torchvision import patch_torchvision

__all__ = ["patch_torchvision"]
