"""The delta method, summaries of batches, covariances, and errors at a family's limits."""

import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, f32

Z_95 = stats.norm.ppf(0.975)
SAMPLES = np.float64(f32(np.random.default_rng(0).gamma(3, 2, (12, 50))))
X = SAMPLES[0]
DESIGN = np.c_[np.ones(50), SAMPLES[1]]


def predict_normal(params, design):
    return ji.Normal(design @ params, 2.0)


def test_log_likelihood_is_the_weighted_total():
    weights = np.arange(50) % 3
    repeated = np.repeat(X, weights)
    expected = stats.norm(repeated.mean(), repeated.std()).logpdf(repeated).sum()
    assert_close(ji.fit(ji.Normal, X, weights=weights).log_likelihood, expected)


def test_delta_method_matches_the_error_of_a_normal_quantile():
    z = stats.norm.ppf([0.5, 0.99])
    result = ji.fit(ji.Normal, X)
    actual = ji.delta_method(lambda d: d.quantile([0.5, 0.99]), result, X, method="fisher")
    estimate, error = X.mean() + z * X.std(), X.std() * np.sqrt((1 + z**2 / 2) / 50)
    assert_close(actual, [estimate, error, estimate - Z_95 * error, estimate + Z_95 * error], 1e-4)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda d: d.loc > 0, {}, TypeError, "floating"),
        (lambda d: None, {}, TypeError, "floating"),
        (1.0, {}, TypeError, "`function` must be callable"),
        (lambda d: d.loc, {"level": 95}, ValueError, "`level`"),
        (lambda d: d.loc, {"weights": np.arange(50), "method": "fisher"}, ValueError, "fitted to"),
    ],
)
def test_delta_method_rejects_bad_arguments(function, options, error, message):
    with pytest.raises(error, match=message):
        ji.delta_method(function, ji.fit(ji.Normal, X), X, **({"method": "fisher"} | options))


@pytest.mark.slow
def test_batch_has_the_summary_of_each_fit():
    def run_trial(x):
        result = ji.fit(ji.Normal, x)
        return result, result.summary(x), ji.delta_method(lambda d: {"mean": d.mean()}, result, x)

    results, traced_table, traced_mean = jax.jit(jax.vmap(run_trial))(SAMPLES)
    centered = SAMPLES - SAMPLES.mean(1, keepdims=True)
    scale = SAMPLES.std(1, keepdims=True)
    influence = np.stack([centered, (centered**2 - scale**2) / (2 * scale)], 1) / 50
    covariance = influence @ influence.mT
    errors = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    for table in (traced_table, results.summary(SAMPLES)):
        assert_close(table.covariance, covariance, 1e-3, atol=1e-6)
        assert_close(
            table["scale"].low, scale.T[0] * np.exp(-Z_95 * errors[:, 1] / scale.T[0]), 1e-4
        )
        frame = pd.DataFrame(json.loads(json.dumps(table.to_dict()))).set_index(
            ["fit", "parameter"]
        )
        assert_close(frame["error"].unstack()[["loc", "scale"]].to_numpy(), errors, 1e-4)
        assert "scale[9]" in str(table) and "10 of 12 fits" in str(table)
    assert_close(traced_mean.error["mean"], errors[:, 0], 1e-4)
    assert_close(ji.delta_method(lambda d: d.mean(), results, SAMPLES).error, errors[:, 0], 1e-4)
    with pytest.raises(ValueError, match="fitted to"):
        results.summary(SAMPLES[::-1])


@pytest.mark.slow
def test_batch_of_regressions_shares_its_design():
    results = jax.vmap(lambda y: ji.fit_model(predict_normal, np.zeros(2), DESIGN, y))(SAMPLES)
    covariance = 4 * np.linalg.inv(DESIGN.T @ DESIGN)
    table = results.summary((DESIGN, SAMPLES), method="fisher")
    assert_close(table.covariance, np.broadcast_to(covariance, (12, 2, 2)), 1e-4)
    point = np.array([1.0, 20.0])
    prediction = ji.delta_method(lambda w: point @ w, results, (DESIGN, SAMPLES), method="fisher")
    assert_close(prediction.estimate, point @ np.linalg.lstsq(DESIGN, SAMPLES.T)[0], 0, 1e-3)
    assert_close(prediction.error, np.full(12, np.sqrt(point @ covariance @ point)), 1e-4)


