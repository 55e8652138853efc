"""Sibling layers' weights in one buffer, so that the backend can run them as one product."""

from collections import defaultdict
from collections.abc import Sequence

from .. import _native
from .._frameworks import framework_of
from .._weights import Weight


def _stacked(weights: Sequence[Weight]) -> list[Weight]:
    framework = framework_of(weights[0]._tensor)
    packed, buffer = _native.stack(framework, [weight._packed for weight in weights])
    tensor = Weight(packed, buffer, framework)._tensor
    parts, first = [], 0
    for weight in weights:
        window = _native.window(packed, first, weight.shape[0], False)
        assert window is not None
        parts.append(Weight(window, None if buffer is None else tensor, weight._framework))
        parts[-1]._tensor, parts[-1]._nbytes = tensor, weight.nbytes
        first += weight.shape[0]
    return parts


def share_buffer(weights: Sequence[Weight]) -> list[Weight]:
    """Equal weights, of which those of one format and K are views of one buffer.

    They lie there last first: models name a gate before its value, and the kernels take it after.
    """
    kinds: dict[str, list[int]] = defaultdict(list)
    for index, weight in reversed(list(enumerate(weights))):
        if weight._tensor is not None and (kind := _native.stack_kind(weight._packed)):
            kinds[_native.layout_of(kind)].append(index)
    shared = dict(enumerate(weights))
    for indices in kinds.values():
        group = [weights[index] for index in indices]
        if any(weight._tensor is not group[0]._tensor for weight in group):
            shared.update(zip(indices, _stacked(group), strict=True))
    return list(shared.values())
