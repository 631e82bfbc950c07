"""Treating a batch of distributions as one distribution over arrays."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Data, RowWeights, Shape, add_axes
from jaxinfo._core.checks import check_count
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.weighted_samples import WeightedSamples
from jaxinfo.distributions.base import Distribution, PerBatch, PerCoordinate, Points
from jaxinfo.distributions.normal import DiagonalNormal, Normal


@fit_hooks.wrapper
class Independent(Distribution, builtin=True):
    """The product of the distributions along the last `ndims` batch axes of `d`.

    Log-densities, entropies and divergences are summed over those axes.

    Args:
        d: a distribution with at least `ndims` batch axes.
        ndims: the number of trailing batch axes that become event axes.

    Raises:
        TypeError: if `d` is not a distribution.
        ValueError: if `ndims` exceeds its number of batch axes.

    Example:
        >>> coins = ji.Independent(ji.Bernoulli(probs=[0.5, 0.5, 0.5]), 1)
        >>> print(coins.event_shape, f"{ji.entropy(coins, base=2):.1f}")
        (3,) 3.0
    """

    _log_density_checks_support = True

    base: Distribution
    ndims: int

    def __init__(self, d: Distribution, ndims: int):
        if not isinstance(d, Distribution):
            raise TypeError(f"`d` must be a distribution, not {type(d).__name__}.")
        if check_count(ndims, "ndims", 0) > len(d.batch_shape):
            raise ValueError(f"`ndims` is {ndims}, but the batch shape of `d` is {d.batch_shape}.")
        self._store({"base": d}, ndims=ndims)

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape[: len(self.base.batch_shape) - self.ndims]

    @property
    def event_shape(self) -> Shape:
        return self._reinterpreted_shape + self.base.event_shape

    @property
    def _reinterpreted_shape(self) -> Shape:
        return self.base.batch_shape[len(self.batch_shape) :]

    @property
    def reinterpreted_axes(self) -> tuple[int, ...]:
        """The batch axes of `base` that make up one event."""
        return tuple(range(-self.ndims, 0))

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    @property
    def period(self) -> Array | float | None:
        return self.base.period

    def simplify(self) -> Distribution:
        if self.ndims == 0:
            return self.base.simplify()
        if type(self.base) is Normal and self.ndims == 1:
            return DiagonalNormal.unchecked(**self.base.parameters).with_columns(
                self.fitted_columns
            )
        if isinstance(self.base, Independent):
            return Independent(self.base.base, self.ndims + self.base.ndims).simplify()
        return self

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        return self._replace(
            base=self.base.broadcast_to(batch + self._reinterpreted_shape, keep_shared)
        )

    def _split_rows(self) -> tuple[PyTree, Callable[[PyTree], Distribution]]:
        parts, build = self.base._split_rows()
        return parts, lambda rows: self._replace(base=build(rows))

    @property
    def _layer_width(self) -> int:
        return self.base._layer_width * math.prod(self._reinterpreted_shape)

    def is_valid(self) -> Bool[Array, "*batch"]:
        return jnp.broadcast_to(self.base.is_valid(), self.base.batch_shape).all(
            self.reinterpreted_axes
        )

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return self.base.in_support(x).all(self.reinterpreted_axes)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return self.base.unchecked_log_prob(x).sum(self.reinterpreted_axes)

    def _marginal_log_prob(self, x: Points) -> Float[Array, "*points"]:
        return self.base._marginal_log_prob(x).sum(self.reinterpreted_axes)

    def log_prob_of_samples(self, x: Points, logs: Array | None) -> Float[Array, "*points"]:
        return self.base.log_prob_of_samples(x, logs).sum(self.reinterpreted_axes)

    def _sample_with_logs(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array | None]:
        return self.base._sample_with_logs(key, shape + self._reinterpreted_shape)

    def _sample_and_log_prob(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        points, log_probs = self.base._sample_and_log_prob(key, shape + self._reinterpreted_shape)
        return points, log_probs.sum(self.reinterpreted_axes)

    def _bounds(self) -> tuple[Array | float, Array | float]:
        return self.base._bounds()

    def unchecked_log_tails(self, x: Points) -> LogTails:
        return self.base.unchecked_log_tails(x)

    def unchecked_log_mass(self, low: Points, high: Points) -> Points:
        return self.base.unchecked_log_mass(low, high)

    def unchecked_quantile(self, log_below: Points, log_above: Points) -> Points:
        return self.base.unchecked_quantile(log_below, log_above)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return self.base._sample(key, shape + self._reinterpreted_shape)

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        if isinstance(simplified := self.simplify(), DiagonalNormal):
            return simplified.sample_weighted(key, count, matched)
        return super().sample_weighted(key, count, matched)

    @property
    def is_reparameterized(self) -> bool:
        return self.base.is_reparameterized

    def _entropy(self) -> PerBatch:
        return self.base._entropy().sum(self.reinterpreted_axes)

    @property
    def has_entropy(self) -> bool:
        return self.base.has_entropy

    def _mean(self) -> PerCoordinate:
        return self.base._mean()

    def _stddev(self) -> PerCoordinate:
        return self.base._stddev()

    def _variance(self) -> PerCoordinate:
        return self.base._variance()

    def _circular_moments(self, center: PerCoordinate) -> Array:
        return self.base._circular_moments(center)

    def _skewness(self) -> PerCoordinate:
        return self.base._skewness()

    def _kurtosis(self) -> PerCoordinate:
        return self.base._kurtosis()

    def _mode(self) -> Array:
        return self.base._mode()

    def _covariance(self) -> Float[Array, "*batch dim dim"]:
        return super()._covariance() if self.ndims else self.base._covariance()

    @property
    def fit_traits(self) -> fit_hooks.FitTraits:
        return replace(fit_hooks.traits(self.base), row_ndim=len(self.event_shape))

    @classmethod
    def template(cls, data: Data, fixed: dict[str, Array]) -> Self:
        raise TypeError("Pass an instance to start from, such as Independent(Poisson(ones), 1).")

    def _map_coordinates(self, function: Callable[[Distribution, Data], Any], data: Data) -> Any:
        """Map `function(distribution, column of data)` over the reinterpreted axes."""
        for _ in range(self.ndims):
            function = jax.vmap(function, (0, 1))
        return function(self.base.broadcast_to(self._reinterpreted_shape, keep_shared=False), data)

    def can_fit(self, data: Data) -> Bool[Array, "rows ..."]:
        def can_fit(coordinate: Distribution, column: Data) -> Array:
            is_supported = fit_hooks.can_fit(coordinate, column)
            return jnp.broadcast_to(
                add_axes(is_supported, column.ndim - is_supported.ndim), column.shape
            )

        return jnp.moveaxis(self._map_coordinates(can_fit, data), self.ndims, 0)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        return self._replace(
            base=self._map_coordinates(lambda d, x: fit_hooks.estimate(d, x, weights), data)
        )

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array] | None:
        return self._map_coordinates(lambda d, x: fit_hooks.centre_and_spread(d, x, weights), data)

    def cluster_features(self, data: Data) -> Float[Array, "rows ..."]:
        return jnp.moveaxis(self._map_coordinates(fit_hooks.cluster_features, data), self.ndims, 0)

    def off_boundary(self) -> Self:
        return self._replace(base=fit_hooks.off_boundary(self.base))

    def with_parameter(self, name: str, value: Array) -> tuple[Self, str]:
        base, leaf = fit_hooks.with_parameter(self.base, name, value)
        return self._replace(base=base), leaf

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._replace(base=fit_hooks.displaced(self.base, step["base"]))

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        return self._replace(base=fit_hooks.displaced_separately(self.base, step["base"]))

    def rescaled(self, shift: Array, factor: Array) -> Self:
        return self._replace(base=fit_hooks.rescaled(self.base, shift, factor))

    def widths(self) -> PerCoordinate | None:
        return fit_hooks.widths(self.base)

    def known_fisher_information(self) -> None:
        """That of `base` does not determine the order of the parameters in the product."""
