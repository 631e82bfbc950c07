"""The problem that `fit_model` solves: the likelihood of a conditional model's parameters."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxinfo._core.arrays import Scalar
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.pytrees.record import static
from jaxinfo._kernels.loops.items import map_items
from jaxinfo._solver.batched_cond import cond_any
from jaxinfo._solver.curvature import Vector
from jaxinfo._solver.implicit import attach_implicit_derivatives
from jaxinfo._solver.minibatches import BatchedProblem
from jaxinfo._solver.preconditioning import MeasuredProblem, Preconditioner, WhitenedCoordinates
from jaxinfo._solver.problem import (
    MAX_STEPS,
    UNDECIDED,
    CoordinateSystem,
    Index,
    Solution,
    Solver,
    Status,
    Tolerances,
    select_status,
)
from jaxinfo._solver.scoring import Scoring
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.data.model import unwrap_distribution
from jaxinfo.fitting.likelihood import may_have_kinks
from jaxinfo.fitting.regression.diagnosis import diagnose_regression
from jaxinfo.fitting.regression.fisher_roots import has_fisher_root
from jaxinfo.fitting.regression.information import ConditionalInformation
from jaxinfo.fitting.regression.layout import Layout
from jaxinfo.fitting.regression.median_regression import MedianScoring, attach_median_derivatives
from jaxinfo.fitting.regression.row_model import RowLikelihood, compute_row_log_probs

MAX_DENSE_PARAMETERS = 256
_MAX_FISHER_PARAMETERS = 512  # the same limit for a family whose information needs no Hessian
# A model of more parameters that scoring has not solved in this many steps is likely a network,
# for which the cheaper steps of L-BFGS gain more in the same time.
_MAX_SMALL_MODEL_SIZE, _MAX_LARGE_MODEL_STEPS = 32, 50
_PROBE_COUNT = 16
_DIAGONAL_MAX_AGE = 200  # the iterations between updates of a diagonal preconditioner
_DIAGONAL_ACCEPTABLE_GAP, _OPTIMIZER_ACCEPTABLE_GAP = 1e-7, 1e-5
_MEDIAN_DAMPING, _MAX_DAMPING = 1e-2, 1e-12  # added to a diagonal, times its median and its maximum


class ConditionalLikelihood(RowLikelihood, MeasuredProblem, BatchedProblem):
    """A `RowLikelihood` with its solver, its preconditioner and its diagnosis."""

    @property
    def _smoothness(self) -> str:
        return fit_hooks.traits(unwrap_distribution(self.prediction)).smoothness

    @property
    def kink_weight(self) -> float | None:
        return 1.0 if self._smoothness == "kinked" else None

    @property
    def may_have_kinks(self) -> bool:
        functions = self.model.function, self.log_prior
        return self._smoothness != "smooth" or may_have_kinks(self.prediction, *functions)

    def start(self, index: Index) -> Vector:
        return self.initial_params

    def get_tolerances(self, dtype: np.dtype) -> Tolerances:
        tolerances = super().get_tolerances(dtype)
        # A diagonal preconditioner ignores correlations, so it may underestimate the gap.
        acceptable_gap = jnp.minimum(tolerances.acceptable_gap, _DIAGONAL_ACCEPTABLE_GAP)
        return tolerances if self.is_dense else tolerances._replace(acceptable_gap=acceptable_gap)

    def get_default_solver(self) -> Solver | None:
        if self._is_median_regression and len(self.initial_params) <= _MAX_SMALL_MODEL_SIZE:
            return MedianScoring()
        if self.kink_weight or not self.is_dense:
            return None
        if len(self.initial_params) > _MAX_SMALL_MODEL_SIZE:
            return Scoring(_MAX_LARGE_MODEL_STEPS)
        return Scoring(MAX_STEPS if self.may_have_kinks else None)

    @property
    def expansion(self) -> ConditionalInformation:
        return ConditionalInformation(self)

    @property
    def _is_median_regression(self) -> bool:
        """Whether the only kinks are those of a Laplace prediction."""
        is_laplace = self.kink_weight is not None and has_fisher_root(self.prediction)
        return is_laplace and self.is_dense and not may_have_kinks(None, self.log_prior)

    def diagnose(self, solution: Solution) -> tuple[Index, PyTree]:
        if self.is_dense:
            return diagnose_regression(self.expansion, solution)
        return super().diagnose(solution)

    def attach_derivatives(self, optimum: Vector) -> Vector | None:
        return attach_median_derivatives(self, optimum) if self._is_median_regression else None

    def count_parameters(self, params: Vector) -> int:
        return len(params)

    def has_standard_errors(self, coordinates: Preconditioner) -> Array:
        return ~coordinates.is_flat

    @property
    def is_batched(self) -> bool:
        return self.model.batch_size < len(self.sample.weights)

    def select_rows(self, rows: Int[Array, " batch_size"]) -> Self:
        # The weights sum to 1 in expectation, so the estimate is unbiased and the prior's relative
        # weight is unchanged.
        sample = self.sample
        weights = sample.weights[rows] * self.active_row_mask.sum() / len(rows)
        selected = jax.tree.map(lambda x: x[rows], sample.rows)
        return replace(self, sample=replace(sample, rows=selected, weights=weights))

    def compute_reported_loss(self, solution: Solution) -> Scalar:
        loss = self.compute_data_loss(solution.params)
        if self.log_prior is not None or self.is_batched:
            return loss
        return with_tangent_of(solution.loss.astype(loss.dtype), loss)

    @property
    def is_dense(self) -> bool:
        has_expected_information = has_fisher_root(self.prediction)
        return len(self.initial_params) <= (
            _MAX_FISHER_PARAMETERS if has_expected_information else MAX_DENSE_PARAMETERS
        )

    def _sample_targets(self, params: Vector) -> Array:
        """Sample targets from the model. Their scores' covariance is the Fisher information."""

        def sample_batch(d: Distribution, targets: Array, indices: Array) -> Array:
            leading = targets.shape[: targets.ndim - len(d.event_shape) - len(d.batch_shape)]
            try:
                return d.sample(jax.random.key(indices[0]), leading).astype(params.dtype)
            except NotImplementedError:
                return targets

        return self.map_rows(sample_batch, params, jnp.arange(len(self.sample.weights)))

    def compute_preconditioner(self, params: Vector) -> Preconditioner:
        if self.is_dense:
            return self.expansion.compute_descent_coordinates(params)
        return self._compute_diagonal_preconditioner(params, self._sample_targets(params))

    def _estimate_mean_squared_scores(
        self, params: Vector, points: list[Array], probe_count: int
    ) -> Vector:
        """Estimate the mean squared scores at the targets `points`, from Rademacher probes."""

        def compute_log_probs(d: Distribution, _: Array, *points: Array) -> list[Array]:
            return [compute_row_log_probs(d, x) for x in points]

        def compute_weighted_log_probs(params: Vector) -> Float[Array, "sets rows"]:
            roots = jnp.sqrt(self.sample.weights / len(points))
            return jnp.stack(self.map_rows(compute_log_probs, params, *points)) * roots

        values, vjp = jax.vjp(compute_weighted_log_probs, params)

        def compute_probe(key: Array) -> Vector:
            return vjp(jax.random.rademacher(key, values.shape, values.dtype))[0]

        return jnp.square(
            map_items(compute_probe, jax.random.split(jax.random.key(1), probe_count))
        ).mean(0)

    def _estimate_prior_curvature(self, params: Vector) -> Vector:
        return jnp.abs(jax.jvp(jax.grad(self.penalty), (params,), (jnp.ones_like(params),))[1])

    def estimate_hessian_diagonal(self, params: Vector) -> Vector:
        fisher = self._estimate_mean_squared_scores(
            params, [self._sample_targets(params)], _PROBE_COUNT // 4
        )
        return fisher + self._estimate_prior_curvature(params)

    def _compute_diagonal_preconditioner(self, params: Vector, samples: Array) -> Preconditioner:
        prior_curvature = self._estimate_prior_curvature(params)
        diagonal = (
            self._estimate_mean_squared_scores(params, [samples, self.sample.rows[1]], _PROBE_COUNT)
            + prior_curvature
        )
        # Damping bounds the step of a nearly inactive unit.
        damped = diagonal + _MEDIAN_DAMPING * jnp.median(diagonal) + _MAX_DAMPING * diagonal.max()
        is_flat = ~(diagonal > 0)
        diagonal = jnp.where(is_flat, damped, diagonal)
        return Preconditioner.of(params, lax.rsqrt(diagonal))._replace(
            shrinks=jnp.where(diagonal > 0, jnp.sqrt(diagonal / damped), 1),
            is_flat=is_flat,
            is_unidentified=is_flat,
            may_be_unbounded=~is_flat & (prior_curvature == 0),
        )

    @property
    def coordinate_system(self) -> CoordinateSystem:
        if self.is_dense:
            return super().coordinate_system
        return WhitenedCoordinates(self, _DIAGONAL_MAX_AGE, _DIAGONAL_MAX_AGE)


