"""Which epilogues a GPU runs as a fixed sequence of steps, as `FusedEpilogue` in C++ defines it.

It interprets any other, which takes longer than the pass that leaving those steps to Inductor adds.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..._epilogue import Epilogue
from ..._native import Step, Weight
from .. import _operators
from .._calls import values_of
from .activations import Call, activation_before
from .graphs import fake, viewed

REFUSAL = "is quicker in a pass than in a GPU's epilogue"

# A letter for each step: `r`elu, `s`ilu or g`e`lu; multiplying by a `n`umber, a `v`ector of the
# features or a `g`ate; `d`ividing by such a vector; `a`dding a residual; a `c`lamp; `q`uantizing.
_ACTIVATIONS = {"relu": "r", "silu": "s", "gelu": "e", "gelu_tanh": "e"}
_COLUMN_VECTORS = "[rse]?g?a?q?"
_USUAL = "[rse]?g?a?[rc]?q?"
_DENSE_INT8 = f"{_USUAL}|[nv]?(sn|[rse])?a?[rc]?"
CONVOLUTION = f"{_USUAL}|dr?q"


def sequence_for(weight: Weight, dtype: torch.dtype) -> str:
    """That of a linear layer with results of this type, as a pattern of those letters."""
    if weight.vector:
        return _COLUMN_VECTORS
    return _DENSE_INT8 if "int8" in weight.dtype and dtype.itemsize == 2 else _USUAL


def _is_projection(node: Node) -> bool:
    """Whether it is a product, perhaps activated, that may become one half of a gated product."""
    found = activation_before(node)
    source = found[0] if found and found[1] in _ACTIVATIONS else node
    return viewed(source).target is _operators.product


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(each, int | float) for each in values)


def _is_vector(array: Any, shape: Sequence[Any], axis: int) -> bool:
    """Whether it has one value, or one for each position along that axis of the shape."""
    if array.ndim < -axis:
        return statically_known_true(array.numel() == 1)
    return statically_known_true(sym_eq([array.numel(), array.shape[axis]], 2 * [shape[axis]]))


def _letter(step: tuple[Any, ...], shape: Sequence[Any], axis: int) -> str:
    kind, first, *others = step
    if kind is Step.activate:
        return _ACTIVATIONS.get(first.name, "?")
    if kind is Step.gate:
        return _ACTIVATIONS.get(first.name, "?") + "g"
    if kind is Step.clamp:
        return "c"
    if kind is Step.quantize:
        return "q" if _are_numbers(first, others[0]) else "?"
    if isinstance(first, tuple) and not _are_numbers(*first[1:3]):
        return "?"
    operand = values_of(first)
    if _are_numbers(operand):
        return "n" if kind is Step.mul else "?"
    array = fake(operand.node)
    is_whole = statically_known_true(sym_eq(array.numel(), math.prod(shape)))
    if kind is Step.add and is_whole and array.dtype.itemsize <= 2:
        return "a"
    if kind is Step.mul and is_whole and _is_projection(operand.node):
        return "g"
    if not array.is_floating_point() or not _is_vector(array, shape, axis):
        return "?"
    return "v" if kind is Step.mul else "d" if kind is Step.div and not others[0] else "?"


def leaves_it(before: Epilogue, after: Epilogue, shape: Sequence[Any], sequence: str) -> bool:
    """Whether `before` follows the sequence and the longer `after` does not, for a product of this
    shape. Each operand has its `node`."""

    features = -3 if sequence is CONVOLUTION else -1

    def is_fixed(epilogue: Epilogue) -> bool:
        letters = "".join(_letter(step, shape, features) for step in epilogue._steps)
        return re.fullmatch(sequence, letters) is not None

    return is_fixed(before) and not is_fixed(after)


def merged_clamps(epilogue: Epilogue, call: Call) -> tuple[Epilogue, Call]:
    """Inductor makes two clamps of one with both limits, and the sequence has room for one."""
    last = epilogue._steps[-1] if epilogue._steps else ()
    match call:
        case ("clamp", None, high) if last[::2] == (Step.clamp, math.inf):
            return Epilogue._of(epilogue._steps[:-1]), ("clamp", min(last[1], high), high)
    return epilogue, call
