"""Fitting data that does not fit in memory."""

import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray

from jaxinfo._core.arrays import Numbers, is_traced
from jaxinfo._core.checks import ConvergenceWarning, as_key, check_count
from jaxinfo._core.deferred_imports import tqdm
from jaxinfo._core.tables.labels import check_columns, get_column_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.loop import PROGRESS_BAR_OPTIONS
from jaxinfo._solver.problem import Optimizer, Status, read_options
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.interval import Interval
from jaxinfo.fitting.data.inputs import read_model_and_data
from jaxinfo.fitting.data.model import Fixed, Model, ModelLike, count_parameters, get_components
from jaxinfo.fitting.data.sample import check_data
from jaxinfo.fitting.likelihood import Likelihood
from jaxinfo.fitting.mle.fit import fit
from jaxinfo.fitting.result import FitResult, warn_unless_converged, with_column_names
from jaxinfo.fitting.streaming.calibration import Calibration
from jaxinfo.fitting.streaming.summary import Summary, make_empty_summary, update_summary
from jaxinfo.fitting.uncertainty.refit import read_refit

_MIN_DEFAULT_CAPACITY = 1 << 17
_ROWS_PER_PARAMETER = 256
_MAX_ELEMENTS = 1 << 31


class StreamResult(FitResult):
    """A `FitResult` whose `state` is a pytree of arrays from which `fit_stream` can resume."""

    state: Summary = field(kw_only=True)


def fit_stream(
    model: ModelLike,
    batches: Iterable[Numbers],
    *,
    key: PRNGKeyArray | None = None,
    optimizer: Optimizer | None = None,
    state: Summary | None = None,
    capacity: int | None = None,
    fixed: Fixed = None,
    log_prior: Callable[[Any], Array] | None = None,
    restarts: int | None = None,
    max_steps: int | None = None,
) -> StreamResult:
    """Run `fit` in one pass and constant memory, for any order of the rows. Runs on the host.

    The stream is reduced to at most `capacity` weighted rows, which are then fitted. They preserve
    the sufficient statistics of an exponential family, whose fit therefore equals the in-memory
    one, as does a `Uniform`'s. For any other model with k parameters, the excess loss is at most
    about k/capacity nats per row, or else the status is `IMPRECISE`.

    Args:
        model: as for `fit`; so are `key`, `optimizer`, `fixed`, `log_prior`, `restarts` and
            `max_steps`.
        batches: arrays or DataFrames with any number of rows each.
        state: the `state` of an earlier result, to resume from. If reading a batch fails, the
            exception's `.state` has all the batches before it.
        capacity: by default 256 rows per parameter, and at least 131,072. At most 2³¹ elements.

    Returns:
        A `StreamResult`, whose `loss` is an estimate.

    Raises:
        TypeError: If `batches` is one table, or a batch is traced or an `Interval`.
        ValueError: If there are no rows, or a batch is invalid or has different columns.

    Example:
        >>> first = ji.fit_stream(ji.Poisson, [[1, 2], [3]])
        >>> print(f"{ji.fit_stream(ji.Poisson, [[6]], state=first.state).distribution.rate:.1f}")
        3.0
    """
    read_options(max_steps, optimizer)
    if hasattr(batches, "shape") and len(batches.shape) <= 2:
        raise TypeError(
            "`batches` must yield batches of rows. For one table, use `fit`; if each of its rows "
            "is a batch, pass `iter(batches)`."
        )
    seed = np.zeros(1, np.uint32) if key is None else np.asarray(jax.random.key_data(as_key(key)))
    summary = None if state is None else _copy_state(state, capacity)
    names, batch_count = None, 0 if summary is None else int(summary.batches)
    calibration: Calibration | None = None
    progress = iter(tqdm.tqdm(batches, desc="batches", **PROGRESS_BAR_OPTIONS))
    while True:
        try:
            batch = next(progress)
            names = names or get_column_labels(batch)
            rows, spec = _read_batch(batch, model, fixed, summary, names)
        except StopIteration:
            break
        except BaseException as error:
            error.add_note(
                f"This was batch {batch_count}. The exception's `.state` resumes from there."
            )
            error.state = summary  # type: ignore[attr-defined]
            raise
        if summary is None and spec is not None:
            summary = make_empty_summary(_read_capacity(capacity, spec, rows), rows)
        if calibration is None and summary is not None and spec is not None:
            calibration = _make_calibration(spec, summary)
        batch_count += 1
        if summary is not None:
            update_summary(summary, rows, seed, calibration)
            summary.batches[...] = batch_count
            summary.columns[...] = _compute_checksum(names) or summary.columns
    if summary is None:
        raise ValueError("`batches` yielded no rows. An iterator can be read only once.")
    rows, weights = summary.rows[: summary.filled], summary.weights[: summary.filled]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = fit(
            model,
            rows,
            key=key,
            weights=weights,
            fixed=fixed,
            log_prior=log_prior,
            optimizer=optimizer,
            restarts=restarts,
            max_steps=max_steps,
        )
    if (
        calibration is None
        and summary.halvings
        and fitted.converged
        and _is_imprecise(fitted, summary)
    ):
        fitted = replace(fitted, status=jnp.full_like(fitted.status, Status.IMPRECISE.value))
    fields: dict[str, Any] = vars(with_column_names(fitted, names))
    return warn_unless_converged(StreamResult(**fields, state=summary))


