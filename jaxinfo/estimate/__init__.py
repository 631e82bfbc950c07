"""Information measures estimated from samples."""

from jaxinfo.estimate._mi.pairs import mutual_information_matrix, mutual_information_scores
from jaxinfo.estimate.differential import differential_entropy
from jaxinfo.estimate.discrete import discrete_entropy
from jaxinfo.estimate.divergence import kl_divergence
from jaxinfo.estimate.information import (
    conditional_mutual_information,
    mutual_information,
    total_correlation,
    transfer_entropy,
)
from jaxinfo.estimate.selection import select_features
from jaxinfo.estimate.series import (
    approximate_entropy,
    fuzzy_entropy,
    multiscale_entropy,
    permutation_entropy,
    sample_entropy,
)
from jaxinfo.estimate.soft import soft_mutual_information
from jaxinfo.estimate.uncertainty import mutual_information_interval, permutation_test
from jaxinfo.estimate.variational import donsker_varadhan, infonce, nwj

__all__ = [
    "approximate_entropy",
    "conditional_mutual_information",
    "differential_entropy",
    "discrete_entropy",
    "donsker_varadhan",
    "fuzzy_entropy",
    "infonce",
    "kl_divergence",
    "multiscale_entropy",
    "mutual_information",
    "mutual_information_interval",
    "mutual_information_matrix",
    "mutual_information_scores",
    "nwj",
    "permutation_entropy",
    "permutation_test",
    "sample_entropy",
    "select_features",
    "soft_mutual_information",
    "total_correlation",
    "transfer_entropy",
]
