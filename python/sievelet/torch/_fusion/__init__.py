"""The passes over a graph of ATen operators, after Inductor's decompositions.

Such a graph is functional, so a product can move down to the last step that joins it.
"""

from torch.fx import Graph

from . import chains, handover, quantizing, siblings
from .graphs import Layer, detach_sizes, layers_of


def fuse(graph: Graph, generates_quantizing: bool | None = None) -> list[Layer]:
    """Rewrites `graph`, and returns its products with notes on what happened to them.

    Inductor generates the code that quantizes activations on a GPU, or as the option says.
    """
    if not layers_of(graph):
        return []
    detach_sizes(graph)
    graph.eliminate_dead_code()
    layers = layers_of(graph)
    quantizing.share_inputs(layers)
    graph.eliminate_dead_code()
    layers = list(siblings.split_gates(layers))
    for layer in layers:
        chains.fold(layer)
    layers = siblings.join(siblings.fold_gates(layers))
    if generates_quantizing is None:
        generates_quantizing = all(layer.is_on_gpu for layer in layers)
    quantizing.place(layers, generates_quantizing)
    graph.eliminate_dead_code()
    handover.hand_over(layers)
    graph.eliminate_dead_code()
    graph.lint()
    return layers