class _TreeCoordinates(CoordinateSystem):
    """A step is the user's own pytree of parameters."""

    layout: Layout

    def get_origin(self, coordinates: Vector) -> PyTree:
        return self.layout.trained(coordinates)

    def move(self, coordinates: Vector, step: PyTree) -> Vector:
        return ravel_pytree(step)[0]


class UnpreconditionedProblem(BatchedProblem):
    """Passes the user's pytree to the user's optimizer, as a training loop does."""

    likelihood: ConditionalLikelihood
    layout: Layout
    is_stochastic: bool = static()  # if so, the solver cannot detect convergence

    def start(self, index: Index) -> Vector:
        return self.likelihood.initial_params

    def is_valid(self) -> Bool[Array, ""]:
        return self.likelihood.is_valid()

    def loss(self, params: Vector) -> Scalar:
        return self.likelihood.loss(params)

    @property
    def coordinate_system(self) -> CoordinateSystem:
        return _TreeCoordinates(self.layout)

    @property
    def active_row_mask(self) -> Bool[Array, " rows"]:
        return self.likelihood.active_row_mask

    def select_rows(self, rows: Int[Array, " batch_size"]) -> Self:
        return replace(self, likelihood=self.likelihood.select_rows(rows))

    def estimate_hessian_diagonal(self, params: Vector) -> Vector:
        return self.likelihood.estimate_hessian_diagonal(params)

    def _may_have_converged(self, status: Index) -> Bool[Array, ""]:
        if not self.is_stochastic:
            return status == Status.CONVERGED.value
        # A large model's preconditioner is costly, and a run that was still improving has not
        # converged.
        has_reached_limit = (status == Status.MAX_STEPS.value) & self.likelihood.is_dense
        return (status == Status.STALLED.value) | has_reached_limit

    def diagnose(self, solution: Solution) -> tuple[Index, PyTree]:
        """Report convergence only if the gradient is also small in whitened coordinates."""
        likelihood, params = self.likelihood, solution.params

        def diagnose_whitened() -> tuple[Index, PyTree]:
            coordinates = (system := likelihood.coordinate_system).compute(params)
            origin = system.get_origin(coordinates)
            grad = jax.grad(lambda step: likelihood.loss(system.move(coordinates, step)))(origin)
            acceptable_gap = jnp.maximum(
                likelihood.get_descent_tolerances(params.dtype).acceptable_gap,
                _OPTIMIZER_ACCEPTABLE_GAP * likelihood.loss_unit,
            )
            gap = system.compute_gap(coordinates, grad)
            is_near = gap < acceptable_gap
            failure_status = solution.status if self.is_stochastic else int(Status.STALLED)
            status = select_status(is_near, Status.CONVERGED, failure_status)
            gap = jnp.where(is_near, jnp.minimum(gap, _OPTIMIZER_ACCEPTABLE_GAP), jnp.inf)
            return likelihood.diagnose(
                replace(solution, gap=gap, status=status, coordinates=coordinates)
            )

        needs_recheck, no_flags = (
            self._may_have_converged(solution.status),
            jnp.zeros_like(params, bool),
        )
        if solution.is_preliminary:
            return select_status(needs_recheck, UNDECIDED, solution.status), no_flags
        return cond_any(needs_recheck, diagnose_whitened, (solution.status, no_flags))

    def attach_derivatives(self, optimum: Vector) -> Vector:
        return attach_implicit_derivatives(self.likelihood, optimum)
