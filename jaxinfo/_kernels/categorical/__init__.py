"""Measures of categorical rows. Each has a tile function, a merge of tiles and a gradient."""

from jaxinfo._kernels.categorical.cross_entropy import cross_entropy
from jaxinfo._kernels.categorical.distances import (
    hellinger_distance,
    js_divergence,
    total_variation,
    weighted_js_divergence,
)
from jaxinfo._kernels.categorical.ensemble import ensemble_information
from jaxinfo._kernels.categorical.entropy import entropy, entropy_of_counts
from jaxinfo._kernels.categorical.kl import jeffreys_divergence, kl_divergence, subtract_probs
from jaxinfo._kernels.categorical.normalizer import log_normalizer, surprisal
from jaxinfo._kernels.categorical.renyi import renyi_divergence, renyi_entropy
from jaxinfo._kernels.categorical.rows import (
    CategoricalParams,
    PerBatch,
    PerClass,
    make_binary_params,
    normalize_rows,
)

__all__ = [
    "CategoricalParams",
    "PerBatch",
    "PerClass",
    "cross_entropy",
    "ensemble_information",
    "entropy",
    "entropy_of_counts",
    "hellinger_distance",
    "jeffreys_divergence",
    "js_divergence",
    "kl_divergence",
    "log_normalizer",
    "make_binary_params",
    "normalize_rows",
    "renyi_divergence",
    "renyi_entropy",
    "subtract_probs",
    "surprisal",
    "total_variation",
    "weighted_js_divergence",
]
