"""The edges of a `Graph`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._graph_builder import Builder

#: An extent, a symbol that each call binds, or None for any extent.
Dimension = int | str | None

#: Stands for an input that was left out, and for the grid of bytes that have none.
ABSENT = -1


class Value:
    """A node's result. `+`, `-`, `*` and `/` add nodes to its graph."""

    __slots__ = ("_graph", "_id")
    __array_ufunc__ = None  # so that `array + value` comes here

    def __init__(self, graph: "Builder", number: int) -> None:
        self._graph = graph
        self._id = number

    @property
    def shape(self) -> tuple[Dimension, ...]:
        """For each axis a size, the name of a size, or None if it is not known yet."""
        return self._graph._graph.facts(self._id)[0]

    @property
    def dtype(self) -> str:
        """The name of the element type, such as "float32"."""
        return self._graph._graph.facts(self._id)[1]

    @property
    def scale(self) -> "Value | float":
        """The scale of a quantized value, and otherwise 1."""
        return self._part(self._graph._graph.facts(self._id)[3], 1.0)

    @property
    def zero_point(self) -> "Value | float":
        """The zero point of a quantized value, and otherwise 0."""
        return self._part(self._graph._graph.facts(self._id)[4], 0)

    def _part(self, part: int, otherwise: float) -> "Value | float":
        if part == ABSENT:
            return otherwise
        number = self._graph._graph.facts(part)[2]
        return Value(self._graph, part) if number is None else type(otherwise)(number)

    def __add__(self, other: Any) -> "Value":
        return self._graph.add(self, other)

    def __radd__(self, other: Any) -> "Value":
        return self._graph.add(other, self)

    def __sub__(self, other: Any) -> "Value":
        return self._graph.sub(self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self._graph.sub(other, self)

    def __mul__(self, other: Any) -> "Value":
        return self._graph.mul(self, other)

    def __rmul__(self, other: Any) -> "Value":
        return self._graph.mul(other, self)

    def __truediv__(self, other: Any) -> "Value":
        return self._graph.div(self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self._graph.div(other, self)

    def __neg__(self) -> "Value":
        return self._graph.mul(self, -1.0)

    def __repr__(self) -> str:
        return f"Value(%{self._id}, shape={self.shape}, {self.dtype})"
