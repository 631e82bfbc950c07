"""Estimates from samples, timed from NumPy arrays to the result, ranking included."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats

import jaxinfo as ji
from benchmarks.case import JAXINFO, Case, prepare_eager


def make_labels(row_count):
    rng = np.random.default_rng(0)
    shared = rng.integers(8, size=(row_count, 1))
    return (
        np.where(rng.random((row_count, 64)) < 0.5, shared, rng.integers(8, size=(row_count, 64))),
    )


def compute_matrix_sklearn(table):
    from sklearn.metrics import mutual_info_score

    matrix = np.zeros((table.shape[1],) * 2)
    for i, j in zip(*np.triu_indices(len(matrix)), strict=True):
        matrix[i, j] = matrix[j, i] = mutual_info_score(table[:, i], table[:, j])
    return matrix


def make_mixed_table(row_count):
    """Return a table of twelve numeric and three categorical columns, and a label."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(row_count, 1)) * np.linspace(0, 1.5, 16) + rng.normal(size=(row_count, 16))
    measurements = [
        *(z[:, 0], np.exp(z[:, 3]), z[:, 6] ** 2, z[:, 9].round(1), np.exp(z[:, 12]).round(2)),
        *(np.maximum(z[:, 1], 0), np.maximum(z[:, 10], 0).round(2), np.sinh(z[:, 14])),
        *((40 + 9 * z[:, 4]).round(), (500 * np.exp(z[:, 7] / 2)).round(), (90 * z[:, 13]).round()),
        rng.poisson(np.exp(1.5 + z[:, 2] / 2)),
    ]
    categories = [z[:, 5] > 0, z[:, 8].round().clip(-2, 2), rng.integers(12, size=row_count)]
    return np.column_stack([*measurements, *categories]), z[:, 15] > 2


IS_CATEGORY = np.arange(15) >= 12


def compute_scores_sklearn(table, y):
    from sklearn.feature_selection import mutual_info_classif

    return mutual_info_classif(table, y, discrete_features=IS_CATEGORY, random_state=0)


def compute_upper_triangle(table, _):
    return np.triu(ji.estimate.mutual_information_matrix(table), 1)


def compute_upper_triangle_sklearn(table, _):
    from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

    matrix = np.zeros((15, 15))
    for j in range(1, 15):
        score = mutual_info_classif if IS_CATEGORY[j] else mutual_info_regression
        options = {"discrete_features": IS_CATEGORY[:j], "random_state": 0}
        matrix[:j, j] = score(table[:, :j], table[:, j], **options)
    return matrix


def define_mixed_case(title, function, peer, row_count):
    """The tolerance is loose, to allow for the variance and bias of scikit-learn's estimator."""
    contenders = {
        JAXINFO: partial(prepare_eager, function),
        "scikit-learn": partial(prepare_eager, peer),
    }
    title = f"{title} of {row_count:,} × 15 mixed columns"
    return Case(
        title,
        partial(make_mixed_table, row_count),
        contenders,
        0.4,
        rounds=1 if row_count > 5000 else 5,
    )


define_scores_case = partial(
    define_mixed_case, "MI scores", ji.estimate.mutual_information_scores, compute_scores_sklearn
)
define_mixed_matrix_case = partial(
    define_mixed_case, "MI matrix", compute_upper_triangle, compute_upper_triangle_sklearn
)


def make_pair(row_count, dim):
    """Return normal scores, so that every library searches the same points."""
    x, noise = np.random.default_rng(0).standard_normal((2, row_count, dim))
    return tuple(
        stats.norm.ppf((stats.rankdata(v, axis=0) - 0.5) / row_count) for v in (x, x + noise)
    )


def compute_ksg_infomeasure(x, y):
    import infomeasure

    return infomeasure.mutual_information(x, y, approach="ksg", k=4)


def compute_ksg_sklearn(x, y):
    from sklearn.feature_selection import mutual_info_regression

    return mutual_info_regression(x, y[:, 0], n_neighbors=4, random_state=0)


def compute_sample_entropy_antropy(x):
    import antropy

    return antropy.sample_entropy(x)


def define_matrix_case(row_count):
    contenders = {
        JAXINFO: partial(prepare_eager, ji.estimate.mutual_information_matrix),
        "scikit-learn": partial(prepare_eager, compute_matrix_sklearn),
    }
    return Case(
        f"MI matrix of {row_count:,} × 64 labels",
        partial(make_labels, row_count),
        contenders,
        rounds=3,
    )


def define_ksg_case(row_count, dim):
    contenders = {
        JAXINFO: partial(prepare_eager, partial(ji.estimate.mutual_information, method="knn")),
        "infomeasure": partial(prepare_eager, compute_ksg_infomeasure),
    }
    if dim == 1:
        contenders["scikit-learn"] = partial(prepare_eager, compute_ksg_sklearn)
    title = f"KSG, {row_count:,} rows, {dim} + {dim} columns"
    return Case(title, partial(make_pair, row_count, dim), contenders, 5e-3, rounds=3)


def make_noise(length):
    return (np.random.default_rng(0).standard_normal(length),)


def define_sample_entropy_case(length):
    contenders = {
        JAXINFO: partial(prepare_eager, ji.estimate.sample_entropy),
        "antropy": partial(prepare_eager, compute_sample_entropy_antropy),
    }
    return Case(
        f"sample entropy, {length:,} points", partial(make_noise, length), contenders, rounds=3
    )


def remove_peers(case):
    """Return `case` with only jaxinfo, to measure scaling."""
    return replace(case, contenders={JAXINFO: case.contenders[JAXINFO]}, rounds=1)


CASES = {
    "mi-matrix": define_matrix_case(20_000),
    **{
        f"mi-scores-{row_count // 1000}k": define_scores_case(row_count)
        for row_count in (1000, 5000, 100_000)
    },
    **{
        f"mi-mixed-{row_count // 1000}k": define_mixed_matrix_case(row_count)
        for row_count in (1000, 5000, 100_000)
    },
    "ksg-1": define_ksg_case(10_000, 1),
    "ksg-8": define_ksg_case(10_000, 8),
    "sample-entropy": define_sample_entropy_case(10_000),
    "growth-mi-matrix": remove_peers(define_matrix_case(200_000)),
    "growth-ksg-1": remove_peers(define_ksg_case(100_000, 1)),
    "growth-ksg-8": remove_peers(define_ksg_case(100_000, 8)),
    "growth-sample-entropy": remove_peers(define_sample_entropy_case(100_000)),
}
