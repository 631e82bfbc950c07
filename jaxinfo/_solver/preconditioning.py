"""Preconditioners from measured curvature, which make a solver independent of units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo._core.pytrees.record import static
from jaxinfo._solver.batched_cond import cond_any
from jaxinfo._solver.curvature import (
    Basis,
    Loss,
    TallMatrix,
    Vector,
    WhitenedHessian,
    compute_column_norms,
    compute_whitening,
    map_directions,
    whiten_hessian,
)
from jaxinfo._solver.identification import (
    Flags,
    NullSpace,
    find_joint_null_space,
    find_unbounded,
    normalize_matrix_rows,
    project_out,
)
from jaxinfo._solver.problem import (
    MAX_ROUNDING_GAP,
    TRUSTED_RADIUS,
    UNDECIDED,
    CoordinateSystem,
    Index,
    Problem,
    Solution,
    Status,
    estimate_rounding,
    select_status,
)

MAX_DIAGNOSED_GAP = 0.1  # a run that ends with a larger gap is not near any optimum or limit
# The ratio of two variances of one parameter above which its scores count as vanishing.
_SATURATED_VARIANCE_RATIO = 30
_MAX_TRUSTED_GAP = 1e4
# From this age, a run at an acceptable gap is confirmed if its step exceeds this length.
_MIN_SETTLING_AGE, _MAX_UNCONFIRMED_STEP = 12, 1e-2
_RIDGE_ULPS = 30  # regularizes the whitening of the scores
_KINK_CURVATURE_FLOOR, _MIN_CENTERED_FRACTION = 0.1, 1e-5  # relative to the scores' second moment
# A probe's squared radius is at least these multiples of the gap and of the loss's rounding error.
_PROBE_GAP_FACTOR, _PROBE_ROUNDING_FACTOR = 200, 100


class Preconditioner(NamedTuple):
    """Maps a step s to center + basis·(shrinks·s). In `basis` the Hessian is near the identity."""

    center: PyTree
    basis: Basis | Vector  # a vector represents a diagonal matrix
    shrinks: Vector
    is_flat: Flags  # the parameter has a component in the null space of the information
    is_unidentified: Flags  # and that is not due to a redundant parameterization of the family
    may_be_unbounded: Flags
    is_unbounded: Flags  # always False; stored results have this field
    noise: Scalar  # the gap that rounding the parameters, or a kink, may leave

    @classmethod
    def of(cls, center: PyTree, basis: Basis | Vector) -> "Preconditioner":
        ones = jnp.ones_like(basis, shape=len(basis))
        identity = jnp.diag(ones) if basis.ndim == 2 else ones
        basis = jnp.where(jnp.isfinite(basis).all(), basis, identity)
        return cls(center, basis, ones, ones < 0, ones < 0, ones > 0, ones < 0, 0 * ones[0])

    def compute_displacement(self, step: Vector) -> Vector:
        step = self.shrinks * step
        return matmul(self.basis, step) if self.basis.ndim == 2 else self.basis * step


class RowSketches(NamedTuple):
    """Functions of the parameters whose Jacobians give the scores and the design matrix."""

    scores: Float[Array, " _"]  # a sketch of the rows' log-probabilities, times √weight
    mean: Scalar  # their weighted mean
    design: Float[Array, " _"] | None = None  # a sketch of the predictions; by default `scores`


class ObservedInformation(NamedTuple):
    loss: Scalar
    gradient: Vector
    whitened: WhitenedHessian
    column_norms: Vector  # of the scores and the penalty's root
    flat: NullSpace
    is_saturated: Flags  # the squares of its scores vanish faster than its curvature


def measure_observed_information(
    objective: Callable[[Vector], tuple[Scalar, RowSketches]],
    center: Vector,
    prior_root: TallMatrix,
    element_count: int,
    allows_kinks: bool,
) -> ObservedInformation:
    """Whiten by the scores and `prior_root`, and then by the Hessian.

    With `allows_kinks`, the scores bound the curvature from below, since a Hessian misses kinks.
    """
    size, ridge = len(center), _RIDGE_ULPS * float(jnp.finfo(center.dtype).eps)
    with jax.default_matmul_precision("highest"):
        ((loss, _), gradient), jvp = jax.linearize(
            jax.value_and_grad(objective, has_aux=True), center
        )
        identity = jnp.eye(size, dtype=center.dtype)
        scores, mean, design = map_directions(lambda v: jvp(v)[0][1], identity, element_count)
        units = compute_column_norms(design := scores if design is None else design)
        null_space = find_joint_null_space(design / units, prior_root / units)
        norms = compute_column_norms(root := jnp.concatenate([scores, prior_root]))
        null_rows = normalize_matrix_rows(null_space.directions * (units / norms))
        basis = (
            compute_whitening(jnp.concatenate([root / norms, null_rows]), ridge) / norms[:, None]
        )
        basis = project_out(null_space.directions, units, basis)
        # Far from the data all scores have one sign, and they overstate the curvature.
        centered_fraction = 1 - 2 * jnp.square(matmul(mean, basis)).sum()
        floor = _KINK_CURVATURE_FLOOR * jnp.maximum(centered_fraction, _MIN_CENTERED_FRACTION)
        whitened = whiten_hessian(
            lambda v: jvp(v)[1], gradient, basis, floor if allows_kinks else None, element_count
        )
    ratio = jnp.square(compute_column_norms(basis.T) / compute_column_norms(whitened.basis.T))
    is_saturated = (ratio > _SATURATED_VARIANCE_RATIO) & ~prior_root.any(0)
    return ObservedInformation(loss, gradient, whitened, norms, null_space, is_saturated)


def clip_gap(problem: Problem, gap: Scalar, coordinates: Preconditioner) -> Scalar:
    """Cap `gap` at an acceptable value if the rounding error of the parameters explains it."""
    acceptable = problem.get_tolerances(gap.dtype).acceptable_gap / 2
    is_noise = gap < jnp.minimum(coordinates.noise, MAX_ROUNDING_GAP)
    return jnp.where(is_noise, jnp.minimum(gap, acceptable), gap)


def estimate_loss_rounding(problem: Any, loss: Scalar, coordinates: Preconditioner) -> Scalar:
    """Return the rounding error of the sum, plus that of the rows' inputs, which is independent."""
    summed = estimate_rounding(loss, problem.loss_unit)
    return summed + jnp.sqrt(jnp.minimum(coordinates.noise, 1) / problem.sample_size)


