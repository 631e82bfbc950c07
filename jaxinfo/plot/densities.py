"""A fitted density over its data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from jaxinfo._core.arrays import Numbers
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.empirical import Atoms
from jaxinfo.fitting.selection.goodness import evaluate_on_host
from jaxinfo.plot.axes import get_axes, set_integer_ticks, set_log_scales
from jaxinfo.plot.bins import choose_bin_count, compute_bin_edges, make_grid
from jaxinfo.plot.plot_data import PlotData, read_plot_data

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SAMPLE_COUNT = 4096
_TRIMMED_TAIL = 0.002  # the fraction at each end that linear axes omit


def density(
    fitted: Any,
    data: Numbers = None,
    *,
    columns: Sequence[Any] | None = None,
    weights: Numbers = None,
    label: str | None = None,
    log: bool | Literal["x", "y", "xy"] = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot a density over a histogram of its data, or in two dimensions contours over the points.

    The contours enclose 50%, 90% and 99% of the probability.

    Args:
        fitted: a distribution, or the result of any fit. A batch gives a curve for each of its
            first 20 elements, and a `Comparison` of scalars for each of its best four models.
        data: shape `(rows,)` or `(rows, columns)`. For a `fit_model` with inputs, the tuple
            `(inputs, targets)`; its predictions are averaged over the rows.
        columns: one or two to show, by index or by a DataFrame's names, for a Gaussian or a
            mixture of Gaussians with more. Or the name of one parameter of a posterior.
        weights: of the rows, for the histogram.
        label: of the curve, in a legend.
        log: the axes that are logarithmic; True means "x". Along such an axis the density is per
            decade, so that areas are still probabilities.
        ax: where to draw; by default the current axes.

    Returns:
        The axes.

    Raises:
        ValueError: If more than two columns are selected, `data` does not match `fitted`, or a
            logarithmic axis has no positive values.

    Example:
        >>> ji.plot.density(ji.Normal(0, 1), [0.3, -1.2, 0.8]).get_ylabel()
        'density'
    """
    plot_data = read_plot_data(fitted, data, weights, columns, label)
    if (width := len(plot_data.names)) > 2:
        raise ValueError(f"There are {width} columns. Choose one or two with `columns`.")
    key, ax = jax.random.key(0), get_axes(ax)
    samples = [
        np.asarray(d.sample(key, _SAMPLE_COUNT), float).reshape(_SAMPLE_COUNT, -1)
        for d in plot_data.distributions
    ]
    is_log = np.array(set_log_scales(ax, log))
    low, high = _compute_limits(plot_data.points, samples, is_log[:width], show_tails=any(is_log))
    if width == 1:
        _plot_curves(ax, plot_data, samples, low[0], high[0])
    else:
        _plot_contours(ax, plot_data, samples, np.array([low, high]), is_log)
        ax.set_ylabel(plot_data.names[1])
    ax.set_xlabel(plot_data.names[0] or ax.get_xlabel())
    if any(plot_data.labels):
        ax.legend(fontsize="small")
    return ax


def _compute_limits(
    points: np.ndarray, samples: list[np.ndarray], is_log: np.ndarray, show_tails: bool
) -> np.ndarray:
    """Return axis limits for nearly all of the data and of each distribution, up to a margin.

    With `show_tails`, the extent includes every row of the data.
    """

    def get_bounds(x: np.ndarray, tail: float = _TRIMMED_TAIL) -> np.ndarray | None:
        x = x[np.isfinite(x).all(1) & (x[:, is_log] > 0).all(1)]
        return np.quantile(_to_axis_scale(x, is_log), [tail, 1 - tail], axis=0) if len(x) else None

    data_bounds = get_bounds(points, 0 if show_tails else _TRIMMED_TAIL)
    sample_bounds = [x for x in map(get_bounds, samples) if x is not None]
    if not sample_bounds or (len(points) and data_bounds is None):
        raise ValueError("`log` needs positive values, and there are none.")
    result = np.array(sample_bounds)
    if data_bounds is not None:
        low, high = data_bounds
        extension = np.where(high > low, (high - low) / 3, np.inf)
        result = np.array([data_bounds, *result.clip(low - extension, high + extension)])
    low, high = result[:, 0].min(0), result[:, 1].max(0)
    margin = np.where(high > low, (high - low) / 8 * (len(low) > 1), 0.5)
    return _from_axis_scale(np.array([low - margin, high + margin]), is_log)


def _to_axis_scale(x: np.ndarray, is_log: np.ndarray) -> np.ndarray:
    return np.where(is_log, np.log10(np.where(is_log, x, 1)), x)


def _from_axis_scale(x: np.ndarray, is_log: np.ndarray) -> np.ndarray:
    return np.where(is_log, 10 ** np.where(is_log, x, 0), x)


