"""Linear layers that `torch.distributed` has sharded by columns or by rows.

Each rank's shard becomes an ordinary layer, which is converted like any other. Two hooks put it
between the collectives of the style that sharded it.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.utils._pytree import tree_map_only

from ._edits import Edits
from ._walk import named_modules

T = TypeVar("T")


def _dtensors() -> Any:
    """It is slow to import, and a sharded model has imported it already."""
    from torch.distributed import tensor

    return tensor


def is_dtensor(tensor: Any) -> bool:
    return "torch.distributed.tensor" in sys.modules and isinstance(tensor, _dtensors().DTensor)


def distributed_like(like: Any, whole: Tensor) -> Any:
    """Every rank has `whole`, so nothing is sent."""
    mesh, placements = like.device_mesh, like.placements
    return _dtensors().distribute_tensor(whole, mesh, placements, src_data_rank=None)


def gathered_whole(like: Any, shape: Sequence[int], local: Tensor) -> Tensor:
    """Rank 0 gets the whole tensor of which `local` is a part, as `like` places it. It goes by way
    of the host, so no GPU needs room for it. All ranks call this, and the others get `local`."""
    kinds, mesh = _dtensors(), like.device_mesh
    indices = []
    for axis, size in enumerate(shape):
        splits = [not p.is_replicate() and p.dim % len(shape) == axis for p in like.placements]
        along = [
            p if s else kinds.Replicate() for p, s in zip(like.placements, splits, strict=True)
        ]
        index = torch.arange(size).view([-1 if one == axis else 1 for one in range(len(shape))])
        indices.append(
            kinds.distribute_tensor(index, mesh, along, src_data_rank=None).to_local().cpu()
        )
    places = zip(like.placements, mesh.get_coordinate(), strict=True)
    is_copy = any(placement.is_replicate() and place for placement, place in places)
    local = local.detach().cpu()
    parts: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(None if is_copy else (tuple(indices), local), parts, dst=0)
    if parts is None:
        return local
    whole = local.new_empty(tuple(shape))
    for where, part in filter(None, parts):
        whole[where] = part
    return whole


def _split_dimensions(weight: Any) -> list[int]:
    return [index for index, one in enumerate(weight.placements) if not one.is_replicate()]


class Shard:
    """Which part of an `[N, K]` weight a rank holds.

    Ranks that split K add their results, so the first of them has the bias and the others zeros.
    """

    def __init__(self, weight: Any) -> None:
        self.device_mesh, self.placements = weight.device_mesh, weight.placements
        self.shape = tuple(weight.shape)
        (self._dimension,) = _split_dimensions(weight)
        #: 0 for the column style, which splits N, and 1 for the row style.
        self.axis: int = self.placements[self._dimension].dim % 2
        self.is_first = self.device_mesh.get_local_rank(self._dimension) == 0

    @property
    def group(self) -> Any:
        return self.device_mesh.get_group(self._dimension)

    def part(self, whole: Tensor, axis: int | None = None) -> Tensor:
        """Of a matrix like the weight, or of a vector along one of its axes."""
        if axis is not None:
            return self.part(whole.unsqueeze(1 - axis)).flatten() if axis == self.axis else whole
        local: Tensor = distributed_like(self, whole).to_local()
        return local

    def whole(self, part: Tensor, axis: int | None = None) -> Tensor:
        """The inverse of `part`, as `gathered_whole` gives it."""
        if axis not in (None, self.axis):
            return part.detach().cpu()
        matrix = part if axis is None else part.unsqueeze(1 - axis)
        shape = [self.shape[one] if one == self.axis else matrix.shape[one] for one in (0, 1)]
        whole = gathered_whole(self, shape, matrix)
        return whole if axis is None else whole.flatten()

    def bias(self, whole: Tensor) -> Tensor:
        if self.axis == 0:
            return self.part(whole, 0)
        return whole.clone() if self.is_first else torch.zeros_like(whole)

    def _along(self, placement: Any) -> list[Any]:
        placements = [_dtensors().Replicate()] * len(self.placements)
        placements[self._dimension] = placement
        return placements

    def before(self, args: Any, kwargs: Any) -> Any:
        """PyTorch's styles are hooks too, which pass a `DTensor` and expect one back."""
        kinds = _dtensors()
        wanted = kinds.Shard(args[0].ndim - 1) if self.axis else kinds.Replicate()
        return (args[0].redistribute(placements=self._along(wanted)).to_local(),), kwargs

    def after(self, y: Tensor) -> Any:
        kinds = _dtensors()
        placement = kinds.Partial() if self.axis else kinds.Shard(y.ndim - 1)
        shape = torch.Size([*y.shape[:-1], self.shape[0]])
        stride = torch.empty(shape, device="meta").stride()
        placements = self._along(placement)
        return kinds.DTensor.from_local(y, self.device_mesh, placements, shape=shape, stride=stride)


