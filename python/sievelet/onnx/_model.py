"""An ONNX file as a list of nodes that can be cut and rewritten, and its constants."""

import contextlib
import difflib
import graphlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import NodeProto, helper, numpy_helper

from .._arguments import Array, PathLike

BYTE_TYPES = ("int8", "uint8")
GRID_OPS = frozenset({"QuantizeLinear", "DequantizeLinear"})
ELEMENTWISE_OPS = GRID_OPS | {
    *("Abs", "Add", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "Floor", "Gelu"),
    *("HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul"),
    *("Neg", "Pow", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus"),
    *("Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh"),
}
#: What is worked out at import if all its inputs are constants.
_FOLDED_OPS = ELEMENTWISE_OPS | {
    *("Cast", "Concat", "Constant", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
}
#: ONNX's evaluator knows these only from a later opset on, in which they mean the same.
_EARLIEST_EVALUATED = {"DequantizeLinear": 21, "QuantizeLinear": 21, "Gelu": 20}
_OLDEST_OPSET = 7  # before it, broadcasting was not numpy's


def op_of(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def dtype_named_by(element_type: int) -> str:
    if element_type not in helper.get_all_tensor_dtypes():
        raise ValueError(f"the element type {element_type} is unknown to onnx {onnx.__version__}")
    return str(helper.tensor_dtype_to_np_dtype(element_type).name)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def inputs_of(node: NodeProto, count: int) -> list[str]:
    """With an empty name for each that is left out."""
    return [*node.input, *[""] * count][:count]


def describe(node: NodeProto) -> str:
    """As the file has it: a new node keeps its origin's name, and its type as `doc_string`."""
    name = repr(node.name) if node.name else f"that makes {list(node.output)}"
    return f"the {node.doc_string!r} node {name}"


@contextlib.contextmanager
def blaming(node: NodeProto) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{describe(node)}: {str(error).splitlines()[0]}") from None


class Replacement:
    """Collects the nodes that take the place of one."""

    def __init__(self, model: "Model", origin: NodeProto) -> None:
        self.nodes: list[NodeProto] = []
        self._model = model
        self._origin = origin

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Returns the name of the result. The last one added becomes the origin's."""
        origin = self._origin
        result = self._model.new_name(origin.output[0])
        node = helper.make_node(op, inputs, [result], origin.name, origin.doc_string, **attributes)
        self.nodes.append(node)
        return result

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
        self.nodes = [node for node in graph.node if node.output]
        for node in self.nodes:
            node.doc_string = op_of(node)
        self._folder = os.path.dirname(os.fspath(path))
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [one.name for one in graph.input if one.name not in self._initializers]
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        self._names = {*self.inputs, *self._initializers, *self._producers}
        self._constant_names: set[str] = set()  # known once the nodes are sorted
        self._constants: dict[str, Array] = {}

    def has(self, name: str) -> bool:
        return name in self._names

    def check_names(self, argument: str, names: Sequence[str]) -> None:
        for name in names:
            if not self.has(name):
                close = difflib.get_close_matches(name, sorted(self._names))
                hint = f", such as {' or '.join(map(repr, close))}" if close else ""
                raise ValueError(f"{argument} holds {name!r}; expected a tensor of the model{hint}")

    def check_nodes(self) -> None:
        """That each of ONNX's own nodes has the inputs and attributes that its operator takes."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version = self.proto.ir_version
        context.opset_imports = {"": self.opset}
        for node in self.nodes:
            is_original = node.domain == "" and node.doc_string == node.op_type
            has_body = any(one.type == one.GRAPH for one in node.attribute)
            if is_original and not has_body and onnx.defs.has(node.op_type):
                with blaming(node):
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
        return name in self._constant_names

    def constant(self, name: str) -> Array:
        if not self.is_constant(name):
            raise ValueError(f"{name!r} is only known at run time; expected a constant")
        if name in self._initializers and name not in self._producers:
            try:
                return numpy_helper.to_array(self._initializers[name], self._folder)
            except (
                KeyError,
                OSError,
                TypeError,
                ValueError,
                onnx.checker.ValidationError,
            ) as error:
                raise ValueError(f"the initializer {name!r} cannot be read: {error}") from None
        node = self._producers[name]
        value = self._constants.get(name)
        if value is None:
            value = self.evaluate(node, {one: self.constant(one) for one in node.input if one})
        if value.size == 1:  # rules ask for these again and again; weights would fill the memory
            self._constants[name] = value
        return value

    def scalar(self, name: str) -> float | None:
        """The value of a constant that broadcasts as a number does."""
        value = self.constant(name) if self.is_constant(name) else None
        return None if value is None or value.shape not in ((), (1,)) else float(value.item())

    def evaluate(self, node: NodeProto, arguments: dict[str, Array]) -> Array:
        from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

        opset = max(self.opset, _EARLIEST_EVALUATED.get(node.op_type, 0))
        try:
            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(node, opsets={"": opset}).run(None, arguments)
        except Exception as error:  # it has no error type of its own
            raise ValueError(f"{describe(node)} cannot be evaluated: {error!r}") from None
        return np.asarray(results[0])

    def rewrite(self, rule: Rule) -> None:
        """Offers each node to `rule` in order, with those before it already rewritten."""
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            replacement = Replacement(self, node)
            if not self.is_constant(node.output[0]):
                with blaming(node):
                    rule(self, node, replacement)
            if replacement.nodes:
                replacement.nodes[-1].output[0] = node.output[0]
            for new in replacement.nodes or [node]:
                self.append(new)

    def append(self, node: NodeProto) -> None:
        self.nodes.append(node)
        self._producers.update((name, node) for name in node.output if name)
        self._names.update(filter(None, node.output))
        if op_of(node) in _FOLDED_OPS and all(self.is_constant(n) for n in node.input if n):
            self._constant_names.add(node.output[0])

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
        made = [n for n in order if n in self._producers and n not in inputs]
        nodes = {id(self._producers[name]): self._producers[name] for name in made}
        self.nodes, self._producers = [], {}
        self._constant_names = self._initializers.keys() - inputs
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
            elif name in inputs or name in self._initializers:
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
