"""Elementwise invertible maps for `Transformed`."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, as_float, compute_dtype, logical_and_all, upcast_half
from jaxinfo._core.checks import broadcast_batches
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.numerics.special import log1pexp, tanh
from jaxinfo._core.pytrees.node import PyTreeNode
from jaxinfo._core.tables.labels import check_broadcast_labels

__all__ = ["Affine", "Bijector", "Exp", "Sigmoid", "Tanh"]

Values = Float[Array, "..."]


class Bijector(PyTreeNode):
    """y = f(x), as an immutable pytree of f's parameters.

    A subclass defines `_forward`, `_inverse` and `_log_det`. It sets `ends`, the bounds of the
    image, unless f is onto the real line.
    """

    event_ndim = 0  # how many trailing axes of x are mapped together
    ends: ClassVar[tuple[float, float]] = -math.inf, math.inf  # y lies strictly between them
    invertible_within: ClassVar[float] = math.inf  # beyond this |x|, y is too rounded to invert

    def __init__(self) -> None:
        self._store({})

    def forward(self, x: Numbers) -> Values:
        """f(x)."""
        return self._forward(upcast_half(as_float(x, "x")))

    def inverse(self, y: Numbers) -> Values:
        """The x with f(x) = y."""
        return self._inverse(upcast_half(as_float(y, "y")))

    def forward_and_log_det(self, x: Numbers) -> tuple[Values, Values]:
        """f(x) and log |f′(x)|."""
        x = upcast_half(as_float(x, "x"))
        return self._forward(x), self._log_det(x)

    def inverse_and_log_det(self, y: Numbers) -> tuple[Values, Values]:
        """The x with f(x) = y, and −log |f′(x)|."""
        x = self.inverse(y)
        return x, -self._log_det(x)

    def _forward(self, x: Values) -> Values:
        raise NotImplementedError

    def _inverse(self, y: Values) -> Values:
        raise NotImplementedError

    def _log_det(self, x: Values) -> Values:
        raise NotImplementedError

    def misses(self, y: Values) -> Bool[Array, "..."]:
        """Return which coordinates of `y` are outside the image of f."""
        low, high = self.ends
        return (y <= low) | (y >= high)

    def is_valid(self) -> Bool[Array, "..."]:
        """Return whether each coordinate's parameters are valid, which a trace does not check."""
        return jnp.ones((), bool)

    @property
    def size(self) -> int:
        """The number of trainable scalars."""
        return sum(x.size for x in jax.tree.leaves(self.unconstrain()))

    def unconstrain(self) -> dict[str, PyTree]:
        """The parameters as unconstrained arrays."""
        return jax.tree.map(upcast_half, self.parameters)

    def constrain(self, raw: dict[str, PyTree]) -> Self:
        """The inverse of `unconstrain`."""
        return self._replace(**raw)

    def cast(self, dtype: DTypeLike) -> Self:
        """Cast the parameters to `dtype`."""
        return jax.tree.map(lambda x: x.astype(dtype), self)


class Exp(Bijector):
    """eˣ, onto the positive numbers."""

    ends = 0, math.inf
    invertible_within = 80

    def _forward(self, x: Values) -> Values:
        return jnp.exp(x)

    def _inverse(self, y: Values) -> Values:
        return jnp.log(y)

    def _log_det(self, x: Values) -> Values:
        return x


class Tanh(Bijector):
    """tanh x, onto (−1, 1). It is rounded inward, so that a sample stays in the support."""

    ends = -1, 1
    invertible_within = 2

    def _forward(self, x: Values) -> Values:
        y, max_value = tanh(x), 1 - jnp.finfo(x.dtype).epsneg
        return with_tangent_of(jnp.clip(y, -max_value, max_value), y)

    def _inverse(self, y: Values) -> Values:
        return jnp.arctanh(y)

    def _log_det(self, x: Values) -> Values:
        return _log_sech_squared(x)


class Sigmoid(Bijector):
    """1/(1 + e⁻ˣ), onto (0, 1). It is rounded inward, so that a sample stays in the support."""

    ends = 0, 1
    invertible_within = 4

    def _forward(self, x: Values) -> Values:
        info = jnp.finfo(x.dtype)
        return with_tangent_of(
            jnp.clip(jax.nn.sigmoid(x), info.tiny, 1 - info.epsneg), tanh(x / 2) / 2
        )

    def _inverse(self, y: Values) -> Values:
        return jnp.where(
            y < 0.25, jnp.log(y) - jnp.log1p(-y), 2 * jnp.arctanh(jnp.maximum(2 * y - 1, -0.75))
        )

    def _log_det(self, x: Values) -> Values:
        return _log_sech_squared(x / 2) - math.log(4)


def _log_sech_squared(x: Values) -> Values:
    """log(1 − tanh² x). The direct formula is −inf from |x| = 9 in float32."""
    magnitude, is_small = jnp.abs(x), jnp.abs(x) < 1
    near = jnp.log1p(-jnp.square(jnp.tanh(jnp.where(is_small, x, 0))))
    return jnp.where(is_small, near, 2 * (math.log(2) - magnitude - log1pexp(-2 * magnitude)))


_not_zero = replace(
    constraints.real, description="finite and not 0", is_invalid=lambda x: (x == 0) | jnp.isinf(x)
)


class Affine(Bijector):
    """shift + scale·x.

    Args:
        shift: broadcast against the batch and event axes of the base.
        scale: likewise. It may be negative, but not 0.

    Raises:
        ValueError: if a parameter is infinite, `scale` is 0, or the shapes do not broadcast.
    """

    shift: Values
    scale: Values

    def __init__(self, shift: Numbers, scale: Numbers):
        arguments: dict[str, Any] = {"shift": shift, "scale": scale}
        check_broadcast_labels(arguments)
        leaves = {
            name: as_float(x, name, compute_dtype(arguments)) for name, x in arguments.items()
        }
        constraints.real.check(leaves["shift"], "shift", shift)
        _not_zero.check(leaves["scale"], "scale", scale)
        broadcast_batches(**{name: x.shape for name, x in leaves.items()})
        self._store(leaves)

    def _forward(self, x: Values) -> Values:
        x, shift, scale = jnp.broadcast_arrays(x, self.shift, self.scale)
        return shift + scale * x

    def _inverse(self, y: Values) -> Values:
        y, shift, scale = jnp.broadcast_arrays(y, self.shift, self.scale)
        return (y - shift) / scale

    def _log_det(self, x: Values) -> Values:
        return jnp.log(jnp.abs(upcast_half(jnp.broadcast_arrays(self.scale, self.shift, x)[0])))

    def is_valid(self) -> Bool[Array, "..."]:
        return logical_and_all(
            constraints.real.is_satisfied(self.shift), _not_zero.is_satisfied(self.scale)
        )

    def unconstrain(self) -> dict[str, PyTree]:
        return {
            "shift": upcast_half(self.shift),
            "scale": jnp.log(jnp.abs(upcast_half(self.scale))),
        }

    def constrain(self, raw: dict[str, PyTree]) -> Self:
        return self._replace(shift=raw["shift"], scale=jnp.sign(self.scale) * jnp.exp(raw["scale"]))
