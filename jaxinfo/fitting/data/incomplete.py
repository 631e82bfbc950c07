"""Partially observed rows: censored or binned values, and vectors with missing values."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Data, RowWeights, add_axes
from jaxinfo._core.numerics.moments import weighted_mean
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tracing.sharding import take_rows
from jaxinfo._kernels.gaussian import missing_values
from jaxinfo._kernels.gaussian.whitening import flatten_batch
from jaxinfo._kernels.loops.blocks import map_rows
from jaxinfo._kernels.special.mixing import MixingWeights, compute_log_mixture, split_weights
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.interval import compute_interval_log_prob
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.fitting.data.model import get_components
from jaxinfo.fitting.data.sample import Sample

_MAX_EQUAL_WEIGHT_FRACTION = 1e-2


class Incomplete(Record):
    """Base class. `points` are imputed rows, used to choose the units and the initialization."""

    points: Data

    def impute(self, template: Distribution, weights: RowWeights) -> Self:
        """Return a copy whose `points` are in the support of `template`, where possible."""
        raise NotImplementedError

    def log_probs(self, d: Distribution) -> Float[Array, " rows"]:
        raise NotImplementedError

    def map_values(self, transform: Callable[[Array], Array]) -> Self:
        """Apply an increasing elementwise map, such as a change of units."""
        return replace(self, points=transform(self.points))

    @property
    def is_exact(self) -> Bool[Array, "rows *event"]:
        """The mask of the entries that were observed exactly."""
        raise NotImplementedError


def get_points(rows: Any) -> Data:
    return rows.points if isinstance(rows, Incomplete) else rows


def compute_log_probs(d: Distribution, rows: Any) -> Float[Array, " rows"]:
    return rows.log_probs(d) if isinstance(rows, Incomplete) else d.unchecked_log_prob(rows)


class Censored(Incomplete):
    """The rows of an `Interval`. `has_bins` is False if no row has two distinct finite bounds."""

    low: Data
    high: Data
    has_bins: bool = static()
    is_resolved: bool = static(default=False)  # nearly as informative as exact rows

    @property
    def is_exact(self) -> Bool[Array, " rows"]:
        return self.low == self.high

    def map_values(self, transform: Callable[[Array], Array]) -> Self:
        return replace(
            super().map_values(transform), low=transform(self.low), high=transform(self.high)
        )

    def impute(self, template: Distribution, weights: RowWeights) -> Self:
        def is_feasible(x: Array) -> Array:
            return jnp.isfinite(x) & (x >= low) & (x <= high) & fit_hooks.can_fit(template, x)

        low, high = lax.stop_gradient((self.low, self.high))
        # Spread the points over the bin: identical ones would initialize a zero-variance component.
        offsets = (0.5 + 0.618034 * (jnp.arange(len(low)) % 987).astype(low.dtype)) % 1
        fraction = 0.1 + 0.8 * offsets
        interior, points = low + fraction * (high - low), low
        for candidate in (high, jnp.round(interior), interior):
            points = jnp.where(is_feasible(candidate), candidate, points)
        # An interval may extend beyond both bounds of the support.
        fallback = take_rows(points, (is_feasible(points) & (weights > 0)).argmax())
        points = jnp.where(is_feasible(points), points, jnp.clip(fallback, low, high))
        return replace(self, points=jnp.where((points >= low) & (points <= high), points, jnp.nan))

    def log_probs(self, d: Distribution) -> Float[Array, " rows"]:
        return compute_interval_log_prob(d, self.low, self.high, self.points, self.has_bins)


def make_imputed_sample(sample: Sample) -> Sample:
    """Return the exact rows and the weights from which the units and the start are estimated.

    An interval is imputed as one point, so one with nearly all of the weight would give a scale
    near 0. The weights are therefore mixed with equal ones, in proportion to the largest weight
    of an interval.
    """
    rows, weights = sample.rows, sample.weights
    if isinstance(rows, Censored):
        fraction = _MAX_EQUAL_WEIGHT_FRACTION * weights.max(where=~rows.is_exact, initial=0)
        is_active = weights > 0
        weights += fraction * (is_active / is_active.sum(dtype=weights.dtype) - weights)
    return replace(sample, rows=get_points(rows), weights=weights)


class PartiallyObserved(Incomplete):
    """Rows with missing values, at most `max_missing` per row."""

    is_observed: Bool[Array, "rows *event"]
    max_missing: int = static()

    @property
    def is_exact(self) -> Bool[Array, "rows *event"]:
        return self.is_observed

    def impute(self, template: Distribution, weights: RowWeights) -> Self:
        counts = jnp.where(self.is_observed, add_axes(weights, self.points.ndim - 1), 0)
        values = lax.stop_gradient(
            jnp.where((counts > 0) & jnp.isfinite(self.points), self.points, 0)
        )
        # A column with no observed value gets NaN, which fails validation.
        means = jax.vmap(weighted_mean, 1)(values, counts / counts.sum(0))
        return replace(self, points=jnp.where(self.is_observed, self.points, means))

    def as_vectors(self) -> missing_values.IncompleteRows:
        points, is_observed = (x.reshape(len(x), -1) for x in (self.points, self.is_observed))
        return missing_values.IncompleteRows.from_mask(points, is_observed, self.max_missing)

    def log_probs(self, d: Distribution) -> Float[Array, " rows"]:
        components = get_components(d).simplify()
        assert isinstance(components, Gaussian)
        whitening = flatten_batch(components.get_whitening_transform())

        def compute_log_density(rows: missing_values.IncompleteRows) -> Array:
            scores = missing_values.condition_on_observed(whitening, rows).log_density
            if not isinstance(d, Mixture):
                return scores[0]
            return compute_log_mixture(
                MixingWeights(*(x[:, None] for x in split_weights(d.mixing.rows))), scores, 0
            )[0]

        return map_rows(
            compute_log_density, self.as_vectors(), whitening.loc.size * (1 + self.max_missing)
        )
