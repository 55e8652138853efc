"""Batch norms that are folded into the convolution before them."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._edits import Edits
from ._walk import CONVOLUTIONS, named_modules

#: The buffer that marks a norm as folded, in a `state_dict` and in files.
FOLDED = "folded"
_USUAL_EPS = 1e-5


class Affine(NamedTuple):
    """What a norm does to each channel in eval mode, in float32."""

    factor: Tensor
    shift: Tensor


def _identity_values(norm: nn.Module) -> dict[str, float]:
    eps = getattr(norm, "eps", _USUAL_EPS)
    return {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1 - eps}


class FoldedNorm(nn.Module):
    """Stands for a batch norm whose work a convolution has taken over.

    It keeps the norm's keys, with the values of an identity, so folding it again changes nothing.
    Modules inside it, such as timm's activations, still run.
    """

    norm_class: type[nn.Module]

    def forward(self, input: Tensor) -> Tensor:
        for child in self.children():
            input = child(input)
        return input

    def extra_repr(self) -> str:
        return self.norm_class.__name__

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if prefix + FOLDED in state or f"{prefix}running_var" not in state:
            super()._load_from_state_dict(state, prefix, *arguments)
        else:
            arguments[-1].append(
                f"{prefix}running_var is that of a batch norm, which is folded in this model; "
                "expected the state_dict of a converted model, loaded into the whole model"
            )


def _recast(module: nn.Module, kind: type[nn.Module]) -> Any:
    """A module of another class with the same contents, in tables of its own."""
    made = object.__new__(kind)
    for name, value in vars(module).items():
        vars(made)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    return made


def copy_without_hooks(module: nn.Module, shared: Iterable[Any] = ()) -> Any:
    memo: dict[int, Any] = {id(each): each for each in shared}
    for each in module.modules():
        memo[id(each._forward_hooks)], memo[id(each._forward_pre_hooks)] = {}, {}
    return copy.deepcopy(module, memo)


def folded(norm: nn.Module) -> FoldedNorm:
    made: FoldedNorm = _recast(norm, FoldedNorm)
    made.norm_class = type(norm)
    for name, value in _identity_values(norm).items():
        if (old := getattr(norm, name, None)) is not None:
            new = torch.full_like(old.detach(), value)
            is_parameter = isinstance(old, nn.Parameter)
            setattr(made, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
    made.register_buffer(FOLDED, torch.ones((), dtype=torch.bool, device=new.device))
    return made


def unfolded(norm: FoldedNorm) -> nn.Module:
    """One of the original class, whose values are still those of an identity."""
    made: nn.Module = _recast(norm, norm.norm_class)
    del vars(made)["norm_class"], made._buffers[FOLDED]
    return made


def is_batch_norm(module: nn.Module) -> bool:
    """Libraries each have a frozen one of their own, so it is known by its buffers."""
    if isinstance(module, FoldedNorm | torch.jit.ScriptModule):
        return False
    statistics = [module._buffers.get(name) for name in ("running_mean", "running_var")]
    return all(type(each) is Tensor and each.dim() == 1 for each in statistics)


def affine_of(norm: nn.Module, rank: int) -> Affine | None:
    """Found by trial on inputs with `rank` axes. None if the norm does anything else than scale
    and shift each channel and then run the modules inside it."""
    try:
        whole = copy_without_hooks(norm)
        whole.to("cpu", torch.float64).eval()
        bare = _recast(whole, type(whole))
        bare._modules = {name: nn.Identity() for name in whole._modules}
        shape = (3, len(whole.running_mean), *[2] * (rank - 2))
        generator = torch.Generator().manual_seed(0)
        x = 4 * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        shift = bare(torch.zeros_like(x))
        factor = bare(torch.ones_like(x)) - shift
        first = (slice(1), slice(None), *[slice(1)] * (rank - 2))
        factor, shift = factor[first], shift[first]
        if not torch.allclose(folded(whole)(x * factor + shift), whole(x), atol=1e-6):
            return None
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError):
        return None
    return Affine(factor.flatten().float(), shift.flatten().float())


def adopt_folds(edits: Edits, has: Callable[[str], bool]) -> None:
    """Folds or unfolds each norm as a checkpoint has it, and gives or takes the convolutions'
    biases that come with that. `has` says whether the checkpoint holds a key."""
    modules: Any = [(f"{name}." if name else "", m) for name, m in named_modules(edits.model)]
    has_changed = False
    for prefix, module in modules:
        if has(prefix + FOLDED) and is_batch_norm(module):
            edits.replace(module, folded(module))
        elif isinstance(module, FoldedNorm) and has(f"{prefix}running_var") > has(prefix + FOLDED):
            edits.replace(module, unfolded(module))
        else:
            continue
        has_changed = True
    for prefix, module in modules if has_changed else ():
        is_stored = has(f"{prefix}weight") or has(f"{prefix}weight.header")
        if not isinstance(module, CONVOLUTIONS) or not is_stored:
            continue
        if not has(f"{prefix}bias"):
            edits.put(module._parameters, "bias", None)
        elif module.bias is None:
            like: Any = {"dtype": module.weight.dtype, "device": module.weight.device}
            edits.put(
                module._parameters, "bias", nn.Parameter(torch.zeros(module.out_channels, **like))
            )
