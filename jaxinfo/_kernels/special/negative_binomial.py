"""The negative binomial of shape a and a given mean, accurate up to the Poisson limit.

Sums over the counts become integrals of the generating function M(s) = E[e^(−sX)], by Malmsten's
formula for log Γ. So they cost the same for any mean, however long the tail.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import add_axes
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.special import (
    Elementwise,
    expm1mx,
    exprel,
    is_double,
    log_ratio,
    quotient,
    weighted_expm1mx,
    xmlog1p,
)

Nodes = Float[Array, "#nodes *#shape"]


def _compute_deviance(
    count: Elementwise, expected: Elementwise, relative_delta: Elementwise
) -> Elementwise:
    """`special.deviance`, given `relative_delta` = expected/count − 1 unrounded."""
    is_close = jnp.abs(relative_delta) < 0.5
    close = jnp.log1p(jnp.where(is_close, relative_delta, 0))
    return weighted_expm1mx(count, jnp.where(is_close, close, log_ratio(expected, count)), expected)


def mean_divergence(
    a: Elementwise, x: Elementwise, mean: Elementwise, excess: Elementwise
) -> Elementwise:
    """KL between the means x ≥ 0 and `mean` at one shape. `excess` is x − mean, unrounded."""
    relative_delta = quotient(excess, a + mean)
    ratio = jnp.where(jnp.abs(relative_delta) < 0.5, 1 + relative_delta, quotient(a + x, a + mean))
    positive = jnp.where(x == 0, 1, x)
    count_term = _compute_deviance(positive, mean * ratio, -quotient(a * relative_delta, positive))
    count_term = jnp.where(x == 0, mean * ratio, count_term)
    return _compute_deviance(a, a * ratio, relative_delta) + count_term


def log_prob(a: Elementwise, x: Elementwise, mean: Elementwise, excess: Elementwise) -> Elementwise:
    """The log-probability, in Loader's (2000) saddle-point form."""
    remainder = stirling.remainder(a + x) - stirling.remainder(a) - jnp.log1p(quotient(x, a)) / 2
    return remainder - stirling.log_factorial_remainder(x) - mean_divergence(a, x, mean, excess)


def _make_quadrature_nodes(
    a: Elementwise, b: Elementwise, mean: Elementwise
) -> tuple[Nodes, Elementwise]:
    """Nodes s and their spacing in log s, over every scale of the shapes a and b."""
    node_count, margin = (384, 36) if is_double(a) else (160, 17)
    max_rate = jnp.maximum(jnp.maximum(a, b), 1) + mean + mean / a
    low, high = lax.stop_gradient((-margin - jnp.log(max_rate), 4 - jnp.log(jnp.minimum(a, b))))
    spacing = (high - low) / node_count
    # Counting down from `high` keeps the rounding error small at the dominant nodes.
    steps = add_axes(jnp.asarray(np.arange(node_count), a.dtype), spacing.ndim)
    return jnp.exp(high) * jnp.exp(-steps * spacing), spacing


def _compute_decay_difference(a: Nodes, b: Nodes, s: Nodes) -> Nodes:
    """(e^(−bs) − e^(−as)) / s."""
    distance = jnp.where(a < b, b - a, a - b)
    return (a - b) * jnp.exp(-jnp.where(a < b, a, b) * s) * exprel(-distance * s)


def _compute_exprel_divided_difference(x: Nodes, y: Nodes) -> Nodes:
    """(exprel(x) − exprel(y)) / (x − y) for |x|, |y| ≤ 1, by Horner's rule."""
    value = secant = jnp.zeros_like(x)
    for k in range(20 if is_double(x) else 12, 0, -1):
        value, secant = (value * x + 1 / math.factorial(k), secant * y + value)
    return secant


def shape_divergence(a: Elementwise, b: Elementwise, mean: Elementwise) -> Elementwise:
    """KL between the shapes a and b at one mean.

    Its second derivative in b is ∫ e^(−bs)·B(s) ds, where B = (1 − M)·s/y − (1 − e^(−mean·s))
    and y = 1 − e⁻ˢ.
    """
    a, b, mean = (x[None] for x in jnp.broadcast_arrays(a, b, mean))
    s, spacing = _make_quadrature_nodes(a[0], b[0], mean[0])
    y = -jnp.expm1(-s)
    scaled_y = quotient(mean, a) * y
    exponent = a * jnp.log1p(scaled_y)
    s_remainder, log_remainder = expm1mx(-s), a * xmlog1p(scaled_y)
    deficit = mean * s_remainder + log_remainder  # mean·s − exponent
    far = jnp.exp(-exponent) * jnp.expm1(-deficit) - jnp.expm1(-exponent) * quotient(s_remainder, y)
    is_small = mean * s < 1
    secant = _compute_exprel_divided_difference(
        -jnp.where(is_small, exponent, 0), -jnp.where(is_small, mean * s, 0)
    )
    near = s * (mean * deficit * secant - exprel(-exponent) * quotient(log_remainder, y))
    # ∫ e^(−as)·B/s ds is 0. Adding it makes the kernel of second order for a near pair.
    is_close = (b > a / 2) & (b < 2 * a)
    close = quotient(jnp.exp(-a * s) * expm1mx(jnp.where(is_close, a - b, 0) * s), s)
    kernel = jnp.where(is_close, close, _compute_decay_difference(a, b, s))
    return (kernel * jnp.where(is_small, near, far)).sum(0) * spacing


def entropy(a: Elementwise, mean: Elementwise) -> Elementwise:
    a, mean = jnp.broadcast_arrays(a, mean)
    one = jnp.ones_like(a)

    def compute_linear_part(a: Elementwise) -> Elementwise:
        return a * jnp.log1p(quotient(mean, a)) + mean * jnp.log1p(quotient(a, mean))

    # The geometric distribution, of shape 1, has the maximum entropy for its mean.
    from_geometric = compute_linear_part(one) - shape_divergence(a, one, mean)
    # That cancels for a small shape, where every term of the definition is positive.
    small = jnp.where(a < 1, a, 1)
    s, spacing = _make_quadrature_nodes(small, one, mean)
    y = -jnp.expm1(-s)
    mgf_complement = -jnp.expm1(-small[None] * jnp.log1p(quotient(mean, small)[None] * y))
    log_gammas = (
        _compute_decay_difference(one[None], small[None], s) * s * quotient(mgf_complement, y)
    ).sum(0) * spacing
    return jnp.where(a < 1, compute_linear_part(small) + log_gammas, from_geometric)
