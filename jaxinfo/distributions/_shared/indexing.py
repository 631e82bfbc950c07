"""Indexing the batch axes of a distribution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfo._core.arrays import Shape, is_traced
from jaxinfo._core.checks import mask_invalid

# Maps an array that starts with the batch axes to one that starts with the new batch axes. A NumPy
# array gives a NumPy array, unless the function uses a traced index.
BatchFunction = Callable[[Any], Any]


def make_indexer(index: Any, batch: Shape) -> BatchFunction:
    """Return a function that indexes as NumPy does. A traced index out of range gives NaN."""
    indices = index if isinstance(index, tuple) else (index,)
    indices = tuple(_convert_index(item) for item in indices)
    concrete = (np.zeros(x.shape, x.dtype) if is_traced(x) else x for x in indices)
    try:
        if not any(map(jax.export.is_symbolic_dim, batch)):
            np.broadcast_to(False, batch)[tuple(concrete)]
    except IndexError as error:
        raise IndexError(f"The index does not fit the batch shape {batch}: {error}.") from None

    def transform(x: Any) -> Any:
        full_index = indices + (slice(None),) * (x.ndim - len(batch))
        if not is_traced(indices):
            return x[full_index]
        is_in_range = jnp.ones(batch, bool).at[indices].get(mode="fill", fill_value=False)
        return mask_invalid(jnp.asarray(x)[full_index], is_in_range, x.ndim - len(batch))

    return transform


def _convert_index(item: Any) -> Any:
    if is_traced(item):
        return jnp.asarray(item)
    is_array = isinstance(item, list | jax.Array)
    return np.asarray(item, None if np.size(item) else int) if is_array else item


def make_axis_mover(axis: int, batch: Shape) -> BatchFunction:
    """Return a function that makes `axis` the last batch axis."""
    other_axes = [i for i in range(len(batch)) if i != axis % len(batch)]
    return lambda x: x.transpose(*other_axes, axis % len(batch), *range(len(batch), x.ndim))


def map_without_broadcast(x: jax.Array, batch: Shape, transform: BatchFunction) -> jax.Array:
    """Apply `transform` to vectors that broadcast against `batch`, expanding only varying axes."""
    if x.shape[-1] == 1:  # one entry per row: cheap to broadcast, and it keeps its sharding
        return transform(jnp.broadcast_to(x, (*batch, 1)))
    xp = jnp if any(map(jax.export.is_symbolic_dim, batch)) else np
    table = x.reshape(-1, x.shape[-1])
    row_indices = transform(xp.broadcast_to(xp.arange(table.shape[0]).reshape(x.shape[:-1]), batch))
    if table.shape[0] == 1:
        return table.reshape((1,) * np.ndim(row_indices) + (-1,))
    for axis in range(0 if is_traced(row_indices) else np.ndim(row_indices)):
        if row_indices.size and (row_indices == (first := row_indices.take([0], axis))).all():
            row_indices = first
    return table[row_indices]
