"""Graphs with very many values. Work that grew with their square would take minutes."""

import numpy as np
import pytest

import sievelet as sv

X = np.arange(4, dtype=np.float32)


def test_many_outputs_that_are_alive_together(tmp_path):
    graph = sv.Graph()
    x = graph.input("x", [4])
    values = [x + number for number in range(10_000)]
    graph.set_outputs({str(n): value * value for n, value in enumerate(values)})
    sv.save(tmp_path / "graph.safetensors", graph)
    results = sv.load(tmp_path / "graph.safetensors").run({"x": X})
    expected = np.square(X + np.arange(10_000, dtype=np.float32)[:, None])
    assert np.array_equal(list(results.values()), expected)


def test_a_long_chain_of_views_and_conversions():
    graph = sv.Graph()
    value = graph.input("x", [4]) + 1
    for _ in range(10_000):
        value = graph.convert(value, "float32")
    views = {str(n): (value := graph.reshape(value, [4])) for n in range(10_000)}
    graph.set_outputs(views)
    assert graph.workspace({"x": X}) > 0
    assert np.array_equal(list(graph.run({"x": X}).values()), [X + 1] * 10_000)


def test_every_overlap_among_many_arrays_is_found(rng):
    graph = sv.Graph()
    graph.set_outputs({f"y{n}": graph.input(f"x{n}", [3]) + 1 for n in range(4)})
    names = [*graph.inputs, *graph.outputs]
    memory = np.zeros(150, np.float32)
    refused = 0
    for starts in rng.integers(148, size=(300, 8)):
        arrays = {name: memory[at : at + 3] for name, at in zip(names, starts, strict=True)}
        out = {name: arrays.pop(name) for name in graph.outputs}
        if (abs(starts[4:, None] - starts) < 3).sum() == 4:  # each output meets only itself
            graph.run(arrays, out=out)
            continue
        refused += 1
        with pytest.raises(ValueError, match="out overlaps an"):
            graph.run(arrays, out=out)
    assert 50 < refused < 250
