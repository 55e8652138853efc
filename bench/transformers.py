"""Whole models after the default `convert`, against the same models in floats.

Compiling takes far longer than timing. Several processes therefore prepare a model each, and the
models are then timed one at a time.
"""

import argparse
import contextlib
import multiprocessing
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from .architectures import Blocks, Decoding, Diffusion, Whole
from .model_cases import Case, Prepared, prepare
from .report import Table

_BERT = Case(Whole, "BERT-base", 12, 32, 128)
_SPARSE = {"sparsity": 0.75, "vector": 128, "weights": "float16", "min_speedup": 0}
_TWO_FOUR = (("pattern", "2:4"), ("sparsity", 0.5))
#: Compiled, and in CUDA graphs.
WORK = {
    "BERT-base, 32 × 128, padding mask": _BERT,
    "BERT-base, 32 × 128, padding mask, static scales": replace(
        _BERT, conversion=(("activations", "static"),)
    ),
    "BERT-base, 32 × 128, padding mask, float16, 75% sparse": replace(
        _BERT, conversion=tuple(_SPARSE.items())
    ),
    "BERT-large, 4 blocks, 16 × 384": Case(Blocks, "BERT-large", 4, 16, 384),
    "ViT-L/16, 4 blocks, 32 images": Case(Blocks, "ViT-L", 4, 32, 197),
    "Llama-8B, 4 blocks, decoding 1 sequence of 1,024": Case(Decoding, "Llama-8B", 4, 1, 1024),
    "Llama-8B, 4 blocks, decoding 16 sequences of 1,024": Case(Decoding, "Llama-8B", 4, 16, 1024),
    "Llama-8B, 2 blocks, a prompt of 700": Case(Whole, "Llama-8B", 2, 1, 700),
    "Llama-8B, 2 blocks, a prompt of 2,048": Case(Whole, "Llama-8B", 2, 1, 2048),
    "Llama-8B, 2 blocks, a prompt of 16, 2:4": Case(Whole, "Llama-8B", 2, 1, 16, _TWO_FOUR),
    "Llama-8B, 2 blocks, a prompt of 2,048, 2:4": Case(Whole, "Llama-8B", 2, 1, 2048, _TWO_FOUR),
    "Flux, 2 single-stream blocks, 4,608 tokens, bfloat16": Case(
        Diffusion, "Flux", 2, 1, 4608, dtype=torch.bfloat16
    ),
    "DiT of Flux's size, 2 blocks, 4,608 tokens, bfloat16": Case(
        Diffusion, "DiT", 2, 1, 4608, dtype=torch.bfloat16
    ),
    "Qwen3-4B, 2 blocks, 4 prompts of 512": Case(Whole, "Qwen3-4B", 2, 4, 512),
    "Gemma-2B, 2 blocks, 4 prompts of 512": Case(Whole, "Gemma-2B", 2, 4, 512),
    "GPT-2-large, 4 blocks, 8 prompts of 512": Case(Whole, "GPT-2-large", 4, 8, 512),
    "T5-large's encoder, 4 blocks, 16 × 256": Case(Whole, "T5-large", 4, 16, 256),
    "RoBERTa-base, 4 blocks, 16 × 250, no mask": Case(Whole, "RoBERTa-base", 4, 16, 250),
    "MPNet-base, 4 blocks, 32 × 128": Case(Whole, "MPNet-base", 4, 32, 128),
    "ModernBERT-base, 3 blocks, 8 × 512": Case(Whole, "ModernBERT-base", 3, 8, 512),
    "DINOv2-B, 4 blocks, 32 images": Case(Whole, "DINOv2-B", 4, 32, 257),
    "Swin-T, 8 blocks, 32 images": Case(Whole, "Swin-T", 8, 32, 3136),
}

