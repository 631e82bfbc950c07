"""Information under Gaussian models of the normal scores: a copula, and a discriminant."""

from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array, Scalar
from jaxinfo.estimate._data.columns import Scores
from jaxinfo.estimate._data.variables import InformationEstimate, Variable, as_measurements

ScoreBlock = Float[Array, "_columns rows"]

MAX_CLASSES = 64
_MAX_FINE_TIE_VARIANCE = 0.02
_MIN_ASYMPTOTIC_ARGUMENT = 100  # differences of digammas use a series above this


def cholesky_or_nan(cov: Any) -> Any:
    """Return the Cholesky factor of `cov`, or NaN if it is not positive definite."""
    try:
        return np.linalg.cholesky(cov)
    except np.linalg.LinAlgError:
        return np.full_like(cov, np.nan)


def compute_log_det_bias(row_count: Array | int, dim: int) -> Scalar:
    """Return the bias of the log-determinant of a Gaussian sample's covariance."""
    halves = (row_count - 1 - np.arange(dim, dtype=np.float32)) / 2
    # ψ(h) − log(h), without the cancellation at many rows.
    is_large = halves > _MIN_ASYMPTOTIC_ARGUMENT
    differences = np.where(is_large, -0.5 / halves, scipy_special.digamma(halves) - np.log(halves))
    return (differences + np.log1p(-np.arange(dim, dtype=np.float32) / (row_count - 1))).sum()


