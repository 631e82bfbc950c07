"""Fits of truncated and zero-inflated families, against SciPy's likelihoods in float64."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxinfo as ji

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)


def minimize_with_scipy(log_probs, start):
    def loss(delta):
        return -log_probs(*start * (1 + delta)).mean()

    result = optimize.minimize(loss, np.full(len(start), 1e-2), method="Nelder-Mead", tol=1e-10)
    return result.fun, start * (1 + result.x)


def truncated_normal(x, low, high=np.inf):
    return lambda loc, s: stats.truncnorm.logpdf(x, (low - loc) / s, (high - loc) / s, loc, s)


def sample_heights():
    """Recruits of at least 170.1 cm, in meters. Some are exactly on the bound."""
    return np.round(stats.truncnorm.rvs(0.3, np.inf, 1.68, 0.07, 250, random_state=RNG), 3).clip(
        1.701
    )


def test_truncated_normal_fit_with_rows_on_bound():
    x = np.r_[1.701, sample_heights()]
    result = ji.fit(ji.Truncated.of(ji.Normal, low=1.701), x)
    loss, best = minimize_with_scipy(truncated_normal(x, 1.701), np.array([1.68, 0.07]))
    d = result.distribution
    assert_allclose([d.base.loc, d.base.scale], best, 1e-3)
    assert d.low == np.float32(1.701)
    assert_allclose(result.aic, 4 + 2 * len(x) * loss, 1e-5)

    def log_likelihood(v):
        return truncated_normal(x, 1.701)(*v).sum()

    h = 1e-5 * np.eye(2)
    hessian = [
        [
            log_likelihood(best + a + b)
            - log_likelihood(best + a - b)
            - log_likelihood(best - a + b)
            + log_likelihood(best - a - b)
            for a in h
        ]
        for b in h
    ]
    errors = ji.standard_errors(result, x, method="fisher").base
    expected = np.sqrt(np.diag(np.linalg.inv(np.divide(hessian, -4e-10))))
    assert_allclose([errors.loc, errors.scale], expected, 5e-3)


def test_gradient_with_respect_to_truncation_bound():
    x = 5 + RNG.exponential(2, 100)

    def rate(low):
        return ji.fit(ji.Truncated.of(ji.Exponential, low=low), x).distribution.base.rate

    value, gradient = jax.jit(jax.value_and_grad(rate))(5.0)
    assert_allclose([value, gradient], [1 / (x.mean() - 5), 1 / (x.mean() - 5) ** 2], 2e-4)


def test_zero_truncated_poisson_fit():
    x = RNG.poisson(1.2, 180)
    x = x[x > 0]
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - x.mean(), 0.01, 10)
    model = ji.Truncated.of(ji.Poisson, low=1)
    assert_allclose(ji.fit(model, x).distribution.base.rate, rate, 1e-4)
    with pytest.raises(ValueError, match=r"Truncated\(Poisson\) must be .* from `low` to `high`"):
        ji.fit(model, x - 1)


@pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")
def test_truncated_normal_does_not_converge_on_heavy_tail():
    x = RNG.lognormal(0, 1.2, 250)
    assert x.std() > x.mean()
    assert not ji.fit(ji.Truncated.of(ji.Normal, low=0), x).converged


def test_mixture_of_truncated_normals():
    x = np.r_[RNG.normal(5, 10, 200), RNG.normal(60, 8, 100)]
    x = x[x > 0]
    result = ji.fit(ji.Mixture.of(ji.Truncated.of(ji.Normal, low=0), 2), x)

    def log_probs(weight, *others):
        first, second = (truncated_normal(x, 0)(*part) for part in (others[:2], others[2:]))
        return np.logaddexp(np.log(weight) + first, np.log1p(-weight) + second)

    assert_allclose(
        result.loss, minimize_with_scipy(log_probs, np.array([0.6, 5, 10, 60, 8]))[0], atol=1e-5
    )
    assert result.problem.num_parameters == 5


def test_zero_inflated_poisson_with_and_without_excess_zeros():
    x = RNG.poisson(2.5, 200) * (RNG.random(200) < 0.7)
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - x[x > 0].mean(), 0.01, 10)
    d = ji.fit(ji.ZeroInflated.of(ji.Poisson), x).distribution
    assert_allclose([d.base.rate, d.zero_prob], [rate, 1 - x.mean() / rate], 1e-4)
    for counts in (RNG.binomial(4, 0.5, 200), 1 + RNG.poisson(30, 200)):
        d = ji.fit(ji.ZeroInflated.of(ji.Poisson), counts).distribution
        assert_allclose([d.base.rate, d.zero_prob], [counts.mean(), 0], 1e-4, 1e-6)


def test_zero_inflated_gamma_at_small_scale():
    rain = RNG.gamma(0.8, 3e-6, 200) * (RNG.random(200) < 0.4)
    result, wet = ji.fit(ji.ZeroInflated.of(ji.Gamma), rain), rain[rain > 0]
    shape, _, scale = stats.gamma.fit(wet, floc=0)
    d, dry = result.distribution, np.mean(rain == 0)
    assert_allclose([d.base.concentration, d.base.rate, d.zero_prob], [shape, 1 / scale, dry], 2e-4)
    errors = ji.standard_errors(result, rain)
    assert_allclose(errors.zero_prob, np.sqrt(dry * (1 - dry) / 200), 1e-3)


def test_zero_inflated_normal_separates_zeros_at_small_scale():
    x = RNG.normal(3e-8, 4e-8, 200) * (RNG.random(200) < 0.6)
    result = ji.fit(ji.ZeroInflated.of(ji.Normal), x, fixed={"zero_prob": 0.5})
    d, others = result.distribution, x[x != 0]
    assert_allclose([d.base.loc, d.base.scale], [others.mean(), others.std()], 1e-4)
    log_likelihood = (
        200 * np.log(0.5) + stats.norm.logpdf(others, others.mean(), others.std()).sum()
    )
    assert_allclose(
        [result.aic, result.history[-1]], [4 - 2 * log_likelihood, -log_likelihood / 200], 1e-5
    )


def test_hurdle_model_as_zero_inflated_truncation():
    x = RNG.poisson(1.5, 200)
    d = ji.fit(ji.ZeroInflated.of(ji.Truncated.of(ji.Poisson, low=1)), x).distribution
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - x[x > 0].mean(), 0.01, 10)
    assert_allclose([d.base.base.rate, d.zero_prob], [rate, np.mean(x == 0)], 1e-4)
