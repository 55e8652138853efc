"""The tensors that are known at import: initializers, and what nodes make of those alone."""

import math
from collections import Counter
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from .._arguments import Array, PathLike
from ._nodes import ELEMENTWISE_OPS, GRID_OPS, attribute, describe, error_context, op_of

#: What is worked out at import if all its inputs are constants.
_FOLDED_OPS = ELEMENTWISE_OPS | {
    *("Cast", "Concat", "Constant", "Flatten", "Gather", "ReduceProd", "Reshape", "Shape"),
    *("Slice", "Squeeze", "Transpose", "Unsqueeze"),
}
#: ONNX's evaluator knows these only from a later opset on, in which they mean the same.
_EARLIEST_EVALUATED = {"DequantizeLinear": 21, "QuantizeLinear": 21, "Gelu": 20, "Swish": 24}
#: Rules ask for scales and shapes again and again, so values up to this size are always kept.
_SMALL = 64
#: A short chain of Concat or of broadcasts could otherwise fill any memory.
_MOST_NEW_ELEMENTS = 2**26


class Constants:
    """Works out each value when it is asked for, and keeps it only while it has other readers."""

    def __init__(self, path: PathLike, initializers: Mapping[str, TensorProto], opset: int) -> None:
        self._path = Path(path)
        self._initializers = initializers
        self._opset = opset
        stored = sum(math.prod(tensor.dims) for tensor in initializers.values())
        self._most_elements = _MOST_NEW_ELEMENTS + 2 * stored
        #: For each constant, the node that makes it, or None for an initializer.
        self._makers: dict[str, NodeProto | None] = {}
        self._readers: Counter[str] = Counter()
        self._values: dict[str, Array] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._makers

    def start_again(self, without: Set[str]) -> None:
        """Forgets the nodes. `without` names initializers that are given at run time."""
        self._makers = dict.fromkeys(self._initializers.keys() - without)
        self._readers.clear()

    def add(self, node: NodeProto) -> None:
        """Takes every node of the model, each after those that it reads. One may come again."""
        if node.output[0] in self:
            return
        self._readers.update(node.input)
        if op_of(node) in _FOLDED_OPS and all(name in self for name in node.input if name):
            self._makers[node.output[0]] = node

    def value(self, name: str) -> Array:
        if name not in self:
            raise ValueError(f"{name!r} is only known at run time; expected a constant")
        reads = Counter([name])
        pending = [name]
        while pending:
            if missing := [one for one in self._sources(pending[-1]) if one not in self._values]:
                pending += missing
            elif (made := pending.pop()) not in self._values:
                sources = self._sources(made)
                self._values[made] = self._make(made)
                reads.update(sources)
                for source in set(sources):
                    self._release(source, reads[source])
        value = self._values[name]
        self._release(name, reads[name])
        return value

    def _sources(self, name: str) -> list[str]:
        node = None if name in self._values else self._makers[name]
        return [] if node is None else list(filter(None, node.input))

    def _release(self, name: str, reads: int) -> None:
        """Weights would fill the memory if they all stayed."""
        if reads >= self._readers[name] and self._values[name].size > _SMALL:
            del self._values[name]

    def _make(self, name: str) -> Array:
        node = self._makers[name]
        if node is None:
            return _read(self._initializers[name], self._path)
        with error_context(node):
            elements = _elements_of(node, [self._values[one] for one in node.input if one])
            if elements > self._most_elements:
                raise ValueError(
                    f"it makes a constant of {elements} elements; expected at most "
                    f"{self._most_elements}, the limit for a model of this size"
                )
        return evaluate(node, {one: self._values[one] for one in node.input if one}, self._opset)


def _elements_of(node: NodeProto, arguments: list[Array]) -> int:
    """An upper bound for the size of a node's result."""
    if op_of(node) in ELEMENTWISE_OPS - GRID_OPS:
        return math.prod(np.broadcast_shapes(*(one.shape for one in arguments)))
    if op_of(node) == "Gather":
        data, indices = arguments
        axis = attribute(node, "axis", 0)
        extent = data.shape[axis] if -data.ndim <= axis < data.ndim else 1
        return int(indices.size * data.size // max(1, extent))
    return sum(one.size for one in arguments)


def evaluate(node: NodeProto, arguments: dict[str, Array], opset: int) -> Array:
    from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

    opset = max(opset, _EARLIEST_EVALUATED.get(node.op_type, 0))
    try:
        with np.errstate(all="ignore"):
            results: Any = ReferenceEvaluator(node, opsets={"": opset}).run(None, arguments)
    except Exception as error:  # it has no error type of its own
        raise ValueError(f"{describe(node)} cannot be evaluated: {error!r}") from None
    return np.asarray(results[0])


def _read(tensor: TensorProto, model: Path) -> Array:
    folder, remedy = model.parent, ""
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor, original = TensorProto(), tensor
            tensor.CopyFrom(original)  # reading stores the bytes in it
        for entry in tensor.external_data:
            if entry.key != "location" or not (link := folder / entry.value).is_symlink():
                continue
            # onnx follows no link, since one could lead to any file. In a Hugging Face cache the
            # model is a link too, and the two real files share a folder, which is as safe.
            if link.resolve().parent == model.resolve().parent:
                folder, entry.value = link.resolve().parent, link.resolve().name
            else:
                remedy = (
                    "; expected real files in one folder, as `cp -rL` or a download from "
                    "Hugging Face with `local_dir` makes them"
                )
        return numpy_helper.to_array(tensor, str(folder))
    except (
        KeyError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        onnx.checker.ValidationError,
    ) as error:
        cause = str(error).rstrip(".")
        raise ValueError(
            f"the initializer {tensor.name!r} cannot be read: {cause}{remedy}"
        ) from None
