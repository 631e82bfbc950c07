"""Weighted least absolute deviations with a quadratic term, by a primal-dual Newton method."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo._solver.curvature import Basis, TallMatrix, Vector, compute_whitening

PerTarget = Float[Array, " targets"]

MIN_CURVATURE = 1e-4  # lower eigenvalues of the quadratic term are raised to this
# |r| is smoothed to hypot(r, width). The widths are relative to the mean absolute residual.
_FIRST_WIDTH, _FINAL_WIDTH, _MAX_ZERO_RESIDUAL = 1e-1, 1e-9, 1e-7
_FINAL_WIDTH_STEP_FRACTION = 0.2


def minimize_deviations(
    residuals: PerTarget,
    jacobian: TallMatrix,
    weights: PerTarget,
    gradient: Vector,
    hessian: Basis,
    step_count: int,
) -> tuple[Vector, Scalar, PerTarget]:
    """Minimize weights·|residuals + jacobian·s| + gradient·s + s·hessian·s/2.

    Return s, the length of the last Newton step, and the signs of the residuals at s: 0 on a kink.
    """
    values, vectors = jnp.linalg.eigh(hessian)
    root = jnp.sqrt(jnp.maximum(values, MIN_CURVATURE))[:, None] * vectors.T

    def take_step(state: tuple[Array, Array], width: Scalar) -> tuple[tuple[Array, Array], Scalar]:
        point, duals = state
        current = residuals + matmul(jacobian, point)
        signs = current / (smoothed := jnp.hypot(current, width))
        curvatures = (jnp.square(width / smoothed) + signs * (signs - duals)).clip(0) / smoothed
        rows = jnp.sqrt(weights * curvatures)[:, None] * jacobian
        factor = compute_whitening(jnp.concatenate([rows, root]), 0)
        total = gradient + matmul(matmul(root, point), root) + matmul(weights * signs, jacobian)
        step = -matmul(factor, matmul(total, factor))
        duals = jnp.clip(signs + curvatures * matmul(jacobian, step), -1, 1)
        return (point + step, duals), jnp.linalg.norm(step)

    final_count = int(_FINAL_WIDTH_STEP_FRACTION * step_count)
    widths = np.geomspace(_FIRST_WIDTH, _FINAL_WIDTH, step_count - final_count, dtype=weights.dtype)
    unit = jnp.average(jnp.abs(residuals), weights=weights)
    unit = jnp.where(unit > 0, unit, 1)
    schedule = unit * np.pad(widths, (0, final_count), "edge")
    first = jnp.zeros_like(gradient), jnp.zeros_like(residuals)
    (point, _), lengths = lax.scan(take_step, first, schedule)
    final = residuals + matmul(jacobian, point)
    return point, lengths[-1], jnp.sign(final) * (jnp.abs(final) >= _MAX_ZERO_RESIDUAL * unit)
