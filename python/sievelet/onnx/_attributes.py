"""The attributes that the importer reads. Any other could change a result, so it is refused."""

from onnx import NodeProto, helper

from ._lowering import is_supported
from ._nodes import error_context, op_of

_GEMM = {"alpha", "beta", "transA", "transB"}
_NORM = {"axis", "epsilon", "stash_type"}  # the statistics are always float32
_WINDOW = {"auto_pad", "dilations", "kernel_shape", "pads", "strides"}
_AVERAGE_POOL = _WINDOW | {"ceil_mode", "count_include_pad"}  # which change no global pool
_READ: dict[str, set[str]] = {
    "AveragePool": _AVERAGE_POOL,
    "BatchNormalization": {"epsilon", "momentum"},  # the second concerns only training
    "Cast": {"to", "saturate", "round_mode"},  # the last two concern only float8
    "Clip": {"min", "max"},
    "Concat": {"axis"},
    "Conv": _WINDOW | {"group"},
    "ConvInteger": _WINDOW | {"group"},
    "DequantizeLinear": {"axis", "block_size", "output_dtype"},
    "Flatten": {"axis"},
    "Gather": {"axis"},
    "Gelu": {"approximate"},
    "Gemm": _GEMM,
    "LayerNormalization": _NORM,
    "LeakyRelu": {"alpha"},
    "MatMulInteger": set(),
    "MaxPool": _WINDOW | {"ceil_mode", "storage_order"},  # the last concerns only the indices
    "NonMaxSuppression": {"center_point_box"},
    "QLinearConv": _WINDOW | {"group"},
    "QLinearMatMul": set(),
    "QuantizeLinear": {"axis", "block_size", "output_dtype", "precision", "saturate"},
    "RMSNormalization": _NORM,
    "ReduceMean": {"axes", "keepdims", "noop_with_empty_axes"},
    "ReduceProd": {"axes", "keepdims", "noop_with_empty_axes"},
    "Reshape": {"allowzero"},
    "Shape": {"start", "end"},
    "SimplifiedLayerNormalization": _NORM,
    "Slice": {"axes", "starts", "ends"},
    "Softmax": {"axis"},
    "Squeeze": {"axes"},
    "Swish": {"alpha"},
    "Transpose": {"perm"},
    "Unsqueeze": {"axes"},
}
_READ_IN_CONTRIB: dict[str, set[str]] = {
    "DequantizeLinear": {"axis"},
    "FusedGemm": _GEMM | {"activation", "activation_alpha", "activation_beta", "activation_gamma"},
    "FusedMatMul": {"alpha", "transB"},
    # The accuracy level allows a kernel to be less exact, and asks for nothing.
    "MatMulNBits": {"K", "N", "bits", "block_size", "accuracy_level"},
    "QGemm": _GEMM - {"beta"},
    "QLinearAveragePool": _AVERAGE_POOL,
    "QLinearLeakyRelu": {"alpha"},
    "QLinearSoftmax": {"axis", "opset"},
    "QuantizeLinear": {"axis"},
    "QuickGelu": {"alpha"},
    "SkipLayerNormalization": {"epsilon"},
    "SkipSimplifiedLayerNormalization": {"epsilon"},
    "TransposeMatMul": {"alpha", "transB"},
}
_READ |= {f"com.microsoft.{op}": names for op, names in _READ_IN_CONTRIB.items()}
#: ONNX Runtime writes these out even where they are 0, and so ask for nothing.
_SWITCHES = {
    "channels_last",
    "training_mode",
    "transA",
    "transBatchA",
    "transBatchB",
    "weight_prepacked",
}


def check_attributes(node: NodeProto, is_expanded: bool) -> None:
    """Other nodes are refused whole, or run by ONNX's evaluator with all their attributes."""
    if op_of(node) not in _READ and not is_expanded and not is_supported(node):
        return
    read = _READ.get(op_of(node), set())
    with error_context(node):
        for one in node.attribute:
            is_off = one.name in _SWITCHES and helper.get_attribute_value(one) == 0
            if one.name not in read and not is_off:
                expected = f"only {sorted(read)}" if read else "none"
                raise ValueError(
                    f"the attribute {one.name!r} is not supported; expected {expected}"
                )
