"""Making ONNX models, quantizing them with ONNX Runtime, and running ONNX's reference on them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

from support import host, on

FORMS = ["dynamic", "QDQ", "QOperator"]


class Builder:
    """`Builder().Add("x", 1.0)` adds a node; numbers and arrays become initializers."""

    def __init__(self, opset=17):
        self.opset = opset
        self.nodes = []
        self.initializers = []

    def constant(self, value):
        name = f"c{len(self.initializers)}"
        array = np.array(value, np.float32) if isinstance(value, float) else np.array(value)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            name = f"{op.lower()}{len(self.nodes)}"
            names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
            results = [f"{name}:{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, names, results, name, **attributes))
            return results if outputs > 1 else results[0]

        return add

    def save(self, path, inputs, outputs, dtype="float32", **options):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            self.nodes,
            "test",
            [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            self.initializers,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} - {""}]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), path, **options)
        return path


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def quantize(source, target, form, feeds, **options):
    if form == "dynamic":
        options.pop("activation_type", None)
        quantization.quantize_dynamic(source, target, **options)
    else:
        options["quant_format"] = quantization.QuantFormat[form]
        quantization.quantize_static(source, target, _Calibration(feeds), **options)
    return target


def _expanded(node):
    """A `com.microsoft` node in plain operators, after ONNX Runtime's ContribOperators.md."""
    if node.domain != "com.microsoft":
        return [node]
    name = node.output[0]
    attributes = {
        a.name: helper.get_attribute_value(a) for a in node.attribute if a.name != "opset"
    }
    *operands, scale, zero_point = node.input
    nodes = []

    def add(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{name}#{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    if node.op_type == "QGemm":
        a = add("DequantizeLinear", *operands[:3])
        b = add("DequantizeLinear", *operands[3:6], axis=1 - attributes.get("transB", 0))
        bias = add("DequantizeLinear", operands[6], add("Mul", operands[1], operands[4]), axis=0)
        floats = add("Gemm", a, b, bias, beta=attributes.get("alpha", 1.0), **attributes)
    else:
        floats = [add("DequantizeLinear", *operands[i : i + 3]) for i in range(0, len(operands), 3)]
        floats = add(node.op_type.removeprefix("QLinear"), *floats, **attributes)
    return [*nodes, helper.make_node("QuantizeLinear", [floats, scale, zero_point], [name])]


def reference(model, feeds, outputs=None, opset=None):
    """Runs just the nodes between `feeds` and `outputs`. The evaluator's DequantizeLinear starts at
    opset 19, so quantized models are read as a later `opset`, where their nodes mean the same."""
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    outputs = outputs or [one.name for one in model.graph.output]
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output) - feeds.keys():
            nodes[:0] = _expanded(node)
            needed.update(node.input)
    ports = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, outputs))
    constants = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    opset = opset or next(one.version for one in model.opset_import if not one.domain)
    evaluator = ReferenceEvaluator(helper.make_graph(nodes, "", *ports, constants), {"": opset})
    return dict(zip(outputs, evaluator.run(None, feeds), strict=True))


def run(graph, feeds, **options):
    results = graph.run({name: on(graph.device, x) for name, x in feeds.items()}, **options)
    return {name: host(result) for name, result in results.items()}


def kernels(graph):
    return [line for line in graph.explain().splitlines() if line.startswith("kernel")]


def initializer(model, name):
    return next(numpy_helper.to_array(one) for one in model.graph.initializer if one.name == name)


def last_step(model, name):
    """The scale of the bytes from which a tensor is dequantized."""
    node = next(node for node in model.graph.node if name in node.output)
    assert node.op_type == "DequantizeLinear"
    return initializer(model, node.input[1]).item()
