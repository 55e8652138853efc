"""What compressing trained models costs in accuracy, and gains in speed: tables and a plot.

Accuracy is measured on the CPU back end. Speed and fine-tuning need a GPU, and are left out
without one. Every result is kept in `--cache`, so a run can be resumed, or shared among machines.
"""

import argparse
import functools
import json
import re
import runpy
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import sievelet as sv

from .accuracy_report import Result, plot, tables
from .accuracy_settings import SETTINGS, Setting
from .accuracy_tasks import Scores, Sst2
from .model_cases import Case
from .provenance import Provenance, current
from .results import Results
from .transformers import measure

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "distil.py"
DISTILLING_STEPS, DISTILLING_TOKENS = 3000, 8192


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def read(self, setting: Setting, kind: str) -> Any:
        path = self.folder / f"{setting.key}.{kind}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def write(self, setting: Setting, kind: str, value: Any) -> None:
        (self.folder / f"{setting.key}.{kind}.json").write_text(json.dumps(value))
        run = asdict(current(uses_gpu=torch.cuda.is_available()))
        (self.folder / f"{setting.key}.{kind}.provenance").write_text(json.dumps(run))

    def provenance(self) -> list[Provenance]:
        """The distinct runs that the results came from."""
        texts = {path.read_text() for path in self.folder.glob("*.provenance")}
        runs = [Provenance(**json.loads(text)) for text in sorted(texts)]
        return list({run.caption(): run for run in runs}.values())


def student_of(task: Sst2, pruning: dict[str, Any], cache: Cache) -> Any:
    """The model that the example distils, or None if that would take hours for want of a GPU."""
    path = cache.folder / "student-{sparsity}-{vector}.pt".format(**pruning)
    if not path.exists():
        if not torch.cuda.is_available():
            return None
        example = runpy.run_path(str(EXAMPLE))
        pruning = pruning | {"sparsity": {example["ENCODER"]: pruning["sparsity"]}}
        student = example["distil"](
            task.load().cuda(), task.training, DISTILLING_STEPS, DISTILLING_TOKENS, **pruning
        )
        torch.save(student.cpu().state_dict(), path)
    model = task.load()
    model.load_state_dict(torch.load(path))
    return model


def score(setting: Setting, task: Any, cache: Cache) -> Scores | None:
    model = student_of(task, setting.distilled, cache) if setting.distilled else task.load()
    if model is None:
        return None
    found: Scores = {}
    if setting.conversion is not None:
        calibration = task.calibration() if setting.calibrated else None
        common: dict[str, Any] = {"skip": task.skip, "min_speedup": 0}
        model, report = sv.torch.convert(
            model, calibration=calibration, **common, **setting.conversion
        )
        found["sparsities"] = {
            row.name: 1 - model.get_submodule(row.name).stored.packed.density
            for row in report
            if row.converted
        }
    with torch.no_grad():
        if setting.conversion and not setting.conversion.get("permute", True):
            found["errors"] = task.layer_errors(model)
        found |= task.score(model)
    return found


def timed_case(setting: Setting, cache: Cache) -> Case | None:
    """The setting's formats on random weights. How their values were found changes no time."""
    case: Case = setting.task.timed
    if setting.conversion is None:
        return case.peer
    names = ("weights", "activations", "sparsity", "vector", "pattern")
    formats = {name: setting.conversion[name] for name in names if name in setting.conversion}
    if setting.distilled:
        formats["sparsity"] = setting.distilled["sparsity"]
    if "allocation" in setting.conversion:
        if (scores := cache.read(setting, "scores")) is None:
            return None
        found = scores["sparsities"]
        formats["sparsity"] = {f"model.{name.partition('.')[2]}": found[name] for name in found}
    if "pattern" in formats:
        formats["sparsity"] = 0.5
    if "sparsity" in formats:
        formats |= {"method": "magnitude", "permute": False}
    return replace(case, conversion=(*formats.items(), ("min_speedup", 0)))


def measure_speeds(settings: Sequence[Setting], cache: Cache) -> None:
    """Keeps each setting's time with that of its peer in the same run."""
    wanted = [(setting, case) for setting in settings if (case := timed_case(setting, cache))]
    cases: list[Case] = []
    for _, case in wanted:
        for each in (case.peer, case):
            if each not in cases:
                cases.append(each)
    times = [facts["graph_us"] for facts in measure(cases, ["graph_us"])]
    for setting, case in wanted:
        speed = {"ours": times[cases.index(case)], "peer": times[cases.index(case.peer)]}
        cache.write(setting, "speed", speed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("keys", nargs="*", help="regular expressions for the settings to measure")
    parser.add_argument("--only", choices=["scores", "speed", "report"], help="do no more")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="holds text/")
    parser.add_argument("--cache", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--plot", type=Path, default=Path("docs/accuracy.svg"))
    parser.add_argument("--json", type=Path, help="where to write the tables")
    options = parser.parse_args()
    chosen = [s for key in options.keys or [".*"] for s in SETTINGS if re.fullmatch(key, s.key)]
    if not chosen:
        parser.error(f"no setting matches; there are {' '.join(s.key for s in SETTINGS)}")
    if options.only in (None, "scores") and not (options.shared / "text").is_dir():
        parser.error(f"there is no folder {options.shared / 'text'}; see docs/accuracy.md")
    cache = Cache(options.cache)

    @functools.cache
    def task_of(kind: Any) -> Any:
        return kind(options.shared / "text")

    for setting in chosen if options.only in (None, "scores") else ():
        if cache.read(setting, "scores") is None:
            print(setting.key, flush=True)
            if scores := score(setting, task_of(setting.task), cache):
                cache.write(setting, "scores", scores)
    if options.only in (None, "speed") and torch.cuda.is_available():
        measure_speeds([s for s in chosen if cache.read(s, "speed") is None], cache)
    if options.only in (None, "report"):
        results = [Result(s, cache.read(s, "scores"), cache.read(s, "speed")) for s in SETTINGS]
        results = [result for result in results if result.scores]
        print(*(table.markdown() for table in tables(results)), sep="\n\n")
        if options.json:
            Results(cache.provenance(), tables(results)).write(options.json)
        plot(results, options.plot)


if __name__ == "__main__":
    main()
