"""Reading and validating the `model`, `data` and `weights` arguments of `fit`."""

from dataclasses import replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxinfo._core.arrays import Numbers, is_traced, read_numbers
from jaxinfo._core.checks import (
    USE_FLOAT64,
    check_choice,
    describe_index,
    find_first_index,
    find_invalid,
)
from jaxinfo._core.host import xp
from jaxinfo._core.resolution import get_active_row_mask
from jaxinfo._core.tables.categories import encode_categories, read_categories
from jaxinfo._core.tables.labels import check_columns, check_labels, get_column_labels
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.modified import get_family_name
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.interval import Interval
from jaxinfo.fitting.data.incomplete import Censored, PartiallyObserved, get_points
from jaxinfo.fitting.data.model import Fixed, Model, ModelLike, get_row_ndim_and_name, read_model
from jaxinfo.fitting.data.sample import (
    RawSample,
    check_data,
    check_weights,
    is_out_of_support,
    read_data,
)

Missing = Literal["raise", "marginalize"]

_MAX_COMPONENTS = 10_000


def read_model_and_data(
    model: ModelLike,
    fixed: Fixed,
    data: Numbers | Interval,
    weights: Numbers | None,
    missing: Missing = "raise",
    name: str = "data",
) -> tuple[Model, RawSample]:
    check_choice(missing, "missing", ("raise", "marginalize"))
    is_categorical = model is Categorical or isinstance(model, Categorical)
    if is_categorical and (categories := read_categories(data)) is not None:
        check_labels({name: data, "weights": weights}, 0)
        data, class_count = encode_categories(data, categories), len(categories)
        model = Categorical(logits=np.zeros(class_count)) if model is Categorical else model
    if isinstance(data, Interval):
        raw = read_intervals(data, weights, *get_row_ndim_and_name(model))
    else:
        raw = read_data(data, weights, *get_row_ndim_and_name(model), name)
    if missing == "marginalize":
        raw = _mask_missing_values(raw)
    raw = raw.pad_to(raw.get_padded_size())
    if isinstance(model, Distribution):
        check_columns(data, name, model.fitted_columns)
    spec = read_model(model, fixed, get_points(raw.rows), name)
    if (count := spec.count or 0) > _MAX_COMPONENTS:
        raise ValueError(f"`model` may have {_MAX_COMPONENTS:,} components, not {count:,}.")
    if isinstance(raw.rows, PartiallyObserved) and not isinstance(
        spec.template.simplify(), Gaussian
    ):
        raise ValueError(
            f'missing="marginalize" is for Gaussians and their mixtures, not for '
            f"{get_family_name(spec.template)}. Drop the rows with missing values."
        )
    return spec, raw


def read_intervals(data: Interval, weights: Numbers | None, row_ndim: int, name: str) -> RawSample:
    if row_ndim:
        raise ValueError(f"An `Interval` of `data` needs a family of scalars, which {name} is not.")
    check_labels({"low": data.low, "high": data.high, "weights": weights}, 0)
    bounds = read_numbers(data.low, "low"), read_numbers(data.high, "high")
    if bounds[0].ndim and bounds[1].ndim and bounds[0].shape != bounds[1].shape:
        raise ValueError(f"`low` has shape {bounds[0].shape}, but `high` has {bounds[1].shape}.")
    bounds = xp.broadcast_arrays(*bounds)
    lower, upper = (read_data(x, weights, 0, name) for x in bounds)
    dtype = jnp.promote_types(lower.rows.dtype, upper.rows.dtype)
    low, high = lower.rows.astype(dtype), upper.rows.astype(dtype)
    is_active = get_active_row_mask(lower.weights)
    if (
        not is_traced(bounds)
        and (is_collapsed := (low == high) & xp.less(*bounds).ravel() & is_active).any()
    ):
        raise ValueError(
            "float32 cannot tell `low` from `high`"
            f"{describe_index(find_first_index(is_collapsed), data.low)}. "
            f"Subtract an offset first. Or: {USE_FLOAT64}"
        )
    has_bins = is_traced(bounds) or bool(((low < high) & (xp.isinf(low) == xp.isinf(high))).any())
    points = xp.where(xp.isfinite(high), high, low)
    raw = replace(lower, rows=Censored(points, low, high, has_bins))
    return mark_if_resolved(raw, np.arange(len(low)), np.array([len(low)]))


