"""The immutable pytree base class of distributions. Its leaves share the batch axes."""

from typing import Any, Self

import jax
from jaxtyping import PyTree

from jaxinfo._core.pytrees.flax_state import pending_classes, register_pending_classes
from jaxinfo._core.tracing.export import register_for_export


class _ColumnNames:
    """Column names in a pytree's auxiliary data. None compares equal to any names."""

    def __init__(self, names: tuple[Any, ...] | None):
        self.names = names

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ColumnNames) and (
            self.names is None or other.names is None or self.names == other.names
        )

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return repr(self.names)


class PyTreeNode:
    """Every subclass is a pytree whose children are named attributes.

    Unflattening skips `__init__`, so a constructor may check and convert its arguments while
    JAX still passes gradients, axis specifications and placeholders through the same class.
    """

    _child_names: tuple[str, ...]
    _static: tuple[tuple[str, Any], ...]
    _columns = _ColumnNames(None)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )
        register_for_export(
            cls,
            lambda structure: (*structure[:2], structure[2].names),
            lambda fields: (*fields[:2], _ColumnNames(fields[2])),
        )
        pending_classes.append(cls)
        register_pending_classes()

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # Flax may be imported after the last distribution was built. Before it looks up the type
        # of x, it calls `isinstance(x, tuple)`, which reads this attribute.
        if pending_classes:
            register_pending_classes()
        return type(self)

    def _store(self, children: dict[str, PyTree], **static: Any) -> None:
        vars(self).update(children, _child_names=tuple(children), _static=tuple(static.items()))
        vars(self).update(static)

    @property
    def parameters(self) -> dict[str, PyTree]:
        """The children by name, as stored."""
        return {name: vars(self)[name] for name in self._child_names}

    def _flatten(self) -> tuple[list[PyTree], Any]:
        return list(self.parameters.values()), (self._child_names, self._static, self._columns)

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], Any]:
        children, structure = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, self._child_names)
        return list(zip(keys, children, strict=True)), structure

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        names, static, *columns = structure
        node = object.__new__(cls)
        if columns and columns[0].names is not None:
            vars(node)["_columns"] = columns[0]
        node._store(dict(zip(names, children, strict=True)), **dict(static))
        return node

    @classmethod
    def unchecked(cls, **children: PyTree) -> Self:
        """Build from leaves that are already arrays of one batch shape, with no checks."""
        return cls._unflatten((tuple(children), ()), children.values())

    def _replace(self, **changes: PyTree) -> Self:
        children = self.parameters | changes
        return self._unflatten((tuple(children), self._static, self._columns), children.values())

    def with_static(self, **changes: Any) -> Self:
        """Return a copy with the static fields in `changes` replaced."""
        static = tuple((dict(self._static) | changes).items())
        return self._unflatten((self._child_names, static, self._columns), self.parameters.values())

    @property
    def fitted_columns(self) -> tuple[Any, ...] | None:
        """The column names of the table that this was fitted to, which later tables must match."""
        return self._columns.names

    def with_columns(self, names: tuple[Any, ...] | None) -> Self:
        """Return a copy whose `fitted_columns` are `names`. None accepts any table."""
        structure = self._child_names, self._static, _ColumnNames(names)
        return self._unflatten(structure, self.parameters.values())

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: build a new one.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __repr__(self) -> str:
        fields = (*self.parameters.items(), *self._static)
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in fields)})"
