"""Helpers for matplotlib axes. Importing jaxinfo must not import matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinfo._core.checks import check_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis


def get_axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt

    return plt.gca() if ax is None else ax


def set_log_scales(ax: "Axes", log: Any) -> tuple[bool, bool]:
    """Apply `log`, and return whether the x and y axes are now logarithmic."""
    if log not in (True, False):
        check_choice(log, "log", ("x", "y", "xy"))
    for name in "x" if log is True else log or "":
        ax.set(**{f"{name}scale": "log"})
    return ax.get_xscale() == "log", ax.get_yscale() == "log"


def set_integer_ticks(axis: "Axis", values: np.ndarray) -> None:
    """Restrict the ticks of a linear `axis` to integers, if all `values` are integers."""
    from matplotlib.ticker import MaxNLocator

    if axis.get_scale() == "linear" and (values == np.round(values)).all():
        axis.set_major_locator(
            MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
