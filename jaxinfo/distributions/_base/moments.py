"""The optional closed forms of a family: its moments, mode and entropy."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.numerics.special import safe_sqrt
from jaxinfo.distributions._base.core import DistributionCore, PerBatch, PerCoordinate


class MomentMixin(DistributionCore):
    """A formula that the family does not override raises `NotImplementedError`."""

    def _mean(self) -> PerCoordinate:
        raise self._make_not_implemented_error("mean")

    def _variance(self) -> PerCoordinate:
        if type(self)._stddev is MomentMixin._stddev:
            raise self._make_not_implemented_error("variance")
        return jnp.square(self._stddev())

    def _stddev(self) -> PerCoordinate:
        """A family with a scale overrides this, since the variance overflows beyond 1e±19."""
        return safe_sqrt(self._variance())

    def unchecked_stddev(self) -> PerCoordinate:
        """Return the standard deviation with no checks, even where the variance overflows."""
        return self._stddev()

    def _skewness(self) -> PerCoordinate:
        raise self._make_not_implemented_error("skewness")

    def _kurtosis(self) -> PerCoordinate:
        raise self._make_not_implemented_error("kurtosis")

    def _covariance(self) -> Float[Array, "*batch dim dim"]:
        """The default is that of uncorrelated coordinates."""
        return diagonal_matrix(self._variance())

    def _circular_moments(self, center: PerCoordinate) -> Array:
        """Stack the means of sin a, cos a, a², a³ and a⁴, for the angle a from `center`, to ±π."""
        raise self._make_not_implemented_error("circular moments")

    def _mode(self) -> Array:
        raise self._make_not_implemented_error("mode")

    def _entropy(self) -> PerBatch:
        hint = "" if self.event_shape or self.is_discrete else "`quadrature_entropy` or "
        raise self._make_not_implemented_error(
            f"entropy in closed form: use {hint}`monte_carlo_entropy`"
        )

    def unchecked_entropy(self) -> PerBatch:
        """`jaxinfo.entropy` with no conversion or checks."""
        return self._entropy()

    @property
    def has_entropy(self) -> bool:
        """Whether the entropy has a closed form."""
        return type(self)._entropy is not MomentMixin._entropy

    def raise_to_power(self, alpha: Array) -> Self:
        """Return the distribution whose density is proportional to this one's to the `alpha`."""
        raise self._make_not_implemented_error("Rényi entropy in closed form")


def diagonal_matrix(diagonal: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim dim"]:
    return jnp.where(jnp.eye(diagonal.shape[-1], dtype=bool), diagonal[..., None], 0)
