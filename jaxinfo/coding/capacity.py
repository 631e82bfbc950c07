"""The capacity of a discrete memoryless channel."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Numbers, Scalar, as_float, is_traced, matmul, upcast_half
from jaxinfo._core.checks import mask_invalid, warn_unconverged
from jaxinfo._core.constraints import simplex
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled, preserve_jvp_rules
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.categorical import CategoricalParams, kl_divergence
from jaxinfo._solver.loop import minimize
from jaxinfo._solver.problem import (
    Index,
    Iterate,
    Options,
    Problem,
    Solution,
    Solver,
    Status,
    Tolerances,
    check_max_steps,
    select_status,
)

Channel = Float[Array, "inputs outputs"]
PerInput = Float[Array, " inputs"]
_State = tuple[PerInput, Scalar]  # the input probabilities, and the next accelerated step size


class Capacity(NamedTuple):
    """The result of `channel_capacity`. The capacity lies between `value` and `upper`.

    Attributes:
        value: the mutual information that `inputs` achieves.
        upper: maxₓ KL(channel[x]‖outputs), which no distribution of inputs can exceed.
        inputs: the probability of each input.
        converged: whether `value` is within 0.01% of `upper`.
    """

    value: Float[Array, "*batch"]
    upper: Float[Array, "*batch"]
    inputs: Float[Array, "*batch inputs"]
    converged: Bool[Array, "*batch"]


@with_automatic_axes
@defer_checks
def channel_capacity(
    channel: Numbers, *, base: Numbers | None = None, max_steps: int = 10_000
) -> Capacity:
    """The largest I(X; Y) over the distributions of X, by Blahut and Arimoto's iteration.

    Args:
        channel: P(y | x), of shape `(*batch, inputs, outputs)`. Each row sums to 1.
        base: the base of the logarithm; 2 gives bits.
        max_steps: the maximum number of iterations. An eager call warns if it has not converged.

    Returns:
        The `Capacity`, with bounds and the optimal input distribution.

    Raises:
        ValueError: if `channel` is not a matrix whose rows are probabilities.

    Example:
        >>> erasure = [[0.75, 0.25, 0], [0, 0.25, 0.75]]
        >>> print(f"{ji.coding.channel_capacity(erasure, base=2).value:.2f}")
        0.75
    """
    table = as_float(channel, "channel")
    if table.ndim < 2 or not table.size:
        raise ValueError(f"`channel` must have shape (inputs, outputs), not {table.shape}.")
    _row_constraint.check(table, "channel", channel)
    result = _channel_capacity(table, check_max_steps(max_steps))
    if not is_traced(result) and (~result.converged & ~jnp.isnan(result.value)).any():
        message = (
            "The capacity is known only to lie between `value` and `upper`. Increase `max_steps`."
        )
        warn_unconverged(message)
    return result._replace(
        value=convert_log_base(result.value, base), upper=convert_log_base(result.upper, base)
    )


_row_constraint = replace(
    simplex, advice="Each row is P(output | input): transpose, or use `normalize`."
)


def _compute_divergences(channel: Channel, inputs: PerInput) -> PerInput:
    outputs = CategoricalParams(matmul(inputs, channel), are_probs=True)
    return kl_divergence(CategoricalParams(channel, are_probs=True), outputs)


class _BlahutArimoto(Solver):
    """Each iteration tries an accelerated step, and falls back to the monotone classical step."""

    def get_tolerances(self, problem: Problem, dtype: np.dtype) -> Tolerances:
        return Tolerances(
            1e-13 if dtype.itemsize == 8 else 5e-7, max_settled_steps=200, max_stalled_steps=5000
        )

    def init(self, problem: Problem, params: PerInput) -> _State:
        return params, jnp.full_like(params[0], 2)

    def step(self, problem: "_CapacityProblem", state: _State) -> tuple[Iterate, _State]:
        inputs, step_size = state
        divergences = _compute_divergences(problem.channel, inputs)
        value, upper = matmul(inputs, divergences), divergences.max()
        standard_step, accelerated_step = (
            jax.nn.softmax(jnp.log(inputs) + t * (divergences - upper)) for t in (1, step_size)
        )
        # No input may underflow to 0, which is a fixed point of the update.
        standard_step, accelerated_step = (
            jnp.maximum(x, 1e-25) for x in (standard_step, accelerated_step)
        )
        # Information is concave, so a positive derivative at the end of a step implies ascent.
        next_divergences = _compute_divergences(problem.channel, accelerated_step)
        is_increasing = (
            matmul(
                accelerated_step - inputs,
                next_divergences - matmul(accelerated_step, next_divergences),
            )
            > 0
        )
        next_state = (
            jnp.where(is_increasing, accelerated_step, standard_step),
            jnp.clip(step_size * jnp.where(is_increasing, 2, 0.25), 2, 1e15),
        )
        optimality_gap = jnp.where(upper > 0, (upper - value) / upper, 0 * upper)
        return Iterate(inputs, -value, optimality_gap), next_state


class _CapacityProblem(Problem):
    channel: Channel

    def start(self, index: Index) -> PerInput:
        return jnp.full_like(self.channel[:, 0], 1 / len(self.channel))

    def get_default_solver(self) -> Solver:
        return _BlahutArimoto()

    def diagnose(self, solution: Solution) -> tuple[Index, None]:
        return select_status(solution.gap < 1e-4, Status.CONVERGED, solution.status), None

    def attach_derivatives(self, optimum: PerInput) -> PerInput:
        """The optimum may lie on the boundary of the simplex, where the gradient is not 0."""
        return preserve_jvp_rules(_implicit_optimum)(lax.stop_gradient(optimum), self.channel)


@jax.custom_jvp
def _implicit_optimum(inputs: PerInput, channel: Channel) -> PerInput:
    """Return `inputs`, with the JVP that keeps p(x)·(KL(channel[x]‖outputs) − capacity) at 0."""
    return inputs


@_implicit_optimum.defjvp
def _(primals: tuple[PerInput, Channel], tangents: tuple[PerInput, Channel]) -> tuple[Array, Array]:
    inputs, channel = _implicit_optimum(*primals), primals[1]
    divergences, divergence_tangent = jax.jvp(
        lambda c: _compute_divergences(c, inputs), (channel,), tangents[1:]
    )
    # Scaled by √p, an input of probability 0 drops out and the system is symmetric.
    roots, outputs = jnp.sqrt(inputs), matmul(inputs[None], channel)
    scaled = roots[:, None] * (channel - outputs) / jnp.sqrt(jnp.where(outputs > 0, outputs, 1))
    system = matmul(scaled, scaled.T) + jnp.diag(divergences.max() - divergences)
    # `roots` is the null direction, which changes only the total. Regularize it against rounding.
    system += jnp.trace(system) / len(roots) * jnp.outer(roots, roots)
    right_hand_side = roots * (divergence_tangent - matmul(inputs, divergence_tangent))
    step = roots * matmul(jnp.linalg.pinv(system, hermitian=True), right_hand_side)
    return inputs, step - inputs * step.sum()


@compiled("max_steps")
def _channel_capacity(table: Float[Array, "*batch inputs outputs"], max_steps: int) -> Capacity:
    def solve_channel(channel: Channel) -> Capacity:
        is_valid = simplex.is_satisfied(channel).all()
        channel = upcast_half(channel) / upcast_half(channel).sum(-1, keepdims=True)
        solution = minimize(_CapacityProblem(channel), Options(max_steps))
        inputs = mask_invalid(solution.params, is_valid)
        divergences = _compute_divergences(channel, inputs)
        is_converged = (solution.status == Status.CONVERGED.value) | (divergences.max() < 1e-12)
        return Capacity(
            matmul(inputs, divergences), divergences.max(), inputs, is_converged & is_valid
        )

    result = lax.map(solve_channel, table.reshape(-1, *table.shape[-2:]))
    return jax.tree.map(lambda x: x.reshape(table.shape[:-2] + x.shape[1:]), result)
