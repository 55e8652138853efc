"""`torch.export`, AOTInductor packages, and the operators that C++ registers for those."""

import json
import logging
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import sievelet as sv
import tiny_networks
from sievelet.torch._direct_calls import constants_of
from sievelet.torch._explain import interpreter
from sievelet.torch._fusion import fuse
from sievelet.torch._packages import prepare_calls
from tiny_models import convert, error, language_model, mlp

BUILT = (Path(sv.__file__).parent / "bin").resolve().parent
LIBRARY, PROGRAM = BUILT / "lib" / "libsievelet_torch.so", BUILT / "bin" / "run_package"
needs_libtorch = pytest.mark.skipif(not PROGRAM.exists(), reason="built without SIEVELET_TORCH")


@pytest.fixture(autouse=True)
def _without_gradients(fresh_compiler):
    with torch.no_grad():
        yield


def reloaded(program, folder):
    torch.export.save(program, folder / "program.pt2")
    return torch.export.load(folder / "program.pt2").module()


@pytest.mark.parametrize("options", [{}, {"sparsity": 0.5}])
def test_a_program_with_dynamic_shapes_survives_saving(device, tmp_path, options):
    model, _ = convert(language_model("llama").to(device), **options)
    model.config.use_cache = False
    model.set_attn_implementation("eager")  # transformers exports another fused kernel than it runs
    tokens = torch.arange(90, device=device).view(5, 18)
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    program = torch.export.export(model, (tokens[:2, :8].clone(),), dynamic_shapes=shapes)
    assert torch.equal(reloaded(program, tmp_path)(tokens).logits, model(tokens).logits)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)
        self.gate, self.up, self.down = (nn.Linear(256, 256) for _ in range(3))

    def forward(self, x):
        h = self.norm(x)
        return (x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))).clamp(min=-1)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_holds_each_weight_once(tmp_path, strict):
    model, report = convert(Block().eval())
    x = torch.randn(4, 256)
    assert torch.equal(
        reloaded(torch.export.export(model, (x,), strict=strict), tmp_path)(x), model(x)
    )
    assert (tmp_path / "program.pt2").stat().st_size < 1.25 * report.bytes


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_is_refused(tmp_path, dynamo):
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    with pytest.raises(Exception, match="ONNX has no operators for sievelet"):
        torch.onnx.export(convert(mlp())[0], (torch.ones(2, 128),), tmp_path / "m", dynamo=dynamo)
    assert not any(tmp_path.iterdir())


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return self.q(x).sin() + self.k(x).cos()


@needs_libtorch
def test_a_package_runs_without_python(device, tmp_path, monkeypatch):
    model, _ = convert(nn.Sequential(Block(), Projections()).eval().to(device))
    x, messages = torch.randn(3, 7, 256, device=device), []
    monkeypatch.setattr(
        logging.getLogger("sievelet"), "info", lambda _, text: messages.append(text)
    )
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    program = torch.export.export(model, (x[:2, :4].clone(),), dynamic_shapes=shapes)
    package = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "m.pt2")
    )
    tail = "is quicker in a pass" if device == "cuda" else "clamp"
    for note in ("one gated product", tail, "one product for 2 layers"):
        assert note in messages[0]
    with zipfile.ZipFile(package) as files:
        (code,) = (files.read(name) for name in files.namelist() if name.endswith("wrapper.cpp"))
    assert code.count(b'call_sievelet("product"') == 3

    torch.save((x.cpu(),), tmp_path / "x.pt")
    subprocess.run([PROGRAM, package, tmp_path / "x.pt", tmp_path / "y.pt"], check=True)
    (y,) = torch.load(tmp_path / "y.pt")
    assert error(y, model(x)) < 2e-3
    assert torch.equal(torch._inductor.aoti_load_package(package)(x).cpu(), y)


def recorded(function, *inputs):
    """Each call of our operators once `function` is fused: its name, arguments and results, and
    what a package would pass to a direct call."""
    calls = []

    def recording(operator):
        def call(*args, **keywords):
            before = tree_map_only(torch.Tensor, torch.clone, args)
            results = operator(*args, **keywords)
            kept = [one.clone() for one in tree_leaves(args[0] if results is None else results)]
            rest = operator._schema.arguments[len(args) :]
            every = [*args, *(keywords.get(entry.name, entry.default_value) for entry in rest)]
            calls.append((operator.__name__, before, keywords, kept, constants_of(operator, every)))
            return results

        return call

    def rewrite(graph):
        fuse(graph, as_on_gpu=True, needs_no_python=True)
        prepare_calls(graph)
        for node in graph.nodes:
            if getattr(node.target, "namespace", None) == "sievelet":
                node.target = recording(node.target)

    torch.compile(function, backend=interpreter(rewrite), fullgraph=True, dynamic=False)(*inputs)
    return calls


