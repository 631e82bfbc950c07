"""Maximum likelihood and MAP for every family, with weights, fixed parameters and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn import datasets

import jaxinfo as ji
from tests.families import BY_NAME, FAMILIES, get_leaves_by_name, make_peer, peer_log_prob
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, f32

CANCER = datasets.load_breast_cancer(as_frame=True).data
FITTED = [family for family in FAMILIES if family.name not in ("Empirical", "Categorical probs")]


def sample_family(family, arguments, count):
    return f32(make_peer(family, arguments).rvs(size=count, random_state=np.random.default_rng(0)))


@pytest.mark.parametrize("family", FITTED, ids=lambda family: family.name)
@pytest.mark.slow
def test_weighted_fits_are_optima_of_scipys_likelihood(family):
    data, weights = sample_family(family, family.p, 300), np.arange(300) % 4
    repeated = np.repeat(data, weights, 0)
    data[::8], data[4::8] = np.nan, -1e30
    result = ji.fit(family.model or family.build, data, weights=weights, fixed=family.fixed)
    d, leaves = result.distribution, get_leaves_by_name(result.distribution)
    estimates = {k: np.float64(leaves[k] if k in leaves else getattr(d, k)) for k in family.p}
    fixed_names = {*family.fixed, *(("low", "high") if isinstance(d, ji.Truncated) else ())}

    def loss(arguments):
        return -peer_log_prob(make_peer(family, arguments), repeated).mean()

    assert_close(result.loss, loss(estimates))
    rng = np.random.default_rng(1)
    for name in list(set(estimates) - fixed_names) * 6:
        perturbation = 1e-3 * rng.normal(size=estimates[name].shape)
        assert (
            loss(estimates | {name: estimates[name] * (1 + perturbation + perturbation.T)})
            > loss(estimates) - 1e-7
        )


@pytest.mark.parametrize(
    ("family", "data", "optimum"),
    [
        (ji.Gamma, CANCER["mean area"], -7.093665),
        (ji.Gamma(1, 1), CANCER["mean area"], -7.093665),
        (ji.Beta, CANCER["mean smoothness"], 2.858076),
        (ji.StudentT, CANCER["fractal dimension error"], 4.819261),
        (ji.StudentT, datasets.load_iris().data[:, 0], -1.226932),
        (ji.Gamma, list(range(1947, 1963)), -2.947117),
    ],
    ids=[
        "area",
        "area from a distant start",
        "smoothness",
        "fractal error",
        "sepal length",
        "years",
    ],
)
@pytest.mark.slow
def test_known_optima(family, data, optimum):
    assert_close(-ji.fit(family, data).loss, optimum, rtol=0, atol=1e-4)


def test_student_t_is_robust_to_an_outlier_and_an_offset():
    data = f32(np.r_[1e6 + 3 * np.random.default_rng(0).standard_t(2, 568), 1e15])
    centered = np.float64(data) - 1e6
    best = -stats.t.logpdf(centered, *stats.t.fit(centered, 2, loc=0, scale=3)).mean()
    assert ji.fit(ji.StudentT, data).loss < best + 1e-4


@pytest.mark.parametrize(
    ("family", "data", "message"),
    [
        (ji.Gamma, CANCER["mean concavity"], "positive.*13 zeros"),
        (ji.Beta, [0.5, 1], "index 1 it is 1"),
        (ji.Poisson, [1, 2.5], "whole numbers"),
        (ji.Binomial, [1, 2], "total_count"),
        (ji.Categorical, [0, -1], "index 1"),
        (ji.Categorical, [0, 10**7], "numpy.unique"),
        (ji.Multinomial, [[1, 2], [2, 1], [1, 1]], "row 2"),
        (ji.Dirichlet, [[0.5, 0.5], [2, 3]], "row 1"),
    ],
)
def test_data_outside_the_support_is_named(family, data, message):
    with pytest.raises(ValueError, match=message):
        ji.fit(family, data)


@pytest.mark.parametrize(
    "name",
    [
        "Poisson",
        "Gamma",
        "Laplace",
        "StudentT",
        "Multinomial",
        "Uniform",
        "Weibull",
        "VonMises",
        "GeneralizedExtremeValue",
    ],
)
@pytest.mark.slow
def test_non_gaussian_mixture_loss_is_below_that_of_the_true_model(name):
    family = BY_NAME[name]
    other = family.p | {
        "Poisson": {"rate": 14},
        "Gamma": {"concentration": 40},
        "Weibull": {"concentration": 400, "scale": 9},
        "VonMises": {"loc": 3.125, "concentration": 30},
        "Multinomial": {"probs": [0.625, 0.25, 0.125]},
        "Uniform": {"low": 5, "high": 6},
    }.get(name, {"loc": 14})
    data = np.concatenate([sample_family(family, family.p, 300), sample_family(family, other, 200)])
    scores = [peer_log_prob(make_peer(family, arguments), data) for arguments in (family.p, other)]
    result = ji.fit(ji.Mixture.of(family.build, 2), data)
    true_loss = -special.logsumexp(scores, 0, np.c_[[0.6, 0.4]]).mean()
    assert true_loss - 0.04 < result.loss < true_loss


@pytest.mark.slow
def test_mixture_of_independent_bernoullis():
    probs = np.repeat([[0.9] * 5 + [0.1] * 4 + [0], [0.1] * 5 + [0.9] * 4 + [0]], [300, 100], 0)
    data = np.random.default_rng(0).random(probs.shape) < probs
    component = ji.Independent(ji.Bernoulli(probs=np.full(10, 0.5)), 1)
    d = ji.fit(ji.Mixture.of(component, 2), data).distribution
    assert_close(np.sort(d.weights), [0.25, 0.75], atol=0.01)


@pytest.mark.parametrize(
    ("model", "data", "status"),
    [
        (ji.Normal, [3.0] * 9, ji.Status.FLOORED),
        (ji.Gamma, [3.0] * 9, ji.Status.FLOORED),
        (ji.StudentT, [3.0] * 8 + [5], ji.Status.FLOORED),
        (ji.MultivariateNormal, np.random.default_rng(0).normal(size=(5, 8)), ji.Status.FLOORED),
        (ji.Mixture.of(ji.Normal, 4), [1, 1, 1, 2, 2, 2, 7, 7, 7], ji.Status.COLLAPSED),
        (ji.Mixture.of(ji.Normal, 4), [1, 1, 1, 1, 1, 2, 3, 4, 5], ji.Status.COLLAPSED),
    ],
    ids=["constant", "constant Gamma", "tied", "wide", "few values", "duplicates"],
)
@pytest.mark.slow
def test_unbounded_likelihood_is_reported_as_floored_or_collapsed(model, data, status):
    with pytest.warns(ji.ConvergenceWarning):
        result = ji.fit(model, data)
    assert result.status == status
    assert_all_finite(result)


def test_fixed_parameters():
    years = np.arange(1947.0, 1963)
    d = ji.fit(ji.Gamma, years, fixed={"rate": 50.0}).distribution
    assert d.rate == 50
    assert_close(
        d.concentration,
        optimize.brentq(lambda a: special.digamma(a) - np.log(50 * years).mean(), 1, 1e7),
    )
    result = ji.fit(ji.Normal(1900.1, 1), years, fixed=["loc"])
    assert result.distribution.loc == f32(1900.1)
    assert_close(result.distribution.scale, np.sqrt(np.mean((years - 1900.1) ** 2)), 1e-4)
    assert_close([result.aic, result.bic], 32 * np.float64(result.loss) + np.array([2, np.log(16)]))


@pytest.mark.slow
def test_fixed_weights_and_covariance_in_a_mixture():
    data = np.random.default_rng(0).normal(size=(200, 2)) + 20 * (np.arange(200) % 2)[:, None]
    fixed = {"weights": [0.5, 0.5], "cov": [[2, 1], [1, 2]]}
    d = ji.fit(ji.Mixture.of(ji.MultivariateNormal, 2), data, fixed=fixed, restarts=1).distribution
    assert_close(d.components.cov, [fixed["cov"]] * 2)
    assert_close(np.sort(d.components.loc, 0), [data[::2].mean(0), data[1::2].mean(0)], atol=1e-4)


def test_map_is_the_posterior_mode():
    result = ji.fit(ji.Bernoulli, [1] * 6, log_prior=lambda d: ji.Beta(3, 4).log_prob(d.probs))
    assert_close([result.distribution.probs, result.loss], [8 / 11, -np.log(8 / 11)], 1e-4)


@pytest.mark.slow
def test_bic_finds_the_number_of_components():
    data = np.random.default_rng(0).normal(size=200) + 9 * (np.arange(200) % 2)
    selection = ji.select_mixture(ji.Normal, data, [1, 2, 4])
    assert selection.components == 2
    assert_close(
        selection.scores[1],
        2 * np.log(200) - 2 * stats.norm(data.mean(), data.std()).logpdf(data).sum(),
    )
    assert_close(selection.result.bic - selection.result.aic, 5 * (np.log(200) - 2), 1e-4)


@pytest.mark.slow
def test_gradients_through_a_mixture_against_finite_differences(float64):
    rng = np.random.default_rng(0)
    start = ji.Mixture([0.5, 0.5], ji.Gamma([3.0, 30.0], 1.0))

    def compute_statistic(data, weights, strength):
        def log_prior(d):
            return -strength * d.components.rate.sum()

        d = ji.fit(start, data, weights=weights, log_prior=log_prior).distribution
        return d.weights[0] + ji.entropy(d.components)[1]

    point = rng.gamma(np.repeat([3, 20], 30)), rng.uniform(0.5, 2, 60), np.float64(2)
    value_and_grad = jax.jit(jax.value_and_grad(compute_statistic, (0, 1, 2)))
    for i, gradient in enumerate(value_and_grad(*point)[1]):
        direction = rng.normal(size=gradient.shape)
        forward, backward = (
            value_and_grad(*point[:i], point[i] + h * direction, *point[i + 1 :])[0]
            for h in (1e-4, -1e-4)
        )
        assert_close(np.vdot(gradient, direction), (forward - backward) / 2e-4, 1e-4)


@pytest.mark.slow
def test_first_and_second_derivatives_of_a_gaussian_fit():
    data = f32([1000, 1002, 1007, 1003])
    centered = np.float64(data) - data.mean()

    def fit_variance(data, weights=None):
        return ji.fit(ji.Normal, data, weights=weights).distribution.variance()

    gradients = jax.jit(jax.grad(fit_variance, 1))(np.r_[data, 1010], f32([1, 1, 1, 1, 0]))
    assert_close_in_norm(gradients, (np.r_[centered, 7] ** 2 - centered.var()) / 4, 1e-4)
    assert_close_in_norm(jax.jit(jax.hessian(fit_variance))(data), (np.eye(4) - 0.25) / 2, 1e-4)
    assert_close(
        jax.grad(lambda x: ji.fit(ji.Poisson, x).distribution.rate)(jnp.ones(4)), [0.25] * 4
    )


@pytest.mark.slow
def test_second_derivative_of_a_fit_through_a_scan():
    def fit_squared_rate(shift):
        data = np.array([1.0, 2, 3]) + jax.numpy.full(3, shift)
        return ji.fit(ji.Exponential(1.0), data, log_prior=lambda d: -d.rate).distribution.rate ** 2

    # The rate is 3 / (7 + 3·shift).
    result = jax.hessian(lambda shift: jax.lax.map(fit_squared_rate, shift[None])[0])(
        jax.numpy.ones(())
    )
    assert_close(result, 9 * 54 / 10**4, 1e-4)
