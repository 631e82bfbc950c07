"""The sampling covariance of one fit, and its first-order propagation through a function."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import Scalar, add_axes, matmul
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.gaussian.triangular import symmetric_part
from jaxinfo._kernels.loops.items import map_items
from jaxinfo._solver.batched_cond import cond_any
from jaxinfo._solver.implicit import is_smooth
from jaxinfo._solver.preconditioning import MeasuredProblem, Preconditioner, WhitenedCoordinates
from jaxinfo._solver.problem import Status
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.likelihood import Likelihood
from jaxinfo.fitting.mle.family import FamilyLikelihood
from jaxinfo.fitting.uncertainty.refit import Refit

Vector = Float[Array, " size"]
Matrix = Float[Array, "size size"]

_MAX_STORED_SCORES = 1 << 24
_STATUSES_WITH_ERRORS = Status.CONVERGED, Status.FLOORED, Status.UNIDENTIFIED, Status.SEPARATED
_MIN_EIGENVALUE = -1e-3  # of the Hessian at a maximum, in local coordinates
_MAX_NULL_FRACTION = 1e-2  # of a gradient, in the null space of the Hessian
_LIMIT_PROBE = 0.2  # a step, in standard errors
_MIN_LIMIT_PROBE = 0.004  # in local coordinates; a fit ends closer than this to a limit
_FLAT_STEP = 10  # in standard errors
_LARGE_STEP = 1e12  # for a direction on which no dependence is negligible
_MAX_LIMIT_SENSITIVITY = 0.1  # in standard errors, for a unit step toward a limit


class Linearization(NamedTuple):
    """A pytree, and two pytrees of its directional derivatives, on a last axis of directions."""

    value: PyTree
    jacobian: PyTree  # along the local coordinates of the fit
    limit_jacobian: PyTree  # along directions toward a limit, or in which the loss is constant


class LocalCovariance(NamedTuple):
    """In the local coordinates of a fit. `matrix` is NaN if the fit is not at a maximum."""

    matrix: Float[Array, "*batch size size"]
    null_space: Float[Array, "*batch size size"]  # of the Hessian; the other columns are 0


class Uncertainty(NamedTuple):
    params: Linearization  # of the distribution, or of the parameter vector of `fit_model`
    estimates: Linearization  # of what `standard_errors` reports
    errors: PyTree  # of `estimates`
    covariance: LocalCovariance
    data_differs: Bool[Array, "*batch"]
    has_kinks: Bool[Array, "*batch"]


def apply_chain_rule(function: Callable[[PyTree], PyTree], inner: Linearization) -> Linearization:
    """Return the linearization of `function(inner.value)`."""
    value, jvp = jax.linearize(function, inner.value)
    jvp_columns = jax.vmap(jvp, -1, -1)
    return Linearization(value, jvp_columns(inner.jacobian), jvp_columns(inner.limit_jacobian))


def compute_errors(linearization: Linearization, covariance: LocalCovariance) -> PyTree:
    """Return standard errors: NaN for what depends on a null direction or a parameter's limit."""

    def compute_error(jacobian: Array, limit_jacobian: Array) -> Array:
        jacobian = jacobian.astype(covariance.matrix.dtype)
        scale = jnp.maximum(jnp.abs(jacobian).max(-1), np.finfo(jacobian.dtype).tiny)
        jacobian = jacobian / scale[..., None]  # so that squares neither overflow nor underflow
        variance = (matmul(jacobian, covariance.matrix) * jacobian).sum(-1)
        error = scale * jnp.sqrt(jnp.maximum(variance, 0))
        null_fraction = jnp.linalg.norm(matmul(jacobian, covariance.null_space), axis=-1)
        is_bounded = jnp.abs(limit_jacobian).max(-1) <= _MAX_LIMIT_SENSITIVITY * error
        return mask_invalid(error, is_bounded & (null_fraction < _MAX_NULL_FRACTION))

    return jax.tree.map(compute_error, linearization.jacobian, linearization.limit_jacobian)


class _Curvature(NamedTuple):
    """Means over the rows, in local coordinates."""

    hessian: Matrix
    score_products: Matrix
    mixed_hessian: Matrix | None  # in a local coordinate and a parameter of `fit_model`
    data_loss: Scalar
    has_kinks: Bool[Array, ""]


