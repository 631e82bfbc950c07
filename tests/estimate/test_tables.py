"""The default estimator on realistic tables. `python -m benchmarks tables` runs every case."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from benchmarks import tables, tasks
from jaxinfo import estimate
from jaxinfo.estimate import mutual_information
from tests.helpers import assert_close

SINGLE_COLUMN_CORRUPTIONS = [
    corruption for corruption in tables.CORRUPTIONS if corruption != "useless columns"
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("corruption", SINGLE_COLUMN_CORRUPTIONS)
def test_independent_variables_score_near_zero(corruption):
    for (name, task), row_count in itertools.product(tables.INDEPENDENT.items(), (1000, 5000)):
        x, y, _ = tables.sample_corrupted(task, corruption, row_count, 0)
        assert mutual_information(x, y) <= tables.get_independence_tolerance(y), (name, row_count)


@pytest.mark.parametrize("corruption", SINGLE_COLUMN_CORRUPTIONS)
def test_estimate_matches_known_information(corruption):
    for name in ("correlated", "shifted, 50.0%", "shifted, 5.0%", "widened", "50 codes"):
        x, y, expected = tables.sample_corrupted(tables.DEPENDENT[name], corruption, 10_000, 0)
        assert abs(mutual_information(x, y) / expected - 1) < 0.15, name


@pytest.mark.parametrize("method", ["auto", "knn", "binned"])
def test_noise_does_not_outrank_a_rare_label(method, rng):
    y = rng.permutation(50_000) < 40
    entropy = stats.bernoulli(y.mean()).entropy()
    table = np.c_[rng.normal(size=len(y)), y]
    noise, label_score = estimate.mutual_information_scores(table, y, method=method)
    assert noise < 0.05 * entropy
    assert_close(label_score, entropy, rtol=1e-3)


def test_separable_classes_give_the_label_entropy(rng):
    y, x = rng.integers(2, size=1500), rng.normal(size=(1500, 40))
    x[:, 0] += 14 * y
    entropy = stats.bernoulli(y.mean()).entropy()
    for method in ("auto", "knn", "gaussian"):
        assert mutual_information(x[:, 0], y, method=method) <= entropy * (1 + 1e-6)
    assert_close(mutual_information(x[:, 0], y), entropy, rtol=0.01)


@pytest.mark.slow
def test_interaction_is_detected_among_noise_columns(rng):
    x, y, expected = tables.make_interaction_task(16)(rng, 3000)
    assert 0.85 * expected < mutual_information(x, y) <= expected
    assert mutual_information(x[np.arange(3000) // 2], y[::-1][np.arange(3000) // 2]) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [500, 900])
def test_small_samples_do_not_overfit(rng, row_count):
    x = rng.normal(size=(row_count, 16))
    y = x[:, 0] * x[:, 1] + 0.3 * rng.normal(size=row_count)
    products = np.prod(rng.normal(size=(2, 200_000)), 0) + 0.3 * rng.normal(size=200_000)
    expected = stats.differential_entropy(products) - stats.norm(0, 0.3).entropy()
    assert_close(mutual_information(x, y), expected, rtol=0.2)


def test_pattern_finer_than_bins_is_detected(rng):
    x = rng.permutation(20_000)
    assert_close(mutual_information(x, x // 40 % 2), np.log(2), rtol=0.1)


def test_clusters_are_resolved_in_a_small_sample(rng):
    # Five clusters, disjoint in both columns and independent within, so the MI is log 5.
    centers = np.array([[0, 2], [1, 4], [2, 1], [3, 3], [4, 0]]).repeat(6, 0)
    estimates = [mutual_information(*(centers + rng.random((30, 2)) / 4).T) for _ in range(10)]
    assert 0.6 * np.log(5) < np.mean(estimates) < np.log(5)


def test_exact_value_effect_is_not_detected_as_duplication(rng):
    codes = rng.choice(100_000, 150, replace=False)[rng.zipf(1.3, 5000) % 150]
    entropy = stats.bernoulli((codes % 2).mean()).entropy()
    assert_close(mutual_information(codes, codes % 2), entropy, rtol=0.05)


def test_duplicate_rows_are_detected_for_label_pairs(rng):
    table = pd.DataFrame(rng.integers(30, size=(1500, 2)).astype(str))
    table["amount"] = rng.normal(size=1500)
    matrix = estimate.mutual_information_matrix(table.iloc[rng.integers(1500, size=1500)])
    assert np.triu(matrix, 1).max() < 0.02


def test_discrete_overrides_label_inference(rng):
    x = rng.normal(size=(300, 2)).repeat(10, 0)
    assert mutual_information(*x.T) < 0.02
    assert_close(mutual_information(*x.T, discrete=True), np.log(300))
    grades = rng.integers(5, size=(2, 500))
    with pytest.raises(ValueError, match="labels"):
        mutual_information(*grades, method="mixture")
    scores = estimate.mutual_information_scores(x[:, 1], x[:, 0], discrete=([True], True))
    assert_close(scores[0], np.log(300))
    assert mutual_information(*grades, discrete=(False, False), method="gaussian") < 0.02
    for invalid in [(True,), "labels", (1, 0), ([True, False], None)]:
        with pytest.raises(ValueError, match="`discrete`"):
            mutual_information(*grades, discrete=invalid)
    with pytest.raises(ValueError, match="text"):
        mutual_information(grades[0].astype(str), grades[1], discrete=False)


def test_dropping_uses_the_complete_rows_of_each_pair(rng):
    x, y, _ = tasks.make_dense_task(1, 0.75)(rng, 600)
    table = pd.DataFrame({"x": x[:, 0], "y": y[:, 0], "sign": np.where(x[:, 0] > 0, "+", "-")})
    table = table.assign(count=rng.poisson(1 + (y[:, 0] > 0))).mask(rng.random((600, 4)) < 0.1)
    with pytest.raises(ValueError, match="missing"):
        estimate.mutual_information_matrix(table)

    def estimate_pair(a, b):
        is_complete = table[a].notna() & table[b].notna()
        return mutual_information(table[a][is_complete], table[b][is_complete])

    expected = np.array([[estimate_pair(a, b) for b in table] for a in table])
    assert_close(mutual_information(table.x, table.sign, missing="drop"), expected[0, 2])
    assert_close(estimate.mutual_information_matrix(table, missing="drop"), expected, atol=1e-6)
    numbers = table[["x", "count"]]
    for converted in (numbers, sparse.csr_array(numbers.to_numpy())):
        scores = estimate.mutual_information_scores(converted, table.y, missing="drop")
        assert_close(scores, expected[1, [0, 3]], atol=1e-6)
    converted = pytest.importorskip("polars").from_pandas(table)
    assert_close(estimate.mutual_information_matrix(converted, missing="drop"), expected, atol=1e-6)
    candidates = table[["count", "x"]].assign(empty=np.nan, standard_error=rng.normal(size=600))
    for criterion in ("jmi", "mrmr"):
        selected = estimate.select_features(
            candidates, table.y, 4, missing="drop", criterion=criterion
        )
        assert selected.tolist() == [1, 0, 3, 2]
    assert np.isnan(estimate.mutual_information_scores(candidates, table.y, missing="drop")[2])
    with pytest.raises(ValueError, match="0 rows"):
        mutual_information(candidates["empty"], table.y, missing="drop")
