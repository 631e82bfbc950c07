"""The table of families that drives the shared tests. A new family adds one row."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from scipy import integrate, special, stats

import jaxinfo as ji


@dataclass
class Family:
    """`p` and `q` are two sets of arguments. `peer` builds SciPy's equivalent from such a set."""

    name: str
    build: Callable
    peer: Callable
    p: dict
    q: dict
    outside: list
    invalid: dict
    fixed: dict = field(default_factory=dict)  # passed to `fit`
    model: object = None  # for `fit`, if `build` is not a class

    def make(self, arguments, dtype=np.float32):
        return self.build(**{k: np.asarray(v, dtype) for k, v in arguments.items()})


def make_finite_peer(probs, values=None):
    probs = np.asarray(probs) / np.sum(probs)
    return stats.rv_discrete(values=(range(len(probs)) if values is None else values, probs))


def make_empirical_peer(points, weights):
    values, groups = np.unique(points, return_inverse=True)
    return make_finite_peer(np.bincount(groups, weights), values)


class PrincipalVonMises(stats.rv_continuous):
    """SciPy's density on [−π, π], with the moments of the angle from the mean direction."""

    def _argcheck(self, mu, kappa):
        return kappa > 0

    def _pdf(self, x, mu, kappa):
        return stats.vonmises.pdf(x - mu, kappa)

    def _rvs(self, mu, kappa, size=None, random_state=None):
        return random_state.vonmises(mu, kappa, size)

    def _entropy(self, mu, kappa):
        return stats.vonmises.entropy(kappa)

    def _stats(self, mu, kappa):
        mu, kappa = mu.item(), kappa.item()

        def moment(n):
            return integrate.quad(lambda x: x**n * self._pdf(x, 0, kappa), -np.pi, np.pi)[0]

        return mu, moment(2), 0, moment(4) / moment(2) ** 2 - 3


class InflatedPoisson(stats.rv_discrete):
    def _argcheck(self, rate, zeros):
        return rate > 0

    def _pmf(self, k, rate, zeros):
        return zeros * (k == 0) + (1 - zeros) * stats.poisson.pmf(k, rate)

    def _cdf(self, k, rate, zeros):
        return zeros + (1 - zeros) * stats.poisson.cdf(k, rate)

    def _sf(self, k, rate, zeros):
        return (1 - zeros) * stats.poisson.sf(k, rate)

    def _rvs(self, rate, zeros, size=None, random_state=None):
        return random_state.poisson(rate, size) * (random_state.random(size) >= zeros)


def make_truncated_normal_peer(loc, scale, low, high):
    return stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)


def get_leaves_by_name(d):
    return {path[-1].name: leaf for path, leaf in jax.tree.leaves_with_path(d)}


INFLATED_POISSON = InflatedPoisson(name="inflated_poisson")
VON_MISES = PrincipalVonMises(a=-np.pi, b=np.pi)
COV = [[2.0, 0.5, -0.25], [0.5, 1.0, 0.125], [-0.25, 0.125, 0.75]]
OTHER_COV = [[1.0, -0.25, 0], [-0.25, 3.0, 1], [0, 1, 2]]
LOC, OTHER_LOC, FAR = [0.5, -1, 2], [0, 0.25, 1], [[np.inf, 0, 0]]

