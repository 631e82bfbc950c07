"""Fitting a distribution to another, or to an unnormalized log-density."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Scalar, compute_dtype
from jaxinfo._core.checks import as_key, check_choice, mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import clip_to_nonnegative
from jaxinfo._core.pytrees.record import static
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import TracedFunction, trace_function
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.curvature import Vector
from jaxinfo._solver.loop import minimize
from jaxinfo._solver.problem import (
    Index,
    Optimizer,
    Solution,
    Status,
    Tolerances,
    read_options,
    select_status,
)
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.registry import ClosedForm
from jaxinfo.distributions._shared.rowwise import is_distribution
from jaxinfo.distributions.base import Distribution, Points
from jaxinfo.distributions.mixture import Mixture, MixtureFamily
from jaxinfo.distributions.product import Product
from jaxinfo.fitting.data.model import check_start, normalize_start, unwrap_distribution
from jaxinfo.fitting.mle.coordinates import DistributionProblem, get_leaf_names
from jaxinfo.fitting.mle.starts import perturb_duplicate_components
from jaxinfo.fitting.result import FitResult, warn_unless_converged
from jaxinfo.measures.closed_forms import find_cross_entropy, find_kl
from jaxinfo.measures.monte_carlo import (
    check_comparable,
    check_sample_count,
    sample_log_ratios,
    sample_terms,
)
from jaxinfo.measures.operands import Operand, as_operand, as_pair, evaluate_measure


class _Divergence(DistributionProblem):
    """The KL divergence, in closed form if there is one, and otherwise by Monte Carlo.

    The key is fixed, so the loss is deterministic, as a line search requires.
    """

    target: Distribution | TracedFunction
    initial: Distribution
    key: PRNGKeyArray
    trains_weights: Bool[ArrayLike, ""]
    is_reverse: bool = static()
    sample_count: int = static()
    kl_formula: ClosedForm | None = static()
    cross_entropy_formula: ClosedForm | None = static()

    def start(self, index: Index) -> Distribution:
        target = self.target if isinstance(self.target, Distribution) else None
        initial = normalize_start(self.initial, compute_dtype(self.initial, target))
        if isinstance(initial, Product):
            return initial.map(lambda d: d if d.batch_shape else perturb_duplicate_components(d))
        return perturb_duplicate_components(initial)

    @property
    def template(self) -> Distribution:
        return self.initial

    @property
    def is_measured(self) -> bool:
        return not all(
            fit_hooks.has_scaled_steps(unwrap_distribution(d)) for d in _get_factors(self.initial)
        )

    def displace(self, center: Distribution, step: PyTree) -> Distribution:
        weights = {"mixing", *_get_discrete_factor_names(center)}

        def mask_step(path: Any, x: Array) -> Array:
            return x if weights.isdisjoint(k.key for k in path) else x * self.trains_weights

        return super().displace(center, jax.tree.map_with_path(mask_step, step))

    def evaluate_rows(self, center: Distribution, step: Vector) -> tuple[Scalar, Array, Array]:
        d = self.apply_displacement(center, step)
        points, weights, log_values = center.sample_weighted(
            self.key, max(self.sample_count, 256), True
        )
        return self.loss(d), d.log_prob_of_samples(points, log_values), weights / len(weights)

    def diagnose(self, solution: Solution) -> tuple[Index, PyTree]:
        status, undetermined = super().diagnose(solution)
        for mixture in _get_mixtures(solution.params):
            is_empty = (mixture.mixing.class_probs() < 1e-6).any()
            status = select_status(
                is_empty & (status == Status.CONVERGED.value), Status.COLLAPSED, status
            )
        return status, undetermined

    def is_valid(self) -> Bool[Array, ""]:
        return self.initial.is_valid() & (
            isinstance(self.target, TracedFunction) or self.target.is_valid()
        )

    def get_tolerances(self, dtype: np.dtype) -> Tolerances:
        # A tolerance far below the Monte Carlo error would not improve the result.
        criteria = super().get_tolerances(dtype)
        return (
            criteria if self.kl_formula else criteria._replace(acceptable_gap=1 / self.sample_count)
        )

    def loss(self, params: Distribution) -> Scalar:
        target = self.target
        if isinstance(target, TracedFunction):
            log_density = target
            return self._average(
                params,
                lambda x, log_values: (
                    params.log_prob_of_samples(x, log_values)
                    - _map_log_density(log_density, params, x)
                ),
            )
        target = target.cast(params.float_type)
        p, q = (params, target) if self.is_reverse else (target, params)
        if self.kl_formula:
            return self.kl_formula(p, q)
        if self.cross_entropy_formula:
            return self.cross_entropy_formula(p, q) + self._average(p, p.log_prob_of_samples)
        return sample_log_ratios(p, q, self.key, self.sample_count, matched=True).mean()

    def _average(self, d: Distribution, integrand: Callable[..., Array]) -> Scalar:
        return sample_terms(d, integrand, self.key, self.sample_count, matched=True).mean()


def _get_factors(d: Distribution) -> list[Distribution]:
    return d.factors if isinstance(d, Product) else [d]


def _get_mixtures(d: Distribution) -> list[Mixture]:
    return [x for x in _get_factors(d) if isinstance(x, Mixture)]


def _get_discrete_factor_names(d: Distribution) -> list[str]:
    return [k for k, x in d.parameters.items() if x.is_discrete] if isinstance(d, Product) else []


def _map_log_density(log_density: TracedFunction, d: Distribution, points: Points) -> Array:
    values = jax.vmap(log_density)(points.reshape(-1, *d.event_shape))
    return values.reshape(points.shape[:2]).astype(points.dtype)


@with_automatic_axes
@defer_checks
def minimize_kl(
    target: Operand | Callable[[PyTree], Array],
    start: Operand | PyTree,
    *,
    key: PRNGKeyArray,
    direction: Literal["reverse", "forward"] = "reverse",
    optimizer: Optimizer | None = None,
    num_samples: int = 4096,
    max_steps: int | None = None,
) -> FitResult:
    """Find the distribution q of `start`'s family that is nearest to `target`.

    "reverse" minimizes KL(q‖target), which is mode-seeking. "forward" minimizes KL(target‖q), which
    is mass-covering.

    Args:
        target: a distribution, or for "reverse" an unnormalized log-density of one point.
        start: one distribution with the target's event shape. For a log-density, also a batch of
            them or any pytree of such, which are fitted as independent factors. The log-density
            then gets a pytree of points, and `.distribution` is a pytree like `start`. Each point
            stays in its factor's support, so a `LogNormal` fits a positive parameter, with no
            Jacobian in `target`.
        key: a PRNG key for the Monte Carlo samples.
        direction: "reverse" or "forward".
        optimizer: an optax optimizer, as for `fit`. By default (L-)BFGS.
        num_samples: samples per component, where there is no closed form.
        max_steps: by default 1,000, or 10,000 with an `optimizer`.

    Returns:
        A `FitResult` whose `loss` is that KL, or the negative ELBO for a log-density. A Monte Carlo
        `loss` uses samples that are independent of the fit's.

    Raises:
        TypeError: If `start` is a family, or is a pytree while `target` is a distribution.
        ValueError: If a log-density does not return a scalar, or is used with "forward".

    Example:
        >>> target = ji.Mixture([0.5, 0.5], ji.Normal([-4.0, 4.0], 1.0))
        >>> for direction in ["reverse", "forward"]:
        ...     q = ji.minimize_kl(
        ...         target, ji.Normal(3.0, 1.0), key=jax.random.key(0), direction=direction
        ...     ).distribution
        ...     print(f"{abs(q.loc):.1f} {q.scale:.1f}")
        4.0 1.0
        0.0 4.1
        >>> def log_density(p):
        ...     return ji.Normal(3, 1).log_prob(p["mu"]) + ji.LogNormal(1, 2).log_prob(p["tau"])
        >>> start = {"mu": ji.Normal(0, 1), "tau": ji.LogNormal(0, 1)}
        >>> q = ji.minimize_kl(log_density, start, key=jax.random.key(0)).distribution
        >>> print(f"{q['mu'].loc:.1f} {q['tau'].scale:.1f}")
        3.0 2.0
    """
    check_choice(direction, "direction", ("reverse", "forward"))
    options = read_options(max_steps, optimizer)
    is_reverse = direction == "reverse"
    kl_formula = cross_entropy_formula = None
    if isinstance(start, type | MixtureFamily):
        raise TypeError("`start` must be a distribution such as ji.Normal(0, 1), not a family.")
    if callable(target) and not isinstance(target, type):
        start = _read_start(start)
        operand: Distribution | TracedFunction = _read_log_density(target, start, is_reverse)
    elif _is_tree(start):
        raise TypeError("For a pytree of distributions as `start`, `target` must be a log-density.")
    else:
        operand, start = as_pair(target, start, ("target", "start"))
        check_start(operand, "target")
        p, q = (start, operand) if is_reverse else (operand, start)
        check_comparable(p, q)
        kl_formula, cross_entropy_formula = (
            _filter_closed_form(f(p, q), p, q) for f in (find_kl, find_cross_entropy)
        )
    check_start(start, "start")

    count, closed_forms = check_sample_count(num_samples), (kl_formula, cross_entropy_formula)
    problem = _Divergence(
        operand, start.with_columns(None), as_key(key), np.True_, is_reverse, count, *closed_forms
    )
    if _get_mixtures(start) or _get_discrete_factor_names(start):
        # First fit with fixed weights, which could otherwise reach 0 before the components
        # converge.
        warm_start = minimize(replace(problem, trains_weights=np.False_), options).params
        problem = replace(problem, initial=jax.lax.stop_gradient(warm_start))
    return warn_unless_converged(_build_result(problem, minimize(problem, options)))


def _is_tree(start: Any) -> bool:
    leaves = jax.tree.leaves(start, is_leaf=is_distribution)
    return not is_distribution(start) and (
        isinstance(start, Mapping) or any(map(is_distribution, leaves))
    )


def _read_start(start: Any) -> Distribution:
    if _is_tree(start):
        return Product(start)
    d = as_operand(start, "start")
    return Product(d) if d.batch_shape else d


def _filter_closed_form(
    formula: ClosedForm | None, p: Distribution, q: Distribution
) -> ClosedForm | None:
    """Return None if `formula` needs a moment that a user's family does not implement."""
    try:
        if formula is not None:
            jax.eval_shape(partial(evaluate_measure, formula), (p, q))
    except NotImplementedError:
        return None
    return formula


