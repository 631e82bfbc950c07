"""Limits of the powers of a non-negative matrix, by repeated squaring.

Squaring needs no subtraction, so it stays accurate for a slowly mixing chain, where an eigensolver
or a linear solve would not. If the powers underflow, a slower method with integer exponents is the
fallback.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import matmul
from jaxinfo._core.numerics.extended_range import ExtendedFloat
from jaxinfo._core.numerics.special import is_double, log_or_neg_inf
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels.gaussian.triangular import Matrix, identity_like
from jaxinfo._kernels.loops.items import any_over_batch

Edges = Bool[Array, "*batch nodes nodes"]
PerMatrix = Float[Array, "*batch"]

_MAX_SQUARINGS = 80  # a chain that needs more has probabilities near float32's underflow
_FINAL_SQUARINGS = 3  # after the rows agree to 1e-3. Each doubles the digits on which they do.


def compute_reachability(edges: Edges) -> Edges:
    """Whether a path of any length, 0 included, leads from each row's node to each column's."""

    def extend(state: tuple[Edges, Array]) -> tuple[Edges, Array]:
        paths = state[0].astype(jnp.float32)
        longer = matmul(paths, paths) > 0
        return longer, (longer != state[0]).any() & ~longer.all()

    initial_paths = edges | jnp.eye(edges.shape[-1], dtype=bool)
    return lax.while_loop(lambda state: state[1], extend, (initial_paths, ~initial_paths.all()))[0]


def compute_stationary_probs(
    probs: Matrix, log_probs: Matrix, is_recurrent: Bool[Array, "*batch states"]
) -> Float[Array, "*batch states"]:
    """The π with π·P = π, for a chain whose recurrent states are one closed class."""

    def square(power: Matrix, remaining: Array) -> tuple[Matrix, Array]:
        power = matmul(power, power)
        power /= power.sum(-1, keepdims=True)
        detached = lax.stop_gradient(power)
        column_max, column_min = detached.max(-2), detached.min(-2)
        is_unconverged = jnp.where(
            is_recurrent, column_max - column_min > 1e-3 * column_max, column_max > 1e-3
        )
        return power, jnp.where(any_over_batch(is_unconverged), _FINAL_SQUARINGS + 1, remaining - 1)

    # A scan, unlike a while loop, can be differentiated.
    def step(state: tuple[Matrix, Array], _: None) -> tuple[tuple[Matrix, Array], None]:
        return lax.cond(state[1] > 0, square, lambda *operands: operands, *state), None

    lazy_chain = (7 * probs + identity_like(probs)) / 8  # the same π, and no period
    remaining = cast_varying_like(jnp.int32(_FINAL_SQUARINGS + 1), probs)
    power, remaining = lax.scan(step, (lazy_chain, remaining), length=_MAX_SQUARINGS)[0]
    limit = power.mean(-2)
    limit -= lax.stop_gradient(jnp.where(is_recurrent, 0, limit))
    is_inaccurate = (remaining > 0) | (is_recurrent & (limit < 1e-12)).any()
    return _apply_fallback(is_inaccurate, _solve_by_elimination, limit, log_probs, is_recurrent)


def log_spectral_radius(matrix: Matrix) -> PerMatrix:
    # Edges between strongly connected components add only polynomial growth, which would dominate
    # the result.
    power = jnp.where(compute_reachability(matrix > 0).mT, matrix, 0)

    def square(power: Matrix, _: None) -> tuple[Matrix, PerMatrix]:
        norm = power.sum(-1).max(-1)
        power = power / jnp.where(norm == 0, 1, norm)[..., None, None]
        return matmul(power, power), norm

    weights = jnp.asarray([0.5**k for k in range(60 if is_double(power) else 32)], power.dtype)
    norms = lax.scan(square, power, length=len(weights))[1]
    value = matmul(log_or_neg_inf(jnp.moveaxis(norms, 0, -1)), weights)
    # A square far smaller than its factors comes from their smallest entries, which may underflow.
    is_inaccurate = ((norms[0] > 0) & ~(norms[1:].min(0) > 1e-6)).any()
    return _apply_fallback(
        is_inaccurate, lambda x: _compute_extended_log_radius(x, weights), value, power
    )


def _apply_fallback(
    is_inaccurate: Array,
    fallback: Callable[..., Array],
    result: Array,
    matrix: Matrix,
    *args: Array,
) -> Array:
    """Return `result`, or if `is_inaccurate`, `fallback` of each matrix of the batch."""
    for _ in matrix.shape[:-2]:
        fallback = jax.vmap(fallback)
    return lax.cond(
        any_over_batch(is_inaccurate), jax.checkpoint(fallback), lambda *_: result, matrix, *args
    )


def _solve_by_elimination(
    log_probs: Matrix, is_recurrent: Bool[Array, " states"]
) -> Float[Array, " states"]:
    """Grassmann, Taksar and Heyman's method, which eliminates one state at a time."""
    order, index = jnp.argsort(~is_recurrent), jnp.arange(len(log_probs))

    def eliminate(transitions: ExtendedFloat, k: Array) -> tuple[ExtendedFloat, ExtendedFloat]:
        exits = transitions.take(k).mask_with(index < k)
        exit_mass = exits.sum().add(ExtendedFloat.from_float((k < 1).astype(log_probs.dtype)))
        entries = transitions.take((slice(None), k)).mask_with(index < k).divide(exit_mass)
        return transitions.add(entries.take((slice(None), None)).multiply(exits)), entries

    def back_substitute(
        masses: ExtendedFloat, step: tuple[Array, ExtendedFloat]
    ) -> tuple[ExtendedFloat, None]:
        k, entries = step
        return masses.add(masses.multiply(entries).sum().mask_with(index == k)), None

    # In groups, so that a gradient saves the matrix of only some of the steps.
    group_size = math.isqrt(len(log_probs) - 1) + 1
    steps = jnp.maximum(len(log_probs) - 1 - jnp.arange(group_size * group_size), 0)
    group = jax.checkpoint(
        lambda transitions, ks: lax.scan(jax.checkpoint(eliminate), transitions, ks)
    )
    transitions = ExtendedFloat.from_log(log_probs[order][:, order])
    entries = lax.scan(group, transitions, steps.reshape(group_size, group_size))[1]
    entries = jax.tree.map(lambda x: x.reshape(group_size * group_size, -1), entries)
    first = ExtendedFloat.from_float(
        cast_varying_like((index == 0).astype(log_probs.dtype), log_probs)
    )
    masses = lax.scan(back_substitute, first, (steps, entries), reverse=True)[0]
    scaled = masses.align_mantissa(masses.exponent.max())
    return (scaled / scaled.sum())[jnp.argsort(order)]


def _compute_extended_log_radius(matrix: Matrix, weights: Float[Array, " squarings"]) -> PerMatrix:
    @jax.checkpoint
    def square(power: ExtendedFloat, _: None) -> tuple[ExtendedFloat, Array]:
        norm = power.sum()
        power = power.divide(
            norm.add(ExtendedFloat.from_float((norm.mantissa == 0).astype(matrix.dtype)))
        )
        power = power.mask_with(power.exponent > -(1 << 24))
        multiply_row = jax.checkpoint(
            lambda row: row.take((slice(None), None)).multiply(power).sum(0)
        )
        return lax.map(multiply_row, power), norm.log()

    return matmul(
        lax.scan(square, ExtendedFloat.from_float(matrix), length=len(weights))[1], weights
    )
