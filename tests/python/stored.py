"""Looking into saved files, and damaging them, with the `safetensors` package."""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def scattered(*shape):
    """Whole numbers from -11 to 11 that depend on no random generator."""
    return (np.arange(np.prod(shape)) ** 2 % 107 % 23 - 11).reshape(shape).astype(np.float32)


def tensors_and_metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


def rewrite(path, tensors=(), metadata=()):
    """Replaces some tensors and some of the metadata; None removes one."""
    old_tensors, old_metadata = tensors_and_metadata(path)
    new_tensors, new_metadata = (
        {key: value for key, value in {**old, **dict(changes)}.items() if value is not None}
        for old, changes in ((old_tensors, tensors), (old_metadata, metadata))
    )
    safetensors.numpy.save_file(new_tensors, path, new_metadata)
