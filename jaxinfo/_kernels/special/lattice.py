"""Expectations and sampling for log-concave distributions on the non-negative integers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core.arrays import Shape, add_axes
from jaxinfo._core.numerics.special import LOG_TWO_PI, is_double
from jaxinfo._kernels.special.rejection import rejection_sample

PerBatch = Float[Array, "*#batch"]
LogProb = Callable[[Array], Array]

_HALF_WINDOW = 64


def expectation(
    log_prob: LogProb,
    integrand: Callable[[Array, Array], Array],
    mean: PerBatch,
    variance: PerBatch,
) -> PerBatch:
    """E[integrand(k, log_prob(k))], from 128 points that span over ten standard deviations.

    A wide distribution is so smooth that every stride-th point gives the same sum, to rounding.
    """
    mean, variance = lax.stop_gradient((mean, variance))
    # A power of two keeps the points evenly spaced even above 2²⁴.
    log2_stride = jnp.clip(jnp.floor(jnp.log2(variance / 9) / 2), 0, 30).astype(jnp.int32)
    stride = (1 << log2_stride).astype(mean.dtype)
    offsets = add_axes(jnp.asarray(np.arange(-_HALF_WINDOW, _HALF_WINDOW), mean.dtype), mean.ndim)
    points = (jnp.round(mean / stride) + offsets) * stride
    log_probs = log_prob(points)
    in_support = log_probs > -jnp.inf
    weights = jnp.exp(log_probs)
    values = integrand(jnp.where(in_support, points, 0), jnp.where(in_support, log_probs, 0))
    return (weights * jnp.where(in_support, values, 0)).sum(0) / weights.sum(0)


def entropy(log_prob: LogProb, mean: PerBatch, variance: PerBatch, asymmetry: PerBatch) -> PerBatch:
    """`asymmetry` is the third central moment over the variance."""
    # The expansion is as accurate as the sum there, and its gradient does not cancel.
    is_wide = variance > (1e6 if is_double(variance) else 200)
    wide = jnp.where(is_wide, variance, 1)
    expansion = (LOG_TWO_PI + 1 + jnp.log(wide)) / 2 - asymmetry**2 / (12 * wide)
    return jnp.where(
        is_wide, expansion, expectation(log_prob, lambda _, log_probs: -log_probs, mean, variance)
    )


def sample(
    key: PRNGKeyArray, log_prob: LogProb, mode: PerBatch, variance: PerBatch, shape: Shape
) -> Array:
    """Rejection sampling for outcomes from 0, under a flat envelope with geometric tails.

    The tails extend the chords from the mode, which bound a concave `log_prob`. JAX's samplers test
    acceptance with log Γ, which is inaccurate in float32 for large counts.
    """
    # This radius accepts about two proposals in three. It must exceed the mode's rounding error.
    rounding = 3 * jnp.finfo(mode.dtype).eps * mode
    radius = jnp.ceil(jnp.maximum(1.4 * jnp.sqrt(variance) + 0.5, rounding))
    log_peak, *log_bounds = log_prob(jnp.stack([mode, mode - radius, mode + radius]))
    log_decays = log_peak - jnp.stack(log_bounds)
    left_mass, right_mass = jnp.exp(-log_decays) / -jnp.expm1(-log_decays / radius)
    first = jnp.maximum(mode - radius + 1, 0)
    flat_width = radius + jnp.minimum(radius - 1, mode)

    def propose(key: PRNGKeyArray) -> tuple[Array, Array]:
        u, v, w = jax.random.uniform(key, (3, *shape), mode.dtype)
        position = u * (left_mass + right_mass + flat_width)
        is_left, is_flat = position < left_mass, position >= left_mass + right_mass
        log_decay = jnp.where(is_left, log_decays[0], log_decays[1])
        distance = radius + jnp.floor(-jnp.log1p(-v) * radius / log_decay)
        tail_proposal = mode + jnp.where(is_left, -distance, distance)
        proposal = jnp.where(is_flat, first + jnp.floor(v * flat_width), tail_proposal)
        log_envelope = jnp.where(is_flat, 0, -log_decay * (distance / radius))
        return proposal, jnp.log(w) + log_envelope < log_prob(proposal) - log_peak

    return rejection_sample(key, propose, jnp.broadcast_to(log_peak > -jnp.inf, shape), mode.dtype)
