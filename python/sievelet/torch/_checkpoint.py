"""Saving a converted model, and filling a model from a checkpoint."""

import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _files
from .._progress import progress as with_progress
from .._quantize import Quantized, dequantize
from .._weights import Weight
from ._attention import leave_fused_paths, split_attention
from ._compressed_tensors import read_checkpoint, schemes_of
from ._edits import Edits
from ._layers import PackedLayer, check_weight, join_siblings, packed_layer
from ._shards import Shards
from ._stored import Grid, Stored
from ._walk import check_model, form_obstacle, is_transposed, matrix_of

#: Not `model.safetensors`, so that saving into a float model's folder leaves that model whole.
FILE_NAME = "sievelet.safetensors"
#: Counts the conventions of this file; the weights' own format has its own version.
_VERSION_KEY = "sievelet.torch.version"
_VERSION = 1
_HEADER = "weight.header"


def _path(directory: Any) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory is a {type(directory).__name__}; expected a str or a Path")
    return Path(directory)


def _prefixed(model: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = model.named_modules(remove_duplicate=False)
    return [(f"{name}." if name else "", module) for name, module in modules]


def _slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any], str]]:
    """Each parameter and buffer under each of its names, with its module, table and key there."""
    for prefix, module in _prefixed(model):
        for table in (module._parameters, module._buffers):
            held = [key for key, tensor in table.items() if tensor is not None]
            yield from ((prefix + key, module, table, key) for key in held)


