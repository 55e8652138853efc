"""How values flow between a model's layers, seen from one run of it."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ._calibration import by_token, evaluating, first_argument, run
from ._edits import write
from ._layers import PackedLayer
from ._walk import Layer, has_plain_weight, matrix_of

#: Functions that treat every channel alike and on its own.
_ELEMENTWISE = re.compile(
    "r?(add|sub|mul)|(true)?div|neg|abs|pow|square|exp|erf|clamp|tanh|sigmoid|softplus|mish"
    "|(e|ge|re|si|leaky_re)lu|relu6|hard(swish|tanh)|dropout|clone|contiguous|to|b?float(16)?|half"
)
#: Functions that read no values, unless they return a tensor, as `.T` does.
QUERIES = {"get", "dim", "size", "stride", "numel", "len", "is_contiguous", "is_floating_point"}


@dataclass(eq=False)
class Source:
    """An input of the model's layers, with all the layers that read that and nothing else."""

    layers: list[Layer]
    #: The rows of one call, or None if the run did not call the layers.
    tokens: int | None = None
    called_once: bool = False
    #: The module that made the input for these layers alone, if it has a weight for each channel,
    #: and a few tokens of that module's own input.
    norm: nn.Module | None = None
    norm_input: Tensor | None = None


@dataclass
class Chain:
    """Layers whose outputs reach only `readers`, by elementwise functions: any order will do."""

    writers: list[Layer]
    readers: list[Layer]


@dataclass
class Flow:
    #: In the order of their first use.
    sources: list[Source]
    chains: list[Chain] = field(default_factory=list)
    #: For a layer whose weight is read outside of its module, a function that does so.
    weight_readers: dict[Layer, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Value:
    """A tensor between two changes to it."""

    version: int = 0
    readers: list[Layer] = field(default_factory=list)
    norm: tuple[nn.Module, Tensor] | None = None
    #: Whether anything but a layer has read it.
    is_used: bool = False
    #: The layers whose outputs it is an elementwise function of.
    writers: frozenset[Layer] = frozenset()


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, tuple | list):
            value = list(getattr(value, "__dict__", {}).values())
        for item in value:
            yield from tensors_in(item, depth - 1)


