"""Nodes and weights of fixed quadrature rules, along a new first axis."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import add_axes
from jaxinfo._core.numerics.special import get_gauss_legendre, is_double, log_or_neg_inf, log_ratio

NodesAndWeights = tuple[Float[Array, "..."], Float[Array, "..."]]


def _to_rule(nodes: np.ndarray, weights: np.ndarray, like: Array) -> NodesAndWeights:
    rule = add_axes(jnp.asarray(np.stack([nodes, weights]), like.dtype), like.ndim)
    return rule[0], rule[1]


def make_gauss_legendre(node_count: int, like: Array) -> NodesAndWeights:
    """Return the Gauss–Legendre rule on [0, 1], in the dtype of `like` and broadcastable to it."""
    return _to_rule(*get_gauss_legendre(node_count), like)


def make_tanh_sinh(like: Array) -> NodesAndWeights:
    """Return the tanh-sinh rule on [0, 1], with enough nodes for the dtype of `like`."""
    spacing, max_t = (0.03, 3.3) if is_double(like) else (0.1, 2.7)
    t = np.arange(-max_t, max_t + spacing / 2, spacing)
    nodes = 1 / (1 + np.exp(-np.pi * np.sinh(t)))
    return _to_rule(nodes, spacing * np.pi * np.cosh(t) * nodes * nodes[::-1], like)


def make_integer_rule(edges: Float[Array, "edges *batch"]) -> NodesAndWeights:
    """Return four integers in each (edges[i], edges[i + 1]], weighted to sum a cubic exactly."""
    first, last, size = edges[:-1] + 1, edges[1:], jnp.maximum(jnp.diff(edges, axis=0), 0)
    # The outer two approximate the 3-point Gauss nodes, and the inner two are at the middle.
    inset, half = jnp.round(0.1127 * size - 0.5), jnp.floor((size - 1) / 2)
    outer, inner = (jnp.square((size - 1) / 2 - v) for v in (inset, half))
    fraction = jnp.where(outer > inner, ((size * size - 1) / 12 - inner) / (outer - inner), 0)
    nodes = jnp.concatenate([first + inset, last - inset, first + half, last - half])
    weights = jnp.repeat(jnp.stack([fraction, 1 - fraction]), 2, 0) * size / 2
    return nodes, weights.reshape(nodes.shape)


def _log_perturbation(x: Array) -> Array:
    """Return 0 with the derivatives of log |x|. The second of `jnp.log` overflows below 1e-19."""
    detached = lax.stop_gradient(x)
    return jnp.log1p((x - detached) / detached)


def map_to_log_scale(rule: NodesAndWeights, start: Array, stop: Array) -> NodesAndWeights:
    """Apply a symmetric `rule` in log |x| from `start` to `stop`, which have the same sign.

    Returns:
        The nodes in x, each computed from the nearer endpoint, and the logs of their weights.
    """
    fractions, weights = rule
    log_span = log_ratio(*(jnp.abs(lax.stop_gradient(x)) for x in (stop, start)))
    log_span += _log_perturbation(stop) - _log_perturbation(start)
    is_lower_half = fractions < 0.5
    ratios = jnp.exp(log_span * jnp.where(is_lower_half, fractions, -fractions[::-1]))
    nodes = jnp.where(is_lower_half, start, stop) * ratios
    log_distances = jnp.log(jnp.abs(lax.stop_gradient(nodes))) + _log_perturbation(nodes)
    return nodes, jnp.log(weights) + log_or_neg_inf(jnp.abs(log_span)) + log_distances
