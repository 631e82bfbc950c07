"""Mosaic GPU kernels for Hopper, which keep whitened rows in registers and shared memory.

No load is masked. A tile that would cross the end of an axis is moved back, and what it repeats is
stored twice or given a weight of 0. A whitener has one matrix for each component.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels import backends
from jaxinfo._kernels.gaussian.mosaic_whitening import ColumnBlocks, ComponentGroup, PackedTransform
from jaxinfo._kernels.gaussian.tensor_cores import (
    MATRIX_LAYOUT,
    PART_COUNT,
    ROW_LAYOUT,
    WGMMA_ROWS,
    list_part_pairs,
    make_operand_buffer,
    make_zeros,
    store_parts,
    sum_products,
)
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform
from jaxinfo._kernels.mosaic_memory import Ref, load_array, store_array


class _Grid:
    """Each thread block takes one group of components and one chunk of the tiles of rows."""

    def __init__(self, row_count: int, tile_rows: int, group_count: int):
        self.row_count, self.tile_rows = row_count, tile_rows
        self.tile_count = pl.cdiv(row_count, tile_rows)
        chunk_tiles = pl.cdiv(self.tile_count * group_count, backends.GAUSSIAN_THREAD_BLOCKS)
        chunk_count = pl.cdiv(self.tile_count, min(chunk_tiles, backends.GAUSSIAN_MAX_CHUNK_TILES))
        # Groups vary fastest, so that they find their rows in the L2 cache.
        self.shape = chunk_count, group_count

    def launch(
        self, body: Callable[..., None], operands: Any, shapes: Any, **options: Any
    ) -> list[Array]:
        outputs = plgpu.kernel(
            body,
            out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
            grid=self.shape,
            grid_names=("chunk", "group"),
            **options,
        )(*operands)
        return cast_varying_like(list(outputs), operands)

    def loop_over_tiles[Carry](self, step: Callable[..., Carry], carry: Carry) -> Carry:
        """Call `step(index, span of rows, carry)` for each tile of this thread block."""
        chunk, chunk_count = lax.axis_index("chunk"), np.int32(self.shape[0])

        def run_step(count: Array, carry: Carry) -> Carry:
            index = chunk + count * chunk_count
            start = jnp.minimum(index * self.tile_rows, self.row_count - self.tile_rows)
            return step(index, pl.ds(start, self.tile_rows), carry)

        step_count = lax.div(self.tile_count - 1 - chunk, chunk_count) + 1
        return lax.fori_loop(np.int32(0), step_count, run_step, carry)


def _get_tile(transform: WhiteningTransform) -> backends.GaussianTile:
    if transform.whitener is None:
        return backends.GAUSSIAN_DIAGONAL_TILE
    tiles = backends.GAUSSIAN_TILES
    return tiles[min(dim for dim in tiles if dim >= transform.loc.shape[1])]


def _make_loop_zero(index: Array) -> Array:
    """0, as a function of a loop's `index`. Addresses hoisted out of the loop spill registers."""
    return index >> 30


def _load_weights(ref: Ref, width: int) -> Array:
    return lax.broadcast_in_dim(load_array(ref, ROW_LAYOUT), (ref.shape[0], width), (0,))


