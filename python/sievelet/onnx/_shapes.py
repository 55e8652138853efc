"""The shapes that Reshape, Flatten, Squeeze and Unsqueeze ask for."""

import math
from collections.abc import Sequence

from onnx import NodeProto

from .._arguments import Array
from .._values import Dimension, Value
from ._extents import Extent, as_dimension, as_integers, divide, extents_of, product
from ._nodes import attribute

Shape = Sequence[Dimension]


def _merged(dimensions: Shape) -> Dimension:
    """One axis in place of several; None where it has neither a fixed extent nor a symbol."""
    extents = [n for n in dimensions if isinstance(n, int)]
    if len(extents) == len(dimensions):
        return math.prod(extents)
    return dimensions[0] if len(dimensions) == 1 else None


def _places(axes: Sequence[int], rank: int) -> set[int]:
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"axes is {list(axes)}; expected them among {rank}")
    return {axis % rank for axis in axes}


def flattened(shape: Shape, axis: int) -> Shape:
    if abs(axis) > len(shape):
        raise ValueError(f"axis is {axis}; expected an axis of shape {list(shape)}")
    return [_merged(shape[:axis]), _merged(shape[axis:])]


def _reshaped(node: NodeProto, x: Value, target: list[Extent]) -> Shape:
    source = extents_of(x)
    copied = {} if attribute(node, "allowzero", 0) else dict(enumerate(source))
    target = [copied.get(axis, 0) if n == 0 else n for axis, n in enumerate(target)]
    # A graph's shape leaves only one axis open, so -1 must give way to an extent without a name.
    if target.count(-1) == 1 and None in map(as_dimension, target):
        rest = divide(product(source), product(n for n in target if n != -1))
        target[target.index(-1)] = rest
    return [as_dimension(n) for n in target]


def new_shape(node: NodeProto, x: Value, argument: Array | None) -> Shape:
    """`argument` is the node's second input: a constant, or a tensor that holds a shape."""
    shape = x.shape
    if node.op_type == "Flatten":
        return flattened(shape, attribute(node, "axis", 1))
    if argument is None:
        numbers = attribute(node, "axes")
    elif node.op_type == "Reshape":
        return _reshaped(node, x, argument.reshape(-1).tolist())
    else:
        numbers = as_integers(node.input[1], argument.astype(object)).reshape(-1).tolist()
    if node.op_type == "Unsqueeze":
        result = list(shape)
        for place in sorted(_places(numbers, len(shape) + len(numbers))):
            result.insert(place, 1)
        return result
    if numbers is not None:
        return [n for axis, n in enumerate(shape) if axis not in _places(numbers, len(shape))]
    if not all(isinstance(n, int) for n in shape):
        raise ValueError(f"it has no axes; expected them, since shape {list(shape)} is not fixed")
    return [n for n in shape if n != 1]
