"""Before `load_state_dict`, each layer takes the form that the `state_dict` has: packed or float.

Which layers gain by conversion depends on the device and the release, so one call of `convert`
need not have converted the same layers when the `state_dict` was made.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._files import weight_from
from ._attention import MultiheadAttention, leave_fused_paths, split_attention
from ._edits import Edits
from ._folding import adopt_folds
from ._layers import PackedLayer, check_weight, join_siblings, packed_layer
from ._stored import Stored
from ._walk import form_obstacle, has_plain_weight, is_spatial, named_modules, packed_shape

_HEADER = "weight.header"
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def _prefixed(model: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, module in list(model.named_modules(prefix=prefix[:-1])):
        yield f"{name}." if name else "", module


def _float_layer(layer: PackedLayer, weight: nn.Parameter) -> nn.Module:
    kind: Any = layer.own_class or type(layer).__bases__[-1]
    made: nn.Module = object.__new__(kind)
    nn.Module.__init__(made)
    vars(made).update(layer.float_attributes)
    made.register_parameter("weight", weight)
    made.register_parameter("bias", layer.bias)
    return made


def _split_projections(state: dict[str, Any], prefix: str) -> None:
    """Renames the entries of an `nn.MultiheadAttention` to those of its split form."""
    for kind in ("weight", "bias"):
        if (joined := state.pop(f"{prefix}in_proj_{kind}", None)) is not None:
            keys = (f"{prefix}{name}.{kind}" for name in _PROJECTIONS)
            state.update(zip(keys, joined.chunk(3), strict=False))
    for name in _PROJECTIONS:
        if f"{prefix}{name}_weight" in state:
            state[f"{prefix}{name}.weight"] = state.pop(f"{prefix}{name}_weight")


def _pack_floats(edits: Edits, state: Mapping[str, Any], prefix: str) -> bool:
    made: dict[int, Stored] = {}
    for start, module in _prefixed(edits.model, prefix):
        if start + _HEADER not in state or module is edits.model:
            continue
        if form_obstacle(module) or not has_plain_weight(module) or module.weight.is_meta:
            continue
        own = f"{start}weight."
        parts = {key[len(own) :]: part for key, part in state.items() if key.startswith(own)}
        # A weight that does not fit leaves the layer as it is, and PyTorch reports its keys.
        with contextlib.suppress(TypeError, ValueError):
            packed = weight_from(parts, module.weight.device)
            check_weight("it", packed, packed_shape(module))
            stored = made.setdefault(id(module.weight), Stored(packed))
            edits.replace(module, packed_layer(module, stored, module.bias))
    return bool(made)


def _unpack(edits: Edits, state: Mapping[str, Any], prefix: str) -> list[str]:
    made: dict[Stored, nn.Parameter] = {}
    names = []
    for start, layer in _prefixed(edits.model, prefix):
        shape = getattr(state.get(f"{start}weight"), "shape", None)
        if (
            isinstance(layer, PackedLayer)
            and layer is not edits.model
            and shape == layer.weight_shape
        ):
            if layer.stored not in made:
                weight = torch.empty(shape, dtype=layer.dtype, device=layer.device)
                made[layer.stored] = nn.Parameter(weight)
            edits.replace(layer, _float_layer(layer, made[layer.stored]))
            names.append(start[:-1])
    return names


class AdoptStoredForms:
    """The hook on a converted model."""

    def __init__(self, is_all_converted: bool) -> None:
        #: Whether no release or device would have left every layer, so that a `state_dict` with no
        #: packed weight is a float model's, given by mistake.
        self.is_all_converted = is_all_converted

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if self.is_all_converted and not any(key.endswith(_HEADER) for key in state):
            return
        starts = {module: start for start, module in _prefixed(model, prefix)}
        named = dict(named_modules(model))

        def is_split(name: str) -> bool:
            start = f"{starts[named[name]]}q_proj."
            return bool(name) and (f"{start}weight" in state or start + _HEADER in state)

        with torch.inference_mode(False), Edits(model) as edits:
            split_attention(edits, is_split)
            for start, module in _prefixed(model, prefix):
                if isinstance(module, MultiheadAttention):
                    _split_projections(state, start)
            keys = {
                key[len(prefix) :].replace("_orig_mod.", "")
                for key in state
                if key.startswith(prefix)
            }
            adopt_folds(edits, keys.__contains__)
            has_packed, floats = _pack_floats(edits, state, prefix), _unpack(edits, state, prefix)
            if has_packed or floats:
                leave_fused_paths(edits)
                join_siblings(model)
        if floats:
            warnings.warn(
                f"state_dict holds float weights for {len(floats)} converted layers, such as "
                f"{floats[0]!r}; they are float layers again",
                stacklevel=1,
            )


def adopt_stored_forms(model: nn.Module, min_speedup: float) -> None:
    root = named_modules(model)[0][1]
    layers = [module for module in root.modules() if isinstance(module, PackedLayer)]
    is_all_converted = min_speedup == 0 and any(
        layer.own_class is None and not is_spatial(layer) for layer in layers
    )
    for registered in root._load_state_dict_pre_hooks.values():
        if isinstance(hook := getattr(registered, "hook", None), AdoptStoredForms):
            hook.is_all_converted |= is_all_converted
            return
    root.register_load_state_dict_pre_hook(AdoptStoredForms(is_all_converted))
