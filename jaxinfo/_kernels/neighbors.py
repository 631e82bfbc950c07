"""Exact neighbor searches in the maximum norm, in memory linear in the row count.

Points are sorted into boxes. A box of queries visits the boxes of points nearest first, and stops
at the first beyond its search radius. That is nearly linear in a few dimensions, and becomes all
pairs, tile by tile, in many. An accelerator would synchronize with the host at each visit, so it
compares all pairs directly. Above `_MAX_DENSE_PAIRS` it advances a batch of boxes in lockstep.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfo._core.tracing.varying_axes import cast_varying_like, run_while
from jaxinfo._kernels.backends import Platform, dispatch_by_platform
from jaxinfo._kernels.loops.blocks import map_rows

Points = Float[Array, "dim _points"]
PerQuery = Int[Array, " rows"]
Tile = Float[Array, "first second"]
# (state, get_radius, add_points) -> the state after adding all points within the radius
Visit = Callable[..., Any]

_SPLIT_DIMS = 6
_FUSED_DIMS = 16
_MAX_BOX_SIZE = 256  # approximate
_COUNT_RADIX = 1024  # above any box's size, so that one sum packs two counts
_SENTINEL = 1e30
_MAX_DENSE_PAIRS = 1 << 35


class Boxes(NamedTuple):
    points: Float[Array, "boxes dim size"]
    rows: Int[Array, "boxes size"]  # the original indices; out of bounds for padding
    low: Float[Array, "boxes dim"]
    high: Float[Array, "boxes dim"]


class Counts(NamedTuple):
    """The counts of points at a distance < radius (`inside`) and ≤ radius (`within`)."""

    inside: PerQuery
    within: PerQuery


def _choose_slab_counts(point_count: int, dim: int) -> list[int]:
    """Return the number of slabs along each leading coordinate."""
    size = (
        _MAX_BOX_SIZE
        if dim > _SPLIT_DIMS
        else min(_MAX_BOX_SIZE, max(12 * dim, math.isqrt(point_count) // 4))
    )
    remaining, slab_counts = max(1.0, point_count / size), []
    for remaining_dims in range(min(dim, _SPLIT_DIMS), 0, -1):
        slab_counts.append(max(1, round(remaining ** (1 / remaining_dims))))
        remaining /= slab_counts[-1]
    return slab_counts


def _sort_into_boxes(points: Points, is_used: Bool[Array, " points"] | None = None) -> Boxes:
    """Sort-tile-recursive packing (Leutenegger, Lopez and Edgington 1997)."""
    dim, count = points.shape
    slab_counts = _choose_slab_counts(count, dim)
    box_count = math.prod(slab_counts)
    size = -(-count // (8 * box_count)) * 8
    rows = jnp.minimum(jnp.arange(box_count * size, dtype=jnp.int32), count)
    if is_used is not None:
        rows = jnp.where(jnp.pad(is_used, (0, len(rows) - count)), rows, count)
    padded = jnp.pad(points, ((0, 0), (0, 1)), constant_values=_SENTINEL)
    rows = rows[None]
    for axis, slab_count in enumerate(slab_counts):
        if slab_count > 1:
            rows = lax.sort((padded[axis][rows], rows), num_keys=1, is_stable=False)[1]
            rows = rows.reshape(len(rows) * slab_count, -1)
    packed, is_valid = padded[:, rows].swapaxes(0, 1), (rows < count)[:, None]
    return Boxes(packed, rows, packed.min(-1), jnp.where(is_valid, packed, -_SENTINEL).max(-1))


def _compute_distances(first: Points, second: Points) -> Tile:
    def compute_max_norm(first: Points, second: Points) -> Tile:
        # Unrolled, this fuses into one pass, several times faster than a reduction.
        differences = (jnp.abs(a[:, None] - b[None]) for a, b in zip(first, second, strict=True))
        return reduce(jnp.maximum, differences)

    if len(first) <= 2 * _FUSED_DIMS:
        return compute_max_norm(first, second)
    padding = ((0, -len(first) % _FUSED_DIMS), (0, 0))
    groups = [jnp.pad(x, padding).reshape(-1, _FUSED_DIMS, x.shape[1]) for x in (first, second)]
    start = cast_varying_like(jnp.zeros((first.shape[1], second.shape[1]), first.dtype), groups)
    return lax.scan(
        lambda tile, pair: (jnp.maximum(tile, compute_max_norm(*pair)), None), start, groups
    )[0]


def _visit_boxes[State](
    box: Boxes,
    candidates: Boxes,
    state: State,
    get_radius: Callable[[State], Array],
    add_points: Callable[[State, Points], State],
) -> State:
    box_distances = jnp.maximum(
        candidates.low - box.high[None], box.low[None] - candidates.high
    ).max(-1)

    def should_continue(carry: tuple[State, Array]) -> Bool[Array, ""]:
        state, box_distances = carry
        radius = get_radius(state).max()
        return (box_distances.min() <= jnp.minimum(radius, _SENTINEL / 2)) & (radius >= 0)

    def step(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, box_distances = carry
        nearest = box_distances.argmin()
        return add_points(state, candidates.points[nearest]), box_distances.at[nearest].set(jnp.inf)

    return run_while(should_continue, step, (state, box_distances))[0]


def _search[State](
    search: Callable[[Points, Array, Visit], State],
    queries: Points,
    candidates: Points,
    is_used: Bool[Array, " points"] | None,
    query_args: Array,
    padding: float,
) -> State:
    """`search(queries, query_args, visit)` over groups of queries, in the original order."""

    def search_dense() -> State:
        points = candidates if is_used is None else jnp.where(is_used, candidates, _SENTINEL)

        def search_block(block: tuple[Array, Array]) -> State:
            return search(
                block[0].T, block[1], lambda state, _, add_points: add_points(state, points)
            )

        return map_rows(search_block, (queries.T, query_args), candidates.shape[1])

    def search_boxes(batch_size: int | None) -> State:
        candidate_boxes = _sort_into_boxes(candidates, is_used)
        boxes = candidate_boxes if queries is candidates else _sort_into_boxes(queries)

        def search_box(pair: tuple[Boxes, Array]) -> State:
            return search(pair[0].points, pair[1], partial(_visit_boxes, pair[0], candidate_boxes))

        box_args = query_args.at[boxes.rows].get(mode="fill", fill_value=padding)
        result = lax.map(search_box, (boxes, box_args), batch_size=batch_size)
        return jax.tree.map(
            lambda x: jnp.zeros(len(query_args), x.dtype).at[boxes.rows].set(x, mode="drop"), result
        )

    def run(platform: Platform) -> State:
        if not platform.is_accelerator:
            return search_boxes(None)
        if queries.shape[1] * candidates.shape[1] <= _MAX_DENSE_PAIRS:
            return search_dense()
        return search_boxes(platform.block_elements // _MAX_BOX_SIZE**2)

    return dispatch_by_platform(lambda platform: platform, run)


def find_nearest(
    queries: Points,
    candidates: Points,
    ranks: PerQuery,
    max_rank: int,
    is_used: Bool[Array, " points"] | None = None,
) -> tuple[Float[Array, " rows"], Counts]:
    """The distance to each query's `ranks`-th nearest point, up to `max_rank`, and its counts.

    A query that is one of the points has itself as rank 1. A query of rank 0 is skipped.
    """

    def search(group: Points, ranks: PerQuery, visit: Visit) -> tuple[Array, Counts]:
        is_chosen = jnp.arange(1, max_rank + 1)[None] == ranks[:, None]

        def get_radius(top_distances: Array) -> Array:
            return jnp.where(is_chosen, top_distances, -1).max(-1)

        def add_points(state: tuple[Array, Array], points: Points) -> tuple[Array, Array]:
            top_distances, tie_count = state
            negated = lax.optimization_barrier(-_compute_distances(group, points))
            merged = jnp.concatenate([-top_distances, negated], 1)
            selected = -lax.top_k(merged, max_rank)[0]
            radius = get_radius(selected)[:, None]
            # Points that tie with the radius but did not fit in the list.
            tie_count = jnp.where(get_radius(top_distances) == radius[:, 0], tie_count, 0)
            ties = [(x == radius).sum(1, dtype=jnp.int32) for x in (-merged, selected)]
            return selected, tie_count + ties[0] - ties[1]

        start = jnp.full(is_chosen.shape, jnp.inf, group.dtype), jnp.zeros_like(ranks)
        top_distances, tie_count = visit(start, lambda state: get_radius(state[0]), add_points)
        radius = get_radius(top_distances)
        inside, within = (f(top_distances, radius[:, None]) for f in (jnp.less, jnp.less_equal))
        return radius, Counts(
            inside.sum(1, dtype=jnp.int32), within.sum(1, dtype=jnp.int32) + tie_count
        )

    return _search(search, queries, candidates, is_used, ranks.astype(jnp.int32), 0)


def count_within(
    queries: Points,
    candidates: Points,
    radii: Float[Array, " rows"],
    is_used: Bool[Array, " points"] | None = None,
) -> Counts:
    """Count the used points within each query's radius. A negative radius is skipped."""

    def search(group: Points, radii: Array, visit: Visit) -> Counts:
        def add_points(counts: Counts, points: Points) -> Counts:
            tile = _compute_distances(points, group)
            inside, within = tile < radii[None], tile <= radii[None]
            if points.shape[1] < _COUNT_RADIX:
                packed = (within * _COUNT_RADIX + inside).sum(0, dtype=jnp.int32)
                return Counts(
                    counts.inside + packed % _COUNT_RADIX, counts.within + packed // _COUNT_RADIX
                )
            result = (x.sum(0, dtype=jnp.int32) for x in (inside, within))
            return Counts(*map(jnp.add, counts, result))

        zeros = jnp.zeros(radii.shape, jnp.int32)
        return visit(Counts(zeros, zeros), lambda _: radii, add_points)

    return _search(search, queries, candidates, is_used, radii, -1)
