"""Conversion from nats to other logarithm bases."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxinfo._core.arrays import Numbers, compute_dtype
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.tracing.jit import compiled

_base = Constraint("finite and above 1, such as 2 for bits", lambda x: (x <= 1) | (x == jnp.inf))


def read_scalar_option(value: Numbers, name: str, constraint: Constraint, like: Any) -> Array:
    """Read and validate a scalar that may be traced, such as `base` or `alpha`."""
    scalar = constraint.read(value, name, compute_dtype(like))
    if scalar.ndim:
        raise ValueError(f"`{name}` must be a scalar, not of shape {scalar.shape}. Use jax.vmap.")
    return scalar


def convert_log_base(nats: Array, base: Numbers | None) -> Array:
    if base is None:
        return nats
    return _divide_by_log_base(nats, read_scalar_option(base, "base", _base, nats))


@compiled()
def _divide_by_log_base(nats: Array, base: Array) -> Array:
    return mask_invalid(nats / jnp.log(base.astype(nats.dtype)), _base.is_satisfied(base))