#: Narrow models, which have the least to gain, with batches and their lengths.
NARROW = {
    "MiniLM": [(1, 16), (128, 128)],
    "BERT-base": [(1, 16), (4, 128), (128, 128)],
    "ViT-B": [(1, 197), (64, 197)],
    "Whisper-small": [(1, 1500), (8, 1500)],
}
SIZES = {
    f"{name}, {batch} × {length:,}, {mode}": Case(
        Whole, name, 4, batch, length, compiled=mode == "compiled"
    )
    for name, sizes in NARROW.items()
    for batch, length in sizes
    for mode in ("eager", "compiled")
}
CLOCKS = {"host_us": "", "graph_us": ", CUDA graph"}

#: A work's name, its facts, and those of its peer.
Pair = tuple[str, dict[str, Any], dict[str, Any]]

_ROUNDS = 3
#: A worker's model.
_held: list[Prepared] = []


def _prepare(case: Case) -> dict[str, Any]:
    torch._inductor.config.compile_threads = 1  # other workers have the other cores
    _held[:] = [prepare(case)]
    return _held[0].facts


def _call(method: str) -> Any:
    return getattr(_held[0], method)()


def measure(
    cases: Sequence[Case], clocks: Sequence[str], profiles: bool = False
) -> list[dict[str, Any]]:
    """Each case's facts, with its time by each of `clocks`, the methods of `Prepared`."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pool = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in cases]
        started = [worker.submit(_prepare, case) for worker, case in zip(pool, cases, strict=True)]
        found = [each.result() for each in started]
        for clock in clocks:
            rounds = [[w.submit(_call, clock).result() for w in pool] for _ in range(_ROUNDS)]
            for facts, times in zip(found, zip(*rounds, strict=True), strict=True):
                facts[clock] = statistics.median(times)
        for facts, worker in zip(found, pool, strict=True) if profiles else ():
            facts["profile"] = worker.submit(_call, "profile").result()
    return found


def pairs_of(
    work: dict[str, Case], clocks: Sequence[str], options: argparse.Namespace
) -> Iterator[Pair]:
    names = [name for name in work if re.search(options.work, name)]
    at_once = max(1, options.processes // 2)
    for first in range(0, len(names), at_once):
        group = names[first : first + at_once]
        cases = [case for name in group for case in (work[name], work[name].peer)]
        found = measure(cases, clocks, options.profile)
        yield from zip(group, found[::2], found[1::2], strict=True)


def _notes(ours: dict[str, Any], peer: dict[str, Any]) -> dict[str, str]:
    notes = {"layers converted": ours["converted"]}
    if ours["predicted"]:
        notes["predicted"] = f"{ours['predicted']:.2f}× ({ours['predicted for its size']:.2f}×)"
    if "error" in ours:
        notes["output error"] = f"{ours['error']:.1%}"
    return notes | {"compile time": f"{ours['compile seconds'] / peer['compile seconds']:.2f}×"}


def _kernels(title: str, profile: Sequence[tuple[str, float]]) -> Table:
    table = Table(f"Kernels: {title}")
    for name, microseconds in profile:
        table.add(f"`{name[:100]}`", microseconds, {})
    return table


def work_table(pairs: Iterable[Pair]) -> Table:
    table = Table("Transformers with random weights, in CUDA graphs")
    for name, ours, peer in pairs:
        peers = {"`torch.compile`, float16": peer["graph_us"]}
        table.add(name, ours["graph_us"], peers, _notes(ours, peer))
    return table


def sizes_table(pairs: Iterable[Pair]) -> Table:
    table = Table("Four blocks of narrow models, against float16 in the same mode")
    for name, ours, peer in pairs:
        for clock, suffix in CLOCKS.items():
            peers = {"float16": peer[clock]}
            table.add(name + suffix, ours[clock], peers, {"layers converted": ours["converted"]})
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    work = {name: replace(case, predicts=True) for name, case in WORK.items()}
    pairs = list(pairs_of(work, ["graph_us"], options))
    for name, ours, peer in pairs if options.profile else ():
        yield _kernels(name, ours["profile"])
        yield _kernels(f"{name}, the peer", peer["profile"])
    tables = work_table(pairs), sizes_table(pairs_of(SIZES, list(CLOCKS), options))
    yield from (table for table in tables if table.rows)
