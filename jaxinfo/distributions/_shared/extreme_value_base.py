"""The base class of the generalized extreme value and Pareto families."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import Data, RowWeights, add_axes, einsum
from jaxinfo._core.numerics.compensated import product_residual, two_difference
from jaxinfo._core.numerics.derivatives import with_derivative
from jaxinfo._core.numerics.special import exprel, log1prel, log_ratio, quotient, weighted_sum
from jaxinfo._kernels.gaussian.triangular import cholesky, diagonal, invert_lower
from jaxinfo.distributions.base import Distribution, PerBatch, Points, diagonal_matrix

Information = Float[Array, "*batch parameters parameters"]

_MAX_EXPONENT = 40.0
_INITIAL_TAILS = (-0.75, -0.5, -0.3, -0.15, 0, 0.15, 0.3, 0.6, 1, 1.5, 2.5)


class DataSummary(NamedTuple):
    """The statistics of the data that initialize a fit."""

    minimum: Array
    maximum: Array
    log_count: Array
    center: Array
    scale: Array


def compute_standard_score(tail: Array, level: Array | float) -> Array:
    """Return the standard score z at `level`."""
    return -level * exprel(-tail * level)


class ExtremeValueBase(Distribution):
    """A family parameterized by the level y = −log(1 + tail·z)/tail, with z = (x − loc)/scale.

    The level is −z at a tail of 0. For any other tail the support ends where 1 + tail·z is 0.
    """

    loc: PerBatch
    scale: PerBatch
    tail: PerBatch

    @staticmethod
    @abstractmethod
    def _standard_information(tail: PerBatch) -> Information:
        """The Fisher information at a scale of 1, for a tail above −½."""

    def _log_density_at(self, level: Points) -> Float[Array, "*points"]:
        """Return the log-density at `level`, for a scale of 1."""
        return (1 + self.tail) * level

    @abstractmethod
    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array]:
        """Return the center and the scale of `data`, which `_estimate` also uses."""

    @abstractmethod
    def _cover_data(self, summary: DataSummary, tail: Array) -> Self:
        """Return a distribution with `tail`, at the data's scale, whose support has every row."""

    def _compute_margin(self, x: Points) -> Points:
        """Return scale·(1 + tail·z), accurately even near the endpoint of the support."""
        hi, lo = two_difference(x, self.loc)
        exact = product_residual(self.scale, -self.tail, hi) + self.tail * lo
        return with_derivative(exact, self.scale + self.tail * hi)

    def _compute_level(self, x: Points) -> Points:
        offset = x - self.loc
        is_small = jnp.abs(self.tail * offset) < self.scale / 2
        z = quotient(jnp.where(is_small, offset, 0), self.scale)
        margin = self._compute_margin(x)
        log_margin = log_ratio(jnp.where(margin <= 0, self.scale, margin), self.scale)
        # The bounds are rounded, so a point between them may be just outside the exact support.
        log_margin = jnp.where(margin <= 0, 2 * math.log(jnp.finfo(x.dtype).eps), log_margin)
        far = quotient(log_margin, jnp.where(is_small, 1, self.tail))
        return -jnp.where(is_small, z * log1prel(self.tail * z), far)

    def _invert_level(self, level: Array) -> Array:
        # z may overflow where scale·z does not. At such levels z is exponential in the level.
        is_far = -self.tail * level > _MAX_EXPONENT
        near = jnp.where(is_far, -_MAX_EXPONENT / jnp.where(is_far, self.tail, 1), level)
        half_growth = jnp.exp(jnp.where(is_far, -self.tail * level - _MAX_EXPONENT, 0) / 2)
        return self.loc + self.scale * half_growth * (
            compute_standard_score(self.tail, near) * half_growth
        )

    def _compute_endpoint(self, is_finite: Array, otherwise: float) -> Array:
        endpoint = self.loc - quotient(self.scale, jnp.where(is_finite, self.tail, 1))
        return jnp.where(is_finite, endpoint, otherwise)

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        margin = self._compute_margin(x)
        return jnp.isfinite(x) & ((margin > 0) | ((margin == 0) & (self.tail == -1)))

    def _interior_point(self) -> Array:
        return lax.stop_gradient(self.loc + self.scale / (2 + 2 * jnp.abs(self.tail)))

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return self._log_density_at(self._compute_level(x)) - jnp.log(self.scale)

    def _moment(self, order: int, formula: Callable[[PerBatch], PerBatch]) -> PerBatch:
        """`formula(tail)` if it converges. A ratio to an infinite variance is NaN."""
        converges = order * self.tail < 1
        divergent_value = jnp.where((order > 2) & (self.tail >= 0.5), jnp.nan, jnp.inf)
        return jnp.where(converges, formula(jnp.where(converges, self.tail, 0)), divergent_value)

    @property
    def is_regular(self) -> Bool[Array, "*batch"]:
        """Whether the Fisher information is finite, so that the usual standard errors hold."""
        return self.tail > -0.5

    def is_unbounded(self, data: Data, weights: RowWeights) -> Bool[Array, "*batch"]:
        """Whether the likelihood of `data` is unbounded at this `tail`."""
        weights = add_axes(weights, data.ndim - 1)
        weight_at_min = (weights * (data == jnp.where(weights > 0, data, jnp.inf).min(0))).sum(0)
        return (self.tail < -1) | (weight_at_min * (1 + self.tail) > 1)

    def known_fisher_information(self) -> Float[Array, "parameters parameters"]:
        units = jnp.stack(
            [1 / self.scale] * (len(self.parameters) - 1) + [jnp.ones_like(self.tail)]
        )
        standard = self._standard_information(jnp.where(self.is_regular, self.tail, 0))
        return jnp.where(self.is_regular, standard * jnp.outer(units, units), jnp.inf)

    @classmethod
    def template(cls, data: Data, fixed: dict[str, Array]) -> Self:
        return cls.unchecked(**{name: fixed[name] for name in cls._constraints if name in fixed})

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        weights = jnp.where(weights.any(), weights, 1 / len(data))  # for an empty component
        summary = DataSummary(
            jnp.where(weights > 0, data, jnp.inf).min(),
            jnp.where(weights > 0, data, -jnp.inf).max(),
            jnp.log(2 + 1 / jnp.square(weights).sum()),
            *self.unchecked().centre_and_spread(data, weights),
        )
        build = partial(self._cover_data, summary)

        def compute_log_likelihood(tail: Array) -> Array:
            value = weighted_sum(build(tail).unchecked_log_prob(data), weights)
            return jnp.where(jnp.isnan(value), -jnp.inf, value)

        if "tail" in self._fixed_names:
            return build(self.tail.ravel()[jnp.abs(self.tail).argmax()])
        if (
            self._fixed_names
        ):  # the fixed values override these, and only a tail of 0 covers all data
            return build(jnp.zeros((), data.dtype))
        tails = jnp.array(_INITIAL_TAILS, data.dtype) * (summary.maximum > summary.minimum)
        return build(tails[lax.map(compute_log_likelihood, tails).argmax()])

    @property
    def _fixed_names(self) -> Collection[str]:
        """The fixed parameters of a template. A user's initial distribution has none."""
        return self.parameters if len(self.parameters) < len(self._constraints) else ()

    def _apply_whitened_step(
        self, step: dict[str, PyTree], whiten: Callable[[Information], Array]
    ) -> Self:
        # The information diverges as the tail nears −½.
        whitener = whiten(self._standard_information(jnp.clip(self.tail, -0.45, 4)))
        vector = jnp.stack([step[name] for name in self._constraints], -1)
        *shift, log_scale_step, tail_step = jnp.moveaxis(
            einsum("...ij,...i->...j", whitener, vector), -1, 0
        )
        updated = self._replace(
            scale=self.scale * jnp.exp(log_scale_step), tail=self.tail + tail_step
        )
        if not shift:
            return updated
        # The data tightly constrains a quantile near the endpoint of the support, so the update is
        # linear in that quantile.
        point = partial(compute_standard_score, level=jnp.where(self.tail < 0, -3, 1.5))
        before, tangent = jax.jvp(point, (self.tail,), (tail_step,))
        nonlinear_term = (
            jnp.exp(log_scale_step) * point(updated.tail)
            - before
            - (before * log_scale_step + tangent)
        )
        return updated._replace(loc=self.loc + self.scale * (shift[0] - nonlinear_term))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._apply_whitened_step(
            step, lambda information: invert_lower(cholesky(information))
        )

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        return self._apply_whitened_step(
            step, lambda information: diagonal_matrix(diagonal(information) ** -0.5)
        )

    def widths(self) -> PerBatch:
        return self.scale
