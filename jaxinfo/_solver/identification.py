"""Detecting parameters that are unidentified or that diverge."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo._solver.curvature import MIN_DIVISOR, Basis, Loss, TallMatrix, Vector

Flags = Bool[Array, " size"]

_MAX_PROBED_PARAMETERS = 512
# Increases of the loss at a probe, relative to the prediction of its quadratic model:
_ASYMPTOTE_RANGE = -0.05, 1e-3  # the loss tends to a limit
_MIN_OPPOSITE_INCREASE = 0.1  # on the other side of such a limit
_CONVEX_RANGE = 1e-3, 10.0  # the quadratic model holds roughly
_REGULAR_RANGE = 1 / 3, 3.0  # it holds well, so no parameter is probed separately
_LINEAR_PENALTY_WEIGHT = 1e-2  # of a penalty's gradient, as a substitute for zero curvature
_EIGENVALUE_ROUNDING_ULPS = 10
_RANK_TOLERANCE_EXPONENT = 0.8  # of the dtype's epsilon
_MAX_NULL_COMPONENT_ERROR = 0.01


def normalize_matrix_rows(matrix: TallMatrix) -> TallMatrix:
    return matrix / jnp.maximum(jnp.abs(matrix).max(1, keepdims=True), MIN_DIVISOR)


def compute_penalty_root(penalty: Loss, center: Vector) -> TallMatrix:
    """Return rows whose Gram matrix is the absolute value of the Hessian of `penalty`."""
    gradient, jvp = jax.linearize(jax.grad(penalty), center)
    hessian = jax.vmap(jvp)(jnp.eye(len(center), dtype=center.dtype))
    diagonal = jnp.abs(jnp.diag(hessian))
    scales = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
    values, vectors = jnp.linalg.eigh(hessian / scales / scales[:, None])
    values = jnp.abs(values)
    rounding = _EIGENVALUE_ROUNDING_ULPS * jnp.finfo(values.dtype).eps * values.max()
    values = jnp.where(values > rounding, values, 0)
    linear = jnp.diag(jnp.where(diagonal > 0, 0, _LINEAR_PENALTY_WEIGHT * gradient))
    return jnp.concatenate([(vectors * jnp.sqrt(values)).T * scales, linear])


class NullSpace(NamedTuple):
    directions: Basis  # orthonormal rows that span the null space, among rows of zeros
    is_flat: Flags  # the parameters with a component in them
    min_singular_value: Scalar  # the smallest singular value of the other directions
    basis: Basis  # whitens those, with a column of zeros for each null direction

    @property
    def null_count(self) -> Array:
        return self.directions.any(1).sum()


def get_rank_tolerance(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) ** _RANK_TOLERANCE_EXPONENT


def find_null_space(root: TallMatrix) -> NullSpace:
    """Return the null space of `root`, whose columns have norms of at most about 1."""
    size, tolerance = root.shape[1], get_rank_tolerance(root.dtype)
    root = jnp.pad(jnp.nan_to_num(root), ((0, max(size - len(root), 0)), (0, 0)))
    _, singular_values, directions = jnp.linalg.svd(jnp.linalg.qr(root, mode="r"))
    is_null = singular_values < tolerance
    singular_values = jnp.where(is_null, jnp.inf, singular_values)
    null = jnp.where(is_null[:, None], directions, 0)
    min_singular_value = singular_values.min(initial=1)
    error = jnp.minimum(tolerance / min_singular_value, _MAX_NULL_COMPONENT_ERROR)
    is_flat = jnp.linalg.norm(null, axis=0) > error
    return NullSpace(null, is_flat, min_singular_value, directions.T / singular_values)


def find_joint_null_space(jacobian: TallMatrix, prior_root: TallMatrix) -> NullSpace:
    """Return the null space common to both matrices, regardless of the scale of `prior_root`."""
    return find_null_space(jnp.concatenate([jacobian, normalize_matrix_rows(prior_root)]))


def remove_null_space(null_space: NullSpace, norms: Vector) -> Basis:
    """Return `null_space.basis` in unscaled parameters, orthogonal there to the null space.

    Steps then have no component in the null space, even if `norms` change between them.
    """
    null = normalize_matrix_rows(null_space.directions * null_space.is_flat / norms)
    directions = jnp.linalg.svd(null)[2] * (jnp.arange(len(norms)) < null_space.null_count)[:, None]
    directions *= null_space.is_flat
    basis = null_space.basis / norms[:, None]
    return basis - matmul(directions.T, matmul(directions, basis))


def project_out(directions: Basis, norms: Vector, basis: Basis) -> Basis:
    """Return `basis` without its components along `directions`, in units of 1 / `norms`."""
    jvp = matmul(directions.T, matmul(directions, norms[:, None] * basis))
    return basis - jvp / norms[:, None]


def _is_within(values: Array, bounds: tuple[Any, Any]) -> Array:
    return (values > bounds[0]) & (values < bounds[1])


def is_quadratic(loss: Loss, center: Vector, basis: Basis, radius: Scalar) -> Bool[Array, ""]:
    """Whether the loss increases as predicted at a whitened `radius` along all columns at once."""
    # Unequal weights, since equal ones would cancel in the columns (1, 1) and (1, -1).
    weights = np.random.default_rng(0).normal(size=len(center)).astype(center.dtype) * basis.any(0)
    step = radius * matmul(basis, weights / jnp.maximum(jnp.linalg.norm(weights), MIN_DIVISOR))
    losses = lax.map(loss, center + jnp.array([[0], [1], [-1]]) * step)
    return _is_within((losses[1] + losses[2] - 2 * losses[0]) / radius**2, _REGULAR_RANGE)


def find_unbounded(
    loss: Loss,
    center: Vector,
    basis: Basis | Vector,
    radius: Scalar,
    rounding: Scalar,
    is_saturated: Flags,
) -> Flags:
    """Return the parameters that diverge, from the loss at a whitened `radius` on either side.

    The loss of a diverging parameter is constant on one side. If the path to infinity is curved,
    both probes leave it, and the loss is far above its quadratic model. That also happens in a
    curved valley with a finite minimum, so it counts only for a parameter that `is_saturated`.
    """
    size = len(center)
    largest = jnp.abs(basis).reshape(size, -1).max(1)
    relative_errors = largest / (1 + jnp.abs(center))
    probed_indices = lax.top_k(relative_errors, min(size, _MAX_PROBED_PARAMETERS))[1]

    def evaluate_probe(signed_index: Array) -> Scalar:
        index, sign = signed_index
        if basis.ndim == 1:
            direction = jnp.where(jnp.arange(size) == index, basis, 0)
        else:  # the other parameters follow, so that the loss increases least
            row = basis[index] / jnp.maximum(largest[index], MIN_DIVISOR)
            direction = matmul(basis, row / jnp.maximum(jnp.linalg.norm(row), 1))
        return loss(center + sign * radius * direction)

    indices = jnp.concatenate([probed_indices[:1], probed_indices, probed_indices])
    signs = np.repeat(np.int32([0, 1, -1]), [1, len(probed_indices), len(probed_indices)])
    with jax.default_matmul_precision("highest"):
        losses = lax.map(evaluate_probe, (indices, signs))
    increases = (losses[1:] - losses[0]).reshape(2, -1) / (radius**2 / 2)
    is_constant = _is_within(
        increases, (_ASYMPTOTE_RANGE[0], _ASYMPTOTE_RANGE[1] + rounding / radius**2)
    )
    is_one_sided = (is_constant & ~(increases[::-1] < _MIN_OPPOSITE_INCREASE)).any(0)
    is_curved = is_saturated[probed_indices] & ~_is_within(increases, _CONVEX_RANGE).any(0)
    is_curved &= ~(increases < _ASYMPTOTE_RANGE[0]).any(0)
    is_unbounded = jnp.zeros_like(center, bool).at[probed_indices].set(is_one_sided | is_curved)
    return is_unbounded & (largest > 0)
