import jax
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import tables
from jaxinfo import estimate
from tests.helpers import assert_close

NORMAL_ENTROPY = stats.norm.entropy()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_discrete_entropy_matches_joint_plugin_entropy(rng):
    table = pd.DataFrame({"a": rng.choice(["x", "y"], 200), "b": 2**60 + rng.integers(9, size=200)})
    assert_close(estimate.discrete_entropy(table), stats.entropy(table.value_counts()))


def test_corrected_entropy_matches_chao_wang_jost(rng):
    labels = rng.integers(500, size=300)
    counts = np.unique(labels, return_counts=True)[1]
    singleton_count, doubleton_count = (int((counts == k).sum()) for k in (1, 2))
    rate = mp.mpf(2 * doubleton_count) / (299 * singleton_count + 2 * doubleton_count)
    observed_term = sum(int(c) * (mp.digamma(300) - mp.digamma(int(c))) for c in counts) / 300
    bracket = -mp.log(rate) - sum((1 - rate) ** r / r for r in range(1, 300))
    result = jax.jit(lambda x: estimate.discrete_entropy(x, corrected=True))(labels)
    assert_close(result, observed_term + singleton_count * (1 - rate) ** -299 * bracket / 300)
    assert abs(result - np.log(500)) < 0.2 < 0.8 < np.log(500) - estimate.discrete_entropy(labels)


@pytest.mark.parametrize("step", [0, 1e-4, 0.01, 0.1, 0.5])
@pytest.mark.parametrize("dim", [1, 3])
def test_differential_entropy_of_rounded_normals(step, dim, rng):
    x = rng.normal(size=(2000, dim))
    x = np.round(x / step) * step if step else x
    result = estimate.differential_entropy(x)
    assert_close(result, dim * NORMAL_ENTROPY, rtol=0, atol=0.04 * (1 + dim))
    transformed = estimate.differential_entropy(1e9 + 7 * rng.permutation(x))
    assert_close(transformed, result + dim * np.log(7), rtol=1e-4)


@pytest.mark.parametrize(
    "record",
    [
        lambda x: np.r_[x.round()[2:], 0.5, 1.25],  # two values off the grid
        lambda x: (2.54 * x.round()).round(1) / 2.54,  # inches, saved as centimeters
        lambda x: np.where(x > -6, x.round(), x.round(2)),  # finer in one tail
    ],
)
def test_differential_entropy_uses_the_grid_of_most_rows(record, rng):
    result = estimate.differential_entropy(record(3 * rng.normal(size=2000)))
    assert_close(result, NORMAL_ENTROPY + np.log(3), rtol=0, atol=0.08)


def test_differential_entropy_accepts_a_few_chance_ties():
    x = stats.norm.ppf(np.linspace(0.02, 0.98, 40)).round(3)
    result = estimate.differential_entropy(np.r_[x, x[[10, 20, 30]]])
    assert_close(result, NORMAL_ENTROPY, rtol=0, atol=0.25)


def test_differential_entropy_of_other_distributions(rng):
    for distribution in (stats.cauchy(), stats.expon(), stats.uniform()):
        x = distribution.rvs(2000, random_state=rng)
        assert_close(estimate.differential_entropy(x), distribution.entropy(), rtol=0, atol=0.1)
    distribution = stats.multivariate_normal(cov=0.999 + 0.001 * np.eye(3))
    x = distribution.rvs(2000, random_state=rng)
    assert_close(estimate.differential_entropy(x), distribution.entropy(), rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda x: 0 * x, "constant"),
        (lambda x: x > 0, "too few values"),
        (lambda x: np.maximum(x, 0), "one value"),
        (lambda x: np.repeat(x[:1000], 2, 0), "repeats rows"),
        (lambda x: np.c_[x, x**3, x + x**3], "column 2, follows linearly"),
    ],
)
def test_differential_entropy_raises_on_degenerate_data(corrupt, cause, rng):
    x = corrupt(rng.normal(size=2000))
    with pytest.raises(ValueError, match=cause):
        estimate.differential_entropy(x)
    if x.ndim == 1:
        assert np.isnan(jax.jit(estimate.differential_entropy)(np.float32(x)))


@pytest.mark.parametrize("decimals", [9, 2, 1])
def test_kl_between_samples(decimals, rng):
    x, y = rng.normal(size=4000), rng.normal(size=6000)
    for loc, scale in [(0, 1), (1, 1), (0, 2)]:
        expected = np.log(scale) + (1 + loc**2) / (2 * scale**2) - 0.5
        result = estimate.kl_divergence(x.round(decimals), (loc + scale * y).round(decimals))
        assert result >= 0
        assert_close(result, expected, rtol=0, atol=0.06)


def test_kl_of_vectors_under_jit(rng):
    x, y = np.float32(rng.normal(size=(2, 4000, 3)))
    result = jax.jit(estimate.kl_divergence)(x, 0.5 + 1.2 * y)
    assert_close(result, 3 * (np.log(1.2) + 1.25 / 2.88 - 0.5), rtol=0, atol=0.06)
    with pytest.raises(ValueError, match="same columns"):
        estimate.kl_divergence(x, y[:, :2])


def test_kl_with_a_value_that_is_rare_in_y():
    x, y = np.repeat([0, 1], [500, 500]), np.repeat([0, 1], [997, 3])
    # A count of 3 has a standard error of 1/√3 in its logarithm, which affects half of x.
    expected = stats.entropy([500, 500], [997, 3])
    assert_close(estimate.kl_divergence(x, y), expected, rtol=0, atol=0.5 / 3**0.5)


def test_kl_between_two_precisions_of_one_sample_is_zero():
    x = np.random.default_rng(0).normal(size=1000).round(1)
    assert estimate.kl_divergence(x.astype(np.float32), x) == 0


@pytest.mark.parametrize("name", tables.DIVERGENCES)
def test_kl_where_neighbor_estimate_is_biased(name, rng):
    x, y, expected = tables.DIVERGENCES[name](rng, 2500)
    assert_close(estimate.kl_divergence(x, y), expected, rtol=0.15, atol=0.02)


def test_kl_raises_on_insufficient_overlap(rng):
    x, y = rng.uniform(size=(2, 1000))
    for pair in [(2 * x, y), (np.ones(1000), np.zeros(1000)), (x, y + 2 * np.sign(y - 0.5))]:
        with pytest.raises(ValueError, match="overlap too little"):
            estimate.kl_divergence(*pair)


@pytest.mark.parametrize("distribution", [stats.norm(), stats.expon()])
@pytest.mark.parametrize("dim", [20, 200])
def test_differential_entropy_in_many_columns(distribution, dim, rng):
    x = distribution.rvs((1000, dim), random_state=rng)
    assert_close(estimate.differential_entropy(x), dim * distribution.entropy(), rtol=0.03)
