import datetime

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from jaxinfo import estimate
from tests.helpers import OptionalModule, assert_close

pl = OptionalModule("polars")
LIBRARIES = [
    pd.DataFrame,
    pytest.param(lambda columns: pl.DataFrame(columns), id="polars"),
    pa.table,
]


def make_mixed_columns(row_count=300):
    rng = np.random.default_rng(0)
    kind, first = rng.integers(3, size=row_count), datetime.date(2020, 1, 1)
    return {
        "identifier": 2**60 + kind,
        "amount": kind + rng.normal(size=row_count),
        "flag": kind == 1,
        "day": [
            first + datetime.timedelta(int(d)) for d in 900 * kind + rng.permutation(row_count)
        ],
        "text": np.array(["a", "b", "c"])[kind].tolist(),
    }


@pytest.mark.parametrize("library", LIBRARIES)
def test_table_columns_keep_their_dtypes(library):
    columns = make_mixed_columns()
    expected = [estimate.mutual_information(x, columns["text"]) for x in columns.values()]
    assert_close(expected[0], stats.entropy(np.unique_counts(columns["text"]).counts))
    table = library(columns)
    assert_close(estimate.mutual_information_scores(table, table["text"]), expected, atol=1e-6)
    numbers = library({name: columns[name] for name in ("identifier", "amount")})
    assert_close(estimate.kl_divergence(numbers, numbers), 0, atol=0.02)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("values", [[1, None, 2], [True, None, False], ["a", None, "b"]])
def test_null_error_names_column_and_row(library, values):
    with pytest.raises(ValueError, match=r"column 'nullable'.*row 1"):
        estimate.discrete_entropy(library({"complete": [1, 2, 3], "nullable": values}))


X = np.arange(200.0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: estimate.soft_mutual_information(X, X, bins=10**5),
        lambda: estimate.mutual_information(X, X, neighbours=10**6),
        lambda: estimate.differential_entropy(X, neighbours=10**6),
        lambda: estimate.permutation_test(X, X, key=jax.random.key(0), permutations=10**9),
        lambda: estimate.transfer_entropy(X, X, order=150),
        lambda: estimate.sample_entropy(X, order=150),
        lambda: estimate.multiscale_entropy(X, scales=10**5),
    ],
)
def test_size_argument_above_limit_raises(call):
    with pytest.raises(ValueError, match="must be at most"):
        call()


def test_large_offset_does_not_silently_round_series():
    x = 0.01 * np.random.default_rng(0).normal(size=4000) + 1e6 * (np.arange(4000) >= 2000)
    assert_close(estimate.permutation_entropy(x), np.log(6), rtol=2e-3)
    for f in (estimate.sample_entropy, estimate.approximate_entropy, estimate.fuzzy_entropy):
        with pytest.raises(ValueError, match=r"float32 rounds.*jax_enable_x64"):
            f(x, tolerance=0.002)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_pandas_text_with_missing_values(dtype):
    text = pd.Series(["a", "b", None, "a", "c"] * 20, dtype=dtype)
    assert_close(estimate.mutual_information(text, text, missing="drop", base=2), 1.5)
    with pytest.raises(ValueError, match="missing or infinite value at row 2"):
        estimate.discrete_entropy(text)


@pytest.mark.parametrize("records", [[{"a": 1}, {"a": 2}], np.zeros(2, [("a", int), ("b", int)])])
def test_records_raise_an_error_that_names_the_conversion(records):
    with pytest.raises(TypeError, match="to a DataFrame"):
        estimate.discrete_entropy(records)
