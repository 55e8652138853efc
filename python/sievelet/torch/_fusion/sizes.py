"""Symbolic sizes, computed from the graph's symbols and so from no tensor that a pass may erase."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .graphs import add_traced, aten, fake


def _symbols(before: Node) -> dict[Any, Node]:
    earlier = (node for node in before.graph.nodes if node < before)
    sizes = (node for node in earlier if isinstance(fake(node), torch.SymInt))
    return {fake(node).node.expr: node for node in sizes if fake(node).node.expr.is_Symbol}


def add_from_sizes(before: Node, function: Callable[..., Any], sizes: Sequence[Any]) -> Any:
    """Adds the nodes of `function(*sizes)`."""
    symbols = _symbols(before)

    def call(_: torch.Tensor, *values: Any) -> Any:
        known = dict(zip(symbols, values, strict=True))
        return function(
            *(
                n
                if isinstance(n, int)
                else sympy_interp(PythonReferenceAnalysis, known, n.node.expr)
                for n in sizes
            )
        )

    # The tracer finds its fake mode from a tensor.
    return add_traced(before, call, before.all_input_nodes[0], *symbols.values())


def detach_from_images(graph: Graph) -> None:
    """Asking for an image's height would otherwise count as reading its floats."""
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        size, image = fake(node), node.all_input_nodes[0]
        if image.op == "placeholder" or fake(image).ndim != 4 or not isinstance(size, torch.SymInt):
            continue
        if size.node.expr.free_symbols and size.node.expr.free_symbols <= _symbols(node).keys():
            node.replace_all_uses_with(add_from_sizes(node, lambda value: value, [size]))
            graph.erase_node(node)
