"""Entropy and KL of scalar densities by adaptive quadrature, where there is no closed form."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxinfo._core.arrays import Numbers, exceeds, select_tree
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import clip_to_nonnegative, weighted_expm1mx
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.quadrature import extrapolation, panels
from jaxinfo._kernels.quadrature.panels import LogDensities, PanelNodes, PerNode, Segments, Terms
from jaxinfo.distributions._numerical.breakpoints import split_at_breakpoints
from jaxinfo.distributions._numerical.integrated import CLOSE_KL
from jaxinfo.distributions._numerical.node_densities import (
    attach_gradients,
    compute_log_densities,
    map_batch_elements,
)
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.transformed import Transformed
from jaxinfo.measures import quadrature_limits as limits
from jaxinfo.measures.operands import Operand, as_operand, as_pair, evaluate_measure

_MASS_TOLERANCE = 1e-3  # if the total mass is further from 1, the error estimate is inf


class Integral(NamedTuple):
    """A value by quadrature and an estimate of its absolute error, each of the batch's shape."""

    value: PerBatch
    error: PerBatch


Formula = Callable[..., Integral]


@defer_checks
def quadrature_kl(p: Operand, q: Operand, *, base: Numbers | None = None) -> Integral:
    """KL(p‖q) between any two scalar densities, by adaptive quadrature, and its error.

    It is deterministic, differentiable and non-negative. It is +inf where p has mass outside the
    support of q, or where p's tails are too heavy for q's.

    Args:
        p: a continuous distribution with scalar events.
        q: another. The batch shapes broadcast.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        `value` and its absolute `error`, each of the broadcast batch shape.

    Raises:
        ValueError: if `p` or `q` is discrete, has a point mass, or has non-scalar events.

    Example:
        >>> cauchy = ji.StudentT(1.0, 0.0, 1.0)
        >>> print(f"{ji.quadrature_kl(cauchy, ji.StudentT(1.0, 2.0, 1.0)).value:.4f}")
        0.6931
        >>> print(ji.quadrature_kl(cauchy, ji.Normal(0.0, 1.0)).value)
        inf
    """
    p, q = as_pair(p, q)
    _check_scalar_density(p, "p", "`kl_divergence` or `monte_carlo_kl`")
    _check_scalar_density(q, "q", "`kl_divergence` or `monte_carlo_kl`")
    while isinstance(p, Transformed) and isinstance(q, Transformed) and p.shares_bijector(q):
        p, q = p.base, q.base
    return _integrate(_integrate_kl, (p, q), base)


@defer_checks
def quadrature_entropy(p: Operand, *, base: Numbers | None = None) -> Integral:
    """H(p) of any scalar density, by adaptive quadrature, and its error.

    The value is deterministic and differentiable.

    Args:
        p: a continuous distribution with scalar events.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        `value` and its absolute `error`, each of shape `p.batch_shape`.

    Raises:
        ValueError: if `p` is discrete, has a point mass, or has non-scalar events.

    Example:
        >>> p = ji.Mixture([0.5, 0.5], ji.Normal([-9.0, 9.0], 1.0))
        >>> print(f"{ji.quadrature_entropy(p).value:.4f}")
        2.1121
    """
    p = as_operand(p, "p")
    _check_scalar_density(p, "p", "`entropy` or `monte_carlo_entropy`")
    return _integrate(_integrate_entropy, (p,), base)


def _check_scalar_density(d: Distribution, name: str, alternatives: str) -> None:
    if d.event_shape:
        reason = f"has events of shape {d.event_shape}"
    elif d.is_discrete:
        reason = "is discrete"
    elif d.has_atom_at_zero:
        reason = "has a point mass at 0"
    else:
        return
    raise ValueError(
        f"Quadrature needs a density of scalars, but `{name}`, a {type(d).__name__}, {reason}. "
        f"Use {alternatives}."
    )


