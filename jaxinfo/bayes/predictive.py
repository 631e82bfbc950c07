"""The posterior predictive distribution of a binomial count."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, Shape
from jaxinfo.distributions.base import Discrete, PerBatch, Points
from jaxinfo.distributions.beta import Beta
from jaxinfo.distributions.binomial import Binomial


class BetaBinomial(Discrete, builtin=True):
    """Binomial(total_count, p) with p ~ Beta(alpha, beta).

    It has `log_prob`, `sample`, `mean` and `variance`.

    Example:
        >>> print(f"{jnp.exp(ji.bayes.BetaBinomial(4, 1.0, 1.0).log_prob(3)):.3f}")
        0.200
    """

    _constraints = {"total_count": constraints.count} | Beta.parameter_constraints()

    total_count: PerBatch
    alpha: PerBatch
    beta: PerBatch

    def __init__(self, total_count: Numbers, alpha: Numbers, beta: Numbers):
        self._set_parameters(total_count=total_count, alpha=alpha, beta=beta)

    @property
    def _prior(self) -> Beta:
        return Beta.unchecked(alpha=self.alpha, beta=self.beta)

    def _bounds(self) -> tuple[float, Array]:
        return 0, self.total_count

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        a, b = jnp.broadcast_arrays(self.alpha + x, self.beta + (self.total_count - x))
        posterior = Beta.unchecked(alpha=a, beta=b)
        probability = compute_interior_mean(posterior)
        log_density_ratio = self._prior.unchecked_log_prob(probability)
        log_density_ratio -= posterior.unchecked_log_prob(probability)
        return (
            Binomial.unchecked(total_count=self.total_count, probs=probability).unchecked_log_prob(
                x
            )
            + log_density_ratio
        )

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        beta_key, binomial_key = jax.random.split(key)
        probabilities = self._prior.broadcast_to(shape).sample(beta_key)
        return Binomial(self.total_count, probs=probabilities).sample(binomial_key)

    def _mean(self) -> PerBatch:
        return self.total_count * self._prior.mean()

    def _variance(self) -> PerBatch:
        return (
            self.total_count * self._prior.variance() * (self.alpha + self.beta + self.total_count)
        )


def compute_interior_mean(d: Beta) -> PerBatch:
    """Return the mean, clipped below 1, where the density is 0 or infinite."""
    return jnp.minimum(d.mean(), 1 - jnp.finfo(d.float_type).epsneg)
