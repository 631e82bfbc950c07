"""Entropy and mutual information of labels, with corrections for small-sample bias."""

from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array, Scalar, has_jax_array, xp
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base
from jaxinfo.estimate._data.callback import run_estimator
from jaxinfo.estimate._data.columns import Codes, count_repeats, encode_distinct, encode_rows
from jaxinfo.estimate._data.reading import (
    AnyColumns,
    Samples,
    as_concrete,
    get_result_type,
    read_columns,
)

_WINDOW_SIZE = 32
_MIN_HEADROOM_FRACTION = 1e-4  # of the entropy, by which it must exceed the null mean
_MAX_SUMMED_VARIANCE, _MAX_SUMMED_MEAN = 9, 64  # a series replaces the sum for larger counts
_MAX_NULL_VARIANCE, _MAX_ERROR_SCALE = 0.5, 4  # the limits in `Association.unit_error`


@with_automatic_axes
def discrete_entropy(
    labels: Samples, *, corrected: bool = False, base: Numbers | None = None
) -> Scalar:
    """Return −Σ f·log f over the relative frequencies f of `labels`.

    Args:
        labels: shape `(rows,)`, or `(rows, columns)` for the joint entropy of the columns.
        corrected: estimate the entropy of the source, which is higher when labels are rare or
            unseen, by the method of Chao, Wang and Jost (2013).
        base: of the logarithm; 2 gives bits.

    Returns:
        A scalar.

    Raises:
        ValueError: a label is missing, or there are fewer than 2 rows.

    Example:
        >>> print(f"{ji.estimate.discrete_entropy(['a', 'b', 'a', 'c'], base=2):.1f}")
        1.5
    """
    columns = read_columns(labels, "labels", discrete=True)
    nats = run_estimator(_estimate_entropy, get_result_type(columns), columns, bool(corrected))
    return convert_log_base(nats, base)


def _estimate_entropy(labels: AnyColumns, corrected: bool) -> float:
    counts = np.bincount(encode_rows(as_concrete(labels).codes)).astype(float)
    row_count = labels.row_count
    if corrected:
        return _compute_corrected_entropy(counts, row_count)
    return (counts * np.log1p((row_count - counts) / counts)).sum() / row_count


def _compute_corrected_entropy(counts: Float[Array, " labels"], row_count: int) -> float:
    differences = scipy_special.digamma(row_count) - scipy_special.digamma(counts)
    observed_term = np.where(counts == row_count, 0, counts * differences).sum() / row_count
    singleton_count, doubleton_count = ((counts == times).sum() for times in (1, 2))
    singleton_weight = (row_count - 1) * max(singleton_count - (doubleton_count == 0), 0)
    doubleton_weight = 2 * max(doubleton_count, 1)
    rate = doubleton_weight / (singleton_weight + doubleton_weight)
    # The paper's closed form for Σⱼ (1 − rate)ʲ/(rows − 1 + j) cancels. This integral does not.
    step = 0.25
    s = np.exp(np.arange(-60, 4, step))
    integrand = s * np.exp(-s) * (1 - rate) / (rate - (1 - rate) * np.expm1(-s / row_count))
    return observed_term + singleton_count / row_count * step * integrand.sum() / row_count