def _integrate(formula: Formula, operands: tuple[Distribution, ...], base: Numbers) -> Integral:
    # For a small batch, compiling takes longer than integrating.
    is_small_batch = not exceeds(
        math.prod(jnp.broadcast_shapes(*(d.batch_shape for d in operands))), 256
    )
    result = (_measure_unoptimized if is_small_batch else evaluate_measure)(formula, operands)
    return Integral(*(convert_log_base(x, base) for x in result))


@compiled("formula", fast_compile=True)
def _measure_unoptimized(formula: Formula, operands: tuple[Distribution, ...]) -> Integral:
    return evaluate_measure(formula, operands)


def _integrate_kl(p: Distribution, q: Distribution) -> Integral:
    value, error = map_batch_elements(_integrate_log_ratio, (p, q))
    return Integral(clip_to_nonnegative(value), error)


def integrate_kl_or_nan(p: Distribution, q: Distribution) -> PerBatch:
    """The formula for `kl_divergence`, which reports no error: NaN if the error is not finite."""
    value, error = _integrate_kl(p, q)
    return mask_invalid(value, jnp.isfinite(error))


def _integrate_entropy(p: Distribution) -> Integral:
    value, error = map_batch_elements(_integrate_log_ratio, (p,))
    return Integral(-value, error)


def _compute_log_ratios(log_probs: LogDensities) -> PerNode:
    """Return log p − log q, or log p for one density; 0 where either density is 0."""
    log_probs = jnp.where((log_probs > -jnp.inf).all(0), log_probs, 0)
    return log_probs[0] - log_probs[1:].sum(0)


def _compute_integrands(log_probs: LogDensities, log_weights: PerNode) -> tuple[Terms, Terms]:
    """Return the terms of ∫p, ∫p·log(p/q), ∫q and ∫(p·log(p/q) − p + q), and their rounding errors.

    The last two need q. The last is the KL in non-negative terms, which avoids cancellation.
    """
    masses, log_ratios = jnp.exp(log_probs + log_weights), _compute_log_ratios(log_probs)
    # A mass may underflow where its product with the ratio does not.
    magnitude = lax.stop_gradient(jnp.maximum(jnp.abs(log_ratios), 1))
    products = jnp.exp(log_probs[0] + log_weights + jnp.log(magnitude)) * (log_ratios / magnitude)
    relative_errors = panels.estimate_relative_errors(log_probs)
    p, log_ratio_error = masses[0], relative_errors.sum(0)
    product_errors = jnp.abs(products) * relative_errors[0] + p * log_ratio_error
    terms, rounding_errors = [p, products], [p * relative_errors[0], product_errors]
    if len(log_probs) == 2:
        q = masses[1]
        nonnegative_terms = jnp.where(p > 0, weighted_expm1mx(p, -log_ratios, q), q + products)
        terms += [q, nonnegative_terms]
        rounding_errors += [
            q * relative_errors[1],
            nonnegative_terms * relative_errors[0] + jnp.abs(p - q) * log_ratio_error,
        ]
    return jnp.stack(terms), lax.stop_gradient(jnp.stack(rounding_errors))


def _integrate_log_ratio(*distributions: Distribution) -> Integral:
    """Return E_p[log p − log q] for unbatched p and q, or E_p[log p] for p alone."""
    is_pair = len(distributions) == 2
    distributions = limits.restrict_to_period(distributions)
    detached, segments = lax.stop_gradient(distributions), split_at_breakpoints(*distributions)
    if is_pair:
        segments = limits.truncate_before_overflow(segments, detached[1])

    def evaluate(anchor: Array, offset: Array) -> LogDensities:
        return jnp.stack([compute_log_densities(d, anchor, offset) for d in detached])

    refined, detached_log_probs = panels.refine_panels(
        segments, len(distributions), evaluate, _compute_integrands
    )
    nodes = refined.with_radius_gradients(segments).make_nodes(segments)
    log_probs = _attach_node_gradients(detached_log_probs, distributions, nodes, segments)
    result, diverges = _sum_panels(log_probs, nodes, segments)
    if is_pair:
        p, q = detached
        diverges |= limits.has_divergent_tail(p, q, segments)
        diverges |= limits.exceeds_support(p, q, nodes, detached_log_probs)
        result = Integral(*select_tree(diverges, (jnp.inf, 0), tuple(result)))
    return result._replace(error=lax.stop_gradient(result.error))


