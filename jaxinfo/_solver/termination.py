"""Tracking the best iterate and the progress of a run, and deciding when it ends."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxinfo._core.arrays import Scalar
from jaxinfo._solver.batched_cond import select_state
from jaxinfo._solver.problem import (
    Index,
    Iterate,
    Solution,
    Status,
    Tolerances,
    estimate_rounding,
    select_status,
)

RUNNING = -1  # the status of a run that has not ended

# Multiples of the rounding error within which a loss ties with the best: in the same coordinates,
# and after they have changed.
_TIE_TOLERANCE, _RESET_TOLERANCE = 4, 100
_PROGRESS_GAP_RATIO = 0.5  # at a tied loss, a gap that shrinks by this factor counts as progress


class Progress(NamedTuple):
    """The loss and the gap when either last improved by more than rounding."""

    loss: Scalar
    gap: Scalar
    stalled_steps: Index  # since then


class Termination(NamedTuple):
    tolerances: Tolerances
    max_steps: int

    def record_iterate(
        self, best: Solution, progress: Progress, iterate: Iterate
    ) -> tuple[Solution, Progress]:
        """Return `best` and `progress` after one more step, which evaluated `iterate`."""
        params, loss, gap, rounding, is_gap_noise = iterate
        # Without the barrier, XLA compiles these formulas into each kernel that reads them.
        dtype = best.loss.dtype
        loss, gap = lax.optimization_barrier((loss.astype(dtype), gap.astype(dtype)))
        rounding = estimate_rounding(loss) if rounding is None else rounding
        is_finite = jnp.isfinite(loss) & ~jnp.isnan(gap)

        # Among losses that differ only by rounding, the smaller gap is nearer the optimum.
        is_tied = loss <= jnp.minimum(best.loss, progress.loss) + _TIE_TOLERANCE * rounding
        is_best = is_finite & ((loss < best.loss - rounding) | (is_tied & (gap <= best.gap)))
        # An infinite gap signals new coordinates, in which the earlier gaps are not comparable.
        is_reset = is_finite & jnp.isinf(gap) & (loss <= best.loss + _RESET_TOLERANCE * rounding)
        params, best_loss, best_gap = select_state(
            is_best | is_reset, (params, loss, gap), (best.params, best.loss, best.gap)
        )
        has_improved = loss < progress.loss - rounding
        has_improved |= is_tied & (gap < _PROGRESS_GAP_RATIO * progress.gap)
        min_loss = jnp.where(is_reset, loss, jnp.minimum(loss, progress.loss))
        improved = Progress(min_loss, gap, jnp.zeros_like(progress.stalled_steps))
        stalled = progress._replace(stalled_steps=progress.stalled_steps + 1)
        progress = select_state(has_improved | is_reset, improved, stalled)

        tolerances, steps = self.tolerances, best.steps + 1
        has_stalled = progress.stalled_steps >= tolerances.max_stalled_steps
        # On a ridge the gap is underestimated, and the loss needs many steps to show a decrease.
        has_settled = progress.stalled_steps >= tolerances.max_settled_steps
        has_settled &= has_stalled | is_gap_noise
        has_settled &= best_gap < tolerances.acceptable_gap
        has_converged = has_settled | (best_gap < tolerances.final_gap)
        status = select_status(steps >= self.max_steps, Status.MAX_STEPS, RUNNING)
        status = select_status(has_stalled, Status.STALLED, status)
        status = select_status(~is_finite, Status.NOT_FINITE, status)
        status = select_status(has_converged, Status.CONVERGED, status)
        history = lax.dynamic_update_index_in_dim(best.history, loss, best.steps, 0)
        return Solution(params, best_loss, best_gap, steps, history, status), progress
