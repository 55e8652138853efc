"""LayerNorm and RMSNorm, as ONNX's operators, as ONNX Runtime's, and spelled out in small ones."""

import itertools

from onnx import NodeProto

from ._model import Model, Replacement
from ._nodes import attribute, inputs_of, op_of

#: Our own operator `(x, weight?, bias?)`, over the axes from `axis` on, with `epsilon` and `rms`.
#: With `is_last`, `axis` must turn out to be the last.
NORM = "sievelet.Norm"

#: For each operator, whether it is an RMSNorm.
_PLAIN = {
    "LayerNormalization": False,
    "RMSNormalization": True,
    "SimplifiedLayerNormalization": True,
}
_AFTER_SKIP = {
    "com.microsoft.SkipLayerNormalization": False,
    "com.microsoft.SkipSimplifiedLayerNormalization": True,
}


def rewrite_norm(model: Model, node: NodeProto, new: Replacement) -> None:
    op = op_of(node)
    if op in _PLAIN:
        epsilon, axis = attribute(node, "epsilon", 1e-5), attribute(node, "axis", -1)
        new.add(NORM, *node.input, epsilon=epsilon, axis=axis, rms=_PLAIN[op])
    elif op in _AFTER_SKIP:
        _expand_skip(node, new, _AFTER_SKIP[op])
    elif op in ("Div", "Mul") and (found := _division_by_deviation(model, node)):
        _add_norm(model, new, *found)
    elif op in ("Mul", "Add"):
        _join_parameter(model, node, new)


def _expand_skip(node: NodeProto, new: Replacement, rms: bool) -> None:
    x, skip, *parameters, bias = inputs_of(node, 4 if rms else 5)
    new.add("Add", new.add("Add", x, bias) if bias else x, skip)
    total = new.nodes[-1].output
    total[0] = [*node.output, "", "", ""][3] or total[0]
    epsilon = attribute(node, "epsilon", 1e-12)
    new.add(NORM, total[0], *parameters, epsilon=epsilon, axis=-1, rms=rms)


def _mean_of(model: Model, name: str) -> tuple[str, int] | None:
    """The tensor and the single axis that `name` is a mean over."""
    node = model.made_by(name, "ReduceMean")
    if node is None or not attribute(node, "keepdims", 1):
        return None
    x, given = inputs_of(node, 2)
    axes = model.constant(given).flat if model.is_constant(given) else attribute(node, "axes", [])
    return (x, int(axes[0])) if len(axes) == 1 else None


def _is_square(model: Model, name: str, x: str) -> bool:
    node = model.made_by(name, "Pow", "Mul")
    if node is None or node.input[0] != x:
        return False
    return bool(node.input[1] == x if node.op_type == "Mul" else model.scalar(node.input[1]) == 2)


def _reciprocal_of(model: Model, name: str) -> str:
    node = model.made_by(name, "Reciprocal", "Div")
    if node is None or (node.op_type == "Div" and model.scalar(node.input[0]) != 1):
        return ""
    return str(node.input[-1])


def _division_by_deviation(model: Model, node: NodeProto) -> tuple[str, int, float] | None:
    """The x, axis and epsilon of `x / sqrt(mean(x * x) + epsilon)`."""
    quotients = [tuple(node.input)]
    if node.op_type == "Mul":
        quotients = [(a, _reciprocal_of(model, b)) for a, b in itertools.permutations(node.input)]
    for x, divisor in quotients:
        root = model.made_by(divisor, "Sqrt")
        total = model.made_by(root.input[0], "Add") if root else None
        for variance, number in itertools.permutations(total.input if total else [], 2):
            mean, epsilon = _mean_of(model, variance), model.scalar(number)
            if mean and epsilon is not None and _is_square(model, mean[0], x):
                return x, mean[1], epsilon
    return None


def _add_norm(model: Model, new: Replacement, x: str, axis: int, epsilon: float) -> None:
    """LayerNorm is the RMSNorm of x less its mean."""
    centred = model.made_by(x, "Sub")
    if centred and _mean_of(model, centred.input[1]) == (centred.input[0], axis):
        new.add(NORM, centred.input[0], epsilon=epsilon, axis=axis, rms=False, is_last=True)
    else:
        new.add(NORM, x, epsilon=epsilon, axis=axis, rms=True, is_last=True)


def _join_parameter(model: Model, node: NodeProto, new: Replacement) -> None:
    """A constant vector that multiplies a bare norm is its weight, and one added its bias."""
    for normed, vector in itertools.permutations(node.input):
        norm = model.made_by(normed, NORM)
        if norm is None or not model.is_constant(vector) or model.constant(vector).ndim != 1:
            continue
        x, weight, bias = inputs_of(norm, 3)
        if attribute(norm, "is_last") and not bias and not (weight and node.op_type == "Mul"):
            new.add(NORM, x, *((vector,) if node.op_type == "Mul" else (weight, vector)))
            new.nodes[-1].attribute.extend(norm.attribute)
