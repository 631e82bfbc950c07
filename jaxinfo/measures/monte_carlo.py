"""Entropy and KL by sampling, where there is no closed form."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core.arrays import Numbers, add_axes, get_last_axes
from jaxinfo._core.checks import as_key, check_count
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.units import convert_log_base
from jaxinfo.distributions._shared.periodic import is_within_period
from jaxinfo.distributions.base import Distribution, PerBatch, Points
from jaxinfo.distributions.transformed import Transformed
from jaxinfo.distributions.truncated import Truncated
from jaxinfo.measures.operands import Operand, as_operand, as_pair, evaluate_measure


class Estimate(NamedTuple):
    """A sampled value and its standard error, each of the batch's shape."""

    value: PerBatch
    standard_error: PerBatch


@defer_checks
def monte_carlo_kl(
    p: Operand,
    q: Operand,
    *,
    key: PRNGKeyArray,
    num_samples: int = 1024,
    base: Numbers | None = None,
) -> Estimate:
    """KL(p‖q) as the mean of log p − log q over samples from p, and its standard error.

    The estimate is unbiased, so it may be negative.

    Args:
        p: a distribution that can be sampled, or probabilities of shape `(*batch, classes)`.
        q: another, with the same events.
        key: a PRNG key.
        num_samples: for a mixture, the count per component, which gives its weights an unbiased
            gradient too. With one sample the standard error is inf.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        `value` and `standard_error`, each of the broadcast batch shape.

    Raises:
        ValueError: if one distribution has probability masses where the other has a density.

    Example:
        >>> p = ji.Mixture([0.5, 0.5], ji.Normal([-9.0, 9.0], 1.0))
        >>> q = ji.Mixture([0.1, 0.9], ji.Normal([-9.0, 9.0], 1.0))
        >>> print(f"{ji.monte_carlo_kl(p, q, key=jax.random.key(0)).value:.3f}")
        0.511
    """
    p, q = as_pair(p, q)
    check_comparable(p, q)
    formula = _make_kl_formula(check_sample_count(num_samples))
    return Estimate(
        *(convert_log_base(x, base) for x in evaluate_measure(formula, (p, q), as_key(key)))
    )


@defer_checks
def monte_carlo_entropy(
    p: Operand, *, key: PRNGKeyArray, num_samples: int = 1024, base: Numbers | None = None
) -> Estimate:
    """H(p) as the mean of −log p over samples from p, and its standard error.

    Args:
        p: as for `monte_carlo_kl`; so are `key`, `num_samples` and `base`.

    Returns:
        `value` and `standard_error`, each of shape `p.batch_shape`.

    Example:
        >>> p = ji.Mixture([0.5, 0.5], ji.Normal([-9.0, 9.0], 1.0))
        >>> print(f"{ji.monte_carlo_entropy(p, key=jax.random.key(0)).value:.1f}")
        2.1
    """
    formula = _make_entropy_formula(check_sample_count(num_samples))
    estimate = evaluate_measure(formula, (as_operand(p, "p"),), as_key(key))
    return Estimate(*(convert_log_base(x, base) for x in estimate))


def check_sample_count(num_samples: int) -> int:
    return check_count(num_samples, "num_samples", maximum=10**8)


def check_comparable(p: Distribution, q: Distribution) -> None:
    if (p.is_discrete, p.has_atom_at_zero) != (q.is_discrete, q.has_atom_at_zero):
        raise ValueError(
            f"{type(p).__name__} and {type(q).__name__} cannot be compared, since one has "
            "probabilities and the other a density. For points, use `cross_entropy` or `fit`."
        )


def sample_terms(
    p: Distribution,
    integrand: Callable[[Points, Array | None], Array],
    key: PRNGKeyArray,
    sample_count: int,
    matched: bool = False,
) -> Float[Array, "samples *batch"]:
    """Return terms whose mean estimates E_p[integrand]. Unless `matched`, they are independent."""
    points, weights, log_probs = p.sample_weighted(key, sample_count, matched)
    return weighted_sum(integrand(points, log_probs), weights, 1)


def sample_log_ratios(
    p: Distribution, q: Distribution, key: PRNGKeyArray, sample_count: int, matched: bool = False
) -> Float[Array, "samples *batch"]:
    p = p.broadcast_to(jnp.broadcast_shapes(p.batch_shape, q.batch_shape))
    return sample_terms(
        p,
        lambda *x: p.log_prob_of_samples(*x) - q.log_prob_of_any_samples(*x),
        key,
        sample_count,
        matched,
    )


def _summarize_terms(terms: Float[Array, "samples *batch"], sample_count: int) -> Estimate:
    value = terms.mean(0)
    # One term for many samples is an exact sum over the support. An infinite value is exact too.
    variance = jnp.where(jnp.isinf(value), 0, terms).var(0, ddof=min(len(terms) - 1, 1))
    error = jax.lax.stop_gradient(jnp.sqrt(variance)) / math.sqrt(len(terms))
    return Estimate(value, error + (jnp.inf if sample_count == 1 else 0))


@cache
def _make_kl_formula(sample_count: int) -> Callable[..., Estimate]:
    def formula(p: Distribution, q: Distribution, key: PRNGKeyArray) -> Estimate:
        terms = sample_log_ratios(p, q, key, sample_count)
        if (period := q.period) is not None:  # q is a density on one period, and 0 outside it
            p = p.broadcast_to(terms.shape[1:])
            points, weights, _ = p.sample_weighted(key, sample_count, False)
            is_active = add_axes(weights > 0, len(p.event_shape))
            low, high = (
                sign * (sign * points).max((0, 1), initial=-jnp.inf, where=is_active)
                for sign in (-1, 1)
            )
            is_covered = is_within_period(low, high, period).all(get_last_axes(len(p.event_shape)))
            terms = jnp.where(is_covered | jnp.isnan(terms), terms, jnp.inf)
        return _summarize_terms(terms, sample_count)

    return formula


@cache
def _make_entropy_formula(sample_count: int) -> Callable[..., Estimate]:
    def formula(p: Distribution, key: PRNGKeyArray) -> Estimate:
        # These score their samples before rounding, and a `Transformed` then needs no inverse.
        if isinstance(p, Transformed | Truncated) and p.is_reparameterized:
            return _summarize_terms(-p.sample_and_log_prob(key, sample_count)[1], sample_count)
        return _summarize_terms(
            -sample_terms(p, p.log_prob_of_samples, key, sample_count), sample_count
        )

    return formula
