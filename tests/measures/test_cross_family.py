import itertools

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxinfo as ji
from tests.helpers import assert_close, exact, f32

pytestmark = pytest.mark.rounding

SCIPY_EQUIVALENTS = {
    "Beta": (ji.Beta(2.5, 4), stats.beta(2.5, 4)),
    "Exponential": (ji.Exponential(1.5), stats.expon(scale=1 / 1.5)),
    "Gamma": (ji.Gamma(3.5, 2), stats.gamma(3.5, scale=0.5)),
    "Laplace": (ji.Laplace(0.5, 2), stats.laplace(0.5, 2)),
    "LogNormal": (ji.LogNormal(0.2, 0.4), stats.lognorm(0.4, scale=np.exp(0.2))),
    "Normal": (ji.Normal(1, 1.5), stats.norm(1, 1.5)),
    "StudentT": (ji.StudentT(7, 0, 1), stats.t(7)),
    "Uniform": (ji.Uniform(0, 1), stats.uniform(0, 1)),
    "narrow Uniform": (ji.Uniform(0.25, 0.375), stats.uniform(0.25, 0.125)),
    "wide Uniform": (ji.Uniform(-1, 2), stats.uniform(-1, 3)),
}
FINITE = {
    "Beta": ["Exponential", "Gamma", "Normal", "wide Uniform"],
    "Exponential": ["Gamma", "Normal"],
    "Gamma": ["Exponential", "Normal"],
    "Laplace": ["Normal"],
    "LogNormal": ["Gamma", "Normal"],
    "Normal": ["Laplace"],
    "StudentT": ["Normal"],
    "Uniform": ["Beta", "Exponential", "Gamma", "Normal"],
    "narrow Uniform": ["Beta", "Gamma"],
}
INFINITE = {
    "Normal": ["Beta", "Exponential", "Gamma", "Uniform"],
    "Laplace": ["Beta", "Gamma", "Uniform"],
    "Gamma": ["Beta", "Uniform"],
    "Beta": ["narrow Uniform"],
    "wide Uniform": ["Beta", "Exponential"],
}


def flatten_pairs(table):
    return [(p, q) for p, others in table.items() for q in others]


@pytest.mark.parametrize(("first", "second"), flatten_pairs(FINITE))
@pytest.mark.slow
def test_finite_pairs(first, second):
    (p, p_reference), (q, q_reference) = SCIPY_EQUIVALENTS[first], SCIPY_EQUIVALENTS[second]
    edges = np.unique(np.clip([-300, -10, 0.5, 10, 300], *p_reference.support()))
    cross = sum(
        integrate.quad(lambda x: -p_reference.pdf(x) * q_reference.logpdf(x), a, b)[0]
        for a, b in itertools.pairwise(edges)
    )
    result = jax.jit(lambda p, q: (ji.cross_entropy(p, q), ji.kl_divergence(p, q)))(p, q)
    assert_close(result, [cross, cross - p_reference.entropy()])


@pytest.mark.parametrize(("first", "second"), flatten_pairs(INFINITE))
def test_infinite_pairs(first, second):
    assert ji.kl_divergence(SCIPY_EQUIVALENTS[first][0], SCIPY_EQUIVALENTS[second][0]) == np.inf


@pytest.mark.parametrize("df", [0.5, 2])
def test_kl_to_normal_is_infinite_without_finite_variance(df):
    assert ji.kl_divergence(ji.StudentT(df, 0, 1), ji.Normal(0, 1)) == np.inf


@pytest.mark.parametrize("a", [4, 1e4, 1e8])
def test_kl_of_gamma_near_normal_limit(a):
    shape = mp.mpf(a)
    entropy = shape + mp.loggamma(shape) + (1 - shape) * mp.digamma(shape)
    expected = mp.log(2 * mp.pi * mp.e * shape) / 2 - entropy
    assert_close(ji.kl_divergence(ji.Gamma(a, 1), ji.Normal(a, a**0.5)), expected, 1e-4)


@pytest.mark.parametrize(("probability", "rate"), [(1e-5, 1e-5), (0.3, 2), (0, 2), (1, 2)])
def test_bernoulli_to_poisson(probability, rate):
    p, r = exact(f32([probability, rate]))
    expected = r + (p * mp.log(p / r) if p else 0) + ((1 - p) * mp.log1p(-p) if p < 1 else 0)
    assert_close(ji.kl_divergence(ji.Bernoulli(probs=probability), ji.Poisson(rate)), expected)


def test_kl_between_counts_with_different_supports():
    k = np.arange(11)
    p_reference = stats.binom(10, 0.3).pmf(k)
    result = ji.kl_divergence(ji.Binomial([10, 30], probs=0.3), ji.Binomial(20, probs=0.2))
    assert_close(
        result, [p_reference @ (np.log(p_reference) - stats.binom(20, 0.2).logpmf(k)), np.inf]
    )
    assert_close(
        ji.kl_divergence(p_reference, ji.Poisson(3)),
        p_reference @ (np.log(p_reference) - stats.poisson(3).logpmf(k)),
        1e-4,
    )
    assert ji.kl_divergence(ji.Poisson(1), ji.Binomial(9, probs=0.1)) == np.inf
