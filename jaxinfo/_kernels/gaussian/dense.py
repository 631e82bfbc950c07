"""Kernels for full covariances on an accelerator: matrix products, on blocks of components.

XLA centers the rows inside the product only if they are an argument of the program. A loop or a
slice of rows would make it store the centered rows first, which doubles the memory traffic.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import einsum
from jaxinfo._kernels import backends
from jaxinfo._kernels.gaussian import unrolled
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform, mask_infinite_points

type Whitened = Float[Array, "block rows dim"]


def _map_blocks[Result](
    function: Callable[[Whitened, slice], Result],
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
) -> list[Result]:
    """`function(whitened rows, block)` for each block of components in turn."""
    size = max(backends.GAUSSIAN_DENSE_BLOCK_ELEMENTS // rows.size, 1)
    precision = backends.get_fastest_exact_precision(jnp.result_type(rows, transform.loc))
    results: list[Result] = []
    for block in (slice(start, start + size) for start in range(0, len(transform.loc), size)):
        loc, whitener, _ = jax.tree.map(lambda x, block=block: x[block], transform)
        if results:  # without the barrier, XLA may store the intermediates of all blocks at once
            loc, results[-1] = jax.lax.optimization_barrier((loc, results[-1]))
        z = jnp.matmul(rows[None] - loc[:, None], whitener.mT, precision=precision)
        results.append(function(z, block))
    return results


def compute_distances(
    transform: WhiteningTransform, rows: Float[Array, "rows dim"]
) -> Float[Array, "components rows"]:
    """The squared Mahalanobis distance of every row to every component."""
    if rows.shape[1] <= backends.GAUSSIAN_MAX_UNROLLED_DISTANCE_DIM:
        return unrolled.compute_distances(transform, rows)
    tables = _map_blocks(lambda z, _: jnp.square(z).sum(-1), transform, rows)
    return mask_infinite_points(jnp.concatenate(tables), rows[None])


def compute_row_gradient(
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> Float[Array, "rows dim"]:
    """The gradient in `rows` of Σ weights·distances/2."""

    def compute_block(z: Whitened, block: slice) -> Array:
        assert transform.whitener is not None
        return einsum("kni,kij->nj", weights[block, :, None] * z, transform.whitener[block])

    return functools.reduce(jnp.add, _map_blocks(compute_block, transform, rows))


def compute_moments(
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> tuple[Float[Array, "components dim"], Float[Array, "components dim dim"]]:
    """Σ weight·z and Σ weight·z·zᵀ over the whitened rows z."""

    def sum_block(z: Whitened, block: slice) -> tuple[Array, Array]:
        weighted = weights[block, :, None] * z
        return weighted.sum(1), einsum("kni,knj->kij", weighted, z)

    return jax.tree.map(lambda *x: jnp.concatenate(x), *_map_blocks(sum_block, transform, rows))
