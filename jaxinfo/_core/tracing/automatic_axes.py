"""Explicit meshes and symbolic shapes, for functions that sort their rows or iterate over them.

JAX types few such programs on an explicit mesh: under `vmap` over a sharded axis, even a
`while_loop` fails. So they run with automatic axes, where the compiler chooses the shardings.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, PartitionSpec, reshard, use_abstract_mesh
from jaxtyping import Array, PyTree

from jaxinfo._core.pytrees.flax_state import split_modules
from jaxinfo._core.tracing.jit import is_eager_call

_caller_mesh: ContextVar[AbstractMesh | None] = ContextVar("jaxinfo_caller_mesh", default=None)


def with_automatic_axes[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """On an explicit mesh, run `function` with automatic axes and replicate its result.

    If it fails on arguments of symbolic shape, the error says that it needs static shapes.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        leaves = jax.tree.leaves((args, options))
        avals = [jax.typeof(x) for x in leaves if isinstance(x, jax.Array)]
        meshes = [x.sharding.mesh for x in avals]
        meshes += [] if is_eager_call() else [jax.sharding.get_abstract_mesh()]
        mesh = next((x for x in meshes if x.explicit_axes and not x.manual_axes), None)
        try:
            if mesh is None:
                return function(*args, **options)
            with _set_concrete_mesh(leaves):
                return _call_with_automatic_axes(mesh, function, args, options)
        except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
            shapes = [x.shape for x in avals if any(map(jax.export.is_symbolic_dim, x.shape))]
            if not shapes:
                raise
            raise TypeError(
                f"`{function.__name__}` needs static shapes, got {shapes[0]}. Export it for a "
                "fixed row count, or make the symbolic axis one that `jax.vmap` maps over."
            ) from error

    return call


def _set_concrete_mesh(leaves: list[Any]) -> AbstractContextManager[Any]:
    """An eager call cannot compile for an abstract mesh, so use the mesh of its arguments."""
    if not is_eager_call():
        return nullcontext()
    shardings = (x.sharding for x in leaves if isinstance(x, jax.Array))
    meshes = (x.mesh for x in shardings if isinstance(x, jax.NamedSharding))
    return jax.set_mesh(
        next(x for x in meshes if isinstance(x, jax.sharding.Mesh) and x.explicit_axes)
    )


def _call_with_automatic_axes(
    mesh: AbstractMesh, function: Callable[..., Any], args: PyTree, options: PyTree
) -> Any:
    axis_types = dict.fromkeys(mesh.axis_names, AxisType.Auto)
    token = _caller_mesh.set(mesh)
    try:
        with use_abstract_mesh(mesh.update_axis_types(axis_types)):
            args, options = _map_arrays(_drop_sharding, (args, options))
            result = function(*args, **options)
    finally:
        _caller_mesh.reset(token)
    with use_abstract_mesh(mesh):
        return _map_arrays(_drop_sharding, result)


def _drop_sharding(x: Array) -> Array:
    """Type `x` for the current mesh: replicated on explicit axes, and free on automatic ones."""
    return x if jax.typeof(x).sharding.mesh.empty else reshard(x, PartitionSpec())


def _map_arrays(convert: Callable[[Array], Array], tree: PyTree) -> Any:
    tree, graph = split_modules(tree)  # `jax.tree.map` would untie shared weights
    tree = jax.tree.map(lambda x: convert(x) if isinstance(x, jax.Array) else x, tree)
    return tree if graph is None else graph.merge(tree)


def trace_on_caller_mesh(
    make_program: Callable[..., tuple[core.ClosedJaxpr, PyTree]],
    function: Callable[..., PyTree],
    *args: PyTree,
) -> tuple[core.ClosedJaxpr, PyTree]:
    """`make_program(function, *args)`, also if `function` needs the explicit mesh of the caller.

    It does if it closes over an array of that mesh. Its arguments are then replicated.
    """
    mesh = _caller_mesh.get()
    try:
        return make_program(function, *args)
    except (TypeError, ValueError):
        if mesh is None:
            raise
    with use_abstract_mesh(mesh):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        program, result = make_program(function, *shapes)
    inputs: list[Any] = [*program.constvars, *program.invars]
    specs = [x.aval.sharding.spec for x in inputs]
    constants = [_drop_sharding(x) for x in program.consts]

    def evaluate(*args: PyTree) -> PyTree:
        with use_abstract_mesh(mesh):
            inputs = reshard([*constants, *jax.tree.leaves(args)], specs)
            outputs = jax.jit(core.jaxpr_as_fun(core.ClosedJaxpr(program, [])))(*inputs)
        return jax.tree.unflatten(jax.tree.structure(result), map(_drop_sharding, outputs))

    return make_program(evaluate, *args)
