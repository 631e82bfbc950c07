"""Gamma samples by the method of Marsaglia and Tsang (2000), as logarithms that cannot underflow.

Each round of proposals is one array. `jax.random.gamma` splits keys for each sample, which takes
most of its time, and its acceptance test cancels at large concentrations.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxinfo._core.arrays import Shape, pad_rank
from jaxinfo._core.numerics.derivatives import Linearization, define_jvps
from jaxinfo._core.numerics.special import Elementwise, expm1mx, is_double
from jaxinfo._kernels.special.rejection import rejection_sample


def sample_log_gamma(key: PRNGKeyArray, concentration: Array, shape: Shape) -> Array:
    """log(G / concentration) for G ~ Gamma(concentration, 1), differentiably."""
    a, (key, boost_key) = pad_rank(concentration, len(shape)), jax.random.split(key)
    is_boosted = a < 1  # G(a) = G(a + 1)·U^(1/a)
    boosted = a + is_boosted.astype(a.dtype)
    log_cube = _attach_derivative(boosted, _sample_log_cube(key, lax.stop_gradient(boosted), shape))
    small = jnp.where(is_boosted, a, 1)
    log_boost = -jax.random.exponential(boost_key, shape, a.dtype) / small
    return log_cube + jnp.where(
        is_boosted,
        log_boost + jnp.log(small + 2 / 3) - jnp.log(small),
        jnp.log1p(-1 / (3 * boosted)),
    )


def _sample_log_cube(key: PRNGKeyArray, a: Elementwise, shape: Shape) -> Elementwise:
    """log(G / d) for G ~ Gamma(a, 1), where a ≥ 1 and d = a − ⅓."""
    d = a - 1 / 3

    def propose(key: PRNGKeyArray) -> tuple[Array, Array]:
        normal_key, threshold_key = jax.random.split(key)
        z = jax.random.normal(normal_key, shape, a.dtype)
        log_cube = 3 * jnp.log1p(z * (lax.rsqrt(d) / 3))  # NaN, and so rejected, below −1
        log_acceptance = z * z / 2 - d * expm1mx(log_cube)
        return log_cube, jax.random.uniform(threshold_key, shape, a.dtype) < jnp.exp(log_acceptance)

    return rejection_sample(key, propose, jnp.broadcast_to((d > 0) & (d < jnp.inf), shape), a.dtype)


@define_jvps
def _attach_derivative(a: Elementwise, log_cube: Elementwise) -> Linearization:
    """`log_cube`, with its derivative in `a` at a fixed quantile."""

    def apply_derivative(dot: Array) -> Array:
        # At a large `a` the incomplete gamma function's series is slow and inaccurate. There almost
        # every proposal is accepted, so the normal variate is held fixed in place of the quantile.
        is_large, d = a > (1e7 if is_double(a) else 300), a - 1 / 3
        small = jnp.where(is_large, 1, a) * jnp.ones_like(log_cube)
        sample = jnp.where(is_large, 1, d * jnp.exp(log_cube))
        implicit = lax.random_gamma_grad(small, sample) / sample - 1 / d
        return jnp.where(is_large, 1.5 * jnp.expm1(-log_cube / 3) / d, implicit) * dot

    return log_cube, (apply_derivative, lambda dot: dot)
