"""A fit reports convergence, derivatives and standard errors only at an optimum."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special
from sklearn import datasets

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, f32

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")


def logistic(w, x):
    return ji.Bernoulli(logits=x @ w)


def normal(w, x):
    return ji.Normal(x @ w, 1.0)


def median(w, x):
    return ji.Laplace(x @ w[:-1], jnp.exp(w[-1]))


def with_intercept(*columns):
    return np.c_[np.ones(len(columns[0])), *columns]


GROUP = np.arange(20) >= 14
MIXED = np.where(GROUP, 1, np.arange(20) % 2)


@pytest.mark.parametrize(
    ("x", "y", "named"),
    [
        (np.arange(1, 21), np.arange(1, 21) > 10, [True, True]),
        (GROUP, MIXED, [False, True]),
        (~GROUP, MIXED, [True, True]),
        (GROUP * 1e-6, MIXED, [False, True]),
    ],
    ids=["complete", "one group", "the base group", "small units"],
)
def test_separation_is_named_and_only_divergent_errors_are_nan(x, y, named):
    result = ji.fit_model(logistic, np.zeros(2), with_intercept(x), y)
    assert result.status == ji.Status.SEPARATED
    assert result.undetermined.tolist() == named
    assert "separation" in result.message and "params[1]" in result.message
    assert np.isnan(ji.standard_errors(result, (with_intercept(x), y))).tolist() == named


@pytest.mark.slow
def test_rare_event_or_weak_prior_is_not_separation():
    group = np.arange(100_000) % 2
    y = np.where(group, np.arange(100_000) == 1, RNG.random(100_000) < 0.5)
    result = ji.fit_model(logistic, np.zeros(2), with_intercept(group), y)
    assert result.converged
    assert_close(result.params.sum(), special.logit(1 / 50_000), 1e-3)
    result = ji.fit_model(
        logistic, np.zeros(2), with_intercept(GROUP), MIXED, log_prior=lambda w: -1e-4 * w[1] ** 2
    )
    assert result.converged
    expected = optimize.brentq(lambda b: 6 * special.expit(-b) - 2e-4 * b, 1, 20)
    assert_close(result.params[1], expected, 1e-2)


def test_redundant_columns_are_named_and_stay_small():
    z, y = RNG.normal(size=(2, 20))
    x = with_intercept(GROUP, 1 - GROUP, z)
    result = ji.fit_model(normal, np.zeros(4), x, y)
    assert result.status == ji.Status.UNIDENTIFIED
    assert "params[0], params[1], params[2] can" in result.message
    assert_close(x @ result.params, x @ np.linalg.lstsq(x, y)[0], 0, 1e-4)
    assert np.abs(result.params).max() < 1
    errors = ji.standard_errors(result, (x, y), method="fisher")
    assert np.isnan(errors[:3]).all()
    assert_close(errors[3], np.linalg.inv(x[:, 1:].T @ x[:, 1:])[2, 2] ** 0.5, 1e-4)


@pytest.mark.slow
def test_product_of_parameters_is_unidentified():
    x = RNG.normal(size=50)
    result = ji.fit_model(lambda w, x: ji.Normal(w[0] * w[1] * x, 1), np.ones(2), x, 6 * x)
    assert result.status == ji.Status.UNIDENTIFIED
    assert_close(result.params.prod(), 6, 1e-4)


@pytest.mark.slow
def test_common_shift_of_logits_is_not_reported():
    x, y = datasets.load_wine(return_X_y=True)
    result = ji.fit_model(
        lambda p, x: ji.Categorical(logits=x @ p[0] + p[1][None]),
        (np.zeros((13, 3)), np.zeros(3)),
        x,
        y,
        log_prior=lambda p: -(p[0] ** 2).sum() / 2,
    )
    assert result.converged
    assert_close(len(y) * result.loss + (result.params[0] ** 2).sum() / 2, 11.078, 1e-4)
    assert abs(result.params[1].sum()) < 1


@pytest.mark.slow
def test_small_unscaled_gradient_is_not_convergence():
    x = 1e-7 * RNG.normal(size=(20, 1))
    result = ji.fit_model(normal, np.zeros(1), x, 1e7 * x[:, 0], optimizer=optax.sgd(0.1))
    assert result.status == ji.Status.STALLED


@pytest.mark.slow
def test_median_regression_matches_linear_programming():
    x = with_intercept(RNG.normal(size=500))
    y = x @ [1, 2] + RNG.laplace(size=500)
    result = ji.fit_model(median, np.zeros(3), x, y)
    linear_program = optimize.linprog(-y, A_eq=x.T, b_eq=[0, 0], bounds=(-1, 1))
    scale = -linear_program.fun / 500
    assert result.converged
    assert_close(result.loss, 1 + np.log(2 * scale), 1e-5)
    expected = scale * np.diag(np.linalg.inv(x.T @ x)) ** 0.5
    assert_close(ji.standard_errors(result, (x, y))[:2], expected, 0.01)


@pytest.mark.slow
def test_standard_error_of_a_median_is_robust_to_misspecification():
    x = RNG.normal(size=20_000)
    assert_close(ji.standard_errors(ji.fit(ji.Laplace, x), x).loc, (np.pi / 40_000) ** 0.5, 0.1)


@pytest.mark.parametrize(
    ("model", "fixed", "name"),
    [
        (ji.Laplace, {"scale": 1.0}, "loc"),
        (ji.Mixture.of(ji.Laplace, 2), None, "loc"),
        (ji.Mixture.of(ji.Uniform, 2), None, "low"),
    ],
    ids=["Laplace", "Laplace mixture", "Uniform mixture"],
)
@pytest.mark.slow
def test_gradients_through_kinks(model, fixed, name):
    x = f32(RNG.normal(size=41) + 9 * (np.arange(41) % 2))

    def fit_location(x):
        d = ji.fit(model, x, fixed=fixed, restarts=1).distribution
        return getattr(getattr(d, "components", d), name).max()

    value, gradients = jax.value_and_grad(fit_location)(x)
    assert_close([gradients.sum(), gradients @ x], [1, value])


@pytest.mark.slow
def test_unconverged_fit_has_nan_gradients():
    def fit_concentration(x):
        return ji.fit(ji.Weibull(1, 1), x, max_steps=2).distribution.concentration

    value, gradients = jax.value_and_grad(fit_concentration)(f32(RNG.gamma(30, size=50)))
    assert np.isfinite(value) and np.isnan(gradients).all()


@pytest.mark.slow
def test_gradient_in_a_zero_weight():
    x, y = with_intercept(np.arange(6.0)), np.array([0.0, 1, 5, 3, 4, 5])
    weights = f32([1, 1, 0, 1, 1, 1])
    gradients = jax.grad(lambda w: ji.fit_model(normal, np.zeros(2), x, y, weights=w).params[0])
    expected = np.linalg.solve(x.T * weights @ x, x.T * (y - x[:, 1]))[0]
    assert_close_in_norm(gradients(weights), expected, 1e-4)


@pytest.mark.slow
def test_equal_components_escape_the_saddle_point():
    x = RNG.normal(size=200) + 9 * (np.arange(200) % 2)
    d = ji.fit(ji.Mixture([0.5, 0.5], ji.Normal([0, 0], 1)), x).distribution
    assert_close(np.sort(d.components.loc), [x[::2].mean(), x[1::2].mean()], 0, 0.01)


@pytest.mark.parametrize("mean", [5, 5000])
def test_maximum_entropy_with_small_variance_on_a_wide_support(mean):
    k = np.arange(10_001.0)
    result = ji.maximum_entropy(np.c_[k, k * k], [mean, mean**2 + 2])
    probs = np.float64(result.distribution.probs)
    assert result.converged
    assert_close(probs @ (k - mean) ** 2, 2, 1e-2)


def test_negative_variance_is_rejected():
    k = np.arange(10_001.0)
    with pytest.raises(ValueError, match="infeasible"):
        ji.maximum_entropy(np.c_[k, k * k], [5, 20])


@pytest.mark.parametrize(
    ("log_joint", "start"),
    [(jax.nn.log_sigmoid, 0.0), (lambda w: -((w[0] + 3 * w[1] - 1) ** 2), [0.0, 0.0])],
    ids=["no mode", "a ridge"],
)
def test_laplace_needs_a_mode(log_joint, start):
    assert not ji.bayes.laplace(log_joint, start).converged


@pytest.mark.slow
def test_poorly_initialized_component_keeps_its_weight():
    target = ji.Mixture([0.2, 0.8], ji.Normal([-10, 10], [1, 0.3]))
    result = ji.minimize_kl(target, ji.Mixture([0.5, 0.5], ji.Normal([-5, 5], 1)), key=KEY)
    assert result.converged and result.loss < 1e-4
    assert_close(result.distribution.weights, [0.2, 0.8], 2e-3)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ji.standard_errors(ji.fit(ji.MultivariateNormal, x), x),
        lambda x: ji.fisher_information(ji.MultivariateNormal(x[0], np.eye(80))),
        lambda x: ji.bootstrap(ji.fit(ji.Normal, x[0]), x[0], key=KEY, replicates=10**7),
        lambda x: ji.fit(ji.Normal, x[0], max_steps=10**9),
        lambda x: ji.fit(ji.Normal, x[0], restarts=10**9),
        lambda x: ji.fit_stream(ji.Normal, [x[0]], capacity=10**12),
        lambda x: ji.monte_carlo_entropy(ji.Normal(0, 1), key=KEY, num_samples=10**12),
        lambda x: ji.align.register(x, x, bins=10**5),
    ],
)
def test_sizes_above_a_limit_are_rejected(call):
    with pytest.raises(ValueError, match="at most"):
        call(RNG.normal(size=(128, 80)))


def test_values_invalidated_by_the_float32_cast_are_reported():
    cases = (
        (ji.Beta, [0.2, 0.5, 1 - 1e-9]),
        (ji.Gamma, [1e-50, 0.1, 2]),
        (ji.Gamma, f32([1e-40, 1])),
    )
    for family, data in cases:
        with pytest.raises(ValueError, match=r"float32.*jax_enable_x64"):
            ji.fit(family, data)


@pytest.mark.parametrize("family", [ji.Exponential, ji.Uniform])
@pytest.mark.slow
def test_more_components_than_values_is_a_collapse(family):
    result = ji.fit(ji.Mixture.of(family, 4), np.repeat([0.1, 0.25, 0.7], 20), restarts=1)
    assert result.status == ji.Status.COLLAPSED
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result.params))


@pytest.mark.slow
def test_gradient_of_a_jitted_batch_of_fits():
    def sum_fitted_means(batch):  # a fitted Gamma has its data's mean
        return jax.jit(jax.vmap(lambda x: ji.fit(ji.Gamma, x).distribution.mean()))(batch) @ factors

    factors, batch = f32([1, 2, 3]), f32(RNG.gamma([[0.5], [3], [40]], size=(3, 20)))
    assert_close(jax.grad(sum_fitted_means)(batch), np.outer(factors, np.full(20, 1 / 20)), 1e-3)
