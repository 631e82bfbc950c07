"""Mutual information between paired samples, and the measures that are sums or cases of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.checks import check_count
from jaxinfo._core.host import Scalar
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.units import convert_log_base
from jaxinfo.estimate._data.callback import run_estimator
from jaxinfo.estimate._data.columns import Columns, concatenate_columns, select_rows
from jaxinfo.estimate._data.reading import (
    AnyColumns,
    Discrete,
    Missing,
    Samples,
    as_concrete,
    broadcast_discrete,
    check_paired,
    get_result_type,
    read_columns,
    read_paired,
    require_complete_rows,
)
from jaxinfo.estimate._mi.auto import (
    Method,
    build_problem,
    check_options,
    check_sizes,
    choose_estimate,
    read_variables,
)
from jaxinfo.estimate._neighbors.knn import DEFAULT_NEIGHBOR_COUNT

_MAX_ORDER = 100
_MAX_COLUMNS = 200


@with_automatic_axes
def mutual_information(
    x: Samples,
    y: Samples,
    *,
    discrete: Any = None,
    missing: Missing = "raise",
    method: Method = "auto",
    neighbours: int = DEFAULT_NEIGHBOR_COUNT,
    base: Numbers | None = None,
) -> Scalar:
    """Estimate I(X; Y) = E[log p(x, y) − log p(x) − log p(y)] from paired rows.

    Each column is read as labels or as measurements. Text, booleans, categoricals and a few
    repeated numbers are labels. Measurements are replaced by their ranks, so the gradient is 0:
    train with `soft_mutual_information` or `infonce`. Rows that a join or a resample has
    duplicated are detected, and do not count as evidence.

    Args:
        x: shape `(rows,)` or `(rows, columns)`, of any mix of numbers and labels.
        y: likewise.
        discrete: overrides the inference of which columns are labels, as in `(True, False)`. An
            entry may also be None, or a flag for each column.
        missing: "drop" uses the complete rows.
        method: "discrete" counts labels, and "binned" counts bins of rank; both subtract the MI
            expected by chance. "gaussian" fits a Gaussian copula. "mixture" and "network" fit
            models that are scored on held-out rows. "knn" is the KSG nearest-neighbor estimator.
            "auto" runs the applicable ones, and takes the highest lower confidence bound.
        neighbours: how many nearest neighbors to count. More give less noise and more bias.
        base: of the logarithm; 2 gives bits.

    Returns:
        A non-negative scalar, which is NaN in a traced call on values for which an eager call
        raises.

    Raises:
        ValueError: a value is missing, a cell of numeric text cannot be parsed, the row counts
            differ, or `method` does not apply to the columns.

    Example:
        >>> weather = ["sun", "rain"] * 50
        >>> print(f"{ji.estimate.mutual_information(weather, [0, 1] * 50, base=2):.2f}")
        1.00
    """
    variables = read_variables(method, neighbours, discrete, missing, x=x, y=y)
    result_type = get_result_type(*variables)
    nats = run_estimator(_estimate_information, result_type, variables, method, neighbours)
    return convert_log_base(nats, base)


def _estimate_information(
    variables: Sequence[AnyColumns], method: str, neighbor_count: int, is_series: bool = False
) -> float:
    """Estimate I(x; y | z) for `variables` x, y and optionally z."""
    x, y, *given = require_complete_rows(variables)
    problem = build_problem(x, y, given[0] if given else None, method, is_series)
    return choose_estimate(problem, method, neighbor_count).value


@with_automatic_axes
def conditional_mutual_information(
    x: Samples,
    y: Samples,
    given: Samples,
    *,
    discrete: Any = None,
    missing: Missing = "raise",
    method: Method = "auto",
    neighbours: int = DEFAULT_NEIGHBOR_COUNT,
    base: Numbers | None = None,
) -> Scalar:
    """Estimate I(X; Y | Z) from paired rows.

    X and Y are first regressed on Z, and the estimate uses their residuals, so Z may have many
    columns.

    Args:
        given: the samples of Z, of shape `(rows,)` or `(rows, columns)`.
        discrete: has an entry for each of `x`, `y` and `given`. Other arguments are as for
            `mutual_information`.

    Returns:
        A scalar. It is 0 if `x` or `y` is a function of `given`.

    Raises:
        ValueError: as for `mutual_information`, or `x` and `y` both depend on `given` beyond what
            a regression on these rows can fit.

    Example:
        >>> x, y = np.arange(400) % 2, np.arange(400) // 2 % 2
        >>> print(f"{ji.estimate.conditional_mutual_information(x, y, x ^ y, base=2):.2f}")
        1.00
    """
    variables = read_variables(method, neighbours, discrete, missing, x=x, y=y, given=given)
    result_type = get_result_type(*variables)
    nats = run_estimator(_estimate_information, result_type, variables, method, neighbours)
    return convert_log_base(nats, base)


@with_automatic_axes
def transfer_entropy(
    source: Samples,
    target: Samples,
    *,
    order: int = 1,
    lag: int = 1,
    discrete: Any = None,
    missing: Missing = "raise",
    method: Method = "auto",
    neighbours: int = DEFAULT_NEIGHBOR_COUNT,
    base: Numbers | None = None,
) -> Scalar:
    """Estimate the MI of the past of `source` and the next `target`, given the target's past.

    This is Schreiber's (2000) I(Yₜ; Xₜ₋ₗ, ..., Xₜ₋ₗ₋ₖ₊₁ | Yₜ₋₁, ..., Yₜ₋ₖ), for order k and lag l.

    Args:
        source: shape `(steps,)` or `(steps, columns)`, of numbers or labels.
        target: likewise, at the same steps.
        order: how many past values of each are used.
        lag: how many steps back the source's latest value lies.
        missing: "drop" omits each window of steps that contains a missing value.
        discrete: as for `mutual_information`; so are the other options.

    Returns:
        A scalar.

    Raises:
        ValueError: as for `conditional_mutual_information`, or the series is too short.

    Example:
        >>> coins = np.random.default_rng(0).integers(2, size=2000)
        >>> print(f"{ji.estimate.transfer_entropy(coins, np.roll(coins, 1), base=2):.2f}")
        1.00
    """
    check_options(method, neighbours)
    span = check_count(order, "order", maximum=_MAX_ORDER) + check_count(lag, "lag") - 1
    source_discrete, target_discrete = broadcast_discrete(discrete, ["source", "target"])
    x = read_columns(source, "source", source_discrete, missing, with_values=True)
    y = read_columns(target, "target", target_discrete, missing, with_values=True)
    check_paired(source=source, target=target)
    if x.row_count < span + 2 + order * max(x.width, y.width):
        raise ValueError(
            f"`source` has {x.row_count} steps, too few for `order` = {order} and `lag` = {lag}. "
            "Time goes on the first axis."
        )
    check_sizes(method, x.row_count - span, x=order * x.width, y=y.width, given=order * y.width)
    options = order, lag, method, neighbours
    nats = run_estimator(_estimate_transfer, get_result_type(x, y), x, y, *options)
    return convert_log_base(nats, base)


def _estimate_transfer(
    source: AnyColumns, target: AnyColumns, order: int, lag: int, method: str, neighbor_count: int
) -> float:
    x, y = as_concrete(source), as_concrete(target)

    def stack_lags(series: Columns, lags: range) -> Columns:
        steps = np.arange(order + lag - 1, x.row_count)
        return concatenate_columns(*(select_rows(series, steps - offset) for offset in lags))

    lags = range(lag, lag + order), range(1), range(1, order + 1)
    variables = list(map(stack_lags, (x, y, y), lags))
    return _estimate_information(variables, method, neighbor_count, is_series=True)


@with_automatic_axes
def total_correlation(
    table: Samples,
    *,
    discrete: Discrete = None,
    missing: Missing = "raise",
    method: Method = "auto",
    neighbours: int = DEFAULT_NEIGHBOR_COUNT,
    base: Numbers | None = None,
) -> Scalar:
    """Estimate Σ H(Xᵢ) − H(X₁, ..., Xₙ) over the columns of `table` (Watanabe 1960).

    It is the sum of each column's `mutual_information` with those before it.

    Args:
        table: shape `(rows, columns)`.
        discrete: one flag, or one for each column. Other arguments are as for `mutual_information`.

    Returns:
        A non-negative scalar.

    Raises:
        ValueError: as for `mutual_information`, or `table` has over 200 columns, or more than rows.

    Example:
        >>> a, b = np.arange(400) % 2, np.arange(400) // 2 % 2
        >>> print(f"{ji.estimate.total_correlation(np.c_[a, b, a ^ b], base=2):.2f}")
        1.00
    """
    check_options(method, neighbours)
    (columns,) = read_paired([discrete], missing, table=table)
    if columns.width > min(_MAX_COLUMNS, columns.row_count):
        raise ValueError(
            f"`table` has {columns.row_count} rows of {columns.width} columns, but may have at "
            f"most {_MAX_COLUMNS} columns, and no more than rows. Samples go on the first axis."
        )
    if columns.width > 1:
        check_sizes(method, columns.row_count, x=columns.width - 1, y=1)
    nats = run_estimator(_estimate_total, get_result_type(columns), columns, method, neighbours)
    return convert_log_base(nats, base)


def _estimate_total(table: AnyColumns, method: str, neighbor_count: int) -> float:
    (columns,) = require_complete_rows([table])
    pairs = ([columns.select(slice(i)), columns.get_column(i)] for i in range(1, columns.width))
    return sum(_estimate_information(pair, method, neighbor_count) for pair in pairs)
