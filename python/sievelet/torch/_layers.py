"""The modules that stand in for float layers."""

from collections import Counter
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._arguments import dtype_name
from .._files import weight_from
from .._frameworks import framework_of
from .._products import linear, spmm
from .._progress import in_parallel
from .._quantize import quantize
from .._weights import Weight
from . import _traced
from ._dispatch import HOOK, follow_hook
from ._shared_input import SharedInput
from ._stored import (
    BYTES,
    GRID_KEYS,
    Display,
    Grid,
    Stored,
    aligned,
    join,
    prevailing_type,
    shared_multiplier,
)
from ._subclasses import FLOATS, ResultType
from ._walk import CONVOLUTIONS, Converted, is_transposed, overrides_forward, result_type_of
from ._weight_view import WeightView, refuse_write

#: A scalar of the layer's float type, stored only where most of the model has another.
FLOAT_TYPE = "float_type"
_TORCH = framework_of(torch.empty(0, device="cpu"))
_TYPE_NAMES = {dtype: dtype_name(dtype) for dtype in FLOATS}


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would leave the layer out without a word."""

    @staticmethod
    def forward(context: Any, x: Tensor, y: list[Tensor]) -> Tensor:
        return y[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError("a converted layer has no gradient; train the model before converting")


def without_gradient(x: Tensor, y: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        y = _NoGradient.apply(x, [y])
    return y


def _as_bias(bias: Tensor | None) -> nn.Parameter | None:
    """The same parameter where it will do, so that its ties hold."""
    bias = None if bias is None else aligned(bias)
    return bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)


class PackedLayer(Converted):
    """What the linear layer and the convolution have in common."""

    bias: Any  # a parameter or None, which the float classes each annotate in their own way
    in_features: int
    out_features: int
    #: Rescales the input's channels, where no normalisation before the layer could take that on.
    input_multiplier: Tensor | None
    #: The buffer `BYTES`, and its layout.
    packed_bytes: Tensor | None
    _layouts: dict[str, Any]
    is_plain_linear = False
    has_siblings = True
    #: Differs for a subclass of the float layer that casts.
    result_type: ResultType = "input"
    #: Whether most of the model has another float type, so that a checkpoint must name this one.
    has_odd_type = False
    #: The float layer's class, if that has its own `forward`.
    own_class: type | None = None
    #: The float layer's numbers and flags, which models read and may have set.
    float_attributes: Mapping[str, Any] = MappingProxyType({})
    shared_input: SharedInput | None = None
    #: Whether dynamic activations have a zero point for each token, as some checkpoints ask.
    is_asymmetric = False

    def __init__(
        self,
        original: Any,
        stored: Stored,
        bias: Tensor | None,
        grid: Grid | None,
        multiplier: Tensor | None,
    ) -> None:
        nn.Module.__init__(self)  # the float layer's constructor would make a weight
        self.stored = stored
        #: Held by the last layer of a parent, which PyTorch moves and loads after the others.
        self.siblings: list[Stored] = []
        self.weight_shape = tuple(original.weight.shape)
        self.out_features, self.in_features = stored.packed.shape[:2]
        #: The float type that the model takes the weight to have.
        self.dtype: torch.dtype = original.weight.dtype
        self.register_parameter("bias", _as_bias(bias))
        self.register_buffer("input_multiplier", multiplier)
        self._set_grid(grid)
        if isinstance(original, PackedLayer):
            self.result_type, self.own_class = original.result_type, original.own_class
            self.float_attributes = dict(original.float_attributes)
        else:
            self.result_type = result_type_of(original) or "input"
            self.own_class = type(original) if overrides_forward(original) else None
            self.float_attributes = {
                name: value
                for name, value in vars(original).items()
                if isinstance(value, int | float | str | tuple | torch.dtype)
                or name == "_reversed_padding_repeated_twice"
            }
        self._describe_weight()
        vars(self).update(self.float_attributes | vars(self))

    def _set_grid(self, grid: Grid | None) -> None:
        self.input_scale = None if grid is None else grid.scale
        self.input_zero_point = 0 if grid is None else grid.zero_point
        self.result_scale = None if grid is None else grid.result_scale
        self.is_asymmetric = grid is not None and grid.scale is None

    def show_weight(self) -> None:
        self._non_persistent_buffers_set.add(BYTES)
        self.stored.show_in(Display(self._buffers, vars(self).setdefault("_layouts", {})))

    def _is_absent(self) -> bool:
        is_shown = torch.compiler.is_compiling() and self.packed_bytes is not None
        return not is_shown and self.stored.is_absent

    def _traced_weight(self) -> tuple[Tensor, str]:
        """Its bytes and their layout. While a model's modules are unchanged Dynamo skips their
        guards, but only if it has read nothing from them but tensors, dicts and constants."""
        if self.packed_bytes is None:
            return _traced.bytes_of(self.stored.packed), self.stored.packed._layout
        return self.packed_bytes, self._layouts[BYTES]

    def _describe_weight(self) -> None:
        """Copies what `forward` asks of the weight to plain attributes, which can be traced."""
        packed = self.stored.packed
        self.show_weight()
        self.device = torch.device(packed.device)
        self._float_dtype = None if "int8" in packed.dtype else getattr(torch, packed.dtype)
        self._device_type = self.device.type
        self._is_direct = (
            self._float_dtype is None and self.result_type == "input" and not self.stored.is_absent
        ) and not self.is_asymmetric
        self._quantization = (packed.rotation or 0, self.input_scale, self.input_zero_point)
        #: Sparse kernels transpose the input as they quantize it, and share nothing.
        self._shares_input = not packed.vector

    @property
    def weight(self) -> Tensor:
        # In a compiled model, a matrix of which only the type or shape is read is never computed.
        return self.float_weight() if torch.compiler.is_compiling() else WeightView(self)

    @weight.setter
    def weight(self, weight: Tensor) -> None:
        self.assign_weight(weight)

    def assign_weight(self, weight: Any) -> None:
        refuse_write()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == HOOK:  # accelerate is placing the layer
            follow_hook(self)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            self.assign_weight(param)
        else:
            super().register_parameter(name, param)

    def float_weight(self) -> Tensor:
        """The matrix that the layer multiplies by, laid out as the float layer had it."""
        if self.stored.is_absent:
            self._check_meta(self.device)
            return torch.empty(self.weight_shape, dtype=self.dtype, device="meta")
        dtype = self._float_dtype or torch.float32
        identity = torch.eye(self.in_features, dtype=dtype, device=self.device)
        columns: Tensor = linear(identity, self.stored.packed)
        if self.input_multiplier is not None:
            columns = columns * self.input_multiplier[:, None]
        return self._as_original(columns.T).to(self.dtype).contiguous()

    def _as_original(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(self.weight_shape)

    def _check_meta(self, device: torch.device) -> None:
        if device.type != "meta":
            raise RuntimeError(
                "a converted layer lost its weight on the meta device; fill it with "
                "load_state_dict or sievelet.torch.load"
            )

    def result_dtype(self, x: Tensor) -> torch.dtype:
        if not isinstance(self.result_type, str):
            return self.result_type
        if self._device_type != "meta" and torch.is_autocast_enabled(self._device_type):
            return torch.get_autocast_dtype(self._device_type)
        return x.dtype if self.result_type == "input" else self.dtype

    def multiply(self, x: Tensor, bias: Tensor | None, feature_major: bool = False) -> Tensor:
        """`[..., K]` to `[..., N]`, or `[..., K, T]` to `[..., N, T]`."""
        if not torch.compiler.is_compiling() and hasattr(x, "trigger_wait"):
            x = x.trigger_wait()  # the result of a collective, which may be under way
        given, dtype = x, self.result_dtype(x)
        if self._is_absent():
            self._check_meta(x.device)
            shape = list(x.shape)
            shape[-1 - feature_major] = self.out_features
            return x.new_empty(shape, dtype=dtype)
        if (multiplier := self.input_multiplier) is not None:
            x = x * (multiplier[:, None] if feature_major else multiplier)
        operand: Any = x
        if self.is_asymmetric:
            tokens = [axis for axis in range(x.ndim) if axis != x.ndim - 1 - feature_major]
            operand = quantize(x, axis=tokens, symmetric=False)
        elif torch.compiler.is_compiling() and not feature_major:
            x = x if self._float_dtype is None else x.to(self._float_dtype)
            static = self.input_scale, self.input_zero_point
            return _traced.layer(x, self._traced_weight(), bias, dtype, *static)
        elif self._float_dtype is not None:
            operand = x.to(self._float_dtype)
        elif self.input_scale is not None:
            operand = quantize(x, self.input_scale, self.input_zero_point)
        if feature_major:
            y: Tensor = spmm(self.stored.packed, operand, bias, out_dtype=dtype)
        else:
            y = linear(operand, self.stored.packed, bias, out_dtype=dtype)
        return without_gradient(given, y)

    def _quantized_input(self, x: Tensor) -> _native.QuantizedRows:
        if (multiplier := self._buffers["input_multiplier"]) is not None:
            x = x * multiplier
        return _native.QuantizedRows(_TORCH, x, *self._quantization)

    def _multiply_eagerly(self, x: Tensor) -> Any:
        """`multiply` with the layer's bias. Small models wait for the host, so the usual case goes
        straight to native code."""
        if (
            type(x) is not Tensor
            or not self._is_direct
            or "bias" not in self._parameters
            or (dtype := _TYPE_NAMES.get(x.dtype)) is None
            or (x.requires_grad and torch.is_grad_enabled())
        ):
            return self.multiply(x, self.bias)
        if torch.is_autocast_enabled(self._device_type):
            dtype = dtype_name(torch.get_autocast_dtype(self._device_type))
        # Through `self`, each of these would take a microsecond.
        bias, multiplier = self._parameters["bias"], self._buffers["input_multiplier"]
        w, rows = self.stored.packed, None
        if self.shared_input is not None and self._shares_input:
            form = (self._quantization, id(multiplier))
            rows = self.shared_input.quantized(x, id(self), form, self._quantized_input)
        if rows is None and self.input_scale is not None:
            rows = self._quantized_input(x)
        if rows is not None:
            y = rows.multiply(w._packed, bias, dtype, w._streams)
        else:
            x = x if multiplier is None else x * multiplier
            y = _native.multiply(
                _TORCH, False, x, w._packed, bias, (), False, None, dtype, w._streams
            )
        return y

    def extra_repr(self) -> str:
        rotation = self.stored.packed.rotation
        suffix = f", rotation={rotation}" if rotation else ""
        return f"{self.in_features}, {self.out_features}, {describe(self)}{suffix}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedLayer":
        like = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if like.device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(f"device is {like.device}; a converted layer needs a CPU or CUDA one")
        self.stored.move(like.device)
        self.dtype = like.dtype
        self._buffers[BYTES] = None  # each device has its own layout, so they cannot be copied
        try:
            super()._apply(fn, recurse)
        finally:
            self._describe_weight()
        self._share()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_buffers": self._buffers | {BYTES: None}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._describe_weight()
        join(self.siblings)

    def prepare(self) -> None:
        """Computes what `forward` needs of the input multiplier, once that has its values."""

    def _share(self) -> None:
        self.input_multiplier = shared_multiplier(self.input_multiplier)
        self.prepare()
        join(self.siblings)

    def grid_tensors(self, prefix: str) -> dict[str, Tensor]:
        if self.input_scale is None and not self.is_asymmetric:
            return {}
        return Grid(self.input_scale, self.input_zero_point, self.result_scale).tensors(prefix)

    def type_tensors(self, prefix: str) -> dict[str, Tensor]:
        return {prefix + FLOAT_TYPE: torch.zeros((), dtype=self.dtype, device="cpu")}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, tensor in self.stored.tensors().items():
            destination[f"{prefix}weight.{key}"] = tensor
        destination.update(self.grid_tensors(prefix))
        if self.has_odd_type:
            destination.update(self.type_tensors(prefix))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.input_multiplier is not None:
            # safetensors refuses tensors that share memory.
            destination[f"{prefix}input_multiplier"] = self.input_multiplier.clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        start = f"{prefix}weight."
        tensors = {key[len(start) :]: t for key, t in state_dict.items() if key.startswith(start)}
        if not tensors:
            missing_keys.append(f"{start}header")
        elif self.device.type != "meta" or local_metadata.get("assign_to_params_buffers"):
            device = "cpu" if self.device.type == "meta" else self.device
            try:
                self._adopt(weight_from(tensors, device), prefix, state_dict)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}weight: {error}")
                return
        own = tuple(prefix + key for key in ("weight", *GRID_KEYS, FLOAT_TYPE))
        rest = {key: tensor for key, tensor in state_dict.items() if not key.startswith(own)}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self.bias = _as_bias(self.bias)
        self._share()

    def _adopt(self, packed: Weight, prefix: str, state_dict: Mapping[str, Any]) -> None:
        """Takes a loaded weight, and makes room for what it was converted with."""
        check_weight("it", packed, self.stored.packed.shape)
        self._set_grid(Grid.from_tensors(prefix, state_dict))
        self.stored.hold(packed)
        self._describe_weight()
        # A new tensor, since the layers that shared the old one may now differ.
        self.input_multiplier = None
        if f"{prefix}input_multiplier" in state_dict:
            self.input_multiplier = torch.ones(
                self.in_features, dtype=self.dtype, device=self.device
            )


class PackedLinear(PackedLayer, nn.Linear):
    """Stands for an `nn.Linear`."""

    is_plain_linear = True

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.multiply(input, self.bias)
        y: Tensor = self._multiply_eagerly(input)
        return y


class PackedConv1D(PackedLayer):
    """Stands for GPT-2's `Conv1D`, a linear layer whose weight is `[K, N]`."""

    @property
    def nf(self) -> int:
        return self.out_features

    @property
    def nx(self) -> int:
        return self.in_features

    def _as_original(self, matrix: Tensor) -> Tensor:
        return matrix.T

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.multiply(x, self.bias)
        y: Tensor = self._multiply_eagerly(x)
        return y


