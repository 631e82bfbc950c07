"""Expected losses, and the action that minimizes them."""

import math
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, compute_dtype, einsum, exceeds, logical_and_all
from jaxinfo._core.checks import broadcast_batches, mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.sharding import is_sharded
from jaxinfo._core.units import read_scalar_option
from jaxinfo._kernels.backends import MAX_UNROLLED_LOSS_ENTRIES
from jaxinfo._kernels.categorical.rows import replace_zero_total, row_sum
from jaxinfo._kernels.loops.items import any_over_batch
from jaxinfo.decision.posteriors import as_classes
from jaxinfo.distributions.classes import Classes
from jaxinfo.measures.operands import Operand

PerAction = Float[Array, "*batch actions"]

_not_nan = constraints.Constraint("a number", lambda x: x != x)


@defer_checks
def expected_loss(posterior: Operand, losses: Numbers) -> PerAction:
    """Σₖ P(k)·losses[k, a] for each action a.

    Args:
        posterior: the probability of each class.
        losses: shape `(*batch, classes, actions)`: the true class is the row. An infinite loss
            gives an infinite result unless its class has probability 0.

    Returns:
        An array of shape `(*batch, actions)`.

    Raises:
        ValueError: if `losses` does not have one row per class.

    Example:
        >>> print(ji.decision.expected_loss([0.25, 0.75], [[0, 8], [1, 0]]))
        [0.75 2.  ]
    """
    return _compute_expectation(*_read_table(posterior, losses, "losses"))


@defer_checks
def expected_utility(posterior: Operand, utilities: Numbers) -> PerAction:
    """Σₖ P(k)·utilities[k, a] for each action a.

    Args:
        posterior: the probability of each class.
        utilities: shape `(*batch, classes, actions)`: the true class is the row.

    Returns:
        An array of shape `(*batch, actions)`.

    Raises:
        ValueError: if `utilities` does not have one row per class.

    Example:
        >>> print(ji.decision.expected_utility([0.25, 0.75], [[4, 0], [0, 4]]))
        [1. 3.]
    """
    return _compute_expectation(*_read_table(posterior, utilities, "utilities"))


@defer_checks
def bayes_decision(
    posterior: Operand,
    losses: Numbers = None,
    *,
    threshold: Numbers = None,
    refusal_cost: Numbers = None,
) -> Int[Array, "*batch"]:
    """The index of the action with the minimum expected loss, argminₐ Σₖ P(k)·losses[k, a].

    A tie goes to the first action. A refusal to choose is numbered one past the last action.

    Args:
        posterior: the probability of each class. A row of padding gives −1, and so does an
            invalid row under a trace.
        losses: as for `expected_loss`; negate utilities. By default the actions are the classes,
            and each mistake costs 1.
        threshold: refuse unless the most probable class has at least this probability.
        refusal_cost: refuse when this is less than every action's expected loss.

    Returns:
        Integers of shape `batch`.

    Raises:
        ValueError: if `losses` does not have one row per class, or `threshold` is not in [0, 1].

    Example:
        >>> print(ji.decision.bayes_decision([[0.9, 0.1], [0.4, 0.6]], threshold=0.8))
        [0 2]
    """
    if losses is None:
        p, table = as_classes(posterior, "posterior"), None
    else:
        p, table = _read_table(posterior, losses, "losses")
    if threshold is not None:
        threshold = read_scalar_option(threshold, "threshold", constraints.probability, p)
    cost = read_scalar_option(
        np.inf if refusal_cost is None else refusal_cost, "refusal_cost", _not_nan, p
    )
    return _bayes_decision(p, table, threshold, cost)


def _read_table(posterior: Operand, value: Numbers, name: str) -> tuple[Classes, Array]:
    p = as_classes(posterior, "posterior")
    table = _not_nan.read(value, name, compute_dtype(p))
    if table.ndim < 2 or table.shape[-2] != p.num_classes or not table.size:
        raise ValueError(
            f"`{name}` must have a row for each of the {p.num_classes} classes and a column for "
            f"each action, but it has shape {table.shape}."
        )
    check_labels({"posterior": posterior, name: value}, {"posterior": -1, name: -2})
    broadcast_batches(**{"posterior": p.batch_shape, name: table.shape[:-2]})
    return p, table


def _contract(weights: Shaped[Array, "*#batch classes"], table: Array) -> PerAction:
    return einsum("...k,...ka->...a", weights.astype(table.dtype), table)


def _average_table(p: Classes, table: Array) -> PerAction:
    """Return the mean of the rows of a finite `table` under `p`."""
    expected, rows = _contract(p.class_probs(), table), p.rows.upcast()
    if not rows.are_probs:
        return expected
    # Only the derivative needs each row's largest probability, which `class_probs` finds.
    probs = rows.values.astype(table.dtype)
    is_small = exceeds(MAX_UNROLLED_LOSS_ENTRIES + 1, math.prod(table.shape[-2:]))
    if not is_small or is_sharded((probs, table)):
        total = replace_zero_total(row_sum(probs))
        return with_tangent_of(_contract(probs, table) / total, expected)
    columns = jnp.unstack(probs, axis=-1)
    total, table = lax.optimization_barrier((replace_zero_total(reduce(jnp.add, columns)), table))
    terms = (x[..., None] * table[..., index, :] for index, x in enumerate(columns))
    return with_tangent_of(reduce(jnp.add, terms) / total[..., None], expected)


@compiled()
def _compute_expectation(p: Classes, table: Array) -> PerAction:
    def add_infinite_entries(expected: PerAction) -> PerAction:
        above, below = (
            jnp.where(_contract(p.rows.support, (table == x).astype(table.dtype)) > 0, x, 0)
            for x in (jnp.inf, -jnp.inf)
        )
        return expected + (above + below).astype(table.dtype)

    table = table.astype(compute_dtype(p, table))
    expected = _average_table(p, jnp.where(jnp.isinf(table), 0, table))
    expected = mask_invalid(expected, lax.optimization_barrier(p.is_valid()), 1)
    return lax.cond(any_over_batch(jnp.isinf(table)), add_infinite_entries, lambda x: x, expected)


@compiled()
def _bayes_decision(
    p: Classes, table: Array | None, threshold: Array | None, cost: Array
) -> Int[Array, "*batch"]:
    max_log_prob = p.class_log_probs().max(-1)  # compiled away if there is a table and no threshold
    if table is None:
        action, risk, refusal = p.rows.values.argmax(-1), -jnp.expm1(max_log_prob), p.num_classes
    else:
        risks = _compute_expectation(p, table)
        action, risk, refusal = risks.argmin(-1), risks.min(-1), risks.shape[-1]
    is_refused = cost < risk
    is_valid = logical_and_all(
        p.is_valid(), p.rows.support.any(-1), ~jnp.isnan(risk), ~jnp.isnan(cost)
    )
    if threshold is not None:
        # A probability at the threshold may round either way, but a probability of 1 is exact.
        tolerance = (
            2 * jnp.finfo(max_log_prob.dtype).eps * ((threshold < 1) - 2 * jnp.log(threshold))
        )
        is_refused |= max_log_prob < jnp.log(threshold) - tolerance
        is_valid &= constraints.probability.is_satisfied(threshold)
    return mask_invalid(jnp.where(is_refused, refusal, action), is_valid)
