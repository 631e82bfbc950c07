"""The distribution of f(X), for an invertible f."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, RowWeights, Shape, add_axes, get_last_axes, select_tree
from jaxinfo._core.checks import broadcast_batches
from jaxinfo._core.numerics.compensated import hide_from_optimizer
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.numerics.special import log_or_neg_inf, log_ratio
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.bijectors import Affine, Bijector, Exp, Sigmoid, Tanh
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._interop.foreign_bijectors import Foreign, flatten_chain, get_event_ndim
from jaxinfo.distributions._numerical.breakpoints import Breakpoints
from jaxinfo.distributions._numerical.mapped_moments import MappedMoments
from jaxinfo.distributions._numerical.node_densities import interpolate_log_prob
from jaxinfo.distributions._shared.indexing import BatchFunction
from jaxinfo.distributions._shared.weighted_samples import Logs, Preimage, WeightedSamples
from jaxinfo.distributions.base import Distribution, PerCoordinate, Points
from jaxinfo.distributions.continuous import Symmetric
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.log_normal import LogNormal
from jaxinfo.distributions.normal import DiagonalNormal, Normal

_SAFE_VALUE = 0.5  # replaces a y outside the image; it is in the image of most bijectors


class _TraitsOfBase:
    """A property that also has a value on the class, which `fit` may be given."""

    def __get__(self, d: Any, owner: type) -> fit_hooks.FitTraits:
        if d is None:
            return fit_hooks.FitTraits()
        smoothness = fit_hooks.traits(d.base).smoothness
        return fit_hooks.FitTraits("in the model's support", len(d.event_shape), False, smoothness)


class Transformed(MappedMoments, builtin=True):
    """The distribution of `bijector`(X), for X from `base`.

    `sample_and_log_prob`, `entropy` and the Monte Carlo measures are computed from X, so they stay
    accurate where a tanh saturates. `log_prob` can only invert the rounded value.

    Args:
        base: a density. If the bijector takes more axes than its events have, batch axes join them.
        bijector: one from `jaxinfo.bijectors`, distrax, NumPyro or FlowJAX. Its floating arrays are
            leaves. A chain becomes one `Transformed` inside another.

    Raises:
        TypeError: if `base` is discrete, has an atom at 0, or is not a jaxinfo distribution.
        ValueError: if the shapes of `base` and `bijector` are incompatible.

    Example:
        >>> policy = ji.Transformed(ji.Normal(3.0, 2.0), ji.bijectors.Tanh())
        >>> print(f"{ji.entropy(policy):.2f}")
        -2.85
    """

    _constraints = {"bijector": constraints.real}
    _log_density_checks_support = True

    image_shape: Shape | None  # of an event, unless it is the base's
    is_batched: bool  # whether another library's bijector has batch axes of its own

    def __init__(self, base: Distribution, bijector: Any):
        if not isinstance(base, Distribution) or base.is_discrete:
            raise TypeError(
                f"`base` must be a jaxinfo distribution with a density, not {type(base).__name__}. "
                "`as_distribution` converts those of other libraries."
            )
        if base.has_atom_at_zero:
            raise TypeError(
                "Transform `base` first, as in ZeroInflated(Transformed(...), zero_prob)."
            )
        if (missing := get_event_ndim(bijector) - len(base.event_shape)) > len(base.batch_shape):
            raise ValueError(
                f"`bijector` takes events of {get_event_ndim(bijector)} axes, but samples of "
                f"`base` have shape {base.batch_shape + base.event_shape}."
            )
        base = Independent(base, missing) if missing > 0 else base
        *steps, last = flatten_chain(bijector)
        for step in steps:
            base = Transformed(base, step)
        batch, image_shape, is_batched = _infer_shapes(base, last)
        broadcast = self.unchecked(base=base, bijector=last).broadcast_to(batch)
        self._store(broadcast.parameters, image_shape=image_shape, is_batched=is_batched)

    def transformed_mode(self) -> PerCoordinate:
        """The image of the innermost base's mode: a policy's deterministic action.

        It is not the mode of this density unless every bijector is affine.

        Returns:
            An array of shape `batch_shape + event_shape`, differentiable in the parameters.

        Raises:
            NotImplementedError: if that base has no mode.

        Example:
            >>> policy = ji.Transformed(ji.Normal(0.5, 2.0), ji.bijectors.Tanh())
            >>> print(f"{policy.transformed_mode():.4f}")
            0.4621
        """
        return evaluate_formula(self, type(self)._transformed_mode, len(self.event_shape))

    def _transformed_mode(self) -> PerCoordinate:
        base = self.base
        while isinstance(base, Independent):
            base = base.base
        mode = base._transformed_mode() if isinstance(base, Transformed) else base._mode()
        return self.bijector.forward(mode)

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape

    @property
    def event_shape(self) -> Shape:
        return self.base.event_shape if self.image_shape is None else self.image_shape

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        shape = batch + self.base.event_shape
        return self._replace(
            base=self.base.broadcast_to(batch, keep_shared),
            bijector=self._map_bijector(lambda x: jnp.broadcast_to(x, shape)),
        )

    def _map_bijector(self, function: BatchFunction) -> Bijector:
        """Map the per-coordinate parameters of a built-in bijector. A foreign one's are shared."""
        is_shared = isinstance(self.bijector, Foreign)
        return self.bijector if is_shared else jax.tree.map(function, self.bijector)

    def _check_separable(self) -> None:
        if self.is_batched:
            raise self._make_not_implemented_error(
                "way to split a batch of another library's bijectors"
            )

    def map_batch(self, function: BatchFunction) -> Self:
        self._check_separable()
        return self._replace(
            base=self.base.map_batch(function), bijector=self._map_bijector(function)
        )

    def _split_rows(self) -> tuple[PyTree, Callable[[PyTree], Distribution]]:
        self._check_separable()
        parts, build = self.base._split_rows()
        if not isinstance(self.bijector, Foreign):
            return (parts, self.bijector), lambda x: self._replace(base=build(x[0]), bijector=x[1])
        return parts, lambda rows: self._replace(base=build(rows))

    def cast(self, dtype: DTypeLike) -> Self:
        return self._replace(base=self.base.cast(dtype), bijector=self.bijector.cast(dtype))

    def is_valid(self) -> Bool[Array, "*batch"]:
        is_satisfied = self.bijector.is_valid()
        return self.base.is_valid() & is_satisfied.all(
            get_last_axes(min(is_satisfied.ndim, len(self.base.event_shape)))
        )

    def unconstrain(self) -> dict[str, PyTree]:
        return {"base": self.base.unconstrain(), "bijector": self.bijector.unconstrain()}

    def constrain(self, raw: dict[str, PyTree]) -> Self:
        expected, result = (jax.tree.map(jnp.shape, x) for x in (self.unconstrain(), raw))
        if result != expected:
            raise ValueError(
                f"`raw` must have the shapes of `unconstrain`: {expected}, not {result}."
            )
        return self._replace(**{k: x.constrain(raw[k]) for k, x in self.parameters.items()})

    def simplify(self) -> Distribution:
        base, f = self.base.simplify(), self.bijector
        if type(f) is Exp and type(base) is Normal:
            return LogNormal.unchecked(**base.parameters)
        if type(f) is Affine and isinstance(base, Normal | DiagonalNormal | Symmetric):
            return base._replace(loc=f.forward(base.loc), scale=jnp.abs(f.scale) * base.scale)
        return self._replace(base=base)

    def shares_bijector(self, other: "Transformed") -> bool:
        """Whether both have the same bijector, and it has no parameters that could differ."""
        return self.matches_bijector_type(other) and not jax.tree.leaves(self.bijector)

    def matches_bijector_type(self, other: "Transformed") -> bool:
        """Whether the two bijectors differ at most in the values of their parameters."""

        def get_signature(f: Bijector) -> Any:
            leaves, structure = jax.tree.flatten(f)
            return structure, [x.shape for x in leaves if isinstance(f, Foreign)]

        return get_signature(self.bijector) == get_signature(other.bijector)

    def differs_in_bijector(self, other: "Transformed") -> Bool[Array, "*#batch"]:
        """Where the parameters of two bijectors of one type are not equal."""
        axes = None if isinstance(self.bijector, Foreign) else get_last_axes(len(self.event_shape))
        differs = jax.tree.map(lambda a, b: (a != b).any(axes), self.bijector, other.bijector)
        return jax.tree.reduce(jnp.logical_or, differs, jnp.zeros((), bool))

    def _pull_back(self, y: Points) -> tuple[Array, Array, Bool[Array, "*points"]]:
        """Return the preimage of y, the inverse's log-determinants, and whether it exists."""
        ndim = len(self.event_shape)
        y = jnp.broadcast_to(y, jnp.broadcast_shapes(y.shape, self.batch_shape + self.event_shape))
        is_outside_image = self.bijector.misses(y).any(get_last_axes(ndim))
        y = jnp.where(add_axes(is_outside_image, ndim), _SAFE_VALUE, y)
        return *self.bijector.inverse_and_log_det(y), ~is_outside_image

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        points, _, is_in_image = self._pull_back(x)
        return is_in_image & self.base.in_support(points) & ~self._is_in_other_period(points)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        points, log_det, is_in_image = self._pull_back(x)
        value = self.base.unchecked_log_prob(points) + self._sum_over_event(log_det)
        return jnp.where(is_in_image & ~self._is_in_other_period(points), value, -jnp.inf)

    @property
    def period(self) -> Array | None:
        f, period = self.bijector, self.base.period
        return jnp.abs(f.scale) * period if isinstance(f, Affine) and period is not None else None

    def _is_in_other_period(self, points: Points) -> Bool[Array, "*#points"]:
        """Where `points` are outside the principal period, if the bijector breaks periodicity."""
        if self.base.period is None or self.period is not None:
            return jnp.zeros((), bool)
        low, high = self.base._bounds()
        return ((points < low) | (points > high)).any(get_last_axes(len(self.base.event_shape)))

    def log_prob_of_samples(self, x: Points, logs: Logs) -> Float[Array, "*points"]:
        f = self.bijector
        if not isinstance(logs, Preimage) or logs.kind is not type(f):
            return self.unchecked_log_prob(x)
        preimage, *parameters = jnp.unstack(logs.values, axis=-1)
        has_preimage = ~jnp.isnan(preimage)
        for sampled_value, current_value in zip(parameters, jax.tree.leaves(f), strict=True):
            has_preimage &= sampled_value == current_value
        preimage = jnp.where(has_preimage, preimage, 0)
        # Differentiate through the inverse where possible, so that the gradient reaches any outer
        # bijector.
        is_saturated, is_outside_image = (
            has_preimage & (jnp.abs(preimage) > f.invertible_within),
            f.misses(x),
        )
        inverse = f.inverse(jnp.where(is_saturated | is_outside_image, _SAFE_VALUE, x))
        points = with_tangent_of(
            *(jnp.where(c, preimage, inverse) for c in (has_preimage, is_saturated))
        )
        inner = logs.inner
        if isinstance(inner, Preimage):
            inner = replace(inner, values=jnp.where(has_preimage[..., None], inner.values, jnp.nan))
        elif inner is not None:  # recompute the logarithms where the preimage is not known
            fallback_logs = jnp.stack(
                [log_or_neg_inf(jnp.maximum(v, 0)) for v in (points, 1 - points)], -1
            )
            inner = jnp.where(has_preimage[..., None], inner, jnp.nan_to_num(fallback_logs))
        value = self.base.log_prob_of_any_samples(points, inner)
        value -= self._sum_over_event(f.forward_and_log_det(points)[1])
        is_outside_image = (is_outside_image & ~has_preimage).any(
            get_last_axes(len(self.event_shape))
        )
        return jnp.where(is_outside_image | self._is_in_other_period(points), -jnp.inf, value)

    @property
    def uses_preimages(self) -> bool:
        return True

    def _push_forward(self, points: Points, logs: Logs) -> tuple[Points, Preimage | None]:
        f = self.bijector
        if isinstance(f, Foreign):
            return f.forward(points), None
        values = jnp.stack(jnp.broadcast_arrays(points, *jax.tree.leaves(f)), -1)
        return f.forward(points), Preimage(values, logs, type(f))

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        return self.bijector.forward(self.base._sample(key, shape))

    def _sample_with_logs(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Logs]:
        return self._push_forward(*self.base._sample_with_logs(key, shape))

    def _sample_and_log_prob(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        points, log_prob = self.base._sample_and_log_prob(key, shape)
        image, log_det = self.bijector.forward_and_log_det(points)
        return image, log_prob - self._sum_over_event(log_det)

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        points, weights, logs = self.base.sample_weighted(key, count, matched)
        points, source = self._push_forward(points, logs)
        return WeightedSamples(points, weights, source)

    @property
    def is_reparameterized(self) -> bool:
        return self.base.is_reparameterized

    @property
    def open_bounds(self) -> tuple[float, ...]:
        return tuple(bound for bound in self.bijector.ends if bound in (0, 1))

    def _is_increasing(self) -> Bool[Array, "*batch_and_event"]:
        if isinstance(f := self.bijector, Foreign):
            raise self._make_not_implemented_error("CDF through another library's bijector")
        point = jnp.full(self.batch_shape + self.event_shape, _SAFE_VALUE, self.float_type)
        return jax.jvp(f.forward, (point,), (jnp.ones_like(point),))[1] > 0

    def unchecked_log_tails(self, x: Points) -> LogTails:
        is_increasing, (points, _, is_in_image) = self._is_increasing(), self._pull_back(x)
        is_above_all = (x >= self.bijector.ends[1]) == is_increasing
        tails = self.base.unchecked_log_tails(
            jnp.where(is_in_image, points, jnp.where(is_above_all, jnp.inf, -jnp.inf))
        )
        return select_tree(is_increasing, tails, tails[::-1])

    def unchecked_log_mass(self, low: Points, high: Points) -> Points:
        if self.period is None:
            return super().unchecked_log_mass(low, high)
        first, last = (  # of an arc, which may lie in any period
            jnp.where(
                jnp.isinf(x), x * jnp.where(self._is_increasing(), 1, -1), self._pull_back(x)[0]
            )
            for x in (low, high)
        )
        return self.base.unchecked_log_mass(
            *select_tree(self._is_increasing(), (first, last), (last, first))
        )

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        levels = select_tree(self._is_increasing(), (log_below, log_above), (log_above, log_below))
        return self.bijector.forward(self.base.unchecked_quantile(*levels))

    def _bounds(self) -> tuple[Array | float, Array | float]:
        if isinstance(f := self.bijector, Foreign):
            return f.ends
        bounds = select_tree(self._is_increasing(), f.ends, f.ends[::-1])
        first, second = (
            jnp.where(jnp.isinf(x), bound, f.forward(jnp.where(jnp.isinf(x), _SAFE_VALUE, x)))
            for x, bound in zip(self.base._bounds(), bounds, strict=True)
        )
        return jnp.minimum(first, second), jnp.maximum(first, second)

    def _get_breakpoints(self) -> Breakpoints:
        return [*self.bijector.ends, *self._map_breakpoints(self.base._get_breakpoints())]

    def _find_peaks(self) -> Breakpoints:
        return self._map_breakpoints(self.base._find_peaks())

    def _map_breakpoints(self, breakpoints: Breakpoints) -> Breakpoints:
        def image(x: Array | float) -> Array:
            x = jnp.full((1, *self.batch_shape), x, self.float_type) if jnp.ndim(x) == 0 else x
            y = self.bijector.forward(jnp.where(jnp.isfinite(x), x, _SAFE_VALUE))
            return jnp.where(jnp.isfinite(x), y, jnp.nan)

        return [image(x) for x in breakpoints if not isinstance(x, float) or math.isfinite(x)]

    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Points:
        f = self.bijector
        if isinstance(f, Affine):
            origin = f.inverse(anchor)
            for bound in self.base._bounds():  # which the rounded inverse could miss
                is_finite = jnp.isfinite(bound)
                bound = jnp.where(is_finite, bound, 0).astype(origin.dtype)
                origin = jnp.where(is_finite & (f.forward(bound) == anchor), bound, origin)
            return self.base._log_prob_at_offset(origin, offset / f.scale) - jnp.log(
                jnp.abs(f.scale)
            )
        if not isinstance(f, Sigmoid | Tanh):
            return interpolate_log_prob(self, anchor, offset)
        # These inverses are log-odds of the distances to the bounds, which rounding the sum would
        # lose.
        (low, high), y = f.ends, anchor + offset
        distances = (
            hide_from_optimizer(anchor - low) + offset,
            hide_from_optimizer(high - anchor) - offset,
        )
        is_in_image = (distances[0] > 0) & (distances[1] > 0)
        is_central = jnp.abs(2 * y - low - high) < 0.5
        log_odds = log_ratio(*(jnp.where(is_in_image, v, 1) for v in distances)) / (high - low)
        x = jnp.where(is_central, f.inverse(jnp.where(is_central, y, _SAFE_VALUE)), log_odds)
        value = self.base.unchecked_log_prob(x) - f.forward_and_log_det(x)[1]
        return jnp.where(is_in_image & ~self._is_in_other_period(x), value, -jnp.inf)

    fit_traits = _TraitsOfBase()

    @classmethod
    def template(cls, data: Data, fixed: dict[str, Array]) -> Self:
        raise TypeError("Pass an instance to start from, as in Transformed(Normal(0, 1), Tanh()).")

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        points = self._pull_back(data)[0]
        return self._replace(base=fit_hooks.estimate(self.base, points, weights))

    def off_boundary(self) -> Self:
        return self._replace(base=fit_hooks.off_boundary(self.base))


def _infer_shapes(base: Distribution, bijector: Bijector) -> tuple[Shape, Shape | None, bool]:
    """The batch shape, `image_shape` and `is_batched`."""
    event, ndim = base.event_shape, len(base.event_shape)
    if not isinstance(bijector, Foreign):
        shapes = {name: x.shape for name, x in bijector.parameters.items()}
        shape = broadcast_batches(base=base.batch_shape + event, **shapes)
        if shape[len(shape) - ndim :] != event:
            raise ValueError(f"`bijector` has shapes {shapes}, but events have shape {event}.")
        return shape[: len(shape) - ndim], None, False

    def infer_image_shapes(batch: Shape) -> tuple[Shape, Shape]:
        points = jax.ShapeDtypeStruct(batch + event, base.float_type)
        with jax.numpy_rank_promotion("allow"):
            y, log_det = jax.eval_shape(bijector.forward_and_log_det, points)
        rank = log_det.ndim - (ndim - bijector.event_ndim)
        return y.shape[:rank], y.shape[rank:]

    batch, image = infer_image_shapes(base.batch_shape)
    try:
        is_batched = bool(batch) and math.prod(infer_image_shapes(())[0]) != 1
    except (TypeError, ValueError):  # the bijector accepts only its own batch shape
        is_batched = True
    return batch, image, is_batched
