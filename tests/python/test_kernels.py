"""The tests reach kernels through `every_plan`, so that must reach every kernel."""

import numpy as np

import reference
import sievelet as sv
from sievelet import _explain, _native
from support import (
    assert_rounded,
    every_plan,
    host,
    on,
    random_quantized,
    strip_mask,
    two_four_matrix,
)


def products(device, rng):
    """An operator, its operands and their exact product, for a weight of each format."""
    x, weight = (random_quantized(rng, device, (rows, 384), "int8", 0) for rows in (200, 264))
    yield sv.linear, (x, sv.pack(weight)), reference.real(x) @ reference.real(weight).T
    weight = two_four_matrix(rng, device, (264, 384), "int8")
    yield (
        sv.linear,
        (x, sv.pack(weight, pattern="2:4")),
        reference.real(x) @ reference.real(weight).T,
    )
    x = on(device, rng.normal(size=(384, 200)), "float16")
    for vector in (1, 32, 128):
        mask = strip_mask(rng, (264, 384), vector, 0.25)
        weight = on(device, rng.normal(size=mask.shape) * mask, "float16")
        w, expected = sv.pack(weight, vector=vector), host(weight) @ host(x)
        yield sv.spmm, (w, x), expected
        yield sv.linear, (x.T.contiguous(), w), expected.T
    x, weight = (random_quantized(rng, device, (rows, 384), "int8", 0) for rows in (200, 264))
    weight.values.mul_(on(device, strip_mask(rng, weight.shape, 64, 0.25)))
    yield sv.linear, (x, sv.pack(weight, vector=64)), reference.real(x) @ reference.real(weight).T


def test_every_kernel_of_the_device_runs_under_every_plan(device):
    ran = set()
    for op, operands, expected in products(device, np.random.default_rng(0)):
        plans = _explain.candidates(op, *operands)
        for plan, description in zip(plans, every_plan(op, *operands), strict=True):
            assert f"kernel: {description};" in sv.explain(op, *operands)
            result = host(op(*operands, out_dtype="float32"))
            assert_rounded(result, expected, "float32", 5e-4, description)
            ran.add(plan.kernel)
    assert ran == set(_native.kernels_of(-1 if device == "cpu" else 0))
