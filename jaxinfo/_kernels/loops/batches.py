"""Keeping the intermediates of a kernel on a large batch out of main memory.

XLA's CPU back end stores every intermediate that feeds a reduction, so a kernel on entire arrays is
memory-bound. Accelerators fuse them, and receive entire arrays. So do sharded inputs, which this
loop would gather.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import Shape, broadcast_shapes, exceeds, pad_rank
from jaxinfo._core.tracing.jit import preserve_jvp_rules
from jaxinfo._core.tracing.sharding import is_sharded
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels.backends import CPU, dispatch_by_platform, run_on_backend
from jaxinfo._kernels.loops.blocks import Blocks


def map_over_batch[Result](
    function: Callable[..., Result],
    *args: PyTree,
    on_accelerator: Callable[..., Result] | None = None,
    select_mosaic: Callable[..., Callable[..., Result] | None] = lambda *args: None,
    core_ndim: int = 1,
    block_elements: int = 2 * CPU.block_elements,
) -> Result:
    """`function(*args)`, block by block over broadcast batch axes, those of a `vmap` included.

    Every leaf ends in `core_ndim` axes that are not batch axes, and the result's leaves have one
    shape. No input is copied. Derivatives are taken on entire arrays, so use this inside a custom
    derivative rule.

    `on_accelerator` is the same function for large inputs on an accelerator. `select_mosaic(*args)`
    gives it as a Mosaic GPU kernel, or None if none takes `args`. Neither is ever differentiated.
    """

    @custom_vmap
    def batched(*args: PyTree) -> Result:
        leaves = jax.tree.leaves(args)
        batch = broadcast_shapes(*(leaf.shape[:-core_ndim] for leaf in leaves))
        width = max(math.prod(leaf.shape[-core_ndim:]) for leaf in leaves)
        block_rows = block_elements // width or 1
        is_large = exceeds(math.prod(batch), block_rows)

        def run(is_accelerator: bool, *args: PyTree) -> Result:
            if is_accelerator or not is_large or is_sharded(args):
                return _call_and_broadcast((is_accelerator and on_accelerator) or function, *args)
            return _loop_over_batch(function, batch, block_rows, *args)

        xla = partial(
            dispatch_by_platform, lambda platform: platform.is_accelerator and is_large, run
        )
        if not (mosaic := select_mosaic(*args)):
            return xla(*args)
        return run_on_backend(xla, partial(_call_and_broadcast, mosaic), *args)

    @batched.def_vmap
    def batching_rule(size: int, is_mapped: PyTree, *args: PyTree) -> tuple[Result, PyTree]:
        args = jax.tree.map(lambda x, mapped: x if mapped else x[None], args, tuple(is_mapped))
        result = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), batched(*args))
        return result, jax.tree.map(lambda _: True, result)

    differentiable = jax.custom_jvp(lambda *args: batched(*args))
    differentiable.defjvp(partial(jax.jvp, partial(_call_with_batched_results, function)))
    ndim = max(leaf.ndim for leaf in jax.tree.leaves(args))
    # In shard_map, a barrier between passes gives all its operands one type.
    aligned = cast_varying_like(jax.tree.map(lambda x: pad_rank(x, ndim), args), args)
    return preserve_jvp_rules(differentiable)(*aligned)


def _call_and_broadcast[Result](function: Callable[..., Result], *args: PyTree) -> Result:
    leaves, structure = jax.tree.flatten(function(*args))
    return jax.tree.unflatten(structure, jnp.broadcast_arrays(*leaves))


def _call_with_batched_results[Result](function: Callable[..., Result], *args: PyTree) -> Result:
    """Make every result batched under `vmap`, since a JVP rule must match its function in that."""
    leaves, structure = jax.tree.flatten(_call_and_broadcast(function, *args))
    parts = zip(jnp.unstack(jnp.stack(leaves)), leaves, strict=True)
    return jax.tree.unflatten(structure, [part.astype(leaf.dtype) for part, leaf in parts])


def _loop_over_batch[Result](
    function: Callable[..., Result], batch: Shape, max_block_rows: int, *args: PyTree
) -> Result:
    row_count = math.prod(batch)
    blocks = Blocks.from_count(row_count, max_block_rows)

    def slice_block(x: Array, start: Array | int) -> Array:
        leaf_batch, core = x.shape[: len(batch)], x.shape[len(batch) :]
        flat = x.reshape(-1, *core)
        if leaf_batch == batch:
            return lax.dynamic_slice_in_dim(flat, start, blocks.size, allow_negative_indices=False)
        if len(flat) == 1:  # without a gather, XLA folds a constant option into the formula
            return jnp.broadcast_to(flat, (blocks.size, *core))
        sources = jnp.broadcast_to(jnp.arange(len(flat)).reshape(leaf_batch), batch).ravel()
        return flat[lax.dynamic_slice_in_dim(sources, start, blocks.size)]

    def run(start: Array | int) -> Result:
        return function(*jax.tree.map(lambda x: slice_block(x, start), args))

    def store_block(block: Array, results: Result) -> Result:
        # A ragged last block overlaps the one before it, which needs no padded copy.
        start = jnp.minimum(block * blocks.size, row_count - blocks.size)
        store = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(store, results, run(start))

    shapes = jax.eval_shape(run, 0)
    results = jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape[1:]), x.dtype), shapes)
    results = lax.fori_loop(0, blocks.count, store_block, results)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)
