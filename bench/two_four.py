"""2:4 products against cuSPARSELt, dense cuBLAS and our own dense int8."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .cases import Case, Layer, PackedLayer, Workload, random_pool, record_cublas
from .report import Table
from .timing import Replay, check, rested_us, rotation_count

#: Tokens, N and K.
SHAPES = [
    *((tokens, 14336, 4096) for tokens in (1, 16, 64)),
    *((tokens, 4096, 4096) for tokens in (16, 512)),
    (4096, 3072, 768),
    (4096, 768, 3072),
    (4096, 4096, 4096),
    (2048, 14336, 4096),
]
#: Its joined queries, keys and values, its attention's output, and its feed-forward layers.
LLAMA = [
    (tokens, *layer)
    for layer in ((6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336))
    for tokens in (1, 16, 2048)
]
#: cuSPARSELt takes no fewer.
_LEAST_TOKENS = 16

_packed = functools.cache(PackedLayer)


def _ours(case: Case) -> list[Replay]:
    recording = Workload(case, _packed(case.layer)).record()
    if not recording.is_right:
        raise AssertionError(f"the result of {case} is wrong")
    return [recording.replay]


def _dense(case: Case) -> list[Replay]:
    return _ours(replace(case, layer=replace(case.layer, pattern=None)))


def _cublas(case: Case) -> list[Replay]:
    return [record_cublas(case)]


def _cusparselt(case: Case) -> list[Replay]:
    """Each of its algorithms, bare. Its default is often slow, and its own search can crash."""
    values = _packed(case.layer).values
    weight: Tensor = values if isinstance(values, Tensor) else values.values
    shape = max(case.tokens, _LEAST_TOKENS), case.layer.depth
    count = rotation_count(weight.nbytes // 2 + shape[0] * weight[0].nbytes)
    compressed = torch._cslt_compress(weight)
    sets = [(compressed.clone(), random_pool(weight.dtype).take(*shape).T) for _ in range(count)]
    expected = weight.float() @ sets[0][1].float()
    is_int8 = weight.dtype == torch.int8
    replays = []
    # In float16, a token-major result takes the host a third of a second for each call.
    for transposes in (False, True) if is_int8 else (False,):
        for algorithm in itertools.count():
            call = functools.partial(
                torch._cslt_sparse_mm,
                out_dtype=torch.bfloat16 if is_int8 else None,
                transpose_result=transposes,
                alg_id=algorithm,
            )
            try:
                result = call(*sets[0])
            except RuntimeError as error:
                if algorithm and "AlgSetAttribute" in str(error):  # it has no more
                    break
                raise
            check(result.T if transposes else result, expected, 5e-3)
            replays.append(Replay(call, sets, case.least_calls()))
    return replays


def _best_us(replays: list[Replay]) -> float:
    """The fastest is timed anew, so that one lucky run does not give the figure."""
    return rested_us(min(replays, key=lambda replay: replay.microseconds(2)))


Peers = dict[str, Callable[[Case], list[Replay]]]
_LIBRARIES: Peers = {"cuSPARSELt, bare": _cusparselt, "cuBLAS fp16, bare": _cublas}
_DENSE: Peers = {"our dense int8": _dense}
#: The type of each table, its shapes and its peers.
TABLES: dict[str, tuple[Any, list[tuple[int, int, int]], Peers]] = {
    "2:4 int8 with scales, bias and ReLU": ("int8", SHAPES, _LIBRARIES | _DENSE),
    "2:4 int8 on Llama-8B's layers": ("int8", LLAMA, _DENSE),
    "2:4 float16": ("float16", SHAPES, _LIBRARIES),
}


class Comparison:
    """One row of a table, ready to be timed."""

    def __init__(self, dtype: Any, shape: tuple[int, int, int], peers: Peers) -> None:
        layer = Layer(*shape[1:], dtype, pattern="2:4")
        case = Case(layer, shape[0], epilogue="relu" if dtype == "int8" else None)
        self._work = " × ".join(map(str, shape))
        self._ours = _ours(case)
        self._peers = {name: record(case) for name, record in peers.items()}

    def add_to(self, table: Table) -> None:
        peers = {name: _best_us(replays) for name, replays in self._peers.items()}
        table.add(self._work, _best_us(self._ours), peers)


def run(options: argparse.Namespace) -> Iterator[Table]:
    for title, (dtype, shapes, peers) in TABLES.items():
        table = Table(f"{title}, tokens × N × K", has_mean=True)
        for shape in shapes:
            Comparison(dtype, shape, peers).add_to(table)
        yield table
