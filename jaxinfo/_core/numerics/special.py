"""Elementary functions that keep their relative accuracy where the usual formulas cancel."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.numerics.derivatives import Linearization, define_jvps, with_derivative
from jaxinfo._core.tracing.jit import has_tangent

LOG_TWO_PI = math.log(2 * math.pi)
SERIES_RADIUS = 2.0

Elementwise = Float[Array, "*#shape"]


def is_double(x: Array) -> bool:
    return x.dtype.itemsize == 8


def polynomial(x: Elementwise, coefficients: Sequence[float]) -> Elementwise:
    """Horner's rule, constant term first. Unrolled, unlike `jnp.polyval`, so that it fuses."""
    return _polynomial(x, tuple(coefficients))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _polynomial(x: Elementwise, coefficients: tuple[float, ...]) -> Elementwise:
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


@_polynomial.defjvp
def _polynomial_jvp(
    coefficients: tuple[float, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Differentiating each step would store its partial sum, in a kernel of its own."""
    derivative = [power * c for power, c in enumerate(coefficients)][1:] or [0]
    return _polynomial(*primals, coefficients), polynomial(*primals, derivative) * tangents[0]


@cache
def get_gauss_legendre(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of the Gauss–Legendre rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return (nodes + 1) / 2, weights / 2


def expm1mx_series(x: Elementwise, radius: float = SERIES_RADIUS) -> Elementwise:
    """eˣ − 1 − x for |x| ≤ radius."""
    eps = float(jnp.finfo(x.dtype).eps)
    powers = (k for k in range(2, 30) if radius ** (k - 2) / math.factorial(k) > eps / 8)
    return x * x * polynomial(x, [1 / math.factorial(k) for k in powers])


def expm1mx(x: Elementwise, expm1_x: Elementwise | None = None) -> Elementwise:
    """eˣ − 1 − x ≥ 0. Pass eˣ − 1 if it is known more exactly than through x."""
    is_small = jnp.abs(x) < SERIES_RADIUS
    direct = (jnp.exp(x) - 1 if expm1_x is None else expm1_x) - x
    return jnp.where(is_small, expm1mx_series(jnp.where(is_small, x, 0)), direct)


def quotient(a: Array, b: Array) -> Array:
    """a / b. JAX's own derivative squares b, which overflows beyond 1e±19."""
    return _quotient(*jnp.broadcast_arrays(a, b))


@jax.custom_jvp
def _quotient(a: Elementwise, b: Elementwise) -> Elementwise:
    return a / b


@partial(_quotient.defjvp, symbolic_zeros=True)
def _quotient_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (a_dot, b_dot), value = tangents, _quotient(*primals)
    numerator = (a_dot if has_tangent(a_dot) else 0) - (value * b_dot if has_tangent(b_dot) else 0)
    return value, numerator / primals[1]


class LogRatio(NamedTuple):
    """log(a/b), and the terms of its series."""

    value: Elementwise
    is_close: Bool[Array, "*#shape"]  # ½ < a/b < 2
    s: Elementwise
    higher_terms: Elementwise  # 2·atanh(s) − 2s

    def compute_deviance(self, difference: Elementwise, b: Elementwise | float) -> Elementwise:
        """a − b − b·log(a/b) ≥ 0, from `difference` = a − b and `b` in any common unit."""
        close = difference * self.s - b * self.higher_terms
        return jnp.where(self.is_close, close, difference - b * self.value)


def expand_log_ratio(a: Elementwise, b: Elementwise, difference: Elementwise) -> LogRatio:
    """log(a/b) for positive normal numbers, in one division and no call to a logarithm.

    a/b = 2ᵏ·(1 + s)/(1 − s) with |s| < ⅓, so log(a/b) = k·log 2 + 2·atanh(s). `difference` is
    a − b, and may be more accurate than the rounded `a` and `b`.
    """
    info = jnp.finfo(a.dtype)
    integer = np.dtype(f"int{info.bits}").type
    a_bits, b_bits = (lax.bitcast_convert_type(lax.stop_gradient(x), integer) for x in (a, b))
    power = lax.div(a_bits - b_bits, integer(1 << info.nmant))  # k, rounded toward 0
    exponent_mask = integer(((1 << info.nexp) - 1) << info.nmant)
    scale_bits = exponent_mask - (b_bits & exponent_mask)  # a power of 2 that takes b to [2, 4)
    scale = lax.bitcast_convert_type(scale_bits, a.dtype)
    scaled_a = a * lax.bitcast_convert_type(scale_bits - (power << info.nmant), a.dtype)
    is_close, scaled_b = power == 0, b * scale
    s = jnp.where(is_close, difference * scale, scaled_a - scaled_b) / (scaled_a + scaled_b)
    higher_terms = _compute_atanh_remainder(s)
    value = power.astype(a.dtype) * math.log(2) + (2 * s + higher_terms)
    return LogRatio(value, is_close, s, higher_terms)


def _compute_atanh_remainder(s: Elementwise) -> Elementwise:
    """2·atanh(s) − 2s for |s| ≤ ⅓."""
    coefficients = [2 / (2 * k + 3) for k in range(16 if is_double(s) else 6)]
    # Two short chains of multiplications in place of one, since latency limits a CPU's loop.
    even, odd = (polynomial(jnp.square(s * s), coefficients[i::2]) for i in (0, 1))
    return s * (s * s) * (even + s * s * odd)


@define_jvps
def log1pexp(x: Elementwise) -> Linearization:
    """log(1 + eˣ) for x ≤ 0, where a series is several times faster than `jnp.log1p` on a CPU."""
    odds = jnp.exp(x)
    doubled = odds / (1 + odds / 2)  # 2s, where 1 + odds = (1 + s)/(1 − s)
    return doubled + _compute_atanh_remainder(doubled / 2), (lambda dot: odds / (1 + odds) * dot,)


def log_ratio(a: Elementwise, b: Elementwise) -> Elementwise:
    """log(a / b) for positive a and b, however close together or far apart."""
    dtype = jnp.result_type(a, b, float)
    return _log_ratio(*jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype)))


