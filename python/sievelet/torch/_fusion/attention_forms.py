"""Finding attention in a graph, as one of PyTorch's fused kernels or as two products and a softmax.

A model may spell attention out. PyTorch does so too, in float32, for a mask whose keys are not
contiguous, as those of T5 and of an encoder without padding are.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.fx.operator_schemas import normalize_function

from .attention_masks import constant, unaligned
from .graphs import CAST, PERMUTE, RESHAPES, add_node, aten, fake, has_strides_of, is_same_shape

CUDNN = aten._scaled_dot_product_cudnn_attention.default
_KERNELS = (
    CUDNN,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_TRANSPOSE = [0, 1, 3, 2]


class Term(NamedTuple):
    """What is added to the scores while they have the shape of `total`, times `factor`."""

    addend: Node
    total: Node | None = None
    factor: float = 1.0


@dataclass
class Attention:
    """`result` and the operands are `[batch, heads, tokens, depth]`."""

    result: Node
    q: Node
    k: Node
    v: Node
    scale: float
    terms: list[Term] = field(default_factory=list)
    is_causal: bool = False
    #: PyTorch's, if it is not spelled out.
    kernel: Node | None = None


def arguments_of(kernel: Node) -> dict[str, Any]:
    target: Any = kernel.target
    found: Any = normalize_function(
        target, kernel.args, kernel.kwargs, normalize_to_only_use_kwargs=True
    )
    return dict(found.kwargs)


def _fused(kernel: Node) -> Attention | None:
    given = arguments_of(kernel)
    # A backward pass would read the other results.
    is_inference = [(user.target, user.args[1]) for user in kernel.users] == [(operator.getitem, 0)]
    q, k, v = given["query"], given["key"], given["value"]
    depth = fake(q).shape[-1]
    if given["dropout_p"] or not is_inference or not is_concrete_int(depth) or depth == 0:
        return None
    scale = int(depth) ** -0.5 if given["scale"] is None else given["scale"]
    bias = given.get("attn_bias", given.get("attn_mask"))
    terms = [] if bias is None else [Term(_original(unaligned(bias)))]
    return Attention(next(iter(kernel.users)), q, k, v, scale, terms, given["is_causal"], kernel)


def _source(node: Node) -> Node:
    return node.all_input_nodes[0]


def _is_copy(node: Node) -> bool:
    is_whole = node.target is aten.expand.default and is_same_shape(node, _source(node))
    return is_whole or node.target in (aten.clone.default, aten.alias.default)


def _original(node: Node) -> Node:
    """Each layer may copy the bias that all of them share."""
    return _original(_source(node)) if _is_copy(node) else node


def _factor(node: Node) -> float | None:
    """The positive number that it multiplies a float tensor by, if it does."""
    multiplies = node.target in (aten.mul.Tensor, aten.mul.Scalar)
    if not multiplies and node.target not in (aten.div.Tensor, aten.div.Scalar):
        return None
    number = node.args[1]
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        return None
    if not isinstance(node.args[0], Node) or fake(node).dtype != fake(_source(node)).dtype:
        return None
    return number if multiplies else 1 / number


def _keeps_values(node: Node) -> bool:
    is_float_cast = node.target is CAST and fake(node).dtype.itemsize > 1
    is_float_cast = is_float_cast and fake(node).is_floating_point()
    return is_float_cast or node.target in RESHAPES or _is_copy(node)


def _reduces_rows(node: Any, target: Any, x: Node) -> bool:
    last = fake(x).ndim - 1
    return node.target is target and node.args in [(x, a, True) for a in ([-1], [last], -1, last)]


def _unguarded(weights: Node) -> Node:
    """PyTorch's attention gives zeros, in place of NaN, for a row in which every key is hidden."""
    if weights.target is not aten.where.self or constant(weights.args[1]) != 0:
        return weights
    node: Any = weights.args[0]
    for target in (aten.logical_not.default, aten.any.dim, aten.logical_not.default):
        if node.target is not target:
            return weights
        node = node.args[0]
    softmax: Any = weights.args[2]
    is_guard = node.target is aten.eq.Scalar and node.args == (_scores_of(softmax), -math.inf)
    return softmax if is_guard and len(softmax.users) == 1 else weights


def _scores_of(softmax: Any) -> Node | None:
    if softmax.target is not aten.div.Tensor or len(softmax.all_input_nodes) != 2:
        return None
    powers, total = softmax.args
    if powers.target is not aten.exp.default or len(powers.users) != 2:
        return None
    shifted = _source(powers)
    if shifted.target is not aten.sub.Tensor or len(shifted.all_input_nodes) != 2 or shifted.kwargs:
        return None
    scores: Node = shifted.args[0]  # type: ignore[assignment]
    is_softmax = _reduces_rows(total, aten.sum.dim_IntList, powers) and _reduces_rows(
        shifted.args[1], aten.amax.default, scores
    )
    return scores if is_softmax else None


