"""Saving a converted model, and filling a model from a checkpoint."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import _files
from .._arguments import choice
from .._runtime import devices
from .._weights import Weight
from ._compressed_export import write_compressed_tensors
from ._compressed_tensors import read_checkpoint, schemes_of
from ._dispatch import is_dispatched, undispatched
from ._edits import Edits
from ._filling import DERIVED, VERSION_KEY, Filler, prefixed_modules, settle, slots_of
from ._folders import CONFIG, FILE_NAME, GENERATION, as_path, local_path, read_json, staging
from ._folding import FoldedNorm
from ._layers import PackedLayer
from ._names import renamer
from ._parallel import LocalLayers, is_dtensor
from ._shards import Shards
from ._stored import prevailing_type
from ._walk import check_model, is_spatial, named_modules
from ._whole import Cutter, cut_floats, write_whole

#: 2 adds rotated layers, asymmetric dynamic ones, layers of their own float type, convolutions
#: with a kernel or padding, and folded batch norms.
_VERSIONS = (1, 2)


def _device_for(model: nn.Module, given: Any) -> torch.device:
    if given is None:
        parameters: list[Any] = list(model.parameters())
        held = (parameter.device for parameter in parameters if not parameter.is_meta)
        meshes = (p.device_mesh.device_type for p in parameters if is_dtensor(p))
        given = next(held, None) or next(meshes, "cpu")
    try:
        device = torch.empty(0, device=given).device  # which gives plain "cuda" its index
    except (AssertionError, RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {given!r}; expected one of {list(devices())}")
    return device


def save(
    model: nn.Module,
    directory: str | os.PathLike[str],
    format: Literal["sievelet", "compressed-tensors"] = "sievelet",
) -> None:
    """Writes the model's packed weights, parameters and buffers, for `load` on any device.

    A Hugging Face model's configuration goes beside them. `"compressed-tensors"` is for other
    libraries, and holds only unrotated int8, dense or 2:4. Old files stay until the new are whole.
    All ranks of a sharded model call this, and the first writes the whole model.
    """
    check_model(model)
    writers = {"sievelet": _write, "compressed-tensors": write_compressed_tensors}
    write_whole(model, partial(choice("format", format, writers), model, as_path(directory)))


def _write(model: nn.Module, folder: Path) -> None:
    entries: dict[str, Any] = {VERSION_KEY: torch.tensor(1, device="cpu")}
    for name, module, table, key in slots_of(model):
        if (tensor := table[key].detach()).is_meta:
            raise ValueError(f"{name} is on the meta device; expected a model that has its values")
        name += DERIVED if key in module._non_persistent_buffers_set else ""
        entries[name] = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    prevailing = prevailing_type(entries.values()) or torch.float32
    for prefix, module in prefixed_modules(model):
        is_new = isinstance(module, PackedLayer) and (is_spatial(module) or module.result_scale)
        if is_new or isinstance(module, FoldedNorm):
            entries[VERSION_KEY] = torch.tensor(2, device="cpu")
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
            if module.dtype != prevailing or module.stored.packed.rotation or module.is_asymmetric:
                entries[VERSION_KEY] = torch.tensor(2, device="cpu")

    with staging(folder) as staged:
        config = getattr(model, "config", None)
        if config is not None and hasattr(config, "save_pretrained"):
            config = copy.copy(config)
            vars(config).pop("quantization_config", None)  # it describes files that are not these
            config.save_pretrained(staged)
        generation: Any = getattr(model, "generation_config", None)
        if hasattr(generation, "to_json_file"):
            generation.to_json_file(staged / GENERATION)
        _files.save(folder / FILE_NAME, entries)


def load(
    model: nn.Module,
    directory: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    progress: bool = True,
) -> Any:
    """Fills the model, which may be on the meta device, and returns it in eval mode.

    `directory` is a folder or a Hub id, with what `save` or `save_pretrained` wrote, or a W8A8
    compressed-tensors checkpoint. Packed layers never exist as floats. `device` is by default the
    model's, or the CPU. If anything fails, the model is as it was.
    """
    check_model(model)
    if is_dispatched(model):
        if device is not None:
            raise ValueError(f"device is {device!r}; expected None for a model with a device_map")
        device = "cpu"  # from where each tensor goes to its place
    device = _device_for(model, device)
    path = local_path(directory)
    with torch.inference_mode(False), torch.device("cpu"), Edits(model) as edits:
        with undispatched(edits):
            _fill(edits, path, device, "loading" if progress else None)
        _restore_generation(edits, path / GENERATION)
        settle(edits.model)
    return edits.model.eval()


def _fill(edits: Edits, path: Path, device: torch.device, label: str | None) -> None:
    local = LocalLayers(edits)
    entries = _read(path, edits.model, device, label)
    try:
        Cutter(edits.model).cut_layers(entries)
        local.put_back(lambda name: isinstance(entries.get(f"{name}.weight".lstrip(".")), Weight))
        cut_floats(edits.model, entries)
        Filler(edits, entries, device).fill()
    except ValueError as error:
        raise ValueError(f"{path} does not fit the model: {error}") from None


def _restore_generation(edits: Edits, path: Path) -> None:
    """The tokens that end a Hugging Face model's answers are often named only there."""
    attributes = vars(named_modules(edits.model)[0][1])
    settings: Any = attributes.get("generation_config")
    if path.is_file() and hasattr(settings, "from_dict"):
        edits.put(attributes, "generation_config", settings.from_dict(read_json(path)))


