"""The affine map from a Gaussian to the standard one.

The Cholesky factor is inverted once, so that whitening is a matrix product and not a triangular
solve. Points are centered before they are multiplied.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import einsum, matmul
from jaxinfo._core.numerics.special import LOG_TWO_PI, quotient

VECTOR_COLUMNS = 16  # a shorter row cannot fill a vector register


class WhiteningTransform(NamedTuple):
    """z = whitener·(x − loc) for each Gaussian of a batch, or (x − loc)/scale if it is diagonal."""

    loc: Float[Array, "*batch dim"]
    whitener: Float[Array, "*batch dim dim"] | None  # lower triangular; None if diagonal
    scale: Float[Array, "*batch dim"]  # the diagonal of the Cholesky factor

    @property
    def log_peak(self) -> Float[Array, "*batch"]:
        """The log-density at `loc`."""
        return -jnp.log(self.scale).sum(-1) - self.loc.shape[-1] * LOG_TWO_PI / 2


def flatten_batch(transform: WhiteningTransform) -> WhiteningTransform:
    """Reshape to one batch axis. A whitener without batch axes stays shared."""
    loc, whitener, scale = transform
    dim = loc.shape[-1]
    if whitener is not None and whitener.ndim > 2:
        whitener = jnp.broadcast_to(whitener, (*loc.shape, dim)).reshape(-1, dim, dim)
    scale = jnp.broadcast_to(scale, loc.shape)
    return WhiteningTransform(loc.reshape(-1, dim), whitener, scale.reshape(-1, dim))


def apply_elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)` without a last axis of size 1, which slows a CPU's loops fivefold."""
    if any(x.shape[-1:] != (1,) for x in arrays):
        return function(*arrays)
    return function(*(x[..., 0] for x in arrays))[..., None]


def whiten(
    transform: WhiteningTransform, x: Float[Array, "*#points dim"]
) -> Float[Array, "*#points dim"]:
    if transform.whitener is None:
        return apply_elementwise(
            lambda x, loc, scale: quotient(x - loc, scale), x, transform.loc, transform.scale
        )
    return einsum("...ij,...j->...i", transform.whitener, x - transform.loc)


def compute_squared_distance(
    transform: WhiteningTransform, x: Float[Array, "*#points dim"]
) -> Float[Array, "*#points"]:
    """The squared Mahalanobis distance, with `x` broadcast against the batch."""
    return mask_infinite_points(jnp.square(whiten(transform, x)).sum(-1), x)


def mask_infinite_points(distances: Array, x: Float[Array, "*#points dim"]) -> Array:
    """Set `distances` to inf where `x` is infinite, since a matrix product gives NaN there."""
    magnitudes, dim = jnp.abs(lax.stop_gradient(x)), x.shape[-1]
    if dim < VECTOR_COLUMNS:  # a CPU computes this product several times as fast as a maximum
        norms = matmul(magnitudes, np.full(dim, 0.5 / dim, x.dtype))
    else:
        norms = magnitudes.max(-1)
    return jnp.where(norms == jnp.inf, jnp.inf, distances)
