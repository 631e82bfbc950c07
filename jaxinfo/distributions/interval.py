"""Interval-censored observations."""

from typing import Any, NoReturn

import jax.numpy as jnp
from jax import lax

from jaxinfo._core.arrays import Numbers, select_tree
from jaxinfo._core.pytrees.record import Record
from jaxinfo._kernels.special.tails import Values
from jaxinfo.distributions._base.core import DistributionCore
from jaxinfo.distributions._base.tail_protocol import SupportsTails


class Interval(Record):
    """Censored or binned values, for `fit`, `fit_model` and `log_prob`. Both bounds are inclusive.

    The likelihood of a row is the probability of its interval, or the density if `low == high`.

    Attributes:
        low: of shape `(rows,)`, or one number for all. −inf means "at most `high`".
        high: likewise. inf means "at least `low`".

    Example:
        >>> times, has_failed = np.array([2.0, 3.0, 5.0]), np.array([True, True, False])
        >>> rows = ji.Interval(times, np.where(has_failed, times, np.inf))
        >>> print(f"{ji.fit(ji.Exponential, rows).distribution.rate:.2f}")
        0.20
    """

    low: Numbers
    high: Numbers

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("it is an `Interval`, and this needs exact values")


def get_exclusive_lower_bound(d: DistributionCore, x: Values) -> Values:
    """Return b such that X > b exactly when X ≥ x. It equals x unless `d` can have an atom at x."""
    if not (d.is_discrete or d.has_atom_at_zero):
        return x
    info = jnp.finfo(x.dtype)
    spacing = jnp.maximum(info.eps * jnp.abs(lax.stop_gradient(x)), info.tiny)
    return x - jnp.where(jnp.isfinite(x) if d.is_discrete else x == 0, spacing, 0)


def compute_interval_log_prob(
    d: SupportsTails, low: Values, high: Values, inside: Values, has_bins: bool = True
) -> Values:
    """`d.log_prob(Interval(low, high))`, given a finite point `inside` each interval.

    If `has_bins` is false, no interval has two distinct finite bounds, so one tail suffices.
    """
    is_exact = low == high
    exact = d.unchecked_log_prob(jnp.where(is_exact, low, inside))
    if has_bins:
        bounds = select_tree(
            is_exact, (-jnp.inf, jnp.inf), (get_exclusive_lower_bound(d, low), high)
        )
        return jnp.where(is_exact, exact, d.unchecked_log_mass(*bounds))
    has_low = low > -jnp.inf
    below, above = d.unchecked_log_tails(
        jnp.where(has_low, get_exclusive_lower_bound(d, low), high)
    )
    return jnp.where(is_exact, exact, jnp.where(has_low, above, below))


def select_finite_point(low: Values, high: Values) -> Values:
    """Return a finite point of each interval."""
    return jnp.where(jnp.isfinite(high), high, jnp.where(jnp.isfinite(low), low, 0))
