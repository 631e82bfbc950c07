"""The status of a `fit_model` run whose information matrix is singular or does not fit the loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxinfo._core.arrays import Scalar
from jaxinfo._solver.batched_cond import cond_any
from jaxinfo._solver.curvature import Vector, compute_column_norms
from jaxinfo._solver.identification import (
    Flags,
    find_joint_null_space,
    find_unbounded,
    get_rank_tolerance,
    is_quadratic,
)
from jaxinfo._solver.preconditioning import compute_probe_radius, has_ended_near_optimum
from jaxinfo._solver.problem import UNDECIDED, Index, Solution, Status, select_status
from jaxinfo.distributions import fit_hooks
from jaxinfo.fitting.regression.information import ConditionalInformation

# The standard error of a saturated parameter exceeds this multiple of its value under unit weights.
_SATURATED_ERROR_RATIO = 30
_MAX_COLLAPSED_WIDTH = 1e-4
_TANGENT_SCALE = 1e6  # so that the tangent of the smallest width does not underflow
_COLLINEAR_TOLERANCE_FACTOR = 30  # of the rank tolerance
_QUADRATIC_PROBE_ERRORS = 0.1  # the radius of the test for a quadratic loss, in standard errors
_EXACT_FIT_NOISE = 1.0  # the mean square of the predictions' rounding errors, in units of scale


class _Rank(NamedTuple):
    """Of the Jacobian of the predictions, which unlike the information does not saturate."""

    null_count: Array  # with logits normalized
    is_unidentified: Flags
    unidentified_count: Array  # without normalization, so a common shift of logits is not counted
    unit_errors: Vector  # the standard errors if each prediction had an information of 1
    smallest_singular_value: Scalar


def _compute_rank(information: ConditionalInformation, params: Vector, prior_root: Array) -> _Rank:
    designs = information.compute_designs(params)
    units = compute_column_norms(jnp.concatenate(designs))
    normalized, raw = (
        find_joint_null_space(design / units, prior_root / units) for design in designs
    )
    errors = jnp.where(
        prior_root.any(0), jnp.inf, jnp.linalg.norm(normalized.basis, axis=1) / units
    )
    return _Rank(
        normalized.null_count,
        normalized.is_flat & raw.is_flat,
        raw.null_count,
        errors,
        normalized.min_singular_value,
    )


def _compute_ranks(information: ConditionalInformation, params: Vector) -> tuple[_Rank, Array]:
    """Return the rank at `params`, and whether it is higher at other points."""
    likelihood, prior_root = information.likelihood, information.compute_prior_root(params)
    jitter = np.exp(np.random.default_rng(0).normal(size=(3, len(params))))
    generic = (params + 0.1) * (jitter * np.array([[1], [0.1], [0.01]])).astype(params.dtype)
    points = jnp.concatenate([params[None], likelihood.initial_params[None], generic])

    def evaluate(state: tuple[Array, _Rank, Array]) -> tuple[Array, _Rank, Array]:
        index, first, _ = state
        rank = _compute_rank(information, points[index], prior_root)
        first = jax.tree.map(lambda new, old: jnp.where(index == 0, new, old), rank, first)
        is_higher = rank.unidentified_count < first.unidentified_count
        is_done = is_higher | (first.unidentified_count == 0)
        return jnp.where(is_done, len(points), index + 1), first, is_higher

    zero = jnp.zeros((), int)
    placeholder = _Rank(zero, params > 0, zero, params, params[0])
    return lax.while_loop(
        lambda state: state[0] < len(points), evaluate, (zero, placeholder, zero > 0)
    )[1:]


def _has_collapsed_scale(
    information: ConditionalInformation, params: Vector, is_rounded: Bool[Array, ""]
) -> Bool[Array, ""]:
    """Whether a scale that depends on `params` is negligible relative to the targets.

    Unless the residuals are rounding errors, it must be below the spacing of floats at any target.
    """
    likelihood = information.likelihood

    def compute_widths(params: Vector) -> Array | None:
        return likelihood.map_rows(lambda d, _: fit_hooks.widths(d), params)

    direction = _TANGENT_SCALE * jnp.sin(jnp.arange(1, len(params) + 1, dtype=params.dtype))
    widths, tangent = jax.jvp(compute_widths, (params,), (direction,))
    if widths is None:
        return jnp.zeros((), bool)
    magnitudes = jnp.abs(likelihood.sample.rows[1])
    spacing = jnp.finfo(params.dtype).eps * magnitudes.min(where=magnitudes > 0, initial=1)
    max_width = jnp.where(is_rounded, _MAX_COLLAPSED_WIDTH * magnitudes.max(), spacing)
    return ((tangent != 0) & (widths < max_width)).any()


def diagnose_regression(
    information: ConditionalInformation, solution: Solution
) -> tuple[Index, Flags]:
    """Return the status, and which parameters diverge or are not identified."""
    likelihood, coordinates, params = information.likelihood, solution.coordinates, solution.params
    basis, status = coordinates.basis, solution.status
    is_near, no_flags = has_ended_near_optimum(solution), jnp.zeros_like(params, bool)
    if information.is_expected:
        radius = compute_probe_radius(likelihood, solution, _QUADRATIC_PROBE_ERRORS)[0]
        needs_probes = is_near & ~is_quadratic(likelihood.loss, params, basis, radius)
    else:
        needs_probes = is_near & coordinates.may_be_unbounded.any()
    # Residuals of exactly 0 leave no noise, and the scale then shrinks until it underflows.
    is_rounded = coordinates.noise > _EXACT_FIT_NOISE
    may_underflow = solution.loss < np.log(jnp.finfo(params.dtype).eps)
    may_underflow &= (status != Status.CONVERGED.value) | (likelihood.kink_weight is not None)
    may_underflow &= status <= Status.NOT_FINITE.value
    may_be_exact = may_underflow | (is_rounded & (status <= Status.STALLED.value))
    needs_recheck = needs_probes | may_be_exact | (is_near & coordinates.is_flat.any())
    if solution.is_preliminary:
        return select_status(needs_recheck, UNDECIDED, status), no_flags

    def diagnose_fully() -> tuple[Index, Flags]:
        rank, is_on_plateau = _compute_ranks(information, params)
        is_saturated, is_rank_deficient, is_unidentified = (
            coordinates.may_be_unbounded,
            no_flags,
            rank.is_unidentified,
        )
        if information.is_expected:
            # The information can lose a direction in which the predictions still change.
            has_lost_rank = (~basis.any(0)).sum() > rank.null_count
            is_rank_deficient = coordinates.is_flat & has_lost_rank
            is_collinear = (
                rank.smallest_singular_value
                < _COLLINEAR_TOLERANCE_FACTOR * get_rank_tolerance(params.dtype)
            )
            is_unidentified |= is_rank_deficient & is_collinear
            is_rank_deficient &= ~is_collinear
            if likelihood.prediction.is_discrete:
                errors = jnp.linalg.norm(basis, axis=1) * lax.rsqrt(likelihood.sample_size)
                is_saturated = errors > _SATURATED_ERROR_RATIO * rank.unit_errors
            else:
                is_on_plateau, is_rank_deficient = is_on_plateau | is_rank_deficient.any(), no_flags
        radius, rounding = compute_probe_radius(likelihood, solution, 1)
        is_unbounded = cond_any(
            needs_probes,
            lambda: find_unbounded(likelihood.loss, params, basis, radius, rounding, is_saturated),
            no_flags,
        )
        is_unbounded = (is_unbounded | is_rank_deficient) & is_near
        is_unidentified &= (status == Status.CONVERGED.value) & ~is_on_plateau
        result = select_status(is_on_plateau & is_near, Status.STALLED, status)
        if information.is_expected and not likelihood.may_have_kinks:
            # A gap that is neither negligible nor due to rounding bounds only a quadratic loss.
            max_gap = jnp.maximum(
                likelihood.get_tolerances(params.dtype).final_gap, coordinates.noise
            )
            result = select_status(needs_probes & (solution.gap > max_gap), Status.STALLED, result)
        result = select_status(is_unidentified.any(), Status.UNIDENTIFIED, result)
        result = select_status(is_unbounded.any(), Status.SEPARATED, result)
        is_exact = may_be_exact & _has_collapsed_scale(information, params, is_rounded)
        flags = (is_unbounded | is_unidentified) & ~is_exact
        return select_status(is_exact, Status.UNBOUNDED, result), flags

    return cond_any(needs_recheck, diagnose_fully, (status, no_flags))
