"""Measures of a table of joint probabilities, stored in the last two axes of an array."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Numbers, upcast_half
from jaxinfo._core.checks import check_choice, mask_invalid
from jaxinfo._core.constraints import simplex
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.compensated import log_cross_ratio
from jaxinfo._core.numerics.special import clip_above, weighted_expm1mx
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.categorical import entropy_of_counts
from jaxinfo.distributions.base import PerBatch
from jaxinfo.measures.tables import flatten_table, read_joint

JointTable = Float[Array, "*batch rows columns"]

_TABLE_AXES = (-2, -1)


@defer_checks
def joint_entropy(joint: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """H(X, Y) = −Σ p·log p.

    Args:
        joint: probabilities of shape `(*batch, rows, columns)`.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `batch`.

    Raises:
        ValueError: if a table has a negative entry or does not sum to 1.

    Example:
        >>> print(f"{ji.joint_entropy([[0.25, 0.25], [0.25, 0.25]], base=2):.1f}")
        2.0
    """
    return convert_log_base(_apply_to_table(_joint_entropy, read_joint(joint)), base)


@defer_checks
def conditional_entropy(
    joint: Numbers, *, given: Literal["rows", "columns"], base: Numbers | None = None
) -> PerBatch:
    """H(Y | X) = −Σ p(x, y)·log p(y | x).

    Args:
        joint: probabilities of shape `(*batch, rows, columns)`.
        given: the axis of X. With "rows", the result is the entropy of the column given the row.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `batch`.

    Raises:
        ValueError: if a table has a negative entry or does not sum to 1.

    Example:
        >>> table = [[0.25, 0.25], [0.5, 0.0]]
        >>> print(f"{ji.conditional_entropy(table, given='rows', base=2):.1f}")
        0.5
    """
    check_choice(given, "given", ("rows", "columns"))
    table = read_joint(joint)
    return convert_log_base(
        _apply_to_table(_entropy_given_rows, table if given == "rows" else table.mT), base
    )


@defer_checks
def mutual_information(joint: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """I(X; Y) = Σ p(x, y)·log(p(x, y) / (p(x)·p(y))).

    Args:
        joint: probabilities of shape `(*batch, rows, columns)`.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `batch`.

    Raises:
        ValueError: if a table has a negative entry or does not sum to 1.

    Example:
        >>> print(f"{ji.mutual_information([[0.5, 0.0], [0.0, 0.5]], base=2):.1f}")
        1.0
    """
    return convert_log_base(_apply_to_table(_mutual_information, read_joint(joint)), base)


@defer_checks
def conditional_mutual_information(joint: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """I(X; Y | Z).

    Args:
        joint: probabilities of shape `(*batch, x, y, z)`.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `batch`.

    Raises:
        ValueError: if a table has a negative entry or does not sum to 1.

    Example:
        >>> xor = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]]]) / 4
        >>> print(f"{ji.conditional_mutual_information(xor, base=2):.1f}")
        1.0
    """
    return convert_log_base(
        _apply_to_table(_conditional_information, read_joint(joint, 3), 3), base
    )


@defer_checks
def normalized_mutual_information(joint: Numbers) -> PerBatch:
    """I(X; Y) over the mean of H(X) and H(Y), in [0, 1]; 0 if both are constant.

    Args:
        joint: probabilities of shape `(*batch, rows, columns)`.

    Returns:
        An array of shape `batch`.

    Raises:
        ValueError: if a table has a negative entry or does not sum to 1.

    Example:
        >>> print(f"{ji.normalized_mutual_information([[0.1, 0.0], [0.0, 0.9]]):.1f}")
        1.0
    """
    return _apply_to_table(_normalized_information, read_joint(joint))


@defer_checks
def pointwise_mutual_information(joint: Numbers, *, base: Numbers | None = None) -> JointTable:
    """log(p(x, y) / (p(x)·p(y))) for each cell; −inf for a cell of probability 0.

    Args:
        joint: probabilities of shape `(*batch, rows, columns)`.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of the shape of `joint`.

    Raises:
        ValueError: if a table has a negative entry or does not sum to 1.

    Example:
        >>> print(ji.pointwise_mutual_information([[0.5, 0.0], [0.0, 0.5]], base=2)[0])
        [  1. -inf]
    """
    return convert_log_base(_apply_to_table(_pointwise_information, read_joint(joint)), base)


@defer_checks
def symmetric_conditional_probability(joint: Numbers) -> JointTable:
    """p(x | y)·p(y | x) for each cell.

    Args:
        joint: probabilities of shape `(*batch, rows, columns)`.

    Returns:
        An array of the shape of `joint`.

    Raises:
        ValueError: if a table has a negative entry or does not sum to 1.

    Example:
        >>> print(ji.symmetric_conditional_probability([[0.25, 0.25], [0.0, 0.5]])[0])
        [0.5    0.1667]
    """
    return _apply_to_table(_symmetric_conditional, read_joint(joint))


@compiled("formula", "ndim")
def _apply_to_table(formula: Callable[[Array], Array], table: Array, ndim: int = 2) -> Array:
    value = formula(upcast_half(table))
    return mask_invalid(
        value, simplex.is_satisfied(flatten_table(table, ndim)), value.ndim - table.ndim + ndim
    )


def _joint_entropy(table: JointTable) -> PerBatch:
    return entropy_of_counts(flatten_table(table, 2))


def _entropy_given_rows(table: JointTable) -> PerBatch:
    return (table.sum(-1) * entropy_of_counts(table)).sum(-1) / table.sum(_TABLE_AXES)


def _replace_zeros(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)


def _compare_with_marginals(table: JointTable) -> tuple[JointTable, JointTable]:
    """Return the product of the marginals, and the log of its ratio to each nonzero cell."""
    row_sums, column_sums, total = (
        table.sum(axis, keepdims=True) for axis in (-1, -2, _TABLE_AXES)
    )
    safe_row_sums, safe_column_sums, total = map(_replace_zeros, (row_sums, column_sums, total))
    product = row_sums * (column_sums / total)
    log_ratio = log_cross_ratio(safe_row_sums, safe_column_sums, _replace_zeros(table), total)
    log_ratio = jnp.where(table == 0, 0, log_ratio)
    # The residual sum of each row and column gives the rounding error of its marginal.
    is_close = (jnp.abs(log_ratio) < 0.5) & (table > 0)
    residual = jnp.where(
        is_close, table * jnp.expm1(jnp.where(is_close, log_ratio, 0)), product - table
    )
    by_row, by_column, overall = (
        residual.sum(axis, keepdims=True) for axis in (-1, -2, _TABLE_AXES)
    )
    rounding_error = lax.stop_gradient(
        by_row / safe_row_sums + by_column / safe_column_sums - overall / total
    )
    return product, log_ratio - rounding_error


def _unnormalized_information(table: JointTable) -> PerBatch:
    product, log_ratio = _compare_with_marginals(table)
    return jnp.where(table == 0, product, weighted_expm1mx(table, log_ratio, product)).sum(
        _TABLE_AXES
    )


def _mutual_information(table: JointTable) -> PerBatch:
    return _unnormalized_information(table) / table.sum(_TABLE_AXES)


def _conditional_information(table: Array) -> PerBatch:
    return _unnormalized_information(jnp.moveaxis(table, -1, -3)).sum(-1) / table.sum((-3, -2, -1))


def _normalized_information(table: JointTable) -> PerBatch:
    mean_entropy = (entropy_of_counts(table.sum(-1)) + entropy_of_counts(table.sum(-2))) / 2
    return clip_above(_mutual_information(table) / _replace_zeros(mean_entropy), 1.0)


def _pointwise_information(table: JointTable) -> JointTable:
    return jnp.where(table == 0, -jnp.inf, 0 - _compare_with_marginals(table)[1])


def _symmetric_conditional(table: JointTable) -> JointTable:
    row_sums, column_sums = (_replace_zeros(table.sum(axis, keepdims=True)) for axis in (-1, -2))
    return (table / row_sums) * (table / column_sums)
