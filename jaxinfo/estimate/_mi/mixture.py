"""Information under a Gaussian mixture of the normal scores, scored on held-out rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Bool, Float

from jaxinfo._core.arrays import matmul
from jaxinfo._core.host import Array, Scalar
from jaxinfo._core.numerics.special import LOG_TWO_PI
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.padding import get_padded_size, pad_last_axis
from jaxinfo._kernels.gaussian.triangular import cholesky, diagonal, invert_lower
from jaxinfo._kernels.gaussian.whitening import WhiteningTransform
from jaxinfo._kernels.gaussian.xla import compute_distances
from jaxinfo._solver.loop import minimize
from jaxinfo._solver.problem import Index, Options, Solver, Tolerances
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.estimate._data.columns import Scores
from jaxinfo.estimate._data.variables import InformationEstimate
from jaxinfo.estimate._mi.gaussian import compute_covariance, compute_tie_variance
from jaxinfo.fitting.data.model import build_mixture
from jaxinfo.fitting.data.sample import Sample
from jaxinfo.fitting.likelihood import Likelihood
from jaxinfo.fitting.mle.em import GaussianEM, Shrinkage

_FOLD_COUNT = 4
_MAX_EM_STEPS = 60
_MAX_NORMALIZER_ROWS = 1024
_MAX_COMPONENTS, _ROWS_PER_PARAMETER = 12, 12
_MAX_LOG_RATIO_STD = 0.4  # for the standard error under independence


class _MixtureParams(NamedTuple):
    log_weights: Float[Array, "components 1"]
    means: Float[Array, "components columns"]
    covs: Float[Array, "components columns columns"]

    def compute_marginals(
        self, scores: Scores, column_masks: np.ndarray
    ) -> tuple[WhiteningTransform, Float[Array, "sets rows"]]:
        """Return the whitening and log-densities of each set of columns. The others are zeroed."""

        def compute_marginal(
            is_selected: Bool[Array, " columns"],
        ) -> tuple[WhiteningTransform, Array]:
            identity = jnp.eye(len(scores), dtype=scores.dtype)
            tril = cholesky(jnp.where(is_selected & is_selected[:, None], self.covs, identity))
            means = self.means * is_selected
            whitening = WhiteningTransform(means, invert_lower(tril), diagonal(tril))
            distances = compute_distances(whitening, scores.T * is_selected)
            log_joint = self.log_weights + whitening.log_peak[:, None] - distances / 2
            masked_count = (~is_selected).sum().astype(scores.dtype)
            return whitening, logsumexp(log_joint, 0) + masked_count * LOG_TWO_PI / 2

        return lax.map(compute_marginal, column_masks)


def _make_column_masks(dim: int, x_width: int, y_width: int) -> np.ndarray:
    """Return the column masks of xyz, xz, yz and z."""
    variable_index = np.searchsorted([x_width, x_width + y_width], np.arange(dim), "right")
    return np.stack(
        [variable_index >= 0, variable_index != 1, variable_index != 0, variable_index == 2]
    )


class _FoldLikelihood(Likelihood):
    """Shrinks each covariance toward the total one, to generalize to the held-out rows."""

    initial_mixture: Mixture
    shrinkage: Shrinkage

    def start(self, index: Index) -> Mixture:
        return self.initial_mixture

    def get_tolerances(self, dtype: np.dtype) -> Tolerances:
        return Tolerances(1e-6)

    def get_default_solver(self) -> Solver:
        return GaussianEM(self.shrinkage)

    def attach_derivatives(self, optimum: Mixture) -> Mixture:
        return optimum


def _fit_mixture(
    scores: Scores, row_count: Array, scales: Array, total_cov: Array, floor: Array
) -> _MixtureParams:
    """Fit the first `row_count` rows, from `scales` × `total_cov`. A scale of 0 is padding."""
    dim, total = len(scores), row_count.astype(scores.dtype)
    weights = jnp.where(jnp.arange(scores.shape[1]) < row_count, 1 / total, 0)
    trils = jnp.sqrt(jnp.where(scales > 0, scales, 1))[:, None, None] * cholesky(total_cov)
    components = MultivariateNormal.unchecked(loc=scores[:, : len(scales)].T / 2, scale_tril=trils)
    sample = Sample(scores.T, weights, total, jnp.zeros((), bool))
    start = build_mixture(jnp.sign(scales), components)
    shrinkage = Shrinkage(total_cov / 2, dim / total, floor)
    problem = _FoldLikelihood(sample, None, start, shrinkage)
    fitted = minimize(problem, Options(_MAX_EM_STEPS)).params
    loc, tril = fitted.components.parameters.values()
    return _MixtureParams(jnp.log(fitted.mixing.class_probs())[:, None], loc, matmul(tril, tril.mT))


def _compute_log_normalizer(
    model: _MixtureParams, scores: Scores, valid_count: Array, x_width: int, marginals: Any
) -> Scalar:
    """Return the log of the mean density ratio over mismatched rows, clipped at 0.

    It is 0 for a correct model, and positive for one that treats dependent columns as independent
    evidence. Subtracting it gives a valid lower bound (Poole and others 2019).
    """
    scores = scores[:, :_MAX_NORMALIZER_ROWS]
    row_count, columns = scores.shape[1], np.arange(len(scores))
    whitening = jax.tree.map(lambda x: x[0], marginals[0])
    log_densities = marginals[1][:, :row_count]
    is_x = (columns < x_width)[:, None]

    def add_component(total: Array, part: tuple[WhiteningTransform, Array]) -> tuple[Array, None]:
        whitening, log_weight = part
        assert whitening.whitener is not None
        centered = scores - whitening.loc[:, None]
        u, v = (matmul(whitening.whitener, jnp.where(mask, centered, 0)) for mask in (is_x, ~is_x))
        squares = jnp.square(u).sum(0)[:, None] + jnp.square(v).sum(0) + 2 * matmul(u.T, v)
        return jnp.logaddexp(total, log_weight + whitening.log_peak - squares / 2), None

    empty = jnp.full((row_count, row_count), -jnp.inf, scores.dtype)
    ratios = lax.scan(add_component, empty, (whitening, model.log_weights))[0]
    ratios -= log_densities[1][:, None] + log_densities[2]
    is_valid = jnp.arange(row_count) < valid_count
    is_mismatched = is_valid & is_valid[:, None] & ~jnp.eye(row_count, dtype=bool)
    ratios = jnp.where(is_mismatched, ratios, -jnp.inf)
    excess = (logsumexp(ratios, 0) + logsumexp(ratios, 1)).mean(where=is_valid) / 2
    return jnp.maximum(excess - jnp.log(is_valid.sum().astype(excess.dtype) - 1), 0)


def _call_padded(function: Any, scores: Scores, *args: Any) -> Any:
    """Call `function` with `scores` padded to one of a few row counts, to limit compilation."""
    return jax.device_get(function(pad_last_axis(scores, get_padded_size(scores.shape[1])), *args))


def compute_copula_log_normalizer(scores: Scores, x_width: int) -> Scalar:
    zeros = np.zeros((1, len(scores)), scores.dtype)
    model = _MixtureParams(zeros[:, :1], zeros, compute_covariance(scores)[None])
    row_count = np.int32(min(scores.shape[1], _MAX_NORMALIZER_ROWS))
    scores = scores[:, :row_count]
    return _call_padded(_compute_copula_log_normalizer, scores, row_count, model, x_width)


@compiled("x_width")
def _compute_copula_log_normalizer(
    scores: Scores, row_count: Array, model: _MixtureParams, x_width: int
) -> Scalar:
    column_masks = _make_column_masks(len(scores), x_width, len(scores))
    marginals = model.compute_marginals(scores, column_masks)
    return _compute_log_normalizer(model, scores, row_count, x_width, marginals)


def estimate_mixture_information(
    scores: Scores, original_count: Array, x_width: int, y_width: int
) -> InformationEstimate:
    """Estimate I(x; y | z) from the first `original_count` shuffled rows of columns x, y and z."""
    dim, row_count = scores.shape
    rows_per_component = _ROWS_PER_PARAMETER * dim * (dim + 3) // 2
    sizes = np.array([row_count, get_padded_size(row_count)])
    component_count, capacity = np.clip(sizes // rows_per_component, 2, _MAX_COMPONENTS).tolist()
    # Initial components of different scales can fit heavy tails as well as clusters.
    scales = pad_last_axis(np.geomspace(0.5, 1.5, component_count, dtype=scores.dtype), capacity)
    floor = np.diag(compute_tie_variance(scores) + 1e-5)
    args = original_count, scales, compute_covariance(scores) + floor, floor, x_width, y_width
    return _call_padded(_cross_validate, scores, *args)


@compiled("x_width", "y_width")
def _cross_validate(
    scores: Scores,
    row_count: Array,
    scales: Array,
    total_cov: Array,
    floor: Array,
    x_width: int,
    y_width: int,
) -> InformationEstimate:
    (dim, size), fold_size = scores.shape, row_count // _FOLD_COUNT
    column_masks = _make_column_masks(dim, x_width, y_width)

    def evaluate_fold(fold: Array) -> tuple[Array, Scalar]:
        test_scores = scores[:, fold * fold_size + jnp.arange(size // _FOLD_COUNT) % fold_size]
        train_indices = (fold + 1) * fold_size + jnp.arange(size - size // _FOLD_COUNT)
        train_scores = scores[:, train_indices % row_count]
        model = _fit_mixture(train_scores, row_count - fold_size, scales, total_cov, floor)
        marginals = model.compute_marginals(test_scores, column_masks)
        xyz, xz, yz, z = marginals[1]
        log_normalizer = (
            0 * z[0]
            if column_masks[3].any()
            else _compute_log_normalizer(model, test_scores, fold_size, x_width, marginals)
        )
        return xyz + z - xz - yz, log_normalizer

    ratios, log_normalizers = lax.map(evaluate_fold, jnp.arange(_FOLD_COUNT))
    is_valid = jnp.arange(size // _FOLD_COUNT) < fold_size
    std = jnp.minimum(ratios.std(where=is_valid), _MAX_LOG_RATIO_STD)
    standard_error = std * lax.rsqrt((_FOLD_COUNT * fold_size).astype(ratios.dtype))
    return InformationEstimate(ratios.mean(where=is_valid) - log_normalizers.mean(), standard_error)
