"""A Hugging Face folder's safetensors files, as one set of tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._files import weight_from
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
        return {key: self.take(key).to(device, copy=True) for key in list(self.unread)}

    def packed_names(self) -> list[str]:
        """Of the weights that a converted model's `state_dict` holds in parts."""
        return [key.removesuffix(HEADER) for key in self.unread if key.endswith(f"weight{HEADER}")]

    def take_packed(
        self, device_of: Callable[[str], torch.device], shows_progress: bool
    ) -> dict[str, Weight]:
        parts: dict[str, list[str]] = defaultdict(list)
        for name, _, part in (key.rpartition(".") for key in self.unread):
            parts[name].append(part)

        def read(name: str) -> Weight:
            path = self.unread[name + HEADER].path
            self.unread.pop(name, None)  # the placeholder that `save_pretrained` writes
            tensors = {part: self.take(f"{name}.{part}") for part in parts[name]}
            try:
                return weight_from(tensors, device_of(name))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path}: {name}: {error}") from None

        names = self.packed_names()
        return dict(zip(names, in_parallel(read, names, "loading", shows_progress), strict=True))
