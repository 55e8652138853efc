"""Reading and editing an FX graph, with each node's fake value kept right."""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._guards import detect_fake_mode
from torch._inductor.pattern_matcher import fwd_only
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm as _memory_order
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ... import _native
from .. import _calls, _operators
from .._calls import Product

aten = torch.ops.aten

CAST = torch.ops.prims.convert_element_type.default
PERMUTE = aten.permute.default
RESHAPES = (
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)


def fake(node: Node) -> Any:
    return node.meta.get("val")


def is_elementwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def viewed(node: Node) -> Node:
    """The node that `node` is a reshaped or permuted view of, or else itself."""
    while node.target in (PERMUTE, *RESHAPES):
        node = node.all_input_nodes[0]
    return node


_PURE = (
    *(_operators.quantize, _operators.quantize_dynamic, operator.getitem),
    *(PERMUTE, *RESHAPES, aten.expand.default, aten.scalar_tensor.default),
)


def formula(value: Any, depth: int = 5) -> str:
    """Equal for values that are computed from the same nodes in the same way."""

    def of_node(node: Node) -> str:
        if depth == 0 or not (is_elementwise(node) or node.target in _PURE):
            return node.name
        return f"{node.target}{formula((node.args, node.kwargs), depth - 1)}"

    return repr(map_arg(value, of_node))


def is_range(node: Node) -> bool:
    """Whether it counts 0, 1, 2 and so on."""
    is_iota = node.target is torch.ops.prims.iota.default
    return is_iota and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)


def is_same_shape(first: Node, second: Node) -> bool:
    shapes = fake(first).shape, fake(second).shape
    return len(shapes[0]) == len(shapes[1]) and statically_known_true(sym_eq(*shapes))


def has_strides_of(model: torch.Tensor, array: torch.Tensor) -> bool:
    return all(
        statically_known_true(size == 1) or statically_known_true(wanted == stride)
        for size, wanted, stride in zip(model.shape, model.stride(), array.stride(), strict=True)
    )


def with_strides_of(model: torch.Tensor, array: torch.Tensor) -> torch.Tensor:
    """Later views count on a result's strides, which an operand's may have decided."""
    with disable_proxy_modes_tracing():  # a tracer does not know the sizes of `model`
        order = None if is_contiguous_or_false(model) else _memory_order(model)[0]
    if order is None:
        return array.contiguous()
    return array.permute(order).contiguous().movedim(list(range(len(order))), order)


def unexpanded(array: torch.Tensor) -> torch.Tensor:
    """With the axes along which it only repeats left at one."""
    return array[tuple(slice(1 if statically_known_true(s == 0) else None) for s in array.stride())]


def stored(array: torch.Tensor) -> torch.Tensor:
    """Has Inductor keep it in memory, and contiguous. It may otherwise choose other strides, or
    compute it anew in each reader."""
    array = array.contiguous()
    return array.as_strided(array.shape, array.stride())


class Quantizer(NamedTuple):
    """The arguments of a node of `sievelet::quantize`."""

    x: Node
    dtype: torch.dtype
    scale: Any
    zero_point: Any
    axes: tuple[int, ...]
    rotation: int

    @classmethod
    def of(cls, node: Node) -> "Quantizer":
        arguments: Any = node.args
        x, dtype, scales, scale, zero_points, zero_point, axes, rotation = arguments
        parameters = _calls.either(scales, scale), _calls.either(zero_points, zero_point)
        return cls(x, dtype, *parameters, tuple(axes), rotation)


def name_of(node: Node) -> str:
    """What a node does, such as "add"."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def add_node(before: Node, target: Callable[..., Any], *args: Any, **options: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, options)
    values = map_arg(args, fake)
    with detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = target(*values, **options)
    return node


def add_items(before: Node, results: Node) -> list[Node]:
    """Adds a node for each of an operator's results."""
    items = []
    for index, value in enumerate(fake(results)):
        with before.graph.inserting_before(before):
            items.append(before.graph.call_function(operator.getitem, (results, index)))
        items[-1].meta["val"] = value
    return items


def _symbol_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def symbols_before(before: Node) -> dict[Any, Node]:
    """A node for each symbol so far. An exported graph has them only in its inputs' shapes, so
    this adds those that are missing."""
    graph = before.graph
    earlier = list(itertools.takewhile(lambda node: node is not before, graph.nodes))
    found = {symbol: n for n in reversed(earlier) if (symbol := _symbol_of(fake(n))) is not None}
    for node in graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(fake(node), "shape", ())):
            if (symbol := _symbol_of(size)) is not None and symbol not in found:
                with graph.inserting_before(before):
                    found[symbol] = graph.call_function(aten.sym_size.int, (node, axis))
                found[symbol].meta["val"] = size
    return found


