"""Running attention in one kernel, which reads the projections' results where they lie.

That is the kernel of `_attention_kernels` where it is the faster, and otherwise PyTorch's.
"""

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from .. import _operators
from . import attention_masks as masks
from .attention_forms import (
    CUDNN,
    Attention,
    Term,
    arguments_of,
    attentions_in,
    unrepeated,
    without_copies,
)
from .graphs import (
    PERMUTE,
    RESHAPES,
    add_node,
    add_traced,
    add_view,
    aten,
    erase_unread,
    fake,
    formula,
    has_strides_of,
    is_same_shape,
    traceable,
    with_strides_of,
)

_DEPTHS = (16, 32, 64, 128, 256)
#: Up to so many queries in all heads, cuDNN's large tiles and second launch do not pay.
_FEW_QUERIES = 1 << 15


def _direct(found: Attention, groups: bool) -> Attention | None:
    """With operands that are not copies, unless they must be. With `groups`, several heads of
    queries may share their keys and values."""
    dtype = fake(found.result).dtype

    def direct(node: Node, scales: bool, groups: bool) -> tuple[Node, float]:
        source, factor = without_copies(node, dtype, scales)
        if groups and (shared := unrepeated(source)) is not source:
            source, more = without_copies(shared, dtype, scales)
            factor *= more
        is_by_rows = statically_known_true(fake(source).stride(-1) == 1)
        return (source, factor) if is_by_rows else (node, 1.0)

    q, q_factor = direct(found.q, True, False)
    k, k_factor = direct(found.k, True, groups)
    v, _ = direct(found.v, False, groups)
    if groups and str(fake(k).shape) != str(fake(v).shape):
        return _direct(found, False)
    if any(fake(each).dtype is not dtype for each in (q, k, v)):
        return None
    return replace(found, q=q, k=k, v=v, scale=found.scale * q_factor * k_factor)


def _scores_shape(found: Attention) -> list[Any]:
    return [*fake(found.q).shape[:3], fake(found.k).shape[2]]


def _is_regrouped(found: Attention, term: Term) -> bool:
    """Whether it is added while the scores have another shape, such as one with windows."""
    return term.total is not None and str(list(fake(term.total).shape)) != str(_scores_shape(found))


def _mask_of(found: Attention) -> Node | None:
    if len(found.terms) != 1 or _is_regrouped(found, found.terms[0]):
        return None
    is_for_cudnn = found.kernel is not None and found.kernel.target is CUDNN
    return masks.boolean_mask(found.terms[0].addend, is_for_cudnn)


def _is_faster_unmasked(q: Tensor, k: Tensor) -> bool:
    """cuDNN computes about a fifth faster, but in tiles of 128 keys where ours have 64."""
    batch, heads, queries, depth = q.shape
    is_few = statically_known_true(batch * heads * queries <= _FEW_QUERIES)
    keys = k.shape[2]
    is_ragged = isinstance(keys, int) and 1.1 * (-keys % 64 + keys) < -keys % 128 + keys
    return statically_known_true(depth < 64) or (
        statically_known_true(depth == 64) and (is_few or (is_ragged and keys < 512))
    )


def _suits_our_kernel(found: Attention) -> bool:
    q, k, v = map(fake, (found.q, found.k, found.v))
    fits = (
        not found.is_causal
        and str(k.shape) == str(v.shape)
        and str(k.shape[0]) == str(q.shape[0])
        and any(statically_known_true(q.shape[-1] == each) for each in _DEPTHS)
    )
    return fits and (bool(found.terms) or _is_faster_unmasked(q, k))


def _bias(found: Attention, *addends: Tensor) -> Tensor:
    """The sum of the terms, which broadcasts against `[batch, heads, queries, keys]`."""
    parts = []
    for addend, term in zip(addends, found.terms, strict=True):
        if term.total and _is_regrouped(found, term):
            addend = addend.expand(traceable(found.result, fake(term.total).shape))
            addend = addend.reshape(traceable(found.result, _scores_shape(found)))
        addend = masks.without_repeats(addend)
        is_plain = term.factor == 1 and addend.is_floating_point()
        parts.append(addend if is_plain else addend.float() * term.factor)
    return functools.reduce(operator.add, parts)


