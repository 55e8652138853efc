"""Imported only for a model that holds a `Conv1D`, so that transformers need not be installed."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from ._layers import PackedConv1D


class PackedTransformersConv1D(PackedConv1D, Conv1D):  # type: ignore[misc]
    __repr__ = nn.Module.__repr__
