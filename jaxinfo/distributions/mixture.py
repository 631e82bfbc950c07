"""Finite mixtures of any family."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import (
    Data,
    Numbers,
    Shape,
    add_axes,
    broadcast_shapes,
    einsum,
    get_last_axes,
    pad_rank,
)
from jaxinfo._core.checks import broadcast_batches, check_count, on_invalid
from jaxinfo._core.constraints import simplex
from jaxinfo._core.numerics.special import clip_above
from jaxinfo._kernels.special.mixing import MixingWeights, compute_log_mixture, split_weights
from jaxinfo._kernels.special.tails import LogTails, refine_log_tails
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._numerical.breakpoints import Breakpoints
from jaxinfo.distributions._numerical.finite_moments import FiniteMoments
from jaxinfo.distributions._numerical.mixture_mode import find_global_mode
from jaxinfo.distributions._shared.modified import FamilyLike, get_family_name, is_family
from jaxinfo.distributions._shared.periodic import compute_center, wrap_around
from jaxinfo.distributions._shared.weighted_samples import WeightedSamples
from jaxinfo.distributions.base import Distribution, PerCoordinate, Points
from jaxinfo.distributions.categorical import Categorical


@dataclass(frozen=True)
class MixtureFamily:
    """The mixtures of `count` components from `family`. See `Mixture.of`."""

    family: FamilyLike
    count: int

    def __repr__(self) -> str:
        return f"Mixture.of({get_family_name(self.family)}, {self.count})"


class Mixture(FiniteMoments, builtin=True):
    """The density Σₖ weights[k]·componentₖ(x).

    Args:
        weights: probabilities of shape `(*batch, components)`, or a `Categorical`.
        components: a distribution whose last batch axis is mixed.

    Raises:
        TypeError: if `components` is not a distribution.
        ValueError: if the shapes do not match, or periodic components have different supports.

    Example:
        >>> d = ji.Mixture([0.25, 0.75], ji.Normal([-2.0, 2.0], 1.0))
        >>> print(d.mean(), d.responsibilities(0.0))
        1.0 [0.25 0.75]
    """

    _log_density_checks_support = True

    mixing: Categorical
    components: Distribution

    def __init__(self, weights: Categorical | Numbers, components: Distribution):
        if not isinstance(components, Distribution):
            raise TypeError(
                "`components` must be one distribution with the components along its last batch "
                f"axis, such as Normal([-1, 1], [1, 2]), not {type(components).__name__}."
            )
        if not isinstance(weights, Categorical):
            probs = simplex.read(weights, "weights", components.float_type)
            weights = Categorical.unchecked(probs=probs)
        if components.batch_shape[-1:] != (weights.num_classes,):
            raise ValueError(
                f"There are {weights.num_classes} `weights`, so the batch shape of `components` "
                f"must end in that, but it is {components.batch_shape}."
            )
        batch = broadcast_batches(
            weights=weights.batch_shape, components=components.batch_shape[:-1]
        )
        mixture = self.unchecked(mixing=weights, components=components)
        self._store(mixture.broadcast_to(batch).parameters)
        if components.period is not None:

            @on_invalid(Mixture._differs_in_bounds, self)
            def _(_: np.ndarray) -> None:
                raise ValueError(
                    "Periodic `components` must have equal `support_bounds`. Mix the angles first, "
                    "as in Transformed(Mixture(weights, VonMises(...)), Affine(shift, scale))."
                )

    @staticmethod
    def of(family: FamilyLike, count: int) -> MixtureFamily:
        """The family of mixtures of `count` components, to pass to `fit`.

        Args:
            family: a class, or an instance where the class does not determine the structure, as
                for `Independent`. The values of the instance's trainable parameters are ignored.
            count: the number of components.

        Raises:
            TypeError: if `family` is not a family.
        """
        if not is_family(family):
            raise TypeError(f"`family` must be a class such as ji.Normal, not {family!r}.")
        return MixtureFamily(family, check_count(count, "count"))

    @property
    def weights(self) -> Float[Array, "*batch components"]:
        """The probabilities of `mixing`, the `Categorical` that chooses a component."""
        return self.mixing.probs

    @property
    def batch_shape(self) -> Shape:
        return broadcast_shapes(self.mixing.batch_shape, self.components.batch_shape[:-1])

    @property
    def event_shape(self) -> Shape:
        return self.components.event_shape

    @property
    def is_discrete(self) -> bool:
        return self.components.is_discrete

    @property
    def period(self) -> Array | float | None:
        period = self.components.period
        return period.max(self._axis) if isinstance(period, jax.Array) else period

    def _differs_in_bounds(self) -> Bool[Array, "*batch"]:
        differs = sum(x.min(self._axis) != x.max(self._axis) for x in self._component_bounds())
        return jnp.any(differs, get_last_axes(len(self.event_shape)))

    @property
    def is_reparameterized(self) -> bool:
        return False

    def responsibilities(self, x: Numbers) -> Float[Array, "*points components"]:
        """The posterior probability of each component at `x`; all 0 outside the support."""
        return evaluate_formula(self, type(self)._responsibilities, 1, self.read_points(x))

    @property
    def _axis(self) -> int:
        """The axis of the components in anything that ends in the event shape."""
        return -1 - len(self.event_shape)

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        return self._replace(
            mixing=self.mixing.broadcast_to(batch),
            components=self.components.broadcast_to((*batch, self.mixing.num_classes), keep_shared),
        )

    def _split_rows(self) -> tuple[PyTree, Callable[[PyTree], Distribution]]:
        broadcast = self.broadcast_to(self.batch_shape)
        parts, build = broadcast.components._split_rows()
        return (parts, broadcast.mixing), lambda x: self._replace(
            mixing=x[1], components=build(x[0])
        )

    def is_valid(self) -> Bool[Array, "*batch"]:
        is_valid = self.mixing.is_valid() & jnp.atleast_1d(self.components.is_valid()).all(-1)
        return is_valid if self.period is None else is_valid & ~self._differs_in_bounds()

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return self.components.in_support(jnp.expand_dims(x, self._axis)).any(-1)

    def _mix(self, x: Points) -> tuple[Array, Array]:
        log_probs = self.components.unchecked_log_prob(jnp.expand_dims(x, self._axis))
        return compute_log_mixture(split_weights(self.mixing.rows), log_probs, -1)

    def expectation_step(self, data: Data) -> tuple[Array, Float[Array, "rows components"]]:
        """Each row's log-density and responsibilities under one mixture, with no checks."""
        return self._map_mixed(lambda log_probs, posterior: (log_probs, posterior.T), data)

    def _map_mixed[Result](self, select: Callable[[Array, Array], Result], x: Points) -> Result:
        """For one mixture: `select(log_probs, responsibilities)` of `x`, in blocks of rows."""
        leading = x.shape[: x.ndim - len(self.event_shape)]
        rows = x.reshape(math.prod(leading), *self.event_shape)
        weights = MixingWeights(*(part[:, None] for part in split_weights(self.mixing.rows)))
        result = self.components._map_log_probs(
            lambda x: select(*compute_log_mixture(weights, x, 0)), rows
        )
        return jax.tree.map(lambda y: y.reshape(leading + y.shape[1:]), result)

    def _has_rows(self, x: Points) -> bool:
        """Whether one mixture is evaluated at one or more axes of points."""
        return not self.batch_shape and x.ndim > len(self.event_shape) and x.size != 0

    def _responsibilities(self, x: Points) -> Float[Array, "*points components"]:
        if self._has_rows(x):
            return self._map_mixed(lambda _, posterior: posterior.T, x)
        return self._mix(x)[1]

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        if self._has_rows(x):
            return self._map_mixed(lambda log_probs, _: log_probs, x)
        return self._mix(x)[0]

    def _marginal_log_prob(self, x: Points) -> Float[Array, "*points"]:
        log_probs = self.components._marginal_log_prob(jnp.expand_dims(x, self._axis))
        return compute_log_mixture(split_weights(self.mixing.rows), log_probs, -1)[0]

    def unchecked_log_tails(self, x: Points) -> LogTails:
        tails = self.components.unchecked_log_tails(x[..., None])
        return refine_log_tails(*map(self._log_average, tails))

    def unchecked_log_mass(self, low: Points, high: Points) -> Points:
        masses = self.components.unchecked_log_mass(low[..., None], high[..., None])
        return self._log_average(masses)

    def _log_average(self, log_probs: Float[Array, "*points components"]) -> Points:
        return clip_above(
            compute_log_mixture(split_weights(self.mixing.rows), log_probs, -1)[0], 0.0
        )

    def _get_breakpoints(self) -> Breakpoints:
        return self._pool_breakpoints(self.components._get_breakpoints())

    def _find_peaks(self) -> Breakpoints:
        return self._pool_breakpoints(self.components._find_peaks())

    def _pool_breakpoints(self, breakpoints: Breakpoints) -> Breakpoints:
        def flatten_components(x: Array) -> Array:
            return jnp.moveaxis(x, -1, 0).reshape(len(x) * x.shape[-1], *x.shape[1:-1])

        return [x if isinstance(x, int | float) else flatten_components(x) for x in breakpoints]

    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Points:
        log_probs = self.components._log_prob_at_offset(anchor[..., None], offset[..., None])
        return compute_log_mixture(split_weights(self.mixing.rows), log_probs, -1)[0]

    def log_prob_of_samples(self, x: Points, logs: Array | None) -> Float[Array, "*points"]:
        if logs is None:
            return self.unchecked_log_prob(x)
        logs = jax.tree.map(lambda v: jnp.expand_dims(v, self._axis - 1), logs)
        log_probs = self.components.log_prob_of_samples(jnp.expand_dims(x, self._axis), logs)
        return compute_log_mixture(split_weights(self.mixing.rows), log_probs, -1)[0]

    def _sample_with_logs(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array | None]:
        choice_key, sample_key = jax.random.split(key)
        choices, axis = self.mixing._sample(choice_key, shape), len(shape)

        def select_component(x: Array) -> Array:
            return jnp.take_along_axis(x, add_axes(choices, x.ndim - axis), axis).squeeze(axis)

        per_component = self.components._sample_with_logs(
            sample_key, (*shape, self.mixing.num_classes)
        )
        return jax.tree.map(select_component, per_component)

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        def as_strata(x: Array) -> Array:
            x = jnp.moveaxis(x, 2 + len(self.batch_shape), 1)
            return jax.lax.collapse(x, 1, 3)

        # Enumerating the components, instead of sampling one, gives the weights a gradient.
        samples = self.components.sample_weighted(key, count, matched)
        samples = samples._replace(weights=samples.weights * self.mixing.class_probs())
        return jax.tree.map(as_strata, samples)

    def with_columns(self, names: tuple[Any, ...] | None) -> Self:
        return super().with_columns(names)._replace(components=self.components.with_columns(names))

    def _atoms(self) -> tuple[Array, Array]:
        return self.components._mean(), self.mixing.class_probs()

    def _map_components(self, moment: Callable[[Distribution], Array]) -> Array:
        return moment(self.components)

    def _circular_moments(self, center: PerCoordinate) -> Array:
        return self._average(self.components._circular_moments(jnp.expand_dims(center, self._axis)))

    def _covariance(self) -> Float[Array, "*batch dim dim"]:
        if self.period is not None:
            raise self._make_not_implemented_error("covariance for periodic components")
        offsets = self._compute_deviations()
        per_component = self.components._covariance() + offsets[..., None] * offsets[..., None, :]
        weights = pad_rank(self.mixing.class_probs(), per_component.ndim - 2)
        return einsum("...k,...kij->...ij", weights, per_component)

    def _mode(self) -> PerCoordinate:
        mode = find_global_mode(self.components, split_weights(self.mixing.rows))
        return mode if self.period is None else wrap_around(mode, compute_center(self), self.period)

    def _component_bounds(self) -> list[Array]:
        shape = self.components.batch_shape + self.event_shape
        return [jnp.broadcast_to(bound, shape) for bound in self.components._bounds()]

    def _contains(self, family: Any) -> bool:
        """The mixing distribution is left out, since it gives weights and not values."""
        return isinstance(self, family) or self.components._contains(family)

    def _bounds(self) -> tuple[Array, Array]:
        (low, high), dtype = self._component_bounds(), self.float_type
        is_active = add_axes(self.mixing.rows.support, len(self.event_shape))
        low, high = jnp.where(is_active, low, jnp.inf), jnp.where(is_active, high, -jnp.inf)
        return low.min(self._axis).astype(dtype), high.max(self._axis).astype(dtype)

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._apply_step(fit_hooks.displaced, step)

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        return self._apply_step(fit_hooks.displaced_separately, step)

    def _apply_step(self, apply_step: Callable[..., Distribution], step: dict[str, PyTree]) -> Self:
        # A component's curvature is proportional to its mixture weight.
        sizes = self.mixing._compute_step_sizes()
        scaled_step = jax.tree.map(
            lambda x: x * add_axes(sizes, x.ndim - sizes.ndim), step["components"]
        )
        return self._replace(
            mixing=self.mixing._displaced(step["mixing"]),
            components=apply_step(self.components, scaled_step),
        )

    def rescaled(self, shift: Array, factor: Array) -> Self:
        return self._replace(components=fit_hooks.rescaled(self.components, shift, factor))

    def with_parameter(self, name: str, value: Array) -> tuple[Self, str]:
        if name == "weights":
            return self._replace(mixing=fit_hooks.set_leaf(self.mixing, "probs", value)), name
        components, leaf = fit_hooks.with_parameter(self.components, name, value)
        return self._replace(components=components), leaf
