"""The entropy and moments of a scalar family with no closed form, by integrating its density."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxinfo._core.arrays import Scalar
from jaxinfo._core.numerics.special import clip_to_nonnegative, safe_sqrt, weighted_expm1mx
from jaxinfo.distributions._numerical.node_densities import map_batch_elements
from jaxinfo.distributions._numerical.panel_table import PerNode, discretize
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.empirical import Atoms
from jaxinfo.distributions.interval import get_exclusive_lower_bound

_FAR_LOG_MASS = -70.0
CLOSE_KL = 0.1  # below this KL, a sum of log-ratios suffers cancellation


def _integrate_moment(d: Distribution, order: int) -> Scalar:
    """Return the mean, stddev or a standardized moment; infinite if the far tails dominate it."""
    nodes = discretize(d)
    max_index = jnp.unravel_index(nodes.log_mass.argmax(), nodes.log_mass.shape)
    origin, origin_offset = lax.stop_gradient((nodes.anchor[max_index[1]], nodes.offset[max_index]))
    x = jnp.where(nodes.log_mass > -1e4, (nodes.anchor - origin) - origin_offset + nodes.offset, 0)
    unit = lax.stop_gradient(
        nodes.compute_expectation(jnp.where(nodes.log_mass > -20, jnp.abs(x), 0))
    )
    unit = jnp.where(unit > 0, unit, 1)

    def mean_power(x: PerNode, power: int) -> Scalar:
        magnitude = lax.stop_gradient(jnp.maximum(jnp.abs(x), unit))
        log_magnitude = jnp.where(
            magnitude < 1e30 * unit, jnp.log(magnitude / unit), jnp.log(magnitude) - jnp.log(unit)
        )
        terms = jnp.exp(nodes.log_mass + power * log_magnitude) * (x / magnitude) ** power
        is_far = lax.stop_gradient(nodes.log_mass < _FAR_LOG_MASS) & (log_magnitude > 20)
        positive_far, negative_far = (
            jnp.where(is_far & (sign * terms > 0), sign * terms, 0).sum() for sign in (1, -1)
        )
        limit = 0.1 * jnp.where(is_far, 0, jnp.abs(terms)).sum()
        return (
            terms.sum()
            + jnp.where(positive_far > limit, jnp.inf, 0)
            - jnp.where(negative_far > limit, jnp.inf, 0)
        )

    mean = unit * mean_power(x, 1)
    if order == 1:
        return origin + (origin_offset + mean)
    x -= jnp.where(jnp.isinf(mean), 0, mean)
    second = mean_power(x, 2)
    return unit * safe_sqrt(second) if order == 2 else mean_power(x, order) / second ** (order / 2)


def _map_integral(function: Callable[..., Scalar], *distributions: Distribution) -> PerBatch:
    if distributions[0]._contains(Atoms | Classes):
        raise distributions[0]._make_not_implemented_error(
            "sums over a table of probabilities: mask the table instead"
        )
    return map_batch_elements(function, distributions)


class Integrated(Distribution):
    def _moment(self, order: int) -> PerBatch:
        return _map_integral(lambda d: _integrate_moment(d, order), self)

    def _mean(self) -> PerBatch:
        return self._moment(1)

    def _stddev(self) -> PerBatch:
        return self._moment(2)

    def _skewness(self) -> PerBatch:
        return self._moment(3)

    def _kurtosis(self) -> PerBatch:
        return self._moment(4) - 3

    def _entropy(self) -> PerBatch:
        def entropy(d: Distribution) -> Scalar:
            nodes = discretize(d)
            return 0 - nodes.compute_expectation(nodes.log_density)

        return _map_integral(entropy, self)


def sum_discrete_kl(p: Distribution, q: Distribution) -> PerBatch:
    """Return KL(p‖q) between two integer-valued distributions, by summation."""

    def kl(p: Distribution, q: Distribution) -> Scalar:
        nodes, (low, high) = discretize(p), map(jnp.asarray, p.support_bounds())
        has_mass, mass = nodes.log_mass > -jnp.inf, jnp.exp(nodes.log_mass)
        log_q = q.unchecked_log_prob(
            jnp.where(mass > 0, nodes.offset, nodes.offset.ravel()[mass.argmax()])
        )
        is_infinite = (has_mass & ~q.in_support(nodes.offset)).any()
        log_ratios = jnp.where((mass > 0) & ~is_infinite, nodes.log_density - log_q, 0)
        direct_kl = nodes.compute_expectation(log_ratios)
        # For a close pair, sum non-negative terms, and add q's mass outside p's support.
        log_ratios = jnp.where(direct_kl < CLOSE_KL, log_ratios, 0)
        nonnegative_sum = weighted_expm1mx(
            mass, -log_ratios, jnp.exp(nodes.log_mass - log_ratios)
        ).sum()
        below, above = q.unchecked_log_tails(jnp.stack([get_exclusive_lower_bound(p, low), high]))
        stable_kl = nonnegative_sum + jnp.exp(below[0]) + jnp.exp(above[1])
        is_close = (direct_kl < CLOSE_KL) & (jnp.abs(stable_kl - direct_kl) < 1e-5)
        return jnp.where(
            is_infinite, jnp.inf, jnp.where(is_close, stable_kl, clip_to_nonnegative(direct_kl))
        )

    return _map_integral(kl, p, q)