def _product_before(scores: Node) -> tuple[Node, float, list[Term]] | None:
    """The product that the scores come from, its scale, and what is added to it."""
    node, scale = scores, 1.0
    while node.target is not aten.bmm.default:
        if (factor := _factor(node)) is not None:
            scale *= factor
        elif node.target is aten.add.Tensor and len(node.all_input_nodes) == 2 and not node.kwargs:
            # Either side may be the scores.
            for mine, other in (node.all_input_nodes, node.all_input_nodes[::-1]):
                is_whole = is_same_shape(mine, node) and len(mine.users) == 1
                if is_whole and (found := _product_before(mine)):
                    earlier = [term._replace(factor=term.factor * scale) for term in found[2]]
                    return (
                        found[0],
                        found[1] * scale,
                        [*earlier, Term(_original(other), node, scale)],
                    )
            return None
        elif not _keeps_values(node):
            return None
        if len((node := _source(node)).users) != 1:
            return None
    return node, scale, []


def _heads_of(operand: Any) -> Node | None:
    """`matmul` folds the batch and the heads into one axis."""
    if operand.target not in RESHAPES or fake(heads := _source(operand)).ndim != 4:
        return None
    return heads if str(fake(heads).shape[2:]) == str(fake(operand).shape[1:]) else None


def _spelled(second: Node) -> Attention | None:
    weights: Any = second.args[0]
    while len(weights.users) == 1 and _keeps_values(weights):
        weights = _source(weights)
    scores = _scores_of(_unguarded(weights)) if len(weights.users) == 1 else None
    if scores is None or len(second.users) != 1 or not (found := _product_before(scores)):
        return None
    first, scale, terms = found
    q, keys, v = map(_heads_of, (*first.args, second.args[1]))
    (result,) = second.users
    if q is None or keys is None or v is None or result.target not in RESHAPES:
        return None
    fits = (
        len({str(fake(each).shape[:2]) for each in (q, keys, v, result)}) == 1
        and str(fake(result).shape[2:]) == str(fake(second).shape[1:])
        and str(fake(first).shape) == str(fake(second.all_input_nodes[0]).shape)
        and str(fake(scores).shape[-1]) == str(fake(first).shape[-1])
    )
    if not fits:
        return None
    if [user.target for user in result.users] == [CAST] and fake(result).dtype is torch.float32:
        (result,) = result.users
    return Attention(result, q, add_node(second, PERMUTE, keys, _TRANSPOSE), v, scale, terms)


def attentions_in(graph: Graph) -> Iterator[Attention]:
    """Each is found only after the one before has been dealt with, which may change its inputs."""
    for node in list(graph.nodes):
        if node.target in (aten.bmm.default, *_KERNELS):
            found = _spelled(node) if node.target is aten.bmm.default else _fused(node)
            if found and isinstance(found.scale, float) and found.scale > 0:
                yield found


def without_copies(node: Node, dtype: torch.dtype, scales: bool) -> tuple[Node, float]:
    """A view in `dtype` of what `node` is a copy of, as far as there is one. With `scales`, `node`
    may be a multiple of that, and the factor comes second."""
    is_widened = node.target is CAST and fake(_source(node)).dtype is dtype
    factor = _factor(node) if scales else None
    if factor or _is_copy(node) or (is_widened and fake(node).dtype is torch.float32):
        inner, rest = without_copies(_source(node), dtype, scales)
        return inner, rest * (factor or 1.0)
    if node.target not in (PERMUTE, *RESHAPES):
        return node, 1.0
    inner, rest = without_copies(_source(node), dtype, scales)
    if node.target is inner.target is PERMUTE and node.args[1] == inner.args[1] == _TRANSPOSE:
        return _source(inner), rest
    is_viewable = node.target is PERMUTE or has_strides_of(fake(_source(node)), fake(inner))
    if inner is _source(node) or not is_viewable:
        return node, 1.0
    target: Any = node.target
    return add_node(node, target, inner, *node.args[1:]), rest


def unrepeated(heads: Node) -> Node:
    """`[batch, key heads, keys, depth]`, where `heads` has each of those several times in a row."""
    node = heads
    for targets in (RESHAPES, (aten.clone.default,), (aten.expand.default,), RESHAPES):
        if node.target not in targets:
            return heads
        if targets[0] is aten.expand.default:
            before, after = fake(_source(node)).shape, fake(node).shape
        node = _source(node)
    if len(shape := fake(node).shape) != 4:
        return heads
    batch, key_heads, *rest = shape
    fits = (
        str(list(before)) == str([batch, key_heads, 1, *rest])
        and str([*after[:2], *after[3:]]) == str(list(shape))
        and str([fake(heads).shape[axis] for axis in (0, 2, 3)]) == str([batch, *rest])
    )
    return node if fits else heads
