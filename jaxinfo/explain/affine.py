"""Separating the affine operations with which a model starts, so that they run once for a path.

They map a straight path to a straight path, and their transpose commutes with the integral.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import Scalar

_CONTRACTIONS = {"conv_general_dilated", "dot_general", "reduce_sum", "reduce_window_sum"}
# Each is affine in any one operand.
_AFFINE = _CONTRACTIONS | {
    "add",
    "sub",
    "mul",
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
}


def _is_affine(equation: core.JaxprEqn, operand: Any) -> bool:
    name = equation.primitive.name
    is_affine = name in _AFFINE or (name == "div" and operand is equation.invars[0])
    return is_affine and equation.outvars[0].aval.dtype == operand.aval.dtype  # type: ignore[attr-defined]


def split_affine_prefix(
    function: Callable[[PyTree], Scalar], point: PyTree
) -> tuple[Callable[[PyTree], PyTree], Callable[[PyTree], Scalar]]:
    """Return an affine `prefix` and a `suffix`, with `function(x)` = `suffix(prefix(x))`."""
    closed = jax.make_jaxpr(function)(point)
    program = closed.jaxpr
    dependent, affine = set(program.invars), dict.fromkeys(program.invars)
    prefix, suffix, has_contraction = [], [], False
    for equation in program.eqns:
        operands = [x for x in equation.invars if isinstance(x, core.Var) and x in dependent]
        if not operands:  # each part drops the constants that it does not use
            prefix.append(equation)
            suffix.append(equation)
            continue
        dependent.update(equation.outvars)
        if len(operands) == 1 and operands[0] in affine and _is_affine(equation, operands[0]):
            affine |= dict.fromkeys(equation.outvars)
            prefix.append(equation)
            has_contraction |= equation.primitive.name in _CONTRACTIONS
        else:
            suffix.append(equation)
    inputs = [*program.outvars, *(x for equation in suffix for x in equation.invars)]
    used = {x for x in inputs if isinstance(x, core.Var)}
    boundary = [x for x in affine if x in used]
    if program.effects or not (has_contraction and boundary):
        return lambda x: x, function

    def evaluate(x: PyTree, **changes: Any) -> list[Array]:
        part = program.replace(debug_info=program.debug_info.with_unknown_names(), **changes)
        return jax.core.eval_jaxpr(part, closed.consts, *jax.tree.leaves(x))

    return (
        lambda x: evaluate(x, eqns=prefix, outvars=boundary),
        lambda x: evaluate(x, eqns=suffix, invars=boundary)[0],
    )
