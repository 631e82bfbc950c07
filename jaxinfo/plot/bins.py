"""Histogram bins that follow the grid on which data was recorded."""

import numpy as np


def _find_rounding_cells(values: np.ndarray) -> np.ndarray | None:
    """Return the bounds of each value's rounding cell, as two rows, if most values are repeated.

    The grid need not be uniform, and a few values may lie off it.
    """
    distinct, counts = np.unique(values, return_counts=True)
    is_tied = counts >= max(2, counts.max() / 50)
    if is_tied.sum() < 2 or counts[is_tied].sum() < len(values) / 2:
        return None
    tied = distinct[is_tied]
    spacings = np.diff(tied)
    after = np.searchsorted(tied, distinct).clip(1, len(spacings))
    before = after - 1
    lower, upper, spacing = tied.take(before), tied.take(after), spacings.take(before)
    distance = np.minimum(abs(distinct - lower), abs(distinct - upper))
    is_isolated = distance > 0.55 * np.minimum(spacing, np.median(spacings))
    centers = distinct[is_tied | is_isolated]
    spacings = np.diff(centers)
    left, right = np.r_[spacings[0], spacings], np.r_[spacings, spacings[-1]]
    # A spacing that is much wider than its neighbor is an empty range, not part of a cell.
    below = np.where(left > 1.9 * right, right / 2, left / 2)
    above = np.where(right > 1.9 * left, left / 2, right / 2)
    return np.array([centers - below, centers + above])


def choose_bin_count(row_count: int) -> int:
    return 10 + min(60, row_count // 12, int(row_count**0.5))


def make_grid(low: float, high: float, count: int, is_log: bool) -> np.ndarray:
    return np.geomspace(low, high, count) if is_log else np.linspace(low, high, count)


def compute_bin_edges(values: np.ndarray, low: float, high: float, is_log: bool) -> np.ndarray:
    """Return edges that split no rounding cell, so that no bar is inflated or empty by aliasing."""
    count = choose_bin_count(len(values))
    edges = make_grid(low, high, count + 1, is_log)
    if (cells := _find_rounding_cells(values)) is None:
        return edges
    if not is_log:  # an integer number of cells per bin, if the grid is uniform
        step = np.median(cells[1] - cells[0])
        width, origin = step * np.ceil((high - low) / count / step), cells[0, cells.shape[1] // 2]
        edges = origin + width * np.arange((low - origin) // width, (high - origin) // width + 2)
    starts, stops = cells[:, (np.searchsorted(cells[0], edges, "right") - 1).clip(0)]
    is_upper = edges > (starts + stops) / 2
    is_upper[0], is_upper[-1] = False, True
    snapped = np.where(is_upper, stops, starts)
    is_inside = (starts < edges) & (edges < stops)
    edges = np.where(is_inside, snapped, edges)
    edges = np.unique(edges)
    edges = edges[np.r_[True, np.diff(edges) > 1e-3 * np.diff(cells, axis=0).min()]]
    return np.where(edges > 0, edges, low / 2) if is_log else edges
