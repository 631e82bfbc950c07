"""Conjugate updates from labels and counts."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfo._core import constraints
from jaxinfo._core.arrays import (
    SMALL_ARRAY,
    Data,
    Numbers,
    as_float,
    compute_dtype,
    exceeds,
    is_traced,
    logical_and_all,
    read_numbers,
    upcast_half,
)
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.tables.categories import encode_categories, read_categories
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.categorical import CategoricalParams, make_binary_params, normalize_rows
from jaxinfo._kernels.loops.blocks import sum_rows
from jaxinfo._kernels.special.dirichlet import multinomial_log_prob
from jaxinfo.bayes.predictive import BetaBinomial, compute_interior_mean
from jaxinfo.bayes.result import Update, check_prior, make_update
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.beta import Beta
from jaxinfo.distributions.binomial import Binomial
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.dirichlet import Dirichlet
from jaxinfo.distributions.gamma import Gamma
from jaxinfo.distributions.negative_binomial import NegativeBinomial
from jaxinfo.distributions.poisson import Poisson
from jaxinfo.fitting.data.sample import RawSample, check_data, read_data


def _read_observations(template: Distribution, data: Numbers) -> Data:
    is_single = read_numbers(data, "data").ndim == 0
    raw = read_data([data] if is_single else data, None, 0, "this update")
    check_data(template, raw, data)
    return raw.rows


@with_automatic_axes
@defer_checks
def beta_binomial(prior: Beta, data: Numbers, total_count: Numbers = 1) -> Update:
    """Update a Beta prior on a success probability, from counts of successes.

    Args:
        prior: an unbatched `Beta`.
        data: counts of successes, of shape `(rows,)`; 0s and 1s for one trial.
        total_count: the number of trials: a scalar, or one per row.

    Returns:
        An `Update` with the posterior Beta(α + successes, β + failures). The predictive is a
        `BetaBinomial` of `total_count` trials, or of one if that is given per row.

    Raises:
        TypeError: if `prior` is not a `Beta`.
        ValueError: if `data` is not integers from 0 to `total_count`.

    Example:
        >>> print(ji.bayes.beta_binomial(ji.Beta(1, 1), [1, 1, 0]).posterior)
        Beta(alpha=3.0, beta=2.0)
    """
    check_prior(prior, Beta, "a Beta")
    trials = constraints.count.read(total_count, "total_count", prior.float_type)
    check_labels({"data": data, "total_count": total_count}, 0)
    total, successes = read_numbers(total_count, "total_count"), read_numbers(data, "data")
    shape = successes.shape
    if 0 in shape or shape[1:] not in ((), (1,)):
        raise ValueError(f"`data` must have shape (rows,), with at least one row, not {shape}.")
    if trials.shape not in ((), shape[:1] or (1,)):
        raise ValueError(
            f"`total_count` must be one number or one per row, not of shape {trials.shape}."
        )
    # Subtracted before the cast, which would lose a few failures in many trials.
    as_array = (jnp if is_traced((total, successes)) else np).asarray
    failures = (
        as_array(total) - as_array(successes, np.result_type(successes.dtype, np.int8)).ravel()
    )
    rounded = as_float(successes.ravel(), "data", prior.float_type)
    raw = RawSample(upcast_half(rounded), None, np.int32(len(rounded)))
    check_data(Binomial.unchecked(total_count=trials), raw, data)
    failures = as_float(failures, "data", prior.float_type)
    constraints.count.check(failures, "total_count − data")
    is_bernoulli = not is_traced(total) and bool((total <= 1).all())
    return _beta_binomial(prior, raw.rows, failures, trials, is_bernoulli)


@compiled("is_bernoulli")
def _beta_binomial(
    prior: Beta, data: Data, failures: Data, trials: Array, is_bernoulli: bool
) -> Update:
    prior = prior.cast(compute_dtype(prior, data))
    columns = [x.astype(prior.float_type) for x in (failures, data)]
    totals = jnp.stack([x.sum() for x in columns])
    posterior = Beta(prior.alpha + totals[1], prior.beta + totals[0])
    probability = compute_interior_mean(posterior)
    if is_bernoulli:  # every binomial coefficient is 1, so the totals are sufficient
        log_likelihood = weighted_sum(
            normalize_rows(make_binary_params(1, probability)).log_probs, totals
        )
    else:
        counts = CategoricalParams(jnp.stack(columns, -1), are_probs=True)
        log_likelihood = multinomial_log_prob(
            columns[0] + columns[1], counts, make_binary_params(1, probability)
        ).sum()
    predictive = BetaBinomial(1 if trials.ndim else trials, posterior.alpha, posterior.beta)
    is_valid = logical_and_all(*(constraints.count.is_satisfied(x).all() for x in columns))
    return make_update(prior, posterior, predictive, probability, log_likelihood, is_valid)


@with_automatic_axes
@defer_checks
def dirichlet_categorical(prior: Dirichlet, data: Numbers) -> Update:
    """Update a Dirichlet prior on class probabilities, from class labels.

    Args:
        prior: an unbatched `Dirichlet`.
        data: class indices of shape `(rows,)`, or a categorical column with a category per class.

    Returns:
        An `Update` with the posterior Dirichlet(concentration + the count of each class).

    Raises:
        TypeError: if `prior` is not a `Dirichlet`.
        ValueError: if `data` has a value that is not a class index.

    Example:
        >>> print(ji.bayes.dirichlet_categorical(ji.Dirichlet([1, 1, 1]), [2, 2]).predictive.probs)
        [0.2 0.2 0.6]
    """
    check_prior(prior, Dirichlet, "a Dirichlet")
    if (categories := read_categories(data)) is not None:
        data, category_count = encode_categories(data, categories), len(categories)
        if (category_count,) != prior.event_shape:
            raise ValueError(
                f"`data` has {category_count} categories, but `prior` has {prior.event_shape[0]} "
                "classes. Declare every class as a category, in the order of `prior`."
            )
    template = Categorical.unchecked(logits=prior.concentration)
    return _dirichlet_categorical(prior, _read_observations(template, data))


@compiled()
def _dirichlet_categorical(prior: Dirichlet, data: Data) -> Update:
    def count_labels(labels: Data, weights: Array) -> Array:
        return jnp.bincount(labels.astype(int), weights.astype(int), length=class_count)

    # In blocks, no array of indices reaches main memory; but each block has a vector of counts.
    class_count, ones = prior.event_shape[0], jnp.ones_like(data, bool)
    is_wide = exceeds(class_count, SMALL_ARRAY)
    counts = count_labels(data, ones) if is_wide else sum_rows(count_labels, data, ones, 2)
    posterior = Dirichlet(prior.cast(compute_dtype(prior, data)).concentration + counts)
    model = Categorical(probs=posterior.mean())
    return make_update(
        prior,
        posterior,
        model,
        posterior.mean(),
        (counts * model.log_probs).sum(),
        model.in_support(data).all(),
    )


@with_automatic_axes
@defer_checks
def gamma_poisson(prior: Gamma, data: Numbers) -> Update:
    """Update a Gamma prior on a Poisson rate, from counts.

    Args:
        prior: an unbatched `Gamma`.
        data: counts of shape `(rows,)`.

    Returns:
        An `Update` with the posterior Gamma(concentration + Σ data, rate + rows), and a
        `NegativeBinomial` predictive.

    Raises:
        TypeError: if `prior` is not a `Gamma`.
        ValueError: if `data` has a value that is not a non-negative integer.

    Example:
        >>> print(ji.bayes.gamma_poisson(ji.Gamma(2, 1), [3, 5]).posterior)
        Gamma(concentration=10.0, rate=3.0)
    """
    check_prior(prior, Gamma, "a Gamma")
    return _gamma_poisson(prior, _read_observations(Poisson.unchecked(), data))


@compiled()
def _gamma_poisson(prior: Gamma, data: Data) -> Update:
    prior = prior.cast(compute_dtype(prior, data))
    posterior = Gamma(prior.concentration + data.sum(), prior.rate + len(data))
    model, predictive = Poisson(posterior.mean()), NegativeBinomial(**posterior.parameters)
    return make_update(
        prior,
        posterior,
        predictive,
        model.rate,
        model.log_prob(data).sum(),
        model.in_support(data).all(),
    )
