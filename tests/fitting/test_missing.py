"""`missing="marginalize"`, against SciPy's marginal densities and closed forms."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.datasets import load_iris

import jaxinfo as ji

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)


def drop_random_values(table, fraction=0.25):
    return np.where(RNG.random(table.shape) < fraction, np.nan, table)


def marginal_log_probs(table, loc, cov):
    result, is_observed = np.zeros(len(table)), ~np.isnan(table)
    for pattern in np.unique(is_observed[is_observed.any(1)], axis=0):
        rows = (is_observed == pattern).all(1)
        peer = stats.multivariate_normal(loc[pattern], cov[pattern][:, pattern])
        result[rows] = peer.logpdf(table[rows][:, pattern])
    return result


def make_monotone_table(rows=120):
    """The second column is missing where the first is high, so complete rows alone are biased."""
    x = RNG.normal(size=rows)
    y = 0.8 * x + 0.6 * RNG.normal(size=rows)
    return np.c_[2e5 + 3e3 * x, np.where(x < 0.3, 1e-3 * y, np.nan)]


def solve_monotone_mle(table):
    """Anderson's (1957) factorization into a marginal and a regression."""
    x, y = table[~np.isnan(table[:, 1])].T
    slope, intercept = np.polyfit(x, y, 1)
    mean, variance = table[:, 0].mean(), table[:, 0].var()
    noise = np.var(y - slope * x)
    cov = variance * np.outer([1, slope], [1, slope]) + np.diag([0, noise])
    return np.array([mean, intercept + slope * mean]), cov


def test_monotone_pattern_matches_closed_form():
    table = make_monotone_table()
    loc, cov = solve_monotone_mle(table)
    result = ji.fit(ji.MultivariateNormal, pd.DataFrame(table), missing="marginalize")
    assert_allclose((result.distribution.loc - loc) / np.diag(cov) ** 0.5, 0, atol=2e-4)
    assert_allclose(result.distribution.cov, cov, 5e-4)


def test_gradient_in_observed_values_matches_closed_form():
    table = (make_monotone_table() - [2e5, 0]) / [3e3, 1e-3]

    def mean(x):
        return ji.fit(ji.MultivariateNormal, x, missing="marginalize").distribution.loc[1]

    direction = np.where(np.isnan(table), 0, RNG.normal(size=table.shape))
    forward, backward = (solve_monotone_mle(table + h * direction)[0][1] for h in (1e-6, -1e-6))
    gradient = jax.jit(jax.grad(mean))(table)
    assert_allclose((gradient * direction).sum(), (forward - backward) / 2e-6, 2e-3)
    assert not gradient[np.isnan(table)].any()


def test_diagonal_normal_fits_observed_values_per_column():
    table = drop_random_values(load_iris().data, 0.5)
    assert np.isnan(table).all(1).any()
    result = ji.fit(ji.DiagonalNormal, table, missing="marginalize")
    mean, std = np.nanmean(table, 0), np.nanstd(table, 0)
    assert_allclose(result.distribution.loc, mean, 1e-5)
    assert_allclose(result.distribution.scale, std, 1e-4)
    rows = (~np.isnan(table)).any(1).sum()
    assert_allclose(
        result.bic, 8 * np.log(rows) - 2 * np.nansum(stats.norm.logpdf(table, mean, std)), 1e-5
    )
    errors = std / np.sqrt((~np.isnan(table)).sum(0))
    assert_allclose(ji.standard_errors(result, table).loc, errors, 1e-3)
    fits = ji.bootstrap(result, table, key=jax.random.key(0), replicates=400)
    assert_allclose(fits.distribution.loc.std(0), errors, 0.15)
    assert_allclose(fits.distribution.loc.mean(0), mean, atol=errors.max() / 5)


def test_mixture_fit_is_a_local_optimum_for_scipy():
    table = drop_random_values(load_iris().data[:, 1:])
    result = ji.fit(ji.Mixture.of(ji.MultivariateNormal, 2), table, missing="marginalize")
    d = jax.tree.map(np.float64, result.distribution)

    def compute_loss(vector):
        logits, locs, trils = np.split(vector, [2, 8])
        pairs = zip(locs.reshape(2, 3), np.tril(trils.reshape(2, 3, 3)), strict=True)
        log_probs = np.array([marginal_log_probs(table, loc, tril @ tril.T) for loc, tril in pairs])
        return -special.logsumexp(log_probs.T + special.log_softmax(logits), 1).sum()

    params = np.r_[np.log(d.weights), d.components.loc.ravel(), d.components.scale_tril.ravel()]
    assert_allclose(result.aic, 2 * 19 + 2 * compute_loss(params), 1e-5)
    assert (
        compute_loss(params) - optimize.minimize(compute_loss, params, options={"maxiter": 10}).fun
        < 1e-3
    )
    assert_allclose(np.sort(d.weights), [1 / 3, 2 / 3], atol=0.02)


def test_columns_never_observed_together_are_unidentified():
    table = RNG.normal(size=(120, 2))
    table[:60, 0] = table[60:, 1] = np.nan
    with pytest.warns(ji.ConvergenceWarning, match=r"cov\[1, 0\]"):
        result = ji.fit(ji.MultivariateNormal, table, missing="marginalize")
    assert result.status == ji.Status.UNIDENTIFIED


def test_scalar_fit_drops_missing_rows():
    result = ji.fit(ji.Normal, [1, np.nan, 3, None], missing="marginalize")
    assert_allclose([result.distribution.loc, result.distribution.scale], [2, 1], 1e-5)


def test_invalid_marginalization_raises():
    table = pd.DataFrame({"a": [0.5, 0.2, 0.1], "b": [0.5, np.nan, 0.9], "c": np.nan})
    for model, data, missing, message in [
        (ji.MultivariateNormal, table, "marginalize", r"no value in the columns \['c'\]"),
        (ji.MultivariateNormal, table.fillna({"c": np.inf}), "marginalize", "must be finite"),
        (ji.MultivariateNormal, table, "raise", 'missing="marginalize"'),
        (ji.Dirichlet, table[["a", "b"]], "marginalize", "for Gaussians"),
        (ji.Normal, table.c, "marginalize", "all NaN"),
        (ji.Normal, table.a, "drop", "`missing` must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            ji.fit(model, data, missing=missing)
