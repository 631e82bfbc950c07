"""Reading the inputs and targets of `fit_model` on the host, and choosing their dtypes."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from jaxinfo._core.arrays import Numbers, is_nested_list, is_traced, read_numbers, upcast_half
from jaxinfo._core.checks import USE_FLOAT64
from jaxinfo._core.resolution import read_samples
from jaxinfo._core.tables.labels import check_labels
from jaxinfo.fitting.data.sample import RawSample, read_weights

_PRODUCT_PRIMITIVES = "mul", "integer_pow", "pow", "square", "dot_general", "reduce_prod"


def collect_primitives(program: Any) -> set[tuple[str, bool]]:
    """Return each primitive's name in `program`, and whether its output is a signed integer."""
    result = {
        (eqn.primitive.name, jnp.issubdtype(x.aval.dtype, jnp.signedinteger))
        for eqn in program.eqns
        for x in eqn.outvars
        if hasattr(x.aval, "dtype")
    }
    return result.union(*map(collect_primitives, core.subjaxprs(program)))


def read_and_trace(
    trace_fn: Callable[[PyTree], Any],
    examples: tuple[PyTree, Numbers],
    weights: Numbers | None,
    dtype: Any,
) -> tuple[RawSample, Any]:
    """Keep integer inputs, unless `trace_fn` rejects them or their products could overflow."""

    def read_with(keeps_integers: bool) -> tuple[RawSample, Any]:
        raw = _read_examples(examples, weights, dtype, keeps_integers)
        traced = trace_fn(raw.rows[0])
        if ("rem", False) in collect_primitives(traced[0].jaxpr):
            _check_exact(examples[0], raw.rows[0])
        return raw, traced

    try:
        result = read_with(True)
    except TypeError:
        return read_with(False)
    if not collect_primitives(result[1][0].jaxpr).isdisjoint(
        (name, True) for name in _PRODUCT_PRIMITIVES
    ):
        with contextlib.suppress(TypeError, IndexError, ValueError):  # it may index with them
            return read_with(False)
    return result


def _check_exact(inputs: PyTree, rows: PyTree) -> None:
    """Raise if float32 has rounded a large integer in `inputs`, which would change a remainder."""
    sources = jax.tree.leaves(inputs, is_leaf=is_nested_list)
    for source, cast in zip(sources, jax.tree.leaves(rows), strict=True):
        if not is_traced(cast) and cast.dtype == np.float32:
            array = np.asarray(read_numbers(source, "inputs"))
            if ((np.abs(array) > 2**24) & (array != np.asarray(cast))).any():
                raise ValueError(
                    "`model_fn` takes a remainder, but float32 has rounded large integers in "
                    f"`inputs`. Pass them as a separate int32 array. Or: {USE_FLOAT64}"
                )


def _cast_to_default_integer(array: Any) -> Any:
    """Widen `array` so that differences do not wrap. Return None if its values do not fit."""
    dtype = jax.dtypes.canonicalize_dtype(int)
    limits = np.iinfo(dtype)
    if isinstance(array, np.ndarray) and (array.min() < limits.min or array.max() > limits.max):
        return None
    return array if array.dtype.itemsize >= 4 and is_traced(array) else array.astype(dtype)


def _read_examples(
    examples: tuple[PyTree, Numbers], weights: Numbers | None, dtype: Any, keeps_integers: bool
) -> RawSample:
    inputs, targets = examples
    shape = read_numbers(targets, "targets").shape
    if not shape or 0 in shape:
        raise ValueError(f"`targets` must have rows on its first axis, but its shape is {shape}.")
    row_weights = read_weights(weights, shape[0], dtype)
    parts = jax.tree.leaves_with_path(inputs, is_leaf=is_nested_list)
    named = {f"inputs{jax.tree_util.keystr(path)}": part for path, part in parts}
    check_labels(named | {"targets": targets, "weights": weights}, 0)

    def read(value: Numbers, name: str = "inputs") -> Any:
        array = read_numbers(value, name)
        if array.shape[:1] != shape[:1]:
            raise ValueError(
                f"`targets` has {shape[0]} rows, but `{name}` has shape {array.shape}."
            )
        is_integer = keeps_integers and name == "inputs" and array.dtype.kind in "iu"
        if is_integer and (integers := _cast_to_default_integer(array)) is not None:
            return integers
        return read_samples(value, name, array.ndim - 1, dtype, row_weights)

    rows = jax.tree.map(read, inputs, is_leaf=is_nested_list), upcast_half(read(targets, "targets"))
    return RawSample(rows, row_weights, np.int32(shape[0]))