def _attach_node_gradients(
    detached_log_probs: LogDensities,
    distributions: tuple[Distribution, ...],
    nodes: PanelNodes,
    segments: Segments,
) -> LogDensities:
    """Differentiate only the significant nodes. A probe's last node decides for all its nodes."""
    segment_count, detached = len(segments.side), lax.stop_gradient(nodes)
    magnitudes = jnp.abs(_compute_integrands(detached_log_probs, detached.log_weight)[0]).sum(0)
    inner, outer = magnitudes[:segment_count], magnitudes[segment_count : 2 * segment_count]
    magnitudes = magnitudes.at[: 2 * segment_count].set(jnp.vstack([inner[:, :1], outer[:, -1:]]))
    is_differentiated = magnitudes > jnp.finfo(magnitudes.dtype).eps ** 1.5

    def attach(log_probs: PerNode, d: Distribution) -> PerNode:
        row, column = jnp.divmod((log_probs + detached.log_weight).argmax(), log_probs.shape[1])
        safe_node = detached.anchor[row, 0], detached.offset[row, column]
        return attach_gradients(log_probs, d, nodes[:2], is_differentiated, safe_node)

    return jnp.stack([attach(*x) for x in zip(detached_log_probs, distributions, strict=True)])


def _sum_panels(
    log_probs: LogDensities, nodes: PanelNodes, segments: Segments
) -> tuple[Integral, Bool[Array, ""]]:
    """Return the sum of the panels and the extrapolated remainder, and whether it diverges."""
    segment_count = len(segments.side)
    eps = jnp.finfo(log_probs.dtype).eps
    log_ratios = _compute_log_ratios(log_probs)
    terms, rounding_errors = _compute_integrands(
        log_probs[:, 2 * segment_count :], nodes.log_weight[2 * segment_count :]
    )
    sums = terms.sum((1, 2))
    errors = panels.estimate_truncation_errors(terms, rounding_errors).sum(-1)
    errors += rounding_errors.sum((1, 2))

    def select_probes(values: PerNode) -> Array:
        """Select every segment's inner probe, and the outer probes of the outermost two."""
        return jnp.vstack(
            [values[:segment_count, ::-1], values[segment_count], values[2 * segment_count - 1]]
        )

    distances = jnp.abs(lax.stop_gradient(nodes.offset))
    radii, log_p, f = map(select_probes, (distances, log_probs[0], log_ratios))
    remainder = extrapolation.extrapolate_remainder(radii, log_p, f, 1 - sums[0])
    mass = sums[0] + remainder.mass
    # Missing mass above the rounding level may lie where the integrand is largest.
    mass_error = jnp.abs(mass - 1)
    is_significant = terms[0] > mass_error / 1000
    max_log_ratio = jnp.where(is_significant, jnp.abs(log_ratios[2 * segment_count :]), 0).max()
    magnitude = 1 + jnp.abs(terms[1]).sum() + jnp.where(mass_error > 16 * eps, 2 * max_log_ratio, 0)
    error = errors[1] + remainder.error + mass_error * magnitude
    error = jnp.where(mass_error < _MASS_TOLERANCE, error, jnp.inf)
    result = Integral((sums[1] + remainder.total) / mass, error)
    if len(log_probs) == 2:
        stable = Integral(sums[3], errors[3] + remainder.nonnegative_total)
        is_normalized = (jnp.abs(sums[::2] - 1) < 64 * eps).all()
        is_better = is_normalized & (stable.value < CLOSE_KL) & (stable.error < error)
        result = select_tree(is_better, stable, result)
    return result, remainder.diverges | jnp.isinf(sums[1])
