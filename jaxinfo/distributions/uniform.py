"""A constant density on an interval."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape, as_float, upcast_half
from jaxinfo._core.checks import describe_index, find_first_index, on_invalid
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.numerics.special import is_double, log_ratio, polynomial, quotient, xlogy
from jaxinfo._kernels.special.tails import LogTails, complete_log_tails
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.continuous import Continuous
from jaxinfo.distributions.fit_hooks import FitTraits


class Uniform(Continuous, builtin=True):
    """The density 1/(high − low) on [low, high].

    Args:
        low: the lower bound, of shape `batch`.
        high: the upper bound, of shape `batch`.

    Raises:
        ValueError: unless `low` is below `high`.

    Example:
        >>> print(f"{ji.entropy(ji.Uniform(0, 8), base=2):.1f}")
        3.0
    """

    _constraints = {"low": constraints.real, "high": constraints.real}
    fit_traits = FitTraits(estimate_is_exact=True, smoothness="jumping", may_fix=("low", "high"))

    low: PerBatch
    high: PerBatch

    def __init__(self, low: Numbers, high: Numbers):
        self._set_parameters(low=low, high=high)
        bounds = as_float(low, "low", self.float_type), as_float(high, "high", self.float_type)

        @on_invalid(jnp.greater_equal, *bounds)
        def _(invalid: np.ndarray) -> None:
            location = describe_index(find_first_index(invalid))
            raise ValueError(f"`low` must be below `high`, but{location} it is not.")

    def unconstrain(self) -> dict[str, PyTree]:
        """`low`, and under "high" the log of the width, so that any values give an interval."""
        return {
            "low": upcast_half(self.low),
            "high": jnp.log(upcast_half(self.high) - upcast_half(self.low)),
        }

    def constrain(self, raw: dict[str, PyTree]) -> Self:
        updated = super().constrain(raw)
        return updated._replace(high=updated.low + jnp.exp(updated.high))

    @property
    def width(self) -> PerBatch:
        """high − low."""
        return self.high - self.low

    def is_valid(self) -> Bool[Array, "*batch"]:
        return super().is_valid() & (self.low < self.high)

    def _bounds(self) -> tuple[Array, Array]:
        return self.low, self.high

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return jnp.where(jnp.isnan(x), jnp.nan, -jnp.log(self.width))

    def _log_tails(self, x: Points) -> LogTails:
        is_below = x - self.low < self.high - x
        nearer = jnp.where(is_below, x - self.low, self.high - x)
        return complete_log_tails(log_ratio(nearer, self.width), is_below)

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        step = self.width * jnp.exp(jnp.where(log_below < log_above, log_below, log_above))
        x = jnp.where(log_below < log_above, self.low + step, self.high - step)
        return with_tangent_of(jnp.where(log_below == log_above, self._mean(), x), x)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        samples = self.low + self.width * jax.random.uniform(key, shape, self.float_type)
        return jnp.where(samples > self.high, self.high, samples)

    def _entropy(self) -> PerBatch:
        return jnp.log(self.width)

    def raise_to_power(self, alpha: Array) -> Self:
        return self

    def _mean(self) -> PerBatch:
        return self.low / 2 + self.high / 2

    def mean_relative_to(self, origin: Array) -> PerBatch:
        return (self.low - origin) / 2 + (self.high - origin) / 2

    def _mode(self) -> PerBatch:
        return self._mean()

    def _stddev(self) -> PerBatch:
        return self.width / 12**0.5

    def _variance(self) -> PerBatch:
        return self.width**2 / 12

    def _skewness(self) -> PerBatch:
        return jnp.zeros_like(self.low)

    def _kurtosis(self) -> PerBatch:
        return jnp.full_like(self.low, -1.2)

    def compute_jensen_gap(self) -> PerBatch:
        return compute_uniform_jensen_gap(self.low, self.width)

    def can_fit(self, data: Data) -> Array:
        return jnp.isfinite(data)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        low, high = jnp.where(weights > 0, data, jnp.inf), jnp.where(weights > 0, data, -jnp.inf)
        return self.unchecked(low=low.min(), high=high.max())


def compute_uniform_jensen_gap(low: Array, width: Array) -> Array:
    """log E[X] − E[log X] for X uniform on [low, low + width], with low ≥ 0."""
    r = width / (2 * jnp.where(low < 0, 0, low) + width)
    terms = range(1, 26 if is_double(r) else 12)
    series = r * r * polynomial(r * r, [1 / (2 * k * (2 * k + 1)) for k in terms])
    return jnp.where(r < 0.5, series, 1 - (xlogy(1 + r, 1 + r) - xlogy(1 - r, 1 - r)) / (2 * r))


@kl_rules.register(Uniform, Uniform)
def _kl(p: Uniform, q: Uniform) -> PerBatch:
    below, above = p.low - q.low, q.high - p.high
    is_inside = (below >= 0) & (above >= 0)
    return jnp.where(
        is_inside, jnp.log1p(quotient(jnp.where(is_inside, below + above, 0), p.width)), jnp.inf
    )
