"""Results as Markdown tables and as JSON."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Row:
    work: str
    ours: float
    peers: dict[str, float]
    note: str = ""


@dataclass
class Table:
    """Times in µs. A ratio is the peer's time over ours."""

    title: str
    rows: list[Row] = field(default_factory=list)
    has_mean: bool = False

    def add(self, work: str, ours: float, peers: dict[str, float], note: str = "") -> None:
        self.rows.append(
            Row(work, round(ours, 2), {k: round(v, 2) for k, v in peers.items()}, note)
        )

    def markdown(self) -> str:
        return "\n".join([f"### {self.title}", "", *self.lines()])

    def lines(self, with_rows: bool = True) -> list[str]:
        peers = list(dict.fromkeys(name for row in self.rows for name in row.peers))
        lines = [["work", "sievelet, µs", *peers, ""]]
        lines.append(["---"] * len(lines[0]))
        for row in self.rows if with_rows else ():
            cells = [
                f"{row.peers[name]:,.1f} ({row.peers[name] / row.ours:.2f}×)"
                if name in row.peers
                else ""
                for name in peers
            ]
            lines.append([row.work, f"{row.ours:,.1f}", *cells, row.note])
        if self.has_mean:
            ratios = [
                [r.peers[name] / r.ours for r in self.rows if name in r.peers] for name in peers
            ]
            for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
                lines.append(
                    [f"**{label}**", "", *(f"**{summary(each):.2f}×**" for each in ratios), ""]
                )
        columns = None if any(row.note for row in self.rows) else -1
        return [f"| {' | '.join(line[:columns])} |" for line in lines]
