import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special, stats
from sklearn import datasets, linear_model

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, f32

RNG = np.random.default_rng(0)
X = RNG.integers(100, 2000, 120)
Y = 50 + 0.3 * X - 4e-4 * X**2 + 1e-7 * X**3 + 5 * RNG.normal(size=120) * (X / 1000)


def polynomial(params, x):
    return ji.Normal(jnp.polyval(params["coefficients"], x), jnp.exp(params["log_scale"]))


def line(params, x):
    return ji.Normal(params[0] + params[1] * x, 20.0)


def test_unscaled_cubic_matches_least_squares_and_sandwich_errors():
    result = ji.fit_model(polynomial, {"coefficients": [0, 0, 0, 0], "log_scale": 0}, X, Y)
    residuals = Y - np.polyval(np.polyfit(X, Y, 3), X)
    assert_close(result.loss, -stats.norm(0, residuals.std()).logpdf(residuals).mean(), 0, 1e-4)
    assert_close(result.params["coefficients"], np.polyfit(X, Y, 3), 1e-3)
    units = 1000.0 ** np.arange(3, -1, -1)
    influence = np.linalg.pinv(np.vander(X / 1000, 4)) / units[:, None]
    errors = ji.standard_errors(result, (X, Y))
    assert_close(errors["coefficients"], np.linalg.norm(influence * residuals, axis=1), 1e-3)


@pytest.mark.parametrize("unit", [1e-12, 1e8, 1e12])
def test_fit_is_equivariant_to_the_scale_of_the_targets(unit):
    result = ji.fit_model(polynomial, {"coefficients": [0, 0, 0, 0], "log_scale": 0}, X, unit * Y)
    assert_close(result.params["coefficients"] / unit, np.polyfit(X, Y, 3), 1e-3)


@pytest.mark.slow
def test_logistic_regression_on_raw_columns():
    x, y = datasets.load_breast_cancer(return_X_y=True, as_frame=True)

    def logistic(params, x):
        return ji.Bernoulli(logits=jnp.matmul(x, params[0], precision="highest") + params[1])

    result = ji.fit_model(
        logistic, (np.zeros(30), 0.0), x, y, log_prior=lambda p: -(p[0] ** 2).sum() / 2
    )
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y)
    assert_close(result.loss, -reference.predict_log_proba(x)[np.arange(len(y)), y].mean(), 0, 1e-4)
    assert_close_in_norm(result.params[0], reference.coef_[0], 2e-3)


@pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")  # a network keeps improving
@pytest.mark.parametrize("width", [6, 48])
@pytest.mark.slow
def test_mixture_density_network_learns_both_branches(width):
    rng = np.random.default_rng(1)
    x = rng.uniform(1, 3, 600)
    y = rng.choice([-1, 1], 600) * x + 0.1 * rng.normal(size=600)

    def network(params, x):
        out = jnp.tanh(jnp.stack([x, jnp.ones_like(x)], 1) @ params[0]) @ params[1]
        out += np.array([[0, 0, -2, 2, 0, 0]])  # equal initial means can stay equal
        return ji.Mixture(
            ji.Categorical(logits=out[:, :2]), ji.Normal(out[:, 2:4], jnp.exp(out[:, 4:]))
        )

    params = rng.normal(size=(2, width)) / 2, rng.normal(size=(width, 6)) / width
    true_loss = -special.logsumexp(stats.norm([x, -x], 0.1).logpdf(y), 0, 0.5).mean()
    assert ji.fit_model(network, params, x, y, max_steps=300).loss < true_loss + 0.02


def test_optimizer_receives_unpreconditioned_parameters():
    with pytest.warns(ji.ConvergenceWarning):
        result = ji.fit_model(
            lambda p, x: ji.Normal(p["a"] * x, 1),
            {"a": 0.0},
            [1, 1],
            [2, 4],
            optimizer=optax.sgd(0.1),
            max_steps=2,
        )
    assert_close(result.params["a"], 0.3)


@pytest.mark.slow
def test_integer_inputs_can_index():
    groups = np.arange(12) % 3
    result = ji.fit_model(
        lambda rates, g: ji.Poisson(jnp.exp(rates[g])), np.zeros(3), groups, groups + 1
    )
    assert_close(np.exp(result.params), [1, 2, 3], 1e-4)


