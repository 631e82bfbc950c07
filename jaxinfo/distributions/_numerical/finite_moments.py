"""The moments of finitely many weighted components, each a point or a distribution."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import add_axes
from jaxinfo._core.numerics.compensated import next_power_of_two
from jaxinfo._core.numerics.special import quotient, safe_sqrt, weighted_sum
from jaxinfo.distributions._shared.periodic import compute_center
from jaxinfo.distributions.base import Distribution, PerCoordinate


class FiniteMoments(Distribution):
    """Derives the moments from `_atoms` and `_map_components`."""

    def _atoms(self) -> tuple[Float[Array, "*batch_atoms_and_event"], Float[Array, "*batch atoms"]]:
        """Return the components' means and probabilities."""
        raise NotImplementedError

    def _map_components(self, moment: Callable[[Distribution], Array]) -> Array:
        """Return `moment` of each component. For points it is 0."""
        return jnp.zeros((), self.float_type)

    def _average(self, values: Array, keepdims: bool = False) -> PerCoordinate:
        ndim = len(self.event_shape)
        mean = weighted_sum(values, add_axes(self._atoms()[1], ndim), -1 - ndim)
        return jnp.expand_dims(mean, -1 - ndim) if keepdims else mean

    def _compute_deviations(self) -> Float[Array, "*batch_atoms_and_event"]:
        # The second pass removes the rounding error of the first mean.
        deviations = self._atoms()[0]
        for _ in range(2):
            mean = self._average(deviations, keepdims=True)
            deviations -= jnp.where(jnp.isinf(mean), 0, mean)
        return deviations

    def _compute_central_moment(self, order: int) -> tuple[Array, Array | float]:
        """Return E[((X − mean) / unit)^order] and `unit`, a scale that prevents overflow."""
        if (period := self.period) is not None:
            return self._circular_moments(self._mean())[order], period / math.tau
        axis = -1 - len(self.event_shape)
        offset, stddev = self._compute_deviations(), self._map_components(lambda d: d._stddev())
        magnitude = jnp.sqrt(add_axes(self._atoms()[1], -1 - axis)) * jnp.maximum(
            abs(offset), stddev
        )
        magnitude = lax.stop_gradient(jnp.where(jnp.isfinite(magnitude), magnitude, 0))
        magnitude = magnitude.max(axis, keepdims=True)
        unit = jnp.where(magnitude > 0, next_power_of_two(magnitude / 4), 1)
        offset, variance = quotient(offset, unit), jnp.square(quotient(stddev, unit))
        if self.is_discrete:  # the variance may be 0, where its square root has no derivative
            variance = quotient(quotient(self._map_components(lambda d: d._variance()), unit), unit)
        terms = offset**order
        for k in range(2, order + 1):
            central = variance
            if k > 2:
                moment = (lambda d: d._skewness()) if k == 3 else (lambda d: d._kurtosis())
                standardized = self._map_components(moment) + 3 * (k == 4)
                central = jnp.where(variance == 0, 0, standardized) * variance ** (k / 2)
            terms += math.comb(order, k) * offset ** (order - k) * central
        return self._average(terms), unit.squeeze(axis)

    def _mean(self) -> PerCoordinate:
        if (period := self.period) is None:
            return self._average(self._atoms()[0])
        center = jnp.broadcast_to(compute_center(self), self.batch_shape + self.event_shape)
        return center + jnp.arctan2(*self._circular_moments(center)[:2]) * (period / math.tau)

    def _variance(self) -> PerCoordinate:
        moment, unit = self._compute_central_moment(2)
        return moment * unit * unit

    def _stddev(self) -> PerCoordinate:
        moment, unit = self._compute_central_moment(2)
        return safe_sqrt(moment) * unit

    def _skewness(self) -> PerCoordinate:
        return self._compute_central_moment(3)[0] / self._compute_central_moment(2)[0] ** 1.5

    def _kurtosis(self) -> PerCoordinate:
        return self._compute_central_moment(4)[0] / self._compute_central_moment(2)[0] ** 2 - 3
