"""The parts of ∫p and ∫p·f outside the range of the dtype, in a tail or at a singular endpoint.

There p is a power of the distance r. The function f, a difference of log-densities, is a quadratic
in log r, or else a power of r itself. All of these are fitted to a probe: see `panels.Panels`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo._core.numerics.special import expm1mx, log_ratio
from jaxinfo._kernels.quadrature.panels import NODES

Probes = Float[Array, "probes nodes"]  # ordered toward the extrapolated end
PerProbe = Float[Array, " probes"]

_MIN_LOG_MASS = -1e3  # below it, rounding error dominates the fitted slope


class Remainder(NamedTuple):
    mass: Scalar  # of ∫p
    total: Scalar  # of ∫p·f
    error: Scalar  # of the total
    nonnegative_total: Scalar  # the magnitude of ∫p·(e⁻ᶠ − 1 + f)
    diverges: Bool[Array, ""]


def _fit_polynomial(values: Probes, degree: int) -> tuple[Float[Array, "powers probes"], PerProbe]:
    """Return least-squares coefficients for the probe mapped to [−1, 0], and the max residual."""
    design = np.vander(NODES - 1, degree + 1, increasing=True)
    differences = (values - values[:, -1:]).T
    coefficients = matmul(np.linalg.pinv(design).astype(values.dtype), differences)
    residual = jnp.abs(matmul(design.astype(values.dtype), coefficients) - differences).max(0)
    return coefficients.at[0].add(values[:, -1]), lax.stop_gradient(residual)


def _integrate_power_law(
    log_values: Probes, span: PerProbe, is_active: Array
) -> tuple[Array, Array, Array, Array]:
    """Return ∫ exp(log_values) d(log r) past the probe, its relative error, decay, divergence."""
    is_active &= log_values[:, -1] > _MIN_LOG_MASS
    log_values = jnp.where(is_active[:, None], jnp.maximum(log_values, 10 * _MIN_LOG_MASS), 0)
    (end, slope), residual = _fit_polynomial(log_values, 1)
    eps = jnp.finfo(log_values.dtype).eps
    is_linear = residual < 1e-3
    end_slope = (log_values[:, -1] - log_values[:, -3]) / (1 - NODES[-3].item())
    decay = -jnp.where(is_linear, slope, end_slope) / span
    is_decaying = decay > 100 * eps
    decay = jnp.where(is_decaying, decay, 1)
    integral = jnp.where(
        is_active & is_decaying, jnp.exp(jnp.where(is_linear, end, log_values[:, -1])) / decay, 0
    )
    relative_error = 2 * (residual + 16 * eps) * (1 + 1 / (decay * span))
    return integral, jnp.where(is_linear, relative_error, 1), decay, is_active & ~is_decaying


def extrapolate_remainder(
    distances: Probes, log_p: Probes, f: Probes, residual_mass: Scalar
) -> Remainder:
    """Integrate past the probes. `residual_mass` is 1 minus the mass of the panels."""
    span = jnp.abs(log_ratio(distances[:, -1], distances[:, 0]))
    is_active, span = span > 0, jnp.where(span > 0, span, 1)
    log_masses = log_p + jnp.log(distances)
    mass, relative_error, decay, _ = _integrate_power_law(log_masses, span, is_active)

    magnitudes = jnp.abs(f)
    log_magnitudes = jnp.log(jnp.where(magnitudes > 1, magnitudes, 1))
    first, last = magnitudes[:, 0], magnitudes[:, -1]
    is_steep = (last > 10 * first) & (last > 1e3)
    polynomial_part = jnp.where(is_steep[:, None], 0, f)
    linear, linear_residual = _fit_polynomial(polynomial_part, 1)
    quadratic, quadratic_residual = _fit_polynomial(polynomial_part, 2)
    # Prefer the line, since extrapolation amplifies curvature that is only rounding error.
    is_linear = linear_residual < 3 * quadratic_residual
    value, slope, curvature = jnp.where(is_linear, jnp.pad(linear, ((0, 1), (0, 0))), quadratic)
    residual = jnp.where(is_linear, linear_residual, quadratic_residual)
    power_residual = _fit_polynomial(log_magnitudes, 1)[1] * last
    is_power = is_steep | ((last > 1.2 * first + 1) & (power_residual < residual))

    # If `residual_mass` is large, normalization gives the decay more accurately than the slope.
    is_renormalized = (residual_mass > 0.1) & (jnp.abs(mass.sum() - residual_mass) < 5e-4)
    factor = jnp.where(is_renormalized, residual_mass, 1)
    factor /= jnp.where(is_renormalized, mass.sum(), 1)
    mass, decay_length = mass * factor, factor / (decay * span)
    mean = value + decay_length * (slope + 2 * decay_length * curvature)
    growth = jnp.abs(slope) + 3 * decay_length * jnp.abs(curvature)
    sensitivity = jnp.abs(value) + 2 * decay_length * growth
    fit_error = 2 * residual * (1 + 2 * decay_length) ** jnp.where(is_linear, 1, 2)
    mean_error = relative_error * sensitivity + fit_error
    integral, integral_error, _, diverges = _integrate_power_law(
        log_masses + log_magnitudes, span, is_active & is_power
    )
    return Remainder(
        mass.sum(),
        jnp.where(is_power, jnp.sign(f[:, -1]) * integral, mass * mean).sum(),
        jnp.where(is_power, integral * integral_error, mass * mean_error).sum(),
        (integral + 2 * mass * expm1mx(jnp.clip(-mean, max=30))).sum(),
        (diverges & (f[:, -1] > 0)).any(),
    )
