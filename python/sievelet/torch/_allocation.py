"""The operators' results, allocated as Inductor's own code allocates: past the dispatcher.

Without CUDA graphs a small model waits for the host, and `new_empty` takes longer than all the
rest of an operator's call. No mode or tracer can see inside an operator, so none misses these.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for

from .._frameworks import Torch
from ._calls import DTYPES

_GUARDS: Any = torch._C._dynamo.guards
_row_major = functools.lru_cache(maxsize=1024)(make_contiguous_strides_for)


def _empty_strided(
    device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Any:
    if device < 0:
        return _GUARDS._empty_strided_cpu(shape, strides, dtype)
    if device == torch._C._cuda_getDevice():
        return _GUARDS._empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{device}")


def new_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """As the tensor's method, which still serves the fake and meta tensors of a tracer."""
    if type(like) is not Tensor or like.is_meta:
        return like.new_empty(shape, dtype=dtype)
    shape = tuple(shape)
    return _empty_strided(like.get_device(), shape, _row_major(shape), dtype)


class _InOperator(Torch):
    def empty(self, device: int, shape: tuple[int, ...], dtype: str) -> Any:
        return _empty_strided(device, shape, _row_major(shape), DTYPES[dtype])


#: The framework for native calls that an operator's kernel makes.
IN_OPERATOR = _InOperator()
