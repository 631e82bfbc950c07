"""Bounds on the entropy of a mixture and on the KL between two, with no sampling.

A mixture's entropy is its components' mean entropy plus the information I between the component
and the point. Pairwise Bhattacharyya distances bound I from below, and pairwise KLs from above
(Kolchinsky and Tracey 2017).
"""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import LOG_TWO_PI, clip_to_nonnegative, safe_sqrt, weighted_sum
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels import categorical
from jaxinfo._kernels.gaussian.triangular import cholesky, diagonal
from jaxinfo._kernels.special.mixing import MixingWeights, compute_log_mixture, split_weights
from jaxinfo.distributions._shared.registry import ClosedForm
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.measures.closed_forms import check_formula_found, find_kl, find_renyi
from jaxinfo.measures.operands import Operand, as_operand, as_pair, evaluate_measure

PerPair = Float[Array, "*batch p_components q_components"]


class Bounds(NamedTuple):
    """A lower and an upper bound, each of the batch's shape."""

    lower: PerBatch
    upper: PerBatch


@defer_checks
def entropy_bounds(mixture: Operand, *, base: Numbers | None = None) -> Bounds:
    """Bounds on H(mixture), which are tight when the components are far apart or identical.

    Args:
        mixture: a `Mixture`. Any other distribution counts as one component.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        `lower` and `upper`, each of shape `mixture.batch_shape`.

    Raises:
        NotImplementedError: if the components have no closed-form KL or entropy.

    Example:
        >>> lower, upper = ji.entropy_bounds(ji.Mixture([0.5, 0.5], ji.Normal([-1.0, 1.0], 1.0)))
        >>> print(f"{lower:.2f} {upper:.2f}")
        1.64 1.77
    """
    p = _as_mixture(as_operand(mixture, "mixture"))
    formula = _make_entropy_formula(_find_closed_forms(p, p))
    return Bounds(*(convert_log_base(x, base) for x in evaluate_measure(formula, (p,))))


@defer_checks
def kl_bounds(p: Operand, q: Operand, *, base: Numbers | None = None) -> Bounds:
    """Bounds on KL(p‖q), where either may be a mixture.

    Args:
        p: a `Mixture`. Any other distribution counts as one component.
        q: another, with the same event shape.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        `lower` and `upper`, each of the broadcast batch shape.

    Raises:
        NotImplementedError: if the components have no closed-form KL.

    Example:
        >>> p = ji.Mixture([0.5, 0.5], ji.Normal([-9.0, 9.0], 1.0))
        >>> q = ji.Mixture([0.9, 0.1], ji.Normal([9.0, -9.0], 1.0))
        >>> lower, upper = ji.kl_bounds(p, q)
        >>> print(f"{lower:.3f} {upper:.3f}")
        0.511 0.511
    """
    p, q = map(_as_mixture, as_pair(p, q))
    formula = _make_kl_formula(_find_closed_forms(p, p), _find_closed_forms(p, q))
    return Bounds(*(convert_log_base(x, base) for x in evaluate_measure(formula, (p, q))))


class _ClosedForms(NamedTuple):
    kl: ClosedForm
    renyi: ClosedForm | None


def _find_closed_forms(p: Mixture, q: Mixture) -> _ClosedForms:
    pair = p.components, q.components
    return _ClosedForms(check_formula_found(find_kl(*pair), *pair), find_renyi(*pair))


def _as_mixture(d: Distribution) -> Mixture:
    if isinstance(d, Mixture):
        return d._replace(components=d.components.simplify())
    axis = len(d.batch_shape)
    broadcast = d.broadcast_to(d.batch_shape, keep_shared=False)
    mixing = Categorical.unchecked(probs=jnp.ones((*d.batch_shape, 1), d.float_type))
    components = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), broadcast)
    return Mixture.unchecked(mixing=mixing, components=components)


