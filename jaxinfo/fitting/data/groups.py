"""Mapping a function over groups of rows of unequal size.

Groups of similar size are padded to one length and vmapped in blocks. This compiles few programs,
and keeps time and memory within a small multiple of the unpadded cost.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, PyTree

from jaxinfo._core.arrays import Numbers, is_traced, read_numbers, to_device
from jaxinfo._core.checks import describe_index, find_first_index
from jaxinfo._core.host import xp
from jaxinfo._core.resolution import read_samples
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._core.tables.reading import as_table
from jaxinfo._kernels.backends import get_default_platform
from jaxinfo.distributions.interval import Interval
from jaxinfo.fitting.data.sample import RawSample

GroupIds = Int[np.ndarray, "*blocks block_size"]

_MIN_RELATIVE_RANGE = 1e-4  # a range below this fraction of the magnitude may round away in float32
_MIN_PADDED_LENGTH = 8
_LENGTH_RATIO = 4  # between successive padded lengths
_NEGLIGIBLE_ELEMENTS = 1 << 18  # padding elements that cost less than one more compilation
_GROUP_OVERHEAD = 256  # the per-group overhead of a fit, in elements


@dataclass(frozen=True)
class Groups:
    """Group k has the rows `order[starts[k]:][:sizes[k]]`."""

    labels: np.ndarray
    order: Int[np.ndarray, " rows"]
    sizes: Int[np.ndarray, " groups"]
    starts: Int[np.ndarray, " groups"]

    def get_row_indices(
        self, group_ids: GroupIds, length: int
    ) -> Int[np.ndarray, "*blocks block_size length"]:
        """Return the row indices of each group, padded to `length` by repeating the last."""
        offsets = np.minimum(np.arange(length), self.sizes[group_ids][..., None] - 1)
        offsets += self.starts[group_ids][..., None]
        return self.order.take(offsets)


def read_groups(value: Any, data: Any, weights: Numbers | None, row_count: int) -> Groups:
    if is_traced(value):
        raise TypeError(
            "`groups` determines the shape of the result, so it cannot be traced. Close over it."
        )
    check_labels({"data": data.low if isinstance(data, Interval) else data, "groups": value}, 0)
    table = as_table(value)
    values = np.asarray(value) if table is None else table.to_numpy()
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.shape != (row_count,):
        raise ValueError(
            f"`groups` must have shape ({row_count},), one label per row, not {values.shape}."
        )
    labels, codes = _encode_labels(values, value)
    sizes = np.bincount(codes)
    # NumPy sorts 16-bit integers in linear time.
    order = np.argsort(codes.astype(np.min_scalar_type(len(labels))), kind="stable")
    groups = Groups(labels, order, sizes, sizes.cumsum() - sizes)
    if not isinstance(data, Interval):
        _check_resolution(groups, data, weights)
    return groups


def _encode_labels(values: np.ndarray, source: Any) -> tuple[np.ndarray, Int[np.ndarray, " rows"]]:
    """Return the sorted distinct labels and each row's index in them, without a full sort."""
    if values.dtype.kind in "iu" and int(values.max()) - int(values.min()) < len(values):
        offsets = np.subtract(values, values.min(), dtype=np.int64, casting="unsafe")
        is_used = np.bincount(offsets) > 0
        labels = np.flatnonzero(is_used).astype(values.dtype) + values.min()
        return labels, (is_used.cumsum() - 1)[offsets]
    if values.dtype.kind not in "OUS":
        _check_no_missing_labels(values, source)
        return np.unique(values, return_inverse=True)
    items = values.tolist()
    try:
        result = sorted(set(items))
    except TypeError:
        raise ValueError(
            "`groups` must be labels of one kind that can be sorted, with none missing."
        ) from None
    if any(label != label for label in result):  # among numbers, NaN sorts with no error
        _check_no_missing_labels(values, source)
    indices_by_label = {label: index for index, label in enumerate(result)}
    codes = np.fromiter(map(indices_by_label.__getitem__, items), np.intp, len(items))
    return np.fromiter(result, values.dtype, len(result)), codes


def _check_no_missing_labels(values: np.ndarray, source: Any) -> None:
    if (is_missing := values != values).any():
        location = describe_index(find_first_index(is_missing), source)
        raise ValueError(f"`groups` has no label{location}. Drop that row, or give it one.")


