"""The XLA back end for large inputs on an NVIDIA GPU: a tile is a few strided classes.

Its reductions are written out as elementwise code, which XLA fuses into one kernel. So the rows are
read once, where reductions over entire rows would take one pass for each that depends on another.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import broadcast_shapes, exceeds
from jaxinfo._core.tracing.sharding import count_devices
from jaxinfo._kernels import backends
from jaxinfo._kernels.tiles import xla
from jaxinfo._kernels.tiles.program import (
    IDENTITIES,
    REDUCTIONS,
    Program,
    bind_equation,
    evaluate_program,
    list_primitives,
)


def reduce_tiles[Summary](
    summarize: Callable[..., Summary], merge: Callable[..., Summary], *args: PyTree
) -> Summary:
    """Unrolled tiles where they save passes, and otherwise `xla.reduce_in_passes`."""
    shape = broadcast_shapes(*(x.shape for x in jax.tree.leaves(args)))
    in_passes, sizes = partial(xla.reduce_in_passes, summarize, merge), backends.UNROLLED_TILE_SIZES
    if not (
        exceeds(math.prod(shape), backends.UNROLLED_MIN_ELEMENTS)
        and shape[-1] >= sizes[0]
        and count_devices(args) == 1  # a slice of a sharded axis would be exchanged
        # Sums alone take one pass in any case.
        and "reduce_max" in list_primitives(_trace_tile(summarize, args, sizes[0])[0])
    ):
        return in_passes(*args)

    def run_unrolled(*args: PyTree) -> Summary:
        options = jax.tree.map(lambda x: x[..., :1], args)  # `merge` reads none of the classes
        return _reduce_in_levels(summarize, merge, args, options, sizes)

    def with_batch_shape(run: Callable[..., Summary]) -> Callable[..., Summary]:
        return lambda *args: jax.tree.map(
            lambda x: jnp.broadcast_to(x, (*shape[:-1], 1)), run(*args)
        )

    branches = {backends.CUDA_PLATFORM: run_unrolled, "default": in_passes}
    return lax.platform_dependent(*args, **jax.tree.map(with_batch_shape, branches))


def _trace_tile(summarize: Callable[..., Any], args: PyTree, size: int) -> tuple[Program, PyTree]:
    tile = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, min(x.shape[-1], size)), x.dtype), args)
    return jax.make_jaxpr(summarize, return_shape=True)(*tile)


def _reduce_in_levels[Summary](
    summarize: Callable[..., Summary],
    merge: Callable[..., Summary],
    args: PyTree,
    options: PyTree,
    sizes: Sequence[int],
) -> Summary:
    """Summarize tiles of `sizes[0]` classes in one kernel, then tiles of their summaries."""
    *batch, class_count = broadcast_shapes(*(x.shape for x in jax.tree.leaves(args)))
    if not sizes or class_count < (size := sizes[0]):
        return xla.reduce_in_passes(summarize, merge, *args)
    tile_count, remainder = divmod(class_count, size)

    def split_classes(x: Array) -> list[Array] | Array:
        if x.shape[-1] == 1:
            return jnp.broadcast_to(x, (*batch, tile_count))
        slices = (x[..., i * tile_count : (i + 1) * tile_count] for i in range(size))
        return [jnp.broadcast_to(part, (*batch, tile_count)) for part in slices]

    program, summary_types = _trace_tile(summarize, args, size)
    inputs = [split_classes(x) for x in jax.tree.leaves(args)]
    outputs = lax.optimization_barrier(evaluate_program(program, inputs, _apply_equation))
    tiles = jax.tree.unflatten(jax.tree.structure(summary_types), outputs)
    summary = _reduce_in_levels(merge, merge, (tiles, *options), options, sizes[1:])
    if not remainder:
        return summary
    last = summarize(*lax.optimization_barrier(jax.tree.map(lambda x: x[..., -remainder:], args)))
    pairs = jax.tree.map(lambda *x: jnp.concatenate(jnp.broadcast_arrays(*x), -1), summary, last)
    return merge(pairs, *options)


def _apply_equation(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    """An operand is a scalar, an array with one entry a tile, or a list of those, one a class."""
    if (name := equation.primitive.name) in IDENTITIES:
        return operands
    if name in REDUCTIONS:
        return [reduce(REDUCTIONS[name], operands[0])]

    def bind(operands: list[Any]) -> Array:
        shape = max(map(jnp.shape, operands), key=len)
        arrays = [x if jnp.shape(x) == shape else lax.broadcast(x, shape) for x in operands]
        return bind_equation(equation, arrays)[0]

    if not (indices := range(max(len(x) if isinstance(x, list) else 0 for x in operands))):
        return [bind(operands)]
    return [[bind([x[i] if isinstance(x, list) else x for x in operands]) for i in indices]]
