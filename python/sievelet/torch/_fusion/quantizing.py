"""Quantizing activations once for all their readers, and inside the kernel that computes them.

Dynamic quantizing is always the library's: Inductor makes a slow reduction of it, which computes
the values twice. Static quantizing is elementwise, and Inductor may add it to a kernel of its own.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from ..._arguments import dtype_name
from .. import _operators
from .._calls import values_of
from . import arithmetic, attention, layouts
from .activations import activation_before
from .graphs import (
    RESHAPES,
    Layer,
    Quantizer,
    add_items,
    add_node,
    add_traced,
    add_view,
    aten,
    erase_unread,
    fake,
    formula,
    is_elementwise,
    is_same_shape,
    pin_strides,
    viewed,
)
from .norms import Norm, norm_before


def share_inputs(layers: list[Layer]) -> None:
    """Makes the layers that each prepare the same `x` read one copy of it."""
    first: dict[str, Any] = {}
    for layer in layers:
        x = layer.call.x
        if (shared := first.setdefault(formula(x), x)) != x:
            layer.change(x=shared)


class _Format(NamedTuple):
    """How a row kernel is to quantize. Without a scale, it finds one for each token."""

    dtype: torch.dtype
    scale: float | None
    zero_point: int
    rotation: int


#: Beyond this K, a pass that transposes is cheaper than writing feature-major from a row kernel.
_WIDEST_TRANSPOSED = 1024


def _wants_feature_major(x: Node, readers: list[Layer]) -> bool:
    depth = readers[0].weight.shape[1]
    suits_kernel = depth % 8 == 0 and depth <= _WIDEST_TRANSPOSED and fake(x).ndim > 1
    return suits_kernel and all(layer.transposes_x for layer in readers)


def _is_generated(x: Node) -> bool:
    """Whether Inductor writes the kernel that computes `x`, and so can add to it."""
    return is_elementwise(source := viewed(x)) or source.target is aten.embedding.default


def _summands(
    total: Node, will_be_stored: Callable[[Node], bool] = lambda _: False
) -> tuple[Node, Node] | None:
    """The two arrays in memory that a row kernel could add itself, to give `total`."""
    if total.target is not aten.add.Tensor or total.kwargs:
        return None
    parts: Any = total.args
    fits = is_contiguous_or_false(fake(total)) and all(
        isinstance(part, Node)
        and getattr(fake(part), "dtype", None) == fake(total).dtype
        and is_same_shape(part, total)
        and (will_be_stored(part) or not _is_generated(_behind_views(part)[-1]))
        for part in parts
    )
    return parts if fits else None


def _is_read_beside(x: Node, readers: set[Node]) -> bool:
    return any(user not in readers for user in x.users)


def _add_norm(
    y: Node, norm: Norm, format: _Format, readers: set[Node], feature_major: bool
) -> list[Node]:
    """Replaces the nodes of `norm`, which gives `y`. Returns the quantized values and scales."""
    inside = _nodes_between(norm.x, y)
    others = [user for user in norm.x.users if user not in inside]
    summands = _summands(norm.x) if all(user > y for user in others) else None
    terms = norm.weight, norm.bias, norm.gain, norm.shift
    if norm.x in terms or any(_is_read_beside(node, inside) for node in inside - {y}):
        summands = None
    x, residual = summands or (norm.x, None)
    floats = fake(y).dtype if _is_read_beside(y, readers) else None
    sums = bool(summands and others)
    arguments = (x, *format, floats, sums, residual, norm.rms, float(norm.eps), *terms)
    layout = {"feature_major": True} if feature_major else {}
    kernel = add_node(y, _operators.norm_quantize, *arguments, **layout)
    if layouts.is_copy_by_rows(x):
        pin_strides(kernel)
    results = add_items(y, kernel)
    if sums:
        norm.x.replace_all_uses_with(results.pop(), lambda user: user in others)
    if floats:
        y.replace_all_uses_with(results.pop(), lambda user: user not in readers)
    return results


def _nodes_between(x: Node, y: Node) -> set[Node]:
    """Those that `y` is computed from, itself included, and that are computed from `x`."""
    earlier, waiting = set(), [y]
    while waiting:
        if (node := waiting.pop()) > x and node not in earlier:
            earlier.add(node)
            waiting += node.all_input_nodes
    between: set[Node] = set()
    for node in sorted(earlier):
        if any(each is x or each in between for each in node.all_input_nodes):
            between.add(node)
    return between


def _behind_views(x: Node) -> list[Node]:
    """`x`, and in turn each node that it is a reshaped copy of with the same rows."""
    chain = [x]
    while chain[-1].target in (*RESHAPES, aten.clone.default, aten.alias.default):
        source = chain[-1].all_input_nodes[0]
        if fake(source).ndim == 0 or str(fake(source).shape[-1]) != str(fake(x).shape[-1]):
            break
        chain.append(source)
    return chain


def _in_row_kernel(
    x: Node, format: _Format, readers: set[Node], feature_major: bool
) -> tuple[list[Node], str] | None:
    """Adds a kernel that computes `x` and quantizes it for `readers`, if the library has one.

    With `feature_major`, a norm writes the values as sparse layers read them.
    """
    chain = _behind_views(x)
    y = chain[-1]
    if not is_contiguous_or_false(fake(y)) or not is_elementwise(y):
        return None
    for view in chain[:-1]:
        # What reads a view for other purposes needs the floats.
        readers = set() if _is_read_beside(view, readers) else {view}
    if norm := norm_before(y):
        results = _add_norm(y, norm, format, readers, feature_major)
        name = ("RMSNorm" if norm.rms else "LayerNorm") + ", feature-major" * feature_major
    elif (
        not format.dtype.is_floating_point
        and not _is_read_beside(y, readers)
        and (found := activation_before(y))
    ):
        source, name, up = found
        arguments = (source, *format, name, up)
        results = add_items(y, add_node(y, _operators.activate_quantize, *arguments))
        name = name if up is None else "gate"
    else:
        return None
    if not is_same_shape(x, y):
        shapes = fake(x).shape, fake(x).shape[:-1]
        results = [add_view(x, *each) for each in zip(results, shapes, strict=False)]
    return results, f"in the kernel of its {name}"


def _place_dynamic(x: Node, readers: list[Layer], generates: bool) -> str | None:
    rotation = readers[0].weight.rotation
    format = _Format(torch.int8, None, 0, rotation)
    own = {layer.node for layer in readers if layer.arrays.count(x) == 1}
    if found := _in_row_kernel(x, format, own, generates and _wants_feature_major(x, readers)):
        (values, scales), where = found
    elif len(readers) > 1:
        first, where = min(layer.node for layer in readers), "in one pass"
        results = add_node(first, _operators.activate_quantize, x, *format, None, None)
        values, scales = add_items(first, results)
    else:
        return None
    parts = (values, scales, 0, tuple(range(fake(x).ndim - 1)), rotation)
    for layer in readers:
        layer.change(x=parts, dtype=dtype_name(fake(layer.node).dtype))
    erase_unread(x)
    return where


def _place_static(values: Node, readers: list[Layer], generates: bool) -> str:
    if values.target is not _operators.quantize:
        return "by the product before" if viewed(values).target is _operators.product else "already"
    x, dtype, scale, zero_point, _, rotation = Quantizer.of(values)
    if (
        isinstance(scale, Node)
        or isinstance(zero_point, Node)
        or zero_point % 1
        or not fake(x).ndim
    ):
        return "in one pass"
    format = _Format(dtype, scale, int(zero_point), rotation)
    is_theirs = set(values.users) == {layer.node for layer in readers}
    feature_major = generates and is_theirs and _wants_feature_major(x, readers)
    if found := _in_row_kernel(x, format, {values}, feature_major):
        values.replace_all_uses_with(found[0][0])
        erase_unread(values)
        return found[1]
    is_plain = dtype is torch.int8 and not rotation and arithmetic.is_safe(scale)
    transposes = generates and is_theirs and all(layer.transposes_x for layer in readers)
    if is_plain and (
        attended := attention.written_by_kernel(x, transposes, scale, int(zero_point))
    ):
        values.replace_all_uses_with(attended)
        erase_unread(values)
        return "in the kernel of its attention"
    # A kernel that computes `x` by rows would be slow to store it by columns.
    transposing = {layer.node for layer in readers if layer.transposes_x}
    transposes = not _is_generated(x) and transposing == set(values.users)
    saves_a_pass = transposes or _is_generated(x)
    if rotation or not (generates and saves_a_pass and arithmetic.is_safe(scale)):
        on_gpu = generates or fake(values).is_cuda
        if on_gpu and is_contiguous_or_false(fake(x)):  # the faster kernel there
            results = add_node(values, _operators.activate_quantize, x, *format, None, None)
            values.replace_all_uses_with(add_items(values, results)[0])
        return "in one pass"

    def quantize(floats: torch.Tensor) -> torch.Tensor:
        q = arithmetic.on_grid(floats, scale, int(zero_point), dtype)
        return q.movedim(-1, 0).contiguous().movedim(0, -1) if transposes else q

    values.replace_all_uses_with(add_traced(values, quantize, x))
    return "in the pass that transposes it" if transposes else "in the kernel that computes it"


def _place_transposing(x: Node, readers: list[Layer]) -> None:
    """Has the kernel that makes `x` write it feature-major, for sparse layers of 16-bit floats."""
    if fake(x).dtype.itemsize != 2:
        return
    own = {layer.node for layer in readers if layer.arrays.count(x) == 1}
    found = None
    if own == set(x.users) and (attended := attention.written_by_kernel(x, True)):
        found = [attended], "in the kernel of its attention, feature-major"
    elif _wants_feature_major(x, readers):
        found = _in_row_kernel(x, _Format(fake(x).dtype, 1.0, 0, 0), own, True)
    if found:
        (values,), where = found
        for layer in readers:
            layer.change(x=values)
            layer.notes.insert(0, f"x is written {where}")
        erase_unread(x)


def _quantizes_tokens(layer: Layer) -> bool:
    """Whether the layer would quantize `x` along its last axis."""
    return (
        "int8" in layer.weight.dtype and layer.weight.shape[1] > 0 and not layer.call.feature_major
    )


def _floats_of(layer: Layer) -> Node | None:
    """What is quantized for the layer, if a row kernel could do that."""
    x = values_of(layer.call.x)
    if x.target is _operators.quantize:
        return Quantizer.of(x).x
    return None if isinstance(layer.call.x, tuple) or not _quantizes_tokens(layer) else x


def lay_out_norms(layers: list[Layer]) -> None:
    for layer in layers:
        if (x := _floats_of(layer)) and (norm := norm_before(_behind_views(x)[-1])):
            layouts.store_by_rows(norm.x)


def _is_transposed_by_norm(layer: Layer) -> bool:
    """Whether a norm that made the layer's 16-bit `x` would be a row kernel."""
    return fake(layer.call.x).dtype.itemsize == 2 and _wants_feature_major(layer.call.x, [layer])


