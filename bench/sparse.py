"""Column-vector and CSR products against dense cuBLAS and cuSPARSE."""

import argparse
import copy
import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch

import sievelet as sv

from .cases import Case, Layer, Workload, pack_layers, record_cublas
from .report import Table
from .timing import check, device_us, rested_us, rotate

#: N, K and T.
SIZES = [(4096, 4096, 4096), (3072, 768, 4096), (1024, 12544, 1024)]


def case_of(
    size: tuple[int, int, int],
    vector: int,
    density: float,
    op: Literal["linear", "spmm"] = "spmm",
    dtype: Literal["int8", "float16"] = "float16",
    random: bool = False,
) -> Case:
    features, depth, tokens = size
    return Case(Layer(features, depth, dtype, vector, density, random), tokens, op)


CASES = [
    *(case_of(size, vector, 0.25) for vector in (8, 16, 32, 64, 128) for size in SIZES),
    case_of(SIZES[0], 32, 0.125),
    *(case_of(size, 64, 0.125) for size in SIZES),
    *(case_of(size, 32, 0.25, "linear") for size in SIZES),
    *(case_of(size, 64, 0.25, dtype="int8") for size in SIZES),
    *(case_of((14336, 4096, tokens), 32, 0.25, "linear") for tokens in (1, 16)),
    case_of(SIZES[0], 16, 0.2, random=True),
    case_of((1024, 256, 256), 16, 0.2, random=True),
]


def our_times(cases: list[Case]) -> Iterator[float]:
    layers = pack_layers(case.layer for case in cases)
    for case in cases:
        recording = Workload(case, layers[case.layer]).record()
        if not recording.is_right:
            raise AssertionError(f"the result of {case} is wrong")
        yield rested_us(recording.replay)


@functools.cache
def _dense_us(case: Case) -> float:
    return rested_us(record_cublas(case))


def dense_us(case: Case) -> float:
    return _dense_us(replace(case, layer=Layer(case.layer.features, case.layer.depth)))


def csr_table(options: argparse.Namespace) -> Table:
    warnings.filterwarnings("ignore", "Sparse")
    table = Table("CSR on the DLMC patterns, 256 columns", has_mean=True)
    for path in sorted(options.shared.glob("sparse/dlmc/*.smtx")):
        pattern = torch.from_numpy(sv.read_matrix(path).to_dense()).cuda()
        if not pattern.any():
            continue
        for dtype in (torch.float32, torch.float16):
            weight = (pattern * torch.randn_like(pattern)).to(dtype)
            w, csr = sv.pack(weight, vector=1), weight.to_sparse_csr()
            csr = torch.sparse_csr_tensor(
                csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape
            )
            xs = rotate(
                functools.partial(torch.randn, weight.shape[1], 256, dtype=dtype),
                w.nbytes + weight[0].nbytes * 256,
            )
            check(sv.spmm(w, xs[0]), weight.float() @ xs[0].float())
            out = torch.empty(len(weight), 256, dtype=dtype)
            # With beta 0 and a given output, torch launches cuSPARSE's kernels and no others.
            cusparse = functools.partial(torch.addmm, out, beta=0, out=out)
            table.add(
                f"{path.stem}, {str(dtype).removeprefix('torch.')}",
                device_us(sv.spmm, [(copy.deepcopy(w), x) for x in xs]),
                {"cuSPARSE": device_us(cusparse, [(csr.clone(), x) for x in xs])},
            )
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table("Column vectors, N × K × T")
    for case, ours in zip(CASES, our_times(CASES), strict=True):
        table.add(str(case), ours, {"cuBLAS fp16": dense_us(case)})
    yield table
    if (options.shared / "sparse/dlmc").exists():
        yield csr_table(options)
    else:
        print(f"CSR is left out, since {options.shared} is absent")
