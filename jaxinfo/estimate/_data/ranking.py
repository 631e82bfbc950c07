"""Ranking of one concrete column on the host, in its own dtype to preserve precision."""

import datetime
import decimal
import itertools
import numbers
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxinfo._core.tables.reading import RawColumn, factorize
from jaxinfo._core.tables.text_columns import UnparsableCellError, parse_text_levels
from jaxinfo.estimate._data.columns import Codes, Kind
from jaxinfo.estimate._data.spacing import describe_spacing

_MAX_COUNTING_SORT_RANGE = 1 << 12
_ORDERED_TYPES = numbers.Number, np.bool_, datetime.date, datetime.time, datetime.timedelta


class RankedColumn(NamedTuple):
    codes: Codes  # −1 where a value is missing
    kind: int
    dispersion: float
    present_values: np.ndarray | None  # None for labels

    def convert_to_floats(self) -> Float[np.ndarray, " rows"]:
        """Return the values in float64, dates counted from the first. Labels give their codes."""
        floats, values = self.codes.astype(np.float64), self.present_values
        if values is None:
            return floats
        with suppress(TypeError, OverflowError):  # times of day have no difference
            if not isinstance(values[0], float | np.floating | decimal.Decimal):
                # Subtracted first, so that large integers keep their last digits.
                is_small = values.dtype.kind in "biu" and np.abs(values).max() < 2**53
                values = values if is_small else values - values.min()
            if isinstance(values[0], datetime.timedelta):
                values = values.astype("m8[us]")
            floats[self.codes >= 0] = values.astype(np.float64)
        return floats


def rank_column(
    column: RawColumn, description: str, row_labels: Sequence[Any] | None, parse_text: bool
) -> RankedColumn:
    """Rank `column`. Errors name it by `description`, and its rows by `row_labels` or by index."""
    values, row_indices, levels = column.values, np.flatnonzero(~column.is_null), column.levels
    if values.dtype == object:
        values, row_indices, levels = _read_objects(values, row_indices)
    elif values.dtype.kind in "UST":
        levels, values = np.unique(values, return_inverse=True)
        levels = levels.astype(str).tolist() if levels.dtype.kind == "S" else levels.tolist()

    def get_row_label(index: int) -> Any:
        row = int(row_indices[index])
        return row if row_labels is None else list(row_labels)[row]

    if levels is not None and parse_text and not column.is_categorical:
        try:
            parsed = parse_text_levels(levels, values, get_row_label)
        except UnparsableCellError as error:
            raise ValueError(
                f"{description} {error}. If it holds labels, pass `discrete`, or make it "
                "categorical."
            ) from None
        if parsed is not None:
            values, levels = parsed, None
    if values.dtype.kind == "c":
        raise TypeError(f"{description} must be real, but it is {values.dtype}.")
    if values.dtype.kind not in "biuO":
        values = values.astype(np.float32) if values.dtype.itemsize < 4 else values
        is_finite = np.isfinite(values)
        values, row_indices = values[is_finite], row_indices[is_finite]
    codes = np.full(len(column.is_null), -1, np.int32)
    if not len(row_indices):
        return RankedColumn(codes, 0, np.inf, None)
    sorted_values, codes[row_indices] = _sort_and_encode(values)
    if (column.is_categorical or levels is not None) and values.dtype != bool:
        return RankedColumn(codes, Kind.LABEL, np.inf, None)
    if sorted_values.dtype == object:  # dates, decimals and long integers
        is_integer = not isinstance(sorted_values[0], decimal.Decimal)
        return RankedColumn(codes, Kind.INTEGER * is_integer, np.inf, values)
    with np.errstate(all="ignore"):
        kind, dispersion = describe_spacing(
            sorted_values.view(np.int64) if sorted_values.dtype.kind in "mM" else sorted_values
        )
    return RankedColumn(codes, kind, dispersion, values)


def _is_present(item: Any) -> bool:
    if isinstance(item, list | np.ndarray):
        raise ValueError("The rows of a table must all have the same length.")
    if type(item).__hash__ is None:
        raise TypeError(
            f"A value must be a number or a label, not a {type(item).__name__}. Convert a list of "
            "records to a DataFrame."
        )
    equals_itself = item == item
    return item is not None and isinstance(equals_itself, bool | np.bool_) and bool(equals_itself)


def _read_objects(
    values: np.ndarray, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return the present values in a type that sorts, their rows, and the levels of any labels."""
    items = values.tolist()
    if set(map(type, items)) != {str}:
        items = [x.item() if isinstance(x, jax.Array) and not x.ndim else x for x in items]
        is_present = np.array([_is_present(item) for item in items], bool)
        items, row_indices = list(itertools.compress(items, is_present)), row_indices[is_present]
        items = [getattr(item, "ordinal", item) for item in items]  # of a pandas Period
    if all(isinstance(item, _ORDERED_TYPES) for item in items):
        # Python compares its own numbers exactly, however large.
        is_float = any(isinstance(item, float | complex | np.inexact) for item in items)
        is_exact_in_float = all(
            isinstance(item, numbers.Integral) and abs(int(item)) < 2**53 for item in items
        )
        return np.array(items, None if is_float or is_exact_in_float else object), row_indices, None
    levels, codes = factorize(items)
    return codes, row_indices, levels


def _sort_and_encode(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted `values`, and each row's index among the distinct values."""
    if values.dtype.kind in "iuf" and values.dtype.itemsize > 2:
        low = values.min()
        if float(values.max()) - float(low) < _MAX_COUNTING_SORT_RANGE:
            offsets = (values - low).astype(np.intp)
            if values.dtype.kind != "f" or (np.rint(values) == values).all():
                # Counting sort, for integers in a short range.
                counts = np.bincount(offsets)
                codes = (np.cumsum(counts > 0) - 1)[offsets]
                return np.repeat(np.arange(len(counts)), counts), codes
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.repeat(distinct, counts), codes
