"""An `Interval` of targets for `fit_model`, as a table of two columns and a distribution of it."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Numbers, Shape, is_traced
from jaxinfo._core.host import xp
from jaxinfo._core.resolution import get_active_row_mask
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.interval import Interval, compute_interval_log_prob, select_finite_point
from jaxinfo.fitting.data.inputs import raise_for_invalid_intervals, read_intervals

Bounds = Float[Array, "*rows 2"]  # an infinite bound is the largest float: targets must be finite


class IntervalDistribution(Distribution, builtin=True):
    """Scores the rows of an `Interval` under `base`."""

    _log_density_checks_support = True

    base: Distribution
    has_bins: bool

    def __init__(self, base: Distribution, has_bins: bool):
        if base.event_shape:
            raise ValueError("For an `Interval` of `targets`, `model_fn` must predict scalars.")
        self._store({"base": base}, has_bins=has_bins)

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape

    @property
    def event_shape(self) -> Shape:
        return (2,)

    @property
    def open_bounds(self) -> tuple[float, ...]:
        return ()

    @property
    def fit_traits(self) -> fit_hooks.FitTraits:
        return replace(fit_hooks.traits(self.base), row_ndim=1)

    def is_valid(self) -> Bool[Array, "*batch"]:
        return self.base.is_valid()

    def _log_density(self, x: Bounds) -> Float[Array, "*rows"]:
        is_open = jnp.abs(x) >= np.finfo(np.float32).max
        low, high = jnp.unstack(jnp.where(is_open, jnp.copysign(jnp.inf, x), x), axis=-1)
        return compute_interval_log_prob(
            self.base, low, high, select_finite_point(low, high), self.has_bins
        )

    def in_support(self, x: Bounds) -> Bool[Array, "*rows"]:
        low, high = self.base.support_bounds()
        overlaps = (x[..., 0] < x[..., 1]) & (x[..., 0] <= high) & (x[..., 1] >= low)
        return overlaps | ((x[..., 0] == x[..., 1]) & self.base.in_support(x[..., 0]))


def read_interval_bounds(targets: Interval, weights: Numbers | None) -> tuple[Any, bool]:
    """Return the table of bounds, and whether any row has two distinct finite bounds."""
    raw = read_intervals(targets, weights, 0, "targets")
    low, high = raw.rows.low, raw.rows.high
    if not is_traced(raw.rows):
        raise_for_invalid_intervals(
            ~(low <= high) & get_active_row_mask(raw.weights), raw, targets, "targets", ""
        )
    bounds, max_float = xp.stack([low, high], 1), np.finfo(np.float32).max
    return xp.where(xp.isinf(bounds), xp.sign(bounds) * max_float, bounds), raw.rows.has_bins
