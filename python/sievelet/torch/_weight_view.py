"""What a converted layer shows to code that reads its `weight`."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

if TYPE_CHECKING:
    from ._layers import PackedLayer


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    """`functional.linear` on the packed weight, if that is what `weight` stands for."""
    if isinstance(weight, WeightView) and weight.layer.is_plain_linear:
        return weight.layer.multiply(input, bias)
    return None


class WeightView(Tensor):
    """A read-only tensor with the float weight's shape, type and device, but no memory.

    `functional.linear` runs it packed. Any other operator gets the matrix built for that one call.
    """

    layer: "PackedLayer"

    def __new__(cls, layer: "PackedLayer") -> "WeightView":
        view: WeightView = Tensor._make_wrapper_subclass(
            cls, layer.weight_shape, dtype=layer.dtype, device=layer.device
        )
        view.layer = layer
        return view

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView({self.layer.stored.packed!r})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and (result := _linear(*args, **kwargs)) is not None:
            return result
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__deepcopy__):
            return func(args[0].layer.float_weight(), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return WeightView(args[0].layer)
        if func._schema.is_mutable and isinstance(args[0], WeightView):
            raise TypeError(f"{func} writes to the weight of a converted layer, which is read-only")
        warnings.warn(
            "a converted layer's weight is read as a float matrix, which is rebuilt at each use; "
            "if the model's forward does that, name the layer in skip",
            stacklevel=1,
        )
        args, kwargs = tree_map_only(WeightView, lambda w: w.layer.float_weight(), (args, kwargs))
        return func(*args, **(kwargs or {}))
