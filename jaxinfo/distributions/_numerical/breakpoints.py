"""The modes and discontinuities of a scalar density, at which quadrature splits the real line."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import add_axes
from jaxinfo._core.numerics.bisection import float_to_rank, rank_to_float
from jaxinfo._core.tracing.varying_axes import run_steps
from jaxinfo._kernels.quadrature.panels import Segments, make_segments
from jaxinfo.distributions._base.tail_protocol import SupportsTails

# Python scalars, and arrays of shape (points, *batch).
Breakpoints = list[Any]

_GRID_SIZE = 64
_SAMPLE_COUNT, _OUTLIER_COUNT = 256, 3


def split_at_breakpoints(*distributions: SupportsTails) -> Segments:
    """Split the real line at the breakpoints of these unbatched distributions."""
    points = [x for d in distributions for x in d._get_breakpoints()]
    points += [x for d in lax.stop_gradient(distributions) for x in d._find_peaks()]
    constants = sorted(
        {float(x) for x in points if isinstance(x, int | float) and math.isfinite(x)}
    )
    arrays = [x for x in points if not isinstance(x, int | float)]
    return make_segments(
        jnp.concatenate([jnp.array(constants, distributions[0].float_type), *arrays])
    )


def as_breakpoint(d: SupportsTails, x: Array | float) -> Array | float:
    if isinstance(x, int | float):
        return x
    return jnp.broadcast_to(x, d.batch_shape).astype(d.float_type)[None]


def search_mode(d: SupportsTails) -> Float[Array, "*batch"]:
    """Return a mode at any scale, by repeated grid search over the ordered floats."""
    dtype, batch = d.float_type, d.batch_shape
    steps = add_axes(jnp.arange(_GRID_SIZE + 1), len(batch))

    def narrow_bracket(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, _ = state
        stride = jnp.maximum(high // _GRID_SIZE - low // _GRID_SIZE + 1, 1)
        ranks = jnp.minimum(low + steps.astype(low.dtype) * stride, high)
        x = rank_to_float(ranks, dtype)
        x = jnp.floor(x) if d.is_discrete else x
        log_probs = d.unchecked_log_prob(x)
        log_probs = jnp.where(log_probs < jnp.inf, log_probs, -jnp.inf)
        # The mode may lie outside either end of a plateau. XLA may round `log_probs` differently at
        # each use, so the maximum is also selected by its index.
        best_index = log_probs.argmax(0, keepdims=True)
        is_best = (log_probs >= jnp.take_along_axis(log_probs, best_index, 0)) | (
            steps == best_index
        )
        first, last = jnp.where(is_best, ranks, high).min(0), jnp.where(is_best, ranks, low).max(0)
        best = jnp.where(is_best, x, -jnp.inf).max(0)
        return jnp.maximum(first - stride, low), jnp.minimum(last + stride, high), best

    max_magnitude = jnp.finfo(dtype).max / 4096  # so that ranks do not overflow
    low, high = (
        float_to_rank(jnp.clip(jnp.full(batch, x, dtype), -max_magnitude, max_magnitude))
        for x in d._bounds()
    )
    start = low, high, jnp.zeros(batch, dtype)
    return run_steps(3 * dtype.itemsize, narrow_bracket, start)[2]


def search_peaks(d: SupportsTails) -> Float[Array, "peaks *batch"]:
    """Return a mode and, if `d` has a sampler, outliers chosen by farthest-point sampling."""
    peaks = search_mode(d)[None]
    try:
        samples = d._sample(jax.random.key(0), (_SAMPLE_COUNT, *d.batch_shape)).astype(peaks.dtype)
    except NotImplementedError:
        return peaks
    for _ in range(_OUTLIER_COUNT):
        farthest = jnp.abs(samples - peaks[:, None]).min(0).argmax(0, keepdims=True)
        peaks = jnp.concatenate([peaks, jnp.take_along_axis(samples, farthest, 0)])
    return peaks
