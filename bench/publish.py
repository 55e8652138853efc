"""Rewrites the measured tables in the manual and the README from docs/figures/*.json.

A page asks for a table with `<!-- figures: FILE | TITLE -->`, and gets it up to `<!-- end -->`.
A third field `means` leaves out the single rows.
"""

import argparse
import functools
import json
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
    conditions: str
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
_DEFAULT = "default"
HEADLINES = {
    "models": [
        Headline("BERT-base, 32 × 128 with a mask", _DEFAULT, "transformers", _COMPILED, "mask$"),
        Headline("ViT-L, 4 blocks, 32 images", _DEFAULT, "transformers", _COMPILED, "^ViT-L"),
        Headline(
            "Llama-8B, 2 blocks, a prompt of 2,048",
            _DEFAULT,
            "transformers",
            _COMPILED,
            "prompt of 2,048$",
        ),
        Headline(
            "Llama-8B, 4 blocks, decoding one sequence",
            _DEFAULT,
            "transformers",
            _COMPILED,
            "decoding 1 ",
        ),
        Headline(
            "Whisper-small's encoder, 4 blocks, 8 clips",
            _DEFAULT,
            "transformers",
            "float16",
            "^Whisper.*8 ×.*compiled, CUDA",
        ),
        Headline("ResNet-50, 64 images", _DEFAULT, "networks", _COMPILED, "dynamic"),
        Headline(
            "ResNet-50, 64 images", "static scales, calibrated", "networks", _COMPILED, "64 images$"
        ),
        Headline(
            "Llama-8B, 2 blocks, a prompt of 2,048",
            "pruned to 2:4",
            "transformers",
            _COMPILED,
            "2,048, 2:4",
        ),
    ],
    "kernels": [
        Headline(
            "int8 layer with bias, ReLU and a residual, 19 shapes",
            "`x` is already int8",
            "int8",
            "CUTLASS, bare",
            title="fused",
        ),
        Headline("the same", "the same", "int8", "cuBLAS fp16, bare"),
        Headline(
            "2:4 int8 layer with bias and ReLU, 9 shapes",
            "the same",
            "two_four",
            "cuSPARSELt, bare",
            title="int8",
        ),
        Headline(
            "column vectors of 128 at 4096³, float16",
            "75% sparse, `x` feature-major",
            "sparse",
            "cuBLAS fp16",
            _SPARSE.format(128),
        ),
        Headline(
            "NMS on real detectors' outputs",
            "by the host's clock",
            "nms",
            "torchvision",
            title="real",
        ),
    ],
}


def headlines(name: str) -> str:
    if name == "models":
        header = ["| model | conversion | speed-up |", "|---|---|---|"]
        rows = [f"| {h.label} | {h.conditions} | {h.ratio():#.3g}× |" for h in HEADLINES[name]]
    else:
        header = ["| work | conditions | peer | speed-up |", "|---|---|---|---|"]
        rows = [
            f"| {h.label} | {h.conditions} | {h.peer} | {h.ratio():#.3g}× |"
            for h in HEADLINES[name]
        ]
    return "\n".join(header + rows)


def answer(request: str) -> str:
    file, title, *means = request.split(" | ")
    if file == "headlines":
        return headlines(title)
    return "\n".join(tables_in(file)[title].lines(with_rows=not means))


def published() -> dict[Path, str]:
    """What each page should hold."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return {
        page: REQUEST.sub(lambda m: f"{m[1]}{answer(m[2])}\n{m[3]}", page.read_text())
        for page in pages
    }


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__).parse_args()
    for path, text in published().items():
        path.write_text(text)
