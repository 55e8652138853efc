"""The one rule by which the fusion passes extend an epilogue."""

import numpy as np
import pytest
import torch

import sievelet as sv
from support import host, misaligned, on


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (("add", torch.empty(3, dtype=torch.int64, device="meta")), "operand is int64"),
        (("mul", torch.empty(3, dtype=torch.float64, device="meta")), "operand is float64"),
        (("add", torch.empty(3, dtype=torch.complex64, device="meta")), "complex64"),
        (("gate",), "expected it to be the first"),
        (("clamp", 2, 1), "expected min <= max"),
        (("quantize", 0.0), "expected a positive"),
        (("quantize", 0.1, 200), "-128 to 127"),
    ],
)
def test_a_refusal_says_why(step, reason):
    assert reason in sv.Epilogue().relu()._refusal(2, *step)


def test_twelve_steps_join_and_no_more():
    chain = sv.Epilogue()
    residual = torch.empty(2, 3, 4, dtype=torch.half, device="meta")
    for _ in range(12):
        assert chain._refusal(3, "add", residual) is None
        chain = chain.add(residual)
    assert "more than 12 steps" in chain._refusal(3, "relu")


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_what_joins_runs_with_any_strides(device, rank):
    shape = (2,) * rank
    values, scale, zero_point = (
        misaligned(on(device, np.full(shape, value, dtype)))
        for value, dtype in ((3, np.int8), (0.5, np.float32), (1, np.int8))
    )
    one = sv.Quantized(values, scale, zero_point, axis=range(rank))
    chain, steps = sv.Epilogue(), 0
    while chain._refusal(rank, "add", one) is None:
        chain, steps = chain.add(one), steps + 1
    assert 0 < steps < 12
    w = sv.pack(sv.Quantized(on(device, np.zeros((2, 2), np.int8))))
    assert (host(sv.linear(scale, w, None, chain, out=misaligned(scale))) == steps).all()
