"""How time and peak memory grow when a job is ten times its usual size."""

import argparse
import ctypes
import functools
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import sievelet as sv

from .nms import proposals
from .report import Table, least_times

Call = Callable[[], object]
#: A name, and what makes the call at so many times its usual size.
Job = tuple[str, Callable[[int], Call]]

GROWTH = 10


def process_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def peak_bytes(call: Call, on_gpu: bool) -> int:
    """The most that a call adds to the host's resident memory, and to torch's on the GPU."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = process_bytes("VmRSS")
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before += torch.cuda.memory_allocated()
    call()
    return process_bytes("VmHWM") + (torch.cuda.max_memory_allocated() if on_gpu else 0) - before


def least_us(call: Call, on_gpu: bool) -> float:
    times: list[float] = []
    while len(times) < 2 or (sum(times) < 0.05 and len(times) < 30):
        start = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


def matrix(rows: int, columns: int = 1024) -> Tensor:
    return torch.randn(rows, columns, dtype=torch.float16)


def int8_matrix(features: int, sparse: bool, depth: int = 1024) -> sv.Quantized:
    weight = matrix(features, depth)
    return sv.quantize(weight * sv.prune(weight, 0.75) if sparse else weight, axis=0)


def product(sparse: bool, tokens: int, features: int, depth: int) -> Call:
    w, x = sv.pack(int8_matrix(features, sparse, depth)), matrix(tokens, depth)
    return lambda: sv.linear(x, w)


def packing(features: int, sparse: bool) -> Call:
    weight = int8_matrix(features, sparse)
    return lambda: sv.pack(weight)


def pruning(features: int) -> Call:
    weight = matrix(features)
    return lambda: sv.prune(weight, 0.75)


def storing(path: Path, features: int, loads: bool) -> Call:
    weights = {name: sv.pack(int8_matrix(features, name == "b")) for name in "ab"}
    sv.save(path, weights)
    device = torch.get_default_device()
    return (lambda: sv.load(path, device)) if loads else (lambda: sv.save(path, weights))


def suppressing(images: int, count: int, max_out: int | None = None) -> Call:
    boxes, scores = map(torch.stack, zip(*(proposals(count) for _ in range(images)), strict=True))
    return lambda: sv.nms_padded(boxes, scores, 0.7, max_out=max_out)


def suppressing_panorama(views: int, count: int) -> Call:
    """One image of several views side by side, so that a box has no more neighbours than in one."""
    step = torch.tensor([1333, 0, 1333, 0])
    parts = [proposals(count) for _ in range(views)]
    boxes = torch.cat([boxes + view * step for view, (boxes, _) in enumerate(parts)])
    scores = torch.cat([scores for _, scores in parts])
    return lambda: sv.nms_padded(boxes, scores, 0.7)


def products(form: str, tokens: int) -> Iterator[Job]:
    call = functools.partial(product, "sparse" in form)
    yield f"linear, {form}: {tokens:,} tokens", lambda times: call(tokens * times, 1024, 1024)
    yield f"linear, {form}: N of 1,024", lambda times: call(tokens, 1024 * times, 1024)
    yield f"linear, {form}: K of 1,024", lambda times: call(tokens, 1024, 1024 * times)


def jobs(path: Path, tokens: int) -> Iterator[Job]:
    yield from products("dense int8", tokens)
    yield from products("75% sparse int8", tokens)
    yield "pack, dense int8: N of 2,048", lambda times: packing(2048 * times, sparse=False)
    yield "pack, 75% sparse int8: N of 2,048", lambda times: packing(2048 * times, sparse=True)
    yield "prune: N of 2,048", lambda times: pruning(2048 * times)
    yield "save, one of each: N of 2,048", lambda times: storing(path, 2048 * times, loads=False)
    yield "load, one of each: N of 2,048", lambda times: storing(path, 2048 * times, loads=True)
    yield "NMS of 6,000 boxes: 8 images", lambda times: suppressing(8 * times, 6000)
    yield "NMS, keeping 1,000: 12,000 boxes", lambda times: suppressing(1, 12_000 * times, 1000)
    yield "NMS, keeping all: 12,000 boxes and their area", lambda n: suppressing_panorama(n, 12_000)
    # Ten times the boxes in one area make eighty times the overlapping pairs.
    yield "NMS, keeping all, in one area: 12,000 boxes", lambda n: suppressing(1, 12_000 * n)


def growth_table(device: str, path: Path) -> Table:
    on_gpu = device != "cpu"
    table = Table(f"Ten times the size after the colon, on the {'GPU' if on_gpu else 'CPU'}")
    with torch.device(device):
        for work, make in jobs(path, tokens=4096 if on_gpu else 512):
            (usual_us, usual_bytes), (us, size) = (
                (least_us(call, on_gpu), peak_bytes(call, on_gpu))
                for call in map(make, (1, GROWTH))
            )
            memory = {"peak memory, MB": f"{usual_bytes / 1e6:.1f}, then {size / 1e6:.1f}"}
            table.add(work, us, {"ten jobs of the usual size": GROWTH * usual_us}, memory)
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    device = "cuda:0" if "cuda:0" in sv.devices() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "weights.safetensors"
        runs = 5 if device == "cpu" else 1
        yield from least_times([growth_table(device, path)] for _ in range(runs))
