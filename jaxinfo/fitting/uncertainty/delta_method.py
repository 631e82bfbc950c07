"""Standard errors and confidence intervals for any differentiable function of a fit."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import check_callable
from jaxinfo.fitting.regression.layout import Layout
from jaxinfo.fitting.result import FitResult
from jaxinfo.fitting.uncertainty.covariance import Uncertainty, apply_chain_rule, compute_errors
from jaxinfo.fitting.uncertainty.intervals import compute_z_score
from jaxinfo.fitting.uncertainty.parameter_table import Parameter
from jaxinfo.fitting.uncertainty.standard_errors import Method, read_uncertainty, vmap_axes


@with_automatic_axes
def delta_method(
    function: Callable[[Any], PyTree],
    result: FitResult,
    data: Any,
    *,
    level: float = 0.95,
    method: Method = "sandwich",
    weights: Numbers | None = None,
    groups: Any = None,
) -> Parameter:
    """The estimate, standard error and confidence interval of a function of the parameters.

    The error is √(gᵀ·Σ·g), for the gradient g of `function` and the covariance Σ of the
    parameters. The interval is symmetric: for a positive quantity with a large error, return its
    logarithm and exponentiate the bounds. It works under `jit` and `vmap`.

    Args:
        function: maps one fitted distribution, or the `params` of `fit_model`, to a floating array
            or a pytree of them. It must be differentiable; for a step function, such as the
            quantile of a count, use `bootstrap`.
        result: from `fit` or `fit_model`, or a batch of results.
        data: as for `standard_errors`; so are `method`, `weights` and `groups`.
        level: the confidence level of the interval.

    Returns:
        A named tuple of `estimate`, `error`, `low` and `high`. Each is shaped like the output of
        `function`, after any batch axes. The last three are NaN if the fit is not at a maximum, or
        if the output depends on a parameter that the data does not determine.

    Raises:
        TypeError: If `function` returns anything but floating arrays.
        ValueError: If `level` is not between 0 and 1, or `data` is not that of the fit.

    Example:
        >>> data = [1.0, 3.0, 1.0, 3.0]
        >>> q = ji.delta_method(lambda d: d.quantile(0.5), ji.fit(ji.Normal, data), data)
        >>> print(f"{q.estimate:.2f} ± {q.error:.2f}, from {q.low:.2f} to {q.high:.2f}")
        2.00 ± 0.50, from 1.02 to 2.98
    """
    check_callable(function, "function")
    z_score = compute_z_score(level)
    uncertainty, layout = read_uncertainty(
        result, data, weights=weights, groups=groups, method=method
    )

    def propagate(uncertainty: Uncertainty, layout: Layout | None) -> tuple[PyTree, PyTree]:
        def evaluate(params: PyTree) -> PyTree:
            if layout is None:
                return _read_floats(function(params.with_columns(result.column_names)))
            return _read_floats(function(layout.unpack(params)))

        output = apply_chain_rule(evaluate, uncertainty.params)
        return output.value, compute_errors(output, uncertainty.covariance)

    with jax.default_matmul_precision("highest"):
        estimate, error = vmap_axes(propagate, np.ndim(result.status))(uncertainty, layout)
    low, high = (
        jax.tree.map(lambda x, dx, z=z: x + z * dx, estimate, error) for z in (-z_score, z_score)
    )
    return Parameter(estimate, error, low, high)


def _read_floats(output: PyTree) -> PyTree:
    def read_leaf(leaf: Any) -> jax.Array:
        if not jnp.issubdtype((array := jnp.asarray(leaf)).dtype, jnp.floating):
            raise TypeError(
                f"`function` must return floating arrays, got dtype {array.dtype}. For a discrete "
                "quantity, use `bootstrap`."
            )
        return array

    if not jax.tree.leaves(output):
        raise TypeError(f"`function` must return floating arrays, got {output!r}.")
    return jax.tree.map(read_leaf, output)
