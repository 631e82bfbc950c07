"""The local coordinates in which a distribution is optimized."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import Scalar
from jaxinfo._solver.curvature import Loss, Vector, compute_sketch
from jaxinfo._solver.preconditioning import (
    MeasuredProblem,
    ObservedInformation,
    Preconditioner,
    RowSketches,
    measure_observed_information,
)
from jaxinfo._solver.problem import (
    MAX_ROUNDING_GAP,
    TRUSTED_RADIUS,
    CoordinateSystem,
    Index,
    Solution,
)
from jaxinfo._solver.scoring import Expansion, Quadratic
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.data.model import count_parameters, unwrap_distribution
from jaxinfo.fitting.regression.layout import Names

_LIMIT_RADIUS = 1e-2


class DistributionProblem(MeasuredProblem):
    """A problem whose parameters are a distribution.

    A built-in family scales its steps by the Fisher information, so its coordinates are just the
    distribution. Any other family's steps are whitened by the rows' scores and by the Hessian.
    """

    @property
    def template(self) -> Distribution:
        """A template distribution of the family."""
        raise NotImplementedError

    @property
    def is_measured(self) -> bool:
        return not fit_hooks.has_scaled_steps(unwrap_distribution(self.template))

    @property
    def fixed_names(self) -> Collection[str]:
        """The names of the leaves that are not fitted."""
        return ()

    def displace(self, center: Distribution, step: PyTree) -> Distribution:
        return fit_hooks.displaced(center, step)

    def compute_prior_root(
        self, displace: Callable[[Vector], Distribution], origin: Vector
    ) -> Array:
        """Return the square root of the prior's curvature, which can identify parameters."""
        return jnp.zeros_like(origin, shape=(0, len(origin)))

    def evaluate_rows(self, center: Distribution, step: Vector) -> tuple[Scalar, Array, Array]:
        """Return the loss after `step`, log-probabilities of samples of `center`, and weights.

        They need only be accurate to second order in `step`.
        """
        raise NotImplementedError

    def make_displacement(
        self, center: Distribution
    ) -> tuple[Callable[[Vector], Distribution], Vector]:
        """Return the function from a flat step to the displaced distribution, and a step of 0."""
        flat, unravel = ravel_pytree(center.unconstrain())
        return lambda vector: self.displace(center, unravel(vector)), jnp.zeros_like(flat)

    def get_local_loss(self, center: Distribution) -> tuple[Loss, Vector]:
        displace, origin = self.make_displacement(center)
        return lambda vector: self.loss(displace(vector)), origin

    def compute_preconditioner(self, params: Distribution) -> Preconditioner:
        observed, coordinates = _measure_information(self, params, allows_kinks=True)
        return coordinates._replace(
            shrinks=coordinates.shrinks * observed.whitened.initial_step_length
        )

    def apply_displacement(self, center: Distribution, displacement: Vector) -> Distribution:
        return self.make_displacement(center)[0](displacement)

    @property
    def coordinate_system(self) -> CoordinateSystem:
        return super().coordinate_system if self.is_measured else _FamilyCoordinates(self)

    def diagnose(self, solution: Solution) -> tuple[Index, PyTree]:
        if not self.is_measured:
            return solution.status, None
        if isinstance(solution.coordinates, Preconditioner):
            return super().diagnose(solution)
        # A closed form or EM computes no preconditioner.
        size = sum(x.size for x in jax.tree.leaves(solution.params.unconstrain()))
        return solution.status, jnp.zeros(size, bool)


class _FamilyCoordinates(CoordinateSystem):
    """The steps that a built-in family scales by its Fisher information."""

    problem: DistributionProblem

    def get_origin(self, coordinates: Distribution) -> PyTree:
        return jax.tree.map(jnp.zeros_like, coordinates.unconstrain())

    def move(self, coordinates: Distribution, step: PyTree) -> Distribution:
        return self.problem.displace(coordinates, step)

    def is_stale(self, step: PyTree, age: Index, gap: Scalar) -> Bool[Array, ""]:
        leaves, location = jax.tree.leaves_with_path(step), jax.tree_util.DictKey("loc")
        shape = [x for path, x in leaves if path[-1] != location]  # a location changes no curvature
        return jnp.abs(ravel_pytree(shape)[0]).max(initial=0) > TRUSTED_RADIUS


