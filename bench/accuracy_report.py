"""The tables and the plot of `bench.accuracy`."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .accuracy_settings import SETTINGS, Setting
from .report import TextTable

_MARKERS = {"float": "ks", "int8": "C0o", "one shot": "C1^", "fine-tuned": "C2D", "2:4": "C3v"}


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


def _change(result: Result, dense: Result | None) -> str:
    if dense is None or result.quality is None or dense.quality is None or result is dense:
        return ""
    if result.setting.task.measure == "accuracy":
        return f"{result.quality - dense.quality:+.2f}"
    return f"{result.quality / dense.quality - 1:+.2%}"


def _accuracy_against_speed(results: Sequence[Result]) -> TextTable:
    dense = {r.setting.task: r for r in results if r.setting.conversion is None}
    header = ["row", "model", "setting", "accuracy or perplexity", "change", "KL divergence"]
    lines = []
    for number, result in enumerate(results, 1):
        setting = result.setting
        lines.append(
            [
                str(number),
                setting.task.title,
                ": ".join(dict.fromkeys([setting.family, setting.label])),
                _cell(result.quality, "{:.2f}"),
                _change(result, dense.get(setting.task)),
                _cell((result.scores or {}).get("divergence"), "{:.4f}"),
                _cell(result.speedup, "{:.2f}×"),
            ]
        )
    return TextTable("Accuracy against speed", [*header, "speed-up"], lines)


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

    points = [(n, r) for n, r in enumerate(results, 1) if r.quality and r.speedup]
    if not points:
        return
    tasks = list(dict.fromkeys(setting.task for setting in SETTINGS))
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), width_ratios=[5, 2]), strict=True))
    for task, panel in panels.items():
        panel.set(title=task.title, xlabel="speed against float16", ylabel=task.measure)
        panel.margins(0.12, 0.08)
        panel.grid(alpha=0.25)
        panel.locator_params(axis="x", nbins=5)
    legend = {}
    for number, result in points:
        panel, family = panels[result.setting.task], result.setting.family
        point = result.speedup, result.quality
        (legend[family],) = panel.plot(*point, _MARKERS[family], markersize=5)
        # Neighbouring rows often lie close together, so their numbers go on opposite sides.
        offset = (9 if number % 2 else -9, -3)
        panel.annotate(str(number), point, offset, textcoords="offset points", size=8, ha="center")
    panels[tasks[0]].legend(legend.values(), legend.keys())
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sievelet"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
