"""Seeded random graphs: fused, unfused, and node by node against numpy.

Every value is float32 or quantized, and float products have exact sums, so that fusing must not
change a single bit.
"""

import numpy as np
import pytest
import scipy.special
import torch

import reference
import sievelet as sv
from support import Guarded, host, misaligned, on, strip_mask

WIDTHS = [16, 24, 37]
GRID = 1 / 16
#: Extents of the symbols: first the largest, then operands that enlarge products, and back.
BINDINGS = [
    {"a": 3, "b": 3, "s": 16, "t": 16},
    {"a": 1, "b": 3, "s": 16, "t": 16},
    {"a": 3, "b": 1, "s": 1, "t": 7},
    {"a": 2, "b": 2, "s": 5, "t": 5},
    {"a": 1, "b": 1, "s": 1, "t": 1},
    {"a": 2, "b": 2, "s": 0, "t": 0},
    {"a": 3, "b": 3, "s": 16, "t": 16},
]
BINARY = {name: function for name, function in reference.BINARY.items() if name != "div"}
ACTIVATIONS = {name: f for name, f in reference.ACTIVATIONS.items() if name != "gelu_tanh"}
ACTIVATIONS["leaky_relu"] = lambda x: np.where(x < 0, 0.01 * x, x)


class RandomGraph:
    def __init__(self, seed, device):
        self.rng = np.random.default_rng(seed)
        self.device = device
        self.graph = sv.Graph(device)
        self.weights = {}
        self.checks = []  # a value, what it should be given its inputs, those, and the tolerance
        width = self.choice(WIDTHS)
        shapes = {"x": ["a", "s", width], "y": ["b", "t", width], "z": ["b", 1, 1]}
        self.values = [self.graph.input(name, shape) for name, shape in shapes.items()]
        self.inputs = list(self.values)
        moves = [self.linear] * 3 + [self.binary] * 3 + [self.activate, self.quantize] * 2
        moves += [self.gate, self.sparse_pair, self.divide, self.softmax, self.reshape, self.slice]
        for _ in range(self.rng.integers(3, 22)):
            value = self.choice(moves)(self.pick())
            self.values.append(self.graph.label(value, self.choice(["x", "layer", ""])))
        self.outputs = {"x": self.values[-1], "again": self.pick(), "other": self.pick()}

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def pick(self, widths=None):
        """Mostly the latest value, for chains; else an earlier one, for diamonds."""
        fitting = [v for v in self.values if widths is None or v.shape[-1] in widths]
        return fitting[-1] if self.rng.random() < 0.6 else self.choice(fitting)

    def note(self, value, expected, *inputs, tolerance=1e-5):
        self.checks.append((value, expected, inputs, tolerance))
        return value

    def weight(self, features, depth, kind):
        """One of two for each shape and kind, so that layers often share them."""
        key = (features, depth, kind, self.rng.integers(2))
        if key not in self.weights:
            values = self.rng.integers(-20, 21, (features, depth))
            dtype, vector = kind
            if vector:
                values *= strip_mask(self.rng, values.shape, vector, 0.4)
            given = on(self.device, values / 64, dtype if dtype != "int8" else None)
            if dtype == "int8":
                given = sv.Quantized(on(self.device, values, "int8"), 1 / 64)
            self.weights[key] = sv.pack(given, vector=vector), values / 64
        return self.weights[key]

    def on_grid(self, x):
        dtype, zero_point = self.choice([("int8", 0), ("int8", -5), ("uint8", 131)])
        low = np.iinfo(dtype).min - zero_point
        q = self.graph.quantize(x, GRID, zero_point, dtype=dtype)
        return self.note(q, lambda x: np.rint(x / GRID).clip(low, low + 255) * GRID, x)

    def dequantize(self, q, dtype="float32"):
        return self.note(self.graph.dequantize(q, dtype), lambda q: q, q)

    def product(self, x, features, kind, is_exact=True):
        w, matrix = self.weight(features, x.shape[-1], kind)
        # A bias rounds once where an addition after the product rounds twice.
        has_bias = not is_exact or self.rng.random() < 0.5
        bias = self.rng.normal(size=features).astype(np.float32) * has_bias
        y = self.graph.linear(x, w, bias if has_bias else None, out_dtype="float32")
        return self.note(y, lambda x: x @ matrix.T + bias, x, tolerance=1e-5 if is_exact else 0.05)

    def layer(self, x, kind):
        q = self.on_grid(x)
        x = q if kind[0] == "int8" else self.dequantize(q, kind[0])
        return self.product(x, self.choice(WIDTHS), kind)

    def linear(self, x):
        kind = self.choice([("int8", None), ("int8", None), ("int8", 8), ("float16", 16)])
        if kind[0] == "int8" and self.rng.random() < 0.4:
            return self.product(x, self.choice(WIDTHS), kind, is_exact=False)
        return self.layer(x, kind)

    def sparse_pair(self, x):
        kind = self.choice([("int8", 8), ("float16", 8), ("bfloat16", 32), ("float32", 1)])
        return self.layer(self.choice([self.activate, self.binary])(self.layer(x, kind)), kind)

    def gate(self, x):
        q, features = self.on_grid(x), self.choice(WIDTHS)
        kind = self.choice([("int8", None)] * 3 + [("int8", 8)])
        factors = [self.activate(self.product(q, features, kind)), self.product(q, features, kind)]
        a, b = factors[:: self.choice([1, -1])]
        return self.note(a * b, np.multiply, a, b)

    def operand_for(self, x):
        width = x.shape[-1]
        kind = self.rng.integers(5)
        if kind == 0:
            return float(np.float32(self.rng.normal()))
        if kind == 1:
            values = self.rng.normal(size=width).astype(np.float32)
            return self.note(self.graph.constant(values), lambda: values)
        return self.pick(None if width == 1 else [1, width])

    def binary(self, x):
        name = self.choice(["add", *BINARY])
        a, b = [x, self.operand_for(x)][:: self.choice([1, -1])]
        return self.note(getattr(self.graph, name)(a, b), BINARY[name], a, b)

    def divide(self, x):
        divisor = self.note(self.graph.clamp(x, 0.5, 4), lambda x: x.clip(0.5, 4), x)
        dividend = self.operand_for(x)
        return self.note(self.graph.div(dividend, divisor), np.divide, dividend, divisor)

    def activate(self, x):
        name = self.choice(list(ACTIVATIONS))
        return self.note(getattr(self.graph, name)(x), ACTIVATIONS[name], x)

    def floats(self, x):
        return x if x.dtype == "float32" else self.dequantize(x)

    def quantize(self, x):
        if self.rng.random() < 0.7:
            q = self.on_grid(x)
            return self.choice([q, self.dequantize(q)])
        keywords = self.choice([{"axis": (0, 1)}, {"dtype": "uint8", "symmetric": False}])
        y = self.graph.dequantize(self.graph.quantize(self.floats(x), **keywords))
        return self.note(y, lambda x: x, x, tolerance=1 / 250)

    def softmax(self, x):
        axis = self.choice([-1, -1, 1, 0])
        y = self.graph.softmax(self.floats(x), axis)
        return self.note(y, lambda x: scipy.special.softmax(x, axis), x)

    def reshape(self, x):
        batch, _, width = x.shape
        if batch is None:
            return self.activate(x)
        rows = self.graph.reshape(x, [-1, width])
        rows = self.choice([rows, self.graph.mul(rows, 1.0)])
        return self.note(self.graph.reshape(rows, [batch, -1, width]), lambda x: x, x)

    def slice(self, x):
        width = self.choice([w for w in (1, *WIDTHS) if w <= x.shape[-1]])
        begin = x.shape[-1] - width
        y = self.graph.slice(x, -1, begin, begin + width)
        return self.note(y, lambda x: x[..., begin:], x)

    def feed(self, binding):
        arrays = {}
        for name, (shape, _) in self.graph.inputs.items():
            values = self.rng.normal(size=[binding.get(n, n) for n in shape])
            arrays[name] = on(self.device, values, "float32")
        return arrays


