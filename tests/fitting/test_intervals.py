"""Censored and binned rows, against closed forms and SciPy's likelihood in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxinfo as ji

RNG = np.random.default_rng(0)
slow = pytest.mark.slow


def compute_log_likelihood(peer, low, high, weights=1):
    is_discrete = hasattr(peer, "pmf")
    with np.errstate(all="ignore"):
        exact = peer.logpmf(low) if is_discrete else peer.logpdf(low)
        first = np.ceil(low) - 1 if is_discrete else low
        mass = np.maximum(peer.cdf(high) - peer.cdf(first), peer.sf(first) - peer.sf(high))
        return (weights * np.where(low == high, exact, np.log(mass))).sum()


def assert_is_optimal(result, peer_of, low, high, weights=1):
    """Assert that SciPy agrees on the likelihood, and that Nelder–Mead cannot improve it."""
    params = np.float64(jax.tree.leaves(result.distribution))

    def loss(delta):
        return -compute_log_likelihood(peer_of(*params * (1 + delta)), low, high, weights)

    assert_allclose(result.aic, 2 * len(params) + 2 * loss(0), 2e-5)
    best = optimize.minimize(loss, np.full(len(params), 1e-3), method="Nelder-Mead", tol=1e-7)
    assert loss(0) - best.fun < 1e-5 * np.sum(weights * np.ones_like(low))


def sample_lifetimes(rows=100, limit=900):
    times = RNG.exponential(1500, rows)
    return np.minimum(times, limit), times < limit


def make_right_censored(times, has_failed):
    return ji.Interval(times, jnp.where(has_failed, times, jnp.inf))


@slow
def test_censored_exponential_errors_match_closed_form():
    times, has_failed = sample_lifetimes()
    rows = ji.Interval(pd.Series(times), pd.Series(times).where(has_failed, np.inf))
    result, events = ji.fit(ji.Exponential, rows), has_failed.sum()
    rate = events / times.sum()
    assert_allclose(result.distribution.rate, rate, 5e-5)
    assert_allclose(result.bic, np.log(100) - 2 * events * (np.log(rate) - 1), 1e-6)
    assert_allclose(
        ji.standard_errors(result, rows, method="fisher").rate, rate / events**0.5, 1e-4
    )
    sandwich = np.linalg.norm(has_failed / rate - times) * rate**2 / events
    assert_allclose(ji.standard_errors(result, rows).rate, sandwich, 1e-4)
    fits = ji.bootstrap(result, rows, key=jax.random.key(0), replicates=500)
    assert_allclose(fits.distribution.rate.std(), sandwich, 0.12)


@slow
def test_gradient_with_respect_to_censored_and_exact_rows():
    times, has_failed = sample_lifetimes()

    def rate(times):
        return ji.fit(ji.Exponential, make_right_censored(times, has_failed)).distribution.rate

    assert_allclose(jax.jit(jax.grad(rate))(times), -has_failed.sum() / times.sum() ** 2, 1e-3)


@slow
def test_eager_errors_of_a_traced_fit():
    times, has_failed = sample_lifetimes()
    result = jax.jit(lambda x: ji.fit(ji.Exponential, make_right_censored(x, has_failed)))(times)
    errors = ji.standard_errors(result, make_right_censored(times, has_failed), method="fisher")
    assert_allclose(errors.rate, has_failed.sum() ** 0.5 / times.sum(), 1e-4)


def make_mixed_intervals(x):
    """Exact, binned, left-censored and right-censored rows."""
    step, (first, last) = x.std() / 2, np.quantile(x, [0.1, 0.7])
    is_binned = np.arange(len(x)) % 2 == 0
    low = np.where(is_binned, np.floor(x / step) * step, x)
    high = np.where(is_binned, low + step, x)
    is_censored = [x < first, x > last]
    return np.select(is_censored, [-np.inf, last], low), np.select(
        is_censored, [first, np.inf], high
    )


@slow
@pytest.mark.parametrize(
    ("family", "peer_of", "truth"),
    [
        (ji.Normal, stats.norm, (3e4, 2e3)),
        (ji.Weibull, lambda k, scale: stats.weibull_min(k, 0, scale), (1.7, 3e-5)),
        (ji.Gamma, lambda a, rate: stats.gamma(a, 0, 1 / rate), (2.5, 1e-6)),
        (ji.Logistic, stats.logistic, (-40, 5)),
    ],
)
def test_fit_with_exact_binned_and_censored_rows(family, peer_of, truth):
    low, high = make_mixed_intervals(peer_of(*truth).rvs(250, random_state=RNG))
    assert_is_optimal(ji.fit(family, ji.Interval(low, high)), peer_of, low, high)


@slow
def test_weibull_fit_under_heavy_censoring():
    low = np.array([3.1e3, 5.2e3, 6e3, 7.7e3, 8.3e3, 9e3])
    high, counts = np.r_[low[:-1], np.inf], np.array([1, 1, 1, 1, 1, 20_000])
    result = ji.fit(ji.Weibull, ji.Interval(low, high), weights=counts)

    def score(k):
        return 1 / k + np.log(low[:-1]).mean() - np.average(np.log(low), weights=counts * low**k)

    k = optimize.brentq(score, 0.1, 20)
    assert_allclose(result.distribution.concentration, k, 2e-3)
    assert_allclose(result.distribution.scale, (counts @ low**k / 5) ** (1 / k), 1e-2)


@slow
def test_censored_laplace_fit_converges_on_tied_rows():
    for seed in range(10):
        times, limits = np.random.default_rng(seed).normal([[0], [1]], size=(2, 30)).round()
        low = np.minimum(times, limits) + 100
        high = np.where(times <= limits, low, np.inf)
        result = ji.fit(ji.Laplace, ji.Interval(low, high))
        assert result.converged
        assert_is_optimal(result, stats.laplace, low, high)


@slow
def test_fit_to_weighted_histogram_bins():
    edges = np.r_[-np.inf, np.arange(150.0, 200, 10), np.inf]
    counts = np.array([3, 140, 890, 1010, 260, 0])
    result = ji.fit(ji.Normal, ji.Interval(edges[:-1], edges[1:]), weights=counts)
    assert_is_optimal(result, stats.norm, edges[:-1], edges[1:], counts)
    assert_allclose(result.history[-1], result.loss, 1e-5)


@slow
def test_discrete_interval_includes_both_bounds():
    low, high = np.array([0, 1, 2, 3, 5.0]), np.array([0, 1, 2, 4, np.inf])
    counts = np.array([20, 45, 52, 60, 23])
    result = ji.fit(ji.Poisson, ji.Interval(low, high), weights=counts)
    assert_is_optimal(result, stats.poisson, low, high, counts)


@slow
def test_mixture_fit_to_binned_rows():
    x = np.r_[RNG.normal(10, 1.5, 150), RNG.normal(20, 3, 100)]
    low = np.floor(x / 2) * 2
    result = ji.fit(ji.Mixture.of(ji.Normal, 2), ji.Interval(low, low + 2))

    def loss(v):
        masses = np.diff(stats.norm.cdf(np.array([low, low + 2])[..., None], v[1:3], v[3:]), axis=0)
        return -np.log(masses[0] @ [v[0], 1 - v[0]]).mean()

    best = optimize.minimize(loss, [0.6, 10, 20, 1.5, 3], method="Nelder-Mead", tol=1e-9)
    assert_allclose(result.loss, best.fun, atol=1e-5)


@slow
@pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")
def test_uninformative_intervals_do_not_converge():
    times = sample_lifetimes()[0]
    assert not ji.fit(ji.Exponential, ji.Interval(times, np.inf)).converged
    assert not ji.fit(ji.Weibull, ji.Interval(times, np.inf)).converged
    is_below = np.arange(100) < 30
    halves = ji.Interval(np.where(is_below, -np.inf, 5), np.where(is_below, 5, np.inf))
    assert not ji.fit(ji.Normal, halves).converged


@pytest.mark.parametrize(
    ("family", "low", "high", "message"),
    [
        (ji.Exponential, [1, 3], [2, 2], "index 1 .* `low` must be at most `high`"),
        (ji.Exponential, [1, 3], [2, np.nan], "not NaN"),
        (ji.Exponential, [1, -3], [2, -2], "must be at least 0"),
        (ji.Exponential, [1, 3], [2, 4, 5], "`low` has shape"),
        (ji.Exponential, [1, 1e9], [2, 1e9 + 1], "float32 cannot tell"),
        (ji.Poisson, [1, 3.2], [2, 3.7], "whole numbers"),
        (ji.DiagonalNormal, [1, 3], [2, 4], "family of scalars"),
        (ji.Uniform, [1, 3], [2, 4], "takes no .* `Interval`"),
    ],
)
def test_invalid_intervals_raise(family, low, high, message):
    with pytest.raises(ValueError, match=message):
        ji.fit(family, ji.Interval(low, high))


@slow
def test_two_arm_survival_regression():
    times, has_failed = sample_lifetimes()
    arm = np.arange(100) % 2
    rows = ji.Interval(times, np.where(has_failed, times, np.inf))
    result = ji.fit_model(lambda w, x: ji.Exponential(jnp.exp(w[x])), np.zeros(2), arm, rows)
    events = np.bincount(arm, has_failed)
    assert_allclose(result.params, np.log(events / np.bincount(arm, times)), 1e-5)
    assert_allclose(ji.standard_errors(result, (arm, rows), method="fisher"), events**-0.5, 1e-3)


@slow
def test_compare_accepts_censored_rows():
    times, has_failed = sample_lifetimes()
    rows, events = ji.Interval(times, np.where(has_failed, times, np.inf)), has_failed.sum()
    result = ji.compare([ji.Poisson, ji.Exponential], rows)
    assert result.names == ["Exponential"] and "whole numbers" in result.excluded["Poisson"]
    assert_allclose(
        result["Exponential"].aic, 2 - 2 * events * (np.log(events / times.sum()) - 1), 1e-6
    )
