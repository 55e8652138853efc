"""Concatenations of int8 images as views: each part is written where it belongs.

This makes the graph mutate its buffers, so it is the last pass.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .. import _conv_operators
from .._conv_operators import empty_image
from .graphs import Layer, add_node, aten, erase_unread, fake
from .sizes import add_from_sizes

#: The kernels address a slice of the channels directly if it starts at a multiple of this.
_ALIGNMENT = 16
_WRITING_INTO = {
    _conv_operators.conv2d: _conv_operators.conv2d_into,
    _conv_operators.max_pool: _conv_operators.max_pool_into,
}


def concatenated(*parts: Tensor) -> Tensor:
    """The target of a node that `write_in_place` replaces."""
    batch, _, height, width = parts[0].shape
    channels = sum(part.shape[1] for part in parts)
    return empty_image(parts[0], (batch, channels, height, width), parts[0].dtype)


def _channels(node: Node) -> int:
    return int(fake(node).shape[1])


def _rejoined(parts: list[Node]) -> Iterator[Node]:
    """The same channels, with the whole in place of all its slices in their order."""
    while parts:
        whole, count, covered = (*parts[0].all_input_nodes, parts[0])[0], 0, 0
        for part in parts:
            is_slice = part.target is aten.slice.Tensor and part.args[0] is whole
            if not is_slice or part.args[2] != covered or part.args[4:] not in ((), (1,)):
                break
            count, covered = count + 1, covered + _channels(part)
        is_whole = count and covered == _channels(whole)
        yield whole if is_whole else parts[0]
        parts = parts[count if is_whole else 1 :]


def _refresh_slices(node: Node) -> None:
    for user in node.users:
        if user.target is aten.slice.Tensor:
            with fake(node).fake_mode:
                user.meta["val"] = aten.slice.Tensor(*map_arg(user.args, fake))
            _refresh_slices(user)


def _add_buffer(before: Node, like: Tensor) -> Any:

    def allocate(*shape: Any) -> Tensor:
        _, channels, height, width = shape
        strides = (height * width * channels, 1, width * channels, channels)
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)

    return add_from_sizes(before, allocate, like.shape)


def _write(node: Node, layers: Mapping[Node, Layer]) -> None:
    arguments: Any = node.args
    placed: dict[Node, int] = {}
    copied, first = [], 0
    for part in _rejoined(list(arguments)):
        is_aligned = first % _ALIGNMENT == _channels(node) % _ALIGNMENT == 0
        if part.target in _WRITING_INTO and part not in placed and is_aligned:
            placed[part] = first
        else:
            copied.append((part, first))
        first += _channels(part)

    wide = _add_buffer(min([node, *placed]), fake(node))

    def channels_of(before: Node, first: int, count: int) -> Node:
        return add_node(before, aten.slice.Tensor, wide, 1, first, first + count)

    for part, first in copied:
        add_node(node, aten.copy_.default, channels_of(node, first, _channels(part)), part)
    for part, first in placed.items():
        add_node(part, _WRITING_INTO[part.target], wide, first, *part.args)
        part.replace_all_uses_with(view := channels_of(part, first, _channels(part)))
        _refresh_slices(view)
        if part in layers:
            layers[part].notes.append("the result is written into its concatenation")
        erase_unread(part)
    node.replace_all_uses_with(wide)
    erase_unread(node)


def write_in_place(graph: Graph, layers: Mapping[Node, Layer]) -> None:
    for node in graph.find_nodes(op="call_function", target=concatenated):
        _write(node, layers)