def _is_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return type(weight) is nn.Parameter and weight.dim() == 1 and not module._modules


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        super().__init__()
        owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
        #: Modules whose parameters can change without changing another module.
        self.untied = {
            module
            for module in model.modules()
            if all(owners[id(p)] == 1 for p in module.parameters(recurse=False))
        }
        self.layer_of = {module: layer for layer in layers for module in layer.modules}
        self.weights = {id(m._parameters.get("weight")): one for m, one in self.layer_of.items()}
        self.values: Any = WeakIdKeyDictionary()
        self.inputs: dict[Layer, list[_Value]] = defaultdict(list)
        self.tokens: dict[Layer, int] = {}
        self.calls: dict[nn.Module, int] = defaultdict(int)
        self.weight_readers: dict[Layer, str] = {}
        #: Layers whose output is used in a way that depends on the order of its channels.
        self.ordered: set[Layer] = set()
        #: Sets of layers whose outputs meet channel by channel.
        self.meetings: set[frozenset[Layer]] = set()
        self.is_paused = False

    def value(self, tensor: Tensor) -> _Value:
        version = 0 if tensor.is_inference() else tensor._version
        value: _Value | None = self.values.get(tensor)
        if value is None or value.version != version:
            value = self.values[tensor] = _Value(version)
        return value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        values = [self.value(tensor) for tensor in tensors]
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if name in QUERIES and not isinstance(result, Tensor):
            return result
        if name == "to" and result is args[0]:  # as the hooks of a `device_map` do everywhere
            return result
        for tensor, value in zip(tensors, values, strict=True):
            value.is_used = True
            if id(tensor) in self.weights:
                layer = self.weights[id(tensor)]
                if self.weight_readers.get(layer, "linear") == "linear":
                    self.weight_readers[layer] = name
        writers = frozenset().union(*(value.writers for value in values))
        keeps_channels = _ELEMENTWISE.fullmatch(name) and isinstance(result, Tensor)
        if keeps_channels and all(
            tensor.shape == result.shape if value.writers else tensor.numel() == 1
            for tensor, value in zip(tensors, values, strict=True)
        ):
            self.value(result).writers = writers
            self.meetings.add(writers)
        else:
            self.ordered |= writers
        return result

    def before_layer(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.is_paused = True
        layer, x = self.layer_of[module], first_argument(args, kwargs)
        if not isinstance(x, Tensor):
            raise TypeError(f"{layer.name} gets a {type(x).__name__}; expected a tensor")
        value = self.value(x)
        value.readers.append(layer)
        self.inputs[layer].append(value)
        self.tokens[layer] = by_token(module, x).shape[:-1].numel()

    def before_packed(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A layer that is converted already reads its input where PyTorch does not see it."""
        value = self.value(first_argument(args, kwargs))
        value.is_used = True
        self.ordered |= value.writers

    def after_layer(self, module: nn.Module, args: Any, y: Tensor) -> None:
        self.value(y).writers = frozenset([self.layer_of[module]])
        self.is_paused = False

    def after_module(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if self.is_paused:
            return
        self.is_paused = True
        self.calls[module] += 1
        if _is_norm(module) and module in self.untied and isinstance(result, Tensor) and args:
            x = args[0]
            if len(args) == 1 and not kwargs and isinstance(x, Tensor) and x.shape == result.shape:
                few = x[(slice(2),) * (x.dim() - 1)].clone()
                self.values[result] = None  # what the norm did with it inside is no use of it
                self.value(result).norm = (module, few)
        else:
            # Whoever calls this module on its own must get what it gave before.
            for tensor in tensors_in(result):
                self.value(tensor).is_used = True
        self.is_paused = False

    def sources(self) -> list[Source]:
        sources: dict[tuple[Any, ...], Source] = {}
        for layer, values in self.inputs.items():
            # Convolutions may each take other positions of one input, so they share no source.
            key = (layer if layer.is_convolution else None, *values)
            source = sources.setdefault(key, Source([], self.tokens[layer], len(values) == 1))
            source.layers.append(layer)
        for source in sources.values():
            values = self.inputs[source.layers[0]]  # several, if the run calls the model again
            norm = values[0].norm
            if norm is None or self.calls[norm[0]] != len(values):
                continue
            is_private = all(not one.is_used and one.readers == source.layers for one in values)
            if is_private and all(one.norm and one.norm[0] is norm[0] for one in values):
                source.norm, source.norm_input = norm
        return list(sources.values())

    def chains(self) -> list[Chain]:
        joined = {layer: {layer} for layer in self.inputs}
        for meeting in self.meetings:
            together = set().union(*(joined[layer] for layer in meeting))
            joined |= dict.fromkeys(together, together)
        chains = []
        for together in {id(group): group for group in joined.values()}.values():
            writers = [layer for layer in self.inputs if layer in together]
            readers = [
                layer
                for layer, values in self.inputs.items()
                if any(value.writers & together for value in values)
            ]
            members = writers + readers
            is_simple = all(
                len(layer.modules) == 1
                and (layer in writers or all(v.writers & together for v in self.inputs[layer]))
                and has_plain_weight(layer.modules[0])
                and layer.modules[0] in self.untied
                and layer not in self.weight_readers
                and not layer.is_spatial
                and layer.is_convolution == writers[0].is_convolution
                for layer in members
            )
            if readers and is_simple and not together & (self.ordered | set(readers)):
                chains.append(Chain(writers, readers))
        return chains


def trace(model: nn.Module, layers: Sequence[Layer], batch: Any) -> Flow:
    """Runs the model on `batch`. Each of `layers` is in exactly one source of the result."""
    tracer = _Tracer(model, layers)
    with contextlib.ExitStack() as stack, torch.no_grad(), evaluating(model):
        for module in model.modules():
            if module in tracer.layer_of:
                before = module.register_forward_pre_hook(tracer.before_layer, with_kwargs=True)
                stack.enter_context(before)
                stack.enter_context(module.register_forward_hook(tracer.after_layer, prepend=True))
            elif isinstance(module, PackedLayer):
                before = module.register_forward_pre_hook(tracer.before_packed, with_kwargs=True)
                stack.enter_context(before)
            elif not isinstance(module, torch.jit.ScriptModule):
                after = module.register_forward_hook(tracer.after_module, with_kwargs=True)
                stack.enter_context(after)
        with tracer:
            result = run(model, batch)
    for tensor in tensors_in(result):
        tracer.ordered |= tracer.value(tensor).writers
    uncalled = [Source([layer]) for layer in layers if layer not in tracer.inputs]
    return Flow(tracer.sources() + uncalled, tracer.chains(), tracer.weight_readers)


def reorder(chain: Chain, order: Tensor) -> None:
    """Makes channel `i` of the chain its old channel `order[i]`, in place."""
    for layer in chain.writers:
        for rows in (matrix_of(layer.modules[0]), layer.modules[0].bias):
            if rows is not None:
                write(rows.detach(), rows.detach()[order.to(rows.device)])
    for layer in chain.readers:
        write(layer.matrix, layer.matrix[:, order.to(layer.matrix.device)])
