"""Base classes of scalar densities, with the expectations that cross-family closed forms use."""

import math
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import Data, RowWeights
from jaxinfo._core.numerics.moments import compute_median_and_mad
from jaxinfo._core.numerics.special import LOG_TWO_PI
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.fit_hooks import FitTraits


class Continuous(Distribution):
    """A non-Gaussian density on the real line."""

    def mean_relative_to(self, origin: Array) -> PerBatch:
        """mean − origin. A family may override this to avoid rounding the mean."""
        return self._mean() - origin

    def negentropy(self) -> PerBatch:
        """The KL to the normal with the same mean and variance."""
        return (LOG_TWO_PI + 1) / 2 + jnp.log(self._stddev()) - self._entropy()

    def compute_jensen_gap(self) -> PerBatch:
        """log E[X] − E[log X], where the support is positive."""
        return jnp.zeros(self.batch_shape, self.float_type)


class Positive(Continuous):
    """A density on the positive half line."""

    fit_traits = FitTraits("positive")

    def _bounds(self) -> tuple[float, float]:
        return 0, math.inf

    def _interior_point(self) -> float:
        return 1.0

    def can_fit(self, data: Data) -> Array:
        return data >= jnp.finfo(data.dtype).tiny

    def cluster_features(self, data: Data) -> Data:
        return jnp.log(data)


class Symmetric(Continuous):
    """A heavy-tailed density that is symmetric about `loc`, with a `scale`."""

    loc: PerBatch
    scale: PerBatch

    def _mean(self) -> PerBatch:
        return self.loc

    def _mode(self) -> PerBatch:
        return self.loc

    def _skewness(self) -> PerBatch:
        return jnp.zeros_like(self.loc)

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array]:
        return compute_median_and_mad(data, weights)

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        loc = self.loc + self.scale * step["loc"]
        return self._replace(loc=loc, scale=self.scale * jnp.exp(step["scale"]))

    def rescaled(self, shift: Array, factor: Array) -> Self:
        return self._replace(loc=shift + factor * self.loc, scale=factor * self.scale)

    def widths(self) -> PerBatch:
        return self.scale
