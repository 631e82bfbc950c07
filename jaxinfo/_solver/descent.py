"""First-order steps in local coordinates: quasi-Newton, or by the user's optax optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import Scalar, is_traced
from jaxinfo._core.deferred_imports import optax
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tracing.closures import StaticKey, compute_fingerprint, trace_function
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.batched_cond import cond_any, select_state
from jaxinfo._solver.curvature import Vector
from jaxinfo._solver.problem import (
    Index,
    Iterate,
    Optimizer,
    Options,
    Problem,
    Solver,
    Tolerances,
    estimate_rounding,
)

_MAX_BFGS_SIZE = 64
_MAX_BACKTRACKS, _BACKTRACKING_FACTOR = 30, 0.4
_ARMIJO_FRACTION = 1e-4  # of the decrease that the gradient predicts, which a step must achieve
_MAX_INVERSE_CURVATURE = 4  # a larger entry of BFGS's matrix shows that the coordinates are stale
_MIN_KINK_CURVATURE = 1e3  # between two iterates, in coordinates where the curvature is near 1
_LBFGS_MEMORY = 20
# Tried in order, since some optimizers reject arguments that they do not use.
_EXTRA_ARGUMENT_NAMES = (
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
    ("value", "grad", "value_fn"),
    ("grad_fn",),
)
# Momentum and warm-up schedules take many steps between improvements, so `Tolerances` differ.
_OPTAX_GAP_FACTOR, _OPTAX_STEP_LIMITS = 0.1, (100, 1000)
_MAX_GRADIENT = 1e15  # optimizers square the gradient, which can overflow at a poor start


def choose_descent(problem: Problem, options: Options) -> Solver:
    if options.optimizer is None:
        return QuasiNewton()
    return Optax(Updater.of(options.optimizer, problem))


@compiled()
def compute_local_coordinates(problem: Problem, params: PyTree) -> PyTree:
    """Compiled so that it is traced once."""
    return problem.coordinate_system.compute(params)


@compiled()
def _compute_initial_origin(problem: Problem) -> PyTree:
    return problem.coordinate_system.get_origin(
        compute_local_coordinates(problem, problem.start(jnp.zeros((), jnp.int32)))
    )


def _remove_weak_types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)


class _State(NamedTuple):
    params: PyTree
    coordinates: PyTree
    step: PyTree
    age: Index
    is_stale: Bool[Array, ""]
    memory: PyTree


class _Descent(Solver):
    """Recenters stale coordinates on the iterate, and then resets the optimizer's memory."""

    def _init_memory(self, origin: PyTree) -> PyTree:
        raise NotImplementedError

    def _recenter(self, problem: Problem, params: PyTree, coordinates: PyTree) -> _State:
        origin, age = problem.coordinate_system.get_origin(coordinates), jnp.zeros((), jnp.int32)
        memory = _remove_weak_types(self._init_memory(origin))
        return _State(params, coordinates, origin, age, age > 0, memory)

    def init(self, problem: Problem, params: PyTree) -> _State:
        # Initially stale, so that the coordinates are compiled only inside the loop.
        placeholder = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(compute_local_coordinates, problem, params)
        )
        return self._recenter(problem, params, placeholder)._replace(is_stale=jnp.ones((), bool))

    def get_coordinates(self, state: _State) -> PyTree:
        return state.coordinates

    def _refresh_if_stale(self, problem: Problem, state: _State) -> _State:
        return cond_any(
            state.is_stale,
            lambda: self._recenter(
                problem, state.params, compute_local_coordinates(problem, state.params)
            ),
            state,
        )


class _BFGSState(NamedTuple):
    params: Vector
    updates: Vector
    inverse: Float[Array, "size size"]


def _init_pairs(zeros: Vector) -> Any:
    if len(zeros) > _MAX_BFGS_SIZE:
        return optax.scale_by_lbfgs(_LBFGS_MEMORY).init(zeros)
    return _BFGSState(zeros, zeros, jnp.zeros((len(zeros),) * 2, zeros.dtype))


def _update_pairs(grad: Vector, previous: Any, params: Vector) -> tuple[Any, Any]:
    """`optax.scale_by_lbfgs`, or a dense inverse Hessian, which compiles much faster."""
    if not isinstance(previous, _BFGSState):
        return optax.scale_by_lbfgs(_LBFGS_MEMORY).update(grad, previous, params)
    step, delta = params - previous.params, grad - previous.updates
    product, identity = jnp.sum(step * delta), np.eye(len(grad), dtype=grad.dtype)
    # The first pair also sets the scale (Nocedal and Wright, equation 6.20).
    scale = product / jnp.square(delta).sum()
    inverse = jnp.where(previous.inverse.any(), previous.inverse, scale * identity)
    projection = identity - jnp.outer(step, delta) / product
    inverse = projection @ inverse @ projection.T + jnp.outer(step, step) / product
    inverse = jnp.where(product > 0, inverse, previous.inverse)
    first = grad / jnp.maximum(jnp.linalg.norm(grad), 1)
    return jnp.where(inverse.any(), inverse @ grad, first), _BFGSState(params, grad, inverse)


