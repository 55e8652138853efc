"""What PyTorch expects of an operator, and how the core reaches the plug-in."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import sievelet as sv


def dense(rows, depth):
    return sv.pack(sv.quantize(torch.randn(rows, depth), axis=0))


def run_graph(**options):
    graph = sv.Graph()
    graph.set_outputs({"y": graph.linear(graph.input("x", (8, 8), "float32"), dense(8, 8))})
    return graph.run({"x": torch.randn(8, 8)}, **options)


WRITERS = {
    "linear": lambda out: sv.linear(torch.randn(8, 8), dense(8, 8), out=out),
    "spmm": lambda out: sv.spmm(dense(8, 8), torch.randn(8, 8), out=out),
    "a view": lambda out: sv.linear(torch.randn(8), dense(8, 8), out=out[2]),
    "a numpy x": lambda out: sv.linear(np.ones((8, 8), np.float32), dense(8, 8), out=out),
    "a graph": lambda out: run_graph(out={"y": out}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_autograd_notices_a_write_to_out(name):
    out = torch.ones(8, 8)
    loss = (torch.randn(8, 8, requires_grad=True) * out).sum()
    WRITERS[name](out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_given_workspace_counts_as_written():
    workspace = torch.empty(1 << 16, dtype=torch.uint8)
    run_graph(workspace=workspace)
    assert workspace._version > 0


@torch.inference_mode()
def test_out_may_be_an_inference_tensor():
    x, w = torch.randn(4, 8), dense(8, 8)
    assert torch.equal(sv.linear(x, w, out=torch.empty(4, 8)), sv.linear(x, w))


def test_out_may_not_overlap_a_gates_bias():
    q = sv.quantize(torch.randn(16, 8), axis=0)
    out = torch.zeros(3, 16)
    with pytest.raises(ValueError, match="out overlaps the gate's bias"):
        sv.linear(
            torch.ones(3, 8), sv.pack(q, gate=q), None, sv.Epilogue().gate("silu", out[1]), out=out
        )


def test_fake_tensors_give_fake_results():
    w = dense(24, 8)
    with FakeTensorMode(allow_non_fake_inputs=True):
        y = sv.linear(sv.quantize(torch.empty(5, 8)), w, out_dtype="float16")
        keep, _ = sv.nms_padded(torch.empty(9, 4), torch.empty(9), 0.5, max_out=3)
    assert (y.shape, y.dtype, keep.shape) == ((5, 24), torch.float16, (3,))


def run_anew(script):
    start = "import contextlib, sys, torch, sievelet as sv\n"
    start += "x, w = torch.randn(4, 64), sv.pack(sv.quantize(torch.randn(32, 64), axis=0))\n"
    subprocess.run([sys.executable, "-c", start + script], check=True)


def test_a_first_call_under_a_mode_does_not_spoil_later_ones():
    run_anew("""
with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
    with contextlib.suppress(TypeError):
        sv.linear(x, w, out_dtype="float16")
    sv.linear(torch.empty(4, 64), w)  # which imports the plug-in
with contextlib.suppress(TypeError):
    torch.func.functionalize(lambda: sv.linear(x, w, out_dtype="bfloat16"))()
for dtype in ("float16", "bfloat16"):
    assert torch.equal(sv.linear(x, w, out_dtype=dtype), sv.linear(x, w).to(getattr(torch, dtype)))
model = torch.nn.Sequential(torch.nn.Linear(64, 64))
sv.torch.convert(model, min_speedup=0)
assert all(type(tensor) is torch.Tensor for tensor in model.state_dict().values())
""")


def test_the_plug_in_is_loaded_when_the_tracer_first_needs_it():
    run_anew("""
expected = sv.linear(x, w)
assert "sievelet.torch" not in sys.modules
traced = torch.compile(lambda x: sv.linear(x, w), backend="eager", fullgraph=True)
assert torch.equal(traced(x), expected)
""")


def test_no_module_of_the_core_imports_the_plug_in():
    for path in Path(sv.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > 0:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                assert "torch" not in [name.split(".")[0] for name in names], path.name
