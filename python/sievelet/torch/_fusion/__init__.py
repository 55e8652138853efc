"""The passes over a graph of ATen operators, after Inductor's decompositions.

Such a graph is functional, so a product can move down to the last step that joins it.
"""

from torch.fx import Graph

from . import (
    attention,
    chains,
    convolutions,
    handover,
    layouts,
    quantizing,
    regions,
    rotary,
    siblings,
    weight_reads,
)
from .graphs import Layer, detach_sizes, gather_constants, layers_of


def replace_float_products(
    graph: Graph, as_on_gpu: bool = False, needs_no_python: bool = False
) -> None:
    """The part of `fuse` that is best done before Inductor's own passes, which pad such products
    and rearrange a softmax between them."""
    weight_reads.run_packed(graph)
    attention.rewrite(graph, as_on_gpu, needs_no_python)


def fuse(graph: Graph, as_on_gpu: bool = False, needs_no_python: bool = False) -> list[Layer]:
    """Rewrites `graph`, and returns its products with notes on what happened to them.

    With `as_on_gpu`, a graph for the CPU also gets the rewrites that pay only on a GPU. With
    `needs_no_python`, it gets only the operators that C++ has too.
    """
    gather_constants(graph)
    detach_sizes(graph)
    graph.eliminate_dead_code()
    replace_float_products(graph, as_on_gpu, needs_no_python)
    rotary.store_tables(graph, as_on_gpu)
    layers = layers_of(graph)
    quantizing.share_inputs(layers)
    graph.eliminate_dead_code()
    quantizing.lay_out_norms(layers)
    layers = list(siblings.split_gates(layers))
    on_gpu = as_on_gpu or all(layer.is_on_gpu for layer in layers)
    left = quantizing.left_to_rows(layers) if on_gpu else set()
    for layer in layers:
        if layer.node in left:
            layer.notes.append("ends: a row kernel does the next step")
        else:
            chains.fold(layer, on_gpu or layer.is_on_gpu)
    layers = siblings.join(siblings.fold_gates(layers))
    regions.write_int8_results(graph)  # before a row kernel can take the quantizer
    quantizing.place(layers, on_gpu)
    graph.eliminate_dead_code()
    handover.hand_over(layers)
    layouts.pin_products(layers)
    graph.eliminate_dead_code()
    layers += convolutions.fuse(graph, as_on_gpu)
    graph.lint()
    return layers
