import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxinfo as ji
from tests.helpers import assert_close, f32

RNG = np.random.default_rng(0)


@pytest.mark.slow
def test_mixture_fit_to_ten_million_sorted_rows_is_accurate():
    centers, cov = np.array([[1e3, 0], [1e3 + 4, 0.1], [1e3, -0.1]]), np.diag([1, 1e-4])

    def batches():  # sorted by cluster, with a longer last batch
        for index, rows in enumerate([100_000] * 99 + [100_007]):
            yield RNG.multivariate_normal(centers[index // 34], cov, rows)

    result = ji.fit_stream(ji.Mixture.of(ji.MultivariateNormal, 3), batches(), restarts=2)
    assert_close(result.state.weights.sum(), 10_000_007)
    assert result.state.rows.nbytes <= 2**20
    x = np.repeat(centers, [34_000, 34_000, 32_000], 0)
    x += RNG.multivariate_normal([0, 0], cov, len(x))
    densities = [stats.multivariate_normal(center, cov).pdf(x) for center in centers]
    truth = np.log(np.array([0.34, 0.34, 0.32]) @ densities).mean()
    assert_close(result.distribution.log_prob(x).mean(), truth, rtol=0, atol=0.001)


def test_summary_preserves_rare_labels_and_extremes():
    labels = np.r_[RNG.integers(3, size=50_000), 5, RNG.integers(3, size=50_000)]
    result = ji.fit_stream(ji.Categorical, np.array_split(labels, 7), capacity=64).distribution
    assert_close(result.probs, np.bincount(labels) / len(labels))
    x = f32(RNG.uniform(size=100_000))
    result = ji.fit_stream(ji.Uniform, np.array_split(x, 7), capacity=64).distribution
    assert (result.low, result.high) == (x.min(), x.max())


def make_rare_and_heavy_tailed_table(rows, columns):
    table = RNG.normal(size=(rows, columns))
    table[:, 0], table[:, 1] = RNG.permutation(rows) < 5, RNG.lognormal(0, 3, rows)
    table[:, 2] = table[:, 3] + (RNG.permutation(rows) < 5)
    return f32(table)


@pytest.mark.parametrize("columns", [4, 70])
@pytest.mark.parametrize("family", [ji.DiagonalNormal, ji.MultivariateNormal])
@pytest.mark.slow
def test_gaussian_matches_in_memory_fit(family, columns):
    x = make_rare_and_heavy_tailed_table(30_000, columns)
    d = ji.fit_stream(family, np.array_split(x, 3), capacity=2048).distribution
    cov = np.cov(np.float64(x).T, ddof=0)
    cov = cov if family is ji.MultivariateNormal else np.diag(np.diag(cov))
    assert ji.kl_divergence(ji.MultivariateNormal(x.mean(0, float), cov), d) < 1e-5


def test_summary_preserves_gamma_sufficient_statistics():
    x = f32(RNG.lognormal(0, 3, 50_000))
    d = ji.fit_stream(ji.Gamma, np.array_split(x, 5), capacity=128).distribution
    shape, _, scale = stats.gamma.fit(np.float64(x), floc=0)
    assert_close([d.concentration, 1 / d.rate], [shape, scale], 1e-4)


@pytest.mark.slow
def test_long_scalar_batches_are_compressed_unless_calibration_fails():
    continuous = f32(RNG.gamma(0.3, 1e4, 30_000))
    rare_between = f32(np.repeat([1, 30, 1000], [15_000, 5, 14_995]))
    nearly_constant = f32(np.r_[np.full(1 << 17, 0.1), np.full(5000, 0.3)])
    for x, max_rows in (continuous, 512), (rare_between, 30_000), (nearly_constant, 1024):
        result = ji.fit_stream(ji.Gamma, [x])
        rows, weights = (np.float64(part[: result.state.filled]) for part in result.state[:2])
        assert len(rows) <= max_rows and (weights > 0).all()
        sums = [len(x), x.sum(dtype=float), np.log(x, dtype=float).sum()]
        assert_close([weights.sum(), weights @ rows, weights @ np.log(rows)], sums, 1e-7)


@pytest.mark.slow
def test_other_models_meet_error_bound_or_report_imprecise():
    x, model = (
        make_rare_and_heavy_tailed_table(60_000, 4),
        ji.Independent(ji.Laplace(np.zeros(4), 1), 1),
    )
    result = ji.fit_stream(model, np.array_split(x, 3), capacity=2048)
    best = (1 + np.log(2 * np.abs(x - np.median(x, 0)).mean(0, float))).sum()
    assert -result.distribution.log_prob(x).mean() < best + 2 * 8 / 2048
    with pytest.warns(ji.ConvergenceWarning, match="capacity"):
        result = ji.fit_stream(ji.Categorical, [np.arange(200)], capacity=64)
    assert result.status == ji.Status.IMPRECISE


def test_resuming_after_invalid_batch_gives_same_result():
    batches = [pd.DataFrame({"wait": x}) for x in RNG.exponential(size=(9, 1000))]
    uninterrupted = ji.fit_stream(ji.Exponential, batches, capacity=2000)
    # The error of systematic sampling is at most the range divided by the sample size.
    waits = pd.concat(batches).wait
    assert_close(uninterrupted.distribution.mean(), waits.mean(), rtol=0, atol=waits.max() / 1000)
    with pytest.raises(ValueError, match="column 'wait'") as caught:
        ji.fit_stream(ji.Exponential, [*batches[:4], -batches[4]], capacity=2000)
    state = jax.tree.map(jax.numpy.asarray, caught.value.state)
    resumed = ji.fit_stream(ji.Exponential, [[], *batches[state.batches :]], state=state)
    assert resumed.distribution.rate == uninterrupted.distribution.rate


def test_empty_batches_advance_resume_index():
    assert ji.fit_stream(ji.Poisson, [[], [1, 2], [], [3]]).state.batches == 4


def test_invalid_streams_raise():
    with pytest.raises(ValueError, match="no rows"):
        ji.fit_stream(ji.Normal, iter([]))
    with pytest.raises(TypeError, match="`fit`"):
        ji.fit_stream(ji.Normal, np.ones(9))
    with pytest.raises(ValueError, match="shape"):
        ji.fit_stream(ji.DiagonalNormal, [np.eye(2), np.eye(3)])


def test_state_rejects_different_columns_or_capacity():
    table = pd.DataFrame(RNG.normal(size=(40, 2)), columns=["a", "b"])
    state = ji.fit_stream(ji.DiagonalNormal, [table], capacity=64).state
    with pytest.raises(ValueError, match="other columns"):
        ji.fit_stream(ji.DiagonalNormal, [table[["b", "a"]]], state=state)
    with pytest.raises(ValueError, match="cannot change"):
        ji.fit_stream(ji.DiagonalNormal, [table], state=state, capacity=128)
    with pytest.raises(TypeError, match="one table"):
        ji.fit_stream(ji.Normal, table.to_numpy())
