"""Conversion of user input to floating-point arrays, and dtype promotion."""

from functools import cache, partial, reduce
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxinfo._core.tables.reading import as_table, read_numeric_table
from jaxinfo._core.tracing.jit import compiled

# Anything that NumPy converts to numbers: arrays, scalars, nested lists, DataFrames.
Numbers = Any
Shape = tuple[int, ...]
Scalar = Float[Array, ""]
Data = Float[Array, "rows *event"]
RowWeights = Float[Array, " rows"]

SMALL_ARRAY = 1 << 16  # up to this size, dispatch to a device costs more than the computation

# Accelerators otherwise multiply float32 matrices in TF32 or bfloat16.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)

_is_subdtype = cache(jnp.issubdtype)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def view_on_host[AnyArray: Array | np.ndarray](x: AnyArray) -> AnyArray | np.ndarray:
    """A NumPy view of `x` if it is small, concrete and on one CPU device, and otherwise `x`."""
    if isinstance(x, np.ndarray | jax.core.Tracer) or x.size > SMALL_ARRAY:
        return x
    device = x.device  # a sharding, if `x` is on several devices
    return np.asarray(x) if getattr(device, "platform", None) == "cpu" else x


def read_numbers(value: Numbers, name: str) -> Array | np.ndarray:
    """Convert `value` to a real array. Host data stays on the host, at its full precision."""
    if isinstance(value, jax.Array):
        array: Array | np.ndarray = value
    elif hasattr(value, "__jax_array__"):  # such as a Flax parameter
        return read_numbers(value.__jax_array__(), name)
    elif isinstance(value, list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    else:
        array = _read_on_host(value, name)
    if _is_subdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` must be real, but it is {array.dtype}.")
    return array


def _read_on_host(value: Numbers, name: str) -> np.ndarray:
    if value is None:
        raise TypeError(f"`{name}` must be numbers, but it is None.")
    if hasattr(value, "tocsc"):
        raise TypeError(f"`{name}` must be dense: pass `.toarray()`.")
    try:
        if isinstance(value, np.ma.MaskedArray):
            return np.ma.filled(value.astype(np.float64), np.nan)
        if (table := as_table(value)) is not None:
            return read_numeric_table(table)
        array = np.asarray(value)
        if array.dtype.kind in "USMm":
            raise ValueError("it contains text or dates")
        return array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers, but {error}.") from None


def compute_dtype(*trees: PyTree) -> np.dtype:
    """Return the widest floating-point dtype among the leaves, at least float32.

    Python scalars and integers are ignored. With no other leaf, the result is JAX's default.
    """
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(trees) if _has_strong_float_dtype(leaf)]
    if not dtypes:
        return jax.dtypes.canonicalize_dtype(float)
    is_double = any(dtype.itemsize >= 8 for dtype in dtypes)
    return jax.dtypes.canonicalize_dtype(np.float64 if is_double else np.float32)


def _has_strong_float_dtype(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return (
        isinstance(dtype, np.dtype)
        and _is_subdtype(dtype, jnp.floating)
        and not getattr(value, "weak_type", False)
    )


def read_float(value: Numbers, name: str, dtype: DTypeLike | None = None) -> Any:
    """Cast `value` to `dtype`, unless it has a floating-point dtype. Host data stays there."""
    array = read_numbers(value, name)
    if _has_strong_float_dtype(value):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    elif dtype is None:
        dtype = compute_dtype(array)
    if isinstance(array, np.ndarray):
        if array.dtype == dtype:
            return array
        with np.errstate(over="ignore"):
            return array.astype(dtype)
    if isinstance(array, jax.core.Tracer) or is_in_shard_map():
        return jax.lax.convert_element_type(array, dtype)
    if array.dtype == dtype and not array.weak_type:
        return array
    with jax.ensure_compile_time_eval():
        return array.astype(dtype)


@compiled()
def _copy(x: Array) -> Array:
    return x


def to_device(x: Any, *, may_compile: bool = False) -> Array:
    """Transfer `x`. A constant stays concrete inside a user's jit, so that it can be validated.

    With `may_compile`, a small array is transferred by a program that is compiled for its shape, in
    a fifth of the time of `device_put`. Pass it if the consumer compiles for each shape too.
    """
    if isinstance(x, jax.Array):
        return x
    if is_in_shard_map():  # a concrete array would retain a mesh that is invalid outside it
        return jnp.asarray(x)
    with jax.core.eval_context():
        if np.size(x) > SMALL_ARRAY:
            return jnp.asarray(x)
        x = np.array(x)  # the device array may share this buffer, so it must not be the user's
        return _copy(x) if may_compile or x.ndim == 0 else jax.device_put(x)


def as_float(value: Numbers, name: str, dtype: DTypeLike | None = None) -> Float[Array, "..."]:
    return to_device(read_float(value, name, dtype))


def upcast_half[AnyArray: Array | np.ndarray](x: AnyArray) -> AnyArray:
    """Cast an array of fewer than 32 bits to float32."""
    return cast(AnyArray, x.astype(jnp.float32)) if x.dtype.itemsize < 4 else x


def broadcast_shapes(*shapes: Shape) -> Shape:
    """`jnp.broadcast_shapes`, without its cost if the shapes are equal."""
    return shapes[0] if len(set(shapes)) == 1 else jnp.broadcast_shapes(*shapes)


def exceeds(size: int, limit: int) -> bool:
    """`size > limit`; False if either is symbolic, as under `jax.export`."""
    return not any(map(jax.export.is_symbolic_dim, (size, limit))) and size > limit


def add_axes(x: Array, count: int) -> Array:
    """Append `count` axes of size 1."""
    return jnp.reshape(x, jnp.shape(x) + (1,) * count)


def get_last_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def pad_rank(x: Array, ndim: int) -> Array:
    """Prepend axes of size 1 up to `ndim`, so that nothing relies on rank promotion."""
    return jnp.reshape(x, (1,) * (ndim - jnp.ndim(x)) + jnp.shape(x))


def take_in_bounds(vector: Array, indices: Array | int) -> Array:
    """`vector[indices]`, without the cost of handling negative or out-of-bounds indices."""
    return vector.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select_tree(condition: Array, on_true: PyTree, on_false: PyTree) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def logical_and_all(*conditions: Array) -> Array:
    return reduce(jnp.logical_and, jnp.broadcast_arrays(*conditions))


def is_nested_list(node: Any) -> bool:
    """Return True for nested lists of Python or NumPy scalars, which are read as one array."""
    is_scalar = (isinstance(leaf, int | float | np.generic) for leaf in jax.tree.leaves(node))
    return type(node) in (list, tuple) and bool(node) and all(is_scalar)
