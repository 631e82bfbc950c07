"""Conversion of user samples to `Columns`, with validation."""

import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import ShapeDtypeStruct

from jaxinfo._core.arrays import compute_dtype, is_traced, read_numbers
from jaxinfo._core.checks import check_choice
from jaxinfo._core.deferred_imports import nw
from jaxinfo._core.host import Array
from jaxinfo._core.tables.labels import check_labels, get_axis_labels, get_column_labels
from jaxinfo._core.tables.reading import RawColumn, as_table, list_columns, read_column
from jaxinfo.estimate._data.callback import InvalidDataError
from jaxinfo.estimate._data.columns import Columns, Kind, select_rows
from jaxinfo.estimate._data.ranking import rank_column

# Rows on the first axis: an array, a list or a table, of numbers or of labels.
Samples = Any
Missing = Literal["raise", "drop"]
# Whether the columns are labels, for all or for each. None means that it is inferred.
Discrete = bool | Sequence[bool | None] | None


class TracedColumns(NamedTuple):
    """A traced array, and the arguments with which a host callback will `read_columns` of it."""

    array: Array
    name: str
    discrete: Discrete
    missing: Missing
    with_values: bool

    @property
    def row_count(self) -> int:
        return len(self.array)

    @property
    def width(self) -> int:
        return self.array.size // self.row_count

    @property
    def dtype(self) -> np.dtype:
        return compute_dtype(self.array)


AnyColumns = Columns | TracedColumns


def as_concrete(columns: AnyColumns) -> Columns:
    """Read any `TracedColumns`. Only an estimator that `run_estimator` runs can call this."""
    return columns if isinstance(columns, Columns) else read_concrete_columns(*columns)


def get_result_type(*variables: AnyColumns, shape: tuple[int, ...] = ()) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.result_type(*(variable.dtype for variable in variables)))


def check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) not in (1, 2) or shape[0] < 2 or 0 in shape:
        raise ValueError(
            f"`{name}` must have shape (rows,) or (rows, columns), with at least 2 rows and a "
            f"column, not {shape}. Samples go on the first axis; jax.vmap takes many data sets."
        )


def check_paired(**samples: Samples) -> None:
    """Check that `samples` have equal row counts and row labels."""
    given = {name: value for name, value in samples.items() if value is not None}
    lengths = {k: v.shape[0] if hasattr(v, "shape") else len(v) for k, v in given.items()}
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
        raise ValueError(f"Samples go on the first axis and must pair up, but {listing} rows.")
    check_labels(given, 0)


def read_columns(
    value: Samples,
    name: str,
    discrete: Discrete = None,
    missing: Missing = "raise",
    with_values: bool = False,
) -> AnyColumns:
    """With missing="drop", a missing value has the code −1."""
    check_choice(missing, "missing", ("raise", "drop"))
    if not is_traced(value):
        return read_concrete_columns(value, name, discrete, missing, with_values)
    array = read_numbers(value, name)
    check_shape(array.shape, name)
    columns = TracedColumns(array, name, discrete, missing, with_values)
    apply_discrete_flags(np.zeros(columns.width, np.int8), discrete, name)
    return columns


def read_concrete_columns(
    value: Samples, name: str, discrete: Discrete, missing: Missing, with_values: bool
) -> Columns:
    if hasattr(value, "tocsc"):
        raise TypeError(
            f"`{name}` is sparse. `mutual_information_scores` and `select_features` take a sparse "
            "table; here, pass `.toarray()`."
        )
    parts, names = split_columns(value, name), get_column_labels(value)
    declared_kinds = apply_discrete_flags(np.zeros(len(parts), np.int8), discrete, name)
    is_declared_label = declared_kinds == Kind.LABEL
    row_labels, ranked = get_axis_labels(value, 0), []
    for index, part in enumerate(parts):
        label = f", column {names[index] if names else index!r}," if names or len(parts) > 1 else ""
        if not label and (series_name := getattr(value, "name", None)):
            label = f", column {series_name!r},"
        description = f"`{name}`{label}"
        ranked.append(rank_column(part, description, row_labels, not is_declared_label[index]))
        if missing == "raise":
            _check_no_missing(ranked[-1].codes < 0, row_labels, description)
    codes, kinds, dispersion, _ = zip(*ranked, strict=True)
    return Columns(
        np.stack(codes),
        apply_discrete_flags(np.array(kinds, np.int8), discrete, name),
        np.array(dispersion, np.float32),
        compute_dtype([part.values for part in parts]),
        np.array([column.convert_to_floats() for column in ranked]) if with_values else None,
    )


