"""Registering two images by their mutual information."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, Scalar, Shape, is_traced
from jaxinfo._core.checks import check_choice, check_count, mask_invalid, warn_unconverged
from jaxinfo._core.pytrees.record import static
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled, preserve_jvp_rules
from jaxinfo._kernels.loops.items import sum_weighted_nodes
from jaxinfo._solver.problem import Index, Optimizer
from jaxinfo.align import warping
from jaxinfo.align.agreement import compute_edge_agreement, find_best_shift
from jaxinfo.align.images import (
    Image,
    gaussian_blur,
    get_interior_mask,
    normalize_intensities,
    read_images,
)
from jaxinfo.align.search import FINEST_BLUR, MAX_BINS, Level, minimize_coarse_to_fine
from jaxinfo.align.warping import TRANSFORMS, Coordinates, Matrix, PerPoint, Transform
from jaxinfo.estimate.soft import (
    MIN_BINS,
    Histogram,
    compute_histogram_information,
    compute_soft_histogram,
    interpolate_table,
)

_MAX_POINTS = 1 << 17
_POINTS_PER_SET = 1 << 12
_MIN_AGREEMENT = 0.3  # on noisy photos, over 0.5 if aligned correctly and under 0.2 if not
_SIZE_TO_BLUR_RATIO = 40  # the image size over the blur width at the coarsest level


class Registration(NamedTuple):
    """The result of `register`.

    Attributes:
        matrix: maps an index (row, column, 1) of `fixed` to its position in `moving`, as
            `scipy.ndimage.affine_transform(moving, matrix)` expects.
        aligned: `moving` on the grid of `fixed`, padded by replicating its edge.
        mutual_information: in nats, at the finest level. Near 0, the images did not match.
        converged: whether the optimization converged to a transform under which the images' edges
            agree, and agree clearly better than after any further shift.
    """

    matrix: Matrix
    aligned: Image
    mutual_information: Scalar
    converged: Bool[Array, ""]


class _MaskedImage(NamedTuple):
    image: Image
    mask: Image  # 1 for the pixels to use


@with_automatic_axes
def register(
    fixed: Numbers,
    moving: Numbers,
    *,
    transform: Transform = "rigid",
    spacing: Numbers = 1.0,
    bins: int = 32,
    optimizer: Optimizer | None = None,
    fixed_mask: Numbers | None = None,
    moving_mask: Numbers | None = None,
) -> Registration:
    """Align `moving` to `fixed`, by maximizing their mutual information.

    The images may differ in contrast and in size. The search starts from the translation under
    which their edges agree best, or from aligned centers if that peak is not distinct. From there
    it is local and coarse-to-fine. The result has no gradient.

    Args:
        fixed: a grayscale image or a volume.
        moving: another with as many axes.
        transform: "translation", "rigid" or "affine".
        spacing: the length of a pixel along each axis, the same in both.
        bins: along each axis of the joint histogram.
        optimizer: an optax optimizer to use in place of BFGS. Its steps are scaled to the current
            blur, so a learning rate of 0.05 works for any image.
        fixed_mask: true for the pixels of `fixed` to use. A blank border that is identical in both
            images is ignored even without a mask.
        moving_mask: likewise for `moving`.

    Returns:
        A `Registration`. An eager call warns if it did not converge.

    Raises:
        ValueError: If an image is constant, is not grayscale with at least 8 pixels on each axis,
            or does not match the other in rank or its mask in shape.

    Example:
        >>> rows, columns = np.mgrid[:48, :48]
        >>> blob = lambda row: np.exp(-((rows - row) ** 2 + 2 * (columns - 20) ** 2) / 90)
        >>> result = ji.align.register(blob(22), -blob(25), transform="translation")
        >>> print(f"{result.matrix[0, 2]:.1f}")
        3.0
    """
    check_choice(transform, "transform", TRANSFORMS)
    _, first = read_images(fixed, "fixed", 0)
    original, second = read_images(moving, "moving", 0)
    lengths = constraints.positive.read(spacing, "spacing", first.dtype)
    if first.ndim != second.ndim or lengths.shape not in ((), (first.ndim,)):
        raise ValueError(
            f"`fixed` has {first.ndim} axes, so `moving` and `spacing` must have as many, but "
            f"their shapes are {second.shape} and {lengths.shape}."
        )
    for name, image in (("fixed", first), ("moving", second)):
        if not is_traced(image) and not np.ptp(image):
            raise ValueError(f"`{name}` is constant, so there is nothing to align.")
    bins = check_count(bins, "bins", MIN_BINS, maximum=MAX_BINS)
    masks = (
        _read_mask(fixed_mask, "fixed_mask", first),
        _read_mask(moving_mask, "moving_mask", second),
    )
    pair, lengths, is_valid = inputs = _prepare_images(first, second, masks, lengths)
    params, loss, converged = minimize_coarse_to_fine(
        lambda params, blur: _build_level(pair, lengths, params, blur, transform, bins),
        _choose_start(pair, lengths),
        max(first.shape) / _SIZE_TO_BLUR_RATIO,
        optimizer,
        inputs,
    )
    matrix, aligned = _apply_transform(
        original, mask_invalid(params, is_valid), lengths, transform, first.shape
    )
    is_matched = _check_match(pair, matrix)
    if not is_traced(is_matched) and converged and not is_matched:
        warn_unconverged(
            "The edges of the images do not line up under the best transform, or line up equally "
            "well after a further shift. The images may be unrelated or periodic, need another "
            "`transform`, or be too far apart for a local search."
        )
    return Registration(
        matrix, aligned, mask_invalid(-loss, is_valid), converged & is_valid & is_matched
    )


def _read_mask(mask: Numbers | None, name: str, image: Image) -> Array | None:
    if mask is None:
        return None
    array = constraints.probability.read(mask, name, image.dtype)
    if array.shape != image.shape or not (is_traced(array) or np.any(array)):
        raise ValueError(
            f"`{name}` must have its image's shape, {image.shape}, and be true somewhere."
        )
    return array.astype(image.dtype)


@compiled()
def _prepare_images(
    fixed: Image, moving: Image, masks: tuple[Array | None, ...], spacing: Array
) -> tuple[list[_MaskedImage], Array, Array]:
    images, masks, spacing = lax.stop_gradient(
        ((fixed, moving.astype(fixed.dtype)), masks, spacing)
    )
    is_valid = constraints.positive.is_satisfied(spacing).all()
    for image in images:
        is_valid &= jnp.isfinite(image).all() & (jnp.ptp(image) > 0)
    interiors = [jnp.ones_like(image) for image in images]
    if fixed.shape == moving.shape:  # a shared border would bias the result toward the identity
        inside, other = map(get_interior_mask, images)
        varies = fixed.max(where=inside, initial=-jnp.inf) > fixed.min(
            where=inside, initial=jnp.inf
        )
        interiors = [jnp.where((inside == other).all() & varies, inside, interiors[0])] * 2
    pair = []
    for image, interior, user_mask in zip(images, interiors, masks, strict=True):
        mask = interior if user_mask is None else interior * user_mask.astype(interior.dtype)
        filled = jnp.where(mask > 0, image, image.mean(where=mask > 0))
        pair.append(_MaskedImage(normalize_intensities(filled), mask))
    spacing = jnp.broadcast_to(spacing / spacing.min(), fixed.ndim).astype(fixed.dtype)
    return pair, spacing, is_valid


def _blur_masked(masked: _MaskedImage, widths: Array) -> _MaskedImage:
    """Blur within the mask, and taper the mask near its edge, where the blur is one-sided."""
    image, coverage = gaussian_blur(jnp.stack([masked.image * masked.mask, masked.mask]), widths)
    image = jnp.where(coverage > 1e-3, image / coverage, masked.image)
    return _MaskedImage(normalize_intensities(image), jnp.square(jnp.maximum(2 * coverage - 1, 0)))


@compiled()
def _choose_start(pair: list[_MaskedImage], spacing: Array) -> Float[Array, "axes homogeneous"]:
    """Return the best translation's parameters if it is distinct, or else align the centers."""
    fixed, moving = pair
    best = find_best_shift(*fixed, *moving)
    is_distinct = (best.score > _MIN_AGREEMENT) & best.is_distinct
    centered = (np.subtract(moving.image.shape, fixed.image.shape) / 2).astype(spacing.dtype)
    translation = jnp.where(is_distinct, (best.shift - centered) * spacing, 0)
    return jnp.pad(translation[:, None], ((0, 0), (fixed.image.ndim, 0)))


