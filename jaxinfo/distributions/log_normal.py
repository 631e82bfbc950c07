"""A positive variable whose logarithm is normal."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.compensated import two_log
from jaxinfo._core.numerics.moments import compute_mean_and_variance
from jaxinfo._core.numerics.special import LOG_TWO_PI, expm1mx
from jaxinfo._kernels.special.normal import normal_divergence
from jaxinfo._kernels.special.tails import LogTails, normal_tails
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions._shared.weighted_samples import WeightedSamples
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.continuous import Positive
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.fit_hooks import FitTraits
from jaxinfo.distributions.normal import Normal


class LogNormal(Positive, ExponentialFamily, builtin=True):
    """exp(Y) for Y ~ Normal(loc, scale).

    Args:
        loc: the mean of Y, of shape `batch`.
        scale: the standard deviation of Y, of shape `batch`.

    Example:
        >>> print(f"{ji.LogNormal(0.0, 1.0).mean():.4f}")
        1.6487
    """

    _constraints = Normal._constraints
    fit_traits = FitTraits("positive", estimate_is_exact=True)

    loc: PerBatch
    scale: PerBatch

    def __init__(self, loc: Numbers, scale: Numbers):
        self._set_parameters(loc=loc, scale=scale)

    @property
    def _normal(self) -> Normal:
        return Normal.unchecked(**self.parameters)

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return (x > 0) & jnp.isfinite(x)

    def _standardize(self, x: Points) -> Points:
        hi, lo = two_log(x)
        return (hi - self.loc + lo) / self.scale

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return -(self._standardize(x) ** 2 + LOG_TWO_PI) / 2 - jnp.log(self.scale) - jnp.log(x)

    def _log_tails(self, x: Points) -> LogTails:
        return normal_tails(self._standardize(x))

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        return jnp.exp(self._normal._quantile(log_below, log_above))

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        return jnp.exp(self._normal._sample(key, shape))

    @property
    def open_bounds(self) -> tuple[float, ...]:
        return (0,)

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        logs, weights, _ = self._normal.sample_weighted(key, count, matched)
        return WeightedSamples(jnp.exp(logs), weights, jnp.stack([logs, 0 * logs], -1))

    def log_prob_of_samples(self, x: Points, logs: Array | None) -> Float[Array, "*points"]:
        if logs is None:
            return self.unchecked_log_prob(x)
        return self._normal.unchecked_log_prob(logs[..., 0]) - logs[..., 0]

    def _entropy(self) -> PerBatch:
        return self._normal._entropy() + self.loc

    def raise_to_power(self, alpha: Array) -> Self:
        loc = self.loc + self.scale**2 * (1 - alpha) / alpha
        return self._replace(loc=loc, scale=self.scale / jnp.sqrt(alpha))

    def _mean(self) -> PerBatch:
        return jnp.exp(self.loc + self.scale**2 / 2)

    def _mode(self) -> PerBatch:
        return jnp.exp(self.loc - self.scale**2)

    def _stddev(self) -> PerBatch:
        return jnp.sqrt(jnp.expm1(self.scale**2)) * self._mean()

    def _skewness(self) -> PerBatch:
        relative_variance = jnp.expm1(self.scale**2)
        return (relative_variance + 3) * jnp.sqrt(relative_variance)

    def _kurtosis(self) -> PerBatch:
        v = self.scale**2
        return jnp.expm1(4 * v) + 2 * jnp.expm1(3 * v) + 3 * jnp.expm1(2 * v)

    def compute_jensen_gap(self) -> PerBatch:
        return self.scale**2 / 2

    def negentropy(self) -> PerBatch:
        v = self.scale**2
        return (v + jnp.log1p(expm1mx(v) / v)) / 2

    def _natural(self) -> tuple[Array, ...]:
        return self._normal._natural()

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return self._normal._statistics(jnp.log(x))

    def _log_normalizer(self) -> PerBatch:
        return self._normal._log_normalizer()

    def _log_base_measure(self, x: Points) -> Float[Array, "*points"]:
        return -jnp.log(x)

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return Normal._from_natural(*natural)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        hi, lo = two_log(data)
        origin = jax.lax.stop_gradient((weights * hi).sum())
        mean, variance = compute_mean_and_variance(hi - origin + lo, weights)
        return self.unchecked(loc=origin + mean, scale=jnp.sqrt(variance))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._replace(**self._normal._displaced(step).parameters)

    def widths(self) -> PerBatch:
        return self.scale


@kl_rules.register(LogNormal, LogNormal)
def _kl(p: LogNormal, q: LogNormal) -> PerBatch:
    return normal_divergence(p.loc, p.scale, q.loc, q.scale)
