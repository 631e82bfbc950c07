"""Distributions on given points: a sample, or a single value."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxinfo._core import constraints
from jaxinfo._core.arrays import (
    Numbers,
    Shape,
    add_axes,
    as_float,
    compute_dtype,
    einsum,
    pad_rank,
    read_numbers,
    to_device,
)
from jaxinfo._core.checks import check_count, on_invalid
from jaxinfo._core.numerics.special import log_or_neg_inf, weighted_sum
from jaxinfo._core.resolution import read_samples
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._kernels import categorical
from jaxinfo._kernels.categorical import CategoricalParams
from jaxinfo._kernels.special import tabulated_tails
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions._numerical.finite_moments import FiniteMoments
from jaxinfo.distributions._shared.registry import cross_entropy_rules, kl_rules
from jaxinfo.distributions._shared.weighted_samples import WeightedSamples
from jaxinfo.distributions.base import Discrete, Distribution, PerBatch, PerCoordinate, Points


def _merge_equal_points(
    points: Float[Array, "atoms size"], weights: Float[Array, "sets atoms"]
) -> tuple[Array, Array]:
    """Return each atom's group of equal points, and each group's total for every weight vector."""
    points = jax.lax.stop_gradient(points)
    order = jnp.lexsort(points.T)
    is_new = (points[order][1:] != points[order][:-1]).any(-1)
    groups = jnp.zeros(points.shape[0], int).at[order[1:]].set(jnp.cumsum(is_new))
    return groups, jnp.zeros_like(weights).at[:, groups].add(weights)


_merge_batched = jnp.vectorize(_merge_equal_points, signature="(n,d),(s,n)->(n),(s,n)")


class Atoms(FiniteMoments, Discrete):
    """Finitely many weighted points, of which equal ones are one outcome."""

    _log_density_checks_support = True

    event_ndim: int

    @abstractmethod
    def weighted_points(self) -> tuple[Array, Float[Array, "*batch atoms"]]:
        """Return the points and their unnormalized weights."""

    def _atoms(self) -> tuple[Array, Float[Array, "*batch atoms"]]:
        points, weights = self.weighted_points()
        return points, weights / weights.sum(-1, keepdims=True)

    @property
    def batch_shape(self) -> Shape:
        return self._leading_shape[: len(self._leading_shape) - self._atom_ndim]

    @property
    def event_shape(self) -> Shape:
        return self._locations.shape[len(self._leading_shape) :]

    @property
    def _locations(self) -> Array:
        return self.parameters[self._child_names[0]]

    @property
    def _leading_shape(self) -> Shape:
        return self._locations.shape[: self._locations.ndim - self.event_ndim]

    @property
    def _atom_ndim(self) -> int:
        return len(self._child_names) - 1

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        batch_ndim = len(self.batch_shape)
        return jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, batch + leaf.shape[batch_ndim:]), self
        )

    def is_valid(self) -> Bool[Array, "*batch"]:
        points, weights = self._flatten_points()
        is_valid_atom = jnp.isfinite(points).all(-1) & constraints.non_negative.is_satisfied(
            weights
        )
        return is_valid_atom.all(-1) & (weights.sum(-1) > 0)

    def _flatten_points(
        self,
    ) -> tuple[Float[Array, "*batch atoms size"], Float[Array, "*batch atoms"]]:
        points, weights = self.weighted_points()
        return points.reshape(*weights.shape, math.prod(self.event_shape)), weights

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        return self.unchecked_log_prob(x) > -jnp.inf

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        points, weights = self._flatten_points()
        x = x.reshape(*x.shape[: x.ndim - self.event_ndim], points.shape[-1])
        if self.batch_shape or points.shape[0] == 1:
            mass = jnp.where((x[..., None, :] == points).all(-1), weights, 0).sum(-1)
        else:  # sorting, since comparing all pairs is quadratic
            queries = x.reshape(-1, x.shape[-1])
            padded = jnp.pad(weights, (0, queries.shape[0]))[None]
            groups, totals = _merge_equal_points(jnp.concatenate([points, queries]), padded)
            mass = totals[0, groups[points.shape[0] :]].reshape(x.shape[:-1])
        return jnp.where(jnp.isnan(x).any(-1), jnp.nan, log_or_neg_inf(mass / weights.sum(-1)))

    def _sort_points(self) -> tuple[Float[Array, "*batch atoms"], CategoricalParams]:
        points, weights = self.weighted_points()
        order = points.argsort(-1)
        points, weights = (jnp.take_along_axis(v, order, -1) for v in (points, weights))
        return points, CategoricalParams(weights, are_probs=True)

    def _bounds(self) -> tuple[Array | float, Array | float]:
        if self.event_ndim:
            return super()._bounds()
        points, weights = self.weighted_points()
        low, high = (jnp.where(weights > 0, points, bound) for bound in (jnp.inf, -jnp.inf))
        return low.min(-1), high.max(-1)

    def unchecked_log_tails(self, x: Points) -> LogTails:
        points, rows = self._sort_points()
        if self.batch_shape:
            return tabulated_tails.log_tails(rows, (points <= x[..., None]).sum(-1), x)
        return tabulated_tails.log_tails(rows, jnp.searchsorted(points, x, side="right"), x)

    def unchecked_log_mass(self, low: Points, high: Points) -> Points:
        points, weights = self.weighted_points()
        return tabulated_tails.log_mass(
            CategoricalParams(weights, are_probs=True), points, low, high
        )

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        points, rows = self._sort_points()
        return tabulated_tails.take_last_axis(
            points, tabulated_tails.find_quantile_index(rows, log_below, log_above)
        )

    def _take(self, index: Array) -> Points:
        points = self.weighted_points()[0]
        index = add_axes(index, 1 + self.event_ndim)
        axis = -1 - self.event_ndim
        return jnp.take_along_axis(pad_rank(points, index.ndim), index, axis).squeeze(axis)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        cumulative = jnp.cumsum(self.weighted_points()[1], -1)
        target = (1 - jax.random.uniform(key, shape, cumulative.dtype)) * cumulative[..., -1]
        return self._take(
            jnp.vectorize(jnp.searchsorted, signature="(n),()->()")(cumulative, target)
        )

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        points, weights = self._atoms()
        return WeightedSamples(
            jnp.moveaxis(points, weights.ndim - 1, 0)[None], jnp.moveaxis(weights, -1, 0)[None]
        )

    def merged_rows(self) -> CategoricalParams:
        """The weights as a categorical row, with equal points as one class."""
        points, weights = self._flatten_points()
        return CategoricalParams(
            _merge_batched(points, weights[..., None, :])[1][..., 0, :], are_probs=True
        )

    def _entropy(self) -> PerBatch:
        return categorical.entropy(self.merged_rows())

    def _mode(self) -> PerCoordinate:
        points, weights = self._flatten_points()
        groups, totals = _merge_batched(points, weights[..., None, :])
        return self._take(jnp.take_along_axis(totals[..., 0, :], groups, -1).argmax(-1))

    def _covariance(self) -> Float[Array, "*batch dim dim"]:
        deviations = self._compute_deviations()
        return einsum("...ni,...nj->...ij", self._atoms()[1][..., None] * deviations, deviations)


def _is_all_zero(weights: Array) -> Array:
    return (weights == 0).all()


class Empirical(Atoms, builtin=True):
    """The distribution of a row sampled from `points`.

    Its cross-entropy to a model is the mean negative log-likelihood that `fit` minimizes.

    Args:
        points: of shape `(rows, *event)`. `jax.vmap` builds a batch.
        weights: of shape `(rows,)`, at least 0, with any total. By default all equal.

    Raises:
        ValueError: if `points` is empty or infinite, or `weights` is negative, all 0 or of another
            length.

    Example:
        >>> print(f"{ji.entropy(ji.Empirical([3, 3, 7, 7]), base=2):.1f}")
        1.0
    """

    _constraints = {
        "points": constraints.real,
        "weights": replace(constraints.non_negative, event_ndim=1),
    }

    points: Array
    weights: Float[Array, "*batch rows"]

    def __init__(self, points: Numbers, weights: Numbers = None):
        shape = read_numbers(points, "points").shape
        if not shape or 0 in shape:
            raise ValueError(
                f"`points` must have rows on its first axis, but its shape is {shape}."
            )
        array = to_device(read_samples(points, "points", len(shape) - 1))
        constraints.real.check(array, "points", points)
        mass = as_float([1] if weights is None else weights, "weights", compute_dtype(array))
        if weights is not None and mass.shape != shape[:1]:
            raise ValueError(
                f"`weights` must have shape {shape[:1]}, one per row, got {mass.shape}."
            )
        check_labels({"points": points, "weights": weights}, 0)
        constraints.non_negative.check(mass, "weights", weights)

        @on_invalid(_is_all_zero, mass)
        def _(_: np.ndarray) -> None:
            raise ValueError("`weights` are all 0.")

        children = {"points": array, "weights": jnp.broadcast_to(mass, shape[:1])}
        self._store(children, event_ndim=len(shape) - 1)

    def weighted_points(self) -> tuple[Array, Float[Array, "*batch atoms"]]:
        # A row of weight 0 may have any values.
        is_ignored = add_axes(self.weights == 0, self.event_ndim) & jnp.isnan(self.points)
        return jnp.where(is_ignored, 0, self.points), self.weights


class Dirac(Atoms, builtin=True):
    """All the probability at `loc`.

    Args:
        loc: of shape `(*batch, *event)`.
        event_ndim: how many of its axes are one event. In a measure it follows the other operand.

    Example:
        >>> print(f"{ji.cross_entropy(ji.Dirac(0.0), ji.Normal(0.0, 1.0)):.4f}")
        0.9189
    """

    _constraints = {"loc": constraints.real}

    loc: Array

    def __init__(self, loc: Numbers, *, event_ndim: int = 0):
        array = constraints.real.read(loc, "loc")
        if check_count(event_ndim, "event_ndim", 0) > array.ndim:
            raise ValueError(f"`event_ndim` is {event_ndim}, but `loc` has shape {array.shape}.")
        self._store({"loc": array}, event_ndim=event_ndim)

    def weighted_points(self) -> tuple[Array, Float[Array, "*batch atoms"]]:
        weights = jnp.ones((*self.batch_shape, 1), self.loc.dtype)
        return jnp.expand_dims(self.loc, len(self.batch_shape)), weights


def align_atoms(p: Atoms, q: Atoms) -> tuple[CategoricalParams, CategoricalParams]:
    """Return `p` and `q` as categorical rows over the union of their points."""
    batch = jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
    (p_points, a), (q_points, b) = (
        p.broadcast_to(batch)._flatten_points(),
        q.broadcast_to(batch)._flatten_points(),
    )
    p_weights, q_weights = jnp.concatenate([a, 0 * b], -1), jnp.concatenate([0 * a, b], -1)
    totals = _merge_batched(
        jnp.concatenate([p_points, q_points], -2), jnp.stack([p_weights, q_weights], -2)
    )[1]
    return CategoricalParams(totals[..., 0, :], are_probs=True), CategoricalParams(
        totals[..., 1, :], are_probs=True
    )


@kl_rules.register(Atoms, Atoms)
def _kl(p: Atoms, q: Atoms) -> PerBatch:
    return categorical.kl_divergence(*align_atoms(p, q))


@cross_entropy_rules.register(Atoms, Distribution)
def enumerated_cross_entropy(p: FiniteMoments, q: Distribution) -> PerBatch:
    p = p.broadcast_to(jnp.broadcast_shapes(p.batch_shape, q.batch_shape))
    points, weights = p._atoms()
    points = jnp.broadcast_to(points, weights.shape + p.event_shape)
    weights = jnp.moveaxis(weights, -1, 0)
    logs = q.unchecked_log_prob(jnp.moveaxis(points, weights.ndim - 1, 0))
    return 0 - weighted_sum(logs, weights, 0)