def _read_log_density(
    target: Callable[[PyTree], Array], start: Distribution, is_reverse: bool
) -> TracedFunction:
    if not is_reverse:
        raise ValueError(
            'direction="forward" needs samples from `target`, so it must be a distribution. Use '
            '"reverse" for a log-density, or `fit` for samples.'
        )
    point = np.zeros(start.event_shape, start.float_type)
    unflatten = start.unflatten if isinstance(start, Product) else lambda x: x
    with jax.default_matmul_precision("highest"):
        program, value = trace_function(lambda x: target(unflatten(x)), point)
    if (shape := value.shape) != ():
        raise ValueError(
            f"`target` must return a scalar for one point, not an array of shape {shape}."
        )
    return TracedFunction.from_trace(program, value)


@compiled(fast_compile=True)
def _build_result(problem: _Divergence, solution: Solution) -> FitResult:
    is_valid = solution.status != Status.INVALID_INPUT.value
    fitted = jax.tree.map(lambda leaf: mask_invalid(leaf, is_valid), solution.params)
    loss = replace(problem, key=jax.random.fold_in(problem.key, 1)).loss(fitted)
    if isinstance(problem.target, Distribution):
        loss = clip_to_nonnegative(loss)
    loss, history = mask_invalid(loss, is_valid), solution.pad_history()
    fields = loss, solution.steps, history, solution.status
    params = fitted.as_tree() if isinstance(fitted, Product) else fitted
    return FitResult(params, *fields, undetermined=solution.diagnosis, names=get_leaf_names(fitted))
