"""Expectations under a normal of functions with curvature only near 0, such as tanh."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._kernels.quadrature.rules import make_gauss_legendre

_RADIUS = 9.0  # in standard deviations
_BREAKPOINTS = -40.0, -8.0, 0.0, 8.0, 40.0  # where the panels meet


def compute_normal_expectation(
    function: Callable[[Array], Array], loc: Float[Array, "*batch"], scale: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Return E[function(X)], by Gauss–Legendre panels that resolve the normal and `function`.

    The argument of `function` has two leading axes of nodes.
    """
    inner_edges = [jnp.clip((point - loc) / scale, -_RADIUS, _RADIUS) for point in _BREAKPOINTS]
    radius = jnp.full_like(loc, _RADIUS)
    edges = lax.stop_gradient(jnp.stack([-radius, *inner_edges, radius]))
    widths = jnp.diff(edges, axis=0)
    nodes, weights = make_gauss_legendre(48 if loc.dtype.itemsize == 8 else 32, widths)
    z = edges[:-1] + widths * nodes
    masses = widths * weights * jnp.exp(-jnp.square(z) / 2)
    return (masses * function(loc + scale * z)).sum((0, 1)) / masses.sum((0, 1))
