"""Compensated arithmetic, for differences of nearly equal numbers.

A result is a pair (hi, lo): the rounded value, which carries the derivative, and its rounding
error. Only exact products are formed, so fused multiply-adds change nothing.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import matmul
from jaxinfo._core.numerics.derivatives import with_derivative, with_tangent_of
from jaxinfo._core.numerics.special import (
    Elementwise,
    expand_log_ratio,
    is_double,
    log_ratio,
    polynomial,
)

Pair = tuple[Elementwise, Elementwise]


@jax.custom_jvp
def hide_from_optimizer(x: Array) -> Array:
    """A barrier against XLA reassociating sums around a constant. The tangent has no barrier."""
    return lax.optimization_barrier(x)


hide_from_optimizer.defjvp(lambda primals, tangents: (hide_from_optimizer(*primals), tangents[0]))


def two_difference(a: Elementwise, b: Elementwise) -> Pair:
    """a − b, exactly (Knuth's two-sum)."""
    hi = a - b
    minus_b = hi - a
    return hi, lax.stop_gradient((a - (hi - minus_b)) - (b + minus_b))


def _split_mantissa(x: Elementwise) -> Pair:
    """Split x into hi + lo, each with half of the mantissa bits, so that products are exact."""
    info = jnp.finfo(x.dtype)
    unit = 1 << (info.nmant // 2 + 1)
    # Rounded as an integer: `reduce_precision` takes several times as many instructions.
    bits = lax.bitcast_convert_type(x, f"int{info.bits}")
    hi = lax.bitcast_convert_type((bits + unit // 2) & -unit, x.dtype)
    return hi, x - hi


def product_residual(c: Elementwise, a: Elementwise, b: Elementwise) -> Elementwise:
    """c − a·b, where the two nearly cancel. It has no derivative."""
    c, a, b = lax.stop_gradient((c, a, b))
    (a_hi, a_lo), (b_hi, b_lo) = _split_mantissa(a), _split_mantissa(b)
    return c - a_hi * b_hi - a_hi * b_lo - a_lo * b_hi - a_lo * b_lo


def product_difference(a: Array, b: Array, c: Array, d: Array) -> Array:
    """a·b − c·d, accurate even where the two nearly cancel."""
    (a1, a2), (b1, b2), (c1, c2), (d1, d2) = map(_split_mantissa, lax.stop_gradient((a, b, c, d)))
    exact = (a1 * b1 - c1 * d1) + ((a1 * b2 - c1 * d2) + (a2 * b1 - c2 * d1)) + (a2 * b2 - c2 * d2)
    return with_derivative(exact, a * b - c * d)


def log_cross_ratio(a: Array, b: Array, c: Array, d: Array) -> Array:
    """log(a·b / (c·d)) for positive numbers, accurate even where it is nearly 0."""
    surrogate = log_ratio(a, c) + log_ratio(b, d)
    # Products of the mantissas are in range, also after an exact scaling by up to 2^±4.
    (a, a_power), (b, b_power), (c, c_power), (d, d_power) = (
        split_exponent(lax.stop_gradient(x)) for x in (a, b, c, d)
    )
    power = a_power + b_power - c_power - d_power
    applied_power = jnp.clip(power, -4, 4)
    a = a * (1 << (applied_power + 4)).astype(a.dtype) / 16
    value = expand_log_ratio(a * b, c * d, product_difference(a, b, c, d)).value
    return with_tangent_of(value + (power - applied_power).astype(a.dtype) * math.log(2), surrogate)


def split_exponent(x: Array) -> tuple[Array, Array]:
    """`frexp` for normal positive numbers, in two integer operations."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, jnp.int64 if is_double(x) else jnp.int32)
    power = (bits >> info.nmant) - (info.maxexp - 2)
    return lax.bitcast_convert_type(bits - (power << info.nmant), x.dtype), power


def next_power_of_two(x: Elementwise) -> Elementwise:
    """The next power of 2 above x, by which rescaling is exact."""
    power = split_exponent(lax.stop_gradient(x))[1]
    info = jnp.finfo(x.dtype)
    exponent = jnp.minimum(power, info.maxexp - 1) + (info.maxexp - 1)
    return lax.bitcast_convert_type(exponent << info.nmant, x.dtype)


def two_log(x: Elementwise) -> Pair:
    """log x for x > 0, with an absolute error some hundred times below the type's epsilon."""
    mantissa, exponent = split_exponent(lax.stop_gradient(x))
    is_small = mantissa < math.sqrt(0.5)
    mantissa = jnp.where(is_small, 2 * mantissa, mantissa)
    power = jnp.where(is_small, exponent - 1, exponent).astype(x.dtype)
    # log m = 2·atanh(s) with s = (m − 1)/(m + 1). Only the first term needs a lo part.
    offset = mantissa - 1
    s = _split_mantissa(offset / (mantissa + 1))[0]
    s_lo = product_residual(offset - 2 * s, s, offset) / (mantissa + 1)
    square = s * s
    term_count = 13 if is_double(x) else 6
    higher = s * square * polynomial(square, [1 / (2 * k + 3) for k in range(term_count)])
    derivative = 1 / (1 - s * (s + s_lo))
    # log 2 in three parts, the first two short enough to multiply exactly.
    parts = 0.693359375, -2.1219253540039062e-4, -1.904654299957768e-9
    hi = jnp.log(x)
    first, first_lo = two_difference(power * parts[0], lax.stop_gradient(hi))
    leading = first + 2 * s + power * parts[1]
    return hi, leading + 2 * (higher + s_lo * derivative) + (first_lo + power * parts[2])


def matmul_residual(
    c: Float[Array, "*batch n n"], a: Float[Array, "*batch n n"], b: Float[Array, "*batch n n"]
) -> Float[Array, "*batch n n"]:
    """c − a @ b, where the two nearly cancel (Ozaki's splitting). It has no derivative."""
    c, a, b = lax.stop_gradient((c, a, b))
    bits = (jnp.finfo(a.dtype).nmant - math.ceil(math.log2(a.shape[-1]))) // 2

    def split_slices(x: Array, axis: int) -> tuple[Array, Array, Array]:
        # Entries on one coarse grid have products that sum without rounding.
        max_abs = jnp.abs(x).max(axis, keepdims=True)
        step = next_power_of_two(max_abs) / 2**bits
        first = jnp.round(x / step) * step
        step = step / 2**bits
        second = jnp.round((x - first) / step) * step
        return first, second, x - first - second

    (a1, a2, a3), (b1, b2, b3) = split_slices(a, -1), split_slices(b, -2)
    small = matmul(a1, b3) + matmul(a2, b - b1) + matmul(a3, b)
    return c - matmul(a1, b1) - (matmul(a1, b2) + matmul(a2, b1)) - small
