"""Storing a norm's input by rows, as the row kernels and the products' epilogues want it.

A model that starts with a convolution often transposes its result, as Whisper and SigLIP do. A sum
takes its first operand's strides, so every residual after that would be stored transposed too.
"""

from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from .. import _operators
from .graphs import (
    Layer,
    add_node,
    add_traced,
    aten,
    fake,
    has_strides_of,
    is_elementwise,
    pin_strides,
    with_strides_of,
)

#: The strides of their results do not depend on those of their inputs.
_REDUCTIONS = (aten.var_mean.correction, aten.var.correction, aten.mean.dim)
_OURS = (_operators.product, _operators.quantize)
_MARK = "sievelet_by_rows"


def is_copy_by_rows(node: Node) -> bool:
    return _MARK in node.meta


def pin_products(layers: list[Layer]) -> None:
    """Inductor would restore the strides that a product's operands had when it was traced, or
    choose its own for a copy by rows."""
    for layer in layers:
        if "eager_input_vals" in layer.node.meta or any(map(is_copy_by_rows, layer.arrays)):
            pin_strides(layer.node)


def _follows_its_input(node: Node) -> bool:
    is_copy = node.target is aten.alias.default
    return (is_copy or is_elementwise(node)) and isinstance(fake(node), torch.Tensor)


def _propagate(start: Node, before: torch.Tensor) -> None:
    """`start` has other strides than `before`. Elementwise work takes them on, and a reader that
    may count on the old ones gets those."""
    old = {start: before}
    for node in [node for node in start.graph.nodes if node > start]:
        changed = [each for each in node.all_input_nodes if each in old]
        if not changed or node.target in (*_REDUCTIONS, aten.sym_size.int):
            continue
        if node.target in _OURS:
            pin_strides(node)
        elif _follows_its_input(node):
            previous = fake(node)
            target: Any = node.target
            args, kwargs = map_arg((node.args, node.kwargs), fake)
            with previous.fake_mode:
                node.meta["val"] = target(*args, **kwargs)
            if not has_strides_of(previous, fake(node)):
                old[node] = previous
        else:
            for each in changed:
                copy = add_traced(node, lambda x, like=old[each]: with_strides_of(like, x), each)
                node.replace_input_with(each, copy)


def store_by_rows(x: Node) -> None:
    """Has the arithmetic on `x` read a contiguous copy, if its rows are strided or it is a
    residual. Inductor makes the copy in the kernel that computes `x`, where there is one."""
    value = fake(x)
    if is_contiguous_or_false(value):
        return
    is_residual = any(user.target is aten.add.Tensor for user in x.users)
    readers = [user for user in x.users if _follows_its_input(user) or user.target in _REDUCTIONS]
    if is_residual or not statically_known_true(value.stride(-1) == 1):
        copy = add_node(min(readers), aten.clone.default, x, memory_format=torch.contiguous_format)
        copy.meta[_MARK] = True
        x.replace_all_uses_with(copy, lambda user: user in readers)
        _propagate(copy, value)
