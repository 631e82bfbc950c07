"""Columns as dense ranks, which preserve order and ties and discard units."""

import math
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array, mix_hash_bits
from jaxinfo._core.tables.text_columns import MAX_LABEL_LEVELS, max_class_count

Codes = Int[Array, " rows"]
ColumnMask = Bool[Array, " columns"]
Scores = Float[Array, "columns rows"]

BIN_COUNT = 64
MAX_COARSE_LEVELS = MAX_LABEL_LEVELS
_MAX_LABEL_SINGLETONS = 3  # with more, at most half of a label's levels may occur only once
_LONG_TIE_DIVISOR = 256  # a tie is long if it exceeds the row count divided by this


class Kind:
    """Bit flags for the properties of a column that its ranks do not preserve."""

    LABEL = 1  # text, booleans and categoricals, which are unordered
    MEASUREMENT = 2  # declared by the user
    INTEGER = 4


class Columns(NamedTuple):
    codes: Int[Array, "columns rows"]  # each value's index among its column's distinct values
    kind: Int[Array, " columns"]
    dispersion: Float[Array, " columns"]  # see `spacing.describe_spacing`
    dtype: np.dtype  # of the computation
    values: Scores | None = None  # in float64, for regressions

    @property
    def row_count(self) -> int:
        return self.codes.shape[-1]

    @property
    def width(self) -> int:
        return self.codes.shape[0]

    def select(self, indices: slice | Array) -> "Columns":
        """Return the columns at `indices`, without their values."""
        return Columns(
            self.codes[indices], self.kind[indices], self.dispersion[indices], self.dtype
        )

    def get_column(self, index: int) -> "Columns":
        return self.select(slice(index, index + 1))

    def take_rows(self, row_indices: Codes) -> "Columns":
        values = None if self.values is None else self.values[:, row_indices]
        return self._replace(codes=self.codes[:, row_indices], values=values)


def concatenate_columns(*parts: Columns) -> Columns:
    codes, kind, dispersion = map(np.concatenate, zip(*(part[:3] for part in parts), strict=True))
    values = [part.values for part in parts if part.values is not None]
    dtype = np.result_type(*(part.dtype for part in parts))
    has_values = len(values) == len(parts)
    return Columns(codes, kind, dispersion, dtype, np.concatenate(values) if has_values else None)


def encode_distinct(*keys: Array) -> Codes:
    """Return each row's index among the sorted distinct rows of `keys`."""
    return reduce(_encode_pairs, keys) if len(keys) > 1 else _encode_values(keys[0])


def _encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`encode_distinct` for two arrays of codes, whose pairs fit in an int64."""
    pair_codes = first.astype(np.int64) * (int(second.max()) + 1) + second
    if pair_codes.max() > 8 * len(pair_codes):
        return _encode_values(pair_codes)
    is_present = np.zeros(pair_codes.max() + 1, np.int32)
    is_present[pair_codes] = 1
    return is_present.cumsum(dtype=np.int32)[pair_codes] - 1


def _encode_values(values: np.ndarray) -> np.ndarray:
    order, codes = values.argsort(), np.zeros(len(values), np.int32)
    sorted_values = values[order]
    codes[order[1:]] = (sorted_values[1:] != sorted_values[:-1]).cumsum()
    return codes


def compute_plugin_entropy(codes: Codes) -> float:
    return scipy_special.entr(np.bincount(codes) / len(codes)).sum()


def count_repeats(codes: Codes) -> Int[Array, " rows"]:
    """Return, for each row, the number of rows with the same code."""
    return np.bincount(codes)[codes]


def encode_rows(codes: Int[Array, "columns rows"], is_used: ColumnMask | None = None) -> Codes:
    """Return one code for each distinct row of the columns in `is_used`, by default all."""
    used = codes if is_used is None else codes[is_used]
    result = used[0] if len(used) else np.zeros(codes.shape[1], np.int32)
    for column in used[1:]:
        if result.max() < len(result) - 1:
            result = encode_distinct(result, column)
    return result


def classify_as_label(
    kind: Array, level_counts: Array, singleton_counts: Array, row_count: int
) -> Array:
    """Classify columns from their counts of distinct values and of values that occur once."""
    is_coded = (level_counts <= MAX_COARSE_LEVELS) | (kind & Kind.INTEGER > 0)
    is_low_cardinality = is_coded & (level_counts <= max_class_count(row_count))
    has_few_singletons = singleton_counts <= np.maximum(_MAX_LABEL_SINGLETONS, level_counts / 2)
    is_inferred = is_low_cardinality & has_few_singletons
    return (kind & Kind.LABEL > 0) | (is_inferred & (kind & Kind.MEASUREMENT == 0))


def infer_label_columns(columns: Columns) -> ColumnMask:
    singleton_counts = np.array([(np.bincount(codes) == 1).sum() for codes in columns.codes])
    level_counts = columns.codes.max(1) + 1
    result = classify_as_label(columns.kind, level_counts, singleton_counts, columns.row_count)
    if columns.width == 1:
        return result
    # With many coarse columns, such as pixels, every row would be its own class.
    is_declared = columns.kind & Kind.LABEL > 0
    classes = encode_rows(columns.codes, result & ~is_declared)
    is_low_cardinality = classes.max() < max_class_count(columns.row_count)
    return is_declared | (result & is_low_cardinality)


def find_possible_labels(columns: Columns, row_count: Array | int) -> ColumnMask:
    """Flag the columns of integers, or of few levels, whose values occur twice on average."""
    level_counts = columns.codes.max(1) + 1
    is_coded = (columns.kind & Kind.INTEGER > 0) | (level_counts <= MAX_COARSE_LEVELS)
    return is_coded & (columns.kind & Kind.MEASUREMENT == 0) & (2 * level_counts <= row_count)


def assign_rank_bins(codes: Codes) -> Codes:
    """Return each row's rank bin. Bins narrow in both tails; few levels get one bin each."""
    counts = np.bincount(codes)
    midranks = (np.cumsum(counts) - counts / 2).astype(np.float32) * np.float32(2 / len(codes)) - 1
    bins = ((np.arcsin(np.minimum(midranks, 1)) / np.pi + 0.5) * BIN_COUNT).astype(np.int32)
    uniform_bins = np.arange(len(counts)) * BIN_COUNT // (codes.max() + 1)
    return np.where(codes.max() < BIN_COUNT, uniform_bins, np.minimum(bins, BIN_COUNT - 1))[codes]


