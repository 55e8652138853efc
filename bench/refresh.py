"""Measures every file of docs/figures again, and rewrites the manual's tables from them.

Each file has a process of its own. A run that fails leaves its file as it was.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import sievelet as sv

from .provenance import ROOT, current
from .publish import publish
from .results import FIGURES


@dataclass(frozen=True)
class Run:
    #: What follows `python -m`. The options' values replace the names in braces.
    arguments: str
    environment: dict[str, str] = field(default_factory=dict)
    needs_gpu: bool = True


def _suite(name: str, needs_gpu: bool = True, **environment: str) -> Run:
    return Run(f"bench {name} --shared {{shared}}", environment, needs_gpu)


_GPU_SUITES = (
    *("transformers", "networks", "models", "detectors", "convert", "conv", "rowwise"),
    *("two_four", "sparse", "clasp", "nms", "graph", "scaling", "packages", "loading"),
)
#: By the names of the files that they write.
RUNS = {name: _suite(name) for name in _GPU_SUITES} | {
    "int8": _suite("int8 --quick --cutlass {cutlass}"),
    "products": Run("bench.products short int8 --seed publishing"),
    "spmm": Run("bench.products spmm --seed publishing"),
    "sm80-int8": _suite("int8 --quick --cutlass {cutlass}", SIEVELET_KERNELS="sm80"),
    "sm80-sparse": _suite("sparse", SIEVELET_KERNELS="sm80"),
    "cpu": _suite("cpu", needs_gpu=False),
    "cpu_models": _suite("cpu_models", needs_gpu=False),
    "loading-cpu": _suite("loading", needs_gpu=False, CUDA_VISIBLE_DEVICES=""),
    "scaling-cpu": _suite("scaling", needs_gpu=False, CUDA_VISIBLE_DEVICES=""),
    "fidelity": Run("bench.fidelity --shared {shared}", needs_gpu=False),
    "vision_fidelity": Run("bench.vision_fidelity --shared {shared}", needs_gpu=False),
    "accuracy": Run("bench.accuracy --shared {shared} --cache build/accuracy/{commit}"),
}


def measure(run: Run, values: dict[str, object], destination: Path) -> bool:
    """Whether the run passed, and so replaced `destination`."""
    arguments = [word.format(**values) for word in run.arguments.split()]
    print("python -m", *arguments, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        written = Path(folder, destination.name)
        command = [sys.executable, "-m", *arguments, "--json", str(written)]
        passed = subprocess.call(command, cwd=ROOT, env=os.environ | run.environment) == 0
        if passed:
            shutil.copyfile(written, destination)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.refresh", description=__doc__)
    parser.add_argument("files", nargs="*", help=f"of {list(RUNS)}; by default all")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the real inputs")
    parser.add_argument("--cutlass", type=Path, help="the library built from bench/cutlass")
    options = parser.parse_args()
    if unknown := set(options.files) - set(RUNS):
        parser.error(f"there is no file {unknown.pop()}; expected some of {list(RUNS)}")
    runs = {name: RUNS[name] for name in options.files or RUNS}
    if "cuda:0" not in sv.devices() and any(run.needs_gpu for run in runs.values()):
        possible = " ".join(name for name, run in RUNS.items() if not run.needs_gpu)
        parser.error(f"there is no GPU; these need none: {possible}")
    # Without these a suite would pass, but leave out columns or tables that the manual shows.
    values: dict[str, object] = {"commit": current(uses_gpu=False).commit}
    for option in ("shared", "cutlass"):
        if users := [name for name, run in runs.items() if f"{{{option}}}" in run.arguments]:
            path = getattr(options, option)
            if path is None or not path.exists():
                parser.error(f"{users[0]} needs --{option} with a path that exists")
            values[option] = path.resolve()
    failed = [n for n, run in runs.items() if not measure(run, values, FIGURES / f"{n}.json")]
    publish()
    if failed:
        raise SystemExit(f"These failed, and keep their old figures: {' '.join(failed)}")


if __name__ == "__main__":
    main()
