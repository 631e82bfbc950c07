"""Goodness of fit of a scalar distribution. Runs on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jaxinfo._core.arrays import Numbers, read_numbers
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.padding import get_padded_size, repeat_rows
from jaxinfo.distributions._shared.periodic import compute_center
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.interval import Interval, get_exclusive_lower_bound

_just_below: Callable[..., Array] = compiled(fast_compile=True)(get_exclusive_lower_bound)


def read_counts(weights: Numbers | None, row_count: int) -> np.ndarray:
    counts = np.ones(row_count) if weights is None else np.float64(read_numbers(weights, "weights"))
    if counts.shape != (row_count,) or not (counts >= 0).all():
        raise ValueError(f"`weights` must be {row_count} numbers of at least 0, one for each row.")
    return np.asarray(counts)


class ValueCounts(NamedTuple):
    """The sorted distinct values of a column, and the total weight of each."""

    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, data: Numbers, weights: Numbers | None = None) -> "ValueCounts":
        """Skip rows that are not finite or have weight 0."""
        values = np.asarray(read_numbers(data, "data"), float).ravel()
        counts = read_counts(weights, len(values))
        is_active = np.isfinite(values) & (counts > 0)
        distinct, indices = np.unique(values[is_active], return_inverse=True)
        return cls(distinct, np.bincount(indices, counts[is_active]))

    def wrap_to_support(self, d: Distribution) -> "ValueCounts":
        """For a periodic `d`, shift each value by a multiple of the period into its support."""
        if d.period is None:
            return self
        period, center = float(d.period), float(compute_center(d))
        return self.of(
            self.values - period * np.round((self.values - center) / period), self.weights
        )


def _pad_points(d: Distribution, x: np.ndarray) -> np.ndarray:
    """Pad to a bucket size, to avoid a compilation for each number of points."""
    return repeat_rows(x.astype(d.float_type), get_padded_size(len(x)))


def evaluate_on_host(d: Distribution, method: str, x: np.ndarray) -> np.ndarray:
    """Return `d.<method>(x)` as a float64 host array."""
    return np.asarray(getattr(d, method)(_pad_points(d, x)), float)[: len(x)]


def ks_distance(d: Distribution, value_counts: ValueCounts, is_rounded: bool = False) -> float:
    """Return the maximum difference between the CDF of `d` and the empirical CDF.

    With `is_rounded`, use the CDF of samples from `d` rounded to the nearest integer.
    """
    x, weights = value_counts
    empirical_cdf = np.cumsum(np.r_[0, weights]) / weights.sum()
    if is_rounded:
        bounds = x - 0.5, x + 0.5
    else:
        bounds = np.asarray(_just_below(d, _pad_points(d, x)))[: len(x)], x
    before, after = (evaluate_on_host(d, "cdf", bound) for bound in bounds)
    return float(np.abs(np.r_[before - empirical_cdf[:-1], after - empirical_cdf[1:]]).max())


def rounded_log_likelihood(d: Distribution, value_counts: ValueCounts) -> float:
    """Return the log-likelihood of integers under a density, as the mass within ½ of each."""
    low, high = (_pad_points(d, value_counts.values + offset) for offset in (-0.5, 0.5))
    # For large values, rounding can widen an interval, or collapse it, which gives the density.
    widths = np.where(high > low, high - low, 1)
    masses = np.asarray(d.log_prob(Interval(low, high)), float) - np.log(widths)
    return float(masses[: len(value_counts.values)] @ value_counts.weights)
