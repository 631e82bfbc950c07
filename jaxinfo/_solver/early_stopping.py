"""Early stopping: selecting the iterate with the lowest validation loss."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxinfo._core.arrays import compute_dtype
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.pytrees.record import static
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.problem import (
    Index,
    Iterate,
    Problem,
    Solution,
    Solver,
    Status,
    Tolerances,
    select_status,
)


class _State(NamedTuple):
    inner: PyTree
    steps: Index
    training_losses: Float[Array, " max_steps"]


class EarlyStopping(Solver):
    """Takes the steps of `inner`, but reports the validation loss to the termination test."""

    inner: Solver
    validation: Problem
    max_steps: int = static()
    patience: int | None = static()

    def get_tolerances(self, problem: Problem, dtype: np.dtype) -> Tolerances:
        tolerances = self.inner.get_tolerances(problem, dtype)
        patience = self.patience or tolerances.max_settled_steps
        return tolerances._replace(max_settled_steps=patience, max_stalled_steps=patience)

    def init(self, problem: Problem, params: PyTree) -> _State:
        losses = jnp.zeros(self.max_steps, compute_dtype(params))
        return _State(self.inner.init(problem, params), jnp.zeros((), jnp.int32), losses)

    def get_noop_state(self, first: _State, last: _State) -> _State:
        return last._replace(inner=self.inner.get_noop_state(first.inner, last.inner))

    def step(self, problem: Problem, state: _State) -> tuple[Iterate, _State]:
        iterate, inner = self.inner.step(problem, state.inner)
        losses = state.training_losses
        losses = losses.at[state.steps].set(iterate.loss.astype(losses.dtype))
        validation_loss = mask_invalid(
            self.validation.loss(iterate.params), jnp.isfinite(iterate.loss)
        )
        return iterate._replace(loss=validation_loss), _State(inner, state.steps + 1, losses)

    def finalize(self, best: Solution, state: _State) -> Solution:
        return self.inner.finalize(
            _restore_training_losses(best, state.training_losses), state.inner
        )


@compiled(fast_compile=True)
def _restore_training_losses(best: Solution, losses: Float[Array, " max_steps"]) -> Solution:
    return replace(
        best,
        loss=losses[(best.history == best.loss).argmax()],
        history=losses,
        validation_history=mask_invalid(
            best.pad_history(), best.status != Status.INVALID_INPUT.value
        ),
        status=select_status(
            best.status == Status.STALLED.value, Status.STOPPED_EARLY, best.status
        ),
    )
