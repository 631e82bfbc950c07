"""Neighbor searches on concrete points, padded so that few shapes are compiled."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxinfo._core.deferred_imports import scipy_spatial
from jaxinfo._core.host import Array
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.padding import get_padded_size, pad_last_axis, repeat_rows
from jaxinfo._kernels import neighbors
from jaxinfo._kernels.backends import get_default_platform
from jaxinfo._kernels.neighbors import Counts, Points

_MAX_TREE_COLUMNS = 8
_MAX_TREE_ROWS_WITH_ACCELERATOR = 1 << 14
_MIN_THREADED_ROWS = 4096


def find_nearest(
    queries: Points, points: Points, ranks: Int[Array, " rows"], max_rank: int
) -> tuple[Float[Array, " rows"], Counts]:
    """Run the nearest-neighbor search of `_kernels.neighbors` with the fastest method."""
    column_count, row_count = points.shape
    if column_count == 1:
        return _search_sorted(queries[0], points[0], ranks, max_rank, queries is points)
    # A host callback sets the default device to the CPU.
    platform = getattr(jax.config.jax_default_device, "platform", None)
    is_accelerator = get_default_platform().is_accelerator and platform != "cpu"
    use_accelerator = is_accelerator and row_count > _MAX_TREE_ROWS_WITH_ACCELERATOR
    if column_count > _MAX_TREE_COLUMNS or use_accelerator:
        return _search_padded(neighbors.find_nearest, queries, points, ranks, 0, max_rank)
    return _search_tree(queries.T, points.T, ranks, max_rank, queries is points)


def count_within(queries: Points, points: Points, radii: Float[Array, " rows"]) -> Counts:
    """Count with the kernel of `_kernels.neighbors`, which is faster than a tree for counting."""
    return _search_padded(neighbors.count_within, queries, points, radii.astype(points.dtype), -1)


def _search_sorted(
    queries: Any, points: Any, ranks: Any, max_rank: int, is_self_query: bool
) -> tuple[Any, Counts]:
    """Search one column: the nearest points are the narrowest contiguous run of sorted points."""
    order = queries.argsort()
    queries, ranks = queries[order].astype(np.float64), ranks[order]
    points = queries if is_self_query else np.sort(points).astype(np.float64)
    centers = np.arange(len(queries)) if is_self_query else points.searchsorted(queries)
    padding = np.full(max_rank + 1, np.inf)
    padded, radii = np.r_[-padding, points, padding], np.full(len(queries), np.inf)
    last_indices = centers + np.maximum(ranks - 1, 0)
    for offset in range(1, max_rank + 2):
        first, last = padded[offset:].take(centers), padded[offset:].take(last_indices)
        np.minimum(radii, np.maximum(queries - first, last - queries), out=radii)
    inside, within = np.zeros((2, len(queries)), np.int32)
    for offset in range(2 * max_rank + 2):
        distances = np.abs(padded[offset:].take(centers) - queries)
        inside += distances < radii
        within += distances <= radii
    # More points may lie at the same distance.
    is_tied = (within > max_rank) & (ranks > 0)
    low, high = (queries - radii)[is_tied], (queries + radii)[is_tied]
    within[is_tied] = points.searchsorted(high, "right") - points.searchsorted(low)
    inverse_order = np.empty_like(order)
    inverse_order[order] = np.arange(len(order))
    counts = Counts(inside[inverse_order], within[inverse_order])
    return np.where(ranks > 0, radii, -1)[inverse_order], counts


def _search_tree(
    queries: Any, points: Any, ranks: Any, max_rank: int, is_self_query: bool
) -> tuple[Any, Counts]:
    tree = scipy_spatial.KDTree(points, balanced_tree=False, compact_nodes=False)
    # Querying in the tree's order reuses the previous query's leaves from the CPU cache.
    query_indices = (
        tree.indices[ranks[tree.indices] > 0] if is_self_query else np.flatnonzero(ranks)
    )
    options = {"p": np.inf, "workers": -1 if len(query_indices) > _MIN_THREADED_ROWS else 1}
    distances = np.full((len(ranks), max_rank + 1), np.inf)
    distances[query_indices] = tree.query(queries[query_indices], max_rank + 1, **options)[0]
    radii = np.where(ranks > 0, distances[np.arange(len(ranks)), ranks - 1], -1)
    inside: Any = (distances < radii[:, None]).sum(1)
    within: Any = (distances <= radii[:, None]).sum(1)
    # More points may lie at the same distance.
    tied_indices = query_indices[within[query_indices] > max_rank]
    if len(tied_indices):
        within[tied_indices] = tree.query_ball_point(
            queries[tied_indices], radii[tied_indices], return_length=True, **options
        )
    return radii, Counts(inside, within)


def _search_padded(
    search: Any, queries: Any, points: Any, query_args: Any, fill_value: int, *options: int
) -> Any:
    query_count, row_count = len(query_args), points.shape[1]
    size, is_used = get_padded_size(query_count), np.arange(get_padded_size(row_count)) < row_count
    padded_queries = None if queries is points else repeat_rows(queries.T, size).T
    dtype = jax.dtypes.canonicalize_dtype(query_args.dtype)
    query_args = pad_last_axis(query_args.astype(dtype), size, fill_value)
    padded_points = pad_last_axis(points, len(is_used))
    result = _run_search(search, padded_queries, padded_points, query_args, is_used, options)
    return jax.tree.map(lambda x: np.asarray(x)[:query_count], result)


@compiled("search", "options")
def _run_search(
    search: Any,
    queries: Points | None,
    points: Points,
    query_args: Array,
    is_used: Array,
    options: Any,
) -> Any:
    queries = points if queries is None else queries
    return search(queries, points, query_args, *options, is_used=is_used)
