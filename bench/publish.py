"""Rewrites the measured tables in the manual and the README from docs/figures/*.json.

A page asks for a table with one of these comments, and gets it up to `<!-- end -->`:

    <!-- figures: FILE | TITLE [| the first column's header [| ms]] -->
    <!-- figures: FILE | means | TITLE | TITLE ... -->
    <!-- figures: headlines | NAME -->
"""

import argparse
import re
from pathlib import Path

from .headlines import SUMMARIES
from .provenance import ROOT
from .report import Table, TextTable, means
from .results import FIGURES, stored

REQUEST = re.compile(r"(<!-- figures: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(file: str, title: str, *more: str) -> TextTable:
    results = stored(file)
    if title == "means":
        tables = map(results.table, more)
        return means(table for table in tables if isinstance(table, Table))
    table = results.table(title)
    return table.as_text(*more) if isinstance(table, Table) else table


def answer(request: str) -> str:
    file, title, *more = request.split(" | ")
    if file == "headlines":
        table, caption = SUMMARIES[title].as_text(), SUMMARIES[title].caption()
    else:
        table = _table(file, title, *more)
        caption = " ".join(run.caption() for run in stored(file).provenance)
    return "\n\n".join(filter(None, [table.markdown(), f"<sub>{caption}</sub>", table.remark]))


def pages() -> dict[Path, str]:
    paths = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return {path: path.read_text("utf-8") for path in paths}


def stale_pages() -> dict[Path, str]:
    """What each page should hold, where it holds something else."""
    return {
        path: wanted
        for path, text in pages().items()
        if (wanted := REQUEST.sub(lambda m: f"{m[1]}\n{answer(m[2])}\n\n{m[3]}", text)) != text
    }


def unpublished_tables() -> list[str]:
    requests = [m[2].split(" | ") for text in pages().values() for m in REQUEST.finditer(text)]
    shown = {(file, field) for file, *fields in requests for field in fields}
    return [
        f"{path.stem} | {table.title}"
        for path in sorted(FIGURES.glob("*.json"))
        for table in stored(path.stem).tables
        if (path.stem, table.title) not in shown
    ]


def publish() -> None:
    for path, text in stale_pages().items():
        path.write_text(text, "utf-8")
    for request in unpublished_tables():
        print(f"no page has <!-- figures: {request} -->")


if __name__ == "__main__":
    argparse.ArgumentParser(
        prog="python -m bench.publish",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    ).parse_args()
    publish()
