"""Checks the speed-ups that `convert` predicts, on single layers with their passes over x,
and times the host's part of an eager call."""

import argparse
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import sievelet as sv

from .report import Table
from .timing import check, device_us, host_us, rotate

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
_HOST_CALLS = 200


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
        {"predicted": f"{row.speedup:.2f}×"},
    )


class Projections(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x: torch.Tensor) -> Any:
        return self.q(x), self.k(x), self.v(x)


def _call_us(module: nn.Module, x: torch.Tensor) -> float:
    def calls() -> None:
        for _ in range(_HOST_CALLS):
            module(x)

    return host_us(calls, 5) / _HOST_CALLS


def host_table() -> Table:
    """The layers are so small that the GPU waits for the host."""
    table = Table("Eager calls, by the host's clock")
    for name, peer in {"a layer": nn.Linear(768, 768), "q, k and v": Projections(768)}.items():
        peer.half()
        for tokens, activations in itertools.product((1, 128), ("dynamic", "static")):
            x = torch.randn(1, tokens, 768, dtype=torch.float16)
            ours, _ = sv.torch.convert(
                copy.deepcopy(peer), "int8", activations, calibration=[x], min_speedup=0
            )
            check(ours(x)[0], peer(x)[0], 0.03)
            work = f"{name}, {tokens} × 768 × 768, {activations}"
            table.add(work, _call_us(ours, x), {"PyTorch fp16": _call_us(peer, x)})
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table("Converted layers alone, rows × N × K")
    with torch.no_grad():
        for features, depth, axes in LAYERS:
            for name in FORMATS:
                compare(table, features, depth, axes, name)
        host = host_table()
    yield table
    yield host
