"""Making one product of several that read the same `x`, and whose weights lie in one buffer."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ... import _native
from ..._native import Step
from .. import _operators
from .graphs import PERMUTE, RESHAPES, Layer, add_node, add_traced, aten, erase_unread, fake, stored
from .links import Link, link_after

_CONTIGUOUS = torch.contiguous_format
_APART = "their weights do not lie side by side in one buffer"


def _window(layer: Layer, first: int, rows: int, gated: bool = False) -> str | None:
    weight = _native.window(layer.weight, first, rows, gated)
    return None if weight is None else _native.layout_of(weight)


def _follows(first: Layer, second: Layer) -> bool:
    return (
        first.buffer is second.buffer and _window(first, first.rows, second.rows) == second.layout
    )


def _reading(layer: Layer) -> tuple[Any, ...]:
    return layer.call.x, layer.call.feature_major, layer.call.transpose_out


def _is_gating(gate: Node, value: Node) -> bool:
    """Whether `gate` is activated, and then multiplies `value`."""
    calls: list[Any] = []
    while len(calls) < 2 and isinstance(link := link_after(gate), Link):
        gate, calls = link.result, calls + link.calls
    names = [call[0] for call in calls]
    is_activated = names[:1] in (["relu"], ["silu"], ["gelu"], ["sigmoid"], ["tanh"])
    return is_activated and names[1:] == ["mul"] and calls[1][1] is value


def _halves(layer: Layer) -> list[Node]:
    """The value and the gate that a bare product's result is cut into, if it is."""
    call, readers = layer.call, list(layer.node.users)
    if call.steps or call.feature_major or call.transpose_out or len(readers) != 1:
        return []
    cut = readers[0]
    is_halved = cut.target is aten.split.Tensor and cut.args[1] == layer.rows / 2
    if not is_halved or cut.args[2:] not in ((-1,), (fake(layer.node).ndim - 1,)):
        return []
    halves = sorted(cut.users, key=lambda half: half.args[1] != 0)
    is_gate = len(halves) == 2 and _is_gating(halves[1], halves[0])
    return halves if is_gate and _window(layer, 0, layer.rows, gated=True) else []


def split_gates(layers: list[Layer]) -> Iterator[Layer]:
    """A layer that holds both a value and its gate becomes two, for `fold_gates` to find."""
    for layer in layers:
        if not (halves := _halves(layer)):
            yield layer
            continue
        rows, call = layer.rows // 2, layer.call
        for first, half, name in zip((0, rows), halves, ("value", "gate"), strict=True):
            bias = call.bias and add_node(
                half, aten.slice.Tensor, call.bias, 0, first, first + rows
            )
            part = Layer(layer.node, f"{layer.name} ({name})")
            part.add_product(half, call._replace(bias=bias), _window(layer, first, rows))
            half.replace_all_uses_with(part.node)
            erase_unread(half)
            yield part


def _gate_of(layer: Layer, products: dict[Node, Layer]) -> tuple[Layer, Layer, Any, Any] | None:
    """The value's layer, the gate's, its activation and the later steps, where `layer` multiplies
    the two. It is itself one or the other."""
    match layer.call.steps:
        case ((Step.activate, activation), (Step.mul, Node() as node), *later) if node in products:
            other = products[node]
            found = None if other.call.steps else (other, layer, activation, later)
        case ((Step.mul, Node() as node), *later) if node in products:
            other = products[node]
            steps = other.call.steps
            is_activated = [step[0] for step in steps] == [Step.activate]
            found = (layer, other, steps[0][1], later) if is_activated else None
        case _:
            return None
    is_read_once = len(node.users) == 1 and layer.arrays.count(node) == 1
    return found if is_read_once and _reading(layer) == _reading(other) else None


def fold_gates(layers: list[Layer]) -> list[Layer]:
    """Returns the layers that remain."""
    products = {layer.node: layer for layer in layers}
    for layer in layers:
        if layer.node not in products or (found := _gate_of(layer, products)) is None:
            continue
        value, gate, activation, later = found
        other = gate if value is layer else value
        is_pair = _follows(value, gate) and value.rows == gate.rows
        if not is_pair or not (layout := _window(value, 0, 2 * value.rows, gated=True)):
            why = "their weights are sparse" if is_pair else _APART
            layer.notes.append(f"not one gated product with {other.name}: {why}")
            continue
        del products[layer.node], products[other.node]
        steps = ((Step.gate, activation, gate.call.bias), *later)
        layer.change(layout, bias=value.call.bias, steps=steps)
        layer.notes.insert(0, f"one gated product with {other.name}")
        products[layer.node] = layer
        erase_unread(other.node)
    return [layer for layer in layers if layer.node in products]


