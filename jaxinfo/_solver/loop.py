"""The optimization loop, with restarts, a fallback solver and implicit derivatives.

Under a trace it is a single `while_loop`. An eager call runs the same compiled loop in chunks of
steps, so that it can show progress and be interrupted without a host callback.
"""

import contextlib
import time
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, PyTree

from jaxinfo._core.arrays import compute_dtype, is_traced, select_tree
from jaxinfo._core.deferred_checks import read_checks
from jaxinfo._core.deferred_imports import tqdm
from jaxinfo._core.host import xp
from jaxinfo._core.numerics.derivatives import differentiate_as
from jaxinfo._core.tracing.jit import compiled, preserve_jvp_rules
from jaxinfo._core.tracing.varying_axes import check_invariant
from jaxinfo._kernels.loops.items import call_with_blocked_vmap
from jaxinfo._solver.descent import choose_descent
from jaxinfo._solver.implicit import attach_implicit_derivatives, mask_derivatives
from jaxinfo._solver.problem import (
    UNDECIDED,
    Index,
    Options,
    Problem,
    Solution,
    Solver,
    Status,
    select_status,
)
from jaxinfo._solver.termination import RUNNING, Progress, Termination

PROGRESS_BAR_OPTIONS = {"disable": None, "delay": 2, "leave": False}
_MIN_CHUNK_SECONDS = 0.1
_MAX_SMALL_ELEMENTS = 1 << 16
_SMALL_CHUNK_STEPS, _LARGE_CHUNK_STEPS = 64, 4  # of the first chunk, below and above that size
_CHUNK_GROWTH = 4
TIED_LOSS_TOLERANCES = {4: 1e-5, 8: 1e-10}  # by item size; of tied runs, the first is selected


class _State(NamedTuple):
    best: Solution
    progress: Progress
    solver_state: PyTree


def minimize(problem: Problem, options: Options, solver: Solver | None = None) -> Solution:
    """Return the best restart, differentiable in the arrays of `problem` if it converged."""
    read_checks()
    if not problem.is_summed_over_shards:
        check_invariant(problem)
    has_derivatives = is_traced(problem)
    detached = jax.tree.map(lax.stop_gradient, problem) if has_derivatives else problem
    solver = solver or choose_solver(detached, options)
    with contextlib.nullcontext() if is_traced((detached, solver)) else jax.core.eval_context():
        result = _run_restarts(detached, solver, options)
    return attach_derivatives(problem, result) if has_derivatives else result


def choose_solver(problem: Problem, options: Options) -> Solver:
    solver = problem.get_default_solver() if options.optimizer is None else None
    return solver or choose_descent(problem, options)


def attach_derivatives(problem: Problem, solution: Solution) -> Solution:
    """Make `solution.params` differentiable in the arrays of `problem`, whose optimum it is."""
    get_optimum = differentiate_as(lambda _, optimum, __: optimum, _make_differentiable)
    params = preserve_jvp_rules(get_optimum)(problem, solution.params, solution.status)
    return replace(solution, params=params)


@compiled()
def _make_differentiable(problem: Problem, optimum: PyTree, status: Index) -> PyTree:
    optimum = lax.stop_gradient(optimum)
    params = problem.attach_derivatives(optimum)
    if params is None:
        params = attach_implicit_derivatives(problem, optimum)
    return mask_derivatives(status == Status.CONVERGED.value, params)


def _run_restarts(problem: Problem, solver: Solver, options: Options) -> Solution:
    def run_restart(index: Any) -> Solution:
        return _run_solver(
            problem, solver, _init_restart(problem, solver, index, options.max_steps)
        )

    def finish(run: Solution, max_loss: ArrayLike) -> Solution:
        if solver.fallback_step is None:
            return run
        if not (is_traced((run, max_loss)) or _is_unfinished(jax.device_get(run), max_loss)):
            return run
        descent = choose_descent(problem, options)
        resumed = _run_solver(problem, descent, _init_fallback(problem, descent, run, max_loss))
        if run.coordinates is None or not is_traced((run, max_loss)):
            return resumed
        # A finished run takes no step of descent, which then has no coordinates to report.
        return select_tree(jnp.asarray(_is_unfinished(run, max_loss)), resumed, run)

    def solve(params: PyTree, max_loss: ArrayLike) -> Solution:
        state = _init_from_params(problem, solver, params, options.max_steps)
        return finish(_run_solver(problem, solver, state), max_loss)

    if (best := problem.search(solve, options)) is not None:
        return best
    indices = np.arange(options.restarts, dtype=np.int32)
    if options.restarts == 1:
        best = run_restart(indices[0])
    elif is_traced((problem, solver)):
        runs = lax.map(run_restart, indices)
        best_index = _find_best_index(runs.loss, runs.status)
        best = jax.tree.map(lambda x: x[best_index], runs)
    else:
        results = [
            run_restart(i) for i in tqdm.tqdm(indices, desc="starts", **PROGRESS_BAR_OPTIONS)
        ]
        best = results[
            _find_best_index(
                np.array([x.loss for x in results]), np.array([x.status for x in results])
            )
        ]
    return finish(best, np.float32(np.inf))


