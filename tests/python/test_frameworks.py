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


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_a_trace_that_would_miss_the_kernels_is_refused():
    x = torch.randn(4, 4)
    w = sv.pack(x)
    for call in (lambda x: sv.linear(x, w), lambda x: sv.nms_padded(x, x[0], 0.5)):
        with pytest.raises(TypeError, match=r"torch\.jit\.trace cannot record"):
            torch.jit.trace(call, x)


def test_a_sign_that_dlpack_would_drop_is_refused():
    z, w = torch.tensor([[1j, 2j]]), sv.pack(torch.eye(2))
    with pytest.raises(ValueError, match="x is negated lazily"):
        sv.linear(z.conj().imag, w)
    assert sv.linear(z.imag, w).tolist() == [[1, 2]]
