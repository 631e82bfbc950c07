"""Choosing actions from posteriors over classes.

A posterior is a `Categorical`, a `Bernoulli`, or probabilities of shape `(*batch, classes)`.
"""

from jaxinfo.decision.actions import bayes_decision, expected_loss, expected_utility
from jaxinfo.decision.classifier import Classifier, fit_classifier
from jaxinfo.decision.posteriors import change_prior, combine

__all__ = [
    "Classifier",
    "bayes_decision",
    "change_prior",
    "combine",
    "expected_loss",
    "expected_utility",
    "fit_classifier",
]
