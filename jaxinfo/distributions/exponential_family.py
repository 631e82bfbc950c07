"""Families of the form log p(x) = Σᵢ ⟨ηᵢ, Tᵢ(x)⟩ − A(η) + log h(x)."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Numbers, as_float, compute_dtype, upcast_half
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.tracing.jit import compiled
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions.base import Distribution, PerBatch, Points


class ExponentialFamily(Distribution):
    """A family with natural parameters η, statistics T, log-normalizer A and base measure h.

    For large parameters that sum cancels, so `log_prob` and the measures do not use it.
    """

    def natural_parameters(self) -> tuple[Array, ...]:
        """η: one array for each statistic, with the batch axes first."""
        return _compute_natural_parameters(self)

    def sufficient_statistics(self, x: Numbers) -> tuple[Array, ...]:
        """T(x), in the order of `natural_parameters`."""
        return _compute_sufficient_statistics(self, self.read_points(x))

    def log_normalizer(self) -> PerBatch:
        """A(η), whose gradient in η is E[T]. For logits it is their logsumexp, or 0 for padding."""
        return evaluate_formula(self, type(self)._log_normalizer, 0)

    def log_base_measure(self, x: Numbers) -> Float[Array, "*points"]:
        """log h(x), for x in the support."""
        return evaluate_formula(self, type(self)._log_base_measure, 0, self.read_points(x))

    @classmethod
    def from_natural_parameters(cls, natural: Sequence[Numbers], **fixed: Numbers) -> Self:
        """The inverse of `natural_parameters`.

        Args:
            natural: a tuple of arrays, as `natural_parameters` returns.
            **fixed: the parameters that η does not determine, such as `total_count`.

        Raises:
            TypeError: if `natural` is not a tuple or a list.
        """
        if not isinstance(natural, tuple | list):
            raise TypeError("`natural` must be a tuple of arrays, as `natural_parameters` gives.")
        arrays = (upcast_half(as_float(x, "natural", compute_dtype(natural))) for x in natural)
        return cls(**_convert_natural_parameters(cls, *arrays), **fixed)

    @abstractmethod
    def _natural(self) -> tuple[Array, ...]:
        raise NotImplementedError

    @abstractmethod
    def _statistics(self, x: Points) -> tuple[Array, ...]:
        raise NotImplementedError

    @abstractmethod
    def _log_normalizer(self) -> PerBatch:
        raise NotImplementedError

    def _log_base_measure(self, x: Points) -> Float[Array, "*points"]:
        return jnp.zeros(x.shape[: x.ndim - len(self.event_shape)], x.dtype)

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        """Convert natural parameters to the constructor's arguments."""
        raise NotImplementedError


@compiled()
def _compute_natural_parameters(d: ExponentialFamily) -> tuple[Array, ...]:
    natural = d.cast(d.float_type)._natural()
    return tuple(mask_invalid(x, d.is_valid(), x.ndim - len(d.batch_shape)) for x in natural)


@compiled()
def _compute_sufficient_statistics(d: ExponentialFamily, x: Points) -> tuple[Array, ...]:
    return d._statistics(x.astype(compute_dtype(d, x)))


@compiled("family")
def _convert_natural_parameters(
    family: type[ExponentialFamily], *natural: Array
) -> dict[str, Array]:
    return family._from_natural(*natural)
