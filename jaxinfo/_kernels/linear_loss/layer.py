"""A linear output layer. Its product is the only one that uses the user's matmul precision."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float, Float32

from jaxinfo._core.arrays import compute_dtype, is_traced
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.numerics.special import polynomial, tanh
from jaxinfo._core.tracing.jit import has_tangent, preserve_jvp_rules
from jaxinfo._core.tracing.varying_axes import cast_varying_like

Hidden = Float[Array, "*batch features"]
Kernel = Float[Array, "features classes"]
Logits = Float[Array, "*batch classes"]


def make_linear_layer(kernel: Kernel, like: Hidden) -> Callable[[Hidden], Logits]:
    """`hidden @ kernel` for blocks of `like`, with results and summed gradients of 32 bits or more.

    float16 is upcast, since the logits' gradients would underflow in it.
    """
    if not kernel.dtype == like.dtype == jnp.bfloat16:
        upcast = cast_varying_like(kernel.astype(compute_dtype(kernel, like)), like)
        return lambda hidden: jnp.matmul(hidden.astype(upcast.dtype), upcast)
    detached = cast_varying_like(lax.stop_gradient(kernel), like)
    # Never read, and so never stored. It makes the kernel's gradient accumulate in float32.
    accumulator = cast_varying_like(kernel.astype(jnp.float32), like) if is_traced(kernel) else None
    return lambda hidden: preserve_jvp_rules(_multiply)(hidden, detached, accumulator)


def apply_soft_cap(logits: Logits, cap: Float[Array, ""]) -> Logits:
    """cap·tanh(logits / cap). Infinities are preserved: −inf is a mask and +inf is invalid."""
    is_infinite = jnp.isinf(logits)
    return jnp.where(is_infinite, logits, cap * tanh(jnp.where(is_infinite, 0, logits) / cap))


def compute_soft_cap_error(
    before: tuple[Array, Array], after: tuple[Array, Array], cap: Array
) -> Array:
    """The rounding error of `after[1] - after[0]`, two soft-capped logits that are close."""
    (a, b), (first, second), cap = lax.stop_gradient((before, after, cap))
    step = (b - a) / cap
    # tanh y − tanh x = tanh(y − x)·(1 − tanh x·tanh y)
    tanh_ratio = polynomial(step * step, [1, -1 / 3, 2 / 15, -17 / 315])
    difference = (b - a) * tanh_ratio * (1 - (first / cap) * (second / cap))
    return jnp.where(jnp.abs(step) < 0.01, difference - (second - first), 0)


@jax.custom_jvp
def _multiply(
    hidden: BFloat16[Array, "*batch features"],
    kernel: BFloat16[Array, "features classes"],
    accumulator: Float32[Array, "features classes"] | None,
) -> Float32[Array, "*batch classes"]:
    return jnp.matmul(hidden, kernel, preferred_element_type=jnp.float32)


@partial(_multiply.defjvp, symbolic_zeros=True)
def _multiply_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (hidden, kernel, accumulator), (hidden_dot, _, kernel_dot) = primals, tangents
    logits = _multiply(*primals)
    tangent_out = jnp.zeros_like(logits)
    if has_tangent(hidden_dot):
        if accumulator is not None:
            kernel = with_tangent_of(kernel, accumulator.astype(kernel.dtype))
        tangent_out += _multiply_rounded(hidden_dot, kernel)
    if has_tangent(kernel_dot):
        # Only an algorithm rounds the operands of a transposed product and keeps a float32 result.
        # Other platforms round each block's result before it is added.
        tangent_out += lax.platform_dependent(
            hidden, kernel_dot, cuda=_multiply_accumulated, default=_multiply_rounded
        )
    return logits, tangent_out


def _multiply_rounded(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)).astype(jnp.float32)


def _multiply_accumulated(a: Array, b: Array) -> Array:
    algorithm = lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32)
    return jnp.matmul(a, b, precision=algorithm, preferred_element_type=jnp.float32)
