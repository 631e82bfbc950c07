"""The XLA back end, for every platform: a tile is an entire row."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels.backends import dispatch_by_platform
from jaxinfo._kernels.tiles.program import REDUCTIONS, Program, bind_equation, evaluate_program


def reduce_tiles[Summary](
    summarize: Callable[..., Summary], merge: Callable[..., Summary], *args: PyTree
) -> Summary:
    return summarize(*args)


def reduce_in_passes[Summary](
    summarize: Callable[..., Summary], merge: Callable[..., Summary], *args: PyTree
) -> Summary:
    """`reduce_tiles` for an accelerator, where XLA would store a term that several sums share.

    Each pass reads the rows again, and computes in one kernel every sum whose terms are known.
    """
    program, summary_types = jax.make_jaxpr(summarize, return_shape=True)(*args)
    rows, reductions = jax.tree.leaves(args), dict[int, Array]()
    while True:
        outputs, pending = _evaluate_ready(program, rows, reductions)
        if not pending:
            return jax.tree.unflatten(jax.tree.structure(summary_types), outputs)
        results = {}
        for index, (position, (equation, terms)) in enumerate(pending.items()):
            if index and equation.primitive.name == "reduce_sum":
                aliases = [_make_alias(x, index) for x in rows]
                terms = _evaluate_ready(program, aliases, reductions)[1][position][1]
            (results[position],) = bind_equation(equation, [terms])
        reductions |= results
        rows = _load_after(rows, results)


def _evaluate_ready(
    program: Program, rows: list[Array], reductions: dict[int, Array]
) -> tuple[list[Any], dict[int, tuple[core.JaxprEqn, Array]]]:
    """Evaluate whatever follows from `rows` and `reductions`, which are keyed by position.

    Returns:
        The outputs, with None for those still unknown; and the equation and operand of each other
        reduction whose operand is known.
    """
    positions, pending = itertools.count(), {}

    def apply(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        is_ready = all(x is not None for x in operands)
        if equation.primitive.name not in REDUCTIONS:
            return bind_equation(equation, operands) if is_ready else [None] * len(equation.outvars)
        position = next(positions)
        if is_ready and position not in reductions:
            pending[position] = equation, operands[0]
        return [reductions.get(position)]

    return evaluate_program(program, rows, apply), pending


def _make_alias(x: Array, index: int) -> Array:
    """`x`, as a value that XLA does not know to be the same. It compiles to no instruction.

    Sums of different aliases then share no term, until they are merged into one kernel.
    """
    if x.shape[-1] == 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    info = jnp.finfo(jnp.promote_types(x.dtype, jnp.float32))
    return lax.reduce_precision(x, info.nexp, info.nmant + index)


def _load_after[Tree](rows: Tree, after: PyTree) -> Tree:
    return lax.optimization_barrier((rows, after))[0]


def reload[Tree](rows: Tree, after: PyTree) -> Tree:
    """`rows`, for a later pass that starts once `after` is known.

    An accelerator then reads the rows again, where XLA would store an earlier pass's terms. A CPU
    stores those in any case, and gains from reusing them.
    """

    def load(is_accelerator: bool, rows: Tree, after: PyTree) -> Tree:
        return _load_after(rows, after) if is_accelerator else rows

    rows = cast_varying_like(rows, after)  # both branches need one type
    return dispatch_by_platform(lambda platform: platform.is_accelerator, load, rows, after)
