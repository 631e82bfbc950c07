"""Readers for measurements whose distances matter, and not only their order."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxinfo._core.arrays import Numbers, compute_dtype, is_traced, read_numbers
from jaxinfo._core.checks import describe_index, find_first_index
from jaxinfo._core.host import Array
from jaxinfo.estimate._data.callback import InvalidDataError


def read_finite(value: Numbers, name: str) -> Any:
    """Return `value` as a finite array. Concrete input stays on the host, in its own dtype."""
    array = read_numbers(value, name)
    if not array.ndim or not array.size:
        raise ValueError(f"`{name}` must be a non-empty array, but it has shape {array.shape}.")
    if is_traced(array):
        return jnp.asarray(array, compute_dtype(array))
    values = np.asarray(array)
    if (is_missing := ~np.isfinite(values)).any():
        raise InvalidDataError(
            f"`{name}` has a missing or infinite value"
            f"{describe_index(find_first_index(is_missing), value)}. Drop or impute it."
        )
    return values


def remove_offset(array: np.ndarray, axis: int | None) -> Float[np.ndarray, "..."]:
    """Return `array` in float64, translated so that its range along `axis` includes 0."""
    if array.dtype.itemsize == 8 and array.dtype.kind in "iu":
        array = (array - array.min(axis, keepdims=True)).view(np.uint64)
    array = array.astype(np.float64)
    low, high = array.min(axis, keepdims=True), array.max(axis, keepdims=True)
    return array - np.clip(0.0, low, high)


def read_centered(value: Numbers, name: str, axis: int | None) -> Float[Array, "..."]:
    """Return `value` as finite floats. If concrete, it loses its offset along `axis` first.

    That preserves significant digits in the cast.
    """
    array = read_finite(value, name)
    if is_traced(array):
        return array
    centered, dtype = remove_offset(array, axis), compute_dtype(array)
    sizes, limits = np.abs(centered).max(axis), np.finfo(dtype)
    if np.any((sizes > limits.max / 4) | ((sizes > 0) & (sizes < limits.tiny / limits.eps))):
        raise InvalidDataError(
            f"`{name}` overflows or underflows {dtype}: rescale it, or set `jax_enable_x64`."
        )
    return centered.astype(dtype)
