"""The problem that `fit` solves: the likelihood of a family or a mixture, in standard units."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Data, Scalar, matmul, select_tree
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.pytrees.node import PyTreeNode
from jaxinfo._core.pytrees.record import static
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.curvature import Vector, expand_to_second_order
from jaxinfo._solver.identification import compute_penalty_root
from jaxinfo._solver.implicit import attach_fixed_point_derivatives
from jaxinfo._solver.preconditioning import Preconditioner
from jaxinfo._solver.problem import (
    ACCEPTABLE_GAP,
    MAX_STEPS,
    Index,
    Options,
    Solution,
    Solver,
    Status,
    select_status,
)
from jaxinfo._solver.scoring import Scoring
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.extreme_value_base import ExtremeValueBase
from jaxinfo.distributions._shared.trials import Trials
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.distributions.negative_binomial import NegativeBinomial
from jaxinfo.distributions.student_t import StudentT
from jaxinfo.fitting.data.incomplete import (
    Censored,
    Incomplete,
    compute_log_probs,
    get_points,
    make_imputed_sample,
)
from jaxinfo.fitting.data.model import (
    Model,
    count_parameters,
    get_constraints,
    get_parameter_owners,
    normalize_start,
    unwrap_distribution,
    with_fixed,
)
from jaxinfo.fitting.data.units import Units
from jaxinfo.fitting.likelihood import Diagnosis, Likelihood, may_have_kinks
from jaxinfo.fitting.mle.coordinates import (
    DistributionExpansion,
    DistributionProblem,
    find_limits,
    get_leaf_names,
)
from jaxinfo.fitting.mle.em import EM, GaussianEM
from jaxinfo.fitting.mle.floor import compute_floor_penalty, find_floored
from jaxinfo.fitting.mle.mixture_search import MixtureStarts, Solve, make_restart, search_mixture
from jaxinfo.fitting.mle.starts import add_jitter, perturb_duplicate_components
from jaxinfo.fitting.mle.sufficient_statistics import SufficientExpansion, has_sufficient_statistics
from jaxinfo.fitting.regression.layout import Names

Method = Literal["closed form", "Gaussian EM", "EM", "descent"]

_MAX_SCORED_SIZE, _MAX_EXPANDED_SIZE = 256, 4


class ByParameter(PyTreeNode):
    """One array for each parameter of a family, as an attribute or by name."""

    def __getitem__(self, name: str) -> Any:
        return self.parameters[name]


def _collect_parameters(d: Distribution) -> ByParameter:
    if isinstance(d, Mixture):
        return ByParameter.unchecked(
            weights=d.weights, components=_collect_parameters(d.components)
        )
    if isinstance(d, MultivariateNormal):
        return ByParameter.unchecked(loc=d.loc, cov=d.cov, scale_tril=d.scale_tril)
    names = ["probs"] if isinstance(d, Classes | Trials) else d.unconstrain()
    values = {name: getattr(d, name) for name in d.parameters | {"probs": None} if name in names}
    nested = {k: _collect_parameters(v) for k, v in values.items() if isinstance(v, Distribution)}
    return ByParameter.unchecked(**(values | nested))


def _find_tailed_distribution(d: Distribution) -> ExtremeValueBase | None:
    owner = get_parameter_owners(d).get("tail")
    return owner if isinstance(owner, ExtremeValueBase) else None


class FamilyLikelihood(Likelihood, DistributionProblem):
    """`sample` and `fixed` are in standard units. The keys of `fixed` are leaf names."""

    model: Model
    raw_rows: Data | Incomplete
    units: Units
    fixed: dict[str, Array]
    key: PRNGKeyArray | None
    method: Method = static()
    has_restarts: bool = static()

    @property
    def template(self) -> Distribution:
        return self.model.template

    @property
    def fixed_names(self) -> Collection[str]:
        return self.fixed

    @property
    def _is_smooth(self) -> bool:
        return fit_hooks.traits(self.model.template).smoothness == "smooth"

    @property
    def _mixture_starts(self) -> MixtureStarts:
        return MixtureStarts(self.model, make_imputed_sample(self.sample), self.fixed, self.key)

    def _estimate(self) -> Distribution:
        imputed = make_imputed_sample(self.sample)
        return fit_hooks.estimate(self.model.template, imputed.rows, imputed.weights)

    def _choose_start(self, start: Distribution) -> Distribution:
        """Return `start`, or the family's estimate if that has a much lower loss."""
        estimate = with_fixed(normalize_start(self._estimate(), self.model.dtype), self.fixed)
        if len({jax.tree.structure(d) for d in (start, estimate)}) > 1:
            return start
        return select_tree(self.loss(start) < self.loss(estimate) + 1, start, estimate)

    def get_given_start(self) -> Distribution:
        if self.method == "closed form":
            return with_fixed(self._estimate(), self.fixed)
        assert self.model.start is not None
        start = self.units.to_standard(normalize_start(self.model.start, self.model.dtype))
        return with_fixed(start, self.fixed)

    def start(self, index: Index) -> Distribution:
        model = self.model
        if self.method == "closed form":
            return self.get_given_start()
        if model.start is not None:
            start = self.get_given_start()
            # If the support depends on the parameters, a distant start cannot reach the data.
            if (self.is_measured or _find_tailed_distribution(start)) and model.count is None:
                start = self._choose_start(start)
            start = perturb_duplicate_components(start)
        elif model.count is not None:
            return make_restart(self._mixture_starts, model.count, index)
        else:
            start = self._estimate()
            start = start if self.log_prior is None else fit_hooks.off_boundary(start)
        if self.has_restarts:
            key = jax.random.fold_in(jax.random.key(0) if self.key is None else self.key, index)
            start = select_tree(index == 0, start, add_jitter(start, key))
        return with_fixed(start, self.fixed)

    @compiled("max_steps", fast_compile=True)
    def _solve_in_closed_form(self, max_steps: int) -> Solution:
        d = self.start(jnp.zeros((), jnp.int32))
        # At the optimum of a Gamma the loss is its entropy, which needs no pass over the rows.
        loss = d.unchecked_entropy() if has_sufficient_statistics(d) else self.loss(d)
        status = select_status(jnp.isfinite(loss), Status.CONVERGED, int(Status.NOT_FINITE))
        status = select_status(~self.is_valid(), Status.INVALID_INPUT, status)
        loss = jnp.where(status == Status.CONVERGED.value, loss, jnp.inf)
        steps, history = self.is_valid().astype(jnp.int32), jnp.full(max_steps, loss)
        solution = Solution(d, loss, jnp.zeros_like(loss), steps, history, status)
        status, diagnosis = self.diagnose(solution)
        return replace(solution, status=status, diagnosis=diagnosis)

    def search(self, solve: Solve, options: Options) -> Solution | None:
        if self.method == "closed form":
            return self._solve_in_closed_form(options.max_steps)
        restarts = options.restarts
        if self.model.count is None or self.model.start is not None or restarts == 1:
            return None
        return search_mixture(self._mixture_starts, solve, restarts, self.log_prior is not None)

    def is_valid(self) -> Bool[Array, ""]:
        return super().is_valid() & (self.model.start is None or self.model.start.is_valid())

    @property
    def _is_scoring_applicable(self) -> bool:
        """Steps that a family scales by its own Fisher information need only BFGS's corrections.

        That is cheaper than a Hessian over the rows, unless they have sufficient statistics.
        """
        is_small = math.prod(self.model.row_shape) <= _MAX_SCORED_SIZE
        if isinstance(self.sample.rows, Incomplete) or self.is_measured:
            leaves = jax.tree.leaves(self.model.start or self.template)
            is_suited = self.is_measured and sum(x.size for x in leaves) <= _MAX_SCORED_SIZE
        else:
            is_suited = has_sufficient_statistics(self.template)
        return is_suited and is_small and self._is_smooth and self.model.count is None

    def get_default_solver(self) -> Solver | None:
        if self.method == "EM":
            return EM(self.model.template, self.fixed, self._is_smooth)
        if self.method == "descent" and self._is_scoring_applicable:
            return Scoring(MAX_STEPS if self.may_have_kinks else None)
        if self.method == "Gaussian EM":
            return GaussianEM(is_mixture=self.model.count is not None)
        return None

    @property
    def kink_weight(self) -> Scalar | float | None:
        return None if self._is_smooth else 1.0

    def expand_log_probs(self, displace: Callable[[Vector], Distribution], origin: Vector) -> Any:
        """A Taylor polynomial compiles the log-density once, for all of its derivatives."""
        is_long_program = self.is_measured or isinstance(self.sample.rows, Censored)
        is_expanded = is_long_program and len(origin) <= _MAX_EXPANDED_SIZE
        # A user's code may have no forward-mode derivative.
        if not is_expanded or may_have_kinks(self.template):
            return super().expand_log_probs(displace, origin)
        return expand_to_second_order(lambda step: self.log_probs(displace(step)), origin)

    def evaluate_rows(self, center: Distribution, step: Vector) -> tuple[Scalar, Array, Array]:
        displace, origin = self.make_displacement(center)
        log_probs, weights = self.expand_log_probs(displace, origin)(step), self.sample.weights
        return self.penalty(displace(step)) - weighted_sum(log_probs, weights), log_probs, weights

    @property
    def expansion(self) -> DistributionExpansion:
        return DistributionExpansion(self) if self.is_measured else SufficientExpansion(self)

    def compute_prior_root(self, displace: Callable[[Array], Distribution], origin: Array) -> Array:
        if self.log_prior is None:
            return super().compute_prior_root(displace, origin)
        return compute_penalty_root(lambda step: self.compute_prior_penalty(displace(step)), origin)

    @property
    def may_have_kinks(self) -> bool:
        return may_have_kinks(self.template, self.log_prior) or not self._is_smooth

    def has_standard_errors(self, coordinates: Any) -> Array | bool:
        is_measured = isinstance(coordinates, Preconditioner)
        tailed = _find_tailed_distribution(coordinates.center if is_measured else coordinates)
        is_identified = not is_measured or ~coordinates.is_unidentified.any()
        return is_identified & (tailed is None or tailed.is_regular.all())

    @property
    def _may_reach_limit(self) -> bool:
        return self.is_measured or isinstance(
            unwrap_distribution(self.template), StudentT | NegativeBinomial
        )

    def get_parameter_names(self, params: Distribution) -> Names:
        return get_leaf_names(params) if self._may_reach_limit else ()

    def log_probs(self, params: Distribution) -> Float[Array, " rows"]:
        return compute_log_probs(params, self.sample.rows)

    def compute_prior_penalty(self, params: Distribution) -> Scalar:
        return super().penalty(params)

    def compute_floor_penalty(self, params: Distribution) -> Scalar:
        return compute_floor_penalty(params)

    def penalty(self, params: Distribution) -> Scalar:
        return self.compute_prior_penalty(params) + self.compute_floor_penalty(params)

    def displace(self, center: Distribution, step: PyTree) -> Distribution:
        trainable = {name for name, x in get_constraints(self.template).items() if x.to_free}
        is_split = not trainable.isdisjoint(self.fixed)
        displaced = fit_hooks.displaced_separately if is_split else fit_hooks.displaced
        return with_fixed(displaced(center, step), self.fixed)

    def _is_floor_active(self, solution: Solution) -> Bool[Array, ""] | bool:
        """Whether the optimality gap without the floor's penalty is too large for convergence.

        The loss of a heavy tail is nearly flat in the scale, so it stops far above the floor.
        """
        if self.method != "descent":
            return False
        displace, origin = self.make_displacement(solution.params)
        gradient = jax.grad(lambda step: self.compute_floor_penalty(displace(step)))(origin)
        if isinstance(solution.coordinates, Preconditioner):
            gradient = matmul(gradient, solution.coordinates.basis)
        return jnp.square(gradient).sum() / 2 > ACCEPTABLE_GAP

    def diagnose(self, solution: Solution) -> tuple[Index, Diagnosis]:
        status, undetermined = super().diagnose(solution)
        if self._may_reach_limit and self.method == "descent":
            is_at_limit = find_limits(self, solution.params) & (status == Status.CONVERGED.value)
            undetermined = is_at_limit if undetermined is None else undetermined | is_at_limit
        is_finite = jnp.isfinite(solution.loss)
        floored, has_collapsed = find_floored(
            solution.params, self.sample, self.units, self.fixed, self._is_floor_active(solution)
        )
        if tailed := _find_tailed_distribution(solution.params):
            has_diverged = tailed.is_unbounded(
                get_points(self.sample.rows), self.sample.weights
            ).any()
            has_diverged &= is_finite & (status != Status.CONVERGED.value)
            failure_status = Status.UNBOUNDED if self.model.count is None else Status.COLLAPSED
            status = select_status(has_diverged, failure_status, status)
        if self.method == "EM" and not self._is_smooth:
            # A support has no minimum width, so on tied rows it shrinks to 0 and becomes invalid.
            has_zero_width = ~solution.params.components.is_valid().all()
            has_zero_width &= status == Status.NOT_FINITE.value
            status = select_status(has_zero_width, Status.COLLAPSED, status)
        status = select_status(floored.any() & is_finite, Status.FLOORED, status)
        status = select_status(has_collapsed & is_finite, Status.COLLAPSED, status)
        return status, Diagnosis(
            floored & is_finite if self.model.row_shape else None, undetermined
        )

    def attach_derivatives(self, optimum: Distribution) -> Distribution | None:
        if self.method == "closed form":
            return self.start(jnp.zeros((), jnp.int32))
        if self.method == "EM" and not self._is_smooth:  # the gradient is not 0 at the optimum
            em = EM(self.model.template, self.fixed, False)
            return attach_fixed_point_derivatives(lambda d: em.step(self, d)[1], optimum)
        return None

    def to_user_params(self, params: Distribution) -> Distribution:
        return with_fixed(self.units.to_raw(params), self.model.fixed)

    def get_estimates(self, params: Distribution) -> ByParameter:
        return _collect_parameters(self.to_user_params(params))

    def count_parameters(self, params: Distribution) -> int:
        return count_parameters(params, self.fixed)

    @property
    def loss_offset(self) -> Scalar:
        """The log-Jacobian of the units, over the rows that have a density and not a mass."""
        rows, logs = self.sample.rows, jnp.log(self.units.factor)
        is_density = rows.is_exact if isinstance(rows, Incomplete) else True
        if self.template.has_atom_at_zero:
            is_density &= get_points(rows) != 0
        if is_density is True:
            return logs.sum()
        return (jnp.where(is_density, logs, 0).T * self.sample.weights).sum()

    def compute_reported_loss(self, solution: Solution) -> Scalar:
        """Return the loss of the distribution after its conversion to the user's units."""
        log_probs = compute_log_probs(self.to_user_params(solution.params), self.raw_rows)
        loss = -weighted_sum(log_probs, self.sample.weights)
        if self.units.shift is not None or self.log_prior is not None:
            return loss
        return with_tangent_of(solution.loss - self.compute_floor_penalty(solution.params), loss)
