"""Reading one node, and naming it in errors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import NodeProto, helper

BYTE_TYPES = ("int8", "uint8")
GRID_OPS = frozenset({"QuantizeLinear", "DequantizeLinear"})
ELEMENTWISE_OPS = GRID_OPS | {
    *("Abs", "Add", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "Floor", "Gelu"),
    *("HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul"),
    *("Neg", "Pow", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus"),
    *("Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh"),
}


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
def error_context(node: NodeProto) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{describe(node)}: {str(error).splitlines()[0]}") from None
