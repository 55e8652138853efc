"""How long one kernel takes on a GPU or on one core of the processor, in microseconds."""

import functools

import torch

from .. import _native
from .._arguments import dtype_name

#: What one more kernel adds to a stream or a CUDA graph.
_LAUNCH_MICROSECONDS = 2.0
#: A pass's rate as a share of the memory's peak, and the same where its bytes stay in the L2.
_FROM_MEMORY, _FROM_L2 = 0.8, 1.15

#: Of one core. A model's weights are too large for its caches.
_CPU_BYTES_PER_MICROSECOND = 8_000.0
# The planner gives every CPU product one rate. These are times against that, with 32-byte vectors,
# from BERT's shapes on a Sapphire Rapids.
_FLOAT32, _DOT_PRODUCTS, _WIDENED, _STRIPS = 2.1, 0.63, 1.5, 2.0

_planned = functools.lru_cache(maxsize=4096)(_native.product_microseconds)


def pass_microseconds(device: torch.device, moved_bytes: float) -> float:
    if device.type != "cuda":
        return moved_bytes / _CPU_BYTES_PER_MICROSECOND
    peak = _native.gpu_bytes_per_microsecond(device.index)
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    share = _FROM_L2 if 2 * moved_bytes <= l2_bytes else _FROM_MEMORY
    return float(_LAUNCH_MICROSECONDS + moved_bytes / (peak * share))


def _cpu_abilities() -> tuple[int, bool]:
    """The bytes of a vector, and whether there are int8 dot products."""
    has = torch.cpu.get_capabilities().get
    vector_bytes = 64 if has("avx512_f") else 32 if has("avx2") else 16
    return vector_bytes, any(map(has, ("avx512_vnni", "avx_vnni", "dot")))


def _half_slowdown(dtype: torch.dtype) -> float:
    """PyTorch's 16-bit products on this processor, against its float32 ones."""
    has = torch.cpu.get_capabilities().get
    if has("amx_bf16" if dtype == torch.bfloat16 else "amx_fp16"):
        return 1 / 6
    if has("avx512_bf16") or has("bf16") if dtype == torch.bfloat16 else has("fp16_arith"):
        return 1 / 1.5
    return 4.0


def float_microseconds(
    device: torch.device, dtype: torch.dtype, features: int, depth: int, tokens: int
) -> float:
    """A dense product, as PyTorch runs it."""
    index = device.index if device.type == "cuda" else -1
    time: float = _native.float_microseconds(index, dtype_name(dtype), features, depth, tokens)
    if device.type == "cuda":
        return time
    time *= _FLOAT32 * 32 / _cpu_abilities()[0]
    time *= 1 if dtype == torch.float32 else _half_slowdown(dtype)
    return time + pass_microseconds(device, features * depth * dtype.itemsize)


def product_microseconds(
    device: torch.device,
    dtype: str,
    size: tuple[int, int, int],
    vector: int,
    density: float,
    transposes: bool,
    epilogue: tuple[int, int],
    two_four: bool = False,
) -> float:
    """One of the library's. `size` is N, K and the tokens. `epilogue` is its instructions and its
    bytes for each result."""
    index = device.index if device.type == "cuda" else -1
    pattern = {"two_four": True} if two_four and device.type == "cuda" else {}  # else it is dense
    time: float = _planned(index, dtype, *size, vector, density, transposes, *epilogue, **pattern)
    if device.type == "cuda":
        return time
    vector_bytes, has_dot_products = _cpu_abilities()
    if vector or dtype != "int8":
        time *= _STRIPS * 32 / vector_bytes
    elif has_dot_products:
        time *= _DOT_PRODUCTS * 32 / vector_bytes
    else:
        time *= _WIDENED * 32 / min(vector_bytes, 32)  # AVX-512 alone gains nothing here
    weight_bytes = size[0] * size[1] * density * getattr(torch, dtype).itemsize
    return time + pass_microseconds(device, weight_bytes)
