"""The standardization under which a location-scale family is fitted."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.data.incomplete import Incomplete, make_imputed_sample
from jaxinfo.fitting.data.sample import Sample


class Units(NamedTuple):
    """raw = shift + factor·standard. If `shift` is None, the family is fitted in raw units."""

    shift: Array | None
    factor: Array

    @classmethod
    def of(cls, template: Distribution, sample: Sample) -> "Units":
        imputed = make_imputed_sample(sample)
        rows, weights = lax.stop_gradient((imputed.rows, imputed.weights))
        if (statistics := fit_hooks.centre_and_spread(template, rows, weights)) is None:
            return cls(None, jnp.ones((), rows.dtype))
        center, scale = statistics
        magnitude = jnp.where(center == 0, 1, jnp.abs(center))
        fallback_scale = jnp.where(jnp.any(scale > 0), magnitude, magnitude.max())
        return cls(center, jnp.where(scale > 0, scale, fallback_scale))

    def standardize(self, rows: Any) -> Any:
        if isinstance(rows, Incomplete):
            return rows.map_values(self.standardize)
        return rows if self.shift is None else (rows - self.shift) / self.factor

    def to_raw(self, d: Distribution) -> Any:
        return d if self.shift is None else fit_hooks.rescaled(d, self.shift, self.factor)

    def to_standard(self, d: Distribution) -> Any:
        if self.shift is None:
            return d
        # Center before dividing, which would round away small deviations from a large offset.
        centered = fit_hooks.rescaled(d, -self.shift, jnp.ones_like(self.factor))
        return fit_hooks.rescaled(centered, jnp.zeros_like(self.shift), 1 / self.factor)
