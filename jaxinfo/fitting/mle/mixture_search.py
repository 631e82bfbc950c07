"""The starts of a mixture's fit, scheduled so that it ends no worse than with fewer components.

First come the restarts with all the components. Then each smaller count is fitted in increasing
order, exactly as a fit of that count would be: by its own restarts, and, if those do not improve on
the previous count, by splitting each component of that. A smaller mixture is padded with copies of
its first component, so that one compiled program serves every count.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from jaxinfo._core import host
from jaxinfo._core.arrays import is_traced, to_device
from jaxinfo._core.deferred_imports import tqdm
from jaxinfo._core.host import xp
from jaxinfo._core.pytrees.record import Record
from jaxinfo._core.tracing.jit import compiled, is_eager_call
from jaxinfo._solver.batched_cond import select_state
from jaxinfo._solver.loop import PROGRESS_BAR_OPTIONS, TIED_LOSS_TOLERANCES
from jaxinfo._solver.problem import Solution, Status
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.fitting.data.model import (
    Model,
    build_mixture,
    get_constraints,
    get_mixing_probs,
    with_fixed,
)
from jaxinfo.fitting.data.sample import Sample
from jaxinfo.fitting.mle.em import tabulate_components
from jaxinfo.fitting.mle.starts import divide_among_copies, make_kmeans_start, perturb_components

Solve = Callable[[PyTree, ArrayLike], Solution]

# Smaller counts multiply the time, so larger data gets them only if a restart collapsed.
_MAX_SMALL_ELEMENTS = 1 << 15
_MAX_SMALLER_COUNTS = 8
_COPY_TOLERANCE = 1e-3
_UNSPLIT = -1  # the index of the start that is the best smaller mixture itself


class MixtureStarts(Record):
    """`sample` and `fixed` are in standard units."""

    model: Model
    sample: Sample
    fixed: dict[str, Array]
    key: PRNGKeyArray | None


class _Schedule(NamedTuple):
    """The next run, and the losses so far. Each is inf until a run is finite and uncollapsed."""

    count: host.Array  # of distinct components
    index: host.Array  # of the restart; from `restarts` on, of the component to split
    is_running: host.Array
    has_collapsed: host.Array
    count_loss: host.Array  # the best at this count
    best_loss: host.Array  # at the full count
    smaller_loss: host.Array  # the best at any smaller count
    smaller_count: host.Array


class _State(NamedTuple):
    schedule: _Schedule
    best: Any  # the `Solution` at the full count
    smaller: Any  # the `Mixture` that has `smaller_loss`


@compiled(fast_compile=True)
def make_restart(starts: MixtureStarts, count: ArrayLike, index: ArrayLike) -> Mixture:
    model = starts.model
    assert model.count is not None
    key = jax.random.key(0) if starts.key is None else starts.key
    start = make_kmeans_start(model.template, starts.sample, model.count, key, index, count)
    return with_fixed(start, starts.fixed)


@compiled(fast_compile=True)
def _split_component(
    starts: MixtureStarts, mixture: Mixture, count: ArrayLike, index: ArrayLike
) -> Mixture:
    """Return `mixture`, which has `count` distinct components, with number `index` split in two."""
    probs, indices = get_mixing_probs(mixture), jnp.arange(mixture.mixing.num_classes)
    probs = probs.at[0].add(jnp.where(indices >= count, probs, 0).sum())
    signs = (indices == count).astype(probs.dtype) - (indices == index)
    sources = jnp.where(indices == count, index, indices)
    probs = probs[sources] * jnp.where(signs == 0, 1, 0.5)
    components = perturb_components(jax.tree.map(lambda x: x[sources], mixture.components), signs)
    sources = jnp.where(indices <= count, indices, 0)
    components = jax.tree.map(lambda x: x[sources], components)
    split = build_mixture(divide_among_copies(probs[sources], sources), components)
    return with_fixed(split, starts.fixed)


@compiled(fast_compile=True)
def _has_copies(mixture: Mixture) -> Bool[Array, ""]:
    """Return False if descent has separated the copies that a run started with."""
    table = tabulate_components(mixture.components)
    return jnp.allclose(table[-1], table[0], _COPY_TOLERANCE, _COPY_TOLERANCE)


def _select_lazily(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """An eager call evaluates, and so compiles, only the branch that it takes."""
    if is_traced(condition):
        return select_state(condition, if_true(), if_false())
    return if_true() if condition else if_false()


def _is_nested(model: Model) -> bool:
    """Return False if `fixed` differs between components, so that none can copy another."""
    constraints = get_constraints(model.template)
    return all(
        k != "weights" and x.ndim <= constraints[k].event_ndim for k, x in model.fixed.items()
    )


def search_mixture(starts: MixtureStarts, solve: Solve, restarts: int, has_prior: bool) -> Solution:
    """Return the best run that did not collapse, or the best of all if there is none."""
    full_count, dtype = starts.model.count, starts.sample.weights.dtype
    assert full_count is not None
    tolerance, inf = TIED_LOSS_TOLERANCES[dtype.itemsize], dtype.type(np.inf)
    tries_smaller = full_count > 1 and not has_prior and _is_nested(starts.model)
    is_small = starts.sample.rows.size <= _MAX_SMALL_ELEMENTS

    def make_start(schedule: Any, smaller: Mixture) -> Mixture:
        count, index = schedule.count, schedule.index
        return _select_lazily(
            (index >= 0) & (index < restarts),
            lambda: make_restart(starts, count, xp.clip(index, 0, restarts - 1)),
            lambda: _select_lazily(
                index == _UNSPLIT,
                lambda: smaller,
                lambda: _split_component(starts, smaller, count - 1, index - restarts),
            ),
        )

    def advance(schedule: Any) -> _Schedule:
        """Choose the run after the one that `schedule` has just recorded."""
        count, index = schedule.count, schedule.index + 1
        is_full = count == full_count
        is_first_pass_over = is_full & (index == restarts)
        has_restarts_left = (index > 0) & (index < restarts) & ((count > 1) | is_full)
        is_count_over = ~is_full & ~has_restarts_left & ~can_split(schedule, count, index)
        is_valid = xp.isfinite(schedule.best_loss)
        starts_smaller = xp.where(schedule.has_collapsed, is_valid | is_small, is_valid & is_small)
        starts_smaller &= is_first_pass_over & tries_smaller

        count = xp.where(starts_smaller, max(full_count - _MAX_SMALLER_COUNTS, 1), count)
        count, is_new_count = count + is_count_over, starts_smaller | is_count_over
        is_full = count == full_count
        index = xp.where(is_new_count, xp.where(is_full, restarts, 0), index)
        count_loss = xp.where(is_new_count, inf, schedule.count_loss)
        count_loss = xp.where(is_full, schedule.best_loss, count_loss)
        schedule = schedule._replace(count_loss=count_loss)
        has_run = ~is_full | has_restarts_left | can_split(schedule, count, index)
        falls_back = ~has_run & (schedule.index != _UNSPLIT)
        falls_back &= schedule.best_loss > schedule.smaller_loss + tolerance
        falls_back &= is_valid | (schedule.smaller_count > 1)  # or a collapsed fit is more useful
        return schedule._replace(
            count=count.astype(np.int32),
            index=xp.where(falls_back, _UNSPLIT, index).astype(np.int32),
            is_running=has_run | falls_back,
        )

    def can_split(schedule: Any, count: Any, index: Any) -> Any:
        has_improved = schedule.count_loss < schedule.smaller_loss - tolerance
        has_component = (index >= restarts) & (index - restarts < schedule.smaller_count)
        return (schedule.smaller_count == count - 1) & has_component & ~has_improved

    def run_next(state: _State) -> _State:
        schedule: Any = state.schedule
        run = solve(make_start(schedule, state.smaller), schedule.count_loss)
        loss, status = _read_outcome(run)
        is_collapsed = status == Status.COLLAPSED.value
        valid_loss = xp.where(xp.isfinite(loss) & ~is_collapsed, loss, inf)
        is_full = schedule.count == full_count
        is_smaller = ~is_full & (valid_loss < schedule.smaller_loss - tolerance)
        is_best = is_full & (valid_loss < schedule.best_loss - tolerance)
        best_loss = xp.where(is_best, valid_loss, schedule.best_loss)
        if state.best is not None:  # until a run is valid, keep the lowest of the others
            is_lower = ~(loss >= _read_outcome(state.best)[0] - tolerance) & xp.isfinite(loss)
            is_best |= is_full & xp.isinf(best_loss) & ((schedule.index == 0) | is_lower)
        schedule = schedule._replace(
            has_collapsed=schedule.has_collapsed | is_collapsed,
            count_loss=xp.minimum(valid_loss, schedule.count_loss),
            best_loss=best_loss,
            smaller_loss=xp.where(is_smaller, valid_loss, schedule.smaller_loss),
            smaller_count=xp.where(is_smaller, schedule.count, schedule.smaller_count),
        )
        return _State(
            advance(schedule),
            _select_lazily(is_best | (state.best is None), lambda: run, lambda: state.best),
            _select_lazily(is_smaller, lambda: run.params, lambda: state.smaller),
        )

    zero = np.int32(0)
    schedule = _Schedule(np.int32(full_count), zero, np.True_, np.False_, inf, inf, inf, zero)
    if not is_eager_call():
        shapes = jax.eval_shape(lambda: solve(make_restart(starts, schedule.count, zero), inf))
        placeholder = jax.tree.map(jnp.zeros_like, shapes)
        state = _State(schedule, placeholder, placeholder.params)
        state = lax.while_loop(lambda state: state.schedule.is_running, run_next, state)
    else:
        state = _State(schedule, None, None)
        for _ in tqdm.tqdm(itertools.count(), desc="starts", **PROGRESS_BAR_OPTIONS):
            if not (state := run_next(state)).schedule.is_running:
                break
    status = _read_outcome(state.best)[1]
    is_redundant = state.schedule.best_loss > state.schedule.smaller_loss - tolerance
    is_redundant &= status == Status.CONVERGED.value
    is_redundant = _select_lazily(is_redundant, lambda: _has_copies(state.smaller), lambda: False)
    status = xp.where(is_redundant, np.int32(Status.UNIDENTIFIED), status)
    return replace(state.best, status=to_device(status))


def _read_outcome(run: Solution) -> tuple[Any, Any]:
    """Return the loss and status, on the host in an eager call."""
    outcome = run.loss, run.status
    return outcome if is_traced(outcome) else jax.device_get(outcome)
