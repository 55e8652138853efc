"""Folding the elementwise work after a product into its epilogue."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_map_only

from ..._arguments import dtype_name
from ..._epilogue import Epilogue
from . import fixed_sequence
from .graphs import (
    PERMUTE,
    Layer,
    add_traced,
    erase_unread,
    fake,
    name_of,
    traceable,
    unexpanded,
    with_strides_of,
)
from .links import Link, link_after


@dataclass(frozen=True)
class _Operand:
    """A node as an `Epilogue` can hold it. It broadcasts against the product after `views`."""

    node: Node
    views: tuple[Node, ...]
    ndim: int

    @property
    def dtype(self) -> Any:
        return fake(self.node).dtype


@dataclass(frozen=True)
class _Chain:
    """The work from a product to `end`."""

    end: Node
    epilogue: Epilogue
    rank: int
    views: tuple[Node, ...] = ()
    names: tuple[str, ...] = ()


def _source(view: Node) -> Any:
    return fake(view.all_input_nodes[0])


def _undo(end: Node, views: tuple[Node, ...], array: torch.Tensor) -> torch.Tensor:
    """From the shape after `views` to the shape before them, with repeated axes left at one."""
    array = array.expand(traceable(end, fake(views[-1]).shape))
    for view in reversed(views):
        if view.target is PERMUTE:
            order: Any = view.args[1]
            array = array.movedim(list(range(len(order))), order)
        else:
            array = array.reshape(traceable(end, _source(view).shape))
    return unexpanded(array)


def _redo(end: Node, views: tuple[Node, ...], array: torch.Tensor) -> torch.Tensor:
    for view in views:
        if view.target is PERMUTE:
            order: Any = view.args[1]
            array = array.permute(order)
        else:
            array = array.reshape(traceable(end, fake(view).shape))
    return array


def _is_transposed(array: Any) -> bool:
    """A GPU's epilogue would read it an element at a time, and the result would have to be
    transposed to match."""
    value = fake(array) if isinstance(array, Node) else None
    if value is None or value.ndim < 2:
        return False
    is_matrix = not any(statically_known_true(size == 1) for size in value.shape[-2:])
    is_rows = any(statically_known_true(value.stride(-1) == step) for step in (0, 1))
    return is_matrix and not is_rows and statically_known_true(value.stride(-2) == 1)


def _extended(layer: Layer, chain: _Chain, link: Link, on_gpu: bool) -> _Chain | str:
    if link.is_view:
        return replace(chain, end=link.result, views=(*chain.views, link.result))
    before, after = fake(chain.end), fake(link.result)
    if chain.views and not statically_known_true(sym_eq(before.shape, after.shape)):
        return f"{name_of(link.result)} enlarges a view of the result"
    rank = chain.rank if chain.views else after.ndim

    def operand(node: Node) -> _Operand:
        is_viewed = chain.views and fake(node).ndim > 0
        return (
            _Operand(node, chain.views, rank) if is_viewed else _Operand(node, (), fake(node).ndim)
        )

    epilogue = chain.epilogue
    for call in link.calls:
        epilogue, (method, *arguments) = fixed_sequence.merged_clamps(epilogue, call)
        if any(isinstance(a, Node) and fake(a).device != before.device for a in arguments):
            return f"{method} has an operand on another device"
        if on_gpu and not chain.views and any(map(_is_transposed, arguments)):
            return f"{method} has a transposed operand"
        arguments = tree_map_only(Node, operand, arguments)
        if why := epilogue._refusal(rank, method, *arguments):
            return f"{method} cannot join: {why}"
        epilogue = getattr(epilogue, method)(*arguments)
    sequence = fixed_sequence.sequence_for(layer.weight, fake(layer.node).dtype)
    if on_gpu and fixed_sequence.leaves_it(
        chain.epilogue, epilogue, fake(layer.node).shape, sequence
    ):
        return f"{link.calls[0][0]} {fixed_sequence.REFUSAL}"
    names = (*chain.names, *(method for method, *_ in link.calls))
    return _Chain(link.result, epilogue, rank, chain.views, names)


def _is_better_end(chain: _Chain, best: _Chain) -> bool:
    """Every step is worth having, and a cast only if it leaves fewer bytes to write."""
    is_narrower = fake(chain.end).dtype.itemsize < fake(best.end).dtype.itemsize
    return len(chain.names) > len(best.names) or is_narrower


def _longest(layer: Layer, start: _Chain, on_gpu: bool) -> tuple[_Chain, str]:
    """The chain to fold, and what ends it."""
    best = chain = start
    while isinstance(link := link_after(chain.end), Link):
        longer = _extended(layer, chain, link, on_gpu)
        if isinstance(longer, str):
            return best, longer
        chain = longer
        if _is_better_end(chain, best):
            best = chain
    return best, link


def fold(layer: Layer, on_gpu: bool) -> None:
    call, product = layer.call, layer.node
    given = Epilogue._of(tree_map_only(Node, lambda n: _Operand(n, (), fake(n).ndim), call.steps))
    chain, why = _longest(layer, _Chain(product, given, fake(product).ndim), on_gpu)
    if chain.names:
        layer.notes.append(f"fused: {', '.join(chain.names)}")
    layer.notes.append(f"ends: {why}")
    if (end := chain.end) is product:
        return

    def node_of(operand: _Operand) -> Any:
        if not operand.views:
            return operand.node
        return add_traced(end, lambda array: _undo(end, operand.views, array), operand.node)

    steps = tree_map_only(_Operand, node_of, chain.epilogue._steps)
    result = layer.add_product(end, call._replace(steps=steps, dtype=dtype_name(fake(end).dtype)))
    if chain.views or not is_contiguous_or_false(fake(end)):
        result = add_traced(
            end, lambda array: with_strides_of(fake(end), _redo(end, chain.views, array)), result
        )
    end.replace_all_uses_with(result)
    erase_unread(end)
