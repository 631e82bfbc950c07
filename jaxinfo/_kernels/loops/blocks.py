"""Loops over blocks of rows, which bound memory on every platform and can be differentiated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import exceeds, is_traced
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.tracing.sharding import count_row_shards
from jaxinfo._kernels.backends import Platform, dispatch_by_platform

_SAVEABLE_NAME = "jaxinfo_row_summary"


@dataclass(frozen=True)
class Blocks:
    """`row_count` rows in blocks of `size` rows a shard. The last may overlap its predecessor.

    Each block takes rows from all the shards, since a loop along a sharded axis would gather it.
    """

    row_count: int
    size: int
    shard_count: int = 1

    @classmethod
    def from_count(cls, row_count: int, max_size: int, shard_count: int = 1) -> "Blocks":
        """Divide `row_count` rows into the fewest equal blocks of at most `max_size` a shard."""
        if (count := cls(row_count, max_size, shard_count).count) > 1:
            return cls(row_count, -(-row_count // (shard_count * count)), shard_count)
        return cls(row_count, row_count)

    @classmethod
    def from_tree(cls, tree: PyTree, max_size: int) -> "Blocks":
        """Divide the leading axis of `tree` into blocks of at most `max_size` rows a device."""
        row_count = jax.tree.leaves(tree)[0].shape[0]
        if not exceeds(row_count, max_size):
            return cls(row_count, row_count)
        return cls.from_count(row_count, max_size, math.gcd(row_count, count_row_shards(tree)))

    @property
    def count(self) -> int:
        if self.row_count == self.size:
            return 1
        return -(-self.row_count // (self.shard_count * self.size))

    @property
    def _overlap(self) -> int:
        return self.count * self.size - self.row_count // self.shard_count

    def _split_shards(self, x: Array) -> Array:
        return x.reshape(self.shard_count, -1, *x.shape[1:])

    def split(self, x: Array, zero_overlap: bool = False) -> Array:
        """Add a leading axis of blocks. With `zero_overlap`, the repeats of a row are 0."""
        x, trailing_shape = self._split_shards(x), x.shape[1:]
        if self._overlap:
            end = (self.count - 1) * self.size
            overlap = x[:, end - self._overlap : end]
            overlap = jnp.zeros_like(overlap) if zero_overlap else overlap
            x = jnp.concatenate([x[:, :end], overlap, x[:, end:]], 1)
        x = x.reshape(self.shard_count, self.count, self.size, *trailing_shape).swapaxes(0, 1)
        return x.reshape(self.count, self.shard_count * self.size, *trailing_shape)

    def join(self, x: Array) -> Array:
        trailing_shape, end = x.shape[2:], (self.count - 1) * self.size
        x = x.reshape(self.count, self.shard_count, self.size, *trailing_shape).swapaxes(0, 1)
        x = x.reshape(self.shard_count, self.count * self.size, *trailing_shape)
        if self._overlap:
            x = jnp.concatenate([x[:, :end], x[:, end + self._overlap :]], 1)
        return x.reshape(self.row_count, *trailing_shape)

    def make_scan_inputs(self, rows: PyTree) -> tuple[PyTree, Partial]:
        """Arrays to scan over, and the function from one step of them to that block of `rows`."""
        split = jax.tree.map(self.split, rows)
        if not is_traced(rows):
            return split, Partial(lambda block: block)
        # Splitting copies the rows if blocks overlap, and under vmap. So values are read in place,
        # and only tangents are split.
        detached = jax.tree.map(self._split_shards, lax.stop_gradient(rows))

        def read(start: Array, source: Array, part: Array) -> Array:
            block = lax.dynamic_slice_in_dim(
                source, start, self.size, 1, allow_negative_indices=False
            ).reshape(part.shape)
            return (
                with_tangent_of(block, part) if jnp.issubdtype(part.dtype, jnp.floating) else block
            )

        starts = jnp.arange(self.count) * self.size  # an out-of-bounds slice is clamped
        return (starts, split), Partial(
            lambda detached, step: jax.tree.map(partial(read, step[0]), detached, step[1]), detached
        )


def get_rows_per_block(platform: Platform, width: int) -> int:
    return platform.block_elements // width or 1


def scan_blocks(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, blocks: PyTree
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, or a Python loop in an eager call, so that a repeated call compiles nothing."""
    count = len(jax.tree.leaves(blocks)[0])
    if count > 1 and is_traced((carry, blocks)):
        return lax.scan(step, carry, blocks)
    results = []
    for index in range(count):
        carry, result = step(carry, jax.tree.map(lambda x, index=index: x[index], blocks))
        results.append(result)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *results)


def mark_saveable(x: Array) -> Array:
    """Mark a small result that `map_blocks` saves for the gradient, which avoids a pass."""
    return checkpoint_name(x, _SAVEABLE_NAME)


def map_blocks[Result](
    blocks: Blocks, function: Callable[[PyTree], Result], rows: PyTree
) -> Result:
    """`function(rows)`, block by block. Reverse mode rematerializes each block."""
    if blocks.count == 1:
        return function(rows)
    policy = jax.checkpoint_policies.save_only_these_names(_SAVEABLE_NAME)
    steps, read = blocks.make_scan_inputs(rows)
    recomputed = jax.checkpoint(lambda step: function(read(step)), prevent_cse=False, policy=policy)
    results = scan_blocks(lambda _, step: (None, recomputed(step)), None, steps)[1]
    return jax.tree.map(blocks.join, results)


def map_rows[Result](function: Callable[[PyTree], Result], rows: PyTree, width: int) -> Result:
    """`function(rows)`, which works on `width` elements for each row, block by block."""
    return dispatch_by_platform(
        lambda platform: Blocks.from_tree(rows, get_rows_per_block(platform, width)),
        lambda blocks, rows: map_blocks(blocks, function, rows),
        rows,
    )


def sum_rows[Result](
    function: Callable[[PyTree, Array], Result], rows: PyTree, weights: Array, width: int
) -> Result:
    """`function(rows, weights)`, a weighted sum over rows, added up block by block."""

    def choose(platform: Platform) -> tuple[Blocks, int]:
        # Half-size blocks, a few at a time, keep a CPU's threads busy between products.
        blocks = Blocks.from_tree((rows, weights), get_rows_per_block(platform, 2 * width))
        return blocks, 1 if platform.is_accelerator or blocks.count == 1 else 4

    def run(choice: tuple[Blocks, int], rows: PyTree, weights: Array) -> Result:
        blocks, unroll = choice
        if blocks.count == 1:
            return function(rows, weights)
        steps, read = blocks.make_scan_inputs(rows)
        body = jax.checkpoint(lambda _, step: (None, function(read(step[0]), step[1])))
        split = steps, blocks.split(weights, zero_overlap=True)
        # Summing at the end is pairwise; a running total would drift in float32.
        return jax.tree.map(lambda x: x.sum(axis=0), lax.scan(body, None, split, unroll=unroll)[1])

    return dispatch_by_platform(choose, run, rows, weights)
