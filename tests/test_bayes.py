import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import datasets

import jaxinfo as ji
from jaxinfo import bayes
from tests.helpers import assert_close, assert_close_in_norm, f32


def test_update_and_model_probabilities():
    update = bayes.update([0.01, 0.99], [[0.9, 0.05], [0.1, 0.95]])
    joint = np.array([[0.009, 0.0495], [0.001, 0.9405]])
    assert_close(update.posterior.probs, joint / joint.sum(1, keepdims=True))
    assert_close(update.log_evidence, np.log(joint.sum(1)))
    assert_close(update.information_gain, stats.entropy(joint, [0.01, 0.99], axis=1))
    assert_close(
        bayes.model_probabilities([-1e6, -1e6 - 2], [0.3, 0.7]),
        special.softmax(np.log([0.3, 0.7]) - [0, 2]),
    )


@pytest.mark.slow
def test_large_log_evidences_keep_their_differences():
    log_evidences = np.array([[-1e6, -1e6 - 0.3], [-1e8, -1e8 - 1], [-1e30, -1e30], [-np.inf, -5]])
    expected = special.softmax(log_evidences - log_evidences[:, 1:] + np.log([0.3, 0.7]), 1)
    assert_close(bayes.model_probabilities(log_evidences, [0.3, 0.7]), expected)


def test_regression_without_rows_raises():
    with pytest.raises(ValueError, match="at least one row"):
        bayes.linear_regression(ji.DiagonalNormal([0, 0], 1), np.zeros((0, 2)), [], 1)


def test_beta_binomial():
    successes, trials = np.array([3, 0, 70_000]), np.array([5, 2, 100_000])
    update = bayes.beta_binomial(ji.Beta(2, 0.5), successes, trials)
    a, b = 2 + successes.sum(), 0.5 + (trials - successes).sum()
    log_coefficients = -np.log1p(trials) - special.betaln(successes + 1, trials - successes + 1)
    assert_close([update.posterior.alpha, update.posterior.beta], [a, b])
    assert_close(
        update.log_evidence, log_coefficients.sum() + special.betaln(a, b) - special.betaln(2, 0.5)
    )
    assert_close(
        update.information_gain,
        -stats.beta(a, b).entropy() - stats.beta(2, 0.5).logpdf(a / (a + b)),
        1e-4,
    )
    predictive, peer = (
        bayes.beta_binomial(ji.Beta(1, 1), [4, 1], 6).predictive,
        stats.betabinom(6, 6, 8),
    )
    assert_close(predictive.log_prob(np.arange(8)), peer.logpmf(np.arange(8)))
    assert_close([predictive.mean(), predictive.variance()], peer.stats())
    assert_close(predictive.sample(jax.random.key(0), 20_000).var(), peer.var(), 0.05)


def test_dirichlet_categorical():
    update = bayes.dirichlet_categorical(ji.Dirichlet([1, 2, 0.5]), [0, 2, 2])
    assert_close(update.predictive.probs, np.array([2, 2, 2.5]) / 6.5)
    assert_close(update.log_evidence, np.log(1 / 3.5 * 0.5 / 4.5 * 1.5 / 5.5))


def test_dirichlet_categorical_takes_a_categorical_column():
    column = pd.Series(pd.Categorical(["low", "high", "high"], ["low", "medium", "high"]))
    prior = ji.Dirichlet([1, 2, 0.5])
    assert_close(bayes.dirichlet_categorical(prior, column).posterior.concentration, [2, 2, 2.5])
    with pytest.raises(ValueError, match="2 categories, but `prior` has 3"):
        bayes.dirichlet_categorical(prior, column.cat.remove_unused_categories())


def test_gaussian_updates_reject_reordered_columns():
    table, targets = pd.DataFrame({"a": [1.0, 2, 4], "b": [1.0, 0, 0]}), [1.0, 2, 3]
    prior, reordered = ji.DiagonalNormal([0, 0], 1), table[["b", "a"]]
    regression = bayes.linear_regression(prior, table, targets, 1)
    mean = bayes.gaussian_mean(prior, table, 1)
    weights = np.linalg.solve(table.T @ table + np.eye(2), table.T @ targets)
    assert_close(regression.predictive(table).loc, table.to_numpy() @ weights)
    for call in (
        lambda: regression.predictive(reordered),
        lambda: bayes.linear_regression(regression.posterior, reordered, targets, 1),
        lambda: mean.predictive.log_prob(reordered),
        lambda: bayes.gaussian_mean(mean.posterior, reordered, 1),
    ):
        with pytest.raises(ValueError, match="same columns"):
            call()


