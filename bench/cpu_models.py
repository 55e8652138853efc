"""Whole models on the CPU after the default `convert`, eager, against float32.

The cases run in a new process, since PyTorch reads its limits on instructions at start-up.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

import sievelet as sv

from .architectures import Whole
from .model_cases import Case
from .report import Table
from .timing import check
from .vision_models import Network

_STATIC = (("activations", "static"),)
#: A transformer's blocks are alike, so a few stand for all.
WORK = {
    "MiniLM, 1 × 16": Case(Whole, "MiniLM", 6, 1, 16),
    "MiniLM, 32 × 128": Case(Whole, "MiniLM", 2, 32, 128),
    "BERT-base, 1 × 16": Case(Whole, "BERT-base", 12, 1, 16),
    "BERT-base, 2 blocks, 1 × 512": Case(Whole, "BERT-base", 2, 1, 512),
    "BERT-base, 2 blocks, 16 × 128": Case(Whole, "BERT-base", 2, 16, 128),
    "ViT-B, 2 blocks, 1 image": Case(Whole, "ViT-B", 2, 1, 197),
    "ViT-B, 2 blocks, 8 images": Case(Whole, "ViT-B", 2, 8, 197),
    "Whisper-small's encoder, 2 blocks": Case(Whole, "Whisper-small", 2, 1, 1500),
    "ResNet-50, 1 image": Case(Network, "resnet50", 0, 1, 224),
    "ResNet-50, 1 image, static scales": Case(Network, "resnet50", 0, 1, 224, _STATIC),
    "ResNet-50, 8 images, static scales": Case(Network, "resnet50", 0, 8, 224, _STATIC),
}
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
_ROUNDS = 3


@torch.no_grad()
def measure(case: Case, is_avx2: bool) -> tuple[float, float, str]:
    """The median µs of CPU time of the converted model and of the float one, which take turns."""
    sv._native.limit_to_avx2(is_avx2)
    torch.set_num_threads(1)
    sv.set_num_threads(1)
    torch.manual_seed(0)
    peer = case.wrapper(case.model, case.blocks).eval()
    inputs = peer.inputs(case.batch, case.length)
    options = dict(case.conversion or ())
    options |= {"calibration": [inputs]} if options else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "convert changed no layer")
        ours, report = sv.torch.convert(copy.deepcopy(peer), progress=False, **options)
    check(ours(*inputs), peer(*inputs), 0.1)
    times: tuple[list[float], ...] = ([], [])
    for _ in range(_ROUNDS):
        for model, taken in zip((ours, peer), times, strict=True):
            start = time.process_time()
            model(*inputs)
            taken.append((time.process_time() - start) * 1e6)
    converted = f"{sum(row.converted for row in report)} of {len(report)}"
    return statistics.median(times[0]), statistics.median(times[1]), converted


def run(options: argparse.Namespace) -> Iterator[Table]:
    context = multiprocessing.get_context("spawn")
    for is_avx2 in (False, True):
        limit = "both held to AVX2" if is_avx2 else "with every instruction"
        table = Table(f"Converted models, eager, on one thread, {limit}", has_mean=True)
        with (
            mock.patch.dict(os.environ, _AVX2 if is_avx2 else {}),
            ProcessPoolExecutor(1, context) as worker,
        ):
            for name, case in WORK.items():
                ours, peer, converted = worker.submit(measure, case, is_avx2).result()
                table.add(name, ours, {"PyTorch float32": peer}, {"layers converted": converted})
        yield table
