"""Rényi divergences within an exponential family.

The geometric mean r ∝ p^α·q^(1−α) is in the family, and D_α = KL(r‖q) + α/(1 − α)·KL(r‖p).
That inherits the accuracy of KL, and is stationary in r, so rounding r has a second-order effect.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinfo._core.arrays import einsum, matmul
from jaxinfo._core.numerics.special import clip_to_nonnegative, log_ratio, quotient
from jaxinfo._kernels.gaussian.triangular import (
    cholesky,
    diagonal,
    factor_from_precision,
    identity_like,
)
from jaxinfo.distributions._shared.registry import kl_rules, renyi_rules
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.beta import Beta
from jaxinfo.distributions.dirichlet import Dirichlet
from jaxinfo.distributions.exponential import Exponential
from jaxinfo.distributions.gamma import Gamma
from jaxinfo.distributions.gaussian import Gaussian, are_both_diagonal
from jaxinfo.distributions.log_normal import LogNormal
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.distributions.normal import Normal
from jaxinfo.distributions.poisson import Poisson


def compute_registered_kl(p: Distribution, q: Distribution) -> PerBatch:
    closed_form = kl_rules.find(p, q)
    assert closed_form is not None
    return closed_form(p, q)


def replace_invalid(d: Distribution, placeholder: Distribution) -> Distribution:
    """Replace the invalid batch elements of `d` by `placeholder`, to keep gradients finite."""
    is_valid = d.is_valid()

    def choose(leaf: Array, other: Array) -> Array:
        return jnp.where(
            is_valid.reshape(is_valid.shape + (1,) * (leaf.ndim - is_valid.ndim)), leaf, other
        )

    return jax.tree.map(choose, d.broadcast_to(d.batch_shape, keep_shared=False), placeholder)


def _renyi_from_kl(r: Distribution, p: Distribution, q: Distribution, alpha: Array) -> PerBatch:
    coefficient = alpha / jnp.where(alpha == 1, 1, 1 - alpha)
    kl_p_q, kl_r_q = compute_registered_kl(p, q), compute_registered_kl(r, q)
    # Where r is within rounding of p, the second term is noise. But there D_α is α·KL.
    magnitude = jax.lax.stop_gradient(kl_p_q)
    is_unresolved = (magnitude < 1e-3) & (
        (1 - alpha) ** 2 * magnitude**1.5 < jnp.finfo(magnitude.dtype).eps ** 2
    )
    value = jnp.where(
        is_unresolved, alpha * kl_p_q, kl_r_q + coefficient * compute_registered_kl(r, p)
    )
    # At α = 1 the second term vanishes, but has half the first one's derivative in α.
    return clip_to_nonnegative(jnp.where(alpha == 1, (kl_r_q + kl_p_q) / 2, value))


def _replace_infinite_order(alpha: Array) -> Array:
    return jnp.where(jnp.isinf(alpha), 1, alpha)


def _interpolate(a: Array, b: Array, alpha: Array) -> Array:
    """Return α·a + (1 − α)·b, exactly at α = 0 and α = 1."""
    return jnp.where(alpha < 0.5, b + alpha * (a - b), a + (1 - alpha) * (b - a))


@renyi_rules.register(Exponential, Exponential)
@renyi_rules.register(Gamma, Gamma)
@renyi_rules.register(Beta, Beta)
@renyi_rules.register(Dirichlet, Dirichlet)
def _renyi_linear_parameters(p: Distribution, q: Distribution, alpha: Array) -> PerBatch:
    def combine_parameters(function: Callable[[Array, Array], Array]) -> Distribution:
        pairs = ((name, leaf, q.parameters[name]) for name, leaf in p.parameters.items())
        return p._replace(**{name: function(a, b) for name, a, b in pairs})

    r = combine_parameters(lambda a, b: _interpolate(a, b, _replace_infinite_order(alpha)))
    value = jnp.where(
        r.is_valid(),
        _renyi_from_kl(replace_invalid(r, p), p, q, _replace_infinite_order(alpha)),
        jnp.inf,
    )
    # p/q is proportional to a density of the family, determined by the parameter differences.
    difference = combine_parameters(jnp.subtract)
    return jnp.where(jnp.isinf(alpha), _compute_max_log_ratio(difference, p, q), value)


def _compute_max_log_ratio(difference: Distribution, p: Distribution, q: Distribution) -> PerBatch:
    leaves = jnp.broadcast_arrays(*difference.parameters.values())
    differences = leaves[0] if isinstance(p, Dirichlet) else jnp.stack(leaves, -1)
    is_bounded = (differences >= 0).all(-1)
    differences = jnp.where(differences > 0, differences, 0)
    # log p − log q at its maximum. A difference of 0 puts that on a bound, approached from inside.
    if isinstance(p, Exponential):
        peak = jnp.zeros_like(differences[..., 0])
    elif isinstance(p, Gamma):
        shape, rate = differences[..., 0], differences[..., 1]
        is_bounded &= (rate > 0) | (shape == 0)
        peak = jnp.where(shape > 0, shape / jnp.where(rate > 0, rate, 1), 1e-20 * p.mean())
    else:
        total = differences.sum(-1, keepdims=True)
        fractions = jnp.where(total > 0, differences, 1) / jnp.where(
            total > 0, total, differences.shape[-1]
        )
        fractions = jnp.maximum(fractions, 1e-20)
        if isinstance(p, Beta) and isinstance(q, Beta):
            p, q, fractions = p.as_dirichlet, q.as_dirichlet, fractions[..., ::-1]
        peak = fractions
    return jnp.where(
        is_bounded,
        clip_to_nonnegative(p.unchecked_log_prob(peak) - q.unchecked_log_prob(peak)),
        jnp.inf,
    )


@renyi_rules.register(Poisson, Poisson)
def _renyi_poisson(p: Poisson, q: Poisson, alpha: Array) -> PerBatch:
    has_zero_rate = (p.rate == 0) | (q.rate == 0)
    a, b = (jnp.where(has_zero_rate, 1, d.rate) for d in (p, q))
    order = _replace_infinite_order(alpha)
    r = Poisson.unchecked(rate=a * jnp.exp((1 - order) * log_ratio(b, a)))
    inside = _renyi_from_kl(r, Poisson.unchecked(rate=a), Poisson.unchecked(rate=b), order)
    inside = jnp.where(jnp.isinf(r.rate), jnp.inf, jnp.where(alpha == 0, 0, inside))
    inside = jnp.where(jnp.isinf(alpha), jnp.where(a > b, jnp.inf, b - a), inside)
    to_zero = jnp.where(alpha < 1, p.rate * order / jnp.where(alpha < 1, 1 - order, 1), jnp.inf)
    return jnp.where(has_zero_rate, jnp.where(p.rate == 0, q.rate, to_zero), inside)


def _renyi_univariate_normal(offset: Array, s: Array, t: Array, alpha: Array) -> Array:
    """Return the divergence between Normal(0, s) and Normal(offset, t)."""
    order = _replace_infinite_order(alpha)
    # The ratio of r's precision to p's.
    difference = quotient(s - t, t) * quotient(s + t, t)
    precision_ratio = jnp.where(
        order < 0.5, order + (1 - order) * quotient(s, t) ** 2, 1 + (1 - order) * difference
    )
    exists = precision_ratio > 0
    precision_ratio = jnp.where(exists, precision_ratio, 1)
    p, q, r = (Normal.unchecked(loc=0 * x, scale=x) for x in (s, t, s / jnp.sqrt(precision_ratio)))
    value = _renyi_from_kl(r, p, q, order) + order * quotient(offset, t) ** 2 / precision_ratio / 2
    quadratic_term = quotient(offset, jnp.where(t > s, t - s, t)) * quotient(offset, t + s)
    unbounded = jnp.where((t == s) & (offset == 0), 0, jnp.inf)
    max_log_ratio = jnp.where(t > s, log_ratio(t, s) + quadratic_term / 2, unbounded)
    return jnp.where(jnp.isinf(alpha), max_log_ratio, jnp.where(exists, value, jnp.inf))


@renyi_rules.register(LogNormal, LogNormal)
def _renyi_log_normal(p: LogNormal, q: LogNormal, alpha: Array) -> PerBatch:
    return _renyi_univariate_normal(q.loc - p.loc, p.scale, q.scale, alpha)


@renyi_rules.register(Gaussian, Gaussian)
def _renyi_gaussian(p: Gaussian, q: Gaussian, alpha: Array) -> PerBatch:
    offset = p.as_vectors(q.loc - p.loc)
    if are_both_diagonal(p, q):
        return _renyi_univariate_normal(offset, p.scales(), q.scales(), alpha).sum(-1)
    p_factor, q_factor, order = p.factor(), q.factor(), _replace_infinite_order(alpha)
    # In p's whitened coordinates, q's precision is AᵀA, with A = I + F.
    factor_difference = matmul(
        q_factor.inverse, (p_factor.tril - q_factor.tril) + (p_factor.lo - q_factor.lo)
    )
    ratio, identity = matmul(q_factor.inverse, p_factor.tril), identity_like(factor_difference)
    difference = (
        factor_difference + factor_difference.mT + matmul(factor_difference.mT, factor_difference)
    )
    precision_ratio = jnp.where(
        order < 0.5,
        order * identity + (1 - order) * matmul(ratio.mT, ratio),
        identity + (1 - order) * difference,
    )
    precision_ratio = jnp.where(jnp.isinf(alpha), -difference, precision_ratio)
    exists = (diagonal(cholesky(jax.lax.stop_gradient(precision_ratio))) > 0).all(-1)
    root = factor_from_precision(jnp.where(exists[..., None, None], precision_ratio, identity)).tril

    z = einsum("...ij,...j->...i", q_factor.inverse, offset)
    quadratic_term = jnp.square(einsum("...ji,...j->...i", matmul(ratio, root), z)).sum(-1)
    centered_p, centered_q = (d._replace(loc=jnp.zeros_like(d.loc)) for d in (p, q))
    r = MultivariateNormal.unchecked(
        loc=jnp.zeros_like(offset), scale_tril=matmul(p_factor.tril, root)
    )
    squares = jnp.square(z).sum(-1)
    value = (
        _renyi_from_kl(r, centered_p, centered_q, order)
        + (squares - (1 - order) * quadratic_term) / 2
    )
    max_log_ratio = (squares + quadratic_term) / 2 - jnp.log(diagonal(ratio)).sum(-1)
    is_same = (factor_difference == 0).all((-2, -1)) & (offset == 0).all(-1)
    value = jnp.where(exists, jnp.where(jnp.isinf(alpha), max_log_ratio, value), jnp.inf)
    return clip_to_nonnegative(jnp.where((is_same & jnp.isinf(alpha)) | (alpha == 0), 0, value))
