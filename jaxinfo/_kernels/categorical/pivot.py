"""The mean of a score under p, relative to the score of p's most probable class: the pivot.

The gradient of E_p[score] in p needs the score minus its mean. Relative to q's largest logit, both
could be large and cancel. Relative to the pivot, the mean is itself an entry of that result.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxinfo._kernels.categorical.rows import (
    CategoricalParams,
    PerClass,
    PerRow,
    compute_weighted_mean,
    row_sum,
)

# (p, q, p's largest value, q's value there) -> a finite score that is 0 at the pivot
type Score = Callable[[CategoricalParams, CategoricalParams, PerRow, PerRow], PerClass]


class Pivot(NamedTuple):
    q_value: PerRow
    mean_score: PerRow


def _find_q_value(p: CategoricalParams, q: CategoricalParams, p_max: PerRow) -> PerRow:
    candidates = jnp.where(p.values == p_max, lax.stop_gradient(q.values), q.impossible)
    return candidates.max(-1, keepdims=True)


def summarize_pivot(
    score: Score,
    p: CategoricalParams,
    q: CategoricalParams,
    p_max: PerRow,
    p_masses: PerClass,
    p_total: PerRow,
) -> Pivot:
    q_value = _find_q_value(p, q, p_max)
    return Pivot(q_value, compute_weighted_mean(score(p, q, p_max, q_value), p_masses, p_total))


def merge_pivots(
    score: Score,
    tiles: Pivot,
    p: CategoricalParams,
    q: CategoricalParams,
    p_max: PerRow,
    tile_probs: PerClass,
) -> Pivot:
    """`p` holds the largest value of each tile, and `tile_probs` each tile's mass under p."""
    q = q.with_values(tiles.q_value)
    q_value = _find_q_value(p, q, p_max)
    return Pivot(q_value, row_sum(tile_probs * (score(p, q, p_max, q_value) + tiles.mean_score)))
