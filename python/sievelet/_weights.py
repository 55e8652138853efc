"""Reading, pruning and packing weights."""

import copy
import sys
import warnings
from typing import Any, Literal

import numpy as np

from . import _native
from ._arguments import Array, DTypeLike, PathLike, check_path, dtype_name, integer, real
from ._frameworks import NUMPY, Framework, device_name, framework_of
from ._quantize import Quantized, unwrap
from ._streams import StreamUses, handle_of

Vector = int | Literal["auto"]
Pattern = Literal["2:4"] | None
_AUTO = -1
_DENSE = 0


class Matrix:
    """A sparse float32 matrix on the host, from `read_matrix`."""

    __slots__ = ("_matrix",)

    def __init__(self, matrix: _native.Matrix) -> None:
        self._matrix = matrix

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self._matrix.shape

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return self._matrix.nnz

    def to_dense(self) -> Array:
        """The matrix as a numpy array, with its zeros."""
        return self._matrix.to_dense(NUMPY)

    def __repr__(self) -> str:
        return f"Matrix(shape={self.shape}, nnz={self.nnz})"


def _as_parameter(packed: _native.Weight, buffer: Array | None) -> Any:
    """A weight's own bytes, where PyTorch is in use and can reach them.

    The compiler takes a parameter's size as fixed, and CUDA graphs read it where it lies.
    """
    torch = sys.modules.get("torch")
    if torch is None or (packed.device != "cpu" and not torch.cuda.is_available()):
        return None
    if buffer is None:
        buffer = torch.from_dlpack(_native.bytes_of(packed))
    if not isinstance(buffer, torch.Tensor):
        return None
    if not isinstance(buffer, torch.nn.Parameter):
        buffer = torch.nn.Parameter(buffer, False)
    if not hasattr(buffer, "plain"):
        buffer.plain = buffer.detach()  # for `torch.export`; one, for all weights in this buffer
    return buffer


class Weight:
    """An immutable `[N, K]` matrix or `[N, C, R, S]` filter for one device, from `pack`."""

    __slots__ = (
        "_buffer",
        "_framework",
        "_layout",
        "_nbytes",
        "_packed",
        "_shape",
        "_streams",
        "_tensor",
    )

    def __init__(self, packed: _native.Weight, buffer: Array | None, framework: Framework) -> None:
        self._packed = packed
        self._buffer = buffer
        self._framework = framework
        self._nbytes = packed.nbytes  # less for one of several in a buffer
        # What a traced graph takes. The tracer cannot call native code, so these are made ahead.
        self._shape = packed.shape
        self._layout = _native.layout_of(packed)
        self._tensor = _as_parameter(packed, buffer)
        # Freeing memory that is not a framework's waits for the whole device.
        kind, _, index = packed.device.partition(":")
        is_lent = kind == "cuda" and buffer is not None
        self._streams = StreamUses(buffer, int(index)) if is_lent else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that was packed."""
        return self._shape

    @property
    def dtype(self) -> str:
        """The name of the values' type, such as "int8"."""
        return self._packed.dtype

    @property
    def device(self) -> str:
        """The device that it was packed for, such as "cpu" or "cuda:0"."""
        return self._packed.device

    @property
    def pattern(self) -> Pattern:
        """The string "2:4" for a weight in that pattern, and otherwise None."""
        return "2:4" if self._packed.is_two_four else None

    @property
    def vector(self) -> int | None:
        """The height of a strip: 1 for CSR, and None for a dense or a 2:4 weight."""
        return self._packed.vector or None

    @property
    def density(self) -> float:
        """The share of the matrix that its pattern keeps."""
        return self._packed.density

    @property
    def rotation(self) -> int | None:
        """The block size of its Hadamard rotation, or None. A product rotates a float x too."""
        return self._packed.rotation or None

    @property
    def nbytes(self) -> int:
        """The size of the packed weight in bytes."""
        return self._nbytes

    def to_dense(self, *, gate: bool = False) -> Any:
        """The values that were packed, or the gate's: an array, or a `Quantized` along axis 0."""
        values, *grid = map(self._framework.finish, self._packed.to_dense(self._framework, gate))
        return Quantized(values, grid[0], grid[1], 0, self.rotation) if grid else values

    def record_stream(self, stream: Any) -> None:
        """Keeps the memory, once the weight is dropped, until the work then on `stream` is done.

        Calls do this themselves, but not on an external stream nor in compiled code.
        """
        handle_of(stream)
        if self._streams is not None:
            self._streams.add(stream)

    def __copy__(self) -> "Weight":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        if self._buffer is None:
            return self
        buffer = copy.deepcopy(self._buffer, memo)
        buffer[-1].item()  # kernels read a weight early, so the copy must be complete
        copied = Weight(self._packed.relocated(self._framework, buffer), buffer, self._framework)
        copied._nbytes = self._nbytes
        return copied

    def __repr__(self) -> str:
        pattern = f"vector={self.vector}, density={self.density:.3g}" if self.vector else "dense"
        pattern = self.pattern or pattern
        if self.rotation:
            pattern += f", rotation={self.rotation}"
        gate = ", gated" if self._packed.has_gate else ""
        return f"Weight(shape={self.shape}, {self.dtype}, {pattern}{gate}, on {self.device})"


