"""Checks the speed-ups that `convert` predicts, on single layers with their passes over x."""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import sievelet as sv

from .report import Table
from .timing import check, device_us, rotate

FORMATS: dict[str, dict[str, Any]] = {
    "int8": {},
    "int8, 75% sparse": {"sparsity": 0.75},
    "float16, 75% sparse": {"weights": "float16", "sparsity": 0.75},
}
#: N, K, and the axes of x beside K. Three of them make the layer a convolution in NCHW.
LAYERS: list[tuple[int, int, tuple[int, ...]]] = [
    (features, depth, (tokens,))
    for features, depth in [(768, 768), (3072, 768), (768, 3072), (4096, 4096)]
    for tokens in (16, 512, 4096)
]
LAYERS += [(256, 1024, (32, 16, 16)), (2048, 512, (32, 8, 8))]


def layer_us(layer: nn.Module, x: torch.Tensor, weight_bytes: int) -> float:
    sets = rotate(lambda: (copy.deepcopy(layer), x.clone()), weight_bytes + x.nbytes)
    return device_us(lambda module, tokens: module(tokens), sets)


def compare(table: Table, features: int, depth: int, axes: tuple[int, ...], name: str) -> None:
    x = torch.randn(axes[0], depth, *axes[1:], dtype=torch.float16)
    peer = (nn.Linear(depth, features) if len(axes) == 1 else nn.Conv2d(depth, features, 1)).half()
    tokens = x.numel() // depth
    ours, (row,) = sv.torch.convert(
        copy.deepcopy(peer), min_speedup=0, tokens=tokens, compiled=False, **FORMATS[name]
    )
    peer.weight.copy_(ours.float_weight())
    check(ours(x), peer(x), 0.03)
    table.add(
        f"{'1×1 convolution, ' * (len(axes) > 1)}{tokens:,} × {features:,} × {depth:,}, {name}",
        layer_us(ours, x, row.bytes),
        {"PyTorch fp16": layer_us(peer, x, row.original_bytes)},
        f"predicted {row.speedup:.2f}×",
    )


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table("Converted layers alone, rows × N × K")
    with torch.no_grad():
        for features, depth, axes in LAYERS:
            for name in FORMATS:
                compare(table, features, depth, axes, name)
    yield table
