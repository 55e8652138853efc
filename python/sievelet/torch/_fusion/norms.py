"""Recognising a LayerNorm or an RMSNorm over the last axis, as Inductor decomposes it or as a model
spells it out, with the multiplications and additions that follow it."""

from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from .graphs import CAST, aten, fake, is_same_shape
from .layouts import is_copy_by_rows
from .links import FLOATS, before_widening

_ADDS = (aten.add.Tensor, aten.add.Scalar)
_COPIES = (CAST, aten.clone.default, aten.alias.default)
#: What a row kernel applies after normalizing, in this order.
_TERMS = ("weight", "bias", "gain", "shift")


@dataclass(frozen=True)
class Norm:
    """`(norm(x) * weight + bias) * (1 + gain) + shift`."""

    x: Node
    rms: bool
    eps: float
    weight: Node | None = None
    bias: Node | None = None
    gain: Node | None = None
    shift: Node | None = None

    def then(self, name: str, term: Node) -> "Norm | None":
        """With one more term, unless it or a later one is there already."""
        is_free = all(getattr(self, later) is None for later in _TERMS[_TERMS.index(name) :])
        changed: dict[str, Any] = {name: before_widening(term)}
        return replace(self, **changed) if is_free else None


def _is_float(value: Any) -> bool:
    return isinstance(value, Node) and getattr(fake(value), "dtype", None) in FLOATS


def _uncopied(value: Any) -> Any:
    """Inductor's own kernels do not round at a cast between float types either."""
    while _is_float(value) and value.target in _COPIES and _is_float(value.args[0]):
        value = value.args[0]
    return value


def _arguments(value: Any, *targets: Any) -> Any:
    """Those of the node behind any copies, if it calls one of `targets` with no options."""
    node = _uncopied(value)
    return node.args if _is_float(node) and node.target in targets and not node.kwargs else None


def _exact(value: Node) -> Node:
    """The first node that has these very values, or the copy of it that was made for a norm."""
    while value.target in _COPIES and _is_float(source := value.all_input_nodes[0]):
        if fake(value).dtype not in (fake(source).dtype, torch.float32) or is_copy_by_rows(value):
            break
        value = source
    return value


def _is_last_axis(x: Node, axes: Any) -> bool:
    return axes is not None and list(axes) in ([-1], [fake(x).ndim - 1])


def _averaged(value: Any) -> Node | None:
    match _arguments(value, aten.mean.dim):
        case (Node() as x, axes, True) if _is_last_axis(x, axes):
            return x
    return None


def _moment_of(value: Any, index: int) -> Node | None:
    """The node of which `value` is the variance (0) or the mean (1) along the last axis."""
    node = _uncopied(value)
    if not isinstance(node, Node):
        return None
    if node.target is getitem and node.args[1] == index:
        node = node.all_input_nodes[0]
        if node.target is not aten.var_mean.correction:
            return None
    elif index == 1:
        return _averaged(node)
    elif node.target is not aten.var.correction:
        return None
    x, axes = node.all_input_nodes[0], node.args[1:]
    is_biased = index == 1 or node.kwargs.get("correction") == 0
    fits = is_biased and node.kwargs.get("keepdim") and axes and _is_last_axis(x, axes[0])
    return x if fits else None


def _squared(value: Any) -> Node | None:
    match _arguments(value, aten.pow.Tensor_Scalar), _arguments(value, aten.mul.Tensor):
        case (Node() as x, 2), _:
            return x
        case _, (Node() as x, Node() as y) if _exact(x) is _exact(y):
            return x
    return None


def _centred(value: Node) -> Node | None:
    """The `x` of `x - mean(x)`."""
    match _arguments(value, aten.sub.Tensor):
        case (Node() as x, mean) if (other := _moment_of(mean, 1)) and _exact(other) is _exact(x):
            return _exact(x)
    return None


def _is_same(first: Node, second: Node) -> bool:
    x = _centred(first)
    return _exact(first) is _exact(second) or (x is not None and x is _centred(second))


def _normalized(numerator: Any, radicand: Any) -> Norm | None:
    """`numerator / sqrt(radicand)` as a norm, if it is one."""
    match _arguments(radicand, *_ADDS):
        case (moment, float() | int() as eps) if eps >= 0 and _is_float(numerator):
            x = _centred(numerator)
        case _:
            return None
    if (varied := _moment_of(moment, 0)) is not None:
        return Norm(x, False, eps) if x is not None and x is _exact(varied) else None
    squared = _squared(_averaged(moment))
    if squared is None or not _is_same(squared, numerator):
        return None
    return Norm(_exact(numerator), True, eps) if x is None else Norm(x, False, eps)


def _under_reciprocal_root(value: Any) -> Any:
    match _arguments(value, aten.rsqrt.default), _arguments(value, aten.pow.Tensor_Scalar):
        case ((radicand,), _) | (_, (radicand, -0.5)):
            return radicand
    return None


def _after_one(value: Node) -> Node | None:
    """The `gain` of `1 + gain`."""
    match _arguments(value, *_ADDS):
        case (Node() as gain, 1) | (1, Node() as gain) if _is_float(gain):
            return gain
    return None


def _with_term(norm: Norm, term: Node, multiplies: bool) -> Norm | None:
    if not multiplies:
        return norm.then("bias", term) or norm.then("shift", term)
    gain = _after_one(term)
    return (gain and norm.then("gain", gain)) or norm.then("weight", term)


def _norm(value: Node, terms: int) -> Norm | None:
    if (quotient := _arguments(value, aten.div.Tensor)) is not None:
        root = _arguments(quotient[1], aten.sqrt.default)
        return root and _normalized(quotient[0], root[0])
    product = _arguments(value, aten.mul.Tensor)
    pair = product or _arguments(value, aten.add.Tensor)
    if not pair or not all(map(_is_float, pair)):
        return None
    for inner, term in (pair, pair[::-1]):
        if not is_same_shape(inner, value) or fake(term).device != fake(value).device:
            continue
        if product and (found := _normalized(inner, _under_reciprocal_root(term))):
            return found
        if terms > 0 and (found := _norm(inner, terms - 1)):
            return _with_term(found, term, multiplies=bool(product))
    return None


def norm_before(value: Node) -> Norm | None:
    """The norm of which `value` is the result."""
    norm = _norm(value, len(_TERMS))
    if norm is None or not is_same_shape(norm.x, value):
        return None
    # A row kernel rounds its result to the type of its input.
    is_wide_enough = fake(norm.x).dtype in (fake(value).dtype, torch.float32)
    return norm if is_wide_enough else None