def mark_if_resolved(
    raw: RawSample, order: Int[np.ndarray, " rows"], sizes: Int[np.ndarray, " groups"]
) -> RawSample:
    """Set `is_resolved` of censored rows, whose groups are runs of `sizes` indices in `order`.

    In each group, five disjoint ranges must each contain intervals with over 5% of the weight.
    """
    if not isinstance(raw.rows, Censored):
        return raw
    if is_traced(raw):
        return replace(raw, rows=replace(raw.rows, is_resolved=False))
    low, high, starts = np.asarray(raw.rows.low), np.asarray(raw.rows.high), sizes.cumsum() - sizes
    order = order[np.lexsort((high[order], starts.repeat(sizes)))]
    mass = np.ones(len(order)) if raw.weights is None else np.asarray(raw.weights, float)[order]
    low, high, threshold = low[order], high[order], np.full(len(order), -np.inf)
    min_mass = np.add.reduceat(mass, starts) / 20
    for _ in range(5):
        cumulative = np.r_[0, np.where((low >= threshold) & (high > threshold), mass, 0).cumsum()]
        has_min_mass = cumulative[1:] > (cumulative[starts] + min_mass).repeat(sizes)
        threshold = np.fmin.reduceat(np.where(has_min_mass, high, np.nan), starts).repeat(sizes)
    return replace(raw, rows=replace(raw.rows, is_resolved=not np.isnan(threshold).any()))


def _mask_missing_values(raw: RawSample) -> RawSample:
    """Treat NaN as a missing value. A row with no observed value gets weight 0."""
    rows = raw.rows
    if isinstance(rows, Censored):
        is_observed = ~(xp.isnan(rows.low) & xp.isnan(rows.high))
    else:
        is_observed = ~xp.isnan(rows)
    is_concrete = not is_traced(is_observed)
    if is_concrete and is_observed.all():
        return raw
    missing_counts = (~is_observed).reshape(len(is_observed), -1).sum(1)
    width = is_observed.size // len(is_observed)
    if is_concrete and (missing_counts == width).all():
        raise ValueError("`data` is all NaN, so there is nothing to fit.")
    weights = np.ones((), get_points(rows).dtype) if raw.weights is None else raw.weights
    if is_observed.ndim > 1:
        # Round up to a power of two, so that similar tables share a compiled program.
        max_missing = int(missing_counts[missing_counts < width].max()) if is_concrete else width
        rows = PartiallyObserved(
            rows, is_observed, max(min(1 << (max_missing - 1).bit_length(), width - 1), 1)
        )
    return RawSample(rows, xp.where(missing_counts == width, 0 * weights, weights), raw.count)


def check_sample(model: Model, raw: RawSample, data: Any, weights: Numbers | None) -> None:
    check_weights(raw.weights, weights)
    if isinstance(raw.rows, Censored):
        check_intervals(model.template, raw, data)
        return
    if isinstance(raw.rows, PartiallyObserved):
        if (is_empty := find_invalid(_flag_empty_columns, raw)) is not None:
            names = get_column_labels(data) or range(is_empty.size)
            columns = [names[i] for i in np.flatnonzero(is_empty)]
            raise ValueError(f"`data` has no value in the columns {columns}. Drop them.")
        raw = replace(raw, rows=xp.where(raw.rows.is_observed, raw.rows.points, 0))
    check_data(model.template, raw, data)


def _flag_empty_columns(raw: RawSample) -> Array:
    return ~(raw.rows.is_observed.T & (raw.get_row_weights() > 0)).any(-1)


def _flag_infeasible_intervals(template: Distribution, raw: RawSample) -> Array:
    return is_out_of_support(
        template, raw.rows.impute(template, raw.get_row_weights()).points, raw.weights
    )


def check_intervals(template: Distribution, raw: RawSample, source: Interval) -> None:
    if (invalid := find_invalid(_flag_infeasible_intervals, template, raw)) is not None:
        support = fit_hooks.traits(template).data_must_be
        requirement = f"Values for {get_family_name(template)} must be {support}"
        raise_for_invalid_intervals(invalid[: raw.count], raw, source, "data", requirement)


def raise_for_invalid_intervals(
    invalid: Any, raw: RawSample, source: Interval, name: str, requirement: str
) -> None:
    """Raise for the first `invalid` row, citing `requirement` if its bounds are ordered."""
    if not invalid.any():
        return
    index = find_first_index(invalid)
    low, high = (float(np.asarray(x)[index]) for x in (raw.rows.low, raw.rows.high))
    if np.isnan([low, high]).any():
        requirement = "An unbounded side is inf or −inf, not NaN"
    elif low > high:
        requirement = "`low` must be at most `high`"
    raise ValueError(
        f"The `Interval` of `{name}`{describe_index(index, source.low)} runs from `low` = "
        f"{low:.6g} to `high` = {high:.6g}. {requirement}. Rows affected: {invalid.sum()}."
    )
