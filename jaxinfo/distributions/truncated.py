"""A distribution restricted to an interval."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxinfo._core.arrays import (
    Data,
    Numbers,
    RowWeights,
    Shape,
    compute_dtype,
    read_numbers,
    select_tree,
)
from jaxinfo._core.checks import (
    describe_index,
    find_first_index,
    find_invalid,
    mask_invalid,
    on_invalid,
)
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.numerics.compensated import next_power_of_two
from jaxinfo._kernels.special.tails import LOG_HALF, LogTails, complete_log_tails, refine_log_tails
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._numerical.breakpoints import Breakpoints
from jaxinfo.distributions._numerical.integrated import Integrated
from jaxinfo.distributions._numerical.restricted_normal import RestrictedNormal, clip
from jaxinfo.distributions._shared.modified import (
    FamilyLike,
    ModifiedDistribution,
    ModifiedFamily,
    with_unscaled_steps,
)
from jaxinfo.distributions._shared.periodic import compute_center, is_within_period, wrap_around
from jaxinfo.distributions.base import Distribution, PerBatch, Points
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.empirical import Atoms
from jaxinfo.distributions.exponential import Exponential
from jaxinfo.distributions.interval import get_exclusive_lower_bound
from jaxinfo.distributions.laplace import Laplace
from jaxinfo.distributions.logistic import Logistic
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.distributions.normal import Normal
from jaxinfo.distributions.zero_inflated import ZeroInflated

_MAX_LOG_PROB_ERROR = 2e-3
_LOGISTIC_TAIL_START = 40  # scales from `loc`, beyond which the density is exponential in float64


@fit_hooks.wrapper
class Truncated(ModifiedDistribution, Integrated, builtin=True):
    """The distribution of X from `base`, given that low ≤ X ≤ high.

    Args:
        base: a distribution of scalars. Both bounds are inclusive, so `low=1` excludes only 0.
        low: of shape `batch`. It is never trained.
        high: likewise. For a periodic `base`, finite bounds are an arc in any period.

    Raises:
        ValueError: if `base` has no probability from `low` to `high`, or so little that rounding
            would dominate the density. A `Normal`, `Exponential`, `Laplace` or `Logistic` may be
            at any distance.

    Example:
        >>> print(f"{ji.Truncated(ji.Normal(0.0, 1.0), low=0.0).quantile(0.95):.3f}")
        1.960
    """

    _constraints = {
        "low": Constraint("finite or −inf", lambda x: x == math.inf, None),
        "high": Constraint("finite or inf", lambda x: x == -math.inf, None),
    }
    low: PerBatch
    high: PerBatch

    def __init__(self, base: Distribution, low: Numbers = -math.inf, high: Numbers = math.inf):
        self._set_base(base, low=low, high=high)

        def report_long_arc(invalid: np.ndarray) -> None:
            location = describe_index(find_first_index(invalid))
            raise ValueError(f"`low` and `high` must be at most one period apart{location}.")

        if base.period is not None:
            on_invalid(_is_ambiguous_arc, self)(report_long_arc)

        # The tails take seconds to compile, so they run only if the density is inconclusive.
        @on_invalid(_has_negligible_density, self)
        def _(_: np.ndarray) -> None:
            if (invalid := find_invalid(_has_negligible_mass, self)) is None:
                return
            location = describe_index(find_first_index(invalid))
            raise ValueError(
                f"`base` has no probability from `low` to `high`{location}, or so little that its "
                f"logarithm has a rounding error above {_MAX_LOG_PROB_ERROR}."
            )

    @staticmethod
    def of(
        family: FamilyLike,
        low: Numbers = -math.inf,
        high: Numbers = math.inf,
    ) -> ModifiedFamily:
        """Return the truncations of `family` to these bounds, to pass to `fit`.

        Args:
            family: a family of scalars, such as `Gamma`.
            low: one number for all rows.
            high: likewise.

        Raises:
            TypeError: if `family` is not a family of scalars.
            ValueError: if a bound is not a scalar, or `low` is not below `high`.
        """
        if read_numbers(low, "low").ndim or read_numbers(high, "high").ndim:
            raise ValueError(
                "`low` and `high` must each be one number. For bounds that differ from row to row, "
                "use `fit_model` with a model that returns a `Truncated`."
            )
        bounds = Truncated._read_parameters(compute_dtype(low, high), low=low, high=high)

        @on_invalid(jnp.greater_equal, *bounds.values())
        def _(_: np.ndarray) -> None:
            raise ValueError(f"`low` must be below `high`, but they are {low} and {high}.")

        return ModifiedFamily(Truncated, family, {"low": low, "high": high})

    @classmethod
    def _wrap_base(cls, base: Distribution, **parameters: Array) -> Self:
        if isinstance(base, Truncated):
            low, high = base._get_effective_bounds()
            low, high = jnp.maximum(parameters["low"], low), jnp.minimum(parameters["high"], high)
            return cls.unchecked(base=base.base, low=low, high=high)
        if base.has_atom_at_zero:
            raise TypeError("Truncate `base` first, as in ZeroInflated(Truncated(...), zero_prob).")
        return super()._wrap_base(base, **parameters)

    def _bounds(self) -> tuple[Array, Array]:
        low, high = self.base._bounds()
        if (period := self.base.period) is not None:
            is_arc = is_within_period(self.low, self.high, period)
            low, high = select_tree(is_arc, (-jnp.inf, jnp.inf), (low, high))
        low = jnp.where(self.low < low, low, self.low)
        high = jnp.where(self.high > high, high, self.high)
        has_gaps = self.base._contains(Mixture) and period is None and not self.is_discrete
        return self._skip_gaps(low, high) if has_gaps else (low, high)

    def _skip_gaps(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Move a bound that lies between the supports of two components to the next one inward."""
        if not (breaks := [x for x in self.base._get_breakpoints() if jnp.ndim(x)]):
            return low, high
        low, high, x = jnp.broadcast_arrays(low, high, jnp.concatenate(breaks))
        is_inside = (x > low) & (x < high)
        bounds = jax.lax.stop_gradient((self.base, jnp.stack([low, x]), jnp.stack([x, high])))
        is_gap = is_inside & (bounds[0].unchecked_log_mass(*bounds[1:]) == -jnp.inf)
        return jnp.where(is_gap[0], x, low).max(0), jnp.where(is_gap[1], x, high).min(0)

    def _interior_point(self) -> Array:
        return jax.lax.stop_gradient(jnp.clip(self.base._interior_point(), self.low, self.high))

    def is_valid(self) -> Bool[Array, "*batch"]:
        return super().is_valid() & ~_is_empty(self) & ~_is_ambiguous_arc(self)

    def _get_effective_bounds(self) -> tuple[Array, Array]:
        """The bounds that `_density` does not already enforce."""
        extends_support = self.base.period is not None or type(self.base) is Exponential
        return self._bounds() if extends_support else (self.low, self.high)

    @property
    def _density(self) -> Distribution | RestrictedNormal:
        """Proportional to `base` between the bounds, with a mass near 1 where that is possible."""
        base = self.base.simplify()
        if type(base) is Normal:
            return RestrictedNormal(base.loc, base.scale, self.low, self.high)
        # The shape of an exponential tail does not depend on its distance from `loc`.
        if type(self.base) is Exponential:
            scale = self.base._mean()
            return Laplace.unchecked(
                loc=jax.lax.stop_gradient(self._bounds()[0] - scale), scale=scale
            )
        if type(base) is Laplace or type(base) is Logistic:
            margin = base.scale * (_LOGISTIC_TAIL_START if type(base) is Logistic else 1)
            limits = jax.lax.stop_gradient((self.low - margin, self.high + margin))
            return base._replace(loc=clip(base.loc, *limits))
        return self.base

    def _is_between(self, x: Points) -> Bool[Array, "*points"]:
        low, high = self._get_effective_bounds()
        return ~((x < low) | (x > high))

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return self._is_between(x) & self.base.in_support(x)

    def _compute_unmasked_log_mass(self) -> PerBatch:
        low, high = self._get_effective_bounds()
        return self._density.unchecked_log_mass(get_exclusive_lower_bound(self.base, low), high)

    def _compute_log_mass(self) -> PerBatch:
        """The log-mass of `_density` between the bounds, or NaN if it cannot normalize it."""
        log_total = self._compute_unmasked_log_mass()
        return mask_invalid(log_total, ~_is_imprecise(log_total))

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        value = self._density.unchecked_log_prob(x) - self._compute_log_mass()
        return jnp.where(self._is_between(x), value, -jnp.inf)

    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Float[Array, "*points"]:
        low, high = self._bounds()
        is_outside = (offset < low - anchor) | (offset > high - anchor)
        value = self._density._log_prob_at_offset(anchor, offset) - self._compute_log_mass()
        return jnp.where(is_outside, -jnp.inf, value)

    def _find_peaks(self) -> Breakpoints:
        return [self._wrap(x) for x in self.base._find_peaks()]

    def _wrap(self, x: Array) -> Array:
        """For a periodic base, the equivalent of `x` that is nearest to the bounds."""
        period = self.base.period
        return x if period is None else wrap_around(x, compute_center(self), period)

    def unchecked_log_mass(self, low: Points, high: Points) -> Float[Array, "*points"]:
        first, last = self._get_effective_bounds()
        bounds = (clip(x, get_exclusive_lower_bound(self.base, first), last) for x in (low, high))
        return self._density.unchecked_log_mass(*bounds) - self._compute_log_mass()

    def unchecked_log_tails(self, x: Points) -> LogTails:
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, self.batch_shape))
        infinity = jnp.full_like(x, jnp.inf)
        return refine_log_tails(
            *self.unchecked_log_mass(jnp.stack([-infinity, x]), jnp.stack([x, infinity]))
        )

    def _quantile(self, log_below: Points, log_above: Points) -> Float[Array, "*points"]:
        if self.is_discrete or self.base.period is not None:
            return super()._quantile(log_below, log_above)
        source, total, is_left = self._density, self._compute_log_mass(), log_below < log_above
        if isinstance(source, RestrictedNormal):
            x, log_sum = source.invert_masses(log_below + total, log_above + total)
        else:
            low, high = self._get_effective_bounds()
            log_mass_below, log_mass_above = (
                source.unchecked_log_tails(low)[0],
                source.unchecked_log_tails(high)[1],
            )
            x = source.unchecked_quantile(
                jnp.logaddexp(log_mass_below, log_below + total),
                jnp.logaddexp(log_mass_above, log_above + total),
            )
            x, log_sum = (
                mask_invalid(x, ~jnp.isnan(total)),
                jnp.where(is_left, log_mass_below, log_mass_above),
            )
        return self._refine_quantile(
            clip(x, *self._bounds()), log_below, log_above, log_sum - total
        )

    def _refine_quantile(
        self, x: Points, log_below: Points, log_above: Points, log_sum: Points
    ) -> Points:
        """Recover a small level that rounding absorbed into the mass beyond a bound."""
        is_left, (low, high) = log_below < log_above, self._bounds()
        level, direction = jnp.where(is_left, log_below, log_above), jnp.where(is_left, 1, -1)
        # Where the density is nearly constant near the bound, linear extrapolation is a better
        # initial value.
        is_rounded_away = (level < log_sum - 8) & jnp.isfinite(jnp.where(is_left, low, high))
        bound = jnp.where(is_rounded_away, jnp.where(is_left, low, high), x)
        at_bound = jax.lax.stop_gradient(self.unchecked_log_prob(bound))
        distance = jnp.exp(jax.lax.stop_gradient(level) - at_bound)
        linear = bound + direction * jnp.where(is_rounded_away, distance, 0)
        is_constant = jnp.abs(self.unchecked_log_prob(linear) - at_bound) < 0.01
        x = jnp.where(is_rounded_away & is_constant, linear, x)
        # One step of Newton's method.
        actual, density = (
            jnp.where(is_left, *self.unchecked_log_tails(x)),
            self.unchecked_log_prob(x),
        )
        is_rounded = (level < log_sum - 4) & jnp.isfinite(density)
        level, actual, density = (jnp.where(is_rounded, y, 0) for y in (level, actual, density))
        return clip(
            x + direction * (jnp.exp(level - density) - jnp.exp(actual - density)), low, high
        )

    def _sample_by_inversion(self, key: PRNGKeyArray, shape: Shape) -> Array:
        # An exponential variate resolves tail probabilities near 0, which a uniform one cannot at
        # either bound.
        side_key, tail_key = jax.random.split(key)
        smaller = LOG_HALF - jax.random.exponential(tail_key, shape, self.float_type)
        return self._quantile(
            *complete_log_tails(smaller, jax.random.bernoulli(side_key, shape=shape))
        )

    def _center_on_mode(self) -> tuple[Array, Self] | None:
        """For a Normal: its mode, and the distribution of X − mode, which is rounded less."""
        if not isinstance(source := self._density, RestrictedNormal):
            return None
        loc, low, high = (x - source.origin for x in (source.loc, self.low, self.high))
        base = Normal.unchecked(loc=loc, scale=source.scale)
        return source.origin, self._replace(base=base, low=low, high=high)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Array:
        mode, centered = self._center_on_mode() or (0, self)
        return clip(mode + centered._sample_by_inversion(key, shape), self.low, self.high)

    def _sample_and_log_prob(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        mode, centered = self._center_on_mode() or (0, self)
        offset = centered._sample_by_inversion(key, shape)
        return clip(mode + offset, self.low, self.high), centered.unchecked_log_prob(offset)

    def _moment(self, order: int) -> PerBatch:
        if isinstance(source := self._density, RestrictedNormal):
            return source.compute_moment(order)
        return super()._moment(order)

    def _entropy(self) -> PerBatch:
        if isinstance(source := self._density, RestrictedNormal):
            return source.compute_entropy()
        return super()._entropy()

    def _mode(self) -> Array:
        if self.base._contains(Atoms | Classes | Mixture | ZeroInflated):
            raise self._make_not_implemented_error("mode for a base that may have several peaks")
        low, high = (
            (jnp.ceil(self.low), jnp.floor(self.high)) if self.is_discrete else self._bounds()
        )
        mode = self._wrap(self.base._mode())
        candidates = jnp.stack(jnp.broadcast_arrays(jnp.clip(mode, low, high), low, high))
        best = jnp.take_along_axis(
            candidates, self.unchecked_log_prob(candidates).argmax(0)[None], 0
        )[0]
        return jnp.where(self._is_between(mode) & ~jnp.isnan(mode), mode, best)

    @classmethod
    def _derive_traits(cls, base: fit_hooks.FitTraits) -> fit_hooks.FitTraits:
        must_be = f"{base.data_must_be}, from `low` to `high`"
        return with_unscaled_steps(
            base, data_must_be=must_be, estimate_is_exact=base.smoothness == "jumping"
        )

    @property
    def fit_traits(self) -> fit_hooks.FitTraits:
        return self._derive_traits(fit_hooks.traits(self.base))

    def can_fit(self, data: Data) -> Bool[Array, " rows"]:
        return self._is_between(data) & fit_hooks.can_fit(self.base, data)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        return self._replace(base=fit_hooks.estimate(self.base, data, weights))

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array] | None:
        # Scaling by a power of two is exact, so a row that equals a bound still does.
        if (statistics := super().centre_and_spread(data, weights)) is None:
            return None
        center, scale = statistics
        scale = jnp.where(scale > 0, scale, jnp.where(center == 0, 1, jnp.abs(center)))
        return center, next_power_of_two(scale)

    def rescaled(self, shift: Array, factor: Array) -> Self:
        bounds = {name: shift + factor * bound for name, bound in self._array_parameters.items()}
        return super().rescaled(shift, factor)._replace(**bounds)


