"""Parameter constraints: their validation, and their maps to unconstrained space."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxinfo._core import host
from jaxinfo._core.arrays import (
    SMALL_ARRAY,
    Numbers,
    add_axes,
    exceeds,
    get_last_axes,
    is_in_shard_map,
    read_float,
    read_numbers,
    to_device,
    upcast_half,
    view_on_host,
)
from jaxinfo._core.checks import USE_FLOAT64, describe_index, find_first_index, on_invalid
from jaxinfo._core.host import xp
from jaxinfo._core.numerics.special import log_or_neg_inf
from jaxinfo._core.tracing.sharding import is_sharded

MIN_SUM_TOLERANCE = float(jnp.finfo(jnp.bfloat16).eps)
# One reduction of two operands is several times faster than two, but it sums sequentially.
_MAX_FUSED_CLASSES = 64


@dataclass(frozen=True)
class Constraint:
    """The set of valid values of a parameter.

    Attributes:
        description: completes "`name` must be ...".
        is_invalid: true for each entry, or each event, outside the set. It is false for NaN, which
            propagates. It may receive a NumPy array.
        to_free: maps a value to finite, unconstrained numbers. None if it is not trainable.
        from_free: inverts `to_free`, given the original value for its masks.
        event_ndim: how many trailing axes are not batch axes.
        dimension: the degrees of freedom of one event, given its length.
        advice: a hint that ends the error message.
        fast_check: a faster equivalent of `is_satisfied`, if there is one.
        describe_sum: ends the description of an invalid vector in an error message.
    """

    description: str
    is_invalid: Callable[[host.Array], host.Array]
    to_free: Callable[[Array], Array] | None = lambda value: value
    from_free: Callable[[Array, Array], Array] = lambda free, _: free
    event_ndim: int = 0
    dimension: Callable[[int], int] = lambda length: length
    advice: str = ""
    fast_check: Callable[[Array], Array] | None = None
    describe_sum: Callable[[np.ndarray], str] = lambda row: f" and sums to {row.sum():.6g}"

    def vector(self) -> Self:
        return replace(self, event_ndim=1)

    def non_trainable(self) -> Self:
        return replace(self, to_free=None)

    def is_satisfied(self, value: Array) -> Bool[Array, "*batch"]:
        if self.fast_check:
            return self.fast_check(value)
        mask = self.is_invalid(value)
        is_invalid = add_axes(mask, value.ndim - mask.ndim) | jnp.isnan(value)
        return ~is_invalid.any(get_last_axes(self.event_ndim))

    def check_shape(self, value: host.Array | jax.ShapeDtypeStruct, name: str) -> None:
        event = value.shape[max(value.ndim - self.event_ndim, 0) :]
        if len(event) < self.event_ndim or 0 in event or len(set(event)) > 1:
            kind = "vector" if self.event_ndim == 1 else "square matrix"
            raise ValueError(
                f"`{name}` must be a non-empty {kind}, or a batch of them, but it has shape "
                f"{value.shape}. {self.advice}".strip()
            )

    def read(
        self, value: Numbers, name: str, dtype: DTypeLike | None = None, may_compile: bool = False
    ) -> Array:
        """Convert `value` to a validated array. A small one is validated before its transfer."""
        array = read_float(value, name, dtype)
        array = to_device(array) if exceeds(array.size, SMALL_ARRAY) else array
        self.check(array, name, value)
        return to_device(array, may_compile=may_compile)

    def check(self, value: host.Array, name: str, source: Any = None) -> None:
        """Raise if `value` has too few axes for an event, or is concrete and invalid."""
        self.check_shape(value, name)
        if is_in_shard_map() or isinstance(view := view_on_host(value), jax.Array):
            on_invalid(self.is_invalid, value)(partial(self._raise_error, value, name, source))
            return
        with np.errstate(all="ignore"), jax.core.eval_context():
            invalid = np.asarray(self.is_invalid(view))
        if invalid.any():
            self._raise_error(value, name, source, invalid)

    def _raise_error(self, value: host.Array, name: str, source: Any, invalid: np.ndarray) -> None:
        index = find_first_index(invalid)
        invalid_value = np.asarray(value)[index].astype(np.float64)
        actual = f"it is {invalid_value:.6g}" if invalid_value.ndim == 0 else "it is not"
        if invalid_value.ndim == 1:
            actual = f"it runs from {invalid_value.min():.6g} to {invalid_value.max():.6g}"
            actual += self.describe_sum(invalid_value)
        location, hint = describe_index(index, source), self.advice
        if invalid_value.ndim <= 1 and source is not None and np.shape(source) == value.shape:
            original = np.asarray(read_numbers(source, name))[index].astype(np.float64)
            magnitude, info = np.abs(original), np.finfo(np.float32)
            underflows = (magnitude > 0) & (magnitude < info.tiny)
            overflows = np.isfinite(magnitude) & (magnitude > info.max)
            if (underflows | overflows).any() and value.dtype.itemsize < 8 and self is not simplex:
                hint = f"It was given as {original}, beyond the range of float32. {USE_FLOAT64}"
        raise ValueError(
            f"`{name}` must be {self.description}, but{location} {actual}. {hint}".strip()
        )


def find_row_epsilon(values: host.Array) -> Float[host.Array, "*batch"]:
    """Return the epsilon of the narrowest dtype that represents each row exactly."""
    epsilon = float(jnp.finfo(values.dtype).eps)
    bits = values.astype(np.float32).view(np.uint32)
    for dtype in (jnp.float16, jnp.bfloat16):
        info = jnp.finfo(dtype)
        dropped_bits = bits & np.uint32((1 << (23 - info.nmant)) - 1)
        epsilon = xp.where((dropped_bits == 0).all(-1), float(info.eps), epsilon)
    return epsilon


def find_sum_tolerance(values: host.Array, factor: float) -> Float[host.Array, "*batch"]:
    """Return the tolerance on each row's sum, which allows for rounding to half precision.

    A compiler may skip some of the roundings to bfloat16, so its epsilon is the minimum tolerance.
    """
    return xp.maximum(factor * find_row_epsilon(values), MIN_SUM_TOLERANCE)


def _compute_simplex_violation(probs: host.Array) -> Float[host.Array, "*batch"]:
    """Return the error of each row's sum minus its tolerance; inf if an entry is negative."""
    terms = xp.where(probs < 0, np.inf, upcast_half(probs))
    is_short = exceeds(_MAX_FUSED_CLASSES + 1, probs.shape[-1])
    if isinstance(probs, jax.Array) and is_short and not is_sharded(probs):
        terms = lax.stop_gradient(terms)
        # The union of a row's bits has the row's epsilon.
        total, bits = lax.reduce(
            (terms, terms.astype(np.float32).view(np.uint32)),
            (np.zeros((), terms.dtype), np.uint32(0)),
            lambda a, b: (a[0] + b[0], a[1] | b[1]),
            (probs.ndim - 1,),
        )
        return abs(total - 1) - find_sum_tolerance(bits[..., None].view(np.float32), 2)
    return abs(terms.sum(-1) - 1) - find_sum_tolerance(probs, 2)


