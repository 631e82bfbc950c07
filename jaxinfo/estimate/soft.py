"""Mutual information from a smooth histogram, for gradients."""

from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxinfo._core.arrays import Numbers, RowWeights, matmul, read_numbers, take_in_bounds
from jaxinfo._core.checks import check_count, mask_invalid
from jaxinfo._core.host import Array, Scalar
from jaxinfo._core.tables.labels import check_broadcast_labels
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.padding import can_pad, get_padded_size, pad_last_axis
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.backends import dispatch_by_platform
from jaxinfo._kernels.loops.blocks import sum_rows
from jaxinfo.estimate._data.centering import read_centered
from jaxinfo.fitting.data.sample import are_valid_weights, check_weights, read_weights
from jaxinfo.measures.joint import mutual_information

PerRow = Float[Array, " rows"]
Values = Float[Array, "*shape"]
Histogram = Float[Array, "bins bins"]

MIN_BINS = 4
_MAX_BINS = 1024
_PARTIAL_TABLE_ROWS = 512
_OUTLIER_SAMPLE_SIZE = 2048
_MIN_OUTLIER_SAMPLE_SIZE = 20
_MIN_CELL_PROBABILITY = 1e-15  # a smaller one, from a spline's tail, would overflow the gradient


@with_automatic_axes
def soft_mutual_information(
    a: Numbers,
    b: Numbers,
    *,
    bins: int = 32,
    weights: Numbers | None = None,
    base: Numbers | None = None,
) -> Scalar:
    """Return the MI of a joint histogram in which each value is smoothed by a cubic B-spline.

    It is smooth in `a` and `b` (Thévenaz and Unser 2000). The bins span each array's range,
    with far outliers clipped, so units do not matter. Smoothing lowers the value, so use it as an
    objective to maximize and not as an estimate.

    Args:
        a: intensities of any shape, such as an image.
        b: of the same shape.
        bins: along each axis of the histogram.
        weights: of the same shape, such as a mask. An entry of weight 0 is ignored.
        base: of the logarithm; 2 gives bits.

    Returns:
        A scalar.

    Raises:
        ValueError: the shapes differ, a value is not finite, or a weight is negative.

    Example:
        >>> a = np.arange(100) % 2
        >>> print(f"{ji.estimate.soft_mutual_information(a, 255 - 255 * a, base=2):.2f}")
        1.00
    """
    first, second = read_centered(a, "a", None), read_centered(b, "b", None)
    weight_array = None if weights is None else read_numbers(weights, "weights")
    shapes = {x.shape for x in (first, second, weight_array) if x is not None}
    if len(shapes) > 1:
        raise ValueError(f"`a`, `b` and any `weights` must have one shape, not {sorted(shapes)}.")
    check_broadcast_labels({"a": a, "b": b, "weights": weights})
    flat_weights = None if weight_array is None else weight_array.ravel()
    row_weights = read_weights(flat_weights, first.size, first.dtype)
    bins = check_count(bins, "bins", MIN_BINS, maximum=_MAX_BINS)
    if can_pad(first, second, row_weights):
        flat_weights = np.ones(first.size, first.dtype) if row_weights is None else row_weights
        size = get_padded_size(first.size)
        first, second, row_weights = (
            pad_last_axis(x.ravel(), size) for x in (first, second, flat_weights)
        )
    if weights is not None:
        check_weights(row_weights, None)
    return convert_log_base(_compute_soft_information(first, second, row_weights, bins), base)


@compiled("bins")
def _compute_soft_information(a: Array, b: Array, weights: RowWeights | None, bins: int) -> Scalar:
    pair = jnp.stack([a.ravel(), b.ravel()])
    weights = jnp.ones_like(pair[0]) if weights is None else weights.astype(pair.dtype)
    is_active = weights > 0
    pair = _clip_outliers(pair, is_active)
    low = jnp.where(is_active, pair, jnp.inf).min(1, keepdims=True)
    span = jnp.where(is_active, pair, -jnp.inf).max(1, keepdims=True) - low
    normalized = (jnp.where(is_active, pair, low) - low) / jnp.where(span > 0, span, 1)
    table = compute_soft_histogram(normalized[0], normalized[1], weights, bins)
    value = jnp.where((span > 0).all(), compute_histogram_information(table), 0)
    return mask_invalid(value, are_valid_weights(weights) & jnp.isfinite(normalized).all())


