"""Handing attention under a boolean mask to the kernels of `_attention_kernels`.

PyTorch has turned the mask into an additive one by now, and a model with grouped queries has
repeated its keys and values. Both are undone here.
"""

import math
import operator
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.operator_schemas import normalize_function

from .. import _operators
from .graphs import (
    PERMUTE,
    RESHAPES,
    add_node,
    add_traced,
    aten,
    erase_unread,
    fake,
    has_strides_of,
    traceable,
    with_strides_of,
)

_CUDNN = aten._scaled_dot_product_cudnn_attention.default
_ATTENTIONS = (
    _CUDNN,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
#: What PyTorch gives cuDNN for a key that a boolean mask hides.
_CUDNN_HIDDEN = -65504.0
_DEPTHS = (16, 32, 64, 128, 256)
_WORD = 64


def packed_mask(mask: Tensor, keys: Any) -> tuple[Tensor, Tensor]:
    """The mask's words and extents. Axes along which it only repeats are left at one."""
    mask = mask[(None,) * (4 - mask.ndim)][:, 0]
    mask = mask[tuple(slice(1 if statically_known_true(s == 0) else None) for s in mask.stride())]
    mask = mask.expand(-1, -1, keys)
    index = torch.arange(keys, device=mask.device)
    extents = [
        torch.where(mask, index, keys).amin(-1),
        torch.where(mask, index + 1, 0).amax(-1),
        torch.where(mask, keys, index).amin(-1),
    ]
    bit = torch.arange(_WORD, device=mask.device)
    # One word is spare. PyTorch sets a size of 1 apart, and would compile again beyond 64 keys.
    words = (keys + _WORD - 1) // _WORD + 1
    key = _WORD * torch.arange(words, device=mask.device)[:, None] + bit
    bits = mask[..., key.clamp(max=keys - 1)] & (key < keys)
    return (bits.long() << bit).sum(-1), torch.stack(extents, -1).int()


def _constant(node: Any) -> Any:
    while getattr(node, "target", None) is torch.ops.prims.convert_element_type.default:
        node = node.args[0]
    if getattr(node, "target", None) is aten.full.default:
        return node.args[1]
    return node.args[0] if getattr(node, "target", None) is aten.scalar_tensor.default else None


def _unpadded(bias: Node) -> Node | None:
    """PyTorch aligns a mask's rows by padding them, and slicing the padding off again."""
    padded: Any = bias.args[0]
    if bias.target is not aten.slice.Tensor or padded.target is not aten.constant_pad_nd.default:
        return None
    source, padding = padded.args[:2]
    is_undone = padding[0] == 0 and len(padding) == 2 and bias.args[2] == 0
    return source if is_undone and str(fake(source).shape) == str(fake(bias).shape) else None


def _boolean_mask(bias: Node, attention: Any) -> Node | None:
    """The mask that `bias` was made from, if it is the same for all heads."""
    while bias.op == "call_function" and bias.target is not aten.where.self:
        source = bias.all_input_nodes[0] if bias.target is aten.expand.default else None
        if bias.target is aten.slice.Tensor:
            source = _unpadded(bias)
        if source is None:
            return None
        bias = source
    if bias.target is not aten.where.self:
        return None
    mask, seen, hidden = bias.all_input_nodes[0], *map(_constant, bias.args[1:])
    is_hidden = hidden == -math.inf or (attention is _CUDNN and hidden == _CUDNN_HIDDEN)
    if seen != 0 or not is_hidden:
        return None
    value = fake(mask)
    is_shared = value.ndim < 3 or any(
        statically_known_true(each) for each in (value.shape[-3] == 1, value.stride(-3) == 0)
    )
    return mask if is_shared else None


def _unrepeated(heads: Node) -> Node:
    """`[batch, key heads, keys, depth]`, where `heads` has each of those several times in a row."""
    node = heads
    for targets in (RESHAPES, (aten.clone.default,), (aten.expand.default,), RESHAPES):
        if node.target not in targets:
            return heads
        if targets[0] is aten.expand.default:
            before, after = fake(node.all_input_nodes[0]).shape, fake(node).shape
        node = node.all_input_nodes[0]
    if len(shape := fake(node).shape) != 4:
        return heads
    batch, key_heads, *rest = shape
    fits = (
        str(list(before)) == str([batch, key_heads, 1, *rest])
        and str([*after[:2], *after[3:]]) == str(list(shape))
        and str([fake(heads).shape[axis] for axis in (0, 2, 3)]) == str([batch, *rest])
    )
    return node if fits else heads


def _replace(node: Node, packed: dict[Any, Any]) -> None:
    target: Any = node.target
    found = normalize_function(target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    given: Any = found and found.kwargs
    bias = given.get("attn_bias", given.get("attn_mask"))
    if bias is None or given["dropout_p"] or given["is_causal"]:
        return
    if [(user.target, user.args[1]) for user in node.users] != [(operator.getitem, 0)]:
        return  # a backward pass reads the other results
    q, k, v = given["query"], _unrepeated(given["key"]), _unrepeated(given["value"])
    if str(fake(k).shape) != str(fake(v).shape):
        k, v = given["key"], given["value"]
    depth, mask = fake(q).shape[-1], _boolean_mask(bias, target)
    fits = (
        fake(q).dtype in (torch.float16, torch.bfloat16)
        and str(fake(k).shape) == str(fake(v).shape)
        and str(fake(k).shape[0]) == str(fake(q).shape[0])
        and any(statically_known_true(depth == each) for each in _DEPTHS)
    )
    if mask is None or not fits:
        return
    scale = int(depth) ** -0.5 if given["scale"] is None else given["scale"]
    if not isinstance(scale, float) or scale <= 0:
        return

    keys = fake(k).shape[2]
    if (key := (mask, str(keys))) not in packed:
        packed[key] = add_traced(
            node, lambda array: packed_mask(array, *traceable(node, [keys])), mask
        )
    (old,) = node.users
    attended = add_node(node, _operators.masked_attention, q, k, v, *packed[key], scale, None, 0)
    result = add_node(node, PERMUTE, attended, [0, 2, 1, 3])
    if not has_strides_of(fake(old), fake(result)):
        result = add_traced(node, lambda array: with_strides_of(fake(old), array), result)
    old.replace_all_uses_with(result)
    erase_unread(old)


def quantized_in_kernel(x: Node, scale: float, zero_point: int) -> Node | None:
    """`x` in int8, if it is a view of the kernels' result and nothing else reads that."""
    views = []
    while x.target in (PERMUTE, *RESHAPES, aten.clone.default) and len(x.users) == 1:
        views.append(x)
        x = x.all_input_nodes[0]
    target: Any = x.target
    if target is not _operators.masked_attention or len(x.users) != 1:
        return None
    values = add_node(x, target, *x.args[:-2], scale, zero_point)
    for view in reversed(views):
        values = add_node(view, cast(Any, view.target), values, *view.args[1:], **view.kwargs)
    return values


def replace_masked(graph: Graph, anywhere: bool = False) -> None:
    """The kernels are for a GPU, but `anywhere` overrules that."""
    nodes = [node for node in graph.nodes if node.target in _ATTENTIONS]
    packed: dict[Any, Any] = {}
    for node in nodes:
        if anywhere or fake(node.all_input_nodes[0]).is_cuda:
            _replace(node, packed)
