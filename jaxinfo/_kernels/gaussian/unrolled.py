"""Kernels for a few columns on an accelerator, in elementwise operations that XLA fuses."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._kernels.gaussian.whitening import WhiteningTransform


def _split_columns(rows: Float[Array, "rows dim"]) -> list[Float[Array, "1 rows"]]:
    """XLA makes one kernel of these slices, and one each of `rows[:, j]`."""
    dim = rows.shape[1]
    return [lax.slice(rows.ravel(), (j,), (rows.size,), (dim,))[None] for j in range(dim)]


def _whiten(transform: WhiteningTransform, rows: Array) -> list[Float[Array, "components rows"]]:
    loc, whitener, scale = transform
    centered = [column - loc[:, j, None] for j, column in enumerate(_split_columns(rows))]
    if whitener is None:
        return [x / scale[:, j, None] for j, x in enumerate(centered)]
    return [
        functools.reduce(jnp.add, (whitener[:, i, j, None] * centered[j] for j in range(i + 1)))
        for i in range(len(centered))
    ]


def sum_each(terms: list[Array], axis: int) -> Array:
    """The sums, stacked on a last axis. For separate reductions, XLA would store the terms."""
    zeros = [np.zeros((), x.dtype) for x in terms]
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (axis,)), -1)


def compute_distances(
    transform: WhiteningTransform, rows: Float[Array, "rows dim"]
) -> Float[Array, "components rows"]:
    """The squared Mahalanobis distance of every row to every component."""
    distances = functools.reduce(jnp.add, map(jnp.square, _whiten(transform, rows)))
    max_abs = functools.reduce(jnp.maximum, map(jnp.abs, _split_columns(rows)))
    return jnp.where(max_abs == jnp.inf, jnp.inf, distances)


def compute_row_gradient(
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> Float[Array, "rows dim"]:
    """The gradient in `rows` of Σ weights·distances/2."""
    transform, weights = lax.optimization_barrier((transform, weights))  # as in compute_moments
    _, whitener, scale = transform
    z = [weights * x for x in _whiten(transform, rows)]
    if whitener is None:
        return sum_each([x / scale[:, j, None] for j, x in enumerate(z)], 0)
    terms = [
        functools.reduce(jnp.add, (whitener[:, i, j, None] * z[i] for i in range(j, len(z))))
        for j in range(len(z))
    ]
    return sum_each(terms, 0)


def compute_moments(
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> tuple[Float[Array, "components dim"], Float[Array, "components *matrix"]]:
    """Σ weight·z and Σ weight·z·zᵀ over the whitened rows z, or Σ weight·z² without a whitener."""
    # Without the barrier, XLA would store z to share it with `compute_distances`.
    transform, weights = lax.optimization_barrier((transform, weights))
    z = _whiten(transform, rows)
    dim, is_diagonal = len(z), transform.whitener is None
    row, column = np.diag_indices(dim) if is_diagonal else np.tril_indices(dim)
    weighted = [weights * x for x in z]
    products = [weighted[i] * z[j] for i, j in zip(row, column, strict=True)]
    first, second = jnp.split(sum_each(weighted + products, 1), [dim], -1)
    if is_diagonal:
        return first, second
    indices = np.zeros((dim, dim), int)
    indices[row, column] = indices[column, row] = np.arange(len(row))
    return first, second[:, indices]
