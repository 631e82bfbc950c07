"""Bisection over integers, and an order-preserving map from floats to integer ranks.

Bisection over the ranks reaches a float of any magnitude in as many steps as it has bits. Subnormal
numbers, which a CPU flushes to 0, have rank 0.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxinfo._core.tracing.varying_axes import run_steps

Ranks = Int[Array, "*#shape"]


def float_to_rank(x: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """0 for 0, ±1 for the smallest normal numbers, and so on up to ±inf."""
    bits = lax.bitcast_convert_type(jnp.abs(x), f"int{8 * x.dtype.itemsize}")
    magnitude = jnp.maximum(bits - ((1 << jnp.finfo(x.dtype).nmant) - 1), 0)
    return jnp.where(x < 0, -magnitude, magnitude)


def rank_to_float(rank: Int[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    magnitude = lax.bitcast_convert_type(jnp.abs(rank) + ((1 << jnp.finfo(dtype).nmant) - 1), dtype)
    return jnp.where(rank == 0, 0, jnp.where(rank < 0, -magnitude, magnitude))


def compute_midpoint(low: Ranks, high: Ranks) -> Ranks:
    """⌊(low + high)/2⌋, without overflow."""
    return (low & high) + ((low ^ high) >> 1)


def halve_bracket(low: Ranks, high: Ranks, is_lower: Bool[Array, "*#shape"]) -> tuple[Ranks, Ranks]:
    """Return the lower half of the bracket where `is_lower`, and elsewhere the upper half."""
    middle = compute_midpoint(low, high)
    return (
        jnp.where(is_lower, low, jnp.minimum(middle + 1, high)),
        jnp.where(is_lower, middle, high),
    )


def bisect(
    predicate: Callable[[Ranks], Bool[Array, "*#shape"]], low: Ranks, high: Ranks, step_count: int
) -> Ranks:
    """Return the least integer in [low, high] at which a monotone `predicate` holds, or `high`."""

    def halve(_: Array, bracket: tuple[Ranks, Ranks]) -> tuple[Ranks, Ranks]:
        return halve_bracket(*bracket, predicate(compute_midpoint(*bracket)))

    return run_steps(step_count, halve, (low, high))[1]
