"""What a converted layer shows to code that reads its `weight`."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from ._layers import PackedLayer


def refuse_write(*_: Any) -> NoReturn:
    """Packing the changed weight anew would not do: a change below half an int8 step, as most of
    an adapter's is, would round away."""
    raise TypeError(
        "a converted layer's weight is read-only; change it, or merge adapters, before converting"
    )


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    """`functional.linear` on the packed weight, if that is what `weight` stands for."""
    if isinstance(weight, WeightView) and weight.part is None and weight.layer.is_plain_linear:
        return weight.layer.multiply(input, bias)
    return None


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that an operator writes to."""
    formal = func._schema.arguments
    given = dict(zip((one.name for one in formal), args, strict=False)) | kwargs
    written = [given.get(one.name) for one in formal if one.alias_info and one.alias_info.is_write]
    return tree_leaves(written)


class WeightView(Tensor):
    """A read-only tensor with the float weight's shape, type and device, but no memory.

    `functional.linear` runs it packed. Any other operator gets the matrix built for that one call.
    Views of it are read-only too, since a write to that matrix would be lost.
    """

    layer: "PackedLayer"
    #: Tells the initializers of transformers to pass over it.
    _is_hf_initialized = True
    #: The values of a view, such as a slice or the transpose. None for the weight itself.
    part: Tensor | None

    def __new__(cls, layer: "PackedLayer", part: Tensor | None = None) -> "WeightView":
        view: WeightView
        if part is None:
            view = Tensor._make_wrapper_subclass(
                cls, layer.weight_shape, dtype=layer.dtype, device=layer.device
            )
        else:
            view = Tensor._make_wrapper_subclass(
                cls, part.shape, part.stride(), dtype=part.dtype, device=part.device
            )
        view.layer, view.part = layer, part
        return view

    # PyTorch answers a TypeError within `w += x` by trying `w = w + x`, which would lose the write.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = refuse_write
    __ifloordiv__ = __imod__ = __ipow__ = refuse_write  # type: ignore[assignment]

    def _floats(self) -> Tensor:
        return self.layer.float_weight() if self.part is None else self.part

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView({self.layer.stored.packed if self.part is None else self.part!r})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and (result := _linear(*args, **kwargs)) is not None:
            return result
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if not isinstance(args[0], WeightView) or args[0].part is not None:
                refuse_write()
            return args[0].layer.assign_weight(args[1])
        if func in (Tensor.tolist, Tensor.__deepcopy__):
            return func(args[0]._floats(), *args[1:], **kwargs)
        if func in (Tensor.numpy, Tensor.__array__):
            array = func(args[0]._floats(), *args[1:], **kwargs)
            array.flags.writeable = False
            return array
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]

        def view(part: Tensor | None) -> "WeightView":
            with torch.inference_mode(first.is_inference()):  # a view is of its base's kind
                return WeightView(first.layer, part)

        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return view(first.part)
        if any(isinstance(tensor, WeightView) for tensor in _written(func, args, kwargs)):
            refuse_write()
        if any(isinstance(a, WeightView) and a.part is None for a in tree_leaves((args, kwargs))):
            warnings.warn(
                "a converted layer's weight is read as a float matrix, which is rebuilt at each "
                "use; if the model's forward does that, name the layer in skip",
                stacklevel=1,
            )
        args, kwargs = tree_map_only(WeightView, WeightView._floats, (args, kwargs))
        result = func(*args, **kwargs)
        if not isinstance(first, WeightView):
            return result
        is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
        return tree_map_only(Tensor, lambda t: view(t) if is_alias(t, args[0]) else t, result)
