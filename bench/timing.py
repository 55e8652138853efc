"""How everything is timed."""

import functools
import itertools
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


def rotation_count(nbytes: int) -> int:
    """Enough sets of inputs, of `nbytes` each, that none is still cached when its turn comes."""
    return max(2, min(64, int(ROTATED_BYTES // nbytes) + 1))


def rotate(make: Callable[[], T], nbytes: int) -> list[T]:
    return [make() for _ in range(rotation_count(nbytes))]


class Replay:
    """A CUDA graph that calls `call` with each of the sets in turn."""

    def __init__(
        self, call: Callable[..., object], sets: Sequence[Sequence[Any]], least_calls: int = 16
    ) -> None:
        self._calls = list(sets) * max(1, least_calls // len(sets))  # also keeps the inputs alive
        self._graph = torch.cuda.CUDAGraph()
        stream, first = _capture_stream(), _first_graph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call(*sets[0])
            self._graph.capture_begin(first.pool())
            for arguments in self._calls:
                call(*arguments)
            self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def microseconds(self, replays: int = 7) -> float:
        """The median time of a call. One more replay goes first, while the others are queued."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        times = [start.elapsed_time(stop) for start, stop in itertools.pairwise(events)]
        return float(statistics.median(times) * 1e3 / len(self._calls))


def rested_us(replay: Replay) -> float:
    torch.cuda.synchronize()
    time.sleep(_REST_SECONDS)
    return replay.microseconds()


def device_us(call: Callable[..., object], sets: Sequence[Sequence[Any]]) -> float:
    """The median time of a call within replays of a CUDA graph that goes through the sets."""
    return rested_us(Replay(call, sets))


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@functools.cache
def _first_graph() -> torch.cuda.CUDAGraph:
    """Owns the memory pool that all graphs share for their results, since they run one by one."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream()):
        torch.zeros(1, device="cuda")
    return graph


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
