"""Running the backend's passes without Inductor, and cases that run with it too."""

import math
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

import sievelet as sv
from sievelet.torch._explain import describe, interpreter
from sievelet.torch._fusion import fuse

PLUMBING = {"view", "reshape", "permute", "expand", "slice", "sym_size", "getitem", "squeeze"}


def assert_near(got, expected, share=0.02):
    """A rounding less before a quantizer moves a few values by a step."""
    assert got.shape == expected.shape
    assert (got - expected).float().norm() <= share * expected.float().norm()


@dataclass
class Fused:
    """A function through the passes: the operators that are left, and the passes' notes."""

    function: object
    dynamic: bool = False
    as_on_gpu: bool = False

    def __post_init__(self):
        self.graphs = 0
        backend = interpreter(self._rewrite)
        self.compiled = torch.compile(
            self.function, backend=backend, fullgraph=True, dynamic=self.dynamic
        )

    def _rewrite(self, graph):
        self.graphs += 1
        self.notes = describe(fuse(graph, self.as_on_gpu))
        calls = [n for n in graph.nodes if isinstance(n.target, torch._ops.OpOverload)]
        names = [node.target.__name__.partition(".")[0] for node in calls]
        self.operators = [name for name in names if name not in PLUMBING]

    def check(self, *inputs, tolerance=1e-5):
        copies = [each.clone() for each in inputs]
        with torch.no_grad():
            got, expected = self.compiled(*inputs), self.function(*copies)
        close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True, "check_stride": True}
        torch.testing.assert_close((got, list(inputs)), (expected, copies), **close)
        return self

    def check_near(self, *inputs):
        with torch.no_grad():
            results = tree_leaves(self.compiled(*inputs)), tree_leaves(self.function(*inputs))
        for got, expected in zip(*results, strict=True):
            assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
            assert_near(got, expected, 0.002 if inputs[0].dtype == torch.float32 else 0.02)
        return self


def awkward_tokens(device):
    """Rows of ties, of near ties, of zeros, of tiny and huge values, and with a NaN or infinity."""
    x = torch.randn(64, 256)
    x[:32] = (torch.arange(256) - 128.5).clamp(-127, 127) * (torch.rand(32, 1) + 0.1)
    x[32], x[33], x[34], x[35, 7], x[36, 9] = 0, x[33] * 1e-41, x[34] * 1e37, math.nan, -math.inf
    x[37] = (torch.arange(256) - 128.5) * 0.37
    return x.to(device)


def quantized_after_a_kernel(device):
    """With the identity for a weight, a result shows each integer and each scale."""
    w = sv.pack(sv.Quantized(torch.eye(256, device=device).to(torch.int8)), vector=None)

    def run(x):
        static = (sv.quantize(-x, 0.37, 5), sv.quantize(-x, 0.37, 130, dtype="uint8"))
        return [sv.linear(each, w) for each in static]

    return run
