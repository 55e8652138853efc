"""Between a checkpoint, which holds whole tensors, and a model that is sharded or offloaded."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from .._files import weight_from
from .._quantize import Quantized
from .._weights import Weight, pack
from ._dispatch import fetch_offloaded
from ._edits import Edits
from ._filling import DERIVED, prefixed_modules, slots_of
from ._layers import PackedLayer, packed_layer
from ._parallel import Ranks, Shard, distributed_like, gathered_whole, is_dtensor, shard_of
from ._pruning import looks_two_four
from ._stored import Grid, Stored

#: Takes a matrix, or a vector and the axis of the weight that it lies along.
_Reshape = Callable[..., Tensor]
_DENSE_PARTS = {"header", "values", "scale", "zero_point"}


def _reshaped(matrix: Quantized | Tensor, reshape: _Reshape) -> Any:
    if isinstance(matrix, Tensor):
        return reshape(matrix)
    by_row = (reshape(matrix.scale, 0), reshape(matrix.zero_point, 0))
    return Quantized(reshape(matrix.values), *by_row, 0, matrix.rotation)


def _pattern_of(weight: Weight) -> dict[str, Any]:
    """The arguments of `pack` that give another matrix the same format."""
    return {"pattern": weight.pattern} if weight.pattern else {"vector": weight.vector}


def is_sharded(model: nn.Module) -> bool:
    return any(map(shard_of, model.modules())) or any(map(is_dtensor, model.parameters()))


class Cutter:
    """Makes of a checkpoint's entries what this rank holds."""

    def __init__(self, model: nn.Module) -> None:
        found = ((prefix, shard_of(module)) for prefix, module in prefixed_modules(model))
        self._shards = {f"{prefix}weight": shard for prefix, shard in found if shard}

    def __bool__(self) -> bool:
        return bool(self._shards)

    def _shard(self, name: str, shape: Any) -> Shard | None:
        shard = self._shards.get(name)
        if shard and tuple(shape) != shard.shape:
            raise ValueError(f"it has shape {list(shape)}; expected {list(shard.shape)}")
        return shard

    def quantized(self, name: str, whole: Quantized, device: torch.device) -> Weight:
        if shard := self._shard(name, whole.shape):
            by_row = (torch.as_tensor(part).flatten() for part in (whole.scale, whole.zero_point))
            scale, zero_point = (part.expand(whole.shape[0]).contiguous() for part in by_row)
            whole = _reshaped(Quantized(whole.values, scale, zero_point, 0), shard.part)
        packed = pack(whole, device=device)
        is_dense = not (packed.vector or torch.as_tensor(whole.zero_point).any())
        if is_dense and looks_two_four(whole.values):
            return pack(whole, pattern="2:4", device=device)
        return packed

    def weight(self, name: str, parts: Mapping[str, Tensor], device: torch.device) -> Weight:
        if name not in self._shards:
            return weight_from(parts, device)
        shard = self._shards[name]
        if parts.keys() != _DENSE_PARTS or tuple(parts["values"].shape) != shard.shape:
            whole = weight_from(parts)  # a shard may cut through strips, so they are formed anew
            self._shard(name, whole.shape)
            part = _reshaped(whole.to_dense(), shard.part)
            return pack(part, device=device, **_pattern_of(whole))
        cut = {key: shard.part(parts[key], 0).cpu() for key in ("scale", "zero_point")}
        cut["values"], cut["header"] = shard.part(parts["values"]).cpu(), parts["header"].clone()
        cut["header"][1:3] = torch.tensor(cut["values"].shape)
        # A header of format 2 has the rotation's block sixth.
        block, depth = int(cut["header"][5:6].sum()), cut["values"].shape[1]
        if block and depth % block:
            raise ValueError(
                f"it is rotated in blocks of {block}, which do not divide a shard's K of {depth}; "
                "expected a model converted with a smaller rotation, or with rotation=None"
            )
        return weight_from(cut, device)

    def cut_layers(self, entries: dict[str, Any]) -> None:
        """The other tensors of the layers whose weights were cut."""
        for name, shard in self._shards.items():
            prefix = name.removesuffix("weight")
            for axis, key in enumerate((f"{prefix}bias", f"{prefix}input_multiplier")):
                if (
                    isinstance(entries.get(name), Weight)
                    and (whole := entries.get(key)) is not None
                ):
                    if whole.shape != (shard.shape[axis],):
                        shapes = list(whole.shape), [shard.shape[axis]]
                        raise ValueError("{} has shape {}; expected {}".format(key, *shapes))
                    entries[key] = shard.part(whole, 1) if axis else shard.bias(whole)


