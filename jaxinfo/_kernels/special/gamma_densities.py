"""The log-densities of the Gamma, Beta and Dirichlet, which are sums of (a − 1)·log x − rate·x.

For a large shape a those terms cancel, so each is expanded about its mean a/rate. The mean and
the log-density there depend only on the parameters, and a point costs one `expand_log_ratio`.
A small shape keeps the textbook formula, which is the same expansion about 1 with a rate of 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import pad_rank
from jaxinfo._core.constraints import MIN_SUM_TOLERANCE
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.compensated import (
    hide_from_optimizer,
    product_difference,
    product_residual,
    two_difference,
)
from jaxinfo._core.numerics.derivatives import Linearization, define_jvps
from jaxinfo._core.numerics.special import (
    Elementwise,
    LogRatio,
    expand_log_ratio,
    is_double,
    log_ratio,
    polynomial,
    quotient,
)

# Below these, the textbook formula has the smaller error.
_MIN_CENTERED_SHAPE = 3
_MIN_CENTERED_TOTAL = 8


class _Term(NamedTuple):
    """(shape − 1)·log(x / reference) − rate·(x − reference)."""

    shape: Elementwise
    rate: Elementwise
    x: Elementwise
    difference: Elementwise  # x − reference, unrounded
    ratio: LogRatio  # of x to the reference
    is_near_mean: Bool[Array, "*#shape"]

    def compute_value(self) -> Elementwise:
        linear = self.rate * self.difference
        near = -self.ratio.compute_deviance(linear, self.shape) - self.ratio.value
        far = (self.shape - 1) * self.ratio.value - linear
        return jnp.where(self.is_near_mean, near, far)

    def compute_x_derivative(self) -> Elementwise:
        numerator = jnp.where(self.is_near_mean, -self.rate * self.difference - 1, self.shape - 1)
        return quotient(numerator, _replace_zero(self.x, 1)) - jnp.where(
            self.is_near_mean, 0, self.rate
        )


def _is_zero(x: Array) -> Array:
    return x < jnp.finfo(x.dtype).tiny


def _replace_zero(x: Array, placeholder: float | None = None) -> Array:
    """`x`, with `placeholder` or else the least normal number where it is below that number."""
    return jnp.where(_is_zero(x), placeholder or jnp.finfo(x.dtype).tiny, x)


def _expand_term(
    shape: Array, rate: Array, is_centered: Array, x: Array, reference: Array, difference: Array
) -> _Term:
    ratio = expand_log_ratio(_replace_zero(x), reference, difference)
    rate = jnp.where(is_centered, rate, 0)
    return _Term(shape, rate, x, difference, ratio, ratio.is_close & is_centered)


def _choose_reference(shape: Array, rate: Array, is_centered: Array) -> Array:
    return jnp.where(
        is_centered, _replace_zero(quotient(shape, jnp.where(is_centered, rate, 1))), 1
    )


def _subtract_mean(x: Array, shape: Array, rate: Array, is_centered: Array, hi: Array) -> Array:
    """x − shape/rate, unrounded, given `hi` from `_choose_reference`; x − 1 if not centered."""
    lo = jnp.where(is_centered, product_residual(shape, rate, hi) / lax.stop_gradient(rate), 0)
    return (x - hi) - hide_from_optimizer(lo)


def _compute_log_offset(shape: Array, rate: Array, is_centered: Array) -> Array:
    """log(rate·reference) − ψ(shape), the derivative in `shape` at the reference."""
    return stirling.log_minus_digamma(shape) + jnp.where(is_centered, 0, log_ratio(rate, shape))


def _apply_limit_at_zero(value: Array, shape: Array, x: Array) -> Array:
    """At 0 a density is 0 or infinite, unless the shape is 1."""
    return jnp.where(_is_zero(x) & (shape != 1), jnp.where(shape < 1, jnp.inf, -jnp.inf), value)


@define_jvps
def gamma_log_density(a: Elementwise, rate: Elementwise, x: Elementwise) -> Linearization:
    """The Gamma log-density; −inf where x is negative or infinite."""
    is_outside = (x < 0) | (x == jnp.inf)
    is_limit = is_outside | (_is_zero(x) & (a != 1))
    limit = jnp.where(~is_outside & (a < 1), jnp.inf, -jnp.inf)
    x = jnp.where(is_outside, 1, x)
    is_centered = (a >= _MIN_CENTERED_SHAPE) & (a / rate < jnp.finfo(a.dtype).max / 2)
    reference = _choose_reference(a, rate, is_centered)
    difference = _subtract_mean(x, a, rate, is_centered, reference)
    term = _expand_term(a, rate, is_centered, x, reference, difference)
    at_reference = jnp.where(
        is_centered,
        -stirling.log_gamma_remainder(a) - jnp.log(reference),
        a * jnp.log(rate) - stirling.log_gamma(a),
    )
    linear_rate = jnp.where(is_centered, 0, rate)
    value = at_reference + term.compute_value() - linear_rate * x

    def mask(derivative: Array) -> Array:
        # Masked here and not by the caller, whose masked cotangent would be one more array.
        return jnp.where(is_limit, 0, derivative)

    return jnp.where(is_limit, limit, value), (
        lambda dot: mask(term.ratio.value + _compute_log_offset(a, rate, is_centered)) * dot,
        lambda dot: mask(jnp.where(is_centered, -difference, quotient(a, rate) - x)) * dot,
        lambda dot: mask(term.compute_x_derivative() - linear_rate) * dot,
    )


def compute_beta_residual(a: Elementwise, b: Elementwise, x: Elementwise) -> Elementwise:
    """a − (a + b)·x, unrounded."""
    hi, lo = two_difference(*lax.optimization_barrier((jnp.ones_like(x), x)))
    return product_difference(a, hi, b, x) + a * lo


def beta_log_density(a: Elementwise, b: Elementwise, x: Elementwise) -> Elementwise:
    """The Beta log-density for x in [0, 1], without the Dirichlet's slow axis of two classes."""
    return _apply_limit_at_zero(_apply_limit_at_zero(_beta_log_density(a, b, x), a, x), b, 1 - x)


@define_jvps
def _beta_log_density(a: Array, b: Array, x: Array) -> Linearization:
    total = a + b
    is_centered = total >= _MIN_CENTERED_TOTAL
    mean, complement = (_choose_reference(shape, total, is_centered) for shape in (a, b))
    lo = lax.stop_gradient(jnp.where(is_centered, compute_beta_residual(a, b, mean) / total, 0))
    difference = (x - mean) - hide_from_optimizer(lo)
    first = _expand_term(a, total, is_centered, x, mean, difference)
    second = _expand_term(
        b, total, is_centered, 1 - x, complement, -jnp.where(is_centered, difference, x)
    )
    at_reference = _compute_log_gamma(total, is_centered) - sum(
        _compute_log_gamma(shape, is_centered) + jnp.log(reference)
        for shape, reference in ((a, mean), (b, complement))
    )
    return at_reference + (first.compute_value() + second.compute_value()), (
        lambda dot: _compute_shape_derivative(first, total, is_centered) * dot,
        lambda dot: _compute_shape_derivative(second, total, is_centered) * dot,
        lambda dot: (first.compute_x_derivative() - second.compute_x_derivative()) * dot,
    )


def _compute_log_gamma(shape: Array, is_centered: Array) -> Array:
    """log Γ(shape), minus the terms that centering has canceled."""
    small = jnp.where(is_centered, 1, shape)
    return jnp.where(is_centered, stirling.log_gamma_remainder(shape), stirling.log_gamma(small))


def _compute_shape_derivative(term: _Term, total: Array, is_centered: Array) -> Array:
    """log x − ψ(shape) + ψ(total)."""
    offset = _compute_log_offset(term.shape, total, is_centered)
    return term.ratio.value + (offset - stirling.log_minus_digamma(total))


@define_jvps
def dirichlet_log_density(
    a: Float[Array, "*#points classes"], x: Float[Array, "*#points classes"]
) -> Linearization:
    """The Dirichlet log-density at x / Σx; −inf where x is off the simplex."""
    ndim = max(a.ndim, x.ndim)

    def transpose(array: Array) -> Array:
        """A few classes cannot fill a vector register, so the points take the minor axis."""
        return jnp.moveaxis(pad_rank(array, ndim), -1, 0)

    a, x = transpose(a), transpose(x)
    class_count, total = a.shape[0], a.sum(0, keepdims=True)
    is_centered = total >= _MIN_CENTERED_TOTAL
    reference = _choose_reference(a, total, is_centered)
    clipped = jnp.where(x < 0, 2, jnp.where(x > 2, 2, x))  # finite, and still off the simplex
    difference = _subtract_mean(clipped, a, total, is_centered, reference)
    term = _expand_term(a, total, is_centered, clipped, reference, difference)
    terms = _apply_limit_at_zero(term.compute_value(), a, x).sum(0, keepdims=True)
    sum_error = jnp.where(is_centered, difference, clipped).sum(0, keepdims=True)
    sum_error -= jnp.where(is_centered, 0, 1)  # Σx − 1
    is_outside = jnp.abs(sum_error) > MIN_SUM_TOLERANCE
    sum_error = jnp.where(is_outside, 0, sum_error)
    coefficients = [(-1) ** k / k for k in range(2, 10 if is_double(x) else 6)]
    log1p_remainder = sum_error * sum_error * polynomial(sum_error, coefficients)
    log_sum, weight = sum_error - log1p_remainder, class_count - jnp.where(is_centered, 0, total)
    at_reference = _compute_log_gamma(total, is_centered) - (
        _compute_log_gamma(a, is_centered) + jnp.log(reference)
    ).sum(0, keepdims=True)
    value = at_reference + (terms + term.rate * log1p_remainder + weight * log_sum)
    # A coordinate at which the density is 0 overrides one at which it is infinite.
    is_impossible = is_outside | (jnp.isnan(terms) & ~jnp.isnan(sum_error))
    value = jnp.where(is_impossible, -jnp.inf, value)

    def contract(derivative: Array, dot: Array) -> Array:
        return (jnp.where(jnp.isinf(value), 0, derivative) * transpose(dot)).sum(0)

    return value[0], (
        lambda dot: contract(_compute_shape_derivative(term, total, is_centered) - log_sum, dot),
        lambda dot: contract(
            term.compute_x_derivative() + (term.rate * sum_error + weight) / (1 + sum_error), dot
        ),
    )