def test_gamma_poisson():
    update = bayes.gamma_poisson(ji.Gamma(2, 0.5), [3, 9])
    first, second, third = (
        stats.nbinom(a, b / (b + 1)) for a, b in [(2, 0.5), (5, 1.5), (14, 2.5)]
    )
    assert_close(update.log_evidence, first.logpmf(3) + second.logpmf(9))
    assert_close(update.predictive.log_prob([0, 5, 40]), third.logpmf([0, 5, 40]))
    assert_close([update.predictive.mean(), update.predictive.variance()], third.stats())
    assert_close(update.predictive.sample(jax.random.key(0), 20_000).var(), third.var(), 0.05)


def test_gaussian_means():
    update = bayes.gaussian_mean(ji.Normal(1, 2), [3, 6], 1)
    assert_close([update.posterior.loc, update.predictive.variance()], [9.25 / 2.25, 1 + 1 / 2.25])
    assert_close(
        update.log_evidence, stats.multivariate_normal([1, 1], np.eye(2) + 4).logpdf([3, 6])
    )
    noise, data = np.array([[2, 1], [1, 3]]), np.array([[1, 2], [4, 0], [2, 2]])
    update = bayes.gaussian_mean(ji.DiagonalNormal([0, 0], [1, 5]), data, noise_cov=noise)
    cov = np.linalg.inv(np.diag([1, 1 / 25]) + 3 * np.linalg.inv(noise))
    assert_close(update.posterior.loc, cov @ np.linalg.solve(noise, data.sum(0)))
    assert_close(update.predictive.cov, cov + noise)
    joint = np.kron(np.eye(3), noise) + np.kron(np.ones((3, 3)), np.diag([1, 25]))
    assert_close(update.log_evidence, stats.multivariate_normal(cov=joint).logpdf(data.ravel()))


def test_unscaled_regression_by_conjugacy_and_laplace():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    design, prior = np.c_[np.ones(len(x)), x], ji.IsotropicNormal(np.zeros(11), 100)
    cov = np.linalg.inv(design.T @ design / 55**2 + np.eye(11) / 100**2)
    mean = cov @ design.T @ y / 55**2
    marginal = np.linalg.cholesky(55**2 * np.eye(len(y)) + 100**2 * design @ design.T)
    evidence = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(marginal)).logpdf(y)

    def log_joint(w):
        return (
            prior.log_prob(w)
            + ji.Normal(jnp.matmul(design, w, precision="highest"), 55).log_prob(y).sum()
        )

    update = bayes.linear_regression(prior, design, y, 55)
    for result in [update, bayes.laplace(log_joint, np.zeros(11))]:
        assert_close(result.log_evidence, evidence, 0, 0.01)
        assert_close_in_norm(result.posterior.loc, mean, 1e-3)
        assert_close(result.posterior.variance(), np.diag(cov), 1e-3)
    assert_close(update.predictive(design[0]).variance(), design[0] @ cov @ design[0] + 55**2)


