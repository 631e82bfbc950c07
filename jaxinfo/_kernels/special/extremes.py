"""Powers of a standard exponential variable E, for the Weibull and extreme value families.

E[Eᵗ] is Γ(1 + t). As t nears 0 the central moments cancel, so the powers of t are divided out
analytically, and each function here is smooth through 0.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core.arrays import Shape, matmul, pad_rank
from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.derivatives import with_derivative
from jaxinfo._core.numerics.special import (
    LOG_TWO_PI,
    Elementwise,
    clip_above,
    exprel,
    is_double,
    polynomial,
)
from jaxinfo._kernels.special.tails import log_complement

EULER = float(np.euler_gamma)


def hazard(log_hazard: Elementwise) -> Elementwise:
    """exp with a finite derivative, so that a mixture can give an outlier a weight of 0."""
    max_exponent = math.log(jnp.finfo(log_hazard.dtype).max) / 2
    return with_derivative(jnp.exp(log_hazard), jnp.exp(clip_above(log_hazard, max_exponent)))


def exponential_log_tails(log_x: Elementwise) -> tuple[Elementwise, Elementwise]:
    """log P(E ≤ x) and log P(E > x)."""
    x = hazard(log_x)
    is_small = x < 0.5
    small, large = jnp.where(is_small, x, 0), jnp.where(is_small, 1, jnp.where(x > 1e3, 1e3, x))
    return jnp.where(is_small, log_x + jnp.log(exprel(-small)), log_complement(-large)), -x


def exponential_log_quantile(log_below: Elementwise, log_above: Elementwise) -> Elementwise:
    """The inverse of `exponential_log_tails`."""
    is_tiny = log_below < -40
    return jnp.where(is_tiny, log_below, jnp.log(jnp.where(is_tiny, 1, -log_above)))


def sample_gumbel(key: PRNGKeyArray, shape: Shape, dtype: np.dtype) -> Array:
    """Sample −log E. In the default mode, one float32 sample in 2²³ comes from a uniform of 0."""
    return jax.random.gumbel(key, shape, dtype, mode="high")


def log_gamma_quadratic_coefficient(
    t: Elementwise, one_plus_t: Elementwise | None = None
) -> Elementwise:
    """(log Γ(1 + t) + γt) / t² > 0. Pass 1 + t if it is known more exactly than through t."""
    is_small = jnp.abs(t) < 0.3
    orders = range(2, 32 if is_double(t) else 16)
    coefficients = [(-1) ** n * float(scipy_special.zeta(n)) / n for n in orders]
    series = polynomial(jnp.where(is_small, t, 0), coefficients)
    a = jnp.where(is_small, 2, 1 + t if one_plus_t is None else one_plus_t)
    far = jnp.where(is_small, 1, t)
    remainder = stirling.remainder(a) - (1 - LOG_TWO_PI / 2)
    direct = ((a - 0.5) * jnp.log(a) + remainder) / far + (EULER - 1)
    return jnp.where(is_small, series, direct / far)


def log_mean(t: Elementwise) -> Elementwise:
    """log E[Eᵗ] / t, for t > −1."""
    return t * log_gamma_quadratic_coefficient(t) - EULER


def log_std(t: Elementwise) -> Elementwise:
    """The logarithm of the standard deviation of Eᵗ / t, for t > −½."""
    second = 4 * log_gamma_quadratic_coefficient(2 * t) - 2 * log_gamma_quadratic_coefficient(t)
    log_moment_ratio = t * t * second
    return t * log_mean(t) + (log_moment_ratio + jnp.log(second * exprel(-log_moment_ratio))) / 2


def _compute_log_gamma_difference(order: int, t: Elementwise) -> Elementwise:
    """The forward difference of log Γ at 1 with step t, over t^order, by Malmsten's integral."""
    spacing, last = (0.15, 40) if is_double(t) else (0.3, 20)
    s = np.arange(-3.7, last, spacing)
    nodes = np.exp(s - np.exp(-s))
    weights = spacing * (1 + np.exp(-s)) / -np.expm1(-nodes)
    x, t = nodes.astype(t.dtype), t[..., None]
    increment = x * exprel(jnp.where(t < 0, t, -t) * x)
    decay = jnp.exp(-x * (1 + order * jnp.where(t < 0, t, 0)) / order)
    return (weights.astype(t.dtype) * (-increment * decay) ** order).sum(-1)


