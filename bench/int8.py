"""The fused int8 layer, `relu(x w sx sw + b) + r` to float16."""

import argparse
import copy
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import sievelet as sv

from . import int8_peers
from .report import Table
from .timing import check, device_us, rotate, without_default_device

Size = tuple[int, int, int]

LAYERS = [
    (1, 4096, 4096),
    (16, 14336, 4096),
    (128, 4096, 4096),
    (300, 1024, 12544),
    (1000, 1024, 12544),
    (384, 3072, 768),
    (4096, 3072, 768),
    (4096, 768, 3072),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
]
SWEEP = [(rows, 4096, 4096) for rows in (2, 7, 16, 33, 64, 100, 257, 1000, 2049)]


def name_of(size: Size) -> str:
    return " × ".join(map(str, size))


def bytes_of(size: Size) -> int:
    tokens, features, depth = size
    return (tokens + features) * depth + 4 * tokens * features


def random_terms(size: Size) -> tuple[Tensor, ...]:
    """x, w, their scales, the bias and the residual."""
    tokens, features, depth = size
    x, w = (
        torch.randint(-127, 128, (rows, depth), dtype=torch.int8) for rows in (tokens, features)
    )
    scales = (torch.rand(tokens) / 99, torch.rand(features) / 99)
    return x, w, *scales, torch.rand(features), torch.randn(tokens, features, dtype=torch.half)


def exact_sums(x: Tensor, w: Tensor) -> Tensor:
    return (x.double() @ w.double().T).float()


def layer_sets(terms: list[tuple[Tensor, ...]], zero_points: str = "") -> list[tuple[Any, ...]]:
    """Arguments of `sv.linear`, checked. `zero_points` names those of x and w that get them."""

    def quantized(name: str, values: Tensor, scale: Tensor) -> tuple[sv.Quantized, Tensor]:
        if name not in zero_points:
            return sv.Quantized(values, scale, axis=0), values
        zero = torch.randint(100, 156, scale.shape, dtype=torch.uint8)
        unsigned = values.view(torch.uint8)
        return sv.Quantized(unsigned, scale, zero, axis=0), unsigned.short() - zero[:, None]

    weight, centred_w = quantized("w", terms[0][1], terms[0][3])
    w = sv.pack(weight, vector=None)
    sets: list[tuple[Any, ...]] = []
    for x, _, x_scale, _, bias, residual in terms:
        activations, centred_x = quantized("x", x, x_scale)
        sets.append((activations, copy.deepcopy(w), bias, sv.Epilogue().relu().add(residual)))
        if len(sets) == 1:
            expected = int8_peers.elementwise(exact_sums(centred_x, centred_w), *terms[0][2:])
            check(layer(*sets[0]), expected)
    return sets


def layer(*arguments: Any) -> Any:
    return sv.linear(*arguments, out_dtype="float16")


def peers_for(size: Size) -> list[int8_peers.Peer]:
    kernels = int8_peers.triton_kernels(size[0])
    return kernels if size[0] <= 16 else [*kernels, int8_peers.cublaslt_and_compiled()]