def _read(path: Path, model: nn.Module, device: torch.device, label: str | None) -> dict[str, Any]:
    if (path / FILE_NAME).is_file():
        path /= FILE_NAME
    elif (path / CONFIG).is_file():
        return _read_pretrained(path, model, device, label)
    elif not path.is_file():
        state = f"holds neither {FILE_NAME} nor config.json" if path.exists() else "does not exist"
        raise ValueError(f"{path} {state}; expected a saved model")
    if cutter := Cutter(model):
        shards = Shards.of_archive(path)
        if VERSION_KEY not in shards.unread:
            shards.rename(renamer(model))
        entries: Any = shards.take_packed(partial(cutter.weight, device=device), label)
        entries |= shards.take_the_rest(device)
    else:
        entries = _files.read(path, device, label is not None)
    if not isinstance(entries, dict):
        raise ValueError(f"{path} holds a {type(entries).__name__}; expected a model's tensors")
    version = entries.get(VERSION_KEY)
    is_known = isinstance(version, Tensor) and any(version.eq(one).all() for one in _VERSIONS)
    if version is not None and not is_known:
        raise ValueError(f"{path} is of model format {version}; this release reads 1 and 2")
    if version is None:  # a file that was packed without its model has a checkpoint's names
        names = map(renamer(model), entries)
        entries = {name: e for name, e in zip(names, entries.values(), strict=True) if name}
    return dict(entries)


def _read_pretrained(
    folder: Path, model: nn.Module, device: torch.device, label: str | None
) -> dict[str, Any]:
    schemes = schemes_of(folder)
    has_weights = any(folder.glob("model*.safetensors*"))
    shards = Shards.of_folder(folder) if schemes or has_weights else Shards([])
    shards.rename(renamer(model))
    if shards.packed_names():  # what `save_pretrained` wrote of a converted model
        packed = shards.take_packed(partial(Cutter(model).weight, device=device), label)
        return {VERSION_KEY: torch.tensor(1), **packed, **shards.take_the_rest(device)}
    if schemes is not None:
        return read_checkpoint(shards, schemes, model, device, label)
    state = "holds a float model" if has_weights else f"holds a float model, or lacks {FILE_NAME}"
    raise ValueError(f"{folder} {state}; load a float model as usual, and convert it")
