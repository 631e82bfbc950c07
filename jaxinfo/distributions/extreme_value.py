"""The generalized extreme value distribution, for block maxima."""

import math
from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.moments import compute_median_and_mad, get_min_relative_scale
from jaxinfo._kernels.special import extremes
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions._shared.extreme_value_base import (
    DataSummary,
    ExtremeValueBase,
    Information,
    compute_standard_score,
)
from jaxinfo.distributions.base import PerBatch, Points


class GeneralizedExtremeValue(ExtremeValueBase, builtin=True):
    """P(X ≤ x) = exp(−(1 + tail·z)^(−1/tail)), with z = (x − loc)/scale.

    A positive `tail` is heavy, a negative one has an upper bound, and 0 gives the Gumbel
    distribution. SciPy's `c` is −tail. A moment that diverges is inf, or NaN if it is undefined.

    Args:
        loc: of shape `batch`.
        scale: positive, of shape `batch`.
        tail: the shape parameter ξ, of shape `batch`.

    Example:
        >>> print(f"{ji.GeneralizedExtremeValue(0.0, 1.0, 0.0).mean():.4f}")
        0.5772
    """

    _constraints = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "tail": constraints.real,
    }

    def __init__(self, loc: Numbers, scale: Numbers, tail: Numbers):
        self._set_parameters(loc=loc, scale=scale, tail=tail)

    def _bounds(self) -> tuple[Array, Array]:
        return self._compute_endpoint(self.tail > 0, -math.inf), self._compute_endpoint(
            self.tail < 0, math.inf
        )

    def _log_density_at(self, level: Points) -> Float[Array, "*points"]:
        return super()._log_density_at(level) - extremes.hazard(level)

    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Float[Array, "*points"]:
        return self._replace(loc=self.loc - anchor).unchecked_log_prob(offset)

    def _log_tails(self, x: Points) -> LogTails:
        above, below = extremes.exponential_log_tails(self._compute_level(x))
        return below, above

    def _quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        return self._invert_level(extremes.exponential_log_quantile(log_above, log_below))

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        return self._invert_level(-extremes.sample_gumbel(key, shape, self.float_type))

    def _entropy(self) -> PerBatch:
        return jnp.log(self.scale) + 1 + extremes.EULER * (1 + self.tail)

    def _mean(self) -> PerBatch:
        return self._moment(1, lambda tail: self._invert_level(extremes.log_mean(-tail)))

    def _mode(self) -> PerBatch:
        has_peak = self.tail > -1
        peak = self._invert_level(jnp.log1p(jnp.where(has_peak, self.tail, 0)))
        return jnp.where(has_peak, peak, self._bounds()[1])

    def _stddev(self) -> PerBatch:
        return self._moment(2, lambda tail: self.scale * jnp.exp(extremes.log_std(-tail)))

    def _skewness(self) -> PerBatch:
        return self._moment(3, lambda tail: -extremes.skewness(-tail))

    def _kurtosis(self) -> PerBatch:
        return self._moment(4, lambda tail: extremes.kurtosis(-tail))

    @staticmethod
    def _standard_information(tail: PerBatch) -> Information:
        return extremes.extreme_value_information(tail)

    def can_fit(self, data: Data) -> Array:
        return jnp.isfinite(data)

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array]:
        # A fixed `loc` becomes 0 in standardized units, which `_cover_data` relies on.
        median, scale = compute_median_and_mad(data, weights)
        return self.loc.mean() if "loc" in self._fixed_names else median, scale

    def _cover_data(self, summary: DataSummary, tail: Array) -> Self:
        # On the bounded side, the most extreme row is at most at its typical quantile.
        edge = jnp.where(tail < 0, summary.maximum, summary.minimum)
        outer = compute_standard_score(
            tail, jnp.where(tail < 0, -summary.log_count, jnp.log(summary.log_count))
        )
        median, quartile = (
            compute_standard_score(tail, math.log(-math.log(p))) for p in (0.5, 0.25)
        )
        scale = (edge - summary.center) / (outer - median)
        scale = jnp.maximum(scale, summary.scale / (median - quartile) / 2)
        scale = jnp.maximum(scale, edge / outer) if "loc" in self._fixed_names else scale
        # With a fixed `scale`, only a `loc` at the extreme row is certain to cover the data.
        loc = edge if "scale" in self._fixed_names else summary.center - scale * median
        scale = jnp.maximum(scale, get_min_relative_scale(tail.dtype))
        return self.unchecked(loc=loc, scale=scale, tail=tail)

    def rescaled(self, shift: Array, factor: Array) -> Self:
        # For a `tail` far from 0 the fitted endpoint is just beyond the most extreme row, so round
        # it outward.
        offset, scale = factor * self.loc, factor * self.scale
        magnitude = jnp.abs(shift + offset) / 2 + 2 * jnp.abs(offset) + 8 * scale
        outwards = jnp.where(jnp.abs(self.tail) > 0.25, -jnp.sign(self.tail), 0)
        margin = lax.stop_gradient(outwards * jnp.finfo(magnitude.dtype).eps * magnitude)
        return self._replace(loc=shift + (offset + margin), scale=scale)
