"""`sievelet`, `benchmark_spmm` and the demo."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import reference
import sievelet as sv
from support import crowded_boxes

# scripts/sanitize points this at another build.
BIN = Path(os.environ.get("SIEVELET_TEST_BIN", Path(sv.__file__).parent / "bin"))


def run(program, *arguments, status=0):
    result = subprocess.run([BIN / program, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def kept_in(path, *flags):
    return [int(line) for line in run("sievelet", "nms", path, *flags).stdout.split()]


def test_info():
    assert run("sievelet", "info").stdout.startswith(f"sievelet {sv.__version__}\ncpu: ")


def test_a_missing_or_unknown_command():
    assert "Subcommands:" in run("sievelet", status=1).stderr.title()
    assert "expected: mns" in run("sievelet", "mns", status=109).stderr


def test_an_iou_in_per_cent_is_refused():
    assert "--iou is 50; expected" in run("sievelet", "nms", "a.csv", "--iou", 50, status=1).stderr


def test_nms_on_npy_files(tmp_path, device, rng):
    boxes, scores = crowded_boxes(rng, 300)
    classes = rng.integers(3, size=300)
    for name, array in (("b", boxes), ("s", scores), ("c", classes)):
        np.save(tmp_path / name, array)
    flags = ["--classes", tmp_path / "c.npy", "--iou", 0.3, "--device", device]
    kept_in(tmp_path / "b.npy", tmp_path / "s.npy", *flags, "-o", tmp_path / "k.npy")
    assert np.array_equal(np.load(tmp_path / "k.npy"), reference.nms(boxes, scores, 0.3, classes))


def test_spmm(tmp_path, device, rng):
    (tmp_path / "w.smtx").write_text("2, 3, 3\n0 2 3\n0 2 1\n")
    x = rng.integers(9, size=(3, 5)).astype(np.float16)
    np.save(tmp_path / "x.npy", x)
    flags = ["--vector", 8, "--device", device, "-o", tmp_path / "y.npy"]
    assert (
        "time: " in run("sievelet", "spmm", tmp_path / "w.smtx", tmp_path / "x.npy", *flags).stdout
    )
    assert np.array_equal(np.load(tmp_path / "y.npy"), np.repeat([x[0] + x[2], x[1]], 8, axis=0))


def test_explain(device):
    text = run(
        "sievelet", "explain", "spmm", 64, 256, 512, "--sparsity", 0.75, "--device", device
    ).stdout
    assert "in strips of 32 keeping 25.0%" in text
    assert "dense would be" in text


def test_explain_2_4(device):
    line = f"explain linear 64 256 512 --pattern 2:4 --device {device}"
    assert " 2:4" in run("sievelet", *line.split()).stdout


def test_bench(device):
    results = json.loads(run("sievelet", "bench", "--json", "--device", device).stdout)["results"]
    assert {"int8", "spmm,", "nms,"} <= {result["work"].split()[0] for result in results}


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--sparsity-type cvs --spmm CLASP --precision half --block-size 16", "CLASP"),
        ("--sparsity-type csr --spmm sputnik --precision single --random", "Sputnik"),
        ("--sparsity-type 2:4 --precision half", "CLASP"),
    ],
)
def test_benchmark_spmm_speaks_as_clasp_does(device, flags, name):
    flags += f" --gemm cuBlas --m 1024 --k 256 --n 256 --d 0.2 --check --device {device}"
    result = run("benchmark_spmm", *flags.split())
    cublas = r"cuBlas time: [\d.]+\n" if device == "cuda" else ""
    assert re.fullmatch(
        rf"1024 256 256\n{name} time: [\d.]+\n{cublas}spmm_example test PASSED\n", result.stdout
    )
    assert "the kernels are sievelet's" in result.stderr
    assert ("cuBLAS is left out" in result.stderr) == (device == "cpu")


def test_the_demo(device):
    if device == "cpu" and len(sv.devices()) > 1:
        pytest.skip("the demo takes the GPU")
    assert "Every result agrees" in run("box_head").stdout
