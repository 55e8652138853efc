"""Changes to a model that are all undone if anything fails."""

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from ._walk import WEIGHT_HOOKS

_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
_ABSENT = object()


def _inherit(new: nn.Module, old: nn.Module) -> None:
    new.training = old.training
    for name in _HOOK_TABLES:
        hooks = getattr(old, name)
        kept = {key: hook for key, hook in hooks.items() if not isinstance(hook, WEIGHT_HOOKS)}
        # The same table where possible, so that the handles of its hooks still remove them.
        setattr(new, name, hooks if len(kept) == len(hooks) else type(hooks)(kept))


def write(tensor: Tensor, values: Tensor) -> None:
    """Changes any parameter in place, even one that was made in inference mode."""
    with torch.inference_mode():
        tensor.copy_(values)


@contextlib.contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while."""
    attributes = vars(owner)
    old, attributes[name] = attributes.get(name, _ABSENT), value
    try:
        yield
    finally:
        attributes[name] = old
        if old is _ABSENT:
            del attributes[name]


def _move(parameter: Tensor, device: torch.device) -> None:
    parameter.data = parameter.data.to(device)


class Edits:
    """A context manager. `model` is the model as edited: another object if its root is replaced."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._undo: list[Callable[[], Any]] = []
        self._parked: list[tuple[weakref.ref[Tensor], torch.device]] = []
        #: Layers whose weight is a view of another module's, which undoing must reach through it.
        self.borrowers: set[nn.Module] = set()
        #: Whether replaced layers refer to themselves, so that only the collector frees them.
        self.leaves_cycles = False
        self._places: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)
        self._index(model)

    def __enter__(self) -> "Edits":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self.undo()
        self._undo.clear()
        self._places.clear()
        self.borrowers.clear()
        if self.leaves_cycles or any(reference() is not None for reference, _ in self._parked):
            gc.collect()
        # What is still alive is back in the model, or held by the caller.
        for reference, device in self._parked:
            if (parameter := reference()) is not None:
                _move(parameter, device)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _index(self, root: nn.Module) -> None:
        for parent in root.modules():
            for name, child in parent._modules.items():
                if child is not None and (parent, name) not in self._places[child]:
                    self._places[child].append((parent, name))

    def on_failure(self, undo: Callable[[], Any]) -> None:
        self._undo.append(undo)

    def put(self, table: dict[str, Any], key: str, value: Any) -> None:
        """Sets an entry of a module's attributes, parameters, buffers or children."""
        old = table.get(key, _ABSENT)
        self.on_failure(
            partial(table.pop, key, None) if old is _ABSENT else partial(table.update, {key: old})
        )
        table[key] = value

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        """Puts `new` wherever `old` is, with its forward hooks."""
        _inherit(new, old)
        if old is self.model:
            self.put(vars(self), "model", new)
        self._places[new] = self._places.pop(old, [])
        for parent, name in self._places[new]:
            self.put(parent._modules, name, new)
        self._index(new)

    def overwrite(self, tensor: Tensor, values: Tensor) -> None:
        self.on_failure(partial(write, tensor, tensor.detach().clone()))
        write(tensor, values)

    def park(self, replaced: nn.Module) -> None:
        """Frees the GPU memory of a replaced layer, which waits on the host in case of failure."""
        weight = replaced._parameters.get("weight")
        if weight is not None and weight.is_cuda and replaced not in self.borrowers:
            self._parked.append((weakref.ref(weight), weight.device))
            _move(weight, torch.device("cpu"))
