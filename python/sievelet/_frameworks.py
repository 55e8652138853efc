"""Where results and workspaces come from: the framework that the caller's arrays belong to.

A device is the index of a GPU, or -1 for the CPU.
"""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from . import _native
from ._arguments import Array

NO_ONNX = (
    "ONNX has no operators for sievelet's calls and converted layers; expected torch.export. For "
    "sievelet.from_onnx, export the float model"
)


class Framework:
    """numpy, and what the others have in common with it."""

    name = "numpy"
    has_gpu_memory = False
    has_bfloat16 = False

    def empty(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        if dtype == "bfloat16":
            raise TypeError("the result's dtype is bfloat16, which numpy lacks; expected another")
        return np.empty(shape, dtype)

    def empty_channels_last(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        """A `[B, C, H, W]` array whose axes lie in memory in the order B, H, W, C."""
        return self.empty(device, (shape[0], *shape[2:], shape[1]), dtype).transpose(0, 3, 1, 2)

    def stream(self, device: int) -> int:
        return 0

    def lasting_stream(self, device: int) -> Any:
        """The current stream, if holding it keeps it alive, and otherwise None."""
        return None

    def record_stream(self, buffer: Array, stream: Any) -> bool:
        """Has the allocator wait for `stream` before it reuses `buffer`, if it can."""
        return False

    def current_gpu(self) -> int:
        return 0

    def mark_written(self, array: Array) -> None:
        """For an array of the caller's that a call writes to."""

    def finish(self, result: Array) -> Array:
        """A result of `empty` that has been written to, as the caller gets it."""
        return result

    def convert(self, values: Any, device: int, dtype: str) -> Array:
        return np.asarray(values, dtype)

    def exportable(self, array: Any) -> Any:
        """An argument, of any framework, in a form that DLPack takes without waiting."""
        if type(array) is np.ndarray:
            return array
        if hasattr(array, "detach"):
            return array.detach()
        if _root_module(type(array)) == "cupy":
            return array.__dlpack__(stream=-1)
        # nanobind looks for the method on the type alone.
        on_instance = hasattr(array, "__dlpack__") and not hasattr(type(array), "__dlpack__")
        return array.__dlpack__() if on_instance else array


class Torch(Framework):
    name = "torch"
    has_gpu_memory = True
    has_bfloat16 = True

    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        self._is_recording = self._torch._C._is_tracing
        self._device = functools.cache(
            lambda i: self._torch.device("cpu" if i < 0 else f"cuda:{i}")
        )
        self._model = functools.cache(self._new_model)

    def _new_model(self, device: int, dtype: str) -> Array:
        """The quickest way to an empty tensor is from another of its type and device.

        Later calls share it, so no mode that is active now may make it fake or wrap it.
        """
        native = self._torch._C
        with (
            native.DisableTorchFunction(),
            native._DisableTorchDispatch(),
            native._DisableFuncTorch(),
        ):
            return self._torch.empty(
                0, dtype=getattr(self._torch, dtype), device=self._device(device)
            )

    def _source(self, device: int, dtype: str) -> Array:
        if self._is_recording():  # it would keep the allocation, and miss the kernel that fills it
            if "torch.onnx" in sys.modules and self._torch.onnx.is_in_onnx_export():
                raise TypeError(NO_ONNX)
            raise TypeError("torch.jit.trace cannot record sievelet; expected torch.compile")
        return self._model(device, dtype)

    def empty(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        return self._source(device, dtype).new_empty(shape)

    def empty_channels_last(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        _, channels, height, width = shape
        strides = (height * width * channels, 1, width * channels, channels)
        return self._source(device, dtype).new_empty_strided(shape, strides)

    def stream(self, device: int) -> int:
        return int(self._torch._C._cuda_getCurrentRawStream(device))

    def lasting_stream(self, device: int) -> Any:
        stream = self._torch.cuda.current_stream(device)
        is_external = stream.stream_id == stream.cuda_stream != 0
        return None if is_external else stream

    def record_stream(self, buffer: Array, stream: Any) -> bool:
        if is_own := isinstance(stream, self._torch.Stream):
            buffer.record_stream(stream)
        return is_own

    def mark_written(self, array: Array) -> None:
        # Autograd then refuses a backward pass that needs the old values.
        self._torch.autograd.graph.increment_version(array)

    def current_gpu(self) -> int:
        return int(self._torch.cuda.current_device()) if self._torch.cuda.is_available() else 0

    def convert(self, values: Any, device: int, dtype: str) -> Array:
        torch = self._torch
        if isinstance(values, np.ndarray):
            values = values.copy()  # torch takes neither negative strides nor read-only memory
        return torch.as_tensor(values, dtype=getattr(torch, dtype), device=self._device(device))


class CuPy(Framework):
    name = "cupy"
    has_gpu_memory = True

    def __init__(self) -> None:
        self._cupy: Any = sys.modules["cupy"]

    def empty(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        if device < 0:
            return super().empty(device, shape, dtype)
        with self._cupy.cuda.Device(device):
            return self._cupy.empty(shape, dtype)

    def stream(self, device: int) -> int:
        with self._cupy.cuda.Device(device):
            return int(self._cupy.cuda.get_current_stream().ptr)

    def lasting_stream(self, device: int) -> Any:
        with self._cupy.cuda.Device(device):
            stream = self._cupy.cuda.get_current_stream()
        return None if isinstance(stream, self._cupy.cuda.ExternalStream) else stream

    def convert(self, values: Any, device: int, dtype: str) -> Array:
        with self._cupy.cuda.Device(device):
            return self._cupy.asarray(values, dtype)


class Immutable(Framework):
    """JAX, or any other array API library. Results are made here, and handed over once finished."""

    has_bfloat16 = True

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    def empty(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        return _native.new_buffer(device, shape, dtype)

    def empty_channels_last(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        """These libraries have no strides to speak of."""
        return self.empty(device, shape, dtype)

    def finish(self, result: Array) -> Array:
        _native.synchronize(_native.inspect(self, "the result", result)[0])
        return result if self._namespace is None else self._namespace.from_dlpack(result)

    def convert(self, values: Any, device: int, dtype: str) -> Array:
        if self._namespace is None:
            return super().convert(values, device, dtype)
        return self._namespace.asarray(values, dtype=getattr(self._namespace, dtype))


NUMPY = Framework()
_known: dict[type, Framework] = {np.ndarray: NUMPY}


def _root_module(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _recognise(array: Any) -> Framework:
    modules = {_root_module(base) for base in type(array).__mro__}
    if "torch" in modules:
        return Torch()
    if "cupy" in modules:
        return CuPy()
    if "numpy" in modules or not hasattr(array, "__dlpack__"):
        return NUMPY
    if hasattr(array, "__array_namespace__"):
        return Immutable(array.__array_namespace__())
    return Immutable(np if array.__dlpack_device__()[0] == 1 else None)


def framework_named(name: str) -> Framework:
    """Imports it if need be."""
    importlib.import_module(name)
    return {"torch": Torch, "cupy": CuPy, "numpy": lambda: NUMPY}[name]()


def is_traced(array: Any) -> bool:
    """Whether PyTorch is tracing the call, which must then go through `torch.ops.sievelet`."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    try:
        if torch.compiler.is_compiling():
            return bool(torch.is_tensor(array))
        return type(array) is torch._subclasses.FakeTensor
    except AttributeError:  # before PyTorch 2.3
        return False


def framework_of(array: Any) -> Framework:
    try:
        return _known[type(array)]
    except KeyError:
        return _known.setdefault(type(array), _recognise(array))


def device_name(framework: Framework, device: Any) -> str:
    """A name or a `torch.device` as native code takes it. Plain "cuda" is the current GPU."""
    return f"cuda:{framework.current_gpu()}" if str(device) == "cuda" else str(device)
