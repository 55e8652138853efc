"""A small graph of the operators, which fuses itself."""

import sys
from collections.abc import Mapping
from typing import Any

from . import _native
from ._arguments import Array
from ._frameworks import NUMPY, Framework, Torch, framework_of
from ._graph_builder import Builder, check_text
from ._streams import StreamUses
from ._values import Dimension, Value

Ports = dict[str, tuple[tuple[Dimension, ...], str]]


def _check_names(name: str, given: object, known: list[str], needs_all: bool) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} is a {type(given).__name__}; expected a dict of {known}")
    if given.keys() - known or (needs_all and len(given) != len(known)):
        raise ValueError(
            f"{name} has {list(given)}; expected {'' if needs_all else 'some of '}{known}"
        )


class Graph(Builder):
    """A small graph of sievelet's operators, which fuses them and takes its shapes from each call.

    Add nodes with its methods, finish it with `set_outputs`, and call `run`. A finished graph is
    immutable, and may be shared by threads and streams.
    """

    def __init__(self, device: Any = "cpu") -> None:
        if str(device) == "cuda" and "torch" in sys.modules:
            device = f"cuda:{Torch().current_gpu()}"
        self._adopt(_native.Graph(str(device)))

    @classmethod
    def _wrapping(cls, native: _native.Graph) -> "Graph":
        """For a graph that owns its weights' buffers."""
        graph = cls.__new__(cls)
        graph._adopt(native)
        return graph

    def _adopt(self, native: _native.Graph) -> None:
        Builder.__init__(self, native)
        self._note_ports()
        self._streams: list[StreamUses] = []
        self._known_streams: set[int] = set()
        self._gpu = int(native.device.partition(":")[2] or -1)

    def _note_stream(self, framework: Framework) -> None:
        stream = framework.stream(self._gpu)
        if stream not in self._known_streams:
            for uses in self._streams:
                if stream not in uses:
                    uses.add_current(framework)
            self._known_streams.add(stream)

    def _note_ports(self) -> None:
        outputs = self._graph.outputs
        self._input_names = list(self.inputs)
        self._output_names = list(self.outputs)
        #: For each count that was added after the outputs, whose rows it counts.
        self._counted = [outputs[rows][0] for *_, rows in outputs if rows is not None]

    @property
    def device(self) -> str:
        """Where the graph runs, such as "cpu" or "cuda:0"."""
        return self._graph.device

    @property
    def inputs(self) -> Ports:
        """The shape and type of each input, by name."""
        return {name: (shape, dtype) for name, shape, dtype, _ in self._graph.inputs}

    @property
    def outputs(self) -> Ports:
        """The shape and type of each output, by name."""
        ports = self._graph.outputs
        return {name: (shape, dtype) for name, shape, dtype, rows in ports if rows is None}

    def set_outputs(self, outputs: Mapping[str, Value]) -> None:
        """Finishes the graph, and fuses it. A quantized output comes without its scale."""
        if not isinstance(outputs, Mapping):
            kind = type(outputs).__name__
            raise TypeError(f"outputs is a {kind}; expected a dict from names to values")
        self._graph.finish(
            [
                (check_text("an output's name", name), self._id(f"output {name!r}", value))
                for name, value in outputs.items()
            ]
        )
        # The two weights of a fused gate have moved to one buffer.
        self._weights = [w for w in self._weights if self._graph.reads_buffer_of(w._packed)]
        self._streams = [w._streams for w in self._weights if w._streams is not None]
        self._note_ports()

    def _arrays(self, inputs: Mapping[str, Array]) -> list[Array]:
        names = self._input_names
        if not self._output_names:
            raise ValueError("the graph has no outputs; expected a call of set_outputs first")
        if type(inputs) is not dict or list(inputs) != names:
            _check_names("inputs", inputs, names, needs_all=True)
        return [inputs[name] for name in names]

    def run(
        self,
        inputs: Mapping[str, Array],
        *,
        fuse: bool = True,
        out: Mapping[str, Array] | None = None,
        workspace: Array | None = None,
    ) -> dict[str, Array]:
        """The outputs by name, of the first input's kind. `fuse=False` runs every node alone.

        The framework provides the outputs and the workspace, but for those that are given.
        """
        arrays = self._arrays(inputs)
        framework = framework_of(arrays[0])
        names = self._output_names
        results: list[Array] = [None] * (len(names) + len(self._counted))
        if out is not None:
            _check_names("out", out, names, needs_all=False)
            results[: len(names)] = map(out.get, names)
        self._graph.run(framework, arrays, results, workspace, bool(fuse))
        if self._streams:
            self._note_stream(framework)
        if out is not None or workspace is not None:
            for given in (workspace, *(out or {}).values()):
                framework_of(given).mark_written(given)
        outputs = dict(zip(names, map(framework.finish, results), strict=False))
        for name, count in zip(self._counted, results[len(names) :], strict=True):
            outputs[name] = outputs[name][: int(framework.finish(count))]
        return outputs

    def workspace(self, inputs: Mapping[str, Array], *, fuse: bool = True) -> int:
        """Workspace bytes for these inputs, and for any like them with smaller extents."""
        arrays = self._arrays(inputs)
        return self._graph.workspace(framework_of(arrays[0]), arrays, bool(fuse))

    def explain(self, inputs: Mapping[str, Array] | None = None, *, fuse: bool = True) -> str:
        """Each kernel, what went into it, and why anything did not; with inputs, also its plan."""
        arrays = [] if inputs is None else self._arrays(inputs)
        return self._graph.explain(framework_of(arrays[0]) if arrays else NUMPY, arrays, bool(fuse))

    def __copy__(self) -> "Graph":
        return self

    def __repr__(self) -> str:
        return f"Graph(inputs={list(self.inputs)}, outputs={list(self.outputs)}, on {self.device})"
