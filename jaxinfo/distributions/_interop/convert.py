"""Convert other libraries' distributions. They are matched by class name, and not imported."""

import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxinfo._core.arrays import is_traced
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.deferred_checks import suspend_deferral
from jaxinfo._kernels.gaussian.triangular import triangularize
from jaxinfo.distributions._interop.foreign_bijectors import (
    distribute_non_trainable,
    get_library_and_name,
)
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.beta import Beta
from jaxinfo.distributions.binomial import Binomial
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.dirichlet import Dirichlet
from jaxinfo.distributions.empirical import Dirac
from jaxinfo.distributions.exponential import Exponential
from jaxinfo.distributions.extreme_value import GeneralizedExtremeValue
from jaxinfo.distributions.gamma import Gamma
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.laplace import Laplace
from jaxinfo.distributions.log_normal import LogNormal
from jaxinfo.distributions.logistic import Logistic
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.distributions.multinomial import Multinomial
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.distributions.negative_binomial import NegativeBinomial
from jaxinfo.distributions.normal import DiagonalNormal, IsotropicNormal, Normal
from jaxinfo.distributions.poisson import Poisson
from jaxinfo.distributions.student_t import StudentT
from jaxinfo.distributions.transformed import Transformed
from jaxinfo.distributions.uniform import Uniform
from jaxinfo.distributions.von_mises import VonMises
from jaxinfo.distributions.weibull import Weibull

Converters = dict[str, Callable[[Any], Distribution]]


def _from_gaussian_mixture(model: Any) -> Mixture:
    if not hasattr(model, "means_"):
        raise ValueError("This GaussianMixture is not fitted yet: call its `fit` first.")
    family = {"diag": DiagonalNormal, "spherical": IsotropicNormal}.get(model.covariance_type)
    if family:
        return Mixture(model.weights_, family(model.means_, np.sqrt(model.covariances_)))
    # Factorize before any cast to float32, which could make an ill-conditioned matrix indefinite.
    tril = np.linalg.cholesky(model.covariances_)
    return Mixture(model.weights_, MultivariateNormal(model.means_, scale_tril=tril))


def _get_logits_or_probs(d: Any) -> dict[str, Any]:
    """Return the stored parameter: distrax's `logits` has a NaN gradient at a probability of 0."""
    return {"logits": d.logits} if vars(d).get("_probs") is None else {"probs": d.probs}


def _from_delta(d: Any) -> Dirac:
    if is_traced(d.log_density):
        return Dirac(
            mask_invalid(jnp.asarray(d.v, float), d.log_density == 0, len(d.event_shape)),
            event_ndim=len(d.event_shape),
        )
    if np.any(d.log_density):
        raise ValueError("A Delta with a `compute_log_density` other than 0 is not a distribution.")
    return Dirac(d.v, event_ndim=len(d.event_shape))


def _from_deterministic(d: Any) -> Dirac:
    is_exact = (d.atol == 0) & (d.rtol == 0)
    if is_traced(is_exact):
        return Dirac(mask_invalid(jnp.asarray(d.loc, float), is_exact))
    if not is_exact.all():
        raise ValueError("`atol` and `rtol` must be 0, since a `Dirac` has no tolerance.")
    return Dirac(d.loc)


def _from_gamma_poisson(d: Any) -> NegativeBinomial:
    return NegativeBinomial(d.concentration, d.rate)


