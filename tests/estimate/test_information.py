import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats
from scipy.spatial import KDTree
from sklearn import metrics

from benchmarks import tasks
from jaxinfo import estimate
from jaxinfo.estimate import conditional_mutual_information, mutual_information
from jaxinfo.estimate.discrete import compute_association, compute_table_association
from tests.helpers import assert_close

ROW_COUNT = 5000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_separation_information(shift):
    """Return the MI of a fair Bernoulli label and a unit normal whose mean it moves by `shift`."""

    def compute_density(x):
        return (stats.norm.pdf(x) + stats.norm.pdf(x - shift)) / 2

    return (
        integrate.quad(lambda x: special.entr(compute_density(x)), -12, 12)[0]
        - stats.norm.entropy()
    )


@pytest.mark.parametrize(
    ("task", "error"),
    [
        (tasks.make_dense_task(1, 0.75), 0.03),
        (tasks.make_additive_task(0.1), 0.05),
        (tasks.make_student_task(1, 1), 0.04),
        (tasks.transform_task(tasks.make_sparse_task(3), tasks.apply_half_cube), 0.05),
        (tasks.make_student_task(3, 2), 0.07),
        (tasks.make_spiral_task(3), 0.15),
    ],
)
@pytest.mark.slow
def test_auto_matches_known_information_and_is_near_zero_when_shuffled(task, error, rng):
    x, y, expected = task(rng, ROW_COUNT)
    assert_close(mutual_information(x, y), expected, rtol=0, atol=error)
    assert 0 <= mutual_information(x, y[::-1]) < 0.02


@pytest.mark.parametrize("method", ["knn", "gaussian", "mixture"])
def test_each_method_is_accurate_on_a_gaussian_pair(method, rng):
    x, y, expected = tasks.make_dense_task(1, 0.75)(rng, ROW_COUNT)
    assert_close(mutual_information(x, y, method=method), expected, rtol=0, atol=0.04)


def test_copula_is_debiased_in_high_dimensions(rng):
    x, y, expected = tasks.make_sparse_task(25)(rng, 2000)  # the bias is 0.16
    assert_close(mutual_information(x, y, method="gaussian"), expected, rtol=0, atol=0.06)


def test_redundant_columns_add_no_information(rng):
    x, y, expected = tasks.make_dense_task(1, 0.9)(rng, ROW_COUNT)
    wide = [np.c_[v, np.abs(v), 3 * v] for v in (x, y)]
    assert_close(mutual_information(*wide), expected, rtol=0, atol=0.12)


def test_knn_matches_ksg_formula_on_normal_scores(rng):
    points = rng.normal(size=(ROW_COUNT, 1)) + rng.normal(size=(ROW_COUNT, 6))
    scores = stats.norm.ppf((stats.rankdata(points, axis=0) - 0.5) / ROW_COUNT)

    radii = KDTree(scores).query(scores, 6, p=np.inf)[0][:, -1] - 1e-12
    counts = [
        KDTree(s).query_ball_point(s, radii, p=np.inf, return_length=True)
        for s in np.split(scores, 2, 1)
    ]
    expected = special.digamma([5, ROW_COUNT]).sum() - special.digamma(counts).sum(0).mean()
    assert_close(
        mutual_information(*np.split(points, 2, 1), method="knn", neighbours=5),
        expected,
        rtol=0,
        atol=1e-3,
    )


def test_uncorrelated_but_dependent(rng):
    x = rng.uniform(-1, 1, ROW_COUNT)
    assert mutual_information(x, x * rng.choice([-1, 1], ROW_COUNT)) > 5  # it is infinite


@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_rounded_data_matches_sheppard_correction(decimals, rng):
    x, y, _ = tasks.make_dense_task(1, 0.75)(rng, ROW_COUNT)
    expected = -np.log(1 - (0.75 / (1 + 100.0**-decimals / 12)) ** 2) / 2  # Sheppard's correction
    x, y = x.round(decimals), y.round(decimals)
    for method in ("auto", "knn"):
        assert_close(mutual_information(x, y, method=method), expected, rtol=0, atol=0.05)
        assert mutual_information(x, y[::-1], method=method) < 0.02


