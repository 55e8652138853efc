"""Products to time: their inputs, their right results, and their calls captured in CUDA graphs."""

import copy
import functools
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

import sievelet as sv
from sievelet import _explain, _native

from .timing import Replay, rotation_count

DEVICE = "cuda"

_RESULT_SCALE = 0.05

#: Times the best plan's predicted time.
_HOPELESS = 3


@dataclass(frozen=True)
class Layer:
    """An `[N, K]` weight. Without a `vector` it is dense."""

    features: int
    depth: int
    dtype: Literal["int8", "float16"] = "int8"
    vector: int | None = None
    density: float = 1.0
    random: bool = False  #: its columns, in place of the pruner's
    zero_points: bool = False
    pattern: Literal["2:4"] | None = None

    def as_planned(self) -> tuple[Any, ...]:
        """The last arguments of `_native.priced_plans`."""
        weight = self.dtype, self.features, self.depth, self.vector or 0, self.density
        return (*weight, True) if self.pattern else weight


@dataclass(frozen=True)
class Case:
    layer: Layer
    tokens: int
    op: Literal["linear", "spmm"] = "linear"
    #: All have a bias. "residual" is ReLU and a residual, "int8" is ReLU and an int8 result, and
    #: "gelu" is GELU, a residual and an int8 result. "relu" is that alone.
    epilogue: Literal["relu", "residual", "int8", "gelu"] | None = None
    zero_points: bool = False  #: of x

    def __str__(self) -> str:
        layer = self.layer
        if layer.vector is None:
            kind = f"2:4 {layer.dtype}, " if layer.pattern else ""
            return f"{kind}{self.tokens} × {layer.features} × {layer.depth}"
        size = f"{layer.features} × {layer.depth} × {self.tokens}"
        kind = f"{'int8 ' * (layer.dtype == 'int8')}`{self.op}`{', random columns' * layer.random}"
        return f"{kind}, V = {layer.vector}, density {layer.density}, {size}"

    def shape_of(self, width: int) -> tuple[int, int]:
        """Of x or the result."""
        return (width, self.tokens) if self.op == "spmm" else (self.tokens, width)

    def least_calls(self) -> int:
        """For a graph to run about 0.4 ms, and so hide its own launch."""
        layer = self.layer
        products = self.tokens * layer.features * layer.depth * layer.density
        return max(2, min(16, round(2e11 / products)))


