"""Converting a model while `from_pretrained` loads it, one block at a time."""

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ._convert import convert
from ._layers import PackedLayer
from ._mappings import release_pages
from ._report import Report, Row
from ._stored import BYTES
from ._walk import form_obstacle, globs_of, matches

#: A block is an entry of a list of modules, such as `model.layers.7`.
_BLOCK = re.compile(r".*?\.\d+(?=\.)")


def _convert_quietly(model: nn.Module, options: Mapping[str, Any]) -> Report:
    """For a part of a model, in which a glob need not match and no layer need change."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "convert changed no layer|.* matches no module")
        return convert(model, **{**options, "progress": False})[1]


def _under_its_name(model: nn.Module, name: str) -> nn.Module:
    """A model that holds only one of `model`'s modules, so that globs mean the same in it."""
    inner = model.get_submodule(name)
    for part in reversed(name.split(".")):
        inner, child = nn.Module(), inner
        inner.add_module(part, child)
    inner.config = model.config
    return inner


class Streamer:
    """transformers shows it each weight before it puts that into the model."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        known = inspect.signature(convert).parameters.keys() - {"model", "calibration"}
        if unknown := sorted(options.keys() - known):
            raise ValueError(
                f"quantization_config has {unknown}; expected some of {sorted(known)}. To "
                "calibrate, load the float model and call sievelet.torch.convert"
            )
        _convert_quietly(nn.Module(), options)  # checks them before any download
        self._options = options
        self._skip = globs_of("skip", options.get("skip"))
        self._block: str | None = None
        self._absent: set[str] = set()
        self._rows: dict[str, Row] = {}
        #: A layer that might be slower converted stays as it is, and must have room.
        self.is_certain = options.get("min_speedup") == 0 and "weights" not in options
        #: The names of the weights that may be converted.
        self.weights: set[str] = set()

    def prepare(self, model: Any, files: Sequence[str]) -> None:
        self._files = files
        self._tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        self.weights = {
            f"{name}.weight"
            for name, module in model.named_modules()
            if not form_obstacle(module) and not any(matches(name, glob) for glob in self._skip)
        } - self._tied
        self._absent = set(self.weights)

    def convert(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, Any]:
        """Tensors come in the order of their names, so a new block means that the last is whole."""
        for name in tensors:
            self._absent.discard(name)
            block = found[0] if (found := _BLOCK.match(name)) else None
            if self._block is not None and block != self._block:
                self._convert_block(model, self._block)
            self._block = block
        return tensors

    def _convert_block(self, model: Any, name: str) -> None:
        block = model.get_submodule(name)
        is_tied = any(key.startswith(f"{name}.") for key in self._tied)
        if is_tied or not block._modules or any(p.is_meta for p in block.parameters()):
            return  # it is left for `finish`
        report = _convert_quietly(_under_its_name(model, name), self._options)
        self._rows |= {row.name: row for row in report if row.converted}
        for layer in block.modules():
            if isinstance(layer, PackedLayer):
                # transformers has yet to initialize layers, and to allocate buffers anew.
                vars(layer)["_is_hf_initialized"] = True
                layer._buffers[BYTES] = torch.empty(0, dtype=torch.uint8, device=layer.device)
        self._release(model)

    def _release(self, model: nn.Module) -> None:
        release_pages(self._files, (*model.parameters(), *model.buffers()))

    def finish(self, model: Any) -> Report:
        for layer in model.modules():
            if isinstance(layer, PackedLayer):
                layer.show_weight()
        # What the checkpoint lacks is a new head, which has yet to be trained.
        skip = [*self._skip, *(name.removesuffix(".weight") for name in self._absent)]
        with warnings.catch_warnings():
            if self._rows:
                warnings.filterwarnings("ignore", "convert changed no layer")
            _, last = convert(model, **{**self._options, "skip": skip})
        self._release(model)
        order = {name: index for index, (name, _) in enumerate(model.named_modules())}
        rows = [*self._rows.values(), *last]
        saved = sum(row.original_bytes - row.bytes for row in self._rows.values())
        return Report(
            sorted(rows, key=lambda row: order.get(row.name, len(order))),
            False,
            embeddings=last.embeddings,
            original_bytes=last.original_bytes + saved,
            bytes=last.bytes,
        )
