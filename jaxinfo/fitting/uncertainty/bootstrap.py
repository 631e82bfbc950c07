"""The nonparametric bootstrap of a fit."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Key, PRNGKeyArray

from jaxinfo._core.arrays import Numbers, is_traced
from jaxinfo._core.checks import as_key, check_count, warn_unconverged
from jaxinfo._core.deferred_checks import defer_checks, read_checks
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.backends import get_default_platform
from jaxinfo._solver.problem import Options, Status, read_options
from jaxinfo.distributions.poisson import Poisson
from jaxinfo.fitting.likelihood import Likelihood, maximize_likelihood
from jaxinfo.fitting.result import FitResult, update_specification, with_column_names
from jaxinfo.fitting.uncertainty.refit import Refit, check_data_unchanged, read_refit

_BLOCKS_PER_BATCH = 4
_MAX_BATCH_ELEMENTS = 1 << 23
_MAX_REPLICATES = 10**6
_MAX_OUTPUT_ELEMENTS = 1 << 29


@with_automatic_axes
@defer_checks
def bootstrap(
    result: FitResult,
    data: Any,
    *,
    key: PRNGKeyArray,
    weights: Numbers | None = None,
    replicates: int = 1000,
) -> FitResult:
    """Refit the model to `replicates` resamples of the rows.

    Each fit starts from `result`, so a mixture's components keep their order.

    Args:
        result: one result of `fit` or `fit_model`.
        data: as for `standard_errors`.
        key: a PRNG key for the resampling.
        weights: as given to the fit. A weighted row is repeated a Poisson(weight) number of times.
        replicates: the number of resamples, at most a million.

    Returns:
        A `FitResult` whose arrays have a first axis of length `replicates`. `history` has only its
        last entry.

    Raises:
        ValueError: If `data` or `weights` are not those of the fit, or the weights sum to less than
            2.

    Example:
        >>> data = np.arange(100.0)
        >>> fits = ji.bootstrap(ji.fit(ji.Normal, data), data, key=jax.random.key(0))
        >>> print(f"{fits.distribution.loc.std():.0f}")
        3
    """
    refit, layout = read_refit(result, data, weights)
    parameter_count = sum(getattr(x, "size", 1) for x in jax.tree.leaves(result.params))
    max_replicates = min(_MAX_REPLICATES, _MAX_OUTPUT_ELEMENTS // parameter_count)
    keys = jax.random.split(
        as_key(key), check_count(replicates, "replicates", maximum=max_replicates)
    )
    check_data_unchanged(_has_different_data(refit))
    if not is_traced(refit.total_weight) and float(refit.total_weight) < 2:
        raise ValueError("`weights` count rows, and these sum to under 2. Scale them up and refit.")
    read_checks()
    options = read_options(len(result.history) if len(result.history) > 1 else None)
    fits = _fit_replicates(refit.likelihood, keys, options, weights is not None)
    if layout is None:
        fits = with_column_names(fits, result.column_names)
    else:
        batched_layout = layout.map_non_trainable(
            lambda x: jnp.broadcast_to(x, (replicates, *x.shape))
        )
        fits = replace(fits, params=batched_layout.unpack(fits.params), names=layout.names)
    if not is_traced(fits) and np.any(np.asarray(fits.status) != Status.CONVERGED):
        message = f"Select the replicates by `.converged`.\n{fits.message}"
        warn_unconverged(message)
    return fits


@compiled(fast_compile=True)
def _has_different_data(refit: Refit) -> Bool[Array, ""]:
    return refit.has_different_data(refit.likelihood.compute_data_loss(refit.get_optimum()))


@compiled("is_weighted", fast_compile=True)
def _fit_replicates(
    likelihood: Likelihood, keys: Key[Array, " replicates"], options: Options, is_weighted: bool
) -> FitResult:
    sample = likelihood.sample
    is_active, row_count = sample.weights > 0, len(sample.weights)

    def fit_replicate(key: PRNGKeyArray) -> FitResult:
        if is_weighted:
            counts = Poisson(sample.weights * sample.total_weight).sample(key)
        else:
            indices = jax.random.randint(key, (row_count,), 0, is_active.sum())
            counts = jnp.bincount(
                indices,
                (jnp.arange(row_count) < is_active.sum()).astype(sample.weights.dtype),
                length=row_count,
            )
            counts = jnp.where(is_active, counts[jnp.cumsum(is_active) - 1], 0)
        fitted = maximize_likelihood(
            replace(likelihood, sample=sample.with_counts(counts)), options
        )
        return update_specification(replace(fitted, history=fitted.history[-1:]), coordinates=None)

    replicate_elements = options.max_steps + sum(leaf.size for leaf in jax.tree.leaves(sample))
    batch_elements = min(
        _BLOCKS_PER_BATCH * get_default_platform().block_elements, _MAX_BATCH_ELEMENTS
    )
    batch_count = min(math.ceil(len(keys) * replicate_elements / batch_elements), len(keys))
    # Pad to equal batch sizes, since a shorter last batch would need a second compilation.
    batch_size = math.ceil(len(keys) / batch_count)
    padded_keys = keys[jnp.arange(batch_count * batch_size) % len(keys)].reshape(
        batch_count, batch_size
    )
    fits = lax.map(jax.vmap(fit_replicate), padded_keys)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: len(keys)], fits)
