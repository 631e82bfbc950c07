"""`fit(..., groups=)`: every group gets the fit that its rows would get alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxinfo as ji
from jaxinfo.fitting.data import groups as layout
from jaxinfo.fitting.data.groups import read_groups
from jaxinfo.fitting.data.inputs import mark_if_resolved, read_intervals

RNG = np.random.default_rng(0)
LABELS = np.array([7, -2, 7, 30, -2, 7, 30, 30, 7])
COUNTS = np.array([1, 4, 2, 9, 6, 0, 8, 7, 5])
MEANS = [5, 2, 8]


def solve_weibull_mle(x):
    logs = np.log(x / x.max())

    def score(k):
        return np.average(logs, weights=np.exp(k * logs)) - 1 / k - logs.mean()

    k = optimize.brentq(score, 1e-2, 1e3)
    return k, x.max() * np.mean(np.exp(k * logs)) ** (1 / k)


@pytest.mark.parametrize(
    "as_labels",
    [
        list,
        jnp.asarray,
        lambda x: x * 10**12,
        lambda x: (x * 4 - 5).astype(np.int8),
        lambda x: (x + 2) // 9,
        lambda x: x / 3,
        lambda x: [f"site {k + 10:02}" for k in x],
        lambda x: pd.Series([f"{k + 10:02}" for k in x], dtype="category"),
        lambda x: pytest.importorskip("polars").Series([f"{k + 10:02}" for k in x]),
        lambda x: np.datetime64("2020-01-01") + x.astype("m8[D]"),
    ],
)
def test_groups_are_sorted_by_label(as_labels):
    labels = as_labels(LABELS)
    result = ji.fit(ji.Poisson, COUNTS, groups=labels)
    assert_array_equal(result.groups, np.unique(np.asarray(labels)))
    assert_allclose(result.distribution.rate, MEANS, 1e-6)
    assert_allclose(result.group(result.groups[1]).distribution.rate, MEANS[1], 1e-6)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS[1:], "one label per row"),
        (np.where(LABELS > 7, np.nan, LABELS), "no label at index 3"),
        (np.where(LABELS > 7, np.nan, LABELS).astype(object), "no label at index 3"),
        (["a", None] * 4 + ["b"], "none missing"),
        (pd.Series(LABELS, index=range(9, 0, -1)), "different labels"),
    ],
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises(ValueError, match=message):
        ji.fit(ji.Poisson, pd.Series(COUNTS), groups=labels)


def test_invalid_row_error_gives_original_index():
    with pytest.raises(ValueError, match="at index 5 it is -1"):
        ji.fit(ji.Poisson, np.where(COUNTS, COUNTS, -1), groups=LABELS)


def test_group_below_float32_resolution_raises():
    data = np.where(LABELS == 30, 1e9 + COUNTS, COUNTS)
    with pytest.raises(ValueError, match=r"cannot resolve the spread of `data\[groups == 30\]"):
        ji.fit(ji.Normal, data, groups=LABELS)


def test_padding_is_proportional_to_row_count():
    for sizes in (np.r_[10**6, np.full(10**5, 9)], np.ceil(RNG.pareto(0.7, 5000) + 7).astype(int)):
        blocks = list(layout._iterate_blocks(sizes, 1))
        assert set(np.concatenate([group_ids.ravel() for group_ids, _ in blocks])) == set(
            range(len(sizes))
        )
        assert all(sizes[group_ids].max() <= length for group_ids, length in blocks)
        assert sum(group_ids.size * length for group_ids, length in blocks) < 4 * sizes.sum()


@pytest.mark.slow
def test_weibull_groups_converge_at_any_size_and_scale():
    sizes = np.r_[5000, RNG.integers(5, 100, 80)]
    parts = [10.0 ** RNG.uniform(-6, 9) * RNG.weibull(RNG.uniform(0.4, 9), n) for n in sizes]
    order = RNG.permutation(sizes.sum())
    data, labels = np.concatenate(parts)[order], np.repeat(np.arange(81), sizes)[order]
    result = ji.fit(ji.Weibull, data, groups=labels)
    shape, scale = np.transpose(list(map(solve_weibull_mle, parts)))
    assert_allclose(result.distribution.concentration, shape, 1e-4)
    assert_allclose(result.distribution.scale, scale, 1e-4)
    fitted = zip(parts, shape, scale, strict=True)
    best = np.array([stats.weibull_min.logpdf(x, k, 0, s).sum() for x, k, s in fitted])
    assert_allclose(result.bic, 2 * np.log(sizes) - 2 * best, 1e-5, 1e-3)


@pytest.mark.slow
def test_groups_support_weights_gradients_and_standard_errors():
    data, weights = COUNTS * 1.0, np.array([1, 2, 0, 1, 1, 3, 1, 2, 1.0])

    def fit_middle_loc(x):
        return ji.fit(ji.Normal, x, groups=LABELS, weights=weights).distribution.loc[1]

    fractions = np.where(LABELS == 7, weights, 0) / 5
    value, gradient = jax.jit(jax.value_and_grad(fit_middle_loc))(np.where(weights, data, np.nan))
    assert_allclose(value, fractions @ data, 1e-6)
    assert_allclose(gradient, fractions, atol=1e-6)
    result = ji.fit(ji.Poisson, COUNTS, groups=LABELS)
    errors = ji.standard_errors(result, COUNTS, groups=LABELS, method="fisher")
    assert_allclose(errors.rate, np.sqrt(np.divide(MEANS, [2, 4, 3])), 1e-5)
    assert "rate[30]" in str(result.summary(COUNTS, groups=LABELS))
    with pytest.raises(ValueError, match="must be those"):
        ji.standard_errors(result, COUNTS[::-1], groups=LABELS)


@pytest.mark.slow
def test_degenerate_group_does_not_affect_others():
    with pytest.warns(ji.ConvergenceWarning, match=r"groups \[-2\] did not converge"):
        result = ji.fit(ji.Normal, np.where(LABELS < 0, 3, COUNTS), groups=LABELS)
    assert result.status.tolist() == [ji.Status.FLOORED, 0, 0]
    assert_allclose(result.distribution.scale[1:], [3.5**0.5, (2 / 3) ** 0.5], 1e-5)


@pytest.mark.slow
def test_groups_of_censored_rows():
    times, labels = RNG.exponential(50, 90), np.arange(90) % 3
    has_failed, times = times < 60, np.minimum(times, 60)
    rows = ji.Interval(times, np.where(has_failed, times, np.inf))
    expected = np.bincount(labels, has_failed) / np.bincount(labels, times)
    assert_allclose(ji.fit(ji.Exponential, rows, groups=labels).distribution.rate, expected, 1e-4)


@pytest.mark.parametrize(("bin_counts", "expected"), [((5, 6, 9), True), ((9, 4, 9), False)])
def test_intervals_are_resolved_only_if_they_are_in_every_group(bin_counts, expected):
    labels = np.arange(270) % 3
    low = np.arange(270) // 3 % np.array(bin_counts)[labels] + 100.0 * labels
    rows = ji.Interval(low, low + 1)
    raw, groups = read_intervals(rows, None, 0, "Normal"), read_groups(labels, rows, None, 270)
    assert raw.rows.is_resolved
    assert mark_if_resolved(raw, groups.order, groups.sizes).rows.is_resolved == expected
