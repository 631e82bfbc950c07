"""Entropies of Markov chains and of graphs."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Numbers, upcast_half
from jaxinfo._core.checks import describe_index, find_first_index, mask_invalid, on_invalid
from jaxinfo._core.constraints import non_negative
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.resolution import check_support_bounds
from jaxinfo._core.tables.labels import are_labels_equal, get_axis_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.categorical import entropy_of_counts
from jaxinfo._kernels.gaussian.triangular import Matrix, symmetric_part
from jaxinfo._kernels.matrix_powers import (
    compute_reachability,
    compute_stationary_probs,
    log_spectral_radius,
)
from jaxinfo.distributions.base import PerBatch
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.measures.operands import Operand, as_operand
from jaxinfo.measures.tables import rescale_large_weights

_MATRIX_AXES = (-2, -1)


@defer_checks
def stationary_distribution(transitions: Operand) -> Float[Array, "*batch states"]:
    """The π with π·P = π, where P[i, j] is the transition probability from state i to state j.

    Args:
        transitions: P of shape `(*batch, states, states)`, or a `Categorical` of its rows. It may
            be periodic and have transient states, but must have only one closed class.

    Returns:
        Probabilities of shape `(*batch, states)`.

    Raises:
        ValueError: if `transitions` is not a square stochastic matrix with one closed class.

    Example:
        >>> print(ji.stationary_distribution([[0.9, 0.1], [0.3, 0.7]]))
        [0.75 0.25]
    """
    return _stationary_distribution(_read_chain(transitions))


@defer_checks
def entropy_rate(transitions: Operand, *, base: Numbers | None = None) -> PerBatch:
    """Σᵢ πᵢ·H(P[i]): the entropy per step of a stationary Markov chain.

    Args:
        transitions: P of shape `(*batch, states, states)`, as for `stationary_distribution`.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `batch`.

    Raises:
        ValueError: as for `stationary_distribution`.

    Example:
        >>> print(f"{ji.entropy_rate([[0.5, 0.5], [1.0, 0.0]], base=2):.4f}")
        0.6667
    """
    return convert_log_base(_entropy_rate(_read_chain(transitions)), base)


@defer_checks
def topological_entropy(adjacency: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """The growth rate of the number of paths: log of the spectral radius, or −inf with no cycle.

    Args:
        adjacency: of shape `(*batch, nodes, nodes)`: the edges from each row's node to each
            column's, or their weights.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `batch`.

    Raises:
        ValueError: if `adjacency` is not square and non-negative.

    Example:
        >>> print(f"{ji.topological_entropy([[1, 1], [1, 0]]):.4f}")
        0.4812
    """
    return convert_log_base(_topological_entropy(_read_graph(adjacency)), base)


@defer_checks
def von_neumann_entropy(adjacency: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """The entropy of the eigenvalues of L / trace L, for an undirected graph's Laplacian L.

    Args:
        adjacency: symmetric edge weights of shape `(*batch, nodes, nodes)`. Loops are ignored,
            and a graph with no edges has entropy 0.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `batch`.

    Raises:
        ValueError: if `adjacency` is not symmetric and non-negative.

    Example:
        >>> print(f"{ji.von_neumann_entropy(1 - np.eye(5), base=2):.1f}")
        2.0
    """
    matrix = _read_graph(adjacency)

    @on_invalid(_is_directed, matrix)
    def _(invalid: np.ndarray) -> None:
        location = describe_index(find_first_index(invalid), adjacency)
        raise ValueError(f"`adjacency` must be symmetric, but{location} it is not. Use A + A.T.")

    return convert_log_base(_von_neumann_entropy(matrix), base)


def _check_square(shape: tuple[int, ...], name: str, source: Numbers) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2] or not shape[-1]:
        raise ValueError(f"`{name}` must be a square matrix, but its shape is {shape}.")
    rows, columns = get_axis_labels(source, 0), get_axis_labels(source, 1)
    if rows is not None and columns is not None and not are_labels_equal(rows, columns):
        raise ValueError(f"`{name}` must have the same labels, in order, on its rows and columns.")


def _read_graph(adjacency: Numbers) -> Matrix:
    matrix = non_negative.read(adjacency, "adjacency")
    _check_square(matrix.shape, "adjacency", adjacency)
    check_support_bounds(adjacency, "adjacency", (0,))
    return matrix


def _read_chain(transitions: Operand) -> Categorical:
    rows = as_operand(transitions, "transitions")
    if not isinstance(rows, Categorical):
        raise TypeError(
            f"`transitions` must be a matrix or a Categorical, not {type(rows).__name__}."
        )
    _check_square((*rows.batch_shape, rows.num_classes), "transitions", transitions)

    @on_invalid(_has_several_closed_classes, rows)
    def _(invalid: np.ndarray) -> None:
        raise ValueError(
            f"`transitions`{describe_index(find_first_index(invalid))} "
            "has several closed classes, so "
            "its stationary distribution is not unique. Pass each class separately."
        )

    return rows


def _find_recurrent_states(rows: Categorical) -> Bool[Array, "*batch states"]:
    """Mask the states reachable from every state: none if there are several closed classes."""
    return compute_reachability(rows.rows.support).all(-2)


def _has_several_closed_classes(rows: Categorical) -> Bool[Array, "*batch"]:
    return ~_find_recurrent_states(rows).any(-1)


@compiled()
def _stationary_distribution(rows: Categorical) -> Float[Array, "*batch states"]:
    probs, is_recurrent = rows.class_probs(), _find_recurrent_states(rows)
    limit = compute_stationary_probs(probs, rows.class_log_probs(), is_recurrent)
    is_valid = jnp.broadcast_to(rows.is_valid(), rows.batch_shape).all(-1) & is_recurrent.any(-1)
    return mask_invalid(limit, is_valid & ~jnp.isnan(probs).any(_MATRIX_AXES), 1)


@compiled()
def _entropy_rate(rows: Categorical) -> PerBatch:
    return (_stationary_distribution(rows) * rows.unchecked_entropy()).sum(-1)


@compiled()
def _topological_entropy(adjacency: Matrix) -> PerBatch:
    return mask_invalid(
        log_spectral_radius(upcast_half(adjacency)),
        non_negative.is_satisfied(adjacency).all(_MATRIX_AXES),
    )


def _is_directed(adjacency: Matrix) -> Bool[Array, "*batch nodes nodes"]:
    matrix = upcast_half(adjacency)
    return jnp.abs(matrix - matrix.mT) > 1e-3 * jnp.maximum(matrix, matrix.mT)


@compiled()
def _von_neumann_entropy(adjacency: Matrix) -> PerBatch:
    is_loop = jnp.eye(adjacency.shape[-1], dtype=bool)
    weights = rescale_large_weights(
        jnp.where(is_loop, 0, symmetric_part(upcast_half(adjacency))), _MATRIX_AXES
    )
    spectrum = jnp.linalg.eigvalsh(jnp.where(is_loop, weights.sum(-1, keepdims=True), -weights))
    # Each connected component has one eigenvalue of 0, computed as rounding error of either sign.
    component_count = jnp.round(
        (1 / compute_reachability(weights > 0).sum(-1)).sum(-1, keepdims=True)
    )
    is_zero = (jnp.arange(spectrum.shape[-1]) < component_count) | (spectrum < 0)
    value = entropy_of_counts(jnp.where(is_zero, 0, spectrum))
    return mask_invalid(
        value, (non_negative.is_satisfied(adjacency) & ~_is_directed(adjacency)).all(_MATRIX_AXES)
    )
