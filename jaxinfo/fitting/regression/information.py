"""The information matrix of `fit_model`'s likelihood: expected if it is known, or else observed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxinfo._core.arrays import Scalar, add_axes, matmul
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._solver.curvature import (
    TallMatrix,
    Vector,
    compute_column_norms,
    compute_damping,
    compute_initial_step_length,
    compute_sketch,
    map_directions,
)
from jaxinfo._solver.identification import compute_penalty_root, find_null_space, remove_null_space
from jaxinfo._solver.orthants import find_orthant, project_onto_orthant
from jaxinfo._solver.preconditioning import (
    Preconditioner,
    RowSketches,
    measure_observed_information,
)
from jaxinfo._solver.scoring import Expansion, Quadratic
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.multinomial import Multinomial
from jaxinfo.fitting.likelihood import may_have_kinks
from jaxinfo.fitting.regression.fisher_roots import (
    compute_fisher_root,
    compute_scale_factor,
    has_fisher_root,
    linearize_log_probs,
)
from jaxinfo.fitting.regression.row_model import RowLikelihood, compute_row_log_probs

# The parameter count, and its product with the row count, from which BFGS updates save time.
_MIN_REUSED_SIZE, _MIN_REUSED_ELEMENTS = 8, 1 << 18


def _has_free_shift(d: Distribution) -> bool:
    return isinstance(d, Classes | Multinomial) and not isinstance(d, Bernoulli)


def _get_identifying_parameters(d: Any) -> PyTree:
    """Its unconstrained parameters, with logits normalized, since a common shift has no effect."""
    if _has_free_shift(d):
        return linearize_log_probs(d)
    parts = {k: x for k, x in d.parameters.items() if isinstance(x, Distribution)}
    return d.unconstrain() | {k: _get_identifying_parameters(x) for k, x in parts.items()}


class ConditionalInformation(Expansion):
    likelihood: RowLikelihood

    @property
    def is_expected(self) -> bool:
        return has_fisher_root(self.likelihood.prediction)

    @property
    def _element_count(self) -> int:
        """An estimate of the size of the activations of one pass over the rows."""
        likelihood = self.likelihood
        input_count = sum(x.size for x in jax.tree.leaves(likelihood.sample.rows))
        return max(input_count, len(likelihood.sample.weights) * len(likelihood.initial_params))

    @property
    def _tangent_count(self) -> int:
        """The number of predicted values: one for each target, or for each class of each."""
        return max(x.aval.size for x in self.likelihood.model.function.program.value.outvars)

    @property
    def is_worth_reusing(self) -> bool:
        """Whether the information is costly, and varies slowly since no scale is fitted."""
        likelihood, size = self.likelihood, len(self.likelihood.initial_params)
        return (
            self.is_expected
            and likelihood.prediction.is_discrete
            and size >= _MIN_REUSED_SIZE
            and size * len(likelihood.sample.weights) >= _MIN_REUSED_ELEMENTS
            and not may_have_kinks(None, likelihood.log_prior)
        )

    def _sketch_rows(self, tree: PyTree, factors: Float[Array, " rows"]) -> Float[Array, " _"]:
        def sketch_leaf(x: Array) -> Array:
            if x.shape[:1] == factors.shape:
                x = jnp.where(
                    add_axes(factors > 0, x.ndim - 1), x * add_axes(factors, x.ndim - 1), 0
                )
            return compute_sketch(x, len(self.likelihood.initial_params))

        return jnp.concatenate([sketch_leaf(x) for x in jax.tree.leaves(tree)])

    def _map_directions(self, jvp: Callable[[Vector], PyTree], params: Vector) -> PyTree:
        with jax.default_matmul_precision("highest"):
            identity = jnp.eye(len(params), dtype=params.dtype)
            return map_directions(jvp, identity, self._element_count, self._tangent_count)

    def compute_designs(self, params: Vector) -> list[TallMatrix]:
        """The Jacobians of the predictions: with logits normalized, and as the model gives them."""
        is_active = self.likelihood.active_row_mask.astype(params.dtype)

        def predict(params: Vector) -> list[Array]:
            trees = self.likelihood.map_rows(
                lambda d, _: (_get_identifying_parameters(d), d.unconstrain()), params
            )
            return [self._sketch_rows(tree, is_active) for tree in trees]

        return self._map_directions(jax.linearize(predict, params)[1], params)

    def compute_prior_root(self, params: Vector) -> TallMatrix:
        if self.likelihood.log_prior is None:
            return jnp.zeros_like(params, shape=(0, len(params)))
        return compute_penalty_root(self.likelihood.penalty, params)

    def _compute_expected_root(self, params: Vector) -> tuple[TallMatrix, TallMatrix, Scalar]:
        """Return its rows for the locations and for the scales, and the geometric mean scale."""
        weights = self.likelihood.sample.weights

        def average(values: Array) -> Scalar:
            return weighted_sum(values.reshape(len(weights), -1).mean(1), weights)

        def compute_rows(params: Vector) -> tuple[list[Array], Scalar]:
            location, log_scale, dispersion = self.likelihood.map_rows(compute_fisher_root, params)
            rows = self._sketch_rows(location, jnp.sqrt(weights))
            if log_scale is None:
                return [rows, rows[:0]], jnp.ones((), rows.dtype)
            factor = compute_scale_factor(average(dispersion), self.likelihood.prediction)
            scale_rows = self._sketch_rows(factor * log_scale, jnp.sqrt(weights))
            return [rows, scale_rows], jnp.exp(average(log_scale))

        _, jvp, scale = jax.linearize(compute_rows, params, has_aux=True)
        return *self._map_directions(jvp, params), scale

    def _expand_expected(self, params: Vector, has_orthants: bool) -> Quadratic:
        likelihood, orthant = self.likelihood, None
        loss, gradient = self.compute_loss_and_gradient(params)
        location_rows, scale_rows, scale = self._compute_expected_root(params)
        root = jnp.concatenate([location_rows, scale_rows, self.compute_prior_root(params)])
        norms = compute_column_norms(root)
        has_information = root.any(0)
        # Units of 0 exempt a parameter from the running maximum: its norm follows the residuals.
        units = jnp.where(root[len(location_rows) :].any(0), 0, 1 / scale)
        root /= norms
        if has_orthants:
            data_gradient = gradient - jax.grad(likelihood.penalty)(params)
            gradient, orthant = find_orthant(likelihood.penalty, params, data_gradient)
            # A parameter that stays on its kink is decoupled from the others.
            is_fixed = orthant == 0
            root = jnp.concatenate([root * ~is_fixed, jnp.diag(is_fixed.astype(root.dtype))])
        null_space = find_null_space(root)
        coordinates = Preconditioner.of(params, remove_null_space(null_space, norms))._replace(
            is_flat=null_space.is_flat, may_be_unbounded=jnp.zeros_like(null_space.is_flat)
        )
        # The factorization reads a NaN as 0, so the gradient has to report it.
        gradient = jnp.where(jnp.isfinite(norms), gradient, jnp.nan)
        return Quadratic(loss, gradient, coordinates, norms * has_information, units, None, orthant)

    def _expand_observed(self, params: Vector, allows_kinks: bool) -> Quadratic:
        likelihood, weights = self.likelihood, self.likelihood.sample.weights

        def objective(params: Vector) -> tuple[Scalar, RowSketches]:
            log_probs, predictions = likelihood.map_rows(
                lambda d, y: (compute_row_log_probs(d, y), _get_identifying_parameters(d)), params
            )
            # Scores also vanish on rows that are fitted exactly, so the predictions give the rank.
            design = self._sketch_rows(predictions, likelihood.active_row_mask.astype(params.dtype))
            mean = weighted_sum(log_probs, weights)
            scores = self._sketch_rows(log_probs, jnp.sqrt(weights))
            return likelihood.penalty(params) - mean, RowSketches(scores, mean, design)

        loss, gradient, whitened, norms, null_space, is_saturated = measure_observed_information(
            objective, params, self.compute_prior_root(params), self._element_count, allows_kinks
        )
        coordinates = Preconditioner.of(params, whitened.basis)._replace(
            is_flat=null_space.is_flat, may_be_unbounded=is_saturated
        )
        return Quadratic(loss, gradient, coordinates, norms, is_concave=whitened.is_concave)

    def _expand(self, params: Vector, for_descent: bool) -> Quadratic:
        if self.is_expected:
            has_orthants = not for_descent and may_have_kinks(None, self.likelihood.log_prior)
            quadratic = self._expand_expected(params, has_orthants)
        else:
            quadratic = self._expand_observed(params, for_descent)
        assert quadratic.column_norms is not None
        noise = jnp.square(jnp.finfo(params.dtype).eps * params * quadratic.column_norms).sum()
        return quadratic._replace(coordinates=quadratic.coordinates._replace(noise=noise))

    def expand(self, params: Vector, summary: None) -> Quadratic:
        return self._expand(params, for_descent=False)

    def compute_loss_and_gradient(self, params: Vector) -> tuple[Scalar, Vector]:
        with jax.default_matmul_precision("highest"):
            return jax.value_and_grad(self.likelihood.loss)(params)

    def apply_step(self, quadratic: Quadratic, displacement: Vector) -> Vector:
        return project_onto_orthant(quadratic.coordinates.center + displacement, quadratic.orthant)

    def compute_descent_coordinates(self, params: Vector) -> Preconditioner:
        quadratic = self._expand(params, for_descent=True)
        basis, norms = quadratic.coordinates.basis, quadratic.column_norms
        assert norms is not None
        decrement = jnp.linalg.norm(matmul(quadratic.gradient, basis))
        basis, shrinks = compute_damping(self.likelihood.loss, params, basis, decrement, norms)
        shrinks = jnp.where(shrinks > 0, shrinks, 1) * compute_initial_step_length(decrement)
        return quadratic.coordinates._replace(basis=basis, shrinks=shrinks)
