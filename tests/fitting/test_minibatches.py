"""`fit_model` with `batch_size` and `validation`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, f32

KEY = jax.random.key(0)
X, NOISE = np.random.default_rng(0).normal(size=(2, 203))
Y = 1 + 2 * X + NOISE
DESIGN = np.vander(X, 2, increasing=True)
may_not_converge = pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")


def line(params, x):
    return ji.Normal(params[0] + params[1] * x, 1.0)


def linear(w, x):
    return ji.Normal(jnp.matmul(x, w, precision="highest"), 1.0)


@pytest.mark.slow
def test_minibatch_loss_is_unbiased_with_weights_and_a_prior():
    weights = np.arange(203) % 4 * (1 + 3 * (NOISE > 0))
    result = ji.fit_model(
        line,
        np.zeros(2),
        np.where(weights, X, np.nan),
        Y,
        weights=weights,
        log_prior=lambda p: -100 * (p**2).sum(),
        optimizer=optax.sgd(optax.exponential_decay(0.1, 400, 0.5)),
        batch_size=32,
        key=KEY,
    )
    ridge = np.linalg.solve(DESIGN.T * weights @ DESIGN + 200 * np.eye(2), DESIGN.T * weights @ Y)
    assert result.converged
    assert_close(result.params, ridge, 0, 5e-3)
    assert_close(result.loss, -np.average(stats.norm(DESIGN @ ridge).logpdf(Y), 0, weights), 2e-3)


@pytest.mark.slow
def test_epoch_has_one_update_per_batch_of_active_rows():
    with pytest.warns(ji.ConvergenceWarning, match="max_steps"):
        result = ji.fit_model(
            lambda loc, _: ji.Normal(loc, 1),
            0.0,
            None,
            np.ones(100),
            weights=np.arange(100) % 4 == 0,
            optimizer=optax.sgd(0.1),
            batch_size=10,
            max_steps=2,
        )
    assert_close(result.params, 1 - 0.9**6)
    assert_close(result.history, -stats.norm.logpdf([0.9**3, 0.9**6]))


@pytest.mark.slow
def test_small_batched_model_has_an_exact_optimum_and_gradient():
    years, is_rare = 1950 + 20 * X, np.arange(203) == 77
    design = np.c_[np.ones(203), years, is_rare]

    def fit_slope(y):
        result = ji.fit_model(linear, np.zeros(3), design, y, batch_size=16)
        return result.params[1], result.converged

    (value, converged), gradient = jax.value_and_grad(fit_slope, has_aux=True)(f32(Y))
    assert converged
    assert_close(value, np.linalg.pinv(design)[1] @ Y, 1e-3)
    assert_close_in_norm(gradient, np.linalg.pinv(design)[1], 1e-3)


@pytest.mark.slow
def test_default_optimizer_of_a_large_model_needs_no_scaling():
    rng = np.random.default_rng(1)
    z, units = rng.normal(size=(4000, 300)), 10 ** rng.uniform(-2, 4, 300)
    y = 1e3 * (z @ rng.normal(size=300) + rng.normal(size=4000))

    def model(params, x):
        return ji.Normal(jnp.matmul(x, params[0], precision="highest"), jnp.exp(params[1]))

    (x, validation_x), (y, validation_y) = np.split(z * units, [3000]), np.split(y, [3000])
    result = ji.fit_model(
        model,
        (np.zeros(300), 0.0),
        x,
        y,
        batch_size=64,
        key=KEY,
        validation=(validation_x, validation_y),
    )
    exact = np.linalg.lstsq(x, y)[0]
    reference = -stats.norm(validation_x @ exact, np.std(y - x @ exact)).logpdf(validation_y).mean()
    assert result.validation_loss < reference + 0.02


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": optax.adam(0.05), "batch_size": 16, "key": KEY}],
    ids=["BFGS", "minibatches"],
)
@pytest.mark.slow
def test_early_stopping_returns_the_lowest_validation_loss(options):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(140, 30)) * np.geomspace(1, 0.1, 30)
    y = x[:, 0] + rng.normal(size=140)
    validation = x[40:], y[40:]
    result = ji.fit_model(
        linear, np.zeros(30), x[:40], y[:40], validation=validation, patience=7, **options
    )
    losses = -stats.norm(x @ result.params).logpdf(y)
    best = int(result.validation_history.argmin())
    assert result.status == ji.Status.STOPPED_EARLY and not result.converged
    assert result.steps == best + 1 + 7
    assert_close(result.validation_loss, losses[40:].mean())
    assert_close([result.loss, result.history[best]], [losses[:40].mean()] * 2)
    assert result.history[result.steps - 1] < result.loss


@pytest.mark.slow
def test_optimum_with_the_lowest_validation_loss_is_converged():
    result = ji.fit_model(line, np.zeros(2), X, Y, validation=(X, Y))
    assert result.converged
    assert_close(result.params, np.linalg.lstsq(DESIGN, Y)[0], 1e-4)


@pytest.mark.slow
def test_keys_and_validation_data_under_vmap():
    def run_fit(key, validation_targets):
        options = {
            "batch_size": 32,
            "key": key,
            "validation": (X, validation_targets),
            "max_steps": 200,
        }
        return ji.fit_model(line, np.zeros(2), X, Y, optimizer=optax.sgd(0.05), **options)

    results = jax.jit(jax.vmap(run_fit))(jax.random.split(KEY, 3), f32([Y, Y, Y * np.nan]))
    assert results.status.tolist() == [ji.Status.STOPPED_EARLY] * 2 + [ji.Status.INVALID_INPUT]
    assert_close(results.params[:2], [np.linalg.lstsq(DESIGN, Y)[0]] * 2, 0, 0.03)
    assert (results.history[0] != results.history[1]).any()
    assert np.isnan(results.params[2]).all() and np.isnan(results.validation_loss[2])


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.01)], ids=["default", "adam"])
@pytest.mark.slow
def test_memory_scales_with_the_batch_size(optimizer):
    rows, width = 1_000_000, 1024  # only compiled, so the rows can far outnumber the parameters

    def model(params, x):
        hidden = jnp.tanh(x[:, None] * params[0][None] + params[1][None])
        return ji.Categorical(logits=hidden @ params[2])

    def run_fit(x, y):
        params = np.ones(width), np.ones(width), np.ones((width, 500))
        options = {"optimizer": optimizer, "batch_size": 64, "weights": x, "validation": (x, y)}
        return ji.fit_model(model, params, x, y, **options)

    program = jax.jit(run_fit).lower(*[jax.ShapeDtypeStruct((rows,), np.float32)] * 2).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * rows * width / 4


@may_not_converge
@pytest.mark.slow
def test_dropout_mask_may_depend_on_the_row_index():
    def model(params, x):
        return line(params, eqx.nn.Dropout(0.01)(x, key=KEY))

    result = ji.fit_model(
        model, np.zeros(2), X, Y, optimizer=optax.sgd(0.1), batch_size=32, max_steps=9
    )
    assert_close(result.params, [1, 2], 0, 0.3)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda p, x: line(p, x + NOISE), {"batch_size": 32}),
        (lambda p, x: line(p, NOISE), {"batch_size": 32}),
        (lambda p, x: line(p, x + NOISE), {"batch_size": 500}),
        (lambda p, x: line(p, x + NOISE[: len(x)]), {"batch_size": 32}),
        (lambda p, x: line(p, x.cumsum()), {"batch_size": 32}),
        (lambda p, x: line(p, x + NOISE), {"validation": (X, Y)}),
        (lambda p, x: line(p, NOISE), {"validation": (X, Y)}),
    ],
)
@pytest.mark.slow
def test_model_that_depends_on_the_row_index_is_rejected(model, options):
    with pytest.raises(ValueError, match="in `inputs`"):
        ji.fit_model(model, np.zeros(2), X, Y, **options)


TABLE = pd.DataFrame(DESIGN, columns=["a", "b"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0.5}, ValueError, "`batch_size`"),
        ({"batch_size": 8, "key": 0}, TypeError, "`key`"),
        ({"patience": 3}, ValueError, "needs `validation`"),
        ({"validation": Y}, TypeError, r"\(inputs, targets\)"),
        ({"validation": (TABLE, Y[:9])}, ValueError, "In `validation`.*9 rows"),
        ({"validation": (TABLE, Y * np.nan)}, ValueError, "In `validation`.*finite"),
        ({"validation": (TABLE[["b", "a"]], Y)}, ValueError, "same columns"),
    ],
)
@pytest.mark.slow
def test_invalid_options_raise_descriptive_errors(options, error, message):
    with pytest.raises(error, match=message):
        ji.fit_model(linear, np.zeros(2), TABLE, Y, **options)
