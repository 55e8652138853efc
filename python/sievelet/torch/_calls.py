"""Nested arguments as an operator's schema can take them: a list of arrays, and a line of text.

The text is a Python tuple that names the arrays `a0`, `a1` and so on. It is a constant of the
graph, so everything that decides a result is part of every compiler cache's key.
"""

import ast
import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._native import Activation, Step

_Reader = Callable[[Sequence[Any]], Any]
_ENUMS: dict[str, type[enum.Enum]] = {"Activation": Activation, "Step": Step}
_NUMBERS = {"inf": math.inf, "nan": math.nan}


def _spell(value: Any, arrays: list[Any]) -> str:
    if isinstance(value, tuple):
        items = [_spell(item, arrays) for item in value]
        return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, int | float):
        return repr(guard_scalar(value))
    if value is None or isinstance(value, str):
        return repr(value)
    arrays.append(value)
    return f"a{len(arrays) - 1}"


def encode(arguments: tuple[Any, ...]) -> tuple[list[Any], str]:
    """The arrays may be tensors, or the nodes of a graph."""
    arrays: list[Any] = []
    return arrays, _spell(arguments, arrays)


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Attribute(ast.Name(kind), name):
            return _ENUMS[kind][name]
        case ast.Name(name):
            return _NUMBERS[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_constant(operand)
    return ast.literal_eval(node)


def _reader_of(node: ast.expr) -> _Reader:
    if isinstance(node, ast.Tuple):
        items = [_reader_of(item) for item in node.elts]
        return lambda arrays: tuple([item(arrays) for item in items])
    if isinstance(node, ast.Name) and node.id not in _NUMBERS:
        return operator.itemgetter(int(node.id.removeprefix("a")))
    value = _constant(node)
    return lambda _: value


@functools.lru_cache(maxsize=4096)
def _reader(text: str) -> _Reader:
    return _reader_of(ast.parse(text, mode="eval").body)


def decode(arrays: Sequence[Any], text: str) -> Any:
    return _reader(text)(arrays)
