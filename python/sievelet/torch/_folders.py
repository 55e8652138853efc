"""Finding a model's folder, and replacing the files in one."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._missing import remedies
from .._progress import in_parallel

#: Our `quant_method`.
METHOD = "sievelet"
CONFIG = "config.json"
GENERATION = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
#: Not `model.safetensors`, so that saving into a float model's folder leaves that model whole.
FILE_NAME = "sievelet.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
#: What transformers calls its weights: one file, or shards and their index.
_ANY_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def as_path(directory: Any) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory is a {type(directory).__name__}; expected a str or a Path")
    return Path(directory)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected an object")
    return content


def update_config(folder: Path, **entries: Any) -> None:
    text = json.dumps(read_json(folder / CONFIG) | entries, indent=2, sort_keys=True)
    (folder / CONFIG).write_text(f"{text}\n", encoding="utf-8")


def weight_map(index: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"{index} has no weight_map from tensors to files")
    for name in set(names.values()):
        if Path(name).name != name:
            raise ValueError(f"{index} names the shard {name!r}; expected a file beside it")
    return names


def local_path(directory: Any) -> Path:
    """As in transformers, `"owner/name"` is a model on the Hugging Face Hub unless it is a path."""
    path = as_path(directory)
    if path.exists() or not isinstance(directory, str) or not _HUB_ID.fullmatch(directory):
        return path
    try:
        return _download(directory)
    except OSError as error:
        raise ValueError(
            f"{directory} does not exist, and cannot be fetched from the Hugging Face Hub: {error}"
        ) from None


def _download(repository: str) -> Path:
    """Fetches only the files that `load` reads, so a float model is refused without its weights."""
    with remedies():
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

    folder: Path | None = None

    def fetch(name: str) -> bool:
        nonlocal folder
        try:
            # The cache names a folder by its commit, so all files are of the first one's.
            revision = None if folder is None else folder.name
            folder = Path(hf_hub_download(repository, name, revision=revision)).parent
        except EntryNotFoundError:
            return False
        return True

    has_config, is_ours = fetch(CONFIG), fetch(FILE_NAME)
    if folder is None:
        raise FileNotFoundError(f"it has neither {CONFIG} nor {FILE_NAME}, or is out of reach")
    fetch(GENERATION)
    is_quantized = has_config and described_quantization(read_json(folder / CONFIG))
    if is_quantized and not is_ours and not fetch(WEIGHTS) and fetch(INDEX):
        in_parallel(fetch, set(weight_map(folder / INDEX).values()))
    return folder


def described_quantization(config: dict[str, Any]) -> Any:
    """A model of several parts may describe it with its language model."""
    places = [config, text] if isinstance(text := config.get("text_config"), dict) else [config]
    keys = ("quantization_config", "compression_config")
    return next((place[key] for place in places for key in keys if place.get(key)), None)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to write files, which move into `folder` once all of them are whole."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder, prefix=".saving-")
    except OSError as error:
        raise ValueError(f"{folder}: cannot be written as a folder: {error.strerror}") from None
    with scratch as name:
        yield Path(name)
        _commit(Path(name), folder)


def _commit(staged: Path, folder: Path) -> None:
    """Several files cannot be replaced in one step. Readers go by one file, which is either the
    weights or their index, so that comes after the shards and the old ones go last."""
    names = sorted((path.name for path in staged.iterdir()), key=lambda n: n in (WEIGHTS, INDEX))
    for path in filter(Path.is_file, staged.iterdir()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    stale = []
    if WEIGHTS in names or INDEX in names:
        old = [p for p in folder.iterdir() if _ANY_WEIGHTS.fullmatch(p.name) or p.name == FILE_NAME]
        stale = [path for path in old if path.name not in names]
        if INDEX in names and any(path.name in names and path.name != INDEX for path in old):
            (folder / INDEX).unlink(missing_ok=True)  # so that shards of two models never load
    for name in names:
        (staged / name).replace(folder / name)
    for path in sorted(stale, key=lambda path: path.name != INDEX):
        path.unlink()
