"""The tables and the plot of `bench.accuracy`."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .accuracy_settings import SETTINGS, Setting
from .report import TextTable

_MARKERS = {"float": "ks", "int8": "C0o", "one shot": "C1^", "fine-tuned": "C2D", "2:4": "C3v"}
_LEGEND = {
    "2:4": "2:4, one shot",
    "one shot": "column vectors, one shot",
    "fine-tuned": "column vectors, fine-tuned",
}


class Result(NamedTuple):
    setting: Setting
    scores: dict[str, Any] | None
    speed: dict[str, float] | None

    @property
    def quality(self) -> float | None:
        return self.scores[self.setting.task.measure] if self.scores else None

    @property
    def speedup(self) -> float | None:
        return self.speed["peer"] / self.speed["ours"] if self.speed else None


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _score(result: Result, dense: Result | None) -> str:
    """With its change from the float model's."""
    quality, measure = result.quality, result.setting.task.measure
    if measure.startswith("cosine"):
        return _cell(quality, "{:.4f}")
    if dense is None or quality is None or dense.quality is None or result is dense:
        return _cell(quality, "{:.2f}")
    if measure == "perplexity":
        return f"{quality:.2f} ({quality / dense.quality - 1:+.1%})"
    return f"{quality:.2f} ({quality - dense.quality:+.2f})"


def beaten_by(result: Result, results: Sequence[Result]) -> int | None:
    """The number of the fastest row that is faster than it, and scores no worse."""
    sign = -1 if result.setting.task.measure == "perplexity" else 1
    rivals = [
        (other.speedup, sign * other.quality, number)
        for number, other in enumerate(results, 1)
        if other.setting.task is result.setting.task
        and (other.speedup and other.quality and result.speedup and result.quality)
        and other.speedup > result.speedup
        and sign * other.quality >= sign * result.quality
    ]
    return max(rivals)[-1] if rivals else None


def _accuracy_against_speed(results: Sequence[Result]) -> TextTable:
    dense = {r.setting.task: r for r in results if r.setting.conversion is None}
    header = ["row", "model", "setting", "score", "KL divergence", "speed-up", "beaten by row"]
    lines = []
    for number, result in enumerate(results, 1):
        setting = result.setting
        lines.append(
            [
                str(number),
                setting.task.title,
                ": ".join(dict.fromkeys([setting.family, setting.label])),
                _score(result, dense.get(setting.task)),
                _cell((result.scores or {}).get("divergence"), "{:.4f}"),
                _cell(result.speedup, "{:.2f}×"),
                _cell(beaten_by(result, results), "{}"),
            ]
        )
    return TextTable("Accuracy against speed", header, lines)


def _layer_errors(results: Sequence[Result]) -> TextTable:
    errors = {
        r.setting.conversion["method"]: r.scores["errors"]
        for r in results
        if r.setting.conversion and r.scores and "errors" in r.scores
    }
    header = ["method", "median error", "least ratio", "median ratio", "greatest ratio"]
    lines = []
    for method, found in errors.items() if "magnitude" in errors else ():
        ratios = [error / errors["magnitude"][name] for name, error in found.items()]
        summaries = (f"{summary(ratios):.2f}" for summary in (min, statistics.median, max))
        lines.append([method, f"{statistics.median(found.values()):.1%}", *summaries])
    return TextTable("The error of each layer", header, lines)


def tables(results: Sequence[Result]) -> list[TextTable]:
    return [_accuracy_against_speed(results), _layer_errors(results)]


def plot(results: Sequence[Result], path: Path) -> None:
    """A panel for each task. Points bear the numbers of their rows in the table."""
    import matplotlib
    from matplotlib.figure import Figure

    points = [
        (number, result)
        for number, result in enumerate(results, 1)
        if result.quality and result.speedup and result.quality >= result.setting.task.least_plotted
    ]
    if not points:
        return
    tasks = list(dict.fromkeys(setting.task for setting in SETTINGS))
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), width_ratios=[2, 1, 1]), strict=True))
    for task, panel in panels.items():
        panel.set(title=task.title, xlabel="speed against float16", ylabel=task.measure)
        panel.margins(0.17, 0.08)
        panel.grid(alpha=0.25)
        panel.yaxis.set_inverted(task.measure == "perplexity")  # so that up is better
        panel.locator_params(axis="x", nbins=5)
    legend = {}
    for number, result in points:
        panel, family = panels[result.setting.task], result.setting.family
        point = result.speedup, result.quality
        (legend[family],) = panel.plot(*point, _MARKERS[family], markersize=5)
        # Neighbouring rows often lie close together, so their numbers go on opposite sides.
        offset = (9 if number % 2 else -9, -3)
        panel.annotate(str(number), point, offset, textcoords="offset points", size=8, ha="center")
    names = [_LEGEND.get(family, family) for family in legend]
    figure.legend(legend.values(), names, loc="outside lower center", ncols=len(names))
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sievelet"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
