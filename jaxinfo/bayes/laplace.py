"""Laplace's approximation of a posterior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import (
    Scalar,
    compute_dtype,
    is_nested_list,
    is_traced,
    matmul,
    upcast_half,
)
from jaxinfo._core.checks import warn_unconverged
from jaxinfo._core.constraints import finite
from jaxinfo._core.pytrees.unflatten import unflatten
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import TracedFunction, check_callable, trace_function
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.gaussian.triangular import cholesky, diagonal, invert_lower, triangularize
from jaxinfo._solver.curvature import Vector, compute_hessian, whiten_loss
from jaxinfo._solver.loop import minimize
from jaxinfo._solver.preconditioning import MeasuredProblem, Preconditioner
from jaxinfo._solver.problem import Index, Solution, Status, Tolerances, read_options
from jaxinfo.bayes.named_normal import NamedNormal
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.distributions.normal import Normal


class Approximation(NamedTuple):
    """An approximate posterior and log marginal likelihood, and whether a mode was found."""

    posterior: Normal | MultivariateNormal
    log_evidence: Scalar
    converged: Bool[Array, ""]

    @property
    def mode(self) -> PyTree:
        """The most probable point, with the structure of `start`."""
        d = self.posterior
        return d.unflatten(d.loc) if isinstance(d, NamedNormal) else d.loc


class _ModeProblem(MeasuredProblem):
    log_joint: TracedFunction
    initial_point: Array

    def start(self, index: Index) -> Vector:
        return self.initial_point.ravel()

    def get_tolerances(self, dtype: np.dtype) -> Tolerances:
        # The loss is a sum over all rows, not a mean, so its rounding is larger.
        return super().get_tolerances(dtype)._replace(acceptable_gap=1e-3)

    def loss(self, params: Vector) -> Scalar:
        return -self.log_joint(params.reshape(self.initial_point.shape)).astype(params.dtype)

    def compute_preconditioner(self, params: Vector) -> Preconditioner:
        identity = jnp.eye(len(params), dtype=params.dtype)
        curvatures = jnp.abs(diagonal(compute_hessian(self.loss, params, identity)))
        basis = identity / jnp.sqrt(jnp.where(curvatures > 0, curvatures, 1))
        min_curvature = 8 * float(jnp.finfo(params.dtype).eps)
        result = whiten_loss(self.loss, params, basis, min_curvature)
        return Preconditioner.of(params, result.basis)._replace(
            shrinks=jnp.full_like(params, result.initial_step_length)
        )


@with_automatic_axes
def laplace(
    log_joint: Callable[[PyTree], Array], start: PyTree, *, max_steps: int | None = None
) -> Approximation:
    """The Gaussian at the mode m of `log_joint` whose precision is the curvature H there.

    The log evidence is log_joint(m) + ½·log det(2π·H⁻¹). Both are exact for a Gaussian posterior.

    Args:
        log_joint: log prior + log likelihood, of a point like `start`.
        start: where the search for the mode starts: a scalar, a vector, or a pytree of arrays
            such as a dict. The posterior is a `Normal`, a `MultivariateNormal` or a `NamedNormal`.
        max_steps: the maximum number of solver steps, by default 1,000.

    Returns:
        The `Approximation`. An eager call warns if it has not converged.

    Raises:
        ValueError: if `start` is empty or not finite, or `log_joint` does not return a scalar.

    Example:
        >>> result = ji.bayes.laplace(lambda x: -((x - 3) ** 2) / 8, 0.0)
        >>> print(f"{result.posterior.loc:.2f} {result.posterior.scale:.2f}")
        3.00 2.00
    """
    point, layout = _read_start(start)
    check_callable(log_joint, "log_joint")
    with jax.default_matmul_precision("highest"):
        program, value = trace_function(
            lambda x: log_joint(unflatten(x, **layout) if layout else x), point
        )
    if value.shape:
        raise ValueError(f"`log_joint` must return a scalar, not an array of shape {value.shape}.")
    problem = _ModeProblem(TracedFunction.from_trace(program, value), point)
    result = _make_approximation(problem, minimize(problem, read_options(max_steps)))
    if layout:
        result = result._replace(posterior=NamedNormal.of(result.posterior, **layout))
    if not is_traced(result) and not result.converged:
        message = (
            "No mode with a positive definite curvature was found. Check that `log_joint` is "
            "finite and smooth from `start` on, and that its prior is proper."
        )
        warn_unconverged(message)
    return result


def _is_array(node: Any) -> bool:
    """Return True for a list or tuple of numbers, which is read as one array."""
    return type(node) in (list, tuple) and (
        is_nested_list(node)
        or all(isinstance(x, int | float) or getattr(x, "ndim", 1) == 0 for x in node)
    )


def _read_start(start: PyTree) -> tuple[Array, dict[str, Any]]:
    """Return `start` as one array, and for a pytree the arguments of `unflatten`."""
    named, structure = jax.tree.flatten_with_path(start, is_leaf=_is_array)
    dtype, arrays = compute_dtype(start), []
    for path, value in named:
        name = f"start{jax.tree_util.keystr(path)}"
        arrays.append(upcast_half(finite.read(value, name, dtype)))
    if not sum(x.size for x in arrays):
        raise ValueError("`start` holds no numbers.")
    if not jax.tree_util.treedef_is_leaf(structure):
        layout = {"structure": structure, "shapes": tuple(x.shape for x in arrays)}
        return jnp.concatenate([x.ravel().astype(dtype) for x in arrays]), layout
    if arrays[0].ndim > 1:
        raise ValueError(
            f"`start` must be a scalar, a vector or a pytree, not of shape {arrays[0].shape}."
        )
    return arrays[0], {}


@compiled(fast_compile=True)
def _make_approximation(problem: _ModeProblem, solution: Solution) -> Approximation:
    mode = solution.params
    basis = solution.coordinates.basis
    curvature = cholesky(compute_hessian(problem.loss, mode, basis))
    root = matmul(basis, invert_lower(curvature).T)
    tril = triangularize(root)
    posterior = (
        MultivariateNormal(mode, scale_tril=tril)
        if problem.initial_point.ndim
        else Normal(mode[0], tril[0, 0])
    )
    log_evidence = -problem.loss(mode) - posterior.log_prob(posterior.loc)
    # In whitened coordinates, a smaller diagonal entry is the rounding error of a zero curvature.
    is_mode = (diagonal(curvature) > 0.01).all() & jnp.isfinite(log_evidence)
    return Approximation(
        posterior, log_evidence, is_mode & (solution.status == Status.CONVERGED.value)
    )
