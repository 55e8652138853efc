"""Finding a model's layers, and which of them can be converted."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ._subclasses import FLOATS, ResultType, agrees_with_base, result_type

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
#: Hooks that compute a module's `weight` from other parameters before each call.
WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
_WRAPPED = "_orig_mod"


class Converted(nn.Module):
    """A layer that is converted already. It is still an instance of the class that it replaced."""


@dataclass(eq=False)
class Layer:
    """One weight, and the modules that multiply by it."""

    names: list[str]
    modules: list[Any]
    #: Why it stays as it is, if it does.
    reason: str | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def matrix(self) -> Tensor:
        return matrix_of(self.modules[0]).detach()

    @property
    def has_bias(self) -> bool:
        return all(module.bias is not None for module in self.modules)

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.modules[0], CONVOLUTIONS)

    @property
    def is_spatial(self) -> bool:
        return is_spatial(self.modules[0])


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def is_compiled_wrapper(module: nn.Module) -> bool:
    return _WRAPPED in module._modules


def named_modules(model: nn.Module, *, every_name: bool = False) -> list[tuple[str, nn.Module]]:
    """As the method, but names are the same whether or not `torch.compile` has wrapped a module."""
    return [
        (".".join(part for part in name.split(".") if part != _WRAPPED), module)
        for name, module in model.named_modules(remove_duplicate=not every_name)
        if not is_compiled_wrapper(module)
    ]


def _kind(module: nn.Module) -> type[nn.Module] | None:
    if isinstance(module, Converted):
        return None
    for base in type(module).__mro__:
        # GPT-2's Conv1D is known by name, so that transformers need not be installed.
        is_conv1d = base.__name__ == "Conv1D" and base.__module__.startswith("transformers")
        if is_conv1d or base is nn.Linear or base in CONVOLUTIONS:
            return base
    return None


def is_transposed(module: nn.Module) -> bool:
    """Whether the module is a Conv1D, whose weight is `[K, N]`."""
    return _kind(module) not in (None, nn.Linear, *CONVOLUTIONS)


def is_spatial(module: Any) -> bool:
    """Whether it is a convolution that is more than a product at each of some positions."""
    if not isinstance(module, CONVOLUTIONS):
        return False
    pads = not isinstance(module.padding, str) and any(module.padding)
    return pads or max(module.kernel_size) > 1


def strided(x: Tensor, stride: tuple[int, ...]) -> Tensor:
    """The positions that a 1×1 convolution reads."""
    steps: tuple[Any, ...] = (..., *(slice(None, None, step) for step in stride))
    return x if max(stride) == 1 else x[steps]


def packed_shape(module: Any) -> tuple[int, ...]:
    """That of the packed weight which stands for the module's."""
    if stored := vars(module).get("stored") if isinstance(module, Converted) else None:
        return tuple(stored.packed.shape)
    return tuple((module.weight if is_spatial(module) else matrix_of(module)).shape)


def matrix_of(module: Any) -> Tensor:
    """The weight as `[N, K]`. That is a view, unless the module `is_spatial`."""
    weight: Tensor = module.weight
    return weight.T if is_transposed(module) else weight.flatten(1)


def refresh_weights(module: nn.Module) -> None:
    """Brings up to date the weights that hooks compute."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WEIGHT_HOOKS):
            hook(module, ())


def has_own_forward(module: nn.Module, base: type[nn.Module]) -> bool:
    return any(
        name in vars(module) or getattr(type(module), name, None) is not getattr(base, name, None)
        for name in ("forward", "_conv_forward")
    )


def matches(name: str, glob: str) -> bool:
    """Whether `glob` names the module `name`, or one that holds it."""
    return name == glob or fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def globs_of(argument: str, globs: Any) -> list[str]:
    if globs is None:
        return []
    listed = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    if not all(isinstance(glob, str) for glob in listed):
        raise TypeError(f"{argument} is {globs!r}; expected name globs, such as ['*.lm_head']")
    return listed


def warn_of_unmatched(model: nn.Module, stacklevel: int, **arguments: Iterable[str]) -> None:
    """`stacklevel` counts from the caller."""
    names = [name for name, _ in named_modules(model, every_name=True)]
    for argument, globs in arguments.items():
        for glob in globs:
            if not any(matches(name, glob) for name in names):
                message = f"{argument} has {glob!r}, which matches no module"
                warnings.warn(message, stacklevel=stacklevel + 1)


def overrides_forward(module: nn.Module) -> bool:
    kind = _kind(module)
    return kind is not None and has_own_forward(module, kind)


def result_type_of(module: nn.Module) -> ResultType | None:
    """None for a subclass whose `forward` does more than its base class's and casts."""
    return result_type(module) if overrides_forward(module) else "input"


