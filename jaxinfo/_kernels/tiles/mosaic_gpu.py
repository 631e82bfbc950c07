"""The Mosaic GPU back end: a tile is a few rows of about a thousand classes, held in registers.

Each row of a tile belongs to one warp, so reductions need no shared memory, and a tile function
can read its tile several times at no cost in memory traffic.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxinfo._core.arrays import broadcast_shapes
from jaxinfo._core.tracing.sharding import count_devices
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels import backends
from jaxinfo._kernels.tiles import mosaic_lowering, xla
from jaxinfo._kernels.tiles.program import Program

_WARP_SIZE = 32
_TILE_ROWS = 4  # the warps of one Mosaic thread
_MAX_LOAD_BYTES = 16


def is_supported(args: PyTree) -> bool:
    """Whether these arrays, of one rank, are large, on one device and at most 32 bits wide."""
    leaves = jax.tree.leaves(args)
    *batch, class_count = shape = broadcast_shapes(*(x.shape for x in leaves))
    return (
        not any(map(jax.export.is_symbolic_dim, shape))
        and math.prod(batch) >= _TILE_ROWS
        and class_count >= min(backends.MOSAIC_TILE_SIZES)
        and math.prod(shape) >= backends.MOSAIC_MIN_ELEMENTS
        and all(x.dtype.itemsize <= 4 and (x.shape[-1] == 1 or x.shape == shape) for x in leaves)
        and count_devices(args) == 1
    )


def reduce_tiles[Summary](
    summarize: Callable[..., Summary], merge: Callable[..., Summary], *args: PyTree
) -> Summary:
    """Full tiles run in one kernel. The remaining classes are one more tile, under XLA."""
    leaves, structure = jax.tree.flatten(args)
    *batch, class_count = broadcast_shapes(*(x.shape for x in leaves))
    tile_size = _choose_tile_size(class_count)
    tile_types = [
        jax.ShapeDtypeStruct((_TILE_ROWS, min(x.shape[-1], tile_size)), x.dtype) for x in leaves
    ]
    program, summary_types = jax.make_jaxpr(summarize, return_shape=True)(
        *jax.tree.unflatten(structure, tile_types)
    )
    if not mosaic_lowering.can_lower(program):
        return xla.reduce_in_passes(summarize, merge, *args)

    def flatten_batch(x: Array) -> Array:
        if x.shape[-1] == 1:
            return jnp.broadcast_to(x, (*batch, 1)).ravel()
        return x.reshape(-1, class_count)

    outputs = _run_kernel(program, tile_size, [flatten_batch(x) for x in leaves])
    outputs = [x.T.reshape(*batch, -1) for x in outputs]
    if remainder := class_count % tile_size:
        last = jax.tree.leaves(summarize(*jax.tree.map(lambda x: x[..., -remainder:], args)))
        outputs = [jnp.concatenate(pair, -1) for pair in zip(outputs, last, strict=True)]
    return merge(jax.tree.unflatten(jax.tree.structure(summary_types), outputs), *args)


def _choose_tile_size(class_count: int) -> int:
    """The largest that leaves at most a 16th of the classes to XLA, or else the smallest."""
    sizes = backends.MOSAIC_TILE_SIZES
    return max((n for n in sizes if 16 * (class_count % n) <= class_count), default=min(sizes))


def _run_kernel(
    program: Program, tile_size: int, arrays: list[Array]
) -> list[Float[Array, "tiles rows"]]:
    """`program` on every full tile of `arrays`, which have shape (rows, classes) or (rows,)."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxinfo._kernels.mosaic_memory import load_array, store_array

    matrices = [x for x in arrays if x.ndim == 2]
    row_count, class_count = matrices[0].shape
    # A vector load must be aligned in every row.
    vector_size = math.gcd(_MAX_LOAD_BYTES // min(x.dtype.itemsize for x in matrices), class_count)
    tiling = plgpu.Tiling(((_TILE_ROWS, _WARP_SIZE * vector_size), (vector_size,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    tile_count = class_count // tile_size

    def run_tile(*refs: Any) -> None:
        # If the rows do not divide evenly, the last block overlaps the one before it.
        start = jnp.minimum(lax.axis_index("rows") * _TILE_ROWS, row_count - _TILE_ROWS)
        rows, tile = pl.ds(start, _TILE_ROWS), lax.axis_index("tile")
        classes = pl.ds(tile * tile_size, tile_size)
        inputs = [
            load_array(x.at[rows, classes], layout)
            if len(x.shape) == 2
            else load_array(x.at[rows], layout.reduce(1))
            for x in refs[: len(arrays)]
        ]
        results = mosaic_lowering.evaluate_tile(program, *inputs)
        for output, result in zip(refs[len(arrays) :], results, strict=True):
            store_array(output.at[tile, rows], result)

    outputs = plgpu.kernel(
        run_tile,
        out_type=[
            jax.ShapeDtypeStruct((tile_count, row_count), x.dtype) for x in program.out_avals
        ],
        # The last axis is CUDA's x. Any other is limited to 65,535 blocks.
        grid=(tile_count, pl.cdiv(row_count, _TILE_ROWS)),
        grid_names=("tile", "rows"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(*arrays)
    return cast_varying_like(list(outputs), arrays)
