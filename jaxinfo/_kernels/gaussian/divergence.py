"""The KL between centered Gaussians."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import matmul
from jaxinfo._core.numerics.special import Elementwise, expm1mx, log_ratio, quotient
from jaxinfo._kernels.gaussian.triangular import Factor, diagonal
from jaxinfo._kernels.gaussian.whitening import apply_elementwise


def _scale_divergence(p: Elementwise, q: Elementwise, lo: Elementwise) -> Elementwise:
    """(r² − 1)/2 − log r for r = p/q. Unlike `normal_divergence`, it adds `lo` to log r."""
    return expm1mx(2 * (log_ratio(p, q) + lo), jnp.square(quotient(p, q)) - 1) / 2


def factor_divergence(p: Factor, q: Factor) -> Float[Array, "*batch"]:
    """KL between centered Gaussians, as a sum of non-negative terms in L_q⁻¹(L_p − L_q)."""
    p_scale, q_scale = diagonal(p.tril), diagonal(q.tril)
    # Subtracting L_q changes only the diagonal. It adds accuracy, unless L_q's column dominates.
    difference = (p.tril - q.tril) + (p.lo - q.lo)
    columns = jnp.where((2 * p_scale > q_scale)[..., None, :], difference, p.tril)
    shear = jnp.tril(matmul(q.inverse, columns), -1)
    lo = jax.lax.stop_gradient(diagonal(p.lo) / p_scale - diagonal(q.lo) / q_scale)
    scale_terms = apply_elementwise(_scale_divergence, *jnp.broadcast_arrays(p_scale, q_scale, lo))
    return jnp.square(shear).sum((-2, -1)) / 2 + scale_terms.sum(-1)