class _TransformersShard(Shard):
    """transformers wraps the layer's `forward` in two methods of its style, which this calls."""

    def __init__(self, layer: nn.Linear, wrapping: dict[str, Any]) -> None:
        super().__init__(layer.weight)
        self._style, self._mesh = wrapping["self"], wrapping["mesh"]
        self._extra = {"config": wrapping["config"]} if "config" in wrapping else {}
        # What the style asks of the layer: its whole sizes, and that it takes local tensors.
        self._outline = _copy_of(layer, None, None)
        vars(self._outline)["_hf_quantized_needs_local_tp"] = True

    def before(self, args: Any, kwargs: Any) -> Any:
        return self._style.transform_inputs_pre_forward(self._outline, args, kwargs, self._mesh)

    def after(self, y: Tensor) -> Any:
        finish = self._style.transform_output_post_forward
        return finish(self._outline, y, self._mesh, **self._extra)


# The compiler cannot take a bound method as a hook.
def _before(shard: Shard, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return shard.before(args, kwargs)


def _after(shard: Shard, _: nn.Module, args: Any, y: Tensor) -> Any:
    return shard.after(y)


def shard_of(module: nn.Module) -> Shard | None:
    hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, partial))
    return next((hook.args[0] for hook in hooks if hook.func is _before), None)


def _copy_of(layer: nn.Linear, weight: Tensor | None, bias: Tensor | None) -> nn.Linear:
    """With other parameters, and without hooks or a wrapped `forward`."""
    made = object.__new__(type(layer))
    vars(made).update(vars(layer))
    vars(made).pop("forward", None)
    nn.Module.__init__(made)
    for name, tensor in (("weight", weight), ("bias", bias)):
        wrapped = None if tensor is None else nn.Parameter(tensor.detach(), tensor.requires_grad)
        made.register_parameter(name, wrapped)
    return made


def _shard_for(layer: nn.Module) -> Shard | None:
    if not isinstance(layer, nn.Linear) or not is_dtensor(
        weight := layer._parameters.get("weight")
    ):
        return None
    split = [weight.placements[index] for index in _split_dimensions(weight)]  # type: ignore[union-attr]
    if len(split) != 1 or split[0].is_partial():
        return None
    if not inspect.isfunction(forward := vars(layer).get("forward")):
        return None if forward or not layer._forward_pre_hooks else Shard(weight)
    wrapping = dict(inspect.getclosurevars(forward).nonlocals)
    is_style = hasattr(wrapping.get("self"), "transform_output_post_forward") and "mesh" in wrapping
    return _TransformersShard(layer, wrapping) if is_style else None


class LocalLayers:
    """Replaces each sharded `nn.Linear` by one that holds this rank's shard as a plain tensor."""

    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._replaced: dict[nn.Module, tuple[nn.Module, list[Any]]] = {}
        fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        modules = list(edits.model.modules())
        if any(isinstance(module, fsdp) for module in modules):
            return  # its shards are gathered before each product, so they are no layers
        for module in modules:
            if shard := _shard_for(module):
                self._replace(module, shard)

    def _replace(self, layer: Any, shard: Shard) -> None:
        bias = layer.bias
        if bias is not None:
            bias = bias.to_local() if is_dtensor(bias) else shard.part(bias, 0)
            bias = shard.bias(bias) if shard.axis else bias
        local = _copy_of(layer, layer.weight.to_local(), bias)
        local.out_features, local.in_features = shard.part(
            torch.empty(shard.shape, device="meta")
        ).shape
        self._edits.replace(layer, local)
        self._edits.leaves_cycles = True
        handles = [
            local.register_forward_pre_hook(partial(_before, shard), with_kwargs=True),
            local.register_forward_hook(partial(_after, shard)),
        ]
        # Ours goes first. With `prepend`, the compiler would see the hooks in another order.
        for key in list(local._forward_hooks)[:-1]:
            local._forward_hooks[key] = local._forward_hooks.pop(key)
        for handle in handles:
            self._edits.on_failure(handle.remove)
        self._replaced[local] = layer, handles

    def put_back(self, stays: Callable[[str], bool] = lambda _: False) -> None:
        """Gives the layers that are still float back to their style, but for names that `stays`."""
        for name, module in named_modules(self._edits.model):
            if module in self._replaced and not stays(name):
                original, handles = self._replaced.pop(module)
                for handle in handles:
                    handle.remove()
                self._edits.replace(module, original)


class Ranks:
    """The ranks that convert a model together. For a model that is not sharded, this one alone."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        groups = [shard.group for shard in map(shard_of, modules) if shard]
        self._group = max(groups, key=dist.get_world_size) if groups else None

    def gathered(self, value: T, device: torch.device | None = None) -> list[T]:
        """Each rank's value, with any tensors in it on `device`. All ranks call it."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(values, tree_map_only(Tensor, Tensor.cpu, value), self._group)
        moved: list[T] = tree_map_only(Tensor, lambda tensor: tensor.to(device), values)
        return moved


def move_biases_to_first_ranks(model: nn.Module) -> None:
    """Pruning corrects each rank's bias. A checkpoint holds their sum, which rounds otherwise."""
    for module in model.modules():
        bias = module._parameters.get("bias")
        if (shard := shard_of(module)) and shard.axis and bias is not None:
            dist.all_reduce(bias.data, group=shard.group)
            bias.data = shard.bias(bias.data)
