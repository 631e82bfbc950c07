"""The log-ratio of the probabilities of two categorical rows, accurate however near they are.

It is `compute_log_ratio` minus an offset, which is the log-ratio of the two normalizers. Unlike the
centered log-ratio of KL it needs no mean, so a class outside one support has little effect.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxinfo._kernels.categorical.log_ratio import (
    compute_log_ratio,
    compute_log_ratio_under_p,
    subtract_masses,
)
from jaxinfo._kernels.categorical.rows import (
    CategoricalParams,
    PerClass,
    PerRow,
    replace_zero_total,
    row_sum,
)
from jaxinfo._kernels.tiles import ReduceTiles, sum_tiles

# Above this log-ratio the smaller probability is 0. exp of half of it does not overflow.
MAX_LOG_RATIO = 160.0


class PairStatistics(NamedTuple):
    p_max: PerRow
    q_max: PerRow
    p_max_prob: PerRow
    q_max_prob: PerRow
    offset: PerRow
    offset_lo: PerRow | None  # the rounding error of `offset`


class _Summary(NamedTuple):
    p_max: PerRow
    q_max: PerRow
    p_total: PerRow  # the sum of the unnormalized probabilities
    q_total: PerRow
    difference: PerRow  # q_total − p_total, without cancellation


def _compare_masses(p: CategoricalParams, q: CategoricalParams) -> _Summary:
    """The per-class terms of each sum."""
    p_max, q_max = p.row_max(), q.row_max()
    a, b = p.masses(p_max), q.masses(q_max)
    difference = subtract_masses(a, b, compute_log_ratio_under_p(p, q, p_max, q_max))
    return _Summary(p_max, q_max, a, b, difference)


def _summarize_tile(p: CategoricalParams, q: CategoricalParams) -> _Summary:
    p_max, q_max, *terms = _compare_masses(p.upcast(), q.upcast())
    return _Summary(p_max, q_max, *map(row_sum, terms))


def _merge_tiles(tiles: _Summary, p: CategoricalParams, q: CategoricalParams) -> _Summary:
    p, q = p.upcast().with_values(tiles.p_max), q.upcast().with_values(tiles.q_max)
    p_max, q_max, a, b, difference = _compare_masses(p, q)
    difference = difference * tiles.q_total + a * tiles.difference
    return _Summary(p_max, q_max, *map(row_sum, (a * tiles.p_total, b * tiles.q_total, difference)))


def _sum_residuals(
    p: CategoricalParams, q: CategoricalParams, p_max: PerRow, q_max: PerRow, offset: PerRow
) -> PerRow:
    p, q = p.upcast(), q.upcast()
    log_ratio = compute_log_ratio_under_p(p, q, p_max, q_max) - offset
    return row_sum(subtract_masses(p.masses(p_max), q.masses(q_max) * jnp.exp(-offset), log_ratio))


def compute_pair_statistics(
    reduce_tiles: ReduceTiles, p: CategoricalParams, q: CategoricalParams, *, is_compensated: bool
) -> PairStatistics:
    """`is_compensated` adds a pass over the classes, which finds `offset_lo`."""
    p_max, q_max, p_total, q_total, difference = reduce_tiles(_summarize_tile, _merge_tiles, p, q)
    p_total, q_total = replace_zero_total(p_total), replace_zero_total(q_total)
    is_near = difference > -p_total / 2
    offset = jnp.log1p(jnp.where(is_near, difference / p_total, 0))
    offset, offset_lo = jnp.where(is_near, offset, jnp.log(q_total / p_total)), None
    if is_compensated:
        residual = reduce_tiles(_sum_residuals, sum_tiles, p, q, p_max, q_max, offset) / p_total
        offset_lo = jnp.log1p(jnp.where(residual > -0.5, residual, 0))
    return PairStatistics(p_max, q_max, 1 / p_total, 1 / q_total, offset, offset_lo)


def compute_normalized_log_ratio(
    p: CategoricalParams, q: CategoricalParams, pair: PairStatistics
) -> PerClass:
    """log q − log p where both are possible, and otherwise 0."""
    log_ratio = compute_log_ratio(p, q, pair.p_max, pair.q_max) - pair.offset
    if pair.offset_lo is not None:
        log_ratio -= pair.offset_lo
    return jnp.where(p.support & q.support, log_ratio, 0)
