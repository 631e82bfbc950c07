"""The Gaussian with a full covariance matrix."""

import math
from collections.abc import Callable
from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, einsum, matmul, pad_rank, upcast_half
from jaxinfo._core.checks import get_single_option
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.numerics.moments import compute_mean_and_variance
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.gaussian import triangular
from jaxinfo._kernels.gaussian.missing_values import IncompleteRows, condition_on_observed
from jaxinfo._kernels.gaussian.triangular import Factor, Matrix, cholesky, diagonal
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform, flatten_batch
from jaxinfo._kernels.loops.blocks import map_rows
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._shared.vector_gaussian import VectorGaussian
from jaxinfo.distributions.base import PerBatch, PerCoordinate, Points, diagonal_matrix


@compiled()
def _is_not_positive_definite(matrix: Matrix) -> Bool[Array, "*batch"]:
    matrix = upcast_half(matrix)
    stddevs = jnp.sqrt(jnp.abs(diagonal(matrix)))
    is_asymmetric = jnp.abs(matrix - matrix.mT) > 1e-3 * stddevs[..., None] * stddevs[..., None, :]
    is_factorizable = (diagonal(cholesky(matrix)) > 0).all(-1)
    has_nan = jnp.isnan(matrix).any((-2, -1))
    return (is_asymmetric | jnp.isinf(matrix)).any((-2, -1)) | ~(is_factorizable | has_nan)


@compiled()
def _is_not_lower_factor(matrix: Matrix) -> Bool[Array, "*batch"]:
    is_invalid = (jnp.abs(jnp.triu(matrix, 1)) > 0) | jnp.isinf(matrix)
    return is_invalid.any((-2, -1)) | (diagonal(matrix) <= 0).any(-1)


def _is_lower_factor(matrix: Matrix) -> Bool[Array, "*batch"]:
    # One sum covers the upper triangle, inf and NaN, since inf·0 is NaN.
    upper = pad_rank(1 - jnp.tri(matrix.shape[-1], dtype=matrix.dtype), matrix.ndim)
    return ((jnp.abs(matrix) * upper).sum((-2, -1)) == 0) & (diagonal(matrix) > 0).all(-1)


def _unconstrain_tril(tril: Matrix) -> Matrix:
    return jnp.tril(tril, -1) + diagonal_matrix(jnp.log(diagonal(tril)))


def _constrain_tril(raw: Matrix) -> Matrix:
    return jnp.tril(raw, -1) + diagonal_matrix(jnp.exp(diagonal(raw)))


def _compute_gram(matrix: Float[Array, "*batch dim _"]) -> Matrix:
    return matmul(matrix, matrix.mT)


_positive_definite = Constraint(
    "symmetric and positive definite",
    _is_not_positive_definite,
    lambda matrix: _unconstrain_tril(cholesky(matrix)),
    lambda free, _: _compute_gram(_constrain_tril(free)),
    event_ndim=2,
    dimension=lambda dim: dim * (dim + 1) // 2,
    advice="A Cholesky factor goes in `scale_tril`, and standard deviations in `DiagonalNormal`.",
)
_lower_factor = Constraint(
    "lower triangular with a positive diagonal",
    _is_not_lower_factor,
    _unconstrain_tril,
    lambda free, _: _constrain_tril(free),
    event_ndim=2,
    dimension=lambda dim: dim * (dim + 1) // 2,
    advice="Transpose an upper factor; a covariance goes in `cov`.",
    fast_check=_is_lower_factor,
)


