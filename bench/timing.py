"""How everything is timed."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")

#: Three times an H100's L2.
ROTATED_BYTES = 150e6

#: A GPU lowers its clocks under load, and what ran before should not slow what is timed.
_REST_SECONDS = 0.02


def rotate(make: Callable[[], T], nbytes: int) -> list[T]:
    """Enough sets of inputs, of `nbytes` each, that none is still cached when its turn comes."""
    return [make() for _ in range(max(2, min(64, int(ROTATED_BYTES // nbytes) + 1)))]


def device_us(call: Callable[..., object], sets: Sequence[Sequence[Any]]) -> float:
    """The median time of a call within replays of a CUDA graph that goes through the sets."""
    calls = list(sets) * max(1, 16 // len(sets))
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(*sets[0])
        graph.capture_begin()
        for arguments in calls:
            call(*arguments)
        graph.capture_end()
    torch.cuda.synchronize()
    time.sleep(_REST_SECONDS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(14)]
    for start, stop in zip(events[::2], events[1::2], strict=True):
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
    times = [
        start.elapsed_time(stop) for start, stop in zip(events[::2], events[1::2], strict=True)
    ]
    return float(statistics.median(times) * 1e3 / len(calls))


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def without_default_device() -> Any:
    """The suites' default device sends every torch call through Python, ours and the peers'."""
    return torch._C.DisableTorchFunction()


def host_us(call: Callable[[], object], repeats: int = 15) -> float:
    """The median time by the host's clock round a call and the wait for it."""
    times = []
    with without_default_device():
        for _ in range(repeats + 2):
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[2:])


def check(got: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-3) -> None:
    """Every element must be right, to a share of the largest."""
    error = (got.float() - expected.float()).abs().max()
    if not error <= tolerance * expected.float().abs().max():
        raise AssertionError(f"a result is off by {error}")
