"""The negative binomial distribution, for overdispersed counts."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.numerics.compensated import log_cross_ratio
from jaxinfo._core.numerics.derivatives import with_derivative
from jaxinfo._core.numerics.moments import compute_mean_and_variance
from jaxinfo._core.numerics.special import clip_to_nonnegative, quotient
from jaxinfo._kernels.categorical import CategoricalParams
from jaxinfo._kernels.special import negative_binomial
from jaxinfo._kernels.special.tails import LogTails, beta_tails
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import Discrete, PerBatch, Points
from jaxinfo.distributions.fit_hooks import FitTraits
from jaxinfo.distributions.gamma import Gamma
from jaxinfo.distributions.poisson import Poisson

_MAX_FITTED_RATE = 1e7
_MIN_INFORMATION = 0.01  # bounds the step in a direction of low Fisher information


class NegativeBinomial(Discrete, builtin=True):
    """Poisson(λ) with λ ~ Gamma(concentration, rate).

    The mean is concentration/rate, and the variance is 1 + 1/rate times that. A fit to counts
    whose variance is below their mean tends to the Poisson limit, where both parameters are large.

    Args:
        concentration: positive, of shape `batch`.
        rate: likewise.

    Example:
        >>> d = ji.NegativeBinomial(3.0, 0.5)
        >>> print(d.mean(), d.variance())
        6.0 18.0
    """

    _constraints = Gamma.parameter_constraints()
    fit_traits = FitTraits("whole numbers of at least 0")

    concentration: PerBatch
    rate: PerBatch

    def __init__(self, concentration: Numbers, rate: Numbers):
        self._set_parameters(concentration=concentration, rate=rate)

    @property
    def _prior(self) -> Gamma:
        return Gamma.unchecked(**self.parameters)

    def _bounds(self) -> tuple[float, float]:
        return 0, math.inf

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        # Every derivative in the rate goes through this one mean. Near the Poisson limit, the
        # derivatives in the two parameters then cancel along the ridge of equal means.
        mean = self._mean()
        excess = with_derivative(-self._prior.mean_relative_to(x), x - mean)
        return negative_binomial.log_prob(self.concentration, x, mean, excess)

    def _log_tails(self, x: Points) -> LogTails:
        params = CategoricalParams(
            jnp.stack([jnp.ones_like(self.rate), self.rate], -1), are_probs=True
        )
        return beta_tails(self.concentration, jnp.floor(x) + 1, params)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        first, second = jax.random.split(key)
        return Poisson.unchecked(rate=self._prior._sample(first, shape))._sample(second, shape)

    def _entropy(self) -> PerBatch:
        return negative_binomial.entropy(self.concentration, self._mean())

    def _mean(self) -> PerBatch:
        return quotient(self.concentration, self.rate)

    def _variance(self) -> PerBatch:
        return self._mean() + quotient(self._mean(), self.rate)

    def _skewness(self) -> PerBatch:
        return (2 + self.rate) * lax.rsqrt(self.concentration) * lax.rsqrt(1 + self.rate)

    def _kurtosis(self) -> PerBatch:
        return 6 / self.concentration + 1 / self._variance()

    def _mode(self) -> PerBatch:
        return jnp.floor(self._prior._mode())

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        mean, variance = compute_mean_and_variance(data, weights)
        mean = jnp.maximum(mean, 1e-10)
        # Stay away from the Poisson limit, where the gradient is 0 whether or not it is the
        # optimum.
        rate = 1 / jnp.maximum(variance / mean - 1, 0.05)
        return self.unchecked(concentration=mean * rate, rate=rate)

    def off_boundary(self) -> Self:
        return self._replace(concentration=jnp.maximum(self.concentration, 0.01 * self.rate))

    def _compute_log_mean_step(self) -> PerBatch:
        """The change in the logarithm of the mean whose Fisher information is 1."""
        return lax.rsqrt(self.concentration / (1 + self.rate) + _MIN_INFORMATION)

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        # The mean is orthogonal to the concentration, which is parameterized by
        # √log(variance/mean). In that the Poisson limit is a regular minimum at 0, and not a
        # plateau at infinity.
        a, dispersion, fraction = self.concentration, jnp.log1p(1 / self.rate), 1 / (1 + self.rate)
        # The Fisher information in log a, approximately.
        remainder = a * jnp.maximum(dispersion - fraction - fraction**2 / 2, 0)
        information = (a * fraction**2 / 2 + remainder / (1 + remainder)) / (1 + a)
        step_size = lax.rsqrt(4 * dispersion * information / fraction**2 + 10 * _MIN_INFORMATION)
        root, min_dispersion = jnp.sqrt(dispersion), 1 / _MAX_FITTED_RATE
        growth = ((root + step_size * step["concentration"]) ** 2 + min_dispersion) / (
            root**2 + min_dispersion
        )
        factor = quotient(jnp.expm1(dispersion), jnp.expm1(dispersion * growth))
        rate = self.rate * factor * jnp.exp(self._compute_log_mean_step() * step["rate"])
        return self._replace(concentration=a * factor, rate=rate)

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        step_size = self._compute_log_mean_step()
        return self._replace(
            **{k: x * jnp.exp(step_size * step[k]) for k, x in self.parameters.items()}
        )

    def cluster_features(self, data: Data) -> Data:
        return jnp.cbrt(data)


@kl_rules.register(NegativeBinomial, NegativeBinomial)
def _kl(p: NegativeBinomial, q: NegativeBinomial) -> PerBatch:
    # The KL decomposes exactly through the distribution with p's mean and q's concentration.
    a, b, mean = p.concentration, q.concentration, p._mean()
    excess = q._mean() * jnp.expm1(log_cross_ratio(a, q.rate, b, p.rate))
    shapes = clip_to_nonnegative(negative_binomial.shape_divergence(a, b, mean))
    return shapes + negative_binomial.mean_divergence(b, mean, q._mean(), excess)
