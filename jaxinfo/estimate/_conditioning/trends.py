"""Regression on the given columns, by forward selection of groups of terms.

A trend may be thousands of times the noise, so the terms are of high order and are not shrunk.
Starting from a linear model, each step applies score tests to the residuals, and adds the most
significant of these groups, until none is significant:

- a spline of one column, at the resolution that the residuals require;
- a sinusoid of one column, at the peak of its periodogram;
- the product of two or three columns;
- a spline of the best linear combination of the columns, or of the prediction so far;
- Gaussian radial basis functions of all the columns, if no other group is significant.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxinfo._core.deferred_imports import scipy_interpolate, scipy_special
from jaxinfo.estimate._conditioning.basis import Basis, Terms

Vector = Float[np.ndarray, " rows"]

_SIGNIFICANCE_LEVEL = 0.05  # of each kind of group, with Bonferroni's correction
_MAX_STEPS, _MAX_EMPTY_STEPS = 40, 3  # an empty step adds no term
_MAX_TERMS, MIN_ROWS_PER_TERM = 600, 4
# A drifting series orders its rows in time, so finer terms would predict it from its own future.
_MIN_STEPS_PER_TERM = 32
_SPLINE_DEGREE = 5
_INDEX_INTERVALS = 16
_MIN_CYCLES, _OVERSAMPLING = 4, 4  # lower frequencies are fitted by the splines
_GAUSS_NEWTON_STEPS = 5
_RADIAL_LEVELS = (24, 0.5), (96, 0.5), (384, 2)  # center count, and squared inverse width
_MIN_LINK_R_SQUARED = 0.2  # a weaker prediction depends too much on each row's own target
_MAX_LINKS = 2
_WINSORIZED_QUANTILE, _WINSORIZED_MULTIPLE = 0.9, 3  # residuals are clipped at their product
_MISFIT_LEVEL, _MIN_MISFIT_R_SQUARED = 1e-4, 0.05
_MAX_CUBIC_COLUMNS = 12
RESOLUTION = 1e-6  # of a column's standard deviation; smaller residuals are rounding errors


def standardize(terms: Terms) -> Terms:
    """Return `terms` with mean 0 and variance 1 along the last axis, or 0 if they are constant."""
    terms = terms / (np.abs(terms).max(-1, keepdims=True) + 1e-300)
    terms = terms - terms[..., :1]
    terms = terms - terms.mean(-1, keepdims=True)
    return terms / (terms.std(-1, keepdims=True) + 1e-300)


class _Axis:
    """A spline coordinate, with knots evenly spaced in the mean of its values and its ranks."""

    def __init__(self, values: Vector):
        self.values = (values - values.min()) / (np.ptp(values) + 1e-300)
        self.levels, codes, counts = np.unique(self.values, return_inverse=True, return_counts=True)
        self.warped_levels = (self.levels + (counts.cumsum() - counts / 2) / len(values)) / 2
        self.warped = self.warped_levels[codes]

    def make_knots(self, interval_count: int) -> np.ndarray:
        inner = np.interp(np.linspace(0, 1, interval_count + 1), self.warped_levels, self.levels)
        return np.pad(np.unique(np.r_[0, inner, 1]), _SPLINE_DEGREE, "edge")

    def make_splines(self, interval_count: int) -> Terms:
        knots, spline_type = self.make_knots(interval_count), scipy_interpolate.BSpline
        return spline_type.design_matrix(self.values, knots, _SPLINE_DEGREE).toarray().T

    def test_resolutions(self, scores: Vector, max_cells: int) -> Iterator[tuple[float, int, int]]:
        """Yield χ², degrees of freedom and cell count of one-way ANOVAs, from fine to coarse."""
        cell_count = 1 << max(max_cells.bit_length() - 1, 2)
        cell = (self.warped * cell_count).astype(int)
        sums, counts = np.bincount(cell, scores, cell_count), np.bincount(cell, None, cell_count)
        while cell_count >= 4:
            statistic = (sums**2 / np.maximum(counts, 1)).sum()
            yield statistic, max(int(np.count_nonzero(counts)) - 1, 1), cell_count
            sums, counts = sums[::2] + sums[1::2], counts[::2] + counts[1::2]
            cell_count //= 2


class _Candidate(NamedTuple):
    statistic: float  # χ² under the null hypothesis
    dof: int
    test_count: int  # for Bonferroni's correction
    add: Callable[[], None]

    @property
    def z_score(self) -> float:
        return (self.statistic - self.dof) / math.sqrt(2 * self.dof)

    @property
    def is_significant(self) -> bool:
        p_value = scipy_special.chdtrc(self.dof, self.statistic)
        return p_value * self.test_count < _SIGNIFICANCE_LEVEL


class TrendModel:
    """A basis of functions of the given columns, which `fit` extends for each target in turn.

    All targets share the basis, so their residuals have the correlation that their noise has.
    """

    def __init__(self, basis: Basis, measurements: Terms, indicators: Terms, is_series: bool):
        self.basis, self.measurements, self.is_series = basis, measurements, is_series
        self.features = np.concatenate([measurements, indicators])
        cubic = measurements[: len(measurements) * (1 < len(measurements) <= _MAX_CUBIC_COLUMNS)]
        first, second = np.triu_indices(len(cubic), 1)
        products = cubic.take(first, 0) * cubic.take(second, 0)
        self.factors = np.concatenate([self.features, products])
        self.axes = [_Axis(column) for column in measurements]
        self.interval_counts: dict[_Axis, int] = {}
        self.radial_level, self.is_periodic = 0, False
        self.set_capacity(_MIN_STEPS_PER_TERM if is_series else MIN_ROWS_PER_TERM)

    def set_capacity(self, rows_per_term: int) -> None:
        extra_terms = min(_MAX_TERMS, self.basis.residual_dof // rows_per_term)
        self.max_terms = len(self.basis.vectors) + extra_terms

    def copy(self) -> "TrendModel":
        other = object.__new__(TrendModel)
        vars(other).update(vars(self), axes=self.axes[:], interval_counts={**self.interval_counts})
        return other

    @property
    def capacity(self) -> int:
        """The number of terms that can still be added to the basis."""
        return self.max_terms - len(self.basis.vectors)

    def fit(self, target: Vector, is_continuous: bool) -> Vector:
        """Extend the basis until no group of terms predicts the residuals, and return those."""
        link_count = empty_step_count = 0
        for _ in range(_MAX_STEPS):
            residuals = self.basis.project_out(target[None])[0]
            magnitudes = np.abs(residuals)
            bound = np.quantile(magnitudes, _WINSORIZED_QUANTILE) if is_continuous else np.inf
            if min(bound, residuals.std()) <= RESOLUTION / 10 * target.std():
                break
            # Winsorized, so that outliers neither mask a trend nor appear as one.
            limit = _WINSORIZED_MULTIPLE * bound
            scores = self.basis.project_out(residuals.clip(-limit, limit)[None])[0]
            scores *= math.sqrt(self.basis.residual_dof / (scores @ scores))
            candidates = [*self._test_axes(scores), *self._test_products(scores)]
            link = self._test_link(target, residuals, scores) if link_count < _MAX_LINKS else None
            candidates = [c for c in (*candidates, link) if c and c.is_significant]
            candidates = candidates or list(self._test_radial(scores))
            term_count = len(self.basis.vectors)
            if not candidates:
                break
            best = max(candidates, key=lambda candidate: candidate.z_score)
            best.add()
            link_count += best is link
            empty_step_count += len(self.basis.vectors) == term_count
            if empty_step_count == _MAX_EMPTY_STEPS:
                break
        return self.basis.project_out(target[None])[0]

    def _add(self, terms: Terms) -> None:
        vectors = self.basis.orthonormalize(terms)
        if len(vectors) <= self.capacity:
            self.basis = self.basis._replace(vectors=np.concatenate([self.basis.vectors, vectors]))

    def _test_axes(self, scores: Vector) -> Iterator[_Candidate]:
        for axis in self.axes:
            interval_count = self.interval_counts.get(axis, 0)
            max_intervals = min(self.capacity + interval_count - _SPLINE_DEGREE, len(axis.levels))
            if interval_count < len(axis.levels) and max(2 * interval_count, 1) <= max_intervals:
                tests = list(axis.test_resolutions(scores, 4 * max_intervals))
                for statistic, dof, cell_count in tests:
                    add = partial(self._add_splines, axis, max(cell_count // 4, 2 * interval_count))
                    yield _Candidate(statistic, dof, len(tests) * len(self.axes), add)
        for axis in self.axes[: len(self.measurements)]:
            if len(axis.levels) > 4 * _MIN_CYCLES and self.capacity > 4:
                yield self._test_periodogram(axis, scores)

    def _add_splines(self, axis: _Axis, interval_count: int) -> None:
        self.interval_counts[axis] = interval_count
        self._add(axis.make_splines(interval_count))

    def _test_periodogram(self, axis: _Axis, scores: Vector) -> _Candidate:
        """Schuster's test of the highest peak, up to the Nyquist frequency of even spacing."""
        max_cycles = len(axis.levels) // 2 + 1
        cell_count = 1 << (4 * max_cycles).bit_length()
        gridded = np.bincount(np.rint(axis.values * cell_count).astype(int), scores)
        spectrum = np.fft.rfft(gridded, _OVERSAMPLING * cell_count)
        start, stop = _OVERSAMPLING * _MIN_CYCLES, _OVERSAMPLING * max_cycles
        peak = start + np.abs(spectrum[start:stop]).argmax()
        add = partial(self._add_sinusoid, axis, 2 * np.pi * peak / _OVERSAMPLING, scores)
        statistic = 2 * abs(spectrum[peak]) ** 2 / len(scores)
        return _Candidate(statistic, 2, (stop - start) * len(self.measurements), add)

    def _add_sinusoid(self, axis: _Axis, frequency: float, scores: Vector) -> None:
        time = axis.values - axis.values.mean()
        for _ in range(_GAUSS_NEWTON_STEPS):
            sinusoids = np.array([np.cos(frequency * time), np.sin(frequency * time)])
            terms = np.concatenate([sinusoids, time * sinusoids])  # last two: the frequency error
            a, b, c, d = np.linalg.lstsq(self.basis.project_out(terms).T, scores)[0]
            frequency += np.clip((b * c - a * d) / (a**2 + b**2 + 1e-300), -1, 1)
        self._add(terms)
        if not self.is_periodic:  # splines of the phase can then fit any waveform
            self.axes.append(_Axis(frequency * time % (2 * np.pi)))
        self.is_periodic = True

    def _test_products(self, scores: Vector) -> Iterator[_Candidate]:
        # The strata and the radial functions cover products of two indicators.
        first, second = self.measurements, self.factors
        if len(first) and self.capacity > 0:
            variances = np.square(first * scores) @ np.square(second).T
            statistics = np.triu(np.square((first * scores) @ second.T) / (variances + 1e-300))
            test_count = max(int(np.count_nonzero(statistics)), 1)
            threshold = scipy_special.chdtri(1, _SIGNIFICANCE_LEVEL / test_count)
            i, j = np.nonzero(statistics >= min(statistics.max(), threshold))
            best = np.argsort(-statistics[i, j])[: max(self.capacity // 4, 1)]
            add = lambda: self._add(first[i[best]] * second[j[best]])  # noqa: E731
            yield _Candidate(statistics.max(), 1, test_count, add)

    def _test_link(self, target: Vector, residuals: Vector, scores: Vector) -> _Candidate | None:
        if len(self.features) < 2 or residuals.var() > (1 - _MIN_LINK_R_SQUARED) * target.var():
            return None
        prediction = _Axis(target - residuals)
        terms = self.basis.orthonormalize(standardize(prediction.values) ** [[2], [3]])

        def add() -> None:
            if len(self.measurements) > 1 and self.capacity > 2 * _INDEX_INTERVALS:
                self._add_single_index(target)
            self._add(prediction.make_splines(2))

        return _Candidate(np.square(terms @ scores).sum(), max(len(terms), 1), 1, add)

    def _add_single_index(self, target: Vector) -> None:
        """Fit `target` as g(w·z) by Gauss–Newton steps (Ichimura 1993), from the linear fit."""
        z = self.measurements
        index = np.linalg.lstsq(z.T, target)[0] @ z
        for _ in range(_GAUSS_NEWTON_STEPS):
            axis = _Axis(index)
            splines = axis.make_splines(_INDEX_INTERVALS // 2)
            coefficients = np.linalg.lstsq(splines.T, target, rcond=1e-4)[0]
            knots = axis.make_knots(_INDEX_INTERVALS // 2)
            spline = scipy_interpolate.BSpline(knots, coefficients, _SPLINE_DEGREE)
            derivative = spline(axis.values, 1)
            terms = np.concatenate([derivative * z, splines])
            index = axis.values + np.linalg.lstsq(terms.T, target, rcond=1e-6)[0][: len(z)] @ z
        self._add(terms)
        self.axes.append(axis)
        self.interval_counts[axis] = _INDEX_INTERVALS // 2

    def _make_radial(self, center_rows: slice, sharpness: float) -> Terms:
        z, squares = self.features, np.square(self.features).sum(0)
        distances = squares[center_rows, None] + squares - 2 * z[:, center_rows].T @ z
        return np.exp(-sharpness * distances / squares.mean())

    def test_residual_trend(self, residuals: Terms) -> np.ndarray:
        """F-test each of `residuals` for a trend in radial terms beyond the basis's capacity."""
        center_count, sharpness = _RADIAL_LEVELS[-1]
        dof = self.basis.residual_dof
        terms = self._make_radial(slice(-max(min(center_count, dof // 4), 1), None), sharpness)
        vectors, scores = self.basis.orthonormalize(terms), self.basis.project_out(residuals)
        r_squared = np.square(scores @ vectors.T).sum(1) / (np.square(scores).sum(1) + 1e-300)
        p_values = scipy_special.betaincc(len(vectors) / 2, (dof - len(vectors)) / 2, r_squared)
        adjusted = 1 - (1 - r_squared) * dof / (dof - len(vectors))
        return (p_values < _MISFIT_LEVEL) & (adjusted > _MIN_MISFIT_R_SQUARED)

    def _test_radial(self, scores: Vector) -> Iterator[_Candidate]:
        """Test the next two sets of centers. The rows are in pseudorandom order."""
        if len(self.features) < 2 or not len(self.measurements):
            return
        for level in range(self.radial_level, min(self.radial_level + 2, len(_RADIAL_LEVELS))):
            center_count, sharpness = _RADIAL_LEVELS[level]
            terms = self._make_radial(slice(min(center_count, self.capacity)), sharpness)
            vectors = self.basis.orthonormalize(terms)

            def add(level: int = level, terms: Terms = terms) -> None:
                self.radial_level = level + 1
                self._add(terms)

            candidate = _Candidate(np.square(vectors @ scores).sum(), max(len(vectors), 1), 2, add)
            if candidate.is_significant:
                yield candidate
                return