_COMMON_CONVERTERS: Converters = {
    "Dirichlet": lambda d: Dirichlet(d.concentration),
    "Gamma": lambda d: Gamma(d.concentration, d.rate),
    "Gumbel": lambda d: GeneralizedExtremeValue(d.loc, d.scale, 0),
    "Laplace": lambda d: Laplace(d.loc, d.scale),
    "Logistic": lambda d: Logistic(d.loc, d.scale),
    "Normal": lambda d: Normal(d.loc, d.scale),
    "Uniform": lambda d: Uniform(d.low, d.high),
    "VonMises": lambda d: VonMises(d.loc, d.concentration),
}
_DISTRAX: Converters = _COMMON_CONVERTERS | {
    "Bernoulli": lambda d: Bernoulli(**_get_logits_or_probs(d)),
    "Beta": lambda d: Beta(d.alpha, d.beta),
    "Categorical": lambda d: Categorical(**_get_logits_or_probs(d)),
    "Deterministic": _from_deterministic,
    "EpsilonGreedy": lambda d: Categorical(probs=d.probs),
    "Greedy": lambda d: Categorical(probs=d.probs),
    "Independent": lambda d: Independent(
        as_distribution(d.distribution), d.reinterpreted_batch_ndims
    ),
    "LogStddevNormal": lambda d: Normal(d.loc, d.scale),
    "MixtureSameFamily": lambda d: Mixture(
        as_distribution(d.mixture_distribution), as_distribution(d.components_distribution)
    ),
    "Multinomial": lambda d: Multinomial(d.total_count, **_get_logits_or_probs(d)),
    "MultivariateNormalDiag": lambda d: DiagonalNormal(d.loc, abs(d.scale_diag)),
    "MultivariateNormalDiagPlusLowRank": lambda d: MultivariateNormal(d.loc, d.covariance()),
    "MultivariateNormalFullCovariance": lambda d: MultivariateNormal(d.loc, d.covariance_matrix),
    "MultivariateNormalTri": lambda d: MultivariateNormal(
        d.loc, scale_tril=triangularize(d.scale.matrix)
    ),
    "Softmax": lambda d: Categorical(logits=d.logits),
    "Transformed": lambda d: Transformed(as_distribution(d.distribution), d.bijector),
}
_NUMPYRO: Converters = _COMMON_CONVERTERS | {
    "BernoulliLogits": lambda d: Bernoulli(logits=d.logits),
    "BernoulliProbs": lambda d: Bernoulli(probs=d.probs),
    "Beta": lambda d: Beta(d.concentration1, d.concentration0),
    "BinomialLogits": lambda d: Binomial(d.total_count, logits=d.logits),
    "BinomialProbs": lambda d: Binomial(d.total_count, probs=d.probs),
    "CategoricalLogits": lambda d: Categorical(logits=d.logits),
    "CategoricalProbs": lambda d: Categorical(probs=d.probs),
    "Cauchy": lambda d: StudentT(1, d.loc, d.scale),
    "Chi2": _COMMON_CONVERTERS["Gamma"],
    "Delta": _from_delta,
    "ExpandedDistribution": lambda d: as_distribution(d.base_dist).broadcast_to(d.batch_shape),
    "Exponential": lambda d: Exponential(d.rate),
    "GammaPoisson": _from_gamma_poisson,
    "GeometricLogits": lambda d: NegativeBinomial(1, jnp.exp(d.logits)),
    "GeometricProbs": lambda d: NegativeBinomial(1, jnp.divide(d.probs, 1 - d.probs)),
    "Independent": lambda d: Independent(as_distribution(d.base_dist), d.reinterpreted_batch_ndims),
    "LogNormal": lambda d: LogNormal(d.loc, d.scale),
    "LowRankMultivariateNormal": lambda d: MultivariateNormal(d.loc, d.covariance_matrix),
    "MixtureSameFamily": lambda d: Mixture(
        as_distribution(d.mixing_distribution), as_distribution(d.component_distribution)
    ),
    "MultinomialLogits": lambda d: Multinomial(d.total_count, logits=d.logits),
    "MultinomialProbs": lambda d: Multinomial(d.total_count, probs=d.probs),
    "MultivariateNormal": lambda d: MultivariateNormal(d.mean, scale_tril=d.scale_tril),
    "NegativeBinomial2": _from_gamma_poisson,
    "NegativeBinomialLogits": _from_gamma_poisson,
    "NegativeBinomialProbs": _from_gamma_poisson,
    "Poisson": lambda d: Poisson(d.rate),
    "StudentT": lambda d: StudentT(d.df, d.loc, d.scale),
    "TransformedDistribution": lambda d: reduce(
        Transformed, d.transforms, as_distribution(d.base_dist)
    ),
    "Weibull": lambda d: Weibull(d.concentration, d.scale),
}


def _as_event(d: Distribution) -> Distribution:
    """FlowJAX has no batch axes."""
    return Independent(d, len(d.batch_shape)).simplify()


_FLOWJAX: Converters = {
    "Beta": lambda d: _as_event(Beta(d.alpha, d.beta)),
    "Cauchy": lambda d: _as_event(StudentT(1, d.loc, d.scale)),
    "Exponential": lambda d: _as_event(Exponential(d.rate)),
    "Gamma": lambda d: _as_event(Gamma(d.base_dist.concentration, 1 / d.bijection.scale)),
    "Gumbel": lambda d: _as_event(_COMMON_CONVERTERS["Gumbel"](d)),
    "Laplace": lambda d: _as_event(Laplace(d.loc, d.scale)),
    "Logistic": lambda d: _as_event(Logistic(d.loc, d.scale)),
    "LogNormal": lambda d: _as_event(LogNormal(d.base_dist.loc, d.base_dist.scale)),
    "MultivariateNormal": lambda d: MultivariateNormal(d.loc, d.covariance),
    "Normal": lambda d: _as_event(Normal(d.loc, d.scale)),
    "StandardNormal": lambda d: _as_event(Normal(jnp.zeros(d.shape), 1)),
    "StudentT": lambda d: _as_event(StudentT(d.df, d.loc, d.scale)),
    "Transformed": lambda d: Transformed(as_distribution(d.base_dist), d.bijection),
    "Uniform": lambda d: _as_event(Uniform(d.minval, d.maxval)),
}
_LIBRARIES: dict[str, Converters] = {
    "distrax": _DISTRAX,
    "flowjax": _FLOWJAX,
    "numpyro": _NUMPYRO,
    "sklearn": {"GaussianMixture": _from_gaussian_mixture},
}


def as_distribution(obj: Any) -> Distribution:
    """Convert a distribution of distrax, NumPyro or FlowJAX, or a fitted `GaussianMixture`.

    Shapes and gradients are preserved. A subclass is rejected, since it may have another density.

    Args:
        obj: the other library's object. A jaxinfo distribution is returned as it is.

    Returns:
        The same distribution, in one of jaxinfo's families.

    Raises:
        TypeError: if jaxinfo has no family for the class of `obj`.
        ValueError: if that family excludes its parameters, as for a geometric `probs` of 1.

    Example:
        >>> from sklearn.mixture import GaussianMixture
        >>> print(ji.as_distribution(GaussianMixture().fit([[1.0], [3.0]])).mean())
        [2.]
    """
    if isinstance(obj, Distribution):
        return obj
    obj = distribute_non_trainable(obj)
    library, name = get_library_and_name(type(obj))
    # A flow's bijection keeps its wrappers, so that `fit` respects its constraints.
    if library == "flowjax" and name != "Transformed":
        obj = sys.modules["paramax"].unwrap(obj)
    if convert := _LIBRARIES.get(library, {}).get(name):
        try:
            with suspend_deferral():
                return convert(obj)
        except ValueError as error:
            raise ValueError(f"Cannot convert {library}'s {name}: {error}") from error
    supported = (
        sorted(_LIBRARIES[library]) if library in _LIBRARIES else f"objects of {list(_LIBRARIES)}"
    )
    raise TypeError(f"jaxinfo has no family for {library}'s {name}. It converts {supported}.")