@pytest.mark.parametrize("seed", range(150))
def test_fusing_changes_nothing(device, seed):
    random = RandomGraph(seed, device)
    graph = random.graph
    graph.set_outputs(random.outputs)
    largest = random.feed(BINDINGS[0])
    workspaces = {f: Guarded(device, [graph.workspace(largest, fuse=f)], "uint8") for f in (0, 1)}
    for binding in BINDINGS:
        inputs = random.feed(binding)
        fused, unfused = (graph.run(inputs, fuse=f, workspace=workspaces[f].out) for f in (1, 0))
        strided = graph.run(
            {name: misaligned(array) for name, array in inputs.items()},
            out={name: misaligned(torch.zeros_like(array)) for name, array in fused.items()},
        )
        for name, expected in unfused.items():
            for got in (fused, strided):
                note = f"{name} with {binding}\n{graph.explain(inputs)}"
                np.testing.assert_array_equal(host(got[name]), host(expected), note, strict=True)
    for workspace in workspaces.values():
        workspace.result()


@pytest.mark.parametrize("seed", range(40))
def test_each_node_agrees_with_numpy(device, seed):
    random = RandomGraph(seed, device)
    values = random.inputs + [value for value, *_ in random.checks]
    random.graph.set_outputs({repr(value): value for value in values})
    for binding in BINDINGS[1:4]:
        results = random.graph.run(random.feed(binding))

        def meaning(value, results=results):
            if isinstance(value, float):
                return value
            return (host(results[repr(value)]).astype(float) - value.zero_point) * value.scale

        for value, function, inputs, tolerance in random.checks:
            expected = function(*map(meaning, inputs))
            reach = max([1, *(np.abs(each).max() for each in [expected, *map(meaning, inputs)])])
            np.testing.assert_allclose(
                meaning(value), expected, 0, tolerance * reach, err_msg=repr(value)
            )


def test_the_graphs_reach_every_kind_of_fusion():
    reports = ""
    for seed in range(150):
        random = RandomGraph(seed, "cpu")
        random.graph.set_outputs(random.outputs)
        inputs = random.feed(BINDINGS[1])
        reports += random.graph.explain({name: misaligned(x) for name, x in inputs.items()})
    for sign in [
        "has another reader",
        "is an output",
        "twice",
        "stays feature-major",
        "since an operand enlarges the product",
        "folded:",
        "the gate is a kernel of its own",
        "copies x, since it has gaps",
    ]:
        assert sign in reports
    assert any(line.count(" linear") == 2 and "kernel" in line for line in reports.splitlines())
