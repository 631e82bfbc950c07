"""Evaluating an ordinary `jax.numpy` tile function with the operations that Mosaic GPU lowers.

Mosaic GPU has no register layout for shape (rows, 1), and does not broadcast implicitly. So a
value here is a scalar, a vector (rows,) or a tile (rows, classes), and is broadcast on use.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxinfo._core.numerics.special import expm1mx_series, polynomial
from jaxinfo._kernels.tiles.program import (
    IDENTITIES,
    REDUCTIONS,
    Program,
    bind_equation,
    evaluate_program,
    list_primitives,
)


def _expm1(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 0.5, x + expm1mx_series(x, radius=0.5), jnp.exp(x) - 1)


def _log1p(x: Array) -> Array:
    s = x / (2 + x)  # log(1 + x) = 2·atanh(s)
    series = s * polynomial(s * s, [2 / (2 * k + 1) for k in range(7)])
    return jnp.where(jnp.abs(s) < 1 / 3, series, jnp.log(1 + x))


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _encode_boolean(x: Array) -> Array:
    return jnp.where(x, jnp.float32(1), jnp.float32(0))


_REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "expm1": _expm1,
    "floor": _floor,
    "log1p": _log1p,
    "not": lambda x: _encode_boolean(x) == 0,  # lowers for a tile, but not for a vector
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
}
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min"),
    *("integer_pow", "sqrt", "exp", "log"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "select_n", "convert_element_type"),
}


def can_lower(program: Program) -> bool:
    supported = {*_REPLACEMENTS, *_ELEMENTWISE, *REDUCTIONS, *IDENTITIES}
    return not program.consts and supported.issuperset(list_primitives(program))


def evaluate_tile(program: Program, *inputs: Array) -> list[Array]:
    return evaluate_program(program, inputs, _apply_equation)


def _apply_equation(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    if (name := equation.primitive.name) in IDENTITIES:
        return operands
    if name in _REPLACEMENTS:
        # This inlines the calls with JVP rules, which jax 0.11 cannot lower.
        replacement = jax.make_jaxpr(_REPLACEMENTS[name])(*operands)
        return evaluate_program(replacement, operands, bind_equation)
    return bind_equation(equation, _broadcast(operands))


def _broadcast(operands: list[Any]) -> list[Any]:
    shape = max(map(jnp.shape, operands), key=len)

    def broadcast(x: Any) -> Any:
        if jnp.shape(x) == shape:
            return x
        if jnp.result_type(x) == jnp.bool_:  # a vector of booleans cannot change its layout
            return broadcast(_encode_boolean(x)) != 0
        return lax.broadcast_in_dim(x, shape, range(jnp.ndim(x)))

    return [broadcast(x) for x in operands]
