"""Loops over independent items, such as quadrature nodes or the columns of a Hessian.

A CPU takes few at a time, to stay in its cache. An accelerator takes as many as fit in a few
blocks, estimated from the jaxpr of one item.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend import core
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxinfo._core.arrays import is_traced
from jaxinfo._core.tracing.sharding import is_sharded
from jaxinfo._kernels.backends import (
    ACCELERATOR,
    CPU,
    SOLVER_LIVE_COPIES,
    Platform,
    dispatch_by_platform,
    get_default_platform,
)
from jaxinfo._kernels.loops.blocks import Blocks, get_rows_per_block, map_blocks

_FUSION_FACTOR = 64  # the ratio of elements computed to elements live at once


def _count_elements(program: core.Jaxpr) -> float:
    """The total size of the results; inf if that is symbolic, or if a call cannot be batched."""
    total = 0.0
    for equation in program.eqns:
        if equation.primitive.name.endswith(("callback", "ffi_call")):
            return math.inf
        sizes = [getattr(x.aval, "size", 0) for x in equation.outvars]
        if any(map(jax.export.is_symbolic_dim, sizes)):
            return math.inf
        total += sum(sizes)
        total += max(map(_count_elements, core.jaxprs_in_params(equation.params)), default=0)
    return total


def count_call_elements(function: Callable[..., PyTree], item: PyTree) -> float:
    """The number of elements that `function(item)` computes; inf if it cannot be batched."""
    return _count_elements(jax.make_jaxpr(function)(item).jaxpr)


def _make_size_chooser(
    function: Callable[..., PyTree], items: PyTree, on_cpu: int
) -> Callable[..., int]:
    elements = count_call_elements(function, jax.tree.map(lambda x: x[0], items))
    count = jax.tree.leaves(items)[0].shape[0]

    def choose(platform: Platform) -> int:
        if jax.export.is_symbolic_dim(count):
            return 1
        capacity = int(_FUSION_FACTOR * platform.block_elements / max(elements, 1))
        return max(1, min(count, capacity if platform.is_accelerator else on_cpu))

    return choose


def map_items[Result](
    function: Callable[[PyTree], Result], items: PyTree, on_cpu: int = 1
) -> Result:
    """`lax.map`, over `on_cpu` items at a time on a CPU."""
    if jax.tree.leaves(items)[0].shape[0] == 0:
        return lax.map(function, items)
    function = jax.jit(function)  # so that it is traced once

    def run(size: int, items: PyTree) -> Result:
        return lax.map(function, items, batch_size=None if size == 1 else size)

    return dispatch_by_platform(_make_size_chooser(function, items, on_cpu), run, items)


def sum_weighted_nodes(
    function: Callable[[Array], PyTree],
    nodes: Float[Array, " nodes"],
    weights: Float[Array, " nodes"],
    active_count: Int[Array, ""] | None = None,
    max_block_size: int | None = None,
    on_cpu: int = 1,
) -> PyTree:
    """Σ weight · `function(node)`, `on_cpu` nodes at a time on a CPU, at most `max_block_size`.

    Weights from index `active_count` on must be 0, and blocks of only those nodes are skipped.
    """
    function = jax.jit(function)
    choose = _make_size_chooser(function, nodes, on_cpu)

    def compute_term(node: Array, weight: Array) -> PyTree:
        return jax.tree.map(lambda x: (weight * x).astype(x.dtype), function(node))

    def run(size: int, nodes: Array, weights: Array) -> PyTree:
        blocks = Blocks(len(nodes), size)
        split = blocks.split(nodes), blocks.split(weights, zero_overlap=True)

        def sum_block(nodes: Array, weights: Array) -> PyTree:
            if size == 1:
                return compute_term(nodes[0], weights[0])
            return jax.tree.map(lambda x: x.sum(0), jax.vmap(compute_term)(nodes, weights))

        # With the branch outside the checkpoint, a gradient would copy all that `function` reads
        # for each block.
        @jax.checkpoint
        def sum_block_if_active(first: Array, *block: Array) -> PyTree:
            if max_active_count is None:
                return sum_block(*block)
            return lax.cond(first < max_active_count, sum_block, lambda *_: zeros, *block)

        def add(total: PyTree, block: tuple[Array, ...]) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, sum_block_if_active(*block)), None

        # A scan, unlike a while loop, can be differentiated.
        max_active_count = None if active_count is None else max_over_batch(active_count)
        zeros = jax.tree.map(jnp.zeros_like, compute_term(nodes[0], weights[0]))
        return lax.scan(add, zeros, (jnp.arange(blocks.count) * size, *split))[0]

    max_size = min(choose(ACCELERATOR), max_block_size or len(nodes))  # bounds a CPU's memory too
    return dispatch_by_platform(
        lambda platform: min(choose(platform), max_size), run, nodes, weights
    )


def call_with_blocked_vmap[Result](function: Callable[..., Result], *args: PyTree) -> Result:
    """`function(*args)`, which an enclosing `vmap` runs in blocks on a CPU. It has no derivative.

    A block stays in the cache, and its `while_loop` waits only for its own slowest element.
    """
    if get_default_platform().is_accelerator or is_sharded(args):
        return function(*args)
    program = jax.make_jaxpr(function)(*args)
    # A collective over the mapped axis is an effect. `custom_vmap` takes no closed-over tracer.
    if program.effects or is_traced(program.consts):
        return function(*args)
    leaves, structure = jax.tree.flatten(args)

    def call(leaves: list[Array]) -> Result:
        return function(*jax.tree.unflatten(structure, leaves))

    def map_in_blocks(size: int, is_mapped: list[list[bool]], leaves: list[Array]) -> PyTree:
        mapped = {i: x for i, x in enumerate(leaves) if is_mapped[0][i]}
        run = jax.vmap(lambda mapped: call([mapped.get(i, x) for i, x in enumerate(leaves)]))
        width = SOLVER_LIVE_COPIES * sum(math.prod(x.shape[1:]) for x in mapped.values())
        results = map_blocks(Blocks.from_tree(mapped, get_rows_per_block(CPU, width)), run, mapped)
        return results, jax.tree.map(lambda _: True, results)

    batched = custom_vmap(call)
    batched.def_vmap(map_in_blocks)
    return batched(leaves)


@custom_vmap
def max_over_batch(count: Int[Array, ""]) -> Int[Array, ""]:
    """The maximum over any `vmap`, under which a batched `cond` would run both branches."""
    return count


@max_over_batch.def_vmap
def _(size: int, is_mapped: list[bool], counts: Array) -> tuple[Array, bool]:
    return max_over_batch(counts.max(initial=0)), False


def any_over_batch(condition: Bool[Array, "..."]) -> Bool[Array, ""]:
    return max_over_batch(condition.any().astype(jnp.int32)) > 0