def _vector(vector: Vector) -> int:
    if isinstance(vector, str) and vector == "auto":
        return _AUTO
    if isinstance(vector, str) or integer("vector", vector, bits=32) < 1:
        raise ValueError(f"vector is {vector!r}; expected 'auto' or a power of two from 1 to 128")
    return int(vector)


def is_two_four(pattern: Pattern) -> bool:
    if pattern is not None and not (isinstance(pattern, str) and pattern == "2:4"):
        raise ValueError(f"pattern is {pattern!r}; expected '2:4', or None for column vectors")
    return pattern is not None


def read_matrix(path: PathLike, *, vector: int = 1) -> Matrix:
    """Reads a `.smtx`, `.mtx` or `.npy` file.

    A pattern reads as ones. `vector=V` repeats each entry down V rows.
    """
    check_path(path)
    return Matrix(_native.read_matrix(path, integer("vector", vector, bits=32)))


def is_missed(sparsity: float, reached: float) -> bool:
    return abs(reached - sparsity) > 0.01


def pruned(
    weight: Array,
    sparsity: float,
    vector: Vector,
    scores: Array | None,
    aligned: bool,
    pattern: Pattern = None,
) -> tuple[Array, float]:
    """The mask of `prune`, and the sparsity that it reaches."""
    framework = framework_of(weight)
    mask, reached = _native.prune(
        framework, weight, sparsity, _vector(vector), scores, aligned, is_two_four(pattern)
    )
    return framework.finish(mask), reached


def prune(
    weight: Array,
    sparsity: float | None = None,
    *,
    pattern: Pattern = None,
    vector: Vector = "auto",
    scores: Array | None = None,
    aligned: bool = True,
) -> Array:
    """A boolean mask of the column vectors of `weight` to keep, in the pattern that runs fastest.

    A vector is worth the sum of its `scores`, by default the squared weights. `aligned=False`
    leaves the columns free. It warns if the pattern misses `sparsity` by more than one point.
    `pattern="2:4"` keeps the best two of every four entries of a row, and needs no `sparsity`.
    """
    if sparsity is None and is_two_four(pattern):
        sparsity = 0.5
    sparsity = real("sparsity", sparsity)
    mask, reached = pruned(weight, sparsity, vector, scores, bool(aligned), pattern)
    if pattern is None and is_missed(sparsity, reached) and 0 not in weight.shape:
        warnings.warn(f"prune reached sparsity {reached:.4g}, not {sparsity:.4g}", stacklevel=2)
    return mask


def _is_sparse(weight: Any) -> bool:
    return hasattr(weight, "tocoo") or str(getattr(weight, "layout", "")).startswith("torch.sparse")


def _from_sparse(weight: Any, rounds: bool) -> _native.Matrix:
    """A scipy or PyTorch sparse matrix."""
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected [N, K]")
    if "complex" in str(weight.dtype):
        raise TypeError(f"weight is {weight.dtype}; expected a real type")
    if hasattr(weight, "tocoo"):
        entries = weight.tocoo()
        rows, columns, values = entries.row, entries.col, entries.data.astype(np.float64)
    else:
        entries = weight.detach().cpu().to_sparse_coo().coalesce()
        rows, columns = entries.indices().numpy()
        values = entries.values().double().numpy()
    if not rounds and not np.array_equal(values.astype(np.float32), values, equal_nan=True):
        raise TypeError(f"weight is {weight.dtype}; expected float32, or a dtype to round it to")
    return _native.matrix_from_coordinates(
        weight.shape[0], weight.shape[1], rows.astype(np.int64), columns.astype(np.int64), values
    )


def pack(
    weight: Any,
    *,
    vector: Vector | None = "auto",
    pattern: Pattern = None,
    gate: Any = None,
    dtype: DTypeLike | None = None,
    device: Any = None,
) -> Weight:
    """Lays out an `[N, K]` array, `Quantized`, `Matrix`, or scipy or PyTorch sparse matrix.

    `vector` is detected from the zeros, or None for dense, 1 for CSR, or the height of a strip.
    `pattern="2:4"` takes a weight with at most two nonzeros in every four columns of a row.
    `gate` is a second projection, for `Epilogue.gate`. No value changes unless `dtype` asks.
    An `[N, C, R, S]` `Quantized` becomes the weight of `conv2d`. Its 2:4 pattern runs along C.
    """
    values, native = unwrap("weight", weight)
    framework = framework_of(values)
    if isinstance(weight, Matrix):
        native = weight._matrix
    elif _is_sparse(weight):
        native = _from_sparse(weight, rounds=dtype is not None)
        if dtype is None and str(weight.dtype).endswith("float16"):
            dtype = weight.dtype
        if device is None and getattr(weight, "is_cuda", False):
            device = weight.device
    packed, buffer = _native.pack(
        framework,
        native,
        _DENSE if vector is None else _vector(vector),
        gate.to_dense() if isinstance(gate, Matrix) else unwrap("gate", gate)[1],
        None if dtype is None else dtype_name(dtype),
        None if device is None else device_name(framework, device),
        is_two_four(pattern),
    )
    return Weight(packed, buffer, framework)
