"""Whether a layer's own `forward` computes what its base class's does, judged by running it."""

import inspect
import itertools
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
#: The type of a layer's result: that of its input, that of its weight, or always the same one.
ResultType = Literal["input", "weight"] | torch.dtype

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.mv, _aten.convolution}
_COPIES = {_aten._to_copy, _aten.clone, _aten._unsafe_view, _aten.add, _aten.add_}


class _NotLinearError(Exception):
    pass


class _OnlyLinear(TorchDispatchMode):
    """Allows products, sums, views and float casts. Trial inputs alone would miss a wide clamp, or
    a factor that happens to be 1."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _PRODUCTS:
            # The meta device does not check this.
            if len({arg.dtype for arg in args if isinstance(arg, Tensor)}) > 1:
                raise RuntimeError("the operands differ in type")
        elif not func.is_view and func.overloadpacket not in _COPIES:
            raise _NotLinearError
        if kwargs.get("dtype") not in (None, *FLOATS):
            raise _NotLinearError
        return func(*args, **kwargs)


def _stand_in(module: nn.Module, **attributes: Any) -> Any:
    """A shallow copy, so that a trial changes nothing in `module`."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | attributes)
    return copy


def _input_shape(module: Any) -> tuple[int, ...]:
    if hasattr(module, "kernel_size"):
        return (2, module.in_channels, *[3] * len(module.kernel_size))
    return (2, 3, module.nx if hasattr(module, "nx") else module.in_features)


def _holds_more(module: nn.Module) -> bool:
    if any(isinstance(p, nn.UninitializedParameter) for p in module.parameters()):
        return True
    takes_more = len(inspect.signature(module.forward).parameters) != 1
    more = module._parameters.keys() - {"weight", "bias"} or module._buffers or module._modules
    return takes_more or bool(more) or "forward" in vars(module)


def result_type(module: nn.Module) -> ResultType | None:
    """The rule by which `forward` casts, or None if it does more than a product and casts.

    It needs no values, so the module may be on the meta device.
    """
    if _holds_more(module):
        return None
    rules: set[ResultType] = {"input", "weight", *FLOATS}
    has_run = False
    with torch.inference_mode(False), torch.no_grad():
        for given, held in itertools.product(FLOATS, FLOATS):
            parameters = {
                name: None if p is None else torch.empty(p.shape, dtype=held, device="meta")
                for name, p in module._parameters.items()
            }
            x = torch.empty(_input_shape(module), dtype=given, device="meta")
            try:
                with _OnlyLinear():
                    dtype = (
                        _stand_in(module, _parameters=parameters, training=False).forward(x).dtype
                    )
            except _NotLinearError:
                return None
            except Exception:  # these types do not go together, or the result is no tensor
                continue
            has_run = True
            rules &= {dtype, *["input"] * (dtype == given), *["weight"] * (dtype == held)}
    ranked: tuple[ResultType, ...] = ("input", "weight", *FLOATS)
    return next((rule for rule in ranked if has_run and rule in rules), None)


def agrees_with_base(module: Any, base: Any) -> bool:
    """Whether `forward` gives the base class's values, to 16-bit rounding."""
    weight, generator = module.weight, torch.Generator().manual_seed(0)

    def random(*shape: int) -> Any:
        return torch.randn(shape, generator=generator, device="cpu").to(weight)

    with torch.inference_mode(False), torch.no_grad():
        x = random(*_input_shape(module))
        # A bias as large as the product, since one of zeros could be left out unseen.
        bias = module.bias
        if bias is not None:
            bias = random(*bias.shape) * weight[:16].float().std().nan_to_num().item()
            bias *= (weight.numel() / bias.numel()) ** 0.5
        trial = _stand_in(module, _parameters={"weight": weight, "bias": bias}, training=False)
        plain = object.__new__(base)
        vars(plain).update(vars(trial))
        expected = plain.forward(x).float()
        try:
            with _OnlyLinear():
                found = trial.forward(x)
        except Exception:
            return False
        if found.shape != expected.shape:
            return False
        return bool((found.float() - expected).norm() <= 0.01 * expected.norm())
