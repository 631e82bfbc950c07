"""The likelihood of a Gamma, a Beta or a Dirichlet, from a few row sums.

For a reference point m, the mean log-likelihood is log p(m) + η·(mean of T(x) − T(m)). With m at
the mean of the rows the second term is small, and so nothing cancels at a large concentration.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Data, RowWeights, Scalar, add_axes
from jaxinfo._core.numerics.moments import weighted_mean
from jaxinfo._core.numerics.special import deviance, deviance_from_difference
from jaxinfo._solver.curvature import MAX_CONCAVE_EIGENVALUE
from jaxinfo._solver.preconditioning import Preconditioner
from jaxinfo._solver.scoring import Quadratic
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.beta import Beta
from jaxinfo.distributions.dirichlet import Dirichlet
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.gamma import Gamma
from jaxinfo.fitting.mle.coordinates import DistributionExpansion, compute_resolution

_DIFFERENCE_STEP, _MIN_DIFFERENCE_ULPS = 3e-3, 30
_MIN_SCALED_CURVATURE = 1e-3  # in steps whose Fisher information is near 1


class SufficientStatistics(NamedTuple):
    reference: Float[Array, "*event"]
    offsets: tuple[Array, ...]  # the mean of T(x) − T(reference), for each statistic T


def has_sufficient_statistics(d: Distribution) -> bool:
    """The other exponential families have cheap densities, and closed-form fits."""
    return type(d) in (Gamma, Beta, Dirichlet)


class SufficientExpansion(DistributionExpansion):
    """The observed information, from differences of gradients that read no row."""

    problem: Any  # a `FamilyLikelihood`

    def summarize_rows(self) -> SufficientStatistics:
        sample = self.problem.sample
        return _compute_statistics(self.problem.template, sample.rows, sample.weights)

    def expand(self, params: Distribution, summary: SufficientStatistics) -> Quadratic:
        def compute_loss(step: Array) -> Scalar:
            d: ExponentialFamily = displace(step)
            pairs = zip(d.natural_parameters(), summary.offsets, strict=True)
            loss = -d.unchecked_log_prob(summary.reference) - sum((a * b).sum() for a, b in pairs)
            return loss + self.problem.penalty(d)

        displace, origin = self.problem.make_displacement(params)
        # A gradient is cheap to run, and second derivatives would be slow to compile.
        resolution = compute_resolution(displace, origin)
        widths = jnp.maximum(_DIFFERENCE_STEP, _MIN_DIFFERENCE_ULPS * resolution)
        steps = jnp.concatenate([origin[None], jnp.diag(widths)])
        losses, gradients = jax.vmap(jax.value_and_grad(compute_loss))(steps)
        # The steps are scaled, so one eigendecomposition resolves all the curvatures that matter.
        values, vectors = jnp.linalg.eigh((gradients[1:] - gradients[0]) / widths[:, None])
        basis = vectors / jnp.sqrt(jnp.maximum(jnp.abs(values), _MIN_SCALED_CURVATURE))
        coordinates = Preconditioner.of(params, basis)._replace(noise=jnp.square(resolution).sum())
        is_concave = values < MAX_CONCAVE_EIGENVALUE
        return Quadratic(losses[0], gradients[0], coordinates, is_concave=is_concave)


def _compute_statistics(d: Distribution, rows: Data, weights: RowWeights) -> SufficientStatistics:
    def average(values: Array) -> Array:
        return (add_axes(weights, rows.ndim - 1) * values).sum(0)

    if isinstance(d, Dirichlet):
        rows = rows / rows.sum(-1, keepdims=True)
    # Gamma's start makes the same passes, which XLA then shares.
    reference = average(rows) if isinstance(d, Gamma) else weighted_mean(rows, weights)
    # Their linear parts are summed separately, which keeps the digits of the logarithms.
    linear = average(rows - reference)
    log_offset = (linear - average(deviance(reference, rows))) / reference
    if isinstance(d, Gamma):
        return SufficientStatistics(reference, (log_offset, linear))
    if isinstance(d, Dirichlet):  # whose density normalizes the reference
        return SufficientStatistics(reference, (log_offset - linear.sum(),))
    log_ratios = jnp.log1p(-rows) - jnp.log1p(-reference)
    curved = average(deviance_from_difference(1 - reference, reference - rows, log_ratios))
    return SufficientStatistics(reference, (log_offset, -(linear + curved) / (1 - reference)))
