"""The regularity of time series. Time runs along the last axis, and other axes are recordings."""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Float, Shaped

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, as_float, compute_dtype, is_traced
from jaxinfo._core.checks import broadcast_batches, check_count, mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.host import Array, Scalar
from jaxinfo._core.numerics.moments import compute_mean_and_std
from jaxinfo._core.tables.labels import check_labels, get_column_labels
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.padding import can_pad, get_padded_size, pad_last_axis
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.categorical import entropy_of_counts
from jaxinfo._kernels.loops.blocks import map_rows
from jaxinfo._kernels.loops.items import map_items
from jaxinfo._kernels.neighbors import count_within
from jaxinfo.distributions.base import PerBatch
from jaxinfo.estimate._data.centering import read_centered, read_finite, remove_offset

Series = Float[Array, " size"]  # a recording of some `length`, then padding

_MAX_POINTS = 500_000
_MAX_FUZZY_POINTS = 100_000
_MAX_ORDER = 100
_MAX_SCALES = 1000
_MAX_PERMUTATION_ORDER = 12  # 12! fits in 32 bits
_MAX_RELATIVE_ROUNDING = 0.02  # of the tolerance
_DEFAULT_TOLERANCE = 0.2  # standard deviations
_MIN_BATCHED_LENGTH = 16  # a batch of shorter recordings may be a transposed table


@with_automatic_axes
@defer_checks
def approximate_entropy(
    x: Numbers, *, order: int = 2, tolerance: Numbers | None = None, base: Numbers | None = None
) -> PerBatch:
    """Return Φ(m) − Φ(m + 1), where Φ(m) is the mean log fraction of matching windows of m points.

    This is Pincus's (1991), in which a window matches itself. Arguments, result and errors are as
    for `sample_entropy`, which is less biased on short series.

    Example:
        >>> print(f"{abs(ji.estimate.approximate_entropy([1, 2] * 100)):.2f}")
        0.00
    """
    nats = _evaluate_template_entropy(_compute_approximate_entropy, x, order, tolerance)
    return convert_log_base(nats, base)


@with_automatic_axes
@defer_checks
def sample_entropy(
    x: Numbers, *, order: int = 2, tolerance: Numbers | None = None, base: Numbers | None = None
) -> PerBatch:
    """Return −log of the fraction of matching pairs of windows that still match one point later.

    This is Richman and Moorman's (2000). Two windows match when no two corresponding points are
    more than `tolerance` apart.

    Args:
        x: shape `(*batch, length)`.
        order: m, the number of points in a window.
        tolerance: in the units of `x`, for all recordings or for each. By default 0.2 of each
            one's standard deviation.
        base: of the logarithm; 2 gives bits.

    Returns:
        Shape `batch`. It is inf if no pair matches at m + 1 points, and NaN if none does at m.

    Raises:
        ValueError: `x` has a missing value or too few or too many points, or its rounding error is
            not far below `tolerance`.

    Example:
        >>> dice = np.random.default_rng(0).integers(6, size=5000)
        >>> print(f"{ji.estimate.sample_entropy(dice, tolerance=1):.1f}")
        0.8
    """
    nats = _evaluate_template_entropy(_compute_sample_entropy, x, order, tolerance)
    return convert_log_base(nats, base)


@with_automatic_axes
@defer_checks
def fuzzy_entropy(
    x: Numbers, *, order: int = 2, tolerance: Numbers | None = None, base: Numbers | None = None
) -> PerBatch:
    """Return `sample_entropy` with the differentiable similarity exp(−(distance/tolerance)²).

    As in Chen and others (2007), each window's mean is subtracted first. Arguments, result and
    errors are as for `sample_entropy`.

    Example:
        >>> wave = jnp.sin(jnp.arange(200.0))
        >>> jax.grad(ji.estimate.fuzzy_entropy)(wave).shape
        (200,)
    """
    nats = _evaluate_template_entropy(_compute_fuzzy_entropy, x, order, tolerance)
    return convert_log_base(nats, base)


