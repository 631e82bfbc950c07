"""The solver's interfaces: problems, coordinate systems, solvers, tolerances and solutions."""

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxinfo._core.arrays import Scalar
from jaxinfo._core.checks import check_count
from jaxinfo._core.deferred_imports import optax
from jaxinfo._core.pytrees.record import Record, static

type Optimizer = optax.GradientTransformation
Index = Int[Array, ""]

MAX_STEPS = 10**7
_LOSS_ROUNDING_ULPS = 4  # the rounding error of a loss, in units in the last place
_DEFAULT_MAX_STEPS, _DEFAULT_MAX_OPTIMIZER_STEPS = 1000, 10_000
_FINAL_GAPS = {4: 1e-10, 8: 1e-18}  # by item size
ACCEPTABLE_GAP = 1e-5
MAX_ROUNDING_GAP = 1e-2  # a larger gap is never attributed to rounding or a kink
_KINK_STEP_LIMITS = 20, 20
TRUSTED_RADIUS = 2.0  # the step length up to which local coordinates are accurate


def estimate_rounding(loss: Scalar, loss_unit: Scalar | float = 1.0) -> Scalar:
    return _LOSS_ROUNDING_ULPS * jnp.finfo(loss.dtype).eps * jnp.maximum(jnp.abs(loss), loss_unit)


