"""Combining posteriors, and changing their prior."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfo._core.arrays import logical_and_all
from jaxinfo._core.checks import mask_invalid, on_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.compensated import hide_from_optimizer
from jaxinfo._core.tables.labels import check_broadcast_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.categorical import CategoricalParams, PerClass, normalize_rows
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.classes import Classes
from jaxinfo.measures.operands import Operand, as_operand, as_pair


@defer_checks
def combine(posteriors: Sequence[Operand], prior: Operand) -> Categorical:
    """P(k | all) ∝ prior(k)·Πᵢ (Pᵢ(k) / prior(k)), for sources independent given the class.

    Args:
        posteriors: one posterior per source. Batch shapes broadcast.
        prior: the prior that every source used.

    Returns:
        The combined posterior.

    Raises:
        TypeError: if `posteriors` is not a non-empty list.
        ValueError: if no class has positive probability under all the sources.

    Example:
        >>> print(ji.decision.combine([[0.8, 0.2], [0.8, 0.2]], prior=[0.5, 0.5]).probs)
        [0.9412 0.0588]
    """
    if isinstance(posteriors, Distribution) or not len(posteriors):
        raise TypeError("`posteriors` must be a non-empty list, with one entry for each source.")
    named = {f"posteriors[{i}]": p for i, p in enumerate(posteriors)}
    check_broadcast_labels(named)
    sources = [_read_compatible(p, prior, name, "prior") for name, p in named.items()]
    shared = as_classes(prior, "prior")
    return _make_posterior(shared, sources, shared)


@defer_checks
def change_prior(posterior: Operand, *, old: Operand, new: Operand) -> Categorical:
    """P′(k) ∝ P(k)·new(k)/old(k): a model trained on one mix of classes, used on another.

    Args:
        posterior: probabilities of shape `(*batch, classes)`, or a `Categorical`.
        old: the prior that `posterior` used. Batch shapes broadcast.
        new: the prior that replaces it.

    Returns:
        The posterior under `new`.

    Raises:
        ValueError: if `new` gives probability to a class that `old` excludes, or to no class that
            `posterior` allows.

    Example:
        >>> print(ji.decision.change_prior([0.9, 0.1], old=[0.5, 0.5], new=[0.1, 0.9]).probs)
        [0.5 0.5]
    """
    check_broadcast_labels({"posterior": posterior, "new": new})
    source = _read_compatible(posterior, old, "posterior", "old")
    return _make_posterior(
        _read_compatible(new, old, "new", "old"), [source], as_classes(old, "old")
    )


def as_classes(p: Operand, name: str) -> Classes:
    d = as_operand(p, name)
    if not isinstance(d, Classes):
        raise TypeError(f"`{name}` must be a distribution over classes, not {type(d).__name__}.")
    return d


def _read_compatible(p: Operand, q: Operand, name: str, other_name: str) -> Classes:
    return as_classes(as_pair(p, q, (name, other_name))[0], name)


@compiled()
def _compute_posterior_logits(
    prior: Classes, sources: list[Classes], source_prior: Classes
) -> tuple[PerClass, Array]:
    """Return the logits, and a mask of the rows that have no posterior."""
    logits, is_supported = prior.class_log_probs(), source_prior.rows.support
    is_unsupported, is_padding = prior.rows.support & ~is_supported, jnp.zeros((), bool)
    for source in sources:
        rows = source.rows.upcast()  # only the result needs to be normalized
        logits += jnp.where(rows.support, rows.log_odds(rows.row_max()), -jnp.inf)
        logits -= jnp.where(is_supported, source_prior.class_log_probs(), 0)
        is_padding |= ~rows.support.any(-1)
    logits = hide_from_optimizer(logits)  # XLA would repeat the logarithms in every later pass
    is_contradictory = is_unsupported.any(-1) | ((logits == -jnp.inf).all(-1) & ~is_padding)
    is_valid = logical_and_all(
        ~is_contradictory, *(d.is_valid() for d in (prior, source_prior, *sources))
    )
    return mask_invalid(
        normalize_rows(CategoricalParams(logits)).log_probs, is_valid, 1
    ), is_contradictory


def _make_posterior(prior: Classes, sources: list[Classes], source_prior: Classes) -> Categorical:
    logits, is_contradictory = _compute_posterior_logits(prior, sources, source_prior)

    @on_invalid(jnp.asarray, is_contradictory)
    def _(_: np.ndarray) -> None:
        raise ValueError(
            "There is no posterior: the sources together rule out every class, or the new prior "
            "gives probability to a class that the old prior excludes."
        )

    return Categorical.unchecked(logits=logits)