def apply_discrete_flags(kind: Array, discrete: Discrete, name: str) -> Array:
    """Return the `Kind` flags `kind`, overridden by the user's `discrete` argument."""
    if discrete is None:
        return kind
    flags = np.asarray(discrete, object)
    are_flags = all(isinstance(x, bool | np.bool_ | None) for x in flags.flat)
    if not are_flags or flags.shape not in ((), kind.shape):
        raise ValueError(
            f"`discrete` must give `{name}` True, False or None, or one of those for each of its "
            f"{len(kind)} columns, not {discrete!r}."
        )
    is_label, is_measurement = flags == True, flags == False  # noqa: E712
    if (is_measurement & (kind == Kind.LABEL)).any():
        raise ValueError(
            f"`discrete` is False for text or categories in `{name}`, which must be labels."
        )
    kind = np.where(is_measurement, kind & ~Kind.LABEL | Kind.MEASUREMENT, kind)
    return np.where(is_label, Kind.LABEL, kind).astype(np.int8)


def broadcast_discrete(discrete: Any, names: Sequence[str]) -> Sequence[Discrete]:
    if isinstance(discrete, bool | np.bool_ | None):
        return [discrete] * len(names)  # type: ignore[list-item]
    if not isinstance(discrete, list | tuple) or len(discrete) != len(names):
        listing = ", ".join(f"`{name}`" for name in names)
        raise ValueError(f"`discrete` must have an entry for each of {listing}, not {discrete!r}.")
    return discrete


def read_paired(
    discrete: Any = None, missing: Missing = "raise", **samples: Samples
) -> list[AnyColumns]:
    """Read each of `samples`. If one is named `given`, all keep their values for regression."""
    flags = broadcast_discrete(discrete, list(samples))
    variables = [
        read_columns(value, name, flag, missing, "given" in samples)
        for (name, value), flag in zip(samples.items(), flags, strict=True)
    ]
    check_paired(**samples)
    return variables


def require_complete_rows(variables: Sequence[AnyColumns], min_rows: int = 2) -> list[Columns]:
    """Return the concrete `variables` at their complete rows, of which `min_rows` are required."""
    complete_variables = drop_incomplete_rows(*map(as_concrete, variables))
    if (row_count := complete_variables[0].row_count) < min_rows:
        raise InvalidDataError(
            f'With missing="drop", {row_count} rows are complete, but {min_rows} are needed.'
        )
    return complete_variables


def drop_incomplete_rows(*variables: Columns) -> list[Columns]:
    """Return `variables` at the rows in which no value is missing."""
    is_complete = np.all([(variable.codes >= 0).all(0) for variable in variables], 0)
    if is_complete.all():
        return list(variables)
    return [select_rows(variable, np.flatnonzero(is_complete)) for variable in variables]


def split_columns(value: Samples, name: str) -> list[RawColumn]:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        value = pandas.Series(value)
    try:
        table = as_table(value)
    except ValueError as error:
        raise ValueError(f"`{name}` must be a table in memory, but {error}.") from None
    if table is not None:
        check_shape(table.shape, name)
        return list(map(_read_table_column, list_columns(table)))
    # NumPy would turn a list's numbers into text, if it also held text.
    array = np.asarray(value, object if isinstance(value, list | tuple) else None)
    check_shape(array.shape, name)
    if array.dtype.names:
        raise TypeError(f"`{name}` is a structured array. Convert it to a DataFrame.")
    is_masked = value.mask if isinstance(value, np.ma.MaskedArray) else False
    columns, masks = (
        np.ascontiguousarray(np.broadcast_to(x, array.shape).reshape(len(array), -1).T)
        for x in (array, is_masked)
    )
    return [RawColumn(x[~mask], mask) for x, mask in zip(columns, masks, strict=True)]


def _read_table_column(column: "nw.Series") -> RawColumn:
    """Factorize pandas text with pandas, which is many times faster than a Python loop."""
    native, pandas = column.to_native(), nw.dependencies.get_pandas()
    if not nw.dependencies.is_pandas_series(native):
        return read_column(column)
    if pandas.api.types.infer_dtype(getattr(native.dtype, "categories", native)) != "string":
        return read_column(column)
    codes, levels = native.factorize()
    return RawColumn(codes[codes >= 0], codes < 0, native.dtype == "category", levels)


def _check_no_missing(is_missing: np.ndarray, row_labels: Any, description: str) -> None:
    if is_missing.any():
        row = int(is_missing.argmax())
        label = row if row_labels is None else list(row_labels)[row]
        raise InvalidDataError(
            f"{description} has a missing or infinite value at row {label!r}. "
            f"Rows affected: {is_missing.sum()}. "
            'Drop or impute them. The estimators of mutual information take missing="drop".'
        )
