"""The distribution whose CDF is the sigmoid."""

import math
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.moments import get_min_relative_scale, weighted_mean
from jaxinfo._core.numerics.special import LOG_TWO_PI, log1pexp, quotient
from jaxinfo._kernels.special.extremes import sample_gumbel
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions.base import PerBatch, Points, diagonal_matrix
from jaxinfo.distributions.continuous import Symmetric

_VARIANCE = math.pi**2 / 3
_INFORMATION = {"loc": 1 / 3, "scale": (1 + _VARIANCE) / 3}  # at a scale of 1


class Logistic(Symmetric, builtin=True):
    """P(X ≤ x) = sigmoid((x − loc)/scale).

    Args:
        loc: the median, of shape `batch`.
        scale: positive, of shape `batch`.

    Example:
        >>> print(f"{ji.Logistic(0.0, 1.0).cdf(1.0):.4f}")
        0.7311
    """

    _constraints = {"loc": constraints.real, "scale": constraints.positive}

    def __init__(self, loc: Numbers, scale: Numbers):
        self._set_parameters(loc=loc, scale=scale)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        below, above = self._log_tails(x)
        return below + above - jnp.log(self.scale)

    def _log_tails(self, x: Points) -> LogTails:
        z = quotient(x - self.loc, self.scale)
        left, right = jnp.where(z < 0, z, 0), jnp.where(z < 0, 0, -z)
        shared = log1pexp(left + right)
        return left - shared, right - shared

    def _quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        return self.loc + self.scale * (log_below - log_above)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        # The difference of two Gumbel samples, whose right tails are not truncated by rounding.
        first, second = sample_gumbel(key, (2, *shape), self.float_type)
        return self.loc + self.scale * (first - second)

    def _entropy(self) -> PerBatch:
        return 2 + jnp.log(self.scale)

    def negentropy(self) -> PerBatch:
        return jnp.full_like(self.loc, (LOG_TWO_PI + math.log(_VARIANCE) - 3) / 2)

    def _stddev(self) -> PerBatch:
        return math.sqrt(_VARIANCE) * self.scale

    def _kurtosis(self) -> PerBatch:
        return jnp.full_like(self.loc, 1.2)

    def known_fisher_information(self) -> Float[Array, "2 2"]:
        return diagonal_matrix(jnp.stack([x / self.scale**2 for x in _INFORMATION.values()]))

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        loc = weighted_mean(data, weights)
        scale = (weights * jnp.abs(data - loc)).sum() / math.log(4)
        return self.unchecked(loc=loc, scale=jnp.maximum(scale, get_min_relative_scale(data.dtype)))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return super()._displaced({k: step[k] / math.sqrt(x) for k, x in _INFORMATION.items()})
