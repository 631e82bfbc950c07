"""The Gaussian posterior of a linear model, in float32 and whatever the rank of its design."""

import math

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float, Int

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo._kernels.gaussian.triangular import cholesky, invert_lower, triangularize
from jaxinfo._kernels.loops.items import any_over_batch
from jaxinfo._solver.curvature import compute_column_norms
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.multivariate_normal import MultivariateNormal

Design = Float[Array, "rows dim"]
PerRow = Float[Array, " rows"]
Square = Float[Array, "dim dim"]

_MIN_CHOLESKY_QR_ROWS = 10_000  # with fewer, compiling a second branch costs more than it saves


def compute_linear_posterior(
    prior: Gaussian, design: Design, residuals: PerRow, noise: Scalar | float = 1.0
) -> tuple[MultivariateNormal, Square, Scalar]:
    """For residuals ≈ design·(w − prior.loc) with `noise`, by QR and not normal equations.

    Returns:
        The posterior, a square root of its covariance, and its log-density at its mean. The last
        two stay accurate when the posterior is too ill-conditioned for `scale_tril`.
    """
    (row_count, dim), prior_root = design.shape, prior.factor().inverse

    def factorize(design: Array, prior_part: Square, residuals: Array) -> Array:
        # With the prior's rows first, the reflections for the null space do not touch the data.
        prior_rows = block_diag(prior_part, jnp.ones((1, 1), design.dtype))
        return triangularize(jnp.concatenate([prior_rows, jnp.c_[design, residuals]]).T)

    def from_all_rows() -> tuple[Array, Square]:
        design_part, prior_part, basis = _separate_null_space(design / noise, prior_root)
        return factorize(design_part, prior_part, residuals / noise), basis

    if row_count < _MIN_CHOLESKY_QR_ROWS:
        factor, basis = from_all_rows()
    else:
        upper, projected, is_accurate = _cholesky_qr(design, residuals)
        identity = jnp.eye(dim, dtype=design.dtype)
        factor, basis = lax.cond(
            any_over_batch(~is_accurate),
            from_all_rows,
            lambda: (factorize(upper / noise, prior_root, projected / noise), identity),
        )
    root = matmul(basis, invert_lower(factor[:dim, :dim]).T)
    loc = prior.as_vectors(prior.loc) + matmul(root, factor[dim, :dim])
    # Sort the columns by decreasing norm, or the smallest would be lost to rounding.
    tril = triangularize(root[:, jnp.argsort(-compute_column_norms(lax.stop_gradient(root)))])
    # The determinant of `basis` is ±1.
    log_density = jnp.log(jnp.abs(jnp.diag(factor)[:dim]) / math.sqrt(2 * math.pi)).sum()
    return MultivariateNormal.unchecked(loc=loc, scale_tril=tril), root, log_density


def _cholesky_qr(
    design: Design, residuals: PerRow
) -> tuple[Square, Float[Array, " dim"], Bool[Array, ""]]:
    """Return R and Qᵀ·residuals for design = Q·R, and whether they are accurate.

    This is CholeskyQR2, which needs only products of the rows. It fails for nearly dependent
    columns, and that shows as a first Q that is far from orthonormal.
    """
    detached, identity = lax.stop_gradient(design), jnp.eye(design.shape[1], dtype=design.dtype)
    first = cholesky(matmul(detached.T, detached))
    first = jnp.where(jnp.isfinite(first).all(), first, identity)
    basis = matmul(design, invert_lower(first).T)
    gram = matmul(basis.T, basis)
    is_accurate = jnp.linalg.norm(gram - identity) < 0.5
    second = cholesky(jnp.where(is_accurate, gram, identity))
    # A long float32 sum accumulates error, so apply one step of iterative refinement.
    coefficients = matmul(residuals, basis)
    correction = matmul(residuals - matmul(basis, coefficients), basis)
    projected = matmul(coefficients, second) + matmul(invert_lower(second), correction)
    return matmul(first, second).T, projected, is_accurate


def _separate_null_space(design: Design, prior_root: Square) -> tuple[Design, Square, Square]:
    """Return design·basis, prior_root·basis and basis, whose first columns span the null space.

    There design·basis is set to exactly 0, since its rounding error would act as information.
    The other columns of `basis` are unit vectors, so columns of different scales are not mixed.
    """
    detached = lax.stop_gradient(design)
    norms = compute_column_norms(detached)
    vectors, is_null = _find_null_space(detached / norms)
    # The first elimination is stable, and exposes the zeros. The second one pivots on the columns
    # that are smallest in units of the prior, which keeps prior_root·basis well conditioned.
    vectors, _ = _eliminate(vectors, is_null, jnp.ones_like(norms))
    vectors, pivots = _eliminate(
        vectors, is_null, compute_column_norms(lax.stop_gradient(prior_root)) / norms
    )
    is_pivot = (pivots[:, None] == jnp.arange(len(norms))) & is_null[:, None]
    basis = jnp.where(
        is_pivot.any(0),
        matmul(vectors, is_pivot.astype(design.dtype)) * (norms / norms[:, None]),
        jnp.eye(len(norms), dtype=design.dtype),
    )
    order = jnp.argsort(~is_pivot.any(0))
    basis = basis[:, order]
    product = matmul(design, basis)
    product -= jnp.where(is_pivot.any(0)[order], lax.stop_gradient(product), 0)
    # The rows take the same order, so that a reflection does not pivot on an unrelated row.
    return product, matmul(prior_root[order], basis), basis


def _find_null_space(design: Design) -> tuple[Square, Bool[Array, " dim"]]:
    """For unit-norm columns, return vectors and which of them `design` maps to rounding error."""

    def factorize(matrix: Design) -> Square:
        zeros = jnp.zeros((matrix.shape[1],) * 2, matrix.dtype)  # for fewer rows than columns
        return jnp.linalg.qr(jnp.concatenate([matrix, zeros]), mode="r")

    vectors = jnp.linalg.svd(factorize(design))[2].T
    # The SVD's own error lies along the earlier vectors. A second factorization measures it.
    upper = factorize(matmul(design, vectors))
    is_null = jnp.abs(jnp.diag(upper)) < 2 * jnp.finfo(design.dtype).eps
    invertible = jnp.where(
        is_null | is_null[:, None], jnp.eye(len(upper), dtype=upper.dtype), upper
    )
    errors = matmul(invert_lower(invertible.T).T, jnp.where(is_null[:, None], 0, upper))
    return jnp.where(is_null, vectors - matmul(vectors, errors), 0), is_null


def _eliminate(
    vectors: Square, is_null: Bool[Array, " dim"], weights: Float[Array, " dim"]
) -> tuple[Square, Int[Array, " dim"]]:
    """Gauss–Jordan elimination on the columns `is_null`, and the row of each one's pivot.

    A pivot is the entry of largest weighted magnitude. Entries that are rounding error become 0.
    """
    tolerance, indices = 4 * jnp.finfo(vectors.dtype).eps, jnp.arange(len(vectors))

    def eliminate_column(vectors: Square, index: Array) -> tuple[Square, Array]:
        column = vectors[:, index]
        pivot = jnp.argmax(jnp.abs(column) * weights)
        column /= jnp.where(is_null[index], column[pivot], 1)
        updated = vectors - jnp.outer(column, vectors[pivot])
        updated = jnp.where(indices == index, column[:, None], updated)
        return jnp.where(jnp.abs(updated) > tolerance * jnp.abs(updated).max(0), updated, 0), pivot

    return lax.scan(eliminate_column, vectors, indices)
