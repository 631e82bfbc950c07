"""Bayes' rule over finitely many hypotheses."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, as_float, compute_dtype, read_numbers, upcast_half
from jaxinfo._core.checks import (
    broadcast_batches,
    describe_index,
    find_first_index,
    get_single_option,
    mask_invalid,
    on_invalid,
)
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import log_or_neg_inf
from jaxinfo._core.resolution import read_exact_logs
from jaxinfo._core.tables.labels import check_broadcast_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.special.mixing import compute_log_mixture, split_weights
from jaxinfo.bayes.result import Update
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.measures.operands import Operand, as_operand
from jaxinfo.measures.shannon import kl_divergence


@defer_checks
def update(prior: Operand, likelihood: Numbers = None, *, log_likelihood: Numbers = None) -> Update:
    """posterior ∝ prior × likelihood, as a `Categorical` over the hypotheses.

    Args:
        prior: probabilities of shape `(*batch, hypotheses)`, or a `Categorical`.
        likelihood: P(observation | hypothesis), of shape `(*batch, hypotheses)`.
        log_likelihood: its logarithm, instead.

    Returns:
        An `Update` whose `predictive` is None.

    Raises:
        ValueError: if the shapes do not match, or the observation has probability 0.

    Example:
        >>> print(ji.bayes.update([0.01, 0.99], [0.9, 0.05]).posterior.probs)
        [0.1538 0.8462]
    """
    name, argument = get_single_option(likelihood=likelihood, log_likelihood=log_likelihood)
    check_broadcast_labels({"prior": prior, name: argument})
    prior_classes = as_operand(prior, "prior")
    if not isinstance(prior_classes, Categorical):
        raise TypeError(
            f"`prior` must be probabilities or a Categorical, not {type(prior).__name__}."
        )
    values = as_float(argument, name, prior_classes.float_type)
    is_log = name == "log_likelihood"
    (constraints.logits if is_log else constraints.non_negative.vector()).check(
        values, name, argument
    )
    if not is_log and (log_values := read_exact_logs(argument, name)) is not None:
        values, is_log = as_float(log_values, name), True
    if values.shape[-1] != prior_classes.num_classes:
        raise ValueError(
            f"`prior` has {prior_classes.num_classes} hypotheses, "
            f"but `{name}` has shape {values.shape}."
        )
    broadcast_batches(prior=prior_classes.batch_shape, **{name: values.shape[:-1]})
    lo = _compute_cast_error(argument, values.dtype) if name == "log_likelihood" else None
    result = _update(prior_classes, values, lo, is_log)

    @on_invalid(jnp.isneginf, result.log_evidence)
    def _(invalid: np.ndarray) -> None:
        location = describe_index(find_first_index(invalid))
        raise ValueError(
            f"The observation{location} is impossible under every hypothesis of `prior`."
        )

    return result


@defer_checks
def model_probabilities(
    log_evidences: Numbers, prior: Operand = None
) -> Float[Array, "*batch models"]:
    """The posterior probability of each model, from its log marginal likelihood.

    Args:
        log_evidences: shape `(*batch, models)`.
        prior: the prior probability of each model; uniform by default.

    Returns:
        Probabilities of shape `(*batch, models)`.

    Example:
        >>> print(ji.bayes.model_probabilities([-1000.0, -1002.0]))
        [0.8808 0.1192]
    """
    if prior is None:
        log_values = constraints.logits.read(log_evidences, "log_evidences")
        prior = Categorical(logits=jnp.zeros(log_values.shape[-1], compute_dtype(log_values)))
    return update(prior, log_likelihood=log_evidences).posterior.probs


def _compute_cast_error(value: Numbers, dtype: np.dtype) -> Float[np.ndarray, "..."] | None:
    """Return what a cast to `dtype` loses. Large log-likelihoods differ in their last digits."""
    exact = read_numbers(value, "log_likelihood")
    if not isinstance(exact, np.ndarray) or exact.dtype == dtype:
        return None
    with np.errstate(all="ignore"):
        return np.nan_to_num(exact - exact.astype(dtype), posinf=0, neginf=0).astype(dtype)


@compiled("is_log")
def _update(prior: Categorical, values: Array, lo: ArrayLike | None, is_log: bool) -> Update:
    def subtract_max(x: Array) -> Array:
        """Otherwise large log-likelihoods would absorb the log-prior in rounding."""
        supported = jnp.where(prior.rows.support, jax.lax.stop_gradient(x), -jnp.inf)
        return x - supported.max(-1, keepdims=True)

    log_values = upcast_half(values) if is_log else log_or_neg_inf(upcast_half(values))
    log_evidence = mask_invalid(
        compute_log_mixture(split_weights(prior.rows), log_values, -1)[0], prior.is_valid()
    )
    relative = subtract_max(log_values)
    relative = relative if lo is None else subtract_max(relative + lo)
    posterior = Categorical.unchecked(logits=prior.log_probs + relative)
    normalized = Categorical.unchecked(logits=posterior.log_probs)
    return Update(normalized, None, log_evidence, kl_divergence(posterior, prior))
