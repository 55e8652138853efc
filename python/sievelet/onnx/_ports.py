"""The shapes and types of the tensors at which a model is cut."""

import contextlib
import math
from collections.abc import Container, Iterable

import onnx
from onnx import TypeProto, ValueInfoProto, helper

from .._values import Dimension
from ._model import Model
from ._nodes import dtype_named_by, inputs_of

Types = dict[str, TypeProto.Tensor]

#: Inference needs the values of only such small tensors as hold shapes.
_LARGEST_KEPT = 64
#: Before it, inference loses the rank at each Reshape to a computed shape, as in attention.
_OPSET_THAT_FOLLOWS_SHAPES = 15
_INFERENCE_ERRORS = (
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)


def _types(infos: Iterable[ValueInfoProto]) -> Types:
    return {one.name: one.type.tensor_type for one in infos if one.type.tensor_type.elem_type}


def _declared(graph: onnx.GraphProto) -> Types:
    return _types([*graph.value_info, *graph.output, *graph.input])


def _inferred(model: Model) -> Types:
    graph, tensors = model.proto.graph, model.initializers.values()
    small = [t for t in tensors if math.prod(t.dims) <= _LARGEST_KEPT and not t.external_data]
    inputs = {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors}
    inputs.update((one.name, one) for one in graph.input)
    outline = helper.make_graph(model.nodes, "", list(inputs.values()), graph.output, small)
    outline.value_info.extend(graph.value_info)
    whole = helper.make_model(outline, opset_imports=model.proto.opset_import)
    if model.opset < _OPSET_THAT_FOLLOWS_SHAPES:
        with contextlib.suppress(*_INFERENCE_ERRORS):
            whole = onnx.version_converter.convert_version(whole, _OPSET_THAT_FOLLOWS_SHAPES)
    try:
        return _declared(onnx.shape_inference.infer_shapes(whole, data_prop=True).graph)
    except _INFERENCE_ERRORS:
        return _declared(graph)


def _dimension(name: str, axis: int, dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    """Every open axis gets a symbol, so that a Reshape can refer to it."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return f"{name}[{axis}]" if dimension.dim_param in ("", "?") else str(dimension.dim_param)


def known_types(model: Model, inputs: list[str], shaped: Container[str]) -> Types:
    """As the uncut model declares them, with inference if that leaves out any of `inputs`."""
    types = _declared(model.proto.graph)
    if all(name in types and (name in shaped or types[name].HasField("shape")) for name in inputs):
        return types
    return _inferred(model)


def shape_of(name: str, types: Types) -> list[Dimension]:
    if name not in types or not types[name].HasField("shape"):
        raise ValueError(
            f"the model does not tell how many axes {name!r} has; expected its shape, "
            f"as in inputs={{{name!r}: ['batch', 'tokens', 768]}}"
        )
    return [_dimension(name, *one) for one in enumerate(types[name].shape.dim)]


def dtype_of(model: Model, name: str, types: Types) -> str:
    if name in types:
        return dtype_named_by(types[name].elem_type)
    for node in model.nodes:
        values, _, zero_point = inputs_of(node, 3)
        if node.op_type == "DequantizeLinear" and values == name and model.is_constant(zero_point):
            return str(model.constant(zero_point).dtype)
    return "float32"
