"""Estimating the rounding error of a score whose model computes in half precision."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from jaxinfo._core.arrays import Scalar, upcast_half
from jaxinfo._core.tracing.closures import TracedFunction
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.explain.inputs import is_float


def _iterate_outputs(equation: core.JaxprEqn) -> Iterator[Any]:
    yield from equation.outvars
    for program in core.jaxprs_in_params(equation.params):
        for inner in program.eqns:
            yield from _iterate_outputs(inner)


def get_half_precision_epsilon(model: TracedFunction) -> float | None:
    """Return the largest epsilon of an input-dependent half-precision value, or None if none."""
    program = model.program.value
    dependent = set(program.invars[len(model.constants) :])
    for equation in program.eqns:
        if any(not isinstance(x, core.Literal) and x in dependent for x in equation.invars):
            dependent.update(_iterate_outputs(equation))
    dtypes = {x.aval.dtype for x in dependent if hasattr(x.aval, "dtype") and is_float(x.aval)}
    return max((float(jnp.finfo(x).eps) for x in dtypes if x.itemsize < 4), default=None)


def estimate_sensitivity(score: Callable[[Distribution], Scalar], d: Distribution) -> Scalar:
    """Bound the change in `score(d)` per relative error in the leaves of `d`, to first order."""

    def get_magnitude(leaf: Array) -> Array:
        return jnp.nan_to_num(jnp.abs(upcast_half(leaf)), posinf=0)

    magnitudes = jax.tree.map(lambda x: get_magnitude(x) if is_float(x) else x, d)
    if isinstance(d, Categorical) and "logits" in d.parameters:
        # A logit near 0 results from cancellation, so it has the absolute error of a typical logit.
        sizes = magnitudes.parameters["logits"]
        mean_magnitude = (d.class_probs() * sizes).sum(-1, keepdims=True)
        magnitudes = jax.tree.map(lambda x: x + mean_magnitude if x is sizes else x, magnitudes)
    pairs = zip(
        *map(jax.tree.leaves, (jax.grad(score, allow_int=True)(d), magnitudes)), strict=True
    )
    return jnp.stack([(get_magnitude(g) * x).sum() for g, x in pairs if is_float(x)]).sum()