def _choose_points(
    d: Distribution, samples: np.ndarray, low: float, high: float, is_log: bool
) -> np.ndarray:
    """Return the points at which to evaluate `d`."""
    if isinstance(d, Atoms):
        return np.unique(d.weighted_points()[0])
    if d.is_discrete:
        low, high = max(np.floor(low), 1 if is_log else float(d.support_bounds()[0])), np.ceil(high)
        return np.unique(make_grid(low, high, 81, is_log).round())
    # The samples resolve peaks that are narrower than the grid.
    x = np.union1d(make_grid(low, high, 400, is_log), samples[(samples > low) & (samples < high)])
    return x[x != 0]  # where a zero-inflated family has a probability, and not a density


def _choose_edges(
    d: Distribution, values: np.ndarray, is_log: bool, show_tails: bool
) -> np.ndarray:
    """Return bin edges that depend only on the data, so that several fits share one histogram."""
    shown = np.sort(values[values > 0] if is_log else values)
    trimmed_count = 0 if show_tails else int(_TRIMMED_TAIL * len(shown))
    low, high = shown[[trimmed_count, -1 - trimmed_count]]
    if not d.is_discrete:
        margin = 0.05 * (abs(low) or 1) * (low == high)
        return compute_bin_edges(values, low - margin, high + margin, is_log)
    x = _choose_points(d, values, low, high, is_log)
    if not isinstance(d, Atoms):
        max_bins = max(30, choose_bin_count(len(values)))
        if is_log:
            return np.unique(np.geomspace(x[0], x[-1] + 1, max_bins).round()) - 0.5
        width = np.ceil((x[-1] - x[0] + 1) / max_bins)
        return np.arange(x[0], x[-1] + width + 0.5, width) - 0.5
    padding = np.diff(x).min() / 2 if len(x) > 1 else 0.5
    return np.r_[x[0] - padding, (x[1:] + x[:-1]) / 2, x[-1] + padding]


def _plot_curves(
    ax: "Axes", plot_data: PlotData, samples: list[np.ndarray], low: float, high: float
) -> None:
    values, is_log = plot_data.points[:, 0], ax.get_xscale() == "log"
    reference = max(plot_data.distributions, key=lambda d: d.is_discrete)
    is_per_decade, bars = is_log and not reference.is_discrete, np.zeros(1)
    if len(values):
        edges = _choose_edges(reference, values, is_log, is_log or ax.get_yscale() == "log")
        # Not density=True, which would inflate the bars by the rows that lie outside them.
        bars = np.histogram(values, edges, weights=plot_data.weights)[0] / plot_data.weights.sum()
        widths = np.diff(np.log10(edges) if is_per_decade else edges)
        bars = bars if isinstance(reference, Atoms) else bars / widths
        ax.stairs(bars, edges, fill=True, color="0.85")
    for d, label, d_samples in zip(plot_data.distributions, plot_data.labels, samples, strict=True):
        x = _choose_points(d, d_samples[:, 0], low, high, is_log)
        heights = np.exp(evaluate_on_host(d, "log_prob", x.reshape(-1, *d.event_shape)))
        heights *= x * np.log(10) if is_per_decade else 1
        ax.plot(x, heights, "o" if d.is_discrete else "-", markersize=4, label=label)
    if bars.any() and ax.get_autoscaley_on():
        if ax.get_yscale() == "log":
            ax.set_ylim(bars[bars > 0].min() / 10, 4 * bars.max(), auto=None)
        elif ax.dataLim.y1 > 2 * bars.max():  # a spike or a pole would set the scale
            ax.set_ylim(0, 2 * bars.max(), auto=None)
    if reference.is_discrete:
        set_integer_ticks(ax.xaxis, np.r_[values, samples[0][:, 0]])
    ax.set_ylabel(
        "probability" if reference.is_discrete else "density" + " per decade" * is_per_decade
    )


def _plot_contours(
    ax: "Axes",
    plot_data: PlotData,
    samples: list[np.ndarray],
    limits: np.ndarray,
    is_log: np.ndarray,
) -> None:
    low, high = _to_axis_scale(limits, is_log)
    grid = _from_axis_scale(np.stack(np.meshgrid(*np.linspace(low, high, 200).T), -1), is_log)
    if len(plot_data.points):
        x, y = plot_data.points.T
        ax.scatter(x, y, s=8 if len(x) < 1000 else 3, color="0.6", linewidths=0)

    def compute_log_density(d: Distribution, x: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return evaluate_on_host(d, "log_prob", x) + np.log(x[:, is_log]).sum(1)

    for d, label, d_samples in zip(plot_data.distributions, plot_data.labels, samples, strict=True):
        (line,) = ax.plot([], [], label=label)  # reserves the next color and a legend entry
        levels = np.unique(np.nanquantile(compute_log_density(d, d_samples), [0.01, 0.1, 0.5]))
        surface = compute_log_density(d, grid.reshape(-1, 2)).reshape(grid.shape[:2])
        ax.contour(
            *grid.transpose(2, 0, 1), surface, levels, colors=[line.get_color()], linestyles="solid"
        )
