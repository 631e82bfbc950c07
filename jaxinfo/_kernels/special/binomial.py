"""The binomial log-probability, in Loader's (2000) saddle-point form."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfo._core.arrays import select_tree
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.compensated import (
    hide_from_optimizer,
    product_residual,
    two_difference,
    two_log,
)
from jaxinfo._core.numerics.derivatives import (
    Linearization,
    LinearMap,
    define_jvps,
    with_derivative,
)
from jaxinfo._core.numerics.special import (
    LOG_TWO_PI,
    Elementwise,
    expand_log_ratio,
    log_or_neg_inf,
    quotient,
)

# The expansion is about a probability of at least e⁻⁸⁰, which is a normal number.
_MAX_LOGIT = 80.0


class _Outcome(NamedTuple):
    prob: Elementwise  # clamped below to a normal number
    log_prob: Elementwise
    log_correction: Elementwise  # log_prob − log(prob)


def _compute_log_prob(
    n: Array, k: Array, success: _Outcome, failure: _Outcome, excess: Array
) -> Array:
    """`excess` is n·success.prob − k, unrounded."""
    trials = jnp.where(n == 0, 1, n)
    log_variance = jnp.log(trials * success.prob * failure.prob)
    value = stirling.integer_remainder(trials) - (LOG_TWO_PI + log_variance) / 2
    for count, outcome, difference in (k, success, excess), (n - k, failure, -excess):
        count = jnp.where(count == 0, 1, count)
        ratio = expand_log_ratio(trials * outcome.prob, count, difference)
        value += ratio.value / 2 - ratio.compute_deviance(difference, count)
        value += count * outcome.log_correction - stirling.integer_remainder(count)
    all_failures, all_successes = (jnp.where(n == 0, 0, n * x.log_prob) for x in (failure, success))
    return jnp.where(k == 0, all_failures, jnp.where(k == n, all_successes, value))


def _compute_count_derivative(count: Array, outcome: _Outcome) -> Array:
    """log P(outcome) − ψ(count + 1), kept finite."""
    log_prob = jnp.where(jnp.isinf(outcome.log_prob), 0, outcome.log_prob)
    return log_prob - stirling.digamma(count + 1)


def _linearize_counts(
    n: Array, k: Array, success: _Outcome, failure: _Outcome
) -> tuple[LinearMap, LinearMap]:
    """The linear maps for the tangents of `n` and of `k`."""
    return (
        lambda dot: (stirling.digamma(n + 1) + _compute_count_derivative(n - k, failure)) * dot,
        lambda dot: (
            (_compute_count_derivative(k, success) - _compute_count_derivative(n - k, failure))
            * dot
        ),
    )


@define_jvps
def log_prob_from_probs(n: Elementwise, k: Elementwise, p: Elementwise) -> Linearization:
    """log P(k successes in n trials), for an integer k from 0 to n."""
    q, tiny = 1 - p, jnp.finfo(p.dtype).tiny
    log_q = jnp.where(q == 0, -jnp.inf, jnp.log1p(-jnp.where(q == 0, 0, p)))
    success, failure = (
        _Outcome(jnp.where(prob < tiny, 1, prob), log_prob, jnp.where(prob < tiny, -jnp.inf, 0))
        for prob, log_prob in ((p, log_or_neg_inf(p)), (q, log_q))
    )
    excess = with_derivative(-product_residual(k, n, p), n * p - k)
    value = _compute_log_prob(n, k, success, failure, excess)

    def compute_derivative() -> Array:
        interior = quotient(-excess, success.prob * failure.prob)
        all_failures, all_successes = quotient(-n, failure.prob), quotient(n, success.prob)
        derivative = jnp.where(k == 0, all_failures, jnp.where(k == n, all_successes, interior))
        return jnp.where(((p < tiny) & (k > 0)) | ((q < tiny) & (k < n)), 0, derivative)

    return value, (
        *_linearize_counts(n, k, success, failure),
        lambda dot: compute_derivative() * dot,
    )


def _compute_sigmoid_error(logit: Array, odds: Array, prob: Array) -> Array:
    """sigmoid(logit) − prob, given odds ≈ exp(logit) ≤ 1 and prob ≈ odds / (1 + odds)."""
    logit, odds, prob = lax.stop_gradient((logit, odds, prob))
    log_hi, log_lo = two_log(odds)
    odds_lo = odds * ((logit - log_hi) - log_lo)
    return (product_residual(odds - prob, odds, prob) + odds_lo * (1 - prob)) / (1 + odds)


@define_jvps
def log_prob_from_logits(n: Elementwise, k: Elementwise, logit: Elementwise) -> Linearization:
    """log P(k successes in n trials), for an integer k from 0 to n."""
    logit = hide_from_optimizer(logit)
    is_likely = logit > 0
    rare_logit = jnp.where(is_likely, -logit, logit)
    is_extreme = rare_logit < -_MAX_LOGIT
    odds = jnp.exp(rare_logit)
    rare_prob, log_common = odds / (1 + odds), -jnp.log1p(odds)
    rare_prob = jnp.where(is_extreme, odds, rare_prob)
    rare = _Outcome(
        jnp.where(is_extreme, math.exp(-_MAX_LOGIT), rare_prob),
        rare_logit + log_common,
        jnp.where(is_extreme, rare_logit + _MAX_LOGIT, 0),
    )
    common = _Outcome(1 - rare_prob, log_common, jnp.zeros_like(logit))
    success, failure = select_tree(is_likely, (common, rare), (rare, common))
    rare_lo = jnp.where(is_extreme, 0, _compute_sigmoid_error(rare_logit, odds, rare_prob))
    common_hi, common_lo = two_difference(hide_from_optimizer(jnp.ones_like(logit)), rare_prob)
    hi, lo = select_tree(is_likely, (common_hi, common_lo - rare_lo), (rare_prob, rare_lo))
    excess = with_derivative(n * lo - product_residual(k, n, hi), n * hi - k)
    value = _compute_log_prob(n, k, success, failure, excess)
    return value, (*_linearize_counts(n, k, success, failure), lambda dot: -excess * dot)