def traceable(before: Node, sizes: Sequence[Any]) -> list[Any]:
    """The same sizes, for the function of `add_traced`. A tracer cannot work out one such as
    `height // 8` by itself, so they are computed again from their symbols."""
    if all(isinstance(size, int) for size in sizes):
        return list(sizes)
    known = {symbol: fake(node) for symbol, node in symbols_before(before).items()}
    return [
        sympy_interp(PythonReferenceAnalysis, known, size.node.expr)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= known.keys()
        else size
        for size in sizes
    ]


def add_traced(before: Node, function: Callable[..., Any], *inputs: Node) -> Any:
    """Adds the nodes of `function(*inputs)`. Any other sizes that it uses must be `traceable`."""
    arguments = [*inputs, *symbols_before(before).values()]
    values = [fake(node) for node in arguments]
    with detect_fake_mode(values):  # type: ignore[union-attr]
        traced = fwd_only(lambda *given: function(*given[: len(inputs)]), values).graph
    places = dict(zip(traced.find_nodes(op="placeholder"), arguments, strict=True))
    with before.graph.inserting_before(before):
        return before.graph.graph_copy(traced, places)


def add_view(before: Node, array: Node, shape: Sequence[Any]) -> Node:
    view: Node = add_traced(before, lambda x: x.view(traceable(before, shape)), array)
    return view


def pin_strides(node: Node) -> None:
    """Has Inductor give an operator's inputs the strides of their fake values. It is otherwise
    free to choose them, for an operator that a pass has added."""
    node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), fake)


def erase_unread(node: Node) -> None:
    """Erases a node that nothing reads, and in turn those that only it read."""
    if node.op == "call_function" and not node.users and not node._erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            erase_unread(each)


def gather_constants(graph: Graph) -> None:
    """Reads each constant once, at the start. An exported model's weights are constants, read anew
    for each use, and the passes know a shared buffer by its node."""
    start = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    first: dict[Any, Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        if first.setdefault(node.target, node) is not node:
            node.replace_all_uses_with(first[node.target])
            graph.erase_node(node)
        elif start < node:
            start.prepend(node)


def detach_sizes(graph: Graph) -> None:
    """Takes each size from the first tensor that has it, so that asking for one reads no result."""
    first: dict[Any, tuple[Node, int]] = {}
    for node in graph.nodes:
        value = fake(node)
        if isinstance(value, torch.Tensor):
            for axis, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    first.setdefault(size.node.expr, (node, axis))
        elif node.target is aten.sym_size.int and isinstance(value, torch.SymInt):
            node.args = first.get(value.node.expr, node.args)


@dataclass(eq=False)
class Layer:
    """A product's node, with what the passes have done to it."""

    node: Node
    name: str
    notes: list[str] = field(default_factory=list)

    @property
    def buffer(self) -> Any:
        return self.node.args[0]

    @property
    def layout(self) -> str:
        return str(self.node.args[1])

    @property
    def weight(self) -> _native.Weight:
        return _operators.read_layout(self.layout)

    @property
    def rows(self) -> int:
        return self.weight.shape[0]

    @property
    def is_on_gpu(self) -> bool:
        return self.weight.device != "cpu"

    @property
    def call(self) -> Product:
        arguments: Any = self.node.args[2:]
        return _calls.product_of(*arguments)

    @property
    def arrays(self) -> list[Node]:
        """The call's tensors, each as often as it is given."""
        found: list[Node] = []
        map_arg(self.node.args[2:], found.append)
        return found

    @property
    def transposes_x(self) -> bool:
        """Whether the kernel wants the tokens contiguous, in a call that has them as rows."""
        call = self.call
        return self.weight.prefers_feature_major and not (call.feature_major or call.transpose_out)

    def add_product(self, before: Node, call: Product, layout: str | None = None) -> Node:
        """Adds another call with this weight's buffer, which the layer stands for from now on."""
        old = self.node
        weight = self.buffer, layout or self.layout
        self.node = add_node(before, _operators.product, *weight, *_calls.arguments_of(call))
        self.node.meta.update({k: old.meta[k] for k in _ORIGINS if k in old.meta})
        return self.node

    def change(self, layout: str | None = None, **fields: Any) -> None:
        """Changes the call, to one with the same result."""
        old = self.node
        old.replace_all_uses_with(self.add_product(old, self.call._replace(**fields), layout))
        old.graph.erase_node(old)


_ORIGINS = ("nn_module_stack", "stack_trace")


def label_of(node: Node) -> str:
    """The path of the module that made the call, or else the node's name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    names = re.findall(r"\w+", paths[-1]) if paths else []
    return (
        ".".join(name for name in names[2:] if name not in ("_modules", "_orig_mod")) or node.name
    )


def layers_of(graph: Graph) -> list[Layer]:
    nodes = graph.find_nodes(op="call_function", target=_operators.product)
    return [Layer(node, label_of(node)) for node in nodes]