def test_laplace_value_and_gradient_match_stirling():
    def log_factorial(n):
        return bayes.laplace(lambda x: n * jnp.log(x) - x, 1.0).log_evidence

    expected = [50 * np.log(50) - 50 + np.log(100 * np.pi) / 2, np.log(50) + 0.01]
    assert_close(jax.jit(jax.value_and_grad(log_factorial))(50.0), expected, 1e-4)
    with pytest.warns(ji.ConvergenceWarning, match="No mode"):
        assert not bayes.laplace(lambda x: x**2, 0.0).converged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bayes.update([1, 0], [0, 1]), "impossible"),
        (lambda: bayes.update([0.5, 0.5], [-3, -1]), "at least 0"),
        (lambda: bayes.beta_binomial(ji.Beta(1, 1), [0, 2]), "total_count"),
        (lambda: bayes.dirichlet_categorical(ji.Dirichlet([1, 1]), [2]), "class numbers"),
        (lambda: bayes.gamma_poisson(ji.Gamma(1, 1), [1, np.nan]), "index 1"),
        (lambda: bayes.gaussian_mean(ji.Normal(0, 1), [1, 2], [1, 1]), "one event"),
        (lambda: bayes.linear_regression(ji.IsotropicNormal([0], 1), [[1, 2]], [1], 1), "shape"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_invalid_batch_element_is_nan_under_vmap():
    updates = jax.vmap(lambda x: bayes.gamma_poisson(ji.Gamma(1, 1), x))(f32([[1, 2], [1, -2]]))
    assert np.isnan(updates.posterior.rate).tolist() == [False, True]


def test_collinear_columns_preserve_prior_variance():
    rng = np.random.default_rng(0)
    x = rng.normal(50_000, 1000, (2000, 2))
    design, y = np.c_[x, x.sum(1)], x @ [1e-3, 2e-3] + rng.normal(size=2000)
    update = ji.bayes.linear_regression(ji.IsotropicNormal(np.zeros(3), 100), design, y, 1)
    result = update.posterior
    assert_close(update.predictive(design).scale, np.ones(2000), 0.01)
    assert_close(result.variance() ** 0.5, np.full(3, 100 / 3**0.5), 1e-3)
    assert_close(result.loc, np.linalg.lstsq(design, y, rcond=1e-10)[0], 0, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_regression_with_collinear_columns_of_any_scale(seed):
    rng = np.random.default_rng(seed)
    a, b, noise = np.round(64 * rng.normal(size=(3, 50))) / 64
    groups = np.eye(3)[np.arange(50) % 3]
    design = np.c_[a, a, 3 * a + 1, b, groups]  # every dependence is exact in float32
    exponents = [0, 0, 0, -40, 0, 0, 0] if seed < 6 else rng.integers(-40, 10, 7)
    design, y = (design * 2.0 ** np.array(exponents))[:, rng.permutation(7)], a + b + noise
    scale = 2.0 ** (40 if seed % 2 else 20)
    update = bayes.linear_regression(ji.IsotropicNormal(np.zeros(7), scale), design, y, 1.0)

    x, targets = mp.matrix(design.tolist()), mp.matrix(y.tolist())
    cov = (x.T * x + mp.eye(7) / scale**2) ** -1
    means = x * (cov * (x.T * targets))
    quadratic = (targets.T * (targets - means))[0]
    expected = (mp.log(mp.det(cov / scale**2)) - quadratic - 50 * mp.log(2 * mp.pi)) / 2
    assert_close(update.log_evidence, expected)
    predictive = update.predictive(design)
    assert_close(predictive.loc, list(means), 0, 1e-4)
    assert_close(predictive.variance(), [1 + (x[i, :] * cov * x[i, :].T)[0] for i in range(50)])


def test_regression_with_badly_scaled_columns():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(2000, 3)) * [1e-6, 1, 1e6], rng.normal(size=2000)
    result = bayes.linear_regression(ji.IsotropicNormal(np.zeros(3), 0.01), design, y, 1).posterior
    cov = np.linalg.inv(design.T @ design + 1e4 * np.eye(3))
    assert_close(result.variance(), np.diag(cov), 1e-4)
    assert_close((result.loc - cov @ design.T @ y) / np.diag(cov) ** 0.5, np.zeros(3), 0, 1e-3)


@pytest.mark.slow
def test_large_regression_with_and_without_collinearity():
    rng, rows = np.random.default_rng(0), 20_000
    flags, z = rng.random(rows) < 0.3, f32(rng.normal(size=rows))
    designs = np.array([np.c_[flags, ~flags, last] for last in (z + 20, np.ones(rows))], float)
    y = 3 * flags + rng.normal(size=rows)
    prior = ji.IsotropicNormal(np.zeros(3), 10)
    result = jax.jit(jax.vmap(lambda x: bayes.linear_regression(prior, x, y, 2).posterior))(designs)
    for index, x in enumerate(designs):
        cov = np.linalg.inv(x.T @ x / 4 + np.eye(3) / 100)
        mean = cov @ x.T @ y / 4
        assert_close(result.loc[index], mean, 0, 1e-4)
        assert_close(result.variance()[index], np.diag(cov), 1e-4)


@pytest.mark.slow
def test_regression_gradient_in_targets():
    x, prior = np.array([[1.0, 0], [1, 1], [1, 3]]), ji.IsotropicNormal(np.zeros(2), 1)
    result = jax.grad(lambda y: bayes.linear_regression(prior, x, y, 1).posterior.loc[1])(x[:, 1])
    assert_close(result, np.linalg.solve(x.T @ x + np.eye(2), x.T)[1], 0, 1e-6)


def test_beta_binomial_counts_few_failures_exactly():
    result = ji.bayes.beta_binomial(ji.Beta(1, 1), [99_999_997], 100_000_000)
    assert_close([result.posterior.beta, result.log_evidence], [4, -np.log(1e8 + 1)])


@pytest.mark.slow
def test_laplace_with_pytree_parameters():
    center = np.array([[1.0, 2], [3, 4]])

    def approximate(shift):
        def log_joint(p):
            prior = ji.Normal(shift, 2).log_prob(p["mean"])
            return prior + ji.Normal(p["mean"] + center, 1).log_prob(p["effects"]).sum()

        return bayes.laplace(log_joint, {"mean": 0, "effects": np.zeros((2, 2), int)})

    result = jax.jit(approximate)(10.0)
    assert result.converged
    assert_close(result.log_evidence, 0, 0, 1e-4)
    assert_close(result.mode["effects"], 10 + center)
    assert_close(result.posterior["effects"].scale, np.full((2, 2), 5**0.5))
    samples = result.posterior.unflatten(result.posterior.sample(jax.random.key(0), 4000))
    assert_close(np.std(samples["effects"][:, 1, 0] - samples["mean"]), 1, 0.05)
    assert type(result.posterior.marginal([0, 4])) is ji.MultivariateNormal
