"""Importing a model. The `onnx` package is needed from the first call on."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._arguments import PathLike, check_path
from .._graph import Graph
from .._missing import remedies
from .._values import Dimension


def from_onnx(
    path: PathLike,
    inputs: Sequence[str] | Mapping[str, Sequence[Dimension]] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    device: Any = "cpu",
) -> Graph:
    """A model as a fused `Graph`, or its part between the tensors `inputs` and `outputs`.

    It reads the dynamic, QDQ and QOperator forms of ONNX Runtime's quantizer. As a dict, `inputs`
    also gives their shapes. A node that is not supported raises a `ValueError` that names it.
    """
    check_path(path)
    with remedies():
        from ._importer import import_model

    shapes = dict(inputs) if isinstance(inputs, Mapping) else {}
    graph = Graph("cpu" if device is None else device)
    input_names, output_names = _names("inputs", inputs), _names("outputs", outputs)
    try:
        import_model(graph, path, input_names, output_names, shapes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__
    return graph


def _names(argument: str, given: Any) -> list[str] | None:
    if given is None:
        return None
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence | Mapping) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"{argument} is {given!r}; expected a list of the names of tensors")
    if not names:
        raise ValueError(f"{argument} is empty; expected at least one name, or None")
    return list(dict.fromkeys(names))
