"""An ONNX file as a list of nodes that can be cut and rewritten."""

import difflib
import graphlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto, helper, numpy_helper

from .._arguments import Array, PathLike
from ._constants import Constants
from ._nodes import attribute, error_context, op_of

#: The operators that compute a Reshape's argument from the results of Shape.
_SHAPE_ARITHMETIC = {
    *("Add", "Cast", "Concat", "Div", "Gather", "Identity", "Mul", "ReduceProd", "Reshape"),
    *("Slice", "Squeeze", "Sub", "Unsqueeze"),
}
_OLDEST_OPSET = 7  # before it, broadcasting was not numpy's


class Replacement:
    """Collects the nodes that take the place of one."""

    def __init__(self, model: "Model", origin: NodeProto) -> None:
        self.nodes: list[NodeProto] = []
        self._model = model
        self._origin = origin

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Returns the name of the result. The last one added becomes the origin's."""
        return self.add_with_results(1, op, *inputs, **attributes)[0]

    def add_with_results(self, count: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        origin = self._origin
        results = [self._model.new_name(origin.output[0]) for _ in range(count)]
        node = helper.make_node(op, inputs, results, origin.name, origin.doc_string, **attributes)
        self.nodes.append(node)
        return results

    def constant(self, values: Array) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(values)))


#: Adds nothing to the replacement of a node that it leaves alone.
Rule = Callable[["Model", NodeProto, Replacement], object]


class Model:
    def __init__(self, path: PathLike) -> None:
        self.proto = _read(path)
        graph = self.proto.graph
        opsets = {opset.domain or "ai.onnx": opset.version for opset in self.proto.opset_import}
        self.opset: int = opsets.get("ai.onnx", 0)
        if self.opset < _OLDEST_OPSET:
            raise ValueError(f"has opset {self.opset}; expected {_OLDEST_OPSET} or later")
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.nodes: list[NodeProto] = []
        for node in graph.node:
            node.doc_string = op_of(node)
            value = attribute(node, "value") if node.doc_string == "Constant" else None
            if node.output and isinstance(value, TensorProto):  # it may be in another file, too
                value.name = node.output[0]
                self.initializers[value.name] = value
            elif node.output:
                self.nodes.append(node)
        self.inputs = [one.name for one in graph.input if one.name not in self.initializers]
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        self._originals = {node.output[0]: node for node in self.nodes}
        self._names = {*self.inputs, *self.initializers, *self._producers}
        # These two are filled once the nodes are sorted.
        self._constants = Constants(path, self.initializers, self.opset)
        self._shapes: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self._names

    def check_names(self, argument: str, names: Sequence[str]) -> None:
        for name in names:
            if not self.has(name):
                close = difflib.get_close_matches(name, sorted(self._names))
                hint = f", such as {' or '.join(map(repr, close))}" if close else ""
                raise ValueError(f"{argument} holds {name!r}; expected a tensor of the model{hint}")

    def originals(self) -> list[NodeProto]:
        """The nodes that are left, as the file has them."""
        names = (node.output[0] for node in self.nodes)
        return [self._originals[name] for name in names if name in self._originals]

    def check_nodes(self) -> None:
        """That each of ONNX's own nodes has the inputs and attributes that its operator takes."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version = self.proto.ir_version
        context.opset_imports = {"": self.opset}
        for node in self.nodes:
            is_original = node.domain == "" and node.doc_string == node.op_type
            has_body = any(one.type == one.GRAPH for one in node.attribute)
            if is_original and not has_body and onnx.defs.has(node.op_type):
                with error_context(node):
                    onnx.checker.check_node(node, context)

    def new_name(self, stem: str) -> str:
        names = (f"{stem}/{number}" for number in itertools.count())
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        return name

    def made_by(self, name: str, *ops: str) -> NodeProto | None:
        node = self._producers.get(name)
        return node if node is not None and op_of(node) in ops else None

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def is_shape(self, name: str) -> bool:
        """Whether a tensor depends on the extents of others, but not on their elements."""
        return name in self._shapes

    def constant(self, name: str) -> Array:
        return self._constants.value(name)

    def scalar(self, name: str) -> float | None:
        """The value of a constant that broadcasts as a number does."""
        value = self.constant(name) if self.is_constant(name) else None
        return None if value is None or value.shape not in ((), (1,)) else float(value.item())

    def rewrite(self, rule: Rule) -> None:
        """Offers each node to `rule` in order, with those before it already rewritten."""
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            replacement = Replacement(self, node)
            if not self.is_constant(node.output[0]):
                with error_context(node):
                    rule(self, node, replacement)
            if replacement.nodes:
                replacement.nodes[-1].output[0] = node.output[0]
            for new in replacement.nodes or [node]:
                self.append(new)

    def append(self, node: NodeProto) -> None:
        self.nodes.append(node)
        self._producers.update((name, node) for name in node.output if name)
        self._names.update(filter(None, node.output))
        self._constants.add(node)
        if not self.is_constant(node.output[0]) and self._computes_shape(node):
            self._shapes.add(node.output[0])

    def _computes_shape(self, node: NodeProto) -> bool:
        if op_of(node) not in _SHAPE_ARITHMETIC:
            return op_of(node) == "Shape"
        is_integer = attribute(node, "to") in (None, TensorProto.INT32, TensorProto.INT64)
        known = (self.is_shape(name) or self.is_constant(name) for name in node.input if name)
        return is_integer and all(known)

    def cut(
        self, inputs: list[str] | None, outputs: list[str] | None
    ) -> tuple[list[str], list[str]]:
        """Keeps, sorted, the nodes between two sets of tensors; None stands for the model's own."""
        wanted = outputs or [one.name for one in self.proto.graph.output]
        sources = self._sources(wanted, set(inputs or self.inputs))
        if inputs is None:
            inputs = [name for name in self.inputs if outputs is None or name in sources]
        try:
            order = list(graphlib.TopologicalSorter(sources).static_order())
        except graphlib.CycleError as error:
            raise ValueError(f"the tensor {error.args[1][0]!r} depends on itself") from None
        given = set(inputs)
        made = [n for n in order if n in self._producers and n not in given]
        nodes = {id(self._producers[name]): self._producers[name] for name in made}
        self.nodes, self._producers, self._shapes = [], {}, set()
        self._constants.start_again(without=given)
        for node in nodes.values():
            self.append(node)
        return inputs, wanted

    def _sources(self, outputs: list[str], inputs: set[str]) -> dict[str, list[str]]:
        """For each tensor that `outputs` need, those that it is made from."""
        sources: dict[str, list[str]] = {}
        pending = list(outputs)
        while pending:
            name = pending.pop()
            if name in sources:
                continue
            if name in self._producers and name not in inputs:
                sources[name] = [one for one in self._producers[name].input if one]
                pending += sources[name]
            elif name in inputs or name in self.initializers:
                sources[name] = []
            elif name in self.inputs:
                raise ValueError(
                    f"the outputs also depend on {name!r}; expected it, or the tensors on "
                    "the way from it, among the inputs"
                )
            else:
                raise ValueError(f"no node makes the tensor {name!r}, and it is no input")
        return sources


def _read(path: PathLike) -> onnx.ModelProto:
    """Data in other files is read later, and only as far as it is needed."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except DecodeError:
        raise ValueError("is truncated, or is not an ONNX model") from None
    if not model.graph.output or not model.opset_import:
        raise ValueError("is truncated, or is not an ONNX model: it has no outputs or no opset")
    return model
