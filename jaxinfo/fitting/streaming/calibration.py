"""Calibrating a weighted subsample to the sufficient statistics of all rows, on the host."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinfo._core import host
from jaxinfo._core.deferred_imports import scipy_linalg
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.padding import repeat_rows
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.fitting.data.model import unwrap_distribution

Table = Float[np.ndarray, "rows columns"]
Weights = Float[np.ndarray, " rows"]
Indices = Int[np.ndarray, " _"]

_MAX_GAUSSIAN_STATISTICS = 128  # above this, transforming rows is far cheaper than reweighting
_MAX_FEATURE_ELEMENTS = 1 << 28
_ROWS_PER_STATISTIC = 4
_PADDING_MULTIPLE = 1 << 14


def standardize_columns(table: Table, weights: Weights) -> Table:
    # NumPy is slow along a long first axis, unless that is contiguous or summed by a product.
    table, sample_weights = np.asfortranarray(table), weights / weights.sum()
    centered = table - sample_weights @ table
    std = np.sqrt(sample_weights @ np.square(centered))
    centered *= 1 / np.where(np.ptp(table, 0) > 0, std, np.inf)
    return centered


def _compute_moment_roots(table: Table, weights: Weights) -> tuple[Table, Table]:
    """Return the symmetric square root of the second moments, and its pseudo-inverse."""
    values, vectors = scipy_linalg.eigh((table.T * weights) @ table / weights.sum())
    is_positive = values > 1e-13 * values.max()
    roots, vectors = np.sqrt(values[is_positive]), vectors[:, is_positive]
    return (vectors * roots) @ vectors.T, (vectors / roots) @ vectors.T


def calibrate_weights(statistics: Table, weights: Weights, totals: np.ndarray) -> Weights:
    """Find the nearest positive weights for which `statistics` sum to `totals`, by Newton steps."""
    for _ in range(30):
        residual = totals - weights @ statistics
        if np.abs(residual).max() < 1e-9 * weights.sum():
            break
        update = statistics @ (
            scipy_linalg.pinvh((statistics.T * weights) @ statistics, rtol=1e-14) @ residual
        )
        weights = weights * (1 + np.maximum(update, -0.9))
    return weights


@compiled()
def _compute_float64_statistics(family: ExponentialFamily, rows: host.Array) -> tuple[Array, ...]:
    return family.sufficient_statistics(rows.astype(np.float64))


class Calibration:
    """The sufficient statistics of a family, and how a summary preserves them."""

    def __init__(self, template: Distribution, row_shape: tuple[int, ...], capacity: int):
        self.family: Any = unwrap_distribution(template)
        self.is_full = isinstance(self.family, Gaussian) and "scale_tril" in self.family.parameters
        width = int(np.prod(row_shape))
        if isinstance(self.family, Gaussian):
            count = width * (width + 3) // 2 if self.is_full else 2 * width
            self.transforms_rows = count > min(_MAX_GAUSSIAN_STATISTICS, capacity // 8)
            self.is_exact = True
        elif isinstance(self.family, ExponentialFamily):
            count = sum(x.size for x in self._compute_statistics(np.full((1, *row_shape), 0.5)))
            self.transforms_rows = False
            self.is_exact = count <= min(
                _MAX_FEATURE_ELEMENTS // capacity, capacity // _ROWS_PER_STATISTIC
            )
        else:
            self.transforms_rows = self.is_exact = False

    def _compute_statistics(self, rows: np.ndarray) -> list[Table]:
        with jax.enable_x64():
            parts = _compute_float64_statistics(self.family, rows)
        return [np.asarray(x).reshape(len(rows), -1) for x in parts]

    def calibrate_quantiles(
        self, rows: np.ndarray, indices: Indices, counts: Weights
    ) -> Weights | None:
        """Return weights near `counts` that give `rows[indices]` the statistics of sorted `rows`.

        Return None if no positive weights do, as when a rare value lies between two common ones.
        """
        if isinstance(self.family, Gaussian):
            centered = rows[:, None] - np.float64(rows[len(rows) // 2])
            parts = [centered, np.square(centered)]
        else:  # padded, so that the statistics are compiled for few shapes
            padded = repeat_rows(rows, -(-len(rows) // _PADDING_MULTIPLE) * _PADDING_MULTIPLE)
            parts = [x[: len(rows)] for x in self._compute_statistics(padded)]
        parts = [x - x[len(x) // 2] for x in parts]  # so that a constant one is exactly 0
        deviations = np.hstack([x[indices] - x.mean(0) for x in parts])
        scales = np.sqrt(counts @ np.square(deviations) / len(rows))
        table = np.c_[np.ones(len(counts)), deviations / np.where(scales > 0, scales, 1)]
        totals = len(rows) * np.eye(table.shape[1])[0]
        weights = calibrate_weights(table, counts, totals)
        return weights if np.abs(weights @ table - totals).max() < 1e-8 * len(rows) else None

    def compute_features(self, rows: np.ndarray, weights: Weights) -> Table:
        """Return standardized sufficient statistics, or whitened rows if `transforms_rows`."""
        if not isinstance(self.family, Gaussian):
            columns = np.vstack([x.T for x in self._compute_statistics(rows)])
            return standardize_columns(columns.T, weights)
        z = standardize_columns(rows.reshape(len(rows), -1).astype(np.float64), weights)
        z = z @ _compute_moment_roots(z, weights)[1] if self.is_full and z.any() else z
        if self.transforms_rows:
            return z
        first, second = np.triu_indices(z.shape[1]) if self.is_full else (slice(None),) * 2
        return np.c_[z, standardize_columns(z[:, first] * z[:, second], weights)]

    def calibrate(
        self,
        rows: np.ndarray,
        weights: Weights,
        features: Table,
        indices: Indices,
        sample_weights: Weights,
    ) -> tuple[np.ndarray, Weights]:
        """Return the rows at `indices` and their weights, calibrated to all rows."""
        if not self.transforms_rows:
            table = np.vstack([np.ones(len(sample_weights)), features.T.take(indices, 1)]).T
            totals = np.r_[weights.sum(), weights @ features]
            return rows[indices], calibrate_weights(table, sample_weights, totals)
        table, z = rows.reshape(len(rows), -1).astype(np.float64), features[indices]
        mean = np.average(table, 0, weights)
        if self.is_full:
            z = z - np.average(z, 0, sample_weights)
            unwhitening = (features.T * weights) @ (table - mean) / weights.sum()
            deviations = z @ _compute_moment_roots(z, sample_weights)[1] @ unwhitening
        else:
            std = np.average((table - mean) * features, 0, weights)
            deviations = standardize_columns(z, sample_weights) * std
        transformed = (mean + deviations).reshape(-1, *rows.shape[1:])
        return transformed, sample_weights * (weights.sum() / sample_weights.sum())