def _find_subgradient(
    grad: Vector, delta: Vector, product: Scalar, gap: Scalar
) -> tuple[Bool[Array, ""], Vector, Scalar]:
    """Return whether the last step crossed a kink, the shortest subgradient, and the gap by it.

    `delta` is the change in the gradient, and `product` its dot product with the step. Each convex
    combination of the two gradients is a subgradient, with an error of at most its fraction of
    `product`. The shortest one is parallel to the kink.
    """
    squared_jump = jnp.square(delta).sum()
    is_kink = (product > 0) & (squared_jump > _MIN_KINK_CURVATURE * product)
    fraction = jnp.where(is_kink, jnp.clip(jnp.sum(grad * delta) / squared_jump, 0, 1), 0)
    subgradient = grad - fraction * delta
    gap = gap * jnp.square(subgradient).sum() / jnp.square(grad).sum() + fraction * product
    return fraction > 0, subgradient, gap


class _LineSearchState(NamedTuple):
    """The loss at the last point, and the search direction from it."""

    loss: Scalar
    directional_derivative: Scalar
    direction: Vector
    pairs: Any


class _Trial(NamedTuple):
    tries: Index
    is_accepted: Bool[Array, ""]
    point: Vector
    params: PyTree
    loss: Scalar
    grad: Vector


class QuasiNewton(_Descent):
    """BFGS or L-BFGS. The loss is traced once, inside the backtracking line search."""

    def get_tolerances(self, problem: Problem, dtype: np.dtype) -> Tolerances:
        return problem.get_descent_tolerances(dtype)

    def _init_memory(self, origin: PyTree) -> _LineSearchState:
        zeros = jnp.zeros_like(ravel_pytree(origin)[0])
        return _LineSearchState(zeros.sum() + jnp.inf, zeros.sum(), zeros, _init_pairs(zeros))

    def get_noop_state(self, first: _State, last: _State) -> _State:
        # Age 0 skips the line search. Only a batch element that never ran lacks coordinates.
        return last._replace(age=first.age, is_stale=last.age == 0)

    def step(self, problem: Problem, state: _State) -> tuple[Iterate, _State]:
        state, system = self._refresh_if_stale(problem, state), problem.coordinate_system
        line, (start, unravel) = state.memory, ravel_pytree(state.step)
        # With this tolerance, the gradient still guides steps whose decrease is rounded away.
        max_loss = line.loss + estimate_rounding(line.loss, problem.loss_unit)

        def evaluate(point: Vector) -> tuple[Scalar, PyTree]:
            params = system.move(state.coordinates, unravel(point))
            return problem.loss(params).astype(point.dtype), params

        def try_step(previous: _Trial) -> _Trial:
            is_zero_step = (previous.tries == _MAX_BACKTRACKS) | (state.age == 0)
            length = _BACKTRACKING_FACTOR ** previous.tries.astype(start.dtype)
            point = jnp.where(is_zero_step, start, start + length * line.direction)
            (loss, params), grad = jax.value_and_grad(evaluate, has_aux=True)(point)
            has_decreased = (
                loss <= max_loss + _ARMIJO_FRACTION * length * line.directional_derivative
            ) & ~jnp.isnan(grad).any()
            return _Trial(
                previous.tries + 1, is_zero_step | has_decreased, point, params, loss, grad
            )

        initial_trial = _Trial(state.age * 0, state.age < 0, start, state.params, line.loss, start)
        *_, point, params, loss, grad = lax.while_loop(
            lambda t: ~t.is_accepted, try_step, initial_trial
        )

        gap = system.compute_gap(state.coordinates, grad)
        grad = jnp.clip(grad, -_MAX_GRADIENT, _MAX_GRADIENT)
        # Backtracking does not ensure positive curvature, and a pair without it gives an ascent
        # direction. A zero pair is skipped.
        delta = grad - line.pairs.updates
        product = jnp.sum(delta * (point - line.pairs.params))
        is_convex = product > 0
        pairs = select_state(is_convex, line.pairs, line.pairs._replace(params=point, updates=grad))
        with jax.default_matmul_precision("highest"):
            ascent_direction, pairs = _update_pairs(grad, pairs, point)
        is_dense, subgradient = isinstance(pairs, _BFGSState), grad
        if is_dense and problem.may_have_kinks:
            is_kink, subgradient, kink_gap = _find_subgradient(
                grad, delta, jnp.where(state.age > 0, product, 0), gap
            )
            ascent_direction = jnp.where(is_kink, subgradient, ascent_direction)
            max_gap = jnp.minimum(gap, problem.get_tolerances(gap.dtype).acceptable_gap)
            gap = jnp.where(kink_gap < max_gap, kink_gap, gap)
        derivative = -jnp.sum(ascent_direction * subgradient)
        line = _LineSearchState(loss, derivative, -ascent_direction, pairs)
        position = unravel(point), state.age + 1, gap
        is_flatter = (
            ~(pairs.inverse.max() < _MAX_INVERSE_CURVATURE) if is_dense else jnp.ones((), bool)
        )
        is_stale = system.is_stale(*position)
        is_stale |= system.needs_confirmation(state.coordinates, *position, is_flatter)
        # In stale coordinates the gradient does not estimate the gap.
        rounding = estimate_rounding(loss, problem.loss_unit)
        iterate = Iterate(params, loss, jnp.where(is_stale, jnp.inf, gap), rounding)
        return iterate, _State(
            params, state.coordinates, unravel(point), state.age + 1, is_stale, line
        )


