"""The row kernels, beside Inductor's code for the same work and a copy of as many bytes."""

import argparse
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from . import row_kernels
from .report import Table
from .timing import check, device_us, rotate

ROTATION = 64
Arrays = dict[str, Tensor]


@dataclass(frozen=True)
class Work:
    """What comes before the quantization of each token."""

    name: str
    inputs: tuple[str, ...]
    float_outputs: tuple[str, ...]
    ours: Callable[..., None]
    #: Gives the float outputs, and then what is quantized.
    in_torch: Callable[..., tuple[Tensor, ...]]


def _post_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    y = functional.layer_norm(x + residual, x.shape[-1:], weight, bias)
    return y, y


def _pre_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    return total, functional.rms_norm(total, x.shape[-1:], weight, 1e-5)


def _modulated(x: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
    return (functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift,)


PLAIN = Work("no other work", ("x",), (), row_kernels.activate, lambda x: (x,))
GELU = Work(
    "GELU",
    ("x",),
    (),
    functools.partial(row_kernels.activate, activation="gelu"),
    lambda x: (functional.gelu(x),),
)
GATE = Work(
    "SiLU gate",
    ("x", "up"),
    (),
    functools.partial(row_kernels.activate, activation="silu"),
    lambda x, up: (functional.silu(x) * up,),
)
POST_NORM = Work(
    "residual, LayerNorm",
    ("x", "residual", "weight", "bias"),
    ("out",),
    row_kernels.norm,
    _post_norm,
)
PRE_NORM = Work(
    "residual, RMSNorm",
    ("x", "residual", "weight"),
    ("sum_out",),
    functools.partial(row_kernels.norm, rms=True),
    _pre_norm,
)
MODULATED = Work(
    "LayerNorm, scale, shift", ("x", "scale", "shift"), (), row_kernels.norm, _modulated
)

#: The work, tokens, K and type, as in BERT-base, BERT-large, Llama-8B and Flux.
CASES = [
    (POST_NORM, 4096, 768, torch.float16),
    (PLAIN, 4096, 768, torch.float16),
    (PLAIN, 4096, 3072, torch.float16),
    (GELU, 4096, 3072, torch.float16),
    (POST_NORM, 6144, 1024, torch.float16),
    (PLAIN, 6144, 4096, torch.float16),
    (PRE_NORM, 2048, 4096, torch.float16),
    (PLAIN, 2048, 14336, torch.float16),
    (GATE, 2048, 14336, torch.float16),
    (MODULATED, 4608, 3072, torch.bfloat16),
    (PLAIN, 4608, 12288, torch.bfloat16),
    (POST_NORM, 16, 768, torch.float16),
    (PRE_NORM, 1, 4096, torch.float16),
    (PRE_NORM, 16, 4096, torch.float16),
    (PLAIN, 1, 14336, torch.float16),
    (GATE, 16, 14336, torch.float16),
]


def draw(work: Work, tokens: int, depth: int, dtype: torch.dtype) -> Arrays:
    whole = {"x", "residual", "up", *work.float_outputs}
    return {
        name: torch.randn((tokens, depth) if name in whole else depth, dtype=dtype)
        for name in work.inputs + work.float_outputs
    } | {"values": torch.empty(tokens, depth, dtype=torch.int8), "scales": torch.empty(tokens)}


def peer_of(work: Work) -> Callable[..., tuple[Tensor, ...]]:
    def quantized(*inputs: Tensor) -> tuple[Tensor, ...]:
        *floats, y = work.in_torch(*inputs)
        scales = y.float().abs().amax(-1, keepdim=True) / 127
        return *floats, (y.float() / scales).round().to(torch.int8), scales

    torch.compiler.reset()
    return torch.compile(quantized, dynamic=False)


def check_outputs(work: Work, arrays: Arrays, rotation: int | None) -> None:
    work.ours(**arrays, rotation=rotation)
    *floats, y = work.in_torch(*(arrays[name].float() for name in work.inputs))
    for name, expected in zip(work.float_outputs, floats, strict=True):
        check(arrays[name], expected, 0.01)
    got = arrays["values"] * arrays["scales"][:, None]
    check(row_kernels.rotate(got, rotation) if rotation else got, y, 0.02)


def compare(table: Table, work: Work, sets: list[tuple[Arrays]], quick: bool) -> None:
    (first,) = sets[0]
    for rotation in (None, ROTATION):
        check_outputs(work, first, rotation)
    half = sum(array.nbytes for array in first.values()) // 2
    pairs = [[torch.empty(half, dtype=torch.uint8) for _ in range(2)] for _ in sets]
    peers = {"a copy of as many bytes": device_us(Tensor.copy_, pairs)}
    if not quick:
        peer = peer_of(work)
        inputs = [[arrays[name] for name in work.inputs] for (arrays,) in sets]
        peers["Inductor, no rotation"] = device_us(peer, inputs)
    unrotated = device_us(lambda arrays: work.ours(**arrays), sets)
    tokens, depth = first["x"].shape
    table.add(
        f"{work.name}, {tokens:,} × {depth:,}",
        device_us(lambda arrays: work.ours(**arrays, rotation=ROTATION), sets),
        peers,
        {"sievelet, no rotation, µs": f"{unrotated:.1f}"},
    )


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table("Row kernels: what precedes rotating and quantizing, tokens × K", has_mean=True)
    for case in CASES:
        nbytes = sum(array.nbytes for array in draw(*case).values())
        sets = [(arrays,) for arrays in rotate(functools.partial(draw, *case), nbytes)]
        compare(table, case[0], sets, options.quick)
    yield table
