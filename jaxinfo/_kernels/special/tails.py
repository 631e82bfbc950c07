"""Logarithms of both tails of the normal, gamma, beta and t, for parameters of any magnitude.

The smaller tail is computed, and the other is its complement. In the logarithm of a Gamma variable,
or the logit of a Beta one, the density is log-concave. So the tail away from the mode is a smooth,
decreasing integrand, and one fixed quadrature rule integrates it. For a shape below 1 that tail can
have nearly all the mass, and a series computes it accurately enough for its complement.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import add_axes, broadcast_shapes, select_tree
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.compensated import product_residual
from jaxinfo._core.numerics.derivatives import with_derivative
from jaxinfo._core.numerics.special import (
    LOG_TWO_PI,
    Elementwise,
    clip_above,
    deviance_from_difference,
    expm1mx,
    is_double,
    log_or_neg_inf,
    log_or_surrogate,
    log_ratio,
    quotient,
)
from jaxinfo._core.tracing.jit import compiled, has_tangent, standard_promotion
from jaxinfo._kernels.categorical import CategoricalParams, normalize_rows, subtract_probs
from jaxinfo._kernels.loops.items import sum_weighted_nodes
from jaxinfo._kernels.special.dirichlet import log_density_of_logits
from jaxinfo._kernels.special.mixing import MixingWeights, compute_log_mixture

Values = Float[Array, "*#points"]
LogTails = tuple[Elementwise, Elementwise]  # log P(X ≤ x) and log P(X > x)

LOG_HALF = -math.log(2)
_MAX_EXPONENT = 30.0


@jax.custom_jvp
def log_complement(log_p: Elementwise) -> Elementwise:
    """log(1 − p), for 0 ≤ p ≤ 1."""
    is_large = log_p > LOG_HALF
    large_value = log_or_neg_inf(-jnp.expm1(jnp.where(is_large, log_p, LOG_HALF)))
    return jnp.where(
        is_large, large_value, jnp.log1p(-jnp.exp(jnp.where(is_large, LOG_HALF, log_p)))
    )


@log_complement.defjvp
def _log_complement_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (log_p,), value = primals, log_complement(*primals)
    log_odds = jnp.where(value == -jnp.inf, -jnp.inf, log_p - value)
    return value, -jnp.exp(log_odds) * tangents[0]


def safe_logsumexp(logs: Array, axis: int) -> Array:
    """log Σ exp(logs), with a gradient of 0 where all are −inf."""
    return compute_log_mixture(
        MixingWeights(jnp.ones((), logs.dtype), jnp.zeros((), logs.dtype)), logs, axis
    )[0]


def complete_log_tails(log_tail: Array, is_below: Array) -> LogTails:
    """Both log tails from one, which is the lower where `is_below` and elsewhere the upper."""
    other = log_complement(log_tail)
    return jnp.where(is_below, log_tail, other), jnp.where(is_below, other, log_tail)


def complete_integrated_tails(log_tail: Array, is_below: Array) -> LogTails:
    """`complete_log_tails`, but XLA does not copy the formula of `log_tail` into each reader."""
    return complete_log_tails(lax.optimization_barrier(log_tail), is_below)


def refine_log_tails(log_below: Array, log_above: Array) -> LogTails:
    """Recompute the larger log tail from the smaller, since a log near 0 is inaccurate."""
    is_below = log_below < log_above
    return complete_log_tails(jnp.where(is_below, log_below, log_above), is_below)


def normal_hazard(z: Array) -> Array:
    """The density over the upper tail, by Laplace's continued fraction, for large z."""
    hazard = z
    for k in range(16 if is_double(z) else 8, 0, -1):
        hazard = z + k / hazard
    return hazard


