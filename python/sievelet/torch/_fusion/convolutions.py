"""The passes over convolutions: int8 inputs, epilogues, and channels-last from one to the next."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_map_only

from ..._arguments import dtype_name
from ..._epilogue import Epilogue
from ..._native import Step
from ..._quantize import Quantized
from .. import _calls, _conv_operators
from .._calls import Product
from .._conv_operators import Quantizing
from . import concatenations, fixed_sequence, images, regions, sizes
from .graphs import (
    Layer,
    add_node,
    add_traced,
    erase_unread,
    fake,
    has_strides_of,
    is_elementwise,
    is_same_shape,
    label_of,
    name_of,
    pin_strides,
    with_strides_of,
)
from .images import Scales
from .links import Link, link_after

_OPERATORS = (
    _conv_operators.conv2d,
    _conv_operators.conv2d_into,
    _conv_operators.max_pool,
    _conv_operators.max_pool_into,
)


class Convolution(Layer):
    """A node of `sievelet::conv2d`."""

    @property
    def quantizing(self) -> Quantizing:
        arguments: Any = self.node.args[3:8]
        return Quantizing(*arguments)

    @property
    def call(self) -> Product:
        arguments: Any = self.node.args[8:]
        return _calls.product_of(*arguments)

    def add_product(self, before: Node, call: Product, layout: str | None = None) -> Node:
        quantizing = Quantizing() if isinstance(call.x, tuple) else self.quantizing
        arguments = (*self.node.args[:3], *quantizing, *_conv_operators.arguments_of(call))
        self.node = add_node(before, _conv_operators.conv2d, *arguments)
        return self.node


@dataclass(frozen=True)
class _Operand:
    """A node as an `Epilogue` can hold it."""

    node: Node

    @property
    def dtype(self) -> Any:
        return fake(self.node).dtype

    @property
    def ndim(self) -> Any:
        return fake(self.node).ndim


def _operand(node: Node) -> Any:
    if node.target is not images.dequantized:
        return _Operand(node)
    parts = (node.args[0], *Scales.of(node).parameters, ())
    return Quantized._trusting(tree_map_only(Node, _Operand, parts), None)


def _link_after(value: Node) -> Link | str:
    readers = list(value.users)
    if len(readers) == 1 and readers[0].target is images.quantized:
        scales = Scales.of(readers[0])
        return Link(readers[0], [("quantize", *scales.parameters, scales.dtype)])
    if readers and all(reader.target in _OPERATORS for reader in readers):
        return "a convolution or a pool reads the result"
    link = link_after(value)
    if isinstance(link, Link) and (link.is_view or not is_same_shape(link.result, value)):
        return f"{name_of(link.result)} changes the shape"
    return link


def _divided_first(epilogue: Epilogue, scales: Any) -> tuple[Epilogue, Any]:
    """The epilogue before quantizing by each channel's scale, and the scale to use then. Those
    commute with a ReLU, and a GPU folds a first division into the weight's scales."""
    if epilogue._steps not in ((), Epilogue().relu()._steps):
        return epilogue, scales
    divided = Epilogue().div(scales)
    return divided.relu() if epilogue._steps else divided, 1.0


def _extended(before: Epilogue, link: Link, on_gpu: bool) -> Epilogue | str:
    epilogue = before
    for call in link.calls:
        epilogue, (method, *arguments) = fixed_sequence.merged_clamps(epilogue, call)
        device = fake(link.result).device
        if any(isinstance(each, Node) and fake(each).device != device for each in arguments):
            return f"{method} has an operand on another device"
        arguments = tree_map_only(Node, _operand, arguments)
        if why := epilogue._refusal(4, method, *arguments):
            return f"{method} cannot join: {why}"
        if on_gpu and method == "quantize" and isinstance(arguments[0], _Operand):
            epilogue, arguments[0] = _divided_first(epilogue, arguments[0])
        epilogue = getattr(epilogue, method)(*arguments)
    if on_gpu and fixed_sequence.leaves_it(
        before, epilogue, fake(link.result).shape, fixed_sequence.CONVOLUTION
    ):
        return f"{link.calls[0][0]} {fixed_sequence.REFUSAL}"
    return epilogue


