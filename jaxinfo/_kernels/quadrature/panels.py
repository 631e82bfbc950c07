"""Adaptive quadrature over the real line, in the logarithm of the distance from given anchors.

In that variable a peak of any width at an anchor, a singularity there, and a heavy tail are all
smooth. A point is an anchor and an offset, never their rounded sum. Each side of an anchor is a
segment, which extends halfway to the next anchor and is split into panels. The panels with the
largest errors are bisected until the errors are at the level of rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxinfo._core.arrays import einsum, select_tree
from jaxinfo._core.numerics.special import is_double, log_ratio
from jaxinfo._core.tracing.varying_axes import run_while
from jaxinfo._kernels.quadrature.rules import map_to_log_scale

PerSegment = Float[Array, " segments"]
PerNode = Float[Array, "panels nodes"]
LogDensities = Float[Array, "densities panels nodes"]
Terms = Float[Array, "integrals panels nodes"]

# The Clenshaw–Curtis rule on [0, 1]. It includes the endpoints, so it detects jumps near them.
_DEGREE = 16
NODES = (1 - np.cos(np.linspace(0, np.pi, _DEGREE + 1))) / 2
_TO_CHEBYSHEV = np.linalg.inv(np.polynomial.chebyshev.chebvander(2 * NODES - 1, _DEGREE))
_WEIGHTS = np.array([0 if k % 2 else 1 / (1 - k * k) for k in range(_DEGREE + 1)]) @ _TO_CHEBYSHEV

_INITIAL_PANEL_COUNT = 24  # per segment, including two probes
_SPLITS_PER_STEP = 2  # per segment
_INNER_SPAN, _OUTER_SPAN = 40.0, 16.0  # of the probes, in the logarithm of the distance


def _get_distance_range(dtype: DTypeLike) -> tuple[float, float]:
    """Return the minimum and maximum distance from an anchor that panels cover."""
    info = jnp.finfo(dtype)
    return float(info.tiny) * 64, float(info.max) / 64


class Segments(NamedTuple):
    """The two sides of every anchor, from left to right."""

    anchor: PerSegment
    side: PerSegment  # −1 or 1
    radius: PerSegment


def make_segments(points: Float[Array, " points"]) -> Segments:
    """Return segments differentiable in `points`. Of equal points, the first has the derivative."""
    is_finite = jnp.isfinite(points)
    points = jnp.where(
        is_finite, points, jnp.nan_to_num(points[is_finite.argmax()], posinf=0, neginf=0)
    )
    anchors = jnp.sort(points[(points[:, None] == points).argmax(1)])
    min_distance, max_distance = _get_distance_range(points.dtype)
    half_spacings = jnp.repeat(jnp.diff(anchors / 2), 2)
    radius = jnp.pad(
        jnp.where(half_spacings > min_distance, half_spacings, min_distance),
        1,
        constant_values=max_distance,
    )
    sides = jnp.tile(jnp.array([-1, 1], points.dtype), len(points))
    return Segments(jnp.repeat(anchors, 2), sides, radius)


class PanelNodes(NamedTuple):
    anchor: Float[Array, "panels 1"]
    offset: PerNode
    log_weight: PerNode  # in the original variable


class Panels(NamedTuple):
    """Intervals of distance from an anchor. An unused panel is empty.

    The first rows are probes, which are not part of the integral: one at the inner end of each
    segment, then one at each outer end. They are used to extrapolate past the range of the dtype.
    """

    segment: Int[Array, " panels"]
    near: Float[Array, " panels"]
    far: Float[Array, " panels"]

    def is_probe(self, segments: Segments) -> Bool[Array, " panels"]:
        return jnp.arange(len(self.segment)) < 2 * len(segments.anchor)

    def with_radius_gradients(self, segments: Segments) -> "Panels":
        """Attach the derivative of each segment's radius to its last panel."""
        radius = segments.radius[self.segment]
        is_last = (self.far == radius) & (self.near < radius) & ~self.is_probe(segments)
        return self._replace(far=jnp.where(is_last, radius, self.far))

    def make_nodes(self, segments: Segments) -> PanelNodes:
        rule = jnp.asarray(NODES, self.near.dtype), jnp.asarray(_WEIGHTS, self.near.dtype)
        start, stop = ((segments.side[self.segment] * x)[:, None] for x in (self.near, self.far))
        offsets, log_weights = map_to_log_scale(rule, start, stop)
        return PanelNodes(segments.anchor[self.segment, None], offsets, log_weights)


def estimate_relative_errors(log_densities: LogDensities) -> LogDensities:
    """Return the relative rounding error of each density: the absolute error of its logarithm."""
    error_ulps = jnp.where(log_densities > -jnp.inf, 2 + jnp.abs(log_densities), 0)
    return jnp.finfo(log_densities.dtype).eps * error_ulps


