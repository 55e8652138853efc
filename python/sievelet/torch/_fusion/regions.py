"""Keeping `roi_align` in int8, where the layers on either side of it have static scales."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _box_operators, _operators
from . import images
from .graphs import RESHAPES, Quantizer, add_node, add_view, erase_unread, fake
from .images import Scales


def _calls(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=_box_operators.roi_align_operator))


def _arguments(node: Node) -> dict[str, Any]:
    names = (each.name for each in _box_operators.roi_align_operator._schema.arguments)
    return dict(zip(names, node.args, strict=True))


def _int8_copy(features: Node, before: Node) -> Node | None:
    copies = (user for user in features.users if user.target is images.quantized and user < before)
    return next(copies, None)


def _add_call(before: Node, given: dict[str, Any]) -> Node:
    return add_node(before, _box_operators.roi_align_operator, *given.values())


def read_int8_maps(graph: Graph) -> None:
    """Where convolutions already read every map as int8, the floats need not be written at all."""
    for node in _calls(graph):
        given = _arguments(node)
        copies: Any = [_int8_copy(each, node) for each in given["features"]]
        if None in copies or len({fake(copy).dtype for copy in copies}) > 1:
            continue
        scales = [Scales.of(copy) for copy in copies]
        arrays = [each for one in scales for each in (one.channel_scales, None)]
        numbers = [float(each) for one in scales for each in (one.scale, one.zero_point)]
        given["features"], given["axes"] = copies, [1]
        given["parameters"] = [*arrays, *given["parameters"][-2:]]
        given["constants"] = [*numbers, *given["constants"][-2:]]
        node.replace_all_uses_with(_add_call(node, given))
        erase_unread(node)


def _quantizer_after(node: Node) -> tuple[Node, torch.dtype, Any, Any] | None:
    """The only reader of a result or of its reshaped view, if it quantizes with one scale."""
    while len(node.users) == 1:
        (reader,) = node.users
        if reader.target is images.quantized:
            return reader, fake(reader).dtype, *Scales.of(reader).parameters
        if reader.target is _operators.quantize and not Quantizer.of(reader).rotation:
            return reader, *Quantizer.of(reader)[1:4]
        if reader.target not in RESHAPES:
            break
        node = reader
    return None


def write_int8_results(graph: Graph) -> None:
    for node in _calls(graph):
        if (found := _quantizer_after(node)) is None:
            continue
        quantizer, dtype, *parameters = found
        given, wanted = _arguments(node), fake(quantizer)
        is_image = quantizer.target is images.quantized
        if any(isinstance(each, Node) for each in parameters) or is_image != given["channels_last"]:
            continue
        if is_image and quantizer.args[0] is not node:
            continue
        given["dtype"] = dtype
        given["constants"] = [*given["constants"][:-2], *map(float, parameters)]
        result = _add_call(quantizer, given)
        if not is_image:
            result = add_view(quantizer, result, wanted.shape)
        quantizer.replace_all_uses_with(result)
        erase_unread(quantizer)
