"""What a file claims costs nothing until the file has shown it. All runs under a memory cap."""

import json
import os
import resource
import struct
import subprocess

import numpy as np
import pytest
import safetensors.numpy

from test_commands import BIN
from test_files import npy_file
from test_store import raw_file

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

MEMORY = 128 << 20
BANNER = "%%MatrixMarket matrix coordinate real general\n"
COMMANDS = {".smtx": "spmm", ".mtx": "spmm", ".safetensors": "inspect"}


def capped(path, content):
    def start():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return subprocess.run(
        [BIN / "sievelet", COMMANDS.get(path.suffix, "nms"), path, "--device", "cpu"],
        preexec_fn=start,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


def headed(header):
    return struct.pack("<Q", len(header)) + header.encode()


def weight_file(rows, depth, vector=0, **parts):
    tensors = {"header": np.int64([1, rows, depth, vector, 0]), **parts}
    metadata = {"format": "1", "kind": "weight", "entries": '[{"name": "w", "weight": "w"}]'}
    return safetensors.numpy.save(
        {f"w.{part}": array for part, array in tensors.items()},
        {f"sievelet.{key}": value for key, value in metadata.items()},
    )


CLAIMS = [
    ("a.smtx", "16777216, 16777216, 9999999999\n0 1\n", "the header promises"),
    ("a.smtx", "16777217, 1, 0\n0\n", "from 0 to 16777216"),
    ("a.mtx", BANNER + "9 9 9999999999\n1 1 1\n", "the header promises"),
    ("a.mtx", BANNER.replace("coordinate", "array") + "99999 99999\n1\n", "the header promises"),
    ("a.mtx", BANNER + "1 16777217 0\n", "from 0 to 16777216"),
    ("a.npy", npy_file(shape=(2**30, 5)), "the header promises"),
    ("a.npy", npy_file(shape=(2**40,) * 8), "the header promises"),
    ("a.npy", npy_file(shape=(1,) * 9), "more than 8 axes"),
    ("a.npy", b"\x93NUMPY\2\0\xff\xff\xff\xff{}", "ends inside its .npy header"),
    ("a.csv", "," * 10**7, "more than 16384 cells"),
    ("a.csv", '"' + "a\n" * 10**6, "a quote is opened"),
    ("a.json", '{"a":' * 10**6, "nests deeper than 32"),
    ("a.safetensors", struct.pack("<Q", 10**8) + b"{}", "is truncated"),
    ("a.safetensors", struct.pack("<Q", 10**8 + 1) + b"{}", "the limit of safetensors"),
    ("a.safetensors", headed('{"a":' + "[" * 10**7), "nests more than 16 levels"),
    ("a.safetensors", raw_file(4, a=("U8", [2**33], [0, 2**33])), "is truncated"),
    ("a.safetensors", raw_file(1, **{"\1" * 200: ("U8", [1] * 10**6, [0, 1])}), "at most 64"),
    ("a.safetensors", weight_file(2**29, 2**29, values=np.float32([[1]])), "values has shape"),
    ("a.safetensors", weight_file(2**29, 0, values=np.zeros((2**29, 0), "f4")), "no side longer"),
]


@pytest.mark.parametrize(
    ("name", "content", "reason"), CLAIMS, ids=[f"{name} {reason}" for name, _, reason in CLAIMS]
)
def test_claims_are_refused_for_what_they_are(tmp_path, name, content, reason):
    result = capped(tmp_path / name, content)
    assert result.returncode == 1
    assert reason in result.stderr


def test_a_file_that_needs_more_than_there_is(tmp_path):
    result = capped(tmp_path / "a.mtx", BANNER + "16777216 1 0\n")
    assert (result.returncode, result.stderr) == (1, "sievelet: there is not enough memory\n")


def test_many_coco_results_take_little_more_than_their_file(tmp_path):
    """As a tree they would not fit, and a parser that looks back over them would not finish."""
    result = {"bbox": [0, 0, 4, 4], "score": 0.5, "segmentation": [[1, 2] * 10]}
    assert capped(tmp_path / "a.json", json.dumps([result] * 200_000)).stdout == "0\n"
