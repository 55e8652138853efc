"""CLASP's own sweep: random column vectors on the shapes of the DLMC's layers, losses included."""

import argparse
import itertools
import statistics
from collections.abc import Iterator

from . import sparse
from .report import Table

#: N and K of layers of ResNet-50 and the Transformer.
SHAPES = [(64, 576), (256, 2304), (1024, 256), (512, 2048), (2048, 512)]


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table(
        "CLASP's sweep: geometric means over five DLMC shapes and T = 64 and 256", has_mean=True
    )
    sizes = [(*shape, tokens) for shape in SHAPES for tokens in (64, 256)]
    for vector, density in itertools.product((2, 4, 8, 16, 32), (0.5, 0.2, 0.1, 0.02)):
        cases = [sparse.case_of(size, vector, density, random=True) for size in sizes]
        ours = list(sparse.our_times(cases))
        dense = [sparse.dense_us(case) for case in cases]
        ratios = [theirs / mine for mine, theirs in zip(ours, dense, strict=True)]
        table.add(
            f"V = {vector}, {1 - density:.0%} sparse",
            statistics.geometric_mean(ours),
            {"cuBLAS fp16": statistics.geometric_mean(dense)},
            {"range of speed-ups": f"{min(ratios):.2f}× to {max(ratios):.2f}×"},
        )
    yield table
