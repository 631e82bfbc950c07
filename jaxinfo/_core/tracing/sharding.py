"""Operations on sharded arrays that avoid gathering them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxinfo._core.arrays import Shape, add_axes
from jaxinfo._core.numerics.bisection import bisect


def _get_meshes(tree: PyTree) -> list[AbstractMesh]:
    return [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]


def is_sharded(tree: PyTree) -> bool:
    return any(mesh.size > 1 for mesh in _get_meshes(tree))


def count_devices(tree: PyTree) -> int:
    """Count the devices that an axis may be sharded over. In `shard_map`, an array is local."""
    return max(
        math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
        for mesh in _get_meshes(tree)
    )


def get_sharded_mesh_axes(x: Array, ndim: int) -> tuple[Any, ...]:
    """The explicit mesh axes that any of the first `ndim` axes of `x` is split over."""
    return tuple(jax.tree.leaves(get_partition_specs(x, ndim)))


def get_row_axes(tree: PyTree) -> tuple[Any, ...]:
    """The explicit mesh axes that the leading axis of these arrays is split over."""
    return max((get_sharded_mesh_axes(x, 1) for x in jax.tree.leaves(tree)), key=len)


def count_row_shards(tree: PyTree) -> int:
    """How many devices the leading axis may be split over. Any automatic axis may split it."""
    row_axes = get_row_axes(tree)
    return max(
        math.prod(mesh.shape.get(name, 1) for name in (*mesh.auto_axes, *row_axes))
        for mesh in _get_meshes(tree)
    )


def is_sharded_over(x: Array, axes: tuple[Any, ...]) -> bool:
    return bool(set(axes) & set(get_sharded_mesh_axes(x, x.ndim)))


def gather_over_batch(x: Array, batch: Array, ndim: int) -> Array:
    """`x`, replicated along the explicit mesh axes that split the first `ndim` axes of `batch`."""
    sharding, axes = jax.typeof(x).sharding, get_sharded_mesh_axes(batch, ndim)
    if axes and sharding.mesh.empty:
        return jax.sharding.reshard(x, jax.typeof(batch).sharding.update(spec=PartitionSpec()))
    if not (is_sharded_over(x, axes) or sharding.spec.reduced):
        return x
    splits = (jax.tree.leaves(names) for names in get_partition_specs(x, x.ndim))
    spec = (tuple(name for name in names if name not in axes) or None for names in splits)
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*spec)))


def all_gather_invariant(x: Array, axis_name: Any) -> Array:
    """All-gather `x` along a new first axis. It uses `psum`, so the result's type is invariant."""
    is_local = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    return lax.psum(jnp.where(add_axes(is_local, x.ndim), x[None], 0), axis_name)


def find_sharded_mesh(tree: PyTree) -> AbstractMesh | None:
    """Return the mesh if any of these arrays has a sharded axis in its type, else None."""
    shardings = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(tree))
    return next((s.mesh for s in shardings if any(s.spec)), None)


def find_explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    """Return the arrays' mesh if it has explicit axes, even one that a `vmap` has mapped away."""
    return next((mesh for mesh in _get_meshes(tree) if mesh.explicit_axes), None)


def with_batch_sharding(function: Callable[..., PyTree], *operands: tuple[PyTree, Shape]) -> PyTree:
    """`function` of these pytrees, each given with its batch shape, partitioned by the compiler.

    Loops and gathers have no rule for explicit mesh axes, and some fail under a `vmap` over one.
    Each result starts with the broadcast batch axes, which are split as those of the operands.
    """
    trees = [tree for tree, _ in operands]
    if (mesh := find_explicit_mesh(trees)) is None:
        return function(*trees)
    axes: list[Any] = [None] * max(len(batch) for _, batch in operands)
    for tree, batch in operands:
        for leaf in jax.tree.leaves(tree):
            if leaf.shape[: len(batch)] == batch:
                for index, names in enumerate(get_partition_specs(leaf, len(batch)), -len(batch)):
                    if names and names not in axes:
                        axes[index] = axes[index] or names
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=PartitionSpec(*axes))(*trees)


def get_partition_specs(x: Array, ndim: int) -> tuple[Any, ...]:
    """The mesh axes that the type of `x` puts on each of its first `ndim` axes."""
    return tuple(jax.typeof(x).sharding.spec.partitions)[:ndim]


def reshape_leading(x: Array, ndim: int, shape: Shape, axes: tuple[Any, ...]) -> Array:
    """`x` with its first `ndim` axes in this shape, split over these explicit mesh axes."""
    sharding = jax.typeof(x).sharding
    result = sharding.update(spec=PartitionSpec(*axes, *tuple(sharding.spec)[ndim:]))
    is_split = any(get_partition_specs(x, ndim))
    return jnp.reshape(x, shape + x.shape[ndim:], out_sharding=result if is_split else None)


def flatten_leading(x: Array, ndim: int) -> Array:
    """`x` with its first `ndim` axes as one, split over all the explicit mesh axes of those."""
    axes = get_sharded_mesh_axes(x, ndim) or None
    return reshape_leading(x, ndim, (math.prod(x.shape[:ndim]),), (axes,))


def take_rows(data: Shaped[Array, "rows *event"], index: Int[Array, "*picks"]) -> Array:
    """`data[index]`, as a masked sum if indexing would gather the rows."""
    if not is_sharded(data):
        return data[index]
    is_selected = add_axes(index[..., None] == jnp.arange(data.shape[0]), data.ndim - 1)
    return jnp.where(is_selected, data, 0).sum(index.ndim)


def search_cumulative_weight(
    keys: Int[Array, " rows"], weights: Array, targets: Float[Array, " n"]
) -> Array:
    """Return the least key whose cumulative weight reaches each target, without sorting."""

    def is_reached(candidates: Array) -> Array:
        return jnp.where(keys <= candidates[:, None], weights, 0).sum(1) >= targets

    low, high = (jnp.full_like(targets, x, keys.dtype) for x in (keys.min(), keys.max()))
    return bisect(is_reached, low, high, 8 * keys.dtype.itemsize)
