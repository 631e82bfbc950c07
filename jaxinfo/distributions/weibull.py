"""The Weibull distribution, for lifetimes, strengths and wind speeds."""

import math
from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.moments import compute_mean_and_variance
from jaxinfo._core.numerics.special import LOG_TWO_PI, expm1mx, log_ratio, quotient, xlogy
from jaxinfo._kernels.special import extremes
from jaxinfo._kernels.special.extremes import EULER
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.continuous import Positive
from jaxinfo.distributions.gamma import clip_underflow

_GUMBEL_STDDEV = math.pi / math.sqrt(6)  # the standard deviation of log X, times the concentration


class Weibull(Positive, builtin=True):
    """P(X > x) = exp(−(x/scale)^concentration) for x ≥ 0.

    Args:
        concentration: the shape parameter, positive, of shape `batch`.
        scale: positive, of shape `batch`.

    Example:
        >>> print(f"{ji.Weibull(2.0, 10.0).mean():.3f}")
        8.862
    """

    _constraints = {"concentration": constraints.positive, "scale": constraints.positive}

    concentration: PerBatch
    scale: PerBatch

    def __init__(self, concentration: Numbers, scale: Numbers):
        self._set_parameters(concentration=concentration, scale=scale)

    def _log_density_at(self, log_relative: Points) -> Float[Array, "*points"]:
        """The log-density at x = scale·exp(log_relative)."""
        k = self.concentration
        return log_ratio(k, self.scale) + (k - 1) * log_relative - extremes.hazard(k * log_relative)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        at_zero = xlogy(self.concentration - 1, jnp.zeros_like(x)) - jnp.log(self.scale)
        inside = self._log_density_at(log_ratio(jnp.where(x == 0, self.scale, x), self.scale))
        return jnp.where(x == 0, at_zero, inside)

    def _log_tails(self, x: Points) -> LogTails:
        return extremes.exponential_log_tails(self.concentration * log_ratio(x, self.scale))

    def _scale_by_exp(self, log_relative: Array) -> Array:
        """scale·exp(log_relative). The exponential is split, since alone it may be out of range."""
        root = jnp.exp(log_relative / 2)
        return self.scale * root * root

    def _quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        log_hazard = extremes.exponential_log_quantile(log_below, log_above)
        return self._scale_by_exp(log_hazard / self.concentration)

    @property
    def open_bounds(self) -> tuple[float, ...]:
        return (0,)

    def log_prob_of_samples(self, x: Points, logs: Array | None) -> Float[Array, "*points"]:
        if logs is None:
            return self.unchecked_log_prob(x)
        clipped, log_offset = clip_underflow(x, logs[..., 0])
        inside = self._log_density_at(log_ratio(clipped, self.scale) + log_offset)
        return jnp.where(x < 0, -jnp.inf, inside)

    def _sample_with_logs(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        relative = -extremes.sample_gumbel(key, shape, self.float_type) / self.concentration
        samples = jnp.maximum(self._scale_by_exp(relative), jnp.finfo(relative.dtype).tiny)
        return samples, jnp.stack([relative + jnp.log(self.scale), 0 * relative], -1)

    @property
    def _power(self) -> PerBatch:
        """X is scale·E^power, for a standard exponential E."""
        return 1 / self.concentration

    def _entropy(self) -> PerBatch:
        return 1 + EULER * (1 - self._power) + log_ratio(self.scale, self.concentration)

    def negentropy(self) -> PerBatch:
        return (LOG_TWO_PI - 1) / 2 + extremes.log_std(self._power) - EULER * (1 - self._power)

    def compute_jensen_gap(self) -> PerBatch:
        return self._power**2 * extremes.log_gamma_quadratic_coefficient(self._power)

    def _mean(self) -> PerBatch:
        return self._scale_by_exp(self._power * extremes.log_mean(self._power))

    def mean_relative_to(self, origin: Array) -> PerBatch:
        growth = jnp.expm1(self._power * extremes.log_mean(self._power))
        return self.scale - origin + self.scale * growth

    def _mode(self) -> PerBatch:
        has_peak = self.concentration > 1
        k = jnp.where(has_peak, self.concentration, 2)
        return jnp.where(has_peak, self._scale_by_exp(log_ratio(k - 1, k) / k), 0)

    def _stddev(self) -> PerBatch:
        return self._power * self._scale_by_exp(extremes.log_std(self._power))

    def _skewness(self) -> PerBatch:
        return extremes.skewness(self._power)

    def _kurtosis(self) -> PerBatch:
        return extremes.kurtosis(self._power)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        weights = jnp.where(weights.any(), weights, 1 / len(data))  # for an empty component
        origin = lax.stop_gradient(jnp.where(weights > 0, data, 0).max())
        logs = jnp.where(weights > 0, log_ratio(data, origin), 0)
        mean, variance = compute_mean_and_variance(logs, weights)

        def take_newton_step(k: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            """Newton's step on the profile likelihood's equation, k·(tilted mean − mean) = 1."""
            tilt = weights * jnp.exp(k * logs)
            tilted_mean, tilted_variance = compute_mean_and_variance(logs, tilt / tilt.sum())
            mean_shift = jnp.maximum(tilted_mean - mean, k * tilted_variance / 4)
            scale = origin * jnp.exp(jnp.log(tilt.sum()) / k)
            return k * (k * mean_shift) ** -(mean_shift / (mean_shift + k * tilted_variance)), (
                k,
                scale,
            )

        k, scale = lax.scan(take_newton_step, _GUMBEL_STDDEV * lax.rsqrt(variance), length=4)[1]
        return self.unchecked(concentration=k[-1], scale=scale[-1])

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        # The concentration is orthogonal to log(scale) + (1 − γ)/concentration.
        growth = step["concentration"] / _GUMBEL_STDDEV
        shift = (step["scale"] - (1 - EULER) * jnp.expm1(-growth)) / self.concentration
        return self._replace(
            concentration=self.concentration * jnp.exp(growth), scale=self.scale * jnp.exp(shift)
        )

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        return self._replace(
            concentration=self.concentration * jnp.exp(step["concentration"] / _GUMBEL_STDDEV),
            scale=self.scale * jnp.exp(step["scale"] / self.concentration),
        )

    def widths(self) -> PerBatch:
        return self._power


@kl_rules.register(Weibull, Weibull)
def _kl(p: Weibull, q: Weibull) -> PerBatch:
    a, b = p.concentration, q.concentration
    relative_difference = quotient(b - a, a)
    shapes = relative_difference * (
        relative_difference
        * extremes.log_gamma_quadratic_coefficient(relative_difference, quotient(b, a))
    )
    # The logarithm of E[(X/q.scale)^b], which is 0 at the best scale for q.
    mismatch = (
        b * log_ratio(p.scale, q.scale) + log_ratio(b, a) + shapes - EULER * relative_difference
    )
    return shapes + expm1mx(mismatch)
