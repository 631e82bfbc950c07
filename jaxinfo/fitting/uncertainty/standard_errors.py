"""Standard errors of one fit, of a batch of fits, or of the fits of groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import Numbers, Shape, is_nested_list, is_traced, read_numbers
from jaxinfo._core.checks import check_choice, warn_unconverged
from jaxinfo._core.deferred_checks import defer_checks, read_checks
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import Partitioned, TracedFunction
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.problem import Status
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.data.groups import map_groups, read_groups
from jaxinfo.fitting.data.inputs import check_sample
from jaxinfo.fitting.data.model import Model
from jaxinfo.fitting.data.sample import RawSample
from jaxinfo.fitting.mle.grouped import GroupedResult
from jaxinfo.fitting.mle.preparation import make_family_likelihood, standardize_sample
from jaxinfo.fitting.regression.layout import Layout
from jaxinfo.fitting.result import FitResult
from jaxinfo.fitting.uncertainty.covariance import Uncertainty, estimate_uncertainty
from jaxinfo.fitting.uncertainty.fisher import check_parameter_count, check_regular
from jaxinfo.fitting.uncertainty.refit import (
    Refit,
    check_data_unchanged,
    check_result,
    read_problem,
    read_refit,
)

Method = Literal["sandwich", "fisher"]


@with_automatic_axes
def standard_errors(
    result: FitResult,
    data: Any,
    *,
    weights: Numbers | None = None,
    groups: Any = None,
    method: Method = "sandwich",
) -> PyTree:
    """The standard error of every fitted parameter.

    "sandwich" is H⁻¹·(Σ s·sᵀ)·H⁻¹, from the rows' scores s and the Hessian H of the objective,
    and is robust to a misspecified model. "fisher" is H⁻¹, which assumes a correct model. A
    likelihood with kinks, such as a Laplace one, has no Hessian. Σ s·sᵀ replaces it, unless for
    "sandwich" differences of the gradient clearly disagree. With a prior it gives NaN.

    Args:
        result: from `fit` or `fit_model`, or a batch of results from `jax.vmap`.
        data: as given to `fit`, or the tuple `(inputs, targets)`. For a batch, each array either
            starts with the batch axes or is shared by all fits.
        weights: as given to the fit. They count rows.
        groups: as given to the fit. Each error then has one entry for each group.
        method: "sandwich" or "fisher".

    Returns:
        For `fit`, an object with the distribution's attributes, such as `.loc`, `.weights` and
        `.components.cov`. For `fit_model`, a pytree like the parameters. All are NaN if the fit
        is not at a maximum, and so is that of a parameter which is not identified, diverges or is
        at a limit of its family.

    Raises:
        ValueError: If `data`, `weights` or `groups` are not those of the fit.

    Example:
        >>> data = [1.0, 3.0, 1.0, 3.0]
        >>> print(f"{ji.standard_errors(ji.fit(ji.Normal, data), data).loc:.2f}")
        0.50
    """
    uncertainty, layout = read_uncertainty(
        result, data, weights=weights, groups=groups, method=method
    )
    if layout is None:
        return uncertainty.errors
    return layout.map_non_trainable(_zero_floats).unpack(uncertainty.errors)


def _zero_floats(x: Array) -> Array:
    return jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


@defer_checks
def read_uncertainty(
    result: FitResult,
    data: Any,
    *,
    weights: Numbers | None = None,
    groups: Any = None,
    method: Method = "sandwich",
) -> tuple[Uncertainty, Layout | None]:
    """Check the arguments of `standard_errors`. Both results have the batch axes of `result`."""
    check_choice(method, "method", ("sandwich", "fisher"))
    if isinstance(result, GroupedResult) != (groups is not None):
        raise ValueError("`groups` must be given here if, and only if, it was given to the fit.")
    check_result(result, data)
    estimate: Callable[..., Any]
    if groups is None:
        estimate, batch_shape = partial(_estimate_one, method=method), np.shape(result.status)
    else:
        estimate = partial(_estimate_groups, labels=groups, method=method)
        batch_shape = np.shape(result.status)[:-1]
    if batch_shape:
        uncertainty, layout = _map_over_batch(estimate, batch_shape, result, data, weights)
    else:
        uncertainty, layout = estimate(result, data, weights)
    check_data_unchanged(uncertainty.data_differs.any())
    if not is_traced(result.status) and np.any(np.asarray(result.status) != Status.CONVERGED):
        warn_unconverged(f"These are the errors of a fit that did not converge. {result.message}")
    return uncertainty, layout


def vmap_axes[**Arguments, Result](
    function: Callable[Arguments, Result], axis_count: int
) -> Callable[Arguments, Result]:
    """Map `function` over the first `axis_count` axes of every argument."""
    for _ in range(axis_count):
        function = jax.vmap(function)
    return function


def _map_over_batch[Result](
    estimate: Callable[[FitResult, Any, Any], Result],
    batch_shape: Shape,
    result: FitResult,
    data: Any,
    weights: Numbers | None,
) -> Result:
    """Map over the arrays that start with `batch_shape` and the rows. The others are shared."""
    assert result.problem is not None
    is_model, axis = result.problem.model_fn is not None, len(batch_shape)
    targets = jax.tree.leaves(data[1] if is_model else data, is_leaf=is_nested_list)
    shape = max(map(np.shape, targets), key=len, default=())
    event_ndim = 0 if is_model else len(result.distribution.event_shape)
    has_batch_axes = shape[:axis] == batch_shape and len(shape) > axis + event_ndim
    batched_shape = batch_shape + (shape[axis : axis + 1] if has_batch_axes else shape[:1])
    leaves, structure = jax.tree.flatten((data, weights), is_leaf=is_nested_list)
    batched = {
        index: read_numbers(leaf, "data")
        for index, leaf in enumerate(leaves)
        if np.shape(leaf)[: axis + 1] == batched_shape
    }

    def estimate_one(stored: Partitioned, arrays: dict[int, Any]) -> Result:
        arguments = [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]
        return estimate(stored.restore(), *jax.tree.unflatten(structure, arguments))

    try:
        return vmap_axes(estimate_one, axis)(Partitioned.from_tree(result), batched)
    except ValueError as error:
        error.add_note(
            f"`result` is a batch of fits of shape {batch_shape}. Each array in `data` and "
            "`weights` must start with those axes, or be shared by all fits."
        )
        raise


def _estimate_one(
    result: FitResult, data: Any, weights: Numbers | None, method: str
) -> tuple[Uncertainty, Layout | None]:
    refit, layout = read_refit(result, data, weights)
    if layout is None:
        _check_family(result.distribution)
    else:
        check_parameter_count(sum(x.size for x in jax.tree.leaves(layout.shapes)), "result")
    read_checks()
    assert result.problem is not None
    args = refit, result.problem.coordinates, result.status, result.undetermined, method
    uncertainty = estimate_uncertainty(*args, is_traced(args))
    if not is_traced(uncertainty.has_kinks) and uncertainty.has_kinks:
        uncertainty = estimate_uncertainty(*args, True)
    return uncertainty, layout


def _check_family(d: Distribution) -> None:
    check_regular(d, "no standard errors: use `bootstrap`")
    shapes = jax.eval_shape(lambda d: d.unconstrain(), d)
    check_parameter_count(sum(x.size for x in jax.tree.leaves(shapes)), "result")


def _estimate_groups(
    result: Any, data: Any, weights: Numbers | None, labels: Any, method: str
) -> tuple[Uncertainty, None]:
    first = result.group(result.groups[0])
    _check_family(first.distribution)
    model, raw, prior = read_problem(first, data, weights)
    groups = read_groups(labels, data, weights, int(raw.count))
    if not np.array_equal(groups.labels, result.groups):
        raise ValueError("`groups` must be those that `result` was fitted to.")
    check_sample(model, raw, data, weights)
    read_checks()
    run_block = partial(_estimate_block, method=method)
    return map_groups(run_block, (model, prior), raw, groups, result.as_batch()), None


@compiled("method", fast_compile="always")
def _estimate_block(
    shared: tuple[Model, TracedFunction | None], samples: RawSample, results: FitResult, method: str
) -> Uncertainty:
    def estimate_group(raw: RawSample, result: Any) -> Uncertainty:
        model = replace(shared[0], start=result.params.with_columns(None))
        refit = Refit.of(
            make_family_likelihood(model, standardize_sample(model.template, raw), shared[1]),
            result,
        )
        return estimate_uncertainty(
            refit, result.problem.coordinates, result.status, result.undetermined, method, True
        )

    return jax.vmap(estimate_group)(samples, results)
