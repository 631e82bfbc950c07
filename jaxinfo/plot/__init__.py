"""Figures, drawn on the host. They need matplotlib: `pip install matplotlib`."""

from jaxinfo.plot.densities import density
from jaxinfo.plot.diagnostics import history, qq
from jaxinfo.plot.matrices import mutual_information_matrix
from jaxinfo.plot.saliency import saliency_overlay, token_saliency

__all__ = [
    "density",
    "history",
    "mutual_information_matrix",
    "qq",
    "saliency_overlay",
    "token_saliency",
]
