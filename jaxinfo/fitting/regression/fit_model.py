"""Fitting a conditional model: a regression, a classifier or a network."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Numbers, is_traced
from jaxinfo._core.checks import as_key, check_count
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import Partitioned
from jaxinfo._core.tracing.varying_axes import check_invariant
from jaxinfo._solver.descent import choose_descent
from jaxinfo._solver.early_stopping import EarlyStopping
from jaxinfo._solver.loop import attach_derivatives, choose_solver, minimize
from jaxinfo._solver.minibatches import Minibatches
from jaxinfo._solver.problem import Optimizer, Solver, read_options
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.likelihood import make_fit_result
from jaxinfo.fitting.regression.conditional import (
    MAX_DENSE_PARAMETERS,
    ConditionalLikelihood,
    UnpreconditionedProblem,
)
from jaxinfo.fitting.regression.layout import pack
from jaxinfo.fitting.regression.nnx_modules import has_state, set_batch_statistics
from jaxinfo.fitting.regression.regression_data import (
    read_likelihood,
    read_validation,
    trace_state_updates,
)
from jaxinfo.fitting.result import FitResult, update_specification, warn_unless_converged

_DEFAULT_MAX_EPOCHS = 1000


def _invalidate_if(condition: Array, likelihood: ConditionalLikelihood) -> ConditionalLikelihood:
    is_invalid = likelihood.sample.is_invalid | condition
    return replace(likelihood, sample=replace(likelihood.sample, is_invalid=is_invalid))


@with_automatic_axes
@defer_checks
def fit_model(
    model_fn: Callable[[Any, Any], Distribution],
    params: PyTree,
    inputs: PyTree,
    targets: Numbers,
    *,
    weights: Numbers | None = None,
    log_prior: Callable[[Any], Array] | None = None,
    optimizer: Optimizer | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    validation: tuple[Any, ...] | None = None,
    patience: int | None = None,
) -> FitResult:
    """Maximize Σᵢ weights[i]·log model_fn(params, inputs)(targets)[i] + log_prior(params).

    Args:
        model_fn: returns one distribution for each row of `inputs`.
        params: a pytree to start from. Its floating arrays and Python numbers are fitted. In a
            Flax NNX module only each `Param` is, and in an Equinox module only floating arrays.
        inputs: an array or a pytree of them, with rows on the first axis. Integers stay
            integers, unless the model multiplies them together, which could overflow. For a
            density with no inputs, such as a flow, pass None. `model_fn` may use a DataFrame as a
            matrix, or read its columns by name, as in `x["age"]`.
        targets: rows on the first axis, or an `Interval` of censored values.
        weights: of shape `(rows,)`, as for `fit`.
        log_prior: a function of the parameters.
        optimizer: an optax optimizer, which gets `params` as they are. By default damped Fisher
            scoring, or L-BFGS for a large model. Raw inputs then need no scaling.
        max_steps: by default 1,000, or 10,000 with an `optimizer` and no `batch_size`.
        batch_size: the number of rows in a call of `model_fn`. A step is then an epoch,
            in which the `optimizer` makes one update for each minibatch. With none, up to
            256 parameters are still fitted exactly, and more by Adam.
        key: for the order of the rows. Without one it is the same in every call.
        validation: other rows, as `(inputs, targets)` or `(inputs, targets, weights)`. The
            result has the parameters that were best on them, and their `validation_loss`.
        patience: the number of steps allowed without a better validation loss.
            By default 20 for minibatches, 100 for an `optimizer` on all rows, and 15 for (L-)BFGS.

    Returns:
        A `FitResult` whose `params` have the structure of the input. An eager fit that does not
        converge also issues a `ConvergenceWarning`.

    Raises:
        ValueError: if the shapes disagree, an option is invalid, or a row is not finite or is
            outside the support. Under a trace, such a row gives `Status.INVALID_INPUT` instead.
        TypeError: if `model_fn` does not return a distribution.

    Example:
        >>> def line(params, x):
        ...     return ji.Normal(params[0] + params[1] * x, 1.0)
        >>> result = ji.fit_model(line, [0, 0], [1, 2, 3], [5.0, 7.0, 9.0])
        >>> print(result.params.round(2))
        [3. 2.]
    """
    check_invariant((params, inputs, targets, weights))
    if batch_size is not None:
        batch_size = check_count(batch_size, "batch_size")
        max_steps = _DEFAULT_MAX_EPOCHS if max_steps is None else max_steps
    if patience is not None:
        if validation is None:
            raise ValueError("`patience` is for early stopping, which needs `validation`.")
        patience = check_count(patience, "patience", maximum=10**7)
    options, key = read_options(max_steps, optimizer), None if key is None else as_key(key)
    is_stochastic = batch_size is not None and (
        optimizer is not None or len(pack(params)[0]) > MAX_DENSE_PARAMETERS
    )
    # A training loop keeps the user's coordinates and precision. Whitening needs full precision.
    is_whitened = optimizer is None and not is_stochastic
    examples, precision = (inputs, targets), "highest" if is_whitened else None
    read_likelihood_at = partial(
        read_likelihood,
        model_fn,
        examples=examples,
        weights=weights,
        log_prior=log_prior,
        precision=precision,
        batch_size=batch_size,
    )
    likelihood, layout = read_likelihood_at(params, meets_other_rows=validation is not None)
    if validation is not None:
        validation_likelihood = read_validation(
            validation, model_fn, params, examples, precision, batch_size
        )
        likelihood = _invalidate_if(validation_likelihood.sample.is_invalid, likelihood)
    if is_stateful := has_state(params):
        state_model, loses_state = trace_state_updates(model_fn, likelihood, layout)
        likelihood = _invalidate_if(loses_state, likelihood)
    problem = (
        likelihood if is_whitened else UnpreconditionedProblem(likelihood, layout, is_stochastic)
    )
    solver: Solver
    if is_stochastic:
        key = jax.random.key(0) if key is None else key
        solver = Minibatches.of(problem, optimizer, key, likelihood.model.batch_size)
    elif validation is None:
        solver = choose_solver(problem, options)
    else:  # early stopping needs the gradual path of a first-order method
        solver = choose_descent(problem, options)
    if validation is not None:
        solver = EarlyStopping(
            solver, jax.lax.stop_gradient(validation_likelihood), options.max_steps, patience
        )
    solution = minimize(problem, options, solver)
    if is_traced(weights):
        # The search replaced outlying rows of weight 0. Restore them, since their weights have
        # derivatives.
        solution = replace(solution, params=jax.lax.stop_gradient(solution.params))
        likelihood = read_likelihood_at(layout.unpack(solution.params), is_at_optimum=True)[0]
        solution = attach_derivatives(likelihood, solution)
    result = replace(
        make_fit_result(likelihood, solution), validation_history=solution.validation_history
    )
    result = update_specification(
        result, log_prior=Partitioned.from_tree(log_prior), model_fn=Partitioned.from_tree(model_fn)
    )
    fitted = layout.unpack(result.params)
    if is_stateful:
        statistics = state_model.average_batches(result.params, likelihood.sample.rows)[0]
        set_batch_statistics(fitted, statistics)
    return warn_unless_converged(replace(result, params=fitted, names=layout.names))
