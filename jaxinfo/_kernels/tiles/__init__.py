"""Reducing rows tile by tile, under XLA or Mosaic GPU. It is independent of any measure.

A reduction is a pair of functions. `summarize(*args)` reduces a tile to a pytree of per-row
arrays, keeping the last axis. `merge(summaries, *args)` reduces summaries that are stacked along
that axis to one of the same structure. A back end decides only what a tile is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import PyTree

from jaxinfo._kernels.loops.batches import map_over_batch
from jaxinfo._kernels.tiles import mosaic_gpu, unrolled, xla

# (summarize, merge, *args) -> the summary of entire rows
type ReduceTiles = Callable[..., Any]


def compute_row_statistics[Result](function: Callable[..., Result], *args: PyTree) -> Result:
    """`function(reduce_tiles, *args)`, with the `reduce_tiles` of the selected back end."""
    return map_over_batch(
        partial(function, xla.reduce_tiles),
        *args,
        on_accelerator=partial(function, unrolled.reduce_tiles),
        select_mosaic=lambda *args: (
            partial(function, mosaic_gpu.reduce_tiles) if mosaic_gpu.is_supported(args) else None
        ),
    )


def sum_tiles[Summary](summaries: Summary, *args: PyTree) -> Summary:
    """The `merge` of summaries that are sums."""
    return jax.tree.map(lambda x: x.sum(-1, keepdims=True), summaries)
