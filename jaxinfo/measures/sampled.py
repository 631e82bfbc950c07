"""KL from the log-probabilities of existing samples."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Numbers, compute_dtype
from jaxinfo._core.checks import broadcast_batches, mask_invalid
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.derivatives import Linearization, define_jvps
from jaxinfo._core.numerics.special import expm1mx
from jaxinfo._core.tables.labels import check_broadcast_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base

PerSample = Float[Array, "*#samples"]

_log_prob_constraint = Constraint("finite or −inf", lambda x: x == jnp.inf)


@defer_checks
def sampled_kl(log_p: Numbers, log_q: Numbers, *, base: Numbers | None = None) -> PerSample:
    """eᵈ − 1 − d with d = log q − log p ("k3"), for each sample from p, with no cancellation.

    It is non-negative, and its mean estimates KL(p‖q) if p's support includes q's. The gradient
    treats the samples as constants, as in GRPO. Where both are −inf, the sample is padding and
    gives 0. Where eᵈ overflows, the value is inf and the gradient is near the largest float.

    Args:
        log_p: the log-probability of each sample under the distribution that generated it.
        log_q: the log-probability of the same samples under the other distribution.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of the broadcast shape of `log_p` and `log_q`.

    Raises:
        ValueError: if a value is +inf, or the shapes would pair every sample with every other.

    Example:
        >>> print(f"{ji.sampled_kl(-0.5, -0.5 + 2**-14):.3e}")
        1.863e-09
    """
    arguments = {"log_p": log_p, "log_q": log_q}
    check_broadcast_labels(arguments)
    a, b = (
        _log_prob_constraint.read(x, name, compute_dtype(arguments))
        for name, x in arguments.items()
    )
    shape = broadcast_batches(log_p=a.shape, log_q=b.shape)
    if a.ndim != b.ndim and math.prod(shape) not in (a.size, b.size, 0):
        raise ValueError(
            f"`log_p` has shape {a.shape} and `log_q` {b.shape}, which would pair every sample "
            "with every other. Drop the axis of size 1."
        )
    return convert_log_base(_k3(a, b), base)


@compiled()
def _k3(log_p: PerSample, log_q: PerSample) -> PerSample:
    dtype = compute_dtype(log_p, log_q)
    a, b = log_p.astype(dtype), log_q.astype(dtype)
    d = mask_invalid(b - a, (a < jnp.inf) & (b < jnp.inf))
    is_padding = (a == -jnp.inf) & (b == -jnp.inf)
    return _saturating_expm1mx(jnp.where(is_padding, 0, d))


@define_jvps
def _saturating_expm1mx(d: PerSample) -> Linearization:
    """Past overflow the derivative stays finite, so that a weight of 0 still masks it."""
    max_log = math.log(jnp.finfo(d.dtype).max)
    is_infinite = (d == -jnp.inf) | (d > max_log)
    value = jnp.where(is_infinite, jnp.inf, expm1mx(jnp.where(is_infinite, 0, d)))
    return value, (lambda dot: jnp.expm1(jnp.where(d > max_log, max_log - 1, d)) * dot,)
