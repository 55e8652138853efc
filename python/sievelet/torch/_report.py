"""What `convert` did to each layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._arguments import dtype_name
from ._walk import Layer, address_of, local_of, matrix_of, named_modules

#: An error of the whole model's output above these is warned of. A few percent of a language
#: model's logits can be much of its perplexity, which the divergence shows.
_LARGE_ERROR, _LARGE_DIVERGENCE = 0.1, 0.05
#: A parameter of no layer is listed if it has this many values, or this share of the model's bytes.
_LARGE_MATRIX = 1 << 16
_LARGE_SHARE = 0.05


@dataclass(frozen=True)
class Row:
    """What `convert` did to one layer."""

    #: The layer's name in the model.
    name: str
    #: `(N, K)`, or the shape of a parameter that is no layer's.
    shape: tuple[int, ...]
    #: Such as "int8, dynamic, 75% sparse, V=32", or the float type of a layer that was left.
    format: str
    #: The layer's size with its bias. A weight that layers share counts at the first of them.
    bytes: int
    #: The same before converting.
    original_bytes: int
    #: The norm of the change in the layer's product, over the norm of that product.
    error: float | None = None
    #: The predicted time in floats over that when converted, of the layer and those fused with it.
    speedup: float | None = None
    #: Why the layer was left to PyTorch, or None if it was converted.
    reason: str | None = None
    #: Remarks, such as that the layer was smoothed, or that dense would be faster.
    notes: tuple[str, ...] = ()
    #: The block of the Hadamard rotation, if the layer has one.
    rotation: int | None = None

    @property
    def converted(self) -> bool:
        """Whether the layer was converted. If not, `reason` says why."""
        return self.reason is None


def float_rows(layer: Layer) -> Iterator[Row]:
    """The rows of a layer's modules as they are before conversion."""
    for name, module in zip(layer.names, layer.modules, strict=True):
        weight = module.weight
        if not isinstance(weight, Tensor) or isinstance(weight, nn.UninitializedParameter):
            yield Row(name, (), "", 0, 0, reason=layer.reason)
            continue
        held = [weight, module.bias] if name == layer.name else []
        size = sum(t.numel() * t.element_size() for t in held if isinstance(t, Tensor))
        shape = tuple(matrix_of(module).shape)
        yield Row(name, shape, dtype_name(weight.dtype), size, size, reason=layer.reason)


def _bytes(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) else local_of(tensor).numel() * tensor.element_size()


def model_bytes(model: nn.Module) -> int:
    """Of all parameters, buffers and packed weights. What is shared counts once."""
    tensors = (*model.parameters(), *model.buffers())
    return sum(
        {(address_of(tensor), _bytes(tensor)): _bytes(tensor) for tensor in tensors}.values()
    )


def other_matrices(model: nn.Module, layers: Sequence[Layer]) -> tuple[list[Row], list[Row]]:
    """Rows for the large parameters that are no layer's weight, and for the embeddings."""
    of_layers = {inner for layer in layers for one in layer.modules for inner in one.modules()}
    seen = {id(parameter) for module in of_layers for parameter in module.parameters()}
    least_bytes = _LARGE_SHARE * model_bytes(model)
    matrices: list[Row] = []
    embeddings: list[Row] = []
    for prefix, module in named_modules(model):
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            size = _bytes(parameter)
            if id(parameter) in seen or not size or parameter.dim() < 2:
                continue
            seen.add(id(parameter))
            if parameter.numel() >= _LARGE_MATRIX or size >= least_bytes:
                reason = "an embedding is looked up, not multiplied"
                if not is_embedding:
                    reason = f"it is a bare parameter of {type(module).__name__}, not a layer"
                shape, dtype = tuple(parameter.shape), dtype_name(parameter.dtype)
                row = Row(name, shape, dtype, size, size, reason=reason)
                (embeddings if is_embedding else matrices).append(row)
    return matrices, embeddings


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def _cells(row: Row) -> list[str]:
    cells = [
        row.name or "(model)",
        "×".join(map(str, row.shape)),
        row.format + (f", rotation={row.rotation}" if row.rotation else ""),
        _size(row.bytes),
        "" if row.error is None else f"{row.error:.2%}",
        "" if row.speedup is None else f"{row.speedup:.2f}×",
        "; ".join(row.notes) if row.converted else f"left: {row.reason}",
    ]
    return [cell if cell.isprintable() else repr(cell) for cell in cells]


class Report(Sequence[Row]):
    """A row for each layer and each other large matrix, in the model's order, by position or by
    name. Prints as a table, with the embeddings last.

    `original_bytes` and `bytes` are the whole model's size before and after. `speedup` is the whole
    model's predicted speed-up for calls of `tokens` rows, or None for a convolutional network.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        calibrated: bool,
        *,
        embeddings: Sequence[Row] = (),
        original_bytes: int = 0,
        bytes: int = 0,
        error: float | None = None,
        divergence: float | None = None,
        speedup: float | None = None,
        tokens: int | None = None,
    ) -> None:
        self._rows = tuple(rows)
        self._calibrated = calibrated
        #: A row for each large embedding. These are never converted.
        self.embeddings = tuple(embeddings)
        #: Of the whole model's parameters, buffers and packed weights.
        self.original_bytes, self.bytes = original_bytes, bytes
        #: The relative error of the model's output on calibration inputs, or None if not measured.
        self.error = error
        #: The Kullback-Leibler divergence from the float model, if the output is logits.
        self.divergence = divergence
        #: Of the whole model, predicted for calls of `tokens` rows.
        self.speedup, self.tokens = speedup, tokens

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __contains__(self, key: object) -> bool:
        return any(key in (row, row.name) for row in self)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return {row.name: row for row in self}[key]
        return self._rows[key]

    def __repr__(self) -> str:
        heading = ["layer", "N×K", "format", "bytes", "error", "speed-up", ""]
        table = [heading, *map(_cells, (*self, *self.embeddings))]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(map("{:{}{}}".format, cells, "<><>>><", widths)).rstrip() for cells in table
        ]
        return "\n".join([*lines, *self._summary()])

    def _summary(self) -> Iterator[str]:
        converted = [row for row in self if row.converted]
        count = f"{len(converted)} of {len(self)} layers converted"
        if not converted:
            yield count
            return
        before = _size(sum(row.original_bytes for row in converted))
        yield (
            f"{count}, from {before} to {_size(sum(row.bytes for row in converted))}; "
            f"the whole model from {_size(self.original_bytes)} to {_size(self.bytes)}"
        )
        whole = ""
        if self.speedup is not None:
            whole = f"; the whole model's is {self.speedup:.2f}× at {self.tokens:,} tokens"
        yield f"speed-ups are predicted{whole}"
        if not self._calibrated:
            yield (
                "errors are on random inputs, and real ones can give far larger errors; "
                "pass calibration to measure those, and the whole model's"
            )
        elif self.error is None:
            yield "errors are on calibration inputs; the model's outputs could not be compared"
        else:
            error = self._errors() + ", which is large" * self._is_far_off()
            yield f"errors are on calibration inputs; the whole model's is {error}"

    def _is_far_off(self) -> bool:
        return not (
            (self.error or 0) <= _LARGE_ERROR and (self.divergence or 0) <= _LARGE_DIVERGENCE
        )

    def _errors(self) -> str:
        divergence = "" if self.divergence is None else f" (KL divergence {self.divergence:.2g})"
        return f"{self.error:.2%}{divergence}"
