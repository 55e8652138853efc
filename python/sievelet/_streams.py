"""Keeping a weight's memory until every stream that reads it is done."""

import sys
from typing import Any

from . import _native
from ._arguments import Array
from ._frameworks import Framework, framework_of


def handle_of(stream: Any) -> int:
    """The `cudaStream_t` of a PyTorch or CuPy stream, or of any with `__cuda_stream__`."""
    for name in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream is a {type(stream).__name__}; expected a PyTorch or CuPy stream")


class StreamUses(dict[int, Any]):
    """The streams that have read a framework's GPU buffer, each with what keeps it alive.

    An allocator reuses freed memory at once for work on the stream that allocated it, so work on
    any other must end first. A stream maps to None if there is nothing left to do for it here.
    """

    __slots__ = ("_buffer", "_device")

    def __init__(self, buffer: Array, device: int) -> None:
        self._buffer = buffer
        self._device = device
        self[framework_of(buffer).stream(device)] = None

    def add(self, stream: Any) -> None:
        allocator_waits = framework_of(self._buffer).record_stream(self._buffer, stream)
        self[handle_of(stream)] = None if allocator_waits else stream

    def add_current(self, framework: Framework) -> None:
        """For the stream of a call. An external one may be destroyed before the buffer is."""
        if (stream := framework.lasting_stream(self._device)) is None:
            self[framework.stream(self._device)] = None
        else:
            self.add(stream)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        for handle, stream in self.items():
            if stream is not None and not is_finalizing():
                _native.drain(self._device, handle)
