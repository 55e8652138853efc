"""Saving and loading."""

from collections.abc import Mapping
from typing import Any

from . import _native
from ._arguments import Array, PathLike, check_path
from ._frameworks import NUMPY, Framework, Torch, device_name, framework_of
from ._graph import Graph
from ._progress import in_parallel
from ._weights import Weight


def tensors_of(weight: Weight, like: Array) -> dict[str, Array]:
    """The parts that files hold of `weight`, as host arrays of `like`'s framework."""
    framework = framework_of(like)
    parts = _native.weight_parts(framework, weight._packed)
    return {part: framework.finish(array) for part, array in parts.items()}


def weight_from(tensors: Mapping[str, Array], device: Any = None) -> Weight:
    """The inverse of `tensors_of`, which checks the parts as `load` does."""
    framework = framework_of(tensors.get("values"))
    name = device_name(framework, "cpu" if device is None else device)
    return Weight(*_native.weight_from_parts(framework, dict(tensors), name), framework)


def save(path: PathLike, obj: Weight | Mapping[str, Any] | Graph) -> None:
    """Writes a `Weight`, a dict of weights and arrays, or a `Graph`, as one safetensors file.

    Any device and every later release can load it. The old file stays until the new one is whole,
    and what is used twice is stored once.
    """
    check_path(path)
    if isinstance(obj, Weight):
        _native.save_weight(path, obj._packed)
    elif isinstance(obj, Graph):
        _native.save_graph(path, obj._graph)
    elif isinstance(obj, Mapping):
        _native.save_checkpoint(NUMPY, path, dict(_native_item(*item) for item in obj.items()))
    else:
        raise TypeError(f"obj is a {type(obj).__name__}; expected a Weight, a dict or a Graph")


def _native_item(name: Any, value: Any) -> tuple[str, Any]:
    if not isinstance(name, str):
        raise TypeError(f"obj has the key {name!r}; expected a str")
    name.encode()  # raises a ValueError for half a surrogate pair, which no file can hold
    if isinstance(value, Weight):
        return name, value._packed
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"obj[{name!r}] is a {type(value).__name__}; expected a Weight or an array")
    return name, value


def load(path: PathLike, device: Any = None) -> Any:
    """Reads what `save` wrote, and packs it for `device`, by default the CPU.

    A dict's arrays are PyTorch's, on `device`, if that is a `torch.device`, and otherwise numpy's.
    A file that is damaged or of a newer format raises a `ValueError` that gives the reason.
    """
    return read(path, device, shows_progress=False)


def read(path: PathLike, device: Any, shows_progress: bool) -> Any:
    check_path(path)
    framework = Torch() if type(device).__module__ == "torch" else NUMPY
    return read_into(framework, path, device, shows_progress)


def read_into(
    framework: Framework, path: PathLike, device: Any, shows_progress: bool = False
) -> Any:
    name = device_name(framework, "cpu" if device is None else device)
    archive = _native.Archive(path)
    if archive.kind == "graph":
        return Graph._wrapping(archive.read_graph(name))
    entries = _read_entries(archive, framework, name, shows_progress)
    return entries.popitem()[1] if archive.kind == "weight" else entries


def _read_entries(
    archive: _native.Archive, framework: Framework, device: str, shows_progress: bool
) -> dict[str, Any]:
    entries = archive.entries
    # Entries that are stored under one name are one object.
    indices = {(is_weight, stored): n for n, (_, is_weight, stored) in enumerate(entries)}

    def read_weight(index: int) -> Weight:
        return Weight(*archive.read_weight(framework, index, device), framework)

    def read_arrays() -> None:
        for key in indices.keys() - weights.keys():
            objects[key] = archive.read_array(framework, indices[key], device)

    objects: dict[Any, Any] = {}
    weights = {key: index for key, index in indices.items() if key[0]}
    label = "loading" if shows_progress else None
    packed = in_parallel(read_weight, weights.values(), label, meanwhile=read_arrays)
    objects.update(zip(weights, packed, strict=True))
    return {name: objects[is_weight, stored] for name, is_weight, stored in entries}
