"""The mutual information between an ensemble's member and its categorical prediction.

It is the mean of KL(member‖mean), summed in non-negative terms. The log-ratios of the members are
taken against a reference that is close to all of them, and whose rounding error cancels.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfo._core.numerics.special import weighted_expm1mx
from jaxinfo._kernels.categorical.derivatives import (
    apply_gradient,
    center_score,
    differentiate_expectation,
    sum_scores,
)
from jaxinfo._kernels.categorical.offset import (
    MAX_LOG_RATIO,
    compute_normalized_log_ratio,
    compute_pair_statistics,
)
from jaxinfo._kernels.categorical.rows import CategoricalParams, PerBatch, PerClass, PerRow
from jaxinfo._kernels.loops.blocks import mark_saveable
from jaxinfo._kernels.tiles import xla


def _build_reference(members: CategoricalParams) -> CategoricalParams:
    """A row whose support is the union of the members' supports, in their parameterization."""
    members = lax.stop_gradient(members)
    row_max = members.row_max()
    if members.are_probs:
        return CategoricalParams(members.masses(row_max).max(-2, keepdims=True), are_probs=True)
    logits = jnp.where(members.support, members.log_odds(row_max), -jnp.inf).max(-2, keepdims=True)
    if members.temperature is None:
        return CategoricalParams(logits)
    temperature = members.temperature.max(-2, keepdims=True)
    return CategoricalParams(logits * temperature, temperature)


class _Statistics(NamedTuple):
    weights: PerRow  # of each member; 0 for padding
    row_max: PerRow
    max_prob: PerRow
    probs: PerClass
    log_ratio: PerClass  # of the mean to the member


def _compute_statistics(members: CategoricalParams) -> _Statistics:
    reference = _build_reference(members)
    pair_statistics = jax.tree.map(
        mark_saveable,
        compute_pair_statistics(xla.reduce_tiles, reference, members, is_compensated=True),
    )
    row_max, max_prob = pair_statistics.q_max, pair_statistics.q_max_prob
    is_active = (~members.is_impossible(row_max)).astype(row_max.dtype)
    weights = is_active / jnp.maximum(is_active.sum(-2, keepdims=True), 1)
    log_ratios = compute_normalized_log_ratio(reference, members, pair_statistics)
    candidates = jnp.where(members.support, lax.stop_gradient(log_ratios), -jnp.inf)
    max_log_ratio = candidates.max(-2, keepdims=True)
    # Relative to the member with the largest probability, so that equal members give exactly 0.
    shifted = jnp.where(
        members.support, jnp.maximum(log_ratios - max_log_ratio, -MAX_LOG_RATIO), -MAX_LOG_RATIO
    )
    mean_expm1 = (weights * jnp.expm1(shifted)).sum(-2, keepdims=True)
    log_mean = jnp.log1p(jnp.where(max_log_ratio > -jnp.inf, mean_expm1, 0))
    weights = jnp.where(row_max < jnp.inf, weights, jnp.nan)
    return _Statistics(
        weights, row_max, max_prob, members.masses(row_max) * max_prob, log_mean - shifted
    )


def _sum_divergences(statistics: _Statistics) -> PerBatch:
    weights, _, _, probs, log_ratio = statistics
    mean = (weights * probs).sum(-2, keepdims=True)
    return (weights * weighted_expm1mx(probs, log_ratio, mean)).sum(-1).sum(-1)


@jax.custom_jvp
def ensemble_information(members: CategoricalParams) -> PerBatch:
    """For rows of shape `(*batch, members, classes)`."""
    return _sum_divergences(_compute_statistics(members.upcast()))


@partial(ensemble_information.defjvp, symbolic_zeros=True)
def _information_jvp(
    primals: tuple[CategoricalParams], tangents: tuple[CategoricalParams]
) -> tuple[PerBatch, PerBatch]:
    """The mean minimizes the total, so only the direct dependence on the members contributes."""
    members = primals[0].upcast()
    weights, row_max, max_prob, probs, log_ratio = statistics = _compute_statistics(members)
    score = jnp.where(members.support, -log_ratio, 0)
    sums = tuple(map(mark_saveable, sum_scores(probs, score)))
    score = center_score(members, row_max, max_prob, score, sums)
    gradient = differentiate_expectation(members, row_max, weights * max_prob, score)
    tangent_out = jnp.zeros_like(weights) + apply_gradient(members, *tangents, gradient)
    return _sum_divergences(statistics), tangent_out.sum((-2, -1))
