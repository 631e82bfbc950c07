"""Extracting the distributions to plot, and their data, from the result of any fit."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfo._core.arrays import Numbers, read_numbers
from jaxinfo._core.tables.categories import encode_categories, read_categories
from jaxinfo._core.tables.labels import check_columns, get_column_labels
from jaxinfo.bayes.laplace import Approximation
from jaxinfo.bayes.named_normal import NamedNormal
from jaxinfo.bayes.result import Update
from jaxinfo.distributions._shared.rowwise import is_distribution
from jaxinfo.distributions._shared.vector_gaussian import VectorGaussian
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.fitting.regression.regression_data import read_likelihood
from jaxinfo.fitting.result import FitResult
from jaxinfo.fitting.selection.comparison import Comparison
from jaxinfo.fitting.selection.criteria import Selection
from jaxinfo.fitting.selection.goodness import read_counts

_MAX_COMPARED_MODELS = 4
_MAX_BATCH_ELEMENTS = 20
_MAX_AVERAGED_ROWS = 500


class PlotData(NamedTuple):
    distributions: list[Distribution]
    labels: list[str | None]
    points: np.ndarray  # (rows, columns), with no rows if there is no data
    weights: np.ndarray
    names: tuple[str, ...]  # of the columns


def read_plot_data(
    fitted: Any, data: Numbers, weights: Numbers, columns: Sequence[Any] | None, label: str | None
) -> PlotData:
    """Read the arguments of a plot, dropping rows that are not finite or have weight 0."""
    columns = [columns] if isinstance(columns, str | int) else columns
    name = None
    if isinstance(fitted, Comparison):
        # Several sets of contours would hide one another.
        count = 1 if fitted.best.distribution.event_shape else _MAX_COMPARED_MODELS
        distributions = [x.distribution for x in fitted.results[:count]]
        labels: list[Any] = list(map(str, fitted.names))
    else:
        d, data = _get_distribution(fitted, data)
        if columns is not None and (part := _select_parameter(d, columns)) is not None:
            d, name, columns = part, columns[0], None
        if not is_distribution(d):
            raise ValueError("`fitted` contains several distributions. Name one in `columns`.")
        batch_indices = islice(np.ndindex(d.batch_shape), _MAX_BATCH_ELEMENTS)
        distributions = [d[index] for index in batch_indices] if d.batch_shape else [d]
        group_labels = list(map(str, getattr(fitted, "groups", ())))
        labels = group_labels or [label] + [None] * len(distributions)
    width = int(np.prod(distributions[0].event_shape))
    fitted_columns = distributions[0].fitted_columns
    check_columns(data, "data", fitted_columns)
    categories = isinstance(distributions[0], Categorical) and read_categories(data)
    points = _read_points(encode_categories(data, categories) if categories else data, width)
    names = get_column_labels(data) or fitted_columns or (getattr(data, "name", name),) * width
    if columns is not None:
        indices = [names.index(column) if column in names else column for column in columns]
        if not all(column_index in range(-width, width) for column_index in indices):
            raise ValueError(f"`columns` must be names, or indices below {width}, not {columns}.")
        distributions = [_marginalize(d, indices) for d in distributions]
        points, names = points[:, indices], tuple(names[i] for i in indices)
    counts = read_counts(weights, len(points))
    is_active = np.isfinite(points).all(1) & (counts > 0)
    titles = tuple("" if name is None else str(name) for name in names)
    return PlotData(
        distributions, labels[: len(distributions)], points[is_active], counts[is_active], titles
    )


def _read_points(data: Numbers, width: int) -> np.ndarray:
    points = np.empty((0, width)) if data is None else np.asarray(read_numbers(data, "data"), float)
    if points.shape[1:] != (width,) and (points.ndim, width) != (1, 1):
        raise ValueError(f"`data` must have shape (rows, {width}), not {points.shape}.")
    return points.reshape(-1, width)


def _get_distribution(fitted: Any, data: Numbers) -> tuple[Any, Numbers]:
    """Return the distribution, or pytree of them, in `fitted`, and the data that it describes."""
    if isinstance(fitted, Selection):
        fitted = fitted.result
    if isinstance(fitted, Approximation | Update):
        fitted = fitted.posterior
    if isinstance(fitted, FitResult):
        if fitted.problem is not None and fitted.problem.model_fn is not None:
            return _build_predictive(fitted.problem.model_fn.restore(), fitted.params, data)
        fitted = fitted.distribution
    parts = jax.tree.leaves(fitted, is_leaf=is_distribution)
    if not parts or not all(map(is_distribution, parts)):
        raise ValueError("`fitted` must be a distribution, or the result of a fit.")
    return fitted, data


def _build_predictive(model_fn: Any, params: Any, data: Any) -> tuple[Distribution, Numbers]:
    """Return the predictive distribution of a target, averaged over the rows of the inputs."""
    if not (isinstance(data, tuple) and len(data) == 2):
        try:
            return model_fn(params, None), data
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(
                "This model has inputs, so `data` must be (inputs, targets)."
            ) from error
    likelihood = read_likelihood(model_fn, params, data, None, None)[0]
    d = likelihood.model.function(likelihood.initial_params, likelihood.sample.rows[0])
    if not d.batch_shape:
        return d, data[1]
    row_count = int(likelihood.sample.total_weight)
    indices = np.random.default_rng(0).permutation(row_count)[:_MAX_AVERAGED_ROWS]
    components = Independent(d[indices], len(d.batch_shape) - 1).simplify()
    return Mixture(np.full(len(indices), 1 / len(indices)), components), data[1]


def _select_parameter(d: Any, columns: Sequence[Any]) -> Distribution | None:
    """Return the distribution of the named parameter that `columns` selects, if there is one."""
    tree = d.marginals if isinstance(d, NamedNormal) else d
    if is_distribution(tree) or len(columns) != 1:
        return None
    named = jax.tree.leaves_with_path(tree, is_leaf=is_distribution)
    parts = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in named}
    return parts.get(str(columns[0]))


def _marginalize(d: Distribution, indices: list[int]) -> Distribution:
    if isinstance(d, Mixture):
        return Mixture(d.mixing, _marginalize(d.components, indices))
    if isinstance(d, Independent) and d.ndims == len(d.event_shape) == 1:
        selected = d.base[..., indices[0] if len(indices) == 1 else np.array(indices)]
        return selected if len(indices) == 1 else Independent(selected, 1)
    if not isinstance(d, VectorGaussian):
        raise ValueError(f"`columns` needs Gaussian or independent ones, not {type(d).__name__}.")
    return d.marginal(indices)
