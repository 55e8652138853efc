"""Results as tables, and those as Markdown."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace


@dataclass
class TextTable:
    """Cells as they are printed, each to the precision that its measure deserves."""

    title: str
    header: list[str]
    rows: list[list[str]]
    #: What a reader must know about one stored run. The next run overwrites it.
    remark: str = ""

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass
class Row:
    work: str
    ours: float
    peers: dict[str, float]
    #: Further cells, by their columns' headers.
    notes: dict[str, str] = field(default_factory=dict)


@dataclass
class Table:
    """Times in µs. A speed-up is the peer's time over ours."""

    title: str
    rows: list[Row] = field(default_factory=list)
    has_mean: bool = False
    remark: str = ""  #: as in `TextTable`

    def add(
        self, work: str, ours: float, peers: dict[str, float], notes: dict[str, str] | None = None
    ) -> None:
        rounded = {name: round(time, 2) for name, time in peers.items()}
        self.rows.append(Row(work, round(ours, 2), rounded, notes or {}))

    def speedups(self) -> dict[str, list[float]]:
        """Over each peer, in the rows that have it."""
        found: dict[str, list[float]] = {}
        for row in self.rows:
            for name, time in row.peers.items():
                found.setdefault(name, []).append(time / row.ours)
        return found

    def as_text(self, first_header: str = "work", unit: str = "µs") -> TextTable:
        scale = {"µs": 1, "ms": 1000}[unit]
        has_short_times = any(row.ours < scale for row in self.rows)
        decimals = 1 if unit == "µs" else 3 if has_short_times else 2

        def time(microseconds: float) -> str:
            return f"{microseconds / scale:,.{decimals}f}"

        def peer(row: Row, name: str) -> str:
            theirs = row.peers.get(name)
            return "" if theirs is None else f"{time(theirs)} ({theirs / row.ours:.2f}×)"

        speedups = self.speedups()
        notes = list(dict.fromkeys(name for row in self.rows for name in row.notes))
        header = [first_header, *(f"{name}, {unit}" for name in ("sievelet", *speedups)), *notes]
        lines = [
            [
                row.work,
                time(row.ours),
                *(peer(row, name) for name in speedups),
                *(row.notes.get(name, "") for name in notes),
            ]
            for row in self.rows
        ]
        if self.has_mean:
            for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
                cells = (f"**{summary(each):.2f}×**" for each in speedups.values())
                lines.append([f"**{label}**", "", *cells, *[""] * len(notes)])
        return TextTable(self.title, header, lines, self.remark)

    def markdown(self) -> str:
        return f"### {self.title}\n\n{self.as_text().markdown()}"


def least_times(runs: Iterable[list[Table]]) -> Iterator[Table]:
    """Each cell's least time in several runs of one suite. A shared host is slow for seconds on
    end, which repeating a call at once does not outlast."""
    for tables in zip(*runs, strict=True):
        rows = []
        for same in zip(*(table.rows for table in tables), strict=True):
            peers = {name: min(row.peers[name] for row in same) for name in same[0].peers}
            rows.append(replace(same[0], ours=min(row.ours for row in same), peers=peers))
        yield replace(tables[0], rows=rows)


def means(tables: Iterable[Table]) -> TextTable:
    """A row for each table and peer."""
    lines = [
        [
            table.title,
            peer,
            str(len(speedups)),
            f"{statistics.geometric_mean(speedups):.2f}×",
            f"{min(speedups):.2f}×",
        ]
        for table in tables
        for peer, speedups in table.speedups().items()
    ]
    return TextTable("Means", ["work", "compared with", "cases", "mean speed-up", "worst"], lines)


@dataclass
class Scores:
    """Collects a row for each checkpoint and measure, and a column for each setting."""

    title: str
    cells: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)

    def add(self, checkpoint: str, setting: str, measures: dict[str, str]) -> None:
        for measure, text in measures.items():
            self.cells.setdefault((f"`{checkpoint}`", measure), {})[setting] = text

    def as_text(self) -> TextTable:
        settings = list(dict.fromkeys(name for row in self.cells.values() for name in row))
        lines = [[*key, *(row.get(s, "") for s in settings)] for key, row in self.cells.items()]
        return TextTable(self.title, ["checkpoint", "measure", *settings], lines)
