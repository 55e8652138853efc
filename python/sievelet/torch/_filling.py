"""Putting a checkpoint's weights and tensors into a model."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._quantize import Quantized, dequantize
from .._weights import Weight
from ._attention import leave_fused_paths, split_attention
from ._edits import Edits
from ._folding import adopt_folds
from ._layers import (
    FLOAT_TYPE,
    PackedLayer,
    check_weight,
    join_siblings,
    mark_odd_types,
    packed_layer,
)
from ._stored import BYTES, GRID_KEYS, Grid, Stored, prevailing_type, shared_multiplier
from ._walk import form_obstacle, is_transposed, named_modules, packed_shape

#: An entry of checkpoints that were saved from a model. Each weight has a version of its own.
VERSION_KEY = "sievelet.torch.version"
#: Ends the names of buffers that no `state_dict` holds. A model need not have those it is given.
DERIVED = ".derived"
#: What a checkpoint may hold of a packed layer, beside its weight and its bias.
LAYER_KEYS = (*GRID_KEYS, "input_multiplier", FLOAT_TYPE)


def prefixed_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = named_modules(model, every_name=True)
    return [(f"{name}." if name else "", module) for name, module in modules]


def slots_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any], str]]:
    """Each parameter and buffer under each of its names, with its module, table and key there."""
    for prefix, module in prefixed_modules(model):
        for table in (module._parameters, module._buffers):
            held = [key for key, tensor in table.items() if tensor is not None]
            if isinstance(module, PackedLayer) and BYTES in held:
                held.remove(BYTES)
            yield from ((prefix + key, module, table, key) for key in held)


def listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def settle(model: nn.Module) -> None:
    """The last step of loading."""
    join_siblings(model, threads=4)
    mark_odd_types(model)


class Filler:
    def __init__(self, edits: Edits, entries: Mapping[str, Any], device: torch.device) -> None:
        self.edits = edits
        self.entries = {name.removesuffix(DERIVED): entry for name, entry in entries.items()}
        self.device = device
        self.unused = {name for name in entries if not name.endswith(DERIVED)} - {VERSION_KEY}

    def fill(self) -> None:
        split_attention(
            self.edits, lambda name: f"{name}.q_proj.weight".removeprefix(".") in self.entries
        )
        adopt_folds(self.edits, self.entries.__contains__)
        self._replace_layers(prevailing_type(self.entries.values()))
        self._compute_buffers()
        missing = self._assign_tensors()
        faults = [f"lacks {listed(missing)}"] if missing else []
        if self.unused:
            faults.append(f"holds {listed(sorted(self.unused))}, which the model lacks")
        if faults:
            raise ValueError(f"it {'; it '.join(faults)}")
        leave_fused_paths(self.edits)
        loose = [
            prefix + key
            for prefix, module in prefixed_modules(self.edits.model)
            for key, value in vars(module).items()
            if isinstance(value, Tensor) and value.is_meta
        ]
        if loose:
            warnings.warn(f"{listed(loose)}: not a buffer, so still on meta", stacklevel=3)

    def fill_layers(self) -> None:
        """Only the packed layers, for a model that has its other tensors and its types already."""
        self._replace_layers(None)
        for prefix, layer in prefixed_modules(self.edits.model):
            if isinstance(layer, PackedLayer) and layer.input_multiplier is not None:
                multiplier = self.entries[name := f"{prefix}input_multiplier"]
                if multiplier.shape != layer.input_multiplier.shape:
                    raise ValueError(f"{name} has shape {list(multiplier.shape)}")
                layer.input_multiplier = shared_multiplier(multiplier.to(layer.device, layer.dtype))
                self.unused.discard(name)
        if self.unused:
            raise ValueError(f"no layer of the model can take {listed(sorted(self.unused))}")
        leave_fused_paths(self.edits)

    def _takes(self, module: nn.Module) -> bool:
        """Whether the module becomes a packed layer if its weight comes packed."""
        if isinstance(module, PackedLayer):
            return True
        # A file packed without its model has a Conv1D's matrix the wrong way round, and nothing
        # has compared a subclass's results with its base class's.
        is_from_model = VERSION_KEY in self.entries
        is_upright = is_from_model or not is_transposed(module)
        return is_upright and form_obstacle(module, allows_own_forward=is_from_model) is None

    def _replace_layers(self, prevailing: torch.dtype | None) -> None:
        modules: Any = prefixed_modules(self.edits.model)
        read_directly = {m.out_proj for _, m in modules if isinstance(m, nn.MultiheadAttention)}
        stored: dict[int, Stored] = {}
        replaced = set()
        for prefix, module in modules:
            packed = self.entries.get(f"{prefix}weight")
            if not isinstance(packed, Weight) or module in read_directly or not self._takes(module):
                continue
            for key in ("weight", *GRID_KEYS, FLOAT_TYPE):
                self.unused.discard(prefix + key)
            if module in replaced:
                continue
            replaced.add(module)
            shape = packed_shape(module)
            check_weight(f"{prefix}weight", packed, shape)
            multiplier = None
            if f"{prefix}input_multiplier" in self.entries:
                multiplier = torch.empty(shape[1], device="meta")
            shared = stored.setdefault(id(packed), Stored(packed))
            grid = Grid.from_tensors(prefix, self.entries)
            layer = packed_layer(module, shared, module.bias, grid, multiplier)
            layer.dtype = self._float_type(prefix + FLOAT_TYPE) or prevailing or layer.dtype
            self.edits.replace(module, layer)
        for prefix, module in prefixed_modules(self.edits.model):
            if isinstance(module, PackedLayer) and module.stored not in stored.values():
                raise ValueError(f"it has no packed {prefix}weight for that converted layer")

    def _float_type(self, key: str) -> torch.dtype | None:
        if (entry := self.entries.get(key)) is None:
            return None
        if not isinstance(entry, Tensor) or not entry.is_floating_point():
            raise ValueError(f"{key} is {entry.dtype}; expected a float tensor")
        return entry.dtype

    def _compute_buffers(self) -> None:
        """Buffers that no `state_dict` holds, such as rotary frequencies, are absent from other
        libraries' checkpoints. A Hugging Face model knows how to make them."""
        initializers: dict[str, Any] = {}
        for prefix, module in prefixed_modules(self.edits.model):
            # A model of several parts leaves each to its own.
            inherited = initializers.get(prefix[: prefix.rfind(".", 0, -1) + 1])
            initialize = initializers[prefix] = getattr(module, "_init_weights", inherited)
            absent = {
                key: buffer
                for key in module._non_persistent_buffers_set
                if (buffer := module._buffers.get(key)) is not None
                and key != BYTES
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
        slots = [(*slot, slot[2][slot[3]]) for slot in slots_of(self.edits.model)]
        # Other libraries store only one name of tied parameters.
        tied = {id(old): name for name, *_, old in slots if name in self.entries}
        made: dict[tuple[int, bool], Tensor] = {}
        missing = []
        for name, module, table, key, old in slots:
            source = name if name in self.entries else tied.get(id(old))
            is_derived = key in module._non_persistent_buffers_set
            if source is None:
                if old.is_meta or not is_derived:
                    missing.append(name)
                continue
            self.unused.discard(source)
            identity = (id(self.entries[source]), table is module._parameters)
            if identity not in made:
                made[identity] = _tensor_like(old, source, self.entries[source])
            if made[identity].shape != old.shape and not is_derived:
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
        if entry.shape == old.shape[:2] and entry.numel() == old.numel():
            entry = entry.reshape(old.shape)
    if old.is_complex() and entry.is_floating_point() and entry.shape == (*old.shape, 2):
        entry = torch.view_as_complex(entry)
    if entry.is_floating_point() != old.is_floating_point():
        raise ValueError(f"{name} is {entry.dtype}; expected {old.dtype}")
    tensor: Tensor = entry
    return nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor
