"""Kernels for diagonal covariances on an accelerator. XLA fuses each into one reduction."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._kernels import backends
from jaxinfo._kernels.gaussian.unrolled import sum_each
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform


def _whiten(transform: WhiteningTransform, rows: Array) -> Float[Array, "components rows dim"]:
    return (rows[None] - transform.loc[:, None]) * (1 / transform.scale)[:, None]


def _split_columns(columns: Float[Array, "dim count"]) -> list[Float[Array, "group count"]]:
    """At most `GAUSSIAN_UNROLLED_TERMS` groups of equal size. The last is padded with zeros."""
    size = math.ceil(len(columns) / backends.GAUSSIAN_UNROLLED_TERMS)
    padded = jnp.pad(columns, ((0, -len(columns) % size), (0, 0)))
    return jnp.split(padded, len(padded) // size)


def compute_distances(
    transform: WhiteningTransform, rows: Float[Array, "rows dim"]
) -> Float[Array, "components rows"]:
    """The squared Mahalanobis distance of every row to every component."""
    if len(transform.loc) < backends.GAUSSIAN_MIN_TRANSPOSED_COMPONENTS:
        return jnp.square(_whiten(transform, rows)).sum(-1)
    # XLA's reduction takes about 25 instructions a term, so most of the sum is written out.
    columns = lax.optimization_barrier(rows.T)
    groups = (_split_columns(x) for x in (columns, transform.loc.T, 1 / transform.scale.T))
    terms = (
        jnp.square((x[:, None] - loc[..., None]) * inverse_scale[..., None])
        for x, loc, inverse_scale in zip(*groups, strict=True)
    )
    return functools.reduce(jnp.add, terms).sum(0)


def compute_row_gradient(
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> Float[Array, "rows dim"]:
    """The gradient in `rows` of Σ weights·distances/2."""
    transform, weights = lax.optimization_barrier((transform, weights))  # as in compute_moments
    return (weights[..., None] * _whiten(transform, rows) * (1 / transform.scale)[:, None]).sum(0)


def compute_moments(
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> tuple[Float[Array, "components dim"], Float[Array, "components dim"]]:
    """Σ weight·z and Σ weight·z² over the whitened rows z."""
    # Without the barrier, XLA would store z to share it with `compute_distances`.
    transform, weights = lax.optimization_barrier((transform, weights))
    z = _whiten(transform, rows)
    weighted = weights[..., None] * z
    sums = sum_each([weighted, weighted * z], 1)
    return sums[..., 0], sums[..., 1]