@pytest.mark.slow
def test_covariance_has_the_rows_of_the_table():
    frame = pd.DataFrame({"a": X, "b": X + SAMPLES[1]})
    table = ji.fit(ji.MultivariateNormal, frame).summary(frame, method="fisher")
    assert table.to_dict()["parameter"] == [
        "loc[a]",
        "loc[b]",
        "cov[a, a]",
        "cov[b, a]",
        "cov[b, b]",
    ]
    cov, (i, j) = frame.cov(ddof=0).to_numpy(), np.tril_indices(2)
    expected = np.zeros((5, 5))
    expected[:2, :2] = cov
    expected[2:, 2:] = cov[i][:, i] * cov[j][:, j] + cov[i][:, j] * cov[j][:, i]  # Isserlis
    assert_close_in_norm(table.covariance, expected / 50, 1e-4)
    restored = pickle.loads(pickle.dumps(table))
    assert restored.to_dict() == table.to_dict()
    np.testing.assert_array_equal(restored.covariance, table.covariance)


@pytest.mark.slow
def test_estimable_function_of_unidentified_parameters_has_an_error():
    labels = np.repeat([0, 1, 2], [10, 15, 25])
    result = ji.fit_model(lambda z, _: ji.Categorical(logits=z), np.zeros(3), None, labels)
    actual = ji.delta_method(lambda z: (jax.nn.softmax(z), z.sum()), result, (None, labels)).error
    probs = np.array([0.2, 0.3, 0.5])
    assert_close(actual[0], np.sqrt(probs * (1 - probs) / 50), 1e-3)
    assert np.isnan(actual[1])


@pytest.mark.slow
def test_separation_gives_nan_only_for_diverging_parameter():
    is_treated = np.arange(50) < 10
    design, y = np.c_[np.ones(50), is_treated], is_treated | (np.arange(50) % 4 == 0)
    with pytest.warns(ji.ConvergenceWarning):
        result = ji.fit_model(lambda w, x: ji.Bernoulli(logits=x @ w), np.zeros(2), design, y)
        errors = ji.standard_errors(result, (design, y))
    assert_close(errors[0], (40 * 0.25 * 0.75) ** -0.5, 1e-3)
    assert np.isnan(errors[1])


UNDERDISPERSED = np.random.default_rng(0).binomial(12, 0.3, 150)


@pytest.mark.slow
def test_negative_binomial_at_the_poisson_limit():
    counts = UNDERDISPERSED
    result = ji.fit(ji.NegativeBinomial, counts)
    table = result.summary(counts)
    assert np.isnan([table["concentration"][1:], table["rate"][1:]]).all()
    mean = ji.delta_method(lambda d: d.mean(), result, counts)
    assert_close(mean.error, counts.std() / 150**0.5, 1e-3)


@pytest.mark.slow
def test_student_t_at_the_normal_limit():
    x = np.linspace(-1, 1, 30)
    table = ji.fit(ji.StudentT, x).summary(x, method="fisher")
    assert np.isnan(table["df"][1:]).all()
    assert_close([table["loc"].error, table["scale"].error], x.std() / np.sqrt([30, 60]), 1e-3)


@pytest.mark.slow
def test_zero_inflated_negative_binomial_at_the_poisson_limit():
    counts = np.r_[UNDERDISPERSED, np.zeros(60)]
    positive, zero_count = counts[counts > 0], (counts == 0).sum()
    table = ji.fit(ji.ZeroInflated.of(ji.NegativeBinomial), counts).summary(counts, method="fisher")
    assert np.isnan(table["base.concentration"][1:]).all()
    # The zero-inflated Poisson factors into P(X > 0) and a zero-truncated Poisson.
    rate = optimize.brentq(lambda r: 1 / special.exprel(-r) - positive.mean(), 1, 9)
    rate_variance = rate**2 / (positive.sum() * (1 + rate - positive.mean()))
    zero_prob = 1 + len(positive) / len(counts) / np.expm1(-rate)
    variance = zero_count / (len(counts) * len(positive)) + rate_variance / np.expm1(rate) ** 2
    assert_close(table["zero_prob"][:2], [zero_prob, (1 - zero_prob) * np.sqrt(variance)], 1e-3)
