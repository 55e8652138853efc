"""`sievelet run`, `inspect`, `prune` and `pack`, and the example that runs a saved graph."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch

import sievelet as sv
from stored import FIXTURES
from support import crowded_boxes, host, on
from test_commands import run


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sievelet(line, status=0):
    return run("sievelet", *line.split(" "), status=status)


@pytest.fixture
def graph(rng, device):
    g = sv.Graph(device)
    w = sv.pack(sv.quantize(rng.standard_normal((5, 8), np.float32), axis=0), device=device)
    y = g.label(g.linear(g.input("x", ["rows", 8]), w), "fc") + g.input("skip", ["rows", 5])
    g.set_outputs({"y": y, "half": g.convert(g.relu(y), "bfloat16")})
    sv.save("graph.safetensors", g)
    np.save("x.npy", np.asfortranarray(rng.standard_normal((3, 8))))  # float64, as numpy makes it
    np.save("skip.npy", np.arange(15).reshape(3, 5))
    return g


def test_run(graph, device):
    feeds = {name: on(device, np.load(f"{name}.npy"), "float32") for name in graph.inputs}
    expected = graph.run(feeds)
    sievelet(f"run graph.safetensors -o y.npy -o h.npy x.npy skip.npy --device {device}")
    sievelet(
        f"run graph.safetensors skip=skip.npy x.npy -o y=named.npy --unfused --device {device}"
    )
    assert np.array_equal(np.load("y.npy"), host(expected["y"]))
    assert np.array_equal(np.load("h.npy"), host(expected["half"]))
    np.testing.assert_allclose(np.load("named.npy"), np.load("y.npy"), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("x.npy", '1 input files are given; expected one for each of "x", "skip"'),
        ("x=x.npy", 'the input "skip" is missing'),
        ("x=x.npy x=x.npy", 'the input "x" is given twice'),
        ("z=x.npy skip.npy", "z=x.npy names no input"),
        ("skip.npy x.npy -o y=y.npy", r"has shape \[3, 5\]; expected \[rows, 8\]"),
        ("x.npy huge.npy", r"huge.npy: holds 1e\+300; expected values that float32 can hold"),
        ("x.npy skip.npy -o y.npy", 'expected one for each of "y", "half"'),
        ("x.npy skip.npy -o y.npy -o y.npy", "is given for two outputs"),
        ("x.npy skip.npy -o y.npy -o absent/h.npy", "absent/h.npy: cannot be written"),
    ],
)
def test_run_refuses_and_writes_nothing(graph, tmp_path, arguments, reason):
    np.save("huge.npy", np.full((3, 5), 1e300))
    assert re.search(reason, sievelet(f"run graph.safetensors {arguments}", status=1).stderr)
    assert not (tmp_path / "y.npy").exists()


def test_run_cuts_a_selection_to_size(rng, device):
    g = sv.Graph()
    boxes, scores = g.input("boxes", [1, None, 4]), g.input("scores", [1, 1, None], "int8")
    g.set_outputs({"kept": g.onnx_nms(boxes, g.dequantize(g.quantized(scores)), 50, 0.3)[0]})
    sv.save("nms.safetensors", g)
    boxes, scores = crowded_boxes(rng, 60)[0][None], np.arange(60).reshape(1, 1, 60)
    for name, array in (("b", boxes), ("s", scores), ("large", scores * 3)):
        np.save(name, array)
    sievelet(f"run nms.safetensors b.npy s.npy -o k.npy --device {device}")
    assert np.array_equal(np.load("k.npy"), sv.onnx_nms(boxes, scores.astype("f"), 50, 0.3))
    assert "holds 129" in sievelet("run nms.safetensors b.npy large.npy", status=1).stderr


def test_inspect(graph, tmp_path):
    text = sievelet(f"inspect graph.safetensors --device {graph.device}").stdout
    assert text.startswith("graph.safetensors: a graph, format 1\n")
    assert re.search(r"\nfc +\[5, 8\] +105  weight: int8, dense\n", text)
    assert "input skip: float32 [rows, 5]\noutput y: float32 [rows, 5]\n" in text
    assert text.endswith(graph.explain())

    text = run("sievelet", "inspect", FIXTURES / "checkpoint-1.safetensors").stdout
    assert re.search(r"\ntied +0  the same as int8\nbias +\[2\] +8  float32\n", text)

    safetensors.torch.save_file({"a\x1b[2J\n": torch.ones(2)}, "plain.safetensors", {"b": "\x9b"})
    text = sievelet("inspect plain.safetensors").stdout
    assert "1 tensors, not packed" in text
    assert text.replace("\n", "").isprintable()

    (tmp_path / "cut").write_bytes((tmp_path / "graph.safetensors").read_bytes()[:-1])
    for command in ("inspect cut", "run cut x.npy skip.npy"):
        assert "cut: is truncated" in sievelet(command, status=1).stderr


def test_the_example_runs_a_saved_graph(graph, device):
    feeds = {"x": on(device, np.ones((2, 8), "f")), "skip": on(device, np.ones((2, 5), "f"))}
    text = run("run_graph", "graph.safetensors", 2).stdout
    first = float(re.search(r"\ny: float32 \[2, 5\], starting with (.*)", text)[1])
    assert first == pytest.approx(graph.run(feeds)["y"][0, 0].item(), rel=1e-4)


def test_the_example_takes_integer_inputs():
    assert ": int64 [4]\n" in run("run_graph", FIXTURES / "boxes-1.safetensors").stdout


@pytest.fixture
def checkpoint():
    torch.manual_seed(0)
    tensors = {
        "embeddings.weight": torch.randn(64, 128),
        "fc1.weight": torch.randn(64, 256).bfloat16(),
        "fc1.bias": torch.randn(64),
        "fc2.weight": torch.randn(256, 64).half(),
        "head.weight": torch.randn(3, 128),
        "positions": torch.arange(6, dtype=torch.int16).reshape(2, 3),
    }
    safetensors.torch.save_file(tensors, "model.safetensors", {"format": "pt"})
    return tensors


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def test_prune_then_pack(checkpoint):
    flags = "--skip head.* --transposed fc2.*"
    progress = sievelet(
        f"prune {flags} model.safetensors -o model.safetensors --sparsity 0.75"
    ).stderr
    assert "[2/2] fc2.weight [64, 256] 75.0% removed in vectors of 32" in progress
    assert "leaving embeddings.weight" in progress
    fc1, fc2 = checkpoint["fc1.weight"], checkpoint["fc2.weight"].T
    fc1, fc2 = fc1 * sv.prune(fc1, 0.75), fc2 * sv.prune(fc2, 0.75)
    pruned = safetensors.torch.load_file("model.safetensors")
    torch.testing.assert_close(
        pruned, {**checkpoint, "fc1.weight": fc1, "fc2.weight": fc2.T}, rtol=0, atol=0
    )
    assert metadata_of("model.safetensors") == {"format": "pt"}

    sievelet("pack model.safetensors -o packed.safetensors --only fc1.* --dtype int8")
    sievelet(f"pack packed.safetensors -o packed.safetensors {flags}")
    packed = sv.load("packed.safetensors", torch.device("cpu"))
    first, second = packed.pop("fc1.weight"), packed.pop("fc2.weight")
    assert (first.dtype, first.vector, second.dtype, second.vector) == ("int8", 32, "float16", 32)
    assert torch.equal(sv.dequantize(first.to_dense()), sv.dequantize(sv.quantize(fc1, axis=0)))
    assert torch.equal(second.to_dense(), fc2)
    assert packed.keys() == checkpoint.keys() - {"fc1.weight", "fc2.weight"}
    assert all(tensor.tolist() == checkpoint[name].tolist() for name, tensor in packed.items())
    assert metadata_of("packed.safetensors")["format"] == "pt"


def test_pack_keeps_tied_arrays_tied(rng):
    matrix, bias = rng.normal(size=(8, 8)).astype(np.float32), np.arange(8.0)
    sv.save("tied.safetensors", dict.fromkeys("abcd", matrix) | dict.fromkeys("ef", bias))
    sievelet("pack tied.safetensors -o packed.safetensors --transposed c --skip d")
    packed = sv.load("packed.safetensors")
    assert packed["a"] is packed["b"]
    assert packed["e"] is packed["f"]
    assert np.array_equal(packed["b"].to_dense(), matrix)
    assert np.array_equal(packed["c"].to_dense(), matrix.T)
    assert np.array_equal(packed["d"], matrix)
    assert np.array_equal(packed["f"], bias)


def test_tensors_of_any_type_are_kept(checkpoint):
    odd = {"fp8": torch.randn(4, 4).to(torch.float8_e4m3fn), "deep": torch.ones([1] * 9)}
    odd["empty"] = torch.ones(2**40, 0)
    safetensors.torch.save_file({**checkpoint, **odd}, "model.safetensors")
    for command in ("prune --sparsity 0.5", "pack"):
        sievelet(f"{command} model.safetensors -o out.safetensors")
        kept = safetensors.torch.load_file("out.safetensors")
        torch.testing.assert_close({name: kept[name] for name in odd}, odd, rtol=0, atol=0)


def test_from_a_npy_file_to_a_product(rng, device):
    weight, x = rng.standard_normal((48, 64)), rng.standard_normal((2, 3, 64))
    np.save("w.npy", weight)
    np.save("x.npy", x)
    sievelet("prune w.npy -o p.npy --sparsity 0.5 --vector 8 --unaligned")
    pruned = weight * sv.prune(weight, 0.5, vector=8, aligned=False)
    assert np.array_equal(np.load("p.npy"), pruned)
    assert "expected --dtype" in sievelet("pack p.npy -o w.safetensors", status=1).stderr
    sievelet("pack p.npy -o w.safetensors --dtype float32")
    assert sv.load("w.safetensors").vector == 8
    sievelet(f"run w.safetensors x.npy -o y.npy --device {device}")
    np.testing.assert_allclose(np.load("y.npy"), x @ pruned.T, atol=1e-4)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_pruning_and_packing_as_2_4(rng, dtype):
    weight = rng.standard_normal((48, 64), np.float32)
    np.save("w.npy", weight)
    assert "50.0% removed as 2:4" in sievelet("prune w.npy -o p.npy --pattern 2:4").stderr
    assert np.array_equal(np.load("p.npy"), weight * sv.prune(weight, pattern="2:4"))
    sievelet(f"pack p.npy -o w.safetensors --pattern 2:4 --dtype {dtype}")
    w = sv.load("w.safetensors")
    assert (w.pattern, w.dtype) == ("2:4", dtype)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("prune", "--sparsity is required"),
        ("prune --sparsity 0.75 --pattern 2:4", "expected 0.5 with --pattern 2:4"),
        ("pack --pattern 2:4", "row 0 of weight has 4 nonzeros"),
        ("prune --sparsity 75", "--sparsity is 75; expected a share from 0 to 1"),
        ("prune --sparsity 0.5 --only fc1", '--only "fc1" matches no tensor'),
        ("pack --only *.bias", "none of its 6 tensors is chosen"),
        ("prune --sparsity 0.5", '"head.weight": weight has a NaN'),
        ("pack --dtype int8", '"head.weight": .*(nan|NaN)'),
    ],
)
def test_prune_and_pack_refuse_and_keep_the_old_file(checkpoint, tmp_path, arguments, reason):
    checkpoint["head.weight"][1, 1] = np.nan
    safetensors.torch.save_file(checkpoint, "model.safetensors")
    (tmp_path / "out").write_text("old")
    assert re.search(reason, sievelet(f"{arguments} model.safetensors -o out", status=1).stderr)
    assert (tmp_path / "out").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
