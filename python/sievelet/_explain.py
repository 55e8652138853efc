"""Which kernels a call would take, and why."""

import inspect
from collections.abc import Callable
from typing import Any

from . import _native
from ._arguments import choice, optional_integer
from ._conv import conv2d, geometry_of, kernel_of
from ._frameworks import framework_of
from ._nms import batched_nms, nms, nms_padded
from ._products import linear, native_arguments, spmm

_OPERATORS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "spmm": spmm,
    "conv2d": conv2d,
    "nms": nms,
    "batched_nms": batched_nms,
    "nms_padded": nms_padded,
}


def _bound(
    op: str | Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Callable[..., Any], dict[str, Any]]:
    operator = choice("op", getattr(op, "__name__", op), _OPERATORS)
    return operator, inspect.signature(operator).bind_partial(*args, **kwargs).arguments


def _product_arguments(operator: Callable[..., Any], given: dict[str, Any]) -> tuple[Any, ...]:
    values, x, steps = native_arguments(given.get("x"), given.get("w"), given.get("epilogue"))
    weight = given["w"]._packed
    arguments = (framework_of(values), operator is spmm, x, weight, given.get("bias"), steps)
    return (*arguments, bool(given.get("transpose_out")))


def _conv_arguments(given: dict[str, Any]) -> tuple[Any, ...]:
    values, x, steps = native_arguments(given.get("x"), given.get("w"), given.get("epilogue"))
    stride, dilation = given.get("stride", 1), given.get("dilation", 1)
    geometry = geometry_of(kernel_of(given["w"]), stride, given.get("padding", 0), dilation)
    return framework_of(values), x, given["w"]._packed, given.get("bias"), steps, geometry


def explain(op: str | Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Describes what `op(*args, **kwargs)` would launch, without running it.

    `op` is `linear`, `spmm`, `conv2d`, `nms`, `batched_nms` or `nms_padded`, or the name of one.
    """
    operator, given = _bound(op, args, kwargs)
    if operator is conv2d:
        return _native.explain_conv2d(*_conv_arguments(given))
    if operator in (linear, spmm):
        return _native.explain_product(*_product_arguments(operator, given))
    boxes = given.get("boxes")
    limits = (optional_integer(name, given.get(name)) for name in ("top_k", "max_out"))
    return _native.explain_nms(framework_of(boxes), boxes, given.get("scores"), *limits)


def candidates(op: str | Callable[..., Any], *args: Any, **kwargs: Any) -> list[_native.Plan]:
    """Every plan that can run a product, in the order that `_native.force_candidate` counts."""
    operator, given = _bound(op, args, kwargs)
    if operator is conv2d:
        return _native.conv2d_plans(*_conv_arguments(given))
    return _native.candidate_plans(*_product_arguments(operator, given))


def planned_size(op: str | Callable[..., Any], *args: Any, **kwargs: Any) -> _native.ProductSize:
    """What the planner is told of a product, beside its weight."""
    return _native.planned_size(*_product_arguments(*_bound(op, args, kwargs)))