# fmt: off
FAMILIES = [
    Family("Categorical", ji.Categorical, lambda logits: make_finite_peer(special.softmax(logits)),
           {"logits": [0.5, -1, 2]}, {"logits": [0, 1, 0.25]}, [-1, 3, 0.5], {"logits": [0, np.inf, 0]}),
    Family("Categorical probs", ji.Categorical, make_finite_peer,
           {"probs": [0.25, 0.125, 0.625]}, {"probs": [0.5, 0.25, 0.25]}, [7], {"probs": [1, 1, 1]}),
    Family("Bernoulli", ji.Bernoulli, lambda probs: stats.bernoulli(probs),
           {"probs": 0.25}, {"probs": 0.625}, [-1, 2, 0.5], {"probs": 1.5}),
    Family("Binomial", ji.Binomial, lambda total_count, logits: stats.binom(int(total_count), special.expit(logits)),
           {"total_count": 12, "logits": 0.75}, {"total_count": 12, "logits": -0.5}, [-1, 13, 2.5], {"total_count": 2.5},
           {"total_count": 12}),
    Family("Multinomial", ji.Multinomial, lambda total_count, probs: stats.multinomial(int(total_count), probs / np.sum(probs)),
           {"total_count": 7, "probs": [0.25, 0.125, 0.625]}, {"total_count": 7, "probs": [0.5, 0.25, 0.25]},
           [[1, 1, 1], [8, -1, 0], [0.5, 0.5, 6]], {"total_count": -1}),
    Family("Poisson", ji.Poisson, lambda rate: stats.poisson(rate),
           {"rate": 3.5}, {"rate": 5}, [-1, 0.5, np.inf], {"rate": -1}),
    Family("NegativeBinomial", ji.NegativeBinomial, lambda concentration, rate: stats.nbinom(concentration, rate / (1 + rate)),
           {"concentration": 4.5, "rate": 1.25}, {"concentration": 2, "rate": 0.75}, [-1, 0.5, np.inf], {"rate": 0}),
    Family("Logistic", ji.Logistic, lambda loc, scale: stats.logistic(loc, scale),
           {"loc": 1, "scale": 2}, {"loc": -0.5, "scale": 3}, [np.inf, -np.inf], {"scale": 0}),
    Family("VonMises", ji.VonMises, lambda loc, concentration: VON_MISES(loc, concentration),
           {"loc": 0.5, "concentration": 2.5}, {"loc": -1, "concentration": 0.75}, [np.inf], {"concentration": 0}),
    Family("GeneralizedExtremeValue", ji.GeneralizedExtremeValue, lambda loc, scale, tail: stats.genextreme(-tail, loc, scale),
           {"loc": 1, "scale": 2, "tail": -0.25}, {"loc": 0, "scale": 3, "tail": 0}, [12, -np.inf], {"scale": 0}),
    Family("GeneralizedPareto", ji.GeneralizedPareto, lambda scale, tail: stats.genpareto(tail, scale=scale),
           {"scale": 2, "tail": 0.125}, {"scale": 3, "tail": 0}, [-1, np.inf], {"tail": np.inf}),
    Family("Uniform", ji.Uniform, lambda low, high: stats.uniform(low, high - low),
           {"low": -1, "high": 2}, {"low": -2, "high": 4}, [-1.5, 3], {"high": -3}),
    Family("Normal", ji.Normal, lambda loc, scale: stats.norm(loc, scale),
           {"loc": 1, "scale": 2}, {"loc": -0.5, "scale": 3}, [np.inf, -np.inf], {"scale": 0}),
    Family("LogNormal", ji.LogNormal, lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
           {"loc": 0.5, "scale": 0.25}, {"loc": 0, "scale": 0.5}, [0, -1], {"scale": -1}),
    Family("Exponential", ji.Exponential, lambda rate: stats.expon(scale=1 / rate),
           {"rate": 1.5}, {"rate": 0.5}, [-1, np.inf], {"rate": 0}),
    Family("Laplace", ji.Laplace, lambda loc, scale: stats.laplace(loc, scale),
           {"loc": 1, "scale": 2}, {"loc": -0.5, "scale": 3}, [np.inf], {"loc": np.inf}),
    Family("StudentT", ji.StudentT, lambda df, loc, scale: stats.t(df, loc, scale),
           {"df": 9, "loc": 1, "scale": 2}, {"df": 5, "loc": 0, "scale": 1}, [-np.inf], {"df": 0}),
    Family("Gamma", ji.Gamma, lambda concentration, rate: stats.gamma(concentration, scale=1 / rate),
           {"concentration": 4.5, "rate": 2}, {"concentration": 2, "rate": 0.75}, [-1, 0], {"concentration": -1}),
    Family("Weibull", ji.Weibull, lambda concentration, scale: stats.weibull_min(concentration, scale=scale),
           {"concentration": 2.5, "scale": 2}, {"concentration": 1.5, "scale": 3}, [-1, 0, np.inf], {"scale": 0}),
    Family("Beta", ji.Beta, lambda alpha, beta: stats.beta(alpha, beta),
           {"alpha": 3, "beta": 7.5}, {"alpha": 2, "beta": 2.5}, [-0.5, 0, 1, 2], {"beta": 0}),
    Family("Dirichlet", ji.Dirichlet, lambda concentration: stats.dirichlet(concentration),
           {"concentration": [2, 3.5, 6]}, {"concentration": [1.5, 2, 2]}, [[0.5, 0.5, 0.5], [-0.5, 1, 0.5]],
           {"concentration": [1, 0, 1]}),
    Family("MultivariateNormal", ji.MultivariateNormal, lambda loc, cov: stats.multivariate_normal(loc, cov),
           {"loc": LOC, "cov": COV}, {"loc": OTHER_LOC, "cov": OTHER_COV}, FAR, {"cov": np.triu(COV)}),
    Family("DiagonalNormal", ji.DiagonalNormal, lambda loc, scale: stats.multivariate_normal(loc, scale**2),
           {"loc": LOC, "scale": [1, 2, 0.5]}, {"loc": OTHER_LOC, "scale": [2, 2.5, 1]}, FAR, {"scale": [1, -1, 1]}),
    Family("IsotropicNormal", ji.IsotropicNormal, lambda loc, scale: stats.multivariate_normal(loc, scale**2),
           {"loc": LOC, "scale": 1.5}, {"loc": OTHER_LOC, "scale": 2}, FAR, {"scale": -1}),
    Family("Truncated", lambda loc, scale, low, high: ji.Truncated(ji.Normal(loc, scale), low, high), make_truncated_normal_peer,
           {"loc": 1, "scale": 2, "low": 0, "high": 6}, {"loc": -0.5, "scale": 3, "low": -1, "high": 8}, [-0.5, 7],
           {"low": 7}, model=ji.Truncated.of(ji.Normal, 0, 6)),
    Family("ZeroInflated", lambda rate, zero_prob: ji.ZeroInflated(ji.Poisson(rate), zero_prob),
           lambda rate, zero_prob: INFLATED_POISSON(rate, zero_prob), {"rate": 3.5, "zero_prob": 0.25},
           {"rate": 5, "zero_prob": 0.125}, [-1, 0.5], {"zero_prob": 1.5}, model=ji.ZeroInflated.of(ji.Poisson)),
    Family("Empirical", ji.Empirical, make_empirical_peer,
           {"points": [1, 4, 1, 9], "weights": [1, 2, 3, 1]}, {"points": [9, 4, 2, 1], "weights": [1, 1, 1, 2]},
           [0, 1.5], {"weights": [1, -1, 1, 1]}),
]
# fmt: on