@compiled("method", "handles_kinks", fast_compile=True)
def estimate_uncertainty(
    refit: Refit,
    saved: Preconditioner | None,
    status: Array,
    undetermined: Array | None,
    method: str,
    handles_kinks: bool,
) -> Uncertainty:
    """Without `handles_kinks` it compiles faster, and is valid only if `has_kinks` is False."""
    likelihood, optimum = refit.likelihood, refit.get_optimum()
    assert isinstance(likelihood, MeasuredProblem)
    system = WhitenedCoordinates(likelihood) if saved else likelihood.coordinate_system
    coordinates = saved._replace(center=optimum) if saved else system.compute(optimum)
    origin, unravel = ravel_pytree(system.get_origin(coordinates))
    has_errors = jnp.asarray(likelihood.has_standard_errors(coordinates))
    is_valid = jnp.isin(status, np.array(_STATUSES_WITH_ERRORS))
    is_at_limit = is_flagged = jnp.zeros_like(origin, bool)
    if undetermined is not None and undetermined.shape == origin.shape:
        is_flagged = undetermined
    limits: PyTree
    if isinstance(likelihood, FamilyLikelihood):
        is_at_limit, limits = _find_limits(likelihood, optimum, is_flagged, status)
        is_valid &= has_errors

    # The curvature at a limit is lost to rounding, so those coordinates are held constant.
    step_mask = ~is_at_limit
    if isinstance(coordinates, Preconditioner):
        basis = jnp.where(add_axes(is_at_limit, coordinates.basis.ndim - 1), 0, coordinates.basis)
        coordinates = coordinates._replace(basis=basis, shrinks=jnp.ones_like(origin))
        step_mask = jnp.ones_like(step_mask)

    def apply_step(step: Vector) -> PyTree:
        return system.move(coordinates, unravel(jnp.where(step_mask, step, 0)))

    curvature = _compute_curvature(likelihood, apply_step, origin, method, handles_kinks)
    eigenvalues, eigenvectors = jnp.linalg.eigh(curvature.hessian)
    is_null = eigenvalues < 100 * np.finfo(origin.dtype).eps
    matrix = inverse = matmul(eigenvectors * jnp.where(is_null, 0, 1 / eigenvalues), eigenvectors.T)
    if method == "sandwich":
        matrix = matmul(matmul(inverse, curvature.score_products), inverse)
    data_differs = refit.has_different_data(curvature.data_loss)
    is_valid &= (eigenvalues.min() > _MIN_EIGENVALUE) & ~data_differs
    is_valid &= ~curvature.has_kinks | (likelihood.log_prior is None)
    matrix = mask_invalid(matrix / refit.total_weight, is_valid, 2)
    covariance = LocalCovariance(matrix, eigenvectors * is_null)

    jacobian = jax.jacfwd(apply_step)(origin)
    if not isinstance(likelihood, FamilyLikelihood):
        is_diverging = is_flagged & (status == Status.SEPARATED.value)
        limits = _find_flat_directions(jacobian, inverse, curvature, refit.total_weight)
        limits = jnp.where(has_errors, 0, limits) + _LARGE_STEP * jnp.diag(is_diverging)
    local = Linearization(optimum, jacobian, limits)
    estimates = apply_chain_rule(likelihood.get_estimates, local)
    errors = compute_errors(estimates, covariance)
    if not isinstance(likelihood, FamilyLikelihood):
        errors = mask_invalid(errors, has_errors)
    params = apply_chain_rule(likelihood.to_user_params, local)
    return Uncertainty(params, estimates, errors, covariance, data_differs, curvature.has_kinks)


def _compute_curvature(
    likelihood: Likelihood,
    apply_step: Callable[[Vector], PyTree],
    origin: Vector,
    method: str,
    handles_kinks: bool,
) -> _Curvature:
    weights = likelihood.sample.weights
    stores_scores = len(origin) * len(weights) <= _MAX_STORED_SCORES
    is_family = isinstance(likelihood, FamilyLikelihood)
    zero_offset = None if is_family else 0 * origin
    # A user's function can have a kink that no primitive reveals, as a norm has.
    tests_kinks = likelihood.may_have_kinks or not is_family or likelihood.log_prior is not None
    # The tests for kinks evaluate the loss away from `origin`.
    expanded = None if tests_kinks else likelihood.expand_log_probs(apply_step, origin)

    def compute_loss(step: Vector, offset: Vector | None = None) -> tuple[Scalar, Array]:
        params = apply_step(step) if offset is None else apply_step(step) + offset
        log_probs = likelihood.log_probs(params) if expanded is None else expanded(step)
        return likelihood.penalty(params) - weighted_sum(log_probs, weights), log_probs

    def compute_gradient(step: Vector) -> Vector:
        return jax.grad(compute_loss, has_aux=True)(step)[0]

    compute_gradients = jax.grad(compute_loss, (0, 1), has_aux=True)
    (_, log_probs), jvp = jax.linearize(lambda step: compute_gradients(step, zero_offset), origin)

    def compute_columns(direction: Vector) -> tuple[tuple[Array, Array | None], Array]:
        hessian_columns, scores = jvp(direction)
        if stores_scores:
            return hessian_columns, scores
        vjp = jax.vjp(lambda step: compute_loss(step)[1], origin)[1]
        return hessian_columns, vjp(weights * scores)[0]

    identity = jnp.eye(len(origin), dtype=origin.dtype)
    (hessian, mixed_hessian), columns = map_items(compute_columns, identity, on_cpu=8)
    score_products = _sum_outer_products(columns, weights) if stores_scores else columns
    has_kinks = jnp.zeros((), bool)
    if tests_kinks:
        has_kinks = ~is_smooth(compute_gradient, lambda v: matmul(hessian, v), origin)
    if tests_kinks and handles_kinks:

        def replace_hessian() -> Matrix:
            if method == "fisher":
                return score_products
            row_count = likelihood.sample.total_weight
            return _compute_secant_hessian(compute_gradient, origin, score_products, row_count)

        hessian = cond_any(has_kinks, replace_hessian, hessian)
    data_loss = -weighted_sum(log_probs, weights)
    return _Curvature(hessian, score_products, mixed_hessian, data_loss, has_kinks)


