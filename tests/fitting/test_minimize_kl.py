import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate, optimize, stats
from sklearn import datasets

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm

KEY = jax.random.key(0)
TWO_MODES = ji.Mixture([0.3, 0.7], ji.Normal([-4.0, 3.0], [0.5, 1.0]))


def two_modes_log_prob(x):
    return np.logaddexp(
        np.log(0.3) + stats.norm.logpdf(x, -4, 0.5), np.log(0.7) + stats.norm.logpdf(x, 3, 1)
    )


def quadrature_kl(log_p, log_q):
    return integrate.quad(
        lambda x: np.exp(log_p(x)) * (log_p(x) - log_q(x)), -15, 15, points=[-4, 3]
    )[0]


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)], ids=["default", "adam"])
def test_forward_kl_matches_moments(optimizer):
    result = ji.minimize_kl(
        TWO_MODES, ji.Normal(50, 0.01), key=KEY, direction="forward", optimizer=optimizer
    )
    scale = np.sqrt(0.3 * 0.25 + 0.7 + 0.21 * 49)
    assert_close([result.distribution.loc, result.distribution.scale], [0.9, scale], 2e-3)
    assert_close(
        result.loss, quadrature_kl(two_modes_log_prob, stats.norm(0.9, scale).logpdf), 1e-3
    )


def test_reverse_kl_converges_to_mode():
    result = ji.minimize_kl(TWO_MODES, ji.Normal(2, 1), key=KEY)
    best = optimize.minimize(
        lambda v: quadrature_kl(stats.norm(*v).logpdf, two_modes_log_prob), [3, 1]
    )
    assert_close([result.distribution.loc, result.distribution.scale], best.x, 2e-3)
    assert_close(result.loss, best.fun, 1e-3)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.slow
def test_diagonal_fit_to_ill_conditioned_gaussian(direction):
    units = np.array([1e-3, 1e3])
    cov = np.array([[1, 0.99], [0.99, 1]]) * np.outer(units, units)
    target = ji.MultivariateNormal([0.5, -2e4], cov)
    result = ji.minimize_kl(target, ji.DiagonalNormal([0, 0], 1), key=KEY, direction=direction)
    variance = np.diag(cov) if direction == "forward" else 1 / np.diag(np.linalg.inv(cov))
    assert_close(result.distribution.variance(), variance, 1e-3)
    assert_close(result.distribution.loc, [0.5, -2e4], 1e-3)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.slow
def test_mixture_fit_recovers_target_weights(direction):
    start = ji.Mixture([0.5, 0.5], ji.Normal([-2.0, 2.0], 1.0))
    result = ji.minimize_kl(TWO_MODES, start, key=KEY, direction=direction)
    assert_close(result.distribution.weights, [0.3, 0.7], 2e-3)
    assert 0 <= result.loss < 1e-4


def test_categorical_targets():
    result = ji.minimize_kl([0.1, 0.2, 0.7], ji.Categorical(logits=[5, 0, 0]), key=KEY)
    assert_close(result.distribution.probs, [0.1, 0.2, 0.7], 1e-4)


@pytest.mark.slow
def test_elbo_equals_evidence_for_unscaled_linear_regression():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    design, noise, prior = np.c_[np.ones(len(x)), x], 55.0, 100.0

    def log_joint(w):
        predictions = jnp.matmul(design, w, precision="highest")
        return (
            ji.Normal(predictions, noise).log_prob(y).sum() + ji.Normal(0, prior).log_prob(w).sum()
        )

    marginal = noise**2 * np.eye(len(y)) + prior**2 * design @ design.T
    evidence = stats.multivariate_normal(
        cov=stats.Covariance.from_cholesky(np.linalg.cholesky(marginal))
    ).logpdf(y)
    result = ji.minimize_kl(log_joint, ji.MultivariateNormal(np.zeros(11), np.eye(11)), key=KEY)
    assert_close(-result.loss, evidence, rtol=0, atol=0.01)
    posterior = np.linalg.inv(design.T @ design / noise**2 + np.eye(11) / prior**2)
    assert_close(result.distribution.variance(), np.diag(posterior), 0.02)


@pytest.mark.slow
def test_minimize_kl_supports_vmap_and_grad():
    def fit_parameters(width):
        def log_density(x):
            return -((x / width) ** 4)

        return ji.minimize_kl(log_density, ji.Normal(0.3, 1), key=KEY).distribution.scale

    # E[x⁴] = 3σ⁴, so the optimum is σ = width / 12^¼.
    widths = np.float32([1e-3, 1, 1e3])
    values, gradients = jax.vmap(jax.value_and_grad(fit_parameters))(widths)
    assert_close(values / widths, [12**-0.25] * 3, 5e-3)
    assert_close_in_norm(gradients, values / widths, 1e-3)


