"""A dense or sparse table of features, and their batched association with a target."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxinfo._core.arrays import compute_dtype, to_device
from jaxinfo.estimate._data.callback import InvalidDataError
from jaxinfo.estimate._data.columns import (
    MAX_COARSE_LEVELS,
    Columns,
    Kind,
    classify_as_label,
    concatenate_columns,
    encode_distinct,
    select_rows,
)
from jaxinfo.estimate._data.duplicates import find_original_rows
from jaxinfo.estimate._data.reading import (
    AnyColumns,
    Discrete,
    Missing,
    Samples,
    apply_discrete_flags,
    as_concrete,
    broadcast_discrete,
    check_paired,
    check_shape,
    read_columns,
)
from jaxinfo.estimate._data.spacing import describe_spacing
from jaxinfo.estimate.discrete import Association, compute_association, compute_table_association

_MAX_BATCH_CELLS = 1 << 19
_MAX_NUMPY_CELLS = 1 << 13  # NumPy is as fast on these, and needs no compilation
_MAX_SPARSE_TABLE_CELLS = 1 << 14  # a larger table is built only if it has more rows than cells


class Features(NamedTuple):
    """Host columns, each stored as the rows at which it differs from its background code."""

    starts: Int[np.ndarray, " bounds"]
    row_indices: Int[np.ndarray, " entries"] | None  # None for a dense table, which lists every row
    codes: Int[np.ndarray, " entries"]  # −1 for a missing value
    background: Int[np.ndarray, " columns"]
    kind: Int[np.ndarray, " columns"]
    dispersion: np.ndarray
    row_count: int
    dtype: np.dtype

    @property
    def width(self) -> int:
        return len(self.background)

    def get_entries(self, index: int) -> tuple[Any, np.ndarray]:
        part = slice(self.starts[index], self.starts[index + 1])
        return slice(None) if self.row_indices is None else self.row_indices[part], self.codes[part]

    def get_column(self, index: int) -> Columns:
        codes = np.full((1, self.row_count), self.background[index], np.int32)
        row_indices, entries = self.get_entries(index)
        codes[0, row_indices] = entries
        return Columns(codes, self.kind[index, None], self.dispersion[index, None], self.dtype)

    def recode(self, index: int, new_codes: np.ndarray) -> None:
        """Replace each code c of a column by `new_codes[c]`, in place."""
        codes, background = self.get_entries(index)[1], self.background.item(index)
        recoded = new_codes.take(codes)
        np.copyto(codes, recoded, where=codes >= 0)
        self.background[index] = new_codes.item(background)

    def iter_value_counts(self) -> Iterator[np.ndarray]:
        for index, background in enumerate(self.background):
            codes = self.get_entries(index)[1]
            counts = np.bincount(codes + 1, minlength=background + 2)[1:]
            counts[background] += self.row_count - len(codes)
            yield counts

    def classify_columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each column's level count, whether it is a label, and whether it is complete."""
        sizes = [(len(c), (c == 1).sum(), c.sum()) for c in self.iter_value_counts()]
        level_counts, singleton_counts, present_counts = np.array(sizes).T
        is_label = classify_as_label(self.kind, level_counts, singleton_counts, self.row_count)
        return level_counts, is_label, present_counts == self.row_count


def as_features(columns: Columns) -> Features:
    codes, (column_count, row_count) = np.ravel(columns.codes), columns.codes.shape
    starts, zeros = np.arange(column_count + 1) * row_count, np.zeros(column_count, int)
    return Features(
        starts, None, codes, zeros, columns.kind, columns.dispersion, row_count, columns.dtype
    )


def read_table_and_target(
    table: Samples, y: Samples, discrete: Any, missing: Missing
) -> tuple[Features | AnyColumns, AnyColumns]:
    """Read `table` and `y`. A sparse `table` is returned as `Features`."""
    table_discrete, target_discrete = broadcast_discrete(discrete, ["table", "y"])
    target = read_columns(y, "y", target_discrete, missing)
    features: Features | AnyColumns
    if hasattr(table, "tocsc"):
        features = _read_sparse(table, table_discrete, missing)
    else:
        features = read_columns(table, "table", table_discrete, missing)
    check_paired(table=table, y=y)
    return features, target


def select_usable_rows(table: Features | AnyColumns, y: AnyColumns) -> tuple[Features, Columns]:
    """Drop the rows that lack the target, and the duplicated rows of a dense table."""
    target = as_concrete(y)
    table = table if isinstance(table, Features) else as_concrete(table)
    if len(row_indices := np.flatnonzero((target.codes >= 0).all(0))) < target.row_count:
        if len(row_indices) < 2:
            raise InvalidDataError(f"`y` has {len(row_indices)} complete rows, too few to use.")
        target = select_rows(target, row_indices)
        table = (
            _take_rows(table, row_indices)
            if isinstance(table, Features)
            else select_rows(table, row_indices)
        )
    if isinstance(table, Features):
        return table, target
    if (originals := find_original_rows(concatenate_columns(table, target))) is not None:
        table, target = select_rows(table, originals), select_rows(target, originals)
    return as_features(table), target


def _take_rows(sparse: Features, row_indices: np.ndarray) -> Features:
    """Keep the sorted `rows` of a sparse table, and renumber the codes that remain."""
    is_selected = np.isin(sparse.row_indices, row_indices)  # type: ignore[arg-type]
    subset = sparse._replace(
        starts=np.r_[0, is_selected.cumsum()][sparse.starts],
        row_indices=row_indices.searchsorted(sparse.row_indices[is_selected]),  # type: ignore[index]
        codes=sparse.codes[is_selected],
        background=sparse.background.copy(),
        row_count=len(row_indices),
    )
    for index, counts in enumerate(subset.iter_value_counts()):
        subset.recode(index, np.maximum(np.cumsum(counts > 0) - 1, 0))
    return subset


