"""Building the likelihood of `fit_model` from its arguments, and checking their values."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import Numbers, is_nested_list, is_traced, logical_and_all
from jaxinfo._core.checks import describe_index, find_first_index, find_invalid
from jaxinfo._core.deferred_checks import suspend_deferral
from jaxinfo._core.resolution import check_support_bounds
from jaxinfo._core.tables.labels import check_columns, check_labels, get_column_labels
from jaxinfo._core.tracing.closures import TracedFunction, check_callable, trace_function
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.descent import Vector
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.interval import Interval
from jaxinfo.fitting.data.sample import (
    RawSample,
    Sample,
    check_weights,
    is_missing,
    report_if_invalid,
    sanitize_sample,
)
from jaxinfo.fitting.likelihood import LogPrior, read_prior
from jaxinfo.fitting.regression.censored_targets import IntervalDistribution, read_interval_bounds
from jaxinfo.fitting.regression.conditional import ConditionalLikelihood
from jaxinfo.fitting.regression.input_rows import read_and_trace
from jaxinfo.fitting.regression.layout import Layout, pack
from jaxinfo.fitting.regression.named_columns import select_named_columns
from jaxinfo.fitting.regression.nnx_modules import compute_state_updates
from jaxinfo.fitting.regression.row_model import (
    ROW_INPUTS_HINT,
    RowModel,
    compute_row_log_probs,
    make_batched_model,
    trace_for_count,
)


def read_likelihood(
    model_fn: Callable[[Any, Any], Distribution],
    params: PyTree,
    examples: tuple[PyTree, Numbers],
    weights: Numbers | None,
    log_prior: LogPrior,
    precision: str | None = "highest",
    batch_size: int | None = None,
    meets_other_rows: bool = False,
    is_at_optimum: bool = False,
) -> tuple[ConditionalLikelihood, Layout]:
    def predict(vector: Vector, inputs: PyTree) -> Distribution:
        with jax.default_matmul_precision(precision) if precision else contextlib.nullcontext():
            prediction = model_fn(layout.unpack(vector), inputs)
        if not isinstance(prediction, Distribution):
            raise TypeError(
                "`model_fn` must return a distribution of targets, such as ji.Normal(mean, scale) "
                f"or ji.Categorical(logits=z), not {type(prediction).__name__}."
            )
        return prediction if has_bins is None else IntervalDistribution(prediction, has_bins)

    check_callable(model_fn, "model_fn")
    start, layout = pack(params)
    inputs = select_named_columns(lambda x: model_fn(layout.unpack(start), x), examples[0])
    examples, has_bins = (inputs, examples[1]), None
    if isinstance(targets := examples[1], Interval):
        for part in jax.tree.leaves(examples[0], is_leaf=is_nested_list):
            check_labels({"inputs": part, "targets": targets.low}, 0)
        bounds, has_bins = read_interval_bounds(targets, weights)
        examples = examples[0], bounds
    prior = read_prior(log_prior, lambda: start, layout.unpack)
    raw, traced = read_and_trace(
        partial(trace_function, predict, start), examples, weights, start.dtype
    )
    if meets_other_rows and batch_size is None:
        # A closed-over array of the training rows would go undetected with equally many validation
        # rows.
        trace_for_count(predict, start, raw, int(raw.count) + 1)
    check_support_bounds(examples[1], "targets", traced[1].open_bounds, raw.get_active_mask())
    _check_shape(traced[1], raw.rows[1].shape)
    if batch_size is None:
        model = RowModel(TracedFunction.from_trace(*traced), int(raw.count))
    else:
        model = make_batched_model(predict, start, raw, batch_size)
    sample = _clean_rows(model, start, raw, is_at_optimum)
    report_if_invalid(sample, lambda: _check_values(model, start, raw, examples, weights))
    return ConditionalLikelihood(sample, prior, model, start), layout


def read_validation(
    validation: Any,
    model_fn: Callable[[Any, Any], Distribution],
    params: PyTree,
    examples: tuple[PyTree, Numbers],
    precision: str | None,
    batch_size: int | None,
) -> ConditionalLikelihood:
    """Return the likelihood of the `validation` rows, with no prior."""
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise TypeError("`validation` must be (inputs, targets) or (inputs, targets, weights).")
    inputs, targets, weights = (*validation, None)[:3]
    parts = (jax.tree.leaves(x, is_leaf=is_nested_list) for x in (examples, (inputs, targets)))
    for training_part, validation_part in zip(*parts, strict=False):
        check_columns(validation_part, "validation", get_column_labels(training_part))
    try:
        with suspend_deferral():
            return read_likelihood(
                model_fn, params, (inputs, targets), weights, None, precision, batch_size
            )[0]
    except (TypeError, ValueError) as error:
        raise ValueError(f"In `validation`: {error}") from error


def trace_state_updates(
    model_fn: Callable[[Any, Any], Distribution], likelihood: ConditionalLikelihood, layout: Layout
) -> tuple[RowModel, Bool[Array, ""]]:
    """A model that returns `compute_state_updates`, and whether a fit would lose an update."""

    def compute(vector: Vector, inputs: PyTree) -> PyTree:
        return compute_state_updates(lambda x: model_fn(x, inputs), layout.unpack(vector))

    batch_size = likelihood.model.batch_size
    batch = jax.eval_shape(
        partial(jax.tree.map, lambda x: x[:batch_size]), likelihood.sample.rows[0]
    )
    model = RowModel(
        TracedFunction.from_callable(compute, likelihood.initial_params, batch), batch_size
    )
    changes = model.average_batches(likelihood.initial_params, likelihood.sample.rows)[1]
    if not is_traced(changes) and (paths := [path for path, x in changes.items() if x]):
        raise ValueError(
            f"`model_fn` updates {paths}, but `fit_model` maintains no state other than the "
            "statistics of nnx.BatchNorm. Turn the update off, as `module.eval()` does."
        )
    return model, jnp.array(list(changes.values())).any()


def _check_shape(prediction: Distribution, shape: tuple[int, ...]) -> None:
    expected = prediction.batch_shape + prediction.event_shape
    is_shared = not prediction.batch_shape and shape[1:] == prediction.event_shape
    if expected != shape and not is_shared:
        raise ValueError(
            f"`model_fn` predicts values of shape {expected}, but `targets` has shape {shape}. "
            "Drop an axis of size 1 from either, and give classes as numbers, not one-hot rows."
        )


def _find_out_of_support(model: RowModel, start: Vector, raw: RawSample) -> Bool[Array, " rows"]:
    def is_inside(d: Distribution, targets: Array) -> Bool[Array, " batch"]:
        return d.in_support(targets.astype(start.dtype)).reshape(len(targets), -1).all(1)

    outside = ~model.map(is_inside, start, *raw.rows)
    return outside if raw.weights is None else outside & (raw.weights > 0)


@compiled("is_at_optimum", fast_compile=True)
def _clean_rows(model: RowModel, start: Vector, raw: RawSample, is_at_optimum: bool) -> Sample:
    """Replace each row of weight 0 whose likelihood is not finite, or may overflow later."""

    def is_in_range(sample: Sample) -> Bool[Array, " rows"]:
        def is_near(x: Array) -> Array:
            x, is_active = x.reshape(len(x), -1) * 1.0, sample.weights[:, None] > 0
            low, high = (
                jnp.where(is_active, x, jnp.inf).min(0),
                jnp.where(is_active, x, -jnp.inf).max(0),
            )
            return ((x >= 2 * low - high) & (x <= 2 * high - low)).all(1)

        are_finite = jnp.isfinite(model.map(compute_row_log_probs, start, *sample.rows))
        if is_at_optimum:
            return are_finite
        return logical_and_all(are_finite, *map(is_near, jax.tree.leaves(sample.rows)))

    are_finite = (jnp.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(raw.rows))
    is_valid = logical_and_all(
        *are_finite, ~_find_out_of_support(model, start, raw), ~jnp.isnan(start).any()
    )
    sample = sanitize_sample(raw, is_valid, start.dtype, is_in_range)
    return replace(
        sample, is_invalid=sample.is_invalid | model.depends_on_row_order(start, raw.rows[0])
    )


def _check_values(
    model: RowModel, start: Vector, raw: RawSample, examples: tuple[PyTree, Numbers], weights: Any
) -> None:
    if find_invalid(jnp.isnan, start) is not None:
        raise ValueError("The initial `params` must not contain NaN.")
    check_weights(raw.weights, weights)
    sources = jax.tree.leaves_with_path(examples[0], is_leaf=is_nested_list)
    named = {f"inputs{jax.tree_util.keystr(path)}": x for path, x in sources}
    named["targets"] = examples[1]
    for (name, source), array in zip(named.items(), jax.tree.leaves(raw.rows), strict=True):
        if (missing := find_invalid(is_missing, array, raw.weights)) is not None:
            location = describe_index(find_first_index(missing), source)
            raise ValueError(f"`{name}` must be finite, but{location} it is not. Drop that row.")
    if (outside := find_invalid(_find_out_of_support, model, start, raw)) is not None:
        raise ValueError(
            f"`targets`{describe_index(find_first_index(outside), examples[1])} "
            "is outside the support of the distribution that `model_fn` returns at `params`."
        )
    if find_invalid(RowModel.depends_on_row_order, model, start, raw.rows[0]) is not None:
        raise ValueError(
            "`model_fn` depends on the order of the rows, which `batch_size` changes. "
            + ROW_INPUTS_HINT
        )