def _make_extra_arguments(
    names: tuple[str, ...], loss_fn: Callable[[PyTree], Scalar], loss: Scalar, grad: PyTree
) -> dict[str, Any]:
    arguments = {
        "value": loss,
        "grad": grad,
        "value_fn": loss_fn,
        "obj_fn": loss_fn,
        "grad_fn": lambda params, _: jax.grad(loss_fn)(params),
    }
    return {name: arguments[name] for name in names}


class Updater(Record):
    """An optax optimizer, hashed by its jaxpr, so that a new optax.adam(0.01) compiles nothing."""

    traced_settings: list[Array]  # such as a learning rate under vmap
    optimizer: StaticKey = static()
    argument_names: tuple[str, ...] = static()

    @classmethod
    def of(cls, transformation: Optimizer, problem: Problem) -> "Updater":
        optimizer = optax.with_extra_args_support(transformation)

        def update(names: tuple[str, ...], x: PyTree) -> PyTree:
            arguments = _make_extra_arguments(names, optax.tree.sum, optax.tree.sum(x), x)
            return optimizer.update(x, optimizer.init(x), x, **arguments)

        origin, errors = jax.eval_shape(_compute_initial_origin, problem), []
        for names in _EXTRA_ARGUMENT_NAMES:
            try:
                program = trace_function(partial(update, names), origin)[0]
            except (TypeError, ValueError, AttributeError) as error:
                errors.append(error)
                continue
            settings = list(filter(is_traced, program.consts))
            return cls(settings, StaticKey(optimizer, compute_fingerprint(program)), names)
        raise TypeError(
            "`optimizer.update` must accept the gradient, the state, the parameters as one plain "
            f"pytree, and no extra argument but {_EXTRA_ARGUMENT_NAMES[0]}. optax.lookahead, for "
            f"one, needs LookaheadParams and is not supported. It raised: {errors[0]}"
        ) from errors[0]

    def init(self, origin: PyTree) -> PyTree:
        return _remove_weak_types(self.optimizer.value.init(origin))

    def update(
        self, loss_fn: Callable[[PyTree], Scalar], point: PyTree, memory: PyTree
    ) -> tuple[Scalar, PyTree, PyTree, PyTree]:
        """Return the loss and gradient at `point`, the updates, and the new optimizer state."""
        loss, grad = jax.value_and_grad(loss_fn)(point)
        clipped_grad = jax.tree.map(lambda x: jnp.clip(x, -_MAX_GRADIENT, _MAX_GRADIENT), grad)
        with jax.default_matmul_precision("highest"):
            arguments = _make_extra_arguments(self.argument_names, loss_fn, loss, clipped_grad)
            delta, updated = self.optimizer.value.update(clipped_grad, memory, point, **arguments)
        updated = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), updated, memory)
        return loss, grad, delta, updated


class Optax(_Descent):
    updater: Updater

    def get_tolerances(self, problem: Problem, dtype: np.dtype) -> Tolerances:
        final_gap, acceptable_gap, *_ = problem.get_descent_tolerances(dtype)
        return Tolerances(final_gap, _OPTAX_GAP_FACTOR * acceptable_gap, *_OPTAX_STEP_LIMITS)

    def _init_memory(self, origin: PyTree) -> PyTree:
        return self.updater.init(origin)

    def step(self, problem: Problem, state: _State) -> tuple[Iterate, _State]:
        state, system = self._refresh_if_stale(problem, state), problem.coordinate_system
        loss, grad, delta, memory = self.updater.update(
            lambda x: problem.loss(system.move(state.coordinates, x)), state.step, state.memory
        )
        step, age = optax.apply_updates(state.step, delta), state.age + 1
        iterate = Iterate(
            state.params, loss, system.compute_gap(state.coordinates, ravel_pytree(grad)[0])
        )
        params = system.move(state.coordinates, step)
        # The gap is passed as NaN, since each refresh resets the optimizer's momentum and schedule.
        is_stale = system.is_stale(step, age, jnp.full_like(iterate.gap, jnp.nan))
        return iterate, _State(params, state.coordinates, step, age, is_stale, memory)
