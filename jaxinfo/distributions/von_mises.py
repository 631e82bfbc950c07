"""Angles, directions and times of day."""

import math
from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.moments import get_min_relative_scale
from jaxinfo._core.numerics.special import clip_above
from jaxinfo._kernels.special import von_mises
from jaxinfo._kernels.special.tails import LogTails, refine_log_tails
from jaxinfo._kernels.special.von_mises import angle_between, versine
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._shared.registry import cross_entropy_rules, kl_rules
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.fit_hooks import FitTraits
from jaxinfo.distributions.normal import Normal

_PERIOD = 2 * math.pi


def _add_angles(x: Array, rotation: Array) -> Array:
    """The sum of two angles, in [−π, π]."""
    angle = clip_above(angle_between(x, -rotation), math.pi)
    return 0 - clip_above(-angle, math.pi)


class VonMises(ExponentialFamily, builtin=True):
    """A density ∝ exp(concentration·cos(x − loc)), in radians.

    `log_prob` and fits accept angles in any period. Samples, tails and quantiles are those of the
    angle in [−π, π]. `mean` is the mean direction, and the other moments are of the angle from it.

    Args:
        loc: the mean direction, of shape `batch`.
        concentration: positive, of shape `batch`.

    Example:
        >>> print(f"{ji.fit(ji.VonMises, [3.0, -3.1, 2.9]).distribution.loc:.2f}")
        3.03
    """

    _constraints = {"loc": constraints.real, "concentration": constraints.positive}
    fit_traits = FitTraits(estimate_is_exact=True, may_fix=("concentration",))

    loc: PerBatch
    concentration: PerBatch

    def __init__(self, loc: Numbers, concentration: Numbers):
        self._set_parameters(loc=loc, concentration=concentration)

    def circular_variance(self) -> PerBatch:
        """1 − E[cos(X − loc)], which distrax and NumPyro call the variance.

        Example:
            >>> print(f"{ji.VonMises(0.0, 2.0).circular_variance():.4f}")
            0.3022
        """
        return evaluate_formula(self, type(self)._circular_variance, 0)

    def _circular_variance(self) -> PerBatch:
        return von_mises.mean_versine(self.concentration)

    @property
    def period(self) -> float:
        return _PERIOD

    def _bounds(self) -> tuple[float, float]:
        return -math.pi, math.pi

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return jnp.isfinite(x)

    def _log_density_at(self, angle: Points) -> Float[Array, "*points"]:
        """The log-density at `angle` from `loc`."""
        return -self.concentration * versine(angle) - von_mises.log_scaled_normalizer(
            self.concentration
        )

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return von_mises.log_density(self.concentration, self.loc, x)

    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Float[Array, "*points"]:
        return self._log_density_at(angle_between(anchor, self.loc) + offset)

    def _log_tails(self, x: Points) -> LogTails:
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, self.batch_shape))
        bound = jnp.full_like(x, math.pi)
        return refine_log_tails(
            *self.unchecked_log_mass(jnp.stack([-bound, x]), jnp.stack([x, bound]))
        )

    def unchecked_log_mass(self, low: Points, high: Points) -> Float[Array, "*points"]:
        """The log-mass of an arc in any period. An unbounded interval is clipped to [−π, π]."""
        is_arc = jnp.isfinite(low) & jnp.isfinite(high)
        low, high = (jnp.where(is_arc, x, jnp.clip(x, -math.pi, math.pi)) for x in (low, high))
        high = jnp.where(high < low, low, jnp.where(high > low + _PERIOD, low + _PERIOD, high))
        return clip_above(von_mises.log_mass(self.concentration, self.loc, low, high), 0.0)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        return _add_angles(von_mises.sample(key, self.concentration, shape), self.loc)

    def _entropy(self) -> PerBatch:
        kappa = self.concentration
        return von_mises.log_scaled_normalizer(kappa) + kappa * self._circular_variance()

    def raise_to_power(self, alpha: Array) -> Self:
        # At an order of 0 the limit is the uniform distribution, which is still normalizable.
        return self._replace(concentration=jnp.maximum(alpha * self.concentration, 1e-15))

    def _mean(self) -> PerBatch:
        return _add_angles(self.loc, jnp.zeros_like(self.loc))

    def _mode(self) -> PerBatch:
        return self._mean()

    def _variance(self) -> PerBatch:
        half = von_mises.build_arc(self.concentration)
        return half.mean(half.angles**2)

    def _skewness(self) -> PerBatch:
        return jnp.zeros_like(self.loc)

    def _kurtosis(self) -> PerBatch:
        half = von_mises.build_arc(self.concentration)
        return half.mean(jnp.square(half.angles**2 / self._variance()[None])) - 3

    def _circular_moments(self, center: PerBatch) -> Array:
        shift = angle_between(self.loc, center)
        side = jnp.where(shift < 0, -1, 1)
        kappa, distance = jnp.broadcast_arrays(self.concentration, side * shift)
        half, outer_arc = (
            von_mises.build_arc(kappa),
            von_mises.build_arc(kappa, math.pi - distance, distance),
        )
        outer_mass = jnp.exp(self._log_density_at(math.pi - distance)) * outer_arc.area

        def compute_moment(order: int) -> Array:
            unwrapped = half.mean((shift + half.angles) ** order + (shift - half.angles) ** order)
            # The mass beyond the antipode of `center` moves by one period.
            angles = shift + side * outer_arc.angles
            correction = outer_arc.mean((angles - side * _PERIOD) ** order - angles**order)
            return unwrapped / 2 + outer_mass * correction

        resultant = [von_mises.mean_cosine(kappa) * f(shift) for f in (jnp.sin, jnp.cos)]
        return jnp.stack([*resultant, *map(compute_moment, (2, 3, 4))])

    def _natural(self) -> tuple[Array, ...]:
        return tuple(self.concentration * x for x in self._statistics(self.loc))

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return jnp.cos(x), jnp.sin(x)

    def _log_normalizer(self) -> PerBatch:
        return self.concentration + von_mises.log_scaled_normalizer(self.concentration)

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"loc": jnp.arctan2(natural[1], natural[0]), "concentration": jnp.hypot(*natural)}

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        def compute_mean_angle(origin: Array) -> Array:
            angles = angle_between(data, origin)
            cosine, sine = ((weights * x).sum() for x in self._statistics(angles))
            return jnp.arctan2(sine, jnp.where((cosine == 0) & (sine == 0), 1, cosine))

        # A second pass preserves the precision of tightly concentrated angles.
        initial = lax.stop_gradient(compute_mean_angle(jnp.zeros((), data.dtype)))
        loc = initial + compute_mean_angle(initial)
        if "loc" in self.parameters:  # bootstrap replicates must stay in this period
            loc += _PERIOD * jnp.round((self.loc - loc) / _PERIOD)
        floor = get_min_relative_scale(data.dtype)
        angles = angle_between(data, loc)
        cosine = jnp.maximum((weights * jnp.cos(angles)).sum(), floor**2)
        circular_variance = (weights * versine(angles)).sum() + floor**2 / 2
        return self.unchecked(
            loc=loc, concentration=von_mises.solve_concentration(cosine, circular_variance)
        )

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        # Approximately the Fisher information in both limits of the concentration, but with a floor
        # where the density is nearly flat.
        kappa = self.concentration
        loc_information = kappa * (kappa / jnp.hypot(kappa, 2)) + 0.01
        log_information = jnp.square(kappa / jnp.hypot(kappa, 1)) / 2 + 0.01
        return self._replace(
            loc=self.loc + step["loc"] * lax.rsqrt(loc_information),
            concentration=kappa * jnp.exp(step["concentration"] * lax.rsqrt(log_information)),
        )

    def widths(self) -> PerBatch:
        return lax.rsqrt(self.concentration)

    def cluster_features(self, data: Data) -> Float[Array, "rows ... 2"]:
        return jnp.stack(self._statistics(data), -1)


@kl_rules.register(VonMises, VonMises)
def _kl(p: VonMises, q: VonMises) -> PerBatch:
    a, b = p.concentration, q.concentration
    loc_term = b * von_mises.mean_cosine(a) * versine(angle_between(p.loc, q.loc))
    return loc_term + von_mises.concentration_divergence(a, b)


@cross_entropy_rules.register(VonMises, Normal)
def _cross_entropy_to_normal(p: VonMises, q: Normal) -> PerBatch:
    # The general formula would use the moments about the mean direction. But the mass beyond the
    # nearer of ±π wraps by one period, which changes its squared distance from q's mean.
    center = p._mean()
    side = jnp.where(center < 0, -1, 1)
    distance = math.pi - side * center
    outer_arc = von_mises.build_arc(p.concentration, distance, side * center)
    mass = jnp.exp(p._log_density_at(distance)) * outer_arc.area
    correction = 2 * _PERIOD * mass * (side * q.loc - outer_arc.mean(outer_arc.angles - distance))
    return (p._variance() + correction) / (2 * q.scale**2) - q.unchecked_log_prob(center)
