"""Saving a converted model, and filling a model from a checkpoint."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _files
from .._progress import progress as with_progress
from .._runtime import devices
from ._compressed_tensors import read_checkpoint, schemes_of
from ._edits import Edits
from ._filling import DERIVED, VERSION_KEY, Filler, prefixed_modules, slots_of
from ._layers import PackedLayer, join_siblings, mark_odd_types
from ._shards import Shards, read_json
from ._stored import prevailing_type
from ._walk import check_model, named_modules

#: Not `model.safetensors`, so that saving into a float model's folder leaves that model whole.
FILE_NAME = "sievelet.safetensors"
#: 2 adds rotated layers, and layers of their own float type.
_VERSIONS = (1, 2)
_HEADER = "weight.header"
_GENERATION = "generation_config.json"


def _path(directory: Any) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory is a {type(directory).__name__}; expected a str or a Path")
    return Path(directory)


def _device_for(model: nn.Module, given: Any) -> torch.device:
    if given is None:
        held = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
        given = next(held, "cpu")
    try:
        device = torch.empty(0, device=given).device  # which gives plain "cuda" its index
    except (AssertionError, RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {given!r}; expected one of {list(devices())}")
    return device


def save(model: nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes the model's packed weights, parameters and buffers, for `load` on any device.

    A Hugging Face model's configuration goes beside them. Old files stay until the new are whole.
    """
    check_model(model)
    folder = _path(directory)
    entries: dict[str, Any] = {VERSION_KEY: torch.tensor(1, device="cpu")}
    for name, module, table, key in slots_of(model):
        if (tensor := table[key].detach()).is_meta:
            raise ValueError(f"{name} is on the meta device; expected a model that has its values")
        name += DERIVED if key in module._non_persistent_buffers_set else ""
        entries[name] = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    prevailing = prevailing_type(entries.values()) or torch.float32
    for prefix, module in prefixed_modules(model):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise TypeError(
                f"{prefix[:-1] or 'model'} has extra state; only a state_dict holds that"
            )
        if isinstance(module, PackedLayer):
            if module.stored.is_absent:
                raise ValueError(f"{prefix}weight has no values; expected a model that has them")
            entries |= {f"{prefix}weight": module.stored.packed, **module.grid_tensors(prefix)}
            if module.dtype != prevailing:
                entries |= module.type_tensors(prefix)
            if module.dtype != prevailing or module.stored.packed.rotation:
                entries[VERSION_KEY] = torch.tensor(2, device="cpu")

    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder, prefix=".saving-")
    except OSError as error:
        raise ValueError(f"{folder}: cannot be written as a folder: {error.strerror}") from None
    with scratch as staging:
        config = getattr(model, "config", None)
        if config is not None and hasattr(config, "save_pretrained"):
            config.save_pretrained(staging)
        generation: Any = getattr(model, "generation_config", None)
        if hasattr(generation, "to_json_file"):
            generation.to_json_file(Path(staging) / _GENERATION)
        _files.save(folder / FILE_NAME, entries)
        for path in Path(staging).iterdir():
            path.replace(folder / path.name)


def load(
    model: nn.Module,
    directory: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    progress: bool = True,
) -> Any:
    """Fills the model, which may be on the meta device, and returns it in eval mode.

    `directory` holds what `save` wrote, or a W8A8 compressed-tensors checkpoint. Packed layers
    never exist as floats. `device` is by default the model's, or the CPU. If anything fails, the
    model is as it was.
    """
    check_model(model)
    path = _path(directory)
    device = _device_for(model, device)
    with torch.inference_mode(False), torch.device("cpu"), Edits(model) as edits:
        entries = _read(path, model, device, progress)
        try:
            Filler(edits, entries, device).fill()
        except ValueError as error:
            raise ValueError(f"{path} does not fit the model: {error}") from None
        del entries  # so that each weight is freed as it joins its siblings
        join_siblings(edits.model)
        mark_odd_types(edits.model)
        _restore_generation(edits, path / _GENERATION)
    return edits.model.eval()


def _restore_generation(edits: Edits, path: Path) -> None:
    """The tokens that end a Hugging Face model's answers are often named only there."""
    attributes = vars(named_modules(edits.model)[0][1])
    settings: Any = attributes.get("generation_config")
    if path.is_file() and hasattr(settings, "from_dict"):
        edits.put(attributes, "generation_config", settings.from_dict(read_json(path)))


def _read(path: Path, model: nn.Module, device: torch.device, progress: bool) -> dict[str, Any]:
    if (path / FILE_NAME).is_file():
        path /= FILE_NAME
    elif (path / "config.json").is_file():
        schemes, shards = schemes_of(path), Shards(path)
        if any(key.endswith(_HEADER) for key in shards.unread):
            return _read_state_dict(shards, device, progress)
        if schemes is None:
            raise ValueError(f"{path} holds a float model; load it as usual, and convert it")
        return read_checkpoint(shards, schemes, model, device, progress)
    elif not path.is_file():
        state = f"holds neither {FILE_NAME} nor config.json" if path.exists() else "does not exist"
        raise ValueError(f"{path} {state}; expected a saved model")
    entries = _files.read(path, device, progress)
    if not isinstance(entries, dict):
        raise ValueError(f"{path} holds a {type(entries).__name__}; expected a model's tensors")
    version = entries.get(VERSION_KEY)
    is_known = isinstance(version, Tensor) and any(version.eq(one).all() for one in _VERSIONS)
    if version is not None and not is_known:
        raise ValueError(f"{path} is of model format {version}; this release reads 1 and 2")
    return entries


def _read_state_dict(shards: Shards, device: torch.device, progress: bool) -> dict[str, Any]:
    """What `save_pretrained` wrote of a converted model."""
    starts = [key.removesuffix("header") for key in shards.unread if key.endswith(_HEADER)]
    entries: dict[str, Any] = {VERSION_KEY: torch.tensor(1)}
    for start in with_progress(starts, "loading", progress):
        keys = [key for key in shards.unread if key.startswith(start)]
        parts = {key.removeprefix(start): shards.take(key) for key in keys}
        try:
            entries[start[:-1]] = _files.weight_from(parts, device)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{start[:-1]}: {error}") from None
    return entries | shards.take_the_rest(device)
