"""Detection of duplicated rows, as from a join or a resample, among rows that tie by chance.

Two rows with the same measurement should agree in their other columns about as often as two with
adjacent measurements. Excess agreement is duplication, or an effect of the exact value, as with a
postal code. Such an effect grows with the frequency of the value, and duplication does not.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxinfo._core.host import Array, Scalar, mix_hash_bits
from jaxinfo.estimate._data.columns import (
    MAX_COARSE_LEVELS,
    Codes,
    Columns,
    Kind,
    compute_plugin_entropy,
    concatenate_columns,
    encode_distinct,
    encode_rows,
)
from jaxinfo.estimate._data.variables import Variable

PerCell = Float[Array, " cells"]

_MIN_FINE_LEVELS = 25
_TYPICAL_MULTIPLICITY = 3  # a higher multiplicity needs more evidence
_MAX_MULTIPLICITY = 12
_MIN_DUPLICATE_FRACTION = 0.1  # of a table's rows, for them to be dropped outright
_MIN_DISPERSION_LEVELS = 100  # for the index-of-dispersion test to rule out duplicates
# Critical values of z-tests, in standard errors.
_Z_DUPLICATES, _Z_DISAGREEMENT, _Z_OVERSAMPLED_CLASS = 2, 3, 4
_MAX_ERROR = 0.4  # of the multiplicity
_FULL_ERROR_TIE_RATE = 0.25  # at lower tie rates the error is scaled down in proportion
_MAX_DUPLICATE_TIE_RATE = 0.02  # of measurements that tie only when the entire row does
_SINGLETON_TOLERANCE, _Z_SINGLETONS = 0.04, 1.5
# A spike has more than 4 times the rows of the fourth most frequent value, plus 8.
_SPIKE_RATIO, _SPIKE_RANK, _SPIKE_OFFSET = 4, 4, 8
_UNEVEN_RATIO, _UNEVEN_OFFSET = 1.6, 1.5  # of the size-weighted mean cell size to the mean
_MIN_CLASS_DEVIATION = 0.5  # of a class's multiplicity from the overall one


class Duplicates(NamedTuple):
    is_original: Bool[Array, " rows"]
    mean: float  # the multiplicity: how many times an observation appears
    error: float  # the standard error of `mean` due to chance ties


class _CellTable(NamedTuple):
    """The distinct rows, ordered so that those one measurement level apart are adjacent."""

    row_cells: Codes
    size: PerCell
    level: Int[Array, " cells"]  # of the measurement
    level_size: PerCell
    active_size: PerCell  # the size, or 0 for a spike
    expected_size: PerCell  # approximate, under independence
    excess: PerCell  # Σ excess / Σ exposure is the mean number of duplicates of a row
    exposure: PerCell
    tie_rate: Scalar  # from 0 if measurements tie only in duplicates, to 1 if they tie by chance

    @property
    def sparsity_weight(self) -> PerCell:
        """A weight that favors cells of small expected size, which best indicate duplication."""
        return 1 / np.square(1 + self.expected_size)


def find_duplicates(variables: list[Variable]) -> Duplicates:
    is_label = np.concatenate([v.is_label for v in variables])
    return _find_duplicated_rows(concatenate_columns(*(v.columns for v in variables)), is_label)


def find_original_rows(table: Columns) -> np.ndarray | None:
    """Return the indices of the original rows, or None unless `table` has many duplicates.

    All columns together identify duplicates more reliably than a pair does.
    """
    codes = table.codes + (table.codes.min(1, keepdims=True) < 0)
    max_original_count = (1 - _MIN_DUPLICATE_FRACTION) * table.row_count
    if (
        table.width <= 2
        or codes.max() < _MIN_FINE_LEVELS
        or encode_rows(codes).max() > max_original_count
    ):
        return None
    is_label = (codes.max(1) < MAX_COARSE_LEVELS) | (table.kind & Kind.LABEL > 0)
    duplicates = _find_duplicated_rows(table._replace(codes=codes), is_label)
    original_indices = np.flatnonzero(duplicates.is_original)
    return original_indices if len(original_indices) < max_original_count else None


def _find_duplicated_rows(columns: Columns, is_label: Array) -> Duplicates:
    is_original = np.ones(columns.row_count, bool)
    level_counts = columns.codes.max(1) + 1
    is_measurement = ~is_label & (level_counts > (MAX_COARSE_LEVELS if columns.width == 2 else 1))
    if not is_measurement.any() or level_counts.max() == columns.row_count:
        return Duplicates(is_original, 1, 0)
    entropies = [compute_plugin_entropy(codes) for codes in columns.codes]
    finest_index = np.argmax(is_measurement * entropies)
    # Duplicates would make the counts of the measurement overdispersed.
    max_dispersion = 1 + _Z_DUPLICATES / np.sqrt(level_counts[finest_index])
    if (
        level_counts[finest_index] > _MIN_DISPERSION_LEVELS
        and columns.dispersion[finest_index] < max_dispersion
    ):
        return Duplicates(is_original, 1, 0)
    measurement = columns.get_column(int(finest_index))
    other_codes = encode_rows(columns.codes, np.arange(columns.width) != finest_index)
    table = _build_cell_table(measurement.codes[0], other_codes)
    mean, error = _estimate_multiplicity(table, measurement)
    if mean > 1:
        is_original = _select_originals(table, mean, encode_rows(columns.codes, is_label))
    error = min(error, _MAX_ERROR) * min(table.tie_rate / _FULL_ERROR_TIE_RATE, 1)
    return Duplicates(is_original, float(mean), float(error))


def _build_cell_table(measurement: Codes, other_codes: Codes) -> _CellTable:
    row_count, cell = len(measurement), encode_distinct(other_codes, measurement)
    counts = np.bincount(measurement, minlength=row_count)
    size = np.bincount(cell)
    level, cell_other_codes = np.zeros((2, len(size)), np.int32)
    level[cell], cell_other_codes[cell] = measurement, other_codes
    size, level_size = size.astype(np.float32), counts[level].astype(np.float32)
    is_adjacent = (cell_other_codes[1:] == cell_other_codes[:-1]) & (level[1:] == level[:-1] + 1)
    adjacent_count = _sum_adjacent(counts[1:], counts[:-1])[level] + 1e-9
    adjacent_size = _sum_adjacent(is_adjacent * size[1:], is_adjacent * size[:-1])
    adjacent_agreement = adjacent_size / adjacent_count
    mean_adjacent_count = adjacent_count / (2 - (level == 0) - (level == measurement.max()))
    # A value that is far more frequent than the others, such as a spike at 0, is not duplication.
    max_level_size = _SPIKE_RATIO * np.sort(counts)[-min(row_count, _SPIKE_RANK)] + _SPIKE_OFFSET
    active_size = size * (level_size <= max_level_size)
    agreement_count = np.bincount(other_codes)[cell_other_codes] - size
    base_rate = agreement_count / np.maximum(row_count - size, 1)
    expected_ties = (active_size * (1 - base_rate) * mean_adjacent_count).sum()
    tie_rate = (active_size * (level_size - size)).sum() / (expected_ties + 1e-9)
    comparable_count = np.maximum(mean_adjacent_count, level_size - size)
    expected_size = np.minimum(tie_rate, 1) * comparable_count * base_rate
    # A frequent value between rare ones has few rows for comparison, so it is downweighted.
    reliability = np.minimum(4 * adjacent_count / (level_size - size + 1), 1)
    weight = active_size * (1 - base_rate) * reliability
    excess = weight * (size - 1 - (level_size - 1) * adjacent_agreement)
    exposure = weight * (1 - adjacent_agreement)
    return _CellTable(
        cell, size, level, level_size, active_size, expected_size, excess, exposure, tie_rate
    )


def _sum_adjacent(following: Array, preceding: Array) -> Array:
    zero = 0 * following[:1]
    return np.concatenate([following, zero]) + np.concatenate([zero, preceding])


def _compute_multiplicity(
    table: _CellTable, weights: PerCell, sum_function: Callable = np.sum
) -> tuple[Array, Array]:
    """Return the weighted ratio estimate of the multiplicity, and its standard error."""
    numerators, denominators = weights * table.excess, weights * table.exposure
    denominator = sum_function(denominators) + 1e-9
    ratio = sum_function(numerators) / denominator
    squared_error = sum_function(np.square(numerators - ratio * denominators))
    return 1 + ratio, np.sqrt(squared_error) / denominator + 1e-6


def _estimate_multiplicity(table: _CellTable, measurement: Columns) -> tuple[Scalar, Scalar]:
    """Return the multiplicity and its error. It is 1 if the ties have another explanation."""
    is_integer = measurement.kind[0] & Kind.INTEGER > 0
    cell_estimate, error = _compute_multiplicity(table, table.sparsity_weight)
    mean, error, is_contradicted = _pool_with_dispersion(
        cell_estimate, error, measurement, is_integer
    )
    is_effect_of_value = (
        is_contradicted
        | _has_excess_singletons(table, mean, error)
        | _grows_with_frequency(table, cell_estimate)
        | ((mean - _Z_DUPLICATES * error > _TYPICAL_MULTIPLICITY) & _has_uneven_cells(table))
        | (mean > _MAX_MULTIPLICITY)
    )
    # Non-integers that tie only when the entire row does must be duplicates.
    can_tie_by_chance = is_integer | (table.tie_rate > _MAX_DUPLICATE_TIE_RATE)
    may_be_duplicates = ~(is_effect_of_value & can_tie_by_chance)
    is_significant = mean > 1 + _Z_DUPLICATES * error
    return np.where(may_be_duplicates & is_significant, mean, 1), error * may_be_duplicates


def _pool_with_dispersion(
    mean: Scalar, error: Scalar, measurement: Columns, is_integer: Array
) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
    """Return the pooled multiplicity, its error, and whether the dispersion rules out duplicates.

    With multiplicity k, the counts of the values on a grid have k times the Poisson variance. If
    that estimate is consistent with `mean`, the two are pooled by precision. If it is significantly
    lower, it overrides an unreliable `mean`: that of integers, which may be codes, or one above
    `_TYPICAL_MULTIPLICITY`.
    """
    cell_estimate, dispersion = np.maximum(mean, 1), np.maximum(measurement.dispersion[0], 1)
    relative_error = 2 / np.sqrt(measurement.codes.max() + 1)  # of the dispersion
    log_error = np.hypot(error / cell_estimate, relative_error)
    is_consistent = np.abs(np.log(dispersion / cell_estimate)) < _Z_DISAGREEMENT * log_error
    is_unreliable = is_integer | (mean > _TYPICAL_MULTIPLICITY)
    is_overriding = ~is_consistent & (dispersion < mean) & is_unreliable
    precision_weight = np.square(error / np.hypot(error, relative_error * cell_estimate))
    weight = np.where(is_overriding, 1, is_consistent * precision_weight)
    pooled = mean + weight * (np.where(dispersion < np.inf, dispersion, 0) - mean)
    error = np.hypot(
        (1 - weight) * error, weight * relative_error * np.minimum(dispersion, cell_estimate)
    )
    return pooled, error, is_overriding & (dispersion < 1 + _Z_DUPLICATES * relative_error)


def _has_excess_singletons(table: _CellTable, mean: Scalar, error: Scalar) -> Bool[Array, ""]:
    """Repeating or resampling rows leaves at most a fraction exp(1 − `mean`) of singletons."""
    weights = table.sparsity_weight * table.active_size
    singleton_fraction = (weights * (table.size == 1)).sum() / (weights.sum() + 1e-9)
    return singleton_fraction > np.exp(1 - mean + _Z_SINGLETONS * error) + _SINGLETON_TOLERANCE


def _grows_with_frequency(table: _CellTable, mean: Scalar) -> Bool[Array, ""]:
    """Return True if frequent values show over twice `mean`. Duplication would be uniform."""
    weights = table.level_size / (1 + table.expected_size)
    frequent_value_estimate, error = _compute_multiplicity(table, weights)
    return frequent_value_estimate - _Z_DISAGREEMENT * error > 2 * np.maximum(mean, 1)


def _has_uneven_cells(table: _CellTable) -> Bool[Array, ""]:
    """Return True if the size-weighted mean cell size far exceeds the mean cell size.

    A high multiplicity would give cells of nearly equal size.
    """
    weights = table.sparsity_weight * table.active_size
    mean_cell_size = weights.sum() / (weights / np.maximum(table.size, 1)).sum()
    max_size = _UNEVEN_RATIO * mean_cell_size + _UNEVEN_OFFSET
    return (weights * table.size).sum() > max_size * weights.sum()


def _select_originals(table: _CellTable, mean: Scalar, classes: Codes) -> Bool[Array, " rows"]:
    """Select one row of each cell or, where chance ties are frequent, one row in `mean`."""
    cell, sizes, expected_size = table.row_cells, table.size.astype(np.int32), table.expected_size
    group = np.zeros_like(sizes)
    group[cell] = classes
    class_mean, error = _compute_multiplicity(
        table, table.sparsity_weight, lambda x: np.bincount(group, x)[group]
    )
    is_oversampled = np.abs(class_mean - mean) > _Z_OVERSAMPLED_CLASS * error + _MIN_CLASS_DEVIATION
    multiplicity = np.where(is_oversampled, np.maximum(class_mean, 1), mean)
    chance_fraction = expected_size / (expected_size + (multiplicity - 1) / 4 + 1e-9)
    original_probability = chance_fraction + (multiplicity == 1) + (table.active_size == 0)
    uniforms = (
        mix_hash_bits(table.level.astype(np.uint32) * 31 + sizes.astype(np.uint32)) % 1024 / 1024
    )
    extra_counts = np.maximum(sizes / multiplicity - 1, 0) * np.minimum(original_probability, 1)
    original_counts = np.floor(1 + extra_counts + uniforms)
    order = np.argsort(cell, stable=True)
    occurrence_index = np.arange(len(cell)) - (np.cumsum(sizes) - sizes)[cell[order]]
    is_original = np.empty(len(cell), bool)
    is_original[order] = occurrence_index < original_counts[cell[order]]
    return is_original
