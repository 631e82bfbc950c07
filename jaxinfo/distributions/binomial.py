"""The number of successes in repeated trials."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape, select_tree
from jaxinfo._core.numerics.special import clip_to_nonnegative
from jaxinfo._kernels import categorical
from jaxinfo._kernels.categorical import CategoricalParams
from jaxinfo._kernels.loops.items import any_over_batch
from jaxinfo._kernels.special import binomial, dirichlet, lattice
from jaxinfo._kernels.special.tails import LogTails, beta_tails
from jaxinfo.distributions._shared.registry import kl_rules, renyi_rules
from jaxinfo.distributions._shared.trials import Trials, scale_by_trial_count
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.fit_hooks import FitTraits


class Binomial(Trials, builtin=True):
    """P(k) = C(n, k)·pᵏ·(1 − p)ⁿ⁻ᵏ, with n = `total_count` and p = `probs` = sigmoid(`logits`).

    Pass `probs` or `logits`. Samples are integers in a floating dtype.

    Args:
        total_count: the number of trials, of shape `batch`.
        probs: the probability of success, of shape `batch`.
        logits: its log-odds, of shape `batch`.

    Example:
        >>> print(f"{ji.Binomial(4, probs=0.5).cdf(1):.4f}")
        0.3125
    """

    _constraints = {"total_count": constraints.count} | Bernoulli._constraints
    _trial_family = Bernoulli
    fit_traits = FitTraits("whole numbers from 0 to `total_count`", estimate_is_exact=True)

    @property
    def _bernoulli(self) -> Bernoulli:
        assert isinstance(self._trial, Bernoulli)
        return self._trial

    def _bounds(self) -> tuple[float, Array]:
        return 0, self.total_count

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        if "probs" in self.parameters:
            return binomial.log_prob_from_probs(self.total_count, x, self.parameters["probs"])
        return binomial.log_prob_from_logits(self.total_count, x, self.parameters["logits"])

    def _log_tails(self, x: Points) -> LogTails:
        rows, k = self._bernoulli.rows, jnp.floor(x)
        is_certain = ~rows.support.all(-1)
        values = jnp.where(is_certain[..., None], 1, rows.values)
        point = CategoricalParams(values, log_lo=rows.log_lo, are_probs=rows.are_probs)
        above, below = beta_tails(k + 1, jnp.maximum(self.total_count - k, 1), point)
        certain = jnp.where(rows.support, 0, -jnp.inf)
        return select_tree(is_certain, (certain[..., 0], certain[..., 1]), (below, above))

    def _count_rarer_outcome(self) -> tuple[Self, Array]:
        """Counts near a large total are not all representable, but their complements are."""
        name, is_flipped = self._child_names[1], self._bernoulli._asymmetry() < 0
        value = self.parameters[name]
        flipped = 1 - value if name == "probs" else -value
        return self._replace(**{name: jnp.where(is_flipped, flipped, value)}), is_flipped

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        rarer, is_flipped = jax.tree.map(lax.stop_gradient, self)._count_rarer_outcome()
        samples = lattice.sample(
            key, rarer.unchecked_log_prob, rarer._mode(), rarer._variance(), shape
        )
        return jnp.where(is_flipped, lax.stop_gradient(self.total_count) - samples, samples)

    def _entropy(self) -> PerBatch:
        d = self._count_rarer_outcome()[0]
        return lattice.entropy(
            d.unchecked_log_prob, d._mean(), d._variance(), d._bernoulli._asymmetry()
        )

    def _mean(self) -> PerBatch:
        return self.total_count * self._bernoulli._mean()

    def _variance(self) -> PerBatch:
        return self.total_count * self._bernoulli._variance()

    def _skewness(self) -> PerBatch:
        return self._bernoulli._skewness() / jnp.sqrt(self.total_count)

    def _kurtosis(self) -> PerBatch:
        return self._bernoulli._kurtosis() / self.total_count

    def _mode(self) -> PerBatch:
        return jnp.minimum(jnp.floor(self._mean() + self._bernoulli._mean()), self.total_count)

    def _log_base_measure(self, x: Points) -> Float[Array, "*points"]:
        arrangements = jnp.stack(jnp.broadcast_arrays(x + 1, self.total_count - x + 1), -1)
        return -dirichlet.log_beta(arrangements) - jnp.log1p(self.total_count)

    @classmethod
    def template(cls, data: Data, fixed: dict[str, Numbers]) -> Self:
        if "total_count" not in fixed or fixed["total_count"].ndim:
            raise ValueError(
                'Give the number of trials, one for all rows: fixed={"total_count": n}.'
            )
        return cls.unchecked(total_count=fixed["total_count"])

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        fractions = data / jnp.maximum(self.total_count, 1)
        return self._with_trial(Bernoulli.unchecked()._estimate(fractions, weights))


@kl_rules.register(Binomial, Binomial)
def _kl(p: Binomial, q: Binomial) -> PerBatch:
    per_trial = categorical.kl_divergence(p._bernoulli.rows, q._bernoulli.rows)
    same_count = scale_by_trial_count(p.total_count, per_trial)
    differs = p.total_count != q.total_count

    def sum_over_counts() -> PerBatch:
        full = p.broadcast_to(same_count.shape)
        value = lattice.expectation(
            full.unchecked_log_prob,
            lambda k, logs: logs - q.unchecked_log_prob(k),
            full._mean(),
            full._variance(),
        )
        exceeds_support = (p.total_count > q.total_count) & p._bernoulli.rows.support[..., 1]
        is_infinite = (
            exceeds_support | (jnp.isinf(per_trial) & (p.total_count > 0)) | jnp.isnan(value)
        )
        return jnp.where(
            differs, jnp.where(is_infinite, jnp.inf, clip_to_nonnegative(value)), same_count
        )

    return lax.cond(any_over_batch(differs), sum_over_counts, lambda: same_count)


@renyi_rules.register(Trials, Trials)
def _renyi(p: Trials, q: Trials, alpha: Array) -> PerBatch:
    per_trial = categorical.renyi_divergence(p._trial.rows, q._trial.rows, alpha)
    is_disjoint = bool(p.event_shape)  # vectors of counts with different sums
    other_count = jnp.inf if is_disjoint else jnp.nan
    return jnp.where(
        p.total_count == q.total_count, scale_by_trial_count(p.total_count, per_trial), other_count
    )
