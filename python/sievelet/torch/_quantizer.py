"""The quantizer by which `from_pretrained` loads a converted model, or converts a float one."""

from typing import Any

from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ._folders import METHOD
from ._pretrained import GUARD
from ._report import Report
from ._restoring import Restorer
from ._streaming import Streamer


@register_quantization_config(METHOD)
class SieveletConfig(QuantizationConfigMixin):
    """Its attributes but `quant_method` are arguments of `convert`."""

    def __init__(self, quant_method: str = METHOD, **options: Any) -> None:
        vars(self).update(options, quant_method=quant_method)


@register_quantizer(METHOD)
class SieveletQuantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True
    #: Of a conversion while loading.
    report: Report | None = None

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        options = {k: v for k, v in vars(quantization_config).items() if k != "quant_method"}
        self._loader: Any = Restorer() if self.pre_quantized else Streamer(options)

    def is_serializable(self) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the configuration before its weights are looked for."""
        for name, text in GUARD.items():
            if vars(config).get(name) == text:
                delattr(config, name)
        return config

    update_tp_plan = update_attn_implementation  # that hook, in earlier releases of transformers 5

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._loader.prepare(model, kwargs.get("checkpoint_files") or [])

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._loader is not None and param_name in self._loader.weights

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_packed = self.param_needs_quantization(model, param_name) and self._loader.is_certain
        return 1 if is_packed else param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        # The model keeps its quantizer, and may be copied.
        loader, self._loader = self._loader, None
        self.report = loader.finish(model)
        return model
