"""A Hugging Face folder's safetensors files, as one set of tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._missing import remedies
from .._progress import in_parallel
from .._weights import Weight
from ._folders import INDEX, WEIGHTS, weight_map

#: Ends a key of each packed weight in a `state_dict`.
HEADER = ".header"


class _Place(NamedTuple):
    path: Path
    file: Any
    key: str


class Shards:
    """The tensors of all shards, each read when it is taken."""

    def __init__(self, paths: Iterable[Path]) -> None:
        with remedies():
            import safetensors

        self.unread: dict[str, _Place] = {}
        for path in paths:
            if not path.is_file():
                raise ValueError(f"{path} is missing")
            try:
                file = safetensors.safe_open(path, framework="pt")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from None
            self.unread |= {key: _Place(path, file, key) for key in file.keys()}  # noqa: SIM118

    @classmethod
    def of_folder(cls, folder: Path) -> "Shards":
        if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
            return cls([folder / WEIGHTS])
        shards = cls(folder / name for name in sorted(set(weight_map(folder / INDEX).values())))
        shards.check_against(folder / INDEX)
        return shards

    @classmethod
    def of_archive(cls, path: Path) -> "Shards":
        """A file from `save`, with its weights in parts as a `state_dict` has them."""
        entries, shards = _native.Archive(path).entries, cls([path])
        parts: dict[str, dict[str, _Place]] = defaultdict(dict)
        for key, place in shards.unread.items():
            prefix, _, part = key.rpartition(".")
            parts[prefix][part] = place
        stored, shards.unread = shards.unread, {}
        for name, is_weight, key in entries:
            if is_weight:
                shards.unread |= {f"{name}.{part}": place for part, place in parts[key].items()}
            else:
                shards.unread[name] = stored[key]
        return shards

    def check_against(self, index: Path) -> None:
        for key, name in weight_map(index).items():
            if key not in self.unread:
                raise ValueError(f"{index.parent / name} lacks {key}, which {INDEX} places there")

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Leaves out the tensors for which there is none."""
        renamed = ((new_name(key), place) for key, place in self.unread.items())
        self.unread = {key: place for key, place in renamed if key is not None}

    def take(self, key: str) -> Tensor:
        if key not in self.unread:
            raise ValueError(f"the checkpoint lacks {key}")
        place = self.unread.pop(key)
        tensor: Tensor = place.file.get_tensor(place.key)
        return tensor

    def take_the_rest(self, device: torch.device) -> dict[str, Tensor]:
        # Copies, since a tensor may be a mapping of its file.
        made: dict[_Place, Tensor] = {}
        places = dict(self.unread)
        for key, place in places.items():
            made[place] = made[place] if place in made else self.take(key).to(device, copy=True)
        self.unread.clear()
        return {key: made[place] for key, place in places.items()}

    def packed_names(self) -> list[str]:
        """Of the weights that a converted model's `state_dict` holds in parts."""
        return [key.removesuffix(HEADER) for key in self.unread if key.endswith(f"weight{HEADER}")]

    def take_packed(
        self, make: Callable[[str, dict[str, Tensor]], Weight], label: str | None = None
    ) -> dict[str, Weight]:
        """`make` takes a weight's name and its parts."""
        parts: dict[str, list[str]] = defaultdict(list)
        for name, _, part in (key.rpartition(".") for key in self.unread):
            parts[name].append(part)

        def read(name: str) -> Weight:
            path = self.unread[name + HEADER].path
            self.unread.pop(name, None)  # the placeholder that `save_pretrained` writes
            tensors = {part: self.take(f"{name}.{part}") for part in parts[name]}
            try:
                return make(name, tensors)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path}: {name}: {error}") from None

        names = self.packed_names()
        return dict(zip(names, in_parallel(read, names, label), strict=True))
