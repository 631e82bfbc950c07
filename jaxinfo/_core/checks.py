"""Validation: an invalid value raises if it is concrete, and becomes NaN if it is traced."""

import inspect
import operator
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import (
    Shape,
    add_axes,
    broadcast_shapes,
    is_in_shard_map,
    is_traced,
    pad_rank,
)
from jaxinfo._core.deferred_checks import read_checks, report_if
from jaxinfo._core.tables.labels import get_axis_labels
from jaxinfo._core.tracing.jit import compiled

USE_FLOAT64 = 'Call jax.config.update("jax_enable_x64", True) and use float64.'


class ConvergenceWarning(UserWarning):
    """An eager call stopped before it converged. The message suggests a remedy."""


def warn_unconverged(message: str) -> None:
    """Emit a `ConvergenceWarning`, attributed to the first stack frame outside jaxinfo."""
    read_checks()
    package = f"{Path(__file__).parents[1]}{os.sep}"
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = next(i for i, name in enumerate(files, 1) if not name.startswith(package))
    warnings.warn(message, ConvergenceWarning, stacklevel=level)


@compiled("is_invalid")
def _any_invalid(is_invalid: Callable[..., Array], *arrays: Array) -> Bool[Array, ""]:
    return is_invalid(*arrays).any()


@compiled("is_invalid")
def _compute_invalid_mask(is_invalid: Callable[..., Array], *arrays: Array) -> Array:
    return is_invalid(*arrays)


def _is_readable(arrays: PyTree) -> bool:
    return not (is_traced(arrays) or is_in_shard_map())  # shard_map traces even constants


def find_invalid(is_invalid: Callable[..., Array], *arrays: PyTree) -> np.ndarray | None:
    """Return the mask `is_invalid(*arrays)`, or None if it is all false or traced."""
    if not _is_readable(arrays):
        return None
    with jax.core.eval_context():
        if not _any_invalid(is_invalid, *arrays):
            return None
        return np.asarray(_compute_invalid_mask(is_invalid, *arrays))


def on_invalid(
    is_invalid: Callable[..., Array], *arrays: PyTree
) -> Callable[[Callable[[np.ndarray], None]], None]:
    """Decorate a function that raises an error, given the mask `is_invalid(*arrays)`.

    It is called if the mask is concrete and has a true entry. `defer_checks` may defer that call.
    """

    def register(report: Callable[[np.ndarray], None]) -> None:
        def report_mask() -> None:
            with jax.core.eval_context():
                report(np.asarray(_compute_invalid_mask(is_invalid, *arrays)))

        if _is_readable(arrays):
            with jax.core.eval_context():
                has_failed = _any_invalid(is_invalid, *arrays)
            report_if(has_failed, report_mask)

    return register


def find_first_index(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))


def describe_index(index: Sequence[int], source: Any = None) -> str:
    """Format `index` as in ' at row 3, column 2', with the labels of `source` if it has any."""
    axes = [get_axis_labels(source, axis) for axis in range(len(index))]
    match [i if axis is None else list(axis)[i] for axis, i in zip(axes, index, strict=True)]:
        case []:
            return ""
        case [position]:
            return (
                f" at {'row' if len(getattr(source, 'shape', ())) == 2 else 'index'} {position!r}"
            )
        case [row, column]:
            return f" at row {row!r}, column {column!r}"
        case _:
            return f" at index {tuple(index)}"


def mask_invalid(value: Array, valid: Bool[Array, "*batch"], trailing_ndim: int = 0) -> Array:
    """Return NaN where not `valid` (−1 for integers), by a product, so gradients are NaN too."""
    valid = pad_rank(add_axes(valid, trailing_ndim), jnp.ndim(value))
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return jnp.where(valid, value, -1)
    return value * jnp.where(valid, 1, jnp.nan).astype(value.dtype)


def broadcast_batches(**shapes: Shape) -> Shape:
    try:
        return broadcast_shapes(*shapes.values())
    except ValueError:
        description = ", ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
        raise ValueError(f"Batch shapes do not broadcast: {description}.") from None


def get_single_option(**options: Any) -> tuple[str, Any]:
    """Return the name and value of the only option that is not None."""
    passed_options = [(name, value) for name, value in options.items() if value is not None]
    if len(passed_options) != 1:
        raise ValueError(f"Pass exactly one of {', '.join(f'`{name}`' for name in options)}.")
    return passed_options[0]


def check_count(value: Any, name: str, minimum: int = 1, *, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"`{name}` must be a Python integer of at least {minimum}, not {value!r}.")
    if maximum is not None and value > maximum:
        raise ValueError(f"`{name}` must be at most {maximum:,}, not {value:,}.")
    return operator.index(value)


def check_choice(value: Any, name: str, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}, not {value!r}.")


def as_key(key: Any) -> PRNGKeyArray:
    """Convert one typed or legacy PRNG key to a typed key."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or key.shape:
        raise TypeError(f"`key` must be one PRNG key, such as jax.random.key(0), not {key!r}.")
    return key