def _read_sparse(table: Any, discrete: Discrete, missing: Missing) -> Features:
    check_shape(table.shape, "table")
    table = table.tocsc(copy=True)
    table.sum_duplicates()
    table.eliminate_zeros()
    (row_count, column_count), sizes = table.shape, np.diff(table.indptr)
    columns = np.repeat(np.arange(column_count), sizes)
    if (is_missing := ~np.isfinite(table.data)).any() and missing == "raise":
        raise ValueError(
            f"`table`, column {columns[is_missing][0]}, has a missing or infinite value at row "
            f"{table.indices[is_missing][0]}. Drop or impute it."
        )
    # One extra entry represents the zeros of each column that has any.
    zero_columns = np.flatnonzero(sizes < row_count)
    columns = np.r_[columns, zero_columns]
    values = np.r_[
        np.where(is_missing, np.nan, table.data) if is_missing.any() else table.data,
        np.zeros(len(zero_columns), table.dtype),
    ]
    order = np.lexsort((values, columns))
    columns, values = columns[order], values[order]
    ranks = np.cumsum(np.r_[0, (values[1:] != values[:-1]) | (columns[1:] != columns[:-1])])
    codes = np.empty(len(order), np.int32)
    codes[order] = ranks - ranks[np.searchsorted(columns, np.arange(column_count))][columns]
    background = np.zeros(column_count, int)
    background[zero_columns] = codes[table.nnz :]
    entries = np.where(is_missing, -1, codes[: table.nnz])
    parts = np.split(values, np.searchsorted(columns, np.arange(1, column_count)))
    # The spacing of a column with few levels is never used.
    kind = np.full(column_count, Kind.INTEGER | Kind.LABEL * (table.dtype == bool), np.int8)
    dispersion = np.full(column_count, np.inf, np.float32)
    for index in np.flatnonzero(np.bincount(columns[codes[order] >= MAX_COARSE_LEVELS])):
        part = np.r_[parts[index], np.zeros(max(row_count - len(parts[index]), 0), values.dtype)]
        kind[index], dispersion[index] = describe_spacing(np.sort(part[np.isfinite(part)]))
    kind, dtype = apply_discrete_flags(kind, discrete, "table"), compute_dtype(table.data)
    return Features(
        table.indptr, table.indices, entries, background, kind, dispersion, row_count, dtype
    )


def compute_feature_associations(
    features: Features, indices: np.ndarray, level_counts: np.ndarray, y: Any, z: Any
) -> Association:
    """Return the association with `y` given `z` of each column in `indices`, read as labels.

    A row in which the column or `z` is missing adds 0 to every measure, as in C4.5 (Quinlan 1993).
    A mostly missing column therefore has a low score, even if its values agree with `y` by chance.
    """
    y, z = np.asarray(y), np.asarray(z)
    shape = max(int(z.max()), 0) + 1, int(y.max()) + 1
    result = np.zeros((len(Association._fields), len(indices)), features.dtype)
    # Rounding sizes up to a power of two leaves few shapes to compile.
    stratum_count, class_count = (_round_up_to_power_of_two(size) for size in shape)
    joint_codes = np.where(z < 0, stratum_count * class_count, z.astype(np.int64) * class_count + y)
    sizes = _round_up_to_power_of_two(np.maximum(level_counts[indices], 4))
    for size in np.unique(sizes):
        group = np.flatnonzero(sizes == size)
        cell_count = int(size) * int(stratum_count) * int(class_count)
        if cell_count > max(_MAX_SPARSE_TABLE_CELLS, features.row_count):  # sorting is cheaper
            for position in group:
                codes = features.get_column(indices[position]).codes[0]
                if (is_present := (codes >= 0) & (z >= 0)).any():
                    x, target, given = (encode_distinct(c[is_present]) for c in (codes, y, z))
                    association = compute_association(x, target, given)
                    result[:, position] = np.array(association) * is_present.mean()
            continue
        totals = np.bincount(joint_codes, minlength=stratum_count * class_count + 1)
        offsets = joint_codes * (size + 1) + 1
        max_batch_size = _round_up_to_power_of_two(len(group))
        batch_size = max(1, min(_MAX_BATCH_CELLS // cell_count, max_batch_size))
        for chunk in np.split(group, range(batch_size, len(group), batch_size)):
            tables = np.zeros((batch_size, len(totals), size + 1), features.dtype)
            for table, index in zip(tables, indices[chunk], strict=False):
                row_indices, entries = features.get_entries(index)
                table.flat = np.bincount(offsets[row_indices] + entries, minlength=table.size)
                table[:, features.background[index] + 1] += totals - table.sum(1)
            tables = tables[:, :-1, 1:].reshape(batch_size, stratum_count, class_count, size).mT
            is_large = tables.size > _MAX_NUMPY_CELLS
            parts = compute_table_association(to_device(tables) if is_large else tables)
            present_fractions = tables.sum((1, 2, 3)) / features.row_count
            result[:, chunk] = (np.array(parts) * present_fractions)[:, : len(chunk)]
    return Association(*result)


def _round_up_to_power_of_two(size: Any) -> Any:
    return 1 << np.ceil(np.log2(size)).astype(int)