def left_to_rows(layers: list[Layer]) -> set[Node]:
    """The results that a row kernel will read, whose next step costs no more there than in a GPU's
    epilogue: GELU before dynamic quantizing, and a sum that only a norm reads."""
    left: set[Node] = set()
    norms: dict[Node, Norm] = {}
    for layer in layers:
        x, is_static = _floats_of(layer), isinstance(layer.call.x, tuple)
        is_quantized = x is not None
        if not is_quantized and not is_static and _is_transposed_by_norm(layer):
            x = layer.call.x
        if x is None:
            continue
        views = _behind_views(x)
        if not is_contiguous_or_false(fake(y := views[-1])):
            continue
        if norm := norm_before(y):
            norms[y] = norm
        elif is_quantized and not is_static and all(len(view.users) == 1 for view in views):
            match activation_before(y):
                case (source, "gelu" | "gelu_tanh", None):
                    left.add(_behind_views(source)[-1])
    for y, norm in norms.items():
        parts = _summands(norm.x, lambda part: _behind_views(part)[-1] in norms)
        if parts and not _is_read_beside(norm.x, _nodes_between(norm.x, y)):
            left.update(_behind_views(part)[-1] for part in parts)
    return left


def place(layers: list[Layer], generates: bool) -> None:
    """With `generates`, static quantizing becomes Inductor's arithmetic where that saves a pass."""
    readers: dict[tuple[Node, int], list[Layer]] = defaultdict(list)
    sparse_readers: dict[Node, list[Layer]] = defaultdict(list)
    for layer in layers:
        x = layer.call.x
        if isinstance(x, tuple) or _quantizes_tokens(layer):
            readers[values_of(x), layer.weight.rotation].append(layer)
        elif generates and layer.transposes_x:
            sparse_readers[x].append(layer)
    for group in sparse_readers.values():
        _place_transposing(group[0].call.x, group)
    for group in readers.values():
        x = group[0].call.x  # not the key, which may have been replaced since
        if isinstance(x, tuple):
            where: str | None = _place_static(x[0], group, generates)
        else:
            where = _place_dynamic(x, group, generates)
        shared = f", once for {len(group)} layers" if len(group) > 1 else ""
        for layer in group if where else []:
            layer.notes.insert(0, f"x is quantized {where}{shared}")