def _clip_outliers(pair: Array, is_active: Array) -> Array:
    """Clip at twice the width of the central 98% beyond it, so that no outlier sets the range."""
    step = 1 + len(is_active) // _OUTLIER_SAMPLE_SIZE
    sorted_values = jnp.sort(jnp.where(is_active, pair, jnp.inf)[:, ::step])
    count = is_active[::step].sum()
    bound_indices = jnp.stack([1 + count // 100, count - 2 - count // 100])
    has_bounds = count >= _MIN_OUTLIER_SAMPLE_SIZE
    low, high = jnp.split(jnp.where(has_bounds, sorted_values[:, bound_indices], 0), 2, 1)
    clipped = jnp.clip(pair, low - 2 * (high - low), high + 2 * (high - low))
    return jnp.where((high > low) & jnp.isfinite(pair), clipped, pair)


def compute_spline_weights(normalized: Values, bins: int) -> Float[Array, "bins *shape"]:
    """Return each bin's weight for values in [0, 1]. The weights of one value sum to 1."""
    first_bin, weights = lax.optimization_barrier(_find_spline_support(normalized, bins))
    offsets = jnp.arange(bins, dtype=np.int32).reshape(-1, *[1] * normalized.ndim) - first_bin
    return reduce(jnp.add, (jnp.where(offsets == i, x, 0) for i, x in enumerate(weights)))


def _find_spline_support(normalized: Values, bins: int) -> tuple[Array, list[Values]]:
    """Return the first of the four bins in which each value has weight, and those weights."""
    position = (bins - 3) * normalized
    first_bin = jnp.clip(position.astype(np.int32), 0, bins - 4)
    t = position - first_bin.astype(position.dtype)
    s = 1 - t
    return first_bin, [s**3 / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - s * s * (1 - s / 2), t**3 / 6]


def _scatter_histogram(bins: int, pairs: tuple[PerRow, PerRow], weights: RowWeights) -> Histogram:
    (row, first), (column, second) = (_find_spline_support(x, bins) for x in pairs)
    # The barrier keeps the splines in loops over rows, which are vectorized.
    first, second = lax.optimization_barrier((jnp.stack(first), jnp.stack(second) * weights))
    # Interleaved partial tables keep each running sum short, and so its rounding error small.
    table_count = -(-_PARTIAL_TABLE_ROWS // bins)
    row += bins * (jnp.arange(row.shape[0], dtype=row.dtype) % table_count)
    tables = lax.scatter_add(
        jnp.zeros((table_count * bins, bins), second.dtype),
        jnp.stack([row, column], -1),
        first.T[:, :, None] * second.T[:, None],
        lax.ScatterDimensionNumbers((1, 2), (), (0, 1)),
        mode="promise_in_bounds",
    )
    return tables.reshape(table_count, bins, bins).sum(0)


def _contract_histogram(bins: int, pairs: tuple[PerRow, PerRow], weights: RowWeights) -> Histogram:
    first, second = (compute_spline_weights(x, bins) for x in pairs)
    return matmul(first, (second * weights).T)


def compute_soft_histogram(a: PerRow, b: PerRow, weights: RowWeights, bins: int) -> Histogram:
    """Bin pairs in the unit square. On an accelerator a scatter would not be deterministic."""
    return dispatch_by_platform(
        lambda platform: _contract_histogram if platform.is_accelerator else _scatter_histogram,
        lambda function, pairs, weights: sum_rows(partial(function, bins), pairs, weights, bins),
        (a, b),
        weights,
    )


def interpolate_table(table: Histogram, a: PerRow, b: PerRow) -> PerRow:
    """Return each pair's mean of `table` under its spline weights: the histogram's transpose."""
    bins = len(table)
    (row, first), (column, second) = (_find_spline_support(x, bins) for x in (a, b))
    corner = lax.optimization_barrier(row * bins + column)
    return sum(
        first[i]
        * sum(second[j] * take_in_bounds(table.ravel(), corner + (i * bins + j)) for j in range(4))
        for i in range(4)
    )


def compute_histogram_information(table: Histogram) -> Scalar:
    table /= table.sum()
    return mutual_information(jnp.where(table < _MIN_CELL_PROBABILITY, 0, table))
