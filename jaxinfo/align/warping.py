"""Affine maps of images.

The barriers end each stage of a warp. Without them, XLA's CPU back end repeats all the earlier
stages in every gather, in loops that it does not vectorize.
"""

from itertools import batched
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Shape, matmul, take_in_bounds
from jaxinfo.align.images import Image

Matrix = Float[Array, "homogeneous homogeneous"]
Positions = Float[Array, "axes points"]
PerPoint = Float[Array, " points"]
Coordinates = Positions | list[PerPoint]
Transform = Literal["translation", "rigid", "affine"]

TRANSFORMS = get_args(Transform)


def make_sample_points(shape: Shape, count: int, dtype: Any, first: int = 0) -> Positions:
    """Return low-discrepancy points off the pixel grid, so that no integer shift is favored.

    They are the terms of one sequence from index `first`. Any contiguous range is evenly spread.
    """
    ratio = {2: 1.324717957244746, 3: 1.220744084605759}[len(shape)]  # the root of xᵈ⁺¹ = x + 1
    unit = (
        0.5 + np.arange(first, first + count) / ratio ** np.arange(1, len(shape) + 1)[:, None]
    ) % 1
    return (unit[:, np.argsort(unit[0])] * (np.array(shape)[:, None] - 1)).astype(dtype)


def sample_image(image: Image, coordinates: Coordinates) -> PerPoint:
    """Interpolate linearly, replicating the edge. Each axis of `image` has at least 2 pixels."""
    index, fractions = jnp.int32(0), []
    for x, length in zip(coordinates, image.shape, strict=True):
        x = clip_by_select(x, length - 1)
        low = jnp.minimum(x.astype(np.int32), length - 2)
        index = index * length + low
        fractions.append(x - low.astype(x.dtype))
    index, fractions = lax.optimization_barrier((index, fractions))
    offsets = np.ravel_multi_index(np.indices((2,) * image.ndim), image.shape).ravel().tolist()
    corners = [take_in_bounds(image.ravel(), index + offset) for offset in offsets]
    for t in reversed(fractions):
        corners = [(1 - t) * a + t * b for a, b in batched(corners, 2)]
    return lax.optimization_barrier(corners[0])


def clip_by_select(x: PerPoint, maximum: float) -> PerPoint:
    """Clip to [0, `maximum`]. The derivative of `jnp.clip` handles ties, which is much slower."""
    return jnp.where(x < 0, 0, jnp.where(x > maximum, maximum, x))


def transform_points(matrix: Matrix, coordinates: Coordinates) -> Coordinates:
    return lax.optimization_barrier(
        [sum(map(jnp.multiply, row[:-1], coordinates), row[-1]) for row in matrix[:-1]]
    )


def warp_image(image: Image, matrix: Matrix, shape: Shape) -> Image:
    """Sample `image` at `matrix` times each index of `shape`, replicating its edge."""
    grid = jnp.indices(shape, image.dtype).reshape(len(shape), -1)
    return sample_image(image, transform_points(matrix, grid)).reshape(shape)


def build_index_matrix(
    params: Float[Array, "axes homogeneous"],
    transform: str,
    source: Shape,
    target: Shape,
    spacing: Array,
) -> Matrix:
    """Return the map from indices of `source` to those of `target`. Zeros align their centers.

    Each entry of `params` displaces a typical point by about that many of the smallest pixels.
    """
    sizes = jnp.asarray(source, params.dtype) * spacing
    generator = params[:, :-1] * 12**0.5 / jnp.sqrt(jnp.square(sizes).mean())
    generator = {"translation": 0 * generator, "rigid": (generator - generator.T) / 2}.get(
        transform, generator
    )
    # The matrix exponential by scaling and squaring: never singular, and a rotation if skew.
    identity, scaled = jnp.eye(len(source), dtype=params.dtype), generator / 64
    expm1 = matmul(
        scaled, identity + matmul(scaled / 2, identity + matmul(scaled / 3, identity + scaled / 4))
    )
    expm1 = lax.fori_loop(0, 6, lambda _, c: 2 * c + matmul(c, c), expm1)
    linear = identity + expm1 * spacing / spacing[:, None]
    start, end = ((jnp.asarray(shape, params.dtype) - 1) / 2 for shape in (source, target))
    offset = end - matmul(linear, start) + params[:, -1] / spacing
    last = jnp.eye(len(source) + 1, dtype=params.dtype)[-1:]
    return jnp.concatenate([jnp.concatenate([linear, offset[:, None]], 1), last])
