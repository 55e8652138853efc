"""Models that accelerate has spread over devices or offloaded, as a `device_map` does.

It wraps each module's `forward` in a hook, which moves the inputs and fetches offloaded tensors.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ._edits import Edits, overriding
from ._offloaded import Offload, offload
from ._stored import BYTES

HOOK = "_hf_hook"
_WRAPPING = (HOOK, "forward", "_old_forward")
#: On a hook that has handed its offloading over to a packed layer.
_OFFLOAD = "packed_offload"


def _hooks_of(module: nn.Module) -> list[Any]:
    hook = vars(module).get(HOOK)
    hooks = getattr(hook, "hooks", [hook])
    return [one for one in hooks if getattr(one, "execution_device", None) is not None]


def _offloading_hook(module: nn.Module) -> Any:
    hooks = (hook for hook in _hooks_of(module) if getattr(hook, "offload", False))
    return next((hook for hook in hooks if not hook.place_submodules), None)


def is_dispatched(model: nn.Module) -> bool:
    return any(map(_hooks_of, model.modules()))


def _tensors_of(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for table in (module._parameters, module._buffers):
        held = [(key, t) for key, t in table.items() if t is not None and key != BYTES]
        yield from ((table, key, tensor) for key, tensor in held)


class _Store:
    """Where a hook finds its module's offloaded tensors."""

    def __init__(self, hook: Any) -> None:
        self._loader = getattr(hook.weights_map, "dataset", hook.weights_map)
        self._prefix = getattr(hook.weights_map, "prefix", "")
        #: These are on the host, and count before those on disk.
        self._held = getattr(self._loader, "state_dict", self._loader)
        self._index = getattr(self._loader, "index", None) or {}

    def read(self, key: str) -> Tensor:
        """On the host. One from a checkpoint is a mapping of its file."""
        name = self._prefix + key
        if name in self._held:
            return self._held[name]  # type: ignore[no-any-return]
        with overriding(self._loader, "device", "cpu"):
            return self._loader[name]  # type: ignore[no-any-return]

    def identity(self, key: str) -> Any:
        """Tied tensors have the same."""
        name = self._prefix + key
        if name in self._held:
            return self._held[name].data_ptr(), self._held[name].shape
        return self._index[name].get("weight_name", name)

    def write(self, edits: Edits, key: str, tensor: Tensor) -> None:
        """Only if it differs, since it then stays in the host's memory."""
        if self._prefix + key in self._held or self._prefix + key in self._index:
            old = self.read(key)
            if old.dtype == tensor.dtype and torch.equal(old, tensor):
                return
        edits.put(self._held, self._prefix + key, tensor.detach().cpu())

    def release_weight(self) -> Offload:
        """Frees a packed layer's weight, and says where it was."""
        start = f"{self._prefix}weight"
        for name in [name for name in self._held if name.startswith(start)]:
            del self._held[name]
        is_on_disk = any(name.startswith(start) for name in self._index)
        return Offload(is_on_disk, getattr(self._loader, "save_folder", None))


def _like(old: Tensor, tensor: Tensor) -> Tensor:
    tensor = tensor.to(old.dtype)
    return nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor


def fetch_offloaded(edits: Edits, modules: list[nn.Module]) -> None:
    """Gives the modules their offloaded tensors, on the host."""
    fetched: dict[Any, Tensor] = {}
    for module in modules:
        if hook := _offloading_hook(module):
            store = _Store(hook)
            for table, key, old in _tensors_of(module):
                if old.is_meta:
                    if (identity := store.identity(key)) not in fetched:
                        fetched[identity] = _like(old, store.read(key))
                    edits.put(table, key, fetched[identity])


def follow_hook(layer: Any) -> None:
    """Does for a packed layer what its new hook cannot: a weight is packed anew for each device."""
    for hook in _hooks_of(layer):
        if getattr(hook, "offload", False):
            store = _Store(hook)
            for table, key, old in _tensors_of(layer):
                if old.is_meta:
                    table[key] = _like(old, store.read(key))
            hook.offload = False
            setattr(hook, _OFFLOAD, store.release_weight())
        if place := getattr(hook, _OFFLOAD, None):
            layer.siblings, layer.shared_input = [], None
        layer.to(hook.execution_device)
        if place:
            offload(layer.stored, place)


def _sent(device: torch.device, value: Any) -> Any:
    """Tensors that are there already are not touched, so that calibration can follow them."""
    return tree_map_only(Tensor, lambda t: t if t.device == device else t.to(device), value)


def _send_inputs(device: torch.device, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return _sent(device, (args, kwargs))


def _send_output(device: torch.device, _: nn.Module, args: Any, output: Any) -> Any:
    return _sent(device, output)


def _reset(table: dict[str, Any], content: dict[str, Any]) -> None:
    table.clear()
    table.update(content)


def _unwrap(edits: Edits, module: nn.Module, handles: contextlib.ExitStack) -> Any:
    """Returns the module's hook. Until it is back, an offloaded module runs on the host."""
    device = torch.empty(0, device=_hooks_of(module)[-1].execution_device).device
    home = torch.device("cpu") if _offloading_hook(module) else device
    attributes = vars(module)
    for table in (attributes, module._parameters, module._buffers):
        edits.on_failure(partial(_reset, table, dict(table)))
    hook, _, forward = (attributes.pop(name) for name in _WRAPPING)
    if getattr(forward, "__func__", None) is not type(module).forward:
        attributes["forward"] = forward
    send = partial(_send_inputs, home)
    handles.enter_context(module.register_forward_pre_hook(send, prepend=True, with_kwargs=True))
    handles.enter_context(module.register_forward_hook(partial(_send_output, device)))
    return hook


@contextlib.contextmanager
def undispatched(edits: Edits) -> Iterator[None]:
    """Within, the innermost modules are plain ones that hold their tensors. Afterwards each module
    is placed as the one of its name was, whatever has changed in between."""
    if not is_dispatched(edits.model):
        yield
        return
    from accelerate.hooks import add_hook_to_module

    modules = dict(edits.model.named_modules())
    leaves = {name: one for name, one in modules.items() if _hooks_of(one) and not one._modules}
    stores = {name: hook for name, one in modules.items() if (hook := _offloading_hook(one))}
    devices = {
        (name, key): tensor.device
        for name, module in modules.items()
        for _, key, tensor in _tensors_of(module)
    }
    fetch_offloaded(edits, list(leaves.values()))
    with contextlib.ExitStack() as handles:
        hooks = {name: _unwrap(edits, module, handles) for name, module in leaves.items()}
        yield

    for name in modules:
        module = edits.model.get_submodule(name)
        for table, key, tensor in _tensors_of(module):
            device = devices.get((name, key), tensor.device)
            is_offloaded = name in stores and (device.type == "meta" or table is module._parameters)
            if is_offloaded and not tensor.is_meta:
                _Store(stores[name]).write(edits, key, tensor)
                edits.put(table, key, _like(tensor, tensor.to("meta")))
            elif device != tensor.device and not is_offloaded and device.type != "meta":
                tensor.data = tensor.data.to(device)  # the same object, so that its ties hold
    for name, hook in hooks.items():
        add_hook_to_module(edits.model.get_submodule(name), hook)
