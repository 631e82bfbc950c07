"""The public content of an object as plain values, read alike in every release."""

import dataclasses
import enum
from collections.abc import Mapping

import jax
import numpy as np

import jaxinfo as ji

FIT_FIELDS = (
    "params loss steps history status floored column_names converged aic bic undetermined "
    "validation_history groups state"
)
NODE_FIELDS = "batch_shape event_shape fitted_columns classes column_names axis_name marginals"
STORED_NAMES = {("ModifiedFamily", "parameters"): "own"}


def get_leaves_by_name(tree):
    """Return NumPy arrays by key path. bfloat16 becomes float32, which holds it exactly."""
    leaves = {jax.tree_util.keystr(p): np.asarray(x) for p, x in jax.tree.leaves_with_path(tree)}
    return {k: x.astype(np.float32) if x.dtype == "bfloat16" else x for k, x in leaves.items()}


def _get_attributes(value, names):
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _get_children(value):
    if isinstance(value, ji.FitResult):
        return _get_attributes(value, FIT_FIELDS.split())
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        fields = _get_attributes(value, [field.name for field in dataclasses.fields(value)])
        return {STORED_NAMES.get((type(value).__name__, k), k): x for k, x in fields.items()}
    if type(value).__name__ == "ShardedCategorical":  # its event shape needs a mesh
        return get_leaves_by_name(value) | {"axis_name": value.axis_name}
    assert not jax.tree_util.all_leaves([value]), f"Unsupported type {type(value)}."
    return get_leaves_by_name(value) | _get_attributes(value, NODE_FIELDS.split())


def flatten_public_fields(value, path=""):
    """Return a dict from each field's path to an array, a scalar, a string or None."""
    if isinstance(value, enum.Enum):
        return {path: value.name}
    if isinstance(value, type):
        return {path: value.__name__}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return {path: np.asarray(value)}
    if value is None or isinstance(value, str | int | float):
        return {path: value}
    fields = {}
    for name, child in _get_children(value).items():
        fields |= flatten_public_fields(child, f"{path}/{name}")
    return fields