def estimate_truncation_errors(
    terms: Terms, rounding_errors: Terms
) -> Float[Array, "integrals panels"]:
    """Return the magnitude of the last Chebyshev coefficients, minus their rounding error."""
    last = (_TO_CHEBYSHEV[-3:] / _WEIGHTS).astype(terms.dtype)
    return jnp.maximum(
        jnp.abs(einsum("kn,ipn->ipk", last, terms)).sum(-1) - rounding_errors.sum(-1), 0
    )


def _make_initial_panels(segments: Segments, panel_count: int) -> Panels:
    radius, dtype = segments.radius, segments.radius.dtype
    min_distance = jnp.full_like(radius, _get_distance_range(dtype)[0])
    fractions = np.linspace(0, 1, _INITIAL_PANEL_COUNT - 1, dtype=dtype)[1:-1, None]
    steps = jnp.clip(
        jnp.exp(jnp.log(min_distance) + fractions * log_ratio(radius, min_distance)),
        min_distance,
        radius,
    )
    inner = jnp.minimum(min_distance * np.exp(_INNER_SPAN).astype(dtype), radius)
    outer = jnp.maximum(radius * np.exp(-_OUTER_SPAN).astype(dtype), min_distance)
    near = jnp.vstack([min_distance, outer, min_distance, steps])
    far = jnp.vstack([inner, radius, steps, radius])
    unused = (0, panel_count - near.size)
    return Panels(
        jnp.pad(jnp.arange(near.size) % len(radius), unused, constant_values=len(radius) - 1),
        *(jnp.pad(v.ravel(), unused, constant_values=radius[-1]) for v in (near, far)),
    )


def refine_panels(
    segments: Segments,
    density_count: int,
    log_densities: Callable[[Array, Array], LogDensities],
    integrands: Callable[[LogDensities, PerNode], tuple[Terms, Terms]],
) -> tuple[Panels, LogDensities]:
    """Bisect panels until they resolve the integrands.

    Args:
        segments: the partition of the real line.
        density_count: the length of the first axis of the result of `log_densities`.
        log_densities: a function of anchors and offsets. It must close over no differentiated
            value.
        integrands: maps log-densities and log-weights to each node's terms and rounding errors.

    Returns:
        The panels, and the log-densities at their nodes.
    """
    segments = lax.stop_gradient(segments)
    dtype, split_count = segments.radius.dtype, _SPLITS_PER_STEP * len(segments.radius)
    initial_count = _INITIAL_PANEL_COUNT * len(segments.radius)
    # The loop also evaluates the initial panels, so that the densities are compiled only once.
    initial_step_count = initial_count // (2 * split_count)
    max_steps = 48 if is_double(segments.radius) else 24
    panel_count = initial_count + max_steps * split_count
    State = tuple[Array, Panels, Array, Array, Array]

    def compute_priorities(state: State) -> Array:
        _, panels, _, magnitudes, errors = state
        magnitudes, errors = (
            jnp.where(panels.is_probe(segments), 0, v) for v in (magnitudes, errors)
        )
        relative_errors = errors / (magnitudes.sum(-1, keepdims=True) + jnp.finfo(dtype).tiny)
        return jnp.nan_to_num(relative_errors).sum(0)

    def should_continue(state: State) -> Array:
        is_unresolved = compute_priorities(state).sum() > 4 * jnp.finfo(dtype).eps
        return (state[0] < initial_step_count) | (
            is_unresolved & (state[0] < initial_step_count + max_steps)
        )

    def refine_step(state: State) -> State:
        step, panels, log_probs, magnitudes, errors = state
        can_split = ~panels.is_probe(segments) & (panels.near < panels.far)
        worst = lax.top_k(jnp.where(can_split, compute_priorities(state), -1), split_count)[1]
        new = initial_count + (step - initial_step_count) * split_count + jnp.arange(split_count)
        segment, near, far = (v[worst] for v in panels)
        middle = jnp.clip(jnp.sqrt(near) * jnp.sqrt(far), near, far)
        split = Panels(
            panels.segment.at[new].set(segment),
            panels.near.at[new].set(middle),
            panels.far.at[new].set(far).at[worst].set(middle),
        )
        initial_rows = step * 2 * split_count + jnp.arange(2 * split_count)
        panels, rows = select_tree(
            step < initial_step_count, (panels, initial_rows), (split, jnp.append(worst, new))
        )
        anchors, offsets, log_weights = Panels(*(v[rows] for v in panels)).make_nodes(segments)
        result = log_densities(anchors, offsets)
        terms, rounding_errors = integrands(result, log_weights)
        return (
            step + 1,
            panels,
            log_probs.at[:, rows].set(result),
            magnitudes.at[:, rows].set(jnp.abs(terms).sum(-1)),
            errors.at[:, rows].set(estimate_truncation_errors(terms, rounding_errors)),
        )

    log_probs = jnp.full((density_count, panel_count, len(NODES)), -jnp.inf, dtype)
    zeros = jnp.zeros_like(integrands(log_probs, log_probs[0])[0][..., 0])
    start = jnp.zeros((), int), _make_initial_panels(segments, panel_count), log_probs, zeros, zeros
    return run_while(should_continue, refine_step, start)[1:3]
