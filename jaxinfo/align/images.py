"""Reading images, and preparing their intensities for comparison."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Numbers, as_float, matmul, upcast_half
from jaxinfo.estimate._data.centering import read_centered

Image = Float[Array, "*space"]

_MIN_AXIS_LENGTH = 8


def read_images(value: Numbers, name: str, batch_ndim: int) -> tuple[Array, Array]:
    """Return the images, and a centered copy. They have `batch_ndim` leading axes."""
    centered = read_centered(value, name, None)
    space = centered.shape[batch_ndim:]
    if len(space) not in (2, 3) or min(space) < _MIN_AXIS_LENGTH:
        expected = (
            "a stack of grayscale images or volumes"
            if batch_ndim
            else "a grayscale image or volume"
        )
        raise ValueError(
            f"`{name}` must be {expected}, at least {_MIN_AXIS_LENGTH} long on each axis, but it "
            f"has shape {centered.shape}. Average any color channels first."
        )
    return upcast_half(as_float(value, name)), centered


def get_interior_mask(image: Image) -> Bool[Array, "*space"]:
    """Return False on border rows, columns or slices that all equal the corner pixel."""
    differs, inside = image != image.ravel()[0], jnp.ones(image.shape, bool)
    for axis in range(image.ndim):
        has_content = differs.any(tuple(set(range(image.ndim)) - {axis}), keepdims=True)
        inside &= has_content.cumsum(axis) > 0
        inside &= lax.cumsum(has_content * 1, axis, reverse=True) > 0
    return inside


def normalize_intensities(image: Image) -> Image:
    """Map intensities to [0, 1], clipping 0.2% at each end to exclude outliers."""
    values = jnp.sort(image.ravel()[:: 1 + 2 * (image.size >> 13)])
    clipped_count = len(values) // 500
    low, high = values[clipped_count], values[-1 - clipped_count]
    low, high = jnp.where(high > low, low, image.min()), jnp.where(high > low, high, image.max())
    return jnp.clip((image - low) / jnp.where(high > low, high - low, 1), 0, 1)


def gaussian_blur(image: Image, widths: Float[Array, " axes"]) -> Image:
    """Apply a Gaussian blur to the last axes, by matmul so that `widths` can be traced."""
    for axis, width in enumerate(widths, -len(widths)):
        index = jnp.arange(image.shape[axis], dtype=image.dtype)
        squares = jnp.square((index[:, None] - index) / width)
        kernel = jnp.where(squares < 32, jnp.exp(-squares / 2), 0)
        image = jnp.moveaxis(
            matmul(jnp.moveaxis(image, axis, -1), kernel / kernel.sum(0)), -1, axis
        )
    return image
