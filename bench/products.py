"""Times the GPU's products on shapes drawn from a seed, in a few seconds of the GPU's time.

Everything is packed, checked and captured first, and only then timed. To compare two builds, run
the older one with `--json`, and give that file to the newer one as `--baseline`.
"""

import argparse
import dataclasses
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import sievelet as sv
from sievelet import _explain, _native

from . import int8, results, shapes, sparse, sweeps
from .cases import Case, Layer, Recording, Workload, pack_layers, random_pool, record_cublas
from .provenance import current
from .report import Table
from .timing import Replay

SUITES = ["int8", "short", "spmm", "fixed", "dense-plans", "sparse-plans"]

CUBLAS = "cuBLAS fp16"
CUBLAS_LINEAR = "cuBLAS fp16, token-major"
WHOLE_TILES = "sievelet, T rounded up to 128"
COPY = "a copy of as many bytes"
BEST = "the best plan"

#: A GPU lowers its clocks under sustained load, so it rests this many times as long as it works.
_REST = 2


@dataclasses.dataclass
class Group:
    """The cases of one table, and their peers."""

    title: str
    cases: list[Case]
    peers: tuple[str, ...] = ()


def fused(size: tuple[int, int, int], zero_points: str = "", epilogue: Any = "residual") -> Case:
    tokens, features, depth = size
    layer = Layer(features, depth, zero_points="w" in zero_points)
    return Case(layer, tokens, epilogue=epilogue, zero_points="x" in zero_points)


def fixed_groups() -> Iterator[Group]:
    """The shapes of the `int8` and `sparse` suites, and small products like those of `clasp`."""
    yield Group("int8, fixed shapes", [fused(s) for s in sorted(int8.LAYERS + int8.SWEEP)])
    yield Group("int8, zero points on x", [fused(s, "x") for s in int8.LAYERS])
    yield Group("int8, zero points on both sides", [fused(s, "xw") for s in int8.LAYERS])
    yield Group("int8, GELU and an int8 result", [fused((4096, 4096, 4096), epilogue="gelu")])
    yield Group("column vectors, fixed shapes", sparse.CASES)
    small = [
        sparse.case_of(size, vector, 0.1, random=True)
        for vector in (1, 8, 32)
        for size in ((2048, 512, 256), (512, 2048, 64))
    ]
    yield Group("small sparse products", small)


