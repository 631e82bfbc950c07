"""Lower bounds on mutual information from a critic's scores, for training the critic.

`scores[..., i, j]` is the score of xᵢ with yⱼ, so the true pairs are on the diagonal. Poole and
others (2019) compare the bounds.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Array, Float

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, upcast_half
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.categorical import CategoricalParams, surprisal
from jaxinfo.distributions.base import PerBatch

Scores = Float[Array, "*batch rows rows"]


@with_automatic_axes
@defer_checks
def infonce(scores: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """Return the InfoNCE lower bound on MI: log n + meanᵢ log softmax(scores[i])[i].

    The bound has low variance, but is never above log n. The optimal critic is log p(y | x)/p(y)
    plus any function of x.

    Args:
        scores: shape `(*batch, n, n)`. Entry (i, j) is a critic's score for xᵢ with yⱼ, so the true
            pairs are on the diagonal.
        base: of the logarithm; 2 gives bits.

    Returns:
        Shape `batch`.

    Raises:
        ValueError: `scores` is not square with n ≥ 2, or contains NaN or +inf.

    Example:
        >>> print(f"{ji.estimate.infonce(50 * np.eye(4), base=2):.2f}")
        2.00
    """
    return _evaluate_bound(_compute_infonce, scores, base)


@with_automatic_axes
@defer_checks
def nwj(scores: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """Return Nguyen, Wainwright and Jordan's lower bound on MI.

    It is the mean of the diagonal, minus the mean of exp(scores − 1) off it. That is an unbiased
    estimate of the bound, but has high variance at high MI. The optimal critic is
    1 + log p(y | x)/p(y). Arguments, result and errors are as for `infonce`.

    Example:
        >>> print(f"{ji.estimate.nwj(1 + 2 * np.eye(4)):.2f}")
        2.00
    """
    return _evaluate_bound(_compute_nwj, scores, base)


@with_automatic_axes
@defer_checks
def donsker_varadhan(scores: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """Return Donsker and Varadhan's lower bound on MI.

    It is the mean of the diagonal, minus the log of the mean of exp(scores) off it. On a finite
    batch it is biased upward. The optimal critic is log p(y | x)/p(y) plus any constant. Arguments,
    result and errors are as for `infonce`.

    Example:
        >>> print(f"{ji.estimate.donsker_varadhan(2 * np.eye(4)):.2f}")
        2.00
    """
    return _evaluate_bound(_compute_donsker_varadhan, scores, base)


def _evaluate_bound(
    formula: Callable[[Scores], PerBatch], value: Numbers, base: Numbers | None
) -> PerBatch:
    scores = _SCORE_CONSTRAINT.read(value, "scores")
    if scores.ndim < 2 or scores.shape[-1] != scores.shape[-2] or scores.shape[-1] in (0, 1):
        raise ValueError(f"`scores` must end in (n, n) with n ≥ 2, but has shape {scores.shape}.")
    return convert_log_base(formula(scores), base)


_SCORE_CONSTRAINT = constraints.Constraint("finite or −inf", lambda x: ~(x < jnp.inf))


def _average_diagonal(scores: Scores) -> PerBatch:
    return jnp.diagonal(scores, axis1=-2, axis2=-1).mean(-1)


def _log_mean_exp_off_diagonal(scores: Scores) -> PerBatch:
    row_count = scores.shape[-1]
    off_diagonal = jnp.where(jnp.eye(row_count, dtype=bool), -jnp.inf, scores)
    log_count = jnp.log(jnp.array([row_count, row_count - 1], scores.dtype)).sum()
    return logsumexp(off_diagonal, (-2, -1)) - log_count


@compiled()
def _compute_infonce(scores: Scores) -> PerBatch:
    row_count = scores.shape[-1]
    losses = surprisal(CategoricalParams(scores), jnp.arange(row_count)[:, None])
    # `surprisal` would take a row of only −inf for padding.
    losses = jnp.where(jnp.diagonal(scores, axis1=-2, axis2=-1) == -jnp.inf, jnp.inf, losses)
    return jnp.log(jnp.asarray(row_count, losses.dtype)) - losses.mean(-1)


@compiled()
def _compute_nwj(scores: Scores) -> PerBatch:
    scores = upcast_half(scores)
    return _average_diagonal(scores) - jnp.exp(_log_mean_exp_off_diagonal(scores) - 1)


@compiled()
def _compute_donsker_varadhan(scores: Scores) -> PerBatch:
    scores = upcast_half(scores)
    shift = lax.stop_gradient(_average_diagonal(scores))  # a large common offset would cancel
    centered = scores - jnp.where(jnp.isfinite(shift), shift, 0)[..., None, None]
    return _average_diagonal(centered) - _log_mean_exp_off_diagonal(centered)
