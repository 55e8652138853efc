"""A Hugging Face folder's safetensors files, as one set of tensors."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._missing import remedies


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected an object")
    return content


def _shards_of(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names: Any = {"": "model.safetensors"}
    if index.exists():
        names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"{index} has no weight_map from tensors to files")
    for name in set(names.values()):
        if Path(name).name != name:
            raise ValueError(f"{index} names the shard {name!r}; expected a file beside it")
        if not (folder / name).is_file():
            raise ValueError(f"{folder / name} is missing")
    return [folder / name for name in sorted(set(names.values()))]


class Shards:
    """The tensors of all shards, each read when it is taken."""

    def __init__(self, folder: Path) -> None:
        with remedies():
            import safetensors

        self.unread: dict[str, Any] = {}
        for path in _shards_of(folder):
            try:
                shard = safetensors.safe_open(path, framework="pt")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from None
            self.unread |= dict.fromkeys(shard.keys(), shard)

    def take(self, key: str) -> Tensor:
        if key not in self.unread:
            raise ValueError(f"the checkpoint lacks {key}")
        tensor: Tensor = self.unread.pop(key).get_tensor(key)
        return tensor

    def take_the_rest(self, device: torch.device) -> dict[str, Tensor]:
        # Copies, since a tensor may be a mapping of its file.
        return {key: self.take(key).to(device, copy=True) for key in list(self.unread)}
