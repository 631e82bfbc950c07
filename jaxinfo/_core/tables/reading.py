"""Tables and columns of pandas, polars and Arrow, read through Narwhals."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfo._core.deferred_imports import nw
from jaxinfo._core.tables.text_columns import UnparsableCellError, cast_text, parse_text_levels

_NON_TABLE_TYPES = type(None), int, float, np.ndarray, list, tuple, jax.Array


class RawColumn(NamedTuple):
    """One column on the host, in its original dtype."""

    values: np.ndarray  # of the rows that are not null
    is_null: np.ndarray
    is_categorical: bool = False
    levels: Any = None  # if not None, the distinct labels, which `values` index


def as_table(value: Any) -> Any:
    """A Narwhals DataFrame or Series, or None for anything else, such as an array or a list."""
    # Narwhals takes a tenth of a millisecond to reject these types.
    if isinstance(value, _NON_TABLE_TYPES):
        return None
    if hasattr(type(value), "collect_schema") and hasattr(type(value), "collect"):
        raise ValueError(f"a {type(value).__name__} has no rows until you call `.collect()`")
    if not hasattr(value, "__len__"):
        return None
    if nw.dependencies.is_pandas_dataframe(value) and not value.columns.is_unique:
        value = value.set_axis(range(value.shape[1]), axis=1)
    result = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    return result if isinstance(result, nw.DataFrame | nw.Series) else None


def list_columns(table: "nw.DataFrame | nw.Series") -> list[Any]:
    return [table] if isinstance(table, nw.Series) else list(table.iter_columns())


def read_column(column: "nw.Series") -> RawColumn:
    is_null = column.is_null().to_numpy().astype(bool)
    is_arrow_text = column.dtype == nw.String and column.implementation.is_pyarrow()
    # NumPy has no 128-bit integers, and Arrow cannot filter a `string_view`.
    if is_arrow_text or column.dtype in (nw.Int128, nw.UInt128):
        values = np.array(column.to_list(), object)[~is_null]
    else:
        # With its nulls, a column of integers would become floats, and lose precision.
        values = (column.drop_nulls() if is_null.any() else column).to_numpy()
    return RawColumn(values, is_null, column.dtype in (nw.Categorical, nw.Enum))


def factorize(items: list[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the distinct `items` in order of appearance, and each item's index among them."""
    indices = {item: index for index, item in enumerate(dict.fromkeys(items))}
    return list(indices), np.fromiter(map(indices.get, items), np.int32, len(items))


def read_numeric_table(table: "nw.DataFrame | nw.Series") -> np.ndarray:
    """Convert to the narrowest dtype that represents every column, with NaN for nulls."""
    columns = list_columns(table)
    arrays = list(map(read_numeric_column, columns))
    if non_numeric := [c for c, array in zip(columns, arrays, strict=True) if array is None]:
        names = [column.name for column in non_numeric]
        subject = "it is" if isinstance(table, nw.Series) else f"the columns {names} are"
        raise ValueError(f"{subject} not numeric: {_describe_non_numeric(non_numeric[0])}")
    if isinstance(table, nw.Series):
        return arrays[0]
    return np.stack(arrays).T if arrays else np.zeros(table.shape)


def _describe_non_numeric(column: "nw.Series") -> str:
    values, is_null, *_ = read_column(column)
    index = nw.maybe_get_index(column)
    row_labels = (np.flatnonzero(~is_null) if index is None else index[~is_null]).tolist()
    subject = f"column {column.name!r}" if column.name else "the column"
    try:
        if values.dtype.kind not in "mM" and not column.dtype.is_nested():
            parsed = parse_text_levels(*factorize(values.tolist()), lambda i: row_labels[i])
            values = values if parsed is None else parsed
    except UnparsableCellError as error:
        return f"{subject} {error}"
    if values.dtype.kind in "mM" or column.dtype.is_temporal():
        return f"{subject} contains dates or times. Convert them to numbers, such as elapsed days"
    is_numeric_text = column.dtype == nw.String and cast_text(values.tolist(), ["f8"]) is not None
    if is_numeric_text or values.dtype.kind in "if":
        return f"{subject} contains numbers as text. Cast it to a numeric type"
    return f"drop or encode {subject}. `fit(Categorical, ...)` takes a categorical column"


def read_numeric_column(column: "nw.Series") -> Any:
    if column.dtype.is_temporal() or column.dtype == nw.String:
        return None
    values, is_null, *_ = read_column(column)
    if values.dtype.kind in "mMUST":  # the categories of a categorical
        return None
    if values.dtype == object:  # decimals, and booleans or numbers stored as objects
        if any(isinstance(x, str | bytes) for x in values):
            return None
        try:
            values = values.astype(np.float64)
        except (TypeError, ValueError):
            return None
    if not is_null.any():
        return values
    dtype = values.dtype if values.dtype.kind in "fc" else np.float64
    filled = np.full(is_null.shape + values.shape[1:], np.nan, dtype)
    filled[~is_null] = values
    return filled