def _compute_null_log_ratio(a: Array, b: Array, total: Array) -> Array:
    """Return E[log(n·total / (a·b))], for the count n of a given row's cell under random pairing.

    The cell's marginal counts are `a` and `b`, so n − 1 is hypergeometric.
    """
    a, b, total = xp.broadcast_arrays(*(xp.maximum(x, 1) for x in (a, b, total)))
    other_count = xp.maximum(total - 1, 1)
    mean = (a - 1) * (b - 1) / other_count
    variance = mean * (total - a) / other_count * (total - b) / xp.maximum(total - 2, 1)
    is_narrow = (variance < _MAX_SUMMED_VARIANCE) & (mean < _MAX_SUMMED_MEAN)

    def sum_window() -> Array:
        first = xp.maximum(xp.maximum(a + b - total - 1, 0), xp.floor(mean) - _WINDOW_SIZE // 2 + 2)

        def compute_pmf_ratio(m: Array) -> Array:
            """Return P(m + 1) / P(m)."""
            return xp.maximum(a - 1 - m, 0) * (b - 1 - m) / ((m + 1) * (total - a - b + m + 2))

        if not has_jax_array(mean):  # NumPy is faster vectorized, and XLA with a loop
            m = first + np.arange(_WINDOW_SIZE).reshape(-1, *[1] * mean.ndim)
            weights = np.cumprod(np.concatenate([1 + 0 * m[:1], compute_pmf_ratio(m[:-1])]), 0)
            logs = (weights * np.log((1 + m) / (1 + mean))).sum(0) / weights.sum(0)
            return logs.astype(mean.dtype)
        ones, zeros = xp.ones_like(mean), xp.zeros_like(mean)

        def add_term(step: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            weight, mass, logs = sums
            new_mass = mass + weight
            logs = (logs + weight * xp.log((1 + first + step) / (1 + mean))) / new_mass
            return weight * compute_pmf_ratio(first + step) / new_mass, ones, logs

        return lax.fori_loop(0, _WINDOW_SIZE, add_term, (ones, zeros, zeros))[2]

    relative_variance = variance / xp.square(1 + mean)
    skew = (1 - 2 * a / total) * (1 - 2 * b / total) / (1 + mean)
    series = relative_variance * (skew / 3 - 0.5 - 0.75 * relative_variance)
    is_summed = is_narrow & (variance > 0)
    if has_jax_array(mean):
        summed = lax.cond(is_summed.any(), sum_window, lambda: series)
    else:
        summed = sum_window() if is_summed.any() else series
    jensen_gap = xp.where(is_summed, summed, series)
    return xp.log1p((total - a) / a * (total - b) / b / other_count) + jensen_gap


class Association(NamedTuple):
    """Plug-in measures of labels x and y given z, and the mean information under independence."""

    information: Array
    null_mean: Array
    x_entropy: Array
    y_entropy: Array

    @property
    def corrected(self) -> Array:
        """The information minus `null_mean`, rescaled so that equal labels give their entropy.

        This is the adjusted MI of Vinh, Epps and Bailey (2010), converted back to nats.
        """
        max_entropy = xp.maximum(self.x_entropy, self.y_entropy)
        headroom = max_entropy - self.null_mean
        # If every class is a singleton, all pairings give the same table.
        has_headroom = headroom > _MIN_HEADROOM_FRACTION * max_entropy
        excess = self.information - self.null_mean
        value = excess * max_entropy / xp.where(has_headroom, headroom, 1)
        min_entropy = xp.minimum(self.x_entropy, self.y_entropy)
        return xp.minimum(xp.where(has_headroom, value, 0), min_entropy)

    @property
    def unit_error(self) -> Array:
        """The approximate standard error of `corrected` times √rows, for independent labels."""
        max_entropy = xp.maximum(self.x_entropy, self.y_entropy)
        min_headroom = _MIN_HEADROOM_FRACTION * max_entropy + 1e-30
        scale = max_entropy / xp.maximum(max_entropy - self.null_mean, min_headroom)
        variance = xp.clip(self.null_mean, 0, _MAX_NULL_VARIANCE)
        return xp.sqrt(variance) * xp.minimum(scale, _MAX_ERROR_SCALE)


@np.errstate(all="ignore")
def _compute_table_association(counts: Float[Array, "*batch z x y"]) -> Association:
    x, y, z = (counts.sum(axes, keepdims=True) for axes in (-1, -2, (-2, -1)))
    row_count, expected = z.sum(-3, keepdims=True), x * (y / xp.maximum(z, 1))

    def compute_mean(weights: Array, values: Array) -> Array:
        return xp.where(weights > 0, weights / row_count * values, 0).sum((-3, -2, -1))

    return Association(
        compute_mean(counts, xp.log(counts / expected)),
        compute_mean(expected, _compute_null_log_ratio(x, y, z)),
        compute_mean(x, xp.log(z / x)),
        compute_mean(y, xp.log(z / y)),
    )


_compiled_table_association = compiled()(_compute_table_association)


def compute_table_association(counts: Float[Array, "*batch z x y"]) -> Association:
    """Run compiled for a JAX array, and otherwise in NumPy."""
    compute = _compiled_table_association if has_jax_array(counts) else _compute_table_association
    return compute(counts)


def _count_class_sizes(sizes: Int[Array, " rows"], z: Codes) -> tuple[Array, Array, Array]:
    """Return each distinct pair of a stratum and a class size, sorted, and its row count."""
    group = encode_distinct(z, sizes)
    representative = np.empty(group.max() + 1, int)
    representative[group] = np.arange(len(group))
    return z[representative], sizes[representative], np.bincount(group)


def _compute_null_mean(x_sizes: Array, y_sizes: Array, z: Codes) -> float:
    """Sum over all pairs of class sizes. A stratum of n rows has under √(2n) distinct sizes."""
    x_strata, a, x_rows = _count_class_sizes(x_sizes, z)
    y_strata, b, y_rows = _count_class_sizes(y_sizes, z)
    starts, stops = (y_strata.searchsorted(x_strata, side) for side in ("left", "right"))
    i = np.repeat(np.arange(len(a)), stops - starts)
    j = np.arange(len(i)) + (stops - np.cumsum(stops - starts))[i]
    totals = np.bincount(z)[x_strata[i]].astype(float)
    log_ratios = _compute_null_log_ratio(a[i].astype(float), b[j].astype(float), totals)
    return (x_rows[i] * y_rows[j] / totals * log_ratios).sum() / len(z)


def compute_association(x: Codes, y: Codes, z: Codes) -> Association:
    """Compute `compute_table_association` for any number of classes, without building a table."""
    xz, yz = encode_distinct(z, x), encode_distinct(z, y)
    a, b, total, cell = map(count_repeats, (xz, yz, z, encode_distinct(xz, y)))
    return Association(
        np.log(cell / a * (total / b)).mean(),
        _compute_null_mean(a, b, z),
        np.log(total / a).mean(),
        np.log(total / b).mean(),
    )