def test_start_outside_target_support_is_not_finite():
    with pytest.warns(ji.ConvergenceWarning, match="support"):
        result = ji.minimize_kl(lambda x: jnp.log(x) - x, ji.Normal(1, 1), key=KEY)
    assert result.status == ji.Status.NOT_FINITE


@pytest.mark.parametrize(
    ("target", "start", "options", "message"),
    [
        (TWO_MODES, ji.Normal(0, 1), {"direction": "backward"}, "direction"),
        (lambda x: -(x**2), ji.Normal(0, 1), {"direction": "forward"}, "must be a distribution"),
        (lambda x: -(x**2), ji.DiagonalNormal([0, 0], 1), {}, "scalar"),
        (TWO_MODES, ji.DiagonalNormal([0, 0], 1), {}, "events of shape"),
        (TWO_MODES, ji.Normal([0, 0], 1), {}, "one distribution"),
        ([0.5, 0.5], ji.Normal(0, 1), {}, "cannot be compared"),
    ],
)
def test_invalid_input_raises(target, start, options, message):
    with pytest.raises(ValueError, match=message):
        ji.minimize_kl(target, start, key=KEY, **options)


@pytest.mark.slow
def test_eight_schools_elbo_is_close_to_evidence():
    effects = np.array([28, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15, 10, 16, 11, 9, 11, 10, 18])

    def log_joint(p):
        prior = ji.Normal(0, 5).log_prob(p["mu"]) + ji.Normal(0, 1).log_prob(p["z"]).sum()
        prior += np.log(2) + ji.StudentT(1, 0, 5).log_prob(p["tau"])
        return prior + ji.Normal(p["mu"] + p["tau"] * p["z"], errors).log_prob(effects).sum()

    def joint_density(tau):  # with the mean and the schools' effects integrated out
        marginal = stats.multivariate_normal(cov=25 + np.diag(errors**2 + tau**2))
        return stats.halfcauchy(scale=5).pdf(tau) * marginal.pdf(effects)

    evidence = np.log(integrate.quad(joint_density, 0, np.inf, epsabs=0)[0])
    start = {"mu": ji.Normal(0, 1), "tau": ji.LogNormal(0, 1), "z": ji.Normal(np.zeros(8), 1)}
    result = ji.minimize_kl(log_joint, start, key=KEY)
    assert evidence - 0.5 < -result.loss < evidence
    assert jax.tree.structure(result.distribution) == jax.tree.structure(start)


@pytest.mark.slow
def test_mean_field_fit_of_correlated_gaussian_is_exact_and_differentiable():
    precision = np.array([[2, 1, 0.5], [1, 3, -1], [0.5, -1, 4]])

    def fit_parameters(shift):
        def log_density(p):  # of a pair, and of a positive number with a Gaussian logarithm
            x = jnp.append(p[0], jnp.log(p[1]["s"])) - shift
            return -(x[:, None] * precision * x[None]).sum() / 2 - jnp.log(p[1]["s"])

        start = ji.Normal([0, 0], 1), {"s": ji.Transformed(ji.Normal(0, 1), ji.bijectors.Exp())}
        pair, named = ji.minimize_kl(log_density, start, key=KEY, num_samples=64).distribution
        base = named["s"].base
        return jnp.append(pair.loc, base.loc).mean(), jnp.append(pair.scale, base.scale)

    (mean, scales), gradient = jax.value_and_grad(fit_parameters, has_aux=True)(3.0)
    assert_close([mean, gradient], [3, 1], 1e-3)
    assert_close(scales, np.diag(precision) ** -0.5, 1e-3)


@pytest.mark.slow
def test_discrete_factor_converges_when_continuous_factor_starts_far_from_target():
    probs = np.array([[0.2, 0.8], [0.6, 0.4]])

    def log_density(p):
        return jnp.log(probs)[jnp.arange(2), p["k"]].sum() + ji.Normal(4e3, 2).log_prob(p["x"])

    start = {"k": ji.Categorical(logits=np.zeros((2, 2))), "x": ji.Normal(0, 1)}
    result = ji.minimize_kl(log_density, start, key=KEY, num_samples=64)
    assert_close(result.distribution["k"].probs, probs, 1e-3)
    assert_close(result.loss, 0, 0, 1e-3)


@pytest.mark.parametrize(
    ("target", "start", "error", "message"),
    [
        (jnp.sum, {"a": ji.Normal(0, 1), "b": 0.0}, TypeError, r"start\['b'\]"),
        (jnp.sum, {"a": ji.Poisson(1)}, ValueError, "no gradient"),
        (jnp.sum, {}, ValueError, "no distributions"),
        (TWO_MODES, {"a": ji.Normal(0, 1)}, TypeError, "log-density"),
    ],
)
def test_invalid_start_pytree_raises(target, start, error, message):
    with pytest.raises(error, match=message):
        ji.minimize_kl(target, start, key=KEY)
