"""The types of `shard_map`: the mesh axes over which a value varies between shards.

JAX's loops need their state to vary over the same axes before and after a step. The loops here
cast their initial state, so that it may be a constant.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import is_in_shard_map, is_traced


def get_varying_axes(tree: PyTree) -> frozenset[Any]:
    """The `shard_map` axes over which any of these arrays is varying."""
    return frozenset().union(
        *(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree))
    )


def cast_varying_like[Tree](tree: Tree, other: PyTree) -> Tree:
    """Cast `tree` to vary over the same axes as `other`. Its gradient is summed over those here."""
    other_axes = get_varying_axes(other)

    def cast_leaf(x: Array) -> Array:
        axes = tuple(other_axes - get_varying_axes(x))
        return lax.pcast(x, axes, to="varying") if axes else x

    return jax.tree.map(cast_leaf, tree)


def check_invariant(inputs: PyTree) -> None:
    """Raise if the `inputs` of an optimization vary, since its loop has one state on all shards."""
    tracers = [x for x in jax.tree.leaves(inputs) if is_traced(x)] if is_in_shard_map() else []
    if axes := sorted(get_varying_axes(tracers)):
        raise ValueError(
            f"The inputs differ along the shard_map axes {axes}. To solve each shard's problem, "
            "give shard_map check_vma=False, or use jax.vmap over a sharded axis."
        )


def _cast_initial_state[State](step: Callable[[State], State], state: State) -> State:
    return cast_varying_like(state, jax.eval_shape(step, state)) if is_in_shard_map() else state


def run_while[State](
    should_continue: Callable[[State], Array], step: Callable[[State], State], state: State
) -> State:
    return lax.while_loop(should_continue, step, _cast_initial_state(step, state))


def run_steps[State](
    step_count: int | Array, step: Callable[[Any, State], State], state: State
) -> State:
    first = _cast_initial_state(lambda state: step(0, state), state)
    return lax.fori_loop(0, step_count, step, first)
