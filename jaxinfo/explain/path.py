"""Adaptive quadrature of a gradient along a path, for positions from 0 to 1.

The integral of a function's derivative over a panel must equal the difference of its values at the
panel's bounds. That gives each panel's exact error, so the panel with the largest error is bisected
until the total is within tolerance.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxinfo._core.arrays import Scalar, select_tree
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.numerics.special import get_gauss_legendre
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels.loops.items import sum_weighted_nodes

# Maps a position on the path to the gradient there, and to the derivative along the path.
Integrand = Callable[[Scalar], tuple[PyTree, Scalar]]

NODES_PER_PANEL = 4
TOLERANCE = 0.01
MAX_STEPS = 1 << 20
_INITIAL_PANELS = 8

# On a CPU, the nodes of a panel share each read of the model's weights.
_sum_nodes = partial(
    sum_weighted_nodes, max_block_size=_INITIAL_PANELS * NODES_PER_PANEL, on_cpu=NODES_PER_PANEL
)


class _Refinement(NamedTuple):
    """A partition of [0, 1] and the running integral. Panels from `panel_count` on have width 0.

    The last panel is scratch space. When a panel is bisected, the scratch panel covers it with
    negative width, which subtracts its earlier contribution from the integral.
    """

    start: Float[Array, " panels"]
    width: Float[Array, " panels"]
    error: Float[Array, " panels"]
    panel_count: Int[Array, ""]
    pending: Int[Array, " initial_panels"]  # the next panels to integrate, which are contiguous
    pending_count: Int[Array, ""]
    integral: PyTree


def sum_leaves(tree: PyTree) -> Scalar:
    return jnp.stack([leaf.sum() for leaf in jax.tree.leaves(tree)]).sum()


class Endpoints(NamedTuple):
    """The function at positions 0 and 1, and the rounding error of a difference of its values."""

    first: Scalar
    last: Scalar
    rounding: Scalar

    @property
    def allowed_residual(self) -> Scalar:
        return TOLERANCE * jnp.abs(self.last - self.first) + self.rounding


def integrate_fixed(integrand: Integrand, steps: int, dtype: np.dtype) -> PyTree:
    """Integrate with `steps` Gauss–Legendre nodes, in equal panels of at most 64 nodes."""
    groups = np.array_split(np.arange(steps), -(-steps // 64))
    rules = [(group[0], len(group), *get_gauss_legendre(len(group))) for group in groups]
    nodes = [(first + size * nodes) / steps for first, size, nodes, _ in rules]
    widths = [size * weights / steps for _, size, _, weights in rules]
    positions, weights = (jnp.asarray(np.concatenate(x), dtype) for x in (nodes, widths))
    return _sum_nodes(integrand, positions, weights)


def integrate_adaptive(
    function: Callable[[Scalar], Scalar], integrand: Integrand, endpoints: Endpoints, max_steps: int
) -> tuple[PyTree, Int[Array, ""]]:
    """Return the integral and its node count, which is at most `max_steps`."""
    result = _refine_panels(
        lambda position: lax.stop_gradient(function(position)),
        lambda position: lax.stop_gradient(integrand(position)),
        lax.stop_gradient(endpoints),
        max_steps // NODES_PER_PANEL,
    )
    steps = result.panel_count * NODES_PER_PANEL
    # The while_loop is not differentiable, so derivatives come from a second pass over the final
    # nodes. If nothing is differentiated, that pass is dead code.
    surrogate = _integrate_panels(integrand, result.start[:-1], result.width[:-1], steps)
    return with_tangent_of(result.integral, surrogate), steps


def _integrate_panels(
    integrand: Integrand, start: Array, width: Array, steps: Array | None = None
) -> PyTree:
    nodes, weights = (jnp.asarray(x, start.dtype) for x in get_gauss_legendre(NODES_PER_PANEL))
    positions = start[:, None] + width[:, None] * nodes
    # Unused nodes repeat the first, since the gradient may be infinite at an endpoint.
    positions = jnp.where(width[:, None] != 0, positions, positions[0, 0]).ravel()
    weights = (width[:, None] * weights).ravel()
    return _sum_nodes(integrand, positions, weights, steps)


def _refine_panels(
    function: Callable[[Scalar], Scalar],
    integrand: Integrand,
    endpoints: Endpoints,
    max_panels: int,
) -> _Refinement:
    first, last, rounding = endpoints
    tolerance = 0.9 * endpoints.allowed_residual

    def add_panel(index: Array, carry: tuple[_Refinement, Scalar]) -> tuple[_Refinement, Scalar]:
        state, start_value = carry
        panel = state.pending[index]
        start, width = state.start[panel], state.width[panel]
        contribution = _integrate_panels(integrand, start[None], width[None])
        end_value = jnp.where(start + width == 1, last, function(start + width))
        error = state.error.at[panel].set(
            contribution[1].astype(first.dtype) - (end_value - start_value)
        )
        integral = jax.tree.map(jnp.add, state.integral, contribution)
        return state._replace(error=error, integral=integral), end_value

    def bisect_worst(state: _Refinement) -> _Refinement:
        worst = jnp.abs(state.error[:-1]).argmax().astype(np.int32)
        start, width = state.start[worst], state.width[worst]
        pending = jnp.stack([np.int32(max_panels), worst, state.panel_count])
        return state._replace(
            start=state.start.at[pending].set(
                start + width * jnp.asarray([1, 0, 0.5], width.dtype)
            ),
            width=state.width.at[pending].set(width * jnp.asarray([-1, 0.5, 0.5], width.dtype)),
            panel_count=state.panel_count + 1,
            pending=state.pending.at[:3].set(pending),
            pending_count=jnp.int32(3),
        )

    def step(state: _Refinement) -> _Refinement:
        state = lax.fori_loop(0, state.pending_count, add_panel, (state, first))[0]
        errors = state.error[:-1]
        # Errors can cancel in the sum and still distort the attributions, so bound their norm too.
        # Bisection does not reduce rounding error, so that is excluded from the norm.
        excess = jnp.maximum(jnp.abs(errors) - rounding, 0)
        is_inaccurate = jnp.abs(errors.sum()) > tolerance
        is_inaccurate |= jnp.linalg.norm(excess / tolerance) > 1
        needs_more = is_inaccurate & (state.panel_count < max_panels)
        finished = state._replace(pending_count=jnp.int32(0))
        return select_tree(needs_more, bisect_worst(state), finished)

    count = min(_INITIAL_PANELS, max_panels)
    width = jnp.zeros(max_panels + 1, first.dtype).at[:count].set(1 / count)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(integrand, first))
    panel_count, pending = jnp.int32(count), jnp.arange(_INITIAL_PANELS, dtype=np.int32)
    start = _Refinement(
        width.cumsum() - width, width, 0 * width, panel_count, pending, panel_count, zeros
    )
    start = cast_varying_like(start, endpoints)
    return lax.while_loop(lambda state: state.pending_count > 0, step, start)
