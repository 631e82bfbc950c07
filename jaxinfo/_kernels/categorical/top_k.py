"""Rows over a few listed classes, with all other classes merged into one last outcome.

Each value carries its rounding error, so that the divergence of a close pair stays accurate.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxinfo._core.arrays import upcast_half
from jaxinfo._core.constraints import find_row_epsilon
from jaxinfo._core.numerics.compensated import two_difference, two_log
from jaxinfo._core.numerics.derivatives import with_derivative, with_tangent_of
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.tracing.sharding import find_sharded_mesh
from jaxinfo._kernels.categorical.normalizer import normalizer_excess
from jaxinfo._kernels.categorical.rows import CategoricalParams, PerRow, normalize_rows, row_sum

Indices = Int[Array, "*#batch listed"]
PerListed = Float[Array, "*#batch listed"]


def _compute_residual_mass(log_probs: PerListed) -> PerRow:
    """1 − Σ exp(log_probs), without the rounding of the exponentials or of their sum."""
    probs = jnp.exp(log_probs)
    logs, detached = lax.stop_gradient((log_probs, probs))
    is_normal = detached >= jnp.finfo(probs.dtype).tiny
    hi, lo = two_log(jnp.where(is_normal, detached, 1))
    errors = detached * jnp.where(is_normal, (logs - hi) - lo, 0)
    grid = 2 * float(jnp.finfo(probs.dtype).eps)  # on which sums near 1 are exact
    coarse = jnp.round(detached / grid) * grid
    exact = (1 - row_sum(coarse)) - row_sum((detached - coarse) + errors)
    return with_derivative(exact, -row_sum(probs))


def build_top_k_params(
    log_probs: PerListed, other: CategoricalParams | None = None, *, is_reference: bool = False
) -> CategoricalParams:
    """The listed classes and the remainder, which is known only to the rounding of `log_probs`.

    That rounding never makes a divergence from or to `other` infinite. A remainder within it is 0
    if that of `other` is. With `is_reference`, one that rounded to 0 takes the value in `other`.
    """
    upcast = upcast_half(log_probs)
    residual = _compute_residual_mass(upcast)
    is_padding = (upcast == -jnp.inf).all(-1, keepdims=True)
    entropy = -weighted_sum(upcast, jnp.exp(upcast), -1)[..., None]
    rounding = lax.stop_gradient(2e-5 + find_row_epsilon(log_probs)[..., None] * entropy)
    min_mass = jnp.asarray(jnp.finfo(upcast.dtype).tiny)
    if other is not None and is_reference:
        other_residual = lax.stop_gradient(normalize_rows(other).probs[..., -1:])
        is_rounded_to_zero = (residual < min_mass) & (other_residual < rounding - residual)
        substitute = jnp.maximum(other_residual, min_mass).astype(residual.dtype)
        residual = jnp.where(is_rounded_to_zero, substitute, residual)
    if other is not None:
        min_mass = jnp.where(other.support[..., -1:], min_mass, rounding)
    is_possible = (residual >= min_mass) & ~is_padding
    hi, lo = two_log(jnp.where(is_possible, residual, 1))
    upcast = jnp.broadcast_to(upcast, hi.shape[:-1] + upcast.shape[-1:])
    return CategoricalParams(
        jnp.concatenate([upcast, jnp.where(is_possible, hi, -jnp.inf)], -1),
        log_lo=jnp.concatenate([jnp.zeros_like(upcast), lo], -1),
    )


def _extract_classes(rows: CategoricalParams, indices: Indices) -> tuple[Array, Array]:
    """Return the values at `indices`, and all the values with those set to impossible."""

    @partial(jnp.vectorize, signature="(c),(k)->(k),(c)")
    def take(values: Array, indices: Array) -> tuple[Array, Array]:
        listed = values.at[indices].get(mode="fill", fill_value=rows.impossible)
        if rows.are_probs:
            return listed, values.at[indices].set(0, mode="drop")
        # Gather first, so that the scatter can run in place.
        gathered, detached = lax.optimization_barrier(lax.stop_gradient((listed, values)))
        others = detached.at[indices].set(-jnp.inf, mode="drop")
        # The kernels ignore the tangent of a −inf logit. Zeroing it would take several passes.
        return with_tangent_of(gathered, listed), with_tangent_of(others, values)

    if (mesh := find_sharded_mesh((rows.values, indices))) is None:
        return take(rows.values, indices)
    # JAX cannot type an index on explicit axes. The compiler partitions it without a gather.
    *batch, classes = jax.typeof(rows.values + indices[..., :1]).sharding.spec
    specs = PartitionSpec(*batch, None), PartitionSpec(*batch, classes)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(take, out_sharding=specs)(rows.values, indices)


def merge_unlisted_classes(rows: CategoricalParams, indices: Indices) -> CategoricalParams:
    """The listed classes of `rows`, and their complement. A negative index is ignored."""
    listed, unlisted = _extract_classes(rows, jnp.where(indices < 0, rows.class_count, indices))
    # The complement is summed directly, since 1 minus the listed mass would cancel.
    listed, others = upcast_half(listed), rows.with_values(unlisted)
    if rows.are_probs:
        return rows.with_values(jnp.concatenate([listed, row_sum(upcast_half(others.values))], -1))
    max_unlisted = upcast_half(others.row_max())
    candidates = rows.with_values(jnp.concatenate([listed, max_unlisted], -1))
    hi, lo = two_difference(
        candidates.fill_impossible(candidates.values),
        candidates.fill_impossible(candidates.row_max()),
    )
    log_hi, log_lo = two_log(1 + normalizer_excess(others, max_unlisted)[..., None])
    if rows.temperature is not None:
        log_hi, log_lo = (x * upcast_half(rows.temperature) for x in (log_hi, log_lo))
    last_hi, last_lo = two_difference(hi[..., -1:], -log_hi)
    hi = jnp.concatenate([hi[..., :-1], last_hi], -1)
    lo = jnp.concatenate([lo[..., :-1], lo[..., -1:] + last_lo + log_lo], -1)
    return CategoricalParams(
        jnp.where(candidates.support, hi, -jnp.inf), rows.temperature, lax.stop_gradient(lo)
    )


def shift_log_errors(
    p: CategoricalParams, q: CategoricalParams
) -> tuple[CategoricalParams, CategoricalParams]:
    """Shift `log_lo` to be 0 at p's most probable outcome, which is the kernels' reference."""
    is_max = p.values == p.row_max()

    def shift_log_lo(rows: CategoricalParams) -> CategoricalParams:
        if (lo := rows.log_lo) is None:
            return rows
        return replace(rows, log_lo=lo - jnp.where(is_max, lo, 0).sum(-1, keepdims=True))

    return shift_log_lo(p), shift_log_lo(q)