def normal_tails(z: Array) -> LogTails:
    """Both log tails of a standard normal."""
    magnitude, threshold = jnp.where(z < 0, -z, z), 8 if is_double(z) else 4
    is_far = magnitude > threshold
    near = jnp.log(lax.erfc(jnp.where(is_far, 0, magnitude) * math.sqrt(0.5)) / 2)
    magnitude = jnp.where(is_far, magnitude, threshold)
    far = -magnitude / 2 * magnitude - LOG_TWO_PI / 2 - jnp.log(normal_hazard(magnitude))
    return complete_log_tails(jnp.where(is_far, far, near), z < 0)


def invert_normal_log_tail(log_tail: Array) -> Array:
    """The z ≥ 0 at which a standard normal has this upper log tail. It has no derivative."""
    log_tail = lax.stop_gradient(log_tail)
    far = jnp.sqrt(-2 * log_tail)
    for _ in range(5 if is_double(far) else 2):
        far = jnp.sqrt(-2 * (log_tail + jnp.log(far + 1 / (far + 2 / far))) - LOG_TWO_PI)
    is_far = log_tail < math.log(jnp.finfo(far.dtype).tiny) + 1
    return jnp.where(is_far, far, -jax.scipy.special.ndtri(jnp.exp(log_tail)))


def _integrate_half_line(integrand: Callable[[Array], Array], like: Array) -> Array:
    """Integrate from 0 to ∞ a function that decays approximately as e⁻ᵘ."""
    # The trapezoid rule in t, with u = exp(t − e⁻ᵗ): a double-exponential rule for a half line.
    spacing, first, last = (0.06, -3.8, 5.0) if is_double(like) else (0.16, -3.0, 4.2)
    t = np.arange(last, first, -spacing)
    nodes = np.exp(t - np.exp(-t))
    rule = jnp.asarray(np.stack([nodes, spacing * nodes * (1 + np.exp(-t))]), like.dtype)
    return sum_weighted_nodes(integrand, *rule)


