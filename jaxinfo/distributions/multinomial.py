"""The counts of several classes in repeated trials."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape, select_tree
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.moments import weighted_mean
from jaxinfo._core.numerics.special import clip_to_nonnegative, deviance_from_difference, log_ratio
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels import categorical
from jaxinfo._kernels.categorical import CategoricalParams
from jaxinfo._kernels.special import dirichlet, lattice
from jaxinfo.distributions._shared.registry import kl_rules
from jaxinfo.distributions._shared.trials import Trials, scale_by_trial_count
from jaxinfo.distributions.base import PerBatch, PerCoordinate, Points
from jaxinfo.distributions.binomial import Binomial
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.fit_hooks import FitTraits


class Multinomial(Trials, builtin=True):
    """P(k) = n!·Π pᵢ^kᵢ / kᵢ! for counts k that sum to n = `total_count`.

    Args:
        total_count: the number of trials, of shape `batch`.
        probs: the probabilities in one trial, of shape `(*batch, classes)`.
        logits: their logits. Pass either `probs` or `logits`.

    Example:
        >>> print(f"{jnp.exp(ji.Multinomial(2, probs=[0.5, 0.5]).log_prob([1, 1])):.2f}")
        0.50
    """

    _constraints = {
        "total_count": constraints.count,
        "probs": constraints.simplex,
        "logits": constraints.logits,
    }
    _trial_family = Categorical
    fit_traits = FitTraits(
        "rows of whole numbers, at least 0, that all sum to the same `total_count`",
        row_ndim=1,
        estimate_is_exact=True,
    )

    @property
    def event_shape(self) -> Shape:
        return self.parameters[self._child_names[1]].shape[-1:]

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        # Above 2²⁴ neither the counts nor their sum are exact.
        tolerance = 2 * jnp.finfo(x.dtype).eps * self.total_count
        has_valid_sum = jnp.abs(x.sum(-1) - self.total_count) <= jnp.where(
            tolerance < 4, 0, tolerance
        )
        return ((x >= 0) & (x == jnp.floor(x))).all(-1) & has_valid_sum

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        counts = CategoricalParams(x, are_probs=True)
        return dirichlet.multinomial_log_prob(self.total_count, counts, self._trial.rows)

    def _count_rarer_outcomes(self) -> tuple[Binomial, Array]:
        """Each class's binomial count, or that of its complement if that is rarer."""
        probs = self._trial.class_probs()
        complement = dirichlet.sum_other_entries(probs)
        count = jnp.broadcast_to(self.total_count[..., None], probs.shape)
        is_flipped = complement < probs
        return Binomial.unchecked(
            total_count=count, probs=jnp.where(is_flipped, complement, probs)
        ), is_flipped

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        logs = jnp.moveaxis(lax.stop_gradient(self._trial.class_log_probs()), -1, 0)
        log_remaining = lax.cumlogsumexp(logs, reverse=True)
        log_remaining = jnp.concatenate(
            [log_remaining[1:], jnp.full_like(log_remaining[:1], -jnp.inf)]
        )
        logits = jnp.where(jnp.isneginf(logs), -jnp.inf, logs - log_remaining)

        def sample_class(
            remaining: Array, inputs: tuple[Array, PRNGKeyArray]
        ) -> tuple[Array, Array]:
            each = Binomial.unchecked(
                total_count=remaining, logits=jnp.broadcast_to(inputs[0], shape)
            )
            counts = each._sample(inputs[1], shape)
            return remaining - counts, counts

        total = jnp.broadcast_to(lax.stop_gradient(self.total_count), shape)
        total = cast_varying_like(total, (key, logits))
        return jnp.moveaxis(
            lax.scan(sample_class, total, (logits, jax.random.split(key, len(logits))))[1], 0, -1
        )

    def _entropy(self) -> PerBatch:
        # −log P is a sum of one function of each count, and each count is binomial.
        rarer, is_flipped = self._count_rarer_outcomes()

        def compute_term(k: Array, _: Array) -> Array:
            count = jnp.where(is_flipped, rarer.total_count - k, k)
            deviation = jnp.where(is_flipped, -1, 1) * (rarer._mean() - k)
            is_edge = (count == 0) | (self._mean() == 0)
            safe, mean, excess = select_tree(is_edge, (1, 1, 0), (count, self._mean(), deviation))
            deviance = deviance_from_difference(safe, excess, log_ratio(mean, safe))
            return stirling.log_factorial_remainder(count) + jnp.where(
                is_edge, self._mean(), deviance
            )

        terms = lattice.expectation(
            rarer.unchecked_log_prob, compute_term, rarer._mean(), rarer._variance()
        )
        return clip_to_nonnegative(
            terms.sum(-1) - stirling.log_factorial_remainder(self.total_count)
        )

    def _mean(self) -> PerCoordinate:
        return self.total_count[..., None] * self._trial.class_probs()

    def _variance(self) -> PerCoordinate:
        return self._count_rarer_outcomes()[0]._variance()

    def _skewness(self) -> PerCoordinate:
        rarer, is_flipped = self._count_rarer_outcomes()
        return jnp.where(is_flipped, -1, 1) * rarer._skewness()

    def _kurtosis(self) -> PerCoordinate:
        return self._count_rarer_outcomes()[0]._kurtosis()

    def _covariance(self) -> Float[Array, "*batch classes classes"]:
        products = -self._mean()[..., None] * self._trial.class_probs()[..., None, :]
        return jnp.where(
            jnp.eye(self.event_shape[0], dtype=bool), self._variance()[..., None], products
        )

    def _mode(self) -> PerCoordinate:
        """Round the mean down, then add each remaining trial where it raises the mass most."""
        probs, (class_count,) = self._trial.class_probs(), self.event_shape

        def add_one(_: Array, counts: Array) -> Array:
            best = jax.nn.one_hot(
                (probs / (counts + 1)).argmax(-1), class_count, dtype=counts.dtype
            )
            return counts + best * (counts.sum(-1) < self.total_count)[..., None]

        return lax.fori_loop(0, class_count, add_one, jnp.floor(self._mean()))

    def _log_base_measure(self, x: Points) -> Float[Array, "*points"]:
        return lax.lgamma(self.total_count + 1) - lax.lgamma(x + 1).sum(-1)

    @classmethod
    def template(cls, data: Data, fixed: dict[str, Numbers]) -> Self:
        # The median total, so that the rows which differ are the ones reported.
        totals = jnp.where(data.sum(-1) > 0, data.sum(-1), jnp.nan)
        total = fixed.get("total_count", jnp.nanquantile(totals, 0.5, method="lower"))
        return cls.unchecked(total_count=lax.stop_gradient(total))

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        mean = clip_to_nonnegative(weighted_mean(data, weights))
        return self.unchecked(total_count=self.total_count, probs=mean / mean.sum())


@kl_rules.register(Multinomial, Multinomial)
def _kl(p: Multinomial, q: Multinomial) -> PerBatch:
    each = categorical.kl_divergence(p._trial.rows, q._trial.rows)
    return jnp.where(
        p.total_count == q.total_count, scale_by_trial_count(p.total_count, each), jnp.inf
    )
