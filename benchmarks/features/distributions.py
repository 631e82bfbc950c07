"""The methods of distributions. A size is a number of points."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats as jax_stats
from scipy import stats

import jaxinfo as ji
from benchmarks.feature import NO_GRAD_MODES, Feature, Peer, make_jax_peer
from benchmarks.optional import import_optional

distrax = import_optional("distrax")

SIZES, REDUCED_SIZES = (90, 600_000), (90, 100_000)


def make_positives(rng, size):
    """Return two parameters, and positive points."""
    return np.float32(rng.uniform(2, 6, 2)), np.float32(rng.gamma(3, 0.5, size))


def make_counts(rng, size):
    return np.float32(rng.uniform(2, 60)), np.float32(rng.poisson(30, size))


def make_fractions(rng, size):
    return np.float32(rng.uniform(2, 6, 2)), np.float32(rng.uniform(1e-3, 0.999, size))


def make_vectors(rng, size):
    """Return five means and a Cholesky factor in 10 dimensions, and points."""
    factor = np.tril(rng.random((10, 10))) / 4 + np.eye(10)
    return tuple(map(np.float32, (rng.normal(size=(5, 10)), factor, rng.normal(size=(size, 10)))))


def compute_mixture_distrax(means, factor, x):
    components = distrax.MultivariateNormalTri(means, jnp.broadcast_to(factor, (5, 10, 10)))
    return distrax.MixtureSameFamily(distrax.Categorical(logits=jnp.zeros(5)), components).log_prob(
        x
    )


def define_density(family, peer, inputs=make_positives):
    """Compare `family(*parameters)` with `peer(x, *parameters)` from `jax.scipy.stats`."""
    return Feature(
        inputs,
        SIZES,
        lambda a, x: family(*a).log_prob(x),
        make_jax_peer("jax.scipy", lambda a, x: peer(x, *a)),
    )


def define_scipy_density(family, peer):
    return Feature(
        make_positives,
        SIZES,
        lambda a, x: family(*a).log_prob(x),
        Peer("SciPy", lambda a, x: peer(x, *a)),
    )


def make_successes(rng, size):
    return np.float32(rng.uniform(0.2, 0.8, 1)), np.float32(rng.binomial(40, 0.4, size))


def make_compositions(rng, size):
    return np.float32(rng.uniform(2, 6, 5)), np.float32(rng.dirichlet(np.full(5, 3), size))


def define_sampler(inputs, sizes, family, peer):
    """The two samplers use different algorithms, so only their means are compared."""
    return Feature(
        inputs,
        sizes,
        lambda a, x: family(a).sample(jax.random.key(0), len(x)),
        make_jax_peer("jax.random", lambda a, x: peer(jax.random.key(0), a, (len(x),))),
        NO_GRAD_MODES,
        tolerance=0.3,
        postprocess=np.mean,
    )


FEATURES = {
    "Normal.log_prob": Feature(
        make_positives,
        SIZES,
        lambda a, x: ji.Normal(a[0], a[1]).log_prob(x),
        make_jax_peer("distrax", lambda a, x: distrax.Normal(*a).log_prob(x)),
    ),
    "Gamma.log_prob": Feature(
        make_positives,
        SIZES,
        lambda a, x: ji.Gamma(a[0], a[1]).log_prob(x),
        make_jax_peer("distrax", lambda a, x: distrax.Gamma(*a).log_prob(x)),
    ),
    "StudentT.log_prob": Feature(
        make_positives,
        SIZES,
        lambda a, x: ji.StudentT(a[0], 1.0, a[1]).log_prob(x),
        make_jax_peer("jax.scipy", lambda a, x: jax_stats.t.logpdf(x, a[0], 1.0, a[1])),
    ),
    "Poisson.log_prob": Feature(
        make_counts,
        SIZES,
        lambda rate, x: ji.Poisson(rate).log_prob(x),
        make_jax_peer("jax.scipy", lambda rate, x: jax_stats.poisson.logpmf(x, rate)),
    ),
    "Beta.log_prob": define_density(ji.Beta, jax_stats.beta.logpdf, make_fractions),
    "Exponential.log_prob": define_density(
        lambda rate, _: ji.Exponential(rate),
        lambda x, rate, _: jax_stats.expon.logpdf(x, 0, 1 / rate),
    ),
    "Laplace.log_prob": define_density(ji.Laplace, jax_stats.laplace.logpdf),
    "Logistic.log_prob": define_density(ji.Logistic, jax_stats.logistic.logpdf),
    "Binomial.log_prob": define_density(
        lambda p: ji.Binomial(40, probs=p),
        lambda x, p: jax_stats.binom.logpmf(x, 40, p),
        make_successes,
    ),
    "NegativeBinomial.log_prob": define_density(
        lambda rate: ji.NegativeBinomial(7.0, rate),
        lambda x, rate: jax_stats.nbinom.logpmf(x, 7.0, rate / (1 + rate)),
        make_successes,
    ),
    "VonMises.log_prob": define_density(
        lambda k, _: ji.VonMises(0.0, k),
        lambda x, k, _: jax_stats.vonmises.logpdf(x, k),
        make_fractions,
    ),
    "Truncated.log_prob": define_density(
        lambda loc, scale: ji.Truncated(ji.Normal(loc, scale), 0.0, 90.0),
        lambda x, a, b: jax_stats.truncnorm.logpdf(x, -a / b, (90 - a) / b, a, b),
    ),
    "Transformed.log_prob": define_density(
        lambda loc, scale: ji.Transformed(ji.Normal(loc, scale), ji.bijectors.Exp()),
        lambda x, loc, scale: jax_stats.norm.logpdf(jnp.log(x), loc, scale) - jnp.log(x),
    ),
    "ZeroInflated.log_prob": define_density(
        lambda p: ji.ZeroInflated(ji.Poisson(16.0), p),
        lambda x, p: jnp.log(p * (x == 0) + (1 - p) * jax_stats.poisson.pmf(x, 16.0)),
        make_successes,
    ),
    "Weibull.log_prob": define_scipy_density(
        ji.Weibull, lambda x, k, scale: stats.weibull_min.logpdf(x, k, 0, scale)
    ),
    "GeneralizedExtremeValue.log_prob": define_scipy_density(
        lambda loc, scale: ji.GeneralizedExtremeValue(loc, scale, 0.1),
        lambda x, loc, scale: stats.genextreme.logpdf(x, -0.1, loc, scale),
    ),
    "Dirichlet.log_prob": Feature(
        make_compositions,
        REDUCED_SIZES,
        lambda a, x: ji.Dirichlet(a).log_prob(x),
        make_jax_peer("distrax", lambda a, x: distrax.Dirichlet(a).log_prob(x)),
    ),
    "MultivariateNormal.log_prob": Feature(
        make_vectors,
        REDUCED_SIZES,
        lambda m, s, x: ji.MultivariateNormal(m[0], scale_tril=s).log_prob(x),
        make_jax_peer(
            "distrax", lambda m, s, x: distrax.MultivariateNormalTri(m[0], s).log_prob(x)
        ),
    ),
    "Mixture.log_prob": Feature(
        make_vectors,
        REDUCED_SIZES,
        lambda m, s, x: ji.Mixture(
            np.full(5, 0.2), ji.MultivariateNormal(m, scale_tril=s)
        ).log_prob(x),
        make_jax_peer("distrax", compute_mixture_distrax),
    ),
    "Gamma.cdf": Feature(
        make_positives,
        REDUCED_SIZES,
        lambda a, x: ji.Gamma(a[0], a[1]).cdf(x),
        Peer("SciPy", lambda a, x: stats.gamma.cdf(x, a[0], scale=1 / a[1])),
    ),
    "Beta.cdf": Feature(
        make_fractions,
        REDUCED_SIZES,
        lambda a, x: ji.Beta(a[0], a[1]).cdf(x),
        Peer("SciPy", lambda a, x: stats.beta.cdf(x, *a)),
    ),
    "Gamma.quantile": Feature(
        make_fractions,
        (90, 20_000),
        lambda a, p: ji.Gamma(a[0], a[1]).quantile(p),
        Peer("SciPy", lambda a, p: stats.gamma.ppf(p, a[0], scale=1 / a[1])),
    ),
    "StudentT.quantile": Feature(
        make_fractions,
        (90, 20_000),
        lambda a, p: ji.StudentT(a[0], 1.0, a[1]).quantile(p),
        Peer("SciPy", lambda a, p: stats.t.ppf(p, a[0], 1.0, a[1])),
    ),
    "Gamma.sample": define_sampler(
        make_positives,
        REDUCED_SIZES,
        lambda a: ji.Gamma(a[0], 1.0),
        lambda key, a, shape: jax.random.gamma(key, a[0], shape),
    ),
    "Poisson.sample": define_sampler(make_counts, REDUCED_SIZES, ji.Poisson, jax.random.poisson),
    "Categorical.sample": define_sampler(
        lambda rng, size: (rng.standard_normal(50, np.float32), np.zeros(size)),
        REDUCED_SIZES,
        lambda z: ji.Categorical(logits=z),
        lambda key, z, shape: jax.random.categorical(key, z, shape=shape),
    ),
}
