"""Functions of one byte, as tables.

ONNX Runtime puts quantize pairs inside the pattern of GELU, so what is left is not GELU. But it
depends on a single quantized tensor, which has 256 values. A table of them is exact, and one step.
"""

import dataclasses

import numpy as np
from onnx import NodeProto

from .._arguments import Array
from ._constants import evaluate
from ._lowering import LOOKUP, is_supported
from ._model import Model, Replacement
from ._nodes import BYTE_TYPES, ELEMENTWISE_OPS, GRID_OPS, inputs_of, op_of


@dataclasses.dataclass(frozen=True)
class _Function:
    #: The DequantizeLinear node that first reads the bytes.
    root: NodeProto
    #: For each byte in rising order.
    values: Array
    #: Whether an epilogue's other steps could not compute it, or not from one running value.
    needs_table: bool


class Tabulator:
    """A rule. It replaces every node that needs a table; those inside a pattern then fall away."""

    def __init__(self) -> None:
        self._functions: dict[str, _Function] = {}

    def __call__(self, model: Model, node: NodeProto, new: Replacement) -> None:
        function = self._function_of(model, node) if op_of(node) in ELEMENTWISE_OPS else None
        if function is None:
            return
        self._functions[node.output[0]] = function
        is_float32 = function.values.dtype == np.float32
        if function.needs_table and is_float32 and op_of(node) not in GRID_OPS:
            _, scale, zero_point = function.root.input
            zero = model.constant(zero_point)
            steps = new.add("Div", function.root.output[0], scale)
            first = int(np.iinfo(zero.dtype).min) - int(zero.item())
            new.add(LOOKUP, steps, new.constant(function.values), first=first)

    def _function_of(self, model: Model, node: NodeProto) -> _Function | None:
        varying = [name for name in node.input if name and not model.is_constant(name)]
        known = [self._functions[name] for name in varying if name in self._functions]
        if len(known) == len(varying) and len({f.root.input[0] for f in known}) == 1:
            arguments = {name: self._functions[name].values for name in varying}
            needs_table = len(known) > 1 or not is_supported(node) or known[0].needs_table
            root = known[0].root
        elif (every_byte := _every_byte(model, node)) is not None and varying == [node.input[0]]:
            arguments, needs_table, root = {varying[0]: every_byte}, False, node
        else:
            return None
        constants = {name for name in node.input if name} - arguments.keys()
        if any(model.scalar(name) is None for name in constants):
            return None
        arguments.update((name, model.constant(name).reshape(())) for name in constants)
        return _Function(root, evaluate(node, arguments, model.opset), needs_table)


def _every_byte(model: Model, node: NodeProto) -> Array | None:
    """What a DequantizeLinear may read, if it has a zero point to tell the type."""
    zero_point = inputs_of(node, 3)[2]
    if op_of(node) != "DequantizeLinear" or not model.is_constant(zero_point):
        return None
    dtype = model.constant(zero_point).dtype
    return (
        (np.arange(256) + np.iinfo(dtype).min).astype(dtype) if dtype.name in BYTE_TYPES else None
    )