def _compute_scaled_expm1(difference: Array, power: Array) -> Array:
    """(exp(power·difference) − 1) / power."""
    return difference * exprel(power * difference)


def skewness(t: Elementwise) -> Elementwise:
    """The skewness of Eᵗ / t, for t > −⅓."""
    second, third = (_compute_log_gamma_difference(order, t) for order in (2, 3))
    is_large = t > 2  # there the direct formula does not cancel, and the expansion would
    s = jnp.where(is_large, 0, t)
    a, b = _compute_scaled_expm1(second, s**2), _compute_scaled_expm1(third, s**3)
    near = (s * a**2 * (3 + s**2 * a) + (1 + s**2 * a) ** 3 * b) / a**1.5
    large_t = jnp.where(is_large, t, 0)
    d2, d3 = jnp.where(is_large, large_t**2 * second, 1), large_t**3 * third
    far = jnp.exp(1.5 * d2 + d3) - 3 * jnp.exp(-d2 / 2) + 2 * jnp.exp(-1.5 * d2)
    return jnp.where(is_large, far / (-jnp.expm1(-d2)) ** 1.5, near)


def kurtosis(t: Elementwise) -> Elementwise:
    """The excess kurtosis of Eᵗ, for t > −¼."""
    second, third, fourth = (_compute_log_gamma_difference(order, t) for order in (2, 3, 4))
    is_large = t > 1
    s = jnp.where(is_large, 0, t)
    a, b = _compute_scaled_expm1(second, s**2), _compute_scaled_expm1(third, s**3)
    c = _compute_scaled_expm1(fourth, s**4)
    u, v = s**2 * a, s**3 * b
    cube = (1 + u) ** 3
    mixed = 4 * s * a * polynomial(u, [3, 3, 1]) + cube * s**2 * b * polynomial(v, [6, 4, 1])
    near = u * polynomial(u, [16, 15, 6, 1]) + cube * (b * mixed + cube * (1 + v) ** 4 * c) / a**2
    large_t = jnp.where(is_large, t, 0)
    d2, d3, d4 = (
        jnp.where(is_large, large_t**2 * second, 1),
        large_t**3 * third,
        large_t**4 * fourth,
    )
    far = jnp.exp(4 * (d2 + d3) + d4) - 4 * jnp.exp(d2 + d3)
    far += 6 * jnp.exp(-d2) - 3 * jnp.exp(-2 * d2)
    return jnp.where(is_large, far / jnp.expm1(-d2) ** 2 - 3, near)


def extreme_value_information(tail: Elementwise) -> Float[Array, "*shape 3 3"]:
    """The Fisher information in (loc, scale, tail) at a scale of 1, for tail > −½.

    The closed form cancels as tail⁻⁴, so this integrates the scores over y = log E.
    """
    spacing = 0.06 if is_double(tail) else 0.2
    s = np.arange(-12, 4.5, spacing)
    nodes = s - np.exp(-s - 3)
    y, e, log_sqrt_weight = (
        pad_rank(jnp.asarray(x, tail.dtype), tail.ndim + 1)
        for x in (nodes, np.exp(nodes), (nodes - np.exp(nodes) + np.log1p(np.exp(-s - 3))) / 2)
    )
    t, sqrt_weight = tail[..., None], jnp.exp(log_sqrt_weight)
    # Each term carries the square root of its node's weight, which keeps E^tail in range.
    is_small = jnp.abs(t * y) < 1
    terms = [1 / math.factorial(k) for k in range(2, 20 if is_double(tail) else 12)]
    series = sqrt_weight * y**2 * polynomial(jnp.where(is_small, t * y, 0), terms)
    safe_t = jnp.where(is_small, 1, t)
    far = (jnp.exp(log_sqrt_weight + t * y) - sqrt_weight * (1 + t * y)) / safe_t**2
    second_order = jnp.where(is_small, series, far)  # (E^tail − 1 − tail·y) / tail²
    box_cox, score_factor = sqrt_weight * y + t * second_order, 1 + t - e
    scores = jnp.stack(
        [
            score_factor * (sqrt_weight + t * box_cox),
            -sqrt_weight - score_factor * box_cox,
            sqrt_weight * y + score_factor * second_order,
        ],
        -2,
    )
    return spacing * matmul(scores, scores.mT)