@jax.custom_jvp
def _log_ratio(a: Elementwise, b: Elementwise) -> Elementwise:
    tiny = jnp.finfo(a.dtype).tiny
    is_normal = (a >= tiny) & (b >= tiny) & (a < jnp.inf) & (b < jnp.inf)
    limit = lax.stop_gradient((a - b) * jnp.where((a < 0) | (b < 0), jnp.nan, jnp.inf))
    return jnp.where(is_normal, expand_log_ratio(a, b, a - b).value, limit)


@partial(_log_ratio.defjvp, symbolic_zeros=True)
def _log_ratio_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (a, b), (a_dot, b_dot) = primals, tangents
    tangent = (a_dot / a if has_tangent(a_dot) else 0) - (b_dot / b if has_tangent(b_dot) else 0)
    return _log_ratio(a, b), jnp.asarray(tangent)


def log_or_neg_inf(x: Elementwise) -> Elementwise:
    """log x for x ≥ 0, with a derivative of 0 at 0."""
    is_zero = x == 0
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1, x)))


def exprel_series(x: Elementwise) -> Elementwise:
    """(eˣ − 1)/x for |x| ≤ 1."""
    return polynomial(x, [1 / math.factorial(k) for k in range(1, 20 if is_double(x) else 11)])


def expm1(x: Elementwise) -> Elementwise:
    """eˣ − 1. Unlike `jnp.expm1`, it is nearly as fast as `exp` on a CPU, and lowers to Mosaic."""
    is_small = jnp.abs(x) < 1
    near = jnp.where(is_small, x, 0)
    return jnp.where(is_small, near * exprel_series(near), jnp.exp(x) - 1)


def exprel(x: Elementwise) -> Elementwise:
    """(eˣ − 1)/x, smooth through 0."""
    is_small = jnp.abs(x) < 1
    near, far = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    return jnp.where(is_small, exprel_series(near), (jnp.exp(far) - 1) / far)


def log1prel(x: Elementwise) -> Elementwise:
    """log(1 + x)/x, smooth through 0."""
    return 1 / exprel(jnp.log1p(x))


