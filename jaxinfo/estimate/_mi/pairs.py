"""The mutual information of many pairs of columns."""

from functools import lru_cache
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct, lax
from jaxtyping import Float, UInt32

from jaxinfo._core.arrays import Numbers, to_device
from jaxinfo._core.host import Array
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.padding import get_padded_size, pad_last_axis
from jaxinfo._core.units import convert_log_base
from jaxinfo.estimate._data.callback import run_estimator
from jaxinfo.estimate._data.columns import Columns, select_rows
from jaxinfo.estimate._data.duplicates import find_duplicates, find_original_rows
from jaxinfo.estimate._data.reading import (
    AnyColumns,
    Discrete,
    Missing,
    Samples,
    as_concrete,
    drop_incomplete_rows,
    get_result_type,
    read_columns,
)
from jaxinfo.estimate._data.variables import InformationEstimate, InformationProblem, Variable
from jaxinfo.estimate._mi.auto import (
    Method,
    build_problem,
    cap_insignificant,
    check_options,
    check_sizes,
    choose_estimate,
    read_labels,
)
from jaxinfo.estimate._neighbors.knn import DEFAULT_NEIGHBOR_COUNT
from jaxinfo.estimate.discrete import Association, compute_table_association
from jaxinfo.estimate.features import (
    Features,
    as_features,
    compute_feature_associations,
    read_table_and_target,
    select_usable_rows,
)

Bits = UInt32[Array, "block levels words"]

_MAX_BITSET_LEVELS = 32  # past this, counting each pair row by row is faster
_BLOCK_SIZE = 16


@with_automatic_axes
def mutual_information_scores(
    table: Samples,
    y: Samples,
    *,
    discrete: Any = None,
    missing: Missing = "raise",
    method: Method = "auto",
    neighbours: int = DEFAULT_NEIGHBOR_COUNT,
    base: Numbers | None = None,
) -> Float[Array, " columns"]:
    """Estimate the MI of each column with `y`, as a `score_func` for scikit-learn's selectors.

    Duplicated rows are dropped first if they are over a tenth of the table.

    Args:
        table: shape `(rows, columns)`. A SciPy sparse matrix is never made dense.
        y: shape `(rows,)`, or `(rows, targets)` for several at once.
        discrete: a pair, for `table` and `y`, as for `mutual_information`.
        missing: "drop" uses the rows that are complete in each column and `y`. A column with
            under two such rows gets NaN. One that lacks most rows scores near 0 unless its
            dependence is significant.
        method: as for `mutual_information`; so are `neighbours` and `base`.

    Returns:
        Shape `(columns,)`.

    Raises:
        ValueError: as for `mutual_information`.

    Example:
        >>> y = np.arange(400) % 2
        >>> print(ji.estimate.mutual_information_scores(np.c_[y, 0 * y], y, base=2))
        [1. 0.]
    """
    check_options(method, neighbours)
    features, target = read_table_and_target(table, y, discrete, missing)
    check_sizes(method, target.row_count, x=1, y=target.width)
    result_type = ShapeDtypeStruct((features.width,), features.dtype)
    nats = run_estimator(_estimate_scores, result_type, features, target, method, neighbours)
    return convert_log_base(nats, base)


def _estimate_scores(
    table: Features | AnyColumns, y: AnyColumns, method: str, neighbor_count: int
) -> np.ndarray:
    features, target = select_usable_rows(table, y)
    estimator = _PairEstimator(features, method, neighbor_count, cache_size=0)
    return estimator.estimate_scores(np.arange(features.width), target)


@with_automatic_axes
def mutual_information_matrix(
    table: Samples,
    *,
    discrete: Discrete = None,
    missing: Missing = "raise",
    method: Method = "auto",
    neighbours: int = DEFAULT_NEIGHBOR_COUNT,
    base: Numbers | None = None,
) -> Float[Array, "columns columns"]:
    """Estimate `mutual_information` for every pair of the columns of `table`.

    Args:
        table: shape `(rows, columns)`.
        discrete: one flag, or one for each column. Other arguments are as for
            `mutual_information_scores`.

    Returns:
        A symmetric matrix. Its diagonal has the entropy of a label. A continuous column's MI with
        itself is infinite, so it has the method's maximum for this row count.

    Raises:
        ValueError: as for `mutual_information`.

    Example:
        >>> a, b = np.arange(400) % 2, np.arange(400) // 2 % 2
        >>> print(ji.estimate.mutual_information_matrix(np.c_[a, a, b], base=2)[0])
        [1. 1. 0.]
    """
    check_options(method, neighbours)
    columns = read_columns(table, "table", discrete, missing)
    check_sizes(method, columns.row_count, x=1, y=1)
    result_type = get_result_type(columns, shape=(columns.width,) * 2)
    nats = run_estimator(_estimate_matrix, result_type, columns, method, neighbours)
    return convert_log_base(nats, base)


