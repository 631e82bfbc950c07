"""log Σ weight·exp(score), with the correct gradient even for a weight of exactly 0."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._kernels.categorical import CategoricalParams, normalize_rows

_MAX_EXPONENT = 80.0


class MixingWeights(NamedTuple):
    """Each weight as factor·exp(offset): logits go in the offset, and a zero in the factor."""

    factor: Float[Array, "*batch components"]
    offset: Float[Array, "*batch components"]


def split_weights(rows: CategoricalParams) -> MixingWeights:
    probs, log_probs = normalize_rows(rows)
    if rows.are_probs:
        detached = lax.stop_gradient(jnp.where(probs > 0, probs, 1))
        return MixingWeights(probs / detached, jnp.log(detached))
    return MixingWeights(rows.support.astype(probs.dtype), jnp.where(rows.support, log_probs, 0))


def compute_log_mixture(weights: MixingWeights, scores: Array, axis: int) -> tuple[Array, Array]:
    """Return the log of the mixture, and the responsibility of each component."""
    shifted = scores + weights.offset
    max_score = jnp.where(weights.factor > 0, lax.stop_gradient(shifted), -jnp.inf)
    max_score = max_score.max(axis, keepdims=True)
    is_infinite = jnp.isinf(max_score)
    # Only a component of weight 0 can exceed `max_score`.
    exponent = jnp.minimum(shifted - jnp.where(is_infinite, 0, max_score), _MAX_EXPONENT)
    terms = weights.factor * jnp.exp(exponent)
    total = terms.sum(axis, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return (max_score + jnp.log(total)).squeeze(axis), terms / total
