"""Confidence intervals for the parameters of a fit: the implementation of `FitResult.summary`."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfo._core import constraints, host
from jaxinfo._core.arrays import is_traced
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.host import xp
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.regression.layout import Layout
from jaxinfo.fitting.result import FitResult, build_table
from jaxinfo.fitting.uncertainty.covariance import Uncertainty
from jaxinfo.fitting.uncertainty.parameter_table import Parameter, ParameterTable, stack_rows
from jaxinfo.fitting.uncertainty.standard_errors import read_uncertainty, vmap_axes


def compute_z_score(level: float) -> float:
    """Return the half-width of a central normal interval, in standard errors."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level!r}.")
    return -NormalDist().inv_cdf((1 - float(level)) / 2)


def _upcast_on_host(x: Any) -> host.Array:
    """Return concrete values as float64, so that narrow intervals keep their digits."""
    return x if is_traced(x) else np.asarray(x, float)


def _compute_interval(value: Any, error: Any, constraint: Constraint, z_score: float) -> Parameter:
    """The interval is symmetric in the unconstrained parameter, so it stays in range."""
    value, error = _upcast_on_host(value), _upcast_on_host(error)
    if constraint.to_free in (None, constraints.real.to_free):
        return Parameter(value, error, value - z_score * error, value + z_score * error)
    assert constraint.to_free is not None
    with contextlib.nullcontext() if is_traced(error) else jax.enable_x64():
        x = jnp.asarray(value)
        free, radius = jax.jvp(constraint.to_free, (x,), (jnp.asarray(z_score * error, x.dtype),))
        bounds = [_upcast_on_host(constraint.from_free(free + r, x)) for r in (-radius, radius)]
    return Parameter(value, error, xp.minimum(*bounds), xp.maximum(*bounds))


def _list_family_parameters(
    d: Distribution, uncertainty: Uncertainty, z_score: float
) -> Iterator[tuple[str, Parameter, Any]]:
    """Yield each parameter's name, interval and Jacobian in local coordinates."""
    jacobians = jax.tree.leaves(uncertainty.estimates.jacobian)
    errors = jax.tree.leaves_with_path(uncertainty.errors)
    for (path, error), jacobian in zip(errors, jacobians, strict=True):
        value: Any = d
        for key in path:
            owner = value
            value = getattr(owner, key.name) if hasattr(key, "name") else owner[key.idx]
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        leaf_name = name.rpartition(".")[2]
        declared = owner.parameter_constraints() if isinstance(owner, Distribution) else {}
        if leaf_name == "cov":
            variances = _compute_interval(abs(value), error, constraints.positive, z_score)
            covariances = _compute_interval(value, error, constraints.real, z_score)
            is_diagonal = np.eye(value.shape[-1], dtype=bool)[(None,) * (value.ndim - 2)]
            pairs = zip(variances, covariances, strict=True)
            yield name, Parameter(*(xp.where(is_diagonal, *pair) for pair in pairs)), jacobian
        elif leaf_name in ("weights", "probs"):
            yield name, _compute_interval(value, error, constraints.probability, z_score), jacobian
        elif leaf_name != "scale_tril":  # redundant with `cov`
            constraint = declared.get(leaf_name, constraints.real)
            yield name, _compute_interval(value, error, constraint, z_score), jacobian


def _list_model_parameters(
    layout: Layout, uncertainty: Uncertainty, z_score: float
) -> Iterator[tuple[str, Parameter, Any]]:
    """Like `_list_family_parameters`, for the trained leaves of `fit_model`."""
    unpack = vmap_axes(layout.trained, uncertainty.errors.ndim - 1)
    values = jax.tree.leaves_with_path(unpack(uncertainty.estimates.value))
    errors = jax.tree.leaves(unpack(uncertainty.errors))
    jacobians = jax.tree.leaves(jax.vmap(unpack, -1, -1)(uncertainty.estimates.jacobian))
    for (path, value), error, jacobian in zip(values, errors, jacobians, strict=True):
        if path and not isinstance(path[0], jax.tree_util.SequenceKey):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
        else:
            name = f"params{jax.tree_util.keystr(path)}"
        yield name, _compute_interval(value, error, constraints.real, z_score), jacobian


@build_table.register(FitResult)
def _build_fit_table(
    result: FitResult, data: Any, level: float, options: dict[str, Any]
) -> ParameterTable:
    z_score = compute_z_score(level)
    uncertainty, layout = read_uncertainty(result, data, **options)
    if layout is None:
        entries = list(_list_family_parameters(result.params, uncertainty, z_score))
    else:
        entries = list(_list_model_parameters(layout, uncertainty, z_score))
    errors = stack_rows(result, {name: parameter.error for name, parameter, _ in entries})
    jacobian = stack_rows(result, {name: _upcast_on_host(x) for name, _, x in entries}, 1)
    jacobian = xp.where(xp.isnan(errors)[..., None], np.nan, jacobian)
    with jax.default_matmul_precision("highest"):
        covariance = jacobian @ _upcast_on_host(uncertainty.covariance.matrix) @ jacobian.mT
    # JAX would sort the keys of a plain dict.
    parameters = OrderedDict((name, parameter) for name, parameter, _ in entries)
    return ParameterTable(parameters, level, result, (covariance + covariance.mT) / 2)
