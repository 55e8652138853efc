"""The nodes that ONNX Runtime's optimizer fuses, spelled out in ONNX's plain operators."""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto, helper

from .._arguments import Array
from ._forms import scaled
from ._model import Model, Replacement
from ._nodes import attribute, inputs_of, op_of


def _biased(new: Replacement, x: str, bias: str) -> str:
    return new.add("Add", x, bias) if bias else x


def _dynamic_quantize_matmul(model: Model, node: NodeProto, new: Replacement) -> None:
    a, b, b_scale, b_zero, bias = inputs_of(node, 5)
    x = new.add("DequantizeLinear", *new.add_with_results(3, "DynamicQuantizeLinear", a))
    weight = new.add("DequantizeLinear", b, b_scale, b_zero, axis=-1)
    _biased(new, new.add("MatMul", x, weight), bias)


def _matmul_integer_to_float(model: Model, node: NodeProto, new: Replacement) -> None:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = inputs_of(node, 7)
    # The optimizer takes the scales in the order of the Mul that it found them in.
    if model.is_constant(a_scale) and not model.is_constant(b_scale):
        a_scale, b_scale = b_scale, a_scale
    x = new.add("DequantizeLinear", a, a_scale, a_zero, axis=-2)
    weight = new.add("DequantizeLinear", b, b_scale, b_zero, axis=-1)
    _biased(new, new.add("MatMul", x, weight), bias)


def _fused_matmul(model: Model, node: NodeProto, new: Replacement) -> None:
    a, b = inputs_of(node, 2)
    b = new.add("Transpose", b) if attribute(node, "transB", 0) else b
    scaled(model, new, new.add("MatMul", a, b), attribute(node, "alpha", 1.0))


def _fused_gemm(model: Model, node: NodeProto, new: Replacement) -> None:
    given = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    activation = attribute(node, "activation", b"Identity").decode()
    own = {name: value for name, value in given.items() if not name.startswith("activation")}
    parameters = {n.removeprefix("activation_"): v for n, v in given.items() if "_" in n}
    new.add(activation, new.add("Gemm", *node.input, **own), **parameters)


def _gemm_fast_gelu(model: Model, node: NodeProto, new: Replacement) -> None:
    x, weight, bias = inputs_of(node, 3)
    new.add("Gelu", _biased(new, new.add("MatMul", x, weight), bias), approximate="tanh")


def _fast_gelu(model: Model, node: NodeProto, new: Replacement) -> None:
    new.add("Gelu", _biased(new, *inputs_of(node, 2)), approximate="tanh")


def _bias_gelu(model: Model, node: NodeProto, new: Replacement) -> None:
    new.add("Gelu", _biased(new, *inputs_of(node, 2)))


def _bias_add(model: Model, node: NodeProto, new: Replacement) -> None:
    new.add("Sum", *inputs_of(node, 3))


def _quick_gelu(model: Model, node: NodeProto, new: Replacement) -> None:
    new.add("Swish", *inputs_of(node, 1), alpha=attribute(node, "alpha", 1.702))


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    """Each byte holds several numbers, the first in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return ((packed.reshape(rows, -1, 1) >> shifts) & (2**bits - 1)).reshape(rows, -1)


def _matmul_nbits(model: Model, node: NodeProto, new: Replacement) -> None:
    """A weight `[N, K]` of few bits, with a scale and a zero point for each block along K."""
    a, b, scales, zero_points, groups, bias = inputs_of(node, 6)
    n, k, block = (attribute(node, name, 0) for name in ("N", "K", "block_size"))
    bits = attribute(node, "bits", 4)
    if groups or bits not in (2, 4, 8):
        raise ValueError("expected 2, 4 or 8 bits, and no g_idx")
    scale = model.constant(scales).reshape(n, -1, 1)
    zero = model.constant(zero_points) if zero_points else np.full(scale.shape, 2.0 ** (bits - 1))
    if zero.dtype == np.uint8:
        zero = _unpacked(zero, n, bits)[:, : scale.shape[1]]
    whole = _unpacked(model.constant(b), n, bits).reshape(n, -1, block).astype(np.float32)
    weight = (whole - zero.reshape(scale.shape).astype(np.float32)) * scale
    matrix = new.constant(weight.reshape(n, -1)[:, :k].T.astype(scale.dtype))
    _biased(new, new.add("MatMul", a, matrix), bias)


_EXPANSIONS: dict[str, Callable[[Model, NodeProto, Replacement], None]] = {
    "com.microsoft.BiasAdd": _bias_add,
    "com.microsoft.BiasGelu": _bias_gelu,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.FastGelu": _fast_gelu,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.GemmFastGelu": _gemm_fast_gelu,
    "com.microsoft.MatMulIntegerToFloat": _matmul_integer_to_float,
    "com.microsoft.MatMulNBits": _matmul_nbits,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.TransposeMatMul": _fused_matmul,
}
OPTIMIZED_OPS = frozenset(_EXPANSIONS)


def expand_optimized_node(model: Model, node: NodeProto, new: Replacement) -> None:
    if op_of(node) in _EXPANSIONS:
        _EXPANSIONS[op_of(node)](model, node, new)
