"""`from_pretrained` of a converted model: transformers loads its floats, and this its layers."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._files import tensors_of
from ._attention import split_attention
from ._dispatch import undispatched
from ._edits import Edits
from ._filling import LAYER_KEYS, VERSION_KEY, Filler, listed, settle
from ._folders import CONFIG, INDEX
from ._folding import adopt_folds
from ._names import with_prefix
from ._parallel import LocalLayers, shard_of
from ._shards import HEADER, Shards
from ._whole import Cutter

#: Whether an encoder has one is an argument of its constructor, which no file records.
_POOLER = r"\bpooler\."


def _except(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if not any(re.search(one, name) for one in patterns)]


def _are_equal(weights: dict[str, Any], *names: str) -> bool:
    first, second = (tensors_of(weights[name], torch.empty(0)) for name in names)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


class Restorer:
    #: That `weights` will take a byte for each value, or less.
    is_certain = True

    def __init__(self) -> None:
        #: The shape of each weight that is stored packed, by name.
        self.weights: dict[str, torch.Size] = {}

    def prepare(self, model: Any, files: Sequence[str]) -> None:
        """`model` is still on the meta device."""
        if not files:
            raise ValueError("there are no files; expected a converted model's folder")
        self._folder = Path(files[0]).parent
        self._shards = shards = Shards(map(Path, files))
        if len(files) > 1 and (self._folder / INDEX).is_file():
            shards.check_against(self._folder / INDEX)
        with Edits(model) as edits:
            stored = shards.unread.__contains__
            split_attention(
                edits, lambda n: stored(with_prefix(model, f"{n}.q_proj.weight", stored))
            )
            adopt_folds(edits, lambda key: stored(with_prefix(model, key, stored)))
        own = model.state_dict()
        modules = dict(model.named_modules(remove_duplicate=False))

        def rename(key: str) -> str:
            layer, dot, rest = (
                key.partition(".weight.") if ".weight." in key else key.rpartition(".")
            )
            return with_prefix(model, layer, modules.__contains__) + dot + rest if layer else key

        shards.rename(rename)
        self._check_complete(model, own)
        self.weights = {name: own[name].shape for name in shards.packed_names() if name in own}
        self._tied = dict(model.all_tied_weights_keys)
        # Packed layers that the model lacks are still reported, by their placeholders.
        self._ignored = model._keys_to_ignore_on_load_unexpected
        parts = rf"\.(weight\.\w+|{'|'.join(LAYER_KEYS)})$"
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), parts}

    def _check_complete(self, model: Any, own: dict[str, Tensor]) -> None:
        """transformers would fill what is missing with random numbers. Only a new head may be."""
        stored = self._shards.unread
        is_same_class = type(model).__name__ in (model.config.architectures or ())
        needed = "" if is_same_class else f"{model.base_model_prefix}."
        optional = [_POOLER, *(model._keys_to_ignore_on_load_missing or ())]
        optional += map(re.escape, model._keys_to_ignore_on_save or ())
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        missing = [n for n in own if n.startswith(needed) and n not in stored and n not in tied]
        missing = _except(missing, optional)
        for name in own.keys() & stored.keys():
            is_placeholder = stored[name].file.get_slice(stored[name].key).get_shape() == [0, 0]
            missing += [name + HEADER] * (is_placeholder and name + HEADER not in stored)
        extra = [n for n in self._shards.packed_names() if n.startswith(needed) and n not in own]
        extra = _except(extra, [_POOLER, *(model._keys_to_ignore_on_load_unexpected or ())])
        files = listed(sorted({place.path.name for place in stored.values()}))
        for names, relation in ((missing, "with {}, which is not in"), (extra, "without {} of")):
            if names:
                fault = relation.format(listed(names))
                raise ValueError(f"{self._folder / CONFIG} describes a model {fault} {files}")

    def finish(self, model: Any) -> None:
        model._keys_to_ignore_on_load_unexpected = self._ignored
        self._shards.rename(lambda key: key if self._is_of_packed_layer(key) else None)
        with torch.inference_mode(False), torch.device("cpu"), Edits(model) as edits:
            with undispatched(edits):
                local = LocalLayers(edits)
                self._fill(edits)
                local.put_back()
            settle(model)

    def _fill(self, edits: Edits) -> None:
        layers: dict[str, Any] = {
            name: edits.model.get_submodule(name.removesuffix(".weight")) for name in self.weights
        }
        cutter = Cutter(edits.model)
        entries: dict[str, Any] = self._shards.take_packed(
            lambda name, parts: cutter.weight(name, parts, layers[name].weight.device)
        )
        entries |= self._shards.take_the_rest(torch.device("cpu"))
        for target, source in self._tied.items():
            if target in entries and source in entries and _are_equal(entries, target, source):
                entries[target] = entries[source]
        for name, layer in layers.items():
            outline = layer.weight.new_empty(self.weights[name], device="meta")
            shard = shard_of(layer)
            layer.weight = nn.Parameter(shard.part(outline) if shard else outline)
        try:
            cutter.cut_layers(entries)
            Filler(edits, entries | {VERSION_KEY: None}, torch.device("cpu")).fill_layers()
        except ValueError as error:
            raise ValueError(f"{self._folder / CONFIG} does not fit the weights: {error}") from None

    def _is_of_packed_layer(self, key: str) -> bool:
        owner, _, last = key.rpartition(".")
        return owner in self.weights or (last in LAYER_KEYS and f"{owner}.weight" in self.weights)
