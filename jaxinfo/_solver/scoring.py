"""Damped Fisher scoring: Levenberg-Marquardt steps on a quadratic model of the loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.batched_cond import cond_any, select_state
from jaxinfo._solver.curvature import Vector, compute_whitening
from jaxinfo._solver.preconditioning import Preconditioner, clip_gap, estimate_loss_rounding
from jaxinfo._solver.problem import Iterate, Solver, Tolerances

_MAX_SETTLED_STEPS, _MAX_STALLED_STEPS = 6, 40
_MAX_GAP = 1e30  # the loop reads an infinite gap as a change of coordinates
_MIN_DAMPING = 1e-30
# Ratios of the actual to the predicted decrease that lower the damping, and that raise it.
_GOOD_RATIO, _POOR_RATIO = 0.75, 0.25
_DAMPING_DECREASE, _DAMPING_INCREASE = 3, 2
_MIN_NORM_RATIO = 0.2  # a step that shrinks a column norm further has entered a plateau
_OBSERVED_SCALE_DECAY = 0.5  # of the running maximum, since observed scores shrink with the loss
_QUADRATIC_GAP_RATIO = 0.05  # of successive gaps, under quadratic convergence
_SLOW_GAP_FACTOR = 1000  # of the final gap, which suffices for slower convergence
# A step reuses the information if its ratio is in this range and the gap shrinks by this factor.
_REUSE_RATIO_RANGE, _REUSE_GAP_RATIO = (0.5, 2.0), 0.5
_SADDLE_GRADIENT = 0.1  # the minimum whitened gradient along a direction of negative curvature


class Quadratic(NamedTuple):
    """The loss near `coordinates.center`, whose curvature along `coordinates.basis` is 1."""

    loss: Scalar
    gradient: Vector  # in the displacement
    coordinates: Preconditioner
    # The square root of the information's diagonal. None if the displacement is already scaled.
    column_norms: Vector | None = None
    # For expected information: the factor of each column norm that is due to a fitted noise scale.
    norm_units: Vector | None = None
    is_concave: Bool[Array, " size"] | None = None  # for each column of the basis
    orthant: Vector | None = None  # ±1 or 0 where an L1 penalty bounds the step, otherwise NaN
    is_reused: Bool[Array, ""] | None = None  # whether the information is from an earlier point
    saddle_gradient: Scalar | None = None  # `_SADDLE_GRADIENT`, for the magnitude of this loss

    def compute_whitened_gradient(self) -> Vector:
        gradient = matmul(self.gradient, self.coordinates.basis)
        if self.is_concave is None or self.saddle_gradient is None:
            return gradient
        is_saddle = self.is_concave & (jnp.abs(gradient) < self.saddle_gradient)
        return jnp.where(is_saddle, jnp.copysign(self.saddle_gradient, gradient), gradient)

    def compute_gap(self) -> Scalar:
        return jnp.minimum(jnp.square(self.compute_whitened_gradient()).sum() / 2, _MAX_GAP)


class Expansion(Record):
    """The part of a problem that scoring needs."""

    @property
    def is_worth_reusing(self) -> bool:
        """Whether `expand` costs many calls of `compute_loss_and_gradient`."""
        return False

    def compute_loss_and_gradient(self, params: PyTree) -> tuple[Scalar, Vector]:
        raise NotImplementedError

    def summarize_rows(self) -> PyTree:
        """Return what `expand` can use in place of the rows. It is computed once."""
        return None

    def expand(self, params: PyTree, summary: PyTree) -> Quadratic:
        raise NotImplementedError

    def apply_step(self, quadratic: Quadratic, displacement: Vector) -> PyTree:
        raise NotImplementedError


class _State(NamedTuple):
    quadratic: Quadratic  # at the last accepted point
    scales: Vector | None  # the metric of the damping
    damping: Scalar
    rejection_factor: Scalar  # multiplies the damping at the next rejected step
    summary: PyTree


@compiled()
def _expand(problem: Any, params: PyTree, summary: PyTree) -> Quadratic:
    """Compiled so that it is traced once."""
    with jax.default_matmul_precision("highest"):
        quadratic = problem.expansion.expand(params, summary)
    if quadratic.is_concave is not None:
        magnitude = jnp.clip(jnp.abs(quadratic.loss), problem.loss_unit, 1)
        quadratic = quadratic._replace(saddle_gradient=_SADDLE_GRADIENT * jnp.sqrt(magnitude))
    if problem.expansion.is_worth_reusing:
        return quadratic._replace(is_reused=jnp.zeros((), bool))
    return quadratic


def _update_or_expand(problem: Any, state: _State, params: PyTree, step: Vector) -> Quadratic:
    """Return the model at `params`, from a BFGS update of the last one while that predicts well.

    `step` is the whitened step to `params`. The model at which a run converges is never reused.
    """
    old = state.quadratic
    loss, gradient = problem.expansion.compute_loss_and_gradient(params)
    basis = old.coordinates.basis
    delta = matmul(gradient - old.gradient, basis)
    curvature = (step * delta).sum()
    # The product form of the update, which keeps the columns of the basis that are 0.
    factor = step * lax.rsqrt(curvature * jnp.square(step).sum()) - delta / curvature
    basis += jnp.outer(matmul(basis, step), factor)
    coordinates = old.coordinates._replace(center=params, basis=basis)
    updated = old._replace(
        loss=loss, gradient=gradient, coordinates=coordinates, is_reused=jnp.ones((), bool)
    )
    gap, old_gradient = updated.compute_gap(), old.compute_whitened_gradient()
    predicted = -(step * (old_gradient + step / 2)).sum()
    ratio = -(step * (old_gradient + delta / 2)).sum() / predicted
    is_reusable = (ratio > _REUSE_RATIO_RANGE[0]) & (ratio < _REUSE_RATIO_RANGE[1])
    is_reusable &= (gap < _REUSE_GAP_RATIO * old.compute_gap()) & jnp.isfinite(old.loss)
    is_reusable &= gap > problem.get_tolerances(gap.dtype).final_gap
    return cond_any(~is_reusable, lambda: _expand(problem, params, state.summary), updated)


def _solve_damped(state: _State, gradient: Vector) -> Vector:
    """Return the whitened s that minimizes gradient·s + (|s|² + damping·|scales·basis·s|²) / 2."""
    basis = state.quadratic.coordinates.basis
    if state.scales is None:
        return -gradient / (1 + state.damping * jnp.square(basis).sum(0))
    factor = compute_whitening(jnp.sqrt(state.damping) * state.scales[:, None] * basis, 1.0)
    return -matmul(factor, matmul(gradient, factor))


def _update_scales(scales: Any, old: Any, new: Any) -> tuple[Vector | None, Bool[Array, ""]]:
    """Return the running maximum of the column norms, and whether a step entered a plateau."""
    if scales is None:
        return None, jnp.zeros((), bool)
    if new.norm_units is None:
        return jnp.maximum(new.column_norms, _OBSERVED_SCALE_DECAY * scales), jnp.zeros((), bool)
    conversion = jnp.where(old.norm_units > 0, new.norm_units / old.norm_units, 0)
    has_vanished = new.column_norms < _MIN_NORM_RATIO * conversion * old.column_norms
    if old.is_reused is not None:  # reused norms are from several steps earlier
        has_vanished &= ~old.is_reused
    return jnp.maximum(new.column_norms, conversion * scales), has_vanished.any()


class Scoring(Solver):
    """For a problem with an `expansion`. Each step evaluates one candidate, with no line search."""

    max_steps: int | None = static(default=None)  # before descent takes over

    @property
    def fallback_step(self) -> int | None:
        return self.max_steps

    def get_tolerances(self, problem: Any, dtype: np.dtype) -> Tolerances:
        return problem.get_tolerances(dtype)._replace(
            max_settled_steps=_MAX_SETTLED_STEPS, max_stalled_steps=_MAX_STALLED_STEPS
        )

    def init(self, problem: Any, params: PyTree) -> _State:
        # The first step evaluates `params`, so that the expansion is compiled only inside the loop.
        summary = problem.expansion.summarize_rows()
        shapes = jax.eval_shape(_expand, problem, params, summary)
        placeholder = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        coordinates = placeholder.coordinates._replace(center=params)
        placeholder = placeholder._replace(loss=placeholder.loss + np.inf, coordinates=coordinates)
        one = jnp.ones_like(placeholder.loss)
        return _State(placeholder, placeholder.column_norms, one, one, summary)

    def get_noop_state(self, first: _State, last: _State) -> _State:
        return last

    def get_coordinates(self, state: _State) -> Preconditioner | None:
        return None if state.scales is None else state.quadratic.coordinates

    def step(self, problem: Any, state: _State) -> tuple[Iterate, _State]:
        old, is_first = state.quadratic, jnp.isposinf(state.quadratic.loss)
        gradient = old.compute_whitened_gradient()
        step = _solve_damped(state, gradient)
        displacement = matmul(old.coordinates.basis, step)
        candidate = problem.expansion.apply_step(old, displacement)
        candidate = select_state(is_first, old.coordinates.center, candidate)
        if old.is_reused is None:
            new = _expand(problem, candidate, state.summary)
        else:
            new = _update_or_expand(problem, state, candidate, step)
        # The barriers keep XLA from compiling these formulas into each kernel that reads them.
        new, gap = lax.optimization_barrier((new, new.compute_gap()))
        scales, is_on_plateau = _update_scales(state.scales, old, new)

        # The gradients resolve a decrease that the loss rounds away. If the step is so short only
        # because of the damping, it counts as a success, so that the next one is longer.
        predicted, decrease = -(step * (gradient + step / 2)).sum(), old.loss - new.loss
        rounding = estimate_loss_rounding(problem, old.loss, old.coordinates)
        trapezoid = -((old.gradient + new.gradient) * displacement).sum() / 2
        is_overdamped = (predicted < rounding) & (old.compute_gap() > rounding)
        estimate = jnp.where(is_overdamped, predicted, trapezoid)
        ratio = jnp.where(jnp.abs(decrease) < rounding, estimate, decrease) / predicted
        is_accepted = (ratio > 0) & jnp.isfinite(new.loss) & ~jnp.isnan(gap) & ~is_on_plateau
        ratio = lax.optimization_barrier(ratio)

        # A damping of at most the gap keeps the convergence quadratic near the optimum.
        damping = jnp.where(ratio < _POOR_RATIO, _DAMPING_INCREASE * state.damping, state.damping)
        damping = jnp.where(
            ratio > _GOOD_RATIO, jnp.minimum(damping / _DAMPING_DECREASE, gap), damping
        )
        damping = jnp.maximum(jnp.where(is_first, jnp.minimum(gap, 1), damping), _MIN_DAMPING)
        accepted = _State(new, scales, damping, jnp.full_like(damping, _DAMPING_INCREASE), None)
        damping = jnp.minimum(state.rejection_factor * state.damping, 1 / _MIN_DAMPING)
        rejected = _State(
            old, state.scales, damping, _DAMPING_INCREASE * state.rejection_factor, None
        )
        state = select_state(is_first | is_accepted, accepted, rejected)._replace(
            summary=state.summary
        )

        loss, coordinates = state.quadratic.loss, state.quadratic.coordinates
        gap = clip_gap(problem, state.quadratic.compute_gap(), coordinates)
        if state.scales is None:
            # These steps converge quadratically unless only rounding or a degenerate direction is
            # left. Under vmap, that slow tail would delay the entire batch.
            final_gap = problem.get_tolerances(gap.dtype).final_gap
            is_slow = ~is_first & (gap > _QUADRATIC_GAP_RATIO * old.compute_gap())
            gap = jnp.where(is_slow & (gap < _SLOW_GAP_FACTOR * final_gap), 0, gap)
        rounding = estimate_loss_rounding(problem, loss, coordinates)
        return Iterate(coordinates.center, loss, gap, rounding, gap < coordinates.noise), state
