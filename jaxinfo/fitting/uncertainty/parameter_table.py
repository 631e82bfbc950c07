"""A fit's estimates, standard errors and confidence intervals, by name."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxinfo._core import host
from jaxinfo._core.arrays import Shape, is_traced
from jaxinfo._core.host import xp
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tables.text_table import format_text_table

_MAX_PRINTED_FITS = 10  # of a batch from `vmap`


class Parameter(NamedTuple):
    """Arrays in the shape of one quantity. `low` and `high` are the bounds of its interval."""

    estimate: PyTree
    error: PyTree
    low: PyTree
    high: PyTree


class ParameterTable(Record):
    """The result of `FitResult.summary`, as a pytree. It prints as a table.

    `table[name]` has the `estimate`, `error`, `low` and `high` of one of its `parameters`.

    Attributes:
        parameters: those four arrays for each name, with any batch axes first.
        level: the confidence level of the intervals.
        result: the `FitResult`.
        covariance: of the estimates, of shape `(*batch, rows, rows)`, in the order of the rows
            that one fit prints. It is NaN wherever an error is, and None in a table that was
            stored by release 0.2.0.
    """

    parameters: dict[str, Parameter]
    level: float = static()
    result: Any
    covariance: host.Array | None = None

    def __getitem__(self, name: str) -> Parameter:
        return self.parameters[name]

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the table's columns as lists, for a DataFrame or JSON.

        Returns:
            The columns "parameter", "estimate", "error", "low" and "high". A batch has those rows
            for each fit in turn, and a first column "fit" of indices, or "group" of labels.

        Example:
            >>> data = [1.0, 3.0, 1.0, 3.0]
            >>> print(*ji.fit(ji.Normal, data).summary(data).to_dict()["parameter"])
            loc scale
        """
        fits = list(np.ndindex(np.shape(self.result.status)))
        labels = [_format_label(name, indices) for name, _, indices in self._iterate_entries()]
        columns: dict[str, list[Any]] = {}
        if fits != [()]:
            keys = map(self._get_fit_key, fits)
            name = "group" if hasattr(self.result, "groups") else "fit"
            columns[name] = [key[0] if len(key) == 1 else key for key in keys for _ in labels]
        columns["parameter"] = labels * len(fits)
        for field in Parameter._fields:
            arrays = {name: np.asarray(getattr(x, field)) for name, x in self.parameters.items()}
            columns[field] = stack_rows(self.result, arrays).ravel().tolist()
        return columns

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.result.status, jax.Array | np.ndarray):
            return super().__repr__()
        result, tail = self.result, 50 * (1 - self.level)
        fit_count = np.size(result.status)
        max_fits = fit_count if hasattr(result, "groups") else _MAX_PRINTED_FITS
        fits = list(itertools.islice(np.ndindex(np.shape(result.status)), max_fits))
        keys, parameters = list(map(self._get_fit_key, fits)), jax.device_get(self.parameters)
        rows = [["", "estimate", "std. error", f"{tail:g}%", f"{100 - tail:g}%"]]
        for name, index, indices in self._iterate_entries():
            for fit, key in zip(fits, keys, strict=True):
                cells = _format_cells(*(float(x[fit + index]) for x in parameters[name]))
                if name.rpartition(".")[2] in result.problem.fixed:
                    cells = [cells[0], "fixed", "", ""]
                rows.append([_format_label(name, key + indices), *cells])
        if fit_count > max_fits:
            footer = f"The first {max_fits} of {fit_count:,} fits are shown.\n"
        elif np.ndim(result.status):
            footer = ""
        else:
            footer = (
                f"{float(result.problem.total_weight):,.0f} rows, "
                f"AIC {float(result.aic):.1f}, BIC {float(result.bic):.1f}. "
            )
        return f"{format_text_table(rows)}\n{footer}{result.message}"

    def _get_fit_key(self, fit: Shape) -> tuple[Any, ...]:
        """Return the index of a fit in the batch, with a group's label in place of its index."""
        labels = getattr(self.result, "labels", None)
        return fit if labels is None else (*fit[:-1], labels[fit[-1]])

    def _iterate_entries(self) -> Iterator[tuple[str, Shape, tuple[Any, ...]]]:
        """Yield the name and index of each row of one fit, and the index with column names."""
        columns = self.result.column_names or ()
        for name, parameter in self.parameters.items():
            shape = np.shape(parameter.estimate)[np.ndim(self.result.status) :]
            named_axis_count = {"cov": 2, "weights": 0}.get(name.rpartition(".")[2], 1)
            axes = [
                columns if size == len(columns) > 1 and axis >= -named_axis_count else range(size)
                for axis, size in enumerate(shape, -len(shape))
            ]
            for index in np.argwhere(_get_row_mask(self.result, name, shape)).tolist():
                yield name, tuple(index), tuple(x[i] for x, i in zip(axes, index, strict=True))


def _get_row_mask(result: Any, name: str, shape: Shape) -> np.ndarray:
    """Return which entries have a row: all but the upper triangle of a family's covariance."""
    is_family = result.problem is not None and result.problem.model_fn is None
    mask = np.ones(shape, bool)
    return np.tril(mask) if is_family and name.rpartition(".")[2] == "cov" else mask


def stack_rows(result: Any, arrays: dict[str, Any], trailing_ndim: int = 0) -> host.Array:
    """Flatten the entries that have a row onto one axis, between the batch and trailing axes."""
    axis, parts = np.ndim(result.status), []
    for name, x in arrays.items():
        end = x.ndim - trailing_ndim
        indices = np.flatnonzero(_get_row_mask(result, name, x.shape[axis:end]))
        parts.append(x.reshape(*x.shape[:axis], -1, *x.shape[end:]).take(indices, axis))
    return xp.concatenate(parts, axis)


def _format_label(name: str, indices: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, indices))}]" if indices else name


def _format_cells(estimate: float, error: float, low: float, high: float) -> list[str]:
    """Use as many digits as it takes to tell the bounds apart."""
    digits = 4
    if 0 < error < abs(estimate) < math.inf:
        digits = min(max(digits, 2 + math.ceil(math.log10(abs(estimate) / error))), 12)

    def format_number(x: float, digits: int) -> str:
        return f"{x:.0f}" if 10 ** (digits - 1) <= abs(x) < 1e9 else f"{x:#.{digits}g}"

    return list(map(format_number, (estimate, error, low, high), (digits, 3, digits, digits)))
