"""Counts and amounts with more zeros than their family allows."""

import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape, select_tree, upcast_half
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.numerics.special import clip_to_nonnegative
from jaxinfo._core.tracing.sharding import take_rows
from jaxinfo._kernels import categorical
from jaxinfo._kernels.categorical import CategoricalParams
from jaxinfo._kernels.special.tabulated_tails import is_cdf_at_least
from jaxinfo._kernels.special.tails import LogTails, complete_log_tails, refine_log_tails
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._numerical.finite_moments import FiniteMoments
from jaxinfo.distributions._shared.modified import (
    FamilyLike,
    ModifiedDistribution,
    ModifiedFamily,
    with_unscaled_steps,
)
from jaxinfo.distributions._shared.periodic import stack_circular_moments, wrap_around
from jaxinfo.distributions._shared.weighted_samples import WeightedSamples
from jaxinfo.distributions.base import Distribution, PerBatch, Points
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.interval import get_exclusive_lower_bound

_MAX_EXPONENT = 80.0  # bounds the gradient in a weight of 0
_MIN_FITTED_PROB = 1e-12  # the angle of `zero_prob` has no derivative at 0 and 1


def _multiply_by_exp(weight: Array, exponent: Array) -> Array:
    is_clipped = (weight == 0) & (exponent > _MAX_EXPONENT)
    return weight * jnp.exp(jnp.where(is_clipped, _MAX_EXPONENT, exponent))


