"""A normal density on an interval, computed relative to its largest value there.

The normal's own log-density and log-mass are both about −z²/2 at a bound z standard deviations
away, so their difference has an absolute error of z²·eps. Here that term is never formed.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfo._core.arrays import add_axes, pad_rank
from jaxinfo._core.numerics.special import is_double, log_or_neg_inf, quotient
from jaxinfo._kernels.quadrature.rules import make_gauss_legendre
from jaxinfo._kernels.special.tails import Values, normal_hazard


def clip(x: Array, low: Array, high: Array) -> Array:
    """As `jnp.clip`, but with a derivative in `x` of 1, not ½, on a bound."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _compute_hazard(z: Array) -> Array:
    """Return the standard normal's density divided by its upper tail, for z ≥ 0."""
    threshold = 8 if is_double(z) else 4
    is_far = z > threshold
    y = jnp.where(is_far, 0, z) * math.sqrt(0.5)
    near = math.sqrt(2 / math.pi) * jnp.exp(-y * y) / lax.erfc(y)
    return jnp.where(is_far, normal_hazard(jnp.where(is_far, z, threshold)), near)


def _compute_decay(z: Array, width: Array) -> Array:
    """Return the decrease in the standard normal's log-density from z to z + width."""
    return width * (z + width / 2)


