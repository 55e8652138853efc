"""Fused int8 layers, column-vector-sparse layers and non-maximum suppression, on CPU and GPU."""

import importlib as _importlib
import types as _types

from . import _missing, _plugins

with _missing.remedies():
    from . import _native

from . import _pickling  # noqa: F401 (registers with pickle)
from ._conv import conv2d
from ._detect import Detections, detect
from ._epilogue import Epilogue
from ._explain import explain
from ._files import load, save
from ._graph import Graph
from ._nms import batched_nms, box_nms, nms, nms_padded, nms_rotated, onnx_nms, soft_nms
from ._products import linear, spmm
from ._quantize import Quantized, dequantize, quantize
from ._roi_align import roi_align
from ._runtime import devices, set_num_threads
from ._weights import Matrix, Weight, pack, prune, read_matrix
from .onnx._from_onnx import from_onnx

__version__: str = _native.VERSION

__all__ = [
    "Detections",
    "Epilogue",
    "Graph",
    "Matrix",
    "Quantized",
    "Weight",
    "batched_nms",
    "box_nms",
    "conv2d",
    "dequantize",
    "detect",
    "devices",
    "explain",
    "from_onnx",
    "linear",
    "load",
    "nms",
    "nms_padded",
    "nms_rotated",
    "onnx_nms",
    "pack",
    "prune",
    "quantize",
    "read_matrix",
    "roi_align",
    "save",
    "set_num_threads",
    "soft_nms",
    "spmm",
]


def __getattr__(name: str) -> _types.ModuleType:
    if name == "torch":
        with _missing.remedies():
            return _importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_plugins.load = __getattr__
