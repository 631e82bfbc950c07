"""Rewriting a model's convolutions to the channels-last layout, for speed in CPU loops.

XLA's CPU back end has fast kernels only for channels-last convolutions, and converts the others
only outside loops and branches. A gradient is never in that layout, and on jax 0.12 it then runs
over ten times slower.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxinfo._kernels.backends import dispatch_by_platform


def with_channels_last(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wrap `function` so that on a CPU each convolution is transposed to channels-last."""

    def rewritten(*args: PyTree) -> PyTree:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        has_convolution = _has_convolution(program.jaxpr)

        def run(should_rewrite: bool, *leaves: Array) -> list[Array]:
            selected = _rewrite_jaxprs(program) if should_rewrite else program
            return core.jaxpr_as_fun(selected)(*leaves)

        leaves = jax.tree.leaves(args)
        results = dispatch_by_platform(
            lambda device: has_convolution and not device.is_accelerator, run, *leaves
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _has_convolution(program: core.Jaxpr) -> bool:
    is_at_top_level = any(eqn.primitive is lax.conv_general_dilated_p for eqn in program.eqns)
    return is_at_top_level or any(map(_has_convolution, core.subjaxprs(program)))


def _rewrite_jaxprs(value: Any) -> Any:
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_rewrite_equation(equation) for equation in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewrite_jaxprs(value.jaxpr))
    return tuple(map(_rewrite_jaxprs, value)) if type(value) is tuple else value


def _rewrite_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive is not lax.conv_general_dilated_p:
        return equation.replace(params={k: _rewrite_jaxprs(v) for k, v in equation.params.items()})
    convolve = jax.jit(partial(_convolve, **equation.params))
    with equation.ctx.manager:  # the equation's mesh
        (call,) = jax.make_jaxpr(convolve)(*(operand.aval for operand in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _convolve(
    x: Array, kernel: Array, dimension_numbers: lax.ConvDimensionNumbers, **options: Any
) -> Array:
    (batch, channel, *space), (outer, inner, *window), result = dimension_numbers
    rank = len(space)
    image_layout = (0, rank + 1, *range(1, rank + 1))
    layout = lax.ConvDimensionNumbers(image_layout, (rank + 1, rank, *range(rank)), image_layout)
    x, kernel = x.transpose(batch, *space, channel), kernel.transpose(*window, inner, outer)
    y = lax.conv_general_dilated_p.bind(x, kernel, dimension_numbers=layout, **options)
    return y.transpose(np.argsort([result[0], *result[2:], result[1]]))
