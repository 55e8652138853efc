"""What the core hands to a framework's plug-in, without importing it.

A plug-in sets its hooks here when it is imported. The first use of a hook that is not there yet
calls `load`. They are module attributes because PyTorch's tracer reads those by running real code.
"""

from collections.abc import Callable
from typing import Any

#: Imports a plug-in by name. The package sets it.
load: Callable[[str], object]


def register(plugin: str, **hooks: object) -> None:
    """Makes each hook an attribute, such as `torch_tracing` for the hook `tracing` of "torch"."""
    globals().update({f"{plugin}_{name}": hook for name, hook in hooks.items()})


def __getattr__(name: str) -> Any:
    if name.startswith("torch_"):
        load("torch")  # noqa: F821
    if name not in globals():
        raise AttributeError(f"no plug-in has registered {name!r}")
    return globals()[name]