def cut_floats(model: nn.Module, entries: dict[str, Any]) -> None:
    """Shards the entries for which the model has a `DTensor`."""
    made: dict[int, Tensor] = {}
    wholes = dict(entries)
    for name, _, table, key in slots_of(model):
        name = name if name in wholes else name + DERIVED
        like, whole = table[key], wholes.get(name)
        if is_dtensor(like) and isinstance(whole, Tensor) and whole.shape == like.shape:
            if id(whole) not in made:
                made[id(whole)] = distributed_like(like, whole)
            entries[name] = made[id(whole)]


def _whole_layer(layer: PackedLayer, shard: Shard, is_kept: bool) -> PackedLayer | None:
    packed, multiplier, bias = layer.stored.packed, layer.input_multiplier, layer.bias
    forms = Ranks([layer]).gathered((_pattern_of(packed), multiplier is not None))
    matrix = _reshaped(packed.to_dense(), shard.whole)
    if any(is_smoothed for _, is_smoothed in forms):
        ones = torch.ones(layer.in_features, dtype=layer.dtype, device=layer.device)
        multiplier = shard.whole(ones if multiplier is None else multiplier, 1)
    whole_bias = None if bias is None else shard.whole(bias.detach(), 0)
    if not is_kept:
        return None
    pattern = forms[0][0] if all(form[0] == forms[0][0] for form in forms) else {}
    stored = Stored(pack(matrix, device="cpu", **pattern))
    grid = Grid.from_tensors("", layer.grid_tensors(""))
    whole = packed_layer(layer, stored, whole_bias, grid, multiplier)
    whole.has_odd_type = layer.has_odd_type
    return whole


@contextlib.contextmanager
def _made_whole(model: nn.Module, is_kept: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), Edits(model) as edits:
        fetch_offloaded(edits, list(model.modules()))
        for module in list(model.modules()):
            shard = shard_of(module) if isinstance(module, PackedLayer) else None
            if shard and (whole := _whole_layer(module, shard, is_kept)):  # type: ignore[arg-type]
                edits.replace(module, whole)
        made: dict[Tensor, Tensor] = {}
        for _, _, table, key in list(slots_of(edits.model)):
            if is_dtensor(part := table[key]):
                if part not in made:
                    made[part] = nn.Parameter(
                        gathered_whole(part, part.shape, part.to_local()), False
                    )
                edits.put(table, key, made[part])
        yield
        edits.undo()


def write_whole(model: nn.Module, write: Callable[[], None]) -> None:
    """Calls `write` while the model holds whole tensors.

    All ranks of a sharded model call this. The first writes, and the others wait for its outcome.
    """
    if not is_sharded(model):
        with _made_whole(model, True):
            write()
        return
    is_first = dist.get_rank() == 0
    failure: list[str | None] = [None]
    with _made_whole(model, is_first):
        try:
            if is_first:
                write()
        except Exception as error:
            failure = [f"{type(error).__name__}: {error}"]
            raise
        finally:
            dist.broadcast_object_list(failure, 0)
    if failure[0] is not None:
        raise RuntimeError(f"rank 0 could not save the model: {failure[0]}")
