"""The manual's tables are those of the stored benchmark results, which say where they came from."""

import datetime
import re
from dataclasses import replace

import pytest
from bench import provenance, publish, refresh, results
from bench.report import Scores, Table, least_times, means

import sievelet as sv

FILES = sorted(path.stem for path in results.FIGURES.glob("*.json"))


def test_the_published_figures_are_current():
    assert list(publish.stale_pages()) == [], "run python -m bench.publish"


def test_every_file_is_published_and_can_be_measured_again():
    requests = [m[2] for text in publish.pages().values() for m in publish.REQUEST.finditer(text)]
    assert {request.split(" | ")[0] for request in requests} == {*FILES, "headlines"}
    assert sorted(refresh.RUNS) == FILES


@pytest.mark.parametrize("name", FILES)
def test_every_file_names_its_commit_and_hardware(name):
    runs = results.stored(name).provenance
    assert runs
    for run in runs:
        assert re.fullmatch("[0-9a-f]{7,}", run.commit)
        assert datetime.date.fromisoformat(run.date).year >= 2026
        assert run.hardware


def test_a_new_run_records_where_it_came_from(tmp_path):
    times, scores = Table("times", has_mean=True), Scores("scores")
    times.add("small", 1500, {"peer": 3000}, {"layers": "2 of 3"})
    scores.add("model", "default", {"cosine": "0.990"})
    written = results.Results([provenance.current(uses_gpu=False)], [times, scores.as_text()])
    written.write(tmp_path / "run.json")
    assert results.read(tmp_path / "run.json") == written
    (run,) = written.provenance
    assert run.libraries["sievelet"] == sv.__version__
    assert run.hardware.split(",")[0] == sv.devices()["cpu"].split(",")[0]
    assert run.caption().startswith("Measured at commit")
    assert "with local changes" in replace(run, has_local_changes=True).caption()


def test_tables_give_units_and_speedups():
    table = Table("times")
    table.add("small", 1500, {"peer": 3000}, {"layers": "2 of 3"})
    table.add("large", 4000, {"peer": 32000})
    text = table.as_text("model", "ms")
    assert text.header == ["model", "sievelet, ms", "peer, ms", "layers"]
    assert text.rows == [
        ["small", "1.50", "3.00 (2.00×)", "2 of 3"],
        ["large", "4.00", "32.00 (8.00×)", ""],
    ]
    assert means([table]).rows == [["times", "peer", "2", "4.00×", "2.00×"]]


def test_each_library_keeps_its_least_time_of_several_runs():
    first, second = Table("times"), Table("times")
    first.add("work", 1, {"peer": 8})
    second.add("work", 3, {"peer": 2})
    (least,) = least_times([[first], [second]])
    assert [(row.ours, row.peers) for row in least.rows] == [(1, {"peer": 2})]


@pytest.mark.parametrize(("status", "expected"), [(0, "new"), (1, "old")])
def test_only_a_run_that_passes_replaces_its_file(tmp_path, status, expected):
    (tmp_path / "suite.py").write_text(
        "import pathlib, sys\n"
        "pathlib.Path(sys.argv[-1]).write_text('new')\n"
        "sys.exit(int(sys.argv[1]))\n"
    )
    (stored := tmp_path / "stored.json").write_text("old")
    run = refresh.Run("suite {status}", {"PYTHONPATH": str(tmp_path)})
    assert refresh.measure(run, {"status": status}, stored) == (status == 0)
    assert stored.read_text() == expected


def test_a_setting_is_beaten_only_on_both_axes_and_within_its_model():
    pytest.importorskip("transformers")
    from bench.accuracy_report import Result, beaten_by
    from bench.accuracy_settings import Setting
    from bench.accuracy_tasks import Language, Sst2

    rows = [
        Result(Setting("", task, "", ""), {task.measure: score}, {"peer": speedup, "ours": 1})
        for task, score, speedup in [
            *[(Sst2, 91, 1.3), (Sst2, 88, 1.1), (Sst2, 89, 1.5)],
            *[(Language, 19, 1.2), (Language, 40, 1.1), (Language, 130, 1.6)],
        ]
    ]
    assert [beaten_by(row, rows) for row in rows] == [None, 3, None, None, 4, None]
