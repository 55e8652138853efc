"""Recognising GELU and SiLU, which ONNX spells as patterns of smaller operators."""

import itertools
import math

from onnx import NodeProto

from ._model import Model, Replacement
from ._nodes import op_of

#: Constants may have been rounded to float16.
_TOLERANCE = 2e-4


def _is_near(value: float | None, expected: float) -> bool:
    return value is not None and math.isclose(value, expected, rel_tol=_TOLERANCE)


def _factors(model: Model, name: str, leaves: list[str], depth: int = 3) -> tuple[float, list[str]]:
    """A tensor as a number times other tensors, however its products are grouped."""
    if (number := model.scalar(name)) is not None:
        return number, []
    is_leaf = name in leaves or depth == 0 or model.is_constant(name)
    node = None if is_leaf else model.made_by(name, "Mul", "Div", "Pow")
    if node is not None:
        (a, left), (b, right) = (_factors(model, one, leaves, depth - 1) for one in node.input)
        if node.op_type == "Mul":
            return a * b, left + right
        if node.op_type == "Div" and b and not right:
            return a / b, left
        if node.op_type == "Pow" and (a, b, right) == (1, 3, []):
            return 1, left * 3
    return 1, [name]


def _is_product(model: Model, name: str, number: float, tensors: list[str]) -> bool:
    found, factors = _factors(model, name, tensors)
    return _is_near(found, number) and sorted(factors) == sorted(tensors)


def _unscaled(model: Model, name: str, number: float) -> str | None:
    """The x of which a tensor is `number * x`."""
    node = model.made_by(name, "Mul", "Div")
    return (
        next((x for x in node.input if _is_product(model, name, number, [x])), None)
        if node
        else None
    )


def _gelu_input(model: Model, curve: NodeProto) -> str | None:
    """The x of `erf(x / sqrt(2))`, or of `tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))`."""
    if curve.op_type == "Erf":
        return _unscaled(model, curve.input[0], math.sqrt(0.5))
    total = model.made_by(_unscaled(model, curve.input[0], math.sqrt(2 / math.pi)) or "", "Add")
    for x, cubic in itertools.permutations(total.input if total else [], 2):
        if _is_product(model, cubic, 0.044715, [x] * 3):
            return str(x)
    return None


class ActivationFinder:
    """A rule. It notes each factor that would make an activation of some x, and waits for x."""

    def __init__(self) -> None:
        #: For each such factor: x, and GELU's `approximate`.
        self._gates: dict[str, tuple[str, str]] = {}

    def __call__(self, model: Model, node: NodeProto, new: Replacement) -> None:
        if op_of(node) == "Add":
            self._note_gate(model, node)
        elif op_of(node) in ("Mul", "Div"):
            self._replace_product(model, node, new)

    def _note_gate(self, model: Model, node: NodeProto) -> None:
        for one, other in itertools.permutations(node.input):
            curve = model.made_by(other, "Erf", "Tanh")
            if curve and _is_near(model.scalar(one), 1) and (x := _gelu_input(model, curve)):
                self._gates[node.output[0]] = x, "none" if curve.op_type == "Erf" else "tanh"

    def _replace_product(self, model: Model, node: NodeProto, new: Replacement) -> None:
        result = node.output[0]
        for x, other in itertools.permutations(node.input):
            sigmoid = model.made_by(other, "Sigmoid")
            if node.op_type == "Mul" and sigmoid and sigmoid.input[0] == x:
                new.add("Swish", x)
                return
        for gate in _factors(model, result, [])[1]:
            x, approximate = self._gates.get(gate, ("", ""))
            if x and _is_product(model, result, 0.5, [x, gate]):
                new.add("Gelu", x, approximate=approximate)
                return