@define_jvps
def xmlog1p(x: Elementwise) -> Linearization:
    """x − log(1 + x) ≥ 0. Its own derivative compiles far faster than that of the series."""
    return expm1mx(jnp.log1p(x), x), (lambda dot: x / (1 + x) * dot,)


def deviance(a: Elementwise, b: Elementwise) -> Elementwise:
    """a·log(a/b) − a + b ≥ 0 for a, b ≥ 0: the KL between Poisson rates."""
    is_edge = (a == 0) | (b == 0)
    safe_a, safe_b = jnp.where(a == 0, 1, a), jnp.where(b == 0, 1, b)
    log_b_over_a = log_or_surrogate(safe_b / safe_a, jnp.log(safe_b) - jnp.log(safe_a))
    interior = deviance_from_difference(safe_a, safe_b - safe_a, log_b_over_a)
    return jnp.where(is_edge, jnp.where(a == 0, b, jnp.inf), interior)


def log_or_surrogate(x: Elementwise, surrogate: Elementwise) -> Elementwise:
    """log x, or `surrogate`, a sum of logs, where x is out of range. It gives the derivatives."""
    x = lax.stop_gradient(x)
    value = jnp.where((x > 1e-30) & (x < 1e30), jnp.log(x), lax.stop_gradient(surrogate))
    return with_derivative(value, surrogate)


def deviance_from_difference(
    a: Elementwise, difference: Elementwise, log_b_over_a: Elementwise
) -> Elementwise:
    """`deviance(a, b)` from b − a, and from log(b/a), which need not be accurate near 0."""
    is_close = (difference > -2 / 3 * a) & (difference / 2 < a)
    near = jnp.where(is_close, difference, 0)
    s = quotient(near / 2, a + near / 2)  # log(b/a) = 2·atanh(s), and |s| < ½
    series = polynomial(s * s, [1 / (2 * k + 3) for k in range(24 if is_double(s) else 10)])
    return jnp.where(is_close, near * s * (1 - s * (1 - s) * series), difference - a * log_b_over_a)


def weighted_expm1mx(weight: Elementwise, x: Elementwise, product: Elementwise) -> Elementwise:
    """weight·(eˣ − 1 − x), given product = weight·eˣ, which as a product could be 0·inf."""
    is_small = jnp.abs(x) < SERIES_RADIUS
    series = weight * expm1mx_series(jnp.where(is_small, x, 0))
    return jnp.where(is_small, series, product - weight * (1 + x))


def xlogy(x: Elementwise, y: Elementwise) -> Elementwise:
    """x·log y, with 0·log 0 = 0 and finite gradients at y = 0."""
    at_zero = jnp.where(x == 0, 0, jnp.where(x > 0, -jnp.inf, jnp.inf))
    return jnp.where(y == 0, at_zero, x * jnp.log(jnp.where(y == 0, 1, y)))


@jax.custom_jvp
def tanh(x: Elementwise) -> Elementwise:
    """tanh x, with a derivative that stays accurate where 1 − tanh² rounds to 0."""
    return jnp.tanh(x)


@tanh.defjvp
def _tanh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (x_dot,) = primals, tangents
    decay = jnp.exp(jnp.where(x > 0, -2 * x, 2 * x))
    return tanh(x), 4 * decay / jnp.square(1 + decay) * x_dot


def safe_sqrt(x: Elementwise) -> Elementwise:
    """√x, with a derivative of 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def clip_above(x: Elementwise, bound: Elementwise | float) -> Elementwise:
    """Clip a rounding error above `bound`, and keep the derivatives of `x`."""
    detached = lax.stop_gradient(x)
    is_over = detached > bound
    return jnp.where(is_over, lax.stop_gradient(bound) + (x - detached), x)


def clip_to_nonnegative(x: Elementwise) -> Elementwise:
    return 0 - clip_above(-x, 0.0)


def clip_to_unit_interval(x: Elementwise) -> Elementwise:
    return clip_above(clip_to_nonnegative(x), 1.0)


def weighted_sum(values: Array, weights: Array, axis: int | None = None) -> Array:
    """Σ weights·values, where a weight of 0 masks even an infinite or NaN value."""
    return (weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)).sum(axis)