def compile_peers(size: Size) -> None:
    """Fills Triton's and Inductor's caches, which many processes can do at once."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with torch.device("cuda"):
        terms = random_terms(size)
        for peer in peers_for(size):
            peer(*terms)


def peer_times(
    size: Size, terms: list[tuple[Tensor, ...]], options: argparse.Namespace
) -> dict[str, float]:
    tokens, features, depth = size
    halves = rotate(
        lambda: torch.randn(tokens + features, depth, dtype=torch.half), 2 * bytes_of(size)
    )
    times = {
        "cuBLAS fp16, bare": device_us(
            torch.nn.functional.linear, [h.split([tokens, features]) for h in halves]
        )
    }
    sums = exact_sums(*terms[0][:2])
    if not options.quick:
        peers = peers_for(size)
        for peer in peers:
            check(peer(*terms[0]), int8_peers.elementwise(sums, *terms[0][2:]), 2e-3)
        times["Triton or cuBLASLt, fused"] = min(device_us(peer, terms) for peer in peers)
    if options.cutlass:
        products = int8_peers.cutlass_products(options.cutlass)
        for product in products:
            check(product(*terms[0]), sums / 4096)
        times["CUTLASS, bare"] = min(device_us(product, terms) for product in products)
    return times


def epilogue_costs(options: argparse.Namespace) -> Table:
    table = Table("int8: the cost of the work around the product")
    size = (4096, 4096, 4096)
    terms = rotate(lambda: random_terms(size), bytes_of(size))
    sets = layer_sets(terms)
    heavy: list[Any] = [
        (*s[:3], sv.Epilogue().gelu().add(t[-1]).quantize(0.05))
        for s, t in zip(sets, terms, strict=True)
    ]
    x, w, bias, _ = sets[0]
    floats = sv.linear(x, w, bias, sv.Epilogue().gelu().add(terms[0][-1]))
    check(sv.linear(*heavy[0]).values, sv.quantize(floats, 0.05).values, 0)
    bare = {"sievelet, bare": device_us(layer, [s[:2] for s in sets])}
    if options.cutlass:
        bare["CUTLASS, bare"] = min(
            device_us(p, terms) for p in int8_peers.cutlass_products(options.cutlass)
        )
    table.add(
        f"bias, GELU, residual, requantize; {name_of(size)}", device_us(sv.linear, heavy), bare
    )

    source = torch.empty(1 << 30, dtype=torch.uint8)
    bytes_per_us = 2 * source.nbytes / device_us(torch.empty_like(source).copy_, [(source,)])
    size = (16, 14336, 4096)
    ours = device_us(layer, layer_sets(rotate(lambda: random_terms(size), bytes_of(size))))
    table.add(name_of(size), ours, {"a copy of as many bytes": bytes_of(size) / bytes_per_us})
    for tokens in (16, 8192):
        size = (tokens, 64, 4096)
        w = layer_sets([random_terms(size)])[0][1]
        xs = rotate(lambda: torch.randn(size[0], 4096, dtype=torch.half), tokens * 8192)  # noqa: B023
        both = device_us(layer, [(x, w) for x in xs])
        ours = both - device_us(layer, [(sv.quantize(x, axis=0), w) for x in xs[:1]])
        table.add(
            f"quantizing {tokens} × 4096 float16",
            ours,
            {"a copy of as many bytes": tokens * 4096 * 3 / bytes_per_us},
        )
    return table


def host_times() -> Table:
    table = Table("int8: host time of a call from Python, each with a row count never seen")
    x, weight, x_scale, w_scale, bias, residual = random_terms((600, 1024, 1024))
    w = sv.pack(sv.Quantized(weight, w_scale, axis=0))
    calls = [
        (sv.Quantized(x[:n], x_scale[:n], axis=0), sv.Epilogue().relu().add(residual[:n]))
        for n in range(600, 0, -1)
    ]
    times = []
    with without_default_device():
        for activations, epilogue in calls:
            start = time.perf_counter()
            sv.linear(activations, w, bias, epilogue, out_dtype="float16")
            times.append(time.perf_counter() - start)
    table.add("1 to 600 × 1024 × 1024, with its allocation", statistics.median(times) * 1e6, {})
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    if not options.quick:
        with multiprocessing.get_context("spawn").Pool(min(10, os.cpu_count() or 1)) as pool:
            pool.map(compile_peers, LAYERS + SWEEP, chunksize=1)
    fused = Table("int8: the fused layer, rows × N × K", has_mean=True)
    unsigned = Table("uint8, with zero points on `x`", has_mean=True)
    both = Table("uint8, with zero points on `x` and on the weight", has_mean=True)
    for size in sorted(LAYERS + SWEEP):
        terms = rotate(lambda: random_terms(size), bytes_of(size))  # noqa: B023
        ours = device_us(layer, layer_sets(terms))
        fused.add(name_of(size), ours, peer_times(size, terms, options))
        for table, zero_points in ((unsigned, "x"), (both, "xw")) if size in LAYERS else ():
            table.add(
                name_of(size),
                device_us(layer, layer_sets(terms, zero_points)),
                {"symmetric int8": ours},
            )
    yield from (fused, unsigned, both, epilogue_costs(options), host_times())
