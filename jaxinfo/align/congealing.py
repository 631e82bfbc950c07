"""Aligning a stack of images to one another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Numbers, Scalar, Shape
from jaxinfo._core.checks import check_choice, check_count, mask_invalid
from jaxinfo._core.pytrees.record import static
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.categorical import entropy_of_counts
from jaxinfo._solver.problem import Optimizer
from jaxinfo.align import warping
from jaxinfo.align.images import gaussian_blur, normalize_intensities, read_images
from jaxinfo.align.search import MAX_BINS, Level, ScaledCoordinates, minimize_coarse_to_fine
from jaxinfo.align.warping import TRANSFORMS, Positions, Transform
from jaxinfo.estimate.soft import MIN_BINS, compute_spline_weights

Stack = Float[Array, "images *space"]
StackParams = Float[Array, "images axes homogeneous"]

_MAX_POINTS = 1 << 12
_SIZE_TO_BLUR_RATIO = 12
_STRAIN_PENALTY = 0.02


class Congealing(NamedTuple):
    """The result of `congeal`.

    Attributes:
        matrix: for each image, maps a position in the common frame to its position in the image.
        aligned: the images in the common frame, padded by replicating their edges.
        entropy: the mean entropy of a pixel's values across the stack, in nats.
        converged: whether the optimization converged.
    """

    matrix: Float[Array, "images homogeneous homogeneous"]
    aligned: Stack
    entropy: Scalar
    converged: Bool[Array, ""]


@with_automatic_axes
def congeal(
    images: Numbers,
    *,
    transform: Transform = "affine",
    bins: int = 6,
    optimizer: Optimizer | None = None,
) -> Congealing:
    """Align a stack of images to one another, by congealing (Learned-Miller 2006).

    This minimizes the entropy of each pixel's values across the stack. The transforms average to
    the identity, so the stack can neither shrink nor drift. The pooled entropy of all pixels is
    subtracted, so moving content out of the frame does not lower the loss. The optimization is
    local, and the result has no gradient.

    Args:
        images: shape `(images, height, width)`, or volumes, all of one contrast.
        transform: "translation", "rigid" or "affine".
        bins: the number of bins in each pixel's smoothed histogram.
        optimizer: as for `register`.

    Returns:
        A `Congealing`.

    Raises:
        ValueError: If there are fewer than 2 images, or they are not grayscale with at least 8
            pixels on each axis.

    Example:
        >>> rows, columns = np.mgrid[:24, :24]
        >>> blobs = [np.exp(-((rows - row) ** 2 + (columns - 12) ** 2) / 20) for row in (10, 14)]
        >>> print(np.round(ji.align.congeal(blobs, transform="translation").matrix[:, 0, 2]))
        [-2.  2.]
    """
    check_choice(transform, "transform", TRANSFORMS)
    original, centered = read_images(images, "images", 1)
    count, *space = centered.shape
    if count < 2:
        raise ValueError("`images` must contain at least 2 images, along its first axis.")
    bins = check_count(bins, "bins", MIN_BINS, maximum=MAX_BINS)
    params, _, converged = minimize_coarse_to_fine(
        lambda params, blur: _build_level(centered, params, blur, transform, bins),
        np.zeros((count, len(space), len(space) + 1), centered.dtype),
        max(space) / _SIZE_TO_BLUR_RATIO,
        optimizer,
        centered,
    )
    return _build_result(original, centered, params, converged, transform, bins)


def _build_matrices(params: StackParams, transform: str, shape: Shape) -> Array:
    spacing = jnp.ones(len(shape), params.dtype)
    build = jax.vmap(lambda x: warping.build_index_matrix(x, transform, shape, shape, spacing))
    return build(params - params.mean(0))


def _compute_entropies(values: Float[Array, "images points"], bins: int) -> tuple[Scalar, Scalar]:
    """Return the mean per-pixel entropy across the stack, and the pooled entropy of all pixels."""
    histograms = compute_spline_weights(values, bins).sum(1).T
    histograms = jnp.concatenate([histograms, histograms.mean(0, keepdims=True)])
    histograms = jnp.where(histograms < 1e-15, 0, histograms)
    entropies = entropy_of_counts(histograms)
    return entropies[:-1].mean(), entropies[-1]


class _CongealingLevel(Level):
    positions: Positions
    images: Stack
    transform: str = static()
    bins: int = static()

    def loss(self, params: StackParams) -> Scalar:
        shape = self.images.shape[1:]
        matrices = _build_matrices(params, self.transform, shape)
        warped = jax.vmap(warping.transform_points, (0, None))(matrices, self.positions)
        values = jax.vmap(warping.sample_image)(self.images, warped)
        per_pixel, pooled = _compute_entropies(values, self.bins)
        # A quartic penalty: it only affects large deformations, such as shrinking an outlier image.
        strain = (params - params.mean(0))[..., :-1] * 12**0.5 / max(shape)
        strain = jnp.square(strain + strain.mT).sum((1, 2))
        penalty = _STRAIN_PENALTY * jnp.square(strain).mean() * (self.transform == "affine")
        # Blank images minimize the per-pixel entropy, but lower the pooled entropy just as much.
        return per_pixel - pooled + penalty

    @property
    def coordinate_system(self) -> ScaledCoordinates:
        # The curvature for each image is proportional to 1 / image count.
        return ScaledCoordinates(self.blur * len(self.images) ** 0.5)


@compiled("transform", "bins")
def _build_level(
    images: Stack, params: StackParams, blur: Array, transform: str, bins: int
) -> _CongealingLevel:
    shape = images.shape[1:]
    normalized = normalize_intensities(lax.stop_gradient(images))
    smooth = gaussian_blur(normalized, jnp.full(len(shape), blur))
    positions = warping.make_sample_points(
        shape, min(_MAX_POINTS, 2 * images[0].size), images.dtype
    )
    return _CongealingLevel(params, blur, positions, normalize_intensities(smooth), transform, bins)


@compiled("transform", "bins")
def _build_result(
    images: Stack, centered: Stack, params: StackParams, converged: Array, transform: str, bins: int
) -> Congealing:
    shape, is_valid = images.shape[1:], jnp.isfinite(images).all()
    matrices = mask_invalid(_build_matrices(params, transform, shape), is_valid)
    warp = jax.vmap(lambda x, matrix: warping.warp_image(x, matrix.astype(x.dtype), shape))
    values = warp(normalize_intensities(centered), matrices).reshape(len(images), -1)
    entropy = _compute_entropies(values, bins)[0]
    return Congealing(matrices, warp(images, matrices), entropy, converged & is_valid)