@with_automatic_axes
@defer_checks
def multiscale_entropy(
    x: Numbers,
    *,
    scales: int = 10,
    order: int = 2,
    tolerance: Numbers | None = None,
    base: Numbers | None = None,
) -> Float[Array, "*batch scales"]:
    """Return `sample_entropy` of `x` averaged over blocks of 1, 2, ..., `scales` points.

    As in Costa, Goldberger and Peng (2002), the tolerance is that of the original series at
    every scale. Other arguments and errors are as for `sample_entropy`.

    Returns:
        Shape `(*batch, scales)`.

    Example:
        >>> noise = np.random.default_rng(0).normal(size=3000)
        >>> print(np.round(ji.estimate.multiscale_entropy(noise, scales=2), 1))
        [2.2 1.8]
    """
    scales = check_count(scales, "scales", maximum=_MAX_SCALES)
    nats = _evaluate_template_entropy(_compute_multiscale_entropy, x, order, tolerance, scales)
    return convert_log_base(nats, base)


@with_automatic_axes
def permutation_entropy(
    x: Numbers,
    *,
    order: int = 3,
    delay: int = 1,
    normalize: bool = False,
    base: Numbers | None = None,
) -> PerBatch:
    """Return the entropy of the ordinal patterns of `order` points, `delay` apart.

    This is Bandt and Pompe's (2002). Of two equal points, the earlier ranks lower.

    Args:
        x: shape `(*batch, length)`.
        order: from 2 to 12.
        delay: the step between the points of a window.
        normalize: divide by log(order!), for a value in [0, 1] with no unit.
        base: of the logarithm; 2 gives bits.

    Returns:
        Shape `batch`.

    Raises:
        ValueError: `x` has a missing value, or is shorter than one window.

    Example:
        >>> print(f"{ji.estimate.permutation_entropy([4, 7, 9, 10, 6, 11, 3], base=2):.3f}")
        1.522
    """
    check_count(order, "order", 2, maximum=_MAX_PERMUTATION_ORDER)
    series = _read_series(x, (order - 1) * check_count(delay, "delay") + 1)
    dtype = compute_dtype(series)
    if series.dtype != dtype and not is_traced(series):  # a cast could make ties, and ranks cannot
        series = np.unique(series, return_inverse=True)[1].astype(np.int32)
    nats = _compute_permutation_entropy(*_pad_series(series), order, delay, dtype)
    return convert_log_base(nats, math.factorial(order) if normalize else base)


def _read_series(x: Numbers, min_length: int) -> Shaped[Array, "*batch length"]:
    series = read_finite(x, "x")
    *batch, length = series.shape
    is_table = get_column_labels(x) is not None or length < _MIN_BATCHED_LENGTH
    if length < min_length or (batch and is_table and batch[-1] > length):
        raise ValueError(
            f"`x` has shape {series.shape}, but time must run along its last axis, for at least "
            f"{min_length} points. If each column is a recording, pass `x.T`; for many very short "
            "recordings, use jax.vmap."
        )
    return series


