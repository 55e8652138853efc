"""A result is of its input's kind."""

import numpy as np
import pytest
import torch

import sievelet as sv
from support import Foreign, crowded_boxes


def converters(name):
    if name == "cupy":
        cupy = pytest.importorskip("cupy")
        return cupy.asarray, cupy.asnumpy, cupy.ndarray
    if name == "jax":
        jax = pytest.importorskip("jax")
        return jax.numpy.asarray, np.asarray, jax.Array
    return {
        "numpy": (lambda array: array[::-1].copy()[::-1], np.asarray, np.ndarray),
        "parameter": (
            lambda array: torch.nn.Parameter(torch.tensor(array)),
            np.asarray,
            torch.Tensor,
        ),
        "foreign": (Foreign, np.asarray, np.ndarray),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "numpy",
        "parameter",
        "foreign",
        *(pytest.param(n, marks=pytest.mark.gpu) for n in ("cupy", "jax")),
    ],
)
def test_results_come_in_kind(rng, name, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    wrap, unwrap, kind = converters(name)
    x, weight = rng.normal(size=(2, 9, 40)).astype(np.float32)
    boxes, scores = crowded_boxes(rng, 100)

    def results(convert):
        w = sv.pack(sv.quantize(convert(weight), axis=0))
        y = sv.linear(convert(x), w, convert(x[:, 0]), sv.Epilogue().relu())
        return (
            y,
            sv.dequantize(sv.quantize(convert(x))),
            sv.nms(convert(boxes), convert(scores), 0.5),
        )

    for got, expected in zip(results(wrap), results(torch.tensor), strict=True):
        assert isinstance(got, kind)
        assert np.array_equal(unwrap(got), expected.numpy())
