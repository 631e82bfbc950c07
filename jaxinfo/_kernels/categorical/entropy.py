"""The entropy of categorical rows, as a sum of two non-negative terms."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxinfo._kernels.categorical.derivatives import (
    Perturbed,
    define_measure,
    differentiate_expectation,
)
from jaxinfo._kernels.categorical.normalizer import (
    Normalizer,
    merge_normalizers,
    summarize_normalizer,
)
from jaxinfo._kernels.categorical.rows import CategoricalParams, PerBatch, PerClass, PerRow, row_sum
from jaxinfo._kernels.tiles import ReduceTiles


class _Summary(NamedTuple):
    normalizer: Normalizer
    log_odds_sum: PerRow  # Σ m·log m, over the unnormalized probabilities m


def _summarize_tile(p: CategoricalParams) -> _Summary:
    p, normalizer = p.upcast(), summarize_normalizer(p)
    row_max = normalizer.row_max
    return _Summary(normalizer, row_sum(p.masses(row_max) * p.clip_log_odds(row_max)))


def _merge_tiles(tiles: _Summary, p: CategoricalParams) -> _Summary:
    normalizer = merge_normalizers(tiles.normalizer, p)
    p = p.upcast().with_values(tiles.normalizer.row_max)
    totals = tiles.normalizer.fraction + tiles.normalizer.tie_count
    sums = tiles.log_odds_sum + totals * p.clip_log_odds(normalizer.row_max)
    return _Summary(normalizer, row_sum(p.masses(normalizer.row_max) * sums))


class _Statistics(NamedTuple):
    value: PerRow
    row_max: PerRow
    max_prob: PerRow
    mean_log_odds: PerRow


def _compute_statistics(
    reduce_tiles: ReduceTiles, p: CategoricalParams, perturbed: Perturbed
) -> _Statistics:
    normalizer, log_odds_sum = reduce_tiles(_summarize_tile, _merge_tiles, p)
    excess = normalizer.excess
    mean = log_odds_sum / (1 + excess)
    return _Statistics(jnp.log1p(excess) - mean, normalizer.row_max, 1 / (1 + excess), mean)


def _compute_gradient(p: CategoricalParams, statistics: _Statistics) -> PerClass:
    _, row_max, max_prob, mean = statistics
    score = mean - p.clip_log_odds(row_max)
    if p.are_probs:  # The gradient at p = 0 is infinite. Using 0 is correct through a softmax.
        score = jnp.where(p.support, score, 0)
    return differentiate_expectation(p, row_max, max_prob, score)


entropy = define_measure(_compute_statistics, [_compute_gradient])


def entropy_of_counts(counts: PerClass) -> PerBatch:
    """For weights with any total."""
    return entropy(CategoricalParams(counts, are_probs=True))
