"""The JSON that every benchmark writes, and that docs/figures holds."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .provenance import ROOT, Provenance
from .report import Row, Table, TextTable

FIGURES = ROOT / "docs" / "figures"


@dataclass
class Results:
    #: One for each run. `bench.accuracy` can gather its rows from several.
    provenance: Sequence[Provenance]
    tables: Sequence[Table | TextTable]
    seed: str | None = None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), ensure_ascii=False)

    def write(self, path: Path) -> None:
        path.write_text(self.to_json() + "\n", "utf-8")

    def table(self, title: str) -> Table | TextTable:
        for table in self.tables:
            if table.title == title:
                return table
        raise LookupError(f"there is no table {title!r} among {[t.title for t in self.tables]}")

    def timings(self, title: str = "") -> list[Table]:
        """The tables of times whose titles contain `title`."""
        return [t for t in self.tables if isinstance(t, Table) and title in t.title]


def _table(fields: dict[str, Any]) -> Table | TextTable:
    if "header" in fields:
        return TextTable(**fields)
    rows = [Row(**row) for row in fields["rows"]]
    return Table(fields["title"], rows, fields["has_mean"], fields["remark"])


def read(path: Path) -> Results:
    fields = json.loads(path.read_text("utf-8"))
    provenance = [Provenance(**each) for each in fields["provenance"]]
    return Results(provenance, [_table(each) for each in fields["tables"]], fields["seed"])


def stored(name: str) -> Results:
    return read(FIGURES / f"{name}.json")
