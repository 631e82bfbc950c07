"""The base class of the Gaussian families, and the closed forms between any two of them."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape, matmul
from jaxinfo._core.numerics.moments import compute_mean_and_std
from jaxinfo._core.numerics.special import safe_sqrt
from jaxinfo._kernels.gaussian.api import compute_log_density, map_log_densities
from jaxinfo._kernels.gaussian.divergence import factor_divergence
from jaxinfo._kernels.gaussian.triangular import Factor, Matrix, cholesky, invert_lower
from jaxinfo._kernels.gaussian.whitening import (
    WhiteningTransform,
    compute_squared_distance,
    flatten_batch,
    whiten,
)
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._shared.registry import cross_entropy_rules, kl_rules
from jaxinfo.distributions._shared.weighted_samples import WeightedSamples
from jaxinfo.distributions.base import PerBatch, PerCoordinate, Points, diagonal_matrix
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.fit_hooks import FitTraits

Vector = Float[Array, "*batch dim"]


class Gaussian(ExponentialFamily):
    """A Gaussian in any parameterization. Internally, a scalar event is a vector of length 1.

    The default methods assume independent coordinates, and use `scales`.
    """

    _log_density_checks_support = True
    fit_traits = FitTraits(row_ndim=1)

    loc: PerCoordinate

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1:]

    @property
    def dim(self) -> int:
        """The number of coordinates; 1 for a scalar."""
        return math.prod(self.event_shape)

    def mahalanobis(self, x: Numbers) -> Float[Array, "*points"]:
        """The distance √((x − loc)ᵀ cov⁻¹ (x − loc)), with a gradient of 0 at `loc`."""
        return evaluate_formula(self, type(self)._mahalanobis, 0, self.read_points(x))

    def as_vectors(self, x: Points) -> Float[Array, "*points dim"]:
        """`x` with a last axis of coordinates."""
        return x if self.event_shape else x[..., None]

    def _as_events(self, x: Float[Array, "*points dim"]) -> Points:
        return x if self.event_shape else x[..., 0]

    def scales(self) -> Vector:
        """The standard deviations, if the coordinates are independent."""
        raise NotImplementedError

    def get_whitening_transform(self) -> WhiteningTransform:
        """The map that whitens points."""
        return WhiteningTransform(self.as_vectors(self.loc), None, self.scales())

    def factor(self) -> Factor:
        """The Cholesky factor of the covariance, its rounding error and its inverse."""
        tril = diagonal_matrix(self.scales())
        return Factor(tril, jnp.zeros_like(tril), diagonal_matrix(1 / self.scales()))

    def unwhiten(self, z: Float[Array, "*points dim"]) -> Points:
        """Map standard normal coordinates `z` to events: the inverse of whitening."""
        return self.loc + self._as_events(self.scales() * z)

    @abstractmethod
    def with_scatter(self, loc: PerCoordinate, scatter: Vector | Matrix) -> Self:
        """Return the Gaussian whose covariance is `scatter` in this one's whitened coordinates."""

    def pool_scatter(self, scatter: Vector | Matrix) -> Vector | Matrix:
        """Project `scatter` onto the maximum-likelihood covariance of this family."""
        return scatter

    def _mahalanobis(self, x: Points) -> Float[Array, "*points"]:
        return safe_sqrt(
            compute_squared_distance(self.get_whitening_transform(), self.as_vectors(x))
        )

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return jnp.isfinite(self.as_vectors(x)).all(-1)

    def can_fit(self, data: Data) -> Bool[Array, "rows ..."]:
        return jnp.isfinite(data)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return compute_log_density(self.get_whitening_transform(), self.as_vectors(x))

    def _marginal_log_prob(self, x: Points) -> Float[Array, "*points"]:
        loc, _, scale = self.get_whitening_transform()
        is_missing = jnp.isnan(x := self.as_vectors(x))
        coordinates = WhiteningTransform(loc[..., None], None, scale[..., None])
        log_densities = compute_log_density(coordinates, jnp.where(is_missing, loc, x)[..., None])
        return jnp.where(is_missing, 0, log_densities).sum(-1)

    def _map_log_probs[Result](self, function: Callable[[Array], Result], rows: Data) -> Result:
        return map_log_densities(
            function, flatten_batch(self.get_whitening_transform()), self.as_vectors(rows)
        )

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        return self._sample_and_log_prob(key, shape)[0]

    def _sample_and_log_prob(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        # Use the noise, which cannot be recovered from a sample if the scale is far below the mean.
        z = jax.random.normal(key, (*shape, self.dim), self.float_type)
        return self.unwhiten(z), self.get_whitening_transform().log_peak - jnp.square(z).sum(-1) / 2

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        if not matched:
            return super().sample_weighted(key, count, matched)
        z = sample_moment_matched_normal(key, count, self.dim, self.float_type)
        points = self.unwhiten(z.reshape(len(z), 1, *(1 for _ in self.batch_shape), self.dim))
        return WeightedSamples(points, jnp.ones((len(z), 1, *self.batch_shape), self.float_type))

    def _entropy(self) -> PerBatch:
        return jnp.broadcast_to(
            self.dim / 2 - self.get_whitening_transform().log_peak, self.batch_shape
        )

    def _log_normalizer(self) -> PerBatch:
        return -self.unchecked_log_prob(jnp.zeros_like(self.loc))

    def _mean(self) -> PerCoordinate:
        return self.loc

    def _mode(self) -> PerCoordinate:
        return self.loc

    def _variance(self) -> PerCoordinate:
        return self._as_events(jnp.square(self.scales()))

    def _skewness(self) -> PerCoordinate:
        return jnp.zeros_like(self.loc)

    def _kurtosis(self) -> PerCoordinate:
        return jnp.zeros_like(self.loc)

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array]:
        return compute_mean_and_std(data, weights)

    def widths(self) -> PerCoordinate:
        return self._as_events(self.scales())


def sample_moment_matched_normal(
    key: PRNGKeyArray, count: int, dim: int, dtype: jnp.dtype
) -> Float[Array, "count dim"]:
    """At least `count` standard normal points whose moments up to the third are exact."""
    half_count = max(-(-count // 2), 2 * dim)
    # A Latin hypercube: one point in each of `half_count` equiprobable strata of every coordinate.
    strata = jnp.broadcast_to(jnp.arange(half_count, dtype=dtype)[:, None], (half_count, dim))
    strata = jax.random.permutation(key, strata, independent=True)
    z = jax.scipy.special.ndtri((strata + 0.5) / half_count)
    z = matmul(z, invert_lower(cholesky(matmul(z.T, z) / half_count)).T)
    return jnp.concatenate([z, -z])


def are_both_diagonal(p: Gaussian, q: Gaussian) -> bool:
    return (
        p.get_whitening_transform().whitener is None
        and q.get_whitening_transform().whitener is None
    )


@kl_rules.register(Gaussian, Gaussian)
def _kl(p: Gaussian, q: Gaussian) -> PerBatch:
    offset = whiten(q.get_whitening_transform(), p.as_vectors(p.loc))
    return factor_divergence(p.factor(), q.factor()) + jnp.square(offset).sum(-1) / 2


@cross_entropy_rules.register(Gaussian, Gaussian)
def _cross_entropy(p: Gaussian, q: Gaussian) -> PerBatch:
    if are_both_diagonal(p, q):
        trace = jnp.square(p.scales() / q.scales()).sum(-1)
    else:
        trace = jnp.square(matmul(q.factor().inverse, p.factor().tril)).sum((-2, -1))
    return trace / 2 - q.unchecked_log_prob(p.loc)
