"""Reading tables of counts and of joint probabilities."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Numbers, upcast_half
from jaxinfo._core.checks import describe_index, find_first_index, mask_invalid, on_invalid
from jaxinfo._core.constraints import non_negative, simplex
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tracing.jit import compiled


@defer_checks
def normalize(counts: Numbers, axis: int | Sequence[int] | None = -1) -> Float[Array, "*shape"]:
    """counts / Σ counts.

    Args:
        counts: non-negative numbers.
        axis: the axis or axes of the sum, or None for all.

    Returns:
        Probabilities of the shape of `counts`.

    Raises:
        ValueError: if `counts` is empty, has a negative entry, or sums to 0.

    Example:
        >>> print(ji.normalize([[1, 1], [0, 2]], axis=(0, 1)))
        [[0.25 0.25]
         [0.   0.5 ]]
    """
    array = non_negative.read(counts, "counts")
    requested_axes = range(array.ndim) if axis is None else axis
    axes = np.lib.array_utils.normalize_axis_tuple(requested_axes, array.ndim, "axis")
    if not array.size:
        raise ValueError(f"`counts` is empty: its shape is {array.shape}.")
    probs, is_empty = _normalize(array, axes)

    @on_invalid(jnp.asarray, is_empty)
    def _(invalid: np.ndarray) -> None:
        raise ValueError(
            f"`counts` must have a positive sum, but{describe_index(find_first_index(invalid))} "
            "it is 0."
        )

    return probs


@compiled("axes")
def _normalize(counts: Array, axes: tuple[int, ...]) -> tuple[Array, Bool[Array, "..."]]:
    scaled = rescale_large_weights(upcast_half(counts), axes)
    is_valid = non_negative.is_satisfied(counts).all(axes, keepdims=True)
    return mask_invalid(scaled / scaled.sum(axes, keepdims=True), is_valid), (counts == 0).all(axes)


def rescale_large_weights(weights: Array, axes: tuple[int, ...]) -> Array:
    """Scale by a power of 2 where needed, so that a sum over `axes` has a normal reciprocal."""
    is_huge = (weights > 2.0**64).any(axes, keepdims=True)
    return jnp.where(is_huge, weights * 2.0**-64, weights)


def flatten_table(table: Array, ndim: int) -> Float[Array, "*batch cells"]:
    return table.reshape(*table.shape[:-ndim], int(np.prod(table.shape[-ndim:])))


def read_joint(joint: Numbers, ndim: int = 2) -> Float[Array, "*batch_and_table"]:
    table = non_negative.read(joint, "joint")
    if table.ndim < ndim or 0 in table.shape[-ndim:]:
        raise ValueError(
            f"`joint` must be a table in its last {ndim} axes, but its shape is {table.shape}."
        )

    @on_invalid(_IS_OFF_SIMPLEX[ndim], table)
    def _(invalid: np.ndarray) -> None:
        index = find_first_index(invalid)
        raise ValueError(
            f"`joint` must sum to 1 over its last {ndim} axes, but{describe_index(index)} it sums "
            f"to {np.asarray(table)[index].astype(float).sum():.6g}. For counts use "
            f"`normalize(counts, axis={tuple(range(-ndim, 0))})`; for samples, `jaxinfo.estimate`."
        )

    return table


_IS_OFF_SIMPLEX = {
    n: lambda table, n=n: simplex.is_invalid(flatten_table(table, n)) for n in (2, 3)
}
