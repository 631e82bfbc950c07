"""Differential entropy, by nearest neighbors and by Gaussian bounds."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Float

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array, Scalar
from jaxinfo._core.tables.labels import get_column_labels
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.neighbors import Points
from jaxinfo.estimate._data.callback import InvalidDataError, run_estimator
from jaxinfo.estimate._data.centering import read_centered
from jaxinfo.estimate._data.columns import count_repeats, encode_distinct, encode_rows
from jaxinfo.estimate._data.reading import check_shape
from jaxinfo.estimate._data.spacing import find_grid
from jaxinfo.estimate._data.variables import as_measurements
from jaxinfo.estimate._mi.gaussian import cholesky_or_nan, compute_covariance, compute_log_det_bias
from jaxinfo.estimate._neighbors.knn import (
    DEFAULT_NEIGHBOR_COUNT,
    check_neighbor_count,
    check_sample_size,
    interpolate_log_size,
)
from jaxinfo.estimate._neighbors.search import find_nearest

_MAX_STEP = 1.5  # of a grid, in units of the column's scale
_MAX_WHITENED_STEP = 0.05  # of a grid, in units of the distance between neighbors
_MAX_DUPLICATE_FRACTION = 0.05


@with_automatic_axes
def differential_entropy(
    x: Numbers, *, neighbours: int = DEFAULT_NEIGHBOR_COUNT, base: Numbers | None = None
) -> Scalar:
    """Estimate −E[log p(X)] from nearest-neighbor distances (Kozachenko and Leonenko 1987).

    That overestimates in many columns, so the result is capped by two upper bounds: the entropy
    of a fitted Gaussian, and the sum of the columns' entropies minus their dependence under a
    Gaussian copula.

    A value that was rounded to a grid is treated as uniform over its cell. Scaling a column by c
    adds exactly log c. The gradient is 0.

    Args:
        x: shape `(rows,)` or `(rows, columns)`.
        neighbours: how many nearest neighbors to count. More give less noise and more bias.
        base: of the logarithm; 2 gives bits.

    Returns:
        A scalar, which is NaN in a traced call on values for which an eager call raises.

    Raises:
        ValueError: `x` has a missing value, too few rows, linearly dependent columns, or ties that
            rounding to a grid does not explain.

    Example:
        >>> rounded = np.random.default_rng(0).normal(size=2000).round(2)
        >>> print(f"{ji.estimate.differential_entropy(rounded):.1f}")
        1.4
    """
    points = read_centered(x, "x", 0)
    check_shape(points.shape, "x")
    check_sample_size(
        len(points), points.size // len(points), check_neighbor_count(neighbours), "x"
    )
    result_type, names = ShapeDtypeStruct((), points.dtype), get_column_labels(x)
    nats = run_estimator(_estimate_entropy, result_type, points, names, neighbours)
    return convert_log_base(nats, base)


def _compute_robust_factor(points: Points) -> Float[Array, "dim dim"]:
    """Return the Cholesky factor of a covariance in which outliers are downweighted."""
    weights = 1 / (1 + np.square(points).mean(0))
    centered = points - (weights * points).sum(1, keepdims=True) / weights.sum()
    cov = np.matmul(weights * centered, centered.T) / weights.sum()
    return cholesky_or_nan(cov + np.diag(4 * np.finfo(cov.dtype).eps * np.diag(cov)))


def _estimate_entropy(samples: Array, names: tuple | None, neighbor_count: int) -> Scalar:
    points: Array = read_centered(samples, "x", 0).reshape(len(samples), -1).T
    dim, row_count = points.shape
    if dim == 1:
        points = np.sort(points)  # which makes the later sorts and gathers fast
    value = _estimate_by_neighbors(points, neighbor_count, names)
    if dim == 1:
        return value

    def compute_log_det(cov: Array) -> Scalar:
        log_det = 2 * np.log(np.diag(cholesky_or_nan(cov))).sum()
        return log_det - compute_log_det_bias(row_count, dim)

    magnitudes, normal_entropy = np.abs(points).max(1), dim * math.log(2 * math.pi * math.e) / 2
    scaled_log_det = compute_log_det(np.cov(points / magnitudes[:, None]))
    gaussian = normal_entropy + scaled_log_det / 2 + np.log(magnitudes).sum()
    cov = compute_covariance(as_measurements(points).scores)
    log_variances = np.log(np.diag(cov)) - compute_log_det_bias(row_count, 1)
    total_correlation = (log_variances.sum() - compute_log_det(cov)) / 2
    bounds = [value, gaussian]
    with suppress(InvalidDataError):  # a column alone may have ties that the rows do not
        marginals = [_estimate_by_neighbors(column[None], neighbor_count) for column in points]
        bounds.append(sum(marginals) - total_correlation)
    return np.nanmin(bounds)


def _estimate_by_neighbors(points: Points, neighbor_count: int, names: Any = None) -> Scalar:
    (dim, row_count), dtype = points.shape, points.dtype

    def check_each_column(is_degenerate: Array, cause: str) -> None:
        if is_degenerate.any():
            label = (names or range(dim))[is_degenerate.argmax()]
            raise InvalidDataError(f"`x`{f', column {label!r},' * (dim > 1)} {cause}.")

    centered, scale, step, has_atom = map(np.array, zip(*map(find_grid, points), strict=True))
    check_each_column(
        ~(step <= _MAX_STEP * scale) | ~(scale > 0),
        "is constant, or takes too few values to have a density. For labels use `discrete_entropy`",
    )
    check_each_column(
        has_atom, "has many rows at one value, so it has no density. Estimate from the other rows"
    )
    is_grid, factor = step > 0, _compute_robust_factor(centered / scale[:, None])
    unexplained = np.square(np.diag(factor)) / np.square(factor).sum(1)
    check_each_column(
        ~(unexplained > 16 * dim * np.finfo(dtype).eps),
        "follows linearly from the columns before it, so the entropy is −inf. Drop it",
    )

    # Grid values become integers times a power of two, so that equal distances are exactly equal.
    scaled_step = np.where(is_grid, np.ldexp(1.0, np.round(np.log2(step / scale)).astype(int)), 1)
    unit = np.where(is_grid, step / scaled_step, scale)
    scaled = centered / unit[:, None]
    snapped = np.round(scaled / scaled_step[:, None]) * scaled_step[:, None]
    scaled = np.where(is_grid[:, None], snapped, scaled)
    # Whitening would shear a grid, so it requires a grid much finer than the neighbor boxes.
    spacing = scale * np.diag(factor) * (neighbor_count / row_count) ** (1 / dim)
    is_fine = not is_grid.any() or (dim > 1 and (step < _MAX_WHITENED_STEP * spacing).all())
    coordinates = (np.linalg.inv(factor) @ scaled if is_fine else scaled).astype(dtype)
    log_volume = np.log(unit).sum() + is_fine * np.log(np.diag(factor)).sum()

    ranks = np.full(row_count, neighbor_count + 1)
    radii, counts = find_nearest(coordinates, coordinates, ranks, neighbor_count + 1)
    is_discretized, steps = (is_grid & (not is_fine))[:, None], radii / scaled_step[:, None]
    cell_counts = np.maximum(2 * np.ceil(steps) - 1, 1), 2 * np.floor(steps) + 1
    inner, outer = (
        np.log(np.where(is_discretized, count * scaled_step[:, None], 2 * radii)).sum(0)
        for count in cell_counts
    )
    log_box = interpolate_log_size(inner, outer, counts, np.asarray(neighbor_count))
    value = log_box.mean() + log_volume + scipy_special.digamma(row_count)
    value -= scipy_special.digamma(neighbor_count)

    has_duplicates = ~np.isfinite(value)
    if not is_grid.all():
        repeats = count_repeats(encode_rows(np.array([encode_distinct(x) for x in points])))
        has_duplicates |= (repeats > 1).sum() > max(_MAX_DUPLICATE_FRACTION * row_count, 2)
    if has_duplicates:
        raise InvalidDataError(
            "`x` repeats rows more often than rounding to a grid explains. Drop the duplicates, or "
            "if float32 caused them, set `jax_enable_x64`."
        )
    return value
