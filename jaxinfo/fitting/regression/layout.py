"""A user's trainable parameters as one vector."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxinfo._core.arrays import is_nested_list, read_float, upcast_half
from jaxinfo._core.pytrees.flax_state import ModuleGraph, is_instance, is_variable, split_modules
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tracing.closures import Partitioned
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.descent import Vector

Shapes = tuple[jax.ShapeDtypeStruct | None, ...]
Names = tuple[tuple[str, tuple[int, ...]], ...]  # and shapes, in the order of the vector

_NON_TRAINABLE_TYPES = (
    ("equinox.nn", "State"),
    ("equinox.nn", "StateIndex"),
    ("paramax", "NonTrainable"),
)


class Layout(Record):
    """Maps between a pytree and the vector of its trainable leaves."""

    non_trainable: Partitioned
    structure: Any = static()
    shapes: Shapes = static()
    names: Names = static()
    graph: ModuleGraph | None = static()

    def unpack(self, vector: Float[Array, "*batch size"]) -> PyTree:
        pairs = zip(_split_vector(vector, self.shapes), self.non_trainable.restore(), strict=True)
        tree = self.structure.unflatten(fixed if x is None else x for x, fixed in pairs)
        return tree if self.graph is None else self.graph.merge(tree)

    def trained(self, vector: Vector) -> PyTree:
        """Return the pytree with None for non-trainable leaves, and an `nnx.State` for a module."""
        return jax.tree.unflatten(self.structure, _split_vector(vector, self.shapes))

    def map_non_trainable(self, function: Any) -> "Layout":
        return replace(self, non_trainable=jax.tree.map(function, self.non_trainable))


class _ModuleState(NamedTuple):
    """Marks the state of an NNX module for `_iter_trainable_flags`."""

    state: PyTree


def _iter_trainable_flags(node: PyTree, owner: str | None = None) -> Iterator[bool]:
    """Yield a flag per leaf. NNX trains a `Param`, and Equinox a float array outside its state."""
    if is_variable(node):
        owner = "arrays" if is_instance(node, "flax.nnx", "Param") else "nothing"
    elif isinstance(node, _ModuleState) or any(
        is_instance(node, *kind) for kind in _NON_TRAINABLE_TYPES
    ):
        owner = "nothing"
    elif is_instance(node, "equinox", "Module"):
        owner = owner or "arrays"
    if is_nested_list(node):
        yield owner is None and not all(isinstance(x, bool) for x in jax.tree.leaves(node))
    elif not jax.tree_util.all_leaves([node]):
        for child in jax.tree_util.flatten_one_level(node)[0]:
            yield from _iter_trainable_flags(child, owner)
    elif hasattr(node, "dtype"):
        yield owner != "nothing" and jnp.issubdtype(node.dtype, jnp.floating)
    else:
        yield owner is None and isinstance(node, float | int) and not isinstance(node, bool)


def _find_trained_leaves(tree: PyTree, graph: ModuleGraph | None) -> list[bool]:
    """For each leaf of `split_modules`' tree. An array that is not in a `Param` is not trained."""
    if graph is None:
        return list(_iter_trainable_flags(tree))
    owners = graph.structure.flatten_up_to(tree)
    for index in graph.node_indices:
        owners[index] = _ModuleState(owners[index])
    return list(_iter_trainable_flags(graph.structure.unflatten(owners)))


def _get_paths(params: PyTree, tree: PyTree) -> list[str]:
    """The path in `params` of each leaf of `split_modules`' tree. A shared one has its first."""
    variable_paths = {
        id(x): path for path, x in reversed(jax.tree.leaves_with_path(params, is_variable))
    }
    nodes = jax.tree.leaves_with_path(tree, lambda x: is_variable(x) or is_nested_list(x))
    return [
        jax.tree_util.keystr((variable_paths.get(id(x), path) if is_variable(x) else path) + inner)
        for path, x in nodes
        for inner, _ in jax.tree.leaves_with_path(x, is_nested_list)
    ]


def pack(params: PyTree) -> tuple[Vector, Layout]:
    tree, graph = split_modules(params)
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_nested_list)
    is_numeric = all(
        hasattr(x, "dtype") or isinstance(x, float | int | list | tuple) for x in leaves
    )
    arrays, non_trainable, names = [], [], []
    paths, are_trained = _get_paths(params, tree), _find_trained_leaves(tree, graph)
    for path, x, is_trained in zip(paths, leaves, are_trained, strict=True):
        # In a pytree that has functions or strings, a Python integer is a setting, not an initial
        # value.
        is_trained &= is_numeric or not isinstance(x, int)
        arrays.append(upcast_half(read_float(x, "params")) if is_trained else None)
        non_trainable.append(None if is_trained else x)
        names += [(f"params{path}", np.shape(x))] if is_trained else []
    if not sum(math.prod(shape) for _, shape in names):
        raise ValueError("`params` has no floats to fit. Integer arrays are not trained.")
    shapes = tuple(None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    return _concatenate_leaves(arrays), Layout(
        Partitioned.from_tree(non_trainable), structure, shapes, tuple(names), graph
    )


@compiled()
def _concatenate_leaves(arrays: list[Array | None]) -> Vector:
    return ravel_pytree(arrays)[0]


@compiled("shapes")
def _split_vector(vector: Float[Array, "*batch size"], shapes: Shapes) -> list[Array | None]:
    parts: list[Array | None] = []
    for shape in shapes:
        if shape is None:
            parts.append(None)
            continue
        part, vector = vector[..., : shape.size], vector[..., shape.size :]
        parts.append(part.reshape((*part.shape[:-1], *shape.shape)).astype(shape.dtype))
    return parts
