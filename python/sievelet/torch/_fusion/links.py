"""What follows a value in a graph, in the terms of an `Epilogue`."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._arguments import dtype_name
from .. import _operators
from .activations import Call, activation_after
from .graphs import CAST, PERMUTE, RESHAPES, Quantizer, aten, fake, name_of

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_BINARY: dict[Any, str] = {
    aten.add.Tensor: "add",
    aten.sub.Tensor: "sub",
    aten.mul.Tensor: "mul",
    aten.div.Tensor: "div",
    aten.minimum.default: "minimum",
    aten.maximum.default: "maximum",
    aten.clamp_min.Tensor: "maximum",
    aten.clamp_max.Tensor: "minimum",
}
_UNARY: dict[Any, Call] = {
    aten.relu.default: ("relu",),
    aten.sigmoid.default: ("sigmoid",),
    aten.tanh.default: ("tanh",),
    aten.neg.default: ("mul", -1),
    aten.reciprocal.default: ("div", 1, True),
}
_COPIES = (CAST, aten.clone.default, aten.alias.default)


class Link(NamedTuple):
    """From a value to `result`. Casts, copies and views have no calls."""

    result: Node
    calls: list[Call]

    @property
    def is_view(self) -> bool:
        return self.result.target in (PERMUTE, *RESHAPES)


def before_widening(operand: Any) -> Any:
    """An epilogue widens its operands itself."""
    is_widened = isinstance(operand, Node) and operand.target is CAST
    if is_widened and fake(operand).dtype is torch.float32:
        source = operand.all_input_nodes[0]
        return source if fake(source).dtype in FLOATS else operand
    return operand


def _binary(value: Node, reader: Node) -> Link | str:
    left, right = reader.args
    if left is right:
        return f"{name_of(reader)} reads the result twice"
    if reader.kwargs.get("alpha", 1) != 1:
        return f"{name_of(reader)} has an alpha"
    operand = right if left is value else left
    if isinstance(operand, Node) and not isinstance(fake(operand), torch.Tensor):
        return f"{name_of(reader)} takes a number that changes from call to call"
    return Link(reader, [(_BINARY[reader.target], before_widening(operand), right is value)])


def _quantize(value: Node, reader: Node) -> Link | str:
    x, dtype, scale, zero_point, axes, rotation = Quantizer.of(reader)
    if rotation:
        return "the result is rotated"
    if x is not value or value in (scale, zero_point):
        return "the result is a scale"
    rank = fake(value).ndim
    ranks = {fake(part).ndim for part in (scale, zero_point) if isinstance(part, Node)}
    is_last_axes = axes == tuple(range(rank - len(axes), rank)) and ranks <= {len(axes)}
    if ranks and not is_last_axes and (axes or max(ranks) > rank):
        return "quantize has scales along axes other than the last"
    return Link(reader, [("quantize", scale, zero_point, dtype_name(dtype))])


def _link(value: Node, reader: Node) -> Link | str:
    target = reader.target
    if target in _BINARY:
        return _binary(value, reader)
    if target in _UNARY:
        return Link(reader, [_UNARY[target]])
    if target in (aten.clamp_min.default, aten.clamp_max.default):
        if isinstance(limit := reader.args[1], Node):
            return "clamp takes a number that changes from call to call"
        limits = (limit, None) if target is aten.clamp_min.default else (None, limit)
        return Link(reader, [("clamp", *limits)])
    if target is _operators.quantize:
        return _quantize(value, reader)
    if target in (PERMUTE, *RESHAPES, *_COPIES):
        return Link(reader, [])
    if target is _operators.product:
        return "another product reads the result"
    return f"{name_of(reader)} is not a step of an epilogue"


def link_after(value: Node) -> Link | str:
    """The only thing that reads `value`, or why no step does."""
    if fake(value).dtype not in FLOATS:
        return f"the result is {dtype_name(fake(value).dtype)}"
    if any(reader.op == "output" for reader in value.users):
        return "the result is an output"
    if found := activation_after(value):
        link: Link | str = Link(*found)
    elif len(value.users) != 1:
        return f"the result has {len(value.users)} readers: {', '.join(map(name_of, value.users))}"
    else:
        link = _link(value, next(iter(value.users)))
    if isinstance(link, str) or link.result.target is _operators.quantize:
        return link
    dtype = fake(link.result).dtype
    return link if dtype in FLOATS else f"{name_of(link.result)} gives {dtype_name(dtype)}"
