"""Information measures that you can differentiate, trust in float32, and fit with."""

import sys

from jaxinfo import (
    _serialization,
    align,
    bayes,
    bijectors,
    coding,
    decision,
    estimate,
    explain,
    plot,
)
from jaxinfo._core import constraints
from jaxinfo._core.checks import ConvergenceWarning
from jaxinfo._kernels.backends import kernel_backend
from jaxinfo._serialization import restore_object as restore_object  # pickles call it
from jaxinfo._solver.problem import Status
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._interop.convert import as_distribution
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.beta import Beta
from jaxinfo.distributions.binomial import Binomial
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.dirichlet import Dirichlet
from jaxinfo.distributions.empirical import Dirac, Empirical
from jaxinfo.distributions.exponential import Exponential
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.extreme_value import GeneralizedExtremeValue
from jaxinfo.distributions.gamma import Gamma
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.interval import Interval
from jaxinfo.distributions.laplace import Laplace
from jaxinfo.distributions.linear_categorical import LinearCategorical
from jaxinfo.distributions.log_normal import LogNormal
from jaxinfo.distributions.logistic import Logistic
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.distributions.multinomial import Multinomial
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.distributions.negative_binomial import NegativeBinomial
from jaxinfo.distributions.normal import DiagonalNormal, IsotropicNormal, Normal
from jaxinfo.distributions.pareto import GeneralizedPareto
from jaxinfo.distributions.poisson import Poisson
from jaxinfo.distributions.sharded_categorical import ShardedCategorical
from jaxinfo.distributions.student_t import StudentT
from jaxinfo.distributions.top_k import TopK
from jaxinfo.distributions.transformed import Transformed
from jaxinfo.distributions.truncated import Truncated
from jaxinfo.distributions.uniform import Uniform
from jaxinfo.distributions.von_mises import VonMises
from jaxinfo.distributions.weibull import Weibull
from jaxinfo.distributions.zero_inflated import ZeroInflated
from jaxinfo.fitting.maximum_entropy import maximum_entropy
from jaxinfo.fitting.minimize_kl import minimize_kl
from jaxinfo.fitting.mle.fit import fit
from jaxinfo.fitting.mle.grouped import GroupedResult
from jaxinfo.fitting.regression.fit_model import fit_model
from jaxinfo.fitting.result import FitResult
from jaxinfo.fitting.selection.comparison import Comparison, compare
from jaxinfo.fitting.selection.criteria import select_mixture
from jaxinfo.fitting.streaming.stream import StreamResult, fit_stream
from jaxinfo.fitting.uncertainty.bootstrap import bootstrap
from jaxinfo.fitting.uncertainty.delta_method import delta_method
from jaxinfo.fitting.uncertainty.fisher import fisher_information
from jaxinfo.fitting.uncertainty.parameter_table import ParameterTable
from jaxinfo.fitting.uncertainty.standard_errors import standard_errors
from jaxinfo.measures.blockwise import blockwise_map, blockwise_sum
from jaxinfo.measures.bounds import entropy_bounds, kl_bounds
from jaxinfo.measures.distances import (
    hellinger_distance,
    jeffreys_divergence,
    js_divergence,
    total_variation,
)
from jaxinfo.measures.ensembles import ensemble_information
from jaxinfo.measures.graphs import (
    entropy_rate,
    stationary_distribution,
    topological_entropy,
    von_neumann_entropy,
)
from jaxinfo.measures.joint import (
    conditional_entropy,
    conditional_mutual_information,
    joint_entropy,
    mutual_information,
    normalized_mutual_information,
    pointwise_mutual_information,
    symmetric_conditional_probability,
)
from jaxinfo.measures.monte_carlo import monte_carlo_entropy, monte_carlo_kl
from jaxinfo.measures.pairwise import pairwise_kl
from jaxinfo.measures.quadrature import quadrature_entropy, quadrature_kl
from jaxinfo.measures.renyi import perplexity, renyi_divergence, renyi_entropy, tsallis_entropy
from jaxinfo.measures.sampled import sampled_kl
from jaxinfo.measures.shannon import cross_entropy, entropy, kl_divergence, register_kl, surprisal
from jaxinfo.measures.tables import normalize

__version__ = "0.2.0"

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Comparison",
    "ConvergenceWarning",
    "DiagonalNormal",
    "Dirac",
    "Dirichlet",
    "Distribution",
    "Empirical",
    "Exponential",
    "ExponentialFamily",
    "FitResult",
    "Gamma",
    "GeneralizedExtremeValue",
    "GeneralizedPareto",
    "GroupedResult",
    "Independent",
    "Interval",
    "IsotropicNormal",
    "Laplace",
    "LinearCategorical",
    "LogNormal",
    "Logistic",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "ParameterTable",
    "Poisson",
    "ShardedCategorical",
    "Status",
    "StreamResult",
    "StudentT",
    "TopK",
    "Transformed",
    "Truncated",
    "Uniform",
    "VonMises",
    "Weibull",
    "ZeroInflated",
    "align",
    "as_distribution",
    "bayes",
    "bijectors",
    "blockwise_map",
    "blockwise_sum",
    "bootstrap",
    "coding",
    "compare",
    "conditional_entropy",
    "conditional_mutual_information",
    "constraints",
    "cross_entropy",
    "decision",
    "delta_method",
    "ensemble_information",
    "entropy",
    "entropy_bounds",
    "entropy_rate",
    "estimate",
    "explain",
    "fisher_information",
    "fit",
    "fit_hooks",
    "fit_model",
    "fit_stream",
    "hellinger_distance",
    "jeffreys_divergence",
    "joint_entropy",
    "js_divergence",
    "kernel_backend",
    "kl_bounds",
    "kl_divergence",
    "maximum_entropy",
    "minimize_kl",
    "monte_carlo_entropy",
    "monte_carlo_kl",
    "mutual_information",
    "normalize",
    "normalized_mutual_information",
    "pairwise_kl",
    "perplexity",
    "plot",
    "pointwise_mutual_information",
    "quadrature_entropy",
    "quadrature_kl",
    "register_kl",
    "renyi_divergence",
    "renyi_entropy",
    "sampled_kl",
    "select_mixture",
    "standard_errors",
    "stationary_distribution",
    "surprisal",
    "symmetric_conditional_probability",
    "topological_entropy",
    "total_variation",
    "tsallis_entropy",
    "von_neumann_entropy",
]

_serialization.register_formats(
    sys.modules[__name__], align, bayes, bijectors, coding, decision, estimate, explain
)
