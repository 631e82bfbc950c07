"""Choosing among the estimators of mutual information.

1. Each applicable estimator gives a value and its standard error. Integers that repeat are read
   as measurements, and then again as labels.
2. A value that a G-test cannot tell from independence is capped at a small ceiling.
3. The estimator with the highest lower confidence bound is chosen. That is safe, because each
   is biased downward, if at all.
4. No estimate is below 0, or above the entropy of a label.
"""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxinfo._core.checks import check_choice
from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array
from jaxinfo.estimate._conditioning.residuals import remove_trends
from jaxinfo.estimate._data.callback import InvalidDataError
from jaxinfo.estimate._data.columns import (
    Columns,
    encode_rows,
    find_possible_labels,
    infer_label_columns,
)
from jaxinfo.estimate._data.duplicates import find_duplicates
from jaxinfo.estimate._data.reading import AnyColumns, Missing, Samples, read_paired
from jaxinfo.estimate._data.variables import (
    InformationEstimate,
    InformationProblem,
    Variable,
    as_variable,
)
from jaxinfo.estimate._mi import estimators
from jaxinfo.estimate._mi.estimators import Estimator, Task
from jaxinfo.estimate._neighbors import knn

Method = Literal["auto", "discrete", "gaussian", "binned", "mixture", "network", "knn"]
Candidates = list[tuple[str, Estimator]]

METHODS = get_args(Method)
_MIN_ROWS_IF_WIDE = 32
_MIN_NETWORK_ROWS, _MIN_MIXTURE_ROWS_PER_COLUMN = 32, 8
_MIN_STRATUM_ROWS = 8  # mean rows for each class of z, if its integers are to be read as labels
_SIGNIFICANCE_LEVEL = 3e-5  # four standard deviations of a normal
_MIN_DEGREES_OF_FREEDOM = 0.1  # a very rare label has less than 1
# The ceiling on an insignificant value, and the row count below which it rises as 1/rows.
_CEILING_NATS, _CEILING_NATS_ROWS = 0.015, 1000
_CEILING_ENTROPY_FRACTION, _CEILING_ENTROPY_ROWS = 0.04, 200
_UNCAPPED_FRACTION = 0.75  # of the ceiling; larger values are compressed into the remainder
_TIE_RATIO = 0.99  # values within this ratio count as equal


class Choice(NamedTuple):
    value: float
    method: str
    estimate: InformationEstimate  # before any ceiling
    upper_bound: float  # the largest plausible value under any estimator
    binned_lower_bound: float
    entropy: float


def check_options(method: str, neighbor_count: int) -> None:
    check_choice(method, "method", METHODS)
    knn.check_neighbor_count(neighbor_count)


def check_sizes(method: str, row_count: int, **column_counts: int) -> None:
    """Check that `method` takes `row_count` rows of variables with these column counts."""
    for name, count in column_counts.items():
        if row_count < min(count, _MIN_ROWS_IF_WIDE):
            raise InvalidDataError(
                f"`{name}` has {row_count} rows of {count} columns, too few to estimate from. "
                "Samples go on the first axis: transpose it."
            )
    column_count = sum(column_counts.values())
    if (method == "binned" and column_count > 2) or (
        method == "network" and "given" in column_counts
    ):
        requirement = "one column each in `x` and `y`, and " * (method == "binned")
        raise ValueError(f'method={method!r} takes {requirement}no `given`. Use method="auto".')
    if method == "knn":
        knn.check_search_size(row_count, column_count, 'method="auto" or "gaussian"')
    min_rows = {
        "gaussian": column_count + 3,
        "mixture": _MIN_MIXTURE_ROWS_PER_COLUMN * column_count,
        "network": _MIN_NETWORK_ROWS,
    }
    if row_count < min_rows.get(method, 0):
        raise InvalidDataError(
            f"method={method!r} needs {min_rows[method]} rows for {column_count} columns, not "
            f'{row_count}. Samples go on the first axis; method="auto" needs fewer.'
        )


