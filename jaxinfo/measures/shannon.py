"""Entropy, cross-entropy and KL divergence."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tables.labels import get_axis_labels
from jaxinfo._core.units import convert_log_base
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.measures.closed_forms import find_cross_entropy, find_kl, require_formula
from jaxinfo.measures.operands import Operand, as_operand, as_pair, evaluate_measure


@defer_checks
def entropy(p: Operand, *, base: Numbers | None = None) -> PerBatch:
    """H(p) = −E_p[log p], in nats by default.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `p.batch_shape`.

    Raises:
        ValueError: if an array `p` has a negative entry or does not sum to 1.
        NotImplementedError: if the family has no closed form.

    Example:
        >>> print(f"{ji.entropy([0.5, 0.25, 0.25], base=2):.2f}")
        1.50
    """
    return convert_log_base(evaluate_measure(_entropy, (as_operand(p, "p"),)), base)


@defer_checks
def cross_entropy(p: Operand, q: Operand, *, base: Numbers | None = None) -> PerBatch:
    """H(p, q) = −E_p[log q].

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        q: another, with the same events.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of the broadcast batch shape.

    Raises:
        ValueError: if the events differ, or the batch shapes do not broadcast.
        NotImplementedError: if the pair has no closed form.

    Example:
        >>> print(f"{ji.cross_entropy([1, 0], ji.Categorical(logits=[0, 0])):.4f}")
        0.6931
    """
    p, q = as_pair(p, q)
    return convert_log_base(
        evaluate_measure(require_formula(find_cross_entropy, p, q), (p, q)), base
    )


@defer_checks
def kl_divergence(p: Operand, q: Operand, *, base: Numbers | None = None) -> PerBatch:
    """KL(p‖q) = E_p[log p − log q].

    It is non-negative, and it is +inf where p has mass outside the support of q.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        q: another, with the same events.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of the broadcast batch shape.

    Raises:
        ValueError: if the events differ, or the batch shapes do not broadcast.
        NotImplementedError: if the pair has no closed form.

    Example:
        >>> print(f"{ji.kl_divergence(ji.Normal(0, 1), ji.Normal(1e-4, 1)):.2e}")
        5.00e-09
    """
    are_native = isinstance(p, Distribution) and isinstance(q, Distribution)
    if not are_native and (foreign_rule := kl_rules.find(p, q)):
        return convert_log_base(jnp.asarray(foreign_rule(p, q)), base)
    p, q = as_pair(p, q)
    return convert_log_base(evaluate_measure(require_formula(find_kl, p, q), (p, q)), base)


def register_kl[AnyRule: Callable[..., Any]](P: type, Q: type) -> Callable[[AnyRule], AnyRule]:
    """Register a formula for KL(p‖q) between two families and their subclasses.

    The formula for the most specific family of p is used, and among those, of q.

    Args:
        P: the class of p.
        Q: the class of q.

    Returns:
        A decorator for a function of `p` and `q` that returns the KL in nats.

    Raises:
        TypeError: if `P` or `Q` is not a class.

    Example:
        >>> class UnitNormal(ji.Normal):
        ...     def __init__(self, loc):
        ...         super().__init__(loc, 1.0)
        >>> @ji.register_kl(UnitNormal, UnitNormal)
        ... def _(p, q):
        ...     return (p.loc - q.loc) ** 2 / 2
        >>> print(ji.kl_divergence(UnitNormal(0.0), UnitNormal(2.0)))
        2.0
    """
    if not (isinstance(P, type) and isinstance(Q, type)):
        raise TypeError("`register_kl` takes two classes, not instances.")
    return kl_rules.register(P, Q)


@defer_checks
def surprisal(p: Operand, x: Numbers, *, base: Numbers | None = None) -> Float[Array, "*points"]:
    """−log p(x). A padding row gives 0, whatever its label.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        x: outcomes, as for `log_prob`.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of the shape of `p.log_prob(x)`.

    Raises:
        ValueError: if the shapes would pair every row of `x` with every batch element of `p`.

    Example:
        >>> print(f"{ji.surprisal([0.25, 0.75], 0, base=2):.1f}")
        2.0
    """
    labels = get_axis_labels(p, -1)
    are_numbers = labels is not None and all(isinstance(label, Real) for label in labels)
    if are_numbers and list(labels) != [*range(len(labels))]:
        raise ValueError(
            f"`x` indexes positions, but `p` has the labels {list(labels)}. "
            "Reindex `p` to 0, 1, ..., or use `Empirical(p.index, p)`."
        )
    d = as_operand(p, "p")
    points = d.read_points(x)
    rows, batch = points.shape[: points.ndim - len(d.event_shape)], d.batch_shape
    if ((*batch, 1) == rows or (*rows, 1) == batch) and math.prod(rows) not in (0, 1):
        raise ValueError(
            f"`x` has rows of shape {rows} and `p` a batch of shape {batch}, which would pair "
            "every row with every other. Drop the axis of size 1, or for a table use `log_prob`."
        )
    return convert_log_base(evaluate_formula(d, _compute_surprisal, 0, points), base)


def _compute_surprisal(d: Distribution, x: Array) -> Array:
    return 0 - d.unchecked_log_prob(x)


def _entropy(p: Distribution) -> PerBatch:
    return p.unchecked_entropy()
