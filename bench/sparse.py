"""Column-vector and CSR products against dense cuBLAS and cuSPARSE."""

import argparse
import copy
import functools
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import sievelet as sv

from .int8 import Size, name_of
from .report import Table
from .timing import check, device_us, rotate

#: N, K and T.
SIZES = [(4096, 4096, 4096), (3072, 768, 4096), (1024, 12544, 1024)]


@dataclass(frozen=True)
class Case:
    size: Size
    vector: int
    density: float
    op: str = "spmm"
    dtype: str = "float16"
    random: bool = False

    def __str__(self) -> str:
        kind = f"{'int8 ' * (self.dtype == 'int8')}`{self.op}`{', random columns' * self.random}"
        return f"{kind}, V = {self.vector}, density {self.density}, {name_of(self.size)}"


CASES = [
    *(Case(size, vector, 0.25) for vector in (8, 16, 32, 64, 128) for size in SIZES),
    Case(SIZES[0], 32, 0.125),
    *(Case(size, 64, 0.125) for size in SIZES),
    *(Case(size, 32, 0.25, "linear") for size in SIZES),
    *(Case(size, 64, 0.25, dtype="int8") for size in SIZES),
    *(Case((14336, 4096, tokens), 32, 0.25, "linear") for tokens in (1, 16)),
    Case(SIZES[0], 16, 0.2, random=True),
    Case((1024, 256, 256), 16, 0.2, random=True),
]


def x_for(size: Size, op: str) -> Tensor:
    _, depth, tokens = size
    return torch.randn(*((depth, tokens) if op == "spmm" else (tokens, depth)), dtype=torch.half)


@functools.cache
def dense_us(size: Size, op: str) -> float:
    features, depth, tokens = size
    sets = rotate(
        lambda: (torch.randn(features, depth, dtype=torch.half), x_for(size, op)),
        2 * depth * (features + tokens),
    )
    return device_us(torch.mm if op == "spmm" else lambda w, x: x @ w.T, sets)


def packed(case: Case) -> tuple[sv.Weight, Tensor]:
    features, depth, _ = case.size
    weight = torch.randn(features, depth, dtype=torch.half, device="cuda")
    if case.random:
        kept = torch.rand(-(-features // case.vector), depth, device="cuda") < case.density
        weight *= kept.repeat_interleave(case.vector, 0)[:features]
    else:
        weight *= sv.prune(weight, 1 - case.density, vector=case.vector)
    if case.dtype != "int8":
        return sv.pack(weight, vector=case.vector), weight
    quantized = sv.quantize(weight, axis=0)
    return sv.pack(quantized, vector=case.vector), sv.dequantize(quantized)


def product(op: str, w: sv.Weight, x: Any) -> Any:
    return getattr(sv, op)(w=w, x=x, out_dtype="float16")


def product_sets(case: Case, w: sv.Weight, weight: Tensor) -> list[tuple[Any, ...]]:
    """Arguments of `product`, checked."""

    def new_set() -> tuple[str, sv.Weight, Any]:
        x = x_for(case.size, case.op)
        return case.op, copy.deepcopy(w), sv.quantize(x, axis=1) if case.dtype == "int8" else x

    sets = rotate(
        new_set, w.nbytes + case.size[1] * case.size[2] * (1 if case.dtype == "int8" else 2)
    )
    x = sv.dequantize(sets[0][2]) if case.dtype == "int8" else sets[0][2].float()
    check(product(*sets[0]), weight.float() @ x if case.op == "spmm" else x @ weight.float().T)
    return list(sets)


def prepared(cases: list[Case]) -> Iterator[tuple[Case, list[tuple[Any, ...]]]]:
    with ThreadPoolExecutor() as pool:
        weights = list(pool.map(packed, cases))
    for case, (w, weight) in zip(cases, weights, strict=True):
        yield case, product_sets(case, w, weight)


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
    for case, sets in prepared(CASES):
        table.add(
            str(case), device_us(product, sets), {"cuBLAS fp16": dense_us(case.size, case.op)}
        )
    yield table
    if (options.shared / "sparse/dlmc").exists():
        yield csr_table(options)
    else:
        print(f"CSR is left out, since {options.shared} is absent")