def _make_calibration(model: Model, summary: Summary) -> Calibration | None:
    """Return None unless the model has sufficient statistics that the summary can preserve."""
    if model.count is not None:
        return None
    template = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), model.get_result_shapes())
    if isinstance(template, Classes):  # equal labels are merged, and the class count may grow
        return None
    result = Calibration(template, summary.rows.shape[1:], len(summary.rows))
    return result if result.is_exact else None


def _is_imprecise(fitted: FitResult, summary: Summary) -> bool:
    """Return True if the subsampling error is likely to exceed the documented bound."""
    rows, weights = summary.rows[: summary.filled], summary.weights[: summary.filled]
    if rows.ndim == 1:  # systematic sampling is imprecise only for too many distinct labels
        has_labels = isinstance(get_components(fitted.distribution), Classes)
        return has_labels and len(np.unique(rows)) >= len(summary.rows) // 2 - 2
    likelihood: Any = read_refit(fitted, rows, weights)[0].likelihood
    if _make_calibration(likelihood.model, summary):
        return False
    assert fitted.problem is not None
    return bool(
        _estimate_excess_loss(likelihood) > 2 * fitted.problem.num_parameters / len(summary.rows)
    )


@compiled(fast_compile=True)
def _estimate_excess_loss(likelihood: Likelihood) -> Array:
    """Return half the variance of the mean score, in coordinates with unit Fisher information."""
    system = likelihood.coordinate_system
    coordinates = system.compute(likelihood.start(jnp.zeros((), jnp.int32)))
    origin, unravel = ravel_pytree(system.get_origin(coordinates))
    jvp = jax.linearize(
        lambda x: likelihood.log_probs(system.move(coordinates, unravel(x))), origin
    )[1]
    weights, row_count = likelihood.sample.weights, likelihood.sample.total_weight
    signs = jax.random.rademacher(jax.random.key(0), (16, len(origin)), origin.dtype)
    variances = lax.map(
        lambda x: (weights * (weights - 1 / row_count) * jnp.square(jvp(x))).sum(), signs
    )
    return variances.mean() / 2


def _copy_state(state: Summary, capacity: int | None) -> Summary:
    if not isinstance(state, Summary):
        raise TypeError(f"`state` must be a result's `.state`, not {type(state).__name__}.")
    if capacity not in (None, len(state.rows)):
        raise ValueError(f"`state` has a `capacity` of {len(state.rows)}, which cannot change.")
    return Summary(*map(np.array, state))


def _compute_checksum(names: tuple[Any, ...] | None) -> int:
    return zlib.crc32("\0".join(map(str, names or ())).encode())


def _read_batch(
    batch: Numbers, model: ModelLike, fixed: Fixed, summary: Summary | None, names: Any
) -> tuple[np.ndarray, Model | None]:
    if isinstance(batch, Interval):
        raise TypeError("`batches` must be exact values. Only `fit` takes an `Interval`.")
    if is_traced(batch):
        raise TypeError("`fit_stream` runs on the host. Under a trace, use `fit`.")
    if np.shape(batch)[:1] == (0,):
        return np.zeros(0), None
    check_columns(batch, "batches", names)
    checksum = _compute_checksum(names)
    if summary is not None and summary.columns and checksum not in (0, summary.columns):
        raise ValueError(f"`state` is of other columns than {names}, or of another order.")
    spec, raw = read_model_and_data(model, fixed, batch, None, name="batches")
    rows = np.asarray(raw.rows)[: raw.count]
    if summary is not None and rows.shape[1:] != summary.rows.shape[1:]:
        raise ValueError(
            f"A batch has rows of shape {rows.shape[1:]}, not {summary.rows.shape[1:]}."
        )
    check_data(spec.template, raw, batch, "batches")
    return rows, spec


def _read_capacity(capacity: int | None, model: Model, rows: np.ndarray) -> int:
    if capacity is not None:
        return check_count(
            capacity, "capacity", 16 * rows[0].size, maximum=_MAX_ELEMENTS // rows[0].size
        )
    parameter_count = count_parameters(get_components(model.get_result_shapes()))
    return min(
        max(_MIN_DEFAULT_CAPACITY, _ROWS_PER_PARAMETER * parameter_count),
        _MAX_ELEMENTS // rows[0].size,
    )
