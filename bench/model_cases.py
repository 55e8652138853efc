"""Building, checking, timing and profiling one whole model, converted or not."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import sievelet as sv

from .architectures import Decoding

#: A replay is at least this long, so that launching it does not count.
_REPLAY_MICROSECONDS = 2000
#: A GPU lowers its clocks under load, and what ran before should not slow what is timed.
_REST_SECONDS = 0.02


@dataclass(frozen=True)
class Case:
    """`conversion` holds the arguments of `convert`, or is None for the float model."""

    wrapper: Callable[[str, int], Any]
    model: str
    blocks: int
    batch: int
    length: int
    conversion: tuple[tuple[str, Any], ...] | None = ()
    dtype: torch.dtype = torch.float16
    compiled: bool = True
    device: str = "cuda"
    #: Whether the compiled result is compared with float's alone, and not with the eager one. Only
    #: the backend rounds residuals to int8, and a deep random network multiplies any rounding.
    differs_from_eager: bool = False
    #: Whether to find the prediction that `convert` makes when it is told the size of a call.
    predicts: bool = False

    @property
    def tokens(self) -> int:
        return self.batch * (1 if self.wrapper is Decoding else self.length)

    @property
    def peer(self) -> "Case":
        return replace(self, conversion=None, differs_from_eager=False)


def _distance(got: Tensor, expected: Tensor) -> float:
    return float((got.float() - expected.float()).norm() / expected.float().norm())


@dataclass
class Prepared:
    """A model that is ready to be timed, and what was learned on the way."""

    model: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    facts: dict[str, Any] = field(default_factory=dict)

    def __call__(self) -> Any:
        with torch.no_grad():
            return self.model(*self.inputs)

    def _captured(self, calls: int) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self()
            graph.capture_begin()
            for _ in range(calls):
                self()
            graph.capture_end()
        torch.cuda.synchronize()
        return graph

    def graph_us(self) -> float:
        """The median time of a call within replays of a CUDA graph."""
        calls = max(1, round(_REPLAY_MICROSECONDS / self.host_us(3)))
        graph = self._captured(calls)
        time.sleep(_REST_SECONDS)
        times = []
        for _ in range(9):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # runs while the next is launched
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop))
        return float(statistics.median(times) * 1e3 / calls)

    def host_us(self, calls: int = 15) -> float:
        """The median time of a call and the wait for it, by the host's clock."""
        times = []
        for _ in range(calls):
            start = time.perf_counter()
            self()
            if self.inputs[0].is_cuda:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6)
        return statistics.median(times)

    def profile(self) -> list[tuple[str, float]]:
        """Each kernel's name and µs in a replay of a CUDA graph.

        A kernel may start early and wait, so it is charged from the end of the one before.
        """
        graph = self._captured(1)
        graph.replay()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            graph.replay()
            torch.cuda.synchronize()
        kernels = [e for e in profiler.events() if e.device_type.name == "CUDA"]
        kernels.sort(key=lambda kernel: kernel.time_range.end)
        ends = [kernels[0].time_range.start, *(kernel.time_range.end for kernel in kernels)]
        return [(kernel.name, ends[i + 1] - ends[i]) for i, kernel in enumerate(kernels)]


def _convert(prepared: Prepared, case: Case) -> None:
    options = dict(case.conversion or ())
    if options.get("activations") == "static":
        options["calibration"] = [prepared.inputs]
    model: Any = prepared.model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "convert changed no layer")
        if case.predicts:
            sized = {"tokens": case.tokens, "compiled": case.compiled, "progress": False}
            _, report = sv.torch.convert(copy.deepcopy(model), **options | sized)
            prepared.facts["predicted for its size"] = report.speedup
        _, report = sv.torch.convert(model, progress=False, **options)
    prepared.facts["converted"] = f"{sum(row.converted for row in report)} of {len(report)}"
    prepared.facts["predicted"] = report.speedup


@torch.no_grad()
def prepare(case: Case) -> Prepared:
    """Builds, converts and compiles the model, and checks its result after each step."""
    torch.manual_seed(0)
    with torch.device(case.device):
        model = case.wrapper(case.model, case.blocks).to(case.dtype).eval()
        given = model.inputs(case.batch, case.length)
    prepared = Prepared(
        model, tuple(x.to(case.dtype) if x.is_floating_point() else x for x in given)
    )
    floats = eager = prepared()
    if case.conversion is not None:
        _convert(prepared, case)
        eager = prepared()
    if case.compiled:
        backend = "inductor" if case.conversion is None else "sievelet"
        prepared.model = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
        start = time.perf_counter()
        result = prepared()
        prepared.facts["compile seconds"] = round(time.perf_counter() - start, 1)
        # One rounding less before a quantizer moves some values by a step, so it is no closer.
        if not case.differs_from_eager and not (distance := _distance(result, eager)) < 0.05:
            raise AssertionError(f"{case} is off by {distance} when compiled")
    if "sparsity" not in dict(case.conversion or ()):
        prepared.facts["error"] = distance = _distance(prepared(), floats)
        if not distance < 0.1:
            raise AssertionError(f"{case} is off by {distance}")
    torch.cuda.empty_cache()  # other processes need the memory
    return prepared
