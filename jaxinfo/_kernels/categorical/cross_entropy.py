"""The cross-entropy between categorical rows. Its gradient in q is that of the KL divergence."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp

from jaxinfo._kernels.categorical.derivatives import (
    Perturbed,
    define_measure,
    differentiate_expectation,
    make_row_factor,
)
from jaxinfo._kernels.categorical.kl import (
    KLStatistics,
    KLSummary,
    differentiate_kl_in_q,
    finalize_kl,
    merge_kl,
    summarize_kl,
)
from jaxinfo._kernels.categorical.normalizer import (
    Normalizer,
    merge_normalizers,
    summarize_normalizer,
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
from jaxinfo._kernels.tiles import ReduceTiles


class _Summary(NamedTuple):
    p_max: PerRow
    p_total: PerRow
    q_normalizer: Normalizer
    mean_log_odds: PerRow  # of q under p; not finite where q is 0 and p is not
    pivot: Pivot | None  # for the gradient in p
    kl: KLSummary | None  # for the gradient in q


def _compute_log_odds_under_p(
    p: CategoricalParams, q: CategoricalParams, q_max: PerRow
) -> PerClass:
    if q.are_probs or q.temperature is not None:
        return jnp.where(p.support, jnp.where(q.support, q.log_odds(q_max), -jnp.inf), 0)
    return jnp.where(p.support, q.values - q.fill_impossible(q_max), 0)


def _compute_score(
    p: CategoricalParams, q: CategoricalParams, p_max: PerRow, q_value: PerRow
) -> PerClass:
    return q.log_odds(q_value)


def _summarize_tile(
    p: CategoricalParams, q: CategoricalParams, *, perturbed: Perturbed
) -> _Summary:
    p, q = p.upcast(), q.upcast()
    normalizer = summarize_normalizer(q)
    p_max, q_max = p.row_max(), normalizer.row_max
    p_masses = p.masses(p_max)
    p_total = row_sum(p_masses)
    return _Summary(
        p_max,
        p_total,
        normalizer,
        compute_weighted_mean(_compute_log_odds_under_p(p, q, q_max), p_masses, p_total),
        summarize_pivot(_compute_score, p, q, p_max, p_masses, p_total) if perturbed[0] else None,
        summarize_kl(p, q) if perturbed[1] else None,
    )


def _merge_tiles(tiles: _Summary, p: CategoricalParams, q: CategoricalParams) -> _Summary:
    normalizer = merge_normalizers(tiles.q_normalizer, q)
    p, q = p.upcast().with_values(tiles.p_max), q.upcast().with_values(tiles.q_normalizer.row_max)
    p_max = p.row_max()
    p_masses = p.masses(p_max) * tiles.p_total
    p_total = row_sum(p_masses)
    tile_probs = p_masses / replace_zero_total(p_total)
    log_odds = _compute_log_odds_under_p(p, q, normalizer.row_max) + tiles.mean_log_odds
    return _Summary(
        p_max,
        p_total,
        normalizer,
        row_sum(tile_probs * log_odds),
        tiles.pivot and merge_pivots(_compute_score, tiles.pivot, p, q, p_max, tile_probs),
        tiles.kl and merge_kl(tiles.kl, p, q),
    )


class _Statistics(NamedTuple):
    value: PerRow
    p_max: PerRow
    p_max_prob: PerRow
    pivot: Pivot | None
    kl: KLStatistics | None


def _compute_statistics(
    reduce_tiles: ReduceTiles, p: CategoricalParams, q: CategoricalParams, perturbed: Perturbed
) -> _Statistics:
    summarize = partial(_summarize_tile, perturbed=perturbed)
    p_max, p_total, normalizer, mean, pivot, kl = reduce_tiles(summarize, _merge_tiles, p, q)
    value = jnp.where(jnp.isfinite(mean), jnp.log1p(normalizer.excess) - mean, jnp.inf)
    value = mask_invalid_rows(jnp.where(p_max == p.impossible, 0, value), p_max, normalizer.row_max)
    return _Statistics(
        value, p_max, 1 / replace_zero_total(p_total), pivot, kl and finalize_kl(kl, p)
    )


def _differentiate_in_p(
    p: CategoricalParams, q: CategoricalParams, statistics: _Statistics
) -> PerClass:
    value, p_max, p_max_prob, pivot, _ = statistics
    assert pivot is not None
    score = jnp.where(q.support, pivot.mean_score - q.log_odds(pivot.q_value), 0)
    factor = p_max_prob * make_row_factor(value, jnp.isfinite(value))
    return differentiate_expectation(p, p_max, factor, score)


cross_entropy = define_measure(
    _compute_statistics,
    [_differentiate_in_p, lambda p, q, statistics: differentiate_kl_in_q(p, q, statistics.kl)],
)
