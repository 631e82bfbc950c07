"""Properties of a column that ranks discard: integer values, and evenly spaced values."""

import numpy as np
from jaxtyping import Float, Int

from jaxinfo._core.host import Array, Scalar
from jaxinfo.estimate._data.columns import MAX_COARSE_LEVELS, Kind

_MAX_SPACING_STEPS = 5  # a wider spacing between values counts as this many grid steps
_STEP_TOLERANCE = 0.2  # of a step, within which a spacing counts as one step
_MIN_SINGLE_STEP_FRACTION = 0.1  # of the spacings, for values to tie by chance
_SPIKE_RATIO, _SPIKE_RANK = 16, 7  # a spike has 16 times the seventh largest squared deviation
_WEIGHT_OFFSET = 48  # counts much smaller than a sixth of this all get the same weight
_GRID_TOLERANCE, _MAX_CHECKED_STEPS = 0.1, 20  # spacings under 20 steps must be multiples of one
_MAX_SINGLE_STEP_RATIO = 1.5  # of a spacing of one step to the smallest spacing
_MAX_PAIRED_ROWS = 8  # of one value, so that an atom does not dominate a count of pairs
_TIED_PAIR_TOLERANCE = 6  # for sampling error
_MIN_TIED_FRACTION = 0.01  # of the rows, for a grid or an atom
_MIN_RELATIVE_STEP = 1e-6  # of the scale; a finer grid is that of float32
_ATOM_RATIO = 8  # between the counts of an atom and of the values next to it


def _exceeds_rounding_error(spacings: Array, sorted_values: Array) -> Array:
    """Flag the `spacings` above 2 ulps. Two computations of one value may differ by less."""
    return spacings > 2 * np.finfo(spacings.dtype).eps * np.abs(sorted_values[1:])


def describe_spacing(sorted_values: Array) -> tuple[int, float]:
    """Return the `Kind` flags of `sorted_values`, and the index of dispersion on their grid.

    The index is the variance of their counts about a smooth trend, over the mean: 1 if they tie
    only by chance. It is inf if they are on no grid, or too sparse on it to tie.
    """
    is_float, is_boolean = sorted_values.dtype.kind == "f", sorted_values.dtype == bool
    is_integer = (np.round(sorted_values) == sorted_values).all() if is_float else True
    kind = int(is_integer * Kind.INTEGER + is_boolean * Kind.LABEL)
    if is_boolean or len(sorted_values) < MAX_COARSE_LEVELS:
        return kind, np.inf
    spacings = np.diff(sorted_values)
    spacings = np.abs(spacings if is_float else spacings.astype(np.float32))
    is_distinct = _exceeds_rounding_error(spacings, sorted_values) if is_float else spacings > 0
    min_spacing = spacings.min(where=is_distinct, initial=np.inf)
    steps = np.minimum(spacings / min_spacing, _MAX_SPACING_STEPS)
    single_step_count = (np.abs(steps - 1) < _STEP_TOLERANCE).sum()
    spacing_count = is_distinct.sum()
    if (
        spacing_count < MAX_COARSE_LEVELS
        or single_step_count <= _MIN_SINGLE_STEP_FRACTION * spacing_count
    ):
        return kind, np.inf
    counts = np.bincount(np.cumsum(np.round(steps).astype(np.int32)))
    before, middle, after = counts[:-2], counts[1:-1].astype(np.float32), counts[2:]
    variances = before + 4 * middle + after  # of the second difference of Poisson counts
    weights = (variances > 0) / (variances + _WEIGHT_OFFSET)
    squares = weights * np.square(before - 2 * middle + after)
    is_inlier = squares <= _SPIKE_RATIO * np.sort(squares)[-_SPIKE_RANK]
    return kind, squares.sum(where=is_inlier) / (weights * variances).sum(where=is_inlier)


def find_grid(column: Float[Array, " rows"]) -> tuple[Array, Scalar, Scalar, Array]:
    """Return the centered `column`, its scale, its grid step or 0, and whether it has an atom."""
    row_count, sorted_values = len(column), np.sort(column)
    median = sorted_values[row_count // 2]
    scale = (sorted_values[row_count - 1 - row_count // 6] - sorted_values[row_count // 6]) / 2
    scale = np.where(scale > 0, scale, np.abs(sorted_values - median).mean())
    spacings = np.diff(sorted_values)
    is_distinct = _exceeds_rounding_error(spacings, sorted_values)
    counts = np.diff(np.flatnonzero(np.r_[True, is_distinct, True]))
    min_tie_count = int(_MIN_TIED_FRACTION * row_count)
    has_ties = row_count - len(counts) > max(1, min_tie_count) and len(counts) > 1
    step = _find_step(spacings[is_distinct], counts) if has_ties else 0 * scale
    if step := step * (step > _MIN_RELATIVE_STEP * scale):
        counts = np.unique(np.round((sorted_values - median) / step), return_counts=True)[1]
    padded = np.pad(counts, 1)
    max_counts = _ATOM_RATIO * np.maximum(padded[:-2], padded[2:]) + max(_ATOM_RATIO, min_tie_count)
    return column - median, scale, step, (counts > max_counts).any()


def _find_step(spacings: Float[Array, " spacings"], counts: Int[Array, " levels"]) -> Scalar:
    """Return the step of a grid that explains the `counts` of the distinct values, or else 0.

    If a smooth density is rounded, half as many pairs of rows tie as lie one step apart. If over
    twice that many tie, the smallest spacing is not the step: a few values lie off the grid, or it
    was converted to another unit and rounded again. The spacing of the median row replaces it.
    """
    is_single_step = spacings < _MAX_SINGLE_STEP_RATIO * spacings.min()
    step, capped = spacings[is_single_step].mean(), np.minimum(counts, _MAX_PAIRED_ROWS)
    adjacent_pair_count = (capped[1:] * capped[:-1])[is_single_step].sum()
    if (capped * (capped - 1)).sum() / 2 <= adjacent_pair_count + _TIED_PAIR_TOLERANCE:
        return step
    multiples = spacings[spacings < _MAX_CHECKED_STEPS * step] / step
    is_on_grid = np.abs(multiples - multiples.round()).max() <= _GRID_TOLERANCE
    row_spacings = np.sort(spacings.repeat(np.minimum(counts[1:], counts[:-1])))
    is_typical = np.abs(row_spacings / row_spacings[len(row_spacings) // 2] - 1) < _STEP_TOLERANCE
    is_grid = (is_on_grid and len(multiples) > 1) or is_typical.mean() > 0.5
    return row_spacings[is_typical].mean() * is_grid
