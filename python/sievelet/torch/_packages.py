"""Has AOTInductor apply the backend's fusions. It takes no backend, and so no name of one."""

import functools
import math
import sys
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from ._imports import once_imported
from ._operators import TYPE_CODES


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "sievelet"


def _storable(value: Any) -> Any:
    """A package holds numbers in JSON, which has no infinity. The largest double is one again as a
    float32."""
    if isinstance(value, float) and math.isinf(value):
        return math.copysign(sys.float_info.max, value)
    return TYPE_CODES[value] if isinstance(value, torch.dtype) else value


def prepare_calls(graph: Graph) -> None:
    """Gives our operators the arguments that come out of a package as they went in."""
    for node in filter(_is_ours, graph.nodes):
        target: Any = node.target
        node.target = getattr(target.overloadpacket, "coded", target)
        node.args = map_aggregate(node.args, _storable)


def _has_our_operators(module: GraphModule) -> bool:
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
    return any(_is_ours(node) for graph in graphs for node in graph.nodes)


def _adapt(compiler: Any) -> None:
    plain = compiler.compile_fx_aot

    @functools.wraps(plain)
    def compile_fx_aot(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if _has_our_operators(module):
            from ._backend import short_operator_messages, with_fusion
            from ._direct_calls import direct_calls

            settings = kwargs.get("config_patches") or {}
            kwargs["config_patches"] = with_fusion(settings, for_package=True)
            with short_operator_messages(), direct_calls():
                return plain(module, *args, **kwargs)
        return plain(module, *args, **kwargs)

    compiler.compile_fx_aot = compile_fx_aot


def register_with_inductor() -> None:
    once_imported("torch._inductor.compile_fx", _adapt)
