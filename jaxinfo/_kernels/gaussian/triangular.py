"""Triangular factors of covariance matrices, accurate to rounding.

The error of a float32 Cholesky factor is epsilon times the condition number, which exceeds a small
KL. One step of iterative refinement on an exact residual corrects it, and the remaining rounding
error is returned as a `lo` part.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import matmul, pad_rank
from jaxinfo._core.numerics.compensated import matmul_residual, next_power_of_two, two_difference
from jaxinfo._kernels.loops.batches import map_over_batch

Matrix = Float[Array, "*batch dim dim"]

_MAX_SUBSTITUTION_DIM = 128


class Factor(NamedTuple):
    """A covariance as (tril + lo)(tril + lo)ᵀ."""

    tril: Matrix
    lo: Matrix
    inverse: Matrix


def diagonal(matrix: Matrix) -> Float[Array, "*batch dim"]:
    """A strided slice, unlike `jnp.diagonal`, which has no rule for explicit mesh axes."""
    flat = lax.collapse(matrix, -2)
    return lax.slice_in_dim(flat, 0, None, matrix.shape[-1] + 1, -1)


def identity_like(matrix: Matrix) -> Matrix:
    return jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)


def symmetric_part(matrix: Matrix) -> Matrix:
    return matrix / 2 + matrix.mT / 2


def _take_lower_half(matrix: Matrix) -> Matrix:
    """The lower-triangular F with F + Fᵀ = matrix."""
    return (jnp.tril(matrix) + jnp.tril(matrix, -1)) / 2


def _map_matrices(
    function: Callable[[Matrix], Matrix], matrices: Float[Array, "*batch dim _"]
) -> Matrix:
    # On the CPU, two concurrent batched LAPACK calls can deadlock on each other's threads. A call
    # on one matrix requests no thread.
    return map_over_batch(function, matrices, core_ndim=2, block_elements=1)


def _invert_by_solve(tril: Matrix) -> Matrix:
    identity = jnp.zeros_like(tril) + identity_like(tril)  # sharded like the matrix
    return lax.linalg.triangular_solve(tril, identity, left_side=True, lower=True)


def _invert_by_substitution(tril: Matrix) -> Matrix:
    """Forward substitution. The BLAS routine wakes threads that spin during the next product."""
    rows = pad_rank(jnp.arange(tril.shape[-1])[:, None], tril.ndim)

    def eliminate(j: Array, inverse: Matrix) -> Matrix:
        column = lax.dynamic_index_in_dim(tril, j, -1)
        row = lax.dynamic_index_in_dim(inverse, j, -2) / lax.dynamic_index_in_dim(column, j, -2)
        return jnp.where(rows > j, inverse - column * row, jnp.where(rows == j, row, inverse))

    return lax.fori_loop(0, rows.size, eliminate, jnp.zeros_like(tril) + identity_like(tril))


@jax.custom_jvp
def invert_lower(tril: Matrix) -> Matrix:
    if tril.shape[-1] > _MAX_SUBSTITUTION_DIM:
        return _map_matrices(_invert_by_solve, tril)
    return lax.platform_dependent(tril, cpu=_invert_by_substitution, default=_invert_by_solve)


@invert_lower.defjvp
def _invert_lower_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    inverse = invert_lower(*primals)
    return inverse, -matmul(matmul(inverse, jnp.tril(tangents[0])), inverse)


def _whiten_matrix(inverse: Matrix, matrix: Matrix) -> Matrix:
    return matmul(matmul(inverse, matrix), inverse.mT)


def _cholesky_tangent(tril: Matrix, cov_dot: Matrix) -> Matrix:
    return matmul(
        tril, _take_lower_half(_whiten_matrix(invert_lower(tril), symmetric_part(cov_dot)))
    )


@jax.custom_jvp
def cholesky(cov: Matrix) -> Matrix:
    """The unrefined Cholesky factor; NaN unless `cov` is positive definite."""
    return _map_matrices(jnp.linalg.cholesky, cov)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    tril = cholesky(*primals)
    return tril, _cholesky_tangent(tril, *tangents)


@jax.custom_jvp
def _refined_cholesky(cov: Matrix) -> tuple[Matrix, Matrix]:
    initial = cholesky(cov)
    residual = symmetric_part(matmul_residual(cov, initial, initial.mT))
    error = _whiten_matrix(invert_lower(initial), residual)
    first_order = _take_lower_half(error)
    correction = _take_lower_half(error - matmul(first_order, first_order.mT))
    return two_difference(initial, -matmul(initial, correction))


@_refined_cholesky.defjvp
def _refined_cholesky_jvp(
    primals: tuple[Matrix], tangents: tuple[Matrix]
) -> tuple[tuple[Matrix, Matrix], tuple[Matrix, Matrix]]:
    tril, lo = _refined_cholesky(*primals)
    return (tril, lo), (_cholesky_tangent(tril, *tangents), jnp.zeros_like(lo))


@jax.custom_jvp
def triangularize(root: Float[Array, "*batch dim columns"]) -> Matrix:
    """The Cholesky factor of root·rootᵀ, by QR: the product would square the conditioning."""
    tril = _map_matrices(lambda matrix: jnp.linalg.qr(matrix.mT, mode="r").mT, root)
    return tril * jnp.sign(diagonal(tril))[..., None, :]


@triangularize.defjvp
def _triangularize_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Matrix, Matrix]:
    tril = triangularize(*primals)
    inverse = invert_lower(tril)
    whitened_tangent = matmul(matmul(inverse, tangents[0]), matmul(inverse, primals[0]).mT)
    return tril, matmul(tril, _take_lower_half(whitened_tangent + whitened_tangent.mT))


def factor_from_tril(tril: Matrix) -> Factor:
    return Factor(jnp.tril(tril), jnp.zeros_like(tril), invert_lower(tril))


def factor_from_cov(cov: Matrix) -> Factor:
    tril, lo = _refined_cholesky(cov)
    return Factor(tril, lo, invert_lower(tril))


def factor_from_precision(precision: Matrix) -> Factor:
    # With the coordinates reversed, Cholesky gives the lower-triangular W in precision = WᵀW.
    flipped = _refined_cholesky(jnp.flip(precision, (-2, -1)))
    inverse, inverse_lo = (jnp.flip(part, (-2, -1)).mT for part in flipped)
    initial = invert_lower(inverse)
    # The scales cancel inside this product. They must do so before it is split by magnitude.
    scales = next_power_of_two(diagonal(initial))[..., None]
    residual = matmul_residual(identity_like(initial), inverse * scales.mT, initial / scales)
    residual -= matmul(inverse_lo, initial)
    return Factor(*two_difference(initial, lax.stop_gradient(-matmul(initial, residual))), inverse)
