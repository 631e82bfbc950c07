"""Location and scale statistics of weighted rows."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Data, add_axes
from jaxinfo._core.numerics.bisection import float_to_rank
from jaxinfo._core.tracing.sharding import search_cumulative_weight


def weighted_mean(data: Data, weights: Float[Array, " rows"]) -> Float[Array, "*event"]:
    """For `weights` that sum to 1. Exact for a constant column, and accurate at a large offset."""
    weights = add_axes(weights, data.ndim - 1)
    initial_mean = (weights * data).sum(0)
    return initial_mean + (weights * (data - initial_mean)).sum(0)


def compute_mean_and_std(data: Data, weights: Float[Array, " rows"]) -> tuple[Array, Array]:
    """The mean and standard deviation, even where the variance would overflow or underflow."""
    mean = weighted_mean(data, weights)
    weights = add_axes(weights, data.ndim - 1)
    deviations = jnp.where(weights > 0, data - mean, 0)
    max_deviation = jax.lax.stop_gradient(jnp.abs(deviations).max(0))
    scaled = deviations / jnp.where(max_deviation > 0, max_deviation, 1)
    scaled_variance = (weights * jnp.square(scaled)).sum(0)
    return mean, max_deviation * jnp.sqrt(jnp.where(max_deviation > 0, scaled_variance, 1))


def get_min_relative_scale(dtype: DTypeLike) -> float:
    """The minimum fitted scale, as a fraction of its column's scale: a few epsilons."""
    return max(8 * float(jnp.finfo(dtype).eps), 1e-12)


def compute_mean_and_variance(data: Data, weights: Float[Array, " rows"]) -> tuple[Array, Array]:
    """For data of unit scale. The variance is strictly positive, so it can initialize a fit."""
    mean = weighted_mean(data, weights)
    variance = (add_axes(weights, data.ndim - 1) * jnp.square(data - mean)).sum(0)
    return mean, variance + get_min_relative_scale(data.dtype) ** 2


def weighted_median(
    data: Float[Array, " rows"], weights: Float[Array, " rows"]
) -> Float[Array, ""]:
    """The midpoint of the lower and the upper weighted median."""
    keys = float_to_rank(jax.lax.stop_gradient(data))
    tolerance = 4 * jnp.finfo(weights.dtype).eps * jnp.array([-1, 1], weights.dtype)
    is_middle = (
        keys == search_cumulative_weight(keys, weights, weights.sum() / 2 + tolerance)[:, None]
    )
    medians = jnp.where(is_middle, data, -jnp.inf).max(1)
    return (medians / 2).sum()


def compute_median_and_mad(data: Data, weights: Float[Array, " rows"]) -> tuple[Array, Array]:
    """The median and the median absolute deviation, or the mean one if half of the rows tie."""
    median = weighted_median(data, weights)
    distances = jnp.abs(data - median)
    deviation = weighted_median(distances, weights)
    return median, jnp.where(deviation > 0, deviation, (weights * distances).sum())
