"""How the window of a convolution or a pool moves, from ONNX's attributes."""

from collections.abc import Sequence
from typing import Any

from onnx import NodeProto

from .._values import Dimension
from ._nodes import attribute


def check_image(shape: Sequence[Dimension]) -> None:
    if len(shape) != 4:
        raise ValueError(f"its input has shape {list(shape)}; expected images, [B, C, H, W]")


def numbers_in(node: NodeProto, name: str, default: Sequence[int]) -> list[int]:
    numbers = list(attribute(node, name, default))
    if len(numbers) != len(default):
        raise ValueError(f"{name} is {numbers}; expected {len(default)} numbers, for two axes")
    return numbers


def _same_padding(extent: Dimension, reach: int, stride: int, mode: str) -> tuple[int, int]:
    """Enough for `ceil(extent / stride)` windows. An odd pixel goes after, or with LOWER before."""
    if stride > 1 and not isinstance(extent, int):
        raise ValueError(
            f"auto_pad is {mode} with stride {stride} along an open axis; expected a fixed height "
            "and width, which `inputs` can give"
        )
    last_step = (extent - 1) % stride + 1 if stride > 1 and isinstance(extent, int) else 1
    total = max(0, reach - last_step)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before, total - before


def window_of(node: NodeProto, shape: Sequence[Dimension], size: Sequence[int]) -> dict[str, Any]:
    """The `stride`, `padding` and `dilation` of a window of `size` over images of `shape`."""
    check_image(shape)
    if (given := numbers_in(node, "kernel_shape", size)) != list(size):
        raise ValueError(f"kernel_shape is {given}; expected the weight's, {list(size)}")
    strides, dilations = numbers_in(node, "strides", [1, 1]), numbers_in(node, "dilations", [1, 1])
    mode = attribute(node, "auto_pad", b"").decode() or "NOTSET"
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        axes = zip(shape[2:], size, strides, dilations, strict=True)
        padding = [_same_padding(n, (k - 1) * d + 1, s, mode) for n, k, s, d in axes]
    elif mode in ("NOTSET", "VALID"):
        top, left, bottom, right = (
            numbers_in(node, "pads", [0] * 4) if mode == "NOTSET" else [0] * 4
        )
        padding = [(top, bottom), (left, right)]
    else:
        raise ValueError(f"auto_pad is {mode!r}; expected NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    return {"stride": strides, "padding": padding, "dilation": dilations}


def check_covers_image(node: NodeProto, shape: Sequence[Dimension]) -> None:
    """That an AveragePool is a global one."""
    size = numbers_in(node, "kernel_shape", [1, 1])
    window = window_of(node, shape, size)
    if size != list(shape[2:]) or any(map(any, window["padding"])) or window["dilation"] != [1, 1]:
        raise ValueError(
            f"a kernel of {size} over images of shape {list(shape)} is not supported; expected one "
            "that covers each image once, without padding"
        )