def _evaluate_all_pairs(formula: ClosedForm, p: Mixture, q: Mixture, *options: Array) -> PerPair:
    def insert_axis(d: Mixture, offset: int) -> Distribution:
        broadcast = d.components.broadcast_to(d.components.batch_shape, keep_shared=False)
        return jax.tree.map(
            lambda leaf: jnp.expand_dims(leaf, len(d.batch_shape) + offset), broadcast
        )

    return formula(insert_axis(p, 1), insert_axis(q, 0), *options)


def _compute_bhattacharyya(closed_forms: _ClosedForms, p: Mixture, q: Mixture) -> PerPair:
    """Return −log ∫√(pᵢ·qⱼ), or its lower bound of 0 where there is no closed form."""
    if closed_forms.renyi is None:
        return jnp.zeros((p.mixing.num_classes, q.mixing.num_classes), p.float_type)
    distances = _evaluate_all_pairs(closed_forms.renyi, p, q, jnp.asarray(0.5, p.float_type)) / 2
    return jnp.where(jnp.isnan(distances), 0, distances)


def _average_components(p: Mixture, values: Array) -> PerBatch:
    weights = p.mixing.class_probs()
    return weighted_sum(values, weights, -1)


def _average_softmin(p: Mixture, weights: MixingWeights, distances: PerPair) -> PerBatch:
    """Return −Σᵢ wᵢ·log Σⱼ weights[j]·exp(−distances[i, j])."""
    weights = MixingWeights(*(part[..., None, :] for part in weights))
    return -_average_components(p, compute_log_mixture(weights, -distances, -1)[0])


def _bound_information(closed_forms: _ClosedForms, p: Mixture) -> Bounds:
    weights = split_weights(p.mixing.rows)
    lower = _average_softmin(p, weights, _compute_bhattacharyya(closed_forms, p, p))
    upper = _average_softmin(p, weights, _evaluate_all_pairs(closed_forms.kl, p, p))
    if isinstance(p.components, Gaussian):  # no density with this covariance has more entropy
        scales = (
            diagonal(cholesky(p.covariance())) if p.event_shape else p.unchecked_stddev()[..., None]
        )
        scales = jnp.where(scales > 0, scales, jnp.inf)  # where the covariance underflowed
        max_entropy = (jnp.log(scales) + (LOG_TWO_PI + 1) / 2).sum(-1)
        upper = jnp.fmin(
            upper, max_entropy - _average_components(p, p.components.unchecked_entropy())
        )
    lower = clip_to_nonnegative(lower)
    return Bounds(lower, jnp.maximum(lower, upper))


@cache
def _make_entropy_formula(closed_forms: _ClosedForms) -> ClosedForm:
    def formula(p: Mixture) -> Any:
        component_entropy = _average_components(p, p.components.unchecked_entropy())
        return Bounds(*(component_entropy + x for x in _bound_information(closed_forms, p)))

    return formula


@cache
def _make_kl_formula(p_to_p: _ClosedForms, p_to_q: _ClosedForms) -> ClosedForm:
    def formula(p: Mixture, q: Mixture) -> Any:
        # KL(p‖q) = Σᵢ wᵢ·KL(pᵢ‖q) − I. Jensen's inequality bounds each KL(pᵢ‖q) from above, and
        # its Rényi divergence of order ½, with √Σ ≤ Σ√, from below.
        information = _bound_information(p_to_p, p)
        divergences = _evaluate_all_pairs(p_to_q.kl, p, q)
        weights = split_weights(q.mixing.rows)
        upper_term = lower_term = _average_softmin(p, weights, divergences)
        if q.mixing.num_classes > 1:
            roots = MixingWeights(safe_sqrt(weights.factor), weights.offset / 2)
            lower_term = 2 * _average_softmin(p, roots, _compute_bhattacharyya(p_to_q, p, q))
        upper = upper_term - information.lower
        if p.mixing.num_classes == q.mixing.num_classes:  # component by component
            between_weights = categorical.kl_divergence(p.mixing.rows, q.mixing.rows)
            upper = jnp.minimum(
                upper, between_weights + _average_components(p, diagonal(divergences))
            )
        upper = clip_to_nonnegative(upper)
        return Bounds(jnp.clip(lower_term - information.upper, 0, upper), upper)

    return formula