def _sum_outer_products(
    scores: Float[Array, "size rows"], weights: Float[Array, " rows"]
) -> Matrix:
    if len(scores) == 1:
        # XLA's CPU back end miscompiles this product from 4,096 rows on (jaxlib 0.11.2 to 0.12.2).
        return (weights * jnp.square(scores[0])).sum().reshape(1, 1)
    return matmul(scores * weights, scores.T)


def _find_limits(
    likelihood: FamilyLikelihood, optimum: Distribution, is_flagged: Array, status: Array
) -> tuple[Bool[Array, " size"], Distribution]:
    """Return which of a family's coordinates are at a limit, and for each a tangent toward it.

    A family's coordinates fold at a limit such as `df = inf`, which makes it a regular optimum. So
    opposite steps along such a coordinate change the parameters in the same direction.
    """
    free, unravel = ravel_pytree(optimum.unconstrain())
    radius = jnp.maximum(_LIMIT_PROBE * lax.rsqrt(likelihood.sample.total_weight), _MIN_LIMIT_PROBE)
    identity = jnp.eye(len(free), dtype=free.dtype)

    def compute_change(step: Vector) -> Vector:
        return ravel_pytree(likelihood.displace(optimum, unravel(step)).unconstrain())[0] - free

    changes = jax.vmap(compute_change)(radius * jnp.concatenate([identity, -identity]))
    forward, backward = jnp.split(changes, 2)
    even, odd = (jnp.abs(x).max(1) for x in (forward + backward, forward - backward))
    is_folded = even > odd + 16 * np.finfo(free.dtype).eps * (1 + jnp.abs(free).max())
    is_converged = status == Status.CONVERGED.value
    axes = identity * is_flagged * jnp.where(is_converged, 1, _LARGE_STEP)
    directions = jnp.where(is_folded[:, None], (forward + backward) / even[:, None], axes)
    jvp = jax.linearize(lambda x: optimum.constrain(unravel(x)), free)[1]
    return is_folded | (is_flagged & is_converged), jax.vmap(jvp, 0, -1)(directions)


def _find_flat_directions(
    basis: Matrix, inverse_hessian: Matrix, curvature: _Curvature, row_count: Scalar
) -> Matrix:
    """Return for each parameter a change that does not affect the loss, as a column.

    It is a step of `_FLAT_STEP` standard errors, less the step along `basis` that has the same
    effect on the gradient. So it is 0 for a parameter that is identified.
    """
    assert curvature.mixed_hessian is not None
    solved = matmul(basis, inverse_hessian)
    errors = jnp.sqrt(jnp.abs((solved * basis).sum(1)) / row_count)
    projection = jnp.eye(len(basis), dtype=basis.dtype) - matmul(solved, curvature.mixed_hessian)
    return projection * jnp.where(errors > 0, _FLAT_STEP * errors, _LARGE_STEP)


def _compute_secant_hessian(
    compute_gradient: Callable[[Vector], Vector],
    origin: Vector,
    score_products: Matrix,
    row_count: Scalar,
) -> Matrix:
    """Difference the gradient across many kinks. Prefer `score_products` if within noise."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(score_products)
    is_positive, width = eigenvalues > 1e-6 * eigenvalues.max(), 1.5 * row_count ** (-1 / 3)
    roots = jnp.sqrt(jnp.where(is_positive, eigenvalues, 1))
    basis, root = eigenvectors * is_positive / roots, eigenvectors * roots
    points = origin + width * jnp.concatenate([basis.T, -basis.T])
    forward, backward = jnp.split(lax.map(compute_gradient, points), 2)
    secant = symmetric_part(matmul(forward - backward, basis)) / (2 * width)
    is_noise = (jnp.abs(jnp.diag(secant) - is_positive) < 3.5 * (row_count * width) ** -0.5).all()
    return jnp.where(is_noise, score_products, matmul(matmul(root, secant), root.T))
