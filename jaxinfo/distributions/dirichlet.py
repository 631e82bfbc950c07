"""A distribution over probability vectors."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.moments import get_min_relative_scale, weighted_mean
from jaxinfo._kernels.special import dirichlet
from jaxinfo._kernels.special.gamma_densities import dirichlet_log_density
from jaxinfo._kernels.special.gamma_sampling import sample_log_gamma
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import PerBatch, PerCoordinate, Points
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.fit_hooks import FitTraits
from jaxinfo.distributions.gamma import clip_underflow, temper_concentration


class Dirichlet(ExponentialFamily, builtin=True):
    """A density ∝ Π xᵢ^(concentration[i] − 1) on vectors that sum to 1.

    A point must sum to 1 within 0.8%, and is then normalized exactly.

    Args:
        concentration: of shape `(*batch, classes)`, with at least 2 classes.

    Example:
        >>> print(ji.Dirichlet([1.0, 1.0, 2.0]).mean())
        [0.25 0.25 0.5 ]
    """

    _constraints = {"concentration": constraints.positive.vector()}
    _log_density_checks_support = True
    fit_traits = FitTraits("rows of positive numbers that sum to 1", row_ndim=1)

    concentration: PerCoordinate

    def __init__(self, concentration: Numbers):
        self._set_parameters(concentration=concentration)
        if self.event_shape == (1,):
            raise ValueError("`concentration` must have at least 2 entries on its last axis.")

    @property
    def event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    @property
    def _total(self) -> Float[Array, "*batch 1"]:
        return self.concentration.sum(-1, keepdims=True)

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return constraints.simplex.is_satisfied(x)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return dirichlet_log_density(self.concentration, x)

    @property
    def open_bounds(self) -> tuple[float, ...]:
        return (0,)

    def log_prob_of_samples(self, x: Points, logs: Array | None) -> Float[Array, "*points"]:
        x, log_offset = (x, 0) if logs is None else clip_underflow(x, logs[..., 0])
        return self.unchecked_log_prob(x) + ((self.concentration - 1) * log_offset).sum(-1)

    def _sample_with_logs(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        logits = sample_log_gamma(key, self.concentration, shape + self.event_shape)
        logits += jnp.log(self._mean())
        samples, logs = jax.nn.softmax(logits), jax.nn.log_softmax(logits)
        return jnp.maximum(samples, jnp.finfo(samples.dtype).tiny), jnp.stack([logs, 0 * logs], -1)

    def _entropy(self) -> PerBatch:
        return dirichlet.entropy(self.concentration)

    def raise_to_power(self, alpha: Array) -> Self:
        return self._replace(concentration=temper_concentration(self.concentration, alpha))

    def _mean(self) -> PerCoordinate:
        return self.concentration / self._total

    def _mode(self) -> PerCoordinate:
        """If the density is unbounded, return a point where it diverges."""
        a = self.concentration
        excess = jnp.where(a > 1, a - 1, 0)
        is_flat = (a == 1).all(-1, keepdims=True)
        corner = jax.nn.one_hot(a.argmax(-1), a.shape[-1], dtype=a.dtype)
        weights = jnp.where(excess.any(-1, keepdims=True), excess, jnp.where(is_flat, 1, corner))
        return weights / weights.sum(-1, keepdims=True)

    def _compute_mean_terms(self) -> tuple[Array, Array, Array]:
        """Each coordinate's mean m, 1 − m, and 1 − 2m."""
        complement = dirichlet.sum_other_entries(self.concentration)
        return (
            self._mean(),
            complement / self._total,
            (complement - self.concentration) / self._total,
        )

    def _variance(self) -> PerCoordinate:
        mean, complement, _ = self._compute_mean_terms()
        return mean * complement / (self._total + 1)

    def _skewness(self) -> PerCoordinate:
        mean, complement, asymmetry = self._compute_mean_terms()
        return 2 * asymmetry / (self._total + 2) * jnp.sqrt((self._total + 1) / (mean * complement))

    def _kurtosis(self) -> PerCoordinate:
        (mean, complement, asymmetry), total = self._compute_mean_terms(), self._total
        return (
            6 * (asymmetry**2 / (mean * complement) * (total + 1) / (total + 2) - 1) / (total + 3)
        )

    def _covariance(self) -> Float[Array, "*batch classes classes"]:
        products = -(self._mean() / (self._total + 1))[..., None] * self._mean()[..., None, :]
        return jnp.where(
            jnp.eye(self.event_shape[0], dtype=bool), self._variance()[..., None], products
        )

    def _natural(self) -> tuple[Array, ...]:
        return (self.concentration - 1,)

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return (jnp.log(x),)

    def _log_normalizer(self) -> PerBatch:
        return dirichlet.log_beta(self.concentration)

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"concentration": natural[0] + 1}

    def can_fit(self, data: Data) -> Bool[Array, "rows classes"]:
        return (data >= jnp.finfo(data.dtype).tiny) & self.in_support(data)[:, None]

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        mean = weighted_mean(data, weights)
        max_variance = (mean * dirichlet.sum_other_entries(mean)).sum()
        relative_variance = weighted_mean(jnp.square(data - mean), weights).sum() / max_variance
        total = 1 / (relative_variance + get_min_relative_scale(data.dtype) ** 2) - 1
        return self.unchecked(concentration=mean * jnp.maximum(total, 0.01))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        # The curvature is near 1 along a common scaling of the concentrations, and near their
        # magnitude in the other directions.
        delta, direction = step["concentration"], jnp.sqrt(self._mean())
        common = (delta * direction).sum(-1, keepdims=True)
        orthogonal = (delta - common * direction) * lax.rsqrt(self.concentration + 1)
        growth = jnp.exp(common * math.sqrt(2 / (delta.shape[-1] - 1)))
        return self._replace(concentration=self.concentration * growth * jnp.exp(orthogonal))

    def widths(self) -> PerCoordinate:
        return lax.rsqrt(self.concentration.min(-1, keepdims=True)) * jnp.ones_like(
            self.concentration
        )


@kl_rules.register(Dirichlet, Dirichlet)
def _kl(p: Dirichlet, q: Dirichlet) -> PerBatch:
    return dirichlet.divergence(p.concentration, q.concentration)
