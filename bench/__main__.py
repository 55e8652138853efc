"""Times sievelet beside its peers, and prints tables and JSON."""

import argparse
import contextlib
import importlib
from pathlib import Path

import torch

import sievelet as sv

from .provenance import current
from .report import Table
from .results import Results

GPU_SUITES = ["int8", "sparse", "nms"]
OTHER_SUITES = [
    "clasp",
    "conv",
    "convert",
    "detectors",
    "graph",
    "models",
    "networks",
    "packages",
    "rowwise",
    "transformers",
    "two_four",
]
#: These need no GPU. The last two use one if they can.
CPU_SUITES = ["cpu", "cpu_models", "loading", "scaling"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    known = GPU_SUITES + OTHER_SUITES + CPU_SUITES
    parser.add_argument("suites", nargs="*", help=f"of {known}; by default the first three")
    parser.add_argument("--json", type=Path, help="write the JSON here in place of printing it")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the real inputs")
    parser.add_argument("--cutlass", type=Path, help="the library built from bench/cutlass")
    parser.add_argument("--quick", action="store_true", help="leave out peers that must compile")
    parser.add_argument("--work", default="", help="a regular expression that picks whole models")
    parser.add_argument("--processes", type=int, default=8, help="whole models compiled at once")
    parser.add_argument("--profile", action="store_true", help="list each whole model's kernels")
    options = parser.parse_args()
    suites = options.suites or GPU_SUITES
    if unknown := set(suites) - set(known):
        parser.error(f"there is no suite {unknown.pop()}")
    has_gpu = "cuda:0" in sv.devices()
    if not has_gpu and not set(suites) <= set(CPU_SUITES):
        parser.error(f"there is no GPU; only {CPU_SUITES} need none")

    torch.manual_seed(0)
    tables: list[Table] = []
    for suite in suites:
        with contextlib.nullcontext() if suite in CPU_SUITES else torch.device("cuda"):
            for table in importlib.import_module(f"bench.{suite}").run(options):
                print(f"\n{table.markdown()}", flush=True)
                tables.append(table)
    provenance = current(uses_gpu=has_gpu and not set(suites) <= {"cpu", "cpu_models"})
    print(f"\n{provenance.caption()}")
    results = Results([provenance], tables)
    if options.json:
        results.write(options.json)
    else:
        print(f"\n{results.to_json()}")


if __name__ == "__main__":
    main()
