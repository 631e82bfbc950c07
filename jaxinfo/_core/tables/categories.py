"""Encoding the values of a categorical column as indices into its categories."""

from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxinfo._core.deferred_imports import nw
from jaxinfo._core.tables.reading import as_table, list_columns, read_numeric_column


def _get_single_column(value: Any) -> Any:
    """Return `value` as a Narwhals Series, or None unless it is a table of one column."""
    pandas = nw.dependencies.get_pandas()
    is_bare_categorical = pandas and type(value) is pandas.Categorical
    table = as_table(pandas.Series(value) if is_bare_categorical else value)
    return columns[0] if table is not None and len(columns := list_columns(table)) == 1 else None


def read_categories(value: Any) -> tuple[Any, ...] | None:
    """Return the categories of a non-numeric categorical column, or None for any other `value`.

    They are in their declared order, or sorted if there is none.
    """
    column = _get_single_column(value)
    is_categorical = column is not None and column.dtype in (nw.Categorical, nw.Enum)
    if not is_categorical or read_numeric_column(column) is not None:
        return None
    if column.implementation.is_polars() and column.dtype != nw.Enum:
        return tuple(sorted(column.drop_nulls().unique().to_list()))
    return tuple(column.cat.get_categories().to_list())


def encode_categories(x: Any, categories: tuple[Any, ...]) -> Float[np.ndarray, "*points"]:
    """Return each value's index in `categories`, or NaN if it is missing. A number is kept.

    Raises:
        ValueError: if a value is neither a category nor a number.
    """
    if (column := _get_single_column(x)) is None:
        values = np.asarray(x, object)
    else:
        values = np.fromiter(column.to_list(), object)
        values[column.is_null().to_numpy().astype(bool)] = None
    codes = {None: np.nan} | {category: index for index, category in enumerate(categories)}
    for value in dict.fromkeys(values.flat):
        if value not in codes and not isinstance(value, Real):
            raise ValueError(
                f"`x` must be among the fitted categories {categories}, got {value!r}."
            )
    return np.array([codes.get(value, value) for value in values.flat], float).reshape(values.shape)
