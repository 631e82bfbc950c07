"""The rows and weights of a fit: read on the host, then sanitized in the compiled program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxinfo._core.arrays import (
    Data,
    Numbers,
    RowWeights,
    Scalar,
    add_axes,
    compute_dtype,
    is_traced,
    read_float,
    read_numbers,
    upcast_half,
)
from jaxinfo._core.checks import describe_index, find_first_index, find_invalid
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.deferred_checks import report_if
from jaxinfo._core.pytrees.record import Record
from jaxinfo._core.resolution import check_support_bounds, get_active_row_mask, read_samples
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._core.tracing.padding import can_pad, get_padded_size, pad_last_axis, repeat_rows
from jaxinfo._core.tracing.sharding import take_rows
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.modified import get_family_name
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.gaussian import Gaussian

_weight_constraint = Constraint("finite and at least 0", lambda w: ~((w >= 0) & (w < np.inf)))


class RawSample(Record):
    """Unvalidated rows. Those after the first `count` are padding, copied from the first ones."""

    rows: PyTree
    weights: Float[Any, "*groups rows"] | None
    count: Int[Any, "*groups"]

    def pad_to(self, size: int) -> "RawSample":
        weights = None if self.weights is None else pad_last_axis(self.weights, size)
        return RawSample(
            jax.tree.map(lambda x: repeat_rows(x, size), self.rows), weights, self.count
        )

    def get_row_weights(self) -> RowWeights:
        """Return unvalidated weights: the user's, or else 1 for each row and 0 for padding."""
        size = len(jax.tree.leaves(self.rows)[0])
        return (jnp.arange(size) < self.count) * 1.0 if self.weights is None else self.weights

    def get_active_mask(self) -> Any:
        """Return the mask of unpadded rows with positive weight, if the weights are concrete."""
        return get_active_row_mask(None if self.weights is None else self.weights[: self.count])

    def get_padded_size(self) -> int:
        leaves = jax.tree.leaves(self.rows)
        width = max(1, sum(x.size for x in leaves) // len(leaves[0]))
        return get_padded_size(len(leaves[0]), width) if can_pad(self) else len(leaves[0])


class Sample(Record):
    """Rows that are all valid operands, and weights that sum to 1."""

    rows: PyTree
    weights: RowWeights
    total_weight: Scalar
    is_invalid: Bool[Array, ""]

    def with_counts(self, counts: RowWeights) -> "Sample":
        total, is_invalid = counts.sum(), self.is_invalid | ~(counts > 0).any()
        return replace(self, weights=counts / total, total_weight=total, is_invalid=is_invalid)


def sanitize_sample(
    raw: RawSample,
    is_valid: Bool[Array, " rows"],
    dtype: DTypeLike,
    should_keep: Callable[[Sample], Bool[Array, " rows"]] | None = None,
) -> Sample:
    """Replace each row of weight 0 with a copy of an active row, since 0 times NaN is NaN.

    Rows selected by `should_keep` are not replaced, so that the gradient with respect to their
    weights is correct. For the replaced rows that gradient is 0.
    """
    if raw.weights is None:
        # The barrier prevents slow row-by-row constant folding in XLA.
        count = lax.optimization_barrier(raw.count)
        weights = jnp.where(jnp.arange(len(is_valid)) < count, 1 / count.astype(dtype), 0)
        return Sample(raw.rows, weights, count.astype(dtype), ~is_valid.all())
    weights, is_active = raw.weights.astype(dtype), raw.weights > 0
    is_invalid = (is_active & ~is_valid).any() | ~are_valid_weights(weights)

    def keep_rows(is_kept: Array) -> Sample:
        def replace_rows(x: Array) -> Array:
            placeholder = take_rows(lax.stop_gradient(x), is_active.argmax()).astype(x.dtype)
            return jnp.where(add_axes(is_kept, x.ndim - 1), x, placeholder)

        rows = jax.tree.map(replace_rows, raw.rows)
        safe_weights = jnp.where(is_kept, weights, lax.stop_gradient(weights))
        return Sample(rows, safe_weights / safe_weights.sum(), safe_weights.sum(), is_invalid)

    return keep_rows(
        is_active | (is_valid & should_keep(keep_rows(is_valid))) if should_keep else is_active
    )


def report_if_invalid(sample: Sample, report: Callable[[], None]) -> None:
    """Call `report` if the sample is invalid, or traced: it can still check concrete inputs."""
    if is_traced(sample.is_invalid):
        report()
    else:
        report_if(sample.is_invalid, report)


def read_weights(weights: Numbers | None, row_count: int, dtype: DTypeLike) -> RowWeights | None:
    array = None if weights is None else read_float(weights, "weights", dtype)
    if array is not None and array.shape != (row_count,):
        raise ValueError(
            f"`weights` must have shape ({row_count},), one per row, not {array.shape}."
        )
    return array


def _are_all_zero(weights: RowWeights) -> Bool[Array, ""]:
    return (weights == 0).all()


def check_weights(weights: RowWeights | None, source: Numbers) -> None:
    if weights is not None:
        _weight_constraint.check(weights, "weights", source)
        if find_invalid(_are_all_zero, weights) is not None:
            raise ValueError("`weights` are all 0, so there is nothing to fit.")


def are_valid_weights(weights: RowWeights) -> Bool[Array, ""]:
    return _weight_constraint.is_satisfied(weights).all() & (weights > 0).any()


def read_data(
    value: Numbers, weights: Numbers | None, row_ndim: int, family: str, name: str = "data"
) -> RawSample:
    """Read `value` with rows on the first axis. A scalar family accepts a single column."""
    shape = read_numbers(value, name).shape
    is_single_column = row_ndim == 0 and shape[1:] == (1,)
    if len(shape) != 1 + row_ndim and not is_single_column:
        expected, hint = ("(rows, columns)", "data[:, None] is one column")
        if row_ndim == 0:
            expected, hint = "(rows,)", "several columns need a family of vectors"
        raise ValueError(
            f"`{name}` for {family} must have shape {expected}, not {shape}: {hint}, and jax.vmap "
            "fits many data sets."
        )
    if 0 in shape:
        raise ValueError(f"`{name}` is empty: its shape is {shape}, with rows on the first axis.")
    check_labels({name: value, "weights": weights}, 0)
    row_weights = read_weights(weights, shape[0], compute_dtype(value))
    data = read_samples(value, name, len(shape) - 1, weights=row_weights)
    if can_pad(data):
        data = np.asarray(data)
    return RawSample(
        upcast_half(data[:, 0] if is_single_column else data), row_weights, np.int32(shape[0])
    )


def is_missing(values: Array, weights: RowWeights | None) -> Array:
    return _mask_inactive_rows(~jnp.isfinite(values), weights)


def _mask_inactive_rows(flags: Array, weights: RowWeights | None) -> Array:
    return flags if weights is None else flags & add_axes(weights > 0, flags.ndim - 1)


def is_out_of_support(template: Distribution, data: Data, weights: RowWeights | None) -> Array:
    invalid = ~jnp.isfinite(data)
    outside = ~fit_hooks.can_fit(template, data)
    invalid |= add_axes(
        outside & ~invalid.any(tuple(range(outside.ndim, data.ndim))), data.ndim - outside.ndim
    )
    return _mask_inactive_rows(invalid, weights)


def check_data(template: Distribution, raw: RawSample, source: Numbers, name: str = "data") -> None:
    if (invalid := find_invalid(is_out_of_support, template, raw.rows, raw.weights)) is None:
        return
    check_support_bounds(source, name, template.open_bounds, raw.get_active_mask())
    invalid, values = invalid[: raw.count], np.asarray(raw.rows)[: raw.count]
    missing = invalid & ~np.isfinite(values)
    invalid = missing if missing.any() else invalid
    index = find_first_index(invalid)
    row_count = int(invalid.reshape(len(invalid), -1).any(1).sum())
    zeros = f" ({row_count} zeros)" if row_count > 1 and not values[invalid].any() else ""
    requirement = "finite" if missing.any() else fit_hooks.traits(template).data_must_be
    location = describe_index(index if np.ndim(source) == len(index) else (*index, 0), source)
    can_marginalize = np.isnan(values[index]) and isinstance(template, Gaussian)
    hint = 'pass missing="marginalize" or ' if can_marginalize else ""
    raise ValueError(
        f"`{name}` for {get_family_name(template)} must be {requirement}, but{location} it is "
        f"{values[index]:.6g}. Rows affected: {row_count}{zeros}. Drop them, or in `fit` {hint}"
        "give them weight 0."
    )
