"""Keeping images int8 between convolutions that have static scales.

Quantizing commutes with whatever only selects and moves values: max pooling, nearest upsampling,
padding, splitting and concatenating. So it moves up through those, to where a convolution's
epilogue can do it. A residual is then read from the int8 copy, and the floats are never written.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import inductor_prims
from torch.fx import Graph, Node

from .. import _conv_operators, _operators
from .._calls import DTYPES
from .._conv_operators import empty_image
from . import arithmetic
from .concatenations import concatenated
from .graphs import (
    CAST,
    add_node,
    add_traced,
    aten,
    erase_unread,
    fake,
    is_elementwise,
    is_same_shape,
    with_strides_of,
)

COPIES = (aten.clone.default, aten.alias.default)
_POOLS = (inductor_prims._low_memory_max_pool_with_offsets, aten.max_pool2d_with_indices.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_GATHERS = (aten._unsafe_index.Tensor, aten.index.Tensor)


class Scales(NamedTuple):
    """How an image is quantized, as in `Quantizing`."""

    scale: float
    zero_point: int = 0
    dtype: str = "int8"
    channel_scales: Node | None = None

    @classmethod
    def of(cls, node: Node) -> "Scales":
        """Those of a node of `quantized` or `dequantized`."""
        arguments: Any = node.args[1:]
        return cls(*arguments)

    @property
    def parameters(self) -> tuple[Any, int]:
        return self.channel_scales or self.scale, self.zero_point


def quantized(x: Tensor, *scales: Any) -> Tensor:
    """The target of a node that an epilogue takes over, or else `lower` spells out."""
    return empty_image(x, x.shape, DTYPES[Scales(*scales).dtype])


def dequantized(values: Tensor, *scales: Any) -> Tensor:
    """Likewise. Its node has the type and strides of the floats that it stands for."""
    return values.float()


def _is_image(node: Any) -> bool:
    value = fake(node) if isinstance(node, Node) else None
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point()


def _axis(node: Node, position: int) -> Any:
    axis: Any = node.args[position] if len(node.args) > position else 0
    return axis % 4


def _moved(node: Node, scales: Scales) -> list[Node]:
    """The images whose values `node` selects, if it can do so on int8 with these scales."""
    first: Any = node.args[0] if node.args else None
    keeps_channels, sources = True, [first]
    if node.target is operator.getitem and first.target in _POOLS:
        fits, sources = node.args[1] == 0, [first.args[0]]
    elif node.target is operator.getitem and first.target in _SPLITS:
        fits, sources, keeps_channels = _axis(first, 2) == 1, [first.args[0]], False
    elif node.target is aten.slice.Tensor:
        fits, keeps_channels = _axis(node, 1) == 1, False
    elif node.target is aten.cat.default:
        fits, sources, keeps_channels = _axis(node, 1) == 1, list(first), False
    elif node.target in _GATHERS:
        indices: Any = node.args[1]
        fits = len(indices) == 4 and indices[:2] == [None, None] and None not in indices[2:]
    elif node.target is aten.constant_pad_nd.default:
        padding: Any = node.args[1]
        fits = len(padding) <= 4 and not any(node.args[2:])
    else:
        fits = node.target in (*COPIES, CAST)
    if not keeps_channels:
        fits = fits and scales.channel_scales is None
        images = [each for each in (node, *sources) if _is_image(each)]
        fits = fits and all(isinstance(fake(each).shape[1], int) for each in images)
    return sources if fits and all(map(_is_image, sources)) else []


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from user.users if user.target in (*_POOLS, *_SPLITS) else [user]


def _is_residual(node: Node, reader: Node) -> bool:
    if reader.target is not aten.add.Tensor or reader.kwargs or len(reader.all_input_nodes) != 2:
        return False
    return all(_is_image(each) and is_same_shape(each, node) for each in reader.all_input_nodes)


def _needing_no_floats(graph: Graph, inputs: Mapping[Node, tuple[Node, Scales]]) -> dict[Node, Any]:
    """The images whose readers can all do with one int8 copy, and that copy's scales."""
    found: dict[Node, Scales] = {}
    for node in filter(_is_image, reversed(graph.nodes)):
        wanted: set[Scales | None] = set()
        for reader in _readers(node):
            if reader in inputs and inputs[reader][0] is node:
                wanted.add(inputs[reader][1])
            elif reader in found and node in _moved(reader, found[reader]):
                wanted.add(found[reader])
            elif not _is_residual(node, reader):
                wanted.add(None)
        if len(wanted) == 1 and (scales := wanted.pop()) is not None:
            found[node] = scales
    return found


def channels_last(before: Node, node: Node) -> Node:
    if fake(node).stride(1) == 1:
        return node
    return add_node(before, aten.clone.default, node, memory_format=torch.channels_last)


