"""Passing a DataFrame to a model that reads its columns by name."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import is_nested_list, read_numbers
from jaxinfo._core.tables.labels import get_column_labels
from jaxinfo._core.tables.reading import as_table


@jax.tree_util.register_pytree_with_keys_class
class NamedColumns:
    """A table's columns: `x["a"]` is an array, `x[["a", "b"]]` a matrix, `len(x)` the row count."""

    def __init__(self, columns: dict[str, Any]):
        self._columns = columns

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, list) and key and all(isinstance(name, str) for name in key):
            return jnp.stack([self[name] for name in key], axis=1)
        if not isinstance(key, str):
            raise TypeError(f"`model_fn` must index this DataFrame by column name, got {key!r}.")
        return self._get_column(key)

    def _get_column(self, name: str) -> Array:
        return self._columns[name]

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        children = [(jax.tree_util.DictKey(name), x) for name, x in self._columns.items()]
        return children, tuple(self._columns)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: Any) -> "NamedColumns":
        return cls(dict(zip(names, children, strict=True)))


@jax.tree_util.register_static
class _ColumnRecorder(NamedColumns):
    """Records the columns of `frame` that a model reads, and gives it zeros for them."""

    def __init__(self, frame: Any, keeps_integers: bool):
        super().__init__({})
        self._table, self._keeps_integers, self.is_used = as_table(frame), keeps_integers, False

    def _get_column(self, name: str) -> Array:
        self.is_used = True
        if name not in self._table.columns:
            raise KeyError(f"`inputs` has no column {name!r}, only {self._table.columns}.")
        self._columns[name] = self._table.get_column(name).to_native()
        return _make_placeholder(self._columns[name], f"inputs[{name!r}]", self._keeps_integers)

    def __len__(self) -> int:
        return len(self._table)

    def get_used_columns(self) -> NamedColumns:
        return NamedColumns(self._columns)


def _make_placeholder(value: Any, name: str, keeps_integers: bool) -> Array:
    array = read_numbers(value, name)
    return jnp.zeros(array.shape, int if keeps_integers and array.dtype.kind in "iu" else float)


def select_named_columns(call: Callable[[PyTree], Any], inputs: PyTree) -> PyTree:
    """Replace each DataFrame in `inputs` by the columns that `call(inputs)` reads by name.

    If it reads none, `inputs` is returned as it is, and its DataFrames become matrices later.
    Columns that are not read may have any values, such as text or missing values.
    """
    leaves, structure = jax.tree.flatten(inputs, is_leaf=is_nested_list)
    frames = {i: x for i, x in enumerate(leaves) if get_column_labels(x) is not None}
    if not frames:
        return inputs

    def record_columns(keeps_integers: bool) -> PyTree:
        recorders = {i: _ColumnRecorder(x, keeps_integers) for i, x in frames.items()}

        def call_with_placeholders() -> None:
            parts = (
                recorders[i] if i in frames else _make_placeholder(x, "inputs", keeps_integers)
                for i, x in enumerate(leaves)
            )
            call(jax.tree.unflatten(structure, parts))

        try:
            jax.eval_shape(call_with_placeholders)
        except Exception:
            # Otherwise the model expects a matrix, or fails again when it is traced with one.
            if any(x.is_used for x in recorders.values()):
                raise
        used = {i: x.get_used_columns() for i, x in recorders.items() if x.is_used}
        return jax.tree.unflatten(structure, [used.get(i, x) for i, x in enumerate(leaves)])

    with suppress(TypeError):  # the model may reject integers
        return record_columns(keeps_integers=True)
    return record_columns(keeps_integers=False)
