"""Checks the planner: times every kernel and tiling that it considers, beside its choice."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import sievelet as sv
from sievelet import _native

from . import int8, sparse
from .report import Table
from .timing import device_us, rotate


def audit(
    table: Table, work: str, call: Callable[..., Any], sets: list[Any], explanation: str
) -> None:
    lines = [line.split(": ", 1)[1] for line in explanation.splitlines() if "considered" in line]
    times = []
    for index, line in enumerate(lines):
        _native.force_candidate(index)
        times.append(device_us(call, sets))
        print(f"{work}: {line} predicted, {times[-1]:.1f} us measured")
    _native.force_candidate(-1)
    best = times.index(min(times))
    table.add(work, device_us(call, sets), {"the best plan": times[best]}, lines[best])


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table("The planner's choice", has_mean=True)
    for size in sorted(int8.LAYERS + int8.SWEEP):
        sets = int8.layer_sets(rotate(lambda: int8.random_terms(size), int8.bytes_of(size)))  # noqa: B023
        audit(table, int8.name_of(size), int8.layer, sets, sv.explain("linear", *sets[0]))
    for case, sets in sparse.prepared(sparse.CASES):
        op, w, x = sets[0]
        audit(table, str(case), sparse.product, sets, sv.explain(op, w=w, x=x))
    yield table
