"""Padding row counts to a few bucket sizes, so that a new row count needs no compilation."""

from typing import Any

import jax
import numpy as np

from jaxinfo._core.arrays import is_traced

_MIN_PADDED_ROWS = 128
_NEGLIGIBLE_ELEMENTS = 1 << 15
_MAX_TRANSFER_ELEMENTS = 1 << 22


def get_padded_size(row_count: int, width: int = 1) -> int:
    """Return the bucket size for rows of `width` elements. Larger inputs get finer buckets."""
    power = 1 << (row_count - 1).bit_length()
    bucket_count = (
        1 if row_count <= 1024 else 4 if row_count <= 4096 else 8 if row_count <= 65_536 else 32
    )
    coarse, fine = (
        -(-row_count // x) * x
        for x in (max(power // bucket_count, _MIN_PADDED_ROWS), -(-power // 32))
    )
    max_overhead = max(_NEGLIGIBLE_ELEMENTS, row_count * width // 4)
    return coarse if (coarse - row_count) * width <= max_overhead else fine


def can_pad(*arrays: Any) -> bool:
    """Return True unless an array is traced, large or off the default device: the host pads."""
    on_device = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    if is_traced(on_device) or sum(x.size for x in on_device) > _MAX_TRANSFER_ELEMENTS:
        return False
    return all(x.devices() == {jax.devices()[0]} for x in on_device)


def repeat_rows(x: Any, size: int) -> Any:
    """Pad `x` to `size` rows by cyclic repetition, so that the padding is as valid as the data."""
    return x if len(x) == size else np.resize(np.asarray(x), (size, *x.shape[1:]))


def pad_last_axis(x: Any, size: int, value: float = 0) -> Any:
    """Pad the last axis of `x` to `size` with `value`."""
    widths = [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])]
    return x if x.shape[-1] == size else np.pad(np.asarray(x), widths, constant_values=value)
