"""The weighted likelihood with a prior that `fit` and `fit_model` maximize, and its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import Scalar
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.tracing.closures import TracedFunction, check_callable
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.curvature import Vector
from jaxinfo._solver.loop import minimize
from jaxinfo._solver.preconditioning import Preconditioner
from jaxinfo._solver.problem import Options, Problem, Solution, Status, Tolerances
from jaxinfo.bijectors import Affine, Exp, Sigmoid, Tanh
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.transformed import Transformed
from jaxinfo.fitting.data.sample import Sample
from jaxinfo.fitting.regression.layout import Names
from jaxinfo.fitting.result import FitResult, Specification

LogPrior = Callable[[Any], Array] | None

_SMOOTH_BIJECTORS = Affine, Exp, Sigmoid, Tanh
_KINK_PRIMITIVES = {"abs", "clamp", "max", "min", "reduce_max", "reduce_min", "select_n", "sort"}
# Bounds on the gap of the total log-likelihood, in nats, besides those on the gap of its mean.
_FINAL_TOTAL_GAP, _ACCEPTABLE_TOTAL_GAP = 1e-4, 0.1


class Diagnosis(NamedTuple):
    floored: Bool[Array, " columns"] | None = None
    undetermined: Bool[Array, " size"] | None = None


class Likelihood(Problem):
    """The mean negative log-likelihood of `sample`, minus `log_prior` over the total weight."""

    sample: Sample
    log_prior: TracedFunction | None

    def log_probs(self, params: PyTree) -> Float[Array, " rows"]:
        raise NotImplementedError

    def get_given_start(self) -> PyTree:
        """Return the user's start without the changes that `start` may make, or a closed form."""
        return self.start(jnp.zeros((), jnp.int32))

    def expand_log_probs(
        self, displace: Callable[[Vector], PyTree], origin: Vector
    ) -> Callable[[Vector], Float[Array, " rows"]]:
        """Return the log-probabilities after a step, accurate to second order around `origin`."""
        return lambda step: self.log_probs(displace(step))

    def to_user_params(self, params: PyTree) -> PyTree:
        """Return `params` in the user's units and structure."""
        return params

    def get_estimates(self, params: PyTree) -> PyTree:
        """Return the quantities that have standard errors."""
        return params

    def count_parameters(self, params: PyTree) -> int:
        raise NotImplementedError

    @property
    def loss_offset(self) -> Array | float:
        """The loss in the user's units minus the loss in the problem's."""
        return 0.0

    @property
    def sample_size(self) -> Scalar:
        """The total weight, if weights count rows; otherwise between that and the row count."""
        weights = self.sample.weights
        size = jnp.maximum(self.sample.total_weight, (weights > 0).sum(dtype=weights.dtype))
        return jnp.minimum(size, 1 / jnp.where(weights > 0, weights, 1).min())

    @property
    def loss_unit(self) -> Scalar:
        """Less than 1 if a few rows have most of the weight."""
        weights = self.sample.weights
        return jnp.minimum((weights > 0).sum(dtype=weights.dtype) / self.sample_size, 1)

    def get_tolerances(self, dtype: np.dtype) -> Tolerances:
        tolerances, size = super().get_tolerances(dtype), self.sample_size
        return tolerances._replace(
            final_gap=jnp.minimum(tolerances.final_gap, _FINAL_TOTAL_GAP / size),
            acceptable_gap=jnp.minimum(tolerances.acceptable_gap, _ACCEPTABLE_TOTAL_GAP / size),
        )

    def has_standard_errors(self, coordinates: Any) -> Array | bool:
        """Return the mask of the estimates that are identified."""
        return True

    def get_parameter_names(self, params: PyTree) -> Names:
        return ()

    def is_valid(self) -> Bool[Array, ""]:
        return ~self.sample.is_invalid

    def compute_data_loss(self, params: PyTree) -> Scalar:
        return -weighted_sum(self.log_probs(params), self.sample.weights)

    def compute_log_prior(self, params: PyTree) -> Scalar:
        value = 0 if self.log_prior is None else self.log_prior(self.to_user_params(params))
        return jnp.sum(value).astype(self.sample.weights.dtype)

    def penalty(self, params: PyTree) -> Scalar:
        return -self.compute_log_prior(params) / self.sample.total_weight

    def loss(self, params: PyTree) -> Scalar:
        return self.compute_data_loss(params) + self.penalty(params)

    def compute_reported_loss(self, solution: Solution) -> Scalar:
        return self.compute_data_loss(solution.params)


def _has_kink_primitive(jaxpr: core.Jaxpr) -> bool:
    names = (equation.primitive.name for equation in jaxpr.eqns)
    return not _KINK_PRIMITIVES.isdisjoint(names) or any(
        map(_has_kink_primitive, core.subjaxprs(jaxpr))
    )


def may_have_kinks(d: Distribution | None, *functions: TracedFunction | None) -> bool:
    """Whether the user's code may make the loss nonsmooth. Any family or bijector of theirs may."""
    if any(_has_kink_primitive(f.program.value) for f in functions if f is not None):
        return True
    return d is not None and (
        not d.is_builtin
        or (isinstance(d, Transformed) and type(d.bijector) not in _SMOOTH_BIJECTORS)
        or any(may_have_kinks(x) for x in d.parameters.values() if isinstance(x, Distribution))
    )


def read_prior(
    log_prior: LogPrior, example: Callable[[], PyTree], unpack: Callable[[Any], Any] = lambda x: x
) -> TracedFunction | None:
    """Trace `log_prior` on parameters that are shaped like `example()`."""
    if log_prior is None:
        return None
    check_callable(log_prior, "log_prior")
    with jax.default_matmul_precision("highest"):
        return TracedFunction.from_callable(
            lambda user_params: log_prior(unpack(user_params)), example()
        )


def maximize_likelihood(likelihood: Likelihood, options: Options) -> FitResult:
    return make_fit_result(likelihood, minimize(likelihood, options))


@compiled(fast_compile=True)
def make_fit_result(likelihood: Likelihood, solution: Solution) -> FitResult:
    params, is_valid = solution.params, solution.status != Status.INVALID_INPUT.value
    user_params, loss, history = jax.tree.map(
        lambda x: mask_invalid(x, is_valid),
        (
            likelihood.to_user_params(params),
            likelihood.compute_reported_loss(solution),
            solution.pad_history() + likelihood.loss_offset,
        ),
    )
    total_weight, prior = likelihood.sample.total_weight, likelihood.compute_log_prior(params)
    coordinates = solution.coordinates if isinstance(solution.coordinates, Preconditioner) else None
    specification = Specification(
        total_weight,
        prior,
        likelihood.count_parameters(params),
        coordinates=coordinates and coordinates._replace(center=None),
    )
    diagnosis = solution.diagnosis
    floored, undetermined = diagnosis if isinstance(diagnosis, Diagnosis) else (None, diagnosis)
    outcome = solution.steps, history, solution.status, floored, specification
    return FitResult(
        user_params,
        loss,
        *outcome,
        undetermined=undetermined,
        names=likelihood.get_parameter_names(params),
    )
