"""Masks, Gaussian vectors, mixtures, products, samples and other libraries' distributions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats
from sklearn import datasets, mixture

import jaxinfo as ji
from tests.families import COV, LOC
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, f32

KEY = jax.random.key(0)


def test_masks_temperatures_and_axes():
    logits = f32([[1, 2], [3, 4], [0, 9]])
    d = ji.Categorical(logits=logits, where=[[True], [True], [False]], temperature=[1, 2], axis=0)
    assert_close(d.probs, special.softmax([[1, 3, -np.inf], [1, 2, -np.inf]], 1))
    assert_all_finite(d.unconstrain())
    chex.assert_trees_all_equal(d.constrain(d.unconstrain()), d)
    assert_close(ji.Categorical(probs=[0.2, 0.2, 0.6], where=[0, 1, 1]).probs, [0, 0.25, 0.75])
    assert_close(ji.Categorical(probs=[0.2, 0.8], temperature=0.5).probs, [1 / 17, 16 / 17])
    padded = ji.Categorical(probs=[[0.5, 0.5], [0, 0]], where=[[True], [False]])
    assert_close(ji.entropy(padded, base=2), [1, 0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ji.Categorical(), "exactly one"),
        (lambda: ji.Categorical(probs=[0, 0]), "sum to 1"),
        (lambda: ji.Categorical(probs=[2, 3], where=[True, True]), "sum to 1"),
        (lambda: ji.Categorical(logits=1.0), "vector"),
        (lambda: ji.Categorical(logits=np.zeros((2, 2)), where=[True, False]), "rank"),
        (lambda: ji.Categorical(logits=[0, 0], where=[0, -1e9]), "booleans"),
        (lambda: ji.Categorical(logits=[0, 0], temperature=0), "temperature"),
        (lambda: ji.Categorical(logits=np.zeros((3, 2)), temperature=np.ones((3, 1))), "classes"),
        (lambda: ji.Normal([0, 0], [1, 1, 1]), "broadcast"),
        (lambda: ji.Normal(0, [[1, 1], [1, -2]]), "row 1, column 1 it is -2"),
        (lambda: jax.jit(lambda loc: ji.Normal(loc, -1))(0.0), "scale"),
        (lambda: ji.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: ji.MultivariateNormal([0, 0], [1, 1]), "DiagonalNormal"),
        (lambda: ji.MultivariateNormal(LOC, scale_tril=COV), "lower triangular"),
        (lambda: ji.MultivariateNormal([0, 0], COV), "2 coordinates"),
        (lambda: ji.MultivariateNormal(LOC, COV).log_prob(np.zeros((3, 5))), "event shape"),
        (lambda: ji.MultivariateNormal(LOC, COV).marginal([0, 3]), "below 3"),
        (lambda: ji.MultivariateNormal(LOC, COV).mutual_information([0], [0, 1]), "disjoint"),
        (lambda: ji.Mixture([0.5, 0.5], ji.Normal([0, 0, 0], 1)), "must end in"),
        (lambda: ji.Mixture([1, 2], ji.Normal([0, 0], 1)), "weights"),
        (lambda: ji.Independent(ji.Normal(0, 1), 1), "ndims"),
        (lambda: ji.Empirical(np.arange(5) + 10**12), "jax_enable_x64"),
    ],
)
def test_invalid_arguments_raise_errors_that_name_them(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("form", ["cov", "scale_tril", "precision"])
@pytest.mark.slow
def test_gaussian_marginals_and_conditionals(form):
    cov, loc = np.array(COV), np.array(LOC)
    forms = {"cov": cov, "scale_tril": np.linalg.cholesky(cov), "precision": np.linalg.inv(cov)}
    d = ji.MultivariateNormal(loc, **{form: forms[form]})
    for name, matrix in forms.items():
        assert_close_in_norm(getattr(d, name), matrix)
    assert_close(d.marginal([2, 0]).cov, cov[np.ix_([2, 0], [2, 0])])
    given, gain = d.conditional([1], [[3.0], [-1.0]]), cov[[0, 2], 1] / cov[1, 1]
    assert_close(given.loc, [loc[[0, 2]] + 4 * gain, loc[[0, 2]]])
    assert_close(given.cov, cov[np.ix_([0, 2], [0, 2])] - np.outer(gain, cov[1, [0, 2]]))
    information = np.log(cov[1, 1] * np.linalg.det(cov[::2, ::2]) / np.linalg.det(cov)) / 2
    assert_close(d.mutual_information([2, 0], [1]), information)
    assert_close(d.mahalanobis([0, 0, 0]), np.sqrt(loc @ np.linalg.solve(cov, loc)))
    assert_close(jax.grad(d.mahalanobis)(f32(LOC)), np.zeros(3))


@pytest.mark.parametrize("rho", f32([1e-5, 0.5, 0.999999]))
def test_gaussian_information_at_any_correlation(rho):
    def information(rho):
        return ji.MultivariateNormal([0, 0], [[1, rho], [rho, 1]]).mutual_information(0, 1)

    exact = np.float64(rho)
    expected = [-np.log1p(-(exact**2)) / 2, exact / (1 - exact**2)]
    assert_close(jax.value_and_grad(information)(rho), expected, 1e-4)


def test_diagonal_gaussian_marginals_and_conditionals():
    d = ji.DiagonalNormal([1, 2, 3], [4, 5, 6])
    assert_close(d.marginal([-1]).scale, [6])
    assert_close(d.conditional(1, [0.0, 9.0]).loc, [[1, 3], [1, 3]])
    assert d.mutual_information([0], [1, 2]) == 0


@pytest.mark.parametrize(
    ("components", "peers"),
    [
        (ji.Normal([0, 1.5], [1, 0.7]), stats.norm([0, 1.5], [1, 0.7])),
        (ji.Gamma([4, 9], [2, 3]), stats.gamma([4, 9], scale=[1 / 2, 1 / 3])),
    ],
    ids=["Normal", "Gamma"],
)
@pytest.mark.slow
def test_a_mixture_against_quadrature(components, peers):
    d = ji.Mixture([0.4, 0.6], components)

    def pdf(x):
        return peers.pdf(x) @ [0.4, 0.6]

    def moment(order, center=0):
        return integrate.quad(lambda x: pdf(x) * (x - center) ** order, -12, 30, points=[0])[0]

    mean, variance = moment(1), moment(2, moment(1))
    expected = [mean, variance, moment(3, mean) / variance**1.5, moment(4, mean) / variance**2]
    assert_close([d.mean(), d.variance(), d.skewness(), d.kurtosis() + 3], expected)
    assert_close([d.log_prob(1.0), d.cdf(1.0)], [np.log(pdf(1)), peers.cdf(1) @ [0.4, 0.6]])
    assert_close(d.mode(), optimize.minimize_scalar(lambda x: -pdf(x), [1, 2]).x, 1e-3)
    samples = np.float64(d.sample(KEY, 20_000))
    assert stats.kstest(samples, lambda x: peers.cdf(x[:, None]) @ [0.4, 0.6]).pvalue > 1e-3


@pytest.mark.slow
def test_batched_mixtures_of_vectors():
    locs = f32(np.random.default_rng(0).normal(size=(4, 2, 3)))
    d = ji.Mixture([0.25, 0.75], ji.MultivariateNormal(locs, COV))
    assert (d.batch_shape, d.event_shape, d.sample(KEY, 5).shape) == ((4,), (3,), (5, 4, 3))
    loc_difference = locs[:, 0] - locs[:, 1]
    assert_close(
        d.covariance(),
        COV + 3 / 16 * loc_difference[:, :, None] * loc_difference[:, None],
        atol=1e-6,
    )
    densities = [[stats.multivariate_normal(m, COV).pdf(LOC) for m in pair] for pair in locs]
    joint = np.array(densities) * [0.25, 0.75]
    assert_close(d.log_prob(LOC), np.log(joint.sum(1)))
    assert_close(d.responsibilities(LOC), joint / joint.sum(1, keepdims=True))
    assert_close(jax.grad(lambda x: d.log_prob(x).sum())(d.mode()), np.zeros((4, 3)), atol=1e-5)


def test_discrete_mixture_has_an_integer_mode():
    k = np.arange(200)
    best = k[(stats.poisson([30, 38]).pmf(k[:, None]) @ [0.5, 0.5]).argmax()]
    assert ji.Mixture([0.5, 0.5], ji.Poisson([30, 38])).mode() == best


def test_independent_sums_over_reinterpreted_axes():
    shapes = f32([[1, 2, 3], [4, 5, 6]])
    p, q = (ji.Independent(ji.Gamma(shapes, rate), 1) for rate in (1, 2))
    assert (p.batch_shape, p.event_shape, p.sample(KEY, 7).shape) == ((2,), (3,), (7, 2, 3))
    assert_close(p.log_prob([1, 2, 3]), stats.gamma(shapes).logpdf([1, 2, 3]).sum(1))
    assert_close(ji.entropy(p), stats.gamma(shapes).entropy().sum(1))
    assert_close(ji.kl_divergence(p, q), shapes.sum(1) * (1 - np.log(2)))
    normals = ji.Independent(ji.Normal([1e-4, 0], 1), 1)
    assert_close(ji.kl_divergence(normals, ji.IsotropicNormal([0, 0], 1)), 5e-9)


@pytest.mark.slow
def test_empirical_cross_entropy_equals_fit_loss():
    data, weights = datasets.load_iris().data, np.arange(150) % 3
    sample = ji.Empirical(data, weights)
    peer = stats.multivariate_normal(
        np.average(data, 0, weights), np.cov(data.T, bias=True, fweights=weights)
    )
    result = ji.fit(ji.MultivariateNormal, data, weights=weights)
    loss, gradients = jax.value_and_grad(ji.cross_entropy, 1)(sample, result.distribution)
    assert_close([loss, result.loss], [-np.average(peer.logpdf(data), weights=weights)] * 2)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradients)) < 1e-3
    assert_close(sample.covariance(), peer.cov)
    assert ji.kl_divergence(sample, result.distribution) == np.inf


def test_a_point_mass():
    d = ji.Dirac([1.0, 2.0])
    assert_close(d.log_prob(1.0), [0, -np.inf])
    assert_close(
        [d.cdf(1.0), d.mode(), d.variance(), ji.entropy(d)], [[1, 0], [1, 2], [0, 0], [0, 0]]
    )
    assert_close(d.sample(KEY, 2), [[1, 2], [1, 2]])
    assert_close(ji.kl_divergence(d, ji.Poisson(3.0)), -stats.poisson(3).logpmf([1, 2]))
    assert_close(
        ji.cross_entropy(d, ji.IsotropicNormal([0, 0], 1)), -stats.norm.logpdf([1, 2]).sum()
    )


def make_foreign_distributions(library):
    v, w, loc, cov = (jnp.asarray(x) for x in ([0.5, 2.0, 3.0], [0.25, 0.25, 0.5], LOC, COV))
    with jax.numpy_rank_promotion("allow"):
        common = [
            library.Normal(loc, v),
            library.Gamma(v + 1, w),
            library.Beta(v + 1, w + 1),
            library.Dirichlet(v + 1),
            library.Laplace(loc, v),
            library.Uniform(-v, w),
            library.Bernoulli(probs=w),
            library.Categorical(logits=loc),
            library.Multinomial(5, probs=w),
            library.Independent(library.Normal(loc, v), 1),
            library.MixtureSameFamily(library.Categorical(probs=w), library.Normal(loc, v)),
        ]
        if library.__name__ == "distrax":
            return [
                *common,
                library.MultivariateNormalDiag(loc, v),
                library.MultivariateNormalTri(loc, jnp.triu(cov), is_lower=False),
                library.MultivariateNormalFullCovariance(loc, cov),
                library.Softmax(loc, 2.0),
            ]
        return [
            *common,
            library.MultivariateNormal(loc, cov),
            library.Binomial(9, logits=loc),
            library.Poisson(v),
            library.StudentT(v + 1, loc, w),
            library.LogNormal(loc, w),
            library.Exponential(2.0).expand([3]).to_event(1),
        ]


@pytest.mark.slow
@pytest.mark.parametrize("module", ["distrax", "numpyro.distributions"])
def test_distrax_and_numpyro(module):
    for expected in make_foreign_distributions(pytest.importorskip(module)):
        actual = ji.as_distribution(expected)
        assert (actual.batch_shape, actual.event_shape) == (
            expected.batch_shape,
            expected.event_shape,
        )
        x = np.asarray(actual.mode() if actual.is_discrete else actual.mean())  # not on an edge
        with jax.numpy_rank_promotion("allow"):
            assert_close(actual.log_prob(x), expected.log_prob(x), atol=1e-5)
    with pytest.raises(TypeError, match="as_distribution"):
        ji.entropy(expected)
    with pytest.raises(TypeError, match="no family"):
        ji.as_distribution(stats.norm())


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_scikit_learn(kind):
    data = datasets.load_iris().data
    peer = mixture.GaussianMixture(3, covariance_type=kind, random_state=0).fit(data)
    assert_close(ji.as_distribution(peer).log_prob(data), peer.score_samples(data), atol=3e-5)
