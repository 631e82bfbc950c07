"""A distribution over one probability."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape, select_tree
from jaxinfo._core.numerics import stirling
from jaxinfo._kernels.categorical import make_binary_params
from jaxinfo._kernels.special import dirichlet
from jaxinfo._kernels.special.gamma_densities import beta_log_density, compute_beta_residual
from jaxinfo._kernels.special.tails import LogTails, beta_tails
from jaxinfo.distributions._numerical.node_densities import interpolate_log_prob
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.continuous import Continuous
from jaxinfo.distributions.dirichlet import Dirichlet
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.fit_hooks import FitTraits


class Beta(Continuous, ExponentialFamily, builtin=True):
    """A density ∝ x^(alpha − 1)·(1 − x)^(beta − 1) on [0, 1].

    Args:
        alpha: positive, of shape `batch`.
        beta: likewise.

    Example:
        >>> print(f"{ji.kl_divergence(ji.Beta(1e6, 3e6), ji.Beta(1.001e6, 3e6)):.4f}")
        0.3748
    """

    _constraints = {"alpha": constraints.positive, "beta": constraints.positive}
    fit_traits = FitTraits("strictly between 0 and 1")

    alpha: PerBatch
    beta: PerBatch

    def __init__(self, alpha: Numbers, beta: Numbers):
        self._set_parameters(alpha=alpha, beta=beta)

    @property
    def as_dirichlet(self) -> Dirichlet:
        """The distribution of (1 − X, X)."""
        return Dirichlet.unchecked(concentration=jnp.stack([self.beta, self.alpha], -1))

    def _from_pair(self, pair: Dirichlet) -> Self:
        return self.unchecked(alpha=pair.concentration[..., 1], beta=pair.concentration[..., 0])

    def _bounds(self) -> tuple[float, float]:
        return 0, 1

    def _interior_point(self) -> float:
        return 0.5

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return beta_log_density(self.alpha, self.beta, x)

    def _log_tails(self, x: Points) -> LogTails:
        return beta_tails(self.alpha, self.beta, make_binary_params(1.0, x))

    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Points:
        # Floats are dense near 0 and not near 1, so the upper half is reflected.
        pair = self.alpha, self.beta
        reflected = (*pair[::-1], 1 - anchor, -offset)
        alpha, beta, anchor, offset = select_tree(anchor > 0.5, reflected, (*pair, anchor, offset))
        return interpolate_log_prob(Beta.unchecked(alpha=alpha, beta=beta), anchor, offset)

    @property
    def open_bounds(self) -> tuple[float, ...]:
        return 0, 1

    def log_prob_of_samples(self, x: Points, logs: Array | None) -> Float[Array, "*points"]:
        if logs is None:
            return self.unchecked_log_prob(x)
        is_near_one = (logs[..., 1] < -1) & (x <= 1)
        pair = jnp.stack([jnp.where(is_near_one, jnp.exp(logs[..., 1]), 1 - x), x], -1)
        return self.as_dirichlet.log_prob_of_samples(pair, logs[..., ::-1, None]) + jnp.where(
            x > 1, -jnp.inf, 0
        )

    def _sample_with_logs(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        pairs, logs = self.as_dirichlet._sample_with_logs(key, shape)
        return jnp.minimum(pairs[..., 1], 1 - jnp.finfo(pairs.dtype).epsneg), logs[..., ::-1, 0]

    def _entropy(self) -> PerBatch:
        return self.as_dirichlet._entropy()

    def negentropy(self) -> PerBatch:
        total, gamma_negentropy = self.alpha + self.beta, stirling.gamma_negentropy
        gamma_terms = (
            gamma_negentropy(self.alpha) + gamma_negentropy(self.beta) - gamma_negentropy(total)
        )
        return gamma_terms - stirling.log_minus_digamma(total) - jnp.log1p(1 / total) / 2

    def raise_to_power(self, alpha: Array) -> Self:
        return self._from_pair(self.as_dirichlet.raise_to_power(alpha))

    def _mean(self) -> PerBatch:
        return self.as_dirichlet._mean()[..., 1]

    def mean_relative_to(self, origin: Array) -> PerBatch:
        return compute_beta_residual(self.alpha, self.beta, origin) / (self.alpha + self.beta)

    def _mode(self) -> PerBatch:
        return self.as_dirichlet._mode()[..., 1]

    def _variance(self) -> PerBatch:
        return self.as_dirichlet._variance()[..., 1]

    def _skewness(self) -> PerBatch:
        return self.as_dirichlet._skewness()[..., 1]

    def _kurtosis(self) -> PerBatch:
        return self.as_dirichlet._kurtosis()[..., 1]

    def compute_jensen_gap(self) -> PerBatch:
        total = self.alpha + self.beta
        return stirling.log_minus_digamma(self.alpha) - stirling.log_minus_digamma(total)

    def _natural(self) -> tuple[Array, ...]:
        return self.alpha - 1, self.beta - 1

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return jnp.log(x), jnp.log1p(-x)

    def _log_normalizer(self) -> PerBatch:
        return self.as_dirichlet._log_normalizer()

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"alpha": natural[0] + 1, "beta": natural[1] + 1}

    def can_fit(self, data: Data) -> Array:
        return (data >= jnp.finfo(data.dtype).tiny) & (data < 1)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        pairs = jnp.stack([1 - data, data], -1)
        return self._from_pair(Dirichlet.unchecked()._estimate(pairs, weights))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        pair_step = jnp.stack([step["beta"], step["alpha"]], -1)
        return self._from_pair(self.as_dirichlet._displaced({"concentration": pair_step}))

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        step_size = lax.rsqrt(1 + self.alpha * self.beta / (self.alpha + self.beta))
        return self._replace(
            **{k: x * jnp.exp(step_size * step[k]) for k, x in self.parameters.items()}
        )

    def widths(self) -> PerBatch:
        return self.as_dirichlet.widths()[..., 1]


@kl_rules.register(Beta, Beta)
def _kl(p: Beta, q: Beta) -> PerBatch:
    return dirichlet.divergence(p.as_dirichlet.concentration, q.as_dirichlet.concentration)
