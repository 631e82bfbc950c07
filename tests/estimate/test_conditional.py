import numpy as np
import pytest
from scipy import stats

from benchmarks import conditional, tables
from jaxinfo import estimate
from jaxinfo.estimate import conditional_mutual_information, transfer_entropy
from tests.helpers import assert_close


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("trend", tables.TRENDS)
def test_conditional_information_given_six_columns(trend, rng):
    samples = [tables.make_confounded_task(trend, 0.8)(rng, 1000) for _ in range(4)]
    result = np.mean([conditional_mutual_information(*sample[:3]) for sample in samples])
    assert_close(result, samples[0][3], rtol=0.15)
    assert (
        conditional_mutual_information(*tables.make_confounded_task(trend, 0)(rng, 1000)[:3]) < 0.02
    )


@pytest.mark.parametrize(
    "coarsen", [np.round, np.sign, lambda x: np.maximum(x, 0), lambda x: (x // 3).astype(str)]
)
def test_coarse_confounded_variables_are_conditionally_independent(coarsen, rng):
    x, y, z, _ = tables.make_confounded_task("linear", 0)(rng, 1000)
    assert conditional_mutual_information(coarsen(x), coarsen(y), z) < 0.02


def test_transfer_entropy_of_a_linear_system(rng):
    x, y = rng.normal(size=(2, 3000))
    for t in range(2, len(y)):
        y[t] += 0.6 * y[t - 1] + x[t - 2]
    for options in ({"lag": 2}, {"order": 2}):
        assert_close(transfer_entropy(x, y, **options), np.log(2) / 2, rtol=0.1)
    assert transfer_entropy(x, y) < 0.02
    assert transfer_entropy(y, x, order=2) < 0.02
    # Concatenating the complete rows would misalign the lags.
    x[::4] = np.nan
    assert_close(transfer_entropy(x, y, lag=2, missing="drop"), np.log(2) / 2, rtol=0.1)
    with pytest.raises(ValueError, match="too few"):
        transfer_entropy(y[:5], y[:5], order=3)


def test_transfer_entropy_of_a_noisy_channel(rng):
    sent = rng.integers(2, size=5000)
    received = np.roll(sent, 1) ^ (rng.random(5000) < 0.1)
    expected = np.log(2) - stats.bernoulli(0.1).entropy()
    assert_close(transfer_entropy(sent, received), expected, rtol=0.06)
    assert transfer_entropy(received, sent) < 0.002


@pytest.mark.slow
def test_total_correlation(rng):
    cov = 0.5 + 0.5 * np.eye(3)
    table = np.exp(rng.multivariate_normal(np.zeros(3), cov, 3000))
    assert_close(estimate.total_correlation(table), -np.linalg.slogdet(cov)[1] / 2, rtol=0.1)
    assert estimate.total_correlation(rng.permuted(table, axis=0), method="gaussian") < 0.02
    assert_close(
        estimate.total_correlation(table[:, :2]), estimate.mutual_information(*table.T[:2])
    )
    assert estimate.total_correlation(table[:, 0]) == 0


@pytest.mark.parametrize(
    "name",
    [
        "linear × 10,000",
        "sine × 100",
        "lognormal × 10",
        "period 250 × 1",
        "period 7 × 10,000",
        "6 columns, curved × 100",
        "6 columns, saturating × 100",
        "transfer entropy, drift 1, order 1",
        "transfer entropy, drift 100, order 3",
    ],
)
def test_strong_and_periodic_confounders_are_removed(name, rng):
    estimator, task = conditional.TASKS[name]
    assert estimator(*task(rng, 2000, 0)) < 0.05
    assert_close(
        estimator(*task(rng, 2000, 0.8)), conditional.compute_true_information(0.8), rtol=0.15
    )


@pytest.mark.parametrize(
    "transform", [lambda x: np.exp(x / 100), lambda x: x**3, np.round, np.float32]
)
def test_strong_confounder_is_removed_after_a_monotone_transform(transform, rng):
    z, a, b = rng.normal(size=(3, 2000))
    x, y = transform(100 * z + 3 * a), transform(100 * z + 3 * b)
    assert conditional_mutual_information(x, y, z) < 0.05
    assert_close(conditional_mutual_information(a + b, y, z), np.log(2) / 2, rtol=0.15)


@pytest.mark.parametrize("name", conditional.MAPS)
def test_deterministic_series_has_zero_self_transfer_entropy(name):
    orbit = conditional.iterate_map(conditional.MAPS[name], 0.3, 2000)
    assert transfer_entropy(orbit, orbit) < 0.05
    assert transfer_entropy(orbit**2, orbit) < 0.05


def test_functions_of_given_columns_are_conditionally_independent(rng):
    z = rng.normal(size=(1000, 2))
    assert conditional_mutual_information(z.max(1), z.min(1), z) < 0.05
    assert conditional_mutual_information(np.sin(z.prod(1)), np.sin(z.prod(1)) + z[:, 0], z) < 0.05


def test_independent_drifting_and_seasonal_series_score_near_zero(rng):
    assert transfer_entropy(*rng.normal(1, size=(2, 2000)).cumsum(1)) < 0.05
    time = np.arange(2000)
    events = rng.random((2, 2000)) < 0.5 + 0.45 * np.sin(time / 2)
    assert conditional_mutual_information(*events, time) < 0.05


@pytest.mark.parametrize(("delay", "order", "flips"), [(4, 5, 0), (9, 12, 0.02), (4, 8, 0.5)])
def test_transfer_entropy_of_bits_at_high_order(delay, order, flips, rng):
    series = conditional.sample_delayed_bits(delay, flips, rng, 1000)
    expected = np.log(2) - stats.bernoulli(flips).entropy()
    assert_close(transfer_entropy(*series, order=order), expected, rtol=0.1, atol=0.02)


def test_underfitted_shared_trend_raises(rng):
    z, (a, b) = rng.normal(size=(5, 1000)), rng.normal(size=(2, 1000))
    trend = 100 * (np.sin(z[0] * z[1]) + np.abs(z[2] - z[3]) * z[4])
    with pytest.raises(ValueError, match="cannot be estimated"):
        conditional_mutual_information(trend + a, trend + b, z.T)
    assert conditional_mutual_information(trend + a, trend + b, np.c_[z.T, trend]) < 0.05