def read_variables(
    method: str, neighbor_count: int, discrete: Any, missing: Missing, **samples: Samples
) -> list[AnyColumns]:
    """Read paired `samples`, and check them and the options of an estimate."""
    check_options(method, neighbor_count)
    variables = read_paired(discrete, missing, **samples)
    widths = {name: variable.width for name, variable in zip(samples, variables, strict=True)}
    check_sizes(method, variables[0].row_count, **widths)
    return variables


def build_problem(
    x: Columns, y: Columns, z: Columns | None, method: str, is_series: bool = False
) -> InformationProblem:
    """Classify the columns, find duplicated rows, and regress on `z`. No value may be missing."""
    check_sizes(method, x.row_count, x=x.width, y=y.width, **({"given": z.width} if z else {}))
    dtype = np.result_type(*(variable.dtype for variable in (x, y, z) if variable))
    first, second = (read_labels(variable._replace(dtype=dtype), method) for variable in (x, y))
    given = z and read_labels(z._replace(dtype=dtype), method, is_given=True)
    duplicates = find_duplicates([v for v in (first, second, given) if v])
    problem = InformationProblem(first, second, given, *duplicates)
    return remove_trends(problem, is_series) if z and method in ("auto", "knn") else problem


def read_labels(columns: Columns, method: str, is_given: bool = False) -> Variable:
    if method == "discrete":
        return as_variable(columns, np.ones(columns.width, bool))
    is_label = infer_label_columns(columns)
    if is_given:  # stratifying by a label is exact, and only increases the variance
        is_possible_label = is_label | find_possible_labels(columns, columns.row_count)
        if (
            _MIN_STRATUM_ROWS * encode_rows(columns.codes, is_possible_label).max()
            < columns.row_count
        ):
            is_label = is_possible_label
    return as_variable(columns, is_label)


def _list_candidates(problem: InformationProblem, method: str) -> Candidates:
    """Return the estimators to try, in order of increasing variance."""
    counts = "discrete", estimators.estimate_by_counts
    gaussians = "gaussian", estimators.estimate_by_gaussians
    bins = "binned", estimators.estimate_by_bins
    network = "network", estimators.estimate_by_network
    neighbors = "knn", estimators.estimate_by_neighbors
    mixture = "mixture", estimators.estimate_by_mixture
    if method == "gaussian":
        return [counts, gaussians]
    if method != "auto":
        return [pair for pair in (counts, bins, mixture, network, neighbors) if pair[0] == method]
    if problem.z:
        selected_counts = "discrete", estimators.estimate_by_selected_counts
        summary_neighbors = "knn", estimators.estimate_by_summary_neighbors
        return [counts, selected_counts, gaussians, summary_neighbors, neighbors]
    if problem.width == 2:
        fewer_neighbors = "knn", estimators.estimate_by_fewer_neighbors
        return [counts, gaussians, bins, neighbors, fewer_neighbors]
    return [counts, gaussians, neighbors, network]


def cap_insignificant(
    estimate: InformationEstimate, entropy: Array, row_count: float, ceiling_rows: int
) -> Array:
    """Return the estimate, or if it is insignificant, an increasing function of it that is small.

    The test is the G-test: under independence 2·rows·MI is χ², with the degrees of freedom that
    give it the estimate's standard error. `row_count` is the number of independent rows, and the
    ceiling rises as `ceiling_rows` falls.
    """
    value = np.maximum(estimate.value, 0)
    dof = np.maximum(2 * np.square(row_count * estimate.standard_error), _MIN_DEGREES_OF_FREEDOM)
    is_significant = scipy_special.chdtrc(dof, dof + 2 * row_count * value) < (_SIGNIFICANCE_LEVEL)
    ceiling = np.minimum(
        _CEILING_NATS * max(_CEILING_NATS_ROWS / ceiling_rows, 1),
        _CEILING_ENTROPY_FRACTION * max(_CEILING_ENTROPY_ROWS / ceiling_rows, 1) * entropy,
    )
    knee, remainder = _UNCAPPED_FRACTION * ceiling, (1 - _UNCAPPED_FRACTION) * ceiling
    capped = knee + remainder * np.tanh((value - knee) / (remainder + 1e-10))
    return np.where(is_significant | (value > _TIE_RATIO * entropy) | (value < knee), value, capped)


