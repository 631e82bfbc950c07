"""The KL divergence between categorical rows, and the difference of their probabilities.

With t the log-ratio centered on its mean under p, and φ(t) = eᵗ − 1 − t ≥ 0,

    KL(p‖q) = log E_p[eᵗ] = log1p(E_p[φ(t)]),

in which nothing cancels. A pair so far apart that eᵗ could overflow takes the textbook sum, which
is accurate there. Tiles merge by the same formula: a tile whose mean is t adds φ(t), and eᵗ times
its own E_p[φ].
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxinfo._core.numerics.special import expm1mx_series
from jaxinfo._kernels.categorical.derivatives import (
    Perturbed,
    define_measure,
    differentiate_expectation,
    make_row_factor,
)
from jaxinfo._kernels.categorical.log_ratio import (
    compute_log_ratio_under_p,
    compute_shared_log_ratio,
    subtract_masses,
)
from jaxinfo._kernels.categorical.pivot import Pivot, merge_pivots, summarize_pivot
from jaxinfo._kernels.categorical.rows import (
    CategoricalParams,
    PerClass,
    PerRow,
    compute_weighted_mean,
    mask_invalid_rows,
    replace_zero_total,
    row_sum,
)
from jaxinfo._kernels.tiles import ReduceTiles, xla

_SERIES_RADIUS = 1.0
# Below this mean log-ratio, KL is at least 24 − log(classes), and the textbook sum is accurate.
_MIN_NEAR_MEAN = -24.0
_MAX_NEAR_KL = 1.0  # above it, q − p does not cancel


class KLSummary(NamedTuple):
    p_max: PerRow
    q_max: PerRow
    p_total: PerRow  # the sum of the unnormalized probabilities
    q_total: PerRow
    mean: PerRow  # of the log-ratio; not finite where q is 0 and p is not
    remainder: PerRow  # Σ p_masses·φ(t), if `_is_near(mean)`
    pivot: Pivot | None


def _is_near(mean: PerClass) -> Array:
    return mean > _MIN_NEAR_MEAN


def _sum_remainders(
    p_masses: PerClass,
    q_masses: PerClass,
    log_ratio: PerClass,
    mean: PerRow,
    tiles: KLSummary | None = None,
) -> PerRow:
    """Σ p_masses·φ(t) over classes, or over `tiles` with their own remainders."""
    mean = jnp.where(_is_near(mean), mean, 0)
    centered = log_ratio - mean
    is_small = jnp.abs(centered) < _SERIES_RADIUS
    if tiles is not None:
        is_small &= _is_near(tiles.mean)
    t = jnp.where(is_small, centered, 0)
    series = expm1mx_series(t, _SERIES_RADIUS)
    if tiles is not None:
        series += jnp.exp(t) * tiles.remainder / replace_zero_total(tiles.p_total)
    # Unlike p_masses·eᵗ, q_masses·exp(−mean) cannot be 0·inf.
    direct = q_masses * jnp.exp(-mean) - p_masses * (1 + centered)
    return row_sum(jnp.where(is_small, p_masses * series, direct))


def summarize_kl(
    p: CategoricalParams, q: CategoricalParams, *, with_pivot: bool = False
) -> KLSummary:
    p, q = p.upcast(), q.upcast()
    p_max, q_max = p.row_max(), q.row_max()
    p_masses, q_masses = p.masses(p_max), q.masses(q_max)
    p_total = row_sum(p_masses)
    log_ratio = compute_log_ratio_under_p(p, q, p_max, q_max)
    mean = compute_weighted_mean(log_ratio, p_masses, p_total)
    remainder = _sum_remainders(p_masses, q_masses, log_ratio, mean)
    pivot = None
    if with_pivot:
        pivot = summarize_pivot(compute_shared_log_ratio, p, q, p_max, p_masses, p_total)
    return KLSummary(p_max, q_max, p_total, row_sum(q_masses), mean, remainder, pivot)


def merge_kl(tiles: KLSummary, p: CategoricalParams, q: CategoricalParams) -> KLSummary:
    p, q = p.upcast().with_values(tiles.p_max), q.upcast().with_values(tiles.q_max)
    p_max, q_max = p.row_max(), q.row_max()
    p_masses, q_masses = (p.masses(p_max) * tiles.p_total, q.masses(q_max) * tiles.q_total)
    p_total = row_sum(p_masses)
    tile_probs = p_masses / replace_zero_total(p_total)
    log_ratio = compute_log_ratio_under_p(p, q, p_max, q_max) + tiles.mean
    mean = row_sum(tile_probs * log_ratio)
    remainder = _sum_remainders(p_masses, q_masses, log_ratio, mean, tiles)
    pivot = tiles.pivot and merge_pivots(
        compute_shared_log_ratio, tiles.pivot, p, q, p_max, tile_probs
    )
    return KLSummary(p_max, q_max, p_total, row_sum(q_masses), mean, remainder, pivot)


class KLStatistics(NamedTuple):
    """The few numbers for each row from which every per-class quantity can be recomputed."""

    kl: PerRow
    p_max: PerRow
    q_max: PerRow
    p_max_prob: PerRow
    q_max_prob: PerRow
    mean: PerRow  # inf where q − p needs no series
    pivot: Pivot | None


def finalize_kl(summary: KLSummary, p: CategoricalParams) -> KLStatistics:
    p_max, q_max, p_total, q_total, mean, remainder, pivot = summary
    p_max_prob, q_total = 1 / replace_zero_total(p_total), replace_zero_total(q_total)
    is_near = _is_near(mean)
    near = jnp.log1p(jnp.where(is_near, remainder, 0) * p_max_prob)
    far = jnp.where(jnp.isfinite(mean), jnp.log(q_total * p_max_prob) - mean, jnp.inf)
    kl = jnp.where(p_max == p.impossible, 0, jnp.where(is_near, near, far))
    kl = mask_invalid_rows(kl, p_max, q_max)
    mean = jnp.where(kl < _MAX_NEAR_KL, mean, jnp.inf)
    return KLStatistics(kl, p_max, q_max, p_max_prob, 1 / q_total, mean, pivot)


def _compute_statistics(
    reduce_tiles: ReduceTiles, p: CategoricalParams, q: CategoricalParams, perturbed: Perturbed
) -> KLStatistics:
    summarize = partial(summarize_kl, with_pivot=perturbed[0])
    return finalize_kl(reduce_tiles(summarize, merge_kl, p, q), p)


def compare_rows(p: CategoricalParams, q: CategoricalParams) -> KLStatistics:
    """The statistics with a pivot, without a custom JVP rule, for automatic differentiation."""
    return _compute_statistics(xla.reduce_tiles, p, q, (True, True))


def center_log_ratio(
    p: CategoricalParams, q: CategoricalParams, statistics: KLStatistics
) -> PerClass:
    """log q − log p minus its mean under p; 0 where either is impossible."""
    assert statistics.pivot is not None
    q_value, mean = statistics.pivot
    log_ratio = compute_shared_log_ratio(p, q, statistics.p_max, q_value)
    return jnp.where(p.support & q.support, log_ratio - mean, 0)


def subtract_probs(
    p: CategoricalParams, q: CategoricalParams, statistics: KLStatistics | None = None
) -> PerClass:
    """The probabilities of q minus those of p, without cancellation."""
    p, q = p.upcast(), q.upcast()
    kl, p_max, q_max, p_max_prob, q_max_prob, mean, _ = statistics or compare_rows(p, q)
    log_ratio = (compute_log_ratio_under_p(p, q, p_max, q_max) - mean) - kl
    return subtract_masses(p.masses(p_max) * p_max_prob, q.masses(q_max) * q_max_prob, log_ratio)


def _differentiate_in_p(
    p: CategoricalParams, q: CategoricalParams, statistics: KLStatistics
) -> PerClass:
    factor = -statistics.p_max_prob * make_row_factor(statistics.kl, jnp.isfinite(statistics.kl))
    score = center_log_ratio(p, q, statistics)
    return differentiate_expectation(p, statistics.p_max, factor, score)


def differentiate_kl_in_q(
    p: CategoricalParams, q: CategoricalParams, statistics: KLStatistics
) -> PerClass:
    gradient = subtract_probs(p, q, statistics)
    if q.are_probs:
        at_zero = statistics.q_max_prob / q.fill_impossible(statistics.q_max)
        gradient = jnp.where(q.support, gradient / q.fill_impossible(q.values), at_zero)
    return gradient * make_row_factor(statistics.kl, statistics.p_max != p.impossible)


kl_divergence = define_measure(_compute_statistics, [_differentiate_in_p, differentiate_kl_in_q])


class _JeffreysStatistics(NamedTuple):
    value: PerRow
    forward: KLStatistics
    backward: KLStatistics


def _compute_jeffreys_statistics(
    reduce_tiles: ReduceTiles, p: CategoricalParams, q: CategoricalParams, perturbed: Perturbed
) -> _JeffreysStatistics:
    """Both directions in one reduction, so that they share the exponentials."""
    in_p, in_q = perturbed
    summaries = reduce_tiles(
        lambda p, q: (summarize_kl(p, q, with_pivot=in_p), summarize_kl(q, p, with_pivot=in_q)),
        lambda tiles, p, q: (merge_kl(tiles[0], p, q), merge_kl(tiles[1], q, p)),
        p,
        q,
    )
    forward, backward = map(finalize_kl, summaries, (p, q))
    return _JeffreysStatistics(forward.kl + backward.kl, forward, backward)


jeffreys_divergence = define_measure(
    _compute_jeffreys_statistics,
    [
        lambda p, q, s: (
            _differentiate_in_p(p, q, s.forward) + differentiate_kl_in_q(q, p, s.backward)
        ),
        lambda p, q, s: (
            differentiate_kl_in_q(p, q, s.forward) + _differentiate_in_p(q, p, s.backward)
        ),
    ],
)
