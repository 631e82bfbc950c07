"""Matrices of dependence between named columns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinfo._core.arrays import Numbers, read_numbers
from jaxinfo._core.tables.labels import get_column_labels
from jaxinfo.plot.axes import get_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABEL_LENGTH = 40
_MAX_FIGURE_SIDE = 30  # of a figure, in inches
_LINE_HEIGHT, _CHAR_WIDTH = 1.25, 0.62  # the height of a line and the width of a character, in em
_MIN_FONT_SIZE, _PREFERRED_FONT_SIZE, _MAX_FONT_SIZE = 5, 8, 10


def mutual_information_matrix(
    matrix: Numbers, names: Sequence[Any] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot a square matrix as a heatmap. The diagonal is blank, since it would set the scale.

    A figure with no other axes grows until every name is readable. Otherwise the font shrinks, and
    then only some rows are labeled.

    Args:
        matrix: shape `(columns, columns)`, such as `estimate.mutual_information_matrix` returns.
        names: of the columns, such as a DataFrame's `columns`; by default the matrix's own.
        ax: where to draw; by default the current axes.

    Returns:
        The axes.

    Raises:
        ValueError: If `matrix` is not square, or `names` has a different length.

    Example:
        >>> ji.plot.mutual_information_matrix(np.eye(2), ["a", "b"]).get_xticklabels()[1].get_text()
        'b'
    """
    values = np.array(read_numbers(matrix, "matrix"), float, ndmin=1)
    labels = list(
        map(str, get_column_labels(matrix) or range(len(values)) if names is None else names)
    )
    if values.shape != (len(labels),) * 2:
        raise ValueError(f"`matrix` must be square, with {len(labels)} names, not {values.shape}.")
    ax = get_axes(ax)
    labels = [x if len(x) <= _MAX_LABEL_LENGTH else f"{x[:24]}…{x[-15:]}" for x in labels]
    figure: Any = ax.get_figure(root=True)
    _enlarge_figure(figure, labels)
    image = ax.imshow(np.where(np.eye(len(labels)), np.nan, values), vmin=0)
    ax.figure.colorbar(image, ax=ax, label="mutual information", fraction=0.046, pad=0.04)
    if figure.get_layout_engine() is None:
        figure.set_layout_engine("tight")
    # The labels reduce the size of the axes, so the font size is chosen again after a layout pass.
    label_width = _CHAR_WIDTH * max(map(len, labels))
    size = min(_MAX_FONT_SIZE, _get_side_length(ax) / (_LINE_HEIGHT * len(labels) + label_width))
    _set_tick_labels(ax, labels, max(size, _MIN_FONT_SIZE), 1)
    figure.draw_without_rendering()
    max_size = _get_side_length(ax) / (_LINE_HEIGHT * len(labels))
    size = max(min(size, max_size), _MIN_FONT_SIZE)
    _set_tick_labels(ax, labels, size, int(np.ceil(size / max_size - 1e-6)))
    return ax


def _get_side_length(ax: "Axes") -> float:
    """Return the shorter side of `ax`, in points."""
    return min(ax.bbox.size) * 72 / ax.figure.dpi


def _enlarge_figure(figure: Any, labels: list[str]) -> None:
    side_in_em = _LINE_HEIGHT * len(labels) + _CHAR_WIDTH * max(map(len, labels))
    needed = _PREFERRED_FONT_SIZE * side_in_em / 72
    if len(figure.axes) == 1:
        side = min(1.15 * needed + 0.3, _MAX_FIGURE_SIDE)
        figure.set_size_inches(np.maximum(figure.get_size_inches(), (1.15 * side, side)))


def _set_tick_labels(ax: "Axes", labels: list[str], size: float, stride: int) -> None:
    ticks = range(0, len(labels), stride)
    style: dict[str, Any] = {"fontsize": size, "parse_math": False}
    ax.set_xticks(ticks, labels[::stride], rotation=90, **style)
    ax.set_yticks(ticks, labels[::stride], **style)