def plan_cases(rng: random.Random, is_sparse: bool, count: int) -> list[Case]:
    """Several token counts for each layer, since packing takes the time and the memory."""
    cases = []
    each = 3 if count < 100 else 9
    for sides in rng.choices(shapes.layers(), k=-(-count // each)):
        layer = Layer(*sides)
        if not is_sparse and rng.random() < 0.3:
            layer = Layer(*sides, rng.choice(("int8", "int8", "float16")), pattern="2:4")
        if is_sparse:
            dtype: Any = rng.choice(["float16", "float16", "int8"])
            vector = rng.choice([8, 16, 32, 32, 64, 64, 128])
            layer = Layer(*sides, dtype, vector, rng.choice([0.125, 0.25, 0.25, 0.5]))
        for _ in range(each):
            op: Any = rng.choice(["linear", "spmm"]) if is_sparse else "linear"
            epilogue: Any = (
                None if is_sparse else rng.choice(["residual", None, None, "gelu", "int8"])
            )
            tokens = shapes.draw_tokens(rng)
            if op == "spmm":  # whose rows are as often aligned as not
                multiple = rng.choice([1, 8, 16])
                tokens = -(-tokens // multiple) * multiple
            cases.append(Case(layer, tokens, op, epilogue))
    return cases[:count]


def groups_of(suite: str, seed: int, plan_shapes: int) -> Iterator[Group]:
    rng = random.Random(f"{suite} {seed}")
    match suite:
        case "int8":
            sizes = shapes.draw_sizes(rng, 24, least_side=1024)
            yield Group("int8, drawn shapes", [fused(size) for size in sizes], (CUBLAS,))
        case "short":
            pointwise = [fused(s, epilogue="int8") for s in ((200704, 256, 64), (50176, 512, 128))]
            yield Group("int8, short K", [fused((4096, 3072, 768)), *pointwise], (COPY,))
        case "spmm":
            sizes = shapes.draw_sizes(rng, 12, least_side=1024, least_tokens=2000)
            for vector in (32, 128):
                cases = [sparse.case_of((n, k, t), vector, 0.25) for t, n, k in sizes]
                peers = (CUBLAS, CUBLAS_LINEAR, WHOLE_TILES)
                yield Group(f"`spmm` at V = {vector}, drawn shapes", cases, peers)
        case "fixed":
            yield from fixed_groups()
        case _:
            cases = plan_cases(rng, suite == "sparse-plans", plan_shapes)
            yield Group(f"the planner's choice, {suite.removesuffix('-plans')}", cases, (BEST,))


def moved_bytes(case: Case) -> int:
    layer = case.layer
    result = 4 if case.epilogue == "residual" else 1
    return (case.tokens + layer.features) * layer.depth + result * case.tokens * layer.features


def brief_us(replay: Replay) -> float:
    start = time.perf_counter()
    microseconds = replay.microseconds(replays=3)
    time.sleep(_REST * (time.perf_counter() - start))
    return microseconds


@dataclasses.dataclass
class Entry:
    """A case that is ready to be timed."""

    case: Case
    ours: Recording
    plan: str
    peers: dict[str, Replay]
    candidates: list[Recording]
    size: _native.ProductSize


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        seed = shapes.SEEDS.get(options.seed) or int(options.seed)
        suites = options.suites or SUITES
        self.groups = [g for s in suites for g in groups_of(s, seed, options.plan_shapes)]
        self.entries: dict[str, list[Entry]] = {group.title: [] for group in self.groups}
        self.tables: list[Table] = []
        self.sweep: list[sweeps.Product] = []
        self.wrong: list[str] = []

    def prepare(self) -> Iterator[None]:
        """Yields after each case, where a caller that shares the GPU may pause."""
        torch.manual_seed(0)
        self._layers = pack_layers(case.layer for group in self.groups for case in group.cases)
        source = random_pool(torch.half).take(1 << 28)
        # In a graph `copy_` is not a kernel, and is slower than one that moves the same bytes.
        self._copy = Replay(torch.neg, [(source,)], 2), 2 * source.nbytes
        for group in self.groups:
            for case in group.cases:
                self.entries[group.title].append(self._entry(case, group.peers))
                yield
        torch.cuda.empty_cache()

    def _entry(self, case: Case, names: tuple[str, ...]) -> Entry:
        workload = Workload(case, self._layers[case.layer])
        peers = {}
        if CUBLAS in names:
            peers[CUBLAS] = record_cublas(case)
        if CUBLAS_LINEAR in names:
            peers[CUBLAS_LINEAR] = record_cublas(replace(case, op="linear"))
        if WHOLE_TILES in names:
            whole = replace(case, tokens=-(-case.tokens // 128) * 128)
            peers[WHOLE_TILES] = Workload(whole, workload.packed).record().replay
        candidates = workload.record_every_plan() if BEST in names or self.options.sweep else []
        ours = min(candidates, key=lambda each: each.predicted) if candidates else workload.record()
        explanation = sv.explain(case.op, **workload.sets[0])
        plan = explanation.split("kernel: ")[1].split(";")[0]
        size = _explain.planned_size(case.op, **workload.sets[0])
        return Entry(case, ours, plan, peers, candidates, size)

    def measure(self) -> None:
        copy, copied_bytes = self._copy
        bytes_per_us = copied_bytes / copy.microseconds()
        for group in self.groups:
            table = Table(group.title, has_mean=True)
            for entry in self.entries[group.title]:
                peers = {name: brief_us(replay) for name, replay in entry.peers.items()}
                if COPY in group.peers:
                    peers[COPY] = moved_bytes(entry.case) / bytes_per_us
                times = {each.plan: self._time(entry, each) for each in entry.candidates}
                if times:
                    peers[BEST] = min(times.values())
                    rounded = {plan: round(each, 2) for plan, each in times.items()}
                    self.sweep.append(
                        sweeps.Product(entry.case.layer.as_planned(), entry.size, rounded)
                    )
                ours = times[entry.ours.plan] if times else self._time(entry, entry.ours)
                table.add(str(entry.case), ours, peers, {"plan": entry.plan})
            self.tables.append(table)

    def _time(self, entry: Entry, recording: Recording) -> float:
        microseconds = brief_us(recording.replay)
        if not recording.is_right:
            self.wrong.append(f"{entry.case}: {recording.plan or entry.plan}")
        return microseconds

    def compare(self, baseline: Path) -> None:
        theirs = {table.title: table.rows for table in results.read(baseline).timings()}
        for table in self.tables:
            times = {row.work: row.ours for row in theirs.get(table.title, ())}
            for row in table.rows:
                if row.work in times:
                    row.peers["baseline"] = times[row.work]

    def report(self) -> None:
        if self.options.baseline:
            self.compare(self.options.baseline)
        provenance = current(uses_gpu=True)
        if self.options.json:
            results.Results([provenance], self.tables, self.options.seed).write(self.options.json)
        if self.options.timings:
            sweeps.write(self.options.timings, self.sweep)
        print(*(table.markdown() for table in self.tables), provenance.caption(), sep="\n\n")
        print(*(line for table in self.tables for line in summary(table)), sep="\n")
        if self.wrong:
            raise SystemExit("\n".join(["These results are wrong:", *self.wrong]))


def summary(table: Table) -> Iterator[str]:
    for peer, ratios in table.speedups().items():
        mean, worst = statistics.geometric_mean(ratios), min(ratios)
        if peer == BEST:
            yield f"{table.title}: {1 / mean - 1:.1%} behind {peer}, at worst {1 / worst - 1:.0%}"
        elif peer == COPY:
            for row, ratio in zip(table.rows, ratios, strict=True):
                yield f"{table.title}: {row.work} takes {row.ours} µs: {ratio:.0%} of a copy's rate"
        else:
            yield f"{table.title}: {mean:.3f}× against {peer}, at worst {worst:.2f}×"


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.products", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {SUITES}; by default all")
    parser.add_argument("--seed", default="tuning", help="tuning, publishing, or a number")
    parser.add_argument("--sweep", action="store_true", help="time every plan in every suite")
    parser.add_argument("--plan-shapes", type=int, default=48, help="in each of the plan suites")
    parser.add_argument("--baseline", type=Path, help="the JSON of another build, to compare with")
    parser.add_argument("--json", type=Path, help="where to write the tables")
    parser.add_argument(
        "--timings", type=Path, help="where to write each plan's time, for bench.fit"
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}; expected some of {SUITES}")
    if options.seed not in shapes.SEEDS and not options.seed.isdecimal():
        parser.error(f"--seed is {options.seed!r}; expected tuning, publishing, or a number")
    if "cuda:0" not in sv.devices():
        parser.error("there is no GPU")
    return options


def main() -> None:
    run = Run(parse())
    for _ in run.prepare():
        pass
    run.measure()
    run.report()


if __name__ == "__main__":
    main()