def _find_best_index(losses: Any, statuses: Any) -> Any:
    # A collapsed run has the lowest loss, but must rank below every valid run.
    is_valid = xp.isfinite(losses) & (statuses != Status.COLLAPSED.value)
    losses = xp.where(is_valid | ~is_valid.any(), losses, np.inf)
    # Select the first of tied runs, so that rounding does not change the order of components.
    return xp.argmax(losses <= losses.min() + TIED_LOSS_TOLERANCES[losses.dtype.itemsize])


def _is_unfinished(run: Solution, max_loss: Any) -> Bool[ArrayLike, ""]:
    has_stopped = (run.status == Status.MAX_STEPS.value) | (run.status == Status.STALLED.value)
    return has_stopped & (run.steps < len(run.history)) & (run.loss < max_loss)


def _init_from_solution(problem: Problem, solver: Solver, best: Solution) -> _State:
    infinity, zero = jnp.full_like(best.loss, jnp.inf), jnp.zeros_like(best.steps)
    return _State(best, Progress(infinity, infinity, zero), solver.init(problem, best.params))


@compiled("max_steps", fast_compile=True)
def _init_restart(problem: Problem, solver: Solver, index: Index, max_steps: int) -> _State:
    return _init_from_params(problem, solver, problem.start(index), max_steps)


@compiled("max_steps", fast_compile=True)
def _init_from_params(problem: Problem, solver: Solver, params: PyTree, max_steps: int) -> _State:
    infinity, steps = jnp.full((), jnp.inf, compute_dtype(params)), jnp.zeros((), jnp.int32)
    status = select_status(problem.is_valid(), RUNNING, int(Status.INVALID_INPUT))
    history = jnp.zeros(max_steps, infinity.dtype)
    return _init_from_solution(
        problem, solver, Solution(params, infinity, infinity, steps, history, status)
    )


@compiled(fast_compile=True)
def _init_fallback(problem: Problem, solver: Solver, run: Solution, max_loss: ArrayLike) -> _State:
    status = select_status(jnp.asarray(_is_unfinished(run, max_loss)), RUNNING, run.status)
    # An earlier solver's gap is not comparable with this one's.
    run = replace(
        run, gap=jnp.full_like(run.gap, jnp.inf), status=status, diagnosis=None, coordinates=None
    )
    return _init_from_solution(problem, solver, run)


def _run_solver(problem: Problem, solver: Solver, state: _State) -> Solution:
    if is_traced((problem, solver, state)):
        state, (status, diagnosis) = call_with_blocked_vmap(_advance, problem, solver, state, None)
    else:
        state, (status, diagnosis) = _advance_in_chunks(problem, solver, state)
    result = solver.finalize(state.best, state.solver_state)
    if not is_traced(status) and int(status) == UNDECIDED:
        status, diagnosis = _diagnose(problem, result)
    return replace(result, status=status, diagnosis=diagnosis)


@compiled(fast_compile=True)
def _diagnose(problem: Problem, solution: Solution) -> tuple[Index, PyTree]:
    return problem.diagnose(solution)


def _advance_in_chunks(problem: Problem, solver: Solver, state: _State) -> tuple[_State, PyTree]:
    size = sum(map(np.size, jax.tree.leaves(problem)))
    status, steps = RUNNING, int(state.best.steps)
    chunk_steps = _SMALL_CHUNK_STEPS if size < _MAX_SMALL_ELEMENTS else _LARGE_CHUNK_STEPS
    with tqdm.tqdm(total=len(state.best.history), desc="steps", **PROGRESS_BAR_OPTIONS) as bar:
        while status == RUNNING:
            start_time = time.monotonic()
            state, outcome = _advance(problem, solver, state, np.int32(steps + chunk_steps))
            status, steps = int(state.best.status), int(state.best.steps)
            bar.update(steps - bar.n)
            chunk_steps *= (
                _CHUNK_GROWTH if time.monotonic() - start_time < _MIN_CHUNK_SECONDS else 1
            )
    return state, outcome


@compiled(fast_compile=True)
def _advance(
    problem: Problem, solver: Solver, first: _State, step_limit: ArrayLike | None
) -> tuple[_State, PyTree]:
    """Step until the run ends or reaches `step_limit`, which is None under a trace."""

    def should_continue(state: _State) -> Bool[Array, ""]:
        is_running = state.best.status == RUNNING
        return is_running if step_limit is None else is_running & (state.best.steps < step_limit)

    def step(state: _State) -> _State:
        if step_limit is None:
            # Under vmap a finished batch element is still stepped, and the result is discarded. A
            # line search at an optimum is slow and may not terminate, so that element takes a no-op
            # step.
            noop_state = solver.get_noop_state(first.solver_state, state.solver_state)
            state = state._replace(
                solver_state=select_tree(should_continue(state), state.solver_state, noop_state)
            )
        return _take_step(problem, solver, state)

    state = lax.while_loop(should_continue, step, first)
    result = solver.finalize(state.best, state.solver_state)
    return state, problem.diagnose(replace(result, is_preliminary=step_limit is not None))


def _take_step(problem: Problem, solver: Solver, state: _State) -> _State:
    iterate, solver_state = solver.step(problem, state.solver_state)
    max_steps = len(state.best.history)
    termination = Termination(
        solver.get_tolerances(problem, state.best.loss.dtype),
        min(max_steps, solver.fallback_step or max_steps),
    )
    return _State(*termination.record_iterate(state.best, state.progress, iterate), solver_state)
