from collections import Counter

import jax
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats
from scipy.spatial.distance import cdist, pdist

from jaxinfo import estimate
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
SERIES = np.sin(np.arange(500) / 3) + RNG.normal(size=(3, 500)) * [[0.1], [0.4], [2]]


def sample_entropy(x, radius, order=2):
    windows = sliding_window_view(x, order + 1)
    short, long = ((pdist(w, "chebyshev") <= radius).sum() for w in (windows[:, :-1], windows))
    return np.log(short / long)


def approximate_entropy(x, radius, order=2):
    windows = (sliding_window_view(x, m) for m in (order, order + 1))
    short, long = (np.log((cdist(w, w, "chebyshev") <= radius).mean(1)).mean() for w in windows)
    return short - long


def fuzzy_entropy(x, radius, order=2):
    windows = (sliding_window_view(x, m)[: len(x) - order] for m in (order, order + 1))
    distances = (pdist(w - w.mean(1, keepdims=True), "chebyshev") for w in windows)
    short, long = (np.exp(-np.square(d / radius)).sum() for d in distances)
    return np.log(short / long)


@pytest.mark.parametrize("definition", [sample_entropy, approximate_entropy, fuzzy_entropy])
def test_batches_match_the_definition_in_any_units(definition):
    function = getattr(estimate, definition.__name__)
    expected = [definition(x, 0.2 * x.std()) for x in SERIES]
    assert_close(function(SERIES), expected)
    assert_close(function(1e9 - 1e-2 * SERIES), expected, rtol=1e-3)
    with_nan = np.float32(SERIES * [[1], [1], [np.nan]])
    result = jax.jit(jax.vmap(lambda x: function(x, order=1, tolerance=0.3)))(with_nan)
    assert_close(result[:2], [definition(x, 0.3, 1) for x in SERIES[:2]])
    assert np.isnan(result[2])


def test_a_distance_equal_to_the_tolerance_matches_at_any_length():
    dice = RNG.integers(6, size=5000)
    for x in (dice[:-1], dice):
        assert_close(estimate.sample_entropy(x, tolerance=1), sample_entropy(x, 1))
    assert_close(estimate.sample_entropy(0.7 + dice / 10, tolerance=0.1), sample_entropy(dice, 1))
    assert estimate.sample_entropy(np.ones(5000)) == 0


def test_multiscale_uses_tolerance_of_original_series():
    x = SERIES[1]
    means = (x[: 500 // k * k].reshape(-1, k).mean(1) for k in (1, 2, 3))
    assert_close(
        estimate.multiscale_entropy(x, scales=3), [sample_entropy(m, 0.2 * x.std()) for m in means]
    )


def test_permutation_entropy_counts_ordinal_patterns():
    x = SERIES[1].round(1)
    rankings = np.argsort(sliding_window_view(x, 7)[:, ::2], kind="stable")
    nats = stats.entropy(list(Counter(map(tuple, rankings)).values()))
    assert_close(
        estimate.permutation_entropy(x, order=4, delay=2, normalize=True), nats / np.log(24)
    )


@pytest.mark.slow
def test_agreement_with_antropy():
    antropy, x = pytest.importorskip("antropy"), SERIES[1]
    assert_close(estimate.sample_entropy(x), antropy.sample_entropy(x))
    assert_close(estimate.approximate_entropy(x), antropy.app_entropy(x))
    assert_close(estimate.permutation_entropy(x, base=2), antropy.perm_entropy(x))


def test_fuzzy_entropy_has_a_gradient(float64):
    check_grads(
        estimate.fuzzy_entropy, (SERIES[1, :60],), 1, ["rev"], eps=1e-7, atol=1e-6, rtol=1e-5
    )


@pytest.mark.parametrize("function", [estimate.sample_entropy, jax.grad(estimate.fuzzy_entropy)])
def test_memory_is_linear(function):
    program = jax.jit(function).lower(np.zeros(100_000, np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 400 * 100_000


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pd.DataFrame(SERIES.T), r"x\.T"),
        ([1, 2, np.nan, 4, 5], "missing.*index 2"),
        (np.zeros(500_001), "permutation_entropy"),
    ],
)
def test_invalid_series_error_names_the_cause(x, message):
    with pytest.raises(ValueError, match=message):
        estimate.sample_entropy(x)
