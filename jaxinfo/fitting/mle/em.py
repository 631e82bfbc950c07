"""Expectation-maximization, for families whose weighted estimate has a closed form."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Data, RowWeights, Scalar, add_axes, matmul, select_tree
from jaxinfo._core.numerics.moments import get_min_relative_scale
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.pytrees.record import static
from jaxinfo._kernels.gaussian.api import EMStatistics, compute_em_statistics
from jaxinfo._kernels.gaussian.triangular import diagonal, identity_like
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform
from jaxinfo._kernels.special.mixing import split_weights
from jaxinfo._solver.problem import Iterate, Solver, Tolerances, estimate_rounding
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution, diagonal_matrix
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.fitting.data.incomplete import PartiallyObserved
from jaxinfo.fitting.data.model import build_mixture, get_mixing_probs, with_fixed
from jaxinfo.fitting.likelihood import Likelihood
from jaxinfo.fitting.mle.em_acceleration import (
    Memory,
    apply_inverse_hessian,
    create_memory,
    record_pair,
)
from jaxinfo.fitting.mle.floor import compute_floor_penalty

PerComponent = Float[Array, " components"]
Step = Float[Array, "components size"]  # in the weight, the mean and the covariance

_MAX_EM_STEPS = 300
_MAX_FINAL_GAP = 1e-8  # above it, descent continues from the result of EM
_MAX_SMALL_ROWS = 1 << 15
_PARAMETER_TOLERANCE = 0.005  # the distance to the optimum, in standard errors (root mean square)
# Bounds the squared norm of each component's EM step and of its extrapolation, so that their sum
# leaves the covariance positive definite.
_MAX_SQUARED_STEP = 0.1


def estimate_mixture(
    template: Distribution,
    data: Data,
    weights: RowWeights,
    get_responsibilities: Callable[[Array], Array],
    component_inputs: Array,
) -> Mixture:
    """Estimate component k from the responsibilities `get_responsibilities(component_inputs[k])`.

    An empty component has no estimate, and a NaN would propagate even at weight 0, so it is
    estimated from all rows.
    """

    def estimate(x: Array) -> tuple[Scalar, Distribution]:
        total = (row_weights := get_responsibilities(x) * weights).sum()
        row_weights = jnp.where(total > 0, row_weights / jnp.where(total > 0, total, 1), weights)
        return total, fit_hooks.estimate(template, data, row_weights)

    return build_mixture(*lax.map(estimate, component_inputs))


class EM(Solver):
    """For a mixture of any family with an exact estimate. It does not estimate the gap."""

    template: Distribution
    fixed: dict[str, Array]
    is_smooth: bool = static()

    @property
    def fallback_step(self) -> int | None:
        return _MAX_EM_STEPS if self.is_smooth else None

    def get_tolerances(self, problem: Likelihood, dtype: np.dtype) -> Tolerances:
        return Tolerances(0, acceptable_gap=0 if self.is_smooth else np.inf)

    def step(self, problem: Likelihood, state: Mixture) -> tuple[Iterate, Mixture]:
        data, weights = problem.sample.rows, problem.sample.weights
        log_probs, responsibilities = state.expectation_step(data)
        loss = compute_floor_penalty(state) - weighted_sum(log_probs, weights)
        next_state = estimate_mixture(
            self.template, data, weights, lambda fraction: fraction, responsibilities.T
        )
        return Iterate(state, loss, jnp.ones_like(loss)), with_fixed(next_state, self.fixed)


class Shrinkage(NamedTuple):
    """Each covariance is averaged with `target` at weight `weight`, and `floor` is added."""

    target: Float[Array, "dim dim"]
    weight: Scalar
    floor: Float[Array, "dim dim"]

    def apply(self, whitening: WhiteningTransform, scatter: Array, totals: PerComponent) -> Array:
        assert whitening.whitener is not None
        fraction = add_axes(self.weight / (totals + self.weight), 2)
        added = matmul(
            matmul(whitening.whitener, fraction * self.target + self.floor), whitening.whitener.mT
        )
        return (1 - fraction) * scatter + added

    def compute_penalty(self, whitening: WhiteningTransform, probs: PerComponent) -> Scalar:
        """Return the penalty under which `apply` is the maximization step."""
        assert whitening.whitener is not None
        added = self.weight * self.target + add_axes(probs, 2) * self.floor
        trace = (matmul(whitening.whitener, added) * whitening.whitener).sum((1, 2))
        return jnp.where(probs > 0, trace / 2 - self.weight * whitening.log_peak, 0).sum()


class _Update(NamedTuple):
    """A mixture and its EM update, in the whitened coordinates of each component."""

    mixture: Mixture
    totals: PerComponent
    shift: Float[Array, "components dim"]
    scatter: Float[Array, "components *matrix"]


class _Expectation(NamedTuple):
    loss: Scalar
    objective: Scalar  # the loss plus the penalty of any shrinkage
    update: _Update
    step: Step  # the update, scaled so that the Fisher information of a component is 1


class _State(NamedTuple):
    params: Distribution
    memory: Memory | None  # None for a single Gaussian, as are the others
    fallback: _Update | None  # from the last accepted iterate
    max_objective: Scalar | None  # above it, `params` is rejected


class GaussianEM(Solver):
    """EM for one Gaussian or a mixture, with one pass over the data per step.

    Each component accumulates its moments in its whitened coordinates, where they are near 0 and
    the identity. That avoids cancellation, regardless of the condition number of the covariance.
    Near an optimum, where EM converges slowly, L-BFGS extrapolates a mixture's steps.
    """

    shrinkage: Shrinkage | None = None
    is_mixture: bool = static(default=True)

    @property
    def fallback_step(self) -> int | None:
        # One Gaussian iterates only over missing cells, and its steps are not extrapolated.
        return None if self.is_mixture else _MAX_EM_STEPS

    def get_tolerances(self, problem: Likelihood, dtype: np.dtype) -> Tolerances:
        tolerances = problem.get_tolerances(dtype)
        if not self.is_mixture:  # EM's steps are short far from the optimum too
            return tolerances._replace(acceptable_gap=_MAX_FINAL_GAP)
        if not _is_large_float32_sample(problem):
            return tolerances
        row_count = jnp.maximum(problem.sample.total_weight, len(problem.sample.weights))
        return tolerances._replace(final_gap=_PARAMETER_TOLERANCE**2 / 2 / row_count)

    def init(self, problem: Likelihood, params: Distribution) -> _State:
        if not isinstance(params, Mixture):
            return _State(params, None, None, None)
        components: Any = params.components
        shift = jnp.zeros_like(components.as_vectors(components.loc))
        is_full = isinstance(components, MultivariateNormal)
        scatter = diagonal_matrix(shift) if is_full else shift
        memory = create_memory(len(shift) + shift.size + scatter.size, shift.dtype)
        fallback = _Update(params, shift[:, 0], shift, scatter)
        return _State(params, memory, fallback, jnp.full((), jnp.inf, shift.dtype))

    def step(self, problem: Likelihood, state: _State) -> tuple[Iterate, _State]:
        current = state.params
        if isinstance(current, Mixture):
            return self._step_mixture(problem, state)
        singleton = build_mixture(
            jnp.ones(1, current.float_type), current.broadcast_to((1,), False)
        )
        expectation = self._compute_expectation(problem, singleton)
        updated = _apply_update(expectation.update, jnp.zeros_like(expectation.step)).components
        single = current._replace(**{name: leaf[0] for name, leaf in updated.parameters.items()})
        gap = jnp.square(expectation.step).sum() / 2
        return Iterate(current, expectation.loss, gap), state._replace(params=single)

    def _step_mixture(self, problem: Likelihood, state: Any) -> tuple[Iterate, _State]:
        mixture = state.params
        loss, objective, update, step = self._compute_expectation(problem, mixture)
        roots = jnp.sqrt(get_mixing_probs(mixture))[:, None]
        em_step = (roots * step).ravel()
        is_rejected = objective > state.max_objective
        is_near = ~is_rejected & (jnp.square(step).sum(1).max() < _MAX_SQUARED_STEP)

        memory = record_pair(state.memory, em_step, is_near)
        extra = (apply_inverse_hessian(memory, em_step) - em_step).reshape(step.shape)
        extra /= jnp.where(roots > 0, roots, 1)
        squared_norm = jnp.square(extra).sum(1).max()
        is_extrapolated = is_near & jnp.isfinite(squared_norm)
        extra *= lax.rsqrt(jnp.maximum(squared_norm / _MAX_SQUARED_STEP, 1))
        extra = jnp.where(is_extrapolated, extra, 0)
        full_step = em_step + (roots * extra).ravel()
        memory = memory._replace(last_step=jnp.where(is_near, full_step, 0))
        next_params = _apply_update(select_tree(is_rejected, state.fallback, update), extra)

        max_objective = jnp.where(
            is_extrapolated, objective + estimate_rounding(objective), jnp.inf
        )
        gap = jnp.maximum(matmul(em_step, full_step), matmul(em_step, em_step)) / 2
        gap /= em_step.size if _is_large_float32_sample(problem) else 1
        next_state = _State(_keep_copies_equal(mixture, next_params), memory, update, max_objective)
        return Iterate(mixture, loss, gap), next_state

    def _compute_expectation(self, problem: Likelihood, mixture: Mixture) -> _Expectation:
        components = mixture.components
        assert isinstance(components, Gaussian)
        whitening = components.get_whitening_transform()
        data, weights = problem.sample.rows, problem.sample.weights
        rows = (
            data.as_vectors()
            if isinstance(data, PartiallyObserved)
            else components.as_vectors(data)
        )
        sums = compute_em_statistics(whitening, split_weights(mixture.mixing.rows), rows, weights)
        log_likelihood, totals, shift, second = _average_moments(whitening, sums)
        scatter = components.pool_scatter(_compute_scatter(whitening, shift, second))
        probs = get_mixing_probs(mixture)
        loss = objective = compute_floor_penalty(mixture) - log_likelihood
        if self.shrinkage is not None:
            scatter = self.shrinkage.apply(whitening, scatter, totals)
            objective += self.shrinkage.compute_penalty(whitening, probs)
        excess = scatter - (1 if whitening.whitener is None else identity_like(scatter))
        excess = excess.reshape(len(shift), -1)
        growth = jnp.where(probs > 0, totals / jnp.where(probs > 0, probs, 1) - 1, 0)
        step = jnp.concatenate([growth[:, None], shift, excess / math.sqrt(2)], 1)
        return _Expectation(loss, objective, _Update(mixture, totals, shift, scatter), step)


def _is_large_float32_sample(problem: Likelihood) -> bool:
    """If so, a mixture's gap is per parameter, and `_PARAMETER_TOLERANCE` ends the run."""
    weights = problem.sample.weights
    return len(weights) > _MAX_SMALL_ROWS and weights.dtype.itemsize < 8


