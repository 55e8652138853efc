"""Grouping a model's layers into the chains that are fused together, without running it.

A chain is some layers that read one input, and the layer that brings their results back to the
input's width: a block's attention, or its feed-forward part. Chains are told from the shapes of
neighbouring layers. A wrong guess changes a predicted time, and never a result.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from ._walk import Layer, named_modules

#: The most layers in a chain: queries, keys, values, a gated feed-forward pair, and the output.
_LONGEST = 6
_USUAL_LENGTH = 1024
#: The usual names of a layer that gives an adaptive norm its scale and shift.
_MODULATION = re.compile(r"modulation|ada_?ln|_mod\b|norm\w*\.(lin|emb)", re.IGNORECASE)


@dataclass(eq=False)
class Chain:
    readers: list[Layer]
    last: Layer | None = None
    #: How many of the features that `last` reads come from attention, and from an activation.
    attended: int = 0
    activated: int = 0
    is_gated: bool = False
    #: Whether its block has a norm and, presumably, a residual connection.
    is_normalized: bool = False
    #: Whether it gets one row for each sequence, and not one for each token.
    is_per_sequence: bool = False

    @property
    def is_parallel(self) -> bool:
        return bool(self.attended and self.activated)

    @property
    def layers(self) -> list[Layer]:
        return self.readers if self.last is None else [*self.readers, self.last]


def _rows(layer: Layer) -> int:
    return layer.matrix.shape[0]


def _depth(layer: Layer) -> int:
    return layer.matrix.shape[1]


def _chain(readers: list[Layer], last: Layer) -> Chain | None:
    if any(_depth(reader) != _rows(last) for reader in readers):
        return None
    inner, rows = _depth(last), sorted(map(_rows, readers))
    match rows:
        case [one] if one in (inner, 2 * inner) and inner > _rows(last):
            return Chain(readers, last, activated=inner, is_gated=one != inner)
        case [one] if inner < one <= 3 * inner:  # queries, keys and values in one layer
            return Chain(readers, last, attended=inner)
        case [gate, up] if gate == up == inner > _rows(last):
            return Chain(readers, last, activated=inner, is_gated=True)
        case [key, value, query] if key == value and query == inner:
            return Chain(readers, last, attended=inner)
        case [key, value, query, up, *gate] if key == value and query + up == inner:
            return Chain(readers, last, attended=query, activated=up, is_gated=bool(gate))
    return None


def _cuts_a_module(layers: Sequence[Layer], start: int, stop: int) -> bool:
    """Whether `layers[start:stop]` has only a part of some module's layers, and others too."""

    def shared_depth(first: int, second: int) -> int:
        if first < 0 or second == len(layers):
            return 0
        pairs = zip(layers[first].name.split("."), layers[second].name.split("."), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    inside = shared_depth(start, stop - 1)
    return max(shared_depth(start - 1, start), shared_depth(stop - 1, stop)) > inside


def _chain_at(layers: Sequence[Layer], start: int) -> Chain:
    """The longest that begins there, of whole modules if possible. Models list a chain's layers in
    any order."""
    stops = range(min(len(layers), start + _LONGEST), start + 1, -1)
    for stop in sorted(stops, key=lambda stop: _cuts_a_module(layers, start, stop)):
        members = layers[start:stop]
        for last in reversed(members):
            if chain := _chain([layer for layer in members if layer is not last], last):
                return chain
    return Chain([layers[start]])


def block_of(name: str) -> str:
    """The path up to the first index into a list of modules, or "" outside of any list."""
    found = re.match(r"(.*?\b\d+)\.", name)
    return found[1] if found else ""


def _is_norm(module: nn.Module) -> bool:
    """Models define their own norms, which share nothing but the word."""
    return bool(re.search("(Layer|RMS)Norm", type(module).__name__, re.IGNORECASE))


def _guessed(model: nn.Module, layers: Sequence[Layer]) -> Iterator[Chain]:
    normalized = {block_of(f"{name}.") for name, each in named_modules(model) if _is_norm(each)}
    for block, members in itertools.groupby(layers, lambda layer: block_of(layer.name)):
        pending = []
        for layer in members:
            modulates = block in normalized and _MODULATION.search(layer.name.removeprefix(block))
            if layer.is_convolution or modulates:
                yield Chain([layer], is_per_sequence=not layer.is_convolution)
            else:
                pending.append(layer)
        start = 0
        while start < len(pending):
            chain = _chain_at(pending, start)
            chain.is_normalized = chain.last is not None and block in normalized
            start += len(chain.layers)
            yield chain


def chains_of(
    model: nn.Module, layers: Sequence[Layer], siblings: Iterable[Sequence[Layer]]
) -> list[Chain]:
    """Each of `layers`, which are in the model's order, is in exactly one of the chains.

    Each group of `siblings` is known to read one input.
    """
    group_of = {layer: index for index, group in enumerate(siblings) for layer in group}
    lone: dict[int, Chain] = {}
    chains = []
    for chain in _guessed(model, layers):
        group = group_of.get(chain.readers[0]) if chain.last is None else None
        if group is None or lone.setdefault(group, chain) is chain:
            chains.append(chain)
        else:
            lone[group].readers += chain.readers
    return chains


def is_causal(model: nn.Module) -> bool:
    """Whether all the attention modules of a `transformers` model say so."""
    flags = {
        vars(each)["is_causal"] is True for each in model.modules() if "is_causal" in vars(each)
    }
    return flags == {True}


def sequence_length(model: nn.Module) -> int:
    """How many tokens attention is taken to run over, from a `transformers` model's limit."""
    config = next((each.config for each in model.modules() if hasattr(each, "config")), None)
    image, patch = (getattr(config, name, None) for name in ("image_size", "patch_size"))
    if isinstance(image, int) and isinstance(patch, int):
        return (image // patch) ** 2
    if isinstance(frames := getattr(config, "max_source_positions", None), int):
        return frames
    most = getattr(config, "max_position_embeddings", None)
    # Texts seldom fill a model's context.
    return min(most // 2, _USUAL_LENGTH) if isinstance(most, int) and most > 1 else _USUAL_LENGTH
