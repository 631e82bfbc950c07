"""Tables as file readers return them: numbers and dates as text, and each library's own types."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from scipy import stats
from sklearn.datasets import load_breast_cancer

import jaxinfo as ji
from jaxinfo import estimate
from tests.helpers import OptionalModule, assert_close

pl = OptionalModule("polars")
CANCER = load_breast_cancer()
AREA, DIAGNOSIS = CANCER.data[:, 3], CANCER.target
DAYS = np.rint(10 * AREA).astype("M8[D]")
CONTAINERS = {
    "list": list,
    "numpy": np.array,
    "pandas": lambda cells: pd.DataFrame({"area": cells}),
    "polars": lambda cells: pl.DataFrame({"area": cells}),
    "arrow": lambda cells: pa.table({"area": cells}),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("values", [AREA, DAYS, np.rint(10 * AREA).astype(int) + 10**17])
def test_numbers_and_dates_as_text_match_parsed_values(container, values):
    text = CONTAINERS[container](values.astype(str).tolist())
    expected = estimate.mutual_information(values, DIAGNOSIS)
    assert expected > 0.3
    assert estimate.mutual_information(text, DIAGNOSIS) == expected


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["?" if i == 7 else str(x) for i, x in enumerate(AREA)], r"'\?' at row 7"),
        ([str(x).replace(".", ",") for x in AREA], "'1001,0' at row 0"),
        ([f"${x:,.2f}" for x in AREA], r"'\$1,001.00' at row 0"),
        (["n.a." if i == 7 else str(x) for i, x in enumerate(DAYS)], "'n.a.' at row 7"),
        ([f"{x:%d/%m/%Y}" for x in DAYS.tolist()], "at row 0, which is no ISO date"),
        ([f"{x:%b %d, %Y}" for x in DAYS.tolist()], "at row 0, which is no ISO date"),
    ],
    ids=["marker", "decimal comma", "currency", "date marker", "day first", "month name"],
)
def test_unparsable_cell_error_names_value_and_row(container, cells, message):
    column = CONTAINERS[container](cells)
    is_table = container not in ("list", "numpy")
    with pytest.raises(ValueError, match="'area'.*" * is_table + message):
        estimate.mutual_information(column, DIAGNOSIS)
    if is_table:
        with pytest.raises(ValueError, match="'area'.*" + message):
            ji.fit(ji.Normal, column)
    assert estimate.mutual_information(column, DIAGNOSIS, discrete=True) < 0.1
    assert_close(estimate.discrete_entropy(column), stats.entropy(np.unique_counts(cells).counts))


def test_periods_are_ordered():
    periods = pd.Series(DAYS).dt.to_period("D")
    expected = estimate.mutual_information(DAYS, DIAGNOSIS)
    assert estimate.mutual_information(periods, DIAGNOSIS) == expected


@pytest.mark.parametrize(
    "make_column",
    [
        lambda: pl.Series([2**100, None, 2**100 + 1, 2**100] * 20, dtype=pl.Int128),
        lambda: pa.chunked_array([pa.array(["a", None, "b", "a"] * 20, pa.string_view())]),
        lambda: pd.Series(np.array([0, "NaT", 1, 0] * 20, "M8[D]"), dtype="category"),
    ],
    ids=["Int128", "string_view", "categorical dates"],
)
def test_less_common_types_are_read(make_column):
    column = make_column()
    assert_close(estimate.mutual_information(column, column, missing="drop"), stats.entropy([2, 1]))


def test_lazy_frame_and_categorical_dates_raise():
    lazy = pl.LazyFrame({"area": AREA})
    for call in (estimate.discrete_entropy, lambda data: ji.fit(ji.Normal, data)):
        with pytest.raises(ValueError, match=r"collect\(\)"):
            call(lazy)
    days = pd.Series([datetime.datetime(2020, 1, day) for day in (1, 2, 2)], dtype="category")
    with pytest.raises(ValueError, match="dates"):
        ji.fit(ji.Normal, days)


SIZES, ORDER = ["small", "large", "small", "small"], ["small", "medium", "large", "huge"]


@pytest.mark.parametrize(
    ("make_column", "expected"),
    [
        (lambda: pd.Categorical(SIZES, ORDER), [0.75, 0, 0.25, 0]),
        (lambda: pd.Series(pd.Categorical(SIZES, ORDER)), [0.75, 0, 0.25, 0]),
        (lambda: pl.Series(SIZES, dtype=pl.Enum(ORDER)), [0.75, 0, 0.25, 0]),
        (lambda: pl.Series(SIZES, dtype=pl.Categorical), [0.25, 0.75]),
    ],
)
def test_fit_categorical_follows_the_categories(make_column, expected):
    assert_close(ji.fit(ji.Categorical, make_column()).distribution.probs, expected)


@pytest.mark.parametrize("seed", range(8))
def test_mostly_missing_noise_column_is_ranked_last(seed):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(3000, 4))
    y = table[:, :3].sum(1) + 2 * rng.normal(size=3000)
    table[13:, 3] = np.nan
    for criterion in ("jmi", "mrmr"):
        assert 3 not in estimate.select_features(table, y, 3, missing="drop", criterion=criterion)
    assert estimate.mutual_information_scores(table, y, missing="drop").argmin() == 3


@pytest.mark.parametrize("log", ["x", "y", "xy"])
def test_logarithmic_axes_show_the_largest_values(log):
    losses = 1 + np.random.default_rng(0).pareto(1.4, 2000)
    ax = ji.plot.density(ji.LogNormal(0.7, 0.7), losses, log=log, ax=Figure().subplots())
    heights, edges, _ = ax.patches[0].get_data()
    assert heights[-1] > ax.get_ylim()[0]
    assert min(edges[-1], ax.lines[0].get_xdata().max()) >= losses.max() * (1 - 1e-9)


def test_counts_get_integer_ticks():
    counts = np.random.default_rng(0).poisson(9, 300)
    density, qq = Figure().subplots(2)
    ji.plot.density(ji.Poisson(9.0), counts, ax=density)
    ji.plot.qq(ji.Poisson(9.0), counts, ax=qq)
    assert not (np.r_[density.get_xticks(), qq.get_xticks(), qq.get_yticks()] % 1).any()


def test_fit_of_a_few_distinct_numbers_as_text_names_the_cause():
    with pytest.raises(ValueError, match="contains numbers as text"):
        ji.fit(ji.Poisson, pd.Series(["1", "2", "2"]))