REPLAY = """
import ctypes as c, json, sys, torch
from operator import attrgetter
from torch.utils._pytree import tree_leaves, tree_map_only
torch.ops.load_library(sys.argv[1])

def call_directly(name, args, count, numbers, texts):
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors + [torch.ones(())] * count)
    kind = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)
    unwrap = kind(("PyCapsule_GetPointer", c.pythonapi))
    arrays = {
        c.c_double: numbers,
        c.c_char_p: [text.encode() for text in texts],
        c.c_void_p: [unwrap(handle, None) for handle in handles],
    }
    spans = [((kind * len(each))(*each), c.c_size_t(len(each))) for kind, each in arrays.items()]
    c.CDLL(sys.argv[1]).sievelet_torch_call(name.split(".")[0].encode(), *sum(spans, ()))
    return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(handles)[len(tensors) :]

wrong = []
for name, args, keywords, expected, constants in torch.load(sys.argv[2], weights_only=False):
    own = tree_map_only(torch.Tensor, torch.clone, args)
    found = attrgetter(name)(torch.ops.sievelet)(*args, **keywords)
    direct = call_directly(name, own, 0 if found is None else len(expected), *constants)
    found = [args[0], own[0]] if found is None else tree_leaves(found) + direct
    for one, other in zip(found, 2 * expected, strict=True):
        if one.dtype != other.dtype or not torch.equal(one, other):
            wrong.append(name)
schemas = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("sievelet::")]
print(json.dumps([wrong, schemas]))
"""
#: Its kernel is Triton's, so the passes leave it out of a package.
PYTHON_ONLY = {"sievelet::attention"}


def schemas():
    ours = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("sievelet::"))
    return [schema for schema in ours if schema.name not in PYTHON_ONLY]


def products(device):
    weight = torch.randn(128, 256, device=device)
    w = sv.pack(sv.quantize(weight, axis=0, rotation=64))
    sparse = sv.pack((weight * sv.prune(weight, 0.75)).half())
    sparse_int8 = sv.pack(sv.quantize(sparse.to_dense(), axis=0))
    bias, norm = weight[:, 0].clone(), nn.LayerNorm(256, device=device)

    def run(x):
        skip = sv.quantize(x[:, :128], axis=0, symmetric=False)
        ops = sv.Epilogue().add(skip).mul(bias).sub(1).leaky_relu(0.1).clamp(-2, 9).gelu()
        static = sv.quantize(x, 0.03, 130, dtype="uint8", rotation=64)
        return (
            sv.linear(norm(x + x.flip(0)), w, bias, ops.quantize(0.05, 3)).values,
            sv.linear(static, w, epilogue=sv.Epilogue().div(3).maximum(bias).minimum(2).tanh()),
            sv.linear(x * nn.functional.silu(x.flip(1).contiguous()), w),
            sv.linear(nn.functional.gelu(x), w),
            sv.linear(norm(2 * x).half(), sparse),
            sv.linear(norm(3 * x), sparse_int8),
            sv.spmm(sparse, x.half().T, bias),
            sv.dequantize(skip, "float16"),
            sv.quantize(x, 0.02, -5).values,
        )

    return run, torch.randn(40, 256, device=device)


def boxes(device):
    features = [torch.randn(2, 16, side, side, device=device) for side in (16, 8)]
    head = torch.rand(2, 4 + 5, 60, device=device) * 20

    def run(corners, scores):
        sizes = {"image_sizes": [(30, 40), (40, 30)], "classes": [0, 2], "max_out": 9}
        by_class = torch.stack([scores, 1 - scores, scores / 2], -1)
        return (
            sv.nms_padded(corners, scores, 0.5, top_k=40, max_out=20, score_threshold=0.1),
            sv.soft_nms(corners, scores, max_out=20),
            sv.nms(corners[0], scores[0], 0.3),
            sv.detect(corners, by_class, activation="sigmoid", multi_label=True, **sizes),
            sv.detect(head, num_classes=3, score_threshold=0.2, max_out=7),
            sv.roi_align(features, corners, 3, [1 / 4, 1 / 8], aligned=True),
            sv.roi_align(sv.quantize(features[0], axis=1), corners, (2, 3), 1 / 4),
        )

    corners = (torch.rand(2, 50, 2, 2, device=device) * 25).cumsum(2).flatten(2)
    return run, corners, torch.rand(2, 50, device=device)


def network(make, device, **options):
    x = tiny_networks.images(device)
    return convert(make().to(device), calibration=[x], **options)[0], x


CASES = [
    products,
    boxes,
    partial(network, tiny_networks.resnet),
    partial(network, tiny_networks.resnet, activations="static", smoothing=0.5),
    partial(network, tiny_networks.detector, activations="static", smoothing=None),
]


@needs_libtorch
def test_cpp_operators_are_the_python_ones(device, tmp_path):
    calls = [call for case in CASES for call in recorded(*case(device))]
    torch.save(calls, tmp_path / "calls.pt")
    command = [sys.executable, "-c", REPLAY, LIBRARY, tmp_path / "calls.pt"]
    wrong, theirs = json.loads(subprocess.check_output(command))
    assert not wrong
    assert sorted(theirs) == sorted(map(str, schemas()))
    assert {f"sievelet::{name.split('.')[0]}" for name, *_ in calls} == {s.name for s in schemas()}
