"""Reading W8A8 checkpoints in the layout of the compressed-tensors library."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from .._progress import in_parallel
from .._quantize import Quantized
from .._weights import Weight
from ._folders import CONFIG, METHOD, described_quantization, read_json
from ._shards import Shards
from ._stored import Grid
from ._walk import named_modules
from ._whole import Cutter

_FORMATS = ("int-quantized", "naive-quantized")
_EXPECTED = "expected W8A8: int8 weights by channel or tensor, and int8 activations"
#: The presets that a group may name in place of describing itself.
_PRESETS = ("W8A8", "INT8")
_INT8 = {"num_bits": 8, "type": "int"}


def _is_int8(arguments: Mapping[str, Any] | None) -> bool:
    return arguments is not None and all(arguments.get(k, v) == v for k, v in _INT8.items())


def _strategy(arguments: Mapping[str, Any]) -> str:
    implied = {None: "tensor", -1: "channel"}.get(arguments.get("group_size"), "group")
    return str(arguments.get("strategy") or implied)


def _scheme_name(group: Mapping[str, Any]) -> str:
    """Such as "W4A16 (int4 weights by group, float activations)"."""
    bits, words = [], []
    for key, noun in (("weights", "weights"), ("input_activations", "activations")):
        arguments = group.get(key)
        if arguments is None:
            bits.append(16)
            words.append(f"unquantized {noun}")
            continue
        bits.append(arguments.get("num_bits", 8))
        manner = "dynamic " * bool(arguments.get("dynamic"))
        manner += "asymmetric " * (not arguments.get("symmetric", True))
        kind = f"{arguments.get('type', 'int')}{bits[-1]}"
        words.append(f"{manner}{kind} {noun} by {_strategy(arguments)}")
    if group.get("output_activations"):
        words.append("quantized outputs")
    return f"W{bits[0]}A{bits[1]} ({', '.join(words)})"


Activations = Literal["static", "dynamic", "asymmetric"]


def _activations(group: Mapping[str, Any]) -> Activations:
    """A scheme that the layers lack is refused."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if weights and inputs and _is_int8(weights) and _is_int8(inputs):
        form = (bool(inputs.get("dynamic")), _strategy(inputs))
        is_plain = _strategy(weights) in ("channel", "tensor") and not weights.get("dynamic")
        if is_plain and not group.get("output_activations"):
            if form == (False, "tensor"):
                return "static"
            if form == (True, "token"):
                return "dynamic" if inputs.get("symmetric", True) else "asymmetric"
    raise ValueError(
        f"the scheme is {_scheme_name(group)}; {_EXPECTED}, static by tensor or dynamic by token"
    )


class Schemes:
    """Which modules a `quantization_config` quantizes, and how."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if (method := config.get("quant_method")) != "compressed-tensors":
            raise ValueError(f"quant_method is {method!r}; expected 'compressed-tensors'")
        for key in ("kv_cache_scheme", "transform_config", "moe_sparsity_config"):
            if config.get(key):
                raise ValueError(f"it has a {key}; expected none")
        if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise ValueError(f"sparsity_config has the format {sparse!r}; expected 'dense'")
        self._ignored: list[str] = list(config.get("ignore") or [])
        self._targets: dict[str, Activations] = {}
        for name, group in config["config_groups"].items():
            kind: Activations = "dynamic"
            if isinstance(group, list):
                if name.upper() not in _PRESETS:
                    raise ValueError(f"the scheme is {name}; {_EXPECTED}")
                targets, stored = group, config.get("format")
            else:
                targets, kind = group["targets"], _activations(group)
                stored = group.get("format") or config.get("format")
            if stored not in _FORMATS:
                raise ValueError(f"the format is {stored!r}; expected 'int-quantized'")
            self._targets |= dict.fromkeys(targets, kind)
        for target in (*self._ignored, *self._targets):
            if target.startswith("re:"):
                re.compile(target[3:])

    @staticmethod
    def _closeness(target: str, name: str, module: nn.Module) -> int:
        """A name counts before a pattern, and that before a class. 0 is no match."""
        if target.startswith("re:"):
            return 2 if re.match(target[3:], name) else 0
        return 3 if target == name else int(any(target == c.__name__ for c in type(module).__mro__))

    def activations(self, name: str, module: nn.Module) -> Activations | None:
        """None for a module that is not quantized."""
        closeness = {target: self._closeness(target, name, module) for target in self._targets}
        is_ignored = any(self._closeness(target, name, module) for target in self._ignored)
        if is_ignored or not any(closeness.values()):
            return None
        return self._targets[max(sorted(closeness), key=closeness.__getitem__)]


def schemes_of(folder: Path) -> Schemes | None:
    """None if the folder's configuration says nothing of another library's quantization."""
    path = folder / CONFIG
    described = described_quantization(read_json(path))
    if not described or (isinstance(described, dict) and described.get("quant_method") == METHOD):
        return None
    try:
        return Schemes(described)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{path}: quantization_config is malformed: {error!r}") from None


def _weight(shards: Shards, cutter: Cutter, device: torch.device, key: str) -> Weight:
    path = shards.unread[f"{key}_scale"].path
    values, scale = shards.take(key), shards.take(f"{key}_scale")
    if values.dtype != torch.int8 or values.dim() != 2:
        raise ValueError(
            f"{path}: {key} is {values.dtype} {list(values.shape)}; expected int8 [N, K]"
        )
    zero_point: Any = 0
    if f"{key}_zero_point" in shards.unread:
        zero_point = shards.take(f"{key}_zero_point")
    try:
        return cutter.quantized(key, Quantized(values, scale.float(), zero_point, axis=0), device)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {key}: {error}") from None


def read_checkpoint(
    shards: Shards, schemes: Schemes, model: nn.Module, device: torch.device, label: str | None
) -> dict[str, Any]:
    """The checkpoint's weights and tensors on `device`, named as `save` names them."""
    entries: dict[str, Any] = {}
    modules = dict(named_modules(model))
    quantized = [
        key.removesuffix("_scale") for key in shards.unread if key.endswith("weight_scale")
    ]
    for key in quantized:
        prefix, place = key.removesuffix("weight"), shards.unread[f"{key}_scale"]
        if prefix[:-1] not in modules:
            raise ValueError(f"{place.path} holds {key}, which the model lacks")
        # The configuration may call a layer what the model does, or what the file does.
        names = (prefix[:-1], place.key.removesuffix(".weight_scale"))
        verdicts = (schemes.activations(name, modules[prefix[:-1]]) for name in names)
        if (kind := next(filter(None, verdicts), None)) is None:
            raise ValueError(f"{key} has a scale, but quantization_config ignores that layer")
        if kind == "static":
            entries[f"{prefix}input_scale"] = shards.take(f"{prefix}input_scale")
        else:
            shards.unread.pop(f"{prefix}input_scale", None)
            shards.unread.pop(f"{prefix}input_zero_point", None)
        if kind == "asymmetric":
            entries |= Grid(None).tensors(prefix)
    weights = in_parallel(partial(_weight, shards, Cutter(model), device), quantized, label)
    return entries | dict(zip(quantized, weights, strict=True)) | shards.take_the_rest(device)
