"""Writing a converted model as a W8A8 checkpoint of the compressed-tensors library."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._weights import pack
from ._attention import MultiheadAttention
from ._filling import listed
from ._folders import staging
from ._layers import PackedLayer
from ._names import is_pretrained
from ._pretrained import write_pretrained
from ._stored import Stored
from ._walk import named_modules

_INT8 = {"num_bits": 8, "type": "int"}


def _obstacle(layer: PackedLayer, is_split: bool) -> str | None:
    """What the format cannot say of the layer, and the remedy."""
    packed = layer.stored.packed
    if layer.stored.is_absent:
        return "on the meta device; load the model first"
    if not layer.is_plain_linear or is_split:
        return "no nn.Linear of the float model; convert with such layers in skip"
    if "int8" not in packed.dtype:
        return "not int8; convert with weights='int8'"
    if packed.vector:
        return "sparse; convert a dense model, with sparsity=0"
    if packed.rotation:
        return "rotated; convert with rotation=None"
    if layer.input_multiplier is not None:
        return "smoothed at run time; convert with smoothing=None"
    return None


def _check_layers(model: nn.Module, layers: dict[str, PackedLayer]) -> None:
    split = {c for m in model.modules() if isinstance(m, MultiheadAttention) for c in m.children()}
    refused: dict[str, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        if obstacle := _obstacle(layer, layer in split):
            refused[obstacle].append(name)
    if refused or not layers:
        causes = [f"{listed(names)}: {obstacle}" for obstacle, names in refused.items()]
        raise ValueError(
            "format is 'compressed-tensors', which cannot hold this model. "
            + (". ".join(causes) or "It has no converted layer; convert it first")
        )


def _tensors_and_scheme(layer: PackedLayer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    packed = layer.stored.packed
    # The format spells out the zeros of a 2:4 weight.
    dense = Stored(pack(packed.to_dense(), vector=None)) if packed.pattern else layer.stored
    parts = dense.tensors()
    shift = 128 * (parts["values"].dtype == torch.uint8)
    values, zero_point = ((parts[k].short() - shift).char() for k in ("values", "zero_point"))
    tensors = {"weight": values, "weight_scale": parts["scale"][:, None]}
    if zero_point.any():
        tensors["weight_zero_point"] = zero_point[:, None]
    weights = {"strategy": "channel", "symmetric": not zero_point.any(), "dynamic": False}
    inputs = {"strategy": "token", "symmetric": not layer.is_asymmetric, "dynamic": True}
    if layer.input_scale is not None:
        tensors |= {key: tensor.reshape(1) for key, tensor in layer.grid_tensors("").items()}
        inputs = {"strategy": "tensor", "symmetric": False, "dynamic": False}
    return tensors, {"weights": _INT8 | weights, "input_activations": _INT8 | inputs}


def write_compressed_tensors(model: nn.Module, folder: Path) -> None:
    root: Any = named_modules(model)[0][1]
    if not is_pretrained(root):
        raise TypeError(
            f"model is a {type(root).__name__}; expected a model of transformers, which "
            "format='compressed-tensors' describes in its config.json"
        )
    modules = named_modules(root, every_name=True)
    layers = {name: layer for name, layer in modules if isinstance(layer, PackedLayer)}
    _check_layers(root, layers)
    state = {
        key: tensor
        for key, tensor in root.state_dict().items()
        if key.endswith(".bias") or key.rpartition(".")[0].removesuffix(".weight") not in layers
    }
    groups: dict[str, dict[str, Any]] = {}
    for name, layer in layers.items():
        tensors, scheme = _tensors_and_scheme(layer)
        state |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        groups.setdefault(repr(scheme), scheme | {"targets": []})["targets"].append(name)
    if len(groups) == 1:  # a class means the same to a loader that has other names for the layers
        next(iter(groups.values()))["targets"] = ["Linear"]
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{n}": group for n, group in enumerate(groups.values())},
        "ignore": [n for n, m in modules if isinstance(m, nn.Linear) and n not in layers],
    }
    with staging(folder) as staged:
        write_pretrained(root, quantization, save_directory=staged, state_dict=state)
