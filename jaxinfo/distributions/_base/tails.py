"""The default tails and quantiles, which are computed numerically from the density."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import compute_dtype
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.sharding import with_batch_sharding
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions._base.core import Points
from jaxinfo.distributions._base.moments import MomentMixin
from jaxinfo.distributions._base.tail_protocol import SupportsTails
from jaxinfo.distributions._numerical import breakpoints, masses, numerical_tails, quantiles
from jaxinfo.distributions._numerical.node_densities import interpolate_log_prob


class TailMixin(SupportsTails, MomentMixin):
    """A family that has closed forms overrides `_log_tails` and `_quantile`."""

    def _log_tails(self, x: Points) -> LogTails:
        """`unchecked_log_tails` between the bounds of the support."""
        return numerical_tails.integrate_log_tails(self, x)

    def _quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        x = quantiles.bisect_quantile(self, log_below, log_above)
        if self.is_discrete:
            return x
        x = quantiles.attach_implicit_gradient(self, x, log_below, log_above)
        return jnp.where(x == 0, 0, x) if self.has_atom_at_zero else x

    @property
    def has_tails(self) -> bool:
        return (
            type(self)._log_tails is not TailMixin._log_tails
            or type(self).unchecked_log_tails is not TailMixin.unchecked_log_tails
        )

    def unchecked_log_tails(self, x: Points) -> LogTails:
        return masses.extend_log_tails(self, x, type(self)._log_tails)

    def unchecked_log_mass(self, low: Points, high: Points) -> Float[Array, "*points"]:
        return masses.compute_log_mass(self, low, high)

    def unchecked_quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        return self._quantile(log_below, log_above)

    def _get_breakpoints(self) -> breakpoints.Breakpoints:
        bounds = [breakpoints.as_breakpoint(self, bound) for bound in self._bounds()]
        return bounds + [x for d in self._inner_distributions() for x in d._get_breakpoints()]

    def _find_peaks(self) -> breakpoints.Breakpoints:
        if inner := self._inner_distributions():
            return [x for d in inner for x in d._find_peaks()]
        try:
            return [breakpoints.as_breakpoint(self, jnp.asarray(self._mode()))]
        except NotImplementedError:
            return [breakpoints.search_peaks(self)]

    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Float[Array, "*points"]:
        return interpolate_log_prob(self, anchor, offset)


@compiled("is_upper", "is_log")
def evaluate_tail(d: SupportsTails, x: Array, is_upper: bool, is_log: bool) -> Array:
    """Return one tail probability or its logarithm, with NaN for invalid batch elements."""
    dtype = compute_dtype(d, x)
    operands = (d.cast(dtype), d.batch_shape), (x.astype(dtype), x.shape)
    log_below, log_above = with_batch_sharding(type(d).unchecked_log_tails, *operands)
    log_tail = log_above if is_upper else log_below
    return mask_invalid(log_tail if is_log else masses.exp_log_prob(log_tail), d.is_valid())
