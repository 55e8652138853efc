"""Pickles of weights and graphs. Each holds the file that `save` writes, so any later release and
any other machine can read it."""

import copyreg
import tempfile
from pathlib import Path
from typing import Any

from ._files import read_into, save
from ._frameworks import NUMPY, framework_named
from ._graph import Graph
from ._weights import Weight


def _reduce(obj: Weight | Graph) -> tuple[Any, ...]:
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "pickled.safetensors"), obj)
        framework = obj._framework if isinstance(obj, Weight) else NUMPY
        return restore, (path.read_bytes(), obj.device, framework.name)


def restore(stored: bytes, device: str, framework: str) -> Any:
    """Pickles name this function, so it keeps its name and its module."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "pickled.safetensors")).write_bytes(stored)
        return read_into(framework_named(framework), path, device)


copyreg.pickle(Weight, _reduce)
copyreg.pickle(Graph, _reduce)
