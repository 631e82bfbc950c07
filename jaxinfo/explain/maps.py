"""Converting attributions to a heatmap over an image or a token sequence."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Shape, as_float, einsum, is_nested_list, upcast_half
from jaxinfo._core.checks import check_count
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo.explain.saliency import Saliency

_MAX_PIXELS = 1 << 30
_MARGIN = math.log(2)  # the log-ratio by which one choice of channel axis must beat the other


@with_automatic_axes
def heatmap(
    attribution: Any, shape: Sequence[int], *, channel_axis: int | None = None
) -> Float[Array, "*shape"]:
    """Sum the channels and resize linearly, preserving the total. The unit is nats per pixel.

    Args:
        attribution: an array with the rank of `shape`, or with channels too; a `Saliency`; or a
            dict or list of those, as from `layer_saliency`, whose maps are averaged.
        shape: such as `(height, width)` or `(tokens,)`, with no channels.
        channel_axis: the axis of the channels. By default it is the last or the first, whichever
            leaves axes in the proportions of `shape`.

    Returns:
        An array of this `shape`, with the sum of `attribution`.

    Raises:
        ValueError: If `channel_axis` is None, and the shapes do not determine it.

    Example:
        >>> print(ji.explain.heatmap(np.ones((1, 1, 8)), (2, 2)))
        [[2. 2.]
         [2. 2.]]
    """
    size = tuple(check_count(side, "shape", maximum=_MAX_PIXELS) for side in shape)
    if math.prod(size) > _MAX_PIXELS:
        raise ValueError(f"`shape` must have at most {_MAX_PIXELS:,} pixels, not {size}.")
    if isinstance(attribution, Saliency):
        return heatmap(attribution.attribution, size, channel_axis=channel_axis)
    if isinstance(attribution, Mapping):
        attribution = list(attribution.values())
    if isinstance(attribution, list | tuple) and not is_nested_list(attribution):
        return jnp.stack([heatmap(x, size, channel_axis=channel_axis) for x in attribution]).mean(0)
    values = as_float(attribution, "attribution")
    if values.ndim - len(size) not in (0, 1) or not values.size:
        raise ValueError(
            f"`attribution` has shape {values.shape}, but must have the axes of {size} and at most "
            "one more, for channels. Use jax.vmap for a batch."
        )
    if channel_axis is None and values.ndim > len(size):
        channel_axis = _infer_channel_axis(values.shape, size)
    return _resize_map(values, size, channel_axis)


def _infer_channel_axis(feature_shape: Shape, shape: Shape) -> int:
    """Return -1 or 0: the axis without which `feature_shape` best matches `shape`, downsampled."""

    def measure_mismatch(cells: Shape) -> float:
        log_strides = np.log(np.divide(shape, cells))
        if len(shape) > 1:
            return float(np.ptp(log_strides))  # the distortion of the aspect ratio
        return 0 if cells == shape else _MARGIN if log_strides[0] > 0 else 2 * _MARGIN

    if len(shape) == 1 and feature_shape[0] == shape[0]:
        return -1  # (tokens, features), also if there are as many features as tokens
    mismatches = {-1: measure_mismatch(feature_shape[:-1]), 0: measure_mismatch(feature_shape[1:])}
    best, other = sorted(mismatches.values())
    if best == 0 < other or other >= best + _MARGIN or math.prod(feature_shape) == 1:
        return min(mismatches, key=mismatches.__getitem__)
    raise ValueError(
        f"`attribution` has shape {feature_shape}, whose channels could be first or last for a map "
        f"of shape {shape}. Call `heatmap` with channel_axis=-1 or channel_axis=0."
    )


@compiled("shape", "channel_axis")
def _resize_map(values: Array, shape: Shape, channel_axis: int | None) -> Array:
    values = (
        upcast_half(values).sum(channel_axis) if values.ndim > len(shape) else upcast_half(values)
    )
    for side in shape:
        cells = len(values)
        if cells == side:
            values = jnp.moveaxis(values, 0, -1)
            continue
        kernel = jax.image.resize(jnp.eye(cells, dtype=values.dtype), (cells, side), "linear")
        values = einsum("i...,ij->...j", values, kernel / kernel.sum(1, keepdims=True))
    return values
