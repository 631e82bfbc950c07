"""Dirichlet and multinomial formulas, whose large terms are a total times a categorical KL.

That KL is accurate for close pairs, so these are accurate for counts and concentrations of 1e8.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.special import LOG_TWO_PI, clip_to_nonnegative
from jaxinfo._kernels.categorical import (
    CategoricalParams,
    PerBatch,
    PerClass,
    kl_divergence,
    normalize_rows,
)


def multinomial_log_prob(
    total: PerBatch, counts: CategoricalParams, classes: CategoricalParams
) -> Float[Array, "*points"]:
    log_denominator = stirling.log_factorial_remainder(counts.values).sum(-1)
    log_coefficient = stirling.log_factorial_remainder(total) - log_denominator
    # With one nonzero count the coefficient is exactly 1. Rounding would dominate a log near 0.
    log_coefficient = jnp.where(counts.support.sum(-1) <= 1, 0, log_coefficient)
    return log_coefficient - total * kl_divergence(counts, classes)


def log_density_of_logits(concentration: PerClass, x: CategoricalParams) -> Float[Array, "*points"]:
    """Σ aᵢ·log xᵢ − log B(a)."""
    total = concentration.sum(-1)
    class_remainders = stirling.log_gamma_remainder(concentration).sum(-1)
    remainder = stirling.log_gamma_remainder(total) - class_remainders
    return remainder - total * kl_divergence(CategoricalParams(concentration, are_probs=True), x)


def log_beta(concentration: PerClass) -> PerBatch:
    log_mean = normalize_rows(CategoricalParams(concentration, are_probs=True)).log_probs
    terms = concentration * log_mean + stirling.log_gamma_remainder(concentration)
    return terms.sum(-1) - stirling.log_gamma_remainder(concentration.sum(-1))


def entropy(concentration: PerClass) -> PerBatch:
    total, dof = concentration.sum(-1), concentration.shape[-1] - 1
    log_mean = normalize_rows(CategoricalParams(concentration, are_probs=True)).log_probs
    normal = (dof * (LOG_TWO_PI + 1 - jnp.log(total)) + log_mean.sum(-1)) / 2
    negentropy = stirling.gamma_negentropy(concentration).sum(-1) - stirling.gamma_negentropy(total)
    return normal - negentropy + dof * stirling.log_minus_digamma(total)


def divergence(p: PerClass, q: PerClass) -> PerBatch:
    mean_term = q.sum(-1) * kl_divergence(
        CategoricalParams(q, are_probs=True), CategoricalParams(p, are_probs=True)
    )
    p, q = jnp.broadcast_arrays(p, q)
    a, b, delta = (jnp.concatenate([x, x.sum(-1, keepdims=True)], -1) for x in (p, q, q - p))
    shape_terms = stirling.shape_divergence(a, b, delta)
    return clip_to_nonnegative(mean_term + (shape_terms[..., :-1].sum(-1) - shape_terms[..., -1]))


def sum_other_entries(values: PerClass) -> PerClass:
    """For each entry, the sum of the others, without subtracting the maximum from the total."""
    is_max = jnp.arange(values.shape[-1]) == values.argmax(-1, keepdims=True)
    remainder = jnp.where(is_max, 0, values).sum(-1, keepdims=True)
    return jnp.where(is_max, remainder, values.sum(-1, keepdims=True) - values)
