"""Gaussian rows with missing values.

In whitened coordinates the missing values of a row span a subspace. Given the observed values, the
row is determined orthogonally to that subspace and standard normal along it. So one Gram–Schmidt
pass gives both the marginal density and the moments that EM needs, and no matrix is squared or
factorized for a row.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfo._core.arrays import matmul
from jaxinfo._core.numerics.special import LOG_TWO_PI, quotient
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform


class IncompleteRows(NamedTuple):
    points: Float[Array, "rows dim"]  # any finite number where a value is missing
    is_observed: Bool[Array, "rows dim"]
    missing_columns: Int[Array, "rows max_missing"]  # padded with `dim`

    @classmethod
    def from_mask(cls, points: Array, is_observed: Array, max_missing: int) -> "IncompleteRows":
        cumulative_missing = jnp.cumsum(~is_observed, 1)
        columns = (cumulative_missing[:, None] <= jnp.arange(max_missing)[:, None]).sum(-1)
        return cls(points, is_observed, columns)


class Conditional(NamedTuple):
    """A whitened row is `mean` plus a standard normal multiple of each of `free_directions`."""

    log_density: Float[Array, "batch rows"]  # of the observed values
    mean: Float[Array, "batch dim rows"]
    free_directions: Float[Array, "max_missing batch dim rows"]  # their sum, if diagonal


def condition_on_observed(transform: WhiteningTransform, rows: IncompleteRows) -> Conditional:
    """Condition on the observed values of `rows`. `transform` has one batch axis."""
    is_observed = rows.is_observed.T
    centered = jnp.where(is_observed, rows.points.T - transform.loc[..., None], 0)
    if transform.whitener is None:
        z = quotient(centered, transform.scale[..., None])
        terms = jnp.square(z) / 2 + (jnp.log(transform.scale) + LOG_TWO_PI / 2)[..., None]
        missing = jnp.broadcast_to(~is_observed, (1, *z.shape)).astype(z.dtype)
        return Conditional(-jnp.where(is_observed, terms, 0).sum(1), z, missing)

    def project_out(
        state: tuple[Array, ...], step: tuple[Array, Array]
    ) -> tuple[tuple[Array, ...], Array]:
        (z, columns, log_volume), (index, is_missing) = state, step
        column = columns[index]
        square = jnp.where(is_missing, jnp.square(column).sum(1), 1)
        direction = column * lax.rsqrt(square)[:, None]
        z, columns = (x - direction * (direction * x).sum(-2, keepdims=True) for x in (z, columns))
        return (
            z,
            columns,
            log_volume + jnp.where(is_missing, LOG_TWO_PI - jnp.log(square), 0) / 2,
        ), direction

    z, dim, missing = matmul(transform.whitener, centered), len(is_observed), rows.missing_columns.T
    whitener = jnp.broadcast_to(transform.whitener, (len(z), dim, dim))
    columns = jnp.moveaxis(jnp.take(whitener, missing, -1, mode="fill", fill_value=0), 2, 0)
    initial_state: tuple[Array, ...] = z, columns, jnp.zeros_like(z[:, 0])
    (z, _, log_volume), directions = lax.scan(
        project_out, initial_state, (jnp.arange(len(missing)), missing < dim)
    )
    return Conditional(
        transform.log_peak[:, None] + log_volume - jnp.square(z).sum(1) / 2, z, directions
    )
