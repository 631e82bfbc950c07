"""The global mode of a mixture, by local ascent from the mode of every component."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfo._core.arrays import add_axes, einsum, get_last_axes, matmul
from jaxinfo._core.numerics.special import quotient
from jaxinfo._kernels.gaussian.triangular import cholesky, invert_lower
from jaxinfo._kernels.special.mixing import MixingWeights, compute_log_mixture
from jaxinfo.distributions.base import Distribution, PerCoordinate, Points
from jaxinfo.distributions.gaussian import Gaussian

_STEP_COUNT = 300


def find_global_mode(components: Distribution, weights: MixingWeights) -> PerCoordinate:
    ndim = len(components.event_shape)

    def evaluate_mixture(x: Points) -> tuple[Array, Array]:
        return compute_log_mixture(
            weights, components.unchecked_log_prob(jnp.expand_dims(x, -1 - ndim)), -1
        )

    starts = jnp.moveaxis(components._mode().astype(weights.factor.dtype), -1 - ndim, 0)
    if isinstance(components, Gaussian):
        whitener = components.factor().inverse
        # A common factor cancels in the step, and this one prevents overflow of the squares.
        max_entry = lax.stop_gradient(
            jnp.abs(whitener).max(get_last_axes(min(whitener.ndim, 3)), keepdims=True)
        )
        whitener = quotient(whitener, max_entry)
        precision = jnp.broadcast_to(
            matmul(whitener.mT, whitener), (*components.batch_shape, *whitener.shape[-2:])
        )

        def mean_shift_step(_: Array, x: Points) -> Points:
            responsibilities = evaluate_mixture(x)[1]
            offsets = components.as_vectors(components.loc) - components.as_vectors(x)[..., None, :]
            gradient = einsum(
                "...kij,...kj->...i", precision, responsibilities[..., None] * offsets
            )
            inverse_tril = invert_lower(
                cholesky((add_axes(responsibilities, 2) * precision).sum(-3))
            )
            return x + components._as_events(
                einsum("...ki,...kj,...j->...i", inverse_tril, inverse_tril, gradient)
            )

        peaks = lax.fori_loop(0, _STEP_COUNT, mean_shift_step, starts)
    elif ndim:
        raise components._make_not_implemented_error("search for the mode of a mixture")
    else:

        def pattern_search_step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            x, radius = state
            step = jnp.ceil(radius) if components.is_discrete else radius
            candidates = jnp.stack([x, x - step, x + step])
            best = evaluate_mixture(candidates)[0].argmax(0)
            return jnp.take_along_axis(candidates, best[None], 0)[0], jnp.where(
                best == 0, radius / 2, radius
            )

        radius = jnp.broadcast_to(jnp.ptp(starts, 0) / 4, starts.shape)
        peaks = lax.fori_loop(
            0, _STEP_COUNT, pattern_search_step, jax.tree.map(lax.stop_gradient, (starts, radius))
        )[0]
    best = add_axes(evaluate_mixture(peaks)[0].argmax(0)[None], ndim)
    return jnp.take_along_axis(peaks, best, 0)[0]