@fit_hooks.wrapper
class ZeroInflated(ModifiedDistribution, FiniteMoments, builtin=True):
    """0 with probability `zero_prob`, and otherwise a sample from `base`.

    If `base` is a density, `log_prob` is a log-probability at 0 and a log-density elsewhere.

    Args:
        base: a distribution of scalars. A discrete one may also have mass at 0.
        zero_prob: of shape `batch`.

    Raises:
        TypeError: if `base` is not a distribution of scalars.
        ValueError: if `zero_prob` is outside [0, 1].

    Example:
        >>> print(f"{jnp.exp(ji.ZeroInflated(ji.Poisson(2.0), 0.25).log_prob(0)):.4f}")
        0.3515
    """

    _constraints = {"zero_prob": constraints.probability}
    zero_prob: PerBatch

    def __init__(self, base: Distribution, zero_prob: Numbers):
        self._set_base(base, zero_prob=zero_prob)

    @staticmethod
    def of(family: FamilyLike) -> ModifiedFamily:
        """Return the zero-inflated version of `family`, a family of scalars, to pass to `fit`."""
        return ModifiedFamily(ZeroInflated, family, {"zero_prob": 0.5})

    @property
    def has_atom_at_zero(self) -> bool:
        return not self.is_discrete

    @property
    def period(self) -> Array | float | None:
        return self.base.period

    @property
    def _base_has_zeros(self) -> bool:
        """Whether the base's `log_prob` at 0 is a log-probability."""
        return self.is_discrete or self.base.has_atom_at_zero

    def simplify(self) -> Distribution:
        base, zero_prob = self.base.simplify(), upcast_half(self.zero_prob)
        if isinstance(base, ZeroInflated):
            return base._replace(zero_prob=zero_prob + (1 - zero_prob) * base.zero_prob)
        return self._replace(base=base)

    @property
    def is_reparameterized(self) -> bool:
        return False

    def _bounds(self) -> tuple[Array, Array]:
        low, high = (jnp.where(self.zero_prob == 1, 0, x) for x in self.base._bounds())
        return select_tree(
            self.zero_prob == 0, (low, high), (jnp.minimum(low, 0), jnp.maximum(high, 0))
        )

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return (x == 0) | self.base.in_support(x)

    def _mix_with_zero(self, from_base: Array, contains_zero: Array) -> Float[Array, "*points"]:
        """The log-probability of a set, from the base's and whether 0 is in it."""
        # Not `mix`, whose axis of two components would make a CPU three times slower.
        p = self.zero_prob
        log_complement = jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))
        without_zero = from_base + log_complement
        maximum = jax.lax.stop_gradient(jnp.maximum(without_zero, jnp.log(p)))
        shift = jnp.where(jnp.isinf(maximum), 0, maximum)
        # The weights are outside the exponentials, so a weight of 0 has the correct gradient.
        total = _multiply_by_exp(p, -shift) + _multiply_by_exp(1 - p, from_base - shift)
        with_zero = maximum + jnp.log(jnp.where(jnp.isinf(maximum), 1, total))
        return jnp.where(contains_zero, with_zero, without_zero)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        if self._base_has_zeros:
            return self._mix_with_zero(self.base.unchecked_log_prob(x), x == 0)
        density = self.base.unchecked_log_prob(jnp.where(x == 0, self.base._interior_point(), x))
        return self._mix_with_zero(jnp.where(x == 0, -jnp.inf, density), x == 0)

    def unchecked_log_tails(self, x: Points) -> LogTails:
        return refine_log_tails(
            *map(self._mix_with_zero, self.base.unchecked_log_tails(x), (x >= 0, x < 0))
        )

    def unchecked_log_mass(self, low: Points, high: Points) -> Float[Array, "*points"]:
        return self._mix_with_zero(self.base.unchecked_log_mass(low, high), (low < 0) & (high >= 0))

    def _quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        if self.is_discrete:
            return super()._quantile(log_below, log_above)
        zero = jnp.zeros_like(self.zero_prob)
        levels = log_below, log_above
        before = self.unchecked_log_tails(get_exclusive_lower_bound(self, zero))
        is_left = is_cdf_at_least(before, levels, 0)
        is_right = ~is_cdf_at_least(self.unchecked_log_tails(zero), levels, 8)
        log_base_weight = jnp.log1p(-jnp.where(is_left | is_right, self.zero_prob, 0))
        outer = jnp.where(is_left, log_below, log_above) - log_base_weight
        outer = jnp.minimum(outer, -jnp.finfo(outer.dtype).tiny)
        x = self.base.unchecked_quantile(*complete_log_tails(outer, is_left))
        return jnp.where(is_left | is_right, x, 0)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Array:
        indicator_key, base_key = jax.random.split(key)
        is_zero = Bernoulli.unchecked(probs=self.zero_prob)._sample(indicator_key, shape) == 1
        return jnp.where(is_zero, 0, self.base._sample(base_key, shape))

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        points, weights, _ = self.base.sample_weighted(key, count, matched)
        at_zero = jnp.broadcast_to(self.zero_prob, weights[:, :1].shape)
        return WeightedSamples(
            jnp.concatenate([points, jnp.zeros_like(points[:, :1])], 1),
            jnp.concatenate([weights * (1 - self.zero_prob), at_zero], 1),
        )

    def _get_zero_indicator(self, zero_prob: Array) -> CategoricalParams:
        """Return the two-class distribution of whether a sample is 0, at this `zero_prob`."""
        base_term = (
            self.base.unchecked_log_prob(0 * zero_prob) if self._base_has_zeros else -math.inf
        )
        parts = (
            -(1 - zero_prob) * jnp.expm1(base_term),
            zero_prob + (1 - zero_prob) * jnp.exp(base_term),
        )
        return CategoricalParams(jnp.stack(parts, -1), are_probs=True)

    def _apply_chain_rule(self, of_zeros: Array, of_base: Array, of_base_zeros: Array) -> PerBatch:
        """Add the terms for whether a sample is 0, and for its value given that it is not."""
        nonzero_term = jnp.where(jnp.isinf(of_base), of_base, of_base - of_base_zeros)
        return of_zeros + (1 - self.zero_prob) * jnp.where(self.zero_prob == 1, 0, nonzero_term)

    @property
    def has_entropy(self) -> bool:
        return self.base.has_entropy

    def _entropy(self) -> PerBatch:
        total_term, base_term = (
            self._get_zero_indicator(self.zero_prob * is_on) for is_on in (1, 0)
        )
        entropy = categorical.entropy
        return self._apply_chain_rule(entropy(total_term), self.base._entropy(), entropy(base_term))

    def compute_kl_from_bases(self, q: "ZeroInflated", of_bases: PerBatch) -> PerBatch:
        """The KL to `q`, given that between the bases."""
        total_term, base_term = (
            categorical.kl_divergence(*(d._get_zero_indicator(d.zero_prob * on) for d in (self, q)))
            for on in (1, 0)
        )
        value = clip_to_nonnegative(self._apply_chain_rule(total_term, of_bases, base_term))
        # If q's base has no mass at 0, the KL of the bases does not determine that of their nonzero
        # values.
        return mask_invalid(value, jnp.isfinite(base_term) | jnp.isinf(total_term))

    def _atoms(self) -> tuple[Array, Array]:
        probs = jnp.stack([self.zero_prob, 1 - self.zero_prob], -1)
        return self._map_components(lambda d: d._mean()), probs

    def _map_components(self, moment: Callable[[Distribution], Array]) -> Array:
        value = jnp.broadcast_to(moment(self.base), self.batch_shape)
        return jnp.stack([jnp.zeros_like(value), value], -1)

    def _circular_moments(self, center: PerBatch) -> Array:
        assert self.period is not None
        angle = wrap_around(-center / self.period, 0 * center, 1) * math.tau
        parts = stack_circular_moments(angle), self.base._circular_moments(center)
        return self._average(jnp.stack(parts, -1))

    def _mode(self) -> Array:
        mode = self.base._mode()
        if not self.is_discrete:
            return jnp.where(self.zero_prob > 0, 0, mode)
        x = mode.astype(self.float_type)
        return jnp.where(self.unchecked_log_prob(0 * x) >= self.unchecked_log_prob(x), 0, mode)

    @classmethod
    def _derive_traits(cls, base: fit_hooks.FitTraits) -> fit_hooks.FitTraits:
        return with_unscaled_steps(
            base, data_must_be=f"0 or {base.data_must_be}", may_fix=(*base.may_fix, "zero_prob")
        )

    @property
    def fit_traits(self) -> fit_hooks.FitTraits:
        # A density has no mass at 0, so the two factors of the likelihood are separable.
        traits = self._derive_traits(fit_hooks.traits(self.base))
        return with_unscaled_steps(
            traits, estimate_is_exact=traits.estimate_is_exact and not self.is_discrete
        )

    def can_fit(self, data: Data) -> Bool[Array, " rows"]:
        return (data == 0) | fit_hooks.can_fit(self.base, data)

    def _select_nonzero_rows(self, data: Data, weights: RowWeights) -> tuple[Data, RowWeights]:
        """Return the nonzero rows and their normalized weights, or an interior point if none."""
        nonzero_weights = jnp.where(data == 0, 0, weights)
        has_nonzero = nonzero_weights.sum() > 0
        placeholder = jnp.where(
            has_nonzero, take_rows(data, nonzero_weights.argmax()), self.base._interior_point()
        )
        fractions = jnp.where(
            has_nonzero, nonzero_weights / jnp.where(has_nonzero, nonzero_weights.sum(), 1), weights
        )
        return jnp.where(data == 0, jax.lax.stop_gradient(placeholder), data), fractions

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array] | None:
        statistics = super().centre_and_spread(*self._select_nonzero_rows(data, weights))
        return statistics and (
            0 * statistics[0],
            jnp.hypot(*statistics),
        )  # 0 is not shifted

    def cluster_features(self, data: Data) -> Float[Array, "rows ..."]:
        return super().cluster_features(self._select_nonzero_rows(data, jnp.ones_like(data))[0])

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        zero_fraction = jnp.minimum(jnp.where(data == 0, weights, 0).sum(), 1)
        if not self.is_discrete:
            base = fit_hooks.estimate(self.base, *self._select_nonzero_rows(data, weights))
            return self._replace(base=base, zero_prob=zero_fraction)
        # Attribute some of the zeros to the base, if 0 is in its support.
        fractions = jnp.where(data == 0, weights / 4, weights)
        has_zeros = fit_hooks.can_fit(self.base, jnp.zeros_like(data[:1]))[0]
        rows = jax.tree.map(
            lambda a, b: jnp.where(has_zeros, a, b),
            (data, fractions / fractions.sum()),
            self._select_nonzero_rows(data, weights),
        )
        base = fit_hooks.off_boundary(fit_hooks.estimate(self.base, *rows))
        return self._replace(base=base, zero_prob=jnp.clip(0.75 * zero_fraction, 0.01, 0.99))

    def off_boundary(self) -> Self:
        return super().off_boundary()._replace(zero_prob=jnp.clip(self.zero_prob, 1e-3, 1 - 1e-3))

    def _apply_wrapper_step(self, step: dict[str, PyTree]) -> Self:
        # Parameterized by the angle whose squared sine is `zero_prob`, a `zero_prob` of 0 is a
        # regular minimum, and not a plateau at infinity.
        sine, cosine = (
            jnp.sqrt(x + _MIN_FITTED_PROB) for x in (self.zero_prob, 1 - self.zero_prob)
        )
        angle = step["zero_prob"] / 2
        rotated = jnp.square(sine * jnp.cos(angle) + cosine * jnp.sin(angle))
        return self._replace(zero_prob=jnp.minimum(rotated, 1))