class MultivariateNormal(VectorGaussian, builtin=True):
    """The density exp(−(x − loc)ᵀ cov⁻¹ (x − loc)/2) / √det(2π·cov).

    Pass one of the three matrices, of shape `(*batch, dim, dim)`. One of shape `(dim, dim)` is
    shared by the batch. All three are available as attributes.

    Args:
        loc: the mean, of shape `(*batch, dim)`.
        cov: the covariance.
        scale_tril: its lower Cholesky factor.
        precision: its inverse.

    Raises:
        ValueError: if the matrix violates its constraint, or does not match `loc` in size.

    Example:
        >>> d = ji.MultivariateNormal([0.0, 0.0], [[4.0, 0.0], [0.0, 1.0]])
        >>> print(f"{d.mahalanobis([6.0, 4.0]):.1f}")
        5.0
    """

    _constraints = {
        "loc": constraints.real.vector(),
        "cov": _positive_definite,
        "scale_tril": _lower_factor,
        "precision": _positive_definite,
    }

    def __init__(
        self,
        loc: Numbers,
        cov: Numbers = None,
        *,
        scale_tril: Numbers = None,
        precision: Numbers = None,
    ):
        name, matrix = get_single_option(cov=cov, scale_tril=scale_tril, precision=precision)
        self._set_parameters(loc=loc, **{name: matrix})
        if self.parameters[name].shape[-1] != self.dim:
            raise ValueError(
                f"`loc` has {self.dim} coordinates, but `{name}` has shape "
                f"{self.parameters[name].shape}."
            )

    @property
    def cov(self) -> Matrix:
        """The covariance matrix."""
        return self._get_matrix("cov", type(self)._cov)

    @property
    def scale_tril(self) -> Matrix:
        """The lower Cholesky factor of the covariance."""
        return self._get_matrix("scale_tril", type(self)._scale_tril)

    @property
    def precision(self) -> Matrix:
        """The inverse of the covariance."""
        return self._get_matrix("precision", type(self)._precision)

    @property
    def _form(self) -> str:
        return self._child_names[1]

    def _get_matrix(self, form: str, formula: Callable[..., Matrix]) -> Matrix:
        if form == self._form:
            return self.parameters[form]
        matrix = self.parameters[self._form]
        centered = self._replace(loc=jnp.zeros(matrix.shape[:-1], self.float_type))
        return evaluate_formula(centered, formula, 2)

    def _cov(self) -> Matrix:
        return self.parameters["cov"] if self._form == "cov" else _compute_gram(self._scale_tril())

    def _scale_tril(self) -> Matrix:
        return self.factor().tril

    def _precision(self) -> Matrix:
        return _compute_gram(self.factor().inverse.mT)

    def factor(self) -> Factor:
        factorize = {
            "cov": triangular.factor_from_cov,
            "scale_tril": triangular.factor_from_tril,
            "precision": triangular.factor_from_precision,
        }
        return factorize[self._form](self.parameters[self._form])

    def get_whitening_transform(self) -> WhiteningTransform:
        factor = self.factor()
        return WhiteningTransform(self.loc, factor.inverse, diagonal(factor.tril))

    def unwhiten(self, z: Float[Array, "*points dim"]) -> Points:
        return self.loc + einsum("...ij,...j->...i", self._scale_tril(), z)

    def _marginal_log_prob(self, x: Points) -> Float[Array, "*points"]:
        def score_rows(rows: Array, transform: WhiteningTransform) -> Array:
            is_observed = ~jnp.isnan(rows)
            incomplete = IncompleteRows.from_mask(
                jnp.where(jnp.isfinite(rows), rows, 0), is_observed, self.dim
            )
            log_densities = condition_on_observed(
                flatten_batch(transform), incomplete
            ).log_density.T
            log_densities = jnp.where(
                jnp.isinf(rows).any(1, keepdims=True), -jnp.inf, log_densities
            )
            return jnp.where(is_observed.any(1, keepdims=True), log_densities, 0)

        transform, batch = self.get_whitening_transform(), self.batch_shape
        outer = x.shape[: max(x.ndim - 1 - len(batch), 0)]
        if x.size and math.prod(outer) == math.prod(x.shape[:-1]):  # every row under every element
            score_block = partial(score_rows, transform=transform)
            log_densities = map_rows(score_block, x.reshape(-1, self.dim), self.loc.size * self.dim)
            return log_densities.reshape((*outer, *batch))
        return jnp.vectorize(
            lambda row, *parts: score_rows(row[None], WhiteningTransform(*parts))[0, 0],
            signature="(d),(d),(d,d),(d)->()",
        )(x, *transform)

    def _covariance(self) -> Matrix:
        return jnp.broadcast_to(self._cov(), (*self.loc.shape, self.dim))

    def _variance(self) -> PerCoordinate:
        return jnp.broadcast_to(diagonal(self._cov()), self.loc.shape)

    def raise_to_power(self, alpha: Array) -> Self:
        return self._with_tril(self.loc, self._scale_tril() / jnp.sqrt(alpha))

    def _natural(self) -> tuple[Array, ...]:
        precision = jnp.broadcast_to(self._precision(), (*self.loc.shape, self.dim))
        return einsum("...ij,...j->...i", precision, self.loc), -0.5 * precision

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return x, x[..., None] * x[..., None, :]

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        first, precision = natural[0], -2 * natural[1]
        cov = _compute_gram(triangular.factor_from_precision(precision).tril)
        return {"loc": einsum("...ij,...j->...i", cov, first), "precision": precision}

    def _select_coordinates(self, indices: tuple[int, ...]) -> Self:
        selected = np.array(indices)
        if self._form == "cov":
            cov = self._cov()[..., selected[:, None], selected]
            return self.unchecked(loc=self.loc[..., selected], cov=cov)
        tril = triangular.triangularize(self._scale_tril()[..., selected, :])
        return self._with_tril(self.loc[..., selected], tril)

    def _condition_on_leading(self, values: Points) -> Self:
        count = values.shape[-1]
        tril, _, inverse = self.factor()
        z = einsum("...ij,...j->...i", inverse[..., :count, :count], values - self.loc[..., :count])
        loc = self.loc[..., count:] + einsum("...ij,...j->...i", tril[..., count:, :count], z)
        return self._with_tril(loc, tril[..., count:, count:]).broadcast_to(loc.shape[:-1])

    def _compute_split_information(self, count: int) -> PerBatch:
        # ½ log det(I + G·Gᵀ) has no 1 − ρ² in it, so it is accurate at any correlation.
        tril, _, inverse = self.factor()
        gain = _compute_gram(matmul(inverse[..., count:, count:], tril[..., count:, :count]))
        lower = jnp.tril(cholesky(triangular.identity_like(gain) + gain), -1)
        information = jnp.log1p(diagonal(gain) - jnp.square(lower).sum(-1)).sum(-1) / 2
        return jnp.broadcast_to(information, self.batch_shape)

    def widths(self) -> PerCoordinate:
        return jnp.broadcast_to(1 / jnp.linalg.norm(self.factor().inverse, axis=-2), self.loc.shape)

    def _with_tril(self, loc: PerCoordinate, tril: Matrix) -> Self:
        # Only the Cholesky factor represents an ill-conditioned covariance accurately.
        return self.unchecked(loc=loc, scale_tril=tril)

    def with_scatter(self, loc: PerCoordinate, scatter: Matrix) -> Self:
        return self._with_tril(loc, matmul(self._scale_tril(), cholesky(scatter)))

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        mean, variance = compute_mean_and_variance(data, weights)
        z = (data - mean) / jnp.sqrt(variance)
        # Shrink just enough for the factorization to succeed at any rank.
        shrinkage = 64 * data.shape[-1] * jnp.finfo(data.dtype).eps
        correlation = (1 - shrinkage) * matmul(z.T * weights, z)
        correlation = jnp.where(jnp.eye(len(mean), dtype=bool), 1, correlation)
        tril = jnp.sqrt(variance)[:, None] * cholesky(correlation)
        return self.unchecked(loc=mean, scale_tril=tril)

    def with_parameter(self, name: str, value: Array) -> tuple[Self, str]:
        if name in ("cov", "precision"):
            name, value = "scale_tril", self.unchecked(loc=self.loc, **{name: value})._scale_tril()
        return fit_hooks.set_leaf(self, name, value), name

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        raw = step[self._form]
        raw = jnp.tril(raw, -1) + diagonal_matrix(diagonal(raw) / math.sqrt(2))
        tril = matmul(self._scale_tril(), _constrain_tril(raw))
        return self._with_tril(self.unwhiten(step["loc"]), tril)

    def rescaled(self, shift: Array, factor: Array) -> Self:
        return self._with_tril(shift + factor * self.loc, factor[..., None] * self._scale_tril())
