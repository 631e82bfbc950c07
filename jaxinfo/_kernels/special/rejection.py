"""Rejection sampling for a batch of distributions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxinfo._core.tracing.varying_axes import run_while

_MAX_PROPOSALS = 400  # each must be accepted with probability 0.08 at least


def rejection_sample(
    key: PRNGKeyArray,
    propose: Callable[[PRNGKeyArray], tuple[Array, Array]],
    is_active: Bool[Array, "*shape"],
    dtype: np.dtype,
) -> Float[Array, "*shape"]:
    """`propose` returns candidates and an acceptance mask. Samples are NaN unless `is_active`."""

    def should_continue(state: tuple[Array, Array, Array]) -> Array:
        _, is_pending, count = state
        return is_pending.any() & (count < _MAX_PROPOSALS)

    def run_iteration(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        samples, is_pending, count = state
        proposals, is_accepted = propose(jax.random.fold_in(key, count))
        samples = jnp.where(is_accepted & is_pending, proposals, samples)
        return samples, is_pending & ~is_accepted, count + 1

    initial_state = jnp.full(is_active.shape, jnp.nan, dtype), is_active, jnp.int32(0)
    return run_while(should_continue, run_iteration, initial_state)[0]
