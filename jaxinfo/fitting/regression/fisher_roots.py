"""Square roots of the Fisher information of one row, for the families of common regressions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.binomial import Binomial
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.laplace import Laplace
from jaxinfo.distributions.log_normal import LogNormal
from jaxinfo.distributions.multinomial import Multinomial
from jaxinfo.distributions.normal import Normal
from jaxinfo.distributions.poisson import Poisson
from jaxinfo.fitting.data.model import unwrap_distribution

_MIN_DISPERSION = 1e-6


class FisherRoot(NamedTuple):
    """Arrays whose Jacobians J in the model's parameters give the information Σ JᵀJ.

    That of `log_scale` must first be multiplied by `compute_scale_factor`.
    """

    location: Array
    log_scale: Array | None = None
    dispersion: Array | None = None  # of each target, with an expected value of 1


def compute_scale_factor(dispersion: Scalar, d: Distribution) -> Scalar:
    """Return the factor of `log_scale` under which one step corrects a mean `dispersion` exactly.

    Its square is the logarithmic mean of the observed and the expected information. With the
    expected one alone, the step would grow linearly in `dispersion`, not as its logarithm.
    """
    log = jnp.log(jnp.maximum(dispersion, _MIN_DISPERSION))
    power = 1 if isinstance(unwrap_distribution(d), Laplace) else 2
    return jnp.sqrt(power * jnp.where(log == 0, 1, jnp.expm1(log) / log))


def _scale_tangent(values: Array, factor: Array) -> Array:
    """An infinite value, such as the logit of a masked class, carries no information."""
    factor = lax.stop_gradient(factor)
    return jnp.where(jnp.isfinite(values) & (factor > 0), values * factor, 0)


def _compute_location_scale_root(d: Any, targets: Array, power: int) -> FisherRoot:
    """For a density proportional to exp(−|z|^power / power)."""
    dispersion = lax.stop_gradient(jnp.abs((targets - d.loc) / d.scale) ** power)
    parts = d.loc / lax.stop_gradient(d.scale), jnp.log(d.scale), dispersion
    return FisherRoot(*jnp.broadcast_arrays(*parts))


def _compute_poisson_root(d: Poisson, targets: Array) -> FisherRoot:
    factor = jnp.where(d.rate > 0, lax.rsqrt(d.rate), 0)
    return FisherRoot(jnp.broadcast_to(_scale_tangent(d.rate, factor), targets.shape))


def _compute_binary_root(d: Bernoulli | Binomial, targets: Array) -> FisherRoot:
    unnormalized_prob = jnp.exp(-jnp.abs(logits := d.logits))
    factor = jnp.sqrt(unnormalized_prob * getattr(d, "total_count", 1)) / (1 + unnormalized_prob)
    return FisherRoot(jnp.broadcast_to(_scale_tangent(logits, factor), targets.shape))


def linearize_log_probs(d: Any) -> Array:
    """Return finite values whose first derivatives are those of `d.log_probs`.

    From logits, these are several times faster to differentiate in forward mode.
    """
    if set(d.parameters) - {"total_count"} != {"logits"}:
        return jnp.where(jnp.isfinite(d.log_probs), d.log_probs, 0)
    probs, is_finite = lax.stop_gradient(d.probs), jnp.isfinite(d.logits)
    logits = jnp.where(is_finite, d.logits, 0)
    mean = matmul(probs * logits, jnp.ones((logits.shape[-1], 1), probs.dtype))
    return jnp.where(is_finite, logits - mean, 0)


def _compute_class_root(d: Categorical | Multinomial, targets: Array) -> FisherRoot:
    if isinstance(d, Categorical):
        counts, shape = d.probs, (*targets.shape, d.num_classes)
    else:
        counts, shape = d.probs * d.total_count[..., None], targets.shape
    root = _scale_tangent(linearize_log_probs(d), jnp.sqrt(counts))
    return FisherRoot(jnp.broadcast_to(root, shape))


_ROOTS: dict[type, Callable[[Any, Array], FisherRoot]] = {
    Normal: lambda d, targets: _compute_location_scale_root(d, targets, 2),
    LogNormal: lambda d, targets: _compute_location_scale_root(d, jnp.log(targets), 2),
    Laplace: lambda d, targets: _compute_location_scale_root(d, targets, 1),
    Poisson: _compute_poisson_root,
    Bernoulli: _compute_binary_root,
    Binomial: _compute_binary_root,
    Categorical: _compute_class_root,
    Multinomial: _compute_class_root,
}


def has_fisher_root(d: Distribution) -> bool:
    return has_fisher_root(d.base) if isinstance(d, Independent) else type(d) in _ROOTS


def compute_fisher_root(d: Distribution, targets: Array) -> FisherRoot:
    if isinstance(d, Independent):
        return compute_fisher_root(d.base, targets)
    return _ROOTS[type(d)](d, targets)
