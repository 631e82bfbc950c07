"""A scalar distribution's support split into panels, with the nodes and the mass of each.

The tanh-sinh rule clusters its nodes at both endpoints of a panel, so it keeps its relative
accuracy where the density decays steeply, at any distance.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Scalar
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.numerics.special import log_ratio
from jaxinfo._kernels.quadrature import panels, rules
from jaxinfo._kernels.special.tabulated_tails import take_last_axis
from jaxinfo._kernels.special.tails import Values, safe_logsumexp
from jaxinfo.distributions._base.tail_protocol import SupportsTails
from jaxinfo.distributions._numerical import breakpoints
from jaxinfo.distributions._numerical.node_densities import (
    attach_gradients,
    compute_log_densities,
)

PerPanel = Float[Array, "*batch panels"]
PerNode = Float[Array, "nodes panels"]

LOG_TOTAL_TOLERANCE = 0.01  # above it, a mode was missed or the density is not normalized
_MIN_DIFFERENTIATED_LOG_MASS = -40.0  # below it, a node's gradient may overflow
_INTEGER_EDGE_OFFSETS = np.r_[0, 32 * 4.0 ** np.arange(28)]


class PanelTable(NamedTuple):
    """Panels from left to right, each from anchor + start to anchor + stop."""

    anchor: PerPanel
    start: PerPanel
    stop: PerPanel
    # A probe represents the extrapolated mass past its `stop`, and so contains no x.
    is_probe: Bool[Array, "*batch panels"]
    edge: PerPanel  # the offset of the right boundary


def build_panel_table(d: SupportsTails) -> PanelTable:
    return _build_discrete_table(d) if d.is_discrete else _build_continuous_table(d)


def _build_discrete_table(d: SupportsTails) -> PanelTable:
    """Return panels whose widths grow geometrically away from the mode and the bounds."""
    d = lax.stop_gradient(d)
    (low, high), mode = d._bounds(), breakpoints.search_mode(d)
    low, high = jnp.ceil(low), jnp.floor(high)
    offsets = _INTEGER_EDGE_OFFSETS.astype(mode.dtype)
    edges = jnp.concatenate([mode - offsets, mode + offsets, low - 1 + offsets, high - offsets])
    edges = jnp.sort(jnp.clip(jnp.where(jnp.isfinite(edges), edges, mode), low - 1, high))
    start, stop = edges[:-1], edges[1:]
    return PanelTable(jnp.zeros_like(start), start, stop, jnp.zeros(len(start), bool), stop)


def _build_continuous_table(d: SupportsTails) -> PanelTable:
    segments, detached = breakpoints.split_at_breakpoints(d), lax.stop_gradient(d)

    def integrand(log_densities: Array, log_weights: Array) -> tuple[Array, Array]:
        terms = jnp.exp(log_densities + log_weights)
        return terms, terms * panels.estimate_relative_errors(log_densities)

    result, _ = panels.refine_panels(
        segments, 1, lambda *x: compute_log_densities(detached, *x)[None], integrand
    )
    (segment, near, far), segment_count = result.with_radius_gradients(segments), len(segments.side)
    row, side = jnp.arange(len(segment)), segments.side[segment]
    is_inner, is_probe = row < segment_count, result.is_probe(segments)
    is_outer = (row == segment_count) | (row == 2 * segment_count - 1)
    near = jnp.where(is_probe & ~is_inner & ~is_outer, far, near)  # covered by the next segment
    is_inward = jnp.where(is_probe, is_inner, side < 0)
    start, stop = side * jnp.where(is_inward, far, near), side * jnp.where(is_inward, near, far)
    edge = lax.stop_gradient(jnp.where(is_inner, -near, stop))
    order = jnp.lexsort((is_probe, edge, segment))
    return PanelTable(*(v[order] for v in (segments.anchor[segment], start, stop, is_probe, edge)))


class GradientGuard(NamedTuple):
    """The minimum log-mass of a differentiated node, and a node whose gradient is finite."""

    min_log_mass: Float[Array, "*batch"]
    anchor: Float[Array, "*batch"]
    offset: Float[Array, "*batch"]


def make_gradient_guard(
    table: PanelTable, log_masses: PerPanel, min_log_mass: Scalar | float
) -> GradientGuard:
    """Use the midpoint of the panel of largest mass as the node whose gradient is finite."""
    anchor, start, stop = (
        take_last_axis(v, log_masses.argmax(-1)) for v in lax.stop_gradient(table[:3])
    )
    return GradientGuard(jnp.zeros_like(anchor) + min_log_mass, anchor, start / 2 + stop / 2)


def _make_nodes(start: Values, stop: Values, is_discrete: bool) -> rules.NodesAndWeights:
    """Return offsets and log-weights. For integers, the tanh-sinh nodes are the edges of runs."""
    fractions, weights = rules.make_tanh_sinh(start)
    if not is_discrete:
        return rules.map_to_log_scale((fractions, weights), start, stop)
    steps = jnp.round((stop - start) * fractions)
    edges = jnp.where(fractions < 0.5, start + steps, stop - steps[::-1])
    offsets, weights = rules.make_integer_rule(jnp.concatenate([start[None], edges, stop[None]]))
    return offsets, jnp.log(weights)


def evaluate_nodes(
    d: SupportsTails, anchor: Values, start: Values, stop: Values, guard: GradientGuard | None
) -> tuple[Array, Array, Array]:
    """Return the offsets, log-densities and log-weights of the nodes from `start` to `stop`."""
    offsets, log_weights = _make_nodes(start, stop, d.is_discrete)
    log_densities = compute_log_densities(*lax.stop_gradient((d, anchor, offsets)))
    if guard is not None:
        safe = guard.anchor, jnp.ceil(guard.offset) if d.is_discrete else guard.offset
        is_differentiated = log_densities + log_weights > guard.min_log_mass
        log_densities = attach_gradients(
            log_densities, d, (anchor, offsets), is_differentiated, safe
        )
    return offsets, log_densities, log_weights


def compute_log_masses(
    d: SupportsTails, table: PanelTable, guard: GradientGuard | None = None
) -> PerPanel:
    _, log_densities, log_weights = evaluate_nodes(d, table.anchor, table.start, table.stop, guard)
    masses = safe_logsumexp(log_densities + log_weights, 0)
    if d.is_discrete:
        return masses
    # Past a probe, extrapolate the density as a power of the distance.
    is_extrapolated = (
        table.is_probe & (table.start != table.stop) & (log_densities > -jnp.inf).all(0)
    )
    first, last = (jnp.where(is_extrapolated, log_densities[i], 0) for i in (0, -1))
    start, stop = (jnp.abs(lax.stop_gradient(v)) for v in (table.start, table.stop))
    span = jnp.where(is_extrapolated, log_ratio(stop, start), 1)
    decay = (first - last - span) / jnp.abs(span)
    is_extrapolated &= decay > 0
    log_remainder = last + jnp.log(stop) - jnp.log(jnp.where(is_extrapolated, decay, 1))
    return jnp.where(is_extrapolated, log_remainder, jnp.where(table.is_probe, -jnp.inf, masses))


class Discretization(NamedTuple):
    anchor: Float[Array, " panels"]
    offset: PerNode
    log_mass: PerNode
    log_density: PerNode  # 0 where there is no mass

    def compute_expectation(self, values: PerNode) -> Scalar:
        return (jnp.exp(self.log_mass) * values).sum()


def discretize(d: SupportsTails) -> Discretization:
    """Return the normalized quadrature nodes of an unbatched distribution."""
    table = build_panel_table(d)
    detached_masses = compute_log_masses(*lax.stop_gradient((d, table)))
    guard = make_gradient_guard(table, detached_masses, _MIN_DIFFERENTIATED_LOG_MASS)
    offset, log_densities, log_weights = evaluate_nodes(
        d, table.anchor, table.start, table.stop, guard
    )
    log_mass = log_densities + log_weights
    if not d.is_discrete:
        # The power-law mass between an inner probe and its anchor becomes one more node.
        is_inner = (
            table.is_probe & (jnp.abs(table.stop) < jnp.abs(table.start)) & (detached_masses > -20)
        )
        log_remainder = jnp.where(is_inner, compute_log_masses(d, table, guard), 0)
        last = jnp.where(is_inner, log_densities[-1], 0)
        distance = jnp.abs(lax.stop_gradient(jnp.where(is_inner, table.stop, 1)))
        inverse_decay = jnp.exp(log_remainder - last - jnp.log(distance))
        offset = jnp.vstack([offset, 0 * last])
        log_densities = jnp.vstack([log_densities, last + inverse_decay - 1])
        log_mass = jnp.where(table.is_probe, -jnp.inf, log_mass)
        log_mass = jnp.vstack([log_mass, jnp.where(is_inner, log_remainder, -jnp.inf)])
    total = jnp.log(jnp.exp(log_mass).sum())
    log_mass -= mask_invalid(total, jnp.abs(total) < LOG_TOTAL_TOLERANCE)
    return Discretization(
        table.anchor, offset, log_mass, jnp.where(log_mass > -1e4, log_densities, 0)
    )
