"""Local linear regression, for trends with kinks or jumps that a smooth basis cannot fit."""

import numpy as np
from jaxtyping import Int

from jaxinfo._core.deferred_imports import scipy_spatial
from jaxinfo.estimate._conditioning.basis import Terms
from jaxinfo.estimate._conditioning.trends import RESOLUTION, TrendModel, Vector

_MAX_COLUMNS = 3  # in more dimensions, neighbors are too distant to improve on the basis
_MAX_RELATIVE_ERROR = 0.1  # the median error of a strong trend, over the target's deviation
_SIZE_RATIO = 4  # between the two neighborhoods
# Ratios of median errors. For pure noise both are 1, with a standard error of about 1.6/√rows.
_MAX_LOCAL_RATIO = 0.7  # local over global, which means that half of the variance was a trend
# Small neighborhood over large: for the target, whose kinks inflate the large one, and residuals.
_MIN_FLOOR_RATIOS = 0.6, 0.9
_OUTLIER_MEDIANS = 6  # about four standard deviations of a normal


def refine_errors(model: TrendModel, target: Vector, errors: Vector) -> Vector:
    """Return `errors`, or those of a local regression if they are clearly smaller.

    Noise bounds the error from below. If the error still shrinks with the neighborhood, `target`
    is a function of the given columns at every resolvable scale, and the result is 0. Otherwise
    rows whose neighborhood spans a kink have outlying errors, which are set to NaN.
    """
    z, strata = model.measurements, model.basis.strata
    neighbor_count = 2 * len(z) + 2
    is_strong = np.median(np.abs(errors)) < _MAX_RELATIVE_ERROR * target.std()
    if not (
        0 < len(z) <= _MAX_COLUMNS and is_strong and len(target) > 4 * _SIZE_RATIO * neighbor_count
    ):
        return errors
    points = np.c_[z.T, strata * (2 * np.abs(z).max() * len(z))]
    tree = scipy_spatial.KDTree(points)
    neighbor_indices = tree.query(points, 1 + _SIZE_RATIO * neighbor_count)[1]
    values = np.array([target, errors])
    local_errors = np.array(
        [_compute_errors(z, values, neighbor_indices[:, :n]) for n in (1 + neighbor_count, None)]
    )
    medians = np.median(np.abs(local_errors), -1)
    size_index, value_index = np.unravel_index(medians.argmin(), medians.shape)
    if medians.min() >= _MAX_LOCAL_RATIO * np.median(np.abs(errors)):
        return errors
    if medians[0, value_index] < max(
        _MIN_FLOOR_RATIOS[value_index] * medians[1, value_index], RESOLUTION / 10
    ):
        return 0 * errors
    if model.is_series:  # the neighbors of a drifting series include its own future
        return errors
    best_errors = local_errors[size_index, value_index]
    return np.where(np.abs(best_errors) < _OUTLIER_MEDIANS * medians.min(), best_errors, np.nan)


def _compute_errors(
    z: Terms, values: Terms, neighbor_indices: Int[np.ndarray, "rows count"]
) -> Terms:
    """Return the studentized error of predicting each row from its `neighbor_indices`."""
    is_other = neighbor_indices != np.arange(len(neighbor_indices))[:, None]
    offsets = z.T[neighbor_indices] - z.T[:, None]
    offsets /= np.abs(offsets).max((1, 2), keepdims=True) + 1e-300
    design = np.concatenate([np.ones_like(offsets[..., :1]), offsets], -1) * is_other[..., None]
    gram = design.mT @ design + 1e-10 * np.eye(len(z) + 1)
    weights = (design @ np.linalg.inv(gram)[..., :1])[..., 0]
    errors = values - (values[:, neighbor_indices] * weights).sum(-1)
    return errors / np.sqrt(1 + np.square(weights).sum(1))
