"""The gradient of `box_nms`."""

from typing import Any

import torch

from .. import _native
from .._frameworks import framework_of


class _BoxNms(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, data: torch.Tensor, options: _native.BoxNmsOptions) -> Any:
        out, sources = _native.box_nms(framework_of(data), data, options, True)
        context.save_for_backward(sources)
        return out

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        (gradient,), (sources,) = gradients, context.saved_tensors
        *batch, rows, width = gradient.shape
        # Padding has source -1; shifted by one, it lands in a spare row.
        targets = (sources + 1).unsqueeze(-1).expand_as(gradient)
        spread = gradient.new_zeros(*batch, rows + 1, width).scatter(-2, targets, gradient)
        return spread[..., 1:, :], None


def differentiable_box_nms(data: torch.Tensor, options: _native.BoxNmsOptions) -> Any:
    return _BoxNms.apply(data, options)
