"""Closed forms between different families.

q's log-density is linear in a few statistics, so the cross-entropy needs only their expectations
under p. Each is written as −log q at p's mean, plus the Jensen gaps of the statistics.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxinfo._core.arrays import matmul
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.numerics.special import clip_to_nonnegative, deviance, quotient, weighted_expm1mx
from jaxinfo._kernels.special.normal import normal_divergence
from jaxinfo.distributions._shared.registry import cross_entropy_rules, kl_rules
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.beta import Beta
from jaxinfo.distributions.binomial import Binomial
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.continuous import Continuous, Positive, Symmetric
from jaxinfo.distributions.empirical import enumerated_cross_entropy
from jaxinfo.distributions.exponential import Exponential, as_gamma
from jaxinfo.distributions.gamma import Gamma
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.interval import get_exclusive_lower_bound
from jaxinfo.distributions.laplace import Laplace
from jaxinfo.distributions.normal import Normal
from jaxinfo.distributions.poisson import Poisson
from jaxinfo.distributions.uniform import Uniform, compute_uniform_jensen_gap

cross_entropy_rules.register(Classes, Distribution)(enumerated_cross_entropy)


def _is_support_subset(p: Distribution, q: Distribution) -> Bool[Array, "*batch"]:
    (p_low, p_high), (q_low, q_high) = p.support_bounds(), q.support_bounds()
    batch = jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
    return jnp.broadcast_to((p_low >= q_low) & (p_high <= q_high), batch)


@cross_entropy_rules.register(Distribution, Gaussian)
def _cross_entropy_to_gaussian(p: Distribution, q: Gaussian) -> PerBatch:
    whitening, stddev = q.get_whitening_transform(), q.as_vectors(p.unchecked_stddev())
    has_variance = jnp.isfinite(stddev).all(-1)
    if whitening.whitener is None:
        finite_stddev = jnp.where(jnp.isfinite(stddev), stddev, 0)
        trace = jnp.square(quotient(finite_stddev, whitening.scale)).sum(-1)
    else:
        trace = (matmul(whitening.whitener, p.covariance()) * whitening.whitener).sum((-2, -1))
    return jnp.where(
        has_variance, trace / 2 - q.unchecked_log_prob(jnp.nan_to_num(p.mean())), jnp.inf
    )


@kl_rules.register(Continuous, Normal)
def _kl_to_normal(p: Continuous, q: Normal) -> PerBatch:
    # Through the normal with p's moments: three non-negative terms, so nothing cancels.
    has_variance = jnp.isfinite(p.unchecked_stddev())
    stddev = jnp.where(has_variance, p.unchecked_stddev(), q.scale)
    between_normals = normal_divergence(p.mean_relative_to(q.loc), stddev, 0 * q.loc, q.scale)
    return jnp.where(has_variance, clip_to_nonnegative(p.negentropy()) + between_normals, jnp.inf)


@cross_entropy_rules.register(Continuous, Gamma)
@cross_entropy_rules.register(Continuous, Exponential)
def _cross_entropy_to_gamma(p: Continuous, q: Gamma | Exponential) -> PerBatch:
    is_within, gamma = _is_support_subset(p, q), as_gamma(q)
    mean = jnp.where(is_within, p.mean(), 1)
    value = (gamma.concentration - 1) * p.compute_jensen_gap() - gamma.unchecked_log_prob(mean)
    return jnp.where(is_within, value, jnp.inf)


@cross_entropy_rules.register(Uniform, Beta)
def _cross_entropy_uniform_beta(p: Uniform, q: Beta) -> PerBatch:
    is_within = _is_support_subset(p, q)
    jensen_gap = (q.alpha - 1) * p.compute_jensen_gap() + (q.beta - 1) * compute_uniform_jensen_gap(
        1 - p.high, p.width
    )
    return jnp.where(
        is_within, jensen_gap - q.unchecked_log_prob(jnp.where(is_within, p.mean(), 0.5)), jnp.inf
    )


@cross_entropy_rules.register(Continuous, Uniform)
def _cross_entropy_to_uniform(p: Continuous, q: Uniform) -> PerBatch:
    return jnp.where(_is_support_subset(p, q), q.unchecked_entropy(), jnp.inf)


@cross_entropy_rules.register(Normal, Laplace)
def _cross_entropy_normal_laplace(p: Normal, q: Laplace) -> PerBatch:
    z = (p.loc - q.loc) / p.scale
    distance = math.sqrt(2 / math.pi) * jnp.exp(-z * z / 2) + z * jax.lax.erf(z / math.sqrt(2))
    return jnp.log(2 * q.scale) + distance * p.scale / q.scale


@kl_rules.register(Bernoulli, Poisson)
def _kl_bernoulli_poisson(p: Bernoulli, q: Poisson) -> PerBatch:
    failure, log_failure = p.class_probs()[..., 0], p.class_log_probs()[..., 0]
    surprisal = jnp.where(jnp.isinf(log_failure), 0, -log_failure)
    at_zero = weighted_expm1mx(failure, surprisal, jnp.ones_like(failure))
    return deviance(p.mean(), q.rate) + jnp.where(jnp.isinf(log_failure), 1, at_zero)


def infinite_divergence(p: Distribution, q: Distribution) -> PerBatch:
    """For pairs in which p always has mass where q has none."""
    return jnp.full(jnp.broadcast_shapes(p.batch_shape, q.batch_shape), jnp.inf, p.float_type)


def kl_at_atom(p: Distribution, q: Distribution) -> PerBatch:
    """For pairs that can share an atom at 0, and whose other probability is mutually singular."""
    zero = jnp.zeros(p.batch_shape + p.event_shape, p.float_type)
    log_prob = p.unchecked_log_prob(zero)
    if not (q.is_discrete or q.has_atom_at_zero):
        # If p's atom has no mass, the KL is that of its density, which has no closed form.
        return mask_invalid(infinite_divergence(p, q), (log_prob > -jnp.inf) | bool(p.event_shape))
    if not (p.is_discrete or p.has_atom_at_zero):
        return infinite_divergence(p, q)
    is_constant = log_prob >= 0
    if not p.event_shape:  # the tails do not lose a small probability to rounding
        below, above = p.unchecked_log_tails(jnp.stack([get_exclusive_lower_bound(p, zero), zero]))
        is_constant = (below[0] == -jnp.inf) & (above[1] == -jnp.inf)
    return jnp.where(is_constant, 0 - q.unchecked_log_prob(zero), jnp.inf)


for _p, _q in [
    (Normal, Positive),
    (Normal, Beta),
    (Normal, Uniform),
    (Symmetric, Positive),
    (Symmetric, Beta),
    (Positive, Beta),
]:
    cross_entropy_rules.register(_p, _q)(infinite_divergence)


@kl_rules.register(Poisson, Classes)
@kl_rules.register(Poisson, Binomial)
def _kl_poisson_to_bounded(p: Poisson, q: Classes | Binomial) -> PerBatch:
    return jnp.where(p.rate > 0, jnp.inf, -q.unchecked_log_prob(jnp.zeros_like(p.rate)))
