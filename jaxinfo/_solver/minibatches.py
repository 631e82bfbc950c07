"""Stochastic descent. One step of the loop is an epoch, in a new random order of the rows."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Scalar, compute_dtype
from jaxinfo._core.deferred_imports import optax
from jaxinfo._core.pytrees.record import static
from jaxinfo._solver.descent import Updater
from jaxinfo._solver.problem import Index, Iterate, Optimizer, Problem, Solver, Tolerances

# The largest update of the default optimizer: relative to 1 + |parameter|, and in whitened units.
_MAX_RELATIVE_RATE = 0.005
_MAX_WHITENED_RATE = 0.03
_PLATEAU_EPOCHS = 8  # both are halved after this many epochs without improvement


class BatchedProblem(Problem):
    """A problem whose loss is a mean over rows."""

    @property
    def active_row_mask(self) -> Bool[Array, " rows"]:
        """The mask of the rows that the loss averages over."""
        raise NotImplementedError

    def select_rows(self, rows: Int[Array, " batch_size"]) -> Self:
        """Return the problem whose loss estimates this one's from the active rows at `rows`."""
        raise NotImplementedError

    def estimate_hessian_diagonal(self, params: PyTree) -> Float[Array, " size"]:
        """Return the curvatures that set the learning rates of the default optimizer."""
        raise NotImplementedError


class _State(NamedTuple):
    coordinates: PyTree
    point: PyTree
    memory: PyTree
    epoch: Index
    min_loss: Scalar
    stalled_epochs: Index
    halvings: Index


def _shuffle_rows(key: PRNGKeyArray, is_active: Bool[Array, " rows"]) -> Int[Array, " rows"]:
    """Return the indices of the active rows in random order, followed by the others."""
    ranks = jax.random.bits(key, is_active.shape, jnp.uint32) >> 1
    return jnp.argsort(jnp.where(is_active, ranks, ~jnp.zeros_like(ranks)))


class Minibatches(Solver):
    """Keeps the initial coordinates throughout, and does not estimate the gap."""

    updater: Updater
    key: PRNGKeyArray
    batch_size: int = static()
    is_adaptive: bool = static()

    @classmethod
    def of(
        cls,
        problem: BatchedProblem,
        optimizer: Optimizer | None,
        key: PRNGKeyArray,
        batch_size: int,
    ) -> "Minibatches":
        """If `optimizer` is None, use Adam with a learning rate for each parameter."""
        transformation = optimizer or optax.adam(1.0, b2=0.99, eps=1e-18)
        return cls(Updater.of(transformation, problem), key, batch_size, optimizer is None)

    def get_tolerances(self, problem: BatchedProblem, dtype: np.dtype) -> Tolerances:
        return Tolerances(0, 0, max_settled_steps=20, max_stalled_steps=100)

    def init(self, problem: BatchedProblem, params: PyTree) -> _State:
        coordinates = (system := problem.coordinate_system).compute(params)
        origin, zero = system.get_origin(coordinates), jnp.zeros((), jnp.int32)
        infinity = jnp.full((), jnp.inf, compute_dtype(params))
        return _State(coordinates, origin, self.updater.init(origin), zero, infinity, zero, zero)

    def _compute_rates(self, batch: BatchedProblem, state: _State) -> PyTree:
        """Return rates that are small at high curvature, as for a column in large units."""
        flat, unravel = ravel_pytree(state.point)
        params = batch.coordinate_system.move(state.coordinates, state.point)
        curvatures = batch.estimate_hessian_diagonal(params)
        rates = jnp.fmin(
            _MAX_RELATIVE_RATE * (1 + jnp.abs(flat)), _MAX_WHITENED_RATE * lax.rsqrt(curvatures)
        )
        return unravel(rates * 0.5 ** state.halvings.astype(flat.dtype))

    def step(self, problem: BatchedProblem, state: _State) -> tuple[Iterate, _State]:
        order = _shuffle_rows(jax.random.fold_in(self.key, state.epoch), problem.active_row_mask)
        count = jnp.maximum(problem.active_row_mask.sum(), 1)

        def get_batch(index: Any) -> BatchedProblem:
            # The last batch wraps around to the first rows.
            indices = index * self.batch_size + jnp.arange(self.batch_size)
            return problem.select_rows(order[indices % count])

        rates = self._compute_rates(get_batch(0), state) if self.is_adaptive else None

        def update(index: Index, carry: tuple[PyTree, Any]) -> tuple[PyTree, Any]:
            batch = get_batch(index)
            *_, updates, memory = self.updater.update(
                lambda x: batch.loss(batch.coordinate_system.move(state.coordinates, x)), *carry
            )
            updates = updates if rates is None else optax.tree.mul(rates, updates)
            return optax.apply_updates(carry[0], updates), memory

        batch_count = -(-count // self.batch_size)
        point, memory = lax.fori_loop(0, batch_count, update, (state.point, state.memory))
        params = problem.coordinate_system.move(state.coordinates, point)
        loss = problem.loss(params).astype(state.min_loss.dtype)
        stalled_epochs = jnp.where(loss < state.min_loss, 0, state.stalled_epochs + 1)
        halvings = state.halvings + (stalled_epochs == _PLATEAU_EPOCHS)
        progress = jnp.minimum(loss, state.min_loss), stalled_epochs % _PLATEAU_EPOCHS, halvings
        next_state = _State(state.coordinates, point, memory, state.epoch + 1, *progress)
        return Iterate(params, loss, jnp.ones_like(loss)), next_state
