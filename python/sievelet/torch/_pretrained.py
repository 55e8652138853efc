"""What lets transformers save a converted model, and find the quantizer that loads it again."""

import contextlib
import functools
import importlib
import inspect
import sys
from typing import Any

import torch

from ._edits import overriding
from ._folders import CONFIG, METHOD, as_path, staging, update_config
from ._imports import once_imported
from ._layers import PackedLayer
from ._shards import HEADER
from ._whole import is_sharded, write_whole

#: transformers only warns of a `quant_method` that it does not know, and makes random weights. But
#: it refuses this as the name of a file of weights, and quotes it. Our quantizer takes it away.
GUARD = {"transformers_weights": "this model needs `import sievelet.torch` before it is loaded"}
#: Holds transformers' own `save_pretrained`, once that is imported.
_saving: dict[str, Any] = {}


def write_pretrained(model: Any, quantization: dict[str, Any], **arguments: Any) -> None:
    """transformers' own `save_pretrained`. A quantizer would replace the given `state_dict`."""
    with (
        overriding(model, "hf_quantizer", None),
        overriding(model.config, "quantization_config", quantization),
        contextlib.ExitStack() as stack,
    ):
        if getattr(model.config, "distributed_config", None):  # the tensors are whole already
            stack.enter_context(overriding(model.config, "distributed_config", None))
        _saving["for_floats"](model, **arguments)


def _save_converted(model: Any, arguments: dict[str, Any]) -> None:
    state = dict(arguments.get("state_dict") or model.state_dict())
    # An empty float weight does not fit its layer, so even a loader that is given another
    # config.json fails. For our quantizer it stands in until the packed weight is read.
    for key in [key for key in state if key.endswith(f"weight{HEADER}")]:
        state[key.removesuffix(HEADER)] = torch.empty(0, 0, device="cpu")
    # Older names may split or merge tensors, which cannot be done to packed ones.
    arguments |= {"state_dict": state, "save_original_format": False}
    if arguments.get("push_to_hub"):  # which uploads from the folder that it is given
        write_pretrained(model, {"quant_method": METHOD}, **arguments)
        return
    with staging(as_path(arguments["save_directory"])) as folder:
        write_pretrained(model, {"quant_method": METHOD}, **arguments | {"save_directory": folder})
        if (folder / CONFIG).is_file():
            update_config(folder, **GUARD)


def _adapt_saving(base: Any) -> None:
    """A quantizer has no say in the configuration that is written, nor in the order of the files.
    So the method itself is wrapped, and passes on every model that has no converted layer."""
    for_floats = _saving["for_floats"] = base.save_pretrained

    @functools.wraps(for_floats)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_adapters = getattr(self, "_hf_peft_config_loaded", False)  # only those are saved
        if has_adapters or not any(isinstance(module, PackedLayer) for module in self.modules()):
            return for_floats(self, *args, **kwargs)
        given = inspect.signature(for_floats).bind(self, *args, **kwargs).arguments
        arguments = {key: value for key, value in given.items() if key not in ("self", "kwargs")}
        arguments |= given.get("kwargs", {})
        for name in ("state_dict", "distributed_checkpoint"):
            if arguments.get(name) and is_sharded(self):
                raise ValueError(f"{name} is given; expected none for a sharded, converted model")
        return write_whole(self, functools.partial(_save_converted, self, arguments))

    base.save_pretrained = save_pretrained


def _register(models: Any) -> None:
    _adapt_saving(models.PreTrainedModel)
    if int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5:
        importlib.import_module("._quantizer", __package__)


def register_with_transformers() -> None:
    once_imported("transformers.modeling_utils", _register)
