"""Detecting loss of precision in a cast to float32."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxinfo._core.arrays import Numbers, compute_dtype, is_traced, read_float, read_numbers
from jaxinfo._core.checks import USE_FLOAT64, describe_index, find_first_index, on_invalid
from jaxinfo._core.tables.labels import get_column_labels
from jaxinfo._core.tracing.padding import can_pad
from jaxinfo._core.tracing.sharding import is_sharded

# Rounding noise above this fraction of the standard deviation biases it by over 0.25%.
_TOLERATED_ROUNDING = 0.07


def _exceeds_float32_mantissa(integers: Array) -> Array:
    return jnp.abs(integers.astype(jnp.float32)) >= 2**24


def check_support_bounds(
    value: Numbers, name: str, bounds: tuple[float, ...], is_active: Any = True
) -> None:
    """Raise if the cast would round an interior value onto one of the support's `bounds`."""
    if not bounds or is_traced(value) or (isinstance(value, jax.Array) and not can_pad(value)):
        return
    original = np.asarray(read_numbers(value, name))
    info = np.finfo(np.float64 if compute_dtype(original).itemsize == 8 else np.float32)
    is_rounded = (original > 0) & (original < info.tiny)
    if 1 in bounds and original.dtype.itemsize > info.dtype.itemsize:
        is_rounded |= (original < 1) & (original >= 1 - float(info.epsneg) / 2)
    if is_rounded.any() and (is_rounded := (is_rounded.T & is_active).T).any():
        index = find_first_index(is_rounded)
        raise ValueError(
            f"`{name}`{describe_index(index, value)} is {float(original[index])!r}, which "
            f"{info.dtype} rounds to {original[index]:.0f}, an end of the support. {USE_FLOAT64}"
        )


def _read_if_narrowed(value: Numbers, name: str) -> np.ndarray:
    """Return `value` if it is host float64 that will be cast to float32, else an empty array."""
    if is_traced(value) or isinstance(value, jax.Array):
        return np.zeros(0)
    original = np.asarray(read_numbers(value, name))
    return original if original.dtype == np.float64 != compute_dtype(original) else np.zeros(0)


def _underflows(original: np.ndarray) -> bool:
    return bool(((original > 0) & (original < np.finfo(np.float32).tiny)).any())


def read_exact_logs(value: Numbers, name: str) -> np.ndarray | None:
    """Return the logs of float64 probabilities if one underflows in float32, else None."""
    original = _read_if_narrowed(value, name)
    with np.errstate(all="ignore"):
        return np.log(original) if _underflows(original) else None


def read_exact_log_odds(value: Numbers) -> np.ndarray | None:
    """Return the log-odds of float64 probabilities if one is 0 or 1 in float32, else None."""
    original = _read_if_narrowed(value, "probs")
    is_rounded_to_bound = (
        _underflows(original) or ((original < 1) & (original.astype(np.float32) == 1)).any()
    )
    with np.errstate(all="ignore"):
        return np.log(original) - np.log1p(-original) if is_rounded_to_bound else None


def get_active_row_mask(weights: Array | None) -> Any:
    is_concrete = weights is not None and not is_traced(weights) and not is_sharded(weights)
    return np.asarray(weights) > 0 if is_concrete else True


def _is_range_resolved(columns: np.ndarray) -> bool:
    """A sufficient test from the range alone: the std of n rows is at least range / √(2n)."""
    info = np.finfo(np.float32)
    low, high = columns.min(0) * 1.0, columns.max(0) * 1.0
    magnitude = np.maximum(np.maximum(-low, high), info.tiny / info.eps)
    if not (magnitude < info.max).all():
        return False
    min_std = (high - low) / np.sqrt(2 * len(columns))
    return bool((info.epsneg * magnitude <= _TOLERATED_ROUNDING * min_std).all())


def read_samples(
    value: Numbers,
    name: str,
    event_ndim: int,
    dtype: DTypeLike | None = None,
    weights: Array | None = None,
) -> Any:
    """Like `read_float`, but raise if a 32-bit cast would distort the standard deviation.

    Rows whose `weights` are 0 are ignored.
    """
    original = read_numbers(value, name)
    array = read_float(value, name, dtype)
    can_lose_precision = original.dtype.itemsize > 4 or original.dtype.kind in "iu"
    if (
        not can_lose_precision
        or array.dtype.itemsize > 4
        or is_traced(original)
        or not original.size
    ):
        return array
    if isinstance(original, jax.Array) and not can_pad(original):
        on_invalid(_exceeds_float32_mantissa, original)(
            lambda _: _check_rounding_noise(original, value, name, event_ndim, weights)
        )
    else:
        _check_rounding_noise(original, value, name, event_ndim, weights)
    return array


def _check_rounding_noise(
    original: Array | np.ndarray, value: Numbers, name: str, event_ndim: int, weights: Array | None
) -> None:
    width = int(np.prod(original.shape[max(original.ndim - event_ndim, 0) :]))
    columns = np.asarray(original).reshape(-1, width)
    if weights is None and _is_range_resolved(columns):
        return
    columns = columns.astype(np.float64, copy=False)
    columns = columns[np.isfinite(columns).all(axis=1) & get_active_row_mask(weights)]
    if len(columns) < 2:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        rounding = (columns.astype(np.float32) - columns).std(axis=0)
        is_unresolved = ~(rounding <= _TOLERATED_ROUNDING * columns.std(axis=0))
    is_unresolved &= np.ptp(columns, axis=0) > 0
    if is_unresolved.any():
        column = int(is_unresolved.argmax())
        labels = get_column_labels(value)
        location = f" in column {labels[column] if labels else column!r}" if event_ndim else ""
        raise ValueError(
            f"float32 cannot resolve the spread of `{name}`{location}. Subtract an offset or "
            'rescale first, or call jax.config.update("jax_enable_x64", True) and use float64.'
        )