def _zero_if_infinite(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), 0, x)


real = Constraint("finite", xp.isinf)
finite = Constraint("finite", lambda x: ~xp.isfinite(x))  # for data, where NaN is invalid
positive = Constraint(
    "positive and finite",
    lambda x: (upcast_half(x) < jnp.finfo(upcast_half(x).dtype).tiny) | xp.isinf(x),
    jnp.log,
    lambda free, _: jnp.exp(free),
)
non_negative = Constraint(
    "finite and at least 0",
    lambda x: (x < 0) | xp.isinf(x),
    lambda x: _zero_if_infinite(log_or_neg_inf(x)),
    lambda free, value: jnp.where(value == 0, 0, jnp.exp(free)),
)
count = Constraint(
    "a whole number of at least 0", lambda x: (x < 0) | xp.isinf(x) | (x > xp.floor(x)), None
)
probability = Constraint(
    "between 0 and 1",
    lambda x: (x < 0) | (x > 1),
    lambda x: _zero_if_infinite(log_or_neg_inf(x) - log_or_neg_inf(1 - x)),
    lambda free, value: jnp.where((value == 0) | (value == 1), value, jax.nn.sigmoid(free)),
    advice="Pass log-odds as `logits`.",
)
logit = Constraint(
    "a number",
    lambda x: xp.zeros_like(x, bool),
    _zero_if_infinite,
    lambda free, value: jnp.where(jnp.isinf(value), value.astype(free.dtype), free),
)
logits = Constraint(
    "finite or −inf",
    lambda x: x == np.inf,
    logit.to_free,
    logit.from_free,
    event_ndim=1,
    dimension=lambda class_count: class_count - 1,
)
simplex = Constraint(
    "probabilities that sum to 1",
    lambda probs: _compute_simplex_violation(probs) > 0,
    lambda probs: _zero_if_infinite(log_or_neg_inf(probs)),
    lambda free, probs: jax.nn.softmax(jnp.where(probs == 0, -jnp.inf, free)),
    event_ndim=1,
    dimension=lambda class_count: class_count - 1,
    advice=(
        "For counts use `normalize`; for logits, `Categorical(logits=z)`; to score labels, "
        "`log_prob`; for samples, `jaxinfo.estimate` or `Empirical`."
    ),
    fast_check=lambda probs: _compute_simplex_violation(probs) <= 0,
)