def _integrate_log_tail(
    log_density: Array, derivative: Array, curvature: Array, remainder: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Integrate exp(log_density + derivative·u − remainder(u)) from 0, away from the mode.

    Return the log of that tail, and whether it is the lower one.
    """
    is_lower = derivative > 0
    width = lax.stop_gradient(1 / (jnp.abs(derivative) + jnp.sqrt(curvature)))
    signed_width = jnp.where(is_lower, -width, width)
    decay_rate = derivative * signed_width
    area = _integrate_half_line(
        lambda node: jnp.exp(decay_rate * node - remainder(signed_width * node)), derivative
    )
    return log_density + jnp.log(width) + jnp.log(area), is_lower


def _log_pochhammer(start: Array, step: Array) -> Array:
    """log Γ(start + step) − log Γ(start), accurate relative to a step from 0 to 1."""
    shift = 12 if is_double(step) else 5
    large = start + shift
    shift_terms = jnp.log1p(
        quotient(step[..., None], start[..., None] + np.arange(shift, dtype=step.dtype))
    )
    log_growth = jnp.log1p(step / large)
    # The change in the terms of Stirling's series.
    terms = np.array(stirling.SERIES_COEFFICIENTS[:6], step.dtype)
    powers = -np.arange(1, 12, 2, dtype=step.dtype)
    differences = terms * large[..., None] ** powers * jnp.expm1(powers * log_growth[..., None])
    leading = (large - 0.5) * log_growth - step + step * jnp.log(large + step)
    return leading + differences.sum(-1) - shift_terms.sum(-1)


@jax.custom_jvp
@compiled()
def _log_factorial(a: Array) -> Array:
    """log Γ(1 + a), accurate relative to an a from 0 to 1."""
    return _log_pochhammer(jnp.ones_like(a), a)


_log_factorial.defjvps(lambda tangent_out, _, a: tangent_out * stirling.digamma(1 + a))


def _log_series(a: Array, x: Array | float, bx: Array) -> Array:
    """log(1 + a·Σₙ (1 − b)ₙ·xⁿ / (n!·(a + n))), for a, bx < 1 and x ≤ ½."""
    count = 50 if is_double(a) else 22

    def horner_step(inner: Array, n: Array) -> tuple[Array, None]:
        return (x - bx / n) * (1 / (a + n) + inner), None

    start = jnp.zeros_like(a + x + bx)
    total = lax.scan(horner_step, start, jnp.arange(count, 0, -1, dtype=a.dtype))[0]
    return jnp.log1p(a * total)


def _compare_to_gamma_mean(a: Array, rate: Array, x: Array) -> tuple[Array, Array]:
    """rate·x − a, unrounded, or 0 where that overflows, and log(rate·x / a)."""
    exact = -product_residual(a, rate, x)
    surrogate = jnp.where(rate * x == jnp.inf, 0, rate * x - a)
    excess = with_derivative(jnp.where(jnp.isfinite(exact), exact, surrogate), surrogate)
    return excess, log_or_surrogate(rate * x / a, jnp.log(x) + (jnp.log(rate) - jnp.log(a)))


@jax.custom_jvp
def gamma_log_density_of_log(a: Array, rate: Array, x: Array) -> Array:
    """The log-density of log X at log x, for X ~ Gamma(a, rate) and x > 0."""
    deviance = deviance_from_difference(a, *_compare_to_gamma_mean(a, rate, x))
    return jnp.where(rate * x == jnp.inf, -jnp.inf, -deviance - stirling.log_gamma_remainder(a))


@partial(gamma_log_density_of_log.defjvp, symbolic_zeros=True)
def _gamma_log_height_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    (a, rate, x), (a_dot, rate_dot, x_dot) = primals, tangents
    with standard_promotion():
        excess, log_relative = _compare_to_gamma_mean(a, rate, x)
        is_close = jnp.abs(excess) < a / 2
        close = jnp.log1p(quotient(jnp.where(is_close, excess, 0), a))
        shape_derivative = jnp.where(is_close, close, log_relative) + stirling.log_minus_digamma(a)
        tangent_out = shape_derivative * a_dot if has_tangent(a_dot) else jnp.zeros_like(excess)
        for factor, factor_dot in (rate, rate_dot), (x, x_dot):
            tangent_out -= excess * (factor_dot / factor) if has_tangent(factor_dot) else 0
        return gamma_log_density_of_log(a, rate, x), tangent_out


def integrate_gamma_tail(log_density: Array, derivative: Array, x: Array) -> tuple[Array, Array]:
    """A log tail of Gamma(x + derivative, 1) at x, and whether it is the lower one.

    `log_density` is the result of `gamma_log_density_of_log`.
    """
    return _integrate_log_tail(
        log_density, derivative, x, lambda u: x * expm1mx(jnp.minimum(u, _MAX_EXPONENT))
    )


def gamma_tails(a: Array, rate: Array, x: Array) -> LogTails:
    """Both log tails of Gamma(a, rate), for x > 0."""
    is_overflow = rate * x > jnp.finfo(x.dtype).max / 8
    x = jnp.where(is_overflow, 1 / rate, x)
    is_series = (a < 1) & (rate * x < 1)
    small = jnp.where(a < 1, a, 0.5)
    # The barrier keeps XLA from repeating this term of the parameters at every point.
    series = small * (jnp.log(rate) + jnp.log(x)) - lax.optimization_barrier(_log_factorial(small))
    series += _log_series(small, 0.0, jnp.where(is_series, rate * x, 0))
    x = jnp.where(is_series, 1 / rate, x)
    derivative = -_compare_to_gamma_mean(a, rate, x)[0]
    tail, is_below = integrate_gamma_tail(
        gamma_log_density_of_log(a, rate, x), derivative, rate * x
    )
    tail = jnp.where(is_overflow, -jnp.inf, jnp.where(is_series, series, tail))
    return complete_integrated_tails(clip_above(tail, 0.0), (is_below | is_series) & ~is_overflow)


def beta_tails(a: Array, b: Array, point: CategoricalParams) -> LogTails:
    """Both log tails of Beta(a, b) at 0 < x < 1, where `point` has the odds (1 − x) : x."""
    is_a_smaller = a <= b
    smaller, larger = select_tree(is_a_smaller, (a, b), (b, a))
    smaller, larger = jnp.where(smaller < 1, smaller, 0.5), jnp.where(smaller < 1, larger, 1)
    # −log(smaller·B(a, b)), and the same for the larger shape. They do not depend on the point.
    log_factor = _log_pochhammer(larger, smaller) - _log_factorial(smaller)
    log_factors = lax.optimization_barrier((log_factor, log_factor + log_ratio(smaller, larger)))
    shape = broadcast_shapes(a.shape, b.shape, point.values.shape[:-1])
    a, b = (jnp.broadcast_to(v, shape) for v in (a, b))
    (y, x), (log_y, log_x) = (jnp.moveaxis(v, -1, 0) for v in normalize_rows(point))

    is_low = x <= y
    near_shape, far_shape, distance, log_distance = select_tree(
        is_low, (a, b, x, log_x), (b, a, y, log_y)
    )
    is_series = (near_shape < 1) & (far_shape * distance < 1)
    near_shape = jnp.where(is_series, near_shape, 0.5)
    far_shape = jnp.where(is_series, far_shape, 1)
    series = (
        near_shape * log_distance
        + jnp.where(is_low == is_a_smaller, *log_factors)
        + _log_series(near_shape, distance, far_shape * distance)
    )

    a, b = (jnp.where(is_series, 1, v) for v in (a, b))
    concentration, total = jnp.stack([b, a], -1), a + b
    mean = CategoricalParams(concentration, are_probs=True)
    prob_differences = subtract_probs(*lax.stop_gradient((mean, point)))
    derivative = total * jnp.where(a < b, -prob_differences[..., 1], prob_differences[..., 0])
    derivative = with_derivative(derivative, a * y - b * x)

    def remainder(u: Array) -> Array:
        """total·log(y·e^(−xu) + x·e^(yu))."""
        is_small = jnp.maximum(-x * u, y * u) < _MAX_EXPONENT
        small_u = jnp.where(is_small, u, 0)
        near = jnp.log1p(y * expm1mx(-x * small_u) + x * expm1mx(y * small_u))
        return total * jnp.where(is_small, near, jnp.logaddexp(log_y - x * u, log_x + y * u))

    log_density = log_density_of_logits(concentration, point)
    tail, is_below = select_tree(
        is_series,
        (series, is_low),
        _integrate_log_tail(log_density, derivative, total * x * y, remainder),
    )
    return complete_integrated_tails(clip_above(tail, 0.0), is_below)


def student_tail_area(df: Array, log_base: Array) -> Array:
    """P(T > z) over the peak density and over e^(−df·log_base/2); log_base = log(1 + z²/df).

    The integration variable is the decrease of that exponent. The integrand's pole is too near for
    the quadrature if z is well below 1.
    """
    exponent_scale = 2 / df
    return _integrate_half_line(
        lambda u: jnp.exp(-u) * lax.rsqrt(-df * jnp.expm1(-log_base - exponent_scale * u)), log_base
    )


def student_central_area(df: Array, z: Array) -> Array:
    """P(0 < T < z) over the peak density, signed as z is, for z² up to 1 and up to df."""
    rule = np.polynomial.legendre.leggauss(24 if is_double(z) else 12)  # on [−1, 1], for symmetry
    nodes, weights = (add_axes(jnp.asarray(v[len(v) // 2 :], z.dtype), z.ndim) for v in rule)
    densities = jnp.exp(-(df + 1) / 2 * jnp.log1p(jnp.square(z * lax.rsqrt(df) * nodes)))
    return z * (weights * densities).sum(0)
