"""`fit_model` with Flax NNX modules as parameters, rows of weight 0, and DataFrames as inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxinfo as ji
from tests.helpers import assert_close, f32

RNG = np.random.default_rng(0)
X = f32(RNG.normal(10, 1, (40, 1)))
Y = f32(2 * X[:, 0] + RNG.normal(size=40))


class TiedModule(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        self.second = self.first
        self.offset = jnp.ones(())  # not a `Param`, so it is not trained

    def __call__(self, x):
        return (self.first(x) + self.second(x**2))[:, 0] + self.offset


def predict(module, x):
    return ji.Normal(module(x).ravel(), 1.0)


def test_flax_tied_weights_stay_tied():
    module, column = TiedModule(), np.float64(X + X**2)[:, 0]
    start = module.first.kernel[0, 0]
    result = ji.fit_model(predict, module, X, Y)
    assert result.params.first is result.params.second
    assert_close(result.params.first.kernel[0, 0], column @ (Y - 1) / (column @ column), 1e-4)
    assert (result.params.offset, module.first.kernel[0, 0]) == (1, start)
    assert result.names == (("params.first.kernel.value", (1, 1)),)
    errors = ji.standard_errors(result, (X, Y), method="fisher")
    assert_close(errors.second.kernel[0, 0], (column @ column) ** -0.5, 1e-4)


@pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")  # it takes one step
def test_flax_weights_shared_by_two_modules_get_one_update():
    def model(params, x):
        return ji.Normal((params["a"](x) + params["b"](x))[:, 0] + params["bias"], 1.0)

    layer = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    params = {"a": layer, "b": layer, "bias": 0.0}
    data = np.ones((2, 1)), [2, 4]
    fitted = ji.fit_model(model, params, *data, optimizer=optax.sgd(0.1), max_steps=2).params
    assert_close([fitted["b"].kernel[0, 0], fitted["bias"]], [0.6, 0.3])


@pytest.mark.parametrize("batch_size", [None, pytest.param(20, marks=pytest.mark.slow)])
def test_flax_batch_norm_gets_the_statistics_of_the_training_rows(batch_size):
    module = nnx.BatchNorm(1, use_fast_variance=False, rngs=nnx.Rngs(0))
    fitted = ji.fit_model(predict, module, X, Y, batch_size=batch_size).params
    variance = (X[::2].var() + X[1::2].var()) / 2 if batch_size else X.var()
    assert_close([fitted.mean[0], fitted.var[0]], [X.mean(), variance])
    assert (fitted.momentum, module.mean[0]) == (module.momentum, 0)
    if batch_size is None:
        fitted.eval()
        assert_close(fitted(X[:1])[0], np.polyval(np.polyfit(X[:, 0], Y, 1), X[0]), 1e-4)


def test_flax_state_that_is_only_read_is_unchanged():
    module = TiedModule()
    module.offset = nnx.Variable(jnp.ones(()))
    fitted = ji.fit_model(nnx.jit(predict), module, X, Y).params
    assert fitted.offset[...] == 1


def test_unsupported_flax_state_update_raises():
    module = nnx.SpectralNorm(nnx.Linear(1, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"updates .*batch_stats"):
        ji.fit_model(lambda m, x: ji.Normal(m(x, update_stats=True)[:, 0], 1.0), module, X, Y)


@pytest.mark.slow
def test_gradient_in_the_zero_weight_of_an_outlier():
    x, y = np.array([1e4, 1, 2, 3, np.nan]), np.array([10, 2, 4, 7, 0])

    def fit_slope(weights):
        return ji.fit_model(lambda w, x: ji.Normal(w * x, 1.0), 0.0, x, y, weights=weights).params

    gradient = jax.grad(fit_slope)(f32([0, 1, 1, 1, 0]))
    assert_close(gradient, np.nan_to_num(x * (y - 31 / 14 * x) / 14), 1e-4)


def test_model_that_mixes_rows_receives_rows_of_weight_zero():
    def model(slope, x):
        return ji.Normal(slope * jnp.roll(x, 1), 1.0)

    x = f32([3, 1, 2, 5])
    result = ji.fit_model(model, 0.0, x, 2 * np.roll(x, 1), weights=[0, 1, 1, 1])
    assert_close(result.params, 2, 1e-4)


FRAME = pd.DataFrame({"dose": X[:, 0], "group": np.arange(40) % 2, "note": "text", "age": np.nan})
DESIGN = np.c_[X, np.arange(40) % 2]


def read_by_name(weights, x):
    return weights[0] * x["dose"] + jnp.stack([0, weights[1]])[x["group"]] * len(x) / 40


@pytest.mark.parametrize(
    ("mean", "inputs"),
    [
        (read_by_name, FRAME),
        (jax.jit(lambda weights, x: x["table"][["dose", "group"]] @ weights), {"table": FRAME}),
        (lambda weights, x: weights[0] * x[:, 0] + weights[1] * x[:, 1], FRAME[["dose", "group"]]),
    ],
    ids=["names", "list of names in jit", "matrix"],
)
def test_dataframe_is_read_by_name_or_as_a_matrix(mean, inputs):
    result = ji.fit_model(lambda w, x: ji.Normal(mean(w, x), 1.0), np.zeros(2), inputs, Y)
    assert_close(result.params, np.linalg.lstsq(DESIGN, Y)[0], 1e-3)


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_columns_of_other_libraries_are_read_by_name(library):
    module = pytest.importorskip(library)
    table = (module.DataFrame if library == "polars" else module.table)(FRAME.to_dict("list"))
    result = ji.fit_model(lambda w, x: ji.Normal(read_by_name(w, x), 1.0), np.zeros(2), table, Y)
    errors = ji.standard_errors(result, (table, Y), method="fisher")
    assert_close(errors, np.diag(np.linalg.inv(DESIGN.T @ DESIGN)) ** 0.5, 1e-3)


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("height", KeyError, "no column 'height'"),
        ("note", ValueError, r"inputs\['note'\]"),
        ("age", ValueError, r"inputs\['age'\].*finite"),
    ],
)
def test_invalid_column_is_named_in_the_error(name, error, message):
    with pytest.raises(error, match=message):
        ji.fit_model(lambda w, x: ji.Normal(w * x[name], 1.0), 0.0, FRAME, Y)
