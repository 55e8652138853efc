"""The `sievelet` backend of `torch.compile`."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, GraphModule

from .. import _native
from ._explain import describe
from ._fusion import fuse

_LOG = logging.getLogger("sievelet")
_HOOK = "post_grad_custom_pre_pass"


class _Fusion(CustomGraphPass):
    """Our passes, after the one that the user may have given Inductor for the same hook."""

    def __init__(self, theirs: Callable[[Graph], None] | None) -> None:
        self._theirs = theirs

    def __call__(self, graph: Graph) -> None:
        if self._theirs is not None:
            self._theirs(graph)
        if layers := fuse(graph):
            _LOG.info("compiled a graph with these products:\n%s", describe(layers))

    def uuid(self) -> bytes | None:
        """Part of the key of Inductor's caches. None turns them off."""
        theirs = "" if self._theirs is None else getattr(self._theirs, "uuid", lambda: None)()
        if theirs is None:
            return None
        sources = tuple(sorted(map(str, Path(__file__).parent.rglob("*.py"))))
        return get_hash_for_files(sources, f"{_native.VERSION} {theirs}")


class _Backend:
    __name__ = "sievelet"

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str = "default",
        options: dict[str, Any] | None = None,
    ) -> Any:
        """`mode` and `options` are Inductor's."""
        settings = {name.replace("-", "_"): value for name, value in (options or {}).items()}
        settings = list_mode_options(mode) | settings
        settings[_HOOK] = _Fusion(settings.get(_HOOK, getattr(config, _HOOK)))
        return torch._inductor.compile(graph, list(inputs), settings)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = _Backend()
