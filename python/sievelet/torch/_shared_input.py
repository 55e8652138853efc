"""Quantizing an input once for the sibling layers that read it, in eager mode.

A layer cannot know who reads its input next, so the siblings learn that from the previous call of
their parent: a layer that was followed keeps its quantized input for as many followers.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native


def _circumstances(x: Tensor) -> tuple[Any, ...]:
    """What must be unchanged for a quantized copy of `x` to be right, and ready in time."""
    where: tuple[int, ...] = ()
    if x.is_cuda:
        device = x.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device)
        is_capturing = torch._C._cuda_isCurrentStreamCapturing()
        where = (stream, is_capturing and _native.capture_id(device, stream))
    elif not x.untyped_storage().resizable():
        return (object(),)  # numpy shares this memory, and its writes change no version
    return (x._version, x.data_ptr(), threading.get_ident(), *where)


class _Reading:
    """One tensor, and the layers that have read it one after another."""

    __slots__ = ("__weakref__", "circumstances", "form", "quantized", "readers", "tensor")

    def __init__(self, x: Tensor, layer: int, form: Any) -> None:
        self.tensor = weakref.ref(x)
        self.readers = [layer]
        self.form = form
        self.quantized: Any = None
        self.circumstances: tuple[Any, ...] = ()

    def keep(self, x: Tensor, quantized: Any, circumstances: tuple[Any, ...]) -> None:
        """Holds the copy no longer than `x` lives, should a follower not come."""
        reading = weakref.ref(self)

        def drop(_: Any) -> None:
            if (alive := reading()) is not None:
                alive.quantized = None

        self.tensor = weakref.ref(x, drop)
        self.circumstances = circumstances
        self.quantized = quantized


class SharedInput:
    """Held by each layer of one parent. A race between threads costs only a second quantization."""

    def __init__(self) -> None:
        self._last: _Reading | None = None
        #: By the id of a layer, how many others last read the same tensor after it.
        self._followers: dict[int, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInput, ()

    def quantized(self, x: Tensor, layer: int, form: Any, quantize: Callable[[Tensor], Any]) -> Any:
        """`quantize(x)`, or None if no other layer has or wants that. Layers of an equal `form`
        quantize alike."""
        if x.is_inference():
            return None  # it has no version, so a change in place would go unseen
        last = self._last
        if last and last.tensor() is x and last.form == form and layer not in last.readers:
            quantized, first, count = last.quantized, last.readers[0], len(last.readers)
            last.readers.append(layer)
            if count >= self._followers.get(first, 0):
                self._followers[first], last.quantized = count, None
            is_current = quantized is not None and last.circumstances == _circumstances(x)
            return quantized if is_current else None
        if last:
            self._followers[last.readers[0]] = len(last.readers) - 1
        reading = self._last = _Reading(x, layer, form)
        if not self._followers.get(layer):
            return None
        circumstances, quantized = _circumstances(x), quantize(x)
        reading.keep(x, quantized, circumstances)
        return quantized