class Status(enum.IntEnum):
    """How a fit ended: the values of `FitResult.status`."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NOT_FINITE = 3
    INVALID_INPUT = 4
    FLOORED = 5
    COLLAPSED = 6
    INFEASIBLE = 7
    SEPARATED = 8
    UNIDENTIFIED = 9
    IMPRECISE = 10
    UNBOUNDED = 11
    STOPPED_EARLY = 12


UNDECIDED = -2  # from a preliminary diagnosis, which omits tests that are rarely needed


def select_status(condition: Array, status: int, otherwise: Array | int) -> Index:
    return jnp.where(condition, int(status), otherwise).astype(jnp.int32)


class Options(Record):
    max_steps: int = static()
    optimizer: Optimizer | None = static(default=None)
    restarts: int = static(default=1)


def read_options(max_steps: int | None, optimizer: Optimizer | None = None) -> Options:
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(
            f"`optimizer` must be an optax optimizer such as optax.adam(0.01), got {optimizer!r}."
        )
    default = _DEFAULT_MAX_STEPS if optimizer is None else _DEFAULT_MAX_OPTIMIZER_STEPS
    return Options(default if max_steps is None else check_max_steps(max_steps), optimizer)


def check_max_steps(max_steps: int) -> int:
    return check_count(max_steps, "max_steps", maximum=MAX_STEPS)


class Tolerances(NamedTuple):
    """Termination criteria. The gap estimates the loss minus its minimum, in nats."""

    final_gap: Scalar | float  # a smaller gap means convergence
    acceptable_gap: Scalar | float = ACCEPTABLE_GAP  # below it, a stall is due to rounding
    max_settled_steps: int = 15  # steps without progress that end the run at an acceptable gap
    max_stalled_steps: int = 15  # steps without progress that end the run at any gap


class Iterate(NamedTuple):
    params: PyTree
    loss: Scalar
    gap: Scalar
    rounding: Scalar | None = None  # the rounding error of `loss`, if the solver estimates it
    is_gap_noise: Bool[Array, ""] | bool = True  # False if rounding is not known to explain `gap`


class Solution(Record):
    """The best iterate of a run. `history` has the loss at each step."""

    params: PyTree
    loss: Float[Array, "*starts"]
    gap: Float[Array, "*starts"]
    steps: Int[Array, "*starts"]
    history: Float[Array, "*starts max_steps"]
    status: Int[Array, "*starts"]
    diagnosis: PyTree = None
    coordinates: PyTree = None  # the last local ones, if the solver has any
    validation_history: Float[Array, "*starts max_steps"] | None = None
    is_preliminary: bool = static(default=False)  # whether its diagnosis may be `UNDECIDED`

    def pad_history(self) -> Float[Array, " max_steps"]:
        return jnp.where(jnp.arange(len(self.history)) < self.steps, self.history, self.loss)


class CoordinateSystem(Record):
    """Local coordinates in which the loss has a curvature near 1, and when to recompute them.

    Descent works in them, so the same tolerances and learning rate apply to every problem. The
    defaults are for an array of parameters that needs no scaling.
    """

    def compute(self, params: PyTree) -> PyTree:
        """Return the coordinates centered on `params`, as the other methods take them."""
        return params

    def get_origin(self, coordinates: PyTree) -> PyTree:
        """Return the step that `move` maps to the center of `coordinates`."""
        return jnp.zeros_like(coordinates)

    def move(self, coordinates: PyTree, step: PyTree) -> PyTree:
        return coordinates + step

    def compute_gap(self, coordinates: PyTree, grad: Float[Array, " size"]) -> Scalar:
        """Return the optimality gap, from the gradient with respect to the step."""
        return jnp.square(grad).sum() / 2

    def is_stale(self, step: PyTree, age: Index, gap: Scalar) -> Bool[Array, ""]:
        """Return whether to recompute coordinates that are `age` iterations old, at `step`."""
        return jnp.zeros((), bool)

    def needs_confirmation(
        self, coordinates: PyTree, step: PyTree, age: Index, gap: Scalar, is_flatter: Array
    ) -> Bool[Array, ""]:
        """Return whether to recompute them before the run may converge.

        `is_flatter` is True if the steps met far less curvature than `coordinates` predict.
        """
        return jnp.zeros((), bool)


class Problem(Record):
    """A loss in nats and its initial parameters. A subclass needs only `start` and `loss`."""

    is_summed_over_shards = False  # if so, its arrays may vary inside `shard_map`

    def start(self, index: Index) -> PyTree:
        """Return the initial parameters of restart `index`."""
        raise NotImplementedError

    def is_valid(self) -> Bool[Array, ""]:
        return jnp.ones((), bool)

    def loss(self, params: PyTree) -> Scalar:
        raise NotImplementedError

    def penalty(self, params: PyTree) -> Scalar:
        """Return the term of the loss that comes from a prior."""
        return jnp.zeros(())

    def get_tolerances(self, dtype: np.dtype) -> Tolerances:
        return Tolerances(_FINAL_GAPS[dtype.itemsize])

    @property
    def loss_unit(self) -> Scalar | float:
        """The magnitude of the terms of a loss that is near 0."""
        return 1.0

    @property
    def kink_weight(self) -> Scalar | float | None:
        """The total weight of the terms of the loss that have kinks, or None if none is known."""
        return None

    def get_descent_tolerances(self, dtype: np.dtype) -> Tolerances:
        """Descent estimates the gap from gradients, which are never 0 at a kink."""
        tolerances = self.get_tolerances(dtype)
        if self.kink_weight is None:
            return tolerances
        acceptable_gap = jnp.maximum(tolerances.acceptable_gap, MAX_ROUNDING_GAP * self.kink_weight)
        return Tolerances(tolerances.final_gap, acceptable_gap, *_KINK_STEP_LIMITS)

    @property
    def may_have_kinks(self) -> bool:
        return self.kink_weight is not None

    def get_default_solver(self) -> "Solver | None":
        """Return a specialized solver, such as EM or scoring, or None for descent."""
        return None

    def search(
        self, solve: Callable[[PyTree, ArrayLike], Solution], options: Options
    ) -> Solution | None:
        """Return a closed form or the best of runs `solve(params, max_loss)`; None for the default.

        An unfinished run continues with descent only if its loss is less than `max_loss`.
        """
        return None

    @property
    def coordinate_system(self) -> CoordinateSystem:
        return CoordinateSystem()

    def diagnose(self, solution: Solution) -> tuple[Index, PyTree]:
        """Return the status of a finished run, and its `diagnosis`."""
        return solution.status, None

    def attach_derivatives(self, optimum: PyTree) -> PyTree | None:
        """Return `optimum` with derivatives in the problem's arrays, or None for implicit ones."""
        return None


class Solver(Record):
    """An iterative method. The loop owns termination and the best iterate."""

    @property
    def fallback_step(self) -> int | None:
        """The step count at which descent takes over, as it does on a stall. None disables both."""
        return None

    def get_tolerances(self, problem: Any, dtype: np.dtype) -> Tolerances:
        return problem.get_tolerances(dtype)

    def init(self, problem: Any, params: PyTree) -> PyTree:
        return params

    def get_noop_state(self, first: PyTree, last: PyTree) -> PyTree:
        """Return a state whose step is cheap, for a finished batch element under `vmap`."""
        return first

    def get_coordinates(self, state: PyTree) -> PyTree:
        return None

    def finalize(self, best: Solution, state: PyTree) -> Solution:
        """Return the solution of a run that ends in `state`."""
        return replace(best, coordinates=self.get_coordinates(state))

    def step(self, problem: Any, state: PyTree) -> tuple[Iterate, PyTree]:
        """Return one evaluated iterate, and the next state."""
        raise NotImplementedError
