"""Rényi's entropy and divergence of categorical rows, as sums of non-negative terms.

Their gradients compare p and q with the tilted distribution r ∝ p^α·q^(1−α), which at α = inf is
concentrated on the classes that determine the value. Below, t is 1 − α.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfo._core.arrays import select_tree
from jaxinfo._core.numerics.special import (
    SERIES_RADIUS,
    clip_to_nonnegative,
    exprel_series,
    is_double,
    log1prel,
    polynomial,
    weighted_expm1mx,
)
from jaxinfo._kernels.categorical.derivatives import Perturbed, define_measure, make_row_factor
from jaxinfo._kernels.categorical.normalizer import merge_normalizers, summarize_normalizer
from jaxinfo._kernels.categorical.offset import (
    PairStatistics,
    compute_normalized_log_ratio,
    compute_pair_statistics,
)
from jaxinfo._kernels.categorical.rows import (
    CategoricalParams,
    PerClass,
    PerRow,
    mask_invalid_rows,
    replace_zero_total,
    row_sum,
)
from jaxinfo._kernels.tiles import ReduceTiles, compute_row_statistics, sum_tiles, xla


def _replace_infinite(alpha: Array) -> Array:
    """Replace inf by a placeholder, whose results are discarded by a later select."""
    return jnp.where(jnp.isinf(alpha), 2, alpha)


def _compute_tilted_masses(
    alpha: Array, exponent: PerClass, max_exponent: PerRow, supported: Array
) -> PerClass:
    shifted = jnp.where(
        supported, exponent - jnp.where(jnp.isfinite(max_exponent), max_exponent, 0), -jnp.inf
    )
    is_tied = shifted >= -4 * jnp.finfo(max_exponent.dtype).eps * jnp.abs(max_exponent)
    return jnp.where(jnp.isinf(alpha), is_tied & supported, jnp.exp(shifted))


def _compute_tilt_gradient(
    alpha: Array, p: PerClass, r: PerClass, z: PerClass, supported: Array
) -> PerClass:
    """(r − p)·α/(α − 1), smooth through α = 1, where log(r / p) = t·z if r is supported."""
    order = _replace_infinite(alpha)
    t = 1 - order
    is_small = (jnp.abs(t * z) < 1) & supported & ~jnp.isinf(alpha)
    near = jnp.where(is_small, z, 0)
    factor = jnp.where(jnp.isinf(alpha), 1, -order / jnp.where(t == 0, 1, t))
    return jnp.where(is_small, -order * p * near * exprel_series(t * near), factor * (r - p))


def _convert_gradient(rows: CategoricalParams, gradient: PerClass, at_zero: Array) -> PerClass:
    """Convert a gradient in the logits to one in `rows.values`, which may be probabilities."""
    if not rows.are_probs:
        return gradient
    return jnp.where(rows.support, gradient / rows.fill_impossible(rows.values), at_zero)


def _compute_tilt_limit(alpha: Array) -> Array:
    """`_compute_tilt_gradient` / p as p → 0. An infinite limit is taken as 0, as for entropy."""
    return jnp.where(alpha > 1, -1 / (1 - 1 / jnp.where(alpha > 1, alpha, 2)), 0)


class _EntropyStatistics(NamedTuple):
    value: PerRow
    row_max: PerRow
    excess: PerRow
    tilted_total: PerRow


def _compute_entropy_parts(
    p: CategoricalParams, alpha: Array, row_max: PerRow
) -> tuple[PerClass, ...]:
    """The unnormalized probabilities m, their logs, and m^α."""
    log_odds = p.log_odds(row_max)
    tilted = _compute_tilted_masses(
        alpha, _replace_infinite(alpha) * log_odds, jnp.zeros_like(row_max), p.support
    )
    return p.masses(row_max), log_odds, tilted


def _sum_entropy_terms(
    p: CategoricalParams, alpha: Array, row_max: PerRow
) -> tuple[PerRow, PerRow]:
    """The sum s in Σ m^α = Σ m + t·s, and Σ m^α."""
    t = 1 - _replace_infinite(alpha)
    masses, log_odds, tilted = _compute_entropy_parts(p.upcast(), alpha, row_max)
    # Further from α = 1 only terms with m near 1 cancel, and those are small beside the entropy.
    is_small = (jnp.abs(t) < 0.5) & (jnp.abs(t * log_odds) < 1)
    near = -masses * log_odds * exprel_series(jnp.where(is_small, -t * log_odds, 0))
    far = (tilted - masses) * (1 / jnp.where(t == 0, 1, t))
    return row_sum(jnp.where(is_small, near, far)), row_sum(tilted)


def _compute_entropy_statistics(
    reduce_tiles: ReduceTiles, p: CategoricalParams, alpha: Array, perturbed: Perturbed
) -> _EntropyStatistics:
    normalizer = reduce_tiles(summarize_normalizer, merge_normalizers, p)
    row_max, excess, order = normalizer.row_max, normalizer.excess, _replace_infinite(alpha)
    t = 1 - order
    term_sum, total = reduce_tiles(_sum_entropy_terms, sum_tiles, p, alpha, row_max)
    term_mean = term_sum / (1 + excess)
    total, min_entropy, is_near = replace_zero_total(total), jnp.log1p(excess), t * term_mean > -0.5
    near = min_entropy + term_mean * log1prel(jnp.where(is_near, t * term_mean, 0))
    far = (jnp.log(total) - order * min_entropy) / jnp.where(is_near, 1, t)
    value = jnp.where(jnp.isinf(alpha), min_entropy, jnp.where(is_near, near, far))
    return _EntropyStatistics(value, row_max, excess, total)


def _differentiate_entropy(
    p: CategoricalParams, alpha: Array, summary: _EntropyStatistics
) -> PerClass:
    value, row_max, excess, total = summary
    masses, log_odds, tilted = _compute_entropy_parts(p, alpha, row_max)
    probs, log_probs = masses / (1 + excess), log_odds - jnp.log1p(excess)
    gradient = -_compute_tilt_gradient(
        alpha, probs, tilted / total, -(log_probs + value), p.support
    )
    # At α = inf that is p − r, which cancels if the largest probability is near 1.
    is_max = jnp.isinf(alpha) & (tilted > 0)
    gradient = jnp.where(is_max, jnp.expm1(log_probs + jnp.log(total)) / total, gradient)
    at_zero = -_compute_tilt_limit(alpha) / (p.fill_impossible(row_max) * (1 + excess))
    return _convert_gradient(p, gradient, at_zero) * make_row_factor(value, row_max != p.impossible)


class _DivergenceStatistics(NamedTuple):
    value: PerRow
    pair_statistics: PairStatistics
    max_exponent: PerRow
    tilted_total: PerRow


class _Pair(NamedTuple):
    a: PerClass  # p's probabilities
    b: PerClass
    log_a: PerClass
    log_b: PerClass
    d: PerClass  # log q − log p
    shared: Array
    exponent: PerClass  # log r, up to a constant


def _compute_pair(
    p: CategoricalParams, q: CategoricalParams, alpha: Array, pair_statistics: PairStatistics
) -> _Pair:
    sides = (
        (p, pair_statistics.p_max, pair_statistics.p_max_prob),
        (q, pair_statistics.q_max, pair_statistics.q_max_prob),
    )
    a, b = (rows.masses(row_max) * max_prob for rows, row_max, max_prob in sides)
    log_a, log_b = (rows.log_odds(row_max) + jnp.log(max_prob) for rows, row_max, max_prob in sides)
    d = compute_normalized_log_ratio(p, q, pair_statistics)
    exponent = jnp.where(jnp.isinf(alpha), -d, log_a + (1 - _replace_infinite(alpha)) * d)
    return _Pair(a, b, log_a, log_b, d, p.support & q.support, exponent)


def _compute_scaled_expm1mx(
    t: Array, weight: PerClass, log_weight: PerClass, d: PerClass
) -> PerClass:
    """weight·(e^(td) − 1 − td)/t, smooth through t = 0."""
    is_small = jnp.abs(t * d) < SERIES_RADIUS
    x, safe_t = jnp.where(is_small, t * d, 0), jnp.where(is_small, 1, t)
    term_count = 24 if is_double(d) else 14
    near = weight * d * x * polynomial(x, [1 / math.factorial(k) for k in range(2, term_count)])
    far = jnp.exp(jnp.minimum(log_weight + t * d, 10)) - weight * (1 + t * d)
    return jnp.where(is_small, near, far / safe_t)


def _find_max_exponent(
    p: CategoricalParams, q: CategoricalParams, alpha: Array, pair_statistics: PairStatistics
) -> PerRow:
    """The largest exponent: −inf for disjoint supports; inf if α ≥ 1 and q is 0 where p is not."""
    pair = _compute_pair(p.upcast(), q.upcast(), alpha, pair_statistics)
    unshared = jnp.where(p.support & (alpha >= 1), jnp.inf, -jnp.inf)
    return jnp.where(pair.shared, pair.exponent, unshared).max(-1, keepdims=True)


def _sum_divergence_terms(
    p: CategoricalParams,
    q: CategoricalParams,
    alpha: Array,
    pair_statistics: PairStatistics,
    max_exponent: PerRow,
) -> tuple[PerRow, PerRow]:
    """The sum s in Σ p^α·q^t = 1 − t·s, and the normalizer of the tilted distribution."""
    order = _replace_infinite(alpha)
    t = 1 - order
    a, b, log_a, log_b, d, shared, exponent = _compute_pair(
        p.upcast(), q.upcast(), alpha, pair_statistics
    )
    is_about_q = order < 0.5  # expand about whichever of p and q α is nearer
    center, other, log_center, x, power = select_tree(
        is_about_q, (b, a, log_b, -d, order), (a, b, log_a, d, t)
    )
    remainder = weighted_expm1mx(center, x, other) - _compute_scaled_expm1mx(
        power, center, log_center, x
    )
    order_ratio = order / jnp.where(t == 0, 1, t)
    terms = jnp.where(
        shared, remainder * jnp.where(is_about_q, order_ratio, 1), b + a * order_ratio
    )
    supported = shared & jnp.isfinite(max_exponent)
    return row_sum(terms), row_sum(_compute_tilted_masses(alpha, exponent, max_exponent, supported))


def _compute_divergence_statistics(
    reduce_tiles: ReduceTiles,
    p: CategoricalParams,
    q: CategoricalParams,
    alpha: Array,
    perturbed: Perturbed,
) -> _DivergenceStatistics:
    pair_statistics = compute_pair_statistics(reduce_tiles, p, q, is_compensated=True)
    t = 1 - _replace_infinite(alpha)
    nonzero_t = jnp.where(t == 0, 1, t)
    args = p, q, alpha, pair_statistics
    max_exponent = reduce_tiles(
        _find_max_exponent, lambda maxima, *_: maxima.max(-1, keepdims=True), *args
    )
    is_finite = jnp.isfinite(max_exponent)
    shift = lax.stop_gradient(jnp.where(is_finite, max_exponent, 0))
    term_sum, total = reduce_tiles(
        _sum_divergence_terms, sum_tiles, *args, lax.stop_gradient(max_exponent)
    )
    total, is_near = replace_zero_total(total), jnp.abs(t * term_sum) < 0.5
    near = term_sum * log1prel(jnp.where(is_near, -t * term_sum, 0))
    value = jnp.where(is_near, near, -(shift + jnp.log(total)) / nonzero_t)
    value = jnp.where(
        is_finite, clip_to_nonnegative(jnp.where(jnp.isinf(alpha), max_exponent, value)), jnp.inf
    )
    value = jnp.where(pair_statistics.p_max == p.impossible, 0, value)
    value = mask_invalid_rows(value, pair_statistics.p_max, pair_statistics.q_max)
    return _DivergenceStatistics(value, pair_statistics, shift, total)


def _compute_centered_gradient(
    formula: Callable[[_Pair, PerClass, PerRow, Array], PerClass],
    p: CategoricalParams,
    q: CategoricalParams,
    alpha: Array,
    summary: _DivergenceStatistics,
) -> tuple[PerClass, PerRow]:
    """Return `formula(pair, r, value, alpha)`, a gradient in the logits, and each row's factor.

    The gradient must sum to 0. Its rounding error lies along r, and is projected out.
    """

    def has_gradient(p: CategoricalParams, summary: _DivergenceStatistics) -> Array:
        return jnp.isfinite(summary.value) & (summary.pair_statistics.p_max != p.impossible)

    def compute_gradient_and_r(
        p: CategoricalParams, q: CategoricalParams, alpha: Array, summary: _DivergenceStatistics
    ) -> tuple[PerClass, PerClass]:
        pair = _compute_pair(p, q, alpha, summary.pair_statistics)
        is_active = has_gradient(p, summary)
        r = _compute_tilted_masses(
            alpha, pair.exponent, summary.max_exponent, pair.shared & is_active
        )
        r /= summary.tilted_total
        return formula(pair, r, jnp.where(is_active, summary.value, 0), alpha), r

    def sum_parts(*args: Any) -> tuple[PerRow, PerRow]:
        gradient, r = compute_gradient_and_r(*args)
        return row_sum(jnp.where(r == 1, 0, gradient)), row_sum(jnp.where(r == 1, gradient, 0))

    minor_sum, dominant_sum = compute_row_statistics(
        lambda reduce_tiles, *args: reduce_tiles(sum_parts, sum_tiles, *args), p, q, alpha, summary
    )
    gradient, r = compute_gradient_and_r(*xla.reload((p, q), minor_sum), alpha, summary)
    gradient = jnp.where(r == 1, -minor_sum, gradient - r * (minor_sum + dominant_sum))
    return gradient, make_row_factor(summary.value, has_gradient(p, summary))


def _differentiate_in_p(
    p: CategoricalParams, q: CategoricalParams, alpha: Array, summary: _DivergenceStatistics
) -> PerClass:
    def formula(pair: _Pair, r: PerClass, value: PerRow, alpha: Array) -> PerClass:
        return _compute_tilt_gradient(alpha, pair.a, r, pair.d + value, pair.shared)

    gradient, factor = _compute_centered_gradient(formula, p, q, alpha, summary)
    statistics = summary.pair_statistics
    at_zero = (
        _compute_tilt_limit(alpha) * statistics.p_max_prob / p.fill_impossible(statistics.p_max)
    )
    return _convert_gradient(p, gradient, at_zero) * factor


def _differentiate_in_q(
    p: CategoricalParams, q: CategoricalParams, alpha: Array, summary: _DivergenceStatistics
) -> PerClass:
    def subtract_tilted(pair: _Pair, r: PerClass, value: PerRow, alpha: Array) -> PerClass:
        log_tilt = (1 - _replace_infinite(alpha)) * value - _replace_infinite(alpha) * pair.d
        is_small = (jnp.abs(log_tilt) < 1) & pair.shared & ~jnp.isinf(alpha)
        return jnp.where(
            is_small, -pair.b * jnp.expm1(jnp.where(is_small, log_tilt, 0)), pair.b - r
        )

    gradient, factor = _compute_centered_gradient(subtract_tilted, p, q, alpha, summary)
    statistics = summary.pair_statistics
    at_zero = statistics.q_max_prob / q.fill_impossible(statistics.q_max)
    return _convert_gradient(q, gradient, at_zero) * factor


renyi_entropy = define_measure(_compute_entropy_statistics, [_differentiate_entropy, None])
renyi_divergence = define_measure(
    _compute_divergence_statistics, [_differentiate_in_p, _differentiate_in_q, None]
)
