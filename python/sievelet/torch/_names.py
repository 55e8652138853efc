"""From a Hugging Face checkpoint's names for its tensors to the model's own."""

import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ._walk import named_modules

#: A layer's name, then that of its weight, of a part of its weight, or of its input's parameters.
_OF_A_LAYER = re.compile(
    r"(.*\.)(weight(?:[._]\w+)?|input_(?:scale|zero_point|asymmetric|multiplier))"
)
#: Buffers that older releases of transformers stored, and that models now compute.
_ONCE_STORED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers. That is not imported for the question."""
    models = sys.modules.get("transformers.modeling_utils")
    return models is not None and isinstance(module, models.PreTrainedModel)


def with_prefix(model: Any, key: str, known: Callable[[str], bool]) -> str:
    """A base model and one with a head read each other's checkpoints."""
    prefix = f"{model.base_model_prefix}."
    return next(filter(known, (key, key.removeprefix(prefix), prefix + key)), key)


def renamer(model: nn.Module) -> Callable[[str], str | None]:
    """Gives the name that `from_pretrained` would, or None for a tensor that it would pass over."""
    root: Any = named_modules(model)[0][1]
    if not is_pretrained(root):
        return lambda key: key
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    renamings = [r for r in get_model_conversion_mapping(root) if isinstance(r, WeightRenaming)]
    ignored = [*(root._keys_to_ignore_on_load_unexpected or ()), *_ONCE_STORED]
    own = {
        f"{name}.{key}".removeprefix(".")
        for name, module in named_modules(root, every_name=True)
        for key in (
            *module._parameters,
            *module._buffers,
            *["weight"] * isinstance(module, nn.Linear),
        )
        if key not in module._non_persistent_buffers_set
    }

    def rename(key: str) -> str | None:
        # The rules know only a layer's weight, and its other tensors go where that goes.
        parts = _OF_A_LAYER.fullmatch(key)
        name = f"{parts[1]}weight" if parts and key not in own else key
        new = name
        for renaming in () if name in own else renamings:
            new = renaming.rename_source_key(new)[0]
        new = with_prefix(root, new, own.__contains__)
        if new not in own:
            return (
                None if any(re.search(rule, one) for rule in ignored for one in (key, new)) else key
            )
        return new if parts is None or name == key else new.removesuffix("weight") + parts[2]

    return rename
