"""Maximum-likelihood and MAP fits of a family or a mixture."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxtyping import Array, PRNGKeyArray

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.checks import as_key, check_count
from jaxinfo._core.deferred_checks import defer_checks, read_checks
from jaxinfo._core.tables.labels import get_column_labels
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import Partitioned
from jaxinfo._core.tracing.jit import is_eager_call
from jaxinfo._solver.problem import Optimizer, Status, read_options
from jaxinfo.distributions.interval import Interval
from jaxinfo.fitting.data.groups import read_groups
from jaxinfo.fitting.data.inputs import Missing, check_sample, mark_if_resolved, read_model_and_data
from jaxinfo.fitting.data.model import Fixed, ModelLike
from jaxinfo.fitting.data.sample import report_if_invalid
from jaxinfo.fitting.data.shards import check_axis_name, fit_shards
from jaxinfo.fitting.likelihood import maximize_likelihood, read_prior
from jaxinfo.fitting.mle.grouped import GroupedResult, fit_groups, warn_about_groups
from jaxinfo.fitting.mle.preparation import (
    fit_sample,
    is_short_fit,
    make_family_likelihood,
    standardize_sample,
)
from jaxinfo.fitting.result import (
    FitResult,
    update_specification,
    warn_unless_converged,
    with_column_names,
)

_MIXTURE_RESTARTS = 8


@with_automatic_axes
@defer_checks
def fit(
    model: ModelLike,
    data: Numbers | Interval,
    *,
    key: PRNGKeyArray | None = None,
    weights: Numbers | None = None,
    groups: Any = None,
    missing: Missing = "raise",
    fixed: Fixed = None,
    log_prior: Callable[[Any], Array] | None = None,
    optimizer: Optimizer | None = None,
    restarts: int | None = None,
    max_steps: int | None = None,
    axis_name: str | tuple[str, ...] | None = None,
) -> FitResult:
    """Maximize Σᵢ weights[i]·log d(data[i]) + log_prior(d) over the distributions d of a family.

    Raw data needs no scaling. `jax.vmap` fits many data sets at once, and `jax.grad` passes
    through the optimum to the data, the weights, fixed values and what `log_prior` closes over.

    Args:
        model: a family such as `ji.Normal`, a mixture of one such as
            `ji.Mixture.of(ji.MultivariateNormal, 3)`, or a distribution to start from.
        data: shape `(rows,)`, or `(rows, columns)` for a family of vectors. Censored or
            binned values go in an `Interval`.
        key: for the random starts. Without one they are the same every time.
        weights: shape `(rows,)`. A weight of 2 is a repeated row. A row of weight 0 is ignored,
            whatever its values.
        groups: a label for each row. Each group gets a separate fit, and the result is a
            `GroupedResult`, in the order of the sorted labels.
        missing: "marginalize" fits a Gaussian, or a mixture of them, to the cells that are not
            NaN. For a family of scalars it leaves out the rows that are.
        fixed: parameters to keep constant: a dict of values, or names whose values come from the
            start. For a mixture, those of the components and "weights".
        log_prior: a function of the distribution, added with no Jacobian.
        optimizer: an optax optimizer to take every step. It works in unit-free coordinates,
            so a learning rate of 0.01 suits any data. By default EM, scoring or BFGS.
        restarts: the number of starts: by default 8 for `Mixture.of`, and otherwise 1.
        max_steps: for each start: by default 1,000, or 10,000 with an `optimizer`.
        axis_name: inside `shard_map`, the mesh axes that the rows are split over. Elsewhere,
            sharded data needs no option.

    Returns:
        A `FitResult` with the fitted `distribution`, its `loss` and a `status`. An eager fit that
        does not converge also issues a `ConvergenceWarning`.

    Raises:
        ValueError: if `data` is not finite or is outside the support, or if an option is invalid.
            Under a trace, invalid data gives NaN and `Status.INVALID_INPUT` instead.
        TypeError: if `model`, `log_prior`, `optimizer` or `key` has the wrong type.

    Example:
        >>> result = ji.fit(ji.Normal, [1001, 1003, 1001, 1003])
        >>> print(f"{result.distribution.loc:.1f} {result.distribution.scale:.3f}", result.message)
        1002.0 1.000 Converged.
    """
    options = read_options(max_steps, optimizer)
    spec, raw = read_model_and_data(model, fixed, data, weights, missing)
    if restarts is None:
        restarts = _MIXTURE_RESTARTS if spec.start is None and (spec.count or 1) > 1 else 1
    options = replace(options, restarts=check_count(restarts, "restarts", maximum=10_000))
    key = None if key is None else as_key(key)
    check_axis_name(axis_name, raw)
    result: FitResult
    if groups is not None:
        if axis_name is not None:
            raise ValueError(
                f"`groups` is not supported inside shard_map: got axis_name={axis_name!r}."
            )
        row_groups = read_groups(groups, data, weights, int(raw.count))
        check_sample(spec, raw, data, weights)
        read_checks()
        prior = read_prior(log_prior, spec.get_result_shapes)
        raw = mark_if_resolved(raw, row_groups.order, row_groups.sizes)
        result = fit_groups((spec, prior, key, options), raw, row_groups)
    elif axis_name is not None:
        result = fit_shards(
            spec, raw, read_prior(log_prior, spec.get_result_shapes), key, options, axis_name
        )
    elif log_prior is None and is_eager_call() and is_short_fit(spec, raw, options):
        result = fit_sample(spec, raw, None, key, options)
        if int(result.status) == Status.INVALID_INPUT:
            check_sample(spec, raw, data, weights)
    else:
        standard = standardize_sample(spec.template, raw)
        report_if_invalid(standard[0], lambda: check_sample(spec, raw, data, weights))
        prior, has_optimizer = read_prior(log_prior, spec.get_result_shapes), optimizer is not None
        likelihood = make_family_likelihood(spec, standard, prior, has_optimizer, key, restarts)
        result = maximize_likelihood(likelihood, options)
    result = update_specification(
        result, fixed=tuple(spec.fixed), missing=missing, log_prior=Partitioned.from_tree(log_prior)
    )
    result = with_column_names(result, get_column_labels(data))
    if isinstance(result, GroupedResult):
        warn_about_groups(result)
        return result
    return warn_unless_converged(result)