def choose_estimate(
    problem: InformationProblem, method: str, neighbor_count: int, skip_network: bool = False
) -> Choice:
    """Run the estimators that `method` names, and choose the highest lower confidence bound."""
    estimators.check_labels_supported(problem, method)
    is_auto, entropy = method == "auto", min(problem.x.entropy, problem.y.entropy)
    is_discrete = is_auto and not any(v.has_measurements for v in problem.variables)
    task = Task(problem, neighbor_count, is_auto, entropy, is_discrete)
    candidates = _list_candidates(problem, method)
    candidates = [pair for pair in candidates if not (skip_network and pair[0] == "network")]
    initial = Choice(0, candidates[0][0], InformationEstimate(0, np.inf), 0, 0, entropy)
    choice = _improve_choice(task, candidates, initial)
    if label_aware := [pair for pair in candidates if pair[0] in ("binned", "knn")]:
        choice = _try_integers_as_labels(task, label_aware, choice)
    return choice._replace(value=min(choice.value, entropy))


def _improve_choice(task: Task, candidates: Candidates, choice: Choice, ratio: float = 1) -> Choice:
    """Return `choice`, or the candidate whose lower bound exceeds `ratio` times its own."""
    problem, upper_bound, binned_bound = task.problem, choice.upper_bound, choice.binned_lower_bound
    current = choice.estimate._replace(value=choice.value)
    task = task._replace(lower_bound=ratio * current.lower_bound)
    for name, estimator in candidates:
        if (estimate := estimator(task)) is None or np.isnan(estimate.value):
            continue
        value = max(estimate.value, 0)
        if task.is_auto:
            independent_count = problem.row_count / problem.multiplicity
            row_counts = independent_count, problem.table_row_count or problem.row_count
            value = float(cap_insignificant(estimate, task.entropy, *row_counts))
        lower_bound = estimate._replace(value=value).lower_bound
        error = estimate.standard_error
        margin = error + min(estimate.discretization_bias, 2 * error)
        upper_bound = max(upper_bound, value + (margin if lower_bound > 0 else 0))
        if name == "binned":
            binned_bound = max(binned_bound, lower_bound)
        if lower_bound > task.lower_bound:
            choice = choice._replace(value=value, method=name, estimate=estimate)
        task = task._replace(
            lower_bound=max(task.lower_bound, lower_bound),
            upper_bound=max(task.upper_bound, estimate.value + estimate.discretization_bias),
        )
    return choice._replace(upper_bound=upper_bound, binned_lower_bound=binned_bound)


def _try_integers_as_labels(task: Task, candidates: Candidates, choice: Choice) -> Choice:
    """Rerun with integers as labels. Labels win near ties, for invariance to renumbering."""
    x, y, *_ = problem = task.problem
    row_count = problem.row_count / problem.multiplicity
    x_added, y_added = (find_possible_labels(v.columns, row_count) & ~v.is_label for v in (x, y))
    if not (x_added.any() or y_added.any()):
        return choice
    task = task._replace(measurement_bound=choice.binned_lower_bound)
    x_labels, y_labels = x.mark_as_labels(x_added), y.mark_as_labels(y_added)

    def improve(choice: Choice, x: Variable, y: Variable) -> Choice:
        relabeled = task._replace(problem=problem._replace(x=x, y=y))
        return _improve_choice(relabeled, candidates, choice, _TIE_RATIO)

    if problem.width > 2 or not (x_added.any() and y_added.any()):
        return improve(choice, x_labels, y_labels)
    # Two single columns are relabeled one at a time, and then together if either improved.
    improved = improve(improve(choice, x_labels, y), x, y_labels)
    has_improved = improved.binned_lower_bound > choice.binned_lower_bound
    return improve(improved, x_labels, y_labels) if has_improved or not task.is_auto else improved
