"""Running `functional.linear(x, layer.weight)` on the packed weight, as eager mode does.

A traced layer's `weight` is its product with the identity matrix, which every call would compute.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..._arguments import dtype_name
from .. import _operators
from .graphs import (
    CAST,
    PERMUTE,
    Layer,
    add_node,
    add_traced,
    aten,
    erase_unread,
    fake,
    is_range,
    label_of,
)


def _is_identity(x: Any) -> bool:
    """As Inductor decomposes a square `torch.eye`."""
    if not isinstance(x, Node) or x.target is not CAST or len(set(fake(x).shape)) != 1:
        return False
    equal: Any = x.args[0]
    if equal.target is not aten.eq.Tensor or equal.args[0].target is not aten.unsqueeze.default:
        return False
    (rows, axis), columns = equal.args[0].args, equal.args[1]
    return axis in (-1, 1) and is_range(rows) and is_range(columns)


def _weight_behind(matrix: Any) -> tuple[Layer, Node | None] | None:
    """The layer whose `[K, N]` matrix this is, and the `[K, 1]` multipliers of its input."""
    is_transposed, multiplier = False, None
    while matrix.target in (PERMUTE, CAST, aten.clone.default, aten.view.default):
        source = matrix.args[0]
        if matrix.target is PERMUTE:
            is_transposed ^= list(matrix.args[1]) == [1, 0]
        elif str(fake(source).shape) != str(fake(matrix).shape):
            return None
        if not fake(matrix).is_floating_point():
            return None
        matrix = source
    if matrix.target is aten.mul.Tensor and len(matrix.all_input_nodes) == 2:
        matrix, multiplier = matrix.args
        if str(list(fake(multiplier).shape)) != str([*fake(matrix).shape[:1], 1]):
            return None
    if is_transposed or matrix.target is not _operators.product:
        return None
    layer = Layer(matrix, label_of(matrix))
    feature_major, x, bias, steps, transpose_out, _ = layer.call
    is_bare = not (feature_major or bias or steps or transpose_out)
    return (layer, multiplier) if is_bare and _is_identity(x) else None


def _run_packed(node: Node) -> None:
    arguments: Any = node.args
    *biases, x, matrix = arguments
    is_by_feature = all(str(fake(bias).shape) == str(fake(node).shape[1:]) for bias in biases)
    if node.kwargs or not is_by_feature or not (found := _weight_behind(matrix)):
        return
    layer, multiplier = found
    if multiplier:
        x = add_traced(node, lambda rows, column: rows * column[:, 0], x, multiplier)
    if "int8" not in layer.weight.dtype and dtype_name(fake(x).dtype) != layer.weight.dtype:
        x = add_node(node, CAST, x, getattr(torch, layer.weight.dtype))
    bias, dtype = next(iter(biases), None), dtype_name(fake(node).dtype)
    call = layer.call._replace(x=x, bias=bias, dtype=dtype)
    node.replace_all_uses_with(layer.add_product(node, call))
    erase_unread(node)


def run_packed(graph: Graph) -> None:
    for target in (aten.mm.default, aten.addmm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            _run_packed(node)