@lru_cache(16)
def _compute_score_variance(row_count: int) -> float:
    lower_scores = scipy_special.ndtri((np.arange(row_count // 2) + 0.5) / row_count)
    return float(2 * np.square(lower_scores).sum() / row_count)


def compute_tie_variance(scores: Scores) -> Float[Array, " columns"]:
    """Return the variance that breaking each column's ties would add to its scores."""
    return np.maximum(_compute_score_variance(scores.shape[1]) - np.square(scores).mean(1), 0)


def is_finely_resolved(scores: Scores) -> Bool[Array, ""]:
    """Return True if all columns have few ties. The residual of a coarse one leaks its trend."""
    return compute_tie_variance(scores).max() < _MAX_FINE_TIE_VARIANCE


def _compute_ridge(scores: Scores) -> float:
    return 8 * len(scores) ** 0.5 * float(np.finfo(np.float32).eps)


def compute_covariance(scores: Scores) -> Float[Array, "columns columns"]:
    """Return the covariance with ties broken independently, so equal columns have finite MI."""
    products = np.matmul(scores, scores.T) / scores.shape[1]
    return products + np.diag(compute_tie_variance(scores) + _compute_ridge(scores))


def estimate_copula_information(
    x: ScoreBlock, y: ScoreBlock, z: ScoreBlock, multiplicity: float
) -> InformationEstimate:
    """Return ½·log(|Σxz|·|Σyz| / (|Σz|·|Σxyz|)) minus its Gaussian bias (Ince and others 2017)."""
    scores = np.concatenate([z, x, y])
    cov, row_count = compute_covariance(scores), scores.shape[1]
    first_x, first_y = len(z), len(z) + len(x)
    without_x = np.r_[:first_x, first_y : len(scores)]
    joint_variances = np.square(np.diag(cholesky_or_nan(cov)))
    marginal_variances = np.square(np.diag(cholesky_or_nan(cov[without_x][:, without_x])))

    # A constant or repeated column uses up no degree of freedom, and a tied one less than one.
    untied_fraction = np.square(scores).mean(1) / np.diag(cov)
    variances = np.concatenate([joint_variances[:first_y], marginal_variances[first_x:]])
    is_independent = variances > 8 * _compute_ridge(scores)
    dof = np.where(is_independent, untied_fraction, 0)
    x_dof, y_dof = dof[first_x:first_y].sum(), dof[first_y:]
    residual_dof = row_count - 1 - dof[:first_x].sum() - (np.cumsum(y_dof) - y_dof)
    # ψ(a) − ψ(a − d), without the cancellation at many rows.
    high, low = residual_dof / 2, (residual_dof - x_dof) / 2
    bias = np.where(
        low > _MIN_ASYMPTOTIC_ARGUMENT,
        np.log1p(x_dof / 2 / (low - 0.5)),
        scipy_special.digamma(high) - scipy_special.digamma(low),
    )
    gains = np.log(marginal_variances[first_x:] / joint_variances[first_y:])
    value = np.where(is_independent[first_y:], gains - y_dof * bias * multiplicity, 0).sum() / 2
    return InformationEstimate(value, np.sqrt(x_dof * y_dof.sum() / 2) * multiplicity / row_count)


def estimate_pair_information(x: Variable, y: Variable, multiplicity: float) -> InformationEstimate:
    """Return −½·log(1 − R²) minus its bias, where a label or measurement `x` predicts `y`.

    `y` is one measurement. Its scores are Gaussian, so the result is a lower bound.
    """
    (first,), (second,), row_count = x.scores, y.scores, len(y.classes)
    sizes = np.bincount(x.classes)
    sums = np.bincount(x.classes, second)
    total_squares = row_count * _compute_score_variance(row_count)
    explained_squares = (np.square(sums) / np.maximum(sizes, 1)).sum()
    explained_squares += (first @ second) ** 2 / total_squares
    dof = (x.classes.max() + x.has_measurements) * np.matmul(second, second) / total_squares
    value = -np.log1p(-np.minimum(explained_squares / total_squares, 1) * (1 - 2e-6)) / 2
    bias = np.log1p(dof / np.maximum(row_count - 2 - dof, 1)) / 2
    standard_error = np.sqrt(dof / 2) * multiplicity / (row_count - dof)
    return InformationEstimate(value - bias * multiplicity, standard_error)


def compute_radii(x: Variable, y: Variable) -> tuple[Variable, Variable]:
    """Return the squared Mahalanobis norms of x and of y's residual: independent if Gaussian."""
    scores = np.concatenate([x.scores, y.scores])
    squares = np.square(np.linalg.inv(cholesky_or_nan(compute_covariance(scores))) @ scores)
    first, second = (part.sum(0, keepdims=True) for part in np.split(squares, [len(x.scores)]))
    return as_measurements(first), as_measurements(second)


def estimate_discriminant_information(
    labeled: Variable, measured: Variable, multiplicity: float
) -> InformationEstimate:
    """Return the mean of log P(class | scores) − log P(class), with a pooled covariance.

    The in-sample and leave-one-out values have opposite biases of equal size, so they are averaged.
    `labeled` may have up to `MAX_CLASSES` classes.
    """
    scores, row_count = measured.scores, len(labeled.classes)
    class_count = labeled.classes.max() + 1
    classes = labeled.classes
    is_true_class = np.arange(class_count)[:, None] == labeled.classes
    sizes = np.bincount(classes)[:, None].astype(scores.dtype)
    means = np.matmul(is_true_class / np.maximum(sizes, 1), scores.T).astype(scores.dtype)
    residuals = scores - means[classes].T
    # The extra row of unit variance keeps the scatter invertible with any row left out.
    floor = 1 + row_count * (compute_tie_variance(scores) + _compute_ridge(scores))
    whitener = np.linalg.inv(cholesky_or_nan(np.matmul(residuals, residuals.T) + np.diag(floor)))
    residuals, means = np.matmul(whitener, residuals), np.matmul(means, whitener.T)

    mean_distances = np.square(means[:, None] - means).sum(-1)[:, classes]
    projections = np.matmul(means, residuals)
    projections = np.where(is_true_class, projections, 0).sum(0) - projections
    leverage = np.square(residuals).sum(0)
    squares, products = leverage + 2 * projections + mean_distances, leverage + projections
    # Sherman and Morrison's formula takes each row out of its class's mean and of the scatter.
    class_size = sizes[classes, 0]
    gain = class_size / np.maximum(class_size - 1, 1)
    loo_squares = squares + gain * products**2 / np.maximum(1 - gain * leverage, 1e-6)
    loo_squares *= np.where(is_true_class, gain**2, 1)

    def compute_mean_gain(squares: Array) -> Scalar:
        logits = np.log(sizes) - row_count * squares / 2
        logits -= logits.max(0)
        log_posterior = logits - np.log(np.exp(logits).sum(0))
        gains = np.where(is_true_class, log_posterior, 0).sum(0) - np.log(class_size / row_count)
        return np.where(class_size > 1, gains, 0).mean()

    fitted, held_out = compute_mean_gain(squares), compute_mean_gain(loo_squares)
    dof = ((sizes > 1).sum() - 1) * (scores != 0).any(1).sum()
    # Leaving a row out does not remove its duplicates.
    value = (fitted + held_out) / 2 - (multiplicity - 1) * (fitted - held_out) / 2
    return InformationEstimate(value, np.sqrt(np.maximum(dof, 1) / 2) * multiplicity / row_count)
