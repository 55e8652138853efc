"""Making a constant again of each norm's epsilon, in the graph that Dynamo hands to a backend.

With `dynamic=True`, Dynamo makes an input of every float attribute. The row kernels take epsilon as
a number, so a norm that a model spells out, as Llama does, would be left to Inductor.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_scalar,
    statically_known_true,
)

from ._fusion.graphs import name_of


def _is_one_per_row(node: Node) -> bool:
    value: Any = node.meta.get("example_value")
    has_rows = isinstance(value, torch.Tensor) and value.ndim > 1
    return has_rows and statically_known_true(value.shape[-1] == 1)


def _is_epsilon(number: Node) -> bool:
    """Whether it is added to a statistic of each row, under a root."""
    adds = (user for user in number.users if name_of(user) in ("add", "add_", "iadd"))
    sums = filter(_is_one_per_row, adds)
    return any(name_of(user) in ("rsqrt", "sqrt", "pow") for each in sums for user in each.users)


def specialize_epsilons(module: GraphModule) -> None:
    """The guard on each value compiles the model again, should that value change."""
    for node in module.graph.find_nodes(op="call_method", target="item"):
        value = node.meta.get("example_value")
        is_known = isinstance(value, torch.SymFloat) and not free_unbacked_symbols(value)
        if is_known and _is_epsilon(node):
            node.replace_all_uses_with(guard_scalar(value))
            module.graph.erase_node(node)
    module.recompile()