def test_zero_inflated_columns(rng):
    is_nonzero = rng.random(ROW_COUNT) < 0.5
    x, y, nonzero_information = tasks.make_dense_task(1, 0.75)(rng, ROW_COUNT)
    result = mutual_information(x[:, 0] * is_nonzero, y[:, 0] * is_nonzero)
    assert_close(result, np.log(2) + nonzero_information / 2, rtol=0, atol=0.04)


def test_estimate_is_invariant_to_label_encoding(rng):
    labels = rng.integers(2, size=ROW_COUNT)
    x = rng.normal(size=ROW_COUNT) + 2 * labels
    result = mutual_information(x, labels)
    assert_close(result, compute_separation_information(2), rtol=0, atol=0.02)
    names = np.array(["heads", "tails"])[labels]
    encodings = [
        names,
        names.tolist(),
        labels == 1,
        pd.Series(names, dtype="category"),
        2**62 + labels,
    ]
    encodings += [
        pd.Categorical(names),
        [2**70 + int(c) for c in labels],
        pd.Series(labels, dtype="Int64"),
    ]
    for encoding in encodings:
        assert_close(mutual_information(x, encoding), result)


@pytest.mark.parametrize("classes", [10, 200])
def test_estimate_is_invariant_to_class_numbering(classes, rng):
    labels = rng.integers(classes, size=ROW_COUNT)
    x = labels + rng.uniform(size=ROW_COUNT)
    result = mutual_information(x, labels)
    assert_close(result, np.log(classes), rtol=0.03)
    assert_close(mutual_information(x, rng.permutation(classes)[labels]), result)


def test_one_informative_column_among_many(rng):
    labels, x = rng.integers(2, size=2000), rng.normal(size=(2000, 25))
    x[:, 0] += 2 * labels
    assert_close(
        mutual_information(x, labels), compute_separation_information(2), rtol=0, atol=0.04
    )


def test_constants_and_identifiers_have_zero_information(rng):
    rare_labels, many_labels = rng.random(ROW_COUNT) < 0.02, rng.integers(300, size=ROW_COUNT)
    identifiers = 10**17 + rng.permutation(ROW_COUNT)
    for y, method in itertools.product(
        (rare_labels, many_labels, rng.normal(size=ROW_COUNT)), ("auto", "discrete")
    ):
        assert mutual_information(np.ones(ROW_COUNT), y, method=method) == 0
        assert (
            mutual_information(np.char.add("id", identifiers.astype(str)), y, method=method) < 1e-4
        )
        assert mutual_information(identifiers, y, method=method) < 0.02
    assert mutual_information(many_labels, many_labels[::-1]) < 0.02


def test_mixed_columns_and_invariances(rng):
    x, y, continuous = tasks.make_dense_task(1, 0.75)(rng, ROW_COUNT)
    color = rng.choice(["red", "green", "blue"], ROW_COUNT)
    first, second = (pd.DataFrame({"a": v[:, 0], "b": v[:, 0] * 0, "c": color}) for v in (x, y))
    result = mutual_information(first, second)
    assert_close(result, np.log(3) + continuous, rtol=0, atol=0.04)
    assert_close(mutual_information(first.to_numpy().tolist(), second), result)
    with pytest.raises(ValueError, match="labels"):
        mutual_information(first, second, method="gaussian")


@pytest.mark.parametrize("method", ["auto", "mixture"])
def test_estimate_is_invariant_to_units_and_row_order(method, rng):
    x, y, _ = tasks.make_spiral_task(3)(rng, ROW_COUNT)
    x, order = x.round(2), rng.permutation(ROW_COUNT)
    transformed = mutual_information(1e9 + x[order] / 50, -1e-20 * y[order], method=method)
    assert_close(transformed, mutual_information(x, y, method=method), rtol=1e-4)


