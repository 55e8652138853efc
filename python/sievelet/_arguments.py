"""Reading plain arguments, with errors that name them."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

#: Anything that speaks DLPack.
Array = Any
#: A name such as "float16", or a numpy or PyTorch type.
DTypeLike = Any
PathLike = str | os.PathLike[str]


def _scalar(value: Any) -> Any:
    """What an array of one element holds, or else `value` itself."""
    shape = getattr(value, "shape", None)
    return value.item() if shape is not None and all(n == 1 for n in shape) else value


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    number = _scalar(value)
    if not isinstance(number, int | float):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(number)


def integer(name: str, value: Any, bits: int = 64) -> int:
    try:
        number = operator.index(_scalar(value))
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected a whole number") from None
    if number.bit_length() >= bits:
        raise ValueError(f"{name} is {number}; expected one that fits in {bits} bits")
    return number


def optional_real(name: str, value: Any) -> float | None:
    return None if value is None else real(name, value)


def optional_integer(name: str, value: Any, bits: int = 64) -> int | None:
    return None if value is None else integer(name, value, bits)


def listed(name: str, values: Any, expected: str) -> Sequence[Any]:
    """A list, a tuple or an array, in Python's own numbers."""
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, str) or not isinstance(items, Sequence):
        raise TypeError(f"{name} is {values!r}; expected {expected}")
    return items


def choice(name: str, value: Any, choices: Mapping[Any, T]) -> T:
    try:
        return choices[value]
    except (KeyError, TypeError):
        expected = " or ".join(map(repr, choices))
        raise ValueError(f"{name} is {value!r}; expected {expected}") from None


def check_path(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; expected a str or a Path")


def dtype_name(dtype: DTypeLike) -> str:
    if isinstance(dtype, str):
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype))
    except TypeError:
        raise TypeError(f"dtype is {dtype!r}; expected a name such as 'float16'") from None


def number_or_array(value: Any) -> Any:
    """Turns numpy's scalars into Python's, which need no device."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return value.item()
    return value
