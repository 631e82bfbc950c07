"""Attributions as colors, over an image or behind a text."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from unicodedata import east_asian_width

import numpy as np

from jaxinfo._core.arrays import Numbers, read_numbers
from jaxinfo.explain.maps import heatmap
from jaxinfo.explain.saliency import Saliency
from jaxinfo.plot.axes import get_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def saliency_overlay(image: Numbers, attribution: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the image in gray, with positive attributions in red and negative ones in blue.

    Args:
        image: of shape `(height, width)` or `(height, width, channels)`, in any range.
        attribution: anything that `explain.heatmap` takes.
        ax: where to draw; by default the current axes.

    Returns:
        The axes. Its last image is the map in nats per pixel, for use with a colorbar.

    Raises:
        ValueError: If `image` has another shape, or `attribution` is not finite.

    Example:
        >>> len(ji.plot.saliency_overlay(np.eye(8), np.ones((2, 2, 5))).images)
        2
    """
    pixels = np.asarray(read_numbers(image, "image"), np.float64)
    if pixels.ndim not in (2, 3) or (pixels.ndim == 3 and pixels.shape[-1] > 4):
        raise ValueError(
            f"`image` must be (height, width), with any channels last, not {pixels.shape}."
        )
    nats, limit = _compute_heatmap(attribution, pixels.shape[:2])
    ax = get_axes(ax)
    ax.imshow(np.atleast_3d(pixels)[..., :3].mean(-1), cmap="gray")
    ax.imshow(
        nats,
        cmap="bwr",
        vmin=-limit,
        vmax=limit,
        alpha=0.8 * np.sqrt(np.abs(nats) / limit),
    )
    ax.set_axis_off()
    return ax


def _compute_heatmap(attribution: Any, shape: Sequence[int]) -> tuple[np.ndarray, float]:
    """Return the heatmap, and the magnitude at which the colormap saturates."""
    nats = np.asarray(heatmap(attribution, shape))
    if not np.isfinite(nats).all():
        raise ValueError("`attribution` must be finite, but contains NaN or an infinity.")
    return nats, np.abs(nats).max() or 1.0


def token_saliency(tokens: Sequence[str], attribution: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the text, each token on red for a positive attribution and on blue for a negative one.

    Lines wrap, and the font shrinks until the text fits the axes.

    Args:
        tokens: the text of each token, including its whitespace.
        attribution: of shape `(tokens,)` or `(tokens, features)`; a `Saliency` of such; or the
            result of `explain.layer_saliency`, whose layers are averaged.
        ax: where to draw; by default the current axes.

    Returns:
        The axes. Its last collection has the nats of each token, for use with a colorbar.

    Raises:
        ValueError: If `tokens` is not a list of strings, or `attribution` has another length or is
            not finite.

    Example:
        >>> ji.plot.token_saliency(["Not", " bad"], [0.3, -1.2]).texts[1].get_text()
        ' bad'
    """
    from matplotlib.collections import PolyCollection

    if isinstance(tokens, str) or not len(tokens) or not all(isinstance(t, str) for t in tokens):
        raise ValueError("`tokens` must be a list of strings. Decode each id separately.")
    for layer in attribution.values() if isinstance(attribution, Mapping) else [attribution]:
        values = layer.attribution if isinstance(layer, Saliency) else layer
        if (shape := read_numbers(values, "attribution").shape)[:1] != (len(tokens),):
            raise ValueError(
                f"`attribution` has shape {shape}, but there are {len(tokens)} tokens."
            )
    nats, limit = _compute_heatmap(attribution, (len(tokens),))
    ax = get_axes(ax)
    words = [token.replace("\n", "↵").replace("\r", "").replace("\t", " ") for token in tokens]
    size, boxes = _lay_out_words(words, *np.multiply(ax.bbox.size, 72) / ax.figure.dpi)
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]].tolist()
    patches = PolyCollection(corners, array=nats, cmap="bwr", clim=(-limit, limit), alpha=0.6)
    ax.add_collection(patches)
    for word, (left, low, right, high) in zip(words, boxes, strict=True):
        position = (left + right) / 2, low + 0.3 * (high - low)
        ax.text(*position, word, size=size, family="monospace", ha="center", parse_math=False)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    ax.set_axis_off()
    return ax


def _lay_out_words(words: list[str], width: float, height: float) -> tuple[float, np.ndarray]:
    """Return a font size that fits `width` × `height` points, and word boxes in axes units."""
    size = 14.0
    while True:
        # A monospace character is 0.6 em wide. The margin allows for a later layout pass.
        char_width, line_height = 0.7 * size / width, 1.9 * size / height
        boxes, left, top = [], 0.0, 1.0
        for previous, word in zip(["", *words], words, strict=False):
            length = char_width * max(1, sum(1 + (east_asian_width(c) in "WF") for c in word))
            if previous.endswith("↵") or (left and left + length > 1):
                left, top = 0.0, top - line_height
            boxes.append((left, top - 0.85 * line_height, left + length, top))
            left += length
        if size <= 1 or (top >= line_height and max(box[2] for box in boxes) <= 1):
            return size, np.array(boxes) - np.array([0, 1, 0, 1]) * max(top - line_height, 0) / 2
        size *= 0.9
