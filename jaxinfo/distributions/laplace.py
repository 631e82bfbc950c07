"""The two-sided exponential."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.moments import get_min_relative_scale, weighted_median
from jaxinfo._core.numerics.special import expm1mx, log_ratio, quotient
from jaxinfo._kernels.special.tails import LOG_HALF, LogTails, complete_log_tails
from jaxinfo.distributions._numerical.breakpoints import Breakpoints, as_breakpoint
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.continuous import Symmetric
from jaxinfo.distributions.fit_hooks import FitTraits


class Laplace(Symmetric, builtin=True):
    """The density exp(−|x − loc|/scale) / (2·scale).

    Args:
        loc: the median, of shape `batch`.
        scale: positive, of shape `batch`.

    Example:
        >>> print(ji.Laplace(0.0, 3.0).variance())
        18.0
    """

    _constraints = {"loc": constraints.real, "scale": constraints.positive}
    fit_traits = FitTraits(estimate_is_exact=True, smoothness="kinked", may_fix=("scale",))

    def __init__(self, loc: Numbers, scale: Numbers):
        self._set_parameters(loc=loc, scale=scale)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        # The sign gives a gradient of 0 at the kink, where a fitted median lies.
        offset = x - self.loc
        return -quotient(offset * jnp.sign(offset), self.scale) - jnp.log(2 * self.scale)

    def _log_tails(self, x: Points) -> LogTails:
        z = quotient(x - self.loc, self.scale)
        return complete_log_tails(LOG_HALF + jnp.where(z < 0, z, -z), z < 0)

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        z = jnp.where(log_below < log_above, log_below - LOG_HALF, LOG_HALF - log_above)
        return self.loc + self.scale * z

    def unchecked_log_mass(self, low: Points, high: Points) -> Points:
        # Quadrature nodes would miss the kink inside a narrow interval.
        is_across = (low < self.loc) & (self.loc < high)
        total = jnp.zeros_like(self.loc)
        for distance in (self.loc - low, high - self.loc):
            is_near = is_across & jnp.isfinite(distance)
            z = quotient(jnp.where(is_near, distance, 0), self.scale)
            total += jnp.where(is_near, -jnp.expm1(-z), 1) / 2
        is_narrow = is_across & (total < 0.5)
        return jnp.where(is_narrow, jnp.log(total), super().unchecked_log_mass(low, high))

    def _get_breakpoints(self) -> Breakpoints:
        return [as_breakpoint(self, self.loc)]

    def _find_peaks(self) -> Breakpoints:
        return []  # the kink is the peak

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        return self.loc + self.scale * jax.random.laplace(key, shape, self.float_type)

    def _entropy(self) -> PerBatch:
        return 1 + jnp.log(2 * self.scale)

    def negentropy(self) -> PerBatch:
        return jnp.full_like(self.loc, (math.log(math.pi) - 1) / 2)

    def raise_to_power(self, alpha: Array) -> Self:
        return self._replace(scale=self.scale / alpha)

    def _stddev(self) -> PerBatch:
        return math.sqrt(2) * self.scale

    def _variance(self) -> PerBatch:
        return 2 * self.scale**2

    def _kurtosis(self) -> PerBatch:
        return jnp.full_like(self.loc, 3)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        loc = weighted_median(data, weights)
        scale = (weights * (data - loc) * jnp.sign(data - loc)).sum()
        return self.unchecked(loc=loc, scale=jnp.maximum(scale, get_min_relative_scale(data.dtype)))


@kl_rules.register(Laplace, Laplace)
def _kl(p: Laplace, q: Laplace) -> PerBatch:
    ratio = quotient(p.scale, q.scale)
    shift = expm1mx(-quotient(jnp.abs(p.loc - q.loc), p.scale))
    return expm1mx(log_ratio(p.scale, q.scale), ratio - 1) + ratio * shift