def save(model: nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes the model's packed weights, parameters and buffers, for `load` on any device.

    A Hugging Face model's configuration goes beside them. Old files stay until the new are whole.
    """
    check_model(model)
    folder = _path(directory)
    entries: dict[str, Any] = {_VERSION_KEY: torch.tensor(_VERSION, device="cpu")}
    for name, _, table, key in _slots(model):
        if (tensor := table[key].detach()).is_meta:
            raise ValueError(f"{name} is on the meta device; expected a model that has its values")
        entries[name] = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    for prefix, module in _prefixed(model):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise TypeError(
                f"{prefix[:-1] or 'model'} has extra state; only a state_dict holds that"
            )
        if isinstance(module, PackedLayer):
            entries |= {f"{prefix}weight": module.stored.packed, **module.grid_tensors(prefix)}

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
        config = getattr(model, "config", None)
        if config is not None and hasattr(config, "save_pretrained"):
            config.save_pretrained(staging)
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
    real = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    device = next(real, "cpu") if device is None else device
    device = torch.empty(0, device=device).device
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}; expected a CPU or CUDA one")
    with torch.inference_mode(False), torch.device("cpu"), Edits(model) as edits:
        entries = _read(path, model, device, progress)
        try:
            _Filler(edits, entries, device).fill()
        except ValueError as error:
            raise ValueError(f"{path} does not fit the model: {error}") from None
        del entries  # so that each weight is freed as it joins its siblings
        join_siblings(edits.model)
    return edits.model.eval()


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
    entries = _files.load(path, device)
    if not isinstance(entries, dict):
        raise ValueError(f"{path} holds a {type(entries).__name__}; expected a model's tensors")
    version = entries.get(_VERSION_KEY)
    if version is not None and not (isinstance(version, Tensor) and version.eq(_VERSION).all()):
        raise ValueError(f"{path} is of model format {version}; this release reads {_VERSION}")
    return entries


def _read_state_dict(shards: Shards, device: torch.device, progress: bool) -> dict[str, Any]:
    """What `save_pretrained` wrote of a converted model."""
    starts = [key.removesuffix("header") for key in shards.unread if key.endswith(_HEADER)]
    entries: dict[str, Any] = {_VERSION_KEY: torch.tensor(_VERSION)}
    for start in with_progress(starts, "loading", progress):
        keys = [key for key in shards.unread if key.startswith(start)]
        parts = {key.removeprefix(start): shards.take(key) for key in keys}
        try:
            entries[start[:-1]] = _files.weight_from(parts, device)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{start[:-1]}: {error}") from None
    return entries | shards.take_the_rest(device)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class _Filler:
    def __init__(self, edits: Edits, entries: Mapping[str, Any], device: torch.device) -> None:
        self.edits = edits
        self.entries = entries
        self.device = device
        self.unused = dict.fromkeys(entries.keys() - {_VERSION_KEY})

    def fill(self) -> None:
        split_attention(
            self.edits, lambda name: f"{name}.q_proj.weight".removeprefix(".") in self.entries
        )
        self._replace_layers()
        self._compute_buffers()
        missing = self._assign_tensors()
        if missing:
            raise ValueError(f"it lacks {_listed(missing)}")
        if self.unused:
            raise ValueError(f"it holds {_listed(sorted(self.unused))}, which the model lacks")
        leave_fused_paths(self.edits)

    def _takes(self, module: nn.Module) -> bool:
        """Whether the module becomes a packed layer if its weight comes packed."""
        if isinstance(module, PackedLayer):
            return True
        # A file packed without its model has a Conv1D's matrix the wrong way round.
        is_upright = _VERSION_KEY in self.entries or not is_transposed(module)
        return is_upright and form_obstacle(module) is None

    def _replace_layers(self) -> None:
        floats: Counter[torch.dtype] = Counter()
        for entry in self.entries.values():
            if isinstance(entry, Tensor) and entry.is_floating_point() and entry.dim() > 0:
                floats[entry.dtype] += entry.numel()
        modules: Any = _prefixed(self.edits.model)
        read_directly = {m.out_proj for _, m in modules if isinstance(m, nn.MultiheadAttention)}
        stored: dict[int, Stored] = {}
        replaced = set()
        for prefix, module in modules:
            packed = self.entries.get(f"{prefix}weight")
            if not isinstance(packed, Weight) or module in read_directly or not self._takes(module):
                continue
            for key in ("weight", "input_scale", "input_zero_point"):
                self.unused.pop(prefix + key, None)
            if module in replaced:
                continue
            replaced.add(module)
            is_packed = isinstance(module, PackedLayer)
            shape = module.stored.packed.shape if is_packed else matrix_of(module).shape
            check_weight(f"{prefix}weight", packed, shape)
            multiplier = None
            if f"{prefix}input_multiplier" in self.entries:
                multiplier = torch.empty(shape[1], device="meta")
            shared = stored.setdefault(id(packed), Stored(packed))
            grid = Grid.from_tensors(prefix, self.entries)
            layer = packed_layer(module, shared, module.bias, grid, multiplier)
            if floats:
                layer.dtype = floats.most_common(1)[0][0]
            self.edits.replace(module, layer)
        for prefix, module in _prefixed(self.edits.model):
            if isinstance(module, PackedLayer) and module.stored not in stored.values():
                raise ValueError(f"it has no packed {prefix}weight for that converted layer")

    def _compute_buffers(self) -> None:
        """Buffers that no `state_dict` holds, such as rotary frequencies, are absent from other
        libraries' checkpoints. A Hugging Face model knows how to make them."""
        initialize = getattr(self.edits.model, "_init_weights", None)
        for prefix, module in _prefixed(self.edits.model):
            absent = {
                key: buffer
                for key in module._non_persistent_buffers_set
                if (buffer := module._buffers.get(key)) is not None
                and prefix + key not in self.entries
            }
            for key, buffer in absent.items():
                if not buffer.is_meta:
                    self.edits.put(module._buffers, key, buffer.to(self.device))
            absent = {key: buffer for key, buffer in absent.items() if buffer.is_meta}
            if not absent or initialize is None:
                continue
            # What comes out the same from zeros and from ones has been computed.
            trials = []
            for start in (0, 1):
                trials.append(
                    {k: torch.full_like(b, start, device="cpu") for k, b in absent.items()}
                )
                for key, buffer in trials[-1].items():
                    self.edits.put(module._buffers, key, buffer)
                with torch.no_grad():
                    initialize(module)
            for key, buffer in absent.items():
                is_computed = torch.equal(trials[0][key], trials[1][key])
                made = trials[0][key].to(self.device) if is_computed else buffer
                self.edits.put(module._buffers, key, made)

    def _assign_tensors(self) -> list[str]:
        """Returns the names of what the checkpoint lacks."""
        slots = [(*slot, slot[2][slot[3]]) for slot in _slots(self.edits.model)]
        # Other libraries store only one name of tied parameters.
        tied = {id(old): name for name, *_, old in slots if name in self.entries}
        made: dict[tuple[int, bool], Tensor] = {}
        missing = []
        for name, module, table, key, old in slots:
            source = name if name in self.entries else tied.get(id(old))
            if source is None:
                if old.is_meta or key not in module._non_persistent_buffers_set:
                    missing.append(name)
                continue
            self.unused.pop(source, None)
            identity = (id(self.entries[source]), table is module._parameters)
            if identity not in made:
                made[identity] = _tensor_like(old, source, self.entries[source])
            if made[identity].shape != old.shape:
                found, expected = list(made[identity].shape), list(old.shape)
                raise ValueError(f"{source} has shape {found}; expected {expected}")
            self.edits.put(table, key, made[identity])
        return missing


def _tensor_like(old: Tensor, name: str, entry: Any) -> Tensor:
    if isinstance(entry, Weight):
        warnings.warn(
            f"{name} is packed, but no packed layer can take it; it is loaded as floats",
            stacklevel=5,
        )
        entry = entry.to_dense()
        entry = (dequantize(entry) if isinstance(entry, Quantized) else entry).to(old.dtype)
        entry = (
            entry.reshape(old.shape)
            if entry.shape == old.shape[:2] and entry.numel() == old.numel()
            else entry
        )
    if old.is_complex() and entry.is_floating_point() and entry.shape == (*old.shape, 2):
        entry = torch.view_as_complex(entry)
    if entry.is_floating_point() != old.is_floating_point():
        raise ValueError(f"{name} is {entry.dtype}; expected {old.dtype}")
    tensor: Tensor = entry
    return nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor
