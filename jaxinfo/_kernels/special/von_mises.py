"""Integrals of exp(−κ·(1 − cos θ)), by one Gauss–Legendre rule where it is not negligible.

Formulas in Bessel functions are equivalent, but they and their derivatives cancel at large κ.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core.arrays import Shape, pad_rank
from jaxinfo._core.numerics.compensated import hide_from_optimizer, two_difference
from jaxinfo._core.numerics.derivatives import with_derivative
from jaxinfo._core.numerics.special import (
    Elementwise,
    expm1mx,
    is_double,
    log_or_neg_inf,
    polynomial,
)
from jaxinfo._core.pytrees.record import Record
from jaxinfo._core.tracing.jit import preserve_jvp_rules, standard_promotion
from jaxinfo._kernels.quadrature.rules import make_gauss_legendre
from jaxinfo._kernels.special.rejection import rejection_sample

Nodes = Float[Array, "nodes *#shape"]


def versine(angle: Array) -> Array:
    """1 − cos."""
    return 2 * jnp.square(jnp.sin(angle / 2))


def _compute_versine_between(x: Array, y: Array) -> Array:
    """`versine(angle_between(x, y))`, without its arctangent, which a CPU does not vectorize."""
    hi, lo = two_difference(x, y)
    # The half-angle is hi/2 + lo/2, or x/2 − y/2 if `lo` is too large for its series.
    is_small, square = jnp.abs(lo) < 0.5, jnp.square(lo / 2)
    orders = range(7 if is_double(hi) else 4)
    cosine, sinc = (
        polynomial(square, [(-1) ** k / math.factorial(2 * k + i) for k in orders]) for i in (0, 1)
    )
    first = jnp.where(is_small, hi, x) / 2
    cosine = jnp.where(is_small, cosine, jnp.cos(y / 2))
    sine = jnp.where(is_small, sinc * lo / 2, -jnp.sin(y / 2))
    half_sine = jnp.sin(first) * cosine + jnp.cos(first) * sine
    return 2 * jnp.square(half_sine)


def angle_between(x: Array, y: Array) -> Array:
    """x − y, reduced to about [−π, π] at full precision, however many periods apart they are."""
    hi, lo = two_difference(x, y)
    reduced = jnp.where(jnp.abs(hi) <= math.pi, hi, jnp.arctan2(jnp.sin(hi), jnp.cos(hi)))
    return with_derivative(reduced + lo, hi)


class Arc(Record):
    """A quadrature over an arc of decreasing density. `area` is relative to its first density."""

    angles: Nodes
    weights: Nodes
    area: Elementwise

    def mean(self, values: Nodes) -> Elementwise:
        return (self.weights * values).sum(0)


def build_arc(
    kappa: Elementwise, start: Array | float = 0.0, max_length: Array | float = math.pi
) -> Arc:
    """The arc from `start` to `start + max_length`, both within [0, π]."""
    node_count, max_log_decay = (56, 80) if is_double(kappa) else (24, 36)
    kappa, start, max_length = jnp.broadcast_arrays(
        kappa, *(jnp.asarray(x, kappa.dtype) for x in (start, max_length))
    )
    haversine = (versine(start) + max_log_decay / kappa) / 2
    cutoff = jnp.maximum(
        2 * jnp.arcsin(jnp.sqrt(jnp.minimum(haversine, 1))) - start, max_log_decay / kappa
    )
    length = jnp.where(
        (haversine < 1) & (cutoff < max_length), lax.stop_gradient(cutoff), max_length
    )
    nodes, weights = make_gauss_legendre(node_count, kappa)
    step, start = nodes * length[None], start[None]
    masses = weights * jnp.exp(-2 * kappa[None] * jnp.sin(step / 2) * jnp.sin(start + step / 2))
    total = masses.sum(0)
    return Arc(start + step, masses / total[None], total * length)


@jax.custom_jvp
def log_scaled_normalizer(kappa: Elementwise) -> Elementwise:
    """log(2π·I₀(κ)) − κ, which is −log of the density at its peak."""
    return jnp.log(2 * math.pi * lax.bessel_i0e(kappa))


log_scaled_normalizer.defjvps(lambda tangent, _, kappa: -mean_versine(kappa) * tangent)


@jax.custom_jvp
def _multiply_stored(kappa: Elementwise, versine: Elementwise) -> Elementwise:
    return kappa * versine


@_multiply_stored.defjvp
def _multiply_stored_jvp(
    primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    # Without the barrier, XLA computes the sines once for the value and again for the gradient.
    kappa, versine = primals[0], hide_from_optimizer(primals[1])
    with standard_promotion():
        return kappa * versine, tangents[0] * versine + kappa * tangents[1]


def log_density(kappa: Elementwise, loc: Elementwise, x: Elementwise) -> Elementwise:
    return -_multiply_stored(kappa, _compute_versine_between(x, loc)) - log_scaled_normalizer(kappa)


def log_mass(kappa: Elementwise, loc: Elementwise, low: Elementwise, high: Elementwise) -> Array:
    """The log mass of at most one period, split at mode and antimode into three monotone arcs."""
    loc, low, high = jnp.broadcast_arrays(loc, low, high)
    start_angle = lax.stop_gradient(angle_between(low, loc))
    split_point = lax.stop_gradient(low) + (jnp.where(start_angle < 0, 0, math.pi) - start_angle)
    edges = jnp.stack(
        [low, *(jnp.where(x < high, x, high) for x in (split_point, split_point + math.pi)), high]
    )
    is_decreasing = jnp.stack([start_angle >= 0, start_angle < 0, start_angle >= 0])
    starts = angle_between(jnp.where(is_decreasing, edges[:-1], edges[1:]), loc[None])
    areas = build_arc(kappa, jnp.where(is_decreasing, starts, -starts), edges[1:] - edges[:-1]).area
    log_densities = -kappa * versine(starts)
    max_log_density = lax.stop_gradient(log_densities.max(0))
    total = (areas * jnp.exp(log_densities - max_log_density)).sum(0)
    # A bound at ±π was rounded, which matters to a small tail next to it.
    pi = np.asarray(math.pi, low.dtype)
    bound_count = ((low == -pi).astype(low.dtype) + (high == pi)) * (low < high)
    at_bound = -kappa * versine(angle_between(jnp.asarray(pi), loc)) - max_log_density
    total += bound_count * math.sin(pi) * jnp.exp(jnp.minimum(at_bound, 1))
    return max_log_density + log_or_neg_inf(total) - log_scaled_normalizer(kappa)


def _compute_mean_cosine(kappa: Elementwise) -> tuple[Elementwise, Elementwise]:
    """I₁(κ)/I₀(κ) and 1 minus that, by Perron's continued fraction, in which nothing cancels."""
    # κ = w/r, with both at most 1, so that no term overflows.
    r = lax.stop_gradient(1 / (1 + kappa))
    w = kappa * r
    t = jnp.zeros_like(kappa)
    for k in range(48 if is_double(kappa) else 22, 0, -1):
        t = (2 * k + 1) * w / ((k + 2 - t) * r + 2 * w)
    total = (2 - t) * r + w
    complement = (2 - t) * r / total
    return jnp.where(kappa < 1, w / total, 1 - complement), complement


def mean_cosine(kappa: Elementwise) -> Elementwise:
    return _compute_mean_cosine(kappa)[0]


def mean_versine(kappa: Elementwise) -> Elementwise:
    return _compute_mean_cosine(kappa)[1]


def concentration_divergence(a: Elementwise, b: Elementwise) -> Elementwise:
    """KL between the concentrations a and b about one direction."""
    a, b = jnp.broadcast_arrays(a, b)
    half_arc, versine_mean = build_arc(a), mean_versine(a)
    is_close = jnp.abs(a - b) < 1 + a / 2
    tilt = jnp.where(is_close, a - b, 0)[None] * (versine(half_arc.angles) - versine_mean[None])
    far = jnp.log(build_arc(b).area / half_arc.area) + (b - a) * versine_mean
    return jnp.where(is_close, jnp.log1p(half_arc.mean(expm1mx(tilt))), far)


def solve_concentration(cosine: Elementwise, versine_mean: Elementwise) -> Elementwise:
    """The κ with this `mean_cosine`, and `mean_versine` = 1 − cosine, by Newton's method."""

    def log_odds(log_kappa: Array) -> Array:  # nearly linear
        return jnp.log(mean_cosine(jnp.exp(log_kappa))) - jnp.log(mean_versine(jnp.exp(log_kappa)))

    def newton_step(_: int, log_kappa: Array) -> Array:
        value, derivative = jax.jvp(log_odds, (log_kappa,), (jnp.ones_like(log_kappa),))
        return log_kappa + (target - value) / derivative

    target = jnp.log(cosine) - jnp.log(versine_mean)
    return jnp.exp(lax.fori_loop(0, 6, newton_step, target))


def sample(key: PRNGKeyArray, kappa: Elementwise, shape: Shape) -> Array:
    """Angles in (−π, π), under a wrapped Cauchy envelope (Best and Fisher 1979)."""
    detached = jnp.broadcast_to(lax.stop_gradient(kappa), shape)
    level = (1 + 1 / (2 * detached + jnp.hypot(1, 2 * detached))) / 2
    envelope_scale = lax.rsqrt(1 + 2 * detached / level)

    def propose(key: PRNGKeyArray) -> tuple[Array, Array]:
        u, v = jax.random.uniform(key, (2, *shape), kappa.dtype)
        angle = 2 * jnp.arctan(envelope_scale * jnp.tan(math.pi * (u - 0.5)))
        c = level + detached * versine(angle)
        return angle, v < c * jnp.exp(1 - c)

    angles = rejection_sample(key, propose, detached > 0, kappa.dtype)
    return preserve_jvp_rules(_reparameterize)(angles, pad_rank(kappa, angles.ndim))


@jax.custom_jvp
def _reparameterize(angle: Elementwise, kappa: Elementwise) -> Elementwise:
    """A sample, implicitly reparameterized in κ at a fixed CDF (Figurnov et al. 2018)."""
    return angle


@_reparameterize.defjvp
def _reparameterize_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    angle, kappa = _reparameterize(*primals), primals[1]
    tail_arc = build_arc(kappa, jnp.abs(angle), math.pi - jnp.abs(angle))
    derivative = tail_arc.area * (mean_versine(kappa) - tail_arc.mean(versine(tail_arc.angles)))
    return angle, jnp.sign(angle) * derivative * tangents[1]
