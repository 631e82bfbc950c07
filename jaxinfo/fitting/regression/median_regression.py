"""Laplace regression, whose optimum lies on the kinks of the few targets that it fits exactly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxinfo._core.arrays import Scalar, add_axes
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._kernels.gaussian.triangular import identity_like
from jaxinfo._solver.curvature import Vector
from jaxinfo._solver.least_deviations import MIN_CURVATURE, PerTarget, minimize_deviations
from jaxinfo._solver.preconditioning import Preconditioner, clip_gap, estimate_loss_rounding
from jaxinfo._solver.problem import Iterate, Solver, Tolerances
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.data.model import unwrap_distribution
from jaxinfo.fitting.regression.information import ConditionalInformation
from jaxinfo.fitting.regression.row_model import RowLikelihood

_MAX_STEPS, _MAX_SETTLED_STEPS, _DAMPING_FACTOR = 50, 3, 10
_INNER_STEPS, _DERIVATIVE_INNER_STEPS = 25, 50
_MIN_SINGULAR_VALUE, _MAX_FINAL_STEP = 1e-5, 1e-6  # in whitened coordinates


def _compute_terms(likelihood: RowLikelihood, params: Vector) -> tuple[PerTarget, ...]:
    """Return the standardized residual, the log-scale and the weight of each target."""

    def compute_batch(d: Distribution, targets: Array, weights: Array) -> tuple[Array, ...]:
        laplace: Any = unwrap_distribution(d)
        residuals = (targets - laplace.loc) / laplace.scale
        weights = add_axes(weights, residuals.ndim - 1)
        return jnp.broadcast_arrays(residuals, jnp.log(laplace.scale), weights)

    terms = likelihood.map_rows(compute_batch, params, likelihood.sample.weights)
    return tuple(map(jnp.ravel, terms))


class _State(NamedTuple):
    params: Vector
    coordinates: Preconditioner
    damping: Scalar  # a multiple of the Fisher information


class MedianScoring(Solver):
    """Each step minimizes the loss with linearized residuals, so it can end on their kinks."""

    @property
    def fallback_step(self) -> int:
        return _MAX_STEPS

    def get_tolerances(self, problem: Any, dtype: np.dtype) -> Tolerances:
        return problem.get_tolerances(dtype)._replace(max_settled_steps=_MAX_SETTLED_STEPS)

    def init(self, problem: Any, params: Vector) -> _State:
        coordinates = Preconditioner.of(params, jnp.diag(jnp.ones_like(params)))
        return _State(params, coordinates, jnp.ones((), params.dtype))

    def get_coordinates(self, state: _State) -> Preconditioner:
        return state.coordinates

    @jax.default_matmul_precision("highest")
    def step(self, problem: Any, state: _State) -> tuple[Iterate, _State]:
        params, _, damping = state
        loss, gradient, coordinates, *_ = problem.expansion.expand(params, None)
        basis = coordinates.basis

        def compute_residuals(step: Vector) -> tuple[PerTarget, tuple[PerTarget, PerTarget]]:
            residuals, log_scales, weights = _compute_terms(problem, params + basis @ step)
            at_constant_scale = residuals * (1 + (log_scales - lax.stop_gradient(log_scales)))
            return at_constant_scale, (residuals, weights)

        jacobian, (residuals, weights) = jax.jacfwd(compute_residuals, has_aux=True)(0 * params)
        # The scale and the prior account for the rest of the gradient and of the information.
        gradient = gradient @ basis - (weights * jnp.sign(residuals)) @ jacobian
        hessian = (1 + damping) * identity_like(basis) - (weights * jacobian.T) @ jacobian
        step = minimize_deviations(residuals, jacobian, weights, gradient, hessian, _INNER_STEPS)[0]
        gap = clip_gap(problem, jnp.square(jnp.maximum(damping, 1) * step).sum() / 2, coordinates)

        rounding = estimate_loss_rounding(problem, loss, coordinates)
        is_accepted = problem.loss(candidate := params + basis @ step) < loss + rounding
        damping *= jnp.where(is_accepted, 1 / _DAMPING_FACTOR, _DAMPING_FACTOR)
        next_params = jnp.where(is_accepted, candidate, params)
        state = _State(next_params, coordinates, jnp.maximum(damping, MIN_CURVATURE))
        return Iterate(params, loss, gap, rounding), state


@jax.default_matmul_precision("highest")
def attach_median_derivatives(likelihood: RowLikelihood, optimum: Vector) -> Vector:
    """Return `optimum`, with derivatives in the arrays of `likelihood`.

    The targets that it fits exactly act as equality constraints, so the derivatives follow from
    KKT conditions. They are NaN if the optimum is not unique, or if the constraints are dependent.
    """
    detached, size = jax.tree.map(lax.stop_gradient, likelihood), len(optimum)
    basis = ConditionalInformation(detached).expand(optimum, None).coordinates.basis

    def compute_residuals(step: Vector, problem: RowLikelihood) -> PerTarget:
        return _compute_terms(problem, optimum + basis @ step)[0]

    def compute_loss(step: Vector, problem: RowLikelihood, signs: PerTarget) -> Scalar:
        residuals, log_scales, weights = _compute_terms(problem, params := optimum + basis @ step)
        return (weights * (signs * residuals + log_scales)).sum() + problem.penalty(params)

    # A solver ends near the kinks, and only the exact optimum shows which of them are active.
    origin, (residuals, _, weights) = jnp.zeros_like(optimum), _compute_terms(detached, optimum)
    jacobian = jax.jacfwd(compute_residuals)(origin, detached)
    gradient = jax.grad(compute_loss)(origin, detached, jnp.zeros_like(residuals))
    hessian = jax.hessian(compute_loss)(origin, detached, jnp.sign(residuals))
    point, final_step, signs = minimize_deviations(
        residuals, jacobian, weights, gradient, hessian, _DERIVATIVE_INNER_STEPS
    )
    is_active = (signs == 0) & (weights > 0)
    (indices,) = jnp.nonzero(is_active, size=size)
    is_used = jnp.arange(size) < is_active.sum()

    def compute_conditions(unknowns: Array, problem: RowLikelihood = likelihood) -> Array:
        step, multipliers = jnp.split(unknowns, 2)
        active, vjp = jax.vjp(lambda x: is_used * compute_residuals(x, problem)[indices], step)
        stationarity = jax.grad(compute_loss)(step, problem, signs) + vjp(multipliers)[0]
        return jnp.concatenate([stationarity, jnp.where(is_used, active, multipliers)])

    def solve(product: Callable[[Array], Array], vector: Array) -> Array:
        matrix = jax.jacfwd(product)(vector)
        is_regular = jnp.linalg.svdvals(lax.stop_gradient(matrix)).min() > _MIN_SINGULAR_VALUE
        is_valid = is_regular & (is_active.sum() <= size) & (final_step < _MAX_FINAL_STEP)
        return mask_invalid(jnp.linalg.solve(matrix, vector), is_valid)

    stationarity = compute_conditions(jnp.concatenate([point, origin]), detached)[:size]
    multipliers = jnp.linalg.lstsq(jacobian[indices].T * is_used, -stationarity)[0]
    unknowns = jnp.concatenate([point, multipliers])
    step = lax.custom_root(compute_conditions, unknowns, lambda _, x: x, solve)[:size]
    return with_tangent_of(optimum, basis @ step)