def test_null_mean_matches_hypergeometric_expectation(rng):
    x, y, z = rng.zipf(1.5, 600) % 40, rng.integers(3, size=600), rng.integers(2, size=600)
    x, table = np.where(rng.random(600) < 0.3, y, x), np.zeros((2, 40, 3), np.float32)
    np.add.at(table, (z, x, y), 1)
    null_mean = information = 0
    for stratum, counts in enumerate(table.astype(int)):
        n = counts.sum()
        information += n / 600 * metrics.mutual_info_score(x[z == stratum], y[z == stratum])
        for a, b in itertools.product(counts.sum(1)[counts.any(1)], counts.sum(0)):
            k = np.arange(1, n + 1)
            null_mean += (stats.hypergeom.pmf(k, n, a, b) * k * np.log(k * n / a / b)).sum() / 600
    for result in (compute_association(x, y, z), compute_table_association(table)):
        assert_close(result.information, information)
        assert_close(result.null_mean, null_mean, rtol=1e-3)


def test_conditional_information_matches_closed_form(rng):
    z, a, b = rng.normal(size=(3, ROW_COUNT))
    assert conditional_mutual_information(z**2 + a, z**2 + b, z) < 0.02
    for method in ("auto", "gaussian"):
        result = conditional_mutual_information(z + a, z + a + b, z, method=method)
        assert_close(result, np.log(2) / 2, rtol=0, atol=0.04)
    sign = np.sign(z)
    assert_close(
        conditional_mutual_information(a, sign * a + b, sign), np.log(2) / 2, rtol=0, atol=0.04
    )


@pytest.mark.slow
def test_permutation_test_under_vmap(rng):
    x, noise = np.float32(rng.normal(size=(2, 40, 100)))
    ys = np.concatenate([x[:1] + noise[:1], noise[1:]])

    def compute_p_value(x, y):
        return estimate.permutation_test(
            x, y, key=jax.random.key(0), permutations=39, method="gaussian"
        ).p_value

    p = jax.jit(jax.vmap(compute_p_value))(x, ys)
    assert_close(p[0], 1 / 40)
    assert (p[1:] <= 0.1).sum() <= stats.binom.ppf(0.999, 39, 0.1)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (pd.DataFrame({"age": [1, 2, None], "k": 1}), [1, 2, 3], "column 'age'.*row 2"),
        (pd.DataFrame({"city": ["a", None, "b"]}), [1, 2, 3], "column 'city'"),
        (["a", float("nan"), "b"], [1, 2, 3], "missing"),
        (np.array([1, pd.NA, 2]), [1, 2, 3], "missing"),
        (np.ma.masked_array([1, 2, 3], [0, 1, 0]), [1, 2, 3], "row 1"),
        (np.array(["2020", "NaT", "2021"], "datetime64[Y]"), [1, 2, 3], "missing"),
        (np.ones((2, 9)), np.ones(9), "first axis"),
        ([], [], "at least 2 rows"),
        ([[1, 2], [3]], [1, 2], "same length"),
        (pd.Series([1, 2]), pd.Series([1, 2], [1, 0]), "different labels"),
    ],
)
def test_invalid_input_error_names_the_cause(x, y, message):
    with pytest.raises(ValueError, match=message):
        mutual_information(x, y)


def test_quadratic_search_raises_above_row_limit():
    with pytest.raises(ValueError, match=r'100,000 rows.*method="auto"'):
        mutual_information(*np.zeros((2, 100_001, 3)), method="knn")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_samples_keep_their_precision_under_a_trace(dtype, float64):
    x = np.zeros((400, 2), dtype)
    assert jax.eval_shape(mutual_information, x, x).dtype == dtype


def test_small_samples_have_little_spurious_information():
    pairs = np.random.default_rng(0).normal(size=(100, 2, 5))
    # By chance, one pair in 60 is in the same or the opposite order.
    assert np.mean([mutual_information(*pair) for pair in pairs]) < 0.1
    assert 1 < mutual_information(pairs[0, 0], pairs[0, 0]) <= np.float32(np.log(5))
    with pytest.raises(ValueError, match="transpose"):
        mutual_information(pairs[:, 0].T, pairs[:, 1].T)
