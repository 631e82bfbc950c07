"""Marginals, conditionals and mutual information of a Gaussian vector."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfo._core.arrays import Numbers, as_float, compute_dtype, is_traced
from jaxinfo._core.checks import broadcast_batches, mask_invalid
from jaxinfo._core.tables.labels import check_same_columns, get_column_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.gaussian import Gaussian

Indices = int | Sequence[int] | np.ndarray | jax.Array


class VectorGaussian(Gaussian):
    """A Gaussian vector. Indices of coordinates determine shapes, so they cannot be traced.

    The default methods assume independent coordinates.
    """

    def marginal(self, indices: Indices) -> Self:
        """The Gaussian of these coordinates, in this order.

        Args:
            indices: one or more distinct coordinates. They cannot be traced.

        Raises:
            ValueError: if `indices` has a duplicate, or a value that is out of range.
        """
        selected = self._read_indices(indices, "indices")
        return _compute_marginal(self, selected).with_columns(self._get_column_names(selected))

    def conditional(self, indices: Indices, values: Numbers) -> Self:
        """The Gaussian of the other coordinates, given that these have `values`.

        Args:
            indices: distinct coordinates, fewer than `dim`. They cannot be traced.
            values: of shape `(*batch, len(indices))`.

        Raises:
            ValueError: if `indices` is invalid, or the shape of `values` does not match it.
        """
        observed_indices = self._read_indices(indices, "indices")
        if len(observed_indices) == self.dim:
            raise ValueError("`indices` names every coordinate, so none is left.")
        observed_values = as_float(values, "values", self.float_type)
        observed_values = (
            observed_values[..., None]
            if np.ndim(indices) == 0 or observed_values.ndim == 0
            else observed_values
        )
        if observed_values.shape[-1] != len(observed_indices):
            raise ValueError(
                f"`values` must end in an axis of length {len(observed_indices)}, one entry per "
                f"index, but it has shape {observed_values.shape}."
            )
        broadcast_batches(values=observed_values.shape[:-1], distribution=self.batch_shape)
        check_same_columns(
            get_column_labels(values), "values", self._get_column_names(observed_indices)
        )
        remainder = self._get_column_names(
            [i for i in range(self.dim) if i not in observed_indices]
        )
        return _compute_conditional(self, observed_indices, observed_values).with_columns(remainder)

    def _get_column_names(self, indices: Sequence[int]) -> tuple[Any, ...] | None:
        return self.fitted_columns and tuple(self.fitted_columns[i] for i in indices)

    def mutual_information(
        self, first: Indices, second: Indices, *, base: Numbers | None = None
    ) -> PerBatch:
        """The mutual information between two groups of coordinates.

        Args:
            first: the indices of one group. They cannot be traced.
            second: the indices of the other, disjoint from `first`.
            base: of the logarithm; e by default.

        Returns:
            An array of shape `batch_shape`.

        Raises:
            ValueError: if the groups overlap, or an index is out of range.
        """
        first_indices, second_indices = (
            self._read_indices(first, "first"),
            self._read_indices(second, "second"),
        )
        if overlap := sorted(set(first_indices) & set(second_indices)):
            raise ValueError(f"`first` and `second` must be disjoint, but both contain {overlap}.")
        return convert_log_base(
            _compute_mutual_information(self, first_indices, second_indices), base
        )

    def _read_indices(self, indices: Indices, name: str) -> tuple[int, ...]:
        if is_traced(indices):
            raise TypeError(
                f"`{name}` determines a shape: pass Python or NumPy integers under a trace."
            )
        array = np.atleast_1d(np.asarray(indices))
        is_in_range = array.dtype.kind in "iu" and ((array >= -self.dim) & (array < self.dim)).all()
        if array.ndim > 1 or not is_in_range or len(set(array % self.dim)) < len(array):
            raise ValueError(
                f"`{name}` must be one or more distinct integers below {self.dim}, not {indices}."
            )
        return tuple((array % self.dim).tolist())

    def _select_coordinates(self, indices: tuple[int, ...]) -> Self:
        vectors = (k for k in self.parameters if self._constraints[k].event_ndim)
        return self._replace(**{k: self.parameters[k][..., np.array(indices)] for k in vectors})

    def _condition_on_leading(self, values: Points) -> Self:
        remainder = self._select_coordinates(tuple(range(values.shape[-1], self.dim)))
        return remainder.broadcast_to(jnp.broadcast_shapes(self.batch_shape, values.shape[:-1]))

    def _compute_split_information(self, count: int) -> PerBatch:
        """The mutual information between the first `count` coordinates and the others."""
        return jnp.zeros(self.batch_shape, self.float_type)


def _mask_if_invalid[Form: VectorGaussian](derived: Form, source: VectorGaussian) -> Form:
    return derived._replace(loc=mask_invalid(derived.loc, source.is_valid(), 1))


@compiled("indices")
def _compute_marginal[Form: VectorGaussian](d: Form, indices: tuple[int, ...]) -> Form:
    return _mask_if_invalid(d.cast(d.float_type)._select_coordinates(indices), d)


@compiled("observed_indices")
def _compute_conditional[Form: VectorGaussian](
    d: Form, observed_indices: tuple[int, ...], values: Points
) -> Form:
    dtype = compute_dtype(d, values)
    reordered = d.cast(dtype)._select_coordinates(
        observed_indices + tuple(i for i in range(d.dim) if i not in observed_indices)
    )
    return _mask_if_invalid(reordered._condition_on_leading(values.astype(dtype)), d)


@compiled("first", "second")
def _compute_mutual_information(
    d: VectorGaussian, first: tuple[int, ...], second: tuple[int, ...]
) -> PerBatch:
    information = (
        d.cast(d.float_type)
        ._select_coordinates(first + second)
        ._compute_split_information(len(first))
    )
    return mask_invalid(information, d.is_valid())
