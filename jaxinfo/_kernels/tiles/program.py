"""Walking the equations of a traced tile function, so that a back end can schedule them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import lax
from jax.extend import core

type Program = Any  # a closed jaxpr

REDUCTIONS = {"reduce_sum": lax.add, "reduce_max": lax.max}
# These change no value of a tile, where a back end broadcasts each operand on use.
IDENTITIES = {"broadcast_in_dim", "reshape", "reshard", "stop_gradient"}
_CALL_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # parameters by primitive


def list_primitives(program: Program) -> Iterator[str]:
    """The name of each primitive, with calls inlined."""
    for equation in program.eqns:
        if (name := equation.primitive.name) in _CALL_BODIES:
            yield from list_primitives(equation.params[_CALL_BODIES[name]])
        else:
            yield name


def evaluate_program(
    program: Program, inputs: Sequence[Any], apply: Callable[[core.JaxprEqn, list[Any]], list[Any]]
) -> list[Any]:
    """The outputs, where `apply(equation, operands)` gives the results of each primitive.

    Calls are inlined, which drops their derivative rules: the result is not to be differentiated.
    """
    variables = [*program.jaxpr.constvars, *program.jaxpr.invars]
    values = dict(zip(variables, [*program.consts, *inputs], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in program.eqns:
        operands = [read(x) for x in equation.invars]
        if body := _CALL_BODIES.get(equation.primitive.name):
            results = evaluate_program(equation.params[body], operands, apply)
        else:
            results = apply(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in program.jaxpr.outvars]


def bind_equation(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    results = equation.primitive.bind(*operands, **equation.params)
    return results if equation.primitive.multiple_results else [results]
