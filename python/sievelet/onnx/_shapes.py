"""The shapes that Reshape, Flatten, Squeeze and Unsqueeze ask for."""

import math
from collections.abc import Sequence

from onnx import NodeProto

from .._values import Dimension
from ._model import Model, attribute, inputs_of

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


def new_shape(model: Model, node: NodeProto, shape: Shape) -> Shape:
    if node.op_type == "Flatten":
        return flattened(shape, attribute(node, "axis", 1))
    second = inputs_of(node, 2)[1]
    numbers = model.constant(second).reshape(-1).tolist() if second else attribute(node, "axes")
    if node.op_type == "Reshape":
        copied = {} if attribute(node, "allowzero", 0) else dict(enumerate(shape))
        return [copied.get(axis, 0) if n == 0 else n for axis, n in enumerate(numbers)]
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