BY_NAME = {family.name: family for family in FAMILIES}


def make_peer(family, arguments):
    return family.peer(**{k: np.asarray(v, np.float64) for k, v in arguments.items()})


def peer_log_prob(peer, x):
    x = np.asarray(x, np.float64)
    if hasattr(peer, "alpha") and x.ndim == 2:  # SciPy's Dirichlet wants exact columns
        return peer.logpdf((x / x.sum(-1, keepdims=True)).T)
    return peer.logpmf(x) if hasattr(peer, "logpmf") else peer.logpdf(x)


def log_beta(*a):
    return mp.fsum(map(mp.loggamma, a)) - mp.loggamma(mp.fsum(a))


def dirichlet_entropy(*a):
    total = mp.fsum(a)
    return log_beta(*a) + mp.fsum((x - 1) * (mp.digamma(total) - mp.digamma(x)) for x in a)


def dirichlet_kl(a, b):
    terms = ((x - y) * (mp.digamma(x) - mp.digamma(mp.fsum(a))) for x, y in zip(a, b, strict=True))
    return log_beta(*b) - log_beta(*a) + mp.fsum(terms)


class Gumbel(ji.Distribution):
    """A user's family with only a density, which overflows on the left."""

    _constraints = {"loc": ji.constraints.real, "scale": ji.constraints.positive}

    def __init__(self, loc, scale):
        self._set_parameters(loc=loc, scale=scale)

    def _log_density(self, x):
        z = (x - self.loc) / self.scale
        return -z - jnp.exp(-z) - jnp.log(self.scale)
