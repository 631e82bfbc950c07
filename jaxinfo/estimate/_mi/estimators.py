"""The estimators of mutual information, as functions from a `Task` to an `InformationEstimate`.

An estimator returns None if it is not applicable. `auto.py` chooses among the others.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxinfo._core.tables.text_columns import max_class_count
from jaxinfo.estimate._conditioning.label_selection import select_label_columns
from jaxinfo.estimate._data.callback import InvalidDataError
from jaxinfo.estimate._data.columns import Codes, encode_distinct
from jaxinfo.estimate._data.variables import (
    CONFIDENCE_Z,
    InformationEstimate,
    InformationProblem,
    select_best_estimate,
    subsample_problem,
)
from jaxinfo.estimate._mi import binned, mixture, network
from jaxinfo.estimate._mi.gaussian import (
    MAX_CLASSES,
    compute_radii,
    estimate_copula_information,
    estimate_discriminant_information,
    estimate_pair_information,
    is_finely_resolved,
)
from jaxinfo.estimate._neighbors import knn
from jaxinfo.estimate.discrete import compute_association

_MAX_SUBSAMPLE_ROWS = 20_000  # under "auto", for the methods that are slow on many rows
_MIN_SEARCH_ROWS = 12  # with fewer, chance agreement of ranks exceeds the search's standard error
_MIN_CELL_ROWS = 10  # mean rows in a cell of a dense contingency table
_MIN_COPULA_ROWS, _MIN_COPULA_ROWS_PER_COLUMN = 8, 2  # "auto" needs their sum
# These only skip estimators that are very unlikely to be chosen.
_NETWORK_SATURATION, _SEARCH_SATURATION = 0.97, 0.995  # fractions of the label's entropy
_STRONG_FRACTION = 0.7  # of the largest possible value
_MIN_SEARCH_GAIN = 1.02  # the factor by which a neighbor search must be able to improve the bound


class Task(NamedTuple):
    problem: InformationProblem
    neighbor_count: int
    is_auto: bool  # then an estimator may skip work that cannot change the choice
    entropy: float  # of a label, or inf
    is_discrete: bool  # whether all columns are labels, so that counting uses all of them
    lower_bound: float = -1  # the highest so far
    upper_bound: float = 0  # the largest plausible value under any estimator so far
    # The binned lower bound, if some measurements are now read as labels.
    measurement_bound: float | None = None


Estimator = Callable[[Task], InformationEstimate | None]


def estimate_by_counts(task: Task) -> InformationEstimate | None:
    """Estimate from the contingency table of the label columns alone."""
    x, y, z, *_ = task.problem
    if x.has_labels and y.has_labels and not (z and z.has_measurements):
        return _count_labels(task.problem)
    return None


def _count_labels(problem: InformationProblem) -> InformationEstimate:
    x, y, z, is_original, *_ = problem
    strata = np.zeros_like(x.classes) if z is None else z.classes
    return _count_classes(x.classes[is_original], y.classes[is_original], strata[is_original])


def _count_classes(x: Codes, y: Codes, z: Codes) -> InformationEstimate:
    association = compute_association(x, y, z)
    return InformationEstimate(association.corrected, association.unit_error / len(x) ** 0.5)


def estimate_by_selected_counts(task: Task) -> InformationEstimate | None:
    """Estimate from the label columns that predict y, if the table of all of them is sparse."""
    x, y, z, is_original, *_ = problem = task.problem
    if not z or y.has_measurements or x.columns.width + z.columns.width <= 2:
        return None
    x_codes, z_codes = (v.columns.codes[:, is_original] for v in (x, z))
    if max(x_codes.max(), z_codes.max()) >= max_class_count(problem.row_count):
        return None
    y_classes = y.classes[is_original]
    if task.is_discrete and _is_dense(*x_codes, y_classes, *z_codes):
        return None
    x_classes, z_classes = select_label_columns(x_codes, y_classes, z_codes)
    # Selection that stopped for lack of rows may have left out confounders.
    is_complete = _is_dense(x_classes, z_classes)
    return _count_classes(x_classes, y_classes, z_classes) if is_complete else None


def _is_dense(*codes: Codes) -> bool:
    return _MIN_CELL_ROWS * (encode_distinct(*codes).max() + 1) <= len(codes[0])


def estimate_by_bins(task: Task) -> InformationEstimate | None:
    if task.is_discrete:
        return None
    estimate, min_bound = binned.estimate_binned_information(task.problem), task.measurement_bound
    return estimate if min_bound is None or estimate.lower_bound > min_bound else None


def estimate_by_gaussians(task: Task) -> InformationEstimate | None:
    """Return the best estimate under a Gaussian copula or a Gaussian discriminant."""
    x, y, z, _, multiplicity, *_ = problem = task.problem
    no_columns = x.scores[:0]
    if residuals := problem.residuals:
        if residuals.is_complete and residuals.x.any() and residuals.y.any():
            return estimate_copula_information(residuals.x, residuals.y, no_columns, multiplicity)
        return None
    if z:
        if task.is_auto:
            return None
        return estimate_copula_information(x.scores, y.scores, z.scores, multiplicity)
    min_rows = _MIN_COPULA_ROWS_PER_COLUMN * problem.width + _MIN_COPULA_ROWS
    if task.is_auto and problem.row_count < min_rows:
        return None
    if task.is_auto and problem.width == 2:
        first, second = (x, y) if y.has_measurements else (y, x)
        is_applicable = second.has_measurements and first.classes.max() < MAX_CLASSES
        return estimate_pair_information(first, second, multiplicity) if is_applicable else None
    estimates = []
    if x.has_measurements and y.has_measurements:
        copula = estimate_copula_information(x.scores, y.scores, no_columns, multiplicity)
        estimates.append(_refine_copula(task, copula) if task.is_auto else copula)
    for labeled, measured in ((x, y), (y, x)):
        if 0 < labeled.classes.max() < MAX_CLASSES and measured.has_measurements:
            estimates.append(estimate_discriminant_information(labeled, measured, multiplicity))
    return select_best_estimate(*estimates) if estimates else None


def _refine_copula(task: Task, copula: InformationEstimate) -> InformationEstimate:
    """Subtract the bias from misspecification, and add the information in a shared scale."""
    x, y, *_ = task.problem
    sample = subsample_problem(task.problem, _MAX_SUBSAMPLE_ROWS)
    if min(x.columns.width, y.columns.width) > 1:  # otherwise the copula is a lower bound
        overcount = mixture.compute_copula_log_normalizer(sample.scores, x.columns.width)
        copula = copula._replace(value=copula.value - overcount)
    if not (is_finely_resolved(x.scores) and is_finely_resolved(y.scores)):
        return copula
    # Heavy tails make the magnitudes of x and y dependent, even if they are uncorrelated.
    magnitudes = compute_radii(sample.x, sample.y), compute_radii(sample.y, sample.x)
    forward, backward = (
        knn.estimate_measurement_information(sample._replace(x=a, y=b), task.neighbor_count)
        for a, b in magnitudes
    )
    # Take the minimum, since one direction alone may also count a nonlinear conditional mean.
    value = copula.value + min(forward.value, backward.value)
    standard_error = math.hypot(copula.standard_error, forward.standard_error)
    return select_best_estimate(copula, InformationEstimate(value, standard_error))


def estimate_by_mixture(task: Task) -> InformationEstimate:
    sample = subsample_problem(task.problem, task.problem.row_count)
    column_counts = (v.columns.width for v in sample[:2])
    row_count = sample.is_original.sum(dtype=np.int32)
    return mixture.estimate_mixture_information(sample.scores, row_count, *column_counts)


def estimate_by_network(task: Task) -> InformationEstimate | None:
    problem = task.problem
    cell_count = (problem.x.classes.max() + 1.0) * (problem.y.classes.max() + 1.0)
    if (
        (task.is_auto and problem.row_count < network.MIN_ROWS)
        or task.lower_bound >= min(_NETWORK_SATURATION * task.entropy, network.MAX_INFORMATION)
        or (task.is_discrete and _MIN_CELL_ROWS * cell_count <= problem.row_count)
    ):
        return None
    return network.estimate_network_information(problem, task.entropy, task.lower_bound)


def estimate_by_neighbors(task: Task) -> InformationEstimate | None:
    problem = task.problem
    if task.is_discrete or (task.is_auto and problem.width == 2 and not _can_search_improve(task)):
        return None
    # Residuals of labels and spikes still depend on z, which a search in many columns misses.
    is_wide = problem.z and (~problem.z.is_label).sum() > 2
    if task.is_auto and is_wide and problem.residuals and not problem.residuals.is_fine:
        return None
    return _search_neighbors(task, problem)


def estimate_by_fewer_neighbors(task: Task) -> InformationEstimate | None:
    """Search two measurements at half the neighbor count, if the rows are too few for finer bins.

    A neighborhood is then a large fraction of the sample, and hides any smaller cluster.
    """
    x, y, *_ = problem = task.problem
    is_small = problem.row_count < binned.MIN_RELIABLE_ROWS
    if not is_small or x.has_labels or y.has_labels or task.neighbor_count == 1:
        return None
    return estimate_by_neighbors(task._replace(neighbor_count=task.neighbor_count // 2))


def estimate_by_summary_neighbors(task: Task) -> InformationEstimate | None:
    """Condition only on the low-dimensional predictions of x and y from z."""
    z, residuals = task.problem.z, task.problem.residuals
    if not z or not residuals or z.columns.width <= 2 or not residuals.is_complete:
        return None
    return _search_neighbors(task, task.problem._replace(z=residuals.summary))


def _can_search_improve(task: Task) -> bool:
    """Return True if a neighbor search on two single columns could raise `task.lower_bound`."""
    x, y, *_ = problem = task.problem
    margin = CONFIDENCE_Z * math.sqrt(min(task.entropy, 1) / 2 / problem.row_count)
    max_value = min(task.entropy, math.log(problem.row_count / task.neighbor_count) + 0.5)
    if problem.row_count < binned.MIN_RELIABLE_ROWS:
        return task.lower_bound < max_value
    if min(task.upper_bound, max_value) - margin > _MIN_SEARCH_GAIN * task.lower_bound:
        return True
    # Where a label is nearly determined, a search has almost no variance.
    is_strong = task.upper_bound > _STRONG_FRACTION * task.entropy
    if is_strong and task.lower_bound < _SEARCH_SATURATION * task.entropy:
        return True
    if task.measurement_bound is not None:
        return task.upper_bound > _STRONG_FRACTION * max_value
    return task.lower_bound < 1 and binned.has_fine_pattern(x, y)


def _search_neighbors(task: Task, problem: InformationProblem) -> InformationEstimate | None:
    """Return the information between the labels, plus the contribution of the measurements."""
    if task.is_auto and problem.residuals and problem.residuals.is_steep:
        return None
    has_labels = problem.x.has_labels and problem.y.has_labels
    labels = _count_labels(problem) if has_labels else InformationEstimate(0, 0)
    if not any(v.has_measurements for v in problem.variables):
        return labels
    is_slow = problem.width > knn.MAX_FAST_COLUMNS and problem.row_count > _MAX_SUBSAMPLE_ROWS
    is_subsampled = task.is_auto and is_slow
    sample = subsample_problem(problem, _MAX_SUBSAMPLE_ROWS) if is_subsampled else problem
    value, standard_error, _ = knn.estimate_measurement_information(sample, task.neighbor_count)
    if problem.row_count < _MIN_SEARCH_ROWS:
        # The sample variance of so few rows is unreliable, and the MI is at most log(row count).
        is_significant = value > 2 * math.sqrt(2 / problem.row_count)
        value = is_significant * min(value, math.log(problem.row_count))
    standard_error = math.hypot(labels.standard_error, standard_error)
    return InformationEstimate(labels.value + value, standard_error)


def check_labels_supported(problem: InformationProblem, method: str) -> None:
    """Raise if `method` is a Gaussian model that would treat label columns as measurements."""
    x, y, z, *_ = problem
    if method not in ("gaussian", "mixture") or not any(v.has_labels for v in problem.variables):
        return
    is_mixed = any(v.has_labels and v.has_measurements for v in (x, y))
    if is_mixed or z or method == "mixture" or max(x.classes.max(), y.classes.max()) >= MAX_CLASSES:
        raise InvalidDataError(
            f"method={method!r} would treat labels (text, or a few repeated numbers) as "
            'measurements. Use method="auto" or "knn".'
        )
