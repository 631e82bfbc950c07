"""Quantiles of any family that has tails: by root finding, with implicit derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxinfo._core.arrays import (
    Numbers,
    read_float,
    read_numbers,
    select_tree,
    to_device,
    upcast_half,
)
from jaxinfo._core.checks import broadcast_batches, describe_index, find_first_index, on_invalid
from jaxinfo._core.constraints import probability
from jaxinfo._core.numerics.bisection import (
    compute_midpoint,
    float_to_rank,
    halve_bracket,
    rank_to_float,
)
from jaxinfo._core.numerics.compensated import hide_from_optimizer
from jaxinfo._core.tracing.jit import compiled, preserve_jvp_rules
from jaxinfo._core.tracing.varying_axes import run_steps, run_while
from jaxinfo._kernels.special.tabulated_tails import is_cdf_at_least
from jaxinfo._kernels.special.tails import LOG_HALF, LogTails, Values
from jaxinfo.distributions._base.tail_protocol import SupportsTails
from jaxinfo.distributions._numerical import numerical_tails

_TAIL_TOLERANCE_ULPS = 8
_MAX_NEWTON_STEPS = 10
_MIN_NEWTON_LOG_TAIL = -1e4  # below it, rounding hides the ratio of a density to its tail


def read_levels(d: SupportsTails, p: Numbers) -> LogTails:
    """Return log p and log(1 − p). For a host `p` they are computed in float64."""
    levels_array = read_numbers(p, "p")
    broadcast_batches(**{"p": levels_array.shape, type(d).__name__: d.batch_shape})
    cast = read_float(p, "p", d.float_type)
    is_on_host = isinstance(levels_array, np.ndarray)

    def report(invalid: np.ndarray) -> None:
        index = find_first_index(invalid)
        raise ValueError(
            f"`p` must be between 0 and 1, but{describe_index(index, p)} it is "
            f"{float(np.asarray(levels_array)[index])!r}."
        )

    if not is_on_host:
        on_invalid(probability.is_invalid, cast)(report)
    elif (invalid := np.asarray((levels_array < 0) | (levels_array > 1))).any():
        report(invalid)
    # Near 1, a p that equals a cdf value after rounding selects that outcome.
    precision = np.finfo(np.float64 if levels_array.dtype.itemsize == 8 else np.float32)
    margin = float(precision.epsneg) / 2 if d.is_discrete else 0.0
    if not is_on_host:
        return _compute_log_levels(cast, margin)
    exact = levels_array.astype(np.float64)
    dtype = np.promote_types(upcast_half(cast).dtype, d.float_type)
    with np.errstate(divide="ignore"):
        complement = 1 - exact + margin * (exact < 1)
        above = np.where(exact < 0.5, np.log1p(-exact), np.log(complement))
        return to_device(np.asarray(np.log(exact), dtype)), to_device(above.astype(dtype))


@compiled("margin")
def _compute_log_levels(p: Values, margin: float) -> LogTails:
    p = upcast_half(p)
    is_zero, is_one = p == 0, p == 1
    p = jnp.where(is_zero | is_one, 0.5, p)
    above = jnp.where(p < 0.5, jnp.log1p(-p), jnp.log(hide_from_optimizer(1 - p) + margin))
    return (
        jnp.where(is_zero, -jnp.inf, jnp.where(is_one, 0, jnp.log(p))),
        jnp.where(is_one, -jnp.inf, jnp.where(is_zero, 0, above)),
    )


def compute_quantile_or_bound(d: SupportsTails, log_below: Values, log_above: Values) -> Values:
    """Extend `unchecked_quantile` to a p of 0, 1 or NaN."""
    low, high = d._bounds()
    is_zero, is_one = log_below == -jnp.inf, log_above == -jnp.inf
    is_bound, is_missing = is_zero | is_one, jnp.isnan(log_below + log_above)
    bound = jnp.where(is_zero, low, high)
    if d.is_discrete:  # the outermost outcomes may have no probability
        min_log = -jnp.finfo(log_below.dtype).max / 2
        x = d.unchecked_quantile(jnp.maximum(log_below, min_log), jnp.maximum(log_above, min_log))
        is_bound &= jnp.isinf(bound)
    else:
        inner = (jnp.where(is_bound | is_missing, LOG_HALF, v) for v in (log_below, log_above))
        x = d.unchecked_quantile(*inner)
    return jnp.where(is_bound, bound, x) * jnp.where(is_missing, jnp.nan, 1)


def bisect_quantile(d: SupportsTails, log_below: Values, log_above: Values) -> Values:
    """Return the smallest float x with P(X ≤ x) ≥ p, by bisection. It has no derivative."""
    d, levels = lax.stop_gradient((d, (log_below, log_above)))
    dtype = log_below.dtype
    shape = jnp.broadcast_shapes(log_below.shape, log_above.shape, d.batch_shape)
    tails_at = d.unchecked_log_tails if d.has_tails else numerical_tails.tabulate_log_tails(d)

    def bisect_step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, low_is_nan, high_is_nan = state
        x = rank_to_float(compute_midpoint(low, high), dtype)
        tails = tails_at(x)
        # Where the cdf is flat, a rounding error must not move x across the plateau.
        is_flat = d.is_discrete or ~d.in_support(x)
        reached = is_cdf_at_least(tails, levels, is_flat * _TAIL_TOLERANCE_ULPS)
        # A tail may overflow to NaN at large |x|. That matters only in the final bracket.
        is_nan = jnp.isnan(tails[0])
        is_past = jnp.where(is_nan, x > 0, reached)
        flags = select_tree(is_past, (low_is_nan, is_nan), (is_nan, high_is_nan))
        return *halve_bracket(low, high, is_past), *flags

    low, high = (float_to_rank(jnp.full(shape, bound, dtype)) for bound in d._bounds())
    start: tuple[Array, ...] = low, high, jnp.zeros(shape, bool), jnp.zeros(shape, bool)
    _, rank, low_is_nan, high_is_nan = run_steps(8 * dtype.itemsize, bisect_step, start)
    return jnp.where(low_is_nan | high_is_nan, jnp.nan, rank_to_float(rank, dtype))


def refine_quantile(
    d: SupportsTails, initial_x: Values, log_below: Values, log_above: Values
) -> Values:
    """As `bisect_quantile`, by Newton's method in log |x|, for tails that are log-concave there.

    The quantile must have the sign of `initial_x`. A step outside the bracket bisects it instead.
    """
    d, initial_x, levels = lax.stop_gradient((d, initial_x, (log_below, log_above)))
    dtype, is_below = log_below.dtype, log_below < log_above
    eps, target = float(jnp.finfo(dtype).eps), jnp.where(is_below, *levels)

    def newton_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, low, high, is_done, step_count = state
        tail = jnp.where(is_below, *d.unchecked_log_tails(x))
        residual = jnp.where(is_below, tail - target, target - tail)
        is_past, rank = jnp.where(jnp.isnan(tail), x > 0, residual >= 0), float_to_rank(x)
        low, high = select_tree(is_past, (low, rank), (jnp.minimum(rank + 1, high), high))
        step = -residual * jnp.sign(x) * jnp.exp(tail - d.unchecked_log_prob(x) - jnp.log(abs(x)))
        newton = x + x * jnp.expm1(step)
        is_valid_step = (
            (float_to_rank(newton) >= low - 1) & (float_to_rank(newton) <= high) & (newton != 0)
        )
        is_valid_step &= jnp.isfinite(newton) & (tail > _MIN_NEWTON_LOG_TAIL)
        # The error after a step is about the square of that step.
        is_converged = is_valid_step & (jnp.maximum(abs(step), abs(residual)) < eps**0.5)
        is_newton = is_converged | (
            is_valid_step & (newton != x) & (step_count < _MAX_NEWTON_STEPS) & (low < high)
        )
        next_x = jnp.where(is_newton, newton, rank_to_float(compute_midpoint(low, high), dtype))
        return (
            jnp.where(is_done, x, next_x),
            low,
            high,
            is_done | is_converged | (low >= high),
            step_count + 1,
        )

    def should_continue(state: tuple[Array, ...]) -> Array:
        return ~state[3].all() & (state[4] < _MAX_NEWTON_STEPS + 8 * dtype.itemsize)

    shape = jnp.broadcast_shapes(initial_x.shape, target.shape, d.batch_shape)
    low, high = (float_to_rank(jnp.full(shape, bound, dtype)) for bound in d._bounds())
    first = rank_to_float(
        jnp.clip(float_to_rank(jnp.nan_to_num(initial_x)), low + 1, high - 1), dtype
    )
    is_done = jnp.broadcast_to(jnp.isnan(target), shape)
    start: tuple[Array, ...] = first, low, high, is_done, jnp.zeros((), int)
    return run_while(should_continue, newton_step, start)[0]


def attach_implicit_gradient(
    d: SupportsTails, x: Values, log_below: Values, log_above: Values
) -> Values:
    """Return the quantile `x`, with derivatives from the implicit function theorem."""
    return preserve_jvp_rules(_implicit_quantile)(d, lax.stop_gradient(x), log_below, log_above)


@jax.custom_jvp
def _implicit_quantile(d: SupportsTails, x: Values, log_below: Values, log_above: Values) -> Values:
    return x


@_implicit_quantile.defjvp
def _implicit_quantile_jvp(
    primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    (d, _, log_below, log_above), (d_dot, _, below_dot, above_dot) = primals, tangents
    x, is_below = attach_implicit_gradient(*primals), log_below < log_above
    # A tangent of size |x| keeps the derivative in range for a quantile of 1e±30.
    unit = lax.stop_gradient(jnp.where(jnp.isfinite(x) & (jnp.abs(x) > 1), jnp.abs(x), 1))

    def tail(d: SupportsTails, x: Array) -> Array:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return jnp.where(is_below, *d.unchecked_log_tails(x))

    x_derivative = jax.jvp(lambda x: tail(d, x), (x,), (unit,))[1]
    parameter_tangent = jax.jvp(lambda d: tail(d, x), (d,), (d_dot,))[1]
    is_flat = x_derivative == 0
    inverse_derivative = jnp.where(is_flat, 0, unit / jnp.where(is_flat, 1, x_derivative))
    return x, (jnp.where(is_below, below_dot, above_dot) - parameter_tangent) * inverse_derivative