def compute_probe_radius(
    problem: Any, solution: Solution, standard_errors: float
) -> tuple[Scalar, Scalar]:
    """Return a whitened radius at which a probe is conclusive, and the rounding of the loss.

    It spans at least `standard_errors`, and the predicted increase is far above both error terms.
    """
    rounding = estimate_loss_rounding(problem, solution.loss, solution.coordinates)
    squared = jnp.maximum(
        standard_errors**2 / problem.sample_size, _PROBE_GAP_FACTOR * solution.gap
    )
    return jnp.sqrt(jnp.maximum(squared, _PROBE_ROUNDING_FACTOR * rounding)), rounding


def has_ended_near_optimum(solution: Solution) -> Bool[Array, ""]:
    status = solution.status
    has_ended = (status == Status.CONVERGED.value) | (status == Status.STALLED.value)
    return has_ended & (solution.gap < MAX_DIAGNOSED_GAP)


class WhitenedCoordinates(CoordinateSystem):
    """Coordinates that are a `Preconditioner`."""

    problem: "MeasuredProblem"
    max_age: int = static(default=25)
    min_age: int = static(default=4)  # applies after a long step, or at a large gap

    def compute(self, params: PyTree) -> Preconditioner:
        return self.problem.compute_preconditioner(params)

    def get_origin(self, coordinates: Preconditioner) -> Vector:
        return jnp.zeros_like(coordinates.shrinks)

    def move(self, coordinates: Preconditioner, step: Vector) -> PyTree:
        displacement = coordinates.compute_displacement(step)
        return self.problem.apply_displacement(coordinates.center, displacement)

    def compute_gap(self, coordinates: Preconditioner, grad: Vector) -> Scalar:
        gap = jnp.square(grad / coordinates.shrinks).sum() / 2
        return clip_gap(self.problem, gap, coordinates)

    def is_stale(self, step: Vector, age: Index, gap: Scalar) -> Bool[Array, ""]:
        is_far = (jnp.abs(step).max() > TRUSTED_RADIUS) | (gap > _MAX_TRUSTED_GAP)
        return (age >= self.max_age) | ((age >= self.min_age) & is_far)

    def needs_confirmation(
        self, coordinates: Preconditioner, step: Vector, age: Index, gap: Scalar, is_flatter: Array
    ) -> Bool[Array, ""]:
        """If a direction is flat or damped, recompute the preconditioner at the final iterate."""
        tolerances = self.problem.get_descent_tolerances(gap.dtype)
        flags = coordinates.is_flat | coordinates.may_be_unbounded | (coordinates.shrinks != 1)
        has_converged = (gap < tolerances.final_gap) & (age > 1)
        may_settle = (gap < tolerances.acceptable_gap) & (age >= _MIN_SETTLING_AGE)
        has_moved = jnp.abs(step).max() > _MAX_UNCONFIRMED_STEP
        return (has_converged & (is_flatter | flags.any())) | (may_settle & has_moved)


class MeasuredProblem(Problem):
    """A problem whose coordinates are a `Preconditioner`, by default of a parameter vector."""

    @property
    def sample_size(self) -> Scalar | float:
        """The factor from the loss to the total negative log-likelihood."""
        return 1.0

    def get_local_loss(self, center: PyTree) -> tuple[Loss, Vector]:
        """Return the loss as a function of the vector that a basis acts on, and that vector."""
        return self.loss, center

    def compute_preconditioner(self, params: PyTree) -> Preconditioner:
        raise NotImplementedError

    def apply_displacement(self, center: PyTree, displacement: Vector) -> PyTree:
        return center + displacement

    @property
    def coordinate_system(self) -> CoordinateSystem:
        return WhitenedCoordinates(self)

    def diagnose(self, solution: Solution) -> tuple[Index, PyTree]:
        """Return the status, and the mask of unidentified or diverging parameters."""
        coordinates, status = solution.coordinates, solution.status
        may_diverge = coordinates.may_be_unbounded & has_ended_near_optimum(solution)
        is_unbounded = may_diverge
        if not solution.is_preliminary:
            arguments = *self.get_local_loss(solution.params), coordinates.basis
            radius, rounding = compute_probe_radius(self, solution, 1)
            # A diagonal basis predicts the increase of the loss too roughly for a curved path.
            is_saturated = may_diverge & (coordinates.basis.ndim == 2)
            is_unbounded &= cond_any(
                may_diverge.any(),
                lambda: find_unbounded(*arguments, radius, rounding, is_saturated),
                may_diverge,
            )
        is_unidentified = coordinates.is_unidentified & (status == Status.CONVERGED.value)
        status = select_status(is_unidentified.any(), Status.UNIDENTIFIED, status)
        unbounded_status = UNDECIDED if solution.is_preliminary else Status.SEPARATED
        status = select_status(is_unbounded.any(), unbounded_status, status)
        return status, is_unbounded | is_unidentified
