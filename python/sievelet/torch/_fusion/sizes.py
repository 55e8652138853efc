"""Symbolic sizes, computed from the graph's symbols and so from no tensor that a pass may erase."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .graphs import add_traced, aten, fake, symbols_before, traceable


def add_from_sizes(before: Node, function: Callable[..., Any], sizes: Sequence[Any]) -> Any:
    """Adds the nodes of `function(*sizes)`."""
    # The tracer finds its fake mode from a tensor.
    tensor = before.all_input_nodes[0]
    return add_traced(before, lambda _: function(*traceable(before, sizes)), tensor)


def detach_from_images(graph: Graph) -> None:
    """Asking for an image's height would otherwise count as reading its floats."""
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        size, image = fake(node), node.all_input_nodes[0]
        if image.op == "placeholder" or fake(image).ndim != 4 or not isinstance(size, torch.SymInt):
            continue
        if (symbols := size.node.expr.free_symbols) and symbols <= symbols_before(node).keys():
            node.replace_all_uses_with(add_from_sizes(node, lambda value: value, [size]))
            graph.erase_node(node)
