"""The interface that numerical tails, quantiles and quadrature use. `TailMixin` implements it."""

from abc import abstractmethod

from jaxtyping import Array, Float

from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions._base.core import Points
from jaxinfo.distributions._base.sampling import SamplingMixin


class SupportsTails(SamplingMixin):
    """A distribution of scalars. These methods do not convert or check their arguments."""

    @property
    @abstractmethod
    def has_tails(self) -> bool:
        """Whether the tails have a closed form. If not, they are integrated numerically."""

    @abstractmethod
    def unchecked_log_tails(self, x: Points) -> LogTails:
        """Return log P(X ≤ x) and log P(X > x), for any x."""

    @abstractmethod
    def unchecked_log_mass(self, low: Points, high: Points) -> Float[Array, "*points"]:
        """Return log P(low < X ≤ high), or −inf if that is empty. A bound may be infinite."""

    @abstractmethod
    def unchecked_quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        """Return the smallest x with P(X ≤ x) ≥ p, from log p and log(1 − p), both finite."""

    @abstractmethod
    def _get_breakpoints(self) -> list[Array | float]:
        """Return the points where the density jumps, has a kink or diverges."""

    @abstractmethod
    def _find_peaks(self) -> list[Array | float]:
        """Return a point near each local maximum of the density."""

    @abstractmethod
    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Float[Array, "*points"]:
        """Return `unchecked_log_prob` at anchor + offset, without rounding that sum."""
