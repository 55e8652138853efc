"""Tensors that hold shapes, such as the `[x.size(0), -1]` of an exported `view`.

They are worked out at import, as numpy arrays of integers, `Product`s and None for the unknown.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from onnx import NodeProto

from .._arguments import Array
from .._values import Dimension, Value
from ._constants import evaluate
from ._nodes import attribute

#: The longest that a shape may be, so that a chain of Concat cannot grow without end.
_LONGEST = 1024


@dataclasses.dataclass(frozen=True)
class Product:
    """A whole number times open extents. Each is a symbol, or else a value's number and an axis."""

    factor: int
    extents: Counter[str | tuple[int, int]]


Extent = int | Product | None


def _as_product(extent: int | Product) -> Product:
    return extent if isinstance(extent, Product) else Product(int(extent), Counter())


def _multiply(a: Extent, b: Extent) -> Extent:
    if a is None or b is None:
        return None
    a, b = _as_product(a), _as_product(b)
    factor, extents = a.factor * b.factor, a.extents + b.extents
    if abs(factor) >= 2**63:
        raise ValueError(f"it makes the extent {factor}; expected one that int64 holds")
    return Product(factor, extents) if extents and factor else factor


def divide(a: Extent, b: Extent) -> Extent:
    if a is None or b is None or b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if a * b > 0 else -1)  # towards zero, as in ONNX
    a, b = _as_product(a), _as_product(b)
    if a.factor % b.factor or b.extents - a.extents:
        return None
    return _multiply(Product(a.factor // b.factor, a.extents - b.extents), 1)


def product(extents: Iterable[Extent]) -> Extent:
    one: Extent = 1
    return functools.reduce(_multiply, extents, one)


_ARITHMETIC: dict[str, Callable[[Extent, Extent], Extent]] = {
    "Add": lambda a, b: a + b if isinstance(a, int) and isinstance(b, int) else None,
    "Sub": lambda a, b: a - b if isinstance(a, int) and isinstance(b, int) else None,
    "Mul": _multiply,
    "Div": divide,
}


def extents_of(x: Value) -> list[Extent]:
    return [
        n if isinstance(n, int) else Product(1, Counter([n or (x._id, axis)]))
        for axis, n in enumerate(x.shape)
    ]


def as_dimension(extent: Extent) -> Dimension:
    """None for what a graph has no name for."""
    if not isinstance(extent, Product):
        return extent
    (first, power), *others = extent.extents.items()
    is_symbol = extent.factor == power == 1 and not others
    return first if is_symbol and isinstance(first, str) else None


def as_integers(name: str, extents: Array) -> Array:
    if not all(isinstance(n, int) for n in extents.flat):
        raise ValueError(f"{name!r} holds an open extent; expected only a Reshape to read that")
    return extents.astype(np.int64)


def shape_tensor(node: NodeProto, x: Value) -> Array:
    return np.array(extents_of(x)[attribute(node, "start", 0) : attribute(node, "end")], object)


def compute(node: NodeProto, arguments: list[Array], opset: int) -> Array:
    """A node whose arguments, but for those that are left out, are all shapes or constants."""
    if sum(one.size for one in arguments) > _LONGEST:
        raise ValueError(f"it reads more than {_LONGEST} extents, the limit")
    arguments = [one.astype(object) for one in arguments]
    if node.op_type in _ARITHMETIC:
        return np.asarray(np.frompyfunc(_ARITHMETIC[node.op_type], 2, 1)(*arguments), object)
    if node.op_type == "Cast":
        return arguments[0]
    # The others only move elements, so ONNX's evaluator can do the same to their positions.
    names = list(filter(None, node.input))
    given = dict(zip(names, arguments, strict=True))
    moved = names if node.op_type == "Concat" else names[:1]
    elements: list[Extent] = []
    for name, array in given.items():
        if name in moved:
            given[name] = np.arange(array.size).reshape(array.shape) + len(elements)
            elements += array.flat
        else:
            given[name] = as_integers(name, array)
    positions = evaluate(node, given, opset)
    if node.op_type != "ReduceProd":
        return np.asarray(np.array(elements, object)[positions], object)
    if positions.size != 1:
        raise ValueError("it leaves several extents; expected the product of all")
    return np.full(positions.shape, product(elements), object)
