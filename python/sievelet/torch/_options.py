"""The arguments of `convert`, checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._arguments import choice, dtype_name, integer, real
from ._pruning import METHODS, Pattern, pattern_for
from ._walk import globs_of, matches

_BLOCKS = [2**power for power in range(1, 10)]


def _one_of(name: str, value: Any, *choices: str) -> str:
    return choice(name, value, {one: one for one in choices})


def _sparsity(name: str, value: Any, pattern: Pattern) -> float:
    sparsity = real(name, value)
    if not 0 <= sparsity < 1:
        raise ValueError(f"{name} is {value}; expected at least 0 and less than 1")
    if pattern.two_four and sparsity not in (0, 0.5):
        raise ValueError(f"{name} is {value}; expected 0.5 with the pattern 2:4")
    return sparsity


def _rotation(value: Any) -> int | str | None:
    if value is None or value is False:
        return None
    if isinstance(value, str) and value == "auto":
        return value
    if isinstance(value, str | bool) or integer("rotation", value) not in _BLOCKS:
        raise ValueError(
            f"rotation is {value!r}; expected 'auto', None, or a power of two from 2 to 512"
        )
    return int(value)


def weights_of(weights: Any) -> str:
    name = dtype_name(weights) if type(weights).__module__ == "torch" else weights
    return _one_of("weights", name, "int8", "float16", "bfloat16")


def sparsities_of(sparsity: Any, pattern: Pattern) -> dict[str, float]:
    """A `sparsity` argument, by name glob. 2:4 needs none, and then takes every layer."""
    if not isinstance(sparsity, Mapping):
        given = _sparsity("sparsity", sparsity, pattern)
        return {"*": 0.5 if pattern.two_four else given}
    globs = globs_of("sparsity", sparsity.keys())
    return {glob: _sparsity(f"sparsity[{glob!r}]", sparsity[glob], pattern) for glob in globs}


def sparsity_of(sparsities: Mapping[str, float], names: Sequence[str]) -> float:
    """That of the first glob which matches one of a layer's names."""
    globs = (glob for glob in sparsities if any(matches(name, glob) for name in names))
    return next((sparsities[glob] for glob in globs), 0.0)


@dataclass(frozen=True)
class Options:
    weights: str
    static: bool
    sparsities: dict[str, float]
    pattern: Pattern
    skip: list[str]
    method: str
    permute: bool
    allocates: bool
    #: "auto", a block, or None.
    rotation: int | str | None
    smooths: bool
    #: Of the smoothing, or None to search for it.
    strength: float | None
    min_speedup: float
    tokens: int | None
    compiled: bool
    progress: bool


def checked_options(
    *,
    calibrated: bool,
    weights: Any,
    activations: Any,
    sparsity: Any,
    vector: Any,
    pattern: Any,
    skip: Any,
    method: Any,
    permute: Any,
    allocation: Any,
    rotation: Any,
    smoothing: Any,
    min_speedup: Any,
    tokens: Any,
    compiled: Any,
    progress: Any,
) -> Options:
    weights = weights_of(weights)
    static = _one_of("activations", activations, "dynamic", "static") == "static"
    method = _one_of("method", method, "auto", *METHODS)
    allocates = _one_of("allocation", allocation, "uniform", "sensitivity") == "sensitivity"
    pattern = pattern_for(vector, weights, pattern)
    if allocates and pattern.two_four:
        raise ValueError(
            "allocation is 'sensitivity'; expected 'uniform' with the pattern 2:4, which has only "
            "one sparsity"
        )

    strength = None
    if smoothing is not None and smoothing is not False and smoothing != "auto":
        strength = math.nan if isinstance(smoothing, str | bool) else real("smoothing", smoothing)
        if not 0 <= strength <= 1:
            raise ValueError(f"smoothing is {smoothing!r}; expected 'auto', None, or from 0 to 1")
    rotation = _rotation(rotation)
    if isinstance(rotation, int) and weights != "int8":
        raise ValueError(
            f"weights is {weights!r}; expected 'int8', which rotation={rotation} needs"
        )
    if not real("min_speedup", min_speedup) >= 0:
        raise ValueError(f"min_speedup is {min_speedup}; expected 0 or more")
    if tokens is not None and integer("tokens", tokens, bits=32) < 1:
        raise ValueError(f"tokens is {tokens}; expected 1 or more")

    of_activations = {"activations='static'": static, f"smoothing={strength}": strength is not None}
    for request, is_made in of_activations.items():
        if is_made and weights != "int8":
            raise ValueError(f"weights is {weights!r}; expected 'int8', which {request} needs")
    of_pruning = {f"method={method!r}": method not in ("auto", "magnitude")}
    for request, is_made in (of_activations | of_pruning).items():
        if is_made and not calibrated:
            raise ValueError(f"calibration is None; expected model inputs, which {request} needs")
    if method == "auto":
        method = "second-order" if calibrated else "magnitude"

    return Options(
        weights=weights,
        static=static,
        sparsities=sparsities_of(sparsity, pattern),
        pattern=pattern,
        skip=globs_of("skip", skip),
        method=method,
        permute=bool(permute),
        allocates=allocates,
        rotation=rotation,
        smooths=weights == "int8" and (strength is not None or smoothing == "auto"),
        strength=strength,
        min_speedup=float(min_speedup),
        tokens=None if tokens is None else int(tokens),
        compiled=bool(compiled),
        progress=bool(progress),
    )
