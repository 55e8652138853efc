"""The elementwise work that is fused into a product."""

import math
from typing import Any

from ._arguments import Array, DTypeLike, choice, dtype_name, number_or_array, real
from ._native import MAX_STEPS, Activation, Step, join_refusal
from ._quantize import Quantized, unwrap

Operand = float | Array | Quantized

_ACTIVATIONS = dict(Activation.__members__)
GELUS = {"none": Activation.gelu, "tanh": Activation.gelu_tanh}


def _operand(operand: Operand) -> Any:
    if not isinstance(operand, int | float | Quantized) and not hasattr(operand, "dtype"):
        kind = type(operand).__name__
        raise TypeError(f"operand is a {kind}; expected a number, an array or a Quantized")
    return unwrap("operand", number_or_array(operand))[1]


def _outline(step: tuple[Any, ...]) -> tuple[Any, ...]:
    """A step as the join rule sees it, with only the type and rank of each array."""
    kind, *arguments = step
    parts: tuple[Any, ...] = (0, 1, 0)
    dtype, low, high = "int8", 0.0, 0.0
    if kind is Step.quantize:
        parts, dtype = (0, *arguments[:2]), arguments[2]
    elif kind is Step.clamp:
        low, high = arguments
    elif kind not in (Step.activate, Step.leaky_relu, Step.gate):
        parts = arguments[0][:3] if type(arguments[0]) is tuple else (arguments[0], 1, 0)
    outlines = (p if isinstance(p, int | float) else (dtype_name(p.dtype), p.ndim) for p in parts)
    return (kind, *outlines, dtype, low, high)


class Epilogue:
    """An immutable chain of steps after a product and its bias, computed in float32.

    Each method returns a longer chain, as in `Epilogue().gelu().add(residual)`. Below, `x` is the
    value so far. An operand is a number, an array or a `Quantized`. It broadcasts against the
    result as in numpy, and is read when the chain runs.
    """

    __slots__ = ("_steps",)

    def __init__(self) -> None:
        self._steps: tuple[tuple[Any, ...], ...] = ()

    def _then(self, *step: Any) -> "Epilogue":
        if len(self._steps) == MAX_STEPS:
            raise ValueError(f"epilogue has more than {MAX_STEPS} steps, which is the limit")
        return Epilogue._of((*self._steps, step))

    @staticmethod
    def _of(steps: tuple[tuple[Any, ...], ...]) -> "Epilogue":
        epilogue = Epilogue()
        epilogue._steps = steps
        return epilogue

    def _refusal(self, rank: int, method: str, *args: Any, **kwargs: Any) -> str | None:
        """Why that method's step cannot join the chain of a result with `rank` axes, or None."""
        try:
            steps = self._steps + getattr(Epilogue(), method)(*args, **kwargs)._steps
            return join_refusal([_outline(step) for step in steps], rank)
        except (TypeError, ValueError) as error:
            return str(error)

    def add(self, operand: Operand, reverse: bool = False) -> "Epilogue":
        """`x + operand`."""
        return self._then(Step.add, _operand(operand))

    def sub(self, operand: Operand, reverse: bool = False) -> "Epilogue":
        """`x - operand`, or `operand - x` with `reverse`."""
        return self._then(Step.sub, _operand(operand), bool(reverse))

    def mul(self, operand: Operand, reverse: bool = False) -> "Epilogue":
        """`x * operand`."""
        return self._then(Step.mul, _operand(operand))

    def div(self, operand: Operand, reverse: bool = False) -> "Epilogue":
        """`x / operand`, or `operand / x` with `reverse`."""
        return self._then(Step.div, _operand(operand), bool(reverse))

    def minimum(self, operand: Operand, reverse: bool = False) -> "Epilogue":
        """The smaller of `x` and `operand`."""
        return self._then(Step.minimum, _operand(operand))

    def maximum(self, operand: Operand, reverse: bool = False) -> "Epilogue":
        """The larger of `x` and `operand`."""
        return self._then(Step.maximum, _operand(operand))

    def relu(self) -> "Epilogue":
        """`max(x, 0)`."""
        return self._then(Step.activate, Activation.relu)

    def leaky_relu(self, negative_slope: float = 0.01) -> "Epilogue":
        """`x` where it is positive, and `negative_slope * x` elsewhere."""
        return self._then(Step.leaky_relu, real("negative_slope", negative_slope))

    def silu(self) -> "Epilogue":
        """`x * sigmoid(x)`."""
        return self._then(Step.activate, Activation.silu)

    def sigmoid(self) -> "Epilogue":
        """`1 / (1 + exp(-x))`."""
        return self._then(Step.activate, Activation.sigmoid)

    def tanh(self) -> "Epilogue":
        """The hyperbolic tangent of `x`."""
        return self._then(Step.activate, Activation.tanh)

    def gelu(self, approximate: str = "none") -> "Epilogue":
        """PyTorch's GELU. `approximate` is "none" or "tanh"."""
        return self._then(Step.activate, choice("approximate", approximate, GELUS))

    def clamp(self, min: float | None = None, max: float | None = None) -> "Epilogue":
        """Limits `x` to the range from `min` to `max`. None leaves that side open."""
        low = -math.inf if min is None else real("min", min)
        high = math.inf if max is None else real("max", max)
        return self._then(Step.clamp, low, high)

    def gate(self, activation: str = "silu", bias: Array | None = None) -> "Epilogue":
        """Multiplies by `activation(gate's product + bias)`: the first step of a gated weight."""
        return self._then(Step.gate, choice("activation", activation, _ACTIVATIONS), bias)

    def quantize(self, scale: Any, zero_point: Any = 0, dtype: DTypeLike = "int8") -> "Epilogue":
        """As the last step, makes the result a `Quantized`. Elsewhere it rounds and dequantizes."""
        scale, zero_point = number_or_array(scale), number_or_array(zero_point)
        return self._then(Step.quantize, scale, zero_point, dtype_name(dtype))

    def __repr__(self) -> str:
        names = (step[1 if step[0] is Step.activate else 0].name for step in self._steps)
        return f"Epilogue({', '.join(names)})"
