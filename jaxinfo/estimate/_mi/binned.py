"""Mutual information of two single columns in 4 to 64 rank bins, minus its null mean.

The bins narrow in both tails, to resolve rare labels and heavy tails.
"""

from functools import cache

import numpy as np
from jaxtyping import Float

from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array
from jaxinfo.estimate._data.columns import BIN_COUNT, Codes, count_repeats
from jaxinfo.estimate._data.variables import (
    CONFIDENCE_Z,
    InformationEstimate,
    InformationProblem,
    Variable,
)

BinStatistics = Float[Array, "3 sizes"]  # value, standard error and null mean for each bin count

MIN_RELIABLE_ROWS = 500
_BIN_COUNTS = 4, 8, 16, 32, BIN_COUNT
_MAX_CLASSES = 1024  # further classes share rows of the table, modulo this
_MERGE_MATRIX = np.concatenate(
    [np.eye(n, dtype=np.float32).repeat(BIN_COUNT // n, 1) for n in _BIN_COUNTS]
)
_BIN_MASKS = np.eye(len(_BIN_COUNTS), dtype=np.float32).repeat(_BIN_COUNTS, 1)
# The cells at which both variables have the same bin count.
_CELL_ROWS, _CELL_COLUMNS = np.nonzero(_BIN_MASKS.T @ _BIN_MASKS)
_CELL_INDICES = _CELL_ROWS * len(_MERGE_MATRIX) + _CELL_COLUMNS
_CELL_MASKS = _BIN_MASKS[:, _CELL_ROWS]
_LOOKUP_SIZE = 1024
_SIGN_TEST_Z = 4  # standard deviations
_MAX_CELLS_PER_ROW = 4  # a sparser table is uninformative
_MULTIPLICITY_ERROR_WEIGHT = 0.7  # of the multiplicity's error, in that of the null mean
_MAX_CELL_VARIANCE = 0.6  # of one cell's term in row count × MI


def estimate_binned_information(problem: InformationProblem) -> InformationEstimate:
    """Return the estimate at the bin count with the highest lower confidence bound."""
    x, y, _, is_original, *_ = problem

    def evaluate_with_labels() -> BinStatistics:
        is_x_label = x.classes.max() >= y.classes.max()
        classes, bins = (x.classes, y.bins) if is_x_label else (y.classes, x.bins)
        if classes.max() >= BIN_COUNT:  # singleton classes are uninformative, so they are merged
            classes = (count_repeats(classes) > 1) * (classes + 1)
        size = min(_MAX_CLASSES, classes.max() + 1)
        table = _build_contingency_table(classes % _MAX_CLASSES, bins, size, is_original)
        a, b = table.sum(1, keepdims=True), _MERGE_MATRIX @ table.sum(0)
        row_count = table.sum()
        # Omit the sparse tables, and empty bins.
        cell_counts = np.array(_BIN_COUNTS) * np.minimum(classes.max(), size)
        is_dense = cell_counts <= _MAX_CELLS_PER_ROW * row_count
        is_used = (b > 0) & (is_dense @ _BIN_MASKS > 0)
        merged = table @ _MERGE_MATRIX[is_used].T
        cell_terms = _compute_cell_terms(merged, a, b[None, is_used], row_count)
        information, null_mean, variance = cell_terms.sum(1) @ _BIN_MASKS[:, is_used].T * is_dense
        # A fully determined label has no bias to subtract, as in `Association.corrected`.
        entropy = scipy_special.entr(a / row_count).sum()
        scale = entropy / np.maximum(entropy - null_mean, entropy / 4 + 1e-30)
        return np.array([(information - null_mean) * scale, np.sqrt(variance) * scale, null_mean])

    def evaluate_measurements() -> BinStatistics:
        table = _build_contingency_table(x.bins, y.bins, BIN_COUNT, is_original)
        merged = np.matmul(np.matmul(_MERGE_MATRIX, table), _MERGE_MATRIX.T).ravel()[_CELL_INDICES]
        a = np.matmul(_MERGE_MATRIX, table.sum(1))[_CELL_ROWS]
        b = np.matmul(_MERGE_MATRIX, table.sum(0))[_CELL_COLUMNS]
        cell_terms = _compute_cell_terms(merged, a, b, table.sum())
        information, null_mean, variance = cell_terms @ _CELL_MASKS.T
        return np.array([information - null_mean, np.sqrt(variance), null_mean])

    has_labels = x.has_labels or y.has_labels
    evaluate = evaluate_with_labels if has_labels else evaluate_measurements
    values, standard_errors, null_means = evaluate()
    null_errors = null_means * problem.multiplicity_error * _MULTIPLICITY_ERROR_WEIGHT
    standard_errors = np.hypot(standard_errors, null_errors)
    best_index = np.argmax(values - CONFIDENCE_Z * standard_errors)
    value = values[best_index]
    gain = np.where(best_index > 0, value - values[best_index - 1], 0)
    # At a discontinuity, each halving of the bins gains half as much as the previous one. The
    # null mean is too high for empty cells.
    bias = np.maximum(gain + null_means[best_index] / 2, values.max() - value)
    bias = np.minimum(bias, value) + np.maximum(value - 1, 0)
    return InformationEstimate(value, standard_errors[best_index], bias)


def _build_contingency_table(
    first: Codes, second: Codes, size: int, is_used: Array
) -> Float[Array, "size bins"]:
    counts = np.bincount((first * BIN_COUNT + second)[is_used], minlength=size * BIN_COUNT)
    return counts.reshape(size, BIN_COUNT).astype(np.float32)


@cache
def _make_jensen_gap_table() -> Float[np.ndarray, " steps"]:
    """Tabulate (1 + μ)·E[log((1 + m)/(1 + μ))] for Poisson m, at even steps of μ/(1 + μ)."""
    means = 1 / (1 / np.linspace(1e-9, 0.999, _LOOKUP_SIZE) - 1)[:, None]
    m = np.arange(1200)
    weights = np.exp(scipy_special.xlogy(m, means) - means - scipy_special.gammaln(m + 1))
    return (weights * np.log((1 + m) / (1 + means)) * (1 + means)).sum(1).astype(np.float32)


def _compute_cell_terms(
    counts: Array, a: Array, b: Array, row_count: Array
) -> Float[Array, "3 *cells"]:
    """Return each cell's term in the information, and in its null mean and null variance.

    A cell's count is hypergeometric, and is approximated by a Poisson count of the same variance.
    """
    expected = a * (b / row_count)
    information = counts * np.log(np.maximum(counts, 1) / np.maximum(expected, 1e-9))
    other_row_mean = np.maximum(a - 1, 0) * (np.maximum(b - 1, 0) / (row_count - 1))
    variance_factor, inverse = (1 - a / row_count) * (1 - b / row_count), 1 / (1 + other_row_mean)
    position = (1 - inverse) * ((_LOOKUP_SIZE - 1) / 0.999) + 0.5
    index = np.minimum(position, _LOOKUP_SIZE - 1).astype(np.int32)
    jensen_gap = np.take(_make_jensen_gap_table(), index) * inverse * variance_factor
    relative_variance = variance_factor / np.maximum(expected, 1e-9) * row_count / (row_count - 1)
    null_mean = expected * (np.log1p(relative_variance) + jensen_gap)
    cell_variance = np.minimum(other_row_mean * expected, _MAX_CELL_VARIANCE)
    variance = cell_variance * variance_factor / row_count
    return np.array([information, null_mean, variance]) / row_count


def has_fine_pattern(x: Variable, y: Variable) -> bool:
    """Sign-test whether rows adjacent in one variable agree more than rows half a bin apart."""
    lag = max(8, x.columns.row_count // (2 * BIN_COUNT))

    def test_along(first: Variable, second: Variable) -> Array:
        codes = first.columns.codes[0]
        counts = np.bincount(codes, minlength=lag + 1)
        coarse_bins = np.bincount(codes, second.bins, len(counts)) // np.maximum(4 * counts, 1)
        near = coarse_bins[:-lag] == coarse_bins[1 : len(coarse_bins) - lag + 1]
        far = coarse_bins[:-lag] == coarse_bins[lag:]
        signs = (counts[lag:] > 0) * (near.astype(np.int8) - far)
        return signs.sum() > _SIGN_TEST_Z * np.sqrt(np.count_nonzero(signs)) + 2

    return (x.has_measurements and test_along(x, y)) or (y.has_measurements and test_along(y, x))
