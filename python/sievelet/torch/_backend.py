"""The `sievelet` backend of `torch.compile`."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor import config, custom_graph_pass, exc, list_mode_options
from torch._inductor.codegen import custom_extern_kernel_codegen as codegens
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from .. import _native
from . import _operators
from ._epsilons import specialize_epsilons
from ._explain import describe
from ._fusion import fuse, replace_float_products
from ._packages import prepare_calls

_LOG = logging.getLogger("sievelet")

_Pass = Callable[[Graph], None]


def _prepare(graph: Graph, for_package: bool) -> None:
    """A graph that still holds its backward pass is left as it is."""
    if not any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
        remove_noop_ops(graph)  # Inductor's next pass, after which the layers read one mask
        replace_float_products(graph, needs_no_python=for_package)


def _fuse(graph: Graph, for_package: bool) -> None:
    if layers := fuse(graph, needs_no_python=for_package):
        _LOG.info("compiled a graph with these products:\n%s", describe(layers))
    if for_package:
        prepare_calls(graph)


#: By the names of Inductor's settings.
_HOOKS = {"joint_custom_pre_pass": _prepare, "post_grad_custom_pre_pass": _fuse}


class _Fusion(CustomGraphPass):
    """Our passes, after those that the user may have given Inductor for the same hook."""

    def __init__(
        self, hook: str, theirs: _Pass | Sequence[_Pass] | None, for_package: bool
    ) -> None:
        self._hook, self._for_package = hook, for_package
        self._theirs = list(theirs) if isinstance(theirs, Sequence) else [theirs] if theirs else []

    def __call__(self, graph: Graph) -> None:
        for each in self._theirs:
            each(graph)
        _HOOKS[self._hook](graph, self._for_package)

    def uuid(self) -> bytes | None:
        """Part of the key of Inductor's caches. None turns them off."""
        theirs = [getattr(each, "uuid", lambda: None)() for each in self._theirs]
        if None in theirs:
            return None
        sources = tuple(sorted(map(str, Path(__file__).parent.rglob("*.py"))))
        return get_hash_for_files(sources, f"{_native.VERSION} {theirs} {self._for_package}")


def with_fusion(settings: dict[str, Any], for_package: bool = False) -> dict[str, Any]:
    """Inductor's settings, with our passes."""
    # Releases that take a list have kinds of passes that only they know how to call.
    listed = getattr(custom_graph_pass, "get_custom_graph_passes", None)

    def passes(hook: str) -> Any:
        theirs = settings.get(hook, getattr(config, hook))
        if listed and theirs:
            return [*listed(theirs), _Fusion(hook, None, for_package)]
        return _Fusion(hook, theirs, for_package)

    return settings | {hook: passes(hook) for hook in _HOOKS}


def short_operator_messages() -> Any:
    """A context for compiling. When Inductor first meets an operator, it writes out the arguments
    and every kernel before them for its log, even if that is off. Each fused residual doubles that
    text, so an operator that first comes after a deep network would never compile."""
    name_alone = staticmethod(lambda target, *_: f"  target: {target}")
    return mock.patch.object(exc.OperatorIssue, "operator_str", name_alone, create=True)


def _call_python_kernel(node: Any, _: object) -> None:
    """Writes a call into Inductor's Python code. The dispatcher would convert every argument to
    C++ and back, which takes as long as launching the kernel."""
    node.python_kernel_name += ".python_kernel"
    V.graph.wrapper_code.generate_fallback_kernel(node)


class _Backend:
    __name__ = "sievelet"

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        **_: Any,
    ) -> Any:
        """`mode` and `options` are Inductor's. Newer releases add keywords, such as `name`, which
        only label the compilation."""
        settings = {name.replace("-", "_"): value for name, value in (options or {}).items()}
        settings = with_fusion(list_mode_options(mode or "default") | settings)
        for operator in _operators.DEFINED:
            codegen = codegens.CustomCodegen(python=_call_python_kernel)
            codegens.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = codegen
        specialize_epsilons(graph)
        with short_operator_messages():
            return torch._inductor.compile(graph, list(inputs), settings)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = _Backend()
