"""Conjugate updates with Gaussian noise of known covariance."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, compute_dtype, matmul
from jaxinfo._core.checks import get_single_option
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.moments import weighted_mean
from jaxinfo._core.tables.labels import check_columns, check_labels, get_column_labels
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import read_scalar_option
from jaxinfo._kernels.gaussian.triangular import triangularize
from jaxinfo.bayes.least_squares import compute_linear_posterior
from jaxinfo.bayes.result import Update, check_prior, make_update
from jaxinfo.distributions._shared.rowwise import is_distribution
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.distributions.normal import DiagonalNormal, Normal
from jaxinfo.fitting.data.sample import check_data, read_data


@with_automatic_axes
@defer_checks
def gaussian_mean(
    prior: Gaussian, data: Numbers, noise_scale: Numbers = None, *, noise_cov: Numbers = None
) -> Update:
    """Update a Gaussian prior on the mean of Gaussian data.

    The posterior's precision is the prior's, plus the noise's times the number of rows.

    Args:
        prior: an unbatched Gaussian.
        data: observations of shape `(rows, *event)`.
        noise_scale: the standard deviation of the noise: a scalar, or one per coordinate.
        noise_cov: for vectors, the covariance of the noise, instead of `noise_scale`.

    Returns:
        An `Update` whose posterior is a `Normal` or a `MultivariateNormal`.

    Raises:
        TypeError: if `prior` is not Gaussian.
        ValueError: if `data` or the noise does not match the event shape of `prior`.

    Example:
        >>> print(f"{ji.bayes.gaussian_mean(ji.Normal(0, 1), [2.0, 4.0], 1.0).posterior.loc:.1f}")
        2.0
    """
    check_prior(prior, Gaussian, "a Gaussian")
    name, noise_parameter = get_single_option(noise_scale=noise_scale, noise_cov=noise_cov)
    raw = read_data(data, None, len(prior.event_shape), "this prior")
    rows = raw.rows
    if rows.shape[1:] != prior.event_shape:
        raise ValueError(
            f"`prior` has events of shape {prior.event_shape}, but `data` has shape {rows.shape}."
        )
    check_data(prior, raw, data)
    diagonal_family = DiagonalNormal if prior.event_shape else Normal
    noise = (diagonal_family if name == "noise_scale" else MultivariateNormal)(
        prior.loc, noise_parameter
    )
    if noise.batch_shape or noise.event_shape != prior.event_shape:
        raise ValueError(f"`{name}` does not describe one event of shape {prior.event_shape}.")
    result = _gaussian_mean(prior, noise, rows)
    return _name_columns(result, prior, data, "data") if prior.event_shape else result


def _name_columns(result: Update, prior: Gaussian, table: Numbers, name: str) -> Update:
    """Store the column names of `table` in `result`, so that a later table must match them."""
    check_columns(table, name, prior.fitted_columns)
    names = get_column_labels(table) or prior.fitted_columns
    return jax.tree.map(
        lambda x: x.with_columns(names) if is_distribution(x) else x,
        result,
        is_leaf=is_distribution,
    )


@compiled()
def _gaussian_mean(prior: Gaussian, noise: Gaussian, data: Data) -> Update:
    dtype = compute_dtype(prior, noise, data)
    prior, noise, data = prior.cast(dtype), noise.cast(dtype), data.astype(dtype)
    mean = weighted_mean(data, jnp.full(len(data), 1 / len(data), dtype))
    design = len(data) ** 0.5 * noise.factor().inverse
    result, *_ = compute_linear_posterior(
        prior, design, matmul(design, prior.as_vectors(mean - prior.loc))
    )
    predictive_tril = triangularize(jnp.concatenate([result.scale_tril, noise.factor().tril], 1))
    posterior: Gaussian = result
    predictive: Gaussian = result._replace(scale_tril=predictive_tril)
    if not prior.event_shape:
        posterior, predictive = (
            Normal(result.loc[0], tril[0, 0]) for tril in (result.scale_tril, predictive_tril)
        )
    log_likelihood = noise._replace(loc=posterior.loc).log_prob(data).sum()
    is_valid = jnp.isfinite(data).all() & noise.is_valid()
    return make_update(prior, posterior, predictive, posterior.loc, log_likelihood, is_valid)


@with_automatic_axes
@defer_checks
def linear_regression(
    prior: Gaussian, design: Numbers, targets: Numbers, noise_scale: Numbers
) -> Update:
    """Update a Gaussian prior on w, where targets = design·w + Normal(0, noise_scale).

    The posterior's precision is the prior's, plus designᵀ·design / noise_scale².

    Args:
        prior: a Gaussian vector over w.
        design: of shape `(rows, dim)`. Add a column of ones for an intercept.
        targets: of shape `(rows,)`.
        noise_scale: a scalar. The evidence is differentiable in it, and in the prior.

    Returns:
        An `Update` whose predictive maps rows of a design matrix to a `Normal`.

    Raises:
        TypeError: if `prior` is not Gaussian.
        ValueError: if the shapes do not match, or a value is not finite.

    Example:
        >>> update = ji.bayes.linear_regression(ji.IsotropicNormal([0], 1), [[1], [2]], [2, 5], 1)
        >>> print(update.predictive([[3]]).loc)
        [6.]
    """
    check_prior(prior, Gaussian, "a Gaussian vector")
    x = constraints.finite.read(design, "design", prior.float_type)
    y = constraints.finite.read(targets, "targets", prior.float_type)
    if y.ndim != 1 or not prior.event_shape or x.shape != (*y.shape, *prior.event_shape):
        raise ValueError(
            f"`design` must have shape (rows, dim), `targets` (rows,) and the events of `prior` "
            f"(dim,), not {x.shape}, {y.shape} and {prior.event_shape}."
        )
    if y.shape == (0,):
        raise ValueError("`design` and `targets` must have at least one row.")
    check_labels({"design": design, "targets": targets}, 0)
    noise = read_scalar_option(noise_scale, "noise_scale", constraints.positive, prior)
    return _name_columns(_linear_regression(prior, x, y, noise), prior, design, "design")


@compiled()
def _linear_regression(prior: Gaussian, design: Array, targets: Array, noise: Array) -> Update:
    dtype = compute_dtype(prior, design, targets)
    prior, design, targets = prior.cast(dtype), design.astype(dtype), targets.astype(dtype)
    residuals = targets - matmul(design, prior.loc)
    posterior, root, log_density = compute_linear_posterior(prior, design, residuals, noise)
    log_likelihood = Normal(matmul(design, posterior.loc), noise).log_prob(targets).sum()
    predictive = jax.tree_util.Partial(predict_targets, posterior, noise, root=root)
    return make_update(
        prior, posterior, predictive, posterior.loc, log_likelihood, noise > 0, log_density
    )


def predict_targets(
    posterior: MultivariateNormal, noise: Array, design: Numbers, root: Array | None = None
) -> Normal:
    """`root` is a square root of the covariance. Results stored by 0.2.0 have none."""
    rows = posterior.read_points(design, "design")
    root = posterior.scale_tril if root is None else root
    parts = matmul(rows, root)
    # Collinear columns cancel along the posterior's major axis, up to rounding error.
    tolerance = 2 * jnp.finfo(parts.dtype).eps * matmul(jnp.abs(rows), jnp.abs(root))
    variance = jnp.square(jnp.where(jnp.abs(parts) < tolerance, 0, parts)).sum(-1) + noise**2
    return Normal(matmul(rows, posterior.loc), jnp.sqrt(variance))
