"""The remainder S of log Γ after the large terms of Stirling's formula cancel analytically.

    log Γ(a) = (a − ½)·log a − a + ½·log 2π + S(a),    S(a) ≈ 1/(12a)

At a = 1e6 log Γ is 1e7, and float32 rounds it by 1. Formulas written in S avoid that error.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfo._core.arrays import exceeds
from jaxinfo._core.numerics.derivatives import Linearization, define_jvps, with_derivative
from jaxinfo._core.numerics.special import (
    LOG_TWO_PI,
    Elementwise,
    expand_log_ratio,
    get_gauss_legendre,
    is_double,
    polynomial,
    quotient,
)

# S(a) = Σ cₖ / a^(2k + 1), from the Bernoulli numbers.
SERIES_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_MIN_UNROLLED_SIZE = 4096


def _get_series_start(a: Elementwise) -> int:
    return 12 if is_double(a) else 5


def _evaluate_series(order: int, a: Elementwise) -> Elementwise:
    """S or its derivative of this `order`, for a ≥ `_get_series_start(a)`."""
    coefficients = [
        c * float(np.prod([-(2 * k + 1 + i) for i in range(order)]))
        for k, c in enumerate(SERIES_COEFFICIENTS[: 7 if is_double(a) else 4])
    ]
    inverse = 1 / a
    return inverse ** (order + 1) * polynomial(inverse**2, coefficients)


def _sum_terms(
    term: Callable[..., Array], arrays: Sequence[Array], constants: Sequence[np.ndarray]
) -> Array:
    """Σᵢ term(*arrays, *(c[i] for c in constants)), for arrays of one shape."""
    like = arrays[0]
    if not exceeds(_MIN_UNROLLED_SIZE, like.size):  # slower to compile, but fuses into one pass
        rows = zip(*(c.tolist() for c in constants), strict=True)
        return reduce(operator.add, (term(*arrays, *row) for row in rows))
    # Of full rank, since a derivative rule is traced under the caller's promotion settings.
    columns = (c.astype(like.dtype).reshape((1,) * like.ndim + (-1,)) for c in constants)
    return term(*(x[..., None] for x in arrays), *columns).sum(-1)


def _compute_remainder_derivative(
    order: int, a: Elementwise, step: Callable[[Elementwise], Elementwise]
) -> Elementwise:
    """S or a derivative, by its series at large a and the recurrence `step` = S(x) − S(x + 1)."""
    shift = _get_series_start(a)
    is_small = a < shift
    series = _evaluate_series(order, jnp.where(is_small, a + shift, a))
    small = jnp.where(is_small, a, 1)
    steps = _sum_terms(lambda x, offset: step(x + offset), [small], [np.arange(shift)])
    return series + jnp.where(is_small, steps, 0)


@jax.custom_jvp
def remainder(a: Elementwise) -> Elementwise:
    """S(a)."""
    return _compute_remainder_derivative(0, a, lambda x: (x + 0.5) * jnp.log1p(1 / x) - 1)


@jax.custom_jvp
def remainder_derivative(a: Elementwise) -> Elementwise:
    """S′(a) = ψ(a) − log a + 1/(2a)."""
    return _compute_remainder_derivative(1, a, lambda x: jnp.log1p(1 / x) - 0.5 / x - 0.5 / (x + 1))


def remainder_curvature(a: Elementwise) -> Elementwise:
    """S″(a) = ψ′(a) − 1/a − 1/(2a²)."""
    return _compute_remainder_derivative(2, a, lambda x: 0.5 / jnp.square(x * (x + 1)))


@jax.custom_jvp
def log_gamma(a: Elementwise) -> Elementwise:
    """log Γ(a), with its zeros at 1 and 2 exact."""
    value = jax.lax.lgamma(a)
    return with_derivative(jnp.where((a == 1) | (a == 2), 0, value), value)


# These rules compile far faster than the derivatives of the formulas, or JAX's polygamma.
remainder.defjvps(lambda tangent, _, a: tangent * remainder_derivative(a))
remainder_derivative.defjvps(lambda tangent, _, a: tangent * remainder_curvature(a))
log_gamma.defjvps(lambda tangent, _, a: tangent * digamma(a))


def log_gamma_remainder(a: Elementwise) -> Elementwise:
    """log Γ(a) − a·log a + a."""
    return (LOG_TWO_PI - jnp.log(a)) / 2 + remainder(a)


def _compute_factorial_remainder(k: Array, compute_remainder: Callable[[Array], Array]) -> Array:
    positive = jnp.where(k == 0, 1, k)
    return jnp.where(k == 0, 0, (LOG_TWO_PI + jnp.log(positive)) / 2 + compute_remainder(positive))


def log_factorial_remainder(k: Elementwise) -> Elementwise:
    """log k! − k·log k + k, for k ≥ 0."""
    return _compute_factorial_remainder(k, remainder)


@jax.custom_jvp
def integer_remainder(k: Elementwise) -> Elementwise:
    """S(k) for integers k ≥ 1, with a table in place of a logarithm for each step."""
    value = _evaluate_series(0, k)
    for n in range(1, _get_series_start(k)):
        factor = math.factorial(n) / n**n * math.exp(n) / math.sqrt(2 * math.pi * n)
        value = jnp.where(k == n, math.log(factor), value)
    return value


integer_remainder.defjvps(lambda tangent, _, k: tangent * remainder_derivative(k))


def integer_log_factorial_remainder(k: Elementwise) -> Elementwise:
    """`log_factorial_remainder` of integers."""
    return _compute_factorial_remainder(k, integer_remainder)


def log_minus_digamma(a: Elementwise) -> Elementwise:
    """log a − ψ(a) > 0."""
    return 0.5 / a - remainder_derivative(a)


def digamma(a: Elementwise) -> Elementwise:
    """ψ(a)."""
    return jnp.log(a) - log_minus_digamma(a)


def gamma_negentropy(a: Elementwise) -> Elementwise:
    """The entropy of a normal minus that of a Gamma of equal variance: about 1/(3a)."""
    return 0.5 / a - remainder(a) + (a - 1) * remainder_derivative(a)


@define_jvps
def shape_divergence(a: Elementwise, b: Elementwise, delta: Elementwise) -> Linearization:
    """KL between Gammas of shapes a and b with equal means. `delta` is b − a, unrounded."""
    a, b, delta = jnp.broadcast_arrays(a, b, delta)
    ratio = expand_log_ratio(b, a, delta)
    near = jnp.where(ratio.is_close, delta, 0)
    nodes, weights = get_gauss_legendre(12 if is_double(a) else 6)

    def integrate_curvature(weights: np.ndarray) -> Array:
        """∫ w(t)·S″(a + t·delta) dt over [0, 1]: a Taylor remainder of S that does not cancel."""
        return _sum_terms(
            lambda a, near, node, weight: weight * remainder_curvature(a + near * node),
            [a, near],
            [nodes, weights],
        )

    def compute_b_derivative() -> Array:
        far = remainder_derivative(b) - remainder_derivative(a)
        close = near * integrate_curvature(weights)
        return quotient(quotient(delta, a), b) / 2 + jnp.where(ratio.is_close, close, far)

    close = near * (near * integrate_curvature(weights * (1 - nodes)))
    far = remainder(b) - remainder(a) - delta * remainder_derivative(a)
    return ratio.compute_deviance(delta / a, 1) / 2 + jnp.where(ratio.is_close, close, far), (
        lambda dot: -(quotient(quotient(delta, a), a) / 2 + delta * remainder_curvature(a)) * dot,
        lambda dot: compute_b_derivative() * dot,
        lambda dot: jnp.zeros_like(delta) * dot,  # its tangent is counted in those of `a` and `b`
    )