class RandomPool:
    """Hands out inputs as views of one large array, so that many cases can be ready at once."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._next = 0

    def take(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        start = self._next if self._next + count <= len(self._values) else 0
        self._next = start + -(-count // 1024) * 1024
        return self._values[start : start + count].view(shape)


@functools.cache
def random_pool(dtype: torch.dtype, count: int = 1 << 29) -> RandomPool:
    if dtype == torch.int8:
        return RandomPool(torch.randint(-127, 128, (count,), dtype=dtype, device=DEVICE))
    return RandomPool(torch.randn(count, dtype=dtype, device=DEVICE))


def _quantized(values: Tensor, axis: int, zero_points: bool) -> sv.Quantized:
    scale = torch.rand(values.shape[axis], device=DEVICE) / 99
    if not zero_points:
        return sv.Quantized(values, scale, axis=axis)
    zero = torch.randint(100, 156, scale.shape, dtype=torch.uint8, device=DEVICE)
    return sv.Quantized(values.view(torch.uint8), scale, zero, axis=axis)


def _floats(array: Any, axis: int) -> Tensor:
    if isinstance(array, Tensor):
        return array.float()
    scale, zero = (
        torch.as_tensor(part, device=DEVICE).float().reshape((-1, 1) if axis == 0 else (1, -1))
        for part in (array.scale, array.zero_point)
    )
    return (array.values.float() - zero) * scale  # type: ignore[no-any-return]


class PackedLayer:
    def __init__(self, layer: Layer) -> None:
        shape = (layer.features, layer.depth)
        self.values: Any
        if layer.pattern:
            weight = torch.randn(shape, dtype=torch.half, device=DEVICE)
            ranks = torch.rand(shape, device=DEVICE).view(-1, 4).argsort().view(shape)
            weight *= ranks < 2
            self.values = sv.quantize(weight, axis=0) if layer.dtype == "int8" else weight
        elif layer.vector is None:
            values = torch.randint(-127, 128, shape, dtype=torch.int8, device=DEVICE)
            self.values = _quantized(values, 0, layer.zero_points)
        else:
            weight = torch.randn(shape, dtype=torch.half, device=DEVICE)
            if layer.random:
                strips = torch.rand(-(-shape[0] // layer.vector), shape[1], device=DEVICE)
                weight *= (strips < layer.density).repeat_interleave(layer.vector, 0)[: shape[0]]
            else:
                weight *= sv.prune(weight, 1 - layer.density, vector=layer.vector)
            self.values = sv.quantize(weight, axis=0) if layer.dtype == "int8" else weight
        self._copies = [sv.pack(self.values, vector=layer.vector, pattern=layer.pattern)]

    def copies(self, count: int) -> list[sv.Weight]:
        self._copies += [copy.deepcopy(self._copies[0]) for _ in range(count - len(self._copies))]
        return self._copies[:count]


def pack_layers(layers: Iterable[Layer]) -> dict[Layer, PackedLayer]:
    distinct = list(dict.fromkeys(layers))
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(distinct, pool.map(PackedLayer, distinct), strict=True))


@dataclass
class Recording:
    """A call that is ready to be timed."""

    replay: Replay
    is_right: Tensor
    plan: str = ""
    predicted: float = 0.0


class Workload:
    """A case's arguments, in enough sets that none is still cached when its turn comes."""

    def __init__(self, case: Case, packed: PackedLayer) -> None:
        self.case, self.packed, layer = case, packed, case.layer
        x_bytes = layer.depth * (1 if layer.dtype == "int8" else 2)
        result_bytes = (
            layer.features
            * {None: 0, "relu": 0, "int8": 1, "gelu": 3, "residual": 4}[case.epilogue]
        )
        nbytes = packed.copies(1)[0].nbytes + case.tokens * (x_bytes + result_bytes)
        weights = packed.copies(rotation_count(nbytes))
        self._token_axis = int(case.op == "spmm")
        self._bias = torch.rand(layer.features, device=DEVICE) if case.epilogue else None
        residuals = [self._residual() for _ in weights]
        self.sets = [
            {"x": self._x(), "w": w, "bias": self._bias, **self._finish(residual)}
            for w, residual in zip(weights, residuals, strict=True)
        ]
        self._expected = self._reference(residuals[0])

    def _x(self) -> Any:
        shape = self.case.shape_of(self.case.layer.depth)
        if self.case.layer.dtype == "float16":
            return random_pool(torch.half).take(*shape)
        values = random_pool(torch.int8).take(*shape)
        return _quantized(values, self._token_axis, self.case.zero_points)

    def _residual(self) -> Tensor | None:
        if self.case.epilogue not in ("residual", "gelu"):
            return None
        return random_pool(torch.half).take(*self.case.shape_of(self.case.layer.features))

    def _finish(self, residual: Tensor | None) -> dict[str, Any]:
        match self.case.epilogue:
            case "residual":
                return {"epilogue": sv.Epilogue().relu().add(residual), "out_dtype": "float16"}
            case "relu":
                return {"epilogue": sv.Epilogue().relu(), "out_dtype": "float16"}
            case "int8":
                return {"epilogue": sv.Epilogue().relu().quantize(_RESULT_SCALE)}
            case "gelu":
                return {"epilogue": sv.Epilogue().gelu().add(residual).quantize(_RESULT_SCALE)}
            case None:
                return {"out_dtype": "float16"}

    def _reference(self, residual: Tensor | None) -> Tensor:
        x, w = _floats(self.sets[0]["x"], self._token_axis), _floats(self.packed.values, 0)
        y = w @ x if self.case.op == "spmm" else x @ w.T
        if self._bias is not None:
            y += self._bias[:, None] if self.case.op == "spmm" else self._bias
            y = torch.nn.functional.gelu(y) if self.case.epilogue == "gelu" else y.relu_()
        if residual is not None:
            y += residual
        if self.case.epilogue in ("int8", "gelu"):
            y = (y / _RESULT_SCALE).clamp_(-128, 127)
        return y

    def _call(self, arguments: dict[str, Any]) -> Any:
        return getattr(sv, self.case.op)(**arguments)

    def record(self, plan: str = "", predicted: float = 0.0) -> Recording:
        """Checks every element of one result, without waiting for the verdict."""
        result = self._call(self.sets[0])
        allowed: float | Tensor
        if isinstance(result, sv.Quantized):
            result, allowed = result.values, 0.6
        else:
            allowed = 1e-3 * self._expected.abs().max()
        is_right = (result - self._expected).abs_().max() <= allowed
        result.fill_(99)  # so that the next plan cannot pass on this one's result
        replay = Replay(self._call, [(each,) for each in self.sets], self.case.least_calls())
        return Recording(replay, is_right, plan, predicted)

    def record_every_plan(self) -> list[Recording]:
        """Leaves out hopeless plans, which would take most of the time."""
        recordings = []
        plans = _explain.candidates(self.case.op, **self.sets[0])
        hopeless = _HOPELESS * min(plan.microseconds for plan in plans)
        try:
            for index, plan in enumerate(plans):
                if plan.microseconds > hopeless:
                    continue
                _native.force_candidate(index)
                recordings.append(self.record(plan.description, plan.microseconds))
        finally:
            _native.force_candidate(-1)
        return recordings


def record_cublas(case: Case) -> Replay:
    """The dense float16 product in the same layout, with no epilogue."""
    layer, halves = case.layer, random_pool(torch.half)
    count = rotation_count(2 * layer.depth * (layer.features + case.tokens))
    sets = [
        (halves.take(layer.features, layer.depth), halves.take(*case.shape_of(layer.depth)))
        for _ in range(count)
    ]
    dense = replace(case, layer=replace(layer, density=1.0))
    return Replay(
        torch.mm if case.op == "spmm" else lambda w, x: x @ w.T, sets, dense.least_calls()
    )
