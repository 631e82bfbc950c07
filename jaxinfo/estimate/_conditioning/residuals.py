"""Residuals of x and y after regression on z, which leaves I(x; y | z) unchanged.

Nearest neighbors in z are too distant to control for a strong trend, but a regression can.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import mix_hash_bits
from jaxinfo.estimate._conditioning.basis import Basis, Terms
from jaxinfo.estimate._conditioning.local_trends import refine_errors
from jaxinfo.estimate._conditioning.trends import (
    MIN_ROWS_PER_TERM,
    RESOLUTION,
    TrendModel,
    Vector,
    standardize,
)
from jaxinfo.estimate._data.callback import InvalidDataError
from jaxinfo.estimate._data.columns import MAX_COARSE_LEVELS, Kind, Scores, compute_normal_scores
from jaxinfo.estimate._data.model_inputs import MAX_INDICATORS, make_indicators
from jaxinfo.estimate._data.variables import (
    InformationProblem,
    Residuals,
    Variable,
    as_measurements,
    subsample_problem,
)
from jaxinfo.estimate._mi.gaussian import (
    compute_tie_variance,
    estimate_copula_information,
    is_finely_resolved,
)

_MAX_ROWS = 50_000
_MIN_STRATUM_ROWS = 4  # on average
_MIN_ROWS, _MIN_ROWS_PER_COLUMN = 16, 2  # the regression needs their sum
_SCALE_FLOOR_QUANTILE = 0.05  # smaller errors are clipped before the logarithm
# Correlations of a column with its normal scores (Shapiro and Francia's statistic, unsquared).
_MIN_NORMAL_CORRELATION, _MIN_LIGHT_TAIL_CORRELATION = 0.99, 0.9
_MAX_TIE_VARIANCE = 0.1  # of the normal scores of a continuous column
# Given columns are replaced less readily, since a trend may be additive in the original ones.
_GIVEN_R_SQUARED, _RESIDUAL_R_SQUARED = 0.98, 0.5
_MIN_SUMMARY_R_SQUARED = 0.01  # a weaker leave-one-out prediction reveals the row's own value
_WINSORIZED_QUANTILE = 0.99
_MIN_COARSE_VARIANCE = 1e-4  # relative; with less left, z determines the column
_STEEP_FRACTION = 0.02  # of the variance of normal scores that z leaves unexplained
_MIN_ERROR_NATS = 0.005
_SCALE_TEST_LEVEL = 0.01
_GRID_TOLERANCE = 0.05  # of a step


def has_strata(z: Variable) -> bool:
    """Return True if the classes of `z` are large enough for exact stratification."""
    return _MIN_STRATUM_ROWS * z.classes.max() < z.columns.row_count


class _Targets(NamedTuple):
    """The columns of x or y, in the form in which they are regressed."""

    values: Terms
    is_continuous: np.ndarray
    indicators: Terms


def remove_trends(problem: InformationProblem, is_series: bool) -> InformationProblem:
    """Return `problem` with `residuals` set. They also replace x or y where that is continuous."""
    row_count = min(int(problem.is_original.sum()), _MAX_ROWS)
    if row_count < _MIN_ROWS_PER_COLUMN * problem.width + _MIN_ROWS:
        return problem
    x, y, z, is_original, *_ = subsample_problem(problem, row_count)
    assert z is not None
    linear_model = _make_linear_model(z, is_series)
    model, x_targets = _fit_targets(linear_model.copy(), x, salt=1)
    if is_series:  # the target's own dynamics may need more terms than its source is given
        model.set_capacity(MIN_ROWS_PER_TERM)
    model, y_targets = _fit_targets(model, y, salt=2)

    is_x_fine, is_y_fine = is_finely_resolved(x.scores), is_finely_resolved(y.scores)
    x, x_scores = _remove_trend(x, x_targets, model, linear_model, is_y_fine, salt=3)
    y, y_scores = _remove_trend(y, y_targets, model, linear_model, is_x_fine, salt=4)
    if x_targets.is_continuous.all() and y_targets.is_continuous.all():
        _check_trend_resolved(model, linear_model, x_scores, y_scores)
    predictions = [_summarize_predictions(t, model.basis) for t in (x_targets, y_targets)]
    summary = as_measurements(np.concatenate(predictions).astype(z.scores.dtype))
    level_counts = z.columns.codes.max(1)[z.is_label] + 1
    is_complete = has_strata(z) or level_counts[level_counts > 2].sum() <= MAX_INDICATORS
    is_fine = is_x_fine or is_y_fine
    # A steep residual dependence on z is finer than the distance between neighbors in z.
    is_steep = not is_fine and all(_is_steep(variable, model) for variable in (x, y))
    residuals = Residuals(x_scores, y_scores, summary, is_complete, is_fine, is_steep)
    if model.is_periodic and not residuals.is_fine:  # neighbors in z may be a period apart
        z = summary
    # The residuals have fewer degrees of freedom than rows, as if some were duplicates.
    multiplicity = row_count / model.basis.residual_dof
    return InformationProblem(x, y, z, is_original, multiplicity, 0, residuals)


def _check_trend_resolved(
    model: TrendModel, linear_model: TrendModel, x: Scores, y: Scores
) -> None:
    """Raise if `x` and `y` are correlated and both still depend on z, which may confound them."""
    added_terms = len(model.basis.vectors) - len(linear_model.basis.vectors)
    if 2 * added_terms < model.capacity or not len(model.measurements):
        return  # forward selection stopped on insignificance, not at its term limit
    if estimate_copula_information(x, y, x[:0], 1).lower_bound < _MIN_ERROR_NATS:
        return
    has_trend = model.test_residual_trend(np.concatenate([x, y]))
    if has_trend[: len(x)].any() and has_trend[len(x) :].any():
        raise InvalidDataError(
            "Both variables depend on `given`, or the target's past, beyond what "
            f"{added_terms} regression terms on {x.shape[1]:,} rows can fit, so their conditional "
            "mutual information cannot be estimated. Subtract a model of the trend, or add its "
            "prediction to `given`."
        )


def _is_steep(variable: Variable, model: TrendModel) -> bool:
    unexplained = model.basis.project_out(variable.scores).var(1)
    is_steep = (unexplained < _STEEP_FRACTION * variable.scores.var(1)).any()
    return len(model.measurements) > 0 and is_steep


def _make_linear_model(z: Variable, is_series: bool) -> TrendModel:
    assert z.columns.values is not None
    is_measurement = ~z.is_label & z.columns.codes.any(1)
    values, scores = z.columns.values[is_measurement], z.scores[is_measurement]
    linear_terms = standardize(values)
    is_heavy_tailed = (linear_terms * scores).mean(1) < _MIN_LIGHT_TAIL_CORRELATION * scores.std(1)
    measurements = linear_terms.copy()
    for index in np.flatnonzero(is_heavy_tailed):
        measurements[index] = _compress_tails(values[index], scores[index])
    indicators = _encode_labels(z)
    basis = Basis.from_strata(z.classes if has_strata(z) else 0 * z.classes)
    basis = basis.extend(np.concatenate([linear_terms, measurements[is_heavy_tailed], indicators]))
    measurements = standardize(_decorrelate(measurements, _GIVEN_R_SQUARED))
    return TrendModel(basis, measurements, indicators, is_series)


def _encode_labels(variable: Variable) -> Terms:
    if not variable.has_labels:
        return np.zeros((0, variable.columns.row_count))
    return make_indicators(variable.columns.codes[variable.is_label])


def _compress_tails(values: Vector, scores: Vector) -> Vector:
    """Return the standardized logarithm or root of `values` that is closest to `scores`."""
    magnitudes = np.abs(values)
    median_magnitude = np.median(magnitudes[magnitudes > 0])
    logs = np.log(values) if values.min() > 0 else np.arcsinh(values / median_magnitude)
    roots = np.sign(values) * np.sqrt(magnitudes), np.cbrt(values)
    candidates = standardize(np.array([logs, *roots]))
    return candidates[(candidates @ scores).argmax()]


def _decorrelate(columns: Terms, min_r_squared: float) -> Terms:
    """Replace each column that those before it nearly determine by its residual on them.

    Ranks would lose the small differences between such columns, as between lags of a random walk.
    """
    columns = columns.copy()
    basis = Basis.from_strata(np.zeros(columns.shape[1], np.int32))
    for index, column in enumerate(columns[:-1]):
        basis = basis.extend(column[None])
        next_column = columns[index + 1]
        residual = basis.project_out(next_column[None])[0]
        if residual.var() < (1 - min_r_squared) * next_column.var():
            next_column[:] = residual * (residual.std() > RESOLUTION * next_column.std())
    return columns


def _make_uniform_noise(shape: tuple[int, ...], salt: int) -> Terms:
    """Return pseudorandom numbers in (0, 1), which are independent for different `salt`."""
    counters = np.arange(np.prod(shape), dtype=np.uint32) * 8 + salt
    return (mix_hash_bits(mix_hash_bits(counters)).reshape(shape) + 0.5) / 2**32


def _fit_targets(model: TrendModel, variable: Variable, salt: int) -> tuple[TrendModel, _Targets]:
    assert variable.columns.values is not None
    level_counts = variable.columns.codes.max(1) + 1
    is_ordered = (variable.columns.kind & Kind.LABEL == 0) | (level_counts <= 2)
    targets = compute_normal_scores(variable.columns).astype(float)
    targets[~is_ordered] = 0
    is_continuous = is_ordered & (level_counts > MAX_COARSE_LEVELS)
    is_continuous &= compute_tie_variance(targets) < _MAX_TIE_VARIANCE
    noise = _make_uniform_noise(targets.shape, salt) - 0.5
    for index, values in enumerate(variable.columns.values):
        if is_continuous[index]:
            # The residual of a rounded value would leak z. Dithering within its cell prevents that.
            dithered = values + _find_grid_step(values) * noise[index]
            model, targets[index] = _fit_best_transform(model, dithered)
        elif is_ordered[index]:
            model.fit(targets[index], is_continuous=False)
    indicators = _encode_labels(variable)
    if (variable.is_label & (level_counts > 2)).any():
        # The best linear combination of the indicators takes far fewer terms than all of them.
        variates = _find_canonical_variates(indicators, model.basis)[0]
        for target in variates[:1] if len(variates) else indicators[:MAX_COARSE_LEVELS]:
            model.fit(target, is_continuous=False)
    return model, _Targets(targets, is_continuous, indicators)


def _find_grid_step(values: Vector) -> float:
    """Return the step of the grid on which `values` lie, or 0 if there is none."""
    dtype = np.float32 if (values.astype(np.float32) == values).all() else np.float64
    rounding = float(np.spacing(np.abs(values).astype(dtype).max()))
    spacings = np.diff(np.unique(values))
    differences = np.diff(np.unique(np.r_[0, spacings]))
    step = differences[differences > 2 * rounding].min(initial=np.ptp(values))
    is_grid = np.abs(spacings / step - np.rint(spacings / step)).mean() < _GRID_TOLERANCE
    return step if is_grid and step < 2 * np.median(spacings) else 0


def _fit_best_transform(model: TrendModel, values: Vector) -> tuple[TrendModel, Vector]:
    """Fit the values, their normal scores or a power of them, chosen as by Box and Cox (1964)."""
    scores, targets = as_measurements(values[None]).scores[0], [standardize(values)]
    normality = (targets[0] * scores).mean()
    if normality < _MIN_NORMAL_CORRELATION:
        compressed = _compress_tails(values, scores)
        targets += [scores, compressed] if (compressed * scores).mean() > normality else [scores]
    quantile_rows, fits = np.argsort(values)[:: math.isqrt(len(values))], []
    for target in targets:
        fitted = model.copy()
        errors = np.abs(fitted.fit(target, is_continuous=True)) * fitted.basis.compute_inflation()
        scale = np.linalg.norm(np.minimum(errors, np.quantile(errors, _WINSORIZED_QUANTILE)))
        log_jacobian = np.log(np.diff(target[quantile_rows]) + 1e-300).mean()
        fits.append((log_jacobian - np.log(scale + RESOLUTION), fitted, target))
    return max(fits, key=lambda fit: fit[0])[1:]


def _remove_trend(
    variable: Variable,
    targets: _Targets,
    model: TrendModel,
    linear_model: TrendModel,
    is_other_fine: bool,
    salt: int,
) -> tuple[Variable, Scores]:
    """Return the variable for the neighbor search, and the scores for the Gaussian copula."""
    is_continuous, basis = targets.is_continuous, model.basis
    errors = basis.project_out(targets.values) * np.sqrt(basis.compute_inflation())
    noise = scipy_special.ndtri(_make_uniform_noise(errors.shape, salt))
    for index in np.flatnonzero(is_continuous):
        refined = refine_errors(model, targets.values[index], errors[index])
        errors[index] = np.where(np.isnan(refined), np.nanstd(refined) * noise[index], refined)
    errors[is_continuous] = _decorrelate(errors[is_continuous], _RESIDUAL_R_SQUARED)
    # The residual of a tie, or of an exact function of z, would leak z. Independent noise masks
    # that, and adds no information.
    deviations = np.where(is_continuous, RESOLUTION, np.sqrt(compute_tie_variance(targets.values)))
    dithered = errors + deviations[:, None] * noise
    weights = np.array([1 / _fit_scale(linear_model.copy(), column) for column in dithered])
    is_determined = errors.var(1) <= _MIN_COARSE_VARIANCE * targets.values.var(1)
    weights[is_determined & ~is_continuous] = 0
    ranked = as_measurements((dithered * weights).astype(variable.scores.dtype))
    ranked = ranked._replace(entropy=variable.entropy)
    scores = ranked.scores
    if is_other_fine:  # the correlation can only overestimate between two coarse variables
        scores = np.where(is_continuous[:, None], scores, standardize(errors * weights))
    is_replaced = is_continuous.all() and (len(model.measurements) or not basis.strata.any())
    return ranked if is_replaced else variable, scores.astype(variable.scores.dtype)


def _fit_scale(model: TrendModel, errors: Vector) -> Vector:
    """Return the predicted magnitude of `errors`, or 1 unless an F-test shows that it varies."""
    magnitudes = np.abs(errors)
    logs = np.log(np.maximum(magnitudes, np.quantile(magnitudes, _SCALE_FLOOR_QUANTILE)) + 1e-300)
    residuals = model.fit(logs, is_continuous=True)
    dof = model.basis.residual_dof
    term_count = len(errors) - 1 - dof
    statistic = (logs.var() / residuals.var() - 1) * dof / max(term_count, 1)
    if not scipy_special.fdtrc(term_count, dof, statistic) < _SCALE_TEST_LEVEL:
        return np.ones(len(errors))
    predictions = logs - residuals * model.basis.compute_inflation()
    return np.exp(predictions.clip(logs.min(), logs.max()) - logs.mean())


def _find_canonical_variates(values: Terms, basis: Basis) -> tuple[Terms, Terms]:
    """Return up to two combinations of `values` that `basis` predicts, and their predictions.

    The predictions are leave-one-out.
    """
    values = Basis.from_strata(0 * basis.strata).orthonormalize(values)
    errors = basis.project_out(values) * basis.compute_inflation()
    unexplained, rotation = np.linalg.eigh(errors @ errors.T)
    weights = rotation[:, unexplained < 1 - _MIN_SUMMARY_R_SQUARED].T[:2]
    return weights @ values, weights @ (values - errors)


def _summarize_predictions(targets: _Targets, basis: Basis) -> Terms:
    """Return two rows of predictions. A weak prediction is replaced by 0."""
    values = np.concatenate([targets.values, targets.indicators])
    predictions = _find_canonical_variates(values, basis)[1]
    return np.pad(predictions, ((0, 2 - len(predictions)), (0, 0)))
