"""A user's function over blocks of rows, with gradients to whatever it closes over."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.sharding import PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import Scalar, upcast_half
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.tracing.closures import TracedFunction
from jaxinfo._core.tracing.jit import has_tangent
from jaxinfo._core.tracing.sharding import (
    find_sharded_mesh,
    get_partition_specs,
    get_row_axes,
    is_sharded_over,
)
from jaxinfo._core.tracing.varying_axes import get_varying_axes
from jaxinfo._kernels.loops.blocks import Blocks, map_blocks, scan_blocks

# (weight_order, shared arrays, a step of each scanned array) -> (the shards' sums, per-row values).
# `weight_order` is the order up to which derivatives in a zero weight are correct: 0, 1 or 2.
type SumBlock = Callable[[int, Sequence[Array], Sequence[Array]], tuple[Array, PyTree]]


def _call_with_upcast_tangents(
    upcast: TracedFunction, half: dict[int, Array], *args: PyTree
) -> PyTree:
    constants = [
        with_tangent_of(half[i], x.astype(half[i].dtype)) if i in half else x
        for i, x in enumerate(upcast.constants)
    ]
    return replace(upcast, constants=constants)(*args)


def trace_block_function(function: Callable[..., PyTree], *args: PyTree) -> tuple[Partial, PyTree]:
    """Like `TracedFunction.from_closure`, but gradients in half precision accumulate in float32.

    Only derivatives pass through the upcast copy of a tracer, which is therefore never stored.
    """
    traced, result_types = TracedFunction.from_closure(function, *args)
    half = {i: x for i, x in enumerate(traced.constants) if x.dtype in (jnp.bfloat16, jnp.float16)}
    constants = [upcast_half(x) if i in half else x for i, x in enumerate(traced.constants)]
    upcast = replace(traced, constants=constants)
    return Partial(_call_with_upcast_tangents, upcast, lax.stop_gradient(half)), result_types


def is_expanding(function: Callable[..., PyTree], rows: list[Array]) -> bool:
    """Whether `function(*rows)` has a matrix product, or an array larger than any of `rows`."""
    max_size = max(x.size for x in rows)

    def visit(program: core.Jaxpr) -> bool:
        return any(
            equation.primitive.name in ("dot_general", "conv_general_dilated")
            or any(getattr(x.aval, "size", 0) > max_size for x in equation.outvars)
            for equation in program.eqns
        ) or any(map(visit, core.subjaxprs(program)))

    return visit(jax.make_jaxpr(lambda rows: function(*rows))(rows).jaxpr)


def _convert_for_blocks(
    blocks: Blocks, convert: Callable[..., Partial], rows: list[Array]
) -> Partial:
    """`convert(*block)`, a function of a block, run on each shard with its own copy of its leaves.

    The gradient of a copy is local to its shard, and the copies' are summed once, after the loop.
    The gradient of a shared array would be all-reduced for each block.
    """
    mesh, axes = find_sharded_mesh(rows), get_row_axes(rows)

    def get_sharding(*spec: Any) -> Any:
        return jax.NamedSharding(mesh, PartitionSpec(axes, *spec)) if mesh and axes else None

    def split_shards(x: Array) -> Array:
        sharding = get_sharding(None, *get_partition_specs(x, x.ndim)[1:])
        return lax.reshape(
            x, (blocks.shard_count, blocks.size, *x.shape[1:]), out_sharding=sharding
        )

    def get_types(extract: Callable[[Array], Array]) -> list[Any]:
        trace = jax.make_jaxpr(lambda rows: [extract(blocks.split(x)[0]) for x in rows])
        return trace(rows).out_avals

    if blocks.shard_count == 1:
        return convert(*get_types(lambda x: x))
    function = convert(*get_types(lambda x: split_shards(x).max(0)))
    if any(is_sharded_over(x, axes) for x in jax.tree.leaves(function)):  # its type allows no copy
        return convert(*get_types(lambda x: x))

    def copy_to_shards(x: Array, axis: int | None) -> Array:
        sharding = get_sharding(*get_partition_specs(x, x.ndim))
        return x if axis is None else lax.broadcast(x, (blocks.shard_count,), out_sharding=sharding)

    # `vmap` over an explicit axis cannot map an array that was traced with no mesh.
    leaves, structure = jax.tree.flatten(function)
    in_axes = [None if axes and jax.typeof(x).sharding.mesh.empty else 0 for x in leaves]

    def call(copies: list[Array], *block: Array, **options: Any) -> PyTree:
        def run(leaves: list[Array], block: list[Array]) -> PyTree:
            return jax.tree.unflatten(structure, leaves)(*block, **options)

        results = jax.vmap(run, (in_axes, 0))(copies, [split_shards(x) for x in block])
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)

    return Partial(call, list(map(copy_to_shards, leaves, in_axes)))


def map_loss(blocks: Blocks, function: Callable[..., PyTree], rows: list[Array]) -> PyTree:
    """`function(*rows)`, block by block."""
    if blocks.count == 1:
        return function(*rows)
    call = _convert_for_blocks(
        blocks, lambda *types: trace_block_function(function, *types)[0], rows
    )
    return map_blocks(blocks, lambda block: call(*block), rows)


def sum_loss(
    blocks: Blocks, convert: Callable[..., Partial], weights: Array, rows: list[Array]
) -> tuple[Scalar, PyTree]:
    """The total of a weighted sum over each block, and its per-row values.

    A block's gradient is taken while its intermediates exist, so nothing is computed twice.

    Args:
        blocks: the division of the rows.
        convert: from the types of a block's weights and rows, makes their function as a pytree.
            That takes the `weight_order` of `SumBlock`, and returns the sum with shape (1,).
        weights: one for each row.
        rows: arrays with one leading axis.
    """
    steps, read = blocks.make_scan_inputs(rows)
    function = _convert_for_blocks(blocks, convert, [weights, *rows])
    shared, shared_structure = jax.tree.flatten((function, read))
    scanned, structure = jax.tree.flatten((blocks.split(weights, zero_overlap=True), steps))

    def sum_block(order: int, shared: Sequence[Array], step: Sequence[Array]) -> PyTree:
        function, read = jax.tree.unflatten(shared_structure, shared)
        weights, step = jax.tree.unflatten(structure, step)
        return function(weights, *read(step), weight_order=order)

    total, aux = _sum_blocks(sum_block, shared, scanned)
    return total, jax.tree.map(blocks.join, aux)


def _scan_sum(
    sum_block: SumBlock, shared: list[Array], scanned: list[Array], order: int = 0
) -> tuple[Scalar, PyTree]:
    step = jax.checkpoint(lambda _, x: (None, sum_block(order, shared, x)), prevent_cse=False)
    totals, aux = scan_blocks(step, None, scanned)[1]
    return totals.sum(), aux


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_blocks(sum_block: SumBlock, shared: list[Array], scanned: list[Array]) -> PyTree:
    """`scanned[0]` is the weights."""
    return _scan_sum(sum_block, shared, scanned)


def _select_perturbed(mask: list[list[bool]], arrays: PyTree) -> list[dict[int, Array]]:
    """From each list of `arrays`, those that `mask` selects, by index."""
    return [
        {i: xs[i] for i, is_perturbed in enumerate(flags) if is_perturbed}
        for flags, xs in zip(mask, arrays, strict=True)
    ]


def _replace_perturbed(perturbed: list[dict[int, Array]], arrays: PyTree) -> list[list[Array]]:
    return [
        [new.get(i, x) for i, x in enumerate(xs)] for new, xs in zip(perturbed, arrays, strict=True)
    ]


def _push_forward(function: Callable[..., PyTree], primals: PyTree, tangents: PyTree) -> PyTree:
    """`jax.jvp`, for tangents with symbolic zeros."""
    mask = [list(map(has_tangent, dots)) for dots in tangents]
    return jax.jvp(
        lambda perturbed: function(*_replace_perturbed(perturbed, primals)),
        [_select_perturbed(mask, primals)],
        [_select_perturbed(mask, tangents)],
    )


@partial(_sum_blocks.defjvp, symbolic_zeros=True)
def _(sum_block: SumBlock, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """The tangent is ⟨gradient, tangents⟩, which supports both forward and reverse mode."""
    mask = [list(map(has_tangent, dots)) for dots in tangents]
    are_weights_perturbed = mask[1][0]

    def compute_gradients(order: int, shared: list[Array], scanned: list[Array]) -> PyTree:
        def step(sums: PyTree, block: list[Array]) -> tuple[PyTree, PyTree]:
            def compute_total(perturbed: PyTree) -> PyTree:
                results = sum_block(order, *_replace_perturbed(perturbed, (shared, block)))
                return results[0].sum(), results

            differentiate = jax.grad(compute_total, has_aux=True)
            gradients, results = differentiate(_select_perturbed(mask, (shared, block)))
            return jax.tree.map(jnp.add, sums, gradients[0]), (results, gradients[1])

        zeros = jax.tree.map(jnp.zeros_like, _select_perturbed(mask, (shared, scanned))[0])
        return scan_blocks(step, zeros, scanned)

    # A rule also keeps JAX out of the loop, from which it would hoist constants of a block's size.
    get_gradients = jax.custom_jvp(partial(compute_gradients, int(are_weights_perturbed)))

    @partial(get_gradients.defjvp, symbolic_zeros=True)
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        order = 2 * (are_weights_perturbed or has_tangent(tangents[1][0]))
        return _push_forward(partial(compute_gradients, order), primals, tangents)

    shared_gradients, ((totals, aux), scanned_gradients) = get_gradients(*primals)
    total, dots = totals.sum(), _select_perturbed(mask, tangents)

    def contract(gradient: Array, dot: Array) -> Scalar:
        term = (upcast_half(gradient) * upcast_half(dot)).sum().astype(total.dtype)
        return lax.psum(term, tuple(get_varying_axes(term) - get_varying_axes(total)))

    if all(get_varying_axes(total) <= get_varying_axes(x) for x in jax.tree.leaves(dots)):
        terms = jax.tree.leaves(jax.tree.map(contract, [shared_gradients, scanned_gradients], dots))
        total_dot = sum(terms, jnp.zeros_like(total))
    else:
        # In shard_map, the gradient of a replicated array is summed over all shards, not local.
        run = partial(_scan_sum, sum_block, order=2 * are_weights_perturbed)
        (total, aux), (total_dot, _) = _push_forward(run, primals, tangents)
    aux_dots = jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), aux)
    return (total, aux), (total_dot, aux_dots)
