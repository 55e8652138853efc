"""Quantizing activations once for all their readers, and inside the kernel that computes them."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..._arguments import dtype_name
from .. import _calls, _operators
from . import arithmetic
from .graphs import PERMUTE, RESHAPES, Layer, add_node, add_traced, fake, is_elementwise

_QUANTIZING = (_operators.quantize, _operators.quantize_dynamic, operator.getitem)


def _formula(value: Any, depth: int = 5) -> str:
    """Equal for values that are computed from the same nodes in the same way."""

    def of_node(node: Node) -> str:
        is_pure = is_elementwise(node) or node.target in (*_QUANTIZING, PERMUTE, *RESHAPES)
        if depth == 0 or not is_pure:
            return node.name
        return f"{node.target}{_formula((node.args, node.kwargs), depth - 1)}"

    return repr(map_arg(value, of_node))


def share_inputs(layers: list[Layer]) -> None:
    """Makes the layers that each prepare the same `x` read one copy of it."""
    first: dict[str, Any] = {}
    for layer in layers:
        x = layer.call.x
        if (shared := first.setdefault(_formula(x), x)) != x:
            layer.change(x=shared)


def _is_generated(x: Node) -> bool:
    """Whether Inductor writes the kernel that computes `x`, and so can add to it."""
    while x.target in (PERMUTE, *RESHAPES):
        x = x.all_input_nodes[0]
    return is_elementwise(x)


def _place_dynamic(x: Node, readers: list[Layer], generates: bool) -> str | None:
    if len(readers) == 1 and not (generates and _is_generated(x)):
        return None
    first = min(layer.node for layer in readers)
    axes = tuple(range(fake(x).ndim - 1))
    if generates:
        values, scale = add_traced(first, arithmetic.per_token, x)
    else:
        both = add_node(first, _operators.quantize_dynamic, x, list(axes), "int8", True)
        values, scale = (add_node(first, operator.getitem, both, index) for index in (0, 1))
    for layer in readers:
        layer.change(x=(values, scale, 0, axes), dtype=dtype_name(fake(layer.node).dtype))
    return "in the kernel that computes it" if generates and _is_generated(x) else "in one pass"


def _place_static(values: Node, readers: list[Layer], generates: bool) -> str:
    if values.target is not _operators.quantize:
        return "by the product before" if _is_product(values) else "already"
    arrays: Any = values.args[0]
    x, scale, zero_point, _, dtype = _calls.decode(arrays, str(values.args[1]))
    if not (generates and len(arrays) == 1 and arithmetic.is_safe(scale)):
        return "in one pass"
    # A kernel that computes `x` by rows would be slow to store it by columns.
    transposing = {layer.node for layer in readers if layer.transposes_x}
    transposes = not _is_generated(x) and transposing == set(values.users)

    def quantize(floats: torch.Tensor) -> torch.Tensor:
        q = arithmetic.on_grid(floats, scale, int(zero_point), getattr(torch, dtype))
        return q.movedim(-1, 0).contiguous().movedim(0, -1) if transposes else q

    values.replace_all_uses_with(add_traced(values, quantize, x))
    if transposes:
        return "in the pass that transposes it"
    return "in the kernel that computes it" if _is_generated(x) else "in one pass"


def _is_product(node: Node) -> bool:
    while node.target in (PERMUTE, *RESHAPES):
        node = node.all_input_nodes[0]
    return node.target is _operators.product


def _quantizes_tokens(layer: Layer) -> bool:
    """Whether the layer would quantize `x` along its last axis."""
    return (
        "int8" in layer.weight.dtype and layer.weight.shape[1] > 0 and not layer.call.feature_major
    )


def place(layers: list[Layer], generates: bool) -> None:
    """With `generates`, quantizing becomes arithmetic for Inductor where that saves a pass."""
    readers: dict[Node, list[Layer]] = defaultdict(list)
    for layer in layers:
        x = layer.call.x
        if isinstance(x, tuple) or _quantizes_tokens(layer):
            readers[_operators.values_of(x)].append(layer)
    for group in readers.values():
        x = group[0].call.x  # not the key, which may have been replaced since
        if isinstance(x, tuple):
            where: str | None = _place_static(x[0], group, generates)
        else:
            where = _place_dynamic(x, group, generates)
        shared = f", once for {len(group)} layers" if len(group) > 1 else ""
        for layer in group if where else []:
            layer.notes.insert(0, f"x is quantized {where}{shared}")
