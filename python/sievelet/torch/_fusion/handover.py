"""Leaving a result feature-major between two sparse layers, which saves transposing it."""

from .._calls import values_of
from .graphs import Layer, add_traced, fake, traceable


def _takes_as_it_is(reader: Layer, writer: Layer) -> bool:
    """Not so an int8 layer that must quantize `x`, and transposes it at no further cost."""
    x = reader.call.x
    is_ready = isinstance(x, tuple) or "int8" not in reader.weight.dtype
    return reader.transposes_x and is_ready and values_of(x) is writer.node


def _can_flatten(layer: Layer) -> bool:
    """Whether only `x` has the leading axes, which become the one axis of tokens."""
    call = layer.call
    return len(layer.arrays) == 1 + (call.bias is not None) and fake(layer.node).ndim > 1


def _transpose(layer: Layer) -> None:
    old, call = layer.node, layer.call
    depth, shape = layer.weight.shape[1], (layer.rows, *fake(old).shape[:-1])
    x = add_traced(old, lambda values: values.reshape(-1, depth), values_of(call.x))
    x = (x, *call.x[1:3], (), *call.x[4:]) if isinstance(call.x, tuple) else x
    result = layer.add_product(old, call._replace(x=x, transpose_out=True))
    as_before = add_traced(old, lambda y: y.view(traceable(old, shape)).movedim(0, -1), result)
    old.replace_all_uses_with(as_before)
    layer.notes.append("the result stays feature-major for the next product")


def hand_over(layers: list[Layer]) -> None:
    products = {layer.node: layer for layer in layers}
    chosen = [
        layer
        for layer in layers
        if layer.transposes_x
        and _can_flatten(layer)
        and all(n in products and _takes_as_it_is(products[n], layer) for n in layer.node.users)
    ]
    for layer in chosen:
        _transpose(layer)
