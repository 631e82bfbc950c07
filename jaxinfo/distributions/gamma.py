"""The gamma distribution, for waiting times and other positive quantities."""

import math
from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.compensated import log_cross_ratio, product_difference
from jaxinfo._core.numerics.moments import get_min_relative_scale
from jaxinfo._core.numerics.special import (
    LOG_TWO_PI,
    deviance,
    is_double,
    quotient,
    weighted_expm1mx,
)
from jaxinfo._kernels.special.gamma_densities import gamma_log_density
from jaxinfo._kernels.special.gamma_sampling import sample_log_gamma
from jaxinfo._kernels.special.tails import LogTails, gamma_tails, invert_normal_log_tail
from jaxinfo.distributions._numerical.quantiles import attach_implicit_gradient, refine_quantile
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.continuous import Positive
from jaxinfo.distributions.exponential_family import ExponentialFamily


def temper_concentration(a: Array, alpha: Array) -> Array:
    """1 + alpha·(a − 1), accurate for a small `alpha`, and exactly a at an `alpha` of 1."""
    return jnp.where(alpha < 0.5, 1 + alpha * (a - 1), a + (alpha - 1) * (a - 1))


def clip_underflow(x: Points, log_x: Array) -> tuple[Points, Array]:
    """Clip `x` from below so that no formula underflows. Also return `log_x` − log(clipped x)."""
    min_value = float(jnp.finfo(x.dtype).tiny) ** 0.8
    return jnp.where(x < min_value, min_value, x), jnp.where(
        x < min_value, log_x - math.log(min_value), 0
    )


class Gamma(Positive, ExponentialFamily, builtin=True):
    """The density rateᵃ·xᵃ⁻¹·e^(−rate·x) / Γ(a), with a = `concentration`.

    Args:
        concentration: positive, of shape `batch`.
        rate: likewise.

    Example:
        >>> print(f"{ji.entropy(ji.Gamma(1e6, 1.0)):.4f}")
        8.3267
    """

    _constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    _log_density_checks_support = True

    concentration: PerBatch
    rate: PerBatch

    def __init__(self, concentration: Numbers, rate: Numbers):
        self._set_parameters(concentration=concentration, rate=rate)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return gamma_log_density(self.concentration, self.rate, x)

    def _log_tails(self, x: Points) -> LogTails:
        return gamma_tails(self.concentration, self.rate, x)

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        a, z = self.concentration, invert_normal_log_tail(jnp.minimum(log_below, log_above))
        # Wilson and Hilferty's cube of a normal, or near 0 the power that bounds the cdf.
        root = 1 - 1 / (9 * a) + jnp.where(log_below < log_above, -z, z) / jnp.sqrt(9 * a)
        initial = jnp.maximum(a * root**3, jnp.exp((log_below + lax.lgamma(a + 1)) / a)) / self.rate
        return attach_implicit_gradient(
            self, refine_quantile(self, initial, log_below, log_above), log_below, log_above
        )

    @property
    def open_bounds(self) -> tuple[float, ...]:
        return (0,)

    def log_prob_of_samples(self, x: Points, logs: Array | None) -> Float[Array, "*points"]:
        x, log_offset = (x, 0) if logs is None else clip_underflow(x, logs[..., 0])
        return self.unchecked_log_prob(x) + (self.concentration - 1) * log_offset

    def _sample_with_logs(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        relative = sample_log_gamma(key, self.concentration, shape)
        samples = jnp.maximum(self._mean() * jnp.exp(relative), jnp.finfo(relative.dtype).tiny)
        return samples, jnp.stack([relative + jnp.log(self._mean()), 0 * relative], -1)

    def _entropy(self) -> PerBatch:
        normal = (LOG_TWO_PI + 1 + jnp.log(self.concentration)) / 2 - jnp.log(self.rate)
        return normal - self.negentropy()

    def negentropy(self) -> PerBatch:
        return stirling.gamma_negentropy(self.concentration)

    def raise_to_power(self, alpha: Array) -> Self:
        concentration = temper_concentration(self.concentration, alpha)
        return self._replace(concentration=concentration, rate=alpha * self.rate)

    def _mean(self) -> PerBatch:
        return self.concentration / self.rate

    def mean_relative_to(self, origin: Array) -> PerBatch:
        ones = jnp.ones_like(self.rate)
        return product_difference(self.concentration, ones, self.rate, origin) / self.rate

    def _mode(self) -> PerBatch:
        return jnp.maximum(self.concentration - 1, 0) / self.rate

    def _stddev(self) -> PerBatch:
        return jnp.sqrt(self.concentration) / self.rate

    def _variance(self) -> PerBatch:
        return self._mean() / self.rate

    def _skewness(self) -> PerBatch:
        return 2 * lax.rsqrt(self.concentration)

    def _kurtosis(self) -> PerBatch:
        return 6 / self.concentration

    def compute_jensen_gap(self) -> PerBatch:
        return stirling.log_minus_digamma(self.concentration)

    def _natural(self) -> tuple[Array, ...]:
        return self.concentration - 1, -self.rate

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return jnp.log(x), x

    def _log_normalizer(self) -> PerBatch:
        return stirling.log_gamma(self.concentration) - self.concentration * jnp.log(self.rate)

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"concentration": natural[0] + 1, "rate": -natural[1]}

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        # Two passes over the rows: the second also corrects the rounding error of the first mean.
        reference = (weights * data).sum(0)
        correction = (weights * (data - reference)).sum(0)
        jensen_gap = (weights * deviance(reference, data)).sum(0) / reference
        jensen_gap = jnp.maximum(jensen_gap - jnp.square(correction / reference) / 2, 0)
        jensen_gap += get_min_relative_scale(data.dtype) ** 2 / 2
        # Solve log a − ψ(a) = jensen_gap by Newton's method in 1/a, from a start within 1.5%.
        a = (3 - jensen_gap + jnp.sqrt((jensen_gap - 3) ** 2 + 24 * jensen_gap)) / (12 * jensen_gap)
        for _ in range(3 if is_double(data) else 2):
            derivative = 0.5 + a * (a * stirling.remainder_curvature(a))
            a = 1 / (1 / a - (stirling.log_minus_digamma(a) - jensen_gap) / derivative)
        return self.unchecked(concentration=a, rate=a / (reference + correction))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        # The shape at a fixed mean, and the mean, are orthogonal.
        growth = jnp.exp(math.sqrt(2) * step["concentration"])
        shrink = jnp.exp(step["rate"] * lax.rsqrt(self.concentration))
        return self._replace(
            concentration=self.concentration * growth, rate=self.rate * growth * shrink
        )

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        step_size = lax.rsqrt(self.concentration + 1)
        return self._replace(
            **{k: x * jnp.exp(step_size * step[k]) for k, x in self.parameters.items()}
        )

    def widths(self) -> PerBatch:
        return lax.rsqrt(self.concentration)


@kl_rules.register(Gamma, Gamma)
def gamma_kl(p: Gamma, q: Gamma) -> PerBatch:
    a, b = jnp.broadcast_arrays(p.concentration, q.concentration)
    means = weighted_expm1mx(b, log_cross_ratio(a, q.rate, b, p.rate), a * quotient(q.rate, p.rate))
    return means + stirling.shape_divergence(a, b, b - a)
