"""The CPU back end against torch, ONNX Runtime, scipy and torchvision, with equal threads."""

import argparse
import contextlib
import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import scipy.sparse
import torch
from torch import Tensor
from torchvision import ops

import sievelet as sv
from sievelet import _native

from .nms import real_sets
from .report import Table, least_times
from .timing import check

#: An ONNX operator, its inputs, its outputs and its attributes.
Node = tuple[str, str, str, dict[str, Any]]

THREADS = 2
RUNS = 5
#: N and K of BERT-base's three layers and of the box head's first.
LAYERS = [(768, 768), (3072, 768), (768, 3072), (1024, 12544)]
ROWS = [1, 16, 128, 1024]


def seconds_queued() -> float:
    """How long this process's threads have waited for a core, where Linux says."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            total += int(path.read_text().split()[1])
    return total / 1e9


def cpu_us(call: Callable[[], object]) -> float:
    """The median of as many calls as fit in a moment, once other libraries' threads are idle.

    A moment in which threads had to wait for a core is tried again, and the best one counts.
    """
    medians = []
    for _ in range(8):
        time.sleep(0.02)
        queued = seconds_queued()
        times: list[float] = []
        while len(times) < 4 or (sum(times) < 0.06 and len(times) < 200):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times[1:]))
        if seconds_queued() - queued < sum(times) / 10:
            break
    return min(medians) * 1e6


def held_to_avx2(call: Callable[[], object]) -> dict[str, float]:
    """A column for our own time with AVX2 alone, if the processor has more."""
    usual = sv.devices()
    _native.limit_to_avx2(True)
    try:
        return {} if sv.devices() == usual else {"sievelet, AVX2": cpu_us(call)}
    finally:
        _native.limit_to_avx2(False)


def onnx_call(nodes: list[Node], constants: dict[str, Any], **inputs: Any) -> Callable[[], Any]:
    """The last node's output is the result."""
    helper = onnx.helper
    graph = helper.make_graph(
        [
            helper.make_node(op, given.split(), made.split(), **more)
            for op, given, made, more in nodes
        ],
        "peer",
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
            for name, array in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(nodes[-1][2])],
        [onnx.numpy_helper.from_array(np.array(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.x64quantprecision", "1")  # nothing saturates
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, inputs)[0]


TAIL: list[Node] = [("Add", "p bias", "b", {}), ("Relu", "b", "a", {}), ("Add", "a skip", "y", {})]
QUANTIZED: list[Node] = [
    ("DynamicQuantizeLinear", "x", "q x_scale zero", {}),
    ("MatMulInteger", "q w zero w_zero", "sums", {}),
    ("Cast", "sums", "f", {"to": onnx.TensorProto.FLOAT}),
    ("Mul", "x_scale w_scale", "scale", {}),
    ("Mul", "f scale", "p", {}),
]


def torch_layer(x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias).relu_().add_(skip)


def layer_tables() -> list[Table]:
    int8 = Table("CPU: the fused int8 layer from float32, rows × N × K", has_mean=True)
    sparse = {
        d: Table(f"float32 column vectors, V = 32, density {d}", has_mean=True) for d in (0.25, 0.1)
    }
    threads = Table("two threads, on layers of 1,024 rows", has_mean=True)
    for (features, depth), rows in itertools.product(LAYERS, ROWS):
        if rows == ROWS[0]:
            weight, bias = torch.randn(features, depth) / depth**0.5, torch.randn(features)
            quantized = sv.quantize(weight, axis=0)
            pruned = {d: weight * sv.prune(weight, 1 - d, vector=32) for d in sparse}
            packed = {1.0: sv.pack(quantized)} | {
                d: sv.pack(w, vector=32) for d, w in pruned.items()
            }
        x, skip = torch.randn(rows, depth), torch.randn(rows, features)
        given = {"x": x.numpy(), "skip": skip.numpy()}
        floats = onnx_call(
            [("MatMul", "x w", "p", {}), *TAIL],
            {"w": weight.T.numpy(), "bias": bias.numpy()},
            **given,
        )
        constants = {
            "w": quantized.values.T.numpy(),
            "w_zero": np.int8(0),
            "w_scale": quantized.scale.numpy(),
        }
        integers = onnx_call(QUANTIZED + TAIL, constants | {"bias": bias.numpy()}, **given)
        dense = functools.partial(torch_layer, x, weight, bias, skip)
        peer = {"torch or ONNX Runtime, float32": min(cpu_us(dense), cpu_us(floats))}
        ours = {
            d: functools.partial(sv.linear, x, w, bias, sv.Epilogue().relu().add(skip))
            for d, w in packed.items()
        }
        for result in (ours[1]().numpy(), integers()):
            check(torch.from_numpy(result), dense(), 0.03)
        work = f"{rows} × {features} × {depth}"
        others = {"ONNX Runtime, int8": cpu_us(integers)} | held_to_avx2(ours[1])
        int8.add(work, cpu_us(ours[1]), peer | others)
        for density, table in sparse.items():
            check(ours[density](), torch_layer(x, pruned[density], bias, skip), 1e-5)
            table.add(work, cpu_us(ours[density]), peer | held_to_avx2(ours[density]))
        for name, call in (("int8", ours[1]), ("density 0.25", ours[0.25])) if rows == 1024 else ():
            sv.set_num_threads(1)
            alone = cpu_us(call)
            sv.set_num_threads(THREADS)
            threads.add(f"{name}, {work}", cpu_us(call), {"one thread": alone})
    return [int8, *sparse.values(), threads]


def csr_table(options: argparse.Namespace) -> Table:
    warnings.filterwarnings("ignore", "Sparse")
    table = Table("CSR on the DLMC patterns, 256 columns", has_mean=True)
    for path in sorted(options.shared.glob("sparse/dlmc/*.smtx")):
        weight = torch.from_numpy(sv.read_matrix(path).to_dense())
        if not weight.any():
            continue
        weight *= torch.randn_like(weight)
        x = torch.randn(weight.shape[1], 256)
        ours = functools.partial(sv.spmm, sv.pack(weight, vector=1), x)
        check(ours(), weight @ x, 1e-5)
        in_torch = functools.partial(torch.mm, weight.to_sparse_csr(), x)
        in_scipy = functools.partial(scipy.sparse.csr_array(weight.numpy()).dot, x.numpy())
        peer = {"scipy or torch": min(cpu_us(in_torch), cpu_us(in_scipy))}
        table.add(path.stem, cpu_us(ours), peer | held_to_avx2(ours))
    return table


def nms_table(options: argparse.Namespace) -> Table:
    table = Table("NMS on real detectors' outputs at IoU 0.7", has_mean=True)
    for name, boxes, scores in real_sets(options.shared):
        node: Node = ("NonMaxSuppression", "boxes scores most iou", "kept", {})
        constants = {"most": [len(boxes)], "iou": np.array([0.7], np.float32)}
        in_onnx = onnx_call(
            [node], constants, boxes=boxes.numpy()[None], scores=scores.numpy()[None, None]
        )
        ours = functools.partial(sv.nms, boxes, scores, 0.7)
        times = []
        for peer in (in_onnx, functools.partial(ops.nms, boxes, scores, 0.7)):
            start = time.perf_counter()
            kept = peer()
            once = (time.perf_counter() - start) * 1e6
            times.append(once if once > 100_000 else cpu_us(peer))
        if not torch.equal(ours(), kept):
            raise AssertionError(f"{name}: the boxes differ from torchvision's")
        table.add(
            name, cpu_us(ours), {"torchvision or ONNX Runtime": min(times)} | held_to_avx2(ours)
        )
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    torch.set_num_threads(THREADS)
    sv.set_num_threads(THREADS)
    runs = ([*layer_tables(), csr_table(options), nms_table(options)] for _ in range(RUNS))
    yield from (table for table in least_times(runs) if table.rows)
