"""`sievelet`, `benchmark_spmm` and the demo."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import reference
import sievelet as sv
from support import crowded_boxes

BIN = Path(sv.__file__).parent / "bin"


def run(program, *arguments, status=0):
    result = subprocess.run([BIN / program, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def kept_in(path, *flags):
    return [int(line) for line in run("sievelet", "nms", path, *flags).stdout.split()]


def test_info():
    assert run("sievelet", "info").stdout.startswith(f"sievelet {sv.__version__}\ncpu: ")


def test_nms_on_npy_files(tmp_path, device, rng):
    boxes, scores = crowded_boxes(rng, 300)
    classes = rng.integers(3, size=300)
    for name, array in (("b", boxes), ("s", scores), ("c", classes)):
        np.save(tmp_path / name, array)
    flags = [
        "--classes",
        tmp_path / "c.npy",
        "--iou",
        0.3,
        "--device",
        device,
        "-o",
        tmp_path / "k.npy",
    ]
    kept_in(tmp_path / "b.npy", tmp_path / "s.npy", *flags)
    assert np.array_equal(np.load(tmp_path / "k.npy"), reference.nms(boxes, scores, 0.3, classes))


@pytest.mark.parametrize(
    "text",
    [
        "0,0,4,4,0.5\n0,0,4,5,0.9\n9,9,12,12,0.7\n",
        "\ufeffMy boxes\r\nX1;Y1;X2;Y2;Score\r\n0;0;4;4;0,5\r\n\r\n0;0;4;5;0,9\r\n9;9;12;12;0,7",
        "x1,y1,x2,y2,score,label\n0,0,4,4,0.5,R&amp;D\n0,0,4,5,0.9,R&amp;D\n0,0,4,5,0.7,c\n",
        "# boxes\n0\t0\t4\t4\t0.5 \n0\t0\t4\t5\t0.9\n9\t9\t12\t12\t0.7\n",
        'label,"conf",x,y,w,h\n"a, b",0.5,0,0,4,4\n"a, b",0.9,0,0,4,5\nc,0.7,0,0,4,5\n',
    ],
)
def test_nms_on_csv_files(tmp_path, text):
    (tmp_path / "boxes.csv").write_bytes(text.encode())
    assert kept_in(tmp_path / "boxes.csv") == [1, 2]


def test_nms_on_coco_results(tmp_path):
    rows = [(1, 1, 0.5), (1, 1, 0.9), (1, 2, 0.7), (2, 1, 0.1)]
    results = [
        {"image_id": i, "category_id": c, "bbox": [9, 9, 4, 4], "score": s} for i, c, s in rows
    ]
    (tmp_path / "r.json").write_text(json.dumps(results))
    assert kept_in(tmp_path / "r.json") == [1, 2, 3]
    assert kept_in(tmp_path / "r.json", "--agnostic") == [1, 3]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "0,0,1,1,0.5\n0,0,x,1,0.5\n", 'a.csv:2: cell 3 is "x"'),
        ("a.csv", ",a,b,c,d,e\n0,0,0,1,1,0.5\n", "may be a row number"),
        ("a.csv", "0,0,1,1\n", "has no scores"),
        ("a.json", '[{"bbox": [1]}]', "result 0 lacks"),
        ("a.json", "[" * 99, "nests deeper than 32"),
    ],
)
def test_a_bad_file_leaves_the_output_alone(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    (tmp_path / "out").write_text("before")
    assert (
        message in run("sievelet", "nms", tmp_path / name, "-o", tmp_path / "out", status=1).stderr
    )
    assert (tmp_path / "out").read_text() == "before"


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


def test_bench(device):
    results = json.loads(run("sievelet", "bench", "--json", "--device", device).stdout)["results"]
    assert {"int8", "spmm,", "nms,"} <= {result["work"].split()[0] for result in results}


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--sparsity-type cvs --spmm CLASP --precision half --block-size 16", "CLASP"),
        ("--sparsity-type csr --spmm sputnik --precision single --random", "Sputnik"),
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
