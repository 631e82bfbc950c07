"""L-BFGS on EM's steps, which are gradients that the complete-data information has whitened.

It needs no line search: the caller evaluates each step once, and takes EM's own step instead if
the loss rose. Steps are compared across iterations as if the whitening had not changed.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import matmul

Vector = Float[Array, " size"]

_MEMORY_SIZE = 8
_DEFAULT_SCALE, _MAX_SCALE = 2.0, 10.0  # of the initial inverse Hessian
_MIN_CURVATURE_RATIO = 0.2  # of the observed to the predicted curvature along a step


class Memory(NamedTuple):
    """The pairs (s, y) of L-BFGS, oldest first, scaled so that s·y = 1. Unused pairs are 0."""

    steps: Float[Array, "memory size"]
    gradient_deltas: Float[Array, "memory size"]
    inverse: Float[Array, "memory memory"]  # of the upper triangle of steps·changesᵀ
    last_em_step: Vector
    last_step: Vector  # 0 if it is not to be paired


def create_memory(size: int, dtype: np.dtype) -> Memory:
    pairs, vector = jnp.zeros((_MEMORY_SIZE, size), dtype), jnp.zeros(size, dtype)
    return Memory(pairs, pairs, jnp.zeros((_MEMORY_SIZE, _MEMORY_SIZE), dtype), vector, vector)


def record_pair(memory: Memory, em_step: Vector, should_keep_pairs: Bool[Array, ""]) -> Memory:
    """Add the pair of the last step, or clear the memory unless `should_keep_pairs`."""
    step, previous = memory.last_step, memory.last_em_step
    predicted, remaining = matmul(step, previous), matmul(step, em_step)
    # Powell's damping, which also lengthens the steps where the curvature is negative.
    max_remaining = (1 - _MIN_CURVATURE_RATIO) * predicted
    fraction = jnp.where(remaining > max_remaining, max_remaining / remaining, 1)
    factor = jnp.where(predicted > 0, lax.rsqrt(predicted - fraction * remaining), 0)
    gradient_delta = factor * (previous - jnp.where(predicted > 0, fraction, 0) * em_step)
    column = -matmul(memory.inverse[1:, 1:], matmul(memory.steps[1:], gradient_delta))
    inverse = jnp.pad(jnp.c_[memory.inverse[1:, 1:], column], ((0, 1), (0, 0)))
    arrays = (
        jnp.concatenate([memory.steps[1:], factor * step[None]]),
        jnp.concatenate([memory.gradient_deltas[1:], gradient_delta[None]]),
        jnp.where(np.eye(_MEMORY_SIZE, dtype=bool), 1, inverse),
    )
    steps, gradient_deltas, inverse = (jnp.where(should_keep_pairs, x, 0) for x in arrays)
    return Memory(steps, gradient_deltas, inverse, em_step, step)


def apply_inverse_hessian(memory: Memory, em_step: Vector) -> Vector:
    """The two-loop recursion as matrix products, scaled by the curvature of the last pair."""
    squared_norm = jnp.square(memory.gradient_deltas[-1]).sum()
    scale = jnp.where(squared_norm > 0, jnp.clip(1 / squared_norm, 1, _MAX_SCALE), _DEFAULT_SCALE)
    coefficients = matmul(memory.inverse, matmul(memory.steps, em_step))
    projected = scale * (em_step - matmul(coefficients, memory.gradient_deltas))
    coefficients = matmul(coefficients - matmul(memory.gradient_deltas, projected), memory.inverse)
    return projected + matmul(coefficients, memory.steps)
