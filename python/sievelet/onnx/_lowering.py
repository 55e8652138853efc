"""From QDQ nodes to those of a `Graph`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from .._arguments import Array
from .._graph import Graph
from .._values import Dimension, Value
from . import _extents
from ._model import Model
from ._nodes import BYTE_TYPES, attribute, describe, dtype_named_by, error_context, inputs_of, op_of
from ._norms import NORM
from ._shapes import flattened, new_shape
from ._weights import Weights
from ._windows import check_covers_image, check_image, numbers_in, window_of

#: Our own operator `(x, table)`, with the attribute `first`.
LOOKUP = "sievelet.Lookup"

_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_BINARY = {"Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Div": "div"}
_BINARY |= {"Min": "minimum", "Max": "maximum"}
_UNARY = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}


@dataclasses.dataclass(frozen=True)
class _Dequantized:
    """Floats that are never stored, since products and steps read the bytes themselves."""

    bytes: Value
    dtype: str
    axis: int | None


@dataclasses.dataclass(frozen=True)
class _Selection:
    """The rows of NonMaxSuppression, which are only cut to size as they leave the graph."""

    padded: Value


_Result = Value | _Dequantized | _Selection


def _type_in(node: NodeProto, name: str) -> str | None:
    """An attribute that holds an element type, where 0 leaves it open."""
    return dtype_named_by(number) if (number := attribute(node, name)) else None


class Lowering:
    def __init__(self, model: Model, graph: Graph) -> None:
        self._model = model
        self._graph = graph
        self._weights = Weights(model, graph.device)
        self._results: dict[str, _Result] = {}
        self._shapes: dict[str, Array] = {}

    def add_input(self, name: str, shape: Sequence[Dimension], dtype: str) -> None:
        try:
            self._results[name] = self._graph.input(name, shape, dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the input {name!r}: {error}") from None

    def add(self, node: NodeProto) -> None:
        if self._model.is_constant(node.output[0]):
            return
        with error_context(node):
            if self._model.is_shape(node.output[0]):
                self._shapes[node.output[0]] = self._shape(node)
                return
            result = self._results.setdefault(node.output[0], _HANDLERS[op_of(node)](self, node))
        if isinstance(result, Value) and op_of(node) not in ("Identity", "QuantizeLinear"):
            self._graph.label(result, node.name)

    def output(self, name: str, dtype: str | None) -> Value:
        result = self._results.get(name)
        value = result.padded if isinstance(result, _Selection) else self._stored(name)
        differs = dtype in _FLOAT_TYPES and value.dtype != dtype
        return self._graph.convert(value, dtype) if differs else value

    def _known(self, name: str) -> Array:
        return self._shapes[name] if name in self._shapes else self._model.constant(name)

    def _shape(self, node: NodeProto) -> Array:
        if node.op_type != "Shape":
            arguments = [self._known(name) for name in node.input if name]
            return _extents.compute(node, arguments, self._model.opset)
        x = self._results.get(node.input[0])
        value = x.bytes if isinstance(x, _Dequantized) else self._stored(node.input[0])
        return _extents.shape_tensor(node, value)

    def _stored(self, name: str) -> Value:
        """A tensor in memory, with the type that ONNX gives it."""
        if name not in self._results:
            array = self._known(name)
            array = _extents.as_integers(name, array) if name in self._shapes else array
            self._results[name] = self._graph.label(self._graph.constant(array), name)
        result = self._results[name]
        if isinstance(result, _Selection):
            raise ValueError(
                f"it reads {name!r}, from NonMaxSuppression; expected that as an output"
            )
        if isinstance(result, _Dequantized):
            return self._graph.dequantize(result.bytes, result.dtype)
        return result

    def _floats(self, name: str) -> Value:
        """A tensor as a step can read it."""
        result = self._results.get(name)
        if isinstance(result, _Dequantized):
            return result.bytes
        value = self._stored(name)
        if value.dtype not in _FLOAT_TYPES:
            raise ValueError(f"{name!r} is {value.dtype}; expected float32, float16 or bfloat16")
        return value

    def _parameter(self, name: str, default: float | None = None) -> Any:
        """A constant of one element as a number, another as an array, or else a value."""
        if not name:
            return default
        if not self._model.is_constant(name):
            return self._stored(name)
        array = self._model.constant(name)
        return array.item() if array.size == 1 else array

    def _dtype(self, name: str) -> str:
        is_constant = self._model.is_constant(name)
        return str((self._model.constant(name) if is_constant else self._stored(name)).dtype)

    def _number(self, name: str, default: float | None = None) -> Any:
        return self._model.constant(name).item() if name else default

    def _identity(self, node: NodeProto) -> _Result:
        return self._results[node.input[0]]

    def _binary(self, node: NodeProto) -> Value:
        numbers = {name: self._model.scalar(name) for name in node.input}
        arrays = {name: self._floats(name) for name, number in numbers.items() if number is None}
        if not any(array.shape for array in arrays.values()):  # a [1] would add an axis to these
            arrays = {name: self._floats(name) for name in node.input}
        if len(node.input) == 1:
            return self._stored(node.input[0])
        operands: list[Any] = [arrays.get(name, numbers[name]) for name in node.input]
        result: Value = functools.reduce(getattr(self._graph, _BINARY[node.op_type]), operands)
        return result

    def _unary(self, node: NodeProto) -> Value:
        step: Callable[[Value], Value] = getattr(self._graph, _UNARY[node.op_type])
        return step(self._floats(node.input[0]))

    def _neg(self, node: NodeProto) -> Value:
        return -self._floats(node.input[0])

    def _gelu(self, node: NodeProto) -> Value:
        approximate = attribute(node, "approximate", b"none").decode()
        return self._graph.gelu(self._floats(node.input[0]), approximate)

    def _swish(self, node: NodeProto) -> Value:
        x, alpha = self._floats(node.input[0]), float(attribute(node, "alpha", 1.0))
        if alpha == 1:
            return self._graph.silu(x)
        if x.dtype == "float16" or not 0.5 <= alpha <= 2:  # x * alpha could leave the type's range
            return x * self._graph.sigmoid(x * alpha)
        return self._graph.silu(x * alpha) * (1 / alpha)  # reads x once, so it joins x's kernel

    def _leaky_relu(self, node: NodeProto) -> Value:
        return self._graph.leaky_relu(self._floats(node.input[0]), attribute(node, "alpha", 0.01))

    def _clip(self, node: NodeProto) -> Value:
        x, low, high = inputs_of(node, 3)
        lowest = self._number(low, attribute(node, "min", -np.inf))
        highest = self._number(high, attribute(node, "max", np.inf))
        return self._graph.clamp(self._floats(x), min(lowest, highest), highest)

    def _lookup(self, node: NodeProto) -> Value:
        x, table = node.input
        return self._graph._lookup(self._floats(x), self._stored(table), attribute(node, "first"))

    def _cast(self, node: NodeProto) -> Value:
        x, dtype = self._stored(node.input[0]), dtype_named_by(attribute(node, "to"))
        if x.dtype == dtype:
            return x
        return self._graph.convert(self._graph.quantized(x) if x.dtype in BYTE_TYPES else x, dtype)

    def _grid(self, node: NodeProto, x: Value) -> tuple[Any, Any, int | None]:
        """The scale, the zero point and the axis along which they vary, if they do."""
        if attribute(node, "block_size", 0):
            raise ValueError("it has a block_size; expected one scale, or one along an axis")
        _, scale, zero_point = inputs_of(node, 3)
        grid = self._parameter(scale), self._parameter(zero_point, 0)
        varies = any(n != 1 for part in grid for n in getattr(part, "shape", ()))
        return *grid, attribute(node, "axis", 1) % max(1, len(x.shape)) if varies else None

    def _quantize(self, node: NodeProto) -> Value:
        name, _, zero_point = inputs_of(node, 3)
        x = self._floats(name)
        scale, zero, axis = self._grid(node, x)
        if (precision := _type_in(node, "precision")) not in (None, "float32"):
            raise ValueError(f"precision is {precision}; expected float32, in which we divide")
        asked = _type_in(node, "output_dtype")
        dtype = self._dtype(zero_point) if zero_point else asked or "uint8"
        if asked not in (None, dtype):
            raise ValueError(f"output_dtype is {asked}; expected the zero point's type, {dtype}")
        if axis is None and (x.dtype, x.scale, x.zero_point) == (dtype, scale, zero):
            return x  # as round a Reshape: the very bytes that were dequantized
        q = self._graph.quantize(x, scale, zero, axis=axis, dtype=dtype)
        return self._graph.label(q, node.name)

    def _dequantize(self, node: NodeProto) -> _Dequantized:
        q = self._stored(node.input[0])
        dtype = _type_in(node, "output_dtype") or self._dtype(node.input[1])
        if dtype not in _FLOAT_TYPES:
            raise ValueError(f"output_dtype is {dtype}; expected float32, float16 or bfloat16")
        source = self._model.made_by(node.input[0], "DynamicQuantizeLinear")
        if source is not None and source.output == node.input:
            return _Dequantized(q, dtype, None)
        scale, zero, axis = self._grid(node, q)
        return _Dequantized(self._graph.quantized(q, scale, zero, axis), dtype, axis)

    def _dynamic_quantize(self, node: NodeProto) -> Value:
        q = self._graph.quantize(self._stored(node.input[0]), dtype="uint8", symmetric=False)
        grid: list[Any] = [q.scale, q.zero_point]
        for name, part in zip(node.output[1:], grid, strict=True):
            self._results.setdefault(name, part)
        return q

    def _matmul(self, node: NodeProto) -> Value:
        a, b = node.input
        x = self._results.get(a)
        is_quantized = isinstance(x, _Dequantized) and x.axis != len(x.bytes.shape) - 1
        if is_quantized and (weight := self._weights.integers(b)):
            return self._graph.linear(self._floats(a), weight)
        # Quantizing what the model leaves in floats would change its results.
        weight, floats = self._weights.floats(b), self._stored(a)
        if floats.dtype in _FLOAT_TYPES and floats.dtype != weight.dtype:
            floats = self._graph.convert(floats, weight.dtype)
        return self._graph.linear(floats, weight)

    def _conv(self, node: NodeProto) -> Value:
        x, w, bias = inputs_of(node, 3)
        if (groups := attribute(node, "group", 1)) != 1:
            raise ValueError(
                f"group is {groups}; expected 1, since only dense convolutions run here"
            )
        weight, images = self._weights.filter(w), self._results.get(x)
        if not isinstance(images, _Dequantized):
            raise ValueError(f"its input {x!r} is not quantized; expected a quantized model")
        return self._graph.conv2d(
            images.bytes,
            weight,
            self._stored(bias) if bias else None,
            out_dtype="int32" if attribute(node, "gives_sums") else None,
            **window_of(node, images.bytes.shape, weight.shape[2:]),
        )

    def _max_pool(self, node: NodeProto) -> _Result:
        if any(node.output[1:]):
            raise ValueError("it gives its indices too; expected only the values")
        size, ceil_mode = numbers_in(node, "kernel_shape", [1, 1]), attribute(node, "ceil_mode", 0)

        def pooled(x: Value) -> Value:
            window = window_of(node, x.shape, size)
            return self._graph.label(
                self._graph.max_pool2d(x, size, ceil_mode=ceil_mode, **window), node.name
            )

        return self._on_bytes(node.input[0], pooled)

    def _average_pool(self, node: NodeProto) -> Value:
        x = self._floats(node.input[0])
        if node.op_type == "AveragePool":
            check_covers_image(node, x.shape)
        check_image(x.shape)
        return self._graph.global_average_pool(x)

    def _reduce_mean(self, node: NodeProto) -> Value:
        name, given = inputs_of(node, 2)
        x, axes = (
            self._floats(name),
            self._known(given).tolist() if given else attribute(node, "axes"),
        )
        if len(x.shape) != 4 or sorted(axis % 4 for axis in axes or ()) != [2, 3]:
            raise ValueError(
                f"a mean over the axes {axes} of {list(x.shape)} is not supported; expected one "
                "over the height and width of images, or within a norm"
            )
        means = self._graph.global_average_pool(x)
        return means if attribute(node, "keepdims", 1) else self._graph.reshape(means, x.shape[:2])

    def _batch_norm(self, node: NodeProto) -> Value:
        x = self._floats(node.input[0])
        gain, bias, mean, variance = (
            self._model.constant(name).astype(float) for name in node.input[1:]
        )
        factor = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        dtype = np.float16 if x.dtype == "float16" else np.float32
        shape = (-1, *[1] * (len(x.shape) - 2))
        times, plus = (one.astype(dtype).reshape(shape) for one in (factor, bias - mean * factor))
        return self._graph.add(self._graph.mul(x, times), plus)

    def _softmax(self, node: NodeProto) -> Value:
        graph, x = self._graph, self._stored(node.input[0])
        flattens = attribute(node, "opset", self._model.opset) < 13
        axis = attribute(node, "axis", 1 if flattens else -1)
        if not flattens or axis in (-1, len(x.shape) - 1):
            return graph.softmax(x, axis)
        return graph.reshape(graph.softmax(graph.reshape(x, flattened(x.shape, axis))), x.shape)

    def _norm(self, node: NodeProto) -> Value:
        graph, (x, *parameters) = self._graph, inputs_of(node, 3)
        norm = graph.rms_norm if attribute(node, "rms") else graph.layer_norm
        rows, axis, eps = self._stored(x), attribute(node, "axis"), attribute(node, "epsilon")
        weight, bias = (self._stored(name) if name else None for name in parameters)
        if axis in (-1, len(rows.shape) - 1):
            return norm(rows, weight, bias, eps=eps)
        if attribute(node, "is_last"):
            raise ValueError(f"it is a norm over axis {axis}; expected the last axis")
        flat = graph.reshape(rows, flattened(rows.shape, axis))
        y = graph.reshape(norm(flat, eps=eps), rows.shape)
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    def _reshape(self, node: NodeProto) -> _Result:
        second = inputs_of(node, 2)[1]
        argument = self._known(second) if second else None
        return self._on_bytes(
            node.input[0], lambda x: self._graph.reshape(x, new_shape(node, x, argument))
        )

    def _on_bytes(self, name: str, select: Callable[[Value], Value]) -> _Result:
        """What only moves or picks elements can do that before they are dequantized."""
        source = self._results.get(name)
        if isinstance(source, _Dequantized) and source.axis is None:
            return dataclasses.replace(source, bytes=select(source.bytes))
        return select(self._stored(name))

    def _nms(self, node: NodeProto) -> _Selection:
        boxes, scores, most, iou_threshold, score_threshold = inputs_of(node, 5)
        padded, _ = self._graph.onnx_nms(
            self._stored(boxes),
            self._stored(scores),
            self._number(most, 0),
            self._number(iou_threshold, 0),
            self._number(score_threshold),
            attribute(node, "center_point_box", 0),
        )
        return _Selection(self._graph.label(padded, node.name))


_HANDLERS: dict[str, Callable[[Lowering, NodeProto], _Result]] = {
    **dict.fromkeys(_BINARY, Lowering._binary),
    **dict.fromkeys(_UNARY, Lowering._unary),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), Lowering._reshape),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), Lowering._average_pool),
    "BatchNormalization": Lowering._batch_norm,
    "Cast": Lowering._cast,
    "Clip": Lowering._clip,
    "Conv": Lowering._conv,
    "DequantizeLinear": Lowering._dequantize,
    "DynamicQuantizeLinear": Lowering._dynamic_quantize,
    "Gelu": Lowering._gelu,
    "Identity": Lowering._identity,
    "LeakyRelu": Lowering._leaky_relu,
    "MatMul": Lowering._matmul,
    "MaxPool": Lowering._max_pool,
    "Neg": Lowering._neg,
    "NonMaxSuppression": Lowering._nms,
    "QuantizeLinear": Lowering._quantize,
    "ReduceMean": Lowering._reduce_mean,
    "Softmax": Lowering._softmax,
    "Swish": Lowering._swish,
    LOOKUP: Lowering._lookup,
    NORM: Lowering._norm,
}


def is_supported(node: NodeProto) -> bool:
    return op_of(node) in _HANDLERS


def check_supported(model: Model) -> None:
    """Names the first node that is not, and the types of the others, before anything is packed."""
    computed = (n for n in model.nodes if not model.is_constant(n.output[0]))
    nodes = [n for n in computed if not is_supported(n) and not model.is_shape(n.output[0])]
    if not nodes:
        return
    others = sorted({node.doc_string for node in nodes} - {nodes[0].doc_string})
    raise ValueError(
        f"{describe(nodes[0])} is not supported"
        + (f", nor are its nodes of the types {others}" if others else "")
        + "; expected inputs and outputs that leave out such nodes"
    )
