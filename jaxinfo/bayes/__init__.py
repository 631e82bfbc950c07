"""Bayes' rule: on tables, for conjugate priors, and by Laplace's approximation."""

from jaxinfo.bayes.counts import beta_binomial, dirichlet_categorical, gamma_poisson
from jaxinfo.bayes.gaussian import gaussian_mean, linear_regression
from jaxinfo.bayes.laplace import Approximation, laplace
from jaxinfo.bayes.named_normal import NamedNormal
from jaxinfo.bayes.predictive import BetaBinomial
from jaxinfo.bayes.result import Update
from jaxinfo.bayes.tables import model_probabilities, update
from jaxinfo.distributions.negative_binomial import NegativeBinomial

__all__ = [
    "Approximation",
    "BetaBinomial",
    "NamedNormal",
    "NegativeBinomial",
    "Update",
    "beta_binomial",
    "dirichlet_categorical",
    "gamma_poisson",
    "gaussian_mean",
    "laplace",
    "linear_regression",
    "model_probabilities",
    "update",
]
