"""The other ways to compute `relu(x w sx sw + b) + r` in int8."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

Peer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@triton.jit  # type: ignore[untyped-decorator]
def _fused(  # type: ignore[no-untyped-def]
    x, w, x_scale, w_scale, bias, residual, y, tokens, features, depth,  # noqa: ANN001
    TOKENS: tl.constexpr, FEATURES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Eight rows of tiles at a time share their weights in the L2.
    down, across = tl.swizzle2d(
        tl.program_id(0) // tl.cdiv(features, FEATURES),
        tl.program_id(0) % tl.cdiv(features, FEATURES),
        tl.cdiv(tokens, TOKENS),
        tl.cdiv(features, FEATURES),
        8,
    )
    rows = down * TOKENS + tl.arange(0, TOKENS)
    columns = across * FEATURES + tl.arange(0, FEATURES)
    along = tl.arange(0, DEPTH)
    x_tile = x + (rows % tokens)[:, None] * depth + along[None, :]
    w_tile = w + (columns % features)[None, :] * depth + along[:, None]
    sums = tl.zeros((TOKENS, FEATURES), tl.int32)
    for _ in range(depth // DEPTH):
        sums = tl.dot(tl.load(x_tile), tl.load(w_tile), sums, out_dtype=tl.int32)
        x_tile += DEPTH
        w_tile += DEPTH
    values = sums.to(tl.float32) * tl.load(x_scale + rows % tokens)[:, None]
    values *= tl.load(w_scale + columns % features)[None, :]
    values = tl.maximum(values + tl.load(bias + columns % features)[None, :], 0)
    inside = (rows < tokens)[:, None] & (columns < features)[None, :]
    places = rows[:, None] * features + columns[None, :]
    tl.store(y + places, (values + tl.load(residual + places, inside)).to(tl.float16), inside)


def _triton(config: tuple[int, ...], x: Tensor, w: Tensor, *terms: Tensor) -> Tensor:
    *tile, warps, stages = config
    y = torch.empty_like(terms[-1])
    grid = (triton.cdiv(len(x), tile[0]) * triton.cdiv(len(w), tile[1]),)
    _fused[grid](x, w, *terms, y, len(x), *w.shape, *tile, num_warps=warps, num_stages=stages)
    return y


def triton_kernels(tokens: int) -> list[Peer]:
    """Tile sizes, warps and stages to take the best of."""
    few = [(16, 32, 256, 4, 5), (16, 64, 256, 4, 4)]
    some = [(32, 32, 256, 4, 6), (64, 32, 256, 4, 6), (64, 64, 256, 4, 5)]
    many = [(64, 64, 256, 4, 5), (64, 128, 128, 4, 4), (128, 128, 128, 8, 3), (128, 256, 128, 8, 4)]
    configs = few if tokens <= 16 else some if tokens <= 64 else many
    return [functools.partial(_triton, config) for config in configs]


def elementwise(sums: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor, r: Tensor) -> Tensor:
    return (torch.relu(sums * x_scale[:, None] * w_scale + bias) + r).half()


def cublaslt_and_compiled() -> Peer:
    """It refuses 16 tokens or fewer."""
    torch._dynamo.reset()
    compiled = torch.compile(elementwise, dynamic=False)
    return lambda x, w, *terms: compiled(torch._int_mm(x, w.T), *terms)


def cutlass_products(library: Path) -> list[Callable[..., Tensor]]:
    """CUTLASS's product to float16 with no epilogue, once for each of its tiles."""
    loaded = ctypes.CDLL(str(library.resolve()))

    def multiply(tile: int, x: Tensor, w: Tensor, *_: Any) -> Tensor:
        y = torch.empty(len(x), len(w), dtype=torch.half)
        pointers = [tensor.data_ptr() for tensor in (x, w, y)] + [
            torch.cuda.current_stream().cuda_stream
        ]
        if loaded.multiply(tile, len(x), *w.shape, *map(ctypes.c_void_p, pointers)) != 0:
            raise RuntimeError("CUTLASS refused the product")
        return y

    return [functools.partial(multiply, tile) for tile in range(loaded.tiles())]