class _PairEstimator:
    """Caches each column's ranks and scores, and counts pairs of labels in batches."""

    def __init__(
        self, features: Features, method: str, neighbor_count: int, cache_size: int | None
    ):
        self.features, self.method, self.neighbor_count = features, method, neighbor_count
        self.level_counts, self.is_discrete = _find_discrete_columns(features, method)
        self.get_variable = lru_cache(cache_size)(
            lambda index: read_labels(features.get_column(index), method)
        )

    def estimate_scores(self, indices: np.ndarray, target: Columns) -> np.ndarray:
        features, y = self.features, target.codes[0]
        is_discrete = self.is_discrete[indices] & (target.width == 1)
        is_discrete &= _find_discrete_columns(as_features(target), self.method)[1][0]
        scores = np.zeros(len(indices), features.dtype)
        if is_discrete.any():
            association = compute_feature_associations(
                features, indices[is_discrete], self.level_counts, y, 0 * y
            )
            scores[is_discrete] = _finalize_association(association, len(y), self.method)
        if not is_discrete.all():
            variable = read_labels(target, self.method) if target.codes.min() >= 0 else None
            scores[~is_discrete] = [
                self._estimate_pair(i, target, variable) for i in indices[~is_discrete]
            ]
        return scores

    def _estimate_pair(self, index: int, target: Columns, variable: Variable | None) -> float:
        if variable and self.features.get_entries(index)[1].min(initial=0) >= 0:
            pair = [self.get_variable(index), variable]
            problem = InformationProblem(pair[0], pair[1], None, *find_duplicates(pair))
        else:
            x, y = drop_incomplete_rows(self.features.get_column(index), target)
            if x.row_count < 2:
                return np.nan
            problem = build_problem(x, y, None, self.method)
            if (
                2 * x.row_count < target.row_count
            ):  # or its higher ceiling would outrank complete columns
                problem = problem._replace(table_row_count=target.row_count)
        return choose_estimate(problem, self.method, self.neighbor_count).value


def _find_discrete_columns(features: Features, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's level count, and whether `choose_estimate` would only count it."""
    level_counts, is_label, is_complete = features.classify_columns()
    is_discrete = (is_label & (method in ("auto", "knn"))) | (method == "discrete")
    return level_counts, is_complete & is_discrete


def _finalize_association(association: Association, row_count: int, method: str) -> Array:
    if method != "auto":
        return np.maximum(association.corrected, 0)
    entropy = np.minimum(association.x_entropy, association.y_entropy)
    estimate = InformationEstimate(association.corrected, association.unit_error / row_count**0.5)
    return cap_insignificant(estimate, entropy, row_count, row_count)


def _estimate_matrix(samples: AnyColumns, method: str, neighbor_count: int) -> np.ndarray:
    columns = as_concrete(samples)
    if (originals := find_original_rows(columns)) is not None:
        columns = select_rows(columns, originals)
    features = as_features(columns)
    estimator = _PairEstimator(features, method, neighbor_count, cache_size=None)
    level_counts = estimator.level_counts
    matrix = np.full((features.width,) * 2, np.nan, features.dtype)
    bitset_indices = np.flatnonzero(estimator.is_discrete & (level_counts <= _MAX_BITSET_LEVELS))
    if len(bitset_indices) < _BLOCK_SIZE:  # a block would be mostly empty
        bitset_indices = bitset_indices[:0]
    size = max(2, int(level_counts[bitset_indices].max(initial=0)))
    block_count = -(-len(bitset_indices) // _BLOCK_SIZE)
    blocks = np.resize(bitset_indices, (block_count, _BLOCK_SIZE))  # the last is padded by repeats
    bits = [_pack_indicators(columns.codes[block], size) for block in blocks]
    pairs = list(zip(*np.triu_indices(len(blocks)), strict=True))
    result = [_associate_all_pairs(bits[i], bits[j], features.dtype) for i, j in pairs]
    for (i, j), association in zip(pairs, result, strict=True):
        association = Association(*map(np.asarray, association))
        values = _finalize_association(association, columns.row_count, method)
        matrix[np.ix_(blocks[i], blocks[j])] = values
    for row in np.flatnonzero(np.triu(np.isnan(matrix)).any(1)).tolist():
        remaining = row + np.flatnonzero(np.isnan(matrix[row, row:]))
        matrix[row, remaining] = estimator.estimate_scores(remaining, features.get_column(row))
    return np.triu(matrix) + np.triu(matrix, 1).T


def _pack_indicators(codes: np.ndarray, level_count: int) -> Bits:
    """Return a bitset of the rows with each level, with 32 rows in a word."""
    padded = pad_last_axis(codes.astype(np.int8), get_padded_size(codes.shape[1]), -1)
    is_level = padded[:, None] == np.arange(level_count, dtype=np.int8)[:, None]
    return to_device(np.packbits(is_level, -1).view(np.uint32))


@compiled("dtype")
def _associate_all_pairs(first: Bits, second: Bits, dtype: np.dtype) -> Association:
    """Build all contingency tables by population counts, which is faster than a one-hot matmul."""
    words = first.reshape(-1, first.shape[-1])
    counts = lax.map(lambda word: lax.population_count(word & second).sum(-1), words)
    tables = counts.reshape(first.shape[:2] + second.shape[:2]).swapaxes(1, 2)
    return compute_table_association(tables[:, :, None].astype(dtype))
