"""Non-negative numbers with a floating-point mantissa and an int32 exponent."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfo._core.numerics.compensated import split_exponent
from jaxinfo._core.numerics.special import log_or_neg_inf

_EXPONENT_OF_ZERO = -(1 << 28)


def _compute_inverse_power_of_two(n: Int[Array, "..."], dtype: jnp.dtype) -> Array:
    """2^−n for n ≥ 0, or 0 where that underflows."""
    info = jnp.finfo(dtype)
    biased = jnp.maximum(info.maxexp - 1 - n, 0).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


class ExtendedFloat(NamedTuple):
    """mantissa·2^exponent. The mantissa carries the derivative."""

    mantissa: Float[Array, "..."]
    exponent: Int[Array, "..."]

    @classmethod
    def from_float(cls, x: Array, exponent: Array | int = 0) -> "ExtendedFloat":
        detached = lax.stop_gradient(jnp.where(x > 0, x, 1))
        mantissa, power = split_exponent(detached)
        exponent = jnp.where(x > 0, power + exponent, _EXPONENT_OF_ZERO).astype(jnp.int32)
        return cls(jnp.where(x > 0, mantissa + (x - detached) * (mantissa / detached), 0), exponent)

    @classmethod
    def from_log(cls, log: Array) -> "ExtendedFloat":
        exponent = lax.stop_gradient(jnp.maximum(jnp.round(log / math.log(2)), -(1 << 20)))
        return cls.from_float(jnp.exp(log - exponent * math.log(2)), exponent.astype(jnp.int32))

    def take(self, index: object) -> "ExtendedFloat":
        return ExtendedFloat(self.mantissa[index], self.exponent[index])

    def align_mantissa(self, exponent: Array) -> Array:
        return self.mantissa * _compute_inverse_power_of_two(
            exponent - self.exponent, self.mantissa.dtype
        )

    def multiply(self, other: "ExtendedFloat") -> "ExtendedFloat":
        return ExtendedFloat(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def divide(self, other: "ExtendedFloat") -> "ExtendedFloat":
        return ExtendedFloat.from_float(
            self.mantissa / other.mantissa, self.exponent - other.exponent
        )

    def add(self, other: "ExtendedFloat") -> "ExtendedFloat":
        max_exponent = jnp.maximum(self.exponent, other.exponent)
        return ExtendedFloat.from_float(
            self.align_mantissa(max_exponent) + other.align_mantissa(max_exponent), max_exponent
        )

    def mask_with(self, mask: Array) -> "ExtendedFloat":
        return ExtendedFloat(
            self.mantissa * mask, jnp.where(mask, self.exponent, _EXPONENT_OF_ZERO)
        )

    def sum(self, axis: int | None = None) -> "ExtendedFloat":
        max_exponent = self.exponent.max(axis, keepdims=True)
        return ExtendedFloat.from_float(
            self.align_mantissa(max_exponent).sum(axis), max_exponent.squeeze(axis)
        )

    def log(self) -> Array:
        exponent = self.exponent.astype(self.mantissa.dtype)
        return log_or_neg_inf(self.mantissa) + exponent * math.log(2)
