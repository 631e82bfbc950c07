"""The time to the next of independent events."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.moments import weighted_mean
from jaxinfo._core.numerics.special import expm1mx, exprel, log_ratio, quotient
from jaxinfo._kernels.special.tails import LogTails, log_complement
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.continuous import Positive
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.fit_hooks import FitTraits
from jaxinfo.distributions.gamma import Gamma, gamma_kl


class Exponential(Positive, ExponentialFamily, builtin=True):
    """The density rate·e^(−rate·x) for x ≥ 0.

    Args:
        rate: positive, of shape `batch`.

    Example:
        >>> print(ji.Exponential(4.0).mean())
        0.25
    """

    _constraints = {"rate": constraints.positive}
    fit_traits = FitTraits("at least 0", estimate_is_exact=True)

    rate: PerBatch

    def __init__(self, rate: Numbers):
        self._set_parameters(rate=rate)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return jnp.log(self.rate) - self.rate * x

    def _log_tails(self, x: Points) -> LogTails:
        above = -self.rate * x
        is_small = above > -1e-3  # where the product may underflow
        small = jnp.log(self.rate) + jnp.log(x) + jnp.log(exprel(jnp.where(is_small, above, 0)))
        return jnp.where(is_small, small, log_complement(jnp.where(is_small, -1, above))), above

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        return quotient(-log_above, self.rate)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        samples = jax.random.exponential(key, shape, self.float_type) / self.rate
        return jnp.maximum(samples, jnp.finfo(samples.dtype).tiny)

    def _entropy(self) -> PerBatch:
        return 1 - jnp.log(self.rate)

    def raise_to_power(self, alpha: Array) -> Self:
        return self._replace(rate=alpha * self.rate)

    def _mean(self) -> PerBatch:
        return 1 / self.rate

    def _mode(self) -> PerBatch:
        return jnp.zeros_like(self.rate)

    def _stddev(self) -> PerBatch:
        return self._mean()

    def _skewness(self) -> PerBatch:
        return jnp.full_like(self.rate, 2)

    def _kurtosis(self) -> PerBatch:
        return jnp.full_like(self.rate, 6)

    def compute_jensen_gap(self) -> PerBatch:
        return jnp.full_like(self.rate, np.euler_gamma)

    def _natural(self) -> tuple[Array, ...]:
        return (-self.rate,)

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return (x,)

    def _log_normalizer(self) -> PerBatch:
        return -jnp.log(self.rate)

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"rate": -natural[0]}

    def can_fit(self, data: Data) -> Array:
        return data >= 0

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        return self.unchecked(rate=1 / weighted_mean(data, weights))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._replace(rate=self.rate * jnp.exp(step["rate"]))

    def cluster_features(self, data: Data) -> Data:
        return jnp.cbrt(data)


def as_gamma(d: Gamma | Exponential) -> Gamma:
    if isinstance(d, Gamma):
        return d
    return Gamma.unchecked(concentration=jnp.ones_like(d.rate), rate=d.rate)


@kl_rules.register(Exponential, Exponential)
def _kl(p: Exponential, q: Exponential) -> PerBatch:
    return expm1mx(log_ratio(q.rate, p.rate), quotient(q.rate, p.rate) - 1)


@kl_rules.register(Exponential, Gamma)
@kl_rules.register(Gamma, Exponential)
def _kl_as_gammas(p: Gamma | Exponential, q: Gamma | Exponential) -> PerBatch:
    return gamma_kl(as_gamma(p), as_gamma(q))