class DistributionExpansion(Expansion):
    """The observed information, in the family's own steps."""

    problem: DistributionProblem

    def expand(self, params: Distribution, summary: Any) -> Quadratic:
        observed, coordinates = _measure_information(self.problem, params, allows_kinks=False)
        loss, gradient, whitened, column_norms, *_ = observed
        return Quadratic(loss, gradient, coordinates, column_norms, is_concave=whitened.is_concave)

    def apply_step(self, quadratic: Quadratic, displacement: Vector) -> Distribution:
        return self.problem.apply_displacement(quadratic.coordinates.center, displacement)


def _measure_information(
    problem: DistributionProblem, params: Distribution, allows_kinks: bool
) -> tuple[ObservedInformation, Preconditioner]:
    displace, origin = problem.make_displacement(params)

    def objective(vector: Vector) -> tuple[Scalar, RowSketches]:
        loss, log_probs, weights = problem.evaluate_rows(params, vector)
        rows = jnp.where(weights > 0, log_probs, 0)
        scores = compute_sketch(rows * jnp.sqrt(weights), len(origin))
        return loss, RowSketches(scores, (rows * weights).sum())

    def flag_free_leaf(path: Any, x: Array) -> Array:
        return jnp.full(x.shape, {"mixing", *problem.fixed_names}.isdisjoint(k.key for k in path))

    element_count = len(origin) * max(np.size(x) for x in jax.tree.leaves(problem))
    observed = measure_observed_information(
        objective, origin, problem.compute_prior_root(displace, origin), element_count, allows_kinks
    )
    flat, whitened = observed.flat, observed.whitened
    redundant_count = len(origin) - count_parameters(params, problem.fixed_names)
    is_free = ravel_pytree(jax.tree.map_with_path(flag_free_leaf, params.unconstrain()))[0]
    noise = jnp.square(compute_resolution(displace, origin) * observed.column_norms).sum()
    if allows_kinks:  # at a kink the scores have a direction that the Hessian lacks
        kink_gap = MAX_ROUNDING_GAP * jnp.maximum(jnp.abs(observed.loss), problem.loss_unit)
        noise = jnp.where(whitened.floored > flat.null_count, kink_gap, noise)
    return observed, Preconditioner.of(params, whitened.basis)._replace(
        is_flat=flat.is_flat,
        is_unidentified=flat.is_flat & is_free & (flat.null_count > redundant_count),
        may_be_unbounded=observed.is_saturated & ~find_limits(problem, params),
        noise=noise,
    )


def compute_resolution(displace: Callable[[Vector], Distribution], origin: Vector) -> Vector:
    """Return each coordinate's step that changes the most sensitive leaf by its rounding error."""

    def flatten(vector: Vector) -> tuple[Array, Array]:
        return (leaves := ravel_pytree(displace(vector))[0]), leaves

    jacobian, leaves = jax.jacfwd(flatten, has_aux=True)(origin)
    steps = jnp.abs(jnp.finfo(origin.dtype).eps * leaves[:, None] / jacobian)
    steps = jnp.where(jnp.isfinite(steps), steps, jnp.inf).min(0)
    return jnp.where(steps < 1, steps, 0)


def find_limits(problem: DistributionProblem, d: Distribution) -> Bool[Array, " size"]:
    """Return the parameters that are at a limit of the family, such as infinite `df`.

    A family's steps fold at such a limit, so opposite steps move the parameter the same way.
    """
    displace, origin = problem.make_displacement(d)
    identity = jnp.eye(len(origin), dtype=origin.dtype)
    steps = _LIMIT_RADIUS * jnp.concatenate([identity, -identity])
    displaced = jax.vmap(lambda step: ravel_pytree(displace(step).unconstrain())[0])(steps)
    forward, backward = map(jnp.diag, jnp.split(displaced - ravel_pytree(d.unconstrain())[0], 2))
    return (forward * backward > 0) & (jnp.minimum(jnp.abs(forward), jnp.abs(backward)) > 0.1)


def get_leaf_names(d: Distribution) -> Names:
    leaves = jax.tree.leaves_with_path(d.unconstrain())
    return tuple((jax.tree_util.keystr(p, simple=True, separator="."), x.shape) for p, x in leaves)