def _fold(layer: Convolution, on_gpu: bool) -> None:
    """Folds the elementwise work after the layer into its epilogue."""
    call, end, reached = layer.call, layer.node, layer.node
    epilogue = Epilogue._of(tree_map_only(Node, _Operand, call.steps))
    while isinstance(why := _link_after(reached), Link):
        longer = _extended(epilogue, why, on_gpu)
        if isinstance(longer, str):
            why = longer
            break
        epilogue, reached = longer, why.result
        # A last cast to float32, as before an activation that cannot join, would double the result.
        if why.calls or fake(reached).dtype.itemsize <= fake(end).dtype.itemsize:
            end = reached
    if added := epilogue._steps[len(call.steps) :]:
        names = [step[1 if step[0] is Step.activate else 0].name for step in added]
        layer.notes.append(f"fused: {', '.join(names)}")
        if any(step[0] is Step.add and isinstance(step[1], tuple) for step in added):
            layer.notes.append("the residual is int8")
    layer.notes.append(f"ends: {why}")
    if end is layer.node:
        return
    steps = tree_map_only(_Operand, lambda operand: operand.node, epilogue._steps)
    result = layer.add_product(end, call._replace(steps=steps, dtype=dtype_name(fake(end).dtype)))
    if not has_strides_of(fake(end), fake(result)):
        result = add_traced(end, lambda array: with_strides_of(fake(end), array), result)
    end.replace_all_uses_with(result)
    erase_unread(end)


def _take_int8(graph: Graph, layers: list[Convolution]) -> None:
    inputs: dict[Node, Any] = {}
    for layer in layers:
        if (scale := (given := layer.quantizing).scale) is not None:
            inputs[layer.node] = layer.call.x, Scales(scale, *given.encoding, given.channel_scales)
    taken = images.int8_inputs(graph, inputs)
    for layer in [layer for layer in layers if layer.node in inputs]:
        if (scale := layer.quantizing.result_scale) is not None:
            images.round_residual(layer.node, Scales(scale))
        x, scales = inputs[layer.node]
        values = taken[layer.node]
        # The layer's own pass over the model's input also lays it out as a stem needs it.
        if x.op != "placeholder" or list(taken.values()).count(values) > 1:
            layer.change(x=(values, scales.scale, scales.zero_point, ()))
            layer.notes.append("x comes as int8")


def _as_channels_last(node: Node, before: Node) -> Node:
    """Skips the copies that only restore the model's layout."""
    if not isinstance(fake(node), torch.Tensor) or fake(node).ndim != 4:
        return node
    while node.target in images.COPIES and fake(node).stride(1) != 1:
        node = node.all_input_nodes[0]
    is_whole = all(str(extent) != "1" for extent in fake(node).shape[1:3])
    return images.channels_last(before, node) if is_whole and is_elementwise(node) else node


def fuse(graph: Graph, generates: bool) -> list[Layer]:
    nodes = graph.find_nodes(op="call_function", target=_conv_operators.conv2d)
    layers = [Convolution(node, label_of(node)) for node in nodes]
    if not layers:
        return []
    sizes.detach_from_images(graph)
    _take_int8(graph, layers)
    graph.eliminate_dead_code()
    regions.read_int8_maps(graph)
    regions.write_int8_results(graph)
    for layer in layers:
        _fold(layer, generates or layer.is_on_gpu)
    for layer in layers:
        for each in layer.node.all_input_nodes:
            layer.node.replace_input_with(each, _as_channels_last(each, layer.node))
    graph.eliminate_dead_code()
    images.lower(graph, generates or all(layer.is_on_gpu for layer in layers))
    concatenations.write_in_place(graph, {layer.node: layer for layer in layers})
    for node in graph.nodes:
        if node.target in _OPERATORS:
            pin_strides(node)
    graph.eliminate_dead_code()
    return list(layers)
