"""The steps from a file to a graph."""

from collections.abc import Mapping, Sequence

from .._arguments import PathLike
from .._graph import Graph
from .._values import Dimension
from . import _forms
from ._activations import ActivationFinder
from ._attributes import check_attributes
from ._lowering import Lowering, check_supported
from ._model import Model, Rule
from ._nodes import op_of
from ._norms import rewrite_norm
from ._optimized import OPTIMIZED_OPS, expand_optimized_node
from ._ports import dtype_of, known_types, shape_of
from ._tables import Tabulator


def import_model(
    graph: Graph,
    path: PathLike,
    inputs: list[str] | None,
    outputs: list[str] | None,
    shapes: Mapping[str, Sequence[Dimension]],
) -> None:
    model = Model(path)
    model.rewrite(_forms.expand_fused_node)
    for argument, names in (("inputs", inputs or []), ("outputs", outputs or [])):
        _forms.restore_floats(model, names)
        model.check_names(argument, names)
    types = known_types(model, inputs or model.inputs, shapes)
    _forms.quantize_from(model, inputs or [])
    inputs, outputs = model.cut(inputs, outputs)
    model.check_nodes()
    expanded = OPTIMIZED_OPS | _forms.QOPERATOR_OPS
    for node in model.originals():
        check_attributes(node, op_of(node) in expanded)
    rules: list[Rule] = [
        expand_optimized_node,
        _forms.expand_gemm,
        _forms.scale_integer_product,
        _forms.expand_integer_product,
        _forms.expand_conv_integer,
        rewrite_norm,
        ActivationFinder(),
        Tabulator(),
    ]
    for rule in rules:
        model.rewrite(rule)
        model.cut(inputs, outputs)
    check_supported(model)

    lowering = Lowering(model, graph)
    for name in inputs:
        shape = shapes[name] if name in shapes else shape_of(name, types)
        lowering.add_input(name, shape, dtype_of(model, name, types))
    for node in model.nodes:
        lowering.add(node)
    dtypes = {name: dtype_of(model, name, types) for name in outputs if name in types}
    graph.set_outputs({name: lowering.output(name, dtypes.get(name)) for name in outputs})
