"""`compare` and `FitResult.summary`."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxinfo as ji
from tests.helpers import assert_close

WAITS = np.random.default_rng(0).lognormal(3, 0.8, 120)
COUNTS = np.random.default_rng(0).poisson(1.5, 120)
Z = stats.norm.ppf(0.975)


def test_compare_matches_scipy_and_prints_table():
    comparison = ji.compare([ji.Normal, ji.Poisson, ji.LogNormal], WAITS)
    peers = stats.lognorm(*stats.lognorm.fit(WAITS, floc=0)), stats.norm(*stats.norm.fit(WAITS))
    assert comparison.names == ["LogNormal", "Normal"] and comparison.best is comparison.results[0]
    for entry, peer in zip(comparison.entries, peers, strict=True):
        deviance = -2 * peer.logpdf(WAITS).sum()
        assert_close([entry.aic, entry.bic], deviance + np.array([4, 2 * np.log(120)]))
        assert_close(entry.ks, stats.kstest(WAITS, peer.cdf).statistic, 1e-4)
    assert "whole numbers" in comparison.excluded["Poisson"]
    header, first, _, reason = str(comparison).splitlines()[:4]
    assert header.split() == ["model", "parameters", "AIC", "ΔAIC", "BIC", "KS"]
    assert first.startswith("LogNormal") and reason.startswith("Not ranked: Poisson")


@pytest.mark.slow
def test_compare_weights_equal_repeated_rows():
    weights = np.arange(120) % 3
    entry = ji.compare({"bell": ji.Normal}, np.where(weights, WAITS, np.nan), weights=weights)[
        "bell"
    ]
    repeated = WAITS.repeat(weights)
    peer = stats.norm(*stats.norm.fit(repeated))
    assert_close(entry.ks, stats.kstest(repeated, peer.cdf).statistic, 1e-4)


@pytest.mark.parametrize("scale", [1, 100_000])
@pytest.mark.slow
def test_compare_discretizes_densities_against_discrete_models(scale):
    counts = scale * COUNTS
    comparison = ji.compare([ji.Normal, ji.Poisson], counts)
    peer = stats.norm(*stats.norm.fit(counts))
    masses = peer.sf(counts - 0.5) - peer.sf(counts + 0.5)
    assert_close(comparison["Normal"].aic, 4 - 2 * np.log(masses).sum())
    assert "not by density" in str(comparison)
    grid = np.arange(-1, counts.max() + 1)
    empirical_cdf = np.searchsorted(np.sort(counts), grid, "right") / 120
    for name, cdf in (
        ("Normal", peer.cdf(grid + 0.5)),
        ("Poisson", stats.poisson.cdf(grid, counts.mean())),
    ):
        assert_close(comparison[name].ks, np.abs(cdf - empirical_cdf).max(), 1e-4)


@pytest.mark.slow
def test_discretization_has_unit_width_beyond_float32_precision():
    counts = 2**23 + 100_001 * COUNTS
    entry = ji.compare([ji.Normal, ji.Poisson], counts)["Normal"]
    assert_close(entry.aic, 4 - 2 * stats.norm(*stats.norm.fit(counts)).logpdf(counts).sum())


@pytest.mark.slow
def test_compare_excludes_collapsed_and_floored_fits():
    tied = np.where(np.arange(120) < 80, 5.0, WAITS)
    comparison = ji.compare([ji.Mixture.of(ji.Normal, 2), ji.StudentT, ji.Normal], tied)
    assert comparison.names == ["Normal"]
    assert "collapsed" in comparison.excluded["Mixture.of(Normal, 2)"]
    assert "floor" in comparison.excluded["StudentT"]


@pytest.mark.slow
def test_compare_excludes_density_unbounded_at_clipped_values():
    comparison = ji.compare([ji.GeneralizedPareto, ji.Normal], WAITS.clip(max=25))
    assert comparison.names == ["Normal"]


@pytest.mark.slow
def test_vectors_have_no_ks_distance():
    table = np.c_[WAITS, WAITS + 9 * COUNTS]
    comparison = ji.compare([ji.DiagonalNormal, ji.MultivariateNormal], table, criterion="bic")
    assert comparison.names == ["MultivariateNormal", "DiagonalNormal"]
    assert np.isnan(comparison.entries[0].ks) and "KS" not in str(comparison)


@pytest.mark.parametrize(
    ("models", "data", "error", "message"),
    [
        (ji.Normal, WAITS, TypeError, "list"),
        (["normal"], WAITS, TypeError, "family"),
        ([], WAITS, ValueError, "empty"),
        ([ji.Normal], np.ones(120), ValueError, "no spread"),
    ],
)
def test_compare_rejects_invalid_input(models, data, error, message):
    with pytest.raises(error, match=message):
        ji.compare(models, data)


@pytest.mark.slow
def test_confidence_intervals_respect_constraints():
    two_rows = WAITS[:2]
    summary = ji.fit(ji.Normal, two_rows).summary(two_rows, method="fisher")
    assert_close(
        summary["loc"][2:], two_rows.mean() + np.array([-Z, Z]) * two_rows.std() / 2**0.5, 1e-4
    )
    assert_close(summary["scale"][2:], two_rows.std() * np.exp([-Z / 2, Z / 2]), 1e-4)
    flips = np.arange(20) == 0
    logits = special.logit(0.05) + stats.norm.ppf([0.05, 0.95]) / (20 * 0.05 * 0.95) ** 0.5
    probs = ji.fit(ji.Bernoulli, flips).summary(flips, level=0.9)["probs"]
    assert_close([probs.low, probs.high], special.expit(logits), 1e-4)
    with pytest.raises(ValueError, match="`level`"):
        summary.result.summary(two_rows, level=95)


@pytest.mark.slow
def test_summary_labels_columns_and_fixed_parameters():
    table = pd.DataFrame({"wait": WAITS, "count": COUNTS})
    summary = ji.fit(ji.MultivariateNormal, table).summary(table, method="fisher")
    names = [line.split("]")[0] for line in str(summary).splitlines()[1:-1]]
    assert names == [
        "loc[wait",
        "loc[count",
        "cov[wait, wait",
        "cov[count, wait",
        "cov[count, count",
    ]
    assert_close(summary["cov"].low.diagonal(), table.var(ddof=0) * np.exp(-Z / 60**0.5), 1e-4)
    text = str(ji.fit(ji.Normal, WAITS, fixed={"scale": 2.0}).summary(WAITS))
    assert text.splitlines()[2].split() == ["scale", "2.000", "fixed"]


@pytest.mark.slow
def test_regression_summary_matches_least_squares():
    def model(params, x):
        return ji.Normal(params["line"][0] + params["line"][1] * x, params["noise"])

    result = ji.fit_model(model, {"line": [0, 0], "noise": np.array(3)}, COUNTS, WAITS)
    summary = result.summary((COUNTS, WAITS), method="fisher")
    influence = np.linalg.pinv(np.vander(COUNTS, 2, increasing=True))
    assert list(summary.parameters) == ["line"] and "line[1]" in str(summary)
    assert_close(
        summary["line"].high, influence @ WAITS + 3 * Z * np.linalg.norm(influence, axis=1), 1e-4
    )