def form_obstacle(module: Any, *, allows_own_forward: bool = True) -> str | None:
    """Why no packed layer can stand for this module, whatever its weight holds."""
    kind = _kind(module)
    if kind is None:
        return f"it is a {type(module).__name__}"
    # One that pads by its input's size would pass a trial on some inputs.
    may_have_forward = allows_own_forward and not is_spatial(module)
    if has_own_forward(module, kind) and not (may_have_forward and result_type(module)):
        return _own_forward(module)
    if kind in CONVOLUTIONS:
        if module.groups != 1:
            kind_of = ", so it is depthwise" if module.groups == module.in_channels else ""
            return f"it has {module.groups} groups{kind_of}"
        if kind is not nn.Conv2d and is_spatial(module):
            return f"it is a {kind.__name__} with padding or a kernel above 1"
    return None


def _own_forward(module: nn.Module) -> str:
    return f"{type(module).__name__} has its own forward"


def _value_obstacle(module: nn.Module) -> str | None:
    differs = overrides_forward(module) and not agrees_with_base(module, _kind(module))
    return _own_forward(module) if differs else None


def _weight_obstacle(weight: Tensor) -> str | None:
    if isinstance(weight, nn.UninitializedParameter):
        return "its weight is not initialized yet"
    if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided:
        return "its weight is not a plain tensor"
    if weight.dtype not in FLOATS:
        return f"its weight is {weight.dtype}"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weight is on {weight.device}"
    return "its weight is empty" if weight.numel() == 0 else None


def local_of(tensor: Tensor) -> Tensor:
    """What this rank holds of a `DTensor`."""
    return getattr(tensor, "_local_tensor", tensor)


def address_of(tensor: Tensor) -> Any:
    tensor = local_of(tensor)
    has_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.device, tensor.data_ptr()) if has_memory and tensor.data_ptr() else id(tensor)


def has_plain_weight(module: nn.Module) -> bool:
    return "weight" in module._parameters and not parametrize.is_parametrized(module)


def survey(model: nn.Module, skip: Iterable[str] = ()) -> list[Layer]:
    """Every linear layer and convolution, with the reason for those that must stay as they are."""
    skip = list(skip)
    names: dict[Any, list[str]] = defaultdict(list)
    for name, module in named_modules(model, every_name=True):
        names[module].append(name)
    owners: dict[Any, list[nn.Module]] = defaultdict(list)
    for module in names:
        for parameter in module.parameters(recurse=False):
            owners[address_of(parameter)].append(module)
    inside_attention = {m.out_proj for m in names if isinstance(m, nn.MultiheadAttention)}

    layers: dict[Any, Layer] = {}
    for module in filter(_kind, names):
        refresh_weights(module)
        if any(matches(name, glob) for name in names[module] for glob in skip):
            reason: str | None = "skipped"
        elif module in inside_attention:
            reason = "its attention module reads the weight"
        else:
            reason = form_obstacle(module) or _weight_obstacle(module.weight)
            reason = reason or _value_obstacle(module)
        key = module
        if reason is None and has_plain_weight(module):
            key = (address_of(module.weight), module.weight.shape, module.weight.stride())
            key += (_kind(module), is_spatial(module))
        layer = layers.setdefault(key, Layer([], [], reason))
        layer.names.append(names[module][0])
        layer.modules.append(module)

    for layer in layers.values():
        if layer.reason is None and has_plain_weight(layer.modules[0]):
            sharers = owners[address_of(layer.modules[0].weight)]
            if others := [module for module in sharers if module not in layer.modules]:
                layer.reason = f"tied to {names[others[0]][0]}, which stays as it is"
    return list(layers.values())
