"""A contrast-invariant score of how well the edges of two images agree."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Scalar, get_last_axes
from jaxinfo.align.images import Image, gaussian_blur

_BLUR = 1.0
_MAX_SEARCH_PIXELS = 1 << 14
_MIN_OVERLAP = 1 / 3
_MIN_PEAK_RATIO = 1.25  # correct alignments of noisy photos measured over 1.3, a checkerboard 1.1


class BestShift(NamedTuple):
    """The translation that maximizes the edge agreement of two images."""

    shift: Float[Array, " axes"]  # from an index of the first image to one of the second
    score: Scalar  # the agreement, times the square root of the overlap fraction
    is_distinct: Bool[Array, ""]  # whether it clearly exceeds every other local maximum


def _compute_orientations(image: Image) -> Float[Array, "axes axes *space"]:
    """Return the traceless outer product of each gradient's direction, damped where it is weak."""
    blurred = gaussian_blur(image, jnp.full(image.ndim, _BLUR, image.dtype))
    gradients = jnp.stack(jnp.gradient(blurred))
    squares = jnp.square(gradients).sum(0)
    identity = jnp.eye(image.ndim, dtype=image.dtype).reshape(2 * (image.ndim,) + image.ndim * (1,))
    outer = gradients[:, None] * gradients - identity * squares / image.ndim
    return outer / (squares + squares.mean() + 1e-30)


def compute_edge_agreement(first: Image, second: Image, weights: Image) -> Scalar:
    """Return the weighted correlation of edge orientations: 0 if unrelated, 1 if identical."""
    a, b = _compute_orientations(first), _compute_orientations(second)
    weights = lax.stop_gradient(weights)
    return (weights * a * b).sum() * lax.rsqrt((weights * a * a).sum() * (weights * b * b).sum())


def find_best_shift(
    first: Array, first_mask: Array, second: Array, second_mask: Array
) -> BestShift:
    """Evaluate `compute_edge_agreement` at every translation of downsampled copies, by FFT."""
    ndim, axes = first.ndim, get_last_axes(first.ndim)
    stride = math.ceil((max(first.size, second.size) / _MAX_SEARCH_PIXELS) ** (1 / ndim))
    strides = tuple(np.minimum(stride, np.minimum(first.shape, second.shape) // 4).tolist())

    def downsample(image: Array) -> Array:
        return lax.reduce_window(image, 0.0, lax.add, strides, strides, "VALID") / math.prod(
            strides
        )

    first, first_mask, second, second_mask = map(
        downsample, (first, first_mask, second, second_mask)
    )
    shape = tuple(np.add(first.shape, second.shape).tolist())

    def transform(image: Array, mask: Array) -> Array:
        tensors = _compute_orientations(image).reshape(-1, *image.shape)
        channels = jnp.concatenate(
            [jnp.stack([jnp.ones_like(image), (tensors**2).sum(0)]), tensors]
        )
        return jnp.fft.rfftn(channels * mask, shape, axes)

    a, b = transform(first, first_mask).conj(), transform(second, second_mask)
    spectra = jnp.stack([a[0] * b[0], a[1] * b[0], a[0] * b[1], (a[2:] * b[2:]).sum(0)])
    overlap, *energies, product = jnp.roll(jnp.fft.irfftn(spectra, shape, axes), first.shape, axes)
    fraction = overlap / jnp.minimum(first_mask.sum(), second_mask.sum())
    # A floor on the energies keeps a blank overlap from amplifying the FFT's rounding error.
    norm = math.prod(jnp.sqrt(jnp.maximum(x, 0.01 * x.max())) for x in energies)
    scores = jnp.where(fraction > _MIN_OVERLAP, product / norm * jnp.sqrt(fraction), 0)
    local_max = lax.reduce_window(scores, -jnp.inf, lax.max, (5,) * ndim, (1,) * ndim, "SAME")
    (score, runner_up), indices = lax.top_k(jnp.where(scores >= local_max, scores, 0).ravel(), 2)
    index = jnp.stack(jnp.unravel_index(indices[0], shape))
    shift = (index - np.array(first.shape)) * np.array(strides)
    return BestShift(shift.astype(scores.dtype), score, score > _MIN_PEAK_RATIO * runner_up)
