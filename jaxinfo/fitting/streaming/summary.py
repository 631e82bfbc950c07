"""A fixed-size weighted summary of a stream of rows, stored on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32

from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo.fitting.streaming.calibration import Calibration, Table, Weights, standardize_columns

_CHUNK_SIZE = 1 << 17  # rows per compression, so that their statistics stay in the CPU cache
_QUANTILE_COUNT = 512


class Summary(NamedTuple):
    """The state of `fit_stream`. Its shapes never change; the first `filled` rows are in use."""

    rows: Float[np.ndarray, "capacity *event"]
    weights: Float[np.ndarray, " capacity"]  # the number of stream rows that each represents
    filled: Int[np.ndarray, ""]
    halvings: Int[np.ndarray, ""]
    batches: Int[np.ndarray, ""]
    columns: UInt32[np.ndarray, ""]  # a checksum of their names, or 0 for none


def make_empty_summary(capacity: int, like: np.ndarray) -> Summary:
    rows = np.zeros((capacity, *like.shape[1:]), like.dtype)
    counters = (np.zeros((), dtype) for dtype in (np.int32, np.int32, np.int32, np.uint32))
    return Summary(rows, np.zeros(capacity, like.dtype), *counters)


def update_summary(
    summary: Summary, batch: np.ndarray, seed: np.ndarray, calibration: Calibration | None
) -> None:
    """Add rows in place."""
    if calibration is None or batch.ndim > 1 or calibration.family.is_discrete:
        _append_rows(summary, batch, np.ones(len(batch), batch.dtype), seed, calibration)
        return
    for start in range(0, len(batch), _CHUNK_SIZE):
        rows, weights = _compress_chunk(batch[start : start + _CHUNK_SIZE], calibration)
        _append_rows(summary, rows, weights, seed, calibration)


def _compress_chunk(chunk: np.ndarray, calibration: Calibration) -> tuple[np.ndarray, Weights]:
    """Compress scalars to a few quantiles, weighted to have the same sufficient statistics.

    This is much faster than halving. If calibration fails, all the rows are returned.
    """
    if len(chunk) >= 8 * _QUANTILE_COUNT:
        # Space the ranks uniformly in log-odds, so that each extreme row has weight 1.
        max_logit = np.log(2 * len(chunk))
        levels = scipy_special.expit(np.linspace(-max_logit, max_logit, _QUANTILE_COUNT))
        edges = np.r_[0, (len(chunk) * levels).round(), len(chunk)].astype(int)
        counts = np.diff(edges)
        rows, indices = np.sort(chunk), (edges[:-1] + counts // 2)[counts > 0]
        weights = calibration.calibrate_quantiles(rows, indices, counts[counts > 0] * 1.0)
        if weights is not None:
            return rows[indices], weights
    return chunk, np.ones(len(chunk))


def _append_rows(
    summary: Summary,
    batch: np.ndarray,
    counts: Weights,
    seed: np.ndarray,
    calibration: Calibration | None,
) -> None:
    """Append weighted rows in place, halving the summary whenever it is full."""
    rows, weights, filled, halvings, *_ = summary
    while len(batch):
        if filled == len(rows):
            selected, selected_weights = _halve_rows(
                rows, weights, np.random.default_rng([*seed, int(halvings)]), calibration
            )
            count = len(selected)
            rows[:count], weights[:count], weights[count:] = selected, selected_weights, 0
            filled[...] = count
            halvings += 1
        count = min(len(batch), len(rows) - int(filled))
        rows[filled:][:count], weights[filled:][:count] = batch[:count], counts[:count]
        batch, counts = batch[count:], counts[count:]
        filled += count


def _compute_importance(rows: np.ndarray, weights: Weights, features: Table | None) -> Weights:
    """Return each row's sampling importance, which is highest for outliers and rare values."""
    table = rows.reshape(len(rows), -1)
    squares = np.square(
        standardize_columns(table.astype(np.float64), weights) if features is None else features
    )
    importance = 2 + squares @ np.full(squares.shape[1], 1 / squares.shape[1])
    if features is None or rows.ndim == 1:
        rarity = np.zeros(len(rows))
        for column in table.T:
            # Scalars are already sorted and distinct, followed by padding of weight 0.
            index = np.arange(len(rows)) if rows.ndim == 1 else np.unique_inverse(column)[1]
            mass = np.bincount(index, weights)
            tail_mass = np.minimum(mass.cumsum(), mass[::-1].cumsum()[::-1])
            rarity += 1 / np.where(tail_mass > 0, tail_mass, np.inf)[index]
        importance += rarity / np.average(rarity, weights=weights)
    return importance


def _halve_rows(
    rows: np.ndarray, weights: Weights, rng: np.random.Generator, calibration: Calibration | None
) -> tuple[np.ndarray, Weights]:
    """Subsample at most half the rows, reweighted so that sums are unbiased, or calibrated.

    Equal scalars are merged, which is exact for counts and labels. If too many remain, they are
    sampled systematically in sorted order. The extremes of each column are always retained.
    """
    target_size = len(rows) // 2
    if rows.ndim == 1:
        values, index = np.unique(rows, return_inverse=True)
        if len(values) <= target_size:
            return values, np.bincount(index, weights)
        # Pad with weight 0, so that the statistics are compiled for one shape.
        rows, weights = np.resize(values, len(rows)), np.bincount(index, weights, len(rows))
    else:
        order = rng.permutation(len(rows))
        rows, weights = rows[order], weights[order].astype(np.float64)
    features = None if calibration is None else calibration.compute_features(rows, weights)
    mass = weights * _compute_importance(rows, weights, features)
    is_certain = np.zeros(len(rows), bool)
    is_certain[np.r_[rows.argmin(0).ravel(), rows.argmax(0).ravel()]] = True
    while True:  # a row whose mass exceeds the sampling interval is selected with certainty
        interval = mass[~is_certain].sum() / (target_size - is_certain.sum())
        if not (is_heavy := ~is_certain & (mass > interval)).any():
            break
        is_certain |= is_heavy
    strata = np.floor(
        np.cumsum(np.where(is_certain, 0, mass)) / interval + rng.uniform(1e-6, 1 - 1e-6)
    )
    is_selected = is_certain | (np.diff(strata, prepend=0) > 0)
    is_sampled = ~is_certain[is_selected]
    selected_weights = weights[is_selected] * np.where(is_sampled, interval / mass[is_selected], 1)
    selected_weights[is_sampled] *= weights[~is_certain].sum() / selected_weights[is_sampled].sum()
    if calibration is None or features is None:
        return rows[is_selected], selected_weights
    return calibration.calibrate(
        rows, weights, features, np.flatnonzero(is_selected), selected_weights
    )
