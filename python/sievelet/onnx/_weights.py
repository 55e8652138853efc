"""The right side of a MatMul, or the filter of a Conv, as a `Weight`."""

from onnx import NodeProto

from .._arguments import Array
from .._quantize import Quantized
from .._weights import Weight, pack
from ._model import Model
from ._nodes import BYTE_TYPES, attribute, inputs_of, op_of


class Weights:
    """Packs each matrix once, however many nodes dequantize or transpose it."""

    def __init__(self, model: Model, device: str) -> None:
        self._model = model
        self._device = device
        self._packed: dict[object, Weight | None] = {}
        self._origins: dict[str, tuple[str, bool]] = {}
        for node in model.nodes:
            if op_of(node) in ("Transpose", "Identity"):
                name, flipped = self._untransposed(node.input[0])
                flips = node.op_type == "Transpose" and attribute(node, "perm", [1, 0]) != [0, 1]
                self._origins[node.output[0]] = name, flipped ^ flips

    def _untransposed(self, name: str) -> tuple[str, bool]:
        """The tensor behind any Transpose, and whether that is `[N, K]` in place of `[K, N]`."""
        return self._origins.get(name, (name, False))

    def floats(self, name: str) -> Weight:
        name, flipped = key = self._untransposed(name)
        if (weight := self._packed.get(key)) is None:
            weight = self._packed[key] = pack(self._matrix(name, flipped), device=self._device)
        return weight

    def integers(self, name: str) -> Weight | None:
        """None unless it is dequantized from bytes, with one grid for the whole or for each N."""
        name, flipped = self._untransposed(name)
        node = self._model.made_by(name, "DequantizeLinear")
        if node is None or attribute(node, "block_size", 0):
            return None
        key = (*inputs_of(node, 3), attribute(node, "axis", 1) % 2, flipped)
        if key not in self._packed:
            self._packed[key] = self._pack_integers(node, flipped)
        return self._packed[key]

    def filter(self, name: str) -> Weight:
        node = self._model.made_by(self._untransposed(name)[0], "DequantizeLinear")
        is_plain = node and not attribute(node, "block_size", 0) and not self._untransposed(name)[1]
        if node is None or not is_plain:
            raise ValueError(f"its weight {name!r} is not quantized; expected a quantized model")
        key = (*inputs_of(node, 3), attribute(node, "axis", 1) % 4)
        if (weight := self._packed.get(key)) is None:
            values, *grid = (self._model.constant(one) for one in node.input if one)
            if values.ndim != 4 or values.dtype.name not in BYTE_TYPES:
                found = f"{values.dtype} of shape {list(values.shape)}"
                raise ValueError(f"its weight is {found}; expected int8 or uint8, [N, C, R, S]")
            if key[-1] != 0 and any(part.size > 1 for part in grid):
                raise ValueError(f"its weight has scales along axis {key[-1]}; expected axis 0")
            scale, zero_point = [*(part.reshape(-1) for part in grid), 0][:2]
            quantized = Quantized(values, scale, zero_point, axis=0)
            weight = self._packed[key] = pack(quantized, device=self._device)
        return weight

    def _pack_integers(self, node: NodeProto, flipped: bool) -> Weight | None:
        values = self._matrix(node.input[0], flipped)
        grid = [self._model.constant(name).reshape(-1) for name in node.input[1:] if name]
        along_depth = attribute(node, "axis", 1) % 2 == int(flipped)
        if values.dtype.name not in BYTE_TYPES or (along_depth and any(p.size > 1 for p in grid)):
            return None
        scale, zero_point = [*grid, 0][:2]
        return pack(Quantized(values, scale, zero_point, axis=0), device=self._device)

    def _matrix(self, name: str, flipped: bool) -> Array:
        values = self._model.constant(name)
        if values.ndim != 2:
            raise ValueError(f"{name!r} has shape {list(values.shape)}; expected a matrix")
        return values if flipped else values.T
