"""Adding nodes to a `Graph`."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._arguments import (
    DTypeLike,
    choice,
    dtype_name,
    integer,
    number_or_array,
    optional_integer,
    optional_real,
    real,
)
from ._conv import Padding, Pair, geometry_of, kernel_of, pair_of
from ._detect import (
    Detections,
    check_graph_arguments,
    detect,
    detect_options,
    image_size_pairs,
    level_sizes,
)
from ._epilogue import GELUS
from ._frameworks import framework_of
from ._native import Activation
from ._nms import BOX_FORMATS, onnx_nms_options
from ._quantize import Axis, Quantized, axes_of, check_byte_type, scale_on, zero_point_on
from ._values import ABSENT, Dimension, Value
from ._weights import Weight

#: A value, or a number, array or `Quantized`, which becomes a constant.
Operand = Any


def check_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} is {text!r}; expected a str")
    text.encode()  # raises a ValueError for half a surrogate pair, which no file can hold
    return text


def _dimensions(shape: Sequence[Dimension]) -> list[int | str]:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise TypeError(f"shape is {shape!r}; expected a list of extents, symbols and None")
    return [
        check_text("shape", n) if isinstance(n, str) else -1 if n is None else integer("shape", n)
        for n in shape
    ]


def _grid_constant(name: str, given: Any, dtype: str) -> Any:
    """A scale or zero point in its proper type. A single one is a number, which runs faster."""
    if math.prod(np.shape(given)) == 1:
        return real(name, given if hasattr(given, "shape") else np.asarray(given))
    framework = framework_of(given)
    device = -1 if isinstance(given, Sequence) else _native.inspect(framework, name, given)[0]
    if name == "scale":
        return scale_on(device, framework, given)
    return zero_point_on(device, framework, given, dtype)


def _check_entries(name: str, shape: Sequence[Dimension], expected: list[Dimension]) -> None:
    """Axes of one may be there or not, as for `Quantized`."""
    given, wanted = ([n for n in each if n != 1] for each in (shape, expected))
    known = all(isinstance(n, int) for n in given + wanted)
    if known and given != wanted:
        wish = expected if expected else "one number, or an axis"
        raise ValueError(f"{name} has shape {list(shape)}; expected {wish}")


def _window(size: Sequence[int], stride: Pair, padding: Padding, dilation: Pair) -> dict[str, Any]:
    geometry = geometry_of(size, stride, padding, dilation)
    return {"stride": geometry[:2], "padding": geometry[2:6], "dilation": geometry[6:]}


class Builder:
    """The methods of `Graph` that add a node. Each checks what can be known before a call."""

    def __init__(self, graph: _native.Graph) -> None:
        self._graph = graph
        self._weights: list[Weight] = []  # they own their buffers

    def _id(self, name: str, operand: Operand) -> int:
        if isinstance(operand, Value):
            if operand._graph is not self:
                raise ValueError(f"{name} belongs to another graph; expected a value of this one")
            return operand._id
        operand = number_or_array(operand)
        if isinstance(operand, int | float):
            return self._add("number", {}, number=float(operand))._id
        if not isinstance(operand, Quantized) and not hasattr(operand, "__dlpack__"):
            kind = type(operand).__name__
            raise TypeError(f"{name} is a {kind}; expected a value, a number or an array")
        return self.constant(operand)._id

    def _add(
        self,
        op: str,
        inputs: dict[str, Operand],
        optional: dict[str, Operand] | None = None,
        **fields: Any,
    ) -> Value:
        ids = [self._id(name, operand) for name, operand in inputs.items()]
        ids += [ABSENT if v is None else self._id(name, v) for name, v in (optional or {}).items()]
        node = _native.Node(op, ids)
        for name, field in fields.items():
            if field is not None:
                setattr(node, name, field)
        return Value(self, self._graph.add(node))

    def _results(self, first: Value, count: int) -> list[Value]:
        return [Value(self, first._id + later) for later in range(count)]

    def _value(self, name: str, operand: Operand) -> Value:
        return Value(self, self._id(name, operand))

    def input(self, name: str, shape: Sequence[Dimension], dtype: DTypeLike = "float32") -> Value:
        """A new input. `shape` holds sizes, None for any size, and names that a call binds."""
        name = check_text("name", name)
        return self._add("input", {}, name=name, shape=_dimensions(shape), dtype=dtype_name(dtype))

    def constant(self, array: Any) -> Value:
        """Copies an array or a `Quantized` to the graph's device."""
        if isinstance(array, Quantized):
            if array.rotation:
                raise ValueError(f"array has rotation {array.rotation}; expected one without")
            return self.quantized(array.values, array.scale, array.zero_point, array.axis)
        return Value(self, self._graph.add_constant(framework_of(array), array))

    def label(self, value: Value, text: str) -> Value:
        """Names the node behind `value` in `explain` and in errors. Labels need not differ."""
        self._graph.set_label(self._id("value", value), check_text("text", text))
        return value

    def linear(
        self, x: Operand, w: Weight, bias: Operand = None, *, out_dtype: DTypeLike | None = None
    ) -> Value:
        """As `sievelet.linear`, for a weight without a gate."""
        return self._add("linear", {"x": x}, {"bias": bias}, **self._product(w, out_dtype))

    def _product(self, w: Weight, out_dtype: DTypeLike | None) -> dict[str, Any]:
        if not isinstance(w, Weight):
            raise TypeError(f"w is a {type(w).__name__}; expected a Weight, from sievelet.pack")
        index = self._graph.add_weight(w._packed)
        if index == len(self._weights):
            self._weights.append(w)
        return {"weight": index, "dtype": None if out_dtype is None else dtype_name(out_dtype)}

    def conv2d(
        self,
        x: Operand,
        w: Weight,
        bias: Operand = None,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        out_dtype: DTypeLike | None = None,
    ) -> Value:
        """As `sievelet.conv2d`."""
        fields = self._product(w, out_dtype) | _window(kernel_of(w), stride, padding, dilation)
        return self._add("conv2d", {"x": x}, {"bias": bias}, **fields)

    def max_pool2d(
        self,
        x: Operand,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Padding = 0,
        dilation: Pair = 1,
        ceil_mode: bool = False,
    ) -> Value:
        """As in PyTorch. A quantized value stays one."""
        size = pair_of("kernel_size", kernel_size)
        window = _window(size, size if stride is None else stride, padding, dilation)
        return self._add(
            "max_pool2d", {"x": x}, kernel_size=size, ceil_mode=bool(ceil_mode), **window
        )

    def global_average_pool(self, x: Operand) -> Value:
        """The mean of each channel of floats or of a quantized value, as `[B, C, 1, 1]` floats."""
        return self._add("global_average_pool", {"x": x})

    def add(self, a: Operand, b: Operand) -> Value:
        """`a + b`, with broadcasting."""
        return self._add("add", {"a": a, "b": b})

    def sub(self, a: Operand, b: Operand) -> Value:
        """`a - b`, with broadcasting."""
        return self._add("sub", {"a": a, "b": b})

    def mul(self, a: Operand, b: Operand) -> Value:
        """`a * b`, with broadcasting."""
        return self._add("mul", {"a": a, "b": b})

    def div(self, a: Operand, b: Operand) -> Value:
        """`a / b`, with broadcasting."""
        return self._add("div", {"a": a, "b": b})

    def minimum(self, a: Operand, b: Operand) -> Value:
        """The smaller of `a` and `b`, with broadcasting."""
        return self._add("minimum", {"a": a, "b": b})

    def maximum(self, a: Operand, b: Operand) -> Value:
        """The larger of `a` and `b`, with broadcasting."""
        return self._add("maximum", {"a": a, "b": b})

    def relu(self, x: Operand) -> Value:
        """`max(x, 0)`."""
        return self._add("activate", {"x": x}, activation=Activation.relu)

    def silu(self, x: Operand) -> Value:
        """`x * sigmoid(x)`."""
        return self._add("activate", {"x": x}, activation=Activation.silu)

    def sigmoid(self, x: Operand) -> Value:
        """`1 / (1 + exp(-x))`."""
        return self._add("activate", {"x": x}, activation=Activation.sigmoid)

    def tanh(self, x: Operand) -> Value:
        """The hyperbolic tangent of `x`."""
        return self._add("activate", {"x": x}, activation=Activation.tanh)

    def gelu(self, x: Operand, approximate: str = "none") -> Value:
        """PyTorch's GELU. `approximate` is "none" or "tanh"."""
        return self._add("activate", {"x": x}, activation=choice("approximate", approximate, GELUS))

    def leaky_relu(self, x: Operand, negative_slope: float = 0.01) -> Value:
        """`x` where it is positive, and `negative_slope * x` elsewhere."""
        return self._add("leaky_relu", {"x": x}, number=real("negative_slope", negative_slope))

    def clamp(self, x: Operand, min: float | None = None, max: float | None = None) -> Value:
        """Limits `x` to the range from `min` to `max`. None leaves that side open."""
        low = -math.inf if min is None else real("min", min)
        high = math.inf if max is None else real("max", max)
        return self._add("clamp", {"x": x}, low=low, high=high)

    def _lookup(self, x: Operand, table: Operand, first: int) -> Value:
        """`table[clamp(round(x) - first, 0, 255)]`: any function of one byte."""
        return self._add("lookup", {"x": x, "table": table}, low=float(first))

    def convert(self, x: Operand, dtype: DTypeLike) -> Value:
        """Rounds to another float type."""
        return self._add("convert", {"x": x}, dtype=dtype_name(dtype))

    def _grid(
        self, x: Value, scale: Any, zero_point: Any, axis: Axis, dtype: str
    ) -> dict[str, Operand]:
        """The inputs of a node with a grid, whose arrays are made to broadcast along `axis`."""
        check_byte_type("dtype", dtype)
        axes = axes_of(axis, x.shape)
        if list(axes) != sorted(axes):
            raise ValueError(f"axis is {axis}; expected axes in rising order")
        spread = [n if i in axes else 1 for i, n in enumerate(x.shape)]
        inputs: dict[str, Operand] = {"x": x}
        for name, given in (("scale", scale), ("zero_point", zero_point)):
            part = given if isinstance(given, Value) else _grid_constant(name, given, dtype)
            if isinstance(part, int | float) or (isinstance(part, Value) and not axes):
                inputs[name] = part
            else:
                _check_entries(name, part.shape, [x.shape[i] for i in axes])
                inputs[name] = self.reshape(part, spread)
        return inputs

    def quantize(
        self,
        x: Operand,
        scale: Any = None,
        zero_point: Any = None,
        *,
        axis: Axis = None,
        dtype: DTypeLike = "int8",
        symmetric: bool = True,
    ) -> Value:
        """As `sievelet.quantize`. The result carries its `scale` and `zero_point`."""
        x, dtype = self._value("x", x), dtype_name(dtype)
        if scale is not None:
            inputs = self._grid(x, scale, 0 if zero_point is None else zero_point, axis, dtype)
            return self._add("quantize", inputs, dtype=dtype)
        if zero_point is not None:
            raise ValueError("zero_point is given without a scale; expected both, or neither")
        axes = axes_of(axis, x.shape)
        return self._add(
            "quantize_dynamic", {"x": x}, axes=axes, dtype=dtype, symmetric=bool(symmetric)
        )

    def quantized(
        self, values: Operand, scale: Any = 1.0, zero_point: Any = 0, axis: Axis = None
    ) -> Value:
        """Gives int8 or uint8 `values` a scale and zero point, in place of any that they had."""
        q = self._value("values", values)
        check_byte_type("values", q.dtype)
        inputs = self._grid(q, scale, zero_point, axis, q.dtype)
        grid = (inputs["scale"], inputs["zero_point"])
        if all(isinstance(part, int | float) for part in grid) and grid == (q.scale, q.zero_point):
            return q
        return self._add("quantized", inputs)

    def dequantize(self, q: Operand, dtype: DTypeLike = "float32") -> Value:
        """As `sievelet.dequantize`."""
        q = self._value("q", q)
        check_byte_type("q", q.dtype)
        return self.convert(q, dtype)

    def layer_norm(
        self,
        x: Operand,
        weight: Operand = None,
        bias: Operand = None,
        *,
        eps: float = 1e-5,
        scale: Operand = None,
        shift: Operand = None,
    ) -> Value:
        """`(norm(x) * weight + bias) * (1 + scale) + shift`, over the last axis."""
        parameters = {"weight": weight, "bias": bias, "scale": scale, "shift": shift}
        return self._add("layer_norm", {"x": x}, parameters, number=real("eps", eps))

    def rms_norm(
        self,
        x: Operand,
        weight: Operand = None,
        bias: Operand = None,
        *,
        eps: float = 1e-5,
        scale: Operand = None,
        shift: Operand = None,
    ) -> Value:
        """As `layer_norm`, without subtracting the mean."""
        parameters = {"weight": weight, "bias": bias, "scale": scale, "shift": shift}
        return self._add("rms_norm", {"x": x}, parameters, number=real("eps", eps))

    def softmax(self, x: Operand, axis: int = -1) -> Value:
        """The softmax of `x` along `axis`."""
        return self._add("softmax", {"x": x}, axis=integer("axis", axis, bits=32))

    def reshape(self, x: Operand, shape: Sequence[Dimension]) -> Value:
        """`shape` holds extents, the inputs' symbols, and at most one -1 for the rest."""
        return self._add("reshape", {"x": x}, shape=_dimensions(shape))

    def slice(self, x: Operand, axis: int, begin: int, end: int) -> Value:
        """Positions `begin` up to `end` along one axis, without a copy."""
        bounds = {"begin": integer("begin", begin), "end": integer("end", end)}
        return self._add("slice", {"x": x}, None, axis=integer("axis", axis, bits=32), **bounds)

    def nms_padded(
        self,
        boxes: Operand,
        scores: Operand,
        iou_threshold: float,
        *,
        classes: Operand = None,
        counts: Operand = None,
        box_format: str = "xyxy",
        score_threshold: float | None = None,
        top_k: int | None = None,
        max_out: int | None = None,
    ) -> tuple[Value, Value]:
        """As `sievelet.nms_padded`: the indices, and their count."""
        options = _native.NmsOptions(
            real("iou_threshold", iou_threshold),
            choice("box_format", box_format, BOX_FORMATS),
            optional_real("score_threshold", score_threshold),
            optional_integer("top_k", top_k),
        )
        first = self._add(
            "nms",
            {"boxes": boxes, "scores": scores},
            {"classes": classes, "counts": counts},
            nms=options,
            max_out=optional_integer("max_out", max_out),
        )
        keep, count = self._results(first, 2)
        return keep, count

    def onnx_nms(
        self,
        boxes: Operand,
        scores: Operand,
        max_output_boxes_per_class: int = 0,
        iou_threshold: float = 0.0,
        score_threshold: float | None = None,
        center_point_box: int = 0,
    ) -> tuple[Value, Value]:
        """The rows of `sievelet.onnx_nms`, padded, and their count.

        If the rows are an output and their count is not, `run` waits for it and cuts them to size.
        """
        options = onnx_nms_options(
            max_output_boxes_per_class, iou_threshold, score_threshold, center_point_box
        )
        inputs = {"boxes": boxes, "scores": scores}
        first = self._add("onnx_nms", inputs, onnx_nms=_native.OnnxNmsOptions(*options))
        selected, count = self._results(first, 2)
        return selected, count

    def detect(
        self,
        boxes: Operand,
        scores: Operand,
        *,
        anchors: Operand = None,
        objectness: Operand = None,
        counts: Operand = None,
        levels: Sequence[int] | None = None,
        image_sizes: Any = None,
        max_out: int = 300,
        **keywords: Any,
    ) -> Detections:
        """As `sievelet.detect`, with its keywords. The fields of the result are values."""
        given = inspect.signature(detect).bind(boxes, scores, **keywords)
        given.apply_defaults()
        check_graph_arguments(given.arguments)
        options = detect_options(given.arguments)
        if isinstance(image_sizes, Sequence):
            pairs = image_size_pairs(image_sizes, options)
            image_sizes = np.array(pairs, np.float32) if pairs else None
        first = self._add(
            "detect",
            {"boxes": boxes, "scores": scores},
            {
                "anchors": anchors,
                "objectness": objectness,
                "counts": counts,
                "image_sizes": image_sizes,
            },
            detect=options,
            levels=level_sizes(levels),
            max_out=integer("max_out", max_out),
        )
        return Detections(*self._results(first, 5))
