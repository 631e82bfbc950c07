import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxinfo as ji
from tests.fitting.test_own_families import Logistic
from tests.helpers import assert_close, assert_close_in_norm

KEY = jax.random.key(0)
SKEWED = np.random.default_rng(0).lognormal(10, 0.7, 400)


@pytest.mark.parametrize(
    ("d", "expected"),
    [
        (ji.Normal([0, 5], [1, 2]), [np.diag([1, 2]), np.diag([0.25, 0.5])]),
        (ji.Gamma(3, 2), [[special.polygamma(1, 3), -0.5], [-0.5, 0.75]]),
        (ji.Binomial(10, probs=0.2), [[10 / 0.16]]),
        (ji.Laplace(0, 2), np.eye(2) / 4),
        (ji.Categorical(logits=[0, 0], temperature=2), np.array([[1, -1], [-1, 1]]) / 16),
    ],
    ids=["Normal", "Gamma", "Binomial", "Laplace", "Categorical"],
)
def test_fisher_information(d, expected):
    assert_close_in_norm(ji.fisher_information(d), expected)


def test_fisher_information_of_student_t():
    point, steps = np.array([5.0, 1.0, 2.0]), 1e-5 * np.eye(3)

    def outer(x):
        score = [
            (stats.t.logpdf(x, *(point + h)) - stats.t.logpdf(x, *(point - h))) / 2e-5
            for h in steps
        ]
        return stats.t.pdf(x, *point) * np.outer(score, score)

    expected = integrate.quad_vec(outer, -np.inf, np.inf, epsrel=1e-7)[0]
    assert_close(ji.fisher_information(ji.StudentT(*point)), expected, 1e-4, atol=1e-8)


def test_fisher_information_and_fit_of_custom_family():
    expected = np.diag([1 / 3, (3 + np.pi**2) / 9]) / 4
    assert_close_in_norm(ji.fisher_information(Logistic(1, 2), num_samples=100_000), expected, 0.02)
    data = np.log(SKEWED)
    d = ji.fit(Logistic(0, 1), data).distribution
    assert_close([d.loc, d.scale], stats.logistic.fit(data), 1e-4)


def test_sandwich_and_fisher_errors_differ_under_misspecification():
    result, count = ji.fit(ji.Normal, SKEWED), len(SKEWED)
    std, kurtosis = SKEWED.std(), stats.kurtosis(SKEWED, fisher=False)
    errors = ji.standard_errors(result, SKEWED)
    assert_close(
        [errors.loc, errors["scale"]],
        std * np.sqrt([1 / count, (kurtosis - 1) / (4 * count)]),
        1e-4,
    )
    assert_close(
        ji.standard_errors(result, SKEWED, method="fisher").scale, std / np.sqrt(2 * count), 1e-4
    )
    with pytest.raises(ValueError, match="fitted to"):
        ji.standard_errors(result, 2 * SKEWED)


def test_standard_errors_without_stored_scores(monkeypatch):
    monkeypatch.setattr("jaxinfo.fitting.uncertainty.covariance._MAX_STORED_SCORES", 0)
    errors = ji.standard_errors(ji.fit(ji.Exponential, SKEWED), SKEWED)
    assert_close(errors.rate, SKEWED.std() / SKEWED.mean() ** 2 / len(SKEWED) ** 0.5, 1e-4)


@pytest.mark.slow
def test_weights_are_frequencies():
    labels, weights = [0, 1, 2], np.array([10, 30, 60])
    result = ji.fit(ji.Categorical, labels, weights=weights)
    expected = np.sqrt(weights * (100 - weights)) / 1000
    assert_close(ji.standard_errors(result, labels, weights=weights).probs, expected, 1e-4)
    fits = ji.bootstrap(result, labels, key=KEY, weights=weights)
    assert_close(fits.distribution.probs.std(0), expected, 0.1)


@pytest.mark.slow
def test_laplace_has_standard_errors_without_hessian():
    data = np.random.default_rng(0).laplace(size=401)
    scale = np.abs(data - np.median(data)).mean()
    assert_close(ji.standard_errors(ji.fit(ji.Laplace, data), data).loc, scale / 20, 0.01)
    with pytest.raises(ValueError, match="bootstrap"):
        ji.standard_errors(ji.fit(ji.Uniform, data), data)


@pytest.mark.slow
def test_bootstrap_preserves_mixture_component_order():
    rng = np.random.default_rng(0)
    groups = [rng.normal(size=(100, 2)), 30 + 3 * rng.normal(size=(300, 2))]
    data = np.concatenate(groups)
    result = ji.fit(ji.Mixture.of(ji.MultivariateNormal, 2), data)
    order = jnp.argsort(result.distribution.weights)
    errors, fits = (
        ji.standard_errors(result, data),
        ji.bootstrap(result, data, key=KEY, replicates=300),
    )
    expected = [group.std(0) / len(group) ** 0.5 for group in groups]
    assert_close(errors.weights, [np.sqrt(0.25 * 0.75 / 400)] * 2, 1e-3)
    assert_close(errors.components.loc[order], expected, 1e-3)
    assert_close(fits.distribution.components.loc.std(0)[order], expected, 0.15)
    assert_close(fits.distribution.components.cov.std(0), errors.components.cov, 0.2)


@pytest.mark.rounding
def test_sandwich_error_of_one_parameter_on_many_rows():
    x = np.random.default_rng(0).exponential(size=4096)
    error = ji.standard_errors(ji.fit(ji.Exponential, x), x).rate
    assert_close(error, x.std() / x.mean() ** 2 / 64, 1e-4)
