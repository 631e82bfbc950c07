"""Tails and interval probabilities on the entire real line, from the tails inside the support."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxinfo._core.arrays import add_axes, select_tree
from jaxinfo._core.numerics.derivatives import differentiate_as
from jaxinfo._core.numerics.special import log_or_neg_inf
from jaxinfo._kernels.loops.items import any_over_batch
from jaxinfo._kernels.quadrature.rules import make_gauss_legendre, make_integer_rule
from jaxinfo._kernels.special.mixing import MixingWeights, compute_log_mixture
from jaxinfo._kernels.special.tails import LOG_HALF, LogTails, Values, log_complement
from jaxinfo.distributions._base.tail_protocol import SupportsTails

_NARROW_FRACTION = 1 / 32  # an interval with a smaller fraction of its tail's mass is integrated
_NODE_COUNT = 8
_RUN_COUNT = 4  # of four integers each, so an interval of up to 16 is summed exactly


def exp_log_prob(log_p: Values) -> Values:
    """Return p, correctly rounded near 1, so that `quantile` inverts `cdf`."""
    return jnp.where(log_p > LOG_HALF, 1 + jnp.expm1(log_p), jnp.exp(log_p))


def mask_parameter_gradients(is_used: Bool[Array, "*#points"], d: SupportsTails) -> SupportsTails:
    """Broadcast `d` to the points, with no gradient where not `is_used`, since it may overflow.

    A table or a wrapper, which would be costly to broadcast, is returned unchanged.
    """
    if not _is_elementwise(d):
        return d
    return jax.tree.map(lambda leaf: jnp.where(is_used, leaf, lax.stop_gradient(leaf)), d)


def _is_elementwise(d: SupportsTails) -> bool:
    return all(getattr(leaf, "shape", None) == d.batch_shape for leaf in d.parameters.values())


def extend_log_tails(
    d: SupportsTails, x: Values, interior_tails: Callable[[Any, Values], LogTails]
) -> LogTails:
    """Return `interior_tails(d, x)` inside the bounds, and tails of 0 or 1 outside them."""
    low, high = d._bounds()
    is_below = (x < low if d.is_discrete else x <= low) | (x == -jnp.inf)
    is_inside = ~(is_below | (x >= high))
    x = jnp.where(is_inside, x, d._interior_point())
    if d.has_tails and _is_elementwise(d):
        # The mask would make a value repeat the terms of the parameters at every point.
        below, above = differentiate_as(
            lambda d, x, _: interior_tails(d, x),
            lambda d, x, is_used: interior_tails(mask_parameter_gradients(is_used, d), x),
        )(d, x, is_inside)
    else:
        below, above = interior_tails(d, x)
    return (
        jnp.where(is_inside, below, jnp.where(is_below, -jnp.inf, 0)),
        jnp.where(is_inside, above, jnp.where(is_below, 0, -jnp.inf)),
    )


def compute_log_mass(d: SupportsTails, low: Values, high: Values) -> Values:
    """Return log P(low < X ≤ high): a difference of tails, or where that cancels, a quadrature."""
    shape = jnp.broadcast_shapes(low.shape, high.shape, d.batch_shape)
    low, high = jnp.broadcast_to(low, shape), jnp.broadcast_to(high, shape)
    below, above = d.unchecked_log_tails(jnp.stack([low, high]))
    outer_tail, inner_tail = select_tree(
        below[1] < above[0], (below[1], below[0]), (above[0], above[1])
    )
    is_empty = (low >= high) | (outer_tail == -jnp.inf)
    outer_tail = jnp.where(is_empty, 0, outer_tail)
    log_tail_ratio = jnp.where(is_empty, -jnp.inf, inner_tail - outer_tail)

    tolerance = 16 * jnp.finfo(outer_tail.dtype).eps * (1 - lax.stop_gradient(outer_tail))
    is_narrow = log_tail_ratio > -_NARROW_FRACTION - 4 * tolerance
    log_integral = lax.cond(
        any_over_batch(is_narrow),
        lambda: _integrate_narrow_interval(
            mask_parameter_gradients(is_narrow, d),
            *select_tree(is_narrow, (low, high), _make_empty_interval(d)),
        ),
        lambda: jnp.zeros_like(outer_tail),
    )
    # The nodes can miss features of a non-smooth density, so compare with the difference of tails.
    discrepancy = jnp.abs(jnp.exp(log_integral - outer_tail) + jnp.expm1(log_tail_ratio))
    is_integrated = is_narrow & (
        (discrepancy < tolerance) | (tolerance > 1) | (log_tail_ratio >= 0)
    )
    difference = outer_tail + log_complement(jnp.where(is_integrated, LOG_HALF, log_tail_ratio))
    return jnp.where(is_empty, -jnp.inf, jnp.where(is_integrated, log_integral, difference))


def _make_empty_interval(d: SupportsTails) -> tuple[Array | float, Array | float]:
    point = lax.stop_gradient(d._interior_point())
    return point, point


def _integrate_narrow_interval(d: SupportsTails, low: Values, high: Values) -> Values:
    """Return the log-mass of an interval on which the density is nearly constant."""
    if d.is_discrete:
        first, count = jnp.floor(low), jnp.floor(high) - jnp.floor(low)
        fractions = add_axes(jnp.linspace(0, 1, _RUN_COUNT + 1, dtype=low.dtype), low.ndim)
        offsets, weights = make_integer_rule(jnp.floor(count * fractions))
        points, log_width = first + offsets, jnp.zeros_like(low)
    else:
        nodes, weights = make_gauss_legendre(_NODE_COUNT, low)
        points, log_width = low + (high - low) * nodes, log_or_neg_inf(high - low)
    scores = d.unchecked_log_prob(points)
    return (
        log_width
        + compute_log_mixture(MixingWeights(weights, jnp.zeros_like(weights)), scores, 0)[0]
    )