def compute_distances(
    transform: WhiteningTransform, rows: Float[Array, "rows dim"]
) -> Float[Array, "components rows"]:
    """The squared Mahalanobis distance of every row to every component."""
    component_count = len(transform.loc)
    tile_rows, max_width, group_size = _get_tile(transform)
    packed = PackedTransform(transform, max_width)
    group_count = pl.cdiv(component_count, group_size)
    group_size = pl.cdiv(component_count, group_count)
    grid = _Grid(len(rows), tile_rows, group_count)

    def gaussian_distances(*refs: Ref) -> None:
        rows_ref, loc_ref, factors_ref, output_ref, *scratch = refs
        first = jnp.minimum(lax.axis_index("group") * group_size, component_count - group_size)
        group = ComponentGroup(packed, (loc_ref, factors_ref, *scratch), first)

        def run_tile(index: Array, span: pl.Slice, _: None) -> None:
            tile = packed.columns.load(rows_ref.at[span])
            max_abs = functools.reduce(jnp.maximum, map(jnp.abs, tile)).max(1)

            @pl.loop(np.int32(0), np.int32(group_size))
            def run_component(offset: Array) -> None:
                blocks = group.whiten(tile, offset + _make_loop_zero(index))
                distances = functools.reduce(jnp.add, ((z * z).sum(1) for z in blocks))
                distances = jnp.where(max_abs == jnp.inf, max_abs, distances)
                store_array(output_ref.at[first + offset, span], distances)

        grid.loop_over_tiles(run_tile, None)

    return grid.launch(
        gaussian_distances,
        (packed.columns.pad_rows(rows), *packed.operands),
        [(component_count, len(rows))],
        scratch_types=packed.make_scratch(group_size),
        # No memory is both read and written by the kernel's own threads.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )[0]


def compute_row_gradient(
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> Float[Array, "rows dim"]:
    """The gradient in `rows` of Σ weights·distances/2."""
    tile_rows, max_width, _ = _get_tile(transform)
    packed, grid = PackedTransform(transform, max_width), _Grid(len(rows), tile_rows, 1)
    columns, width = packed.columns, packed.columns.width

    def gaussian_row_gradient(*refs: Ref) -> None:
        rows_ref, weights_ref, loc_ref, factors_ref, output_ref, *scratch = refs

        def run_tile(_: Array, span: pl.Slice, __: None) -> None:
            tile = columns.load(rows_ref.at[span])

            def add_component(component: Array, sums: list[Array]) -> list[Array]:
                weight = _load_weights(weights_ref.at[component, span], width)
                group = ComponentGroup(packed, (loc_ref, factors_ref, *scratch), component)
                sums, zero = list(sums), _make_loop_zero(component)
                for i, z in enumerate(group.whiten(tile, zero)):
                    for j, term in group.pull_back(weight * z, zero, i):
                        sums[j] += term
                return sums

            zeros = [make_zeros(block.shape) for block in tile]
            sums = lax.fori_loop(np.int32(0), np.int32(len(weights)), add_component, zeros)
            for j, block in enumerate(sums):
                store_array(output_ref.at[span, pl.ds(j * width, width)], block)

        grid.loop_over_tiles(run_tile, None)

    (gradient,) = grid.launch(
        gaussian_row_gradient,
        (columns.pad_rows(rows), weights, *packed.operands),
        [(len(rows), columns.padded_dim)],
        scratch_types=packed.make_scratch(1),
    )
    return columns.gather(gradient)


def compute_moments(
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> tuple[Float[Array, "components dim"], Float[Array, "components *matrix"]]:
    """Σ weight·z and Σ weight·z·zᵀ over the whitened rows z, or Σ weight·z² without a whitener."""
    tile_rows = backends.GAUSSIAN_MOMENT_ROWS
    packed, grid = PackedTransform(transform, WGMMA_ROWS), _Grid(len(rows), tile_rows, len(weights))
    columns, is_diagonal = packed.columns, packed.is_diagonal
    block_shape, product_shape = (tile_rows, columns.width), (WGMMA_ROWS, WGMMA_ROWS)
    # Each block of z, and of weight·z, takes this many buffers.
    stack_count = pl.cdiv(PART_COUNT * columns.width, WGMMA_ROWS)
    buffer = make_operand_buffer(columns.block_count * stack_count, tile_rows, WGMMA_ROWS)

    def gaussian_moments(*refs: Ref) -> None:
        rows_ref, weights_ref, loc_ref, factors_ref, first_ref, second_ref, *scratch = refs
        chunk, component = lax.axis_index("chunk"), lax.axis_index("group")
        group = ComponentGroup(packed, (loc_ref, factors_ref, *scratch[2:]), component)

        def add_tile(index: Array, span: pl.Slice, sums: list[list[Array]]) -> list[list[Array]]:
            (first, second), zero = map(list, sums), _make_loop_zero(index)
            weight = _load_weights(weights_ref.at[component, span], columns.width)
            offsets = plgpu.broadcasted_iota(jnp.int32, block_shape, 0, layout=MATRIX_LAYOUT)
            weight = jnp.where(offsets >= index * tile_rows - span.start, weight, np.float32(0))
            for i, z in enumerate(group.whiten(columns.load(rows_ref.at[span]), zero)):
                first[i] += (weighted := weight * z)
                if is_diagonal:
                    second[i] += weighted * z
                else:
                    store_parts(scratch[0], i * stack_count, weighted)
                    store_parts(scratch[1], i * stack_count, z)
            if is_diagonal:
                return [first, second]
            plgpu.commit_smem()
            for position, (i, j) in enumerate(packed.lower_blocks):
                left, right = zero + i * stack_count, zero + j * stack_count
                pairs = [
                    (scratch[0].at[left + a].T, scratch[1].at[right + b])
                    for a, b in list_part_pairs(stack_count)
                ]
                # The tensor cores truncate, so a sum over tiles in their accumulator would drift.
                second[position] += sum_products(product_shape, pairs)
            return [first, second]

        first = [make_zeros(block_shape)] * columns.block_count
        second = first if is_diagonal else [make_zeros(product_shape)] * len(packed.lower_blocks)
        first, second = grid.loop_over_tiles(add_tile, [first, second])
        for i, block in enumerate(first):
            store_array(first_ref.at[chunk, component, i], block.sum(0))
        for i, block in enumerate(second):
            store_array(second_ref.at[chunk, component, i], block.sum(0) if is_diagonal else block)

    def join_blocks(blocks: Array) -> Array:
        return columns.gather(blocks.reshape(len(blocks), -1))

    vector_shape = *grid.shape, columns.block_count, columns.width
    matrix_shape = *grid.shape, len(packed.lower_blocks), *product_shape
    first, second = grid.launch(
        gaussian_moments,
        (columns.pad_rows(rows), weights, *packed.operands),
        [vector_shape, vector_shape if is_diagonal else matrix_shape],
        scratch_types=() if is_diagonal else (buffer, buffer, *packed.make_scratch(1)),
    )
    first, second = join_blocks(first.sum(0)), second.sum(0)
    return first, join_blocks(second) if is_diagonal else _assemble_symmetric(second, columns)


def _assemble_symmetric(
    products: Float[Array, "components blocks 64 64"], columns: ColumnBlocks
) -> Float[Array, "components dim dim"]:
    """The symmetric matrix, given the products of the stacked parts of each lower block."""
    stack = WGMMA_ROWS // columns.width, columns.width
    blocks = products.reshape(*products.shape[:2], *stack, *stack).sum((2, 4))
    row, column = np.maximum.outer(*[columns.indices] * 2), np.minimum.outer(*[columns.indices] * 2)
    (i, row), (j, column) = divmod(row, columns.width), divmod(column, columns.width)
    return blocks[:, i * (i + 1) // 2 + j, row, column]
