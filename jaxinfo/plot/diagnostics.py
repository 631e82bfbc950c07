"""Diagnostic plots of a fit."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo.fitting.result import FitResult
from jaxinfo.fitting.selection.goodness import ValueCounts, evaluate_on_host
from jaxinfo.plot.axes import get_axes, set_integer_ticks, set_log_scales
from jaxinfo.plot.plot_data import read_plot_data

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 2000


def qq(
    d: Any,
    data: Numbers,
    *,
    weights: Numbers = None,
    label: str | None = None,
    log: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the sorted data against the quantiles of `d`. A good fit lies along the diagonal.

    The i-th of n values is paired with the quantile (i − ½)/n. If `d` is correct, it lies in the
    gray band 95% of the time. At most 2,000 rows are shown, including the extreme ones.

    Args:
        d: a distribution of scalars, or a fit's result as for `density`.
        data: shape `(rows,)`.
        weights: how many times each row counts.
        label: of the points, in a legend.
        log: whether both axes are logarithmic.
        ax: where to draw; by default the current axes.

    Returns:
        The axes.

    Raises:
        ValueError: If `d` is not scalar, or `data` has no finite values.

    Example:
        >>> ji.plot.qq(ji.Uniform(0, 4), [3.0, 1.0]).lines[0].get_xydata().tolist()
        [[1.0, 1.0], [3.0, 3.0]]
    """
    plot_data = read_plot_data(d, data, weights, None, label)
    if plot_data.distributions[0].event_shape:
        raise ValueError("`d` must be a distribution of scalars, since vectors have no quantiles.")
    if not len(plot_data.points):
        raise ValueError("`data` has no finite values.")
    counts = ValueCounts.of(plot_data.points, plot_data.weights).wrap_to_support(
        plot_data.distributions[0]
    )
    row_count = max(round(counts.weights.sum()), len(counts.values))
    ranks = np.arange(row_count) if row_count <= _MAX_POINTS else _subsample_ranks(row_count)
    levels = (ranks + 0.5) / row_count
    empirical_cdf = counts.weights.cumsum() / counts.weights.sum()
    observed = counts.values[np.searchsorted(empirical_cdf, levels)]
    ax = get_axes(ax)
    set_log_scales(ax, log and "xy")
    quantiles = [_compute_quantiles(d, levels) for d in plot_data.distributions]
    for expected, name in zip(quantiles, plot_data.labels, strict=True):
        ax.plot(expected, observed, "o", markersize=3, label=name)
    ax.plot(*[quantiles[0][[0, -1]]] * 2, color="0.4", linewidth=1, zorder=1.5)
    ax.autoscale_view()
    limits = ax.get_ylim()
    # The CDF at the i-th of n order statistics has a beta distribution.
    band_levels = (
        scipy_special.betaincinv(ranks + 1, row_count - ranks, p) for p in (0.025, 0.975)
    )
    low, high = (_compute_quantiles(plot_data.distributions[0], x) for x in band_levels)
    ax.fill_between(quantiles[0], low, high, color="0.88", linewidth=0, zorder=0)
    ax.set_ylim(limits, auto=None)
    if plot_data.distributions[0].is_discrete:
        set_integer_ticks(ax.xaxis, quantiles[0])
        set_integer_ticks(ax.yaxis, observed)
    ax.set(xlabel="fitted quantile", ylabel=f"observed {plot_data.names[0] or 'quantile'}")
    if any(plot_data.labels):
        ax.legend(fontsize="small")
    return ax


def _subsample_ranks(row_count: int) -> np.ndarray:
    """Return ranks spaced uniformly in log-odds, which includes every rank in the tails."""
    log_odds = np.linspace(-1, 1, _MAX_POINTS) * np.log(2 * row_count)
    return np.unique(np.floor(row_count * scipy_special.expit(log_odds)))


def _compute_quantiles(d: Any, levels: np.ndarray) -> np.ndarray:
    return evaluate_on_host(d, "quantile", levels.clip(max=1 - np.finfo(d.float_type).epsneg))


def history(result: FitResult, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the objective at each step of a fit, with a line for each fit of a batch.

    A validation loss is drawn beside it, dashed.

    Args:
        result: the result of a fit.
        ax: where to draw; by default the current axes.

    Returns:
        The axes.

    Raises:
        TypeError: If `result` is not a `FitResult`.

    Example:
        >>> ji.plot.history(ji.fit(ji.Poisson, [1, 2, 4])).get_xlabel()
        'step'
    """
    if not isinstance(result, FitResult):
        raise TypeError(f"`result` must be the result of a fit, not {type(result).__name__}.")
    ax, has_validation = get_axes(ax), result.validation_history is not None
    for index in np.ndindex(result.steps.shape):
        losses = np.asarray(result.history)[index][: result.steps[index]]
        steps, has_label = np.arange(1, len(losses) + 1), has_validation and not any(index)
        ax.plot(steps, losses, ".-", markersize=3, label="training" if has_label else None)
        if has_validation:
            held_out = np.asarray(result.validation_history)[index][: len(steps)]
            ax.plot(steps, held_out, "--", label="validation" if has_label else None)
    if has_validation:
        ax.legend()
    set_integer_ticks(ax.xaxis, np.asarray(result.steps))
    ax.set(xlabel="step", ylabel="loss (nats)")
    return ax
