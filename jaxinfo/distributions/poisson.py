"""Counts of independent events."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape, select_tree
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.compensated import hide_from_optimizer
from jaxinfo._core.numerics.moments import weighted_mean
from jaxinfo._core.numerics.special import clip_to_nonnegative, deviance, log_or_neg_inf
from jaxinfo._kernels.special import lattice
from jaxinfo._kernels.special.tails import LogTails, complete_log_tails, integrate_gamma_tail
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import Discrete, PerBatch, Points
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.fit_hooks import FitTraits


class Poisson(Discrete, ExponentialFamily, builtin=True):
    """P(k) = rateᵏ·e^(−rate) / k!. Samples are integers in a floating dtype.

    Args:
        rate: the mean, at least 0, of shape `batch`.

    Example:
        >>> print(f"{ji.entropy(ji.Poisson(1e6)):.4f}")
        8.3267
    """

    _constraints = {"rate": constraints.non_negative}
    fit_traits = FitTraits("whole numbers of at least 0", estimate_is_exact=True)

    rate: PerBatch

    def __init__(self, rate: Numbers):
        self._set_parameters(rate=rate)

    def _bounds(self) -> tuple[float, float]:
        return 0, math.inf

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return -stirling.integer_log_factorial_remainder(x) - deviance(x, self.rate)

    def _log_tails(self, x: Points) -> LogTails:
        # X ≤ k when event k + 1 comes after the time `rate`. That sum may not be representable.
        k, is_zero = jnp.floor(x), self.rate == 0
        rate = jnp.where(is_zero, 1, self.rate)
        log_density = self._replace(rate=rate)._log_density(k) + jnp.log(rate)
        tail, is_above = integrate_gamma_tail(log_density, hide_from_optimizer(k - rate) + 1, rate)
        certain = jnp.where(k == 0, -self.rate, 0 * k), jnp.full_like(k, -jnp.inf)
        return select_tree(is_zero, certain, complete_log_tails(tail, ~is_above))

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        detached = jax.tree.map(lax.stop_gradient, self)
        return lattice.sample(
            key, detached.unchecked_log_prob, detached._mode(), detached.rate, shape
        )

    def _entropy(self) -> PerBatch:
        return lattice.entropy(
            self.unchecked_log_prob, self.rate, self.rate, jnp.ones_like(self.rate)
        )

    def _mean(self) -> PerBatch:
        return self.rate

    def _variance(self) -> PerBatch:
        return self.rate

    def _skewness(self) -> PerBatch:
        return lax.rsqrt(self.rate)

    def _kurtosis(self) -> PerBatch:
        return 1 / self.rate

    def _mode(self) -> PerBatch:
        return jnp.floor(self.rate)

    def _natural(self) -> tuple[Array, ...]:
        return (log_or_neg_inf(self.rate),)

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return (x,)

    def _log_normalizer(self) -> PerBatch:
        return self.rate

    def _log_base_measure(self, x: Points) -> Float[Array, "*points"]:
        return -stirling.log_gamma(x + 1)

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"rate": jnp.exp(natural[0])}

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        return self.unchecked(rate=clip_to_nonnegative(weighted_mean(data, weights)))

    def off_boundary(self) -> Self:
        return self._replace(rate=jnp.maximum(self.rate, 0.01))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._replace(rate=self.rate * jnp.exp(step["rate"] * lax.rsqrt(self.rate + 0.01)))

    def cluster_features(self, data: Data) -> Data:
        return jnp.sqrt(data)


@kl_rules.register(Poisson, Poisson)
def _kl(p: Poisson, q: Poisson) -> PerBatch:
    return deviance(p.rate, q.rate)
