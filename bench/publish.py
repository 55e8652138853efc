"""Rewrites the measured tables in the manual, and the README's chart, from docs/figures/*.json.

A page asks for a table with `<!-- figures: FILE | TITLE -->`, and gets it up to `<!-- end -->`.
A third field `means` leaves out the single rows.
"""

import argparse
import functools
import html
import json
import math
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

from .report import Row, Table

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ROOT / "docs" / "figures"
REQUEST = re.compile(r"(<!-- figures: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


@functools.cache
def tables_in(file: str) -> dict[str, Table]:
    tables = json.loads((FIGURES / f"{file}.json").read_text())["tables"]
    return {
        each["title"]: Table(each["title"], [Row(**row) for row in each["rows"]], each["has_mean"])
        for each in tables
    }


@dataclass(frozen=True)
class Headline:
    """The geometric mean of the rows whose work matches `rows`, in the table that has `peer`."""

    label: str
    file: str
    peer: str
    rows: str = ""
    title: str = ""

    def ratio(self) -> float:
        return statistics.geometric_mean(
            row.peers[self.peer] / row.ours
            for title, table in tables_in(self.file).items()
            for row in table.rows
            if self.title in title and self.peer in row.peers and re.search(self.rows, row.work)
        )


_SPARSE = "^`spmm`, V = {}, density 0.25, 4096 ×"
_COMPILED = "`torch.compile`, float16"
HEADLINES = [
    Headline("fused int8 layer, 19 shapes", "int8", "Triton or cuBLASLt, fused"),
    Headline("the same", "int8", "cuBLAS fp16, bare"),
    Headline("75% sparse at 4096³, V = 32", "sparse", "cuBLAS fp16", _SPARSE.format(32)),
    Headline("the same, V = 128", "sparse", "cuBLAS fp16", _SPARSE.format(128)),
    Headline("BERT-base, int8, static scales", "transformers", _COMPILED, "128, int8, static"),
    Headline("a Llama-8B layer, int8", "transformers", _COMPILED, "^Llama"),
    Headline("NMS on real detectors' outputs", "nms", "torchvision", title="real"),
    Headline("Faster R-CNN's box head", "graph", "torchvision fp16", "changing"),
]


def chart() -> str:
    """Bars on a logarithmic axis that starts where we and the peer are level."""
    left, per_doubling, pitch = 400, 72, 26
    height = pitch * len(HEADLINES) + 34
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 790 {height}" font-size="13" '
        'font-family="sans-serif" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for doublings in range(6):
        x = left + doublings * per_doubling
        parts.append(f'<path d="M{x} 4V{height - 24}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{2**doublings}×</text>')
    for index, headline in enumerate(HEADLINES):
        ratio, y = headline.ratio(), 8 + index * pitch
        length = math.log2(ratio) * per_doubling
        label = html.escape(f"{headline.label}, against {headline.peer.replace('`', '')}")
        parts += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<path d="M{left} {y + 9}h{length:.0f}" stroke="#2a6fb0" stroke-width="17"/>',
            f'<text x="{left + max(length, 0) + 6:.0f}" y="{y + 13}">{ratio:#.3g}×</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def answer(request: str) -> str:
    if request == "headlines":
        rows = [f"| {each.label} | {each.peer} | {each.ratio():#.3g}× |" for each in HEADLINES]
        return "\n".join(["| work | peer | ratio |", "|---|---|---|", *rows])
    file, title, *means = request.split(" | ")
    return "\n".join(tables_in(file)[title].lines(with_rows=not means))


def published() -> dict[Path, str]:
    """What each generated or partly generated file should hold."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    return {FIGURES / "headlines.svg": chart()} | {
        page: REQUEST.sub(lambda m: f"{m[1]}{answer(m[2])}\n{m[3]}", page.read_text())
        for page in pages
    }


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__).parse_args()
    for path, text in published().items():
        path.write_text(text)