def count_below_and_above(codes: Codes) -> tuple[Codes, Codes]:
    """Return, for each row, the counts of rows with a lower code and with a higher code."""
    counts = np.bincount(codes)
    cumulative_counts = np.cumsum(counts)
    return (cumulative_counts - counts)[codes], len(codes) - cumulative_counts[codes]


@lru_cache(2)
def _make_normal_tables(row_count: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the normal quantile at each half-integer rank, and the density at each integer."""
    # Computed from the nearer tail, so that the table is exactly symmetric under negation.
    lower = scipy_special.ndtri(np.arange(row_count + 1) / (2 * row_count))
    quantiles = np.r_[lower, -lower[-2::-1]]
    densities = np.exp(-np.square(quantiles[::2]) / 2) / math.sqrt(2 * math.pi)
    return quantiles.astype(dtype), densities.astype(dtype)


def compute_normal_scores(columns: Columns) -> Scores:
    """Return the standard normal quantile of each rank; for a tie, the mean over its ranks."""
    row_count, dtype = columns.row_count, columns.dtype
    quantiles, densities = _make_normal_tables(row_count, dtype)

    def compute_scores(codes: Codes) -> Array:
        ties = np.bincount(codes)
        below = np.cumsum(ties) - ties
        density_difference = densities[below] - densities[row_count - below - ties]
        # Over a short interval the mean suffers cancellation, and the midpoint is as accurate.
        is_long = (ties > 1) & (ties > row_count // _LONG_TIE_DIVISOR)
        mean = density_difference * row_count / ties.astype(dtype)
        return np.where(is_long, mean, np.take(quantiles, 2 * below + ties))[codes]

    return np.array([compute_scores(codes) for codes in columns.codes])


def make_pseudorandom_order(columns: Columns, is_label: ColumnMask) -> Codes:
    """Return a pseudorandom permutation of the rows that depends only on their values.

    It is invariant to the order of rows and columns, to signs, and to the names of labels.
    """
    below, above = np.stack([count_below_and_above(codes) for codes in columns.codes], 1)
    rank_keys = np.where(is_label[:, None], below + above, np.abs(below - above))
    hashes = mix_hash_bits(mix_hash_bits(rank_keys.astype(np.uint32) + 1).sum(0, dtype=np.uint32))
    # Coarse columns cause hash collisions. Hashing the occurrence index too disperses those rows.
    group = encode_distinct(hashes)
    row_codes = encode_rows(columns.codes)
    ranks = encode_distinct(group, row_codes, np.arange(len(group)))
    occurrence_index = ranks - count_below_and_above(group)[0]
    return np.lexsort(
        (hashes, mix_hash_bits(hashes + mix_hash_bits(occurrence_index.astype(np.uint32))))
    )


def select_rows(columns: Columns, row_indices: Codes) -> Columns:
    """Return the rows at `row_indices`, with codes renumbered. A missing value stays −1."""
    codes = (columns := columns.take_rows(row_indices)).codes
    if not codes.size:
        return columns
    return columns._replace(codes=np.array([encode_distinct(x) - (x.min() < 0) for x in codes]))
