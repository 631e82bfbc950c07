"""Dispatch to NumPy or JAX from one formula, so that host arrays need no compilation."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

_HOST_TYPES = np.ndarray, np.generic, int, float, str, type, type(None)
_COMMON_TYPES = {np.ndarray, np.float32, np.float64, np.int32, np.int64, np.bool_, int, float, bool}

if TYPE_CHECKING:
    type Array = Any
else:
    Array = jax.Array | np.ndarray | np.generic
Scalar = Float[Array, ""]


def has_jax_array(*args: Any) -> bool:
    if _COMMON_TYPES.issuperset(map(type, args)):  # fast path, which matters for small tables
        return False
    for x in args:
        if isinstance(x, _HOST_TYPES):  # faster than the `jax.Array` instance check
            continue
        if has_jax_array(*x) if isinstance(x, (list, tuple)) else isinstance(x, jax.Array):
            return True
    return False


class _Namespace:
    """Dispatches a function to `jax.numpy` if any argument is a JAX array, and else to NumPy."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        host_impl, jax_impl = getattr(np, name), getattr(jnp, name)

        def function(*args: Any, **options: Any) -> Any:
            return (jax_impl if has_jax_array(*args) else host_impl)(*args, **options)

        vars(self)[name] = function
        return function


xp = _Namespace()


def mix_hash_bits(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's finalizer
        x = (x ^ (x >> 16)) * np.uint32(factor)
    return x
