"""Calling a NumPy estimator from eager or traced code.

Ranks, sorts and tree searches have data-dependent shapes and no gradient, so each estimator is
written once, for concrete arrays. Under `jit`, `vmap` or `grad` it runs in a host callback.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import ShapeDtypeStruct, lax
from jaxtyping import PyTree

from jaxinfo._core.arrays import is_traced, to_device
from jaxinfo._core.host import Array


class InvalidDataError(ValueError):
    """The values of a sample, not its shape, admit no estimate. A traced call returns NaN."""


def run_estimator(estimator: Callable[..., PyTree], result_types: PyTree, *args: PyTree) -> Any:
    """Return `estimator(*args)` as JAX arrays.

    Args:
        estimator: a module-level function of concrete arrays.
        result_types: a `ShapeDtypeStruct` for each leaf of its result.
        args: pytrees, whose leaves are arrays that may be traced, or else hashable.
    """
    types, result_structure = jax.tree.flatten(result_types)
    if not is_traced(args):
        values = _evaluate(estimator, args, types)
        return jax.tree.unflatten(result_structure, map(to_device, values))
    leaves, arg_structure = jax.tree.flatten(args)
    operands = [lax.stop_gradient(x) if is_traced(x) else x for x in leaves if _is_array(x)]
    arg_types = tuple(_ArrayType(x.shape, x.dtype) if _is_array(x) else x for x in leaves)
    results = jax.pure_callback(
        _Callback(estimator, arg_structure, arg_types, tuple(types), jax.config.jax_enable_x64),
        list(map(_get_packed_type, types)),
        *map(_pack, operands),
        vmap_method="expand_dims",
    )
    return jax.tree.unflatten(result_structure, map(_unpack, results, types))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _evaluate(
    estimator: Callable[..., PyTree], args: Sequence[PyTree], types: Sequence[ShapeDtypeStruct]
) -> list[np.ndarray]:
    with np.errstate(all="ignore"), jax.core.eval_context():
        results = jax.tree.leaves(estimator(*args))
    return [np.asarray(x, t.dtype) for x, t in zip(results, types, strict=True)]


class _ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class _Callback:
    """Compares by value, so that repeated calls under `vmap` share one compiled program."""

    estimator: Callable[..., PyTree]
    arg_structure: Any
    arg_types: tuple[_ArrayType | Hashable, ...]  # non-array leaves are stored as they are
    result_types: tuple[ShapeDtypeStruct, ...]
    enable_x64: bool  # the setting is thread-local, and XLA may call from another thread

    def __call__(self, *packed: Array) -> list[np.ndarray]:
        types = [t for t in self.arg_types if isinstance(t, _ArrayType)]
        pairs = [(_unpack(np.asarray(x), t), t) for x, t in zip(packed, types, strict=True)]
        batch_shape = np.broadcast_shapes(*(x.shape[: x.ndim - len(t.shape)] for x, t in pairs))
        operands = [np.broadcast_to(x, batch_shape + t.shape) for x, t in pairs]
        results = [
            np.full(batch_shape + t.shape, np.nan if t.dtype.kind == "f" else -1, t.dtype)
            for t in self.result_types
        ]
        with jax.enable_x64(self.enable_x64):
            for index in np.ndindex(batch_shape):
                arrays = (x[index] for x in operands)
                leaves = [next(arrays) if isinstance(t, _ArrayType) else t for t in self.arg_types]
                args = self.arg_structure.unflatten(leaves)
                try:
                    values = _evaluate(self.estimator, args, self.result_types)
                except InvalidDataError:
                    continue
                for result, value in zip(results, values, strict=True):
                    result[index] = value
        return list(map(_pack, results))


def _pack(array: Array) -> Array:
    """View 64-bit values as pairs of uint32, which a callback never narrows."""
    return array[..., None].view(np.uint32) if array.dtype.itemsize == 8 else array


def _get_packed_type(array_type: ShapeDtypeStruct) -> ShapeDtypeStruct:
    is_wide = array_type.dtype.itemsize == 8
    return ShapeDtypeStruct((*array_type.shape, 2), np.uint32) if is_wide else array_type


def _unpack(array: Array, array_type: _ArrayType | ShapeDtypeStruct) -> Array:
    return array.view(array_type.dtype)[..., 0] if array_type.dtype.itemsize == 8 else array