@compiled()
def _check_match(pair: list[_MaskedImage], matrix: Matrix) -> Bool[Array, ""]:
    """Return True if the edges agree under `matrix`, clearly better than after any shift."""
    fixed, moving = pair
    shape, inner = fixed.image.shape, (slice(1, -1),) * fixed.image.ndim
    mask = warping.warp_image(jnp.pad(moving.mask[inner], 1), matrix, shape)
    aligned = warping.warp_image(moving.image, matrix, shape)
    agreement = compute_edge_agreement(fixed.image, aligned, mask * fixed.mask)
    best = find_best_shift(*fixed, aligned, mask)
    is_at_peak = (jnp.abs(best.shift) <= 1 + np.array(shape) // 20).all()
    return (agreement > _MIN_AGREEMENT) & is_at_peak & best.is_distinct


class _RegistrationLevel(Level):
    """The negative MI at sample points. Each set covers the image; coarse levels use fewer."""

    positions: Float[Array, "sets axes points"]
    values: Float[Array, "sets points"]  # of the fixed image
    weights: Float[Array, "sets points"]
    tapers: Float[Array, "sets points"]
    set_count: Scalar
    moving: _MaskedImage
    spacing: Float[Array, " axes"]
    transform: str = static()
    shape: Shape = static()
    bins: int = static()

    def loss(self, params: Array) -> Scalar:
        shape = self.moving.image.shape
        matrix = warping.build_index_matrix(params, self.transform, self.shape, shape, self.spacing)
        return preserve_jvp_rules(_compute_level_loss)(self, matrix)

    def compute_loss_and_gradient(self, matrix: Matrix) -> tuple[Scalar, Matrix]:
        """The gradient reads 16 cells of the histogram's gradient a point, and stores nothing."""

        def compute_histogram(index: Index) -> tuple[Histogram, Scalar]:
            values, weights, overlap = self._sample_moving(matrix, index)
            return compute_soft_histogram(self.values[index], values, weights, self.bins), overlap

        loss, (table_gradient, overlap_gradient) = jax.value_and_grad(self._compute_loss, (0, 1))(
            *self._average_over_sets(compute_histogram)
        )

        def compute_linearized_loss(matrix: Matrix, index: Index) -> Scalar:
            values, weights, overlap = self._sample_moving(matrix, index)
            scores = interpolate_table(table_gradient, self.values[index], values)
            return (weights * scores).sum() + overlap_gradient * overlap

        return loss, self._average_over_sets(partial(jax.grad(compute_linearized_loss), matrix))

    def _sample_moving(self, matrix: Matrix, index: Index) -> tuple[PerPoint, PerPoint, Scalar]:
        """Return the values and weights at the points of one set, and the fraction of overlap."""
        points = warping.transform_points(matrix, self.positions[index])
        overlap = self.tapers[index] * _compute_taper(
            points, self.moving.image.shape, self.blur / self.spacing
        )
        values, mask_values = (warping.sample_image(x, points) for x in self.moving)
        return values, overlap * mask_values * self.weights[index], overlap.mean()

    def _average_over_sets(self, function: Callable[[Index], PyTree]) -> PyTree:
        sets = jnp.arange(len(self.values), dtype=self.values.dtype)
        weights = (sets < self.set_count) / self.set_count
        return sum_weighted_nodes(
            lambda x: function(x.astype(np.int32)), sets, weights, self.set_count.astype(np.int32)
        )

    def _compute_loss(self, table: Histogram, overlap: Scalar) -> Scalar:
        # A small overlap has a high MI by chance, so one below a third is down-weighted.
        size_ratio = max(1, math.prod(self.shape) / self.moving.image.size)
        return -compute_histogram_information(table) * jnp.minimum(3 * overlap * size_ratio, 1)


@jax.custom_jvp
def _compute_level_loss(level: _RegistrationLevel, matrix: Matrix) -> Scalar:
    return level.compute_loss_and_gradient(matrix)[0]


@_compute_level_loss.defjvp
def _(primals: tuple[_RegistrationLevel, Matrix], tangents: PyTree) -> tuple[Scalar, Scalar]:
    level, matrix = primals
    loss, gradient = level.compute_loss_and_gradient(matrix)
    return loss, (gradient * tangents[1]).sum()


def _compute_taper(points: Coordinates, shape: Shape, blur_widths: Array) -> PerPoint:
    """Return a smoothstep weight: 0 at the edge, where the blur is one-sided, and 1 inside."""
    factors = []
    for x, length, width in zip(points, shape, blur_widths, strict=True):
        distance = jnp.where(2 * x < length - 1, x, length - 1 - x)
        ramp = warping.clip_by_select(distance * (1 / jnp.minimum(2 * width, (length - 1) / 8)), 1)
        factors.append(ramp * ramp * (3 - 2 * ramp))
    return lax.optimization_barrier(reduce(jnp.multiply, factors))


@compiled("transform", "bins")
def _build_level(
    pair: list[_MaskedImage],
    spacing: Array,
    params: Array,
    blur: Array,
    transform: str,
    bins: int,
) -> _RegistrationLevel:
    fixed = pair[0].image
    min_sets, max_sets = (
        -(-min(x, _MAX_POINTS) // _POINTS_PER_SET) for x in (16 * bins**2, 4 * fixed.size)
    )
    starts = range(0, max(min_sets, max_sets) * _POINTS_PER_SET, _POINTS_PER_SET)
    positions = np.stack(
        [warping.make_sample_points(fixed.shape, _POINTS_PER_SET, fixed.dtype, i) for i in starts]
    )
    positions = lax.optimization_barrier(positions)
    first, second = (_blur_masked(x, blur / spacing) for x in pair)
    values, weights = (jax.vmap(partial(warping.sample_image, x))(positions) for x in first)
    set_count = jnp.maximum(jnp.round(max_sets * (FINEST_BLUR / blur) ** 2), min_sets)
    return _RegistrationLevel(
        params,
        blur,
        positions,
        values,
        weights,
        jax.vmap(lambda x: _compute_taper(x, fixed.shape, blur / spacing))(positions),
        set_count,
        second,
        spacing,
        transform,
        fixed.shape,
        bins,
    )


@compiled("transform", "shape")
def _apply_transform(
    moving: Image, params: Array, spacing: Array, transform: str, shape: Shape
) -> tuple[Matrix, Image]:
    matrix = warping.build_index_matrix(params, transform, shape, moving.shape, spacing)
    return matrix, warping.warp_image(moving, matrix.astype(moving.dtype), shape)