@pytest.mark.slow
def test_integers_are_neither_fitted_nor_rounded():
    def model(params, t):
        return ji.Normal(params["w"][0] + params["w"][1] * (t % params["period"]), 1)

    times = 1_700_000_000 + 7 * np.arange(100)
    params = {"w": np.zeros(2), "period": np.array(60), "is_used": np.array([True])}
    result = ji.fit_model(model, params, times, times % 60)
    assert_close(result.params["w"], [0, 1], 0, 1e-4)
    assert result.params["period"] == 60 and result.params["is_used"].dtype == bool
    assert_close(result.aic - 200 * result.loss, 4, 1e-4)
    with pytest.raises(ValueError, match="remainder"):
        ji.fit_model(model, params, 1000 * times[0] + 10**6 * np.arange(100), times % 60)
    cubic = ji.fit_model(lambda a, x: ji.Normal(a * x**3, 1e3), 0.0, X, 2.0 * X**3 / 1e6)
    assert_close(cubic.params, 2e-6)


@pytest.mark.slow
def test_equinox_module_keeps_its_static_fields():
    layers = eqx.nn.Dropout(0.25), eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))

    def model(layers, x):
        return ji.Normal(jax.vmap(layers[1])(layers[0](x, inference=True)), 20)

    result = ji.fit_model(model, layers, f32(X), Y)
    assert result.params[0] == layers[0]
    assert_close(
        [result.params[1].weight[0, 0], result.params[1].bias[0]], np.polyfit(X, Y, 1), 1e-4
    )


@pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")  # two scales are redundant
@pytest.mark.slow
def test_flax_module_trains_only_its_parameters():
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(1, rngs=rngs), nnx.Dropout(1e-6, rngs=rngs), nnx.Linear(1, 1, rngs=rngs)
    result = ji.fit_model(
        lambda m, x: ji.Normal(m(x)[:, 0], 20), nnx.Sequential(*layers), f32(X)[:, None], Y
    )
    assert result.problem.num_parameters == 4
    assert_close(result.loss, -stats.norm(np.polyval(np.polyfit(X, Y, 1), X), 20).logpdf(Y).mean())


@pytest.mark.slow
def test_vmap_grad_and_ignored_rows():
    weights, x_with_nans = np.arange(120) % 3, np.where(np.arange(120) % 3, X, np.nan)

    def fit_slope(y):
        result = ji.fit_model(line, np.zeros(2), x_with_nans, y, weights=weights)
        return result.params[1], result.status

    (values, status), gradients = jax.jit(jax.vmap(jax.value_and_grad(fit_slope, has_aux=True)))(
        f32([Y, Y * np.nan])
    )
    influence = np.linalg.pinv(np.vander(X, 2) * weights[:, None] ** 0.5)[0] * weights**0.5
    assert status.tolist() == [ji.Status.CONVERGED, ji.Status.INVALID_INPUT]
    assert_close(values[0], influence @ Y, 1e-4)
    assert_close_in_norm(gradients[0], influence, 1e-4)


@pytest.mark.slow
def test_bootstrap_of_a_regression():
    result = ji.fit_model(line, np.zeros(2), X, Y)
    fits = ji.bootstrap(result, (X, Y), key=jax.random.key(0), replicates=300)
    design = np.vander(X, 2, increasing=True)
    influence = np.linalg.pinv(design)
    assert_close(
        fits.params.std(0), np.linalg.norm(influence * (Y - design @ influence @ Y), axis=1), 0.15
    )


@pytest.mark.parametrize(
    ("model", "x", "y", "error", "message"),
    [
        (line, X, Y[:, None], ValueError, "size 1"),
        (line, X[:5], Y, ValueError, "120 rows"),
        (line, X, np.where(np.arange(120) == 7, np.nan, Y), ValueError, "index 7"),
        (lambda p, x: p[0] * x, X, Y, TypeError, "distribution"),
        (
            lambda p, x: ji.Bernoulli(logits=p[0] * x),
            [1, 2],
            [1, -1],
            ValueError,
            "index 1.*support",
        ),
    ],
)
def test_invalid_input_raises_a_descriptive_error(model, x, y, error, message):
    with pytest.raises(error, match=message):
        ji.fit_model(model, np.zeros(2), x, y)


@pytest.mark.slow
def test_gradients_propagate_to_closed_over_values():
    def fit_coefficient(gain):
        return ji.fit_model(lambda a, x: ji.Normal(a * gain * x, 1), 0.0, [1, 2], [3, 6]).params

    assert_close(jax.value_and_grad(fit_coefficient)(2.0), [3 / 2, -3 / 4], 1e-4)