def _runs(group: list[Layer]) -> Iterator[list[Layer]]:
    """The layers in runs of neighbours."""
    left = list(group)
    while left:
        run = [next(layer for layer in left if not any(_follows(other, layer) for other in left))]
        while after := next((other for other in left if _follows(run[-1], other)), None):
            run.append(after)
        left = [layer for layer in left if layer not in run]
        yield run


def _feeds_only_attention(node: Node) -> bool:
    """Attention takes any strides. Other readers may count on those that a result had."""
    return all(
        str(reader.target).startswith("aten._scaled_dot_product")
        or reader.target is _operators.attention
        or (reader.target is PERMUTE and _feeds_only_attention(reader))
        or (_splits_last_axis(reader) and _feeds_only_attention(reader))
        for reader in node.users
    )


def _splits_last_axis(node: Node) -> bool:
    if node.target not in RESHAPES:
        return False
    before, after = fake(node.all_input_nodes[0]), fake(node)
    return str(before.shape[:-1]) == str(after.shape[:-2]) and before.is_contiguous()


def _joined_biases(runs: list[list[Layer]]) -> list[Node | None]:
    """One kernel at the graph's start joins those of every run."""
    biased = [run for run in runs if any(layer.call.bias for layer in run)]
    layers = [layer for run in biased for layer in run]
    given = list(dict.fromkeys(layer.call.bias for layer in layers if layer.call.bias))

    def join(*arrays: torch.Tensor) -> list[torch.Tensor]:
        biases = dict(zip(given, arrays, strict=True))
        # Inductor would fill each missing bias in a kernel of its own.
        zeros = stored(arrays[0].new_zeros(max(layer.rows for layer in layers)))
        whole = torch.cat([biases[x.call.bias] if x.call.bias else zeros[: x.rows] for x in layers])
        return list(whole.split([sum(layer.rows for layer in run) for run in biased]))

    joined = iter(add_traced(min(layer.node for layer in layers), join, *given) if given else [])
    return [next(joined) if run in biased else None for run in runs]


def _join(run: list[Layer], bias: Node | None) -> Layer:
    call, start = run[0].call, min(layer.node for layer in run)
    names = ", ".join(layer.name for layer in sorted(run, key=operator.attrgetter("node")))
    joined = Layer(run[0].node, names, [f"one product for {len(run)} layers"])
    layout = _window(run[0], 0, sum(layer.rows for layer in run))
    joined.add_product(start, call._replace(bias=bias), layout)
    axis = -1 if call.feature_major == call.transpose_out or fake(start).ndim == 1 else -2
    first = 0
    for layer in run:
        part = add_node(layer.node, aten.slice.Tensor, joined.node, axis, first, first + layer.rows)
        if not _feeds_only_attention(layer.node):
            part = add_node(layer.node, aten.clone.default, part, memory_format=_CONTIGUOUS)
        layer.node.replace_all_uses_with(part)
        erase_unread(layer.node)
        first += layer.rows
    return joined


def join(layers: list[Layer]) -> list[Layer]:
    """Joins bare products, as for queries, keys and values. Returns the layers that remain."""
    groups: dict[Any, list[Layer]] = defaultdict(list)
    for layer in layers:
        bias = layer.call.bias
        if not layer.call.steps and (bias is None or bias.op in ("placeholder", "get_attr")):
            groups[_reading(layer), fake(layer.node).dtype].append(layer)
    runs = []
    for group in groups.values():
        found = [run for run in _runs(group) if len(run) > 1]
        for layer in group if len(group) > 1 else []:
            if not any(layer in run for run in found):
                layer.notes.append(f"not one product with the others that read x: {_APART}")
        runs += found
    joined: list[Layer] = []
    for device in dict.fromkeys(run[0].weight.device for run in runs):
        here = [run for run in runs if run[0].weight.device == device]
        joined += map(_join, here, _joined_biases(here))
    remaining = [layer for layer in layers if not any(layer in run for run in runs)]
    return sorted([*remaining, *joined], key=operator.attrgetter("node"))
