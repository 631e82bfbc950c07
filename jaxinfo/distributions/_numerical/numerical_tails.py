"""The tails of a family that has only a density, by quadrature, or for counts by summation.

Each batch element has a table of panels and their masses. A tail is the sum of the panels on one
side of x, plus part of the panel that contains x.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfo._core.checks import mask_invalid
from jaxinfo._kernels.loops.blocks import map_rows
from jaxinfo._kernels.special.tabulated_tails import take_last_axis
from jaxinfo._kernels.special.tails import LogTails, Values, refine_log_tails, safe_logsumexp
from jaxinfo.distributions._base.tail_protocol import SupportsTails
from jaxinfo.distributions._numerical.masses import extend_log_tails
from jaxinfo.distributions._numerical.node_densities import (
    attach_gradients,
    compute_log_densities,
    map_batch_elements,
    with_lazy_jvp,
)
from jaxinfo.distributions._numerical.panel_table import (
    LOG_TOTAL_TOLERANCE,
    GradientGuard,
    PanelTable,
    PerPanel,
    build_panel_table,
    compute_log_masses,
    evaluate_nodes,
    make_gradient_guard,
)

_ELEMENTS_PER_POINT = 1024  # for the nodes and panels of one x


def integrate_log_tails(d: SupportsTails, x: Values) -> LogTails:
    """Return log P(X ≤ x) and log P(X > x); NaN where the computed total mass is not 1."""
    table = map_batch_elements(build_panel_table, (d,))
    masses = map_batch_elements(compute_log_masses, *lax.stop_gradient(((d,), table)))
    values = _look_up_tails(*lax.stop_gradient((d, table, x)), masses)

    def differentiable(
        d: SupportsTails, table: PanelTable, x: Values, primal_values: Any
    ) -> LogTails:
        masses, smaller = primal_values[0], jnp.minimum(*primal_values[1])
        min_log_mass = jnp.min(smaller, where=jnp.isfinite(smaller), initial=0)
        min_log_mass += math.log(jnp.finfo(x.dtype).eps / 16)
        guard = make_gradient_guard(table, masses, min_log_mass)
        masses = map_batch_elements(compute_log_masses, (d,), table, guard)
        return _look_up_tails(d, table, x, masses, guard)

    return with_lazy_jvp(differentiable, values, d, table, x, (masses, values))


def tabulate_log_tails(d: SupportsTails) -> Callable[[Values], LogTails]:
    """Return a non-differentiable `unchecked_log_tails` whose calls share one table."""
    table = map_batch_elements(build_panel_table, (d,))
    masses = map_batch_elements(compute_log_masses, (d,), table)
    return lambda x: extend_log_tails(d, x, lambda d, x: _look_up_tails(d, table, x, masses))


def _look_up_tails(
    d: SupportsTails,
    table: PanelTable,
    x: Values,
    masses: PerPanel,
    guard: GradientGuard | None = None,
) -> LogTails:
    """Apply `_look_up_block` to blocks of `x`, to bound memory."""
    batch, shape = d.batch_shape, jnp.broadcast_shapes(x.shape, d.batch_shape)
    x = jnp.broadcast_to(jnp.floor(x) if d.is_discrete else x, shape)
    ndim = len(shape) - len(batch)
    if not ndim or x.size == 0:
        return _look_up_block(d, table, x, masses, guard)
    look_up_block = jax.checkpoint(lambda x: _look_up_block(d, table, x, masses, guard))
    rows = x.reshape(-1, *shape[ndim:])
    below, above = map_rows(look_up_block, rows, _ELEMENTS_PER_POINT * rows[0].size)
    return below.reshape(shape), above.reshape(shape)


def _look_up_block(
    d: SupportsTails, table: PanelTable, x: Values, masses: PerPanel, guard: GradientGuard | None
) -> LogTails:
    rows = jnp.arange(masses.shape[-1])
    row = jnp.minimum((x[..., None] - table.anchor >= table.edge).sum(-1), len(rows) - 1)
    anchor, start, stop, is_probe = (take_last_axis(v, row) for v in table[:4])
    offset = x - anchor
    split = lax.stop_gradient(jnp.clip(jnp.nan_to_num(offset), start, stop))
    _, log_densities, log_weights = evaluate_nodes(
        d, anchor, jnp.stack([start, split]), jnp.stack([split, stop]), guard
    )
    partial_masses = jnp.where(is_probe, -jnp.inf, safe_logsumexp(log_densities + log_weights, 0))

    full_masses = jnp.where(
        jnp.stack([rows < row[..., None], rows > row[..., None]]), masses, -jnp.inf
    )
    tails = safe_logsumexp(jnp.concatenate([full_masses, partial_masses[..., None]], -1), -1)
    total = safe_logsumexp(masses, -1)
    if guard is not None and not d.is_discrete:
        # The midpoint rule on [x, x + perturbation] gives the first two derivatives in x.
        perturbation = offset - lax.stop_gradient(offset)
        primal_values = compute_log_densities(*lax.stop_gradient((d, anchor, split)))
        has_mass = (primal_values > -jnp.inf) & (tails > -jnp.inf)
        log_midpoint = attach_gradients(
            primal_values, d, (anchor, split + perturbation / 2), has_mass.all(0), guard[1:]
        )
        relative_change = perturbation * jnp.exp(
            jnp.where(has_mass, log_midpoint - jnp.where(has_mass, tails, 0), -jnp.inf)
        )
        tails += jnp.log1p(jnp.stack([relative_change[0], -relative_change[1]]))
    is_valid = (jnp.abs(total) < LOG_TOTAL_TOLERANCE) & ~jnp.isnan(x)
    return refine_log_tails(*mask_invalid(tails - total, is_valid))