def _apply_update(update: _Update, extra: Step) -> Mixture:
    """Take EM's step, plus `extra`."""
    components: Any = update.mixture.components
    growth, shift, excess = jnp.split(extra, [1, 1 + components.dim], 1)
    scatter = update.scatter + math.sqrt(2) * excess.reshape(update.scatter.shape)
    updated = components.with_scatter(components.unwhiten(update.shift + shift), scatter)
    return build_mixture(update.totals + get_mixing_probs(update.mixture) * growth[:, 0], updated)


def _keep_copies_equal(old: Mixture, new: Mixture) -> Mixture:
    """Copies of the first component represent a smaller mixture. Rounding would separate them."""
    is_copy = (table := tabulate_components(old)) == table[0]
    sources = jnp.where(is_copy.all(1), 0, jnp.arange(len(table)))
    return jax.tree.map(lambda x: x[sources], new)


def tabulate_components(d: Distribution) -> Float[Array, "components size"]:
    """Return a row of all the leaves of each component."""
    return jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(d)], 1)


def _average_moments(whitening: WhiteningTransform, sums: EMStatistics) -> EMStatistics:
    """Divide each component's moments by its total weight."""
    log_likelihood, totals, first, second = sums
    # An empty component keeps its parameters.
    is_empty = totals[:, None] < 1e-30
    mass = jnp.where(is_empty, 1, totals[:, None])
    if whitening.whitener is None:
        second = jnp.where(is_empty, 1, second / mass)
    else:
        identity = jnp.eye(first.shape[-1], dtype=first.dtype)
        second = jnp.where(is_empty[..., None], identity, second / mass[..., None])
    return EMStatistics(log_likelihood, totals, first / mass, second)


def _compute_scatter(whitening: WhiteningTransform, shift: Array, second: Array) -> Array:
    """Return the next covariance, in the current whitened coordinates."""
    floor, eps = get_min_relative_scale(shift.dtype), jnp.finfo(shift.dtype).eps
    if whitening.whitener is None:
        return jnp.maximum(second - shift**2, 4 * eps * second) + (floor / whitening.scale) ** 2
    dim = shift.shape[-1]
    floored = floor * whitening.whitener
    scatter = second - shift[..., None] * shift[..., None, :] + matmul(floored, floored.mT)
    distance = jnp.square(scatter - identity_like(scatter)).sum((-2, -1))
    # Far from the identity, rounding could leave the scatter indefinite. This margin covers it,
    # and vanishes at the optimum.
    margin = 16 * dim * eps * jnp.minimum(distance, 1)[:, None] * (diagonal(scatter) + shift**2)
    return scatter + diagonal_matrix(margin)
