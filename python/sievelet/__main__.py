"""The entry points that put the package's native commands on the PATH."""

import os
import sys
from pathlib import Path


def _execute(name: str) -> None:
    program = Path(__file__).parent / "bin" / name
    os.execv(program, [name, *sys.argv[1:]])


def sievelet() -> None:
    _execute("sievelet")


def benchmark_spmm() -> None:
    _execute("benchmark_spmm")


if __name__ == "__main__":
    sievelet()
