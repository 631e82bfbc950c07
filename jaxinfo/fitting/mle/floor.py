"""The variance floor, which bounds a likelihood, and detection of fits that reach it."""

from collections.abc import Container

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Scalar
from jaxinfo._core.numerics.moments import get_min_relative_scale
from jaxinfo._core.tracing.sharding import take_rows
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.fitting.data.incomplete import PartiallyObserved, get_points
from jaxinfo.fitting.data.model import get_components, get_parameter_leaves
from jaxinfo.fitting.data.sample import Sample
from jaxinfo.fitting.data.units import Units

_MIN_FLOORED_FRACTION = 0.25
_MIN_INVOLVED_RATIO = 1e-4  # of a column's noise fraction to the largest


def compute_floor_penalty(d: Distribution) -> Scalar:
    """Return the floor's term of the loss. For a Gaussian it adds floor² to each variance."""
    if (widths := fit_hooks.widths(get_components(d))) is None:
        return jnp.zeros((), d.float_type)
    penalties = jnp.square(get_min_relative_scale(d.float_type) / widths) / 2
    if not isinstance(d, Mixture):
        return penalties.sum()
    return (d.mixing.class_probs() * penalties.reshape(len(penalties), -1).sum(-1)).sum()


def _compute_noise_fractions(
    d: Distribution, units: Units, fixed: Container[str]
) -> Float[Array, "components columns"]:
    """Return the fraction of each conditional variance that is due to the floor or rounding."""
    count = d.mixing.num_classes if isinstance(d, Mixture) else 1
    widths = fit_hooks.widths(get_components(d))
    if widths is None or "scale" in fixed or "scale_tril" in fixed:
        return jnp.zeros((count, 1))
    noise = jnp.asarray(get_min_relative_scale(d.float_type), d.float_type)
    if units.shift is not None:
        size = jnp.abs(units.shift + units.factor * get_parameter_leaves(d).get("loc", 0))
        noise = jnp.hypot(noise, jnp.finfo(noise.dtype).eps * size / units.factor / 24**0.5)
    return jnp.square(noise / widths).reshape(count, -1)


def _compute_exact_fraction(
    sample: Sample, fractions: Array
) -> Float[Array, "components 1"] | float:
    """Return the weight of the rows that observe exactly all columns of the narrowest direction.

    Only those rows gain from a collapse, so the floor ends as that fraction of the variance.
    """
    if not isinstance(sample.rows, PartiallyObserved):
        return 1.0
    is_exact = sample.rows.is_exact.reshape(len(sample.weights), 1, -1)
    is_involved = fractions >= _MIN_INVOLVED_RATIO * fractions.max(-1, keepdims=True)
    fraction = jnp.where((is_exact | ~is_involved).all(-1), sample.weights[:, None], 0).sum(0)
    return jnp.where(fraction > 0, fraction, 1)[:, None]


def find_floored(
    d: Distribution,
    sample: Sample,
    units: Units,
    fixed: Container[str],
    is_active_floor: Array | bool,
) -> tuple[Bool[Array, " columns"], Bool[Array, ""]]:
    """Return the mask of floored columns, and whether a component collapsed on varying data.

    With `is_active_floor` the smallest width counts as floored, however far above the floor it is.
    """
    fractions = _compute_noise_fractions(d, units, fixed)
    if is_active_floor is not False:
        fractions /= jnp.where(is_active_floor, jnp.minimum(fractions.max(), 1), 1)
    # A degenerate direction has a total fraction of 1, divided among the columns that it involves.
    threshold = _MIN_FLOORED_FRACTION * _compute_exact_fraction(sample, fractions)
    is_flat = fractions.sum(-1, keepdims=True) > threshold
    floored = is_flat & (fractions > threshold / fractions.shape[-1])
    if not isinstance(d, Mixture) or len(fractions) == 1:
        return floored[0], jnp.zeros((), bool)
    rows, is_active = get_points(sample.rows).reshape(len(sample.weights), -1), sample.weights > 0
    is_varying = ((rows != take_rows(rows, is_active.argmax())) & is_active[:, None]).any(0)
    is_empty = (d.mixing.class_probs() < 1e-10).any() & ("weights" not in fixed)
    return floored.any(0), (floored & is_varying).any() | is_empty
