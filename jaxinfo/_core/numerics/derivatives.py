"""Custom derivative rules: closed-form JVPs, and values with the derivatives of a surrogate."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce, wraps

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxinfo._core.tracing.jit import has_tangent, preserve_jvp_rules, standard_promotion

LinearMap = Callable[[Array], Array]
# A value, and for each argument the linear map from its tangent to the value's.
Linearization = tuple[Array, Sequence[LinearMap]]


def define_jvps(linearize: Callable[..., Linearization]) -> Callable[..., Array]:
    """Return the function `linearize(*args)[0]`, differentiated by the maps that come with it.

    The gradient of a broadcast argument is then one reduction, where automatic differentiation
    makes one for each use. A map is traced only if its argument is perturbed. Higher derivatives
    differentiate the maps, so those must not stop gradients.
    """

    @jax.custom_jvp
    @wraps(linearize)
    def compute_value(*args: Array) -> Array:
        with standard_promotion():
            return linearize(*args)[0]

    def compute_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        with standard_promotion():
            pairs = zip(linearize(*primals)[1], tangents, strict=True)
            terms = [jvp(tangent) for jvp, tangent in pairs if has_tangent(tangent)]
            value = compute_value(*primals)
            # A term may lack the shape or the sharding of an argument that it does not depend on.
            return value, reduce(operator.add, terms) * jnp.ones_like(value)

    compute_value.defjvp(compute_jvp, symbolic_zeros=True)
    return compute_value


def differentiate_as[Result](
    function: Callable[..., Result], surrogate: Callable[..., Result]
) -> Callable[..., Result]:
    """Return `function`, replaced under differentiation by `surrogate`, which has equal values."""

    def compute_jvp(primals: PyTree, tangents: PyTree) -> tuple[Result, Result]:
        leaves, structure = jax.tree.flatten(primals)
        perturbed = {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if has_tangent(x)}

        def evaluate(replacements: dict[int, Array]) -> Result:
            args = jax.tree.unflatten(
                structure, [replacements.get(i, x) for i, x in enumerate(leaves)]
            )
            with standard_promotion():
                return surrogate(*args)

        return jax.jvp(evaluate, ({i: leaves[i] for i in perturbed},), (perturbed,))

    differentiable = jax.custom_jvp(function)
    differentiable.defjvp(compute_jvp, symbolic_zeros=True)
    return differentiable


def with_derivative(value: Array, surrogate: Array) -> Array:
    """`value`, with the derivatives of a finite `surrogate`, which it broadcasts against."""
    return lax.stop_gradient(value) + (surrogate - lax.stop_gradient(surrogate))


def with_tangent_of[Tree](value: Tree, surrogate: Tree) -> Tree:
    """`value`, with the tangent of `surrogate`, a pytree of the same shapes and dtypes.

    Unlike in `with_derivative`, `surrogate` may be infinite, and its value is never computed.
    """
    return preserve_jvp_rules(_replace_tangent)(value, surrogate)


@jax.custom_jvp
def _replace_tangent[Tree](value: Tree, surrogate: Tree) -> Tree:
    return value


_replace_tangent.defjvp(lambda primals, tangents: (_replace_tangent(*primals), tangents[1]))
