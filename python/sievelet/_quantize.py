"""Quantized arrays, and the ways to and from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native, _plugins
from ._arguments import Array, DTypeLike, dtype_name, integer, number_or_array
from ._frameworks import Framework, framework_of, is_traced

Axis = int | Sequence[int] | None
#: A `Quantized` as native code takes it: values, scale, zero point, axes, and any rotation.
Parts = tuple[Any, ...]


def block_of(rotation: int | None) -> int:
    """A rotation as native code takes it, which checks the rest."""
    if rotation is None:
        return 0
    block = integer("rotation", rotation, bits=32)
    if block == 0:
        raise ValueError("rotation is 0; expected None, or a power of two from 2 to 512")
    return block


def with_rotation(parts: Parts, block: int) -> Parts:
    return (*parts[:4], block) if block else parts


def axes_of(axis: Axis, shape: Sequence[object]) -> tuple[int, ...]:
    if axis is None:
        return ()
    given = [integer("axis", one) for one in (axis if isinstance(axis, Sequence) else [axis])]
    axes = tuple(one % len(shape) for one in given if -len(shape) <= one < len(shape))
    if len(set(axes)) != len(given):
        raise ValueError(f"axis is {axis}; expected distinct axes of shape {list(shape)}")
    return axes


def scale_on(device: int, framework: Framework, scale: Any) -> Any:
    scale = number_or_array(scale)
    if isinstance(scale, int | float):
        return scale
    if not isinstance(scale, list | tuple):
        _native.inspect(framework, "scale", scale)
    return framework.convert(scale, device, "float32")


def zero_point_on(device: int, framework: Framework, zero_point: Any, dtype: str) -> Any:
    zero_point = number_or_array(zero_point)
    if isinstance(zero_point, int | float):
        return zero_point
    if isinstance(zero_point, list | tuple):
        zero_point = np.asarray(zero_point)
    given = _native.inspect(framework, "zero_point", zero_point)[2]
    if given not in (dtype, "int32", "int64"):
        raise TypeError(f"zero_point is {given}; expected {dtype}, int32 or int64")
    if isinstance(zero_point, np.ndarray) and zero_point.size:
        limits = np.iinfo(dtype)
        if zero_point.min() < limits.min or zero_point.max() > limits.max:
            raise ValueError(
                f"zero_point runs from {zero_point.min()} to {zero_point.max()}; "
                f"expected {limits.min} to {limits.max} for {dtype}"
            )
    return framework.convert(zero_point, device, dtype if given == dtype else "int32")


def check_byte_type(name: str, dtype: str) -> None:
    if dtype not in ("int8", "uint8"):
        raise TypeError(f"{name} is {dtype}; expected int8 or uint8")


class Quantized:
    """int8 or uint8 `values` that stand for `(values - zero_point) * scale`.

    `scale` and `zero_point` are numbers, or arrays with an entry for each position along `axis`.
    That may be a tuple: `(0, 1)` is per token in `[B, S, K]`. `rotation` says that the values are
    already rotated, as `quantize` describes.
    """

    __slots__ = ("_axis", "_parts")

    def __init__(
        self,
        values: Array,
        scale: Any = 1.0,
        zero_point: Any = 0,
        axis: Axis = None,
        rotation: int | None = None,
    ) -> None:
        self._axis = axis
        block = block_of(rotation)
        if is_traced(values):
            check_byte_type("values", dtype_name(values.dtype))
            grid = _plugins.torch_tracing.grid_on(values.device, scale, zero_point)
            self._parts: Parts = with_rotation((values, *grid, axes_of(axis, values.shape)), block)
            return
        framework = framework_of(values)
        device, shape, dtype = _native.inspect(framework, "values", values)
        check_byte_type("values", dtype)
        parts = (
            values,
            scale_on(device, framework, scale),
            zero_point_on(device, framework, zero_point, dtype),
            axes_of(axis, shape),
        )
        self._parts = with_rotation(parts, block)
        _native.check_quantized(framework, self._parts)

    @classmethod
    def _trusting(cls, parts: Parts, axis: Axis, block: int = 0) -> "Quantized":
        quantized = cls.__new__(cls)
        quantized._axis = axis
        quantized._parts = with_rotation(parts, block)
        return quantized

    @property
    def values(self) -> Array:
        """The array of int8 or uint8."""
        return self._parts[0]

    @property
    def scale(self) -> Any:
        """A number, or an array with an entry for each position along `axis`."""
        return self._parts[1]

    @property
    def zero_point(self) -> Any:
        """The value that stands for 0: a number, or an array like `scale`."""
        return self._parts[2]

    @property
    def axis(self) -> Axis:
        """The axis or axes along which `scale` and `zero_point` vary, or None."""
        return self._axis

    @property
    def rotation(self) -> int | None:
        """The block size of the Hadamard rotation along the last axis, or None."""
        return self._parts[4] if len(self._parts) > 4 else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        return tuple(self.values.shape)

    def __repr__(self) -> str:
        rotated = f", rotation={self.rotation}" if self.rotation else ""
        facts = f"shape={self.shape}, dtype={self.values.dtype}, axis={self.axis}{rotated}"
        return f"Quantized({facts})"


def unwrap(name: str, operand: Any) -> tuple[Array, Any]:
    """The array in an array or a `Quantized`, and the form in which native code takes either."""
    if isinstance(operand, Quantized):
        return operand._parts[0], operand._parts
    if type(operand) is tuple:
        raise TypeError(f"{name} is a tuple; expected an array or a Quantized")
    return operand, operand


def quantized_parts(
    x: Array, scale: Any, zero_point: Any, axis: Axis, dtype: str, symmetric: bool, block: int = 0
) -> Parts:
    framework = framework_of(x)
    device, shape, _ = _native.inspect(framework, "x", x)
    axes = axes_of(axis, shape)
    dynamic = scale is None
    if dynamic:
        groups = tuple(shape[one] for one in axes)
        scale = framework.empty(device, groups, "float32")
        middle = 0 if dtype == "int8" else 128
        zero_point = middle if symmetric else framework.empty(device, groups, dtype)
    else:
        scale = scale_on(device, framework, scale)
        zero_point = zero_point_on(device, framework, zero_point, dtype)

    values = framework.empty(device, shape, dtype)
    _native.quantize(framework, x, (values, scale, zero_point, axes, block), dynamic)
    if dynamic:
        scale = framework.finish(scale)
        zero_point = zero_point if symmetric else framework.finish(zero_point)
    return framework.finish(values), scale, zero_point, axes


def quantize(
    x: Array,
    scale: Any = None,
    zero_point: Any = None,
    *,
    axis: Axis = None,
    dtype: DTypeLike = "int8",
    symmetric: bool = True,
    rotation: int | None = None,
) -> Quantized:
    """`saturate(round_half_even(x / scale) + zero_point)`.

    Without `scale`, it is computed from `x` on its device, for the whole or along `axis`.
    `dtype="uint8", symmetric=False` is then ONNX's DynamicQuantizeLinear.

    `rotation=64` first multiplies each block of 64 along the last axis by a normalized Hadamard
    matrix, which spreads outliers over their block. `dequantize` undoes it, and a `Weight` packed
    from the result makes `linear` rotate x to match.
    """
    block = block_of(rotation)
    dtype = dtype_name(dtype)
    check_byte_type("dtype", dtype)
    if scale is None and zero_point is not None:
        raise ValueError("zero_point is given without a scale; expected both, or neither")
    zero_point = 0 if zero_point is None else zero_point
    if is_traced(x):
        arguments = (x, scale, zero_point, axes_of(axis, x.shape), dtype, bool(symmetric))
        parts = _plugins.torch_tracing.quantize(*arguments, *([block] if block else []))
    else:
        parts = quantized_parts(x, scale, zero_point, axis, dtype, symmetric, block)
    return Quantized._trusting(parts, axis, block)


def dequantize(q: Quantized, dtype: DTypeLike = "float32") -> Array:
    """`(q.values - q.zero_point) * q.scale`, with any rotation undone."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q is a {type(q).__name__}; expected a Quantized")
    if is_traced(q.values):
        return _plugins.torch_tracing.dequantize(q._parts, dtype_name(dtype))
    framework = framework_of(q.values)
    return framework.finish(_native.dequantize(framework, q._parts, dtype_name(dtype)))
