"""The result of an exact Bayesian update."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool

from jaxinfo._core.checks import mask_invalid
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.measures.shannon import kl_divergence


class Update(NamedTuple):
    """The result of a Bayesian update. The posterior can be the prior of the next update.

    Attributes:
        posterior: the distribution of the unknown parameter.
        predictive: the distribution of one more observation. For a regression, a function from
            rows of a design to that. None for a table.
        log_evidence: log p(data), the log marginal likelihood.
        information_gain: KL(posterior‖prior), in nats.
    """

    posterior: Any
    predictive: Any
    log_evidence: PerBatch
    information_gain: PerBatch


def check_prior(prior: Any, family: type, expected: str) -> None:
    if not (isinstance(prior, Distribution) and isinstance(prior, family)):
        raise TypeError(f"`prior` must be {expected}, not {type(prior).__name__}.")
    if prior.batch_shape:
        raise ValueError(f"`prior` has batch shape {prior.batch_shape}. Use jax.vmap for a batch.")


def make_update(
    prior: Distribution,
    posterior: Distribution,
    predictive: Any,
    point: Array,
    log_likelihood: PerBatch,
    is_valid: Bool[Array, ""],
    log_posterior: PerBatch | None = None,
) -> Update:
    """Build the `Update`, given `log_likelihood` at `point`, the posterior mean.

    Evidence is likelihood × prior / posterior at any point. At the mean, no term is large.
    """
    log_posterior = posterior.log_prob(point) if log_posterior is None else log_posterior
    log_evidence = log_likelihood + prior.log_prob(point) - log_posterior
    update = Update(posterior, predictive, log_evidence, kl_divergence(posterior, prior))
    return jax.tree.map(lambda leaf: mask_invalid(leaf, is_valid & prior.is_valid()), update)
