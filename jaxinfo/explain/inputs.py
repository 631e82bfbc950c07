"""Reading a model's input and its baseline. Integers and booleans keep their dtype."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import (
    Numbers,
    is_nested_list,
    is_traced,
    read_numbers,
    to_device,
)
from jaxinfo._core.constraints import finite
from jaxinfo._core.tables.labels import check_broadcast_labels
from jaxinfo._core.tracing.jit import has_tangent


def is_float(x: Array | np.ndarray) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def read_floats(value: Numbers, name: str) -> Array:
    array = finite.read(value, name)
    if not array.size:
        raise ValueError(f"`{name}` is empty.")
    return array


def _read_leaf(value: Numbers) -> Array:
    array = read_numbers(value, "x")
    return read_floats(value, "x") if is_float(array) or not array.size else to_device(array)


def read_input(x: PyTree, model: Callable[[PyTree], Any], is_array: bool = False) -> PyTree:
    """Convert `x` to arrays. If all are Python ints or uint8, cast them where differentiable."""

    def read(reader: Callable[[Numbers], Array]) -> PyTree:
        return reader(x) if is_array else jax.tree.map(reader, x, is_leaf=is_nested_list)

    arrays = read(_read_leaf)
    if all(type(v) is int or getattr(v, "dtype", None) == np.uint8 for v in jax.tree.leaves(x)):
        floats = read(lambda leaf: read_floats(leaf, "x"))
        if _is_differentiable(model, floats):
            return floats
        # Raise any error in `model` itself, which `_is_differentiable` suppressed.
        jax.eval_shape(lambda x: get_array_leaves(model(x)), arrays)
    return arrays


def get_array_leaves(output: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(output) if isinstance(leaf, jax.Array)]


def _is_differentiable(model: Callable[[PyTree], Any], x: PyTree) -> bool:
    """Return True if the output has a tangent. It has none if `x` is only used as an index."""
    tangent_flags: list[bool] = []
    record_tangents = jax.custom_jvp(lambda outputs: ())

    @partial(record_tangents.defjvp, symbolic_zeros=True)
    def _(outputs: PyTree, tangents: PyTree) -> PyTree:
        tangent_flags.extend(map(has_tangent, tangents[0]))
        return (), ()

    with suppress(TypeError, ValueError, IndexError):
        jax.eval_shape(
            lambda x: jax.vjp(lambda x: record_tangents(get_array_leaves(model(x))), x)[0], x
        )
    return any(tangent_flags)


def is_scalar_baseline(baseline: PyTree) -> bool:
    return baseline is None or getattr(baseline, "ndim", not np.isscalar(baseline)) == 0


def read_baseline(baseline: PyTree, x: PyTree, source: PyTree) -> PyTree:
    """Broadcast `baseline`, a scalar or a pytree, to `x`, which was read from `source`.

    `baseline=None` means 0. A leaf that is None takes its value from `x`.
    """
    check_broadcast_labels({"x": source, "baseline": baseline})
    baseline = 0 if baseline is None else baseline
    leaves = jax.tree.leaves(x)
    structure: Any = jax.tree.structure(x)
    if not isinstance(x, jax.Array) and is_scalar_baseline(baseline):
        return jax.tree.map(lambda leaf: _broadcast_scalar_baseline(baseline, leaf, len(leaves)), x)
    try:
        parts = structure.flatten_up_to(baseline)
    except (TypeError, ValueError):
        raise ValueError(f"`baseline` must match the structure of `x`, {structure}.") from None
    pairs = zip(parts, leaves, strict=True)
    return structure.unflatten(
        leaf if b is None else _broadcast_to_leaf(b, leaf) for b, leaf in pairs
    )


def _broadcast_scalar_baseline(scalar: Numbers, leaf: Array, leaf_count: int) -> Array:
    """Broadcast a scalar baseline to `leaf`. Masks are skipped, and so are integers for a float."""
    if is_float(leaf) or leaf_count == 1:
        return _broadcast_to_leaf(scalar, leaf)
    if leaf.dtype == bool or is_float(read_numbers(scalar, "baseline")):
        return leaf
    return jnp.where(((leaf == 0) | (leaf == 1)).all(), leaf, _broadcast_to_leaf(scalar, leaf))


def _broadcast_to_leaf(value: Numbers, leaf: Array) -> Array:
    array = read_floats(value, "baseline") if is_float(leaf) else _read_integers(value, leaf.dtype)
    try:
        return jnp.broadcast_to(array, leaf.shape)
    except ValueError:
        raise ValueError(
            f"`baseline` has shape {array.shape}, which does not broadcast to `x`: {leaf.shape}."
        ) from None


def _read_integers(value: Numbers, dtype: np.dtype) -> Array:
    array = read_numbers(value, "baseline")
    with np.errstate(invalid="ignore"):
        is_representable = (
            not is_float(array)
            if is_traced(array)
            else np.array_equal(np.asarray(array).astype(dtype), array)
        )
    if not is_representable:
        raise ValueError(
            f"`x` is {dtype}, so `baseline` must be too, such as the id of a padding token. If `x` "
            "is continuous, cast it to float."
        )
    return to_device(array.astype(dtype))
