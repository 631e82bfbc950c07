"""Tails, masses and quantiles of finitely many outcomes, from a table of their probabilities."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxinfo._core.arrays import broadcast_shapes, pad_rank
from jaxinfo._core.numerics.bisection import bisect
from jaxinfo._core.numerics.special import clip_above
from jaxinfo._core.tracing.sharding import is_sharded
from jaxinfo._kernels.categorical import CategoricalParams, normalize_rows
from jaxinfo._kernels.special.mixing import compute_log_mixture, split_weights
from jaxinfo._kernels.special.tails import LogTails, Values, refine_log_tails

_CUMSUM_ULP_COUNT = 3
_MIN_LINEAR_SUM = 1e-15  # below it, the square in a second derivative would underflow


def take_last_axis(table: Shaped[Array, "*batch classes"], index: Int[Array, "*points"]) -> Array:
    """`table[..., index]`, broadcasting."""
    ndim = max(table.ndim, index.ndim + 1)
    is_split = is_sharded((table, index))
    table, index = pad_rank(table, ndim), pad_rank(index[..., None], ndim)
    if is_split:  # indexing would gather the classes
        classes = lax.broadcasted_iota(index.dtype, (1,) * (ndim - 1) + table.shape[-1:], ndim - 1)
        return jnp.where(classes == index, table, 0).sum(-1)
    return jnp.take_along_axis(table, index, -1)[..., 0]


def _build_tail_table(rows: CategoricalParams) -> LogTails:
    """The log tails before the first outcome, and after each."""
    probs, log_probs = (jnp.stack([v, v[..., ::-1]]) for v in normalize_rows(rows))
    sums, min_log = jnp.cumsum(probs, -1), -jnp.finfo(probs.dtype).max / 4
    is_linear = sums > _MIN_LINEAR_SUM
    small = lax.cumlogsumexp(jnp.where(log_probs < min_log, min_log, log_probs), probs.ndim - 1)
    small = jnp.where(small <= min_log, -jnp.inf, small)
    logs = jnp.where(is_linear, jnp.log(jnp.where(is_linear, sums, 1)), small)
    below, above = jnp.concatenate([jnp.full_like(logs[..., :1], -jnp.inf), logs], -1)
    return refine_log_tails(below, above[..., ::-1])


def log_tails(
    rows: CategoricalParams, outcome_count: Int[Array, "*#points"], x: Values
) -> LogTails:
    """The log tails at `x`, given the count `outcome_count` of outcomes at or below it."""
    below, above = (
        jnp.where(jnp.isnan(x), jnp.nan, take_last_axis(v, outcome_count))
        for v in _build_tail_table(rows)
    )
    return below, above


def log_mass(
    rows: CategoricalParams, outcomes: Float[Array, "*#batch classes"], low: Values, high: Values
) -> Values:
    """log P(low < X ≤ high)."""
    is_inside = (outcomes > low[..., None]) & (outcomes <= high[..., None])
    scores = jnp.where(is_inside, 0, -jnp.inf).astype(low.dtype)
    value = clip_above(compute_log_mixture(split_weights(rows), scores, -1)[0], 0.0)
    return jnp.where(jnp.isnan(low) | jnp.isnan(high), jnp.nan, value)


def is_cdf_at_least(
    tails: LogTails, levels: LogTails, ulp_count: Array | int
) -> Bool[Array, "*points"]:
    """Test P(X ≤ x) ≥ p in the smaller tail of p, to within `ulp_count` rounding errors."""
    (below, above), (log_below, log_above) = tails, levels
    tolerance = ulp_count * jnp.finfo(below.dtype).eps * (1 - jnp.minimum(log_below, log_above))
    return jnp.where(
        log_below < log_above, below >= log_below - tolerance, above <= log_above + tolerance
    )


def find_quantile_index(
    rows: CategoricalParams, log_below: Values, log_above: Values
) -> Int[Array, "*#points"]:
    """The index of the first outcome x with P(X ≤ x) ≥ p."""
    (below, above), levels = lax.stop_gradient((_build_tail_table(rows), (log_below, log_above)))

    def is_level_reached(index: Array) -> Array:
        tails = take_last_axis(below, index + 1), take_last_axis(above, index + 1)
        return is_cdf_at_least(tails, levels, _CUMSUM_ULP_COUNT)

    shape = broadcast_shapes(below.shape[:-1], log_below.shape, log_above.shape)
    first = jnp.zeros(shape, jnp.int32)
    return bisect(
        is_level_reached, first, first + rows.class_count - 1, rows.class_count.bit_length()
    )