def _pooled(node: Node, x: Node) -> Node:
    pool: Any = node.args[0]
    options: Any = [*pool.args[1:], *[None, 0, 1, False][len(pool.args) - 2 :]]
    kernel, stride, padding, dilation, ceil_mode = options
    given = (kernel, stride or kernel, padding, dilation)
    pairs = [[each] * 2 if isinstance(each, int) else [each[0], each[-1]] for each in given]
    return add_node(node, _conv_operators.max_pool, x, *pairs, ceil_mode)


def _on_int8(node: Node, sources: list[Node], scales: Scales) -> Node:
    """Adds what does to int8 `sources` what `node` does to their floats."""
    first: Any = node.args[0]
    if node.target is aten.cat.default:
        return add_node(node, concatenated, *sources)
    if node.target in (*COPIES, CAST):
        return sources[0]
    if node.target is aten.slice.Tensor:
        return add_node(node, aten.slice.Tensor, sources[0], *node.args[1:])
    if node.target is aten.constant_pad_nd.default:
        padded = add_node(
            node, aten.constant_pad_nd.default, *sources, node.args[1], scales.zero_point
        )
        return channels_last(node, padded)
    if node.target in _GATHERS:
        gather: Any = node.target
        return channels_last(node, add_node(node, gather, sources[0], *node.args[1:]))
    if first.target in _POOLS:
        return _pooled(node, sources[0])
    start = sum(part.shape[1] for part in fake(first)[: node.args[1]])
    return add_node(node, aten.slice.Tensor, sources[0], 1, start, start + fake(node).shape[1])


def int8_inputs(graph: Graph, inputs: Mapping[Node, tuple[Node, Scales]]) -> dict[Node, Node]:
    """`inputs` has each convolution's float x with its scales. Returns each one's int8 x."""
    found = _needing_no_floats(graph, inputs)
    copies: dict[tuple[Node, Scales], Node] = {}

    def copy_of(node: Node, scales: Scales) -> Node:
        if (node, scales) not in copies:
            if found.get(node) == scales and (sources := _moved(node, scales)):
                made = _on_int8(node, [copy_of(each, scales) for each in sources], scales)
            else:
                made = add_node(min(node.users), quantized, node, *scales)
            copies[node, scales] = made
        return copies[node, scales]

    taken = {convolution: copy_of(*given) for convolution, given in inputs.items()}
    for (node, scales), values in copies.items():
        for reader in list(node.users) if found.get(node) == scales else []:
            if _is_residual(node, reader):
                _read_as_int8(reader, node, values, scales)
    return taken


def _read_as_int8(reader: Node, node: Node, values: Node, scales: Scales) -> None:
    floats = add_node(reader, dequantized, values, *scales)
    floats.meta["val"] = fake(node)
    reader.replace_input_with(node, floats)


def round_residual(node: Node, scales: Scales) -> None:
    """Has a result written as int8, if it is only added to another."""
    while len(node.users) == 1 and (reader := next(iter(node.users))).target in COPIES:
        node = reader
    if len(node.users) == 1 and _is_residual(node, reader):
        _read_as_int8(reader, node, add_node(reader, quantized, node, *scales), scales)


def _quantizing(node: Node, generates: bool) -> Callable[..., Tensor]:
    x, dtype = node.all_input_nodes[0], fake(node).dtype
    scale, zero_point, *_ = Scales.of(node)
    joins_a_kernel = generates and is_elementwise(x) and arithmetic.is_safe(scale)

    def quantize(x: Tensor, channel_scales: Tensor | None = None) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        if channel_scales is None and joins_a_kernel:
            return arithmetic.on_grid(pixels, scale, zero_point, dtype).permute(0, 3, 1, 2)
        scales, axes = (None, []) if channel_scales is None else (channel_scales.flatten(), [3])
        parameters = scales, scale, None, float(zero_point), axes
        values: Tensor = _operators.quantize(pixels, dtype, *parameters, 0)
        return values.permute(0, 3, 1, 2)

    return quantize


def _dequantizing(node: Node) -> Callable[..., Tensor]:
    scales = Scales.of(node)

    def dequantize(values: Tensor, scale: Any = scales.scale) -> Tensor:
        floats = (values.float() - scales.zero_point) * scale
        return with_strides_of(fake(node), floats.to(fake(node).dtype))

    return dequantize


def lower(graph: Graph, generates: bool) -> None:
    """Spells out the quantizing and dequantizing that no epilogue took over. With `generates`,
    quantizing becomes arithmetic for Inductor where that saves a pass."""
    for node in list(graph.nodes):
        if node.target in (quantized, dequantized):
            is_quantizer = node.target is quantized
            function = _quantizing(node, generates) if is_quantizer else _dequantizing(node)
            node.replace_all_uses_with(add_traced(node, function, *node.all_input_nodes))
            erase_unread(node)
