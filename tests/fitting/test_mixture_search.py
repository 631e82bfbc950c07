"""A mixture ends no worse than one with fewer components."""

import warnings

import jax
import numpy as np
import pytest
from scipy import stats

import jaxinfo as ji
from jaxinfo._solver import loop
from tests.helpers import assert_close


def make_tied_durations(seed):
    """Two clusters and a block of ties in each, onto which extra components collapse."""
    rng = np.random.default_rng(seed)
    clusters = rng.normal([1.9, 4.3], [0.2, 0.45], (100, 2)).ravel()
    return np.r_[clusters, [2.0] * 25, [4.0] * 55]


def fit_quietly(model, data):
    with warnings.catch_warnings(action="ignore", category=ji.ConvergenceWarning):
        return ji.fit(model, data)


@pytest.mark.slow
def test_loss_does_not_rise_with_the_component_count():
    rng = np.random.default_rng(0)
    samples = [*map(make_tied_durations, range(4)), *rng.gamma(2, size=(4, 280)).round(1)]
    for data in samples:
        results = [fit_quietly(ji.Mixture.of(ji.Normal, count), data) for count in (2, 3, 5)]
        assert (np.diff([result.loss for result in results]) < 2e-5).all()
        for result in results:
            assert result.status in (ji.Status.CONVERGED, ji.Status.UNIDENTIFIED)
            d = jax.tree.map(np.float64, result.distribution)
            densities = stats.norm(d.components.loc, d.components.scale).pdf(data[:, None])
            assert_close(result.loss, -np.log(densities @ d.mixing.parameters["probs"]).mean())


@pytest.mark.slow
def test_gaussian_mixture_compiles_no_descent_fallback(monkeypatch):
    monkeypatch.setattr(loop, "choose_descent", lambda *_: pytest.fail("descent was traced"))
    x = np.random.default_rng(0).normal(size=60) + np.repeat([0, 9], 30)
    result = jax.jit(lambda x: ji.fit(ji.Mixture.of(ji.Normal, 2), x, max_steps=77))(x)
    assert result.converged


@pytest.mark.slow
def test_duplicate_components_are_reported_in_eager_and_traced_calls():
    # Each cluster has two values, so a third component can only collapse or be a duplicate.
    data = np.repeat([0.0, 1.0, 100.0, 101.0], 70)
    model = ji.Mixture.of(ji.Normal, 3)
    with pytest.warns(ji.ConvergenceWarning, match="fewer components"):
        eager = ji.fit(model, data)
    for result in (eager, jax.jit(lambda x: ji.fit(model, x))(data)):
        assert result.status == ji.Status.UNIDENTIFIED
        assert_close(result.loss, np.log(2) + stats.norm(0, 0.5).entropy(), 1e-4)
