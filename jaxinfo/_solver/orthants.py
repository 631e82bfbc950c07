"""L1 terms of a penalty, which scoring handles by restricting each step to one orthant."""

import jax
import jax.numpy as jnp

from jaxinfo._solver.curvature import Loss, Vector

_OFFSETS = [[1e-12], [-1e-12], [4e-12]]  # the points at which one-sided derivatives are evaluated
_MAX_ONE_SIDED_CHANGE = 0.01  # of the derivative, relative to its jump at a kink


def find_orthant(penalty: Loss, params: Vector, data_gradient: Vector) -> tuple[Vector, Vector]:
    """Return the minimum-norm subgradient of the loss, and the orthant of the next step.

    The orthant is NaN for a parameter with no kink at 0, and 0 for one that stays on its kink.
    """
    offsets = jnp.array(_OFFSETS, params.dtype)
    points = [jnp.where(params == 0, offsets[:2], params), offsets * jnp.ones_like(params)]
    above, below, right, left, further = jax.vmap(jax.grad(penalty))(jnp.concatenate(points))
    # Unlike a steep but smooth penalty, a kink has a constant derivative on each side.
    has_kink = jnp.abs(further - right) < _MAX_ONE_SIDED_CHANGE * (right - left)
    above, below = data_gradient + above, data_gradient + below
    subgradient = jnp.clip(0, jnp.minimum(below, above), above)
    sign = jnp.sign(jnp.where(params == 0, -subgradient, params))
    return subgradient, jnp.where(has_kink & ((params != 0) | (above > below)), sign, jnp.nan)


def project_onto_orthant(params: Vector, orthant: Vector | None) -> Vector:
    return params if orthant is None else jnp.where(params * orthant <= 0, 0, params)