def _is_empty(d: Truncated) -> Bool[Array, "*batch"]:
    low, high = d._bounds()
    return low > high if d.is_discrete else low >= high


def _is_ambiguous_arc(d: Truncated) -> Bool[Array, "*#batch"]:
    """Whether finite bounds cover more than a period, but not that of the base's own bounds."""
    if (period := d.base.period) is None:
        return jnp.zeros((), bool)
    low, high = d.base._bounds()
    is_long = jnp.isfinite(d.high - d.low) & ~is_within_period(d.low, d.high, period)
    return is_long & ((d.low > low) | (d.high < high))


def _is_imprecise(log_total: Array) -> Bool[Array, "*batch"]:
    return -log_total * jnp.finfo(log_total.dtype).eps > _MAX_LOG_PROB_ERROR


def _has_negligible_density(d: Truncated) -> Bool[Array, "*batch"]:
    """A necessary condition for `_has_negligible_mass`, from a few points between the bounds.

    The log-mass around a point is its log-density plus the log of a width, which is negligible
    beside the limit of `_is_imprecise`. So a log-density above half of that limit is sufficient.
    """
    d = d.cast(d.float_type)
    if isinstance(d._density, RestrictedNormal):
        return _is_empty(d)
    jax.eval_shape(Truncated._compute_unmasked_log_mass, d)  # raises if `base` has no tails
    low, high = d._get_effective_bounds()
    if d.is_discrete:
        first, last = jnp.ceil(low), jnp.floor(high)
    else:
        first, last = low + (1 + jnp.abs(low)) / 1024, high - (1 + jnp.abs(high)) / 1024
    points = first, low / 2 + high / 2, last, d.base._interior_point()
    x = jnp.stack([jnp.broadcast_to(point, d.batch_shape) for point in points])
    log_density = d._density.unchecked_log_prob(x)
    is_inside = (x >= low) & (x <= high) if d.is_discrete else (x > low) & (x < high)
    return ~(is_inside & jnp.isfinite(log_density) & ~_is_imprecise(2 * log_density)).any(0)


def _has_negligible_mass(d: Truncated) -> Bool[Array, "*batch"]:
    if isinstance(d._density, RestrictedNormal):
        return _is_empty(d)
    return _is_empty(d) | _is_imprecise(d.cast(d.float_type)._compute_unmasked_log_mass())
