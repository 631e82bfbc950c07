"""The limits of integration of a KL, and tests for its divergence outside them."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxinfo._core.numerics.bisection import bisect, float_to_rank, rank_to_float
from jaxinfo._kernels.quadrature.panels import LogDensities, PanelNodes, Segments
from jaxinfo.distributions._shared.periodic import is_within_period
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.truncated import Truncated

_EXTRAPOLATION_FACTOR = 1e12


def restrict_to_period(distributions: tuple[Distribution, ...]) -> tuple[Distribution, ...]:
    """Truncate each periodic distribution to one period, covering the first's support if it can."""
    low, high = (
        jnp.asarray(x, distributions[0].float_type) for x in distributions[0].support_bounds()
    )

    def restrict(d: Distribution) -> Distribution:
        if (period := d.period) is None:
            return d
        is_covered = is_within_period(low, high, period)
        margin = jnp.where(is_covered, jnp.maximum(period - (high - low), 0) / 2, jnp.inf)
        return Truncated.unchecked(base=d, low=low - margin, high=high + margin)

    return tuple(map(restrict, distributions))


def truncate_before_overflow(segments: Segments, q: Distribution) -> Segments:
    """End the outermost two segments before log q overflows, so that they can be extrapolated."""
    outermost = jnp.array([0, -1])
    anchor, side, radius = (lax.stop_gradient(v[outermost]) for v in segments)
    limit = -(float(jnp.finfo(radius.dtype).max) ** 0.8)

    def log_q(rank: Array) -> Array:
        return q.unchecked_log_prob(anchor + side * rank_to_float(rank, radius.dtype))

    last = float_to_rank(radius)
    rank = bisect(lambda rank: ~(log_q(rank) > limit), 0 * last, last, 8 * radius.dtype.itemsize)
    is_steep = (rank > 0) & (log_q(rank) > -jnp.inf)  # and not a bound of the support
    truncated = jnp.where(is_steep, rank_to_float(rank, radius.dtype), radius)
    return segments._replace(radius=segments.radius.at[outermost].set(truncated))


def has_divergent_tail(p: Distribution, q: Distribution, segments: Segments) -> Bool[Array, ""]:
    """Return whether −log q grows exponentially, and faster than p's tail decays."""
    anchor, side, radius = (lax.stop_gradient(v[np.array([0, -1])]) for v in segments)
    steps = jnp.array([0.5, 0.75, 1.0], radius.dtype)[:, None]
    growth = jnp.diff(jnp.log(-q.unchecked_log_prob(anchor + side * radius * steps)), axis=0)
    is_exponential = (growth[0] > 1) & (growth[1] > 0.999 * growth[0])
    log_p = p.unchecked_log_prob(anchor + side * radius * _EXTRAPOLATION_FACTOR)
    return (is_exponential & (log_p + 4 * growth[0] * _EXTRAPOLATION_FACTOR > 0)).any()


def exceeds_support(
    p: Distribution, q: Distribution, nodes: PanelNodes, log_probs: LogDensities
) -> Bool[Array, ""]:
    """Return whether p has mass where q has none."""
    (p_low, p_high), (q_low, q_high) = p.support_bounds(), q.support_bounds()
    is_wider = (p_low < q_low) | (p_high > q_high)
    (anchor, offset, log_weights), info = nodes, jnp.finfo(log_probs.dtype)
    is_resolved = jnp.abs(offset) > 16 * info.eps * jnp.abs(anchor)  # from a rounded bound
    is_unsupported = (
        is_resolved & (log_probs[0] + log_weights > -jnp.inf) & (log_probs[1] == -jnp.inf)
    )
    # Within q's support its logarithm has only overflowed, which is harmless if p is small enough.
    is_significant = ~q.in_support(anchor + offset) | (
        log_probs[0] + log_weights > -math.log(info.max)
    )
    return is_wider | (is_unsupported & is_significant).any()