def _add_ours(found: Attention, shared: dict[Any, Any]) -> Node:
    """`shared` has the masks and biases of earlier layers, as the kernel reads them."""
    place, keys, mask = found.result, fake(found.k).shape[2], _mask_of(found)
    addends = [term.addend for term in found.terms]

    def laid_out(*arrays: Tensor) -> tuple[Tensor | None, ...]:
        if mask:
            return *masks.packed_mask(arrays[0], *traceable(place, [keys])), None
        return None, None, masks.padded_bias(_bias(found, *arrays), *traceable(place, [keys]))

    terms = [(each.factor, each.total and fake(each.total).shape) for each in found.terms]
    inputs = [mask] if mask else addends
    key = formula(inputs), str(keys if mask else (terms, _scores_shape(found)))
    if key not in shared:
        shared[key] = add_traced(place, laid_out, *inputs) if inputs else (None, None, None)
    arguments = found.q, found.k, found.v, *shared[key], found.scale, False, None, 0
    batch, heads, queries, depth = fake(place).shape
    rows = add_node(place, _operators.attention, *arguments)
    by_token = add_view(place, rows, (batch, queries, heads, depth))
    return add_node(place, PERMUTE, by_token, [0, 2, 1, 3])


def _add_pytorchs(found: Attention) -> Node:
    place = found.result
    if found.kernel is not None:
        given = arguments_of(found.kernel)
        given |= {"query": found.q, "key": found.k, "value": found.v, "scale": found.scale}
        if not found.terms:
            given |= {name: None for name in ("attn_bias", "attn_mask") if name in given}
        target: Any = found.kernel.target
        names = [each.name for each in target._schema.arguments if not each.kwarg_only]
        arguments = [given.pop(name) for name in names]
        return add_node(place, operator.getitem, add_node(place, target, *arguments, **given), 0)

    def attend(q: Tensor, k: Tensor, v: Tensor, *addends: Tensor) -> Tensor:
        keys = traceable(place, [fake(found.k).shape[2]])
        bias = _bias(found, *addends).expand(-1, -1, -1, *keys).contiguous() if addends else None
        return functional.scaled_dot_product_attention(q, k, v, bias, scale=found.scale)

    addends = [term.addend for term in found.terms]
    result: Node = add_traced(place, attend, found.q, found.k, found.v, *addends)
    return result


def _substitute(old: Node, new: Node) -> None:
    """The copies that bring a token's heads together are dropped, if `new` has them so."""
    reader, view = old, new
    while len(reader.users) == 1:
        (reader,) = reader.users
        if reader.target is PERMUTE:
            view = add_node(reader, PERMUTE, view, reader.args[1])
        elif reader.target is aten.clone.default:
            old, new = reader, view
        elif reader.target not in RESHAPES or not is_same_shape(reader, view):
            break
    old.replace_all_uses_with(add_traced(old, lambda x: with_strides_of(fake(old), x), new))
    erase_unread(old)


def _rewrite(found: Attention, shared: dict[Any, Any], may_be_ours: bool) -> None:
    terms = [term for term in found.terms if not masks.hides_nothing(term.addend)]
    plain, dtype = replace(found, terms=terms), fake(found.result).dtype
    if may_be_ours and (ours := _direct(plain, True)) and _suits_our_kernel(ours):
        _substitute(found.result, _add_ours(ours, shared))
    elif theirs := _direct(plain, False):
        # PyTorch would round another type of bias to that of the operands.
        takes_bias = all(fake(term.addend).dtype is dtype and term.factor == 1 for term in terms)
        if theirs != found if found.kernel else takes_bias:
            _substitute(found.result, _add_pytorchs(theirs))


def rewrite(graph: Graph, anywhere: bool = False, needs_no_python: bool = False) -> None:
    """It is for a GPU, but `anywhere` overrules that. Our kernel needs Python."""
    shared: dict[Any, Any] = {}
    for found in attentions_in(graph):
        value = fake(found.result)
        if (anywhere or value.is_cuda) and value.dtype in (torch.float16, torch.bfloat16):
            _rewrite(found, shared, not needs_no_python)
    graph.eliminate_dead_code()


def written_by_kernel(
    x: Node, feature_major: bool, scale: float | None = None, zero_point: int = 0
) -> Node | None:
    """`x` in another layout, or in int8 with `scale`, if it has the rows of our kernel's result
    and nothing else reads that."""
    kernel = x
    while kernel.target in (PERMUTE, *RESHAPES, aten.clone.default):
        is_copy, source = kernel.target is aten.clone.default, kernel.all_input_nodes[0]
        if len(source.users) != 1 or (is_copy and not has_strides_of(fake(kernel), fake(source))):
            return None
        kernel = source
    target: Any = kernel.target
    if target is not _operators.attention or len(x.users) != 1:
        return None
    has_rows = str(fake(x).shape[-1:]) == str(fake(kernel).shape[-1:])
    if not has_rows or not is_contiguous_or_false(fake(x)):
        return None
    values = add_node(kernel, target, *kernel.args[:-3], feature_major, scale, zero_point)
    return values if is_same_shape(x, values) else add_view(x, values, fake(x).shape)
