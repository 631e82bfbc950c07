"""Helpers for periodic densities, such as those of angles."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from jaxinfo.distributions.base import Distribution

_PERIOD_TOLERANCE = 1e-5  # relative, for the rounding of an interval's bounds


def compute_center(d: Distribution) -> Array:
    """The midpoint of finite bounds. It has no derivative."""
    low, high = d._bounds()
    return lax.stop_gradient(jnp.asarray(low / 2 + high / 2, d.float_type))


def wrap_around(x: Array | float, center: Array, period: Array | float) -> Array:
    """The point that is equivalent to `x` and within half a period of `center`."""
    return x + period * jnp.round((center - x) / period)


def is_within_period(low: ArrayLike, high: ArrayLike, period: ArrayLike) -> Bool[Array, "..."]:
    """Whether the interval is at most one period long."""
    return jnp.subtract(high, low) <= jnp.multiply(period, 1 + _PERIOD_TOLERANCE)


def stack_circular_moments(angle: Array) -> Array:
    """`Distribution._circular_moments` of a point at this angle, in [−π, π], from the center."""
    return jnp.stack([jnp.sin(angle), jnp.cos(angle), angle**2, angle**3, angle**4])
