"""The public methods of every family: conversion, checks and compilation around its formulas."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from jaxinfo._core.arrays import Numbers, Shape
from jaxinfo._core.checks import (
    as_key,
    broadcast_batches,
    check_choice,
    check_count,
    describe_index,
    find_first_index,
    mask_invalid,
    on_invalid,
)
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo.distributions._base.core import PerBatch as PerBatch
from jaxinfo.distributions._base.core import PerCoordinate, Points, evaluate_formula
from jaxinfo.distributions._base.fitting import FitMixin
from jaxinfo.distributions._base.moments import diagonal_matrix as diagonal_matrix
from jaxinfo.distributions._base.sampling import sample_batch
from jaxinfo.distributions._base.tails import TailMixin, evaluate_tail
from jaxinfo.distributions._numerical import quantiles
from jaxinfo.distributions._shared.indexing import make_indexer
from jaxinfo.distributions.interval import Interval, compute_interval_log_prob, select_finite_point


class Distribution(TailMixin, FitMixin):
    """A batch of probability distributions: an immutable pytree of its parameters as given.

    A family lists its parameters in `_constraints`, passes them to `_set_parameters`, and defines
    `_log_density`. It may define `_sample`, `_mean` and so on for the methods without the
    underscore. These receive parameters of one dtype, at least float32, and need not check them.
    A method whose formula is not defined raises `NotImplementedError`.

    [Methods of a family](families.md) lists the formulas, and the inherited members:
    `batch_shape`, `event_shape`, `unconstrain`, `constrain` and the hooks of `fit`.
    """

    def __getitem__(self, index: Any) -> Self:
        """Index the batch axes as NumPy would: `d[:, :-1]` drops each sequence's last token."""
        return self.map_batch(make_indexer(index, self.batch_shape))

    __iter__ = None  # otherwise `__getitem__` would make it iterable

    def log_prob(
        self, x: Numbers, *, missing: Literal["propagate", "marginalize"] = "propagate"
    ) -> Float[Array, "*points"]:
        """The log-density or log-probability of `x`.

        Args:
            x: ends in `event_shape`, and its other axes broadcast against `batch_shape`. For
                scalar events it may be an `Interval`.
            missing: "propagate" returns NaN for an event that contains NaN. "marginalize"
                integrates out the NaN coordinates, as `fit` does, so an all-NaN event gives 0.
                It supports scalar families, Gaussians, and `Independent` and `Mixture` of those.

        Returns:
            One value for each event and batch element; −inf outside the support.

        Raises:
            ValueError: if the shape of `x` is incompatible, or an `Interval` has `low > high`.
        """
        check_choice(missing, "missing", ("propagate", "marginalize"))
        if isinstance(x, Interval):
            if missing == "marginalize":
                raise ValueError(
                    'missing="marginalize" does not apply to an `Interval`. Give a missing value '
                    "the bounds -inf and inf."
                )
            self._check_scalar("Interval")
            bounds = self.read_points(x.low, "low"), self.read_points(x.high, "high")
            broadcast_batches(low=bounds[0].shape, high=bounds[1].shape)

            @on_invalid(jnp.greater, *bounds)
            def _(invalid: np.ndarray) -> None:
                location = describe_index(find_first_index(invalid))
                raise ValueError(f"`low` must be at most `high`, but{location} it is not.")

            return evaluate_formula(self, _evaluate_interval, 0, *bounds)
        cls = type(self)
        formula = cls._marginal_log_prob if missing == "marginalize" else cls.unchecked_log_prob
        return evaluate_formula(self, formula, 0, self.read_points(x))

    def cdf(self, x: Numbers) -> Float[Array, "*points"]:
        """P(X ≤ x), for scalar events. `x` broadcasts against `batch_shape`.

        Example:
            >>> print(f"{ji.Normal(0.0, 1.0).cdf(1.96):.3f}")
            0.975
        """
        return self._compute_tail(x, "cdf", is_upper=False, is_log=False)

    def survival(self, x: Numbers) -> Float[Array, "*points"]:
        """P(X > x), without the cancellation in 1 − `cdf`.

        Example:
            >>> print(f"{ji.Normal(0.0, 1.0).survival(10.0):.3e}")
            7.620e-24
        """
        return self._compute_tail(x, "survival", is_upper=True, is_log=False)

    def log_cdf(self, x: Numbers) -> Float[Array, "*points"]:
        """log P(X ≤ x), accurate even where the probability rounds to 0 or 1.

        Example:
            >>> print(f"{ji.Poisson(1000.0).log_cdf(10):.1f}")
            -946.0
        """
        return self._compute_tail(x, "log_cdf", is_upper=False, is_log=True)

    def log_survival(self, x: Numbers) -> Float[Array, "*points"]:
        """log P(X > x), accurate even where the probability rounds to 0 or 1.

        Example:
            >>> print(f"{ji.Normal(0.0, 1.0).log_survival(40.0):.1f}")
            -804.6
        """
        return self._compute_tail(x, "log_survival", is_upper=True, is_log=True)

    @defer_checks
    def quantile(self, p: Numbers) -> Float[Array, "*points"]:
        """The smallest x with P(X ≤ x) ≥ p, for scalar events.

        Args:
            p: probabilities that broadcast against `batch_shape`.

        Returns:
            The quantiles; the bounds of the support for 0 and 1. Those of a density are
            differentiable in `p` and in the parameters.

        Raises:
            ValueError: if the events are not scalars, or `p` is outside [0, 1].

        Example:
            >>> print(ji.Gamma(2.0, 1.0).quantile([0.0, 0.5, 0.99]))
            [0.     1.6783 6.6384]
        """
        self._check_scalar("quantile")
        return evaluate_formula(
            self, quantiles.compute_quantile_or_bound, 0, *quantiles.read_levels(self, p)
        )

    def sample(
        self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()
    ) -> Shaped[Array, "*samples_batch_and_event"]:
        """Draw random samples.

        Args:
            key: a JAX random key.
            sample_shape: the leading axes of the result.

        Returns:
            An array of shape `sample_shape + batch_shape + event_shape`. Continuous samples are
            differentiable in the parameters, except a mixture's in its weights.
        """
        return sample_batch(self, as_key(key), _read_shape(sample_shape), False)

    def sample_and_log_prob(
        self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()
    ) -> tuple[Shaped[Array, "*samples_batch_and_event"], Float[Array, "*samples_and_batch"]]:
        """Draw random samples, and evaluate their log-probabilities.

        Args:
            key: a JAX random key.
            sample_shape: the leading axes of both results.

        Returns:
            The result of `sample`, and the log-probability of each sample before it was rounded.
        """
        return sample_batch(self, as_key(key), _read_shape(sample_shape), True)

    def mean(self) -> PerCoordinate:
        """E[X], of shape `batch_shape + event_shape`."""
        return evaluate_formula(self, type(self)._mean, len(self.event_shape))

    def variance(self) -> PerCoordinate:
        """E[(X − mean)²] of each coordinate."""
        return evaluate_formula(self, type(self)._variance, len(self.event_shape))

    def skewness(self) -> PerCoordinate:
        """E[(X − mean)³] / variance^1.5 of each coordinate."""
        return evaluate_formula(self, type(self)._skewness, len(self.event_shape))

    def kurtosis(self) -> PerCoordinate:
        """The excess kurtosis E[(X − mean)⁴] / variance² − 3 of each coordinate."""
        return evaluate_formula(self, type(self)._kurtosis, len(self.event_shape))

    def mode(self) -> Shaped[Array, "*batch_and_event"]:
        """A most probable value."""
        return evaluate_formula(self, type(self)._mode, len(self.event_shape))

    def covariance(self) -> Float[Array, "*batch dim dim"]:
        """E[(X − mean)(X − mean)ᵀ].

        Raises:
            ValueError: if the events are not vectors.
        """
        if len(self.event_shape) != 1:
            raise ValueError(
                f"`covariance` needs vector events, but these have shape {self.event_shape}. "
                "Use `variance`."
            )
        return evaluate_formula(self, type(self)._covariance, 2)

    def simplify(self) -> "Distribution":
        # Overrides return an equal distribution, in the family that has the most closed forms.
        return self

    def _compute_tail(self, x: Numbers, name: str, *, is_upper: bool, is_log: bool) -> Array:
        self._check_scalar(name)
        return evaluate_tail(self, self.read_points(x), is_upper, is_log)

    def _check_scalar(self, name: str) -> None:
        if self.event_shape:
            raise ValueError(
                f"`{name}` needs scalar events, but these have shape {self.event_shape}."
            )

    def _log_prob_at_offset(self, anchor: Points, offset: Points) -> Float[Array, "*points"]:
        # A location family can be shifted to `anchor`, which needs no interpolation.
        if "loc" in self.parameters and type(self).rescaled is not FitMixin.rescaled:
            return self.rescaled(-anchor, jnp.ones_like(anchor)).unchecked_log_prob(offset)
        return super()._log_prob_at_offset(anchor, offset)


class Discrete(Distribution):
    """A family whose `log_prob` is a log-probability, not a log-density."""

    @property
    def is_discrete(self) -> bool:
        return True


def _evaluate_interval(d: Distribution, low: Points, high: Points) -> Array:
    low, high, _ = jnp.broadcast_arrays(low, high, jnp.zeros(d.batch_shape))
    return mask_invalid(
        compute_interval_log_prob(d, low, high, select_finite_point(low, high)), low <= high
    )


def _read_shape(sample_shape: int | Sequence[int]) -> Shape:
    sizes = sample_shape if isinstance(sample_shape, Sequence) else (sample_shape,)
    return tuple(check_count(size, "sample_shape", 0) for size in sizes)