class RestrictedNormal(NamedTuple):
    """A multiple of the density of Normal(loc, scale), whose mass on [low, high] is at most 3."""

    loc: Values
    scale: Values
    low: Values
    high: Values

    @property
    def origin(self) -> Values:
        """The mode."""
        return clip(self.loc, self.low, self.high)

    @property
    def _origin_z(self) -> Values:
        return quotient(self.origin - self.loc, self.scale)

    @property
    def _factor(self) -> Values:
        """The density at `origin` times `scale`."""
        return 1 + jnp.abs(lax.stop_gradient(self._origin_z))

    def _log_height(self, offset: Values) -> Values:
        """The log-density at origin + offset, minus that at `origin`."""
        is_infinite = jnp.isinf(offset)
        width = quotient(jnp.where(is_infinite, 0, offset), self.scale)
        return jnp.where(is_infinite, -jnp.inf, -_compute_decay(self._origin_z, width))

    def unchecked_log_prob(self, x: Values) -> Values:
        return self._log_prob_at_offset(self.origin, x - self.origin)

    def _log_prob_at_offset(self, anchor: Values, offset: Values) -> Values:
        log_peak = jnp.log(self._factor) - jnp.log(self.scale)
        return self._log_height((anchor - self.origin) + offset) + log_peak

    def _split(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """Split an interval at its mode into two right-facing sides, along a new first axis.

        Returns the standard score of a side's start, its standardized width, and whether that is
        effectively infinite, in which case the returned width is 0.
        """
        mode = clip(self.loc, low, high)
        z, *lengths = jnp.broadcast_arrays(
            quotient(mode - self.loc, self.scale),
            jnp.where(self.loc < low, 0, mode - low),  # selected, or large gradients would cancel
            jnp.where(self.loc > high, 0, high - mode),
        )
        z, length = jnp.stack([-z, z]), jnp.stack(lengths)
        decay = lax.stop_gradient(_compute_decay(z, length / self.scale))
        is_open = (length > 0) & (decay > float(jnp.finfo(z.dtype).max) ** 0.5)
        return z, quotient(jnp.where(is_open, 0, length), self.scale), is_open

    def unchecked_log_mass(self, low: Values, high: Values) -> Values:
        is_empty = low >= high
        low, high = (jnp.where(is_empty, self.origin, x) for x in (low, high))
        z, width, is_open = self._split(low, high)
        # A side's mass is a difference of two tails, or where that cancels, a quadrature.
        decay = _compute_decay(z, width)
        is_narrow = (decay < 1) & ~is_open
        nodes, weights = make_gauss_legendre(12 if is_double(z) else 6, z)
        densities = jnp.exp(-_compute_decay(z, nodes * jnp.where(is_narrow, width, 0)))
        narrow = self._factor * jnp.where(is_narrow, width, 0) * (weights * densities).sum(0)
        scores = jnp.where(is_narrow, 0, jnp.stack([z, z + width]))
        start, stop = quotient(self._factor, _compute_hazard(scores))
        wide = start - jnp.where(is_open, 0, jnp.exp(-decay) * stop)
        log_mass = log_or_neg_inf(jnp.where(is_narrow, narrow, wide).sum(0))
        log_mass += self._log_height(clip(self.loc, low, high) - self.origin)
        return jnp.where(is_empty, -jnp.inf, log_mass)

    def invert_masses(self, log_below: Values, log_above: Values) -> tuple[Values, Values]:
        """Return the x with these log-masses on [low, x] and [x, high], and its log-tail."""

        def compute_log_tail(z: Array, width: Array) -> tuple[Array, Array]:
            hazard = _compute_hazard(z + width)
            return -_compute_decay(z, width) - jnp.log(quotient(hazard, self._factor)), hazard

        *levels, _ = jnp.broadcast_arrays(log_below, log_above, self.origin)
        z, width, is_open = self._split(pad_rank(self.low, levels[0].ndim), self.high)
        is_outward = z >= 0
        z = jnp.where(is_outward, z, 0)
        log_outside = jnp.where(is_open, -jnp.inf, compute_log_tail(z, width)[0])
        tails = jnp.logaddexp(log_outside, jnp.stack(levels))
        is_left = ~is_outward[1] | (is_outward[0] & (tails[0] < tails[1]))
        target = jnp.where(is_left, tails[0], tails[1])
        # Newton's method, from the root of a quadratic. The log-tail's curvature is −0.64 to −1.
        start, hazard = compute_log_tail(jnp.abs(self._origin_z), jnp.zeros_like(self.origin))
        excess = jnp.maximum(start - target, 0)
        distance = 2 * excess / (hazard + jnp.hypot(hazard, jnp.sqrt(1.8 * excess)))
        z = jnp.where(is_left, z[0], z[1])
        for remaining_steps in range(4 if is_double(z) else 3, 0, -1):
            # Two steps from a root give its first three derivatives.
            distance = lax.stop_gradient(distance) if remaining_steps >= 2 else distance
            log_tail, hazard = compute_log_tail(z, distance)
            distance += quotient(log_tail - target, hazard)
        return self.origin + self.scale * jnp.where(is_left, -distance, distance), target

    def _make_quadrature(self) -> tuple[Array, Array, Array]:
        """Return standardized offsets from `origin`, their decays and masses, on two new axes."""
        node_count, max_decay = (56, 60) if is_double(self.loc) else (24, 28)
        z, width, is_open = self._split(self.low, self.high)
        magnitude = jnp.abs(lax.stop_gradient(z))
        max_width = 2 * max_decay / (magnitude + jnp.hypot(magnitude, math.sqrt(2 * max_decay)))
        width = jnp.where(is_open | (width > max_width), max_width, width)
        nodes, weights = make_gauss_legendre(node_count, z)
        decays = _compute_decay(z, nodes * width)
        sides = add_axes(jnp.array([-1, 1], z.dtype), z.ndim - 1)
        return sides * nodes * width, decays, weights * (width * self._factor) * jnp.exp(-decays)

    def compute_moment(self, order: int) -> Values:
        """Return the mean, the standard deviation, or a standardized moment of order 3 or 4."""
        offsets, _, masses = self._make_quadrature()
        probs = quotient(masses, masses.sum((0, 1)))
        unit = lax.stop_gradient(jnp.abs(offsets).max((0, 1)))
        offsets = quotient(offsets, unit)
        mean = (probs * offsets).sum((0, 1))
        if order == 1:
            return self.origin + self.scale * (unit * mean)
        stddev = jnp.sqrt((probs * jnp.square(offsets - mean)).sum((0, 1)))
        if order == 2:
            return self.scale * (unit * stddev)
        return (probs * ((offsets - mean) / stddev) ** order).sum((0, 1))

    def compute_entropy(self) -> Values:
        _, decays, masses = self._make_quadrature()
        total = masses.sum((0, 1))
        log_width = jnp.log(total) + (jnp.log(self.scale) - jnp.log(self._factor))
        return quotient((masses * decays).sum((0, 1)), total) + log_width
