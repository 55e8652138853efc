"""What attention adds to its scores: finding the boolean mask that PyTorch made it from, and laying
masks and biases out for the kernels of `_attention_kernels`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .graphs import CAST, RESHAPES, aten, fake, is_range, stored, unexpanded

#: What PyTorch gives cuDNN for a key that a boolean mask hides.
_CUDNN_HIDDEN = -65504.0
_WORD = 64


def without_repeats(array: Tensor) -> Tensor:
    """With four axes, of which those that only repeat are left at one."""
    return unexpanded(array[(None,) * (4 - array.ndim)])


def _keys_of_words(keys: Any, device: torch.device) -> Tensor:
    # One word is spare. PyTorch sets a size of 1 apart, and would compile again beyond 64 keys.
    words = (keys + _WORD - 1) // _WORD + 1
    return _WORD * torch.arange(words, device=device)[:, None] + torch.arange(_WORD, device=device)


def packed_mask(mask: Tensor, keys: Any) -> tuple[Tensor, Tensor]:
    """The words and extents of a mask that all heads share."""
    mask = without_repeats(mask)[:, 0].expand(-1, -1, keys)
    index = torch.arange(keys, device=mask.device)
    extents = [
        torch.where(mask, index, keys).amin(-1),
        torch.where(mask, index + 1, 0).amax(-1),
        torch.where(mask, keys, index).amin(-1),
    ]
    key = _keys_of_words(keys, mask.device)
    bits = mask[..., key.clamp(max=keys - 1)] & (key < keys)
    return (bits.long() << key[0]).sum(-1), torch.stack(extents, -1).int()


def padded_bias(bias: Tensor, keys: Any) -> Tensor:
    """Its rows have whole steps of keys, so that the kernel reads them in vectors."""
    key = torch.arange((keys + _WORD - 1) // _WORD * _WORD, device=bias.device)
    rows = without_repeats(bias).expand(-1, -1, -1, keys)
    return stored(rows[..., key.clamp(max=keys - 1)])


def constant(node: Any) -> Any:
    """The number that fills it, or None."""
    while getattr(node, "target", None) is CAST:
        node = node.args[0]
    if getattr(node, "target", None) is aten.full.default:
        return node.args[1]
    return node.args[0] if getattr(node, "target", None) is aten.scalar_tensor.default else None


def unaligned(bias: Node) -> Node:
    """PyTorch aligns a bias's rows by padding them and slicing the padding off, and expands it."""
    while bias.target is aten.expand.default:
        bias = bias.all_input_nodes[0]
    padded: Any = bias.args[0] if bias.target is aten.slice.Tensor else None
    if padded is None or padded.target is not aten.constant_pad_nd.default:
        return bias
    source, padding = padded.args[:2]
    is_undone = padding[0] == 0 and len(padding) == 2 and bias.args[2] == 0
    is_undone = is_undone and str(fake(source).shape) == str(fake(bias).shape)
    return unaligned(source) if is_undone else bias


def boolean_mask(bias: Node, is_for_cudnn: bool) -> Node | None:
    """The mask that `bias` was made from, if it is the same for all heads."""
    if bias.target is not aten.where.self:
        return None
    mask, seen, hidden = bias.all_input_nodes[0], *map(constant, bias.args[1:])
    if seen != 0 or not (hidden == -math.inf or (is_for_cudnn and hidden == _CUDNN_HIDDEN)):
        return None
    value = fake(mask)
    is_shared = value.ndim < 3 or any(
        statically_known_true(each) for each in (value.shape[-3] == 1, value.stride(-3) == 0)
    )
    return mask if is_shared else None


def _behind_views(node: Node) -> Node:
    while node.target in (aten.expand.default, *RESHAPES):
        node = node.all_input_nodes[0]
    return node


def hides_nothing(bias: Node) -> bool:
    """A compiled `transformers` encoder that is given no mask makes one of `positions >= 0`."""
    if bias.target is not aten.where.self or constant(bias.args[1]) != 0:
        return False
    mask = _behind_views(bias.all_input_nodes[0])
    if mask.target is not aten.ge.Scalar or mask.args[1] != 0:
        return False
    positions = _behind_views(mask.all_input_nodes[0])
    if positions.target is aten.add.Tensor and positions.args[1] == 0:
        positions = positions.all_input_nodes[0]
    return is_range(positions)
