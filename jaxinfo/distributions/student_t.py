"""Student's t: a normal whose variance is itself uncertain."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape, select_tree
from jaxinfo._core.numerics import stirling
from jaxinfo._core.numerics.compensated import hide_from_optimizer
from jaxinfo._core.numerics.moments import compute_mean_and_variance
from jaxinfo._core.numerics.special import LOG_TWO_PI, clip_above, log_ratio, quotient, xmlog1p
from jaxinfo._kernels.special.gamma_sampling import sample_log_gamma
from jaxinfo._kernels.special.tails import (
    LOG_HALF,
    LogTails,
    complete_integrated_tails,
    complete_log_tails,
    invert_normal_log_tail,
    student_central_area,
    student_tail_area,
)
from jaxinfo.distributions._numerical.quantiles import attach_implicit_gradient, refine_quantile
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.continuous import Symmetric

_MAX_FITTED_DF = 1e8
_INITIAL_DF, _INITIAL_QUARTILE = 4, 0.74  # of a fit, and the standard t's upper quartile there
_POWER_LAW_START = 1e9  # the |z|/√df beyond which the tail is proportional to |z|^−df


class StudentT(Symmetric, builtin=True):
    """A density ∝ (1 + z²/df)^(−(df + 1)/2), with z = (x − loc)/scale.

    A moment that diverges is inf, and one that is undefined is NaN.

    Args:
        df: the degrees of freedom, positive, of shape `batch`.
        loc: the median, of shape `batch`.
        scale: positive, of shape `batch`.

    Example:
        >>> print(f"{ji.StudentT(1e8, 0.0, 1.0).log_prob(1.0):.4f}")
        -1.4189
    """

    _constraints = {
        "df": constraints.positive,
        "loc": constraints.real,
        "scale": constraints.positive,
    }

    df: PerBatch

    def __init__(self, df: Numbers, loc: Numbers, scale: Numbers):
        self._set_parameters(df=df, loc=loc, scale=scale)

    def _log_peak(self) -> PerBatch:
        return self._standard_log_peak() - jnp.log(self.scale)

    def _standard_log_peak(self) -> PerBatch:
        half = self.df / 2
        remainders = stirling.remainder(half + 0.5) - stirling.remainder(half)
        return remainders - half * xmlog1p(1 / self.df) - LOG_TWO_PI / 2

    def _compute_log_kernel(self, offset: Points, scale: Array) -> Points:
        """log(1 + u²), with u = offset / (scale·√df)."""
        magnitude, root = jnp.abs(offset), lax.rsqrt(self.df)
        # In the far tail, where u² or u would overflow, it is 4·log(1 + √u).
        is_far = magnitude > 1e17 * jnp.sqrt(self.df) * scale
        u = quotient(jnp.where(is_far, 0, magnitude), scale) * root
        root_u = jnp.sqrt(jnp.where(is_far, magnitude, 1)) * (lax.rsqrt(scale) * jnp.sqrt(root))
        return jnp.log1p(jnp.where(is_far, root_u, u * u)) * jnp.where(is_far, 4, 1)

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return self._log_peak() - (self.df + 1) / 2 * self._compute_log_kernel(
            x - self.loc, self.scale
        )

    def _log_tails(self, x: Points) -> LogTails:
        df, offset, log_peak = self.df, x - self.loc, self._standard_log_peak()
        is_central = jnp.square(offset / self.scale) * (1 + 1 / df) < 1
        z = quotient(jnp.where(is_central, offset, 0), self.scale)
        central = jnp.exp(log_peak) * student_central_area(df, z)
        magnitude = jnp.where(is_central, self.scale, jnp.abs(offset))
        # Beyond this, `log_kernel` grows as 2·log(magnitude), and z/√df could overflow.
        edge = lax.stop_gradient(_POWER_LAW_START * jnp.sqrt(df))
        is_far = magnitude / self.scale > edge
        log_excess = jnp.where(is_far, log_ratio(magnitude, self.scale) - jnp.log(edge), 0)
        near = jnp.where(is_far, edge, quotient(jnp.where(is_far, 0, magnitude), self.scale))
        log_kernel = jnp.log1p(jnp.square(near * lax.rsqrt(df))) + 2 * log_excess
        tail = log_peak + jnp.log(student_tail_area(df, log_kernel)) - df / 2 * log_kernel
        tail = jnp.where(is_central, jnp.log(0.5 + central), clip_above(tail, LOG_HALF))
        return complete_integrated_tails(tail, is_central | (offset < 0))

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        standard = self._replace(loc=jnp.zeros_like(self.loc), scale=jnp.ones_like(self.scale))
        # z may overflow where scale·z does not, so levels in the power law are extrapolated.
        log_tail, is_left = jnp.minimum(log_below, log_above), log_below < log_above
        edge_level = self._standard_log_peak() - jnp.log(self.df) / 2
        edge_level = lax.stop_gradient(edge_level - self.df * math.log(_POWER_LAW_START))
        is_far = log_tail < edge_level
        levels = select_tree(
            is_far, complete_log_tails(edge_level, is_left), (log_below, log_above)
        )
        normal = invert_normal_log_tail(jnp.minimum(*levels))
        magnitude = jnp.sqrt(self.df * jnp.expm1(jnp.minimum(normal**2 / self.df, 60)))
        z = refine_quantile(standard, jnp.where(is_left, -magnitude, magnitude), *levels)
        z = attach_implicit_gradient(standard, jnp.where(log_below == log_above, 0, z), *levels)
        half_growth = jnp.exp(jnp.where(is_far, edge_level - log_tail, 0) / (2 * self.df))
        return self.loc + hide_from_optimizer(self.scale * half_growth) * (z * half_growth)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Points:
        normal_key, gamma_key = jax.random.split(key)
        log_kernel = jnp.exp(-sample_log_gamma(gamma_key, self.df / 2, shape) / 2)
        return self.loc + self.scale * log_kernel * jax.random.normal(
            normal_key, shape, self.float_type
        )

    def _entropy(self) -> PerBatch:
        half, inverse = self.df / 2, 1 / self.df
        derivatives = stirling.remainder_derivative(half + 0.5) - stirling.remainder_derivative(
            half
        )
        # (df + 1)/2 times ψ((df + 1)/2) − ψ(df/2), with the limit ½ taken out.
        return 0.5 + inverse + (half + 0.5) * (derivatives - xmlog1p(inverse)) - self._log_peak()

    def _mean(self) -> PerBatch:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    def mean_relative_to(self, origin: Array) -> PerBatch:
        return self.loc - origin

    def negentropy(self) -> PerBatch:
        return Symmetric.negentropy(self._replace(scale=jnp.ones_like(self.scale)))

    def _compute_excess_df(self, order: int) -> PerBatch:
        return jnp.where(self.df > order, self.df - order, 1)

    def _stddev(self) -> PerBatch:
        finite = self.scale * jnp.sqrt(self.df / self._compute_excess_df(2))
        return jnp.where(self.df > 2, finite, jnp.where(self.df > 1, jnp.inf, jnp.nan))

    def _skewness(self) -> PerBatch:
        return jnp.where(self.df > 3, jnp.zeros_like(self.df), jnp.nan)

    def _kurtosis(self) -> PerBatch:
        return jnp.where(
            self.df > 4, 6 / self._compute_excess_df(4), jnp.where(self.df > 2, jnp.inf, jnp.nan)
        )

    def known_fisher_information(self) -> Float[Array, "3 3"]:
        df, curvature = self.df, stirling.remainder_curvature
        df_information = (curvature(df / 2) - curvature((df + 1) / 2)) / 4
        df_information += (5 * df + 3) / (2 * (df + 3)) / jnp.square(df * (df + 1))
        shared = -2 / ((df + 1) * (df + 3) * self.scale)
        unit = 1 / ((df + 3) * self.scale**2)
        return jnp.array(
            [[df_information, 0, shared], [0, (df + 1) * unit, 0], [shared, 0, 2 * df * unit]]
        )

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        # One EM step from the median and quartiles of standardized data, 0 and ±1, at the initial
        # df. Its weights bound the influence of an outlier.
        data = jnp.clip(data, -_POWER_LAW_START, _POWER_LAW_START)
        weights /= _INITIAL_DF + jnp.square(_INITIAL_QUARTILE * data)
        loc, variance = compute_mean_and_variance(data, weights / weights.sum())
        return self.unchecked(df=jnp.full_like(loc, _INITIAL_DF), loc=loc, scale=jnp.sqrt(variance))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        # The parameters `df` and scale·(1 + 1/df) are orthogonal.
        d = self.displaced_separately(step)
        return d._replace(scale=d.scale * ((1 + 1 / self.df) / (1 + 1 / d.df)))

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        # In 1/√df the normal limit is a regular minimum at 0, and not a plateau at infinity.
        root, min_inverse_df = lax.rsqrt(self.df), 1 / _MAX_FITTED_DF
        df = self.df * ((root**2 + min_inverse_df) / ((root + step["df"]) ** 2 + min_inverse_df))
        return super()._displaced(step)._replace(df=df)
