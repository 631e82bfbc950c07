"""The generalized Pareto distribution, for exceedances of a high threshold."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.moments import get_min_relative_scale, weighted_median
from jaxinfo._kernels.special.tails import LOG_HALF, LogTails, log_complement
from jaxinfo.distributions._shared.extreme_value_base import (
    DataSummary,
    ExtremeValueBase,
    Information,
    compute_standard_score,
)
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.fit_hooks import FitTraits


class GeneralizedPareto(ExtremeValueBase, builtin=True):
    """P(X > x) = (1 + tail·x/scale)^(−1/tail) for x ≥ 0.

    A positive `tail` is heavy, a negative one has an upper bound, and 0 gives the exponential
    distribution. A moment that diverges is inf, or NaN if it is undefined.

    Args:
        scale: positive, of shape `batch`.
        tail: the shape parameter ξ, of shape `batch`.

    Example:
        >>> print(ji.GeneralizedPareto(1.0, [0.5, 1.0]).mean())
        [ 2. inf]
    """

    _constraints = {"scale": constraints.positive, "tail": constraints.real}
    fit_traits = FitTraits("at least 0")

    def __init__(self, scale: Numbers, tail: Numbers):
        self._set_parameters(scale=scale, tail=tail)

    @property
    def loc(self) -> PerBatch:  # type: ignore[override]
        return jnp.zeros_like(self.scale)

    def _bounds(self) -> tuple[float, Array]:
        return 0, self._compute_endpoint(self.tail < 0, math.inf)

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return (x >= 0) & super().in_support(x)

    def _log_tails(self, x: Points) -> LogTails:
        level = self._compute_level(x)
        return log_complement(level), level

    def _quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        return self._invert_level(log_above)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        return self._invert_level(-jax.random.exponential(key, shape, self.float_type))

    def _entropy(self) -> PerBatch:
        return jnp.log(self.scale) + 1 + self.tail

    def _mean(self) -> PerBatch:
        return self._moment(1, lambda t: self.scale / (1 - t))

    def _mode(self) -> PerBatch:
        return self._compute_endpoint(self.tail < -1, 0.0)

    def _stddev(self) -> PerBatch:
        return self._moment(2, lambda t: self.scale / (1 - t) / jnp.sqrt(1 - 2 * t))

    def _skewness(self) -> PerBatch:
        return self._moment(3, lambda t: 2 * (1 + t) * jnp.sqrt(1 - 2 * t) / (1 - 3 * t))

    def _kurtosis(self) -> PerBatch:
        return self._moment(
            4, lambda t: 6 * (1 + t * (1 - t * (6 + 2 * t))) / (1 - 3 * t) / (1 - 4 * t)
        )

    @staticmethod
    def _standard_information(tail: PerBatch) -> Information:
        covariance_term = 1 / ((1 + tail) * (1 + 2 * tail))
        entries = jnp.stack(
            [(1 + tail) * covariance_term, covariance_term, covariance_term, 2 * covariance_term],
            -1,
        )
        return entries.reshape(*tail.shape, 2, 2)

    def can_fit(self, data: Data) -> Array:
        return data >= 0

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array]:
        weights = jnp.where(data > 0, weights, 0)
        median = weighted_median(data, weights)
        return jnp.zeros_like(median), jnp.where(weights.any(), median, 0)

    def _cover_data(self, summary: DataSummary, tail: Array) -> Self:
        inner = summary.scale / compute_standard_score(tail, LOG_HALF)
        outer = summary.maximum / compute_standard_score(tail, -summary.log_count)
        scale = jnp.maximum(jnp.where(tail < 0, outer, inner), get_min_relative_scale(tail.dtype))
        return self.unchecked(scale=scale, tail=tail)

    def rescaled(self, shift: Array, factor: Array) -> Self:
        # The shift is always 0. An endpoint just above the largest row must not round below it.
        margin = jnp.where(self.tail < -0.5, 4 * jnp.finfo(factor.dtype).eps, 0)
        return self._replace(scale=factor * self.scale * (1 + margin))

    def cluster_features(self, data: Data) -> Data:
        return jnp.cbrt(data)
