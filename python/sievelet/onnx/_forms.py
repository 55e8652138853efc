"""Rules that bring the QOperator and dynamic forms to QDQ, so that one lowering serves all."""

import itertools
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ._model import Model, Replacement
from ._nodes import attribute, inputs_of, op_of

#: Nodes whose inputs are each bytes, a scale and a zero point, then the grid of the result.
_QLINEAR = {
    "QLinearMatMul": ("MatMul", 2),
    "com.microsoft.QLinearAdd": ("Add", 2),
    "com.microsoft.QLinearAveragePool": ("AveragePool", 1),
    "com.microsoft.QLinearGlobalAveragePool": ("GlobalAveragePool", 1),
    "com.microsoft.QLinearMul": ("Mul", 2),
    "com.microsoft.QLinearLeakyRelu": ("LeakyRelu", 1),
    "com.microsoft.QLinearSigmoid": ("Sigmoid", 1),
    "com.microsoft.QLinearSoftmax": ("Softmax", 1),
}
_RENAMED = {f"com.microsoft.{op}": op for op in ("DequantizeLinear", "Gelu", "QuantizeLinear")}
QOPERATOR_OPS = frozenset({*_QLINEAR, *_RENAMED, "QLinearConv", "com.microsoft.QGemm"})


def _attributes_of(node: NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def expand_fused_node(model: Model, node: NodeProto, new: Replacement) -> None:
    """Spells out a QOperator or `com.microsoft` node in ONNX's plain operators."""
    op = op_of(node)
    attributes = _attributes_of(node)
    if op in _RENAMED:
        new.add(_RENAMED[op], *node.input, **attributes)
    elif op == "com.microsoft.QGemm":
        _expand_qgemm(node, new)
    elif op == "QLinearConv":
        _expand_qlinear_conv(node, new)
    elif op in _QLINEAR:
        plain, count = _QLINEAR[op]
        *operands, scale, zero_point = inputs_of(node, 3 * count + 2)
        # A left operand may have a scale for each row, and a right one for each column.
        floats = [
            new.add("DequantizeLinear", *operands[3 * side : 3 * side + 3], axis=side - 2)
            for side in range(count)
        ]
        if plain == "Softmax":
            attributes.setdefault("axis", -1)
        _quantize_as(node, new, new.add(plain, *floats, **attributes), scale, zero_point)


def _quantize_as(node: NodeProto, new: Replacement, floats: str, scale: str, zero: str) -> None:
    """Without a zero point the bytes are of the first operand's type, which its own then tells."""
    own_zero = inputs_of(node, 3)[2]
    if not zero and not own_zero:
        raise ValueError("it has no zero points; expected one, which tells the type of the result")
    new.add("QuantizeLinear", floats, scale, zero or new.add("Sub", own_zero, own_zero))


def _float_bias(new: Replacement, bias: str, a_scale: str, b_scale: str) -> str:
    """From one in the units of the integer sums."""
    whole = new.add("Cast", bias, to=TensorProto.FLOAT)
    return new.add("Mul", whole, new.add("Mul", a_scale, b_scale))


def _expand_qlinear_conv(node: NodeProto, new: Replacement) -> None:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, bias = inputs_of(node, 9)
    operands = [
        new.add("DequantizeLinear", x, x_scale, x_zero),
        new.add("DequantizeLinear", w, w_scale, w_zero, axis=0),
    ]
    if bias:
        operands.append(_float_bias(new, bias, x_scale, w_scale))
    _quantize_as(node, new, new.add("Conv", *operands, **_attributes_of(node)), scale, zero_point)


def _expand_qgemm(node: NodeProto, new: Replacement) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero_point = inputs_of(node, 9)
    transposed = attribute(node, "transB", 0)
    operands = [
        new.add("DequantizeLinear", a, a_scale, a_zero),
        new.add("DequantizeLinear", b, b_scale, b_zero, axis=0 if transposed else 1),
    ]
    if bias:
        operands.append(_float_bias(new, bias, a_scale, b_scale))
    alpha = attribute(node, "alpha", 1.0)
    flags = {"transA": attribute(node, "transA", 0), "transB": transposed}
    floats = new.add("Gemm", *operands, alpha=alpha, beta=alpha, **flags)
    if scale:
        _quantize_as(node, new, floats, scale, zero_point)


def _quantizer_of(model: Model, name: str) -> NodeProto | None:
    """The QOperator form keeps a tensor as bytes, under a longer name."""
    return model.made_by(f"{name}_quantized", "QuantizeLinear")


def restore_floats(model: Model, names: list[str]) -> None:
    """Gives tensors that exist only as bytes their float names back."""
    for name in names:
        if not model.has(name) and (q := _quantizer_of(model, name)):
            inputs = [q.output[0], *q.input[1:]]
            model.append(helper.make_node("DequantizeLinear", inputs, [name], q.name, q.doc_string))


def quantize_from(model: Model, inputs: list[str]) -> None:
    """Has the bytes that stand for each of a part's inputs made from that input."""
    for name in inputs:
        if q := _quantizer_of(model, name):
            q.input[0] = name


def scaled(model: Model, new: Replacement, name: str, factor: float) -> str:
    if factor == 1:
        return name
    if not model.is_constant(name):
        return new.add("Mul", name, new.constant(np.float32(factor)))
    values = model.constant(name)  # the factor is float32 even where these are not
    return new.constant((values.astype(np.float32) * np.float32(factor)).astype(values.dtype))


def expand_gemm(model: Model, node: NodeProto, new: Replacement) -> None:
    if op_of(node) != "Gemm":
        return
    if attribute(node, "transA", 0):
        raise ValueError("transA is set; expected only the weight to be transposed")
    a, b, bias = inputs_of(node, 3)
    b = new.add("Transpose", b) if attribute(node, "transB", 0) else b
    product = scaled(model, new, new.add("MatMul", a, b), attribute(node, "alpha", 1.0))
    if bias:
        new.add("Add", product, scaled(model, new, bias, attribute(node, "beta", 1.0)))


def scale_integer_product(model: Model, node: NodeProto, new: Replacement) -> None:
    """`Cast(MatMulInteger(a, b)) * (a's scale * b's scale)` as a MatMul of dequantized operands.

    The same goes for ConvInteger.
    """
    if op_of(node) != "Mul":
        return
    for sums, factor in itertools.permutations(node.input):
        product, scales = _integer_product(model, sums), model.made_by(factor, "Mul")
        if not product or not scales:
            continue
        for a_scale, b_scale in itertools.permutations(scales.input):
            is_dynamic = model.made_by(a_scale, "DynamicQuantizeLinear")
            if (
                is_dynamic
                and model.is_constant(b_scale)
                and _scales_features(model, product, b_scale)
            ):
                return _multiply(new, product, a_scale, b_scale)


def _scales_features(model: Model, product: NodeProto, scale: str) -> bool:
    shape = model.constant(scale).shape
    if product.op_type == "MatMulInteger":
        return len(shape) <= 1
    return (
        all(n == 1 for axis, n in enumerate(shape, -len(shape)) if axis != -3) and len(shape) <= 4
    )


def expand_integer_product(model: Model, node: NodeProto, new: Replacement) -> None:
    """Any other `Cast(MatMulInteger(a, b))`, whose scales then stay steps of their own."""
    if product := _integer_product(model, node.output[0]):
        one = new.constant(np.float32(1))
        _multiply(new, product, one, one)


def expand_conv_integer(model: Model, node: NodeProto, new: Replacement) -> None:
    """A ConvInteger that is left gives its int32 sums, which only an output can take."""
    if op_of(node) == "ConvInteger":
        one = new.constant(np.float32(1))
        _multiply(new, node, one, one, gives_sums=True)


def _integer_product(model: Model, floats: str) -> NodeProto | None:
    cast = model.made_by(floats, "Cast")
    if cast is None or attribute(cast, "to") not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return None
    return model.made_by(cast.input[0], "MatMulInteger", "ConvInteger")


def _multiply(
    new: Replacement, product: NodeProto, a_scale: str, b_scale: str, **more: Any
) -> None:
    a, b, a_zero, b_zero = inputs_of(product, 4)
    op, a_axis, b_axis = ("Conv", 0, 0) if product.op_type == "ConvInteger" else ("MatMul", -2, -1)
    new.add(
        op,
        new.add("DequantizeLinear", a, a_scale, a_zero, axis=a_axis),
        new.add("DequantizeLinear", b, b_scale, b_zero, axis=b_axis),
        **_attributes_of(product),
        **more,
    )
    new.nodes[-1].name, new.nodes[-1].doc_string = product.name, product.doc_string