def _check_resolution(groups: Groups, data: Numbers, weights: Numbers | None) -> None:
    """Raise if float32 cannot resolve the spread within a group, even if it can overall."""
    values = read_numbers(data, "data")
    if not isinstance(values, np.ndarray) or values.dtype == np.float32:
        return
    # The first rows of each group usually suffice, which avoids a pass over all rows.
    indices = groups.get_row_indices(np.flatnonzero(groups.sizes > 1), _MIN_PADDED_LENGTH)
    first_rows = values[indices] * 1.0
    if (np.ptp(first_rows, 1) > _MIN_RELATIVE_RANGE * np.abs(first_rows).max(1)).all():
        return
    table = values[groups.order]
    low, high = (reduction.reduceat(table, groups.starts) * 1.0 for reduction in (np.fmin, np.fmax))
    is_narrow = (high > low) & (high - low < _MIN_RELATIVE_RANGE * np.abs(high))
    for group in np.flatnonzero(is_narrow.reshape(len(low), -1).any(1)):
        rows = groups.get_row_indices(np.array([group]), groups.sizes[group])[0]
        counts = None if weights is None or is_traced(weights) else np.asarray(weights)[rows]
        name = f"data[groups == {groups.labels.tolist()[group]!r}]"
        read_samples(values[rows], name, values.ndim - 1, weights=counts)


def _iterate_blocks(
    sizes: Int[np.ndarray, " groups"], width: int
) -> Iterator[tuple[GroupIds, int]]:
    """Yield equal blocks of group indices for each padded length. The last group is repeated."""
    remaining = np.argsort(-sizes, kind="stable")
    while len(remaining):
        length = max(1 << (int(sizes[remaining[0]]) - 1).bit_length(), _MIN_PADDED_LENGTH)
        count = int((sizes[remaining] > length // _LENGTH_RATIO).sum())
        negligible = max(_NEGLIGIBLE_ELEMENTS // (length * width), count // 2)
        if len(remaining) - count <= negligible or length == _MIN_PADDED_LENGTH:
            count = len(remaining)
        max_block_size = get_default_platform().block_elements // max(
            length * width, _GROUP_OVERHEAD
        )
        block_size = min(max(max_block_size, 1), 1 << (count - 1).bit_length())
        padded = np.pad(remaining[:count], (0, -count % block_size), "edge")
        yield padded.reshape(-1, block_size), length
        remaining = remaining[count:]


def map_groups(
    run_block: Callable[[PyTree, RawSample, PyTree], PyTree],
    shared: PyTree,
    raw: RawSample,
    groups: Groups,
    per_group: PyTree = None,
) -> PyTree:
    """Apply `run_block(shared, samples, per_group)`, which vmaps its last two arguments."""
    is_concrete = not is_traced((shared, raw, per_group))
    as_array: Any = np.asarray if is_concrete else jnp.asarray
    table, per_group = jax.tree.map(as_array, ((raw.rows, raw.weights), per_group))

    def gather_arguments(group_ids: GroupIds, length: int) -> tuple[RawSample, PyTree]:
        index = groups.get_row_indices(group_ids, length)
        rows, weights = jax.tree.map(lambda x: x.take(index, 0, mode="clip"), table)
        counts = groups.sizes[group_ids].astype(np.int32)
        if weights is not None:
            weights = xp.where(np.arange(length) < counts[..., None], weights, 0)
        return RawSample(rows, weights, counts), jax.tree.map(lambda x: x[group_ids], per_group)

    width = max(x.size // len(x) for x in jax.tree.leaves(raw.rows))
    result, processed = [], []
    for group_ids, length in _iterate_blocks(groups.sizes, width):
        processed.append(group_ids.ravel())
        if is_concrete:  # one call per block, so that the block count causes no recompilation
            result += [run_block(shared, *gather_arguments(block, length)) for block in group_ids]
        else:
            blocks = lax.map(lambda x: run_block(shared, *x), gather_arguments(group_ids, length))
            result.append(jax.tree.map(lambda x: lax.collapse(x, 0, 2), blocks))
    order = np.unique(np.concatenate(processed), return_index=True)[1]
    return jax.tree.map(
        lambda *x: to_device(xp.concatenate(list(map(as_array, x)))[order]), *result
    )
