"""Split distributions and arrays that share batch axes into rows, and rebuild them by block."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import Shape, exceeds, pad_rank, upcast_half
from jaxinfo._core.tracing.sharding import flatten_leading, get_partition_specs, reshape_leading
from jaxinfo._kernels.backends import Platform, dispatch_by_platform
from jaxinfo._kernels.linear_loss.block_losses import map_loss
from jaxinfo._kernels.loops.blocks import Blocks, get_rows_per_block
from jaxinfo.distributions.base import Distribution


def is_distribution(node: Any) -> bool:
    return isinstance(node, Distribution)


class Rowwise:
    """`args` as arrays with one leading axis, over all the rows of `batch`.

    An array that is broadcast over some batch axes is not expanded: `rows` has indices into it.
    """

    def __init__(self, args: PyTree, batch: Shape):
        self.batch, self.count = batch, math.prod(batch)
        self.rows: list[Array] = []
        self.layer_inputs: list[tuple[Array, int]] = []  # each with its number of batch axes
        self._width, self._axes = 1, (None,) * len(batch)
        parts, self._structure = jax.tree.flatten(args, is_leaf=is_distribution)
        self._builders = [
            self._add_distribution(x) if is_distribution(x) else self._add_array(x, len(batch))
            for x in parts
        ]

    def _add_distribution(self, d: Distribution) -> Callable[[list[Array]], Distribution]:
        parts, build = d._split_rows()
        leaves, structure = jax.tree.flatten(parts)
        if d._layer_width:
            self._width = max(self._width, d._layer_width)
            self.layer_inputs.append((leaves[0], len(d.batch_shape)))
        getters = [self._add_array(leaf, len(d.batch_shape)) for leaf in leaves]
        return lambda block: build(jax.tree.unflatten(structure, [p(block) for p in getters]))

    def _add_array(self, x: Array, ndim: int) -> Callable[[list[Array]], Array]:
        leading_shape, event_shape, index = x.shape[:ndim], x.shape[ndim:], len(self.rows)
        axes = get_partition_specs(x, ndim)
        table = flatten_leading(x, ndim)
        if exceeds(math.prod(event_shape), self._width):
            self._width = math.prod(event_shape)
        if table.shape[0] == self.count:
            self.rows.append(table)
            self._axes = axes if any(axes) else self._axes
            return lambda block: block[index]
        if table.shape[0] == 1:
            return lambda block: table
        row_indices = jnp.arange(table.shape[0]).reshape(leading_shape)
        self.rows.append(jnp.broadcast_to(row_indices, self.batch).ravel())
        return lambda block: table[block[index]]

    def arguments(self, *block: Array) -> PyTree:
        """`args` for these rows, each with one batch axis."""

        def broadcast_rows(x: Array) -> Array:
            return jnp.broadcast_to(x, (block[0].shape[0], *x.shape[1:]))

        parts = (build(list(block)) for build in self._builders)
        broadcast = (
            x.map_batch(broadcast_rows) if isinstance(x, Distribution) else broadcast_rows(x)
            for x in parts
        )
        return jax.tree.unflatten(self._structure, broadcast)

    def find_bounded_rows(self) -> Bool[Array, " rows"]:
        """Whether each row's inputs to a layer are too small to overflow in its product."""
        is_bounded = jnp.ones(self.batch, bool)
        for hidden, ndim in self.layer_inputs:
            limit = math.sqrt(jnp.finfo(upcast_half(hidden).dtype).max)
            is_below_limit = (jnp.abs(upcast_half(hidden)) < limit).all(
                tuple(range(ndim, hidden.ndim))
            )
            is_bounded &= pad_rank(is_below_limit, len(self.batch))
        return flatten_leading(is_bounded, len(self.batch))

    def blocks(self, platform: Platform) -> Blocks:
        return Blocks.from_tree(
            self.rows, max(platform.min_layer_rows, get_rows_per_block(platform, self._width))
        )

    def with_batch_axes(self, results: PyTree) -> PyTree:
        return jax.tree.map(lambda x: reshape_leading(x, 1, self.batch, self._axes), results)

    def map(self, function: Callable[..., PyTree]) -> PyTree:
        """Compute `function(*args)` in blocks. Its results have one entry per row."""

        def on_block(*block: Array) -> PyTree:
            return function(*self.arguments(*block))

        run = partial(map_loss, function=on_block, rows=self.rows)
        return self.with_batch_axes(dispatch_by_platform(self.blocks, run))
