"""Row and column labels of tables. Arrays pair up by position, so mismatched labels raise."""

from collections.abc import Mapping
from typing import Any

from jaxinfo._core.deferred_imports import nw
from jaxinfo._core.tables.reading import as_table


def get_axis_labels(value: Any, axis: int) -> Any:
    """Return a table's column names or row index along `axis`, or None if it has none."""
    if (table := as_table(value)) is None:
        return None
    if not -len(table.shape) <= axis < len(table.shape):
        return None
    if axis % len(table.shape) == 0:
        return nw.maybe_get_index(table)
    return tuple(value.columns if nw.dependencies.is_pandas_dataframe(value) else table.columns)


def get_column_labels(value: Any) -> tuple[Any, ...] | None:
    return get_axis_labels(value, 1)


def are_labels_equal(first: Any, second: Any) -> bool:
    are_indexes = not isinstance(first, tuple) and not isinstance(second, tuple)
    return first.equals(second) if are_indexes else tuple(first) == tuple(second)


def has_several_tables(values: Mapping[str, Any]) -> bool:
    return len(values) > 1 and sum(as_table(x) is not None for x in values.values()) > 1


def check_labels(values: Mapping[str, Any], axis: int | Mapping[str, int]) -> None:
    """Raise if `values` differ in their labels along `axis`, which may be given for each name."""
    if not has_several_tables(values):
        return
    labels_by_name = {
        k: get_axis_labels(v, axis if isinstance(axis, int) else axis[k]) for k, v in values.items()
    }
    names = [name for name, labels in labels_by_name.items() if labels is not None]
    for name in names[1:]:
        if not are_labels_equal(labels_by_name[name], labels_by_name[names[0]]):
            raise ValueError(
                f"`{names[0]}` and `{name}` have different labels, or the same in another order. "
                "Line them up with `align` or `reindex`, or pair them by position with "
                "`to_numpy()`."
            )


def check_broadcast_labels(values: Mapping[str, Any]) -> None:
    """`check_labels` for values that broadcast, whose axes align from the last."""
    if has_several_tables(values):
        for axis in (-1, -2):
            check_labels(values, axis)


def check_columns(value: Any, name: str, expected: tuple[Any, ...] | None) -> None:
    """Raise if `value` is a DataFrame whose columns differ from `expected`."""
    if expected:
        check_same_columns(get_column_labels(value), name, expected)


def check_same_columns(actual: Any, name: str, expected: tuple[Any, ...] | None) -> None:
    if expected and actual is not None and tuple(actual) != expected:
        raise ValueError(
            f"`{name}` must have the same columns, in order: {expected}, not {tuple(actual)}."
        )
