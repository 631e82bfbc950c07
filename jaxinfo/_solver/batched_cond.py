"""Conditionals on the state of a solver, which are cheap to compile and under `vmap`."""

from collections.abc import Callable

from jax import lax
from jaxtyping import Array, Bool

from jaxinfo._core.arrays import select_tree
from jaxinfo._kernels.loops.items import any_over_batch


def select_state[State](condition: Bool[Array, ""], on_true: State, on_false: State) -> State:
    """`select_tree`, but XLA does not compile the formula of `condition` again for each leaf."""
    return select_tree(lax.optimization_barrier(condition), on_true, on_false)


def cond_any[Result](
    is_needed: Bool[Array, ""], compute: Callable[[], Result], default: Result
) -> Result:
    """Return `compute()` where `is_needed`, and `default` elsewhere.

    `vmap` makes a `lax.cond` run both branches. This runs `compute` only if some batch element
    needs it.
    """
    return select_state(
        is_needed, lax.cond(any_over_batch(is_needed), compute, lambda: default), default
    )
