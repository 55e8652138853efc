"""The planner's constants against the committed timings, which needs no GPU."""

import pytest
from bench import fit


def test_sparse_choices_are_near_the_best_on_unseen_shapes():
    timings = fit.Timings("sparse", "publishing")
    losses = timings.losses(fit.read_constants().values())
    assert len(timings) > 100
    assert losses.mean() <= 0.04
    assert losses.max() <= 0.26  # what the model reaches today


def test_a_fit_mends_a_wrong_constant_and_leaves_unrelated_ones():
    constants = fit.read_constants()
    wrong = constants | {"bands_gather": 2 * constants["bands_gather"]}
    fitted = fit.fit(fit.Timings("sparse", "tuning"), wrong)
    assert fitted["bands_gather"] == pytest.approx(constants["bands_gather"], rel=0.1)
    assert fitted["dense_block"] == constants["dense_block"]