def check_weight(name: str, packed: Weight, shape: tuple[int, ...]) -> None:
    if tuple(packed.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {list(packed.shape)}; expected {list(shape)}")
    if packed._packed.has_gate:
        raise ValueError(f"{name} is packed with a gate; expected a single matrix")


def packed_layer(
    original: nn.Module,
    stored: Stored,
    bias: Tensor | None,
    grid: Grid | None = None,
    multiplier: Tensor | None = None,
) -> PackedLayer:
    """The module that stands for `original`, whose weight gives only its shape and type."""
    kind: type[PackedLayer] = PackedLinear
    if isinstance(original, PackedLayer):
        kind = type(original)
    elif isinstance(original, CONVOLUTIONS):
        from ._convolutions import PackedConv1d, PackedConv2d, PackedConv3d

        kind = (PackedConv1d, PackedConv2d, PackedConv3d)[len(original.kernel_size) - 1]
    elif is_transposed(original):
        from ._transformers_conv1d import PackedTransformersConv1D

        kind = PackedTransformersConv1D
    return kind(original, stored, bias, grid, multiplier)


def join_siblings(model: nn.Module, threads: int = 1) -> None:
    """Layers side by side, such as q, k and v, are likely to read one input. Each thread holds a
    second copy of one family's weights."""
    layers = {module for module in model.modules() if isinstance(module, PackedLayer)}
    for layer in layers:
        layer.prepare()
    layers = {layer for layer in layers if layer.has_siblings and not layer.stored.is_offloaded}
    families = [
        [child for child in parent.children() if isinstance(child, PackedLayer) and child in layers]
        for parent in model.modules()
        if not isinstance(parent, nn.Sequential | nn.ModuleList)
    ]
    uses = Counter(layer.stored for family in families for layer in family)
    for family in families:
        shared, depths = SharedInput(), Counter(layer.in_features for layer in family)
        for layer in family:
            layer.siblings = []
            layer.shared_input = shared if depths[layer.in_features] > 1 else None
        if len(untied := [layer.stored for layer in family if uses[layer.stored] == 1]) > 1:
            family[-1].siblings = untied
    joined = [family[-1].siblings for family in families if family and family[-1].siblings]
    in_parallel(join, joined, threads=threads)


def mark_odd_types(model: nn.Module) -> None:
    prevailing = prevailing_type(model.parameters()) or torch.float32
    for module in model.modules():
        if isinstance(module, PackedLayer):
            module.has_odd_type = module.dtype != prevailing


def describe(layer: PackedLayer) -> str:
    """Such as "int8, dynamic, 75% sparse, V=32"."""
    packed = layer.stored.packed
    parts = [packed.dtype]
    if "int8" in packed.dtype:
        parts.append("dynamic" if layer.input_scale is None else "static")
        parts += ["asymmetric"] * layer.is_asymmetric
    if packed.vector:
        parts.append(f"{100 * (1 - packed.density):.3g}% sparse, V={packed.vector}")
    elif packed.pattern:
        parts.append(packed.pattern)
    return ", ".join(parts)


def resident_bytes(layer: PackedLayer) -> int:
    tensors = (tensor for tensor in (layer.bias, layer.input_multiplier) if tensor is not None)
    return int(layer.stored.packed.nbytes) + sum(tensor.nbytes for tensor in tensors)
