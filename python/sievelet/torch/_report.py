"""What `convert` did to each layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._arguments import dtype_name
from ._walk import Layer, matrix_of


@dataclass(frozen=True)
class Row:
    name: str
    #: `(N, K)`.
    shape: tuple[int, ...]
    #: Such as "int8, dynamic, 75% sparse, V=32", or the float type of a layer that was left.
    format: str
    #: With the bias. A weight that layers share counts at the first of them.
    bytes: int
    original_bytes: int
    #: The norm of the change in the layer's product, over the norm of that product.
    error: float | None = None
    #: The predicted time of the float layer over that of the converted one.
    speedup: float | None = None
    #: Why the layer was left to PyTorch, or None if it was converted.
    reason: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def converted(self) -> bool:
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
        row.format,
        _size(row.bytes),
        "" if row.error is None else f"{row.error:.2%}",
        "" if row.speedup is None else f"{row.speedup:.2f}×",
        "; ".join(row.notes) if row.converted else f"left: {row.reason}",
    ]
    return [cell if cell.isprintable() else repr(cell) for cell in cells]


class Report(Sequence[Row]):
    """A row for each layer, in the model's order, by position or by name. Prints as a table."""

    def __init__(self, rows: Sequence[Row], calibrated: bool) -> None:
        self._rows = tuple(rows)
        self._calibrated = calibrated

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
        table = [["layer", "N×K", "format", "bytes", "error", "speed-up", ""], *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(map("{:{}{}}".format, cells, "<><>>><", widths)).rstrip() for cells in table
        ]
        converted = [row for row in self if row.converted]
        summary = f"{len(converted)} of {len(self)} layers converted"
        if converted:
            before = _size(sum(row.original_bytes for row in converted))
            after = _size(sum(row.bytes for row in converted))
            inputs = "calibration" if self._calibrated else "random"
            summary += f", from {before} to {after}; errors on {inputs} inputs; speed-ups predicted"
        return "\n".join([*lines, summary])
