"""What the backend does to a model, found without generating any code."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from ._fusion.graphs import Layer


def describe(layers: "Sequence[Layer]") -> str:
    lines = []
    for layer in layers:
        weight = layer.weight
        pattern = f"in strips of {weight.vector}" if weight.vector else "dense"
        pattern = "2:4" if weight.is_two_four else pattern
        lines.append(f"{layer.name}: {list(weight.shape)} {weight.dtype} {pattern}")
        lines += [f"  {note}" for note in layer.notes]
    return "\n".join(lines)


def interpreter(rewrite: Callable[[torch.fx.Graph], object]) -> Any:
    """A backend that rewrites the graph that Inductor would see, and runs it node by node."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._inductor import inductor_prims
    from torch._inductor.decomposition import select_decomp_table

    from ._epsilons import specialize_epsilons

    def fma(a: Any, b: Any, c: Any) -> Any:
        """Outside Inductor's kernels its own rounds twice."""
        return (a.double() * b + c).to(a.dtype)

    def compiler(module: Any, _: Any) -> Any:
        for each in module.modules():  # branches and loops have graphs of their own
            rewrite(each.graph)
            for node in each.graph.nodes:
                if node.target is inductor_prims.fma:
                    node.target = fma
            each.recompile()
        return make_boxed_func(module)

    def backend(module: Any, inputs: Any) -> Any:
        specialize_epsilons(module)
        lower = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
        return lower(module, inputs)

    return backend


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Lists each product of `model(*args, **kwargs)`, what is fused into it, and why no more is.

    It runs the model once. `model` is a module or a function, compiled or not.
    """
    from ._fusion import fuse

    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}; expected a module or a function")
    graphs: list[list[Layer]] = []

    def run() -> Any:
        return model(*args, **kwargs)

    backend = interpreter(lambda graph: graphs.append(fuse(graph)))
    try:
        with torch.no_grad():
            torch.compile(run, backend=backend, dynamic=False)()
    finally:
        torch._dynamo.eval_frame.remove_from_cache(run)
    return (
        "\n(another graph)\n".join(describe(layers) for layers in graphs if layers) or "no products"
    )
