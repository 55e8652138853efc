"""A product's arguments, as native code takes them and as its operator's schema lists them.

A schema has no unions, so a value that is a tensor or a number takes two arguments: an optional
tensor, and the number that counts when that is None. The arrays here may be tensors, or the nodes
of a graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._native import Activation, Step

#: Each epilogue op has this many places in `operands`, and as many in `constants`.
PLACES = 3

_NAMES = ("float32", "float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64", "bool")
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _NAMES}
NAMES: dict[torch.dtype | None, Any] = {None: None} | {v: k for k, v in DTYPES.items()}

ACTIVATIONS = dict(Activation.__members__)
#: The ops with an operand: each one's kind and, where that matters, whether the operand is first.
_BINARY: dict[str, tuple[Any, ...]] = {
    "add": (Step.add,),
    "sub": (Step.sub, False),
    "rsub": (Step.sub, True),
    "mul": (Step.mul,),
    "div": (Step.div, False),
    "rdiv": (Step.div, True),
    "minimum": (Step.minimum,),
    "maximum": (Step.maximum,),
}
_GATES = {f"gate_{name}": activation for name, activation in ACTIVATIONS.items()}
_QUANTIZERS = {"quantize_int8": "int8", "quantize_uint8": "uint8"}


class Product(NamedTuple):
    """A call. A `Quantized`, as `x` or in an epilogue op, is the tuple of its parts."""

    feature_major: bool
    x: Any
    bias: Any
    steps: tuple[tuple[Any, ...], ...]
    transpose_out: bool
    dtype: str | None


def values_of(operand: Any) -> Any:
    return operand[0] if isinstance(operand, tuple) else operand


def torch_type(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise TypeError(f"dtype is {name!r}; expected a name such as 'float16'")
    return DTYPES[name]


def split(value: Any) -> tuple[Any, float]:
    """A tensor or a number, as the two arguments that stand for it."""
    return (None, float(value)) if isinstance(value, int | float) else (value, 0.0)


def either(array: Any, number: float) -> Any:
    return number if array is None else array


def _example(array: Any) -> Any:
    return array.meta["val"] if isinstance(array, Node) else array


def _named(step: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """An epilogue op's name, and its tensors and numbers."""
    kind, *arguments = step
    if kind is Step.activate:
        return arguments[0].name, ()
    if kind is Step.gate:
        return f"gate_{arguments[0].name}", (arguments[1],)
    if kind is Step.quantize:
        if f"quantize_{arguments[2]}" not in _QUANTIZERS:
            raise TypeError(f"dtype is {arguments[2]}; expected int8 or uint8")
        return f"quantize_{arguments[2]}", tuple(arguments[:2])
    if kind is Step.clamp or kind is Step.leaky_relu:
        return kind.name, tuple(arguments)
    operand, *reverses = arguments
    name = f"r{kind.name}" if any(reverses) else kind.name
    return name, operand[:3] if isinstance(operand, tuple) else (operand, 1, 0)


def _operand(values: Any, scale: Any, zero_point: Any) -> Any:
    """The scale and zero point of a quantized operand have an axis for each of its own."""
    if isinstance(values, float) or _example(values).is_floating_point():
        return values
    shapes = [_example(part).shape for part in (scale, zero_point) if not isinstance(part, float)]
    axes = {axis for shape in shapes for axis, size in enumerate(shape) if size != 1}
    return values, scale, zero_point, tuple(sorted(axes))


def _step(name: str, arrays: Sequence[Any], numbers: Sequence[float]) -> tuple[Any, ...]:
    if name in ACTIVATIONS:
        return Step.activate, ACTIVATIONS[name]
    if name in _GATES:
        return Step.gate, _GATES[name], arrays[0]
    first, second, third = map(either, arrays, numbers)
    if name in _BINARY:
        kind, *side = _BINARY[name]
        return kind, _operand(first, second, third), *side
    if name in _QUANTIZERS:
        return Step.quantize, first, second, _QUANTIZERS[name]
    if name == "clamp":
        return Step.clamp, first, second
    if name == "leaky_relu":
        return Step.leaky_relu, first
    raise ValueError(f"epilogue has {name!r}; expected an op such as 'add' or 'gelu'")


def arguments_of(call: Product) -> tuple[Any, ...]:
    """Those of `sievelet::product`, after the weight's two."""
    x, scale, zero_point, axes, *rotation = (
        call.x if isinstance(call.x, tuple) else (call.x, 1, 0, ())
    )
    names, places = [], []
    for step in call.steps:
        name, values = _named(step)
        names.append(name)
        places += [split(value) for value in (*values, 0, 0, 0)[:PLACES]]
    return (
        x,
        call.bias,
        None if call.dtype is None else torch_type(call.dtype),
        names,
        [array for array, _ in places],
        [number for _, number in places],
        *split(scale),
        *split(zero_point),
        list(axes),
        rotation[0] if rotation else 0,
        call.feature_major,
        call.transpose_out,
    )


def product_of(
    x: Any,
    bias: Any,
    dtype: torch.dtype | None,
    epilogue: Sequence[str],
    operands: Sequence[Any],
    constants: Sequence[float],
    scales: Any = None,
    scale: float = 1.0,
    zero_points: Any = None,
    zero_point: float = 0.0,
    axes: Sequence[int] = (),
    rotation: int = 0,
    feature_major: bool = False,
    transpose_out: bool = False,
) -> Product:
    """The inverse of `arguments_of`."""
    if not len(operands) == len(constants) == PLACES * len(epilogue):
        raise ValueError(
            f"operands and constants have {len(operands)} and {len(constants)} entries; "
            f"expected {PLACES} for each of the {len(epilogue)} ops of the epilogue"
        )
    if not _example(x).is_floating_point():
        x = (x, either(scales, scale), either(zero_points, zero_point), tuple(axes))
        x = (*x, rotation) if rotation else x
    steps, at = [], 0
    for name in epilogue:
        steps.append(_step(name, operands[at : at + PLACES], constants[at : at + PLACES]))
        at += PLACES
    return Product(feature_major, x, bias, tuple(steps), transpose_out, NAMES[dtype])
