"""Recognising an activation that is spelled out in arithmetic.

Inductor decomposes GELU and SiLU, and models write their own in many ways. In place of a pattern
for each, the arithmetic is evaluated. Only analytic operators are followed, so a formula that
agrees with an activation all along the probe has no corner at which to differ.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.fx import Node
from torch.fx.node import map_arg

from .graphs import CAST, aten, fake, is_same_shape

#: A method of `Epilogue`, and its arguments.
Call = tuple[Any, ...]

_MOST_NODES = 20
_PROBE = np.concatenate([np.linspace(-8, 8, 128), [-1e4, -100, -20, 20, 100, 1e4]])
_erf = np.vectorize(math.erf)


def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(x / 2)


_ANALYTIC: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.pow.Tensor_Scalar: operator.pow,
    aten.neg.default: operator.neg,
    aten.reciprocal.default: np.reciprocal,
    aten.exp.default: np.exp,
    aten.erf.default: _erf,
    aten.tanh.default: np.tanh,
    aten.sigmoid.default: _sigmoid,
    CAST: lambda x, dtype: x if dtype.is_floating_point and dtype.itemsize > 1 else x * np.nan,
}

_QUICK = 1.702  # CLIP's GELU is x * sigmoid(1.702 * x)
_CUBIC = math.sqrt(2 / math.pi) * (_PROBE + 0.044715 * _PROBE**3)
_ACTIVATIONS: list[tuple[Any, list[Call]]] = [
    (_PROBE * _sigmoid(_PROBE), [("silu",)]),
    (_PROBE * (1 + _erf(_PROBE / math.sqrt(2))) / 2, [("gelu", "none")]),
    (_PROBE * (1 + np.tanh(_CUBIC)) / 2, [("gelu", "tanh")]),
    (_PROBE * _sigmoid(_QUICK * _PROBE), [("mul", _QUICK), ("silu",), ("mul", 1 / _QUICK)]),
]
#: The activations that row kernels have.
_PLAIN: dict[Any, str] = {
    aten.relu.default: "relu",
    aten.sigmoid.default: "sigmoid",
    aten.tanh.default: "tanh",
}
_SMOOTH: dict[Call, str] = {
    ("silu",): "silu",
    ("gelu", "none"): "gelu",
    ("gelu", "tanh"): "gelu_tanh",
}


def _is_ready(node: Node, known: dict[Node, Any]) -> bool:
    inputs_are_known = all(each in known for each in node.all_input_nodes)
    return node.target in _ANALYTIC and not node.kwargs and inputs_are_known


def _smooth(start: Node) -> tuple[Node, list[Call]] | None:
    known: dict[Node, Any] = {start: _PROBE}
    waiting = dict(start.users)
    while len(known) < _MOST_NODES:
        node = next((each for each in waiting if _is_ready(each, known)), None)
        if node is None:
            return None
        with np.errstate(all="ignore"):
            known[node] = _ANALYTIC[node.target](*map_arg(node.args, known.__getitem__))
        del waiting[node]
        # With no other reader waiting, everything since `start` flows into this node alone.
        for expected, calls in [] if waiting else _ACTIVATIONS:
            if np.allclose(known[node], expected, rtol=1e-7, atol=1e-6):
                return node, calls
        waiting.update(node.users)
    return None


def _leaky_relu(start: Node) -> tuple[Node, list[Call]] | None:
    readers = {reader.target: reader for reader in start.users}
    parts = [readers.get(op) for op in (aten.gt.Scalar, aten.mul.Tensor, aten.where.self)]
    test, scaled, choice = parts
    if len(start.users) != 3 or test is None or scaled is None or choice is None:
        return None
    slope = scaled.args[1]
    fits = test.args == (start, 0) and choice.args == (test, start, scaled)
    if fits and isinstance(slope, int | float) and len(test.users) == len(scaled.users) == 1:
        return choice, [("leaky_relu", slope)]
    return None


def activation_after(start: Node) -> tuple[Node, list[Call]] | None:
    """The last node of an activation that is all that reads `start`, and its steps."""
    return _smooth(start) or _leaky_relu(start)


def _activated(end: Node) -> tuple[Node, str] | None:
    """The input and the name of an activation that a row kernel has, and that ends at `end`."""
    if end.target in _PLAIN:
        return end.all_input_nodes[0], _PLAIN[end.target]
    candidates = [end]
    for node in candidates:
        if node.target in _ANALYTIC and len(candidates) < _MOST_NODES:
            candidates += [each for each in node.all_input_nodes if each not in candidates]
    for start in candidates[1:]:
        is_like = getattr(fake(start), "dtype", None) == fake(end).dtype
        if is_like and (found := _smooth(start)) and found[1][0] in _SMOOTH and len(found[1]) == 1:
            last, (call,) = found
            if last is end or (end.target is CAST and end.args[0] is last):
                return start, _SMOOTH[call]
    return None


def activation_before(end: Node) -> tuple[Node, str, Node | None] | None:
    """The `x`, the activation's name and any `up`, where `end` is `activation(x) * up`."""
    if found := _activated(end):
        return *found, None
    pair: Any = end.args
    if end.target is not aten.mul.Tensor or not all(
        isinstance(each, Node)
        and getattr(fake(each), "dtype", None) == fake(end).dtype
        and is_same_shape(each, end)
        for each in pair
    ):
        return None
    for gate, up in (pair, pair[::-1]):
        if gate is not up and len(gate.users) == 1 and (found := _activated(gate)):
            return *found, up
    return None