def _pad_series(series: Array) -> tuple[Array, np.int32]:
    length = series.shape[-1]
    size = get_padded_size(length, series.size // length) if can_pad(series) else length
    return pad_last_axis(series, size), np.int32(length)


def _evaluate_template_entropy(
    formula: Callable[..., Array], x: Numbers, order: int, tolerance: Numbers | None, *scales: int
) -> Array:
    min_length = (check_count(order, "order", maximum=_MAX_ORDER) + 2) * math.prod(scales)
    original = _read_series(x, min_length)
    series = read_centered(original, "x", -1)
    limit = _MAX_FUZZY_POINTS if formula is _compute_fuzzy_entropy else _MAX_POINTS
    if series.shape[-1] > limit:
        raise ValueError(
            f"`x` must have at most {limit:,} points, since all pairs of windows are compared, not "
            f"{series.shape[-1]:,}. Use `permutation_entropy`, or reshape into shorter recordings."
        )
    if tolerance is not None:
        check_labels({"x": x, "tolerance": tolerance}, 0)
        tolerance = as_float(tolerance, "tolerance", series.dtype)
        constraint = (
            constraints.positive if formula is _compute_fuzzy_entropy else constraints.non_negative
        )
        constraint.check(tolerance, "tolerance")
        if broadcast_batches(x=series.shape[:-1], tolerance=tolerance.shape) != series.shape[:-1]:
            raise ValueError(f"`tolerance` has shape {tolerance.shape}: pass one per recording.")
        if not is_traced((series, tolerance)):
            _check_resolved(remove_offset(original, -1), series, np.asarray(tolerance), formula)
    return _map_recordings(formula, *_pad_series(series), tolerance, (order, *scales))


def _check_resolved(
    original: np.ndarray, series: np.ndarray, tolerance: np.ndarray, formula: Callable[..., Array]
) -> None:
    """Raise if casting `original` to `series` causes errors that are not far below `tolerance`.

    The default tolerance needs no check: no point is over √length standard deviations out.
    """
    if formula in (_compute_sample_entropy, _compute_approximate_entropy):
        # These only subtract nearby points, which is exact.
        rounding = np.abs(series - original).max(-1)
    else:
        rounding = np.spacing(np.abs(series).max(-1)) / 2
    is_unresolved = (rounding > _MAX_RELATIVE_ROUNDING * tolerance) & (tolerance > 0)
    if (tolerance == 0).any():
        level_counts = [(np.diff(np.sort(x)) > 0).sum(-1) for x in (series, original)]
        is_unresolved |= (level_counts[0] < level_counts[1]) & (tolerance == 0)
    if is_unresolved.any():
        raise ValueError(
            f"{series.dtype} rounds `x` by up to {rounding.max():.2g}, which is not far below "
            "`tolerance`. Remove the jumps or the trend, or set `jax_enable_x64` and use float64."
        )


@compiled("formula", "options")
def _map_recordings(
    formula: Callable[..., Array],
    series: Array,
    length: Array,
    tolerance: Array | None,
    options: tuple[int, ...],
) -> Array:
    *batch, size = series.shape

    def evaluate_recording(recording: tuple[Series, Scalar | None]) -> Array:
        x, radius = recording
        if radius is None:
            weights = (jnp.arange(size) < length) / length.astype(x.dtype)
            radius = _DEFAULT_TOLERANCE * compute_mean_and_std(x, weights)[1]
        elif formula is not _compute_fuzzy_entropy:
            # 0.35 − 0.3 must match at 0.05, whichever way each was rounded.
            radius += jnp.minimum(2 * jnp.finfo(x.dtype).eps * jnp.abs(x).max(), 1e-3 * radius)
        is_valid = jnp.isfinite(x).all() & jnp.isfinite(radius) & (radius >= 0)
        if formula is not _compute_fuzzy_entropy:
            x, radius = lax.stop_gradient((x, radius))
        return mask_invalid(formula(x, radius, length, *options).astype(x.dtype), is_valid)

    radii = None
    if tolerance is not None:
        radii = jnp.broadcast_to(tolerance, batch).astype(series.dtype).ravel()
    values = map_items(evaluate_recording, (series.reshape(-1, size), radii))
    return values.reshape((*batch, *values.shape[1:]))


def _make_windows(
    x: Array, window_size: int, count: int, delay: int = 1
) -> Shaped[Array, "points count"]:
    return jnp.stack([x[start * delay :][:count] for start in range(window_size)])


def _count_matches(
    windows: Array, radius: Scalar, valid_count: Array | int
) -> Float[Array, " count"]:
    """Count each valid window's matches among the valid ones, itself included. Padding gets 1."""
    is_valid = jnp.arange(windows.shape[1]) < valid_count
    counts = count_within(windows, windows, jnp.where(is_valid, radius, -1), is_valid).within
    return jnp.maximum(counts, 1).astype(windows.dtype)


def _compute_approximate_entropy(x: Series, radius: Scalar, length: Array, order: int) -> Scalar:
    def compute_phi(window_size: int) -> Scalar:
        count = (length - window_size + 1).astype(x.dtype)
        windows = _make_windows(x, window_size, len(x) - window_size + 1)
        matches = _count_matches(windows, radius, count)
        return jnp.log(matches / count).mean(where=jnp.arange(len(matches)) < count)

    return compute_phi(order) - compute_phi(order + 1)


def _compute_sample_entropy(x: Series, radius: Scalar, length: Array, order: int) -> Scalar:
    valid_count = length - order
    windows = _make_windows(x, order + 1, len(x) - order)
    short_matches, long_matches = (
        (_count_matches(w, radius, valid_count) - 1).sum() for w in (windows[:-1], windows)
    )
    return jnp.log(short_matches / long_matches)


def _compute_multiscale_entropy(
    x: Series, radius: Scalar, length: Array, order: int, scales: int
) -> Float[Array, " scales"]:
    def evaluate_scale(scale: Array) -> Scalar:
        # Every scale keeps the full length, so that all scales share one compiled program.
        sums = jax.ops.segment_sum(x, jnp.arange(len(x)) // scale, len(x))
        return _compute_sample_entropy(sums, radius * scale, length // scale, order)

    return lax.map(evaluate_scale, jnp.arange(1, scales + 1))


def _compute_fuzzy_entropy(x: Series, radius: Scalar, length: Array, order: int) -> Scalar:
    count = len(x) - order
    x = (x - lax.stop_gradient(x[0])) / jnp.where(radius > 0, radius, 1)

    def compute_log_similarity(window_size: int) -> Scalar:
        windows = _make_windows(x, window_size, count)
        windows -= windows.mean(0)

        def reduce_block(indices: Array) -> Float[Array, " block"]:
            squares = reduce(jnp.maximum, (jnp.square(w - w[indices, None]) for w in windows))
            positions = jnp.arange(count)
            is_other = (positions != indices[:, None]) & (positions < length - order)
            return logsumexp(jnp.where(is_other, -squares, -jnp.inf), 1)

        # Without a data dependency, JAX hoists every block's mask out of the loop over recordings.
        indices = lax.optimization_barrier((jnp.arange(count), lax.stop_gradient(radius)))[0]
        log_sums = map_rows(reduce_block, indices, count)
        return logsumexp(jnp.where(indices < length - order, log_sums, -jnp.inf))

    return compute_log_similarity(order) - compute_log_similarity(order + 1)


@compiled("order", "delay", "dtype")
def _compute_permutation_entropy(
    series: Array, length: Array, order: int, delay: int, dtype: np.dtype
) -> PerBatch:
    @partial(jnp.vectorize, signature="(length)->()")
    def evaluate_recording(x: Array) -> Scalar:
        windows = _make_windows(x, order, len(x) - (order - 1) * delay, delay)
        code = jnp.zeros(windows.shape[1], jnp.int32)
        for i in range(order - 1):  # Lehmer's code
            code = code * (order - i) + (windows[i + 1 :] < windows[i]).sum(0, dtype=jnp.int32)
        is_valid = jnp.arange(len(code)) < length - (order - 1) * delay
        # Renumbering sorts the windows, so it is faster only if they are fewer than the patterns.
        size = min(math.factorial(order), len(code))
        if size == len(code):
            code = jnp.unique(code, return_inverse=True, size=size)[1]
        counts = jnp.bincount(code, is_valid * 1, length=size).astype(dtype)
        return mask_invalid(entropy_of_counts(counts), jnp.isfinite(x).all())

    return evaluate_recording(series)
