"""Implicit differentiation of an optimum or a fixed point."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import matmul
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.tracing.jit import compiled, preserve_jvp_rules
from jaxinfo._solver.curvature import LinearMap, Vector, compute_column_norms
from jaxinfo._solver.descent import compute_local_coordinates
from jaxinfo._solver.preconditioning import Preconditioner
from jaxinfo._solver.problem import Problem

_KINK_RADIUS = 1e-3  # a kink within this whitened distance counts as one at the optimum
_KINK_JUMP = 0.02  # the smallest jump in the penalty's gradient that counts, relative to its norm
_KINK_GRADIENT_STEPS = 4  # a run ends up to this many gradient steps from a kink
_NEGLIGIBLE_JUMP = 1e-9
_MIN_CURVATURE = 1e-5  # relative to the Fisher information
_GOLDEN_ANGLE = 2.4  # the signs of the sines of its multiples have no short period
_DIFFERENCE_STEPS = 1e-3, 1e-2  # the longer is for a gradient that rounding makes noisy
_MAX_DIFFERENCE_ERROR = 0.25  # relative to the product with the Hessian
# Conjugate gradients: the relative residuals that end it and that it must reach, and its steps.
_FINAL_RESIDUAL_ULPS, _MAX_RESIDUAL = 30, 1e-2
_MIN_LINEAR_STEPS, _LINEAR_STEPS_PER_PARAMETER = 50, 10


def mask_derivatives(is_valid: Bool[Array, ""], value: PyTree) -> PyTree:
    """Return `value`, with NaN derivatives unless `is_valid`."""
    return with_tangent_of(value, jax.tree.map(lambda x: mask_invalid(x, is_valid), value))


def _make_direction(origin: Vector) -> Vector:
    sines = jnp.sin(_GOLDEN_ANGLE * jnp.arange(len(origin)))
    return jnp.where(sines < 0, -1, 1).astype(origin.dtype)


def _is_penalty_smooth(penalty_gradient: LinearMap, origin: Vector, gradient: Vector) -> Array:
    """Test the penalty alone, since the data term would mask the gradient jump of a weak kink."""
    offset = _KINK_RADIUS * _make_direction(origin) - _KINK_GRADIENT_STEPS * gradient
    fractions = jnp.linspace(-1, 1, 4, dtype=origin.dtype)[:, None]
    gradients = jax.vmap(penalty_gradient)(origin + fractions * offset)
    jump = jnp.abs(jnp.diff(gradients, 2, axis=0)).max(initial=0)
    return jump <= _KINK_JUMP * jnp.abs(gradients).max(initial=0) + _NEGLIGIBLE_JUMP


def _has_curvature(times_hessian: LinearMap, coordinates: Preconditioner) -> Array:
    """Return False if the Hessian is singular where the information is not, as between kinks."""
    rows = coordinates.basis / compute_column_norms(coordinates.basis.T)[:, None]
    vector = matmul(_make_direction(coordinates.shrinks), rows)
    solution = _solve_with_hessian(times_hessian, vector)
    return _MIN_CURVATURE * jnp.linalg.norm(solution) <= jnp.linalg.norm(vector)


def is_smooth(gradient: LinearMap, times_hessian: LinearMap, origin: Vector) -> Bool[Array, ""]:
    """Return whether `times_hessian` matches finite differences of `gradient`, unlike at a kink."""
    direction = _make_direction(origin)
    lengths = np.outer([1, -1], _DIFFERENCE_STEPS).reshape(-1, 1).astype(origin.dtype)
    forward, backward = jnp.split(lax.map(gradient, origin + lengths * direction) / lengths, 2)
    predicted = times_hessian(direction)
    errors = jnp.abs((forward + backward) / 2 - predicted).max(1, initial=0)
    return (errors < _MAX_DIFFERENCE_ERROR * jnp.abs(predicted).max(initial=1)).any()


@compiled()
@preserve_jvp_rules
def attach_implicit_derivatives(problem: Problem, optimum: PyTree) -> PyTree:
    """Return `optimum`, with derivatives in the arrays of `problem`. They are NaN at a kink."""
    detached, optimum = jax.tree.map(lax.stop_gradient, (problem, optimum))
    coordinates = compute_local_coordinates(detached, optimum)
    is_whitened = isinstance(coordinates, Preconditioner) and coordinates.basis.ndim == 2
    if is_whitened:
        coordinates = coordinates._replace(shrinks=jnp.ones_like(coordinates.shrinks))
    origin, unravel = ravel_pytree(problem.coordinate_system.get_origin(coordinates))

    def differentiate(function: Callable[[PyTree], Array], problem: Problem) -> LinearMap:
        move = problem.coordinate_system.move
        return jax.grad(lambda step: function(move(coordinates, unravel(step))))

    def solve(times_hessian: LinearMap, vector: Vector) -> Vector:
        return mask_invalid(_solve_with_hessian(times_hessian, vector), is_valid)

    detached_gradient = differentiate(detached.loss, detached)
    gradient, times_hessian = jax.linearize(detached_gradient, origin)
    is_valid = is_smooth(detached_gradient, times_hessian, origin)
    is_valid &= _is_penalty_smooth(differentiate(detached.penalty, detached), origin, gradient)
    if is_whitened:
        is_valid &= _has_curvature(times_hessian, coordinates)
    step = lax.custom_root(differentiate(problem.loss, problem), origin, lambda _, x: x, solve)
    # Between kinks the gradient may not depend on an input at all, and its derivative would be a
    # symbolic 0. This term carries a NaN to every input.
    inputs = [x.sum() for x in jax.tree.leaves(problem) if jnp.issubdtype(x.dtype, jnp.floating)]
    nan_term = jnp.where(is_valid, 0, jnp.nan) * sum(inputs, jnp.zeros_like(origin))
    step += with_tangent_of(jnp.zeros_like(origin), nan_term.astype(step.dtype))
    return with_tangent_of(optimum, problem.coordinate_system.move(coordinates, unravel(step)))


def _solve_conjugate_gradient(product: LinearMap, vector: Vector) -> Vector:
    """Return NaN if the iteration does not converge, which JAX's solver does not report."""
    tolerance = (_FINAL_RESIDUAL_ULPS * jnp.finfo(vector.dtype).eps) ** 2
    max_steps = _MIN_LINEAR_STEPS + _LINEAR_STEPS_PER_PARAMETER * vector.size
    size = jnp.abs(vector).max()
    target = vector / jnp.where(size > 0, size, 1)

    def should_continue(state: tuple[Array, ...]) -> Bool[Array, ""]:
        return (jnp.square(state[1]).sum() > tolerance) & (state[3] < max_steps)

    def iterate(state: tuple[Array, ...]) -> tuple[Array, Array, Array, Array]:
        result, residual, direction, steps = state
        mapped_direction, squared_residual = product(direction), jnp.square(residual).sum()
        length = squared_residual / (direction * mapped_direction).sum()
        residual -= length * mapped_direction
        next_direction = residual + jnp.square(residual).sum() / squared_residual * direction
        return result + length * direction, residual, next_direction, steps + 1

    result, residual, *_ = lax.while_loop(
        should_continue, iterate, (0 * target, target, target, jnp.int32(0))
    )
    return mask_invalid(size * result, jnp.abs(residual).max() < _MAX_RESIDUAL)


def _solve_with_hessian(times_hessian: LinearMap, vector: Vector) -> Vector:
    eps = float(jnp.finfo(vector.dtype).eps)
    # The loss is invariant along some directions, such as a shift of all logits. The ridge stops
    # rounding errors from growing there, and is negligible elsewhere in whitened coordinates.
    return lax.custom_linear_solve(
        lambda v: times_hessian(v) + eps * v, vector, _solve_conjugate_gradient, symmetric=True
    )


def attach_fixed_point_derivatives(update: Callable[[PyTree], PyTree], point: PyTree) -> PyTree:
    """Return `point`, a fixed point of `update`, differentiable in what `update` closes over."""
    flat, unravel = ravel_pytree(lax.stop_gradient(point))

    def solve(product: LinearMap, vector: Vector) -> Vector:
        return jnp.linalg.solve(jax.jacfwd(product)(vector), vector)

    def residual(flat: Vector) -> Vector:
        return ravel_pytree(update(unravel(flat)))[0] - flat

    return unravel(lax.custom_root(residual, flat, lambda _, result: result, solve))
