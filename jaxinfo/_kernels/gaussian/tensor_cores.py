"""Float32 matrix products inside a Mosaic GPU kernel, as six bfloat16 products on Hopper."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxinfo._kernels.mosaic_memory import Ref

PART_COUNT = 3
WGMMA_ROWS = 64  # of one tensor-core instruction
MATRIX_LAYOUT = plgpu.Layout.WGMMA
ROW_LAYOUT, COLUMN_LAYOUT = MATRIX_LAYOUT.reduce(1), MATRIX_LAYOUT.reduce(0)


def split_bfloat16(x: Array) -> list[Array]:
    """Three bfloat16 arrays whose sum is `x`, the largest first. Truncation cannot overflow."""

    def truncate(x: Array) -> Array:
        bits = lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0xFFFF0000)
        return lax.bitcast_convert_type(bits, jnp.float32)

    high = truncate(x)
    middle = truncate(remainder := x - high)
    return [part.astype(jnp.bfloat16) for part in (high, middle, remainder - middle)]


def list_part_pairs(count: int) -> list[tuple[int, int]]:
    """The indices of the parts whose products matter in float32, the smallest product first."""
    return [(i, total - i) for total in reversed(range(count)) for i in range(total + 1)]


def sum_products(shape: tuple[int, ...], operands: Sequence[tuple[Array | Ref, Ref]]) -> Array:
    """The sum of the matrix products of the pairs in `operands`."""

    def accumulate(accumulator: Ref) -> Array:
        for left, right in operands:
            plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(accumulate, plgpu.ACC((shape[0], shape[1]), jnp.float32))


def make_operand_buffer(count: int, row_count: int, width: int) -> Any:
    """Shared memory for `count` bfloat16 matrices that the tensor cores read."""
    tiling = plgpu.TilingTransform((8, width))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(2 * width)  # type: ignore[abstract]
    return plgpu.SMEM((count, row_count, width), jnp.bfloat16, transforms=(tiling, swizzle))


def make_zeros(shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), MATRIX_LAYOUT)


def store_parts(buffers: Ref, start: int, block: Array) -> None:
    """Store the bfloat16 parts of `block` side by side, in buffers of `WGMMA_ROWS` columns."""
    parts, stack_size = split_bfloat16(block), WGMMA_ROWS // block.shape[1]
    parts += [make_zeros(block.shape, jnp.bfloat16)] * (-PART_COUNT % stack_size)
    for index, i in enumerate(range(0, len(parts), stack_size)):
        buffers[start + index] = jnp.concatenate(parts[i : i + stack_size], 1)
