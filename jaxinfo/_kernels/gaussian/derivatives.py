"""Derivatives of every order, in both modes, for kernels that JAX cannot differentiate well.

`kernels` is the module `mosaic_gpu`, `unrolled`, `diagonal` or `dense`. The gradient of the
distances in the parameters follows from the weighted moments, so reverse mode runs EM's kernel.
`jax.custom_vjp` would rule out forward mode. Instead the tangent is a primitive whose transpose is
that gradient. Every other derivative is that of the formulas in `xla.py`.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jaxinfo._core.arrays import einsum, matmul
from jaxinfo._core.tracing.jit import has_tangent, preserve_jvp_rules
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels.gaussian import xla
from jaxinfo._kernels.gaussian.triangular import invert_lower
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform
from jaxinfo._kernels.loops.blocks import map_rows, sum_rows

_LOC, _FACTOR, _ROWS = range(3)  # the operands; `factor` holds the whiteners, or else the scales


def compute_distances(
    kernels: ModuleType, transform: WhiteningTransform, rows: Float[Array, "rows dim"]
) -> Float[Array, "components rows"]:
    """`kernels.compute_distances`, differentiable."""
    return preserve_jvp_rules(partial(_compute_distances, kernels))(
        *_make_operands(transform, rows)
    )


def compute_moments(
    kernels: ModuleType,
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
    weights: Float[Array, "components rows"],
) -> tuple[Array, Array]:
    """`kernels.compute_moments`, differentiable."""
    operands = _make_operands(transform, rows, weights)
    return _run_kernel(kernels.compute_moments, _compute_moments_xla, *operands)


def _make_operands(transform: WhiteningTransform, *arrays: Array) -> list[Array]:
    loc, whitener, scale = transform
    factor = scale if whitener is None else jnp.broadcast_to(whitener, (*loc.shape, loc.shape[-1]))
    operands = loc, factor, *arrays
    return cast_varying_like(list(operands), operands)


def _make_transform(loc: Array, factor: Array) -> WhiteningTransform:
    if factor.ndim == loc.ndim:
        return WhiteningTransform(loc, None, factor)
    return WhiteningTransform(loc, factor, 1 / jnp.diagonal(factor, axis1=1, axis2=2))


def _run_kernel(kernel: Callable[..., Any], reference: Callable[..., Any], *operands: Array) -> Any:
    """`kernel`, with the derivatives of `reference`."""
    function = jax.custom_jvp(lambda loc, factor, *x: kernel(_make_transform(loc, factor), *x))
    function.defjvp(partial(jax.jvp, reference))
    return preserve_jvp_rules(function)(*operands)


def _compute_distances_xla(loc: Array, factor: Array, rows: Array) -> Array:
    transform = _make_transform(loc, factor)
    width = xla.get_row_width(transform)
    return map_rows(lambda block: xla.compute_distances(transform, block).T, rows, width).T


def _compute_row_gradient_xla(loc: Array, factor: Array, rows: Array, weights: Array) -> Array:
    return jax.vjp(partial(_compute_distances_xla, loc, factor), rows)[1](weights / 2)[0]


def _compute_moments_xla(loc: Array, factor: Array, rows: Array, weights: Array) -> Any:
    transform = _make_transform(loc, factor)

    def sum_block(rows: Array, weights: Array) -> tuple[Array, Array]:
        z = xla.whiten_columns(transform, rows)
        return xla.sum_moments(z, weights.T, transform.whitener is None)

    return sum_rows(sum_block, rows, weights.T, loc.size)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_distances(kernels: ModuleType, loc: Array, factor: Array, rows: Array) -> Array:
    return kernels.compute_distances(_make_transform(loc, factor), rows)


@partial(_compute_distances.defjvp, symbolic_zeros=True)
def _compute_distances_jvp(kernels: ModuleType, primals: Any, tangents: Any) -> tuple[Array, Array]:
    perturbed = tuple(i for i, tangent in enumerate(tangents) if has_tangent(tangent))
    operands = *primals, *(tangents[i] for i in perturbed)
    tangent = _tangent_p.bind(*operands, kernels=kernels, perturbed=perturbed)
    return _compute_distances(kernels, *primals), tangent


def _compute_tangent(*operands: Array, kernels: ModuleType, perturbed: tuple[int, ...]) -> Array:
    """`operands` are the three primals, and then the tangents of those listed in `perturbed`."""

    def compute(*values: Array) -> Array:
        replaced = dict(zip(perturbed, values, strict=True))
        return _compute_distances_xla(*(replaced.get(i, operands[i]) for i in range(3)))

    return jax.jvp(compute, tuple(operands[i] for i in perturbed), operands[3:])[1]


def _get_tangent_type(*operands: Any, **_: Any) -> Any:
    return operands[_ROWS].update(shape=(operands[_LOC].shape[0], operands[_ROWS].shape[0]))


def _differentiate_tangent(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(_compute_tangent, **params), tuple(primals), tangents)


def _batch_tangent(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    return jax.vmap(partial(_compute_tangent, **params), tuple(axes))(*operands), 0


def _transpose_tangent(
    cotangent: Array, *operands: Any, kernels: ModuleType, perturbed: tuple[int, ...]
) -> list[Array | None]:
    loc, factor, rows = operands[:3]
    arguments, gradients = (loc, factor, rows, 2 * ad.instantiate_zeros(cotangent)), {}
    if _ROWS in perturbed:
        kernel = kernels.compute_row_gradient
        gradients[_ROWS] = _run_kernel(kernel, _compute_row_gradient_xla, *arguments)
    if perturbed != (_ROWS,):
        first, second = _run_kernel(kernels.compute_moments, _compute_moments_xla, *arguments)
        if factor.ndim == loc.ndim:
            gradients[_LOC], gradients[_FACTOR] = -first / factor, -second / factor
        else:
            gradients[_LOC] = -einsum("ki,kij->kj", first, factor)
            # Σ weight·z·(x − loc)ᵀ, where x − loc = whitener⁻¹·z.
            gradients[_FACTOR] = matmul(second, invert_lower(factor).mT)
    return [None, None, None, *(gradients[i] for i in perturbed)]


_tangent_p = Primitive("gaussian_distances_tangent")
_tangent_p.def_impl(_compute_tangent)
_tangent_p.def_abstract_eval(_get_tangent_type)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_compute_tangent, multiple_results=False))
ad.primitive_jvps[_tangent_p] = _differentiate_tangent
ad.primitive_transposes[_tangent_p] = _transpose_tangent
batching.primitive_batchers[_tangent_p] = _batch_tangent
