"""The maximum-entropy distribution with given moments."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import (
    Numbers,
    Scalar,
    as_float,
    compute_dtype,
    is_traced,
    matmul,
    read_numbers,
)
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.constraints import finite
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.curvature import Vector, compute_column_norms, compute_whitening
from jaxinfo._solver.loop import minimize
from jaxinfo._solver.preconditioning import MeasuredProblem, Preconditioner
from jaxinfo._solver.problem import Index, Solution, Status, read_options, select_status
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.fitting.result import FitResult, warn_unless_converged


class _Dual(MeasuredProblem):
    """The dual objective log Σ exp(deviations·λ), whose minimum is the maximum entropy."""

    deviations: Float[Array, "outcomes moments"]  # features minus moments, scaled to at most 1
    tolerance: Vector  # the rounding error of each moment, in the same units

    def start(self, index: Index) -> Vector:
        return jnp.zeros_like(self.tolerance)

    def is_valid(self) -> Bool[Array, ""]:
        return jnp.isfinite(self.deviations).all()

    def loss(self, params: Vector) -> Scalar:
        # The second term tolerates moments that are infeasible only by rounding. Entropy is
        # nonnegative, so a dual of −1 already proves infeasibility.
        dual = jax.nn.logsumexp(matmul(self.deviations, params))
        return jnp.maximum(dual + jnp.sqrt(1e-12 + jnp.square(self.tolerance * params).sum()), -1)

    def compute_preconditioner(self, params: Vector) -> Preconditioner:
        probs = jax.nn.softmax(matmul(self.deviations, params))
        mean = matmul(probs, self.deviations)
        # The moment residual is an extra row, so that a near point mass still gets finite steps.
        root = jnp.sqrt(probs)[:, None] * (self.deviations - mean)
        magnitudes = compute_column_norms(jnp.concatenate([root, mean[None], self.tolerance[None]]))
        min_singular_value = (4 * float(jnp.finfo(params.dtype).eps)) ** 0.5
        return Preconditioner.of(
            params, compute_whitening(root / magnitudes, min_singular_value) / magnitudes[:, None]
        )

    def diagnose(self, solution: Solution) -> tuple[Index, None]:
        """Accept an optimum at infinity: it lies on the boundary of the feasible set."""
        probs = jax.nn.softmax(matmul(self.deviations, solution.params))
        std = jnp.sqrt(matmul(probs, jnp.square(self.deviations)))
        is_violated = (
            jnp.abs(matmul(probs, self.deviations)) > 1e-2 * std + 4 * self.tolerance
        ).any()
        status = solution.status
        status = select_status(
            is_violated & (status == Status.CONVERGED.value), Status.STALLED, status
        )
        return select_status(solution.loss < -1e-4, Status.INFEASIBLE, status), None


@with_automatic_axes
@defer_checks
def maximum_entropy(
    features: Numbers, moments: Numbers, *, max_steps: int | None = None
) -> FitResult:
    """Find the maximum-entropy `Categorical` under which E[features] = moments.

    It has the form p ∝ exp(features·λ).

    Args:
        features: of shape `(outcomes, k)`, or `(outcomes,)` for one.
        moments: of shape `(k,)`.
        max_steps: by default 1,000.

    Returns:
        A `FitResult` whose `loss` is the entropy. Under a trace, infeasible moments give NaN and
        `Status.INFEASIBLE`.

    Raises:
        ValueError: If no distribution has these moments, or the shapes do not match.

    Example:
        >>> print(ji.maximum_entropy([1, 2, 3, 4, 5, 6], 4.5).distribution.probs)
        [0.0544 0.0788 0.1142 0.1654 0.2398 0.3475]
    """
    dtype = compute_dtype(features, moments)
    table, expected = as_float(features, "features", dtype), as_float(moments, "moments", dtype)
    if (
        table.ndim not in (1, 2)
        or not table.size
        or expected.ndim > 1
        or expected.size != table.size // len(table)
    ):
        raise ValueError(
            f"`features` must have shape (outcomes, k) and `moments` (k,), not {table.shape} and "
            f"{expected.shape}."
        )
    check_labels({"features": features, "moments": moments}, {"features": 1, "moments": 0})
    finite.check(table, "features", features)
    finite.check(expected, "moments", moments)
    uncast = read_numbers(features, "features"), read_numbers(moments, "moments")
    if is_traced(uncast):
        deviations, is_exact = table.reshape(len(table), -1) - expected.reshape(1, -1), False
    else:  # subtract before the cast, which would round away small deviations from a large mean
        features64, moments64 = (np.asarray(x, np.float64) for x in uncast)
        deviations = as_float(features64.reshape(len(table), -1) - moments64, "features")
        is_exact = uncast[1].dtype.kind in "iu" or uncast[1].dtype.itemsize > dtype.itemsize
    dual = _build_dual(deviations.astype(dtype), expected, is_exact)
    result = _build_result(dual, minimize(dual, read_options(max_steps)))
    if not is_traced(result) and int(result.status) == Status.INFEASIBLE:
        raise ValueError(
            f"`moments` are infeasible. {result.message} They must be an average of the rows of "
            "`features`."
        )
    return warn_unless_converged(result)


@compiled(fast_compile=True)
def _build_dual(deviations: Array, moments: Array, is_exact: bool) -> _Dual:
    magnitudes, moments = jax.lax.stop_gradient(
        (jnp.abs(deviations), jnp.abs(moments).astype(deviations.dtype))
    )
    eps, max_magnitude = 4 * jnp.finfo(magnitudes.dtype).eps, magnitudes.max(0)
    nearest = jnp.where(magnitudes > eps * moments, magnitudes, jnp.inf).min(0)
    tolerance = eps * jnp.where(is_exact, jnp.minimum(moments, nearest), moments)
    is_satisfied = max_magnitude <= tolerance
    max_magnitude = jnp.where(is_satisfied, 1, max_magnitude)
    return _Dual(jnp.where(is_satisfied, 0, deviations / max_magnitude), tolerance / max_magnitude)


@compiled(fast_compile=True)
def _build_result(dual: _Dual, solution: Solution) -> FitResult:
    status, history = solution.status, solution.pad_history()
    is_valid = (status != Status.INFEASIBLE.value) & (status != Status.INVALID_INPUT.value)
    logits = jax.nn.log_softmax(matmul(dual.deviations, solution.params))
    d = Categorical.unchecked(logits=mask_invalid(logits, is_valid))
    return FitResult(d, d.unchecked_entropy(), solution.steps, history, status)
