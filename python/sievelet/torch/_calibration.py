"""Running a model on calibration inputs, and what is gathered about its layers' inputs."""

import contextlib
import copy
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from .._progress import progress
from ._walk import CONVOLUTIONS, is_compiled_wrapper, strided

#: The tokens kept of each input, on which rescalings are tried and errors measured.
SAMPLE_TOKENS = 256


class Driver:
    """A function that runs the model in its own way. It stands in the place of one batch."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.takes_model = _accepts(function, 1) and not _accepts(function, 0)
        if isinstance(function, nn.Module) or not (self.takes_model or _accepts(function, 0)):
            raise TypeError(
                f"calibration is {function!r:.60}; expected a function of the model or of nothing"
            )

    def __call__(self, model: nn.Module) -> Any:
        return self.function(model) if self.takes_model else self.function()


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def _snapshot(batch: Any) -> Any:
    """A copy of a batch's arrays, which a loader may refill for the next batch."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        if isinstance(leaf, UserDict | SimpleNamespace) or is_dataclass(type(leaf)):
            return copy.deepcopy(leaf)
        return _snapshot(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return tree_map(copied, batch)


def batches_of(calibration: Any) -> list[Any]:
    """The inputs as a list, since they are run more than once. A lone input counts as one."""
    if isinstance(calibration, Tensor | Mapping):
        return [calibration]
    if isinstance(calibration, nn.Module) or (
        callable(calibration) and not isinstance(calibration, Iterable)
    ):
        return [Driver(calibration)]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration is a {type(calibration).__name__}; expected an iterable of model inputs, "
            "or a function that runs the model"
        )
    is_held = type(calibration) in (list, tuple)
    batches = list(calibration if is_held else map(_snapshot, calibration))
    if not batches:
        raise ValueError("calibration is empty; expected at least one model input, or None")
    return batches


def run(model: nn.Module, batch: Any) -> Any:
    """Calls the model with a mapping as keywords, a tuple or list as arguments, or one argument."""
    if isinstance(batch, Driver):
        return batch(model)
    args: tuple[Any, ...] = (batch,)
    kwargs, manner = {}, "the one argument"
    if isinstance(batch, Mapping):
        args, kwargs, manner = (), dict(batch), f"the keywords {list(batch)}"
    elif isinstance(batch, tuple | list):
        args, manner = tuple(batch), f"{len(batch)} arguments"
    # Inputs may wait on the host for a model that is on a GPU.
    devices = (getattr(module, "device", None) for module in model.modules())
    device = next((p.device for p in model.parameters()), None) or next(filter(None, devices), None)
    # What was made in inference mode can take part in a backward pass only as a copy.
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.to(device, copy=t.is_inference()), (args, kwargs)
    )
    try:
        return model(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"calibration holds a {type(batch).__name__}, and with that as {manner} the model "
            f"fails: {error}"
        ) from error


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, but for the nested tensors that PyTorch's encoder would then pass its layers."""
    modes = [(module, module.training) for module in model.modules()]
    nesting: list[Any] = [m for m in model.modules() if vars(m).get("use_nested_tensor")]
    try:
        model.eval()
        for encoder in nesting:
            encoder.use_nested_tensor = False
        # Compiled code would not call the hooks that watch the layers.
        is_compiled = any(m._compiled_call_impl or is_compiled_wrapper(m) for m, _ in modes)
        with torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for encoder in nesting:
            encoder.use_nested_tensor = True


def first_argument(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


def by_token(module: nn.Module, x: Tensor) -> Tensor:
    """A layer's input as `[..., K]`."""
    if isinstance(module, CONVOLUTIONS):
        return strided(x, module.stride).movedim(-len(module.stride) - 1, -1)
    return x


class Statistics:
    """What is known of one input's channels, over all calibration tokens, in float32."""

    def __init__(self, depth: int, device: torch.device, with_hessian: bool) -> None:
        self.tokens = 0
        zeros = torch.zeros(depth, dtype=torch.float32, device=device)
        #: The range of each channel, with 0 in it.
        self.low, self.high = zeros.clone(), zeros.clone()
        #: The means of x, of its squares, and of its outer product with itself.
        self.mean, self.power = zeros.clone(), zeros.clone()
        self.hessian = zeros.new_zeros(depth, depth) if with_hessian else None
        self.sample = zeros.new_zeros(0, depth)
        self._draws = torch.empty(0, device="cpu")
        self._generator = torch.Generator().manual_seed(0)

    @staticmethod
    def nbytes(depth: int, with_hessian: bool) -> int:
        return 4 * depth * (SAMPLE_TOKENS + depth * with_hessian)

    def add(self, x: Tensor) -> None:
        """`x` is `[T, K]`."""
        if not len(x):
            return
        x = x.float()
        self.tokens += len(x)
        share = len(x) / self.tokens
        self.low = torch.minimum(self.low, x.amin(0))
        self.high = torch.maximum(self.high, x.amax(0))
        self.mean.lerp_(x.mean(0), share)
        self.power.lerp_(x.square().mean(0), share)
        if self.hessian is not None:
            self.hessian.addmm_(x.T, x, beta=1 - share, alpha=1 / self.tokens)
        # Each token draws a number and the highest stay, which is a uniform sample of them all.
        draws = torch.rand(len(x), generator=self._generator, device="cpu")
        draws, best = draws.topk(min(SAMPLE_TOKENS, len(x)))
        draws = torch.cat([self._draws, draws])
        self._draws, kept = draws.topk(min(SAMPLE_TOKENS, len(draws)))
        self.sample = torch.cat([self.sample, x[best]])[kept]

    def is_finite(self) -> bool:
        return bool(self.power.isfinite().all())


class _Enough(BaseException):
    """Ends a run of the model early. It is no `Exception`, which the model might catch."""


def real_tokens(x: Tensor, mask: Any) -> Tensor:
    """`[T, K]`, without the padding that a Hugging Face `attention_mask` marks."""
    if isinstance(mask, Tensor) and mask.shape == x.shape[:-1] and not mask.is_floating_point():
        return x[mask.to(x.device) != 0]
    return x.reshape(-1, x.shape[-1])


def collect(
    model: nn.Module,
    batches: Sequence[Any],
    watched: Mapping[nn.Module, Statistics],
    stop_at: Iterable[nn.Module] = (),
    shows_progress: bool = False,
) -> None:
    """Adds the inputs of the `watched` modules to their statistics.

    Each run ends when it reaches a module in `stop_at`.
    """
    mask: Any = None

    def note_mask(module: nn.Module, args: Any, kwargs: Any) -> None:
        """A function hides its inputs, so the mask is the last that any module was given."""
        nonlocal mask
        given = kwargs.get("attention_mask")
        if isinstance(given, Tensor) and given.dim() == 2 and not given.is_floating_point():
            mask = given

    def watch(module: nn.Module, args: Any, kwargs: Any) -> None:
        x = by_token(module, first_argument(args, kwargs))
        with torch.autocast(x.device.type, enabled=False):
            watched[module].add(real_tokens(x, mask))

    def stop(*_: Any) -> None:
        raise _Enough

    hooks: dict[nn.Module, Callable[..., None]] = dict.fromkeys(stop_at, stop)
    hooks |= dict.fromkeys(watched, watch)
    with contextlib.ExitStack() as stack, torch.no_grad(), evaluating(model):
        for module, hook in hooks.items():
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for module in model.modules() if isinstance(batches[0], Driver) else ():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(note_mask, with_kwargs=True))
        for batch in progress(batches, "calibrating", shows_progress):
            mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
            with contextlib.suppress(_Enough):
                run(model, batch)
