"""Whatever writes a file leaves the old one whole, however it is stopped."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import sievelet as sv
from stored import FIXTURES
from test_commands import BIN

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

ROOM = 64  # bytes; every output is longer


def command(line):
    return [BIN / "sievelet", *line.split()]


def script(text):
    # Python ignores the signal whatever it inherits.
    start = "import os, signal, sievelet as sv; "
    start += "signal.signal(signal.SIGXFSZ, signal.Handlers(int(os.environ['HANDLER']))); "
    return [sys.executable, "-B", "-c", start + text]


def resave(kind):
    return script(f"sv.save('out/old', sv.load({str(FIXTURES / f'{kind}-1.safetensors')!r}))")


WRITERS = {
    "nms to text": command("nms boxes.npy --device cpu -o out/old"),
    "nms to .npy": command("nms boxes.npy --device cpu -o out/old.npy"),
    "spmm": command("spmm w.npy w.npy --device cpu -o out/old.npy"),
    "run": command("run packed.safetensors w.npy --device cpu -o out/old.npy"),
    "prune .npy": command("prune w.npy --sparsity 0.5 -o out/old.npy"),
    "prune": command("prune w.safetensors --sparsity 0.5 -o out/old"),
    "pack": command("pack w.safetensors -o out/old"),
    "save a weight": resave("weight"),
    "save a dict": resave("checkpoint"),
    "save a graph": resave("graph"),
    "save a model": script(
        "import torch, sievelet.torch; sv.torch.save(torch.nn.Linear(8, 8), 'out')"
    ),
}


# PyTorch takes seconds to import, so a model gets the hardest case alone.
QUICK_WRITERS = [writer for writer in WRITERS if writer != "save a model"]


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight = np.ones((32, 32), np.float32)
    np.save("w.npy", weight)
    safetensors.numpy.save_file({"w": weight}, "w.safetensors")
    sv.save("packed.safetensors", sv.pack(weight))
    np.save("boxes.npy", np.arange(500.0).reshape(100, 5))
    Path("out").mkdir()
    for name in ("old", "old.npy", "sievelet.safetensors"):
        Path("out", name).write_text("before")
    yield Path("out")
    Path("out").chmod(0o755)


def write(writer, prepare, handler=signal.SIG_IGN):
    def start():
        signal.signal(signal.SIGXFSZ, handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        prepare()

    environment = {**os.environ, "HANDLER": str(handler.value)}
    return subprocess.run(
        WRITERS[writer], preexec_fn=start, env=environment, capture_output=True, text=True
    )


def leave_little_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))


def heed_permissions():
    """Takes from root its leave to write anywhere; nobody else has it."""
    drop_capability, override_permissions = 24, 1
    ctypes.CDLL(None).prctl(drop_capability, override_permissions, 0, 0, 0)


def contents(folder, pattern="*"):
    return [path.read_text() for path in folder.glob(pattern)]


@pytest.mark.parametrize("writer", QUICK_WRITERS)
def test_no_room(out, writer):
    result = write(writer, leave_little_room)
    assert result.returncode == 1
    assert "cannot be written: File too large" in result.stderr
    assert contents(out) == ["before"] * 3


@pytest.mark.parametrize("writer", WRITERS)
def test_killed_halfway(out, writer):
    """The kernel ends the process at the byte past the limit, with no chance to tidy up."""
    assert write(writer, leave_little_room, signal.SIG_DFL).returncode == -signal.SIGXFSZ
    assert contents(out, "old") + contents(out, "*.npy") == ["before"] * 2
    assert contents(out, "*.safetensors") == ["before"]


@pytest.mark.parametrize("writer", QUICK_WRITERS)
def test_a_read_only_folder(out, writer):
    out.chmod(0o555)
    if subprocess.run(["test", "-w", out], preexec_fn=heed_permissions).returncode == 0:
        pytest.skip("this user may write in any folder")
    result = write(writer, heed_permissions)
    assert result.returncode == 1
    assert "Permission denied" in result.stderr
    assert contents(out) == ["before"] * 3
