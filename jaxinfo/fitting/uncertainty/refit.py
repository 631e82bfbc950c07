"""Rebuilding the likelihood of a finished fit, for standard errors and the bootstrap."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import Numbers, Scalar, is_traced
from jaxinfo._core.deferred_checks import report_if
from jaxinfo._core.pytrees.record import Record
from jaxinfo._core.tracing.closures import TracedFunction
from jaxinfo.fitting.data.inputs import check_sample, read_model_and_data
from jaxinfo.fitting.data.model import Model
from jaxinfo.fitting.data.sample import RawSample, report_if_invalid
from jaxinfo.fitting.likelihood import Likelihood, read_prior
from jaxinfo.fitting.mle.grouped import GroupedResult
from jaxinfo.fitting.mle.preparation import make_family_likelihood, standardize_sample
from jaxinfo.fitting.regression.layout import Layout
from jaxinfo.fitting.regression.regression_data import read_likelihood
from jaxinfo.fitting.result import FitResult


class Refit(Record):
    """A likelihood initialized at a fit's optimum, and three scalars recorded by the fit."""

    likelihood: Likelihood
    loss: Scalar
    total_weight: Scalar
    prior_value: Scalar

    @classmethod
    def of(cls, likelihood: Likelihood, result: Any) -> "Refit":
        return cls(likelihood, result.loss, result.problem.total_weight, result.problem.prior_value)

    def get_optimum(self) -> PyTree:
        return self.likelihood.get_given_start()

    def has_different_data(self, data_loss: Scalar) -> Bool[Array, ""]:
        """Return True if the data, the weights, `model_fn` or `log_prior` differ from the fit's."""
        likelihood = self.likelihood
        return jnp.isfinite(self.loss) & ~(
            jnp.isclose(data_loss + likelihood.loss_offset, self.loss, 1e-3, 1e-3)
            & jnp.isclose(likelihood.sample.total_weight, self.total_weight, 1e-4)
            & jnp.isclose(
                likelihood.compute_log_prior(self.get_optimum()), self.prior_value, 1e-3, 1e-3
            )
        )


def check_result(result: FitResult, data: Any) -> None:
    if not isinstance(result, FitResult) or result.problem is None:
        raise TypeError("`result` must come from `fit` or `fit_model`.")
    if result.problem.model_fn is not None and not (isinstance(data, tuple) and len(data) == 2):
        raise TypeError("For a result of `fit_model`, `data` must be the tuple (inputs, targets).")


def read_refit(
    result: FitResult, data: Any, weights: Numbers | None
) -> tuple[Refit, Layout | None]:
    """Return the `Refit` of one result and, for `fit_model`, the layout of its parameters."""
    check_result(result, data)
    specification = result.problem
    assert specification is not None
    if jnp.ndim(result.status):
        hint = "jax.vmap over it and its data"
        hint = "its `.group(label)` and those rows" if isinstance(result, GroupedResult) else hint
        raise ValueError(f"`result` is a batch of fits. Use {hint}.")
    if specification.model_fn is not None:
        model_fn = specification.model_fn.restore()
        log_prior = None if specification.log_prior is None else specification.log_prior.restore()
        likelihood, layout = read_likelihood(model_fn, result.params, data, weights, log_prior)
        return Refit.of(likelihood, result), layout
    model, raw, prior = read_problem(result, data, weights)
    standard = standardize_sample(model.template, raw)
    report_if_invalid(standard[0], lambda: check_sample(model, raw, data, weights))
    return Refit.of(make_family_likelihood(model, standard, prior), result), None


def read_problem(
    result: FitResult, data: Any, weights: Numbers | None
) -> tuple[Model, RawSample, TracedFunction | None]:
    """Return the model, rows and prior of a result of `fit`, with its optimum as the start."""
    specification = result.problem
    assert specification is not None
    model, raw = read_model_and_data(
        result.distribution, specification.fixed, data, weights, specification.missing
    )
    log_prior = None if specification.log_prior is None else specification.log_prior.restore()
    return model, raw, read_prior(log_prior, model.get_result_shapes)


def check_data_unchanged(data_differs: Bool[Array, ""]) -> None:
    def report() -> None:
        raise ValueError(
            "`data` and `weights` must be those that `result` was fitted to: for one group, only "
            "its rows. Values captured by `model_fn` or `log_prior` must not have changed since."
        )

    if not is_traced(data_differs):
        report_if(data_differs, report)
