"""Handing back the pages of a mapped checkpoint that have been read."""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from ._walk import local_of

_PAGE = mmap.PAGESIZE


def _mappings_of(files: Iterable[str]) -> Iterator[range]:
    names = set(map(os.path.realpath, files))
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, *_, name = line.split(maxsplit=5)
        if name in names:
            yield range(*(int(address, 16) for address in span.split("-")))


def release_pages(files: Iterable[str], kept: Iterable[Tensor]) -> None:
    """transformers keeps every shard mapped until all are loaded, and what it has read counts as
    the process's memory. A page that is dropped is read again if needed, but would lose a write, so
    those under the `kept` tensors stay."""
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    on_host = [tensor for tensor in map(local_of, kept) if tensor.is_cpu]
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in on_host)
    for mapping in _mappings_of(files):
        start = mapping.start
        for first, last in [*(s for s in spans if s[0] in mapping), (mapping.stop, mapping.stop)]:
            if (size := first // _PAGE * _PAGE - start) > 0:
                advise(start, size, mmap.MADV_DONTNEED)
            start = max(start, -(-last // _PAGE) * _PAGE)
