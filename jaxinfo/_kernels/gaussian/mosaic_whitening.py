"""Loading and whitening one tile of rows inside a Mosaic GPU kernel.

A tile is a list of blocks of columns. The whitener is cut into square blocks of the same width, and
those above its diagonal are skipped.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxinfo._kernels.gaussian.tensor_cores import (
    COLUMN_LAYOUT,
    MATRIX_LAYOUT,
    PART_COUNT,
    list_part_pairs,
    make_operand_buffer,
    make_zeros,
    split_bfloat16,
    sum_products,
)
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform
from jaxinfo._kernels.mosaic_memory import Ref, load_array

_LOAD_COLUMNS = 8  # of the narrowest array in the WGMMA layout


class ColumnBlocks:
    """The columns of a row in registers: `block_count` blocks of `width`, padded with zeros."""

    def __init__(self, dim: int, max_width: int):
        self.dim, self.even_dim = dim, max(dim + dim % 2, _LOAD_COLUMNS)
        self.width = min(max_width, max(16, pl.next_power_of_2(dim)))
        self.block_count = pl.cdiv(dim, self.width)
        self.padded_dim = self.block_count * self.width
        # The last load is moved back, so the columns after `aligned` are at later indices.
        aligned = self.even_dim // _LOAD_COLUMNS * _LOAD_COLUMNS
        shift = -self.even_dim % _LOAD_COLUMNS
        self.indices = np.arange(dim) + shift * (np.arange(dim) >= aligned)

    def pad_rows(self, rows: Float[Array, "rows dim"]) -> Float[Array, "rows even_dim"]:
        """A thread loads two adjacent columns at once, so an odd `dim` costs a copy."""
        return jnp.pad(rows, ((0, 0), (0, self.even_dim - self.dim)))

    def scatter(self, x: Array) -> Array:
        """Move the last axis of `x` to the indices that `load` gives its columns."""
        if self.dim == self.padded_dim:
            return x
        sources = np.full(self.padded_dim, self.dim)
        sources[self.indices] = np.arange(self.dim)
        return jnp.take(x, sources, -1, mode="fill", fill_value=0)

    def gather(self, x: Array) -> Array:
        """The inverse of `scatter`."""
        return x if self.dim == self.padded_dim else x[..., self.indices]

    def load(self, ref: Ref) -> list[Array]:
        def load_columns(start: int, count: int) -> Array:
            if start >= self.even_dim:
                return make_zeros((ref.shape[0], count))
            return load_array(
                ref.at[:, pl.ds(min(start, self.even_dim - count), count)], MATRIX_LAYOUT
            )

        def load_block(start: int) -> Array:
            if start + self.width <= self.even_dim:
                return load_columns(start, self.width)
            starts = range(start, start + self.width, _LOAD_COLUMNS)
            return jnp.concatenate([load_columns(i, _LOAD_COLUMNS) for i in starts], 1)

        return [load_block(start) for start in range(0, self.padded_dim, self.width)]


class PackedTransform:
    """A transform as kernel operands: the means, and the inverse scales or the whitener's parts."""

    def __init__(self, transform: WhiteningTransform, max_width: int):
        loc, whitener, scale = transform
        self.columns = columns = ColumnBlocks(loc.shape[1], max_width)
        self.is_diagonal = whitener is None
        self.lower_blocks = [(i, j) for i in range(columns.block_count) for j in range(i + 1)]
        self.matrix_count = PART_COUNT * len(self.lower_blocks)  # of each component
        if whitener is None:
            factors = columns.scatter(1 / scale)
        else:
            shape = columns.block_count, columns.width
            transposed = columns.scatter(columns.scatter(whitener).mT).reshape(-1, *shape, *shape)
            blocks = jnp.stack([transposed[:, j, :, i] for i, j in self.lower_blocks], 1)
            factors = jnp.stack(split_bfloat16(blocks), 2).reshape(-1, *blocks.shape[2:])
        self.operands = columns.scatter(loc), factors

    def make_scratch(self, group_size: int) -> tuple[Any, ...]:
        """The shared memory for a `ComponentGroup` of this size."""
        if self.is_diagonal:
            return ()
        width = self.columns.width
        return make_operand_buffer(group_size * self.matrix_count, width, width), plgpu.Barrier()


class ComponentGroup:
    """The components from `first` on, whose whiteners are copied to shared memory.

    `refs` are those of `packed.operands` and then of `packed.make_scratch`.
    """

    def __init__(self, packed: PackedTransform, refs: Sequence[Ref], first: Array):
        self.packed, self.first = packed, first
        self.loc, self.factors, *scratch = refs
        if not packed.is_diagonal:
            self.matrices, barrier = scratch
            span = pl.ds(first * packed.matrix_count, self.matrices.shape[0])
            plgpu.copy_gmem_to_smem(self.factors.at[span], self.matrices, barrier)
            plgpu.barrier_wait(barrier)

    def _load_row(self, ref: Ref, offset: Array, i: int, shape: tuple[int, ...]) -> Array:
        row = load_array(ref.at[self.first + offset, pl.ds(i * shape[1], shape[1])], COLUMN_LAYOUT)
        return lax.broadcast_in_dim(row, shape, (1,))

    def _get_matrix(self, offset: Array, i: int, j: int, part: int) -> Ref:
        index = PART_COUNT * self.packed.lower_blocks.index((i, j)) + part
        return self.matrices.at[offset * self.packed.matrix_count + index]

    def whiten(self, tile: list[Array], offset: Array) -> Iterator[Array]:
        """Whiten by component `first + offset`, one block at a time to save registers."""
        parts = []
        for i, block in enumerate(tile):
            centered = block - self._load_row(self.loc, offset, i, block.shape)
            if self.packed.is_diagonal:
                yield centered * self._load_row(self.factors, offset, i, block.shape)
                continue
            parts.append(split_bfloat16(centered))
            pairs = [
                (parts[j][left], self._get_matrix(offset, i, j, right))
                for left, right in list_part_pairs(PART_COUNT)
                for j in range(i + 1)
            ]
            yield sum_products(block.shape, pairs)

    def pull_back(self, cotangent: Array, offset: Array, i: int) -> Iterator[tuple[int, Array]]:
        """From the cotangent of block `i` of `whiten`: indices and cotangents of input blocks."""
        if self.packed.is_diagonal:
            yield i, cotangent * self._load_row(self.factors, offset, i, cotangent.shape)
            return
        parts = split_bfloat16(cotangent)
        for j in range(i + 1):
            pairs = [
                (parts[left], self._get_matrix(offset, i, j, right).T)
                for left, right in list_part_pairs(PART_COUNT)
            ]
            yield j, sum_products(cotangent.shape, pairs)
