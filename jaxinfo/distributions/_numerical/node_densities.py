"""Log-densities at quadrature nodes, each of which is an anchor and an offset."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import select_tree
from jaxinfo._core.numerics.bisection import float_to_rank, rank_to_float
from jaxinfo._core.numerics.compensated import hide_from_optimizer, two_difference
from jaxinfo._core.numerics.derivatives import with_derivative
from jaxinfo._core.numerics.special import is_double, log_ratio
from jaxinfo._kernels.loops.items import map_items
from jaxinfo._kernels.special.tails import Values
from jaxinfo.distributions._base.tail_protocol import SupportsTails


def interpolate_log_prob(d: SupportsTails, anchor: Values, offset: Values) -> Values:
    """Interpolate the log-density at anchor + offset from three floats on that side of `anchor`."""
    shape = jnp.broadcast_shapes(anchor.shape, offset.shape, d.batch_shape)
    anchor, offset = jnp.broadcast_to(anchor, shape), jnp.broadcast_to(offset, shape)
    differentiable_x = anchor + offset
    anchor, offset = map(hide_from_optimizer, lax.stop_gradient((anchor, offset)))
    x, rounding_error = two_difference(anchor, -offset)
    rank = float_to_rank(x)
    side = jnp.where(offset < 0, -1, 1).astype(rank.dtype)
    middle = side * jnp.maximum(side * rank, side * float_to_rank(anchor) + 2)
    points = rank_to_float(jnp.stack([middle - side, middle, middle + side]), x.dtype)
    log_densities = d.unchecked_log_prob(
        points + (differentiable_x - lax.stop_gradient(differentiable_x))
    )

    step = points[2] - points[1]
    is_needed = (
        jnp.isfinite(log_densities).all(0)
        & (step != 0)
        & ((rounding_error != 0) | (middle != rank))
    )
    step = jnp.where(is_needed, step, 1)
    left_difference, right_difference = jnp.diff(jnp.where(is_needed, log_densities, 0), axis=0)
    step_ratio = jnp.where(is_needed, (points[1] - points[0]) / step, 1)
    position = (hide_from_optimizer(x - points[1]) + rounding_error) / step
    curvature = right_difference - left_difference / step_ratio
    parabola = position * (right_difference + (position - 1) * curvature / (1 + step_ratio))

    # Near a bound where the density is a power of the distance, interpolate in the log-distance.
    distances = jnp.abs(points - anchor)
    is_close = is_needed & (distances[0] < 32 * jnp.abs(step))
    first, last, log_offset = (
        log_ratio(jnp.where(is_close, v, 2), jnp.where(is_close, distances[1], 1))
        for v in (distances[0], distances[2], jnp.abs(offset))
    )
    is_curved = jnp.abs(curvature) > (1e-6 if is_double(x) else 1e-3)
    is_power = (
        is_close
        & is_curved
        & (jnp.abs(right_difference + left_difference * last / first) < jnp.abs(curvature) / 8)
    )
    power = (left_difference + right_difference) * log_offset / jnp.where(is_close, last - first, 1)
    return log_densities[1] + jnp.where(is_power, power, parabola)


def _log_prob(d: SupportsTails, anchor: Values, offset: Values) -> Values:
    if d.is_discrete:
        return d.unchecked_log_prob(anchor + offset)
    return d._log_prob_at_offset(anchor, offset)


def compute_log_densities(d: SupportsTails, anchor: Values, offset: Values) -> Values:
    """Return the log-densities at quadrature nodes. NaN or overflow counts as a density of 0."""
    log_densities = _log_prob(d, anchor, offset)
    return jnp.where(log_densities < jnp.inf, log_densities, -jnp.inf)


def attach_gradients(
    log_densities: Values,
    d: SupportsTails,
    node: tuple[Array, Array],
    is_differentiated: Array,
    safe_node: tuple[Array, Array],
) -> Values:
    """Return the precomputed `log_densities`, with derivatives where `is_differentiated`.

    Elsewhere the derivatives may overflow, so they are evaluated at `safe_node` and discarded.
    """

    def recompute(
        log_densities: Values,
        d: SupportsTails,
        node: Any,
        is_differentiated: Array,
        safe_node: Any,
    ) -> Values:
        anchor, offset = select_tree(is_differentiated, node, safe_node)
        return with_derivative(
            log_densities, jnp.where(is_differentiated, _log_prob(d, anchor, offset), 0)
        )

    return with_lazy_jvp(
        recompute,
        log_densities,
        log_densities,
        d,
        node,
        is_differentiated & (log_densities > -jnp.inf),
        safe_node,
    )


def with_lazy_jvp(function: Callable[..., PyTree], values: PyTree, *args: PyTree) -> Any:
    """Return `values`, equal to `function(*args)`, which is traced only when differentiated."""

    @jax.custom_jvp
    def identity(values: PyTree, args: PyTree) -> PyTree:
        return values

    @identity.defjvp
    def _(primals: tuple[PyTree, PyTree], tangents: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return jax.jvp(function, primals[1], tangents[1])

    return identity(values, args)


def map_batch_elements(
    function: Callable[..., PyTree], distributions: tuple[SupportsTails, ...], *arrays: PyTree
) -> Any:
    """Map `function` over the broadcast batch of `distributions` and the rows of `arrays`."""
    batch = jnp.broadcast_shapes(*(d.batch_shape for d in distributions))
    if not batch:
        return function(*distributions, *arrays)
    parts, builders = zip(
        *(d.broadcast_to(batch)._split_rows() for d in distributions), strict=True
    )

    @jax.checkpoint
    def apply_to_row(row: PyTree) -> PyTree:
        return function(*(build(x) for build, x in zip(builders, row[0], strict=True)), *row[1])

    batch_size = math.prod(batch)
    rows = jax.tree.map(lambda x: x.reshape(batch_size, *x.shape[len(batch) :]), (parts, arrays))
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), map_items(apply_to_row, rows))
