"""Gaussians with independent coordinates: scalar, diagonal and isotropic."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import (
    Data,
    Numbers,
    RowWeights,
    Shape,
    add_axes,
    compute_dtype,
    get_last_axes,
    logical_and_all,
)
from jaxinfo._core.checks import broadcast_batches, mask_invalid
from jaxinfo._core.numerics.moments import compute_mean_and_std, compute_mean_and_variance
from jaxinfo._core.numerics.special import quotient
from jaxinfo._kernels.special.normal import normal_divergence
from jaxinfo._kernels.special.tails import LogTails, invert_normal_log_tail, normal_tails
from jaxinfo.distributions._numerical.quantiles import attach_implicit_gradient
from jaxinfo.distributions._shared.registry import kl_rules, self_checking_rules
from jaxinfo.distributions._shared.vector_gaussian import VectorGaussian
from jaxinfo.distributions.base import PerBatch, PerCoordinate, Points
from jaxinfo.distributions.fit_hooks import FitTraits
from jaxinfo.distributions.gaussian import Gaussian, Vector


class _ScaledGaussian(Gaussian):
    scale: Array

    def scales(self) -> Vector:
        return self.as_vectors(self.scale)

    def _stddev(self) -> PerCoordinate:
        return self._as_events(self.scales())

    def with_scatter(self, loc: PerCoordinate, scatter: Vector) -> Self:
        return self._replace(loc=loc, scale=self.scale * jnp.sqrt(self._as_events(scatter)))

    def raise_to_power(self, alpha: Array) -> Self:
        return self._replace(scale=self.scale / jnp.sqrt(alpha))

    def _natural(self) -> tuple[Array, ...]:
        return self.loc / self._variance(), -0.5 / self.scale**2

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return x, x**2

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        first, second = natural
        return {"loc": -0.5 * first / second, "scale": jnp.sqrt(-0.5 / second)}

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        mean, variance = compute_mean_and_variance(data, weights)
        return self.unchecked(loc=mean, scale=jnp.sqrt(variance))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        coordinates_per_scale = self.loc.size // self.scale.size
        return self._replace(
            loc=self.unwhiten(self.as_vectors(step["loc"])),
            scale=self.scale * jnp.exp(step["scale"] / math.sqrt(2 * coordinates_per_scale)),
        )

    def rescaled(self, shift: Array, factor: Array) -> Self:
        return self._replace(loc=shift + factor * self.loc, scale=factor * self.scale)


class Normal(_ScaledGaussian, builtin=True):
    """The density exp(−z²/2) / (scale·√(2π)), with z = (x − loc)/scale.

    Args:
        loc: the mean, of shape `batch`.
        scale: the standard deviation, of shape `batch`.

    Example:
        >>> print(f"{ji.Normal(0.0, 2.0).log_prob(1.0):.4f}")
        -1.7371
    """

    _constraints = {"loc": constraints.real, "scale": constraints.positive}
    fit_traits = FitTraits()

    def __init__(self, loc: Numbers, scale: Numbers):
        self._set_parameters(loc=loc, scale=scale)

    @property
    def event_shape(self) -> Shape:
        return ()

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        # XLA does not fuse the vector form's sums over one coordinate.
        squares = jnp.square(quotient(x - self.loc, self.scale))
        return (
            self.get_whitening_transform().log_peak - jnp.where(jnp.isinf(x), jnp.inf, squares) / 2
        )

    def _log_tails(self, x: Points) -> LogTails:
        return normal_tails(quotient(x - self.loc, self.scale))

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        z = jnp.sign(log_below - log_above) * invert_normal_log_tail(
            jnp.minimum(log_below, log_above)
        )
        standard = Normal.unchecked(loc=jnp.zeros((), z.dtype), scale=jnp.ones((), z.dtype))
        return self.loc + self.scale * attach_implicit_gradient(standard, z, log_below, log_above)


class DiagonalNormal(_ScaledGaussian, VectorGaussian, builtin=True):
    """A vector of independent normals, each with its own scale.

    Args:
        loc: the mean, of shape `(*batch, dim)`.
        scale: the standard deviations, broadcast against `loc`.

    Example:
        >>> ji.DiagonalNormal([0.0, 1.0], [1.0, 3.0]).event_shape
        (2,)
    """

    _constraints = {"loc": constraints.real.vector(), "scale": constraints.positive.vector()}

    def __init__(self, loc: Numbers, scale: Numbers):
        dtype = compute_dtype(loc, scale)
        arrays = {
            "loc": constraints.real.read(loc, "loc", dtype),
            "scale": constraints.positive.read(scale, "scale", dtype),
        }
        shape = broadcast_batches(**{name: np.shape(x) for name, x in arrays.items()})
        self._constraints["loc"].check_shape(jax.ShapeDtypeStruct(shape, dtype), "loc")
        self._store({name: jnp.broadcast_to(x, shape) for name, x in arrays.items()})


class IsotropicNormal(_ScaledGaussian, VectorGaussian, builtin=True):
    """A vector of independent normals that share one scale.

    Args:
        loc: the mean, of shape `(*batch, dim)`.
        scale: the standard deviation, of shape `batch`.

    Example:
        >>> print(ji.IsotropicNormal([0.0, 1.0], 3.0).variance())
        [9. 9.]
    """

    _constraints = {"loc": constraints.real.vector(), "scale": constraints.positive}

    def __init__(self, loc: Numbers, scale: Numbers):
        self._set_parameters(loc=loc, scale=scale)

    def scales(self) -> Vector:
        return self.scale[..., None] * jnp.ones_like(self.loc)

    def with_scatter(self, loc: PerCoordinate, scatter: Vector) -> Self:
        return self._replace(loc=loc, scale=self.scale * jnp.sqrt(scatter[..., 0]))

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return x, (x**2).sum(-1)

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        first, second = natural
        return {"loc": -0.5 * first / second[..., None], "scale": jnp.sqrt(-0.5 / second)}

    def pool_scatter(self, scatter: Vector) -> Vector:
        return jnp.broadcast_to(scatter.mean(-1, keepdims=True), scatter.shape)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        mean, variance = compute_mean_and_variance(data, weights)
        return self.unchecked(loc=mean, scale=jnp.sqrt(variance.mean(-1)))

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array]:
        # All columns share one scale, or the model would not stay isotropic.
        center, scale = compute_mean_and_std(data, weights)
        return center, jnp.full_like(scale, scale.max())

    def rescaled(self, shift: Array, factor: Array) -> Self:
        return self._replace(loc=shift + factor * self.loc, scale=factor.max() * self.scale)


@kl_rules.register(_ScaledGaussian, _ScaledGaussian)
def _kl(p: _ScaledGaussian, q: _ScaledGaussian) -> PerBatch:
    (p_loc, p_scale), (q_loc, q_scale) = (
        (d.loc, add_axes(d.scale, d.loc.ndim - d.scale.ndim)) for d in (p, q)
    )
    # Validate elementwise, so that no gradient depends on a reduction over its row.
    is_valid = logical_and_all(
        *map(constraints.real.is_satisfied, (p_loc, q_loc)),
        *map(constraints.positive.is_satisfied, (p_scale, q_scale)),
    )
    terms = mask_invalid(normal_divergence(p_loc, p_scale, q_loc, q_scale), is_valid)
    return terms.sum(get_last_axes(len(p.event_shape)))


self_checking_rules.add(_kl)
