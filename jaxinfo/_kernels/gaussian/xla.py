"""Distances and moments of one block of rows, under XLA. Transforms have one batch axis."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import matmul, pad_rank
from jaxinfo._core.numerics.special import quotient
from jaxinfo._kernels.gaussian.whitening import (
    VECTOR_COLUMNS,
    WhiteningTransform,
    mask_infinite_points,
)


def get_row_width(transform: WhiteningTransform) -> int:
    """The elements that one row counts for in a block. Long products gain from larger blocks."""
    dim = transform.loc.shape[-1]
    is_long_product = transform.whitener is not None and dim >= 2 * VECTOR_COLUMNS
    return transform.loc.size // (4 if is_long_product else 1)


def whiten_columns(
    transform: WhiteningTransform, rows: Float[Array, "rows dim"]
) -> Float[Array, "components dim rows"]:
    """Every row, whitened by every component."""
    centered = rows.T[None] - transform.loc[..., None]
    if transform.whitener is None:
        return quotient(centered, transform.scale[..., None])
    return matmul(transform.whitener, centered)


def compute_distances(
    transform: WhiteningTransform, rows: Float[Array, "rows dim"]
) -> Float[Array, "components rows"]:
    """The squared Mahalanobis distance of every row to every component."""
    loc, whitener, scale = transform
    if rows.shape[-1] < VECTOR_COLUMNS:
        distances = jnp.square(whiten_columns(transform, rows)).sum(1)
    elif whitener is None:
        distances = jnp.square(quotient(rows[None] - loc[:, None], scale[:, None])).sum(2)
    else:
        distances = jnp.square(matmul(rows[None] - loc[:, None], whitener.mT)).sum(2)
    return mask_infinite_points(distances, rows[None])


def sum_moments(
    z: Float[Array, "*batch dim rows"], weights: Float[Array, "components rows"], is_diagonal: bool
) -> tuple[Float[Array, "*batch dim"], Float[Array, "*batch_and_dim dim"]]:
    """Σ weight·z, and Σ weight·z·zᵀ or its diagonal."""
    weighted = z * pad_rank(weights[:, None], z.ndim)
    return weighted.sum(-1), (weighted * z).sum(-1) if is_diagonal else matmul(weighted, z.mT)
