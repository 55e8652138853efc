"""`prune` and `pack`."""

import copy

import numpy as np
import pytest
import scipy.sparse
import torch

import sievelet as sv
from support import host, on, strip_mask


@pytest.mark.parametrize("vector", [8, 16, 32, 64, 128])
@pytest.mark.parametrize("sparsity", [0, 0.5, 0.75, 0.875, 1])
def test_the_aligned_pattern_keeps_the_best_of_each_residue(rng, vector, sparsity):
    weight = rng.normal(size=(256, 512))
    mask = sv.prune(weight, sparsity, vector=vector)
    assert mask.dtype == bool
    strips = mask.reshape(-1, vector, 512)
    assert (strips == strips[:, :1]).all()
    worth = (weight**2).reshape(-1, vector, 4, 16, 8).sum(1)
    places = (-worth).argsort(2).argsort(2)
    assert np.array_equal(strips[:, 0].reshape(worth.shape), places < 16 * (1 - sparsity))


def test_free_columns_follow_the_scores(rng):
    scores = rng.random((10, 50))
    mask = sv.prune(np.ones((10, 50)), 0.9, vector=4, scores=scores, aligned=False)
    for first in (0, 4, 8):
        best = np.sort(np.argsort(-scores[first : first + 4].sum(0))[:5])
        assert all(np.array_equal(np.flatnonzero(row), best) for row in mask[first : first + 4])


@pytest.mark.parametrize(
    ("shape", "sparsity"), [((70, 1000), 0.8), ((33, 4096), 0.93), ((5, 100), 0.3)]
)
def test_other_sparsities_are_met_closely(rng, shape, sparsity):
    assert abs(1 - sv.prune(rng.normal(size=shape), sparsity).mean() - sparsity) <= 0.01


def test_a_miss_is_reported():
    with pytest.warns(UserWarning, match="reached sparsity 0.75, not 0.8"):
        sv.prune(np.ones((32, 128)), 0.8)


@pytest.mark.parametrize("vector", [1, 2, 4, 8, 16, 32, 64, 128])
def test_the_vector_is_detected(device, rng, vector):
    weight = on(device, rng.normal(size=(256, 512)), "float16")
    assert sv.pack(weight).vector is None
    weight *= sv.prune(weight, 0.75, vector=vector)
    w = sv.pack(weight)
    assert (w.vector, w.density, w.shape, w.dtype) == (vector, 0.25, (256, 512), "float16")
    assert sv.pack(sv.quantize(weight, axis=0)).vector == (vector if vector >= 8 else None)
    assert vector < 16 or w.nbytes <= 1.15 * 0.25 * weight.nbytes
    assert torch.equal(copy.deepcopy(w).to_dense(), weight)


def test_dtype_rounds_and_nothing_else_does(rng):
    weight = rng.normal(size=(5, 9))
    assert np.array_equal(
        sv.pack(weight, dtype=np.float16).to_dense(), weight.astype(np.float32).astype(np.float16)
    )
    with pytest.raises(TypeError, match="weight is float64"):
        sv.pack(weight)
    with pytest.raises(ValueError, match="overflows float16"):
        sv.pack(weight * 1e6, dtype="float16")


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [("float16", 65519, 65520), ("bfloat16", 3.39e38, 3.4e38), ("float32", 3.4e38, 3.5e38)],
)
def test_no_finite_weight_becomes_infinite(dtype, fits, overflows):
    weight = torch.tensor([[fits, -np.inf]], dtype=torch.float64)
    expected = weight.float().to(getattr(torch, dtype))
    assert expected[0, 0].isfinite()
    assert torch.equal(sv.pack(weight, dtype=dtype).to_dense(), expected)
    for number in (-overflows, 1e300):
        large = torch.tensor([[1, number]], dtype=torch.float64)
        with pytest.raises(ValueError, match=f"weight holds .* overflows {dtype}"):
            sv.pack(large, dtype=dtype)
        with pytest.raises(ValueError, match=f"gate holds .* overflows {dtype}"):
            sv.pack(weight, gate=large, dtype=dtype)


@pytest.mark.filterwarnings("ignore:prune reached")
@pytest.mark.parametrize("shape", [(2**40, 0), (0, 2**40)])
def test_an_empty_weight_of_any_length_is_pruned(shape):
    assert sv.prune(np.empty(shape, np.float32), 0.5).shape == shape


def test_rows_may_lie_apart_backwards_or_on_each_other(rng):
    wide = rng.normal(size=(40, 300)).astype(np.float32)
    for view in (wide[::2, 7:270], wide[::-1], wide.T, np.broadcast_to(wide[0], (9, 300))):
        own = view.copy()
        assert np.array_equal(sv.pack(view).to_dense(), own)
        assert np.array_equal(sv.prune(view, 0.5, vector=2), sv.prune(own, 0.5, vector=2))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "kind",
    [
        scipy.sparse.csr_array,
        scipy.sparse.csc_matrix,
        scipy.sparse.coo_array,
        lambda dense: torch.tensor(dense).to_sparse_csr(),
        lambda dense: torch.tensor(dense).to_sparse(),
    ],
)
def test_other_libraries_sparse_matrices(device, rng, kind):
    dense = (rng.normal(size=(40, 90)) * strip_mask(rng, (40, 90), 1, 0.1)).astype(np.float32)
    assert np.array_equal(host(sv.pack(kind(dense), device=device).to_dense()), dense)
